"""Preparing the audited model and those that attacks transfer from, and looking at each."""

from contextlib import ExitStack

import torch

from spikeproof.adapters.adapter import Adapter
from spikeproof.adapters.state import Snapshot
from spikeproof.adapters.wrapped import Wrapped, first_tensor
from spikeproof.auditing.setup.case import Case
from spikeproof.auditing.setup.preflight import Findings, inspect_model, inspect_predictions, spread
from spikeproof.auditing.setup.refusals import refuse_misfits
from spikeproof.models.twin import relu_twin
from spikeproof.ranks import on_first_rank

PREFLIGHT_SAMPLES = 16

Sources = dict[str, tuple[Wrapped, Findings]]


def inspect_case(case: Case, stack: ExitStack) -> tuple[Wrapped, Findings, Sources]:
    """Prepare the model and its sources for as long as `stack` lasts, and look at each."""
    samples, options = case.samples, case.plan.options
    device = first_tensor(case.adapter.model).device
    few = spread(len(samples.y), min(PREFLIGHT_SAMPLES, options.batch_size))
    classes = len(case.subject.classes)

    def inspected(adapter: Adapter) -> tuple[Wrapped, Findings]:
        x, y = samples.x[few].to(device), samples.y[few].to(device)
        model = Wrapped(adapter)
        with torch.enable_grad():
            stack.enter_context(adapter.prepared(x.to(model.dtype), options.batch_size, classes))
        snapshot = Snapshot(adapter.model)
        stack.callback(snapshot.rewind)
        findings = inspect_model(model, x, y, snapshot)
        if adapter is case.adapter:
            findings = inspect_predictions(model, findings, samples.x, samples.y, classes, options.batch_size)
        return model, on_first_rank(lambda: findings)

    # A copy could not be driven as another library's model is, so only a plain adapter gets a twin.
    twin = relu_twin(case.adapter.model) if type(case.adapter) is Adapter else None
    model, findings = inspected(case.adapter)
    others = {"source": case.source, "twin": None if twin is None else Adapter(twin)}
    sources = {name: inspected(adapter) for name, adapter in others.items() if adapter is not None}
    refuse_misfits(case, findings, {name: found for name, (_, found) in sources.items()})
    return model, findings, sources
