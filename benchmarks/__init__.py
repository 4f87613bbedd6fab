"""The measurements behind the manual's figures, with one folder for each subject.

`python -m benchmarks.SUBJECT.NAME` measures, and writes the record `results/SUBJECT/NAME.json`. `make docs`
then turns the records into the tables under docs/measurements/. No benchmark writes a page itself.
"""
