"""An integer network as one C99 file.

`writing` turns the graph into tables and fills `tables.c.j2` with them. `runtime.c` follows them in the file, and is
the same for every network: it runs the tables, and bounds them by the rules that `bounds` has for whole numbers.
"""
