"""`spikeproof audit`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import typer

from spikeproof.cli.audit_summary import check_requirements, shortfalls, summary
from spikeproof.cli.options import (
    DEVICE,
    OVERWRITE,
    REQUIREMENTS,
    SAMPLES,
    SEED,
    SPLIT,
    TEST_DATA,
    Target,
    flag,
    with_flags,
)
from spikeproof.cli.output import emit
from spikeproof.cli.own_model import TARGET_FLAGS

_attack_flag = partial(flag, rich_help_panel="Attacks")


@with_flags(
    TEST_DATA,
    SPLIT,
    flag(
        "eps",
        list[str],
        "8/255, a list for a curve, or 0.1:0.2 by channel. Default: the run's, or 8/255 for pixels.",
    ),
    flag("norm", str, "linf or l2; for events also l0 or shift. Default: the run's, else linf."),
    flag(
        "asynchronous", bool, "Run events one by one, in any order. --eps is then the frames of jitter, or 0."
    ),
    SAMPLES,
    flag("level", str, "quick, standard (the default) or thorough."),
    *REQUIREMENTS,
    flag(
        "minutes",
        float,
        "Stop attacking after this long. An audit that is cut short is not trusted, and can go on.",
    ),
    flag("out", Path, "The audit's folder. Default: one under audits/."),
    _attack_flag(
        "attacks", list[str], "Run each on every sample, as in 'fgsm,pgd(steps=7,gradient=rga),my.py:attack'."
    ),
    _attack_flag("gradient", str, "Spike gradient for the --attacks that name none."),
    _attack_flag("source", str, "A run folder or factory to transfer attacks from."),
    _attack_flag("adversarial", Path, "Your own inputs (.npy, .npz) to check and count."),
    _attack_flag("draws", int, "Draws per gradient for a randomized model."),
    *TARGET_FLAGS,
    flag("batch_size", int, "Samples per pass. Default: 64, or on a GPU what its memory allows.", min=1),
    SEED,
    DEVICE,
    OVERWRITE,
)
def command(
    target: Target,
    eps: list[str] | None,
    require: float | None,
    require_certified: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Attack a model, and tell how much of its robustness is real."""
    check_requirements(require, require_certified)
    from spikeproof.auditing.from_disk import audit_run

    result = audit_run(target, eps=",".join(eps) if eps else None, **flags)
    record, folder = result.record, result.folder
    unmet = list(shortfalls(record, require, require_certified))
    lines = [*summary(record), f"Report: {folder}{os.sep}report.html", *unmet]
    emit({**record.model_dump(mode="json"), "folder": str(folder)}, "\n".join(lines), as_json)
    if unmet:
        raise typer.Exit(1)
