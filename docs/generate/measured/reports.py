"""How often the paired test errs, and how often it finds a real lead."""

from benchmarks import results
from docs.generate.markdown import paragraphs, percent, table, with_interval


def error_rate() -> str:
    record = results.read("reports/error-rate")
    rows = (
        [name, case["samples"], percent(case["errors"]), percent(case["detected"])]
        for name, case in record["cases"].items()
    )
    return paragraphs(
        f"`python -m benchmarks.reports.error_rate` simulates {record['trials']:,} comparisons of equal methods, "
        "and a quarter as many with a lead of about 15 points.",
        table(["Case", "Samples", "False findings, %", "Lead found, %"], rows),
    )


def stress_intervals() -> str:
    covered = results.read("reports/error-rate")["covered_by_devices_spread"].values()
    return (
        f"There, a stress test's 95% interval holds the truth in {min(covered):.1%} to {max(covered):.1%} "
        "of the trials, from identical devices to ones that spread by about 20 points."
    )


def stress_cost() -> str:
    record = results.read("stress/cost")
    rows = (
        [name, f"{each['stress']:.1f}", f"{each['audit']:.1f}"] for name, each in record["seconds"].items()
    )
    return paragraphs(
        f"`python -m benchmarks.stress.cost WORK`, in CPU seconds, on up to {record['samples']} samples:",
        table(["Network", "Stress test", "Quick audit"], rows),
    )


def nmnist() -> str:
    record = results.read("stress/nmnist")
    settings = record["trainings"][record["chosen"]].get("conditions", {})
    chosen = ", ".join(f"`{key}={value}`" for key, value in settings.items()) or "`conditions`"
    rows = (
        [
            name,
            *(with_interval(p["accuracy"], p["low"], p["high"]) for p in found.values()),
        ]
        for name, found in zip(("Plain", chosen), record["test"].values(), strict=True)
    )
    return paragraphs(
        f"Test accuracy in % on {record['data']}, by Orchard et al. It is one seed on a CPU, with settings chosen on "
        "validation data (`python -m benchmarks.stress.nmnist RECORDINGS WORK`).",
        table(["Training", "Clean", "`background=1`", "`mismatch=0.1`", "Both"], rows),
    )
