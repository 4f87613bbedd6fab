"""The study `certified`'s own rows: their cost, their proofs on the whole test set, and attacks on those.

    python -m benchmarks.certified.accuracy WORK_FOLDER CASE ... [--data NAME=PATH] [--audited N] [--attacked N]

Writes results/certified/accuracy.json. Runs and audits are kept in the folder.
"""

import argparse
import time
from pathlib import Path

import torch
from torch import Tensor

import spikeproof
from benchmarks import results
from spikeproof.auditing.from_disk import audit_run
from spikeproof.cli.process import tune_allocator
from spikeproof.records.settings import flattened
from spikeproof.runs.run import Run
from spikeproof.studies.definition import read_definition
from spikeproof.studies.grid import StudyCell, cells, relocate
from spikeproof.studies.measure import spikes_per_image

RECORD = "certified/accuracy"


def cases(locations: list[str]) -> dict[str, StudyCell]:
    relocate(study := read_definition("certified", "paper"), locations)
    return {f"{cell.data.name}-{cell.seed}": cell for cell in cells(study) if cell.row == "certified"}


def train(cell: StudyCell, folder: Path) -> dict:
    started, settings = time.process_time(), flattened(cell.train)
    spikeproof.train(folder, data=cell.location, overwrite=True, **settings)
    return {"settings": settings, "processor_minutes": round((time.process_time() - started) / 60, 1)}


def test_set(run: Run) -> tuple[Tensor, Tensor]:
    test = run.dataset().test
    return test.take(torch.arange(len(test))), test.labels


def certify(run: Run) -> dict:
    model, (x, y) = run.load(), test_set(run)
    with torch.no_grad():
        correct = torch.cat([model(batch).argmax(1) for batch in x.split(100)]) == y
    return {
        "data": run.dataset().name,
        "samples": len(y),
        "clean": int(correct.sum()) / len(y),
        "certified": int(spikeproof.certify(model, x, y, run.recipe.eps).sum()) / len(y),
        "spikes": spikes_per_image(model, x[:: len(x) // 100]),
    }


def audit(run: Run, out: Path, samples: int) -> dict:
    found = audit_run(run.folder, out, level="standard", samples=samples, overwrite=True).record
    return {
        "samples": found.samples,
        "clean": found.clean.accuracy,
        "certified": found.certified.accuracy,
        "audited": found.robust.accuracy,
        "trusted": found.trusted,
    }


def attack_certified(run: Run, samples: int) -> dict:
    """`thorough` on samples that are only just certified: they are not at a tenth more of ε."""
    model, eps, (x, y) = run.load(), run.recipe.eps, (t[:: len(t) // 1000] for t in test_set(run))
    barely = (spikeproof.certify(model, x, y, eps) & ~spikeproof.certify(model, x, y, 1.1 * eps)).nonzero()
    chosen = barely[torch.linspace(0, len(barely) - 1, samples).long().unique(), 0]
    # With a hook the model has no certificate, so no sample is spared the attacks.
    model.register_forward_hook(lambda *_: None)
    found = spikeproof.audit(model, x[chosen], y[chosen], eps, level="thorough").record
    assert found.certified is None
    return {"samples": found.samples, "broken": round(found.samples * (1 - found.robust.accuracy))}


def measure(name: str, cell: StudyCell, work: Path, audited: int, attacked: int) -> None:
    """A run that is recorded and still lies in `work` is not trained again."""
    known = results.read(RECORD) if results.path(RECORD).exists() else {}
    row = known[name] if name in known and (work / name).exists() else train(cell, work / name)
    run = Run(work / name)
    if "certified" not in row:
        results.update(RECORD, {name: (row := row | certify(run))})
    if audited:
        results.update(RECORD, {name: (row := row | {"audit": audit(run, work / f"{name}-audit", audited)})})
    if attacked:
        results.update(RECORD, {name: row | {"thorough": attack_certified(run, attacked)}})


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.certified.accuracy", description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="+", choices=cases([]))
    parser.add_argument("--data", action="append", default=[], help="where a data set lies, as NAME=PATH")
    parser.add_argument("--audited", type=int, default=1000, help="how many test samples to audit, or 0")
    parser.add_argument("--attacked", type=int, default=0, help="how many certified samples to attack")
    given = parser.parse_args()
    tune_allocator()
    for name in given.cases:
        measure(name, cases(given.data)[name], given.work, given.audited, given.attacked)
