import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from spikeproof import progress
from spikeproof.cli.options import (
    DEVICE,
    flag,
    with_flags,
)
from spikeproof.cli.output import columns, emit
from spikeproof.cli.status import FELL_SHORT

Scale = Literal["small", "medium", "paper"]


@with_flags(
    flag("out", Path, "Folder for runs, audits and tables. Studies may share one.", default=...),
    flag(
        "scale",
        Scale,
        "On two cores a run takes minutes at small, and up to two hours at medium.",
        default="small",
    ),
    flag("data", list[str], "Where the first data set lies, or NAME=PATH. Repeat for several."),
    flag("seeds", int, "Run seeds 0 to N − 1.", min=1, max=100),
    flag("shard", str, "Run only the K-th of N parts.", default="1/1", metavar="K/N"),
    flag("minutes", float, "Stop cleanly after this long. The same command resumes.", min=0, max=10**6),
    flag("dry_run", bool, "Take one step of each run, print the expected cost, and stop."),
    DEVICE,
)
def command(
    study: Annotated[str, typer.Argument(help="A built-in study's name, or a TOML file.")],
    out: Path,
    scale: Scale,
    data: list[str] | None,
    seeds: int | None,
    shard: str,
    minutes: float | None,
    dry_run: bool,
    device: str | None,
    as_json: bool,
) -> None:
    """Train a grid, audit each cell, and write its tables. The same command resumes."""
    deadline = math.inf if minutes is None else time.monotonic() + 60 * minutes
    from spikeproof.devices import choose_device
    from spikeproof.errors import InputError
    from spikeproof.reporting.document.tables import plain_rows
    from spikeproof.reporting.study import study_table, summary
    from spikeproof.studies.cost import estimate, load_or_stand_in
    from spikeproof.studies.definition import read_definition, study_file
    from spikeproof.studies.folder import StudyFolder
    from spikeproof.studies.grid import cells, relocate
    from spikeproof.studies.job import StudyJob, parse_shard, shard_of

    definition, part, where = read_definition(study, scale), parse_shard(shard), choose_device(device)
    relocate(definition, data or [])
    if seeds:
        definition.seeds = list(range(seeds))
    if dry_run:
        cost = estimate(shard_of(cells(definition), *part), StudyFolder(out, load_or_stand_in), where)
        if cost.errors:
            raise InputError("\n".join(f"{cell}: {error}" for cell, error in cost.errors.items()))
        emit(asdict(cost), str(cost), as_json)
        return
    job = StudyJob(definition, study_file(study), scale, StudyFolder(out), where)
    record = job.run(part, deadline)
    tables = [study_table(record, table) for table in record.tables]
    text = [f"{table.caption}\n{columns(plain_rows(table))}\n" for table in tables]
    closing = f"{summary(record)} Wrote {job.tables.stem}.html, .md, .tex, .csv and .json"
    if job.stopped:
        progress.say(f"Stopped after {minutes:g} minutes. The same command resumes.")
    emit(record.model_dump(mode="json"), "\n".join([*text, closing]), as_json)
    if job.failed:
        raise typer.Exit(FELL_SHORT)
