"""One writer for each file format. `files` saves what they give, and replaces only an earlier report."""
