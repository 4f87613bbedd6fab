"""One time step of a leaky integrate-and-fire neuron, as a pure function.

    u[t] = λ·(u[t−1] − θ·s[t−1]) + I[t]     soft reset (STOD, Eq. 1)
    u[t] = λ·u[t−1]·(1 − s[t−1]) + I[t]     hard reset
    s[t] = 1 where u[t] ≥ θ

`LIF` loops over this step, and the fused kernels, the bounds and the export are tested against it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Neuron(NamedTuple):
    """The numbers that decide a plain neuron's spikes. `initial` is the membrane before the first step."""

    leak: float
    threshold: float
    hard_reset: bool
    initial: float


class NeuronStep(NamedTuple):
    """What happened in one step. `membrane` is taken before the reset, and `carried` after it."""

    spikes: Tensor
    membrane: Tensor
    distance: Tensor
    threshold: Tensor | float
    carried: Tensor


def heaviside(distance: Tensor) -> Tensor:
    """1 where the membrane has reached the threshold, else 0."""
    return (distance >= 0).to(distance.dtype)


def lif_step(
    carried: Tensor | float,
    current: Tensor,
    leak: Tensor | float,
    threshold: Tensor | float | Callable[[Tensor], Tensor | float],
    hard_reset: bool,
    *,
    fire: Callable[[Tensor], Tensor] = heaviside,
    detach_reset: bool = False,
    jitter: Tensor | None = None,
) -> NeuronStep:
    """Leak the membrane that the last step left, add the current, fire and reset.

    A `threshold` that adapts is a function of the new membrane. `fire` turns the distance to the threshold
    into spikes, and is the place for a surrogate gradient. `jitter` is noise on the membrane.
    """
    leaked = leak * carried
    membrane = (leaked if jitter is None else leaked + jitter) + current
    level = threshold(membrane) if callable(threshold) else threshold
    distance = membrane - level
    spikes = fire(distance)
    fired = spikes.detach() if detach_reset else spikes
    carried = membrane * (1 - fired) if hard_reset else membrane - level * fired
    return NeuronStep(spikes, membrane, distance, level, carried)


def spike_train(currents: Tensor, neuron: Neuron, fire: Callable[[Tensor], Tensor] = heaviside) -> Tensor:
    """The spikes [T, ...] of a plain neuron for currents [T, ...]."""
    carried: Tensor | float = neuron.initial
    spikes = []
    for current in currents.unbind():
        step = lif_step(carried, current, neuron.leak, neuron.threshold, neuron.hard_reset, fire=fire)
        carried = step.carried
        spikes.append(step.spikes)
    return torch.stack(spikes)
