"""The margins of a network's last layers.

Where the logits come from a linear head, its two rows of weights are subtracted before they are bounded, so that
what both classes have in common cancels.
"""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spikeproof.graph import Graph, layers
from spikeproof.graph.bounds.arithmetic import EXACT, LARGEST, Arithmetic
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.rules import AFFINE_ROUNDINGS, bound, roundings


class Margins(NamedTuple):
    """The true class's logit minus each logit, [N, classes]: at its lower bound, and at the interval's centre."""

    lowest: Tensor
    central: Tensor


class Head(NamedTuple):
    """A linear layer, integrators, a readout, a positive factor and a softmax, each of which may be absent."""

    linear: layers.Linear | None = None
    integrators: layers.Integrate | None = None
    readout: layers.Total | layers.LastStep = layers.Total(1, mean=False)
    factor: float = 1.0
    softmax: bool = False
    roundings: int = 0  # after the readout

    def margins(self, x: Interval, y: Tensor, arithmetic: Arithmetic) -> Margins:
        """Before the softmax, for the head's input x."""
        if self.linear is None:
            lowest, central = self._apart(x, y, arithmetic)
        elif self.integrators is None:
            lowest, central = self._summed(self.linear, x, y, arithmetic)
        else:
            lowest, central = self._integrated(self.linear, self.integrators, x, y, arithmetic)
        # The factor comes last, so that a tie between two logits of an integer network stays exact.
        return Margins(lowest * self.factor, central * self.factor)

    def _apart(self, logits: Interval, y: Tensor, arithmetic: Arithmetic) -> Margins:
        logits = arithmetic.widen(logits.per_step(), self.roundings)
        return Margins(logits.lower[0].gather(1, y[:, None]) - logits.upper[0], _leads(logits.centre[0], y))

    def _summed(self, linear: layers.Linear, x: Interval, y: Tensor, arithmetic: Arithmetic) -> Margins:
        weight, total = linear.weight, self.readout
        if isinstance(total, layers.LastStep):
            x, total = bound(total, arithmetic, x), layers.Total(1, mean=False)
        bias, steps = weight.new_zeros(len(weight)) if linear.bias is None else linear.bias, total.steps
        sums = x.total(steps)
        central = _leads(sums.centre[0] @ weight.T + steps * bias, y)
        lowest = central - _spread(weight, sums.radius, y)[0]
        if arithmetic.unit:
            # The model rounds each logit on its own, so these errors do not cancel.
            count, size = roundings(linear) + steps + 2 + self.roundings, x.over(steps).size().sum(0)
            errors = arithmetic.error(size, count) @ weight.abs().T + steps * arithmetic.error(
                bias.abs(), count
            )
            lowest = lowest - errors - errors.gather(1, y[:, None])
        return Margins(lowest / steps, central / steps) if total.mean else Margins(lowest, central)

    def _integrated(
        self,
        linear: layers.Linear,
        integrators: layers.Integrate,
        x: Interval,
        y: Tensor,
        arithmetic: Arithmetic,
    ) -> Margins:
        """All classes pass through one linear filter, and so does the difference of two."""

        def through(x: Interval, arithmetic: Arithmetic, *first: layers.Layer) -> Interval:
            return reduce(
                lambda x, layer: bound(layer, arithmetic, x), (*first, integrators, self.readout), x
            )

        steps = x.per_step()
        exact, spread = through(steps, EXACT, linear), _spread(linear.weight, steps.radius, y)
        central = _leads(exact.centre[0], y)
        lowest = central - through(Interval(torch.zeros_like(spread), spread), EXACT).radius[0]
        if arithmetic.unit:
            errors = (
                arithmetic.widen(through(steps, arithmetic, linear), self.roundings).radius - exact.radius
            )[0]
            lowest = lowest - errors - errors.gather(1, y[:, None])
        if x.cumulative:
            lowest = lowest.maximum(self._apart(through(x, arithmetic, linear), y, arithmetic).lowest)
        return Margins(lowest, central)


def split_head(graph: Graph, sparse: bool) -> tuple[Graph, Head]:
    """The graph before its head, and the head."""
    nodes, head = list(graph.nodes), Head()

    def take(kind: Any, fits: Any = bool) -> Any:
        last = nodes[-1]
        wanted = last.inputs == (len(nodes) - 2,) and isinstance(last.layer, kind) and fits(last.layer)
        return nodes.pop().layer if wanted else None

    def is_factor(layer: layers.Affine) -> bool:
        return (
            not layer.tensors()
            and bool(layer.shift == 0)
            and bool(1 / LARGEST < head.factor * layer.scale < LARGEST)
        )

    def is_one_filter(layer: layers.Integrate) -> bool:
        neuron = layer.neuron
        linear = not (neuron.most_spikes or graph.whole_numbers) and neuron.floor is None
        return linear and all(tensor.numel() == 1 for tensor in layer.tensors())

    if take(layers.Softmax):
        head = Head(softmax=True, roundings=AFFINE_ROUNDINGS)
    while scaling := take(layers.Affine, is_factor):
        head = head._replace(factor=head.factor * scaling.scale, roundings=head.roundings + AFFINE_ROUNDINGS)
    before, readout = tuple(nodes), take(layers.Total | layers.LastStep)
    integrators = readout and take(layers.Integrate, is_one_filter)
    # A head that reads the input itself spends an l0 budget as a first layer does.
    hidden = any(isinstance(node.layer, layers.Weighted) for node in nodes[:-1])
    if (hidden or not sparse) and len(nodes[-1].shape) == 1 and (linear := take(layers.Linear)):
        head = head._replace(linear=linear, integrators=integrators, readout=readout or head.readout)
        return Graph(tuple(nodes)), head
    return Graph(before), head


def _leads(logits: Tensor, y: Tensor) -> Tensor:
    return logits.gather(1, y[:, None]) - logits


def _spread(weight: Tensor, radius: Tensor, y: Tensor) -> Tensor:
    """How far inputs of that radius [T, N, F] can move each lead: [T, N, classes]."""
    own = torch.embedding(weight, y)  # On a GPU, the gradient of `index_select` differs from run to run.
    return ((own[:, None] - weight).abs() @ radius.permute(1, 2, 0)).permute(2, 0, 1)
