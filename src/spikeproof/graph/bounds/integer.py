"""The rules for an integer network, whose sums are exact and whose membranes saturate.

The bounds hold with saturation and without it. So a certificate also covers the network's NIR file, which
cannot say how wide a membrane is.
"""

import torch
from torch import Tensor

from spikeproof.graph import NotUnderstood
from spikeproof.graph.bounds.arithmetic import Arithmetic
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.neurons import counts_spikes, membrane_bounds, spike_counts
from spikeproof.graph.bounds.rules import SPIKES, bound
from spikeproof.graph.integer.layers import HIGHEST, LOWEST, IntegerFire, Round, charged
from spikeproof.nn.step import Neuron, heaviside


@bound.register
def _rounded(layer: Round, arithmetic: Arithmetic, x: Interval) -> Interval:
    if not x.cumulative:
        return Interval.between(layer(x.lower), layer(x.upper))
    if layer.scale != 1 or (x.lower % 1).any() or (x.upper % 1).any():
        raise NotUnderstood(
            "An integer network rounds each frame, so under shift it needs whole event counts."
        )
    return x


@bound.register
def _integer_spikes(layer: IntegerFire, arithmetic: Arithmetic, x: Interval) -> Interval:
    neuron, steps = layer.neuron, layer.steps
    if not counts_spikes(neuron):
        x = x.per_step()
        lower, upper = (end.round().expand(steps, *end.shape[1:]) for end in (x.lower, x.upper))

        def charge(low: Tensor, high: Tensor, least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
            low, high = charged(low, least, neuron.leak), charged(high, most, neuron.leak)
            return low.clamp(max=HIGHEST), high.clamp(min=LOWEST)

        return Interval.between(*membrane_bounds(lower, upper, neuron, charge=charge), span=SPIKES)
    # A constant current from 0 to θ keeps the membrane below 2θ, and any other fires always or never.
    harmless = len(x.centre) == 1 and 0 <= neuron.initial < neuron.threshold <= HIGHEST // 2
    x = x.running(steps)
    lower, upper = x.lower.round(), x.upper.round()
    if harmless:
        return Interval.between(spike_counts(lower, neuron), spike_counts(upper, neuron), True, SPIKES)
    return Interval.between(*_saturating_counts(lower, upper, neuron), True, SPIKES)


def _saturating_counts(lower: Tensor, upper: Tensor, neuron: Neuron) -> tuple[Tensor, Tensor]:
    """Bounds on the spikes up to each step, for a charge C between `lower` and `upper`.

    By step t the lower limit has added a charge G[t] and the upper has taken L[t] away, so the neuron counts
    as a plain one does under C + G − L. Each grows only as far as the membrane would pass its limit, and both
    are bounded from the ends of C and of the counts.
    """
    theta, counts = neuron.threshold, []
    fewest = most = gained = lost = torch.zeros_like(lower[0])
    for least, greatest in zip(lower + neuron.initial, upper + neuron.initial, strict=True):
        gained, lost = (
            gained.maximum(LOWEST - (least - lost - theta * most)),
            lost.maximum(greatest + gained - theta * fewest - HIGHEST),
        )
        fewest = fewest + heaviside(least - lost - theta * (fewest + 1))
        most = most + heaviside(greatest + gained - theta * (most + 1))
        counts.append(torch.stack([fewest, most]))
    return torch.stack(counts)[:, 0], torch.stack(counts)[:, 1]
