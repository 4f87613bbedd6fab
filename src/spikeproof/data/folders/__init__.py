"""Reading splits, classes and labels from a tree of files."""
