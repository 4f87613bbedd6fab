"""What the recipe `certified` proves, and how much more an audit leaves.

    python -m benchmarks.certified.accuracy WORK_FOLDER [CASE ...] [--audited N]

Writes results/certified/accuracy.json. Runs and audits are kept in the folder.
"""

import argparse
import time
from pathlib import Path

import torch

import spikeproof
from benchmarks import results
from spikeproof.auditing.from_disk import audit_run
from spikeproof.cli.process import tune_allocator
from spikeproof.runs.run import Run
from spikeproof.studies.measure import spikes_per_image

RECORD = "certified/accuracy"
MOTION = {
    "data": "moving-bars",
    "dataset.binning": "time",
    "augment.flip": False,
    "width": 0.5,
    "epochs": 20,
    "batch_size": 64,
}
JITTER = {"norm": "shift", "eps": 1}
UNDEFENDED = {"defense": "none", "epochs": 4, "neuron.tau": "none", "neuron.initial": 0.5, "loss": "mean"}
CASES: dict[str, dict] = {f"fashion-mini-{seed}": {"seed": seed} for seed in range(3)}
for frames in (10, 20):
    motion = MOTION | JITTER | {"dataset.frames": frames, "steps": frames}
    CASES |= {f"motion-{frames}": motion, f"motion-{frames}-undefended": motion | UNDEFENDED}


def train(name: str, work: Path) -> dict:
    started = time.process_time()
    run = spikeproof.train(work / name, "certified", overwrite=True, **CASES[name])
    minutes = round((time.process_time() - started) / 60, 1)
    return {"epochs": run.recipe.epochs, "steps": run.recipe.steps, "processor_minutes": minutes}


def certify(run: Run) -> dict:
    """On the whole test set."""
    model, test, recipe = run.load(), run.dataset().test, run.recipe
    x, y = test.take(torch.arange(len(test))), test.labels
    with torch.no_grad():
        correct = torch.cat([model(batch).argmax(1) for batch in x.split(100)]) == y
    proved = spikeproof.certify(model, x, y, recipe.eps, norm=recipe.norm)
    return {
        "samples": len(y),
        "clean": int(correct.sum()) / len(y),
        "certified": int(proved.sum()) / len(y),
        "spikes": spikes_per_image(model, x[:: len(x) // 100]),
    }


def audit(run: Run, out: Path, samples: int) -> dict:
    found = audit_run(run.folder, out, level="standard", samples=samples, overwrite=True).record
    certified = found.certified and found.certified.accuracy
    return {
        "samples": found.samples,
        "certified": certified,
        "audited": found.robust.accuracy,
        "trusted": found.trusted,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.certified.accuracy", description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--audited", type=int, default=1000, help="how many test samples to audit, or 0")
    arguments = parser.parse_args()
    tune_allocator()
    for name in arguments.cases or CASES:
        known = results.read(RECORD) if results.path(RECORD).exists() else {}
        row = (
            known[name] if name in known and (arguments.work / name).exists() else train(name, arguments.work)
        )
        run = Run(arguments.work / name)
        results.update(RECORD, {name: (row := row | certify(run))})
        if arguments.audited:
            row["audit"] = audit(run, arguments.work / f"{name}-audit", arguments.audited)
            results.update(RECORD, {name: row})
