"""`spikeproof.audit`: the audit of a model in memory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import nn

from spikeproof.adapters import adapter_for
from spikeproof.adapters.driving import settle
from spikeproof.attacks.threat import Eps
from spikeproof.auditing.audit import conduct
from spikeproof.auditing.result import AuditResult
from spikeproof.auditing.setup.case import build_case
from spikeproof.auditing.setup.options import split_options
from spikeproof.auditing.setup.supplied import supplied_inputs
from spikeproof.opening import data_for
from spikeproof.records.audit import Subject
from spikeproof.records.flags import Flags


def audit(
    model: nn.Module,
    x: Any,
    y: Any = None,
    eps: Eps | None = None,
    *,
    norm: str | None = None,
    asynchronous: bool = False,
    level: str | None = None,
    attacks: str | Sequence[str] | None = None,
    gradient: str | None = None,
    samples: int | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    draws: int | None = None,
    minutes: float | None = None,
    source: nn.Module | None = None,
    adversarial: Any = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **flags: Unpack[Flags],
) -> AuditResult:
    """Find how much of `model`'s accuracy on `x`, `y` withstands changes of size `eps` (for pixels, by default 8/255).

    x holds images [N, C, H, W] (uint8, or floats in [0, 1]) or event frames [N, T, C, H, W]. Any other
    samples need their `range`, as in `(-1, 1)`, or their `axes`. A `Dataset` or `DataLoader` may take the place of
    x and y. The model runs where it is, in eval mode, and is left as it was. `source` is a model to transfer attacks
    from, and `adversarial` holds inputs of your own to check and count. With `out`, the audit is saved in
    that folder and resumes from it.

    The other keywords are the command line's. `flags` say what an input is and how the model is driven.
    """
    attacking = {"norm": norm, "level": level, "attacks": attacks, "gradient": gradient, "draws": draws}
    running = {"samples": samples, "seed": seed, "batch_size": batch_size, "minutes": minutes}
    chosen, driving, reading = split_options({**attacking, **running, **flags, "asynchronous": asynchronous})
    with torch.inference_mode(False):
        driven = settle(model, data_for(model, x, y, reading, chosen.samples), driving, chosen.batch_size)
        spec = driven.spec
        # Only a source of the model's class is driven by the same flags.
        like_model = (driving, spec) if type(source) is type(model) else ()
        case = build_case(
            driven.adapter,
            driven.dataset,
            chosen,
            Subject(model=type(model).__name__, settings=driving.given),
            eps=eps,
            source=None if source is None else adapter_for(source, *like_model),
            supplied=None
            if adversarial is None
            else (supplied_inputs(adversarial, spec, "adversarial"), None),
        )
        return conduct(case, None if out is None else Path(out).expanduser(), overwrite)
