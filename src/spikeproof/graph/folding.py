"""A spiking network as a chip holds it: neurons, and the weights between them.

Batch norm, normalization, a neuron's gain, the divisor of average pooling and the shares of a residual sum all
scale or shift a value that is linear in some spikes. Folding carries such a value as a sum of terms and a bias
until it reaches neurons or the logits, and then moves every scale into weights.

In the folded graph each of those sums has nodes of its own, and its bias comes last. Pooling only adds up or
takes a maximum, and an `Affine` only shifts, but for one after the readout, which scales the logits.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spikeproof.graph import Graph, Node, NotUnderstood, layers
from spikeproof.graph.membranes import (
    as_tensor,
    centred,
    compact,
    counted,
    everywhere,
    input_gain,
    one_number,
)
from spikeproof.graph.rewriting import as_convolution, placing, subsampling
from spikeproof.nn.step import Number

WEIGHTED = (layers.Conv, layers.Linear)
_OBSTACLES = {
    layers.PatchKernels: "has other weights at each step. Give --set stod.kernels=false",
    layers.Clip: "is a ReLU, and only spiking networks can be folded. Use a spiking model",
    layers.Delay: "closes a cycle or delays a weighted sum. Only a feed-forward network can be folded",
    layers.MaxPool: "takes the maximum of a sum of branches. Pool their spikes instead",
    layers.Linear: "weighs only the last of several axes. Flatten its input, or use a convolution",
    layers.AveragePool: "averages windows of different sizes. Use ceil_mode=False and count_include_pad=True",
    layers.Softmax: "is a softmax before the end, which a chip lacks. Leave it out",
    layers.AdaptiveMaxPool: "pools windows of different sizes. Pool to a size that divides the input's",
    layers.AdaptivePool: "averages windows of different sizes. Pool to a size that divides the input's",
}


@dataclass(frozen=True)
class _Term:
    """`gain` times the output of the folded node `source` after `path`, whose weights have no bias."""

    source: int
    gain: Tensor
    path: tuple[Node, ...] = ()

    def then(self, node: Node, gain: Tensor) -> "_Term":
        return _Term(self.source, gain.expand(node.shape), (*self.path, node))

    @property
    def last_weights(self) -> int | None:
        return max((n for n, node in enumerate(self.path) if isinstance(node.layer, WEIGHTED)), default=None)

    def with_last_weights(self, **settings: Tensor) -> "_Term":
        path, place = list(self.path), self.last_weights
        assert place is not None
        path[place] = replace(path[place], layer=replace(path[place].layer, **settings))
        return replace(self, path=tuple(path))


@dataclass(frozen=True)
class _Sum:
    """Σ terms + bias. The gains and the bias have the shape of one sample."""

    terms: tuple[_Term, ...]
    bias: Tensor
    readout: layers.Readout | None = None  # that it has passed, which the folded graph puts last

    def scaled(self, scale: Number, shift: Number = 0.0) -> "_Sum":
        terms = tuple(replace(term, gain=term.gain * scale) for term in self.terms)
        return replace(self, terms=terms, bias=self.bias * scale + shift)

    @property
    def plain(self) -> bool:
        """Whether it is one node's output as it stands."""
        term, *others = self.terms
        return not (others or term.path or self.readout or self.bias.any()) and everywhere(term.gain == 1)


