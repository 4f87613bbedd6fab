"""One reader for each kind of source, each of which returns a `Collection`.

`recognize` decides which reader a path needs. `arrays`, `torch_datasets` and `packed` read sources that hold many
samples at once. `images`, `recordings` and `array_files` take a `Listing` with one file for each sample.
"""
