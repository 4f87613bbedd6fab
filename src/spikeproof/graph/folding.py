"""A spiking network as a chip holds it: blocks of neurons, and the weights between them.

Batch norm, normalization, the divisor of average pooling and the shares of a residual sum all scale or shift
a value that is linear in some spikes. Folding carries such a value as a sum of terms and a bias until it
reaches neurons, and then moves every scale into weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spikeproof.graph import Graph, Node, NotUnderstood, layers

WEIGHTED = (layers.Conv, layers.Linear)
_OBSTACLES = {
    layers.PatchKernels: "has other weights at each step. Give --set stod.kernels=false",
    layers.Clip: "is a ReLU, and only spiking networks can be folded",
}


@dataclass(frozen=True)
class Term:
    """The output of the block numbered `source`, after weights without bias, sum pooling and flattening."""

    source: int
    path: tuple[Node, ...] = ()

    @property
    def weighted(self) -> list[int]:
        """The places in `path` that have weights."""
        return [place for place, node in enumerate(self.path) if isinstance(node.layer, WEIGHTED)]

    def with_weight(self, place: int, weight: Tensor) -> "Term":
        node = replace(self.path[place], layer=replace(self.path[place].layer, weight=weight))  # type: ignore[call-arg]
        return replace(self, path=(*self.path[:place], node, *self.path[place + 1 :]))

    def weight(self, place: int) -> Tensor:
        return self.path[place].layer.settings()["weight"]


@dataclass(frozen=True)
class Block:
    """`layer` applied to the sum of the terms and a bias for each channel. Without one, that sum itself.

    The first block is the input, and the last is the `Total` over time that gives the logits.
    """

    name: str
    layer: layers.Layer | None
    terms: tuple[Term, ...]
    bias: Tensor | None
    steps: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class _Sum:
    """Σ gain·term + bias. The gains and the bias have the shape of one sample."""

    terms: tuple[tuple[Term, Tensor], ...]
    bias: Tensor
    over_time: bool = False  # whether the steps have been averaged

    def scaled(self, scale: Tensor | float, shift: Tensor | float = 0.0) -> "_Sum":
        terms = tuple((term, gain * scale) for term, gain in self.terms)
        return replace(self, terms=terms, bias=self.bias * scale + shift)

    @property
    def plain(self) -> bool:
        """Whether it is one block's output as it stands."""
        (term, gain), *others = self.terms
        return not others and not term.path and bool((gain == 1).all()) and not self.bias.any()


@torch.no_grad()
def fold(graph: Graph, input_scale: int | None = None) -> list[Block]:
    """The blocks that compute `graph`, in float64 on the CPU.

    With `input_scale`, what is subtracted from the input becomes a multiple of its inverse.
    """
    folder = _Folder(input_scale)
    nodes = graph.current().map(lambda tensor: tensor.detach().cpu().double()).nodes
    values = [folder.emit(nodes[0], nodes[0].layer, ())]
    for node in nodes[1:]:
        try:
            values.append(folder.through(node, *(values[number] for number in node.inputs)))
        except NotUnderstood as failure:
            raise NotUnderstood(f"{node.name or 'The model'} {failure}.") from None
    folder.close(
        replace(nodes[-1], name="logits"), layers.Total(steps_of(folder.blocks), mean=True), values[-1]
    )
    if not any(isinstance(block.layer, layers.Fire) for block in folder.blocks):
        raise NotUnderstood("The model has no spiking neurons.")
    return folder.blocks


def as_graph(blocks: Sequence[Block]) -> Graph:
    nodes: list[Node] = []
    ends: list[int] = []

    def add(like: Node, layer: layers.Layer, *inputs: int) -> int:
        nodes.append(replace(like, layer=layer, inputs=inputs, steps=max(nodes[n].steps for n in inputs)))
        return len(nodes) - 1

    for block in blocks:
        total, bias = None, block.bias
        for term in block.terms:
            last = ends[term.source]
            for node in term.path:
                last = add(node, node.layer, last)
            if term.path and isinstance(weights := nodes[last].layer, WEIGHTED):
                nodes[last], bias = replace(nodes[last], layer=replace(weights, bias=bias)), None
            total = last if total is None else add(nodes[last], layers.Add(), total, last)
        if total is not None and bias is not None:
            total = add(nodes[total], layers.Affine(shift=_spread(bias, len(block.shape))), total)
        if block.layer is not None:
            nodes.append(
                Node(block.name, block.layer, () if total is None else (total,), block.steps, block.shape)
            )
        ends.append(len(nodes) - 1)
    return Graph(tuple(nodes))


def steps_of(blocks: Sequence[Block]) -> int:
    return max(block.steps for block in blocks)


def takes_frames(graph: Graph) -> bool:
    return graph.nodes[0].layer.settings()["frames"]


def diagonal(gain: Tensor, like: Node) -> Node:
    """Weights that multiply each channel of the output of `like` by its gain."""
    ones = (1,) * (len(like.shape) - 1)
    weight = gain.diag().view(len(gain), len(gain), *ones)
    conv = layers.Conv(weight, None, ones, (0,) * len(ones), ones, 1)
    return replace(like, layer=conv if ones else layers.Linear(weight, None))


