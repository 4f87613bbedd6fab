"""`spikeproof.report`: what the command of that name does."""

import os
from collections.abc import Sequence
from pathlib import Path

from spikeproof.errors import InputError
from spikeproof.reporting.audits.finding import Source
from spikeproof.reporting.audits.page import Report, write_report


def report(
    results: Source | Sequence[Source],
    out: str | os.PathLike[str] | None = None,
    *,
    labels: Sequence[str] | None = None,
    conditions: str | Sequence[str] = (),
    overwrite: bool = False,
) -> Report:
    """Compare `results`, or their folders, and write a page, a table or a figure to `out`.

    Those with one of the `labels` are seeds of one method. What is returned has the `verdict` and the `ranking`,
    and shows as a table in a notebook.
    """
    sources = list(results) if isinstance(results, Sequence) and not isinstance(results, str) else [results]
    names = [labels] if isinstance(labels, str) else list(labels or ())
    if not all(isinstance(name, str) for name in names):
        raise InputError(
            f"labels is {labels!r}. Expected a name for each result, as in ['A', 'A', 'B', 'B']."
        )
    asked = [conditions] if isinstance(conditions, str) else conditions
    if out is None:
        return Report.of(sources, names, asked)
    return write_report(sources, Path(out).expanduser(), labels=names, conditions=asked, overwrite=overwrite)
