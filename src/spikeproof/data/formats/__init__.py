"""One module per file format, each from a file's bytes to arrays or events.

`signatures` tells a file's format from its first bytes, and `recordings` picks the module for an event file. Every
size is checked against `limits` before memory is taken for it, and every fault names its file. Nothing here imports
PyTorch, so that worker processes start quickly.
"""
