"""The certified recipe: its proofs, their distance from an audit, and what they cost."""

from statistics import mean, stdev

from benchmarks import results
from docs.generate.markdown import paragraphs, percent, table
from docs.generate.measured import robust, studies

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
            _flags(found[0]["settings"]),
        ]
        for data in DATA
        if (found := runs(data))
    ]
    return table(["Data", "Certified", "Clean", "Training, processor-minutes", "Flags"], rows)


def beside_robust() -> str:
    noisy = {part.data: part.rows[1] for part in studies.read("robust-recipe", "paper").tables}
    rows = []
    for data in DATA:
        if not (found := [run for run in runs(data) if "audit" in run]):
            continue
        shares = [
            percent(mean(run["audit"][key] for run in found)) for key in ("clean", "audited", "certified")
        ]
        rows.append([found[0]["data"], "certified", *shares, f"{mean(run['spikes'] for run in found):,.0f}"])
        if row := noisy.get(data):
            shares = [percent(robust.over_seeds(row, key)) for key in ("clean", "audited")]
            spikes = mean(each.spikes for each in studies.measured(row))
            rows.append(["", "robust", *shares, "–", f"{spikes:,.0f}"])
    attacked = [run["thorough"] for data in DATA for run in runs(data) if "thorough" in run]
    broken, samples = (sum(each[key] for each in attacked) for key in ("broken", "samples"))
    return paragraphs(
        table(["Data", "Recipe", "Clean", "Audited", "Certified", "Spikes per image"], rows),
        f"`thorough` broke {broken} of {samples} samples that were only just certified." if samples else None,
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


def _flags(settings: dict) -> str:
    flags = [f"--set {key}={value:g}" for key, value in settings.items() if key not in ("recipe", "seed")]
    return f"`{' '.join(flags)}`" if flags else "None"
