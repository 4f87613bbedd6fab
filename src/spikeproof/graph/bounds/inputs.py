"""From a threat to bounds on the model's input."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from spikeproof.attacks.shifts import cumulative_range
from spikeproof.attacks.threat import Threat
from spikeproof.graph import Graph, NotUnderstood
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.margins import needs_only_counts
from spikeproof.graph.bounds.neurons import counts_spikes
from spikeproof.graph.bounds.sparse import Sparse
from spikeproof.graph.layers import NeuronLayer


def require_bounded(threat: Threat) -> None:
    """Raise `NotUnderstood` for a threat that no interval describes well enough to prove anything."""
    if threat.norm not in ("linf", "shift", "l0"):
        raise NotUnderstood(f"Certificates cover linf, shift and l0, and not {threat.norm}.")
    if threat.norm == "l0" and not math.isfinite(threat.high - threat.low):
        raise NotUnderstood(
            "Under l0 a changed entry may take any count, so nothing can be proved. Limit the counts, as "
            "the range 0,1 does for binary frames."
        )


def are_counts(x: Tensor) -> bool:
    return torch.equal(x, x.round().abs())


def require_labels(y: Tensor, classes: int) -> None:
    if not 0 <= y.min() <= y.max() < classes:
        raise NotUnderstood(
            f"The labels run from {y.min()} to {y.max()}, and the model has {classes} classes."
        )


def require_counts(x: Tensor) -> None:
    if x.ndim < 3 or not are_counts(x):
        raise NotUnderstood("Under shift the inputs must be whole counts of events, [N, T, ...].")


def allowed_inputs(graph: Graph, x: Tensor, threat: Threat, slack: Tensor | float = 0.0) -> Interval | Sparse:
    """Bounds [T, N, ...] that hold every input which `threat` allows around `x`, with `slack` added to ε."""
    require_bounded(threat)
    frames, (low, high) = graph.nodes[0].layer, threat.limits(x)
    sequence = frames(x)
    neurons = [node.layer.neuron for node in graph.nodes if isinstance(node.layer, NeuronLayer)]
    cumulative = len(sequence) > 1 and any(map(counts_spikes, neurons))
    if threat.norm == "linf":
        reach = threat.eps * threat.shares(x) + slack
        # A clean input outside the range is still one of the inputs that the proof speaks of.
        lower, upper = (x - reach).clamp(min=low).minimum(x), (x + reach).clamp(max=high).maximum(x)
        return Interval.between(frames(lower), frames(upper))
    if threat.norm == "l0":
        # Training raises the budget gradually: between two whole numbers, each entry may move only part way.
        budget = math.ceil(threat.eps)
        down, up = (frames(room).relu() * (threat.eps / max(budget, 1)) for room in (x - low, high - x))
        return Sparse(Interval(sequence, torch.zeros_like(sequence)), down, up, budget, cumulative)
    if not frames.settings()["frames"]:
        raise NotUnderstood("Under shift the model must take the axis after the batch as its time steps.")
    counts = _shifted_counts(x, threat.eps)
    return counts if needs_only_counts(graph) else replace(counts, singles=counts.per_step())


def _shifted_counts(frames: Tensor, reach: float) -> Interval:
    """Training raises the reach gradually: one between two whole numbers gives bounds between theirs."""
    ends = zip(
        cumulative_range(frames, math.floor(reach)), cumulative_range(frames, math.ceil(reach)), strict=True
    )
    least, most = (near.lerp(far, reach % 1).transpose(0, 1) for near, far in ends)
    return Interval.between(least, most, True, (0.0, math.inf))
