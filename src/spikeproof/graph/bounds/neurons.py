"""Two ways to bound a neuron's spikes, given bounds on its currents."""

from collections.abc import Callable

import torch
from torch import Tensor

from spikeproof.graph.bounds.arithmetic import EXACT, Arithmetic
from spikeproof.nn.step import Neuron, heaviside

Firing = Callable[[Tensor], Tensor]
# From the two ends of the membrane and of the current, to those of the next membrane.
Charging = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def counts_spikes(neuron: Neuron) -> bool:
    """Whether the neuron loses no charge, so that `spike_counts` describes it."""
    return neuron.leak == 1 and not neuron.hard_reset


def spike_counts(charge: Tensor, neuron: Neuron, fire: Firing = heaviside) -> Tensor:
    """The spikes N[t] up to each step, for currents that add up to `charge` C[t]. Both are [T, ...].

        N[t] = N[t−1] + (1 if v₀ + C[t] − θ·N[t−1] ≥ θ else 0)

    Raising any C cannot lower any N, since a run that is a spike behind can at most draw level. So the counts
    for the two ends of an interval bound all counts between them, and the reset costs nothing.
    """
    count, counts = torch.zeros_like(charge[0]), []
    for so_far in charge.unbind():
        count = count + fire(so_far + neuron.initial - neuron.threshold * (count + 1))
        counts.append(count)
    return torch.stack(counts)


def membrane_bounds(
    lower: Tensor,
    upper: Tensor,
    neuron: Neuron,
    arithmetic: Arithmetic = EXACT,
    fire: Firing = heaviside,
    charge: Charging | None = None,
) -> tuple[Tensor, Tensor]:
    """Where any neuron must fire and where it may, for currents between `lower` and `upper`: [T, ...].

    The membrane is kept as an interval. Where that spans the threshold, the part that fires and the part that
    stays silent go their own ways and are joined again, which is what makes these bounds loose.
    """
    threshold, must, may = neuron.threshold, [], []
    low = high = torch.full_like(lower[0], neuron.initial)
    for least, most in zip(lower.unbind(), upper.unbind(), strict=True):
        slack: Tensor | float = 0.0
        if arithmetic.unit:
            size = low.abs().maximum(high.abs()) + least.abs().maximum(most.abs()) + threshold
            slack = arithmetic.error(size, 8)
        if charge:
            low, high = charge(low, high, least, most)
        else:
            low, high = neuron.leak * low + least - slack, neuron.leak * high + most + slack
        must.append(fire(low - threshold))
        may.append(fire(high - threshold))
        fires, silent = low >= threshold, high < threshold
        if neuron.hard_reset:
            fired_low = fired_high = torch.zeros_like(low)
        else:
            fired_low, fired_high = (low - threshold).relu(), high - threshold
        low = torch.where(silent, low, torch.where(fires, fired_low, low.minimum(fired_low)))
        high = torch.where(silent, high, torch.where(fires, fired_high, fired_high.clamp(min=threshold)))
    return torch.stack(must), torch.stack(may)
