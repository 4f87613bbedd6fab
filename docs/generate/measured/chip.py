"""Certified 8-bit networks for real sensors."""

from statistics import mean, stdev

from benchmarks import results
from docs.generate.markdown import percent, table

NMNIST = "N-MNIST (1,100 recordings)"
ROWS = {
    "any-order": (NMNIST, "`speck --eps 0`", "Any order"),
    "jitter": (NMNIST, "`speck`", "Any order, and 5 ms of jitter"),
    "jitter-long": (NMNIST, "`speck --epochs 1000`", "Any order, and 5 ms of jitter"),
    "tactile": ("Ev-Objects", "`touch`", "One step of 250, in stepped time"),
}


def sensors() -> str:
    record, rows = results.read("chip/sensors"), []
    for task, about in ROWS.items():
        found = record[task]
        shares = [percent(found[key]) for key in ("clean", "robust", "certified")]
        rows.append(
            [
                *about,
                *shares,
                f"{found['activity']['synaptic_operations']:,}",
                f"{found['processor_minutes']:.0f}",
            ]
        )
    columns = ["Clean", "Audited", "Certified", "Most synaptic operations", "Training, processor-minutes"]
    return table(["Data", "Recipe", "Threat", *columns], rows)


def folds() -> str:
    record, rows = results.read("chip/sensors"), []
    for task, (data, recipe, _) in ROWS.items():
        if found := record.get(f"{task} folds"):
            shares = [_over_folds(found, key) for key in ("clean", "certified at 0", "certified at 1")]
            rows.append([data, recipe, *shares])
    return table(["Data", "Recipe", "Clean", "Certified for any order", "Certified with jitter"], rows)


def _over_folds(found: list[dict], key: str) -> str:
    if key not in found[0]:
        return "–"
    shares = [100 * fold[key] / fold["samples"] for fold in found]
    return f"{mean(shares):.1f}" + (f" ± {stdev(shares):.1f}" if len(shares) > 1 else "")
