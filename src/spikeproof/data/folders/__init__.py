"""From a tree of files to splits and classes, without opening a sample.

`tree` lists a folder or an archive. `class_folders` reads the classes from the folders' names, and turns to
`label_tables` where there are none. `split_names` knows the words that mean training or testing. A split's *role*
is "train", "validation" or "test", or "all" for data that has no split.
"""
