"""Turning an input into one tensor per time step."""

import torch
from torch import Tensor, nn

from spikeproof.nn.random import RandomLayer
from spikeproof.nn.rates import within_unit_range


class DirectEncoder(nn.Module):
    """Show the same image at every step: [N, ...] -> [T, N, ...], without copying it."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps

    def forward(self, images: Tensor) -> Tensor:
        return images.expand(self.steps, *images.shape)

    def extra_repr(self) -> str:
        return f"steps={self.steps}"


class RateEncoder(RandomLayer):
    """Poisson coding: at each step a pixel in [0, 1] fires with its value as the probability.

    [N, ...] -> [T, N, ...]. The gradient passes straight through, which is exact for the expected spike.
    """

    def __init__(self, steps: int, seed: int = 0) -> None:
        super().__init__(seed)
        self.steps = steps

    def forward(self, images: Tensor) -> Tensor:
        generator = self.next_generator(images.device)
        noise = torch.rand(self.steps, *images.shape, generator=generator, device=images.device)
        return (noise < images).to(images.dtype) + (images - images.detach())

    def extra_repr(self) -> str:
        return f"steps={self.steps}"


class FrameEncoder(nn.Module):
    """Event frames already have a time axis: [N, T, ...] -> [T, N, ...]."""

    def forward(self, frames: Tensor) -> Tensor:
        return frames.transpose(0, 1).contiguous()


def poisson_spikes(x: Tensor, steps: int) -> Tensor:
    """`RateEncoder` as a function, which draws from PyTorch's global generator."""
    # In place, since at a hundred steps each copy of the sequence costs as much as a small network.
    spikes = torch.rand(steps, *x.shape, device=x.device).lt_(x.detach()).to(x.dtype)
    return spikes.add_(x - x.detach()) if x.requires_grad else spikes


def latency_spikes(x: Tensor, steps: int) -> Tensor:
    """One spike for each value in [0, 1], at the step nearest to (T - 1)(1 - x): [N, ...] -> [T, N, ...].

    For the gradient, the spike is spread over its neighbouring steps by a Gaussian that is one step wide.
    """
    due = (steps - 1) * (1 - within_unit_range(x))
    clock = torch.arange(steps, device=x.device).view(-1, *[1] * x.ndim)
    spread = (-((clock - due) ** 2) / 2).softmax(0)
    return (clock == due.round()).to(x.dtype) + (spread - spread.detach())
