"""Studies: a grid of models, each trained and audited, and the tables that compare them.

- `definition` reads a study's TOML file at one scale. The built-in ones are in `grids/`.
- `grid` expands it into cells: one for each data set, row, varied value and seed.
- `folder` names each run and audit by what decides it, so that equal ones are made once and every study resumes.
- `cost` takes one step of each run, which gives an estimate and shows that the run builds.
- `job` works through the cells beside any other process, `measure` does one cell, and `tables` writes the record.
- `clipping` has the STOD authors' attack, which a study may show and no audit counts.

`demo` is a fixed study of its own, which ends in one report.
"""
