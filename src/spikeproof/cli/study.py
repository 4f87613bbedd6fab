import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from spikeproof import progress
from spikeproof.cli.options import Device, Json
from spikeproof.cli.output import columns, emit
from spikeproof.cli.status import FELL_SHORT


def command(
    study: Annotated[str, typer.Argument(help="A built-in study's name, or a TOML file.")],
    out: Annotated[Path, typer.Option(help="Folder for runs, audits and tables. Studies may share one.")],
    scale: Annotated[
        Literal["small", "medium", "paper"],
        typer.Option(help="On two cores a run takes minutes at small, and up to two hours at medium."),
    ] = "small",
    data: Annotated[
        list[str] | None,
        typer.Option(help="Where the first data set lies, or NAME=PATH. Repeat for several."),
    ] = None,
    seeds: Annotated[int | None, typer.Option(min=1, max=100, help="Run seeds 0 to N − 1.")] = None,
    shard: Annotated[str, typer.Option(metavar="K/N", help="Run only the K-th of N parts.")] = "1/1",
    minutes: Annotated[
        float | None,
        typer.Option(min=0, max=10**6, help="Stop cleanly after this long. The same command resumes."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Take one step of each run, print the expected cost, and stop.")
    ] = False,
    device: Device = None,
    as_json: Json = False,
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
