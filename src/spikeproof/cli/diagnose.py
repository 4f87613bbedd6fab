import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from spikeproof.cli.options import Assignments, Code, Device, Dt, Json, Overwrite, Reading, Seed
from spikeproof.cli.output import columns, emit
from spikeproof.cli.own_model import with_model_flags


@with_model_flags
def command(
    target: Annotated[
        str, typer.Argument(help="A run folder, a .nir file, file.py:factory or package.module:factory.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="The folder to write. Default: RUN/diagnosis, or diagnosis for your own model."),
    ] = None,
    data: Annotated[str | None, typer.Option(help="A data set's name or path. Default: the run's.")] = None,
    samples: Annotated[
        int, typer.Option(min=1, max=10**9, help="Size of the class-balanced test subset.")
    ] = 128,
    curvature_samples: Annotated[
        int, typer.Option(min=0, max=256, help="How many of them get eigenvalues, the slow part. 0 skips it.")
    ] = 4,
    seed: Seed = 0,
    assignments: Assignments = None,
    code: Code = None,
    reading: Reading = None,
    dt: Dt = None,
    device: Device = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Measure a model's firing and energy, and a run's gradient collinearity, curvature and randomness."""
    from spikeproof.diagnose import diagnose_run
    from spikeproof.records.diagnosis import PAGE
    from spikeproof.records.text import parse_assignments
    from spikeproof.reporting.diagnosis.page import headlines

    out = out or Path(target if Path(target).is_dir() else "") / "diagnosis"
    # What a user's model prints must not end up among the results.
    with redirect_stdout(sys.stderr):
        diagnosis = diagnose_run(
            target,
            out,
            data=data,
            samples=samples,
            curvature_samples=curvature_samples,
            seed=seed,
            settings=parse_assignments(assignments or ()),
            code=code or (),
            device=device,
            overwrite=overwrite,
            reading=reading,
            dt=dt,
            **flags,
        )
    lines = [diagnosis.subject.model, columns(headlines(diagnosis)), *diagnosis.notes, f"Page: {out / PAGE}"]
    emit({**diagnosis.model_dump(), "folder": str(out)}, "\n".join(lines), as_json)
