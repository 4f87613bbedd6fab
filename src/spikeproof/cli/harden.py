"""`spikeproof harden`."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spikeproof.cli.audit_summary import check_requirements, shortfalls
from spikeproof.cli.options import Assignments, Code, Device, Json, Overwrite, Require, RequireCertified, Seed
from spikeproof.cli.output import columns, emit
from spikeproof.cli.own_model import with_model_flags

if TYPE_CHECKING:
    from spikeproof.records.hardening import Outcome


@with_model_flags
def command(
    target: Annotated[str, typer.Argument(help="file.py:factory, package.module:factory or a run folder.")],
    out: Annotated[Path, typer.Option(help="Folder for weights.pt, the two audits and the report.")],
    data: Annotated[str | None, typer.Option(help="Training and test data. Default: the run's.")] = None,
    eps: Annotated[list[str] | None, typer.Option(help="As for audit. It trains for the largest.")] = None,
    norm: Annotated[str | None, typer.Option(help="As for audit.")] = None,
    defense: Annotated[str | None, typer.Option(help="Default: ibp where there are bounds, else at.")] = None,
    epochs: Annotated[int | None, typer.Option(help="Default: by the data's size.")] = None,
    assignments: Assignments = None,
    level: Annotated[str | None, typer.Option(help="Of both audits.")] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Of both audits.")] = None,
    attacks: Annotated[list[str] | None, typer.Option(help="Of both audits.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Of both audits.")] = None,
    require: Require = None,
    require_certified: RequireCertified = None,
    code: Code = None,
    seed: Seed = 0,
    device: Device = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Audit a model, train it to be robust, and audit it again. The same command resumes."""
    check_requirements(require, require_certified)
    from spikeproof.hardening.api import harden
    from spikeproof.records.audit import REPORT
    from spikeproof.records.text import parse_assignments

    # What a user's model prints must not end up among the results.
    with redirect_stdout(sys.stderr):
        result = harden(
            target,
            data,
            ",".join(eps) if eps else None,
            out=out,
            defense=defense,
            epochs=epochs,
            settings=parse_assignments(assignments or []),
            norm=norm,
            level=level,
            attacks=attacks,
            samples=samples,
            seed=seed,
            batch_size=batch_size,
            code=code or (),
            device=device,
            overwrite=overwrite,
            **flags,
        )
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