@torch.no_grad()
def fold(graph: Graph, scale: Number | None = None, offset: Number = 0.0) -> Graph:
    """The same function, in float64 on the CPU.

    With `scale`, the input becomes round(scale·x) − offset, and all else that is subtracted from it is whole.
    """
    first, *nodes = (
        without_softmax(graph.current()).map(lambda t: t.detach().cpu(), every=True).map(Tensor.double).nodes
    )
    folder = _Folder(whole_inputs=scale is not None)
    values = [folder.emit(first, first.layer)]
    if scale is not None:
        values[0] = folder.emit(replace(first, name="levels"), layers.Round(scale), 0)
        if not everywhere(offset == 0):
            values[0] = folder.emit(replace(first, name="offset"), layers.Affine(shift=-offset), 1)
        values[0] = values[0].scaled(1 / as_tensor(scale), offset / as_tensor(scale))
    try:
        for node in nodes:
            if max(node.inputs) >= len(values):
                raise NotUnderstood(_OBSTACLES[layers.Delay])
            values.append(folder.through(node, *(values[number] for number in node.inputs)))
        folder.read_out(replace(node, name="logits"), values[-1])
    except NotUnderstood as failure:
        raise NotUnderstood(f"{node.name or 'The model'} {failure}.") from None
    if not any(isinstance(node.layer, layers.Fire) for node in folder.nodes):
        raise NotUnderstood("The model has no spiking neurons.")
    return Graph(tuple(folder.nodes))


def without_softmax(graph: Graph) -> Graph:
    """One at the end changes no class, and a chip has no use for it."""
    return Graph(graph.nodes[:-1]) if isinstance(graph.nodes[-1].layer, layers.Softmax) else graph


def summed(nodes: Sequence[Node], number: int) -> list[int]:
    """The nodes of a folded graph that make the sum which node `number` takes, back to its last weights."""
    found = []
    for source in nodes[number].inputs:
        if isinstance(nodes[source].layer, WEIGHTED):
            found.append(source)
        elif earlier := not isinstance(nodes[source].layer, layers.NeuronLayer) and summed(nodes, source):
            found += [*earlier, source]
    return found


def by_channel(values: Tensor) -> Tensor | None:
    """The value of each channel, if it is the same at all positions."""
    rows = values.reshape(len(values), -1)
    return rows[:, 0] if torch.allclose(rows, rows[:, :1], rtol=1e-12, atol=1e-12) else None


def spread(channels: Tensor, axes: int) -> Tensor:
    """One value for each channel, in a shape that broadcasts over the other axes."""
    return channels.view(-1, *[1] * (axes - 1))


def mixing(matrix: Tensor, axes: int, bias: Tensor | None = None) -> layers.Conv | layers.Linear:
    """The weights that apply `matrix` to the channels at each position of a sample with so many axes."""
    ones = (1,) * (axes - 1)
    if not ones:
        return layers.Linear(matrix, bias)
    return layers.Conv(matrix.view(*matrix.shape, *ones), bias, ones, (0,) * len(ones), ones, 1)


