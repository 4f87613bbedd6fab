"""Every built-in study's dry run: each distinct run is built and takes a step. Writes results/studies/cells.json.

    python -m benchmarks.studies.cells small|paper

A run that several studies share is counted with the first of them.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import results
from spikeproof.cli.process import tune_allocator
from spikeproof.studies import cost as cost_module
from spikeproof.studies.cost import estimate, load_or_stand_in
from spikeproof.studies.definition import STUDIES, read_definition
from spikeproof.studies.folder import StudyFolder
from spikeproof.studies.grid import cells


def main(scale: str) -> None:
    tune_allocator()
    cost_module.TIMED_PIXELS = 0  # Batches of two: no time is reported here.
    found, paces = {}, {}
    with TemporaryDirectory() as empty:
        home = StudyFolder(Path(empty), load_or_stand_in)
        for name in STUDIES:
            cost = estimate(cells(read_definition(name, scale)), home, torch.device("cpu"), paces)
            found[name] = {"cells": cost.audits, "new_runs": cost.runs, "errors": cost.errors}
            print(name, found[name], flush=True)
    results.update("studies/cells", {scale: found})


if __name__ == "__main__":
    main(sys.argv[1])