class _Folder:
    def __init__(self, input_scale: int | None) -> None:
        self.blocks: list[Block] = []
        self.input_scale = input_scale

    def emit(
        self, node: Node, layer: layers.Layer | None, terms: Sequence[Term], bias: Tensor | None = None
    ) -> _Sum:
        self.blocks.append(Block(node.name, layer, tuple(terms), bias, node.steps, node.shape))
        ones = torch.ones(node.shape, dtype=torch.float64)
        return _Sum(((Term(len(self.blocks) - 1), ones),), 0 * ones)

    def close(self, node: Node, layer: layers.Layer, value: _Sum) -> _Sum:
        """A block for `layer`, with each gain moved into its term's last weights."""
        bias = value.bias.reshape(len(value.bias), -1)
        typical = bias.median(1).values
        # Rounding the input's offset leaves a trace at the padded border, far below a weight's own error.
        if (bias - typical[:, None]).abs().max() > (0.1 if self.input_scale else 1e-9):
            raise NotUnderstood("has a bias that differs between the positions of a channel")
        return self.emit(node, layer, [_with_gain(term, gain, node) for term, gain in value.terms], typical)

    def through(self, node: Node, value: _Sum, other: _Sum | None = None) -> _Sum:
        match layer := node.layer:
            case layers.Fire() if not value.over_time:
                return self.close(node, layer, value)
            case layers.MaxPool() if value.plain:
                return self.emit(node, layer, [value.terms[0][0]])
            case layers.Add() if other is not None:
                if value.plain and other.plain and value.terms[0][0].source and other.terms[0][0].source:
                    return self.emit(node, None, [value.terms[0][0], other.terms[0][0]])
                return _Sum(
                    value.terms + other.terms, value.bias + other.bias, value.over_time or other.over_time
                )
            case layers.Affine():
                return value.scaled(layer.scale, layer.shift)
            case layers.BatchNorm():
                # Not rsqrt, whose last bit depends on the processor.
                scale = (1 if layer.weight is None else layer.weight) / (layer.variance + layer.eps).sqrt()
                shift = (0 if layer.bias is None else layer.bias) - scale * layer.mean
                return value.scaled(_spread(scale, len(node.shape)), _spread(shift, len(node.shape)))
            case layers.Total():
                return replace(value.scaled(1 if layer.mean else layer.steps), over_time=True)
            case layers.Reshape(shape=(_,)):
                terms = tuple((_then(term, node), gain.flatten()) for term, gain in value.terms)
                return replace(value, terms=terms, bias=value.bias.flatten())
            case layers.Select() if pool := _subsampling(layer.index, value.bias.shape):
                return self.through(replace(node, layer=pool), value)
            case layers.AveragePool(ceil_mode=False) if layer.count_padding or not any(layer.padding):
                summing = replace(node, layer=replace(layer, divisor=1))
                share = 1 / (layer.divisor or math.prod(layer.kernel))
                terms = tuple(
                    (_then(term, summing), _spread(_by_channel(gain) * share, 3).expand(node.shape))
                    for term, gain in value.terms
                )
                return replace(value, terms=terms, bias=layer.per_step(value.bias[None])[0])
            case layers.Conv(groups=1) | layers.Linear() if (
                isinstance(layer, layers.Conv) or len(node.shape) == 1
            ):
                return self._weigh(node, layer, value)
        raise NotUnderstood(
            _OBSTACLES.get(type(layer), f"has a {type(layer).__name__} layer that cannot be folded")
        )

    def _weigh(self, node: Node, layer: layers.Conv | layers.Linear, value: _Sum) -> _Sum:
        (first, gain), *others = value.terms
        padded = isinstance(layer, layers.Conv) and layer.padding != "valid" and any(layer.padding)
        if padded and first == Term(0) and not others and value.bias.any() and gain.all():
            # The padding is zero after the shift, so the shift cannot become a bias. It stays on the input.
            offset = _by_channel(value.bias / gain)
            if self.input_scale:
                offset = (offset * self.input_scale).round() / self.input_scale
            source = self.blocks[0]
            shifted = self.emit(Node("offset", layer, (), source.steps, source.shape), None, [first], offset)
            value = shifted.scaled(gain, value.bias - gain * _spread(offset, gain.ndim))
        ones, terms = torch.ones(node.shape, dtype=torch.float64), []
        for term, gain in value.terms:
            weight = layer.weight * _spread(_by_channel(gain), layer.weight.ndim - 1)
            terms.append((_then(term, replace(node, layer=replace(layer, weight=weight, bias=None))), ones))
        return replace(value, terms=tuple(terms), bias=layer.per_step(value.bias[None])[0])


def _with_gain(term: Term, gain: Tensor, node: Node) -> Term:
    """The term times a gain for each channel. Spikes that meet no weights on their way get a diagonal."""
    gain = _by_channel(gain)
    if term.weighted and len(term.path[term.weighted[-1]].shape) == len(node.shape):
        weight = term.weight(term.weighted[-1])
        return term.with_weight(term.weighted[-1], weight * _spread(gain, weight.ndim))
    return _then(term, diagonal(gain, node))


def _subsampling(index: Tensor, shape: torch.Size) -> layers.AveragePool | None:
    """Taking every n-th row and column, as a strided 1×1 convolution does, is pooling over single pixels."""
    if index.ndim != 3 or len(shape) != 3:
        return None
    rows = int(index[0, 1, 0]) // shape[2] if index.shape[1] > 1 else shape[1]
    columns = int(index[0, 0, 1]) if index.shape[2] > 1 else shape[2]
    positions = torch.arange(shape.numel()).view(shape)
    if min(rows, columns) < 1 or not torch.equal(index, positions[:, ::rows, ::columns]):
        return None
    return layers.AveragePool((1, 1), (rows, columns))


def _then(term: Term, node: Node) -> Term:
    return replace(term, path=(*term.path, node))


def _by_channel(values: Tensor) -> Tensor:
    rows = values.reshape(len(values), -1)
    if not (rows == rows[:, :1]).all():
        raise NotUnderstood("is scaled or shifted differently at the positions of a channel")
    return rows[:, 0]


def _spread(channels: Tensor, axes: int) -> Tensor:
    """One value for each channel, in a shape that broadcasts over the other axes."""
    return channels.view(-1, *[1] * (axes - 1))
