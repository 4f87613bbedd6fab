"""`spikeproof harden`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spikeproof.cli.audit_summary import check_requirements, shortfalls
from spikeproof.cli.options import (
    CODE,
    DEVICE,
    OVERWRITE,
    REQUIREMENTS,
    SEED,
    SETTINGS,
    flag,
    with_flags,
)
from spikeproof.cli.output import columns, emit
from spikeproof.cli.own_model import MODEL_FLAGS

if TYPE_CHECKING:
    from spikeproof.records.hardening import Outcome


@with_flags(
    flag("out", Path, "Folder for weights.pt, the two audits and the report.", default=...),
    flag("data", str, "Training and test data. Default: the run's."),
    flag("eps", list[str], "As for audit. It trains for the largest."),
    flag("norm", str, "As for audit."),
    flag("defense", str, "Default: ibp where there are bounds, else at."),
    flag("epochs", int, "Default: by the data's size."),
    SETTINGS,
    flag("level", str, "Of both audits."),
    flag("samples", int, "Of both audits.", min=1),
    flag("attacks", list[str], "Of both audits."),
    flag("batch_size", int, "Of both audits.", min=1),
    *REQUIREMENTS,
    CODE,
    SEED,
    DEVICE,
    OVERWRITE,
    *MODEL_FLAGS,
)
def command(
    target: Annotated[str, typer.Argument(help="file.py:factory, package.module:factory or a run folder.")],
    out: Path,
    eps: list[str] | None,
    require: float | None,
    require_certified: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Audit a model, train it to be robust, and audit it again. The same command resumes."""
    check_requirements(require, require_certified)
    from spikeproof.hardening.api import harden
    from spikeproof.records.audit import REPORT

    result = harden(target, eps=",".join(eps) if eps else None, out=out, **flags)
    outcome, after = result.outcome, result.after.record
    unmet = list(shortfalls(after, require, require_certified))
    heading = f"{after.samples} test samples, {after.threat.norm} eps {after.threat.eps:.4g}"
    files = [f"Weights: {result.weights}", f"Report: {out / REPORT}"]
    lines = [heading, columns(list(_rows(outcome))), *outcome.sentences, *files, *unmet]
    record = {**outcome.model_dump(mode="json"), "weights": str(result.weights), "report": str(out / REPORT)}
    emit(record, "\n".join(lines), as_json)
    if unmet:
        raise typer.Exit(1)


def _rows(outcome: "Outcome") -> Iterator[list[str]]:
    yield ["", "clean", "audited", "certified", "trusted"]
    for name, audit in {"before": outcome.before, "after": outcome.after}.items():
        shares = (
            f"{each.accuracy:.1%}" if each else "-" for each in (audit.clean, audit.robust, audit.certified)
        )
        yield [name, *shares, "yes" if audit.trusted else "NO"]
