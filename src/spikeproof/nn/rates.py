"""Backward passes that see a neuron's firing rate instead of its single spikes."""

import torch
from torch import Tensor


def with_gradient_of(values: Tensor, stand_in: Tensor) -> Tensor:
    """Exactly `values`, differentiated as `stand_in` is."""
    return values.detach() + (stand_in - stand_in.detach())


def within_unit_range(x: Tensor) -> Tensor:
    """`x.clamp(0, 1)` with a gradient at 0 and 1 too, where pixels and spikes lie and torch 2.16 gives none."""
    inside = x.detach().clamp(0, 1)
    return x.where(x == inside, inside)


def bptr_gain(spikes: Tensor) -> Tensor:
    """BPTR (Ding et al. 2022): the gradient passes through a neuron that fired at least once."""
    return spikes.detach().amax(0)


def rga_gain(currents: Tensor, leak: Tensor | float, threshold: Tensor | float) -> Tensor:
    """RGA (Bu et al. 2023): the slope of a piecewise linear map from the mean current to the rate."""
    mean = currents.detach().mean(0) / threshold
    gain = torch.where(mean < 1 - leak, 0.2, (0.8 + 0.2 * leak) / (1 + leak)) / threshold
    return (gain * ((mean >= 0) & (mean <= 2))).detach().to(currents.dtype)
