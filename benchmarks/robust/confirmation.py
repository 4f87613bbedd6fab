"""Whether the robust recipe's gain at T = 4 survives `thorough` and a transfer attack from its twin.

    python -m benchmarks.robust.confirmation TWIN_RUN WORK_FOLDER [--data PATH]

Writes results/robust/confirmation.json. Runs and audits are kept in the folder, so the command resumes.
"""

import argparse
from pathlib import Path

import spikeproof
from benchmarks import results
from spikeproof.auditing.from_disk import audit_run
from spikeproof.runs.run import Run

MANY, FEW = 500, 30
TRANSFER = [f"sa-pgd(steps=50,toward={rank},source=source)" for rank in (1, 2, 3)]


def measure(twin: Run, work: Path, data: str) -> dict:
    shared = {"init": twin.folder, "data": data, "steps": 4, "validation": twin.recipe.validation}
    dithered = spikeproof.train(work / "dithered", "robust", **shared).folder
    fixed = spikeproof.train(work / "fixed", "robust", defense="at", **shared).folder
    audits = {
        "twin, quick": (twin.folder, {"samples": MANY, "level": "quick"}),
        "fixed membranes, quick": (fixed, {"samples": MANY, "level": "quick"}),
        "robust, transfer": (dithered, {"samples": MANY, "attacks": TRANSFER, "source": twin.folder}),
        "robust, standard": (dithered, {"samples": FEW, "level": "standard"}),
        "robust, thorough": (dithered, {"samples": FEW, "level": "thorough", "source": twin.folder}),
    }
    rows = {}
    for number, (name, (run, options)) in enumerate(audits.items()):
        audit = audit_run(run, work / f"audit{number}", data=data, **options)
        rows[name] = {
            "samples": audit.samples,
            "clean": round(audit.clean.accuracy, 4),
            "audited": round(audit.robust.accuracy, 4),
            "trusted": audit.trusted,
        }
        if audit.protocols:
            rows[name]["after_tries"] = {r.tries: round(r.accuracy, 4) for r in audit.protocols.resubmissions}
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.robust.confirmation", description=__doc__)
    parser.add_argument("twin", type=Run)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", help="where the twin's data lies, if it has moved")
    arguments = parser.parse_args()
    rows = measure(arguments.twin, arguments.work, arguments.data or arguments.twin.recipe.data)
    results.update("robust/confirmation", {arguments.twin.facts.data: rows})
