"""`spikeproof audit`."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from spikeproof.cli.audit_summary import check_requirements, shortfalls, summary
from spikeproof.cli.options import (
    Code,
    Device,
    Dt,
    InferenceSettings,
    Json,
    Overwrite,
    Reading,
    Require,
    RequireCertified,
    Samples,
    Seed,
    Split,
    Target,
    TestData,
)
from spikeproof.cli.output import emit
from spikeproof.cli.own_model import with_model_flags


def _attacks(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Attacks")


@with_model_flags
def command(
    target: Target,
    data: TestData = None,
    split: Split = "test",
    eps: Annotated[
        list[str] | None,
        typer.Option(
            help="8/255, a list for a curve, or 0.1:0.2 by channel. Default: the run's, or 8/255 for pixels."
        ),
    ] = None,
    norm: Annotated[
        str | None,
        typer.Option(help="linf or l2; for events also l0 or shift. Default: the run's, else linf."),
    ] = None,
    asynchronous: Annotated[
        bool,
        typer.Option(
            "--asynchronous",
            help="Run events one by one, in any order. --eps is then the frames of jitter, or 0.",
        ),
    ] = False,
    samples: Samples = 1000,
    level: Annotated[str | None, typer.Option(help="quick, standard (the default) or thorough.")] = None,
    require: Require = None,
    require_certified: RequireCertified = None,
    minutes: Annotated[
        float | None,
        typer.Option(
            help="Stop attacking after this long. An audit that is cut short is not trusted, and can go on."
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The audit's folder. Default: one under audits/.")] = None,
    attacks: Annotated[
        list[str] | None,
        _attacks("Run each on every sample, as in 'fgsm,pgd(steps=7,gradient=rga),my.py:attack'."),
    ] = None,
    gradient: Annotated[str | None, _attacks("Spike gradient for the --attacks that name none.")] = None,
    source: Annotated[str | None, _attacks("A run folder or factory to transfer attacks from.")] = None,
    adversarial: Annotated[Path | None, _attacks("Your own inputs (.npy, .npz) to check and count.")] = None,
    draws: Annotated[int | None, _attacks("Draws per gradient for a randomized model.")] = None,
    reading: Reading = None,
    dt: Dt = None,
    settings: InferenceSettings = None,
    code: Code = None,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, help="Samples per pass. Default: 64, or on a GPU what its memory allows."),
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Attack a model, and tell how much of its robustness is real."""
    check_requirements(require, require_certified)
    from spikeproof.auditing.from_disk import audit_run
    from spikeproof.records.text import parse_assignments

    # What a user's model or attack prints must not end up among the results.
    with redirect_stdout(sys.stderr):
        result = audit_run(
            target,
            out,
            eps=",".join(eps) if eps else None,
            data=data,
            split=split,
            source=source,
            adversarial=adversarial,
            settings=parse_assignments(settings or ()),
            code=code or (),
            device=device,
            overwrite=overwrite,
            norm=norm,
            asynchronous=asynchronous,
            level=level,
            attacks=attacks,
            gradient=gradient,
            samples=samples,
            seed=seed,
            batch_size=batch_size,
            draws=draws,
            minutes=minutes,
            reading=reading,
            dt=dt,
            **flags,
        )
    record, folder = result.record, result.folder
    unmet = list(shortfalls(record, require, require_certified))
    lines = [*summary(record), f"Report: {folder}{os.sep}report.html", *unmet]
    emit({**record.model_dump(mode="json"), "folder": str(folder)}, "\n".join(lines), as_json)
    if unmet:
        raise typer.Exit(1)
