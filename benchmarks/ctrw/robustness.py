"""Train randomized networks at a small scale, and score each under every protocol of the audit.

python -m benchmarks.ctrw.robustness steps|rivals|cifar10 [--data D] [--work DIR]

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


def rivals(work, data):
    """Every method with an inner attack of three steps, so that all cost about the same."""
    common = {"data": data, "model": "convnet", "width": 0.25, "epochs": 3}
    attack = {"steps": 3}
    variants = {
        name: {"defense": name, name: attack} for name in ("at", "trades", "pni", "adv-bnn", "learn2perturb")
    }
    variants["ctrw"] = {"defense": "ctrw,at", "at": attack}
    rows = {
        name: train_and_audit(work / name, {**common, **variant}, 200) for name, variant in variants.items()
    }
    return {**rows, "adv-bnn-validation": _kl_weights(work, data)}


def _kl_weights(work, data):
    """The choice of Adv-BNN's default weight on the KL, which no test image takes part in."""
    common = {"data": data, "model": "convnet", "width": 0.25, "epochs": 3, "train_samples": 4000}
    rows = []
    for kl, alpha in (("all", 1.0), ("all", 0.1), ("all", 0.02), ("last", 1.0)):
        settings = {"defense": "adv-bnn", "adv-bnn": {"kl": kl, "alpha": alpha, "steps": 1}}
        run = spikeproof.train(work / f"adv-bnn-{kl}-{alpha}", **common, **settings)
        rows.append({"kl": kl, "alpha": alpha, "accuracy": run.metrics[-1].accuracy})
    return rows


def cifar10(work, data):
    settings = {"data": data, "model": "resnet20", "defense": "ctrw,at", "epochs": 2, "train_samples": 10_000}
    settings |= {"validation": 0.04, "batch_size": 32, "precision": "bfloat16", "at": {"warmup": 0.3}}
    return {"resnet20": train_and_audit(work / "resnet20", settings, samples=100)}


if __name__ == "__main__":
    trials = {
        "steps": (steps, "fashion-mini"),
        "rivals": (rivals, "fashion-mini"),
        "cifar10": (cifar10, "cifar10"),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--data")
    parser.add_argument("--work", type=Path, default=Path("runs/ctrw"))
    arguments = parser.parse_args()
    trial, default_data = trials[arguments.trial]
    with progress.shown():
        rows = trial(arguments.work / arguments.trial, arguments.data or default_data)
    results.write(f"ctrw/robustness-{arguments.trial}", {"format": 1, "level": "quick", "runs": rows})
