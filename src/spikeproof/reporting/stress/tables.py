"""The figures of stress tests: one test's points, and columns that set several methods side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from spikeproof.errors import InputError, unknown
from spikeproof.records.settings import parse_fraction
from spikeproof.records.stress import StressPoint, StressRecord
from spikeproof.reporting.audits.entries import StressEntry
from spikeproof.reporting.document.tables import Cell, Table, accuracy_over_seeds, percent

BY_CHANCE = (
    "Accuracies under noise and faults are means over what happens by chance. An attacker can do more harm."
)

Column = tuple[str, float]  # a condition and its strength


def by_method(tests: Sequence[StressEntry]) -> dict[str, list[StressRecord]]:
    """The seeds of each method. The tests of one model are joined, as when each has measured one condition."""
    found: dict[str, dict[object, StressRecord]] = {}
    for test in tests:
        seeds = found.setdefault(test.method, {})
        earlier = seeds.get(weights := test.subject.model_hash or test.model, test.record)
        seeds[weights] = earlier.model_copy(
            update={"conditions": test.record.conditions | earlier.conditions}
        )
    return {method: list(seeds.values()) for method, seeds in found.items()}


def points_at(seeds: Sequence[StressRecord], name: str, strength: float) -> list[StressPoint]:
    """One for each seed, or none if some seed lacks it."""
    points = [
        point for seed in seeds if name in seed.conditions and (point := seed.conditions[name].at(strength))
    ]
    return points if len(points) == len(seeds) else []


def chosen_columns(tests: Sequence[StressEntry], asked: Sequence[str] = ()) -> list[Column]:
    """Those `asked` for as NAME or NAME=STRENGTH, or else every condition at its headline."""
    sweeps = [(name, sweep) for test in tests for name, sweep in test.record.conditions.items()]
    headlines = list(dict.fromkeys((name, sweep.headline) for name, sweep in sweeps))
    columns = []
    for name, equals, listed in (text.partition("=") for text in asked):
        measured = {point.strength for each, sweep in sweeps if each == name for point in sweep.points}
        if not measured:
            raise unknown("measured condition", name, dict(headlines))
        for strength in map(parse_fraction, listed.split(",")) if equals else [dict(headlines)[name]]:
            if strength not in measured:
                raise InputError(f"{name} was measured at {sorted(measured)}, and not at {strength:g}.")
            columns.append((name, strength))
    return columns or headlines


def with_columns(
    table: Table, methods: Sequence[str], tests: Sequence[StressEntry], columns: Sequence[Column]
) -> Table:
    """`table`, whose rows are of these `methods`, with the stress tests' figures. Another method gets a new row."""
    seeds = by_method(tests)
    rows = [list(row) for row in table.rows]
    others = [method for method in seeds if method not in methods]
    for method in others:
        clean = accuracy_over_seeds([seed.clean for seed in seeds[method]])
        rows.append([method, *(clean if name == "Clean" else None for name in table.columns[1:])])
    for row, method in zip(rows, [*methods, *others], strict=True):
        row += [accuracy_over_seeds(points_at(seeds.get(method, []), *column)) for column in columns]
    names = [*table.columns, *(f"{name}={strength:g}" for name, strength in columns)]
    notes = [*table.notes, f"{BY_CHANCE} They are on {setting(tests)}.", *differences(tests)]
    return replace(table, columns=names, rows=rows, notes=notes)


def methods_table(tests: Sequence[StressEntry], columns: Sequence[Column]) -> Table:
    several = any(len(seeds) > 1 for seeds in by_method(tests).values())
    spread = (
        "as mean ± standard deviation over seeds"
        if several
        else "with 95% intervals over samples and devices"
    )
    empty = Table(
        ["Method" if several else "Model", "Clean"], [], f"Accuracy in %, {spread}. {setting(tests)}."
    )
    return replace(with_columns(empty, [], tests, columns), notes=[BY_CHANCE, *differences(tests)])


def points_table(label: str, record: StressRecord) -> Table:
    rows: list[list[Cell]] = [["clean", "", percent(record.clean), ""]]
    for name, sweep in record.conditions.items():
        rows += [
            [name, f"{point.strength:g}", percent(point), "" if number else sweep.unit]
            for number, point in enumerate(sweep.points)
        ]
    caption = (
        f"Accuracy of “{label}” in %, with 95% intervals over {record.samples:,} samples and "
        f"{record.devices} simulated devices."
    )
    return Table(["Condition", "Strength", "Accuracy", "Unit"], rows, caption)


def flat_table(tests: Sequence[StressEntry]) -> Table:
    """One row for each test, condition and strength, for a program to read."""
    rows = [
        [
            t.method,
            t.record.subject.data,
            t.record.samples,
            t.record.devices,
            name,
            point.strength,
            percent(t.record.clean),
            percent(point),
            t.label,
        ]
        for t in tests
        for name, sweep in t.record.conditions.items()
        for point in sweep.points
    ]
    return Table(
        ["model", "data", "samples", "devices", "condition", "strength", "clean", "accuracy", "test"], rows
    )


def caveats(record: StressRecord) -> Iterator[str]:
    for reason in dict.fromkeys(record.left_out.values()):
        yield f"Left out: {', '.join(name for name, why in record.left_out.items() if why == reason)}. {reason}"
    yield from record.notes


def setting(tests: Sequence[StressEntry]) -> str:
    records = [test.record for test in tests]
    texts = (
        f"{r.samples:,} samples{f' of {r.subject.data}' * bool(r.subject.data)} and {r.devices} simulated devices"
        for r in records
    )
    return ", or ".join(dict.fromkeys(texts))


def differences(tests: Sequence[StressEntry]) -> list[str]:
    """What a table's reader must know before comparing its rows."""
    differ = len({test.record.subject.data_hash for test in tests}) > 1
    return ["The stress tests are on different samples, and not directly comparable."] if differ else []
