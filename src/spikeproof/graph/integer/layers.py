"""The two layers that an integer network adds to a graph. They hold whole numbers in float64.

    u[t] = saturate(truncate(λ·v[t−1]) + I[t])

Firing and the reset are those of `lif_step`. λ is a multiple of 1/4096, and u saturates at 16 bits.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from spikeproof.graph.layers import Graph, Layer
from spikeproof.nn.step import Neuron, lif_step

LOWEST, HIGHEST = -(1 << 15), (1 << 15) - 1
LEAK_UNIT = 1 << 12


def charged(carried: Tensor, current: Tensor, leak: Tensor | float) -> Tensor:
    """The membrane before it saturates. Rounding the current removes the error of a convolution by FFT."""
    return (carried * leak).trunc() + current.round()


@dataclass(frozen=True, eq=False)
class Round(Layer):
    """The whole number nearest to scale·x."""

    whole_numbers: ClassVar[bool] = True  # Every sum after this layer is exact.
    scale: int

    def per_step(self, x: Tensor) -> Tensor:
        return (x.double() * self.scale).round()


@dataclass(frozen=True, eq=False)
class IntegerFire(Layer):
    """A layer of integer neurons. A constant input is their current at each of the `steps`."""

    neuron: Neuron
    steps: int

    def __call__(self, *inputs: Tensor) -> Tensor:
        leak, threshold, hard_reset, initial = self.neuron
        carried, spikes = inputs[0].new_tensor(initial), []
        for current in inputs[0].expand(self.steps, *inputs[0].shape[1:]):
            membrane = charged(carried, current, leak).clamp(LOWEST, HIGHEST)
            step = lif_step(0.0, membrane, 1.0, threshold, hard_reset)
            carried = step.carried
            spikes.append(step.spikes)
        return torch.stack(spikes)


class GraphNetwork(nn.Module):
    """A model that knows its own graph, or why it has none. `walk` asks it, and watches no pass."""

    def graph(self) -> Graph:
        raise NotImplementedError
