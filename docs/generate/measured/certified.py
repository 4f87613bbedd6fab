"""The certified recipe: its proofs, their distance from an audit, and what they cost."""

from statistics import mean, stdev

from benchmarks import results
from docs.generate.markdown import percent, table

DATA = ("fashion-mini", "fashion-mnist", "cifar10")


def runs(data: str) -> list[dict]:
    """The record of each seed on that data set."""
    return [
        row for name, row in results.read("certified/accuracy").items() if name.rpartition("-")[0] == data
    ]


def proofs() -> str:
    rows = [
        [
            found[0]["data"],
            *(_over_seeds([run[key] for run in found]) for key in ("certified", "clean")),
            f"{mean(run['processor_minutes'] for run in found):.0f}",
        ]
        for data in DATA
        if (found := runs(data))
    ]
    head = ["Data", "Certified", "Clean", "Training, CPU minutes"]
    return table(head, rows)


def gap() -> str:
    found = [run for data in DATA for run in runs(data)]
    widest = max(run["audit"]["audited"] - run["audit"]["certified"] for run in found if "audit" in run)
    attacked = [run["thorough"] for run in found if "thorough" in run]
    broken, samples = (sum(each[key] for each in attacked) for key in ("broken", "samples"))
    spikes = [run["spikes"] for run in found if "spikes" in run]
    return (
        f"A `standard` audit of 1,000 images lies at most {percent(widest)} points above the certificate, "
        f"and `thorough` broke {broken} of {samples} samples that were only just certified. An image takes "
        f"{min(spikes):,.0f} to {max(spikes):,.0f} spikes."
    )


def cost() -> str:
    record = results.read("certified/cost")
    steps = "; ".join(
        f"for `{name}`, {ms['spikes'] / ms['plain']:.1f}×, or {ms['rates'] / ms['plain']:.1f}× on rates"
        for name, ms in record["step_ms"].items()
    )
    audit = record["audit_seconds"]
    return (
        f"A step of `ibp` beside a plain one: {steps}. Where nothing can be certified, trying takes "
        f"{audit['proof'] / audit['audit']:.1%} of a `standard` audit of {audit['samples']} samples."
    )


def _over_seeds(shares: list[float]) -> str:
    return percent(mean(shares)) + (f" ± {percent(stdev(shares))}" if len(shares) > 1 else "")
