"""Preparing the audited model and those that attacks transfer from, and looking at each."""

from contextlib import ExitStack
from dataclasses import replace

import torch

from spikeproof.adapters.adapter import Adapter
from spikeproof.auditing.setup.case import Case
from spikeproof.auditing.setup.memory import batch_size_for, room_for
from spikeproof.auditing.setup.preflight import Findings, inspect_model, inspect_predictions
from spikeproof.auditing.setup.refusals import refuse_misfits
from spikeproof.data.sampling import spread
from spikeproof.models.twin import relu_twin
from spikeproof.ranks import on_first_rank

PREFLIGHT_SAMPLES = 16

Sources = dict[str, tuple[Adapter, Findings]]


def inspect_case(case: Case, stack: ExitStack, batch_size: int | None) -> tuple[Adapter, Findings, Sources]:
    """Prepare the model and its sources for as long as `stack` lasts, and look at each.

    Without a `batch_size`, a GPU's memory decides it.
    """
    samples, options = case.samples, case.plan.options
    few = spread(len(samples.y), min(PREFLIGHT_SAMPLES, options.batch_size))
    x, y = samples.x[few].to(case.adapter.device), samples.y[few].to(case.adapter.device)
    classes = len(case.subject.classes)

    def inspected(adapter: Adapter) -> tuple[Adapter, Findings]:
        with torch.enable_grad():
            stack.enter_context(adapter.prepared(x, options.batch_size, classes))
        findings = inspect_model(adapter, x, y)
        if adapter is case.adapter:
            room = room_for(adapter.repaired(findings.unsquash), x, findings.routes[0], findings.randomized)
            # A source may need far more memory than the model.
            size = batch_size or batch_size_for(adapter, x, 0 if case.source else room) or options.batch_size
            findings = inspect_predictions(case, replace(findings, room=room), size)
        findings = on_first_rank(lambda: findings)
        repaired = adapter.repaired(findings.unsquash)
        # No copy could follow noise or state that the audit does not control.
        return repaired.with_copies(x) if findings.holdable else repaired, findings

    # A copy could not be driven as another library's model is, so only a built-in model gets a twin.
    twin = relu_twin(case.adapter.model) if case.adapter.built_in else None
    model, findings = inspected(case.adapter)
    others = {"source": case.source, "twin": None if twin is None else Adapter(twin)}
    sources = {name: inspected(adapter) for name, adapter in others.items() if adapter is not None}
    refuse_misfits(case, findings, {name: found for name, (_, found) in sources.items()})
    return model, findings, sources
