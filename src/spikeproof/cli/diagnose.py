from pathlib import Path
from typing import Any

from spikeproof.cli.options import (
    DEVICE,
    OVERWRITE,
    SEED,
    TEST_DATA,
    Target,
    flag,
    with_flags,
)
from spikeproof.cli.output import columns, emit
from spikeproof.cli.own_model import TARGET_FLAGS


@with_flags(
    flag("out", Path, "The folder to write. Default: RUN/diagnosis, or diagnosis for your own model."),
    TEST_DATA,
    flag("samples", int, "Size of the class-balanced test subset.", default=128, min=1, max=10**9),
    flag(
        "curvature_samples",
        int,
        "How many of them get eigenvalues, the slow part. 0 skips it.",
        default=4,
        min=0,
        max=256,
    ),
    SEED,
    *TARGET_FLAGS,
    DEVICE,
    OVERWRITE,
)
def command(target: Target, out: Path | None, as_json: bool, **flags: Any) -> None:
    """Measure a model's firing and energy, and a run's gradient collinearity, curvature and randomness."""
    from spikeproof.diagnose import diagnose_run
    from spikeproof.records.diagnosis import PAGE
    from spikeproof.reporting.diagnosis.page import headlines

    out = out or Path(target if Path(target).is_dir() else "") / "diagnosis"
    diagnosis = diagnose_run(target, out, **flags)
    lines = [diagnosis.subject.model, columns(headlines(diagnosis)), *diagnosis.notes, f"Page: {out / PAGE}"]
    emit({**diagnosis.model_dump(), "folder": str(out)}, "\n".join(lines), as_json)
