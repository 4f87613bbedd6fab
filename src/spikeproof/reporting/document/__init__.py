"""The parts of a report, apart from any file format: blocks of text, tables, plots and pictures."""
