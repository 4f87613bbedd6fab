import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from spikeproof.cli.options import Assignments, Code, Device, Json, Overwrite, Seed
from spikeproof.cli.output import columns, emit


def command(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[Path | None, typer.Option(help="The folder to write. Default: RUN/diagnosis.")] = None,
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
    device: Device = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Measure a run's gradient collinearity, curvature, firing, energy and randomness."""
    from spikeproof.diagnose import diagnose_run
    from spikeproof.records.diagnosis import PAGE
    from spikeproof.records.text import parse_assignments
    from spikeproof.reporting.diagnosis.page import headlines

    out, settings = out or run / "diagnosis", parse_assignments(assignments or ())
    # What a user's model prints must not end up among the results.
    with redirect_stdout(sys.stderr):
        diagnosis = diagnose_run(
            run,
            out,
            data=data,
            samples=samples,
            curvature_samples=curvature_samples,
            seed=seed,
            settings=settings,
            code=code or (),
            device=device,
            overwrite=overwrite,
        )
    lines = [diagnosis.subject.model, columns(headlines(diagnosis)), *diagnosis.notes, f"Page: {out / PAGE}"]
    emit({**diagnosis.model_dump(), "folder": str(out)}, "\n".join(lines), as_json)
