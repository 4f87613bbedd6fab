"""`spikeproof stress`."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spikeproof.cli import options as shared
from spikeproof.cli.output import columns, emit
from spikeproof.cli.own_model import with_model_flags
from spikeproof.cli.status import FELL_SHORT

if TYPE_CHECKING:
    from spikeproof.records.stress import StressRecord


@with_model_flags
def command(
    target: shared.Target,
    out: Annotated[Path, typer.Option(help="Folder for stress.json and report.html.")],
    data: shared.TestData = None,
    split: shared.Split = "test",
    condition: Annotated[
        list[str] | None,
        typer.Option(help="NAME or NAME=0.5,1. Repeat for several. Default: all that apply."),
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(help="Exit with 1 if an interval reaches below this: 0.8, or background=1:0.8."),
    ] = None,
    samples: shared.Samples = 1000,
    repeats: Annotated[
        int, typer.Option(min=1, help="Passes over the samples, each on ten new devices.")
    ] = 1,
    reading: shared.Reading = None,
    dt: shared.Dt = None,
    settings: shared.InferenceSettings = None,
    code: shared.Code = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Samples per pass.")] = 64,
    seed: shared.Seed = 0,
    device: shared.Device = None,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
    **flags: Any,
) -> None:
    """Measure accuracy under sensor noise and the faults of chips."""
    from spikeproof.records.audit import REPORT
    from spikeproof.records.text import parse_assignments
    from spikeproof.stressing.api import stress_options, stress_target
    from spikeproof.stressing.plan import parse_requirement, shortfalls

    required = [parse_requirement(text) for text in require or ()]
    options = stress_options(
        conditions=condition, samples=samples, repeats=repeats, seed=seed, batch_size=batch_size
    )
    flags |= {"data": data, "split": split, "reading": reading, "dt": dt, "code": code or ()}
    flags["settings"] = parse_assignments(settings or ())
    # What a user's model prints must not end up among the results.
    with redirect_stdout(sys.stderr):
        record = stress_target(
            target, out, options, required, device=device, overwrite=overwrite, **flags
        ).record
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
