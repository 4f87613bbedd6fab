"""The module that every built-in architecture becomes."""

from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError, unknown
from spikeproof.models.recompute import recomputed
from spikeproof.nn.blocks import over_time
from spikeproof.nn.encoders import FrameEncoder
from spikeproof.nn.modes import evaluating
from spikeproof.nn.neuron import LIF
from spikeproof.nn.random import seeded_draws


class Classifier(nn.Module):
    """A batch of samples of `shape` in; logits [N, classes] out. Images lie in [0, 1], and time is the first axis.

    `layers` run in order on [T, N, ...]: `encoder`, `normalize`, the architecture's `stem` and `stage1`,
    `stage2`, ..., then `head`. Defenses insert their own between them.
    """

    def __init__(self, layers: Mapping[str, nn.Module], shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(OrderedDict(layers))
        self.shape, self.classes = shape, classes
        self.recompute = False

    def forward(self, x: Tensor) -> Tensor:
        return self.step_logits(x).mean(0)

    def step_logits(self, x: Tensor) -> Tensor:
        """The logits of each time step, [T, N, classes]."""
        return self.output_of("head", x)

    def output_of(self, position: str, x: Tensor) -> Tensor:
        """Run the layers up to and including the one named `position`."""
        if not isinstance(x, Tensor):
            raise InputError(f"This model takes a tensor, and got {type(x).__name__}. Use torch.as_tensor.")
        timed = int(isinstance(self.layers[0], FrameEncoder))
        if x.ndim != len(self.shape) + 1 or x.shape[1 + timed] != self.shape[timed]:
            raise InputError(f"This model takes a batch of {list(self.shape)}, and got {list(x.shape)}.")
        if not timed and not x.is_floating_point():
            raise InputError(f"This model takes floats in [0, 1], and got {x.dtype}. Divide bytes by 255.")
        for layer in list(self.layers)[: self._index(position) + 1]:
            x = recomputed(layer, x) if self.recompute and self.training else layer(x)
        return x

    def shape_after(self, position: str) -> tuple[int, ...]:
        """[T, ...] for one sample after the layer named `position`."""
        sample = next(self.parameters()).new_zeros(1, *self.shape)
        with torch.no_grad(), evaluating(self), seeded_draws(self, 0):
            return tuple(self.output_of(position, sample)[:, 0].shape)

    def insert_after(self, position: str, name: str, layer: nn.Module) -> None:
        layers = list(self.layers.named_children())
        layers.insert(self._index(position) + 1, (name, layer))
        self.layers = nn.Sequential(OrderedDict(layers))

    @property
    def positions(self) -> list[str]:
        return [name for name, _ in self.layers.named_children()]

    def _index(self, position: str) -> int:
        if position not in self.positions:
            raise unknown("position", position, self.positions)
        return self.positions.index(position)


class Normalize(nn.Module):
    """(x − mean) / std per channel, on [T, N, C, ...] with `others` more axes. It starts as the identity."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int, others: int = 2) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, *[1] * others))
        self.register_buffer("std", torch.ones(channels, *[1] * others))

    def forward(self, x: Tensor) -> Tensor:
        if x.stride(0) == 0:
            return ((x[0] - self.mean) / self.std).expand_as(x)
        return (x - self.mean) / self.std

    def fit(self, samples: Tensor) -> None:
        """Take the mean and deviation of `samples`, [N, C, ...]."""
        std, mean = torch.std_mean(samples, dim=(0, *range(2, samples.ndim)), keepdim=True)
        self.mean.copy_(mean[0])
        self.std.copy_(torch.where(std[0] > 1e-3, std[0], 1.0))


class PerStep(nn.Sequential):
    """Ordinary layers, applied to each step of [T, N, ...]."""

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = over_time(layer, x)
        return x


def step_logits(model: nn.Module, x: Tensor) -> Tensor:
    """[T, N, classes] from any model. One without a `step_logits` method counts as a single step."""
    method = getattr(model, "step_logits", None)
    return method(x) if method else model(x)[None]


def is_spiking(model: nn.Module) -> bool:
    return any(isinstance(module, LIF) for module in model.modules())
