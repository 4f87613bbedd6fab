"""The two layers that an integer network adds to a graph. They hold whole numbers in float64.

    u[t] = saturate(truncate(λ·v[t−1]) + I[t])

Firing and the reset are those of `neuron_step`. λ is a multiple of 1/4096, and u saturates at 16 bits.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from spikeproof.graph.layers import Graph, Layer, Round
from spikeproof.nn.step import HIGHEST, LOWEST, Neuron, spike_train

__all__ = ["HIGHEST", "LOWEST", "Round"]
LEAK_UNIT = 1 << 12


def charged(carried: Tensor, current: Tensor, leak: Tensor | float) -> Tensor:
    """The membrane before it saturates. Rounding the current removes the error of a convolution by FFT."""
    return (carried * leak).trunc() + current.round()


@dataclass(frozen=True, eq=False)
class IntegerFire(Layer):
    """A layer of integer neurons. A constant input is their current at each of the `steps`."""

    neuron: Neuron
    steps: int

    def __call__(self, *inputs: Tensor) -> Tensor:
        currents = inputs[0].expand(self.steps, *inputs[0].shape[1:])
        return spike_train(currents, self.neuron._replace(integer=True, saturates=True))


class GraphNetwork(nn.Module):
    """A model that knows its own graph, or why it has none. `walk` asks it, and watches no pass."""

    def graph(self) -> Graph:
        raise NotImplementedError
