"""Every spiking defense, alone and with `at`, and every residual spiking network, trained on real images.

    python -m benchmarks.stod.rivals WORK_FOLDER

Writes results/stod/rivals.json. Runs and audits are kept in the folder, so the command resumes.
"""

import argparse
from pathlib import Path

import torch

import spikeproof
from benchmarks import results
from spikeproof.auditing.from_disk import audit_run
from spikeproof.defenses.companion import authors_attack
from spikeproof.defenses.stog import Gate
from spikeproof.nn.random import seeded_draws

SETTING = {
    "data": "fashion-mini",
    "eps": 0.1,
    "train_samples": 2000,
    "epochs": 2,
    "batch_size": 32,
    "gtc_batches": 1,
}
AUDIT = {"samples": 100, "level": "quick"}
RIVALS = ("hire", "rat", "dlif", "hosnn", "feel", "stog", "sr")
# The baselines get the attack that most rivals bring, so that the "with at" rows compare.
WEAK_AT = {"at": authors_attack(0.25)}
DEFENSES = {
    "none": {},
    "stod": {},
    **{name: {} for name in RIVALS},
    "at": WEAK_AT,
    "stod,at": WEAK_AT,
    **{f"{name},at": {} for name in RIVALS if name != "rat"},  # rat's own attack is that one already
}
MODELS = ("spiking-wrn16", "spiking-nf-resnet18", "sew-resnet18")


def defense_row(work: Path, defense: str) -> dict:
    folder = work / defense.replace(",", "+")
    run = spikeproof.train(folder, **SETTING, width=0.25, defense=defense, **DEFENSES[defense])
    audit = audit_run(folder, folder / "audit", **AUDIT)
    row = {
        "clean": round(audit.clean.accuracy, 4),
        "fgsm": audit.literature["fgsm"],
        "pgd7": audit.literature["pgd7"],
        "audited": audit.robust.accuracy,
        "trusted": audit.trusted,
        "kernel": run.facts.kernel,
    }
    if gates := [gate.probabilities.flatten() for gate in run.load().modules() if isinstance(gate, Gate)]:
        row["mean_gate_probability"] = round(torch.cat(gates).mean().item(), 4)
    return row


def model_row(work: Path, name: str) -> dict:
    run = spikeproof.train(work / name, **SETTING, width=0.125, model=name, defense="stod")
    model, test = run.load(), run.dataset().test
    with torch.no_grad(), seeded_draws(model, 0):
        right = [model(x).argmax(1) == y for x, y in test.batches(torch.arange(len(test)).split(100))]
    return {"clean": round(torch.cat(right).float().mean().item(), 4), "samples": len(test)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    work = parser.parse_args().work
    record = {"setting": {**SETTING, **AUDIT, "torch": torch.__version__, "threads": torch.get_num_threads()}}
    for table, names, measure in (
        ("spiking-convnet at width 0.25", DEFENSES, defense_row),
        ("stod at width 0.125", MODELS, model_row),
    ):
        for name in names:
            record.setdefault(table, {})[name] = measure(work, name)
            results.write("stod/rivals", record)


if __name__ == "__main__":
    main()
