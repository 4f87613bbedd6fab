"""`spikeproof stress`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from spikeproof.cli.options import (
    DEVICE,
    OVERWRITE,
    SAMPLES,
    SEED,
    SPLIT,
    TEST_DATA,
    Target,
    flag,
    with_flags,
)
from spikeproof.cli.output import columns, emit
from spikeproof.cli.own_model import TARGET_FLAGS
from spikeproof.cli.status import FELL_SHORT

if TYPE_CHECKING:
    from spikeproof.records.stress import StressRecord


@with_flags(
    flag("out", Path, "Folder for stress.json and report.html.", default=...),
    TEST_DATA,
    SPLIT,
    flag(
        "conditions",
        list[str],
        "NAME or NAME=0.5,1. Repeat for several. Default: all that apply.",
        "--condition",
    ),
    flag("require", list[str], "Exit with 1 if an interval reaches below this: 0.8, or background=1:0.8."),
    SAMPLES,
    flag("repeats", int, "Passes over the samples, each on ten new devices.", default=1, min=1),
    *TARGET_FLAGS,
    flag("batch_size", int, "Samples per pass.", default=64, min=1),
    SEED,
    DEVICE,
    OVERWRITE,
)
def command(target: Target, out: Path, require: list[str] | None, as_json: bool, **flags: Any) -> None:
    """Measure accuracy under sensor noise and the faults of chips."""
    from spikeproof.records.audit import REPORT
    from spikeproof.stressing.api import stress_options, stress_target
    from spikeproof.stressing.plan import StressOptions, parse_requirement, shortfalls

    required = [parse_requirement(text) for text in require or ()]
    options = stress_options(**{key: flags.pop(key) for key in StressOptions.model_fields if key in flags})
    record = stress_target(target, out, options, required, **flags).record
    unmet = list(shortfalls(record, required))
    lines = [*_summary(record), f"Report: {out / REPORT}", *unmet]
    emit({**record.model_dump(mode="json"), "folder": str(out), "unmet": unmet}, "\n".join(lines), as_json)
    if unmet:
        raise typer.Exit(FELL_SHORT)


def _summary(record: "StressRecord") -> Iterator[str]:
    from spikeproof.reporting.document.tables import plain_rows
    from spikeproof.reporting.stress.tables import BY_CHANCE, caveats, points_table

    table = points_table(record.subject.model, record)
    yield from (table.caption, columns(plain_rows(table)), BY_CHANCE)
    yield from caveats(record)
