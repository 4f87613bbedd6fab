"""One writer for each file format. `files` chooses among them, and replaces only an earlier report."""
