"""Looking into the model for the audit's own search, and finding how many inputs of a population fit one pass."""

from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from spikeproof.adapters.adapter import Adapter
from spikeproof.adapters.foreign.adapter import ForeignAdapter
from spikeproof.attacks.interior import Interior, look_inside, work_of
from spikeproof.attacks.threat import COUNTED
from spikeproof.auditing.setup.case import Case
from spikeproof.auditing.setup.preflight import Findings, spread
from spikeproof.errors import InputError

SAMPLES = 24
CROWD, CROWD_WORK = 1024, 3e8
# Rounding differs with the size of a batch, and may flip a spike here and there.
ALIKE = 0.9


def interior_of(case: Case, model: Adapter, findings: Findings) -> Interior:
    x = case.samples.x[spread(len(case.samples.x), min(SAMPLES, findings.batch_size))].to(model.device)
    numbers = sum(tensor.numel() for tensor in chain(model.model.parameters(), model.model.buffers()))
    continuous = case.plan.options.norm not in COUNTED

    def forward(x: Tensor) -> Tensor:
        with model.draw(0):
            return model.forward(x)

    if model.fixed_batch or findings.batch_size < 3:
        return Interior(work_of(forward, x, numbers))
    return look_inside(forward, x, numbers, continuous, steady=not findings.randomized)


def crowd_for(case: Case, model: Adapter, findings: Findings, interior: Interior) -> int:
    """More than the audit's batch size, if the model is small and takes that, and the user has set no limit."""
    size, usual = min(CROWD, int(CROWD_WORK / interior.work)), findings.batch_size
    if (
        size <= usual
        or findings.randomized
        or model.fixed_batch
        or "batch_size" in case.plan.options.model_fields_set
    ):
        return usual
    x = case.samples.x[spread(len(case.samples.x), usual)].to(model.device)
    rows = torch.arange(size) % len(x)
    try:
        alike = model.logits(x[rows]).isclose(model.logits(x)[rows], 1e-3, 1e-4).all(1)
    except InputError:
        return usual
    return size if alike.float().mean() > ALIKE else usual


def past_the_encoder(findings: Findings, model: Adapter, interior: Interior) -> Findings:
    """A search that chooses among an encoder's spike trains needs no gradient of the encoder."""
    if not (interior.encoder and isinstance(model, ForeignAdapter) and model.reaches_all_but_encoder()):
        return findings
    chose = "Chose among the spike trains that the encoder can give each entry."
    checks = [
        check.model_copy(update={"escalation": chose, "resolved": True})
        if check.name == "spiking-layers" and not check.passed
        else check
        for check in findings.checks
    ]
    return replace(findings, checks=checks)
