"""`spikeproof.certify`: the audit's proof without its attacks."""

from typing import Any, Unpack

import numpy as np
from torch import Tensor, nn

from spikeproof.adapters.chip import on_chip
from spikeproof.adapters.driving import BATCH, SAMPLES_TO_PREPARE, drive, require_time_axis
from spikeproof.attacks.threat import Eps, threats_for
from spikeproof.auditing.checks.predictions import all_logits, check_scale
from spikeproof.auditing.checks.state import check_state
from spikeproof.auditing.setup.preflight import SCALE_SAMPLES
from spikeproof.data.sampling import spread
from spikeproof.errors import InputError
from spikeproof.records.flags import Flags


def certify(
    model: nn.Module,
    x: Any,
    y: Any,
    eps: Eps,
    *,
    norm: str | None = None,
    asynchronous: bool = False,
    **flags: Unpack[Flags],
) -> Tensor:
    """For each sample, whether `model` provably gives the label `y` to every input within `eps` of `x`.

    No attack runs. False means only that there is no proof. `norm` is `linf` (the default), `shift` or `l0`.
    `asynchronous` proves for every order of events, with `eps` frames of jitter. x is read, and
    the model is driven, as `audit` does it with the same `flags`.
    The proof covers the model in eval mode on a CPU, with float32 rounding in any order of summation.
    A model or a setting that it cannot cover raises `InputError` with the reason.
    """
    if y is None and isinstance(x, Tensor | np.ndarray):
        raise InputError("certify needs the labels y that it is to prove.")
    norm = norm or ("shift" if asynchronous else "linf")
    driven = drive(model, x, y, **flags)
    adapter, spec, test = driven.adapter, driven.spec, driven.dataset.test
    inputs, labels = test.take(slice(None)), test.labels
    threat, *others = threats_for(spec, norm, eps)
    if others:
        raise InputError(f"certify takes one ε, and got {1 + len(others)}. Call it once for each.")
    if norm == "shift":
        require_time_axis(adapter, driven.dataset)
    prover = on_chip(adapter, inputs, threat, BATCH, None) if asynchronous else adapter
    with driven.prepared():
        some = inputs[spread(len(inputs), SAMPLES_TO_PREPARE)].to(adapter.device)
        if not (state := check_state(adapter, some, adapter.logits(some))[0]).passed:
            raise InputError(f"No certificate can be given. {state.detail} {state.remedy}")
        if spec.scaled and adapter.foreign:
            few = spread(len(inputs), SCALE_SAMPLES)
            logits = all_logits(adapter, inputs[few], BATCH)
            for check in check_scale(adapter, inputs[few], labels[few], logits, BATCH):
                raise InputError(f"{check.detail} {check.remedy}")
        proof = prover.prove(inputs, labels, threat)
    if proof.certified is None:
        raise InputError(f"No certificate can be given. {proof.reason}")
    return proof.certified
