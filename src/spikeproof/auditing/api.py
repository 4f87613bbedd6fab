"""`spikeproof.audit`: the audit of a model in memory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spikeproof.adapters import adapter_for
from spikeproof.auditing.audit import conduct
from spikeproof.auditing.result import AuditResult
from spikeproof.auditing.setup.case import build_case
from spikeproof.auditing.setup.fitting import fitted_to
from spikeproof.auditing.setup.options import split_options
from spikeproof.data import sources
from spikeproof.data.arrays import as_inputs, as_labels
from spikeproof.data.options import DataOptions
from spikeproof.records.audit import Subject
from spikeproof.records.settings import validate


def audit(
    model: nn.Module,
    x: Any,
    y: Any = None,
    eps: float | str | Sequence[float | str] | None = None,
    *,
    source: nn.Module | None = None,
    adversarial: Any = None,
    range: tuple[float, float] | str | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> AuditResult:
    """Find how much of `model`'s accuracy on `x`, `y` withstands changes of size `eps` (default 8/255).

    x holds images [N, C, H, W] (uint8, or floats in [0, 1]) or event frames [N, T, C, H, W]. Any other
    samples need their `range`, as in `(-1, 1)`. A `Dataset` or `DataLoader` may take the place of x and y.
    The model runs where it is, in eval mode, and is left as it was. `source` is a model to transfer attacks
    from, and `adversarial` holds inputs of your own to check and count. With `out`, the audit is saved in
    that folder and resumes from it.

    `options` are the command line's: `norm`, `level`, `attacks`, `gradient`, `samples`, `seed`,
    `batch_size`, `draws`, `minutes`, and those that say how to drive a model from another library.
    """
    chosen, wrapping = split_options(options)
    with torch.inference_mode(False):
        reading = validate(DataOptions, {"range": range}, "Audit options")
        dataset = sources.load(x if y is None else {"x": x, "y": as_labels(y)}, reading, purpose="test")
        adapter = adapter_for(model, wrapping)
        dataset = fitted_to(adapter, dataset, chosen.batch_size)
        supplied = None if adversarial is None else as_inputs(adversarial, "adversarial", dataset.options)
        alike = type(source) is type(model)  # Only then is the source driven by the same flags.
        case = build_case(
            adapter,
            dataset,
            chosen,
            Subject(model=type(model).__name__, settings=wrapping.given),
            eps=eps,
            source=None if source is None else adapter_for(source, wrapping if alike else None),
            supplied=None if supplied is None else (supplied.cpu(), None),
        )
        return conduct(case, None if out is None else Path(out).expanduser(), overwrite)
