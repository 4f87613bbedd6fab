"""One core of a chip such as Speck: a convolution without bias, and neurons without leak.

An event adds its weight to each membrane that it reaches. A membrane that is then at its threshold fires once,
and none falls below the floor. The sources are `docs/speck` and `backend/dynapcnn` in Sinabs 3.1.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from spikeproof.graph.layers import Pair
from spikeproof.nn import faster
from spikeproof.nn.step import LOWEST

Shape = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Core:
    """Events arrive at the addresses `inputs`, and squares of `pool` of them share their synapses.

    A dense layer is a convolution whose kernel covers its input, as on the chip.
    """

    name: str
    inputs: Shape
    weight: Tensor  # [channels, input channels, height, width]
    threshold: float
    pool: int = 1
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    floor: float = LOWEST
    hard_reset: bool = False  # A spike sets the membrane to zero. Otherwise it takes the threshold away.

    @property
    def pooled(self) -> Shape:
        channels, height, width = self.inputs
        return channels, height // self.pool, width // self.pool

    @property
    def neurons(self) -> Shape:
        sides = zip(self.pooled[1:], self.weight.shape[2:], self.stride, self.padding, strict=True)
        height, width = ((side + 2 * edge - kernel) // stride + 1 for side, kernel, stride, edge in sides)
        return len(self.weight), height, width

    @property
    def dense(self) -> bool:
        return self.weight.shape[1:] == self.pooled and self.padding == (0, 0)

    def charge(self, counts: Tensor, weight: Tensor) -> Tensor:
        """What events [..., *inputs] bring to each neuron through `weight`, which stands in for the core's own."""
        images = self.pool_events(counts)
        if self.dense:  # Channels come last in memory, and this order copies only the weights.
            charges = faster.linear(images.movedim(1, -1).flatten(1), weight.movedim(1, -1).flatten(1))[
                ..., None, None
            ]
        else:
            charges = F.conv2d(images, weight, None, self.stride, self.padding)
        return charges.unflatten(0, counts.shape[:-3])

    def operations(self, counts: Tensor) -> Tensor:
        """[...]: how many membranes the events [..., *inputs] reach in all."""
        reached = self.charge(counts, counts.new_ones(1, *self.weight.shape[1:]))
        return len(self.weight) * reached.flatten(-3).sum(-1)

    def least_leads(self, fewest: Tensor, most: Tensor, own: Tensor, others: Tensor) -> Tensor:
        """[N, neurons] of a dense core: the least by which the charge through `own` [N, ...] passes that through
        each row of `others`, for totals of events between `fewest` and `most` [N, *inputs].

        The weights are subtracted first, so that what both have in common cancels.
        """
        differences = (own[:, None] - others).flatten(2)
        fewest, most = (self.pool_events(counts).flatten(1)[..., None] for counts in (fewest, most))
        return (differences @ fewest + differences.clamp(max=0) @ (most - fewest))[..., 0]

    def pool_events(self, counts: Tensor) -> Tensor:
        """From [..., *inputs] to one batch of [*pooled]."""
        images = counts.reshape(-1, *self.inputs)
        return F.avg_pool2d(images, self.pool, divisor_override=1) if self.pool > 1 else images
