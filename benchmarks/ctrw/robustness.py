"""Train randomized networks at a small scale, and score each under every protocol of the audit.

python -m benchmarks.ctrw.robustness [--data D] [--work DIR]

Runs and audits are kept in the work folder, so the same command resumes.
"""

import argparse
from pathlib import Path

import spikeproof
from benchmarks import results
from spikeproof import progress
from spikeproof.auditing.from_disk import audit_run

LONGER_ATTACK = "sa-pgd(steps=60,draws=16)"


def train_and_audit(folder, settings, samples):
    run = spikeproof.train(folder, **settings)
    audit = audit_run(folder, folder / "audit", level="quick", samples=samples, seed=run.recipe.seed).record
    return {
        "settings": {key: value for key, value in settings.items() if key != "data"},
        "data": run.facts.data,
        "train_samples": run.facts.train_samples,
        "gtc": run.metrics[-1].gtc,
        "failed_checks": [check.name for check in audit.checks if check.in_doubt],
        **audit.model_dump(
            include={"samples", "threat", "trusted", "clean", "literature", "robust", "protocols"}
        ),
    }


def steps(work, data):
    """Do per-step draws lower GTC, and is the network any more robust for it?"""
    common = {"data": data, "model": "spiking-convnet", "width": 0.25, "epochs": 3, "gtc_batches": 8}
    per_step = {"ctrw": {"per_step": True}}
    variants = {
        "at": {"defense": "at"},
        "per-sample": {"defense": "ctrw,at"},
        "per-step": {"defense": "ctrw,at", **per_step},
        "stod": {"defense": "stod,at"},
        "stod-per-step": {"defense": "stod,ctrw,at", **per_step},
    }
    rows = {
        name: train_and_audit(work / name, {**common, **variant, "at": {"steps": 1}}, samples=100)
        for name, variant in variants.items()
    }
    # The quick level never has many steps and many draws at once.
    for name in ("per-step", "per-sample"):
        longer = audit_run(work / name, work / name / "longer", attacks=LONGER_ATTACK, samples=100)
        rows[name][LONGER_ATTACK] = longer.record.robust.model_dump()
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="fashion-mini")
    parser.add_argument("--work", type=Path, default=Path("runs/ctrw"))
    arguments = parser.parse_args()
    with progress.shown():
        rows = steps(arguments.work, arguments.data)
    results.write("ctrw/robustness-steps", {"format": 1, "level": "quick", "runs": rows})
