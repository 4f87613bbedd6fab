"""The trials of STOD that are no study."""

from benchmarks import results
from docs.generate.markdown import percent, table


def gtc() -> str:
    runs = results.read("stod/gtc")["runs"]
    rows = []
    for defense, label in {"none": "Plain", "stod": "STOD"}.items():
        own = [run for run in runs if run["defense"] == defense]
        error = max(run.get("orthogonality_error", 0) for run in own)
        gtcs, accuracies = (f"{run['gtc']:.2f}" for run in own), (percent(run["accuracy"]) for run in own)
        rows.append([label, ", ".join(gtcs), ", ".join(accuracies), f"{error:.0e}" if error else ""])
    return table(["Three seeds", "GTC", "Validation accuracy", "Largest entry of |OᵀO − I|"], rows)


def curvature() -> str:
    found = results.read("stod/diagnosis")["bounds"]
    rows = (
        [
            f"Eq. {n}",
            f"{of['holds']} of {found['samples']}",
            *(f"{of[k]:,}" for k in ("least", "median", "most")),
        ]
        for n in (24, 5, 44)
        for of in [found[f"eq{n}"]]
    )
    return table(["Bound over eigenvalue", "Holds for", "Least", "Median", "Greatest"], rows)