class _Folder:
    def __init__(self, whole_inputs: bool) -> None:
        self.nodes: list[Node] = []
        self.whole_inputs = whole_inputs

    def emit(self, node: Node, layer: layers.Layer, *inputs: int) -> _Sum:
        steps = node.steps
        if inputs and not isinstance(layer, layers.NeuronLayer | layers.Delay):
            steps = 1 if isinstance(layer, layers.Readout) else max(self.nodes[n].steps for n in inputs)
        self.nodes.append(Node(node.name, layer, inputs, steps, node.shape))
        ones = torch.ones(node.shape, dtype=torch.float64)
        return _Sum((_Term(len(self.nodes) - 1, ones),), 0 * ones)

    def through(self, node: Node, value: _Sum, *others: _Sum) -> _Sum:
        term = value.terms[0]
        match layer := node.layer:
            case layers.NeuronLayer() if not value.readout:
                return self._neurons(node, layer, value)
            case layers.Round():
                return value.scaled(layer.scale) if self.whole_inputs else self.emit(node, layer, term.source)
            case layers.Delay() if value.plain and everywhere(layer.initial == 0):
                return self.emit(node, layer, term.source)
            case layers.Add():
                return self._add(node, value, *others)
            case layers.Affine():
                return value.scaled(layer.scale, layer.shift)
            case layers.BatchNorm():
                # Not rsqrt, whose last bit depends on the processor.
                scale = (1 if layer.weight is None else layer.weight) / (layer.variance + layer.eps).sqrt()
                shift = (0 if layer.bias is None else layer.bias) - scale * layer.mean
                return value.scaled(spread(scale, len(node.shape)), spread(shift, len(node.shape)))
            case layers.Total():
                total = value.readout or replace(layer, mean=True)
                return replace(value.scaled(1 if layer.mean else layer.steps), readout=total)
            case layers.LastStep():
                return replace(value, readout=value.readout or layer)
            case layers.Peak() if not value.readout:
                return self.emit(node, layer, self._close(node, value))
            case layers.Select() if pool := subsampling(layer.index, value.bias.shape):
                return self.through(replace(node, layer=pool), value)
            case layers.Reshape() | layers.Select():
                terms = tuple(self._rearranged(term, node, _moved(layer, term.gain)) for term in value.terms)
                return replace(value, terms=terms, bias=_applied([node], value.bias))
            case layers.AveragePool(ceil_mode=False) if layer.count_padding or not any(layer.padding):
                summing = replace(node, layer=replace(layer, divisor=1))
                share = 1 / (layer.divisor or math.prod(layer.kernel))
                terms = tuple(term.then(summing, _channels(term.gain, 3) * share) for term in value.terms)
                return replace(value, terms=terms, bias=_applied([node], value.bias))
            case layers.MaxPool() if len(value.terms) == 1 and not value.readout:
                term = term if everywhere(term.gain > 0) else _without_gain(term, node)
                bias = _channels(value.bias, 3).expand(node.shape)
                return _Sum((term.then(node, _channels(term.gain, 3)),), bias)
            case layers.Concat():
                parts, before = (value, *others), torch.arange(math.prod(node.shape)).view(node.shape)
                places = before.split([part.bias.shape[layer.axis] for part in parts], layer.axis)
                placed = [
                    self.through(placing(node, own), part) for own, part in zip(places, parts, strict=True)
                ]
                return functools.reduce(functools.partial(self._add, node), placed)
            case layers.TransposedConv():
                spaced, conv = as_convolution(node, layer, value.bias.shape)
                return self.through(conv, self.through(spaced, value))
            case layers.Conv():
                return self._weigh(node, layer, value)
            case layers.Linear() if len(node.shape) == 1:
                return self._weigh(node, layer, value)
        raise NotUnderstood(
            _OBSTACLES.get(type(layer), f"is a {type(layer).__name__} layer, which cannot be folded here")
        )

    def read_out(self, node: Node, value: _Sum) -> None:
        """Spikes that are only counted need no weights, since one scale for all logits can come last."""
        term, *others = value.terms
        scale = one_number(term.gain)
        bare = not (others or value.bias.any() or isinstance(scale, Tensor)) and term.last_weights is None
        last = self._path(term) if bare and scale > 0 else self._close(node, value)
        if not isinstance(self.nodes[last].layer, layers.Peak):
            steps = max(each.steps for each in self.nodes)
            self.emit(node, value.readout or layers.Total(steps, mean=True), last)
        if bare and scale > 0 and scale != 1:
            self.emit(node, layers.Affine(scale), len(self.nodes) - 1)

    def _neurons(self, node: Node, layer: layers.NeuronLayer, value: _Sum) -> _Sum:
        """The neurons' own gain and drift join the weights and the bias."""
        neuron = layer.neuron._replace(integer=False, saturates=False)
        if (
            neuron.timing == "late"
            and everywhere(neuron.leak == 1)
            and not neuron.hard_reset
            and neuron.floor is None
        ):
            neuron = neuron._replace(timing="at once")  # Without a leak it makes no difference.
        if neuron.synapse:
            neuron = neuron._replace(synapse=counted(neuron.synapse, neuron.gain), gain=1.0)
        if isinstance(layer, layers.Fire):
            gain = as_tensor(input_gain(neuron))
            if by_channel(gain.expand(node.shape)) is None and everywhere(gain > 0):
                # The positions of a channel share their weights, so their thresholds take the difference.
                neuron = counted(neuron, gain.max() / gain)
            if neuron.hard_reset or everywhere(neuron.reset == neuron.threshold):
                neuron = centred(neuron)
        first = neuron.synapse or neuron
        total = self._close(node, value.scaled(first.gain, first.drift))
        first = first._replace(gain=1.0, drift=0.0)
        neuron = neuron._replace(synapse=first) if neuron.synapse else first
        return self.emit(node, replace(layer, neuron=compact(neuron)), total)

    def _add(self, node: Node, value: _Sum, other: _Sum) -> _Sum:
        sources = [each.terms[0].source for each in (value, other)]
        spikes = all(isinstance(self.nodes[n].layer, layers.Fire | layers.Add) for n in sources)
        if value.plain and other.plain and spikes:
            return self.emit(node, layers.Add(), *sources)
        if value.readout and other.readout and type(value.readout) is not type(other.readout):
            raise NotUnderstood("adds the last step to a sum over the steps. Use one of the two")
        return _Sum(value.terms + other.terms, value.bias + other.bias, value.readout or other.readout)

    def _rearranged(self, term: _Term, node: Node, gain: Tensor) -> _Term:
        """Reshapes and selections in a row become one, or none if they cancel."""
        path, moves = list(term.path), [node]
        if path and isinstance(path[-1].layer, layers.Reshape | layers.Select):
            moves.insert(0, path.pop())
        shape = self._shape(term.source, path)
        index = _applied(moves, torch.arange(1, math.prod(shape) + 1).view(shape)) - 1
        if not index.flatten().equal(torch.arange(math.prod(shape))):
            path.append(replace(node, layer=layers.Select(index)))
        elif shape != node.shape:
            path.append(replace(node, layer=layers.Reshape(node.shape)))
        return _Term(term.source, gain, tuple(path))

    def _shape(self, source: int, path: Sequence[Node]) -> tuple[int, ...]:
        return (path[-1] if path else self.nodes[source]).shape

    def _weigh(self, node: Node, layer: layers.Conv | layers.Linear, value: _Sum) -> _Sum:
        first, *others = value.terms
        source, bias = self.nodes[first.source], _applied([node], value.bias)
        padded = isinstance(layer, layers.Conv) and layer.padding != "valid" and any(layer.padding)
        on_input = isinstance(source.layer, layers.Input | layers.Round | layers.Affine)
        if padded and on_input and not (others or first.path) and value.bias.any() and first.gain.all():
            # The padding is zero after the shift, so the shift cannot become a bias. It stays on the input.
            offset = _channels(value.bias / first.gain, len(source.shape))
            offset = offset.round() if self.whole_inputs else offset
            shifted = self.emit(replace(source, name="offset"), layers.Affine(shift=offset), first.source)
            value = replace(value, terms=shifted.scaled(first.gain).terms)
            # Rounding the offset leaves a trace that differs at the border, by far less than a weight's error.
            trace = _applied([node], value.bias - first.gain * offset).flatten(1).median(1).values
            bias = spread(trace, len(node.shape)).expand(node.shape)
        terms, groups = [], getattr(layer, "groups", 1)
        for term in value.terms:
            gain = _channels(term.gain, 1).view(groups, -1).repeat_interleave(len(layer.weight) // groups, 0)
            name = node.name
            weight = layer.weight * gain.view(*gain.shape, *[1] * (layer.weight.ndim - 2))
            if weight.ndim == 2 and term.path and isinstance(picked := term.path[-1].layer, layers.Select):
                name = f"{name} (rearranged)"  # A matrix picks its columns itself.
                size = math.prod(self._shape(term.source, term.path[:-1]))
                weight = weight.new_zeros(len(weight), size + 1).index_add(1, picked.index + 1, weight)[:, 1:]
                flat = Node(node.name, layers.Reshape((size,)), (), 1, (size,))
                term = self._rearranged(replace(term, path=term.path[:-1]), flat, term.gain)
            weights = replace(node, name=name, layer=replace(layer, weight=weight, bias=None))
            terms.append(term.then(weights, as_tensor(1.0)))
        return replace(value, terms=tuple(terms), bias=bias)

    def _close(self, node: Node, value: _Sum) -> int:
        """Emit the sum, with each gain in its term's last weights and the bias in the first that can hold it."""
        ends, bias = [], value.bias if value.bias.any() else None
        for term in value.terms:
            term = _without_gain(term, node)
            if bias is not None and (own := _at_last_weights(term, bias, through=layers.Reshape)) is not None:
                term, bias = term.with_last_weights(bias=own), None
            ends.append(self._path(term))
        last = ends[0]
        for end in ends[1:]:
            last = self.emit(node, layers.Add(), last, end).terms[0].source
        if bias is not None:
            shift = bias if by_channel(bias) is None else _channels(bias, bias.ndim)
            last = self.emit(node, layers.Affine(shift=shift), last).terms[0].source
        return last

    def _path(self, term: _Term) -> int:
        last = term.source
        for node in term.path:
            last = self.emit(node, node.layer, last).terms[0].source
        return last


def _without_gain(term: _Term, node: Node) -> _Term:
    """The gain moves into the last weights. Spikes that meet none on their way get a diagonal."""
    ones = torch.ones_like(term.gain)
    if (place := term.last_weights) is not None:
        weighted, *after = term.path[place:]
        keeps_order = everywhere(term.gain > 0) or not any(isinstance(n.layer, layers.MaxPool) for n in after)
        gain = _at_last_weights(term, term.gain * _applied(after, ones.new_ones(weighted.shape)))
        if gain is not None and keeps_order:
            weight = weighted.layer.settings()["weight"]
            return replace(term, gain=ones).with_last_weights(weight=weight * spread(gain, weight.ndim))
    diagonal = mixing(_channels(term.gain, 1).diag(), ones.ndim)
    return term.then(Node(f"{node.name} (gain)", diagonal, (), 1, tuple(ones.shape)), ones)


def _at_last_weights(term: _Term, wanted: Tensor, through: type = layers.Layer) -> Tensor | None:
    """One value for each channel of the last weights, such that the rest of the path makes `wanted` of them."""
    assert term.last_weights is not None
    weighted, *after = term.path[term.last_weights :]
    if not all(isinstance(node.layer, through) for node in after):
        return None

    def passed(channels: Tensor) -> Tensor:
        return _applied(after, spread(channels, len(weighted.shape)).expand(weighted.shape))

    found = wanted.new_ones(weighted.shape[0])
    counts = passed(found)
    origins = passed(torch.arange(len(found)).to(found)) / counts
    found[origins[counts > 0].long()] = (wanted / counts)[counts > 0]
    return found if torch.allclose(passed(found), wanted, rtol=1e-12, atol=1e-12) else None


def _moved(layer: layers.Reshape | layers.Select, gain: Tensor) -> Tensor:
    """The gains in their new places. Padding is zero at any gain, so it takes its channel's."""
    moved = layer.per_step(gain[None])[0]
    if isinstance(layer, layers.Reshape):
        return moved
    largest = moved.where(layer.index >= 0, -math.inf).reshape(len(moved), -1).amax(1).nan_to_num(neginf=1)
    return moved.where(layer.index >= 0, spread(largest, moved.ndim))


def _applied(path: Sequence[Node], x: Tensor) -> Tensor:
    for node in path:
        x = node.layer.per_step(x[None])[0]
    return x


def _channels(values: Tensor, axes: int) -> Tensor:
    if (channels := by_channel(values)) is None:
        raise NotUnderstood(
            "gets an input that is scaled or shifted differently at the positions of a channel, which shared "
            "weights cannot hold. Normalize by channel"
        )
    return spread(channels, axes)
