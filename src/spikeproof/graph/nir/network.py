"""A NIR file as a classifier."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from spikeproof.errors import InputError, look_up
from spikeproof.graph import Graph, Node, layers
from spikeproof.graph.integer.network import is_exact
from spikeproof.graph.integer.rounding import INPUT_LEVELS, MOST_COUNT, InputRange
from spikeproof.graph.membranes import as_tensor, centred, counted
from spikeproof.graph.nir.file import FlatGraph, read_graph
from spikeproof.graph.nir.nodes import in_float32
from spikeproof.graph.nir.readings import choose_reading
from spikeproof.graph.nir.usage import METADATA_KEY, READOUTS, Usage
from spikeproof.graph.nir.wiring import Wiring
from spikeproof.graph.run import GraphNetwork
from spikeproof.records.settings import validate


class Levels(layers.Round):
    """Rounds the input of a network that goes on in floats, as a library runs an integer file."""

    whole_numbers: ClassVar[bool] = False

    def per_step(self, x: Tensor) -> Tensor:
        if x.device.type == "mps":  # It has no float64.
            return self.map(Tensor.cpu).per_step(x.cpu()).to(x)
        return super().per_step(x).to(x.dtype)


class NirNetwork(GraphNetwork):
    """Samples [N, ...] or sequences [N, T, ...] in, logits [N, classes] out, and no state between calls.

    The `options` are `reading`, `dt`, `steps`, and `reduce`, which turns the steps of the output node into logits.
    `output` names that node where there are several.
    """

    def __init__(self, file: FlatGraph, output: str | None = None, **options: Any) -> None:
        stored = validate(Usage, file.metadata.get(METADATA_KEY, {}), "The file's metadata")
        given = validate(
            Usage, {key: value for key, value in options.items() if value is not None}, "Options"
        )
        usage = stored.model_copy(update=given.model_dump(exclude_unset=True))
        look_up("way to reduce a NIR graph's steps", usage.reduce, READOUTS)
        if stored.dt:
            usage.reading = usage.reading or "nir"
        reading, dt = choose_reading(file, usage.reading, given.dt, stored.dt)
        wiring = Wiring(file, output, reading, dt)
        shape = wiring.shapes[wiring.start]
        nodes = wiring.nodes(layers.Input(frames=False), layers.Reshape(shape), *_levels(usage, shape))
        whole = None
        if stored.dt and reading == (stored.reading or "nir") and given.dt in (None, stored.dt):
            whole = _as_integer_network(nodes, usage) if usage.input_scale else None
            nodes = whole or [replace(node, layer=_as_float_network(node.layer)) for node in nodes]
        super().__init__(Graph(tuple(replace(node, layer=in_float32(node.layer)) for node in nodes)))
        self.usage, self.reading, self.dt, self.cuts = usage, reading, dt, wiring.cuts
        self.inputs, self.bits, self.is_export = usage.inputs, usage.bits, METADATA_KEY in file.metadata
        self.classes = nodes[-1].shape[0]

    def graph(self, x: Tensor | None = None) -> Graph:
        """For as many steps as the batch `x` has, or as a sample without a time axis is shown."""
        frames = self._frames(list(x.shape[1:])) if x is not None else self.usage.frames
        steps, (first, *others) = frames or self.usage.steps or 1, super().graph().nodes
        shape = first.shape if x is None else tuple(x.shape[1 + bool(frames) :])
        nodes = [Node(first.name, layers.Input(bool(frames)), (), frames or 1, shape)]
        for node in others:
            if isinstance(node.layer, layers.NeuronLayer):
                node = replace(node, layer=replace(node.layer, steps=steps))
            timed = isinstance(node.layer, layers.NeuronLayer | layers.Delay)
            nodes.append(replace(node, steps=steps if timed else max(nodes[n].steps for n in node.inputs)))
        for layer in self._readout(steps, Graph(self.nodes).whole_numbers):
            nodes.append(Node("output", layer, (len(nodes) - 1,), 1, (self.classes,)))
        return Graph(tuple(nodes))

    def description(self) -> str:
        """A sentence on the choices that the file leaves open."""
        late = [f"{source} → {target}" for source, target in self.cuts]
        cycles = f" The cycles are cut at {', '.join(late[:4])}{', ...' * (len(late) > 4)}." if late else ""
        return f"The NIR graph is read as {self.reading}, with dt = {self.dt:g}. Another reading may differ.{cycles}"

    def extra_repr(self) -> str:
        return f"{self.reading}, {self.usage.steps}, {self._readout(1, False)}\n{super().extra_repr()}"

    def _readout(self, steps: int, whole: bool) -> list[layers.Layer]:
        """The scale comes last, so that equal sums of whole numbers stay equal."""
        reduce, scale = self.usage.reduce, self.usage.output_scale
        if READOUTS[reduce] is not layers.Total:
            readout = READOUTS[reduce](steps)
        elif reduce == "mean" and whole:
            readout, scale = layers.Total(steps, mean=False), scale / steps
        else:
            readout = layers.Total(steps, mean=reduce == "mean")
        return [readout] if scale == 1 else [readout, layers.Affine(scale)]

    def _frames(self, found: list[int]) -> int | None:
        """The length of a sample's time axis, if it has one."""
        shape, usage = self.nodes[0].shape, self.usage
        if _fits(found, shape) and not usage.frames:
            if not usage.steps:
                raise InputError(
                    f"The samples, of {found}, have no time axis, and a NIR file does not say for how long one "
                    "is shown. Give --steps."
                )
            return None
        if not _fits(found[1:], shape):
            raise InputError(
                f"The graph takes {list(shape)} at each step, and the data has samples of {found}. "
                "Give data with that shape, or with a time axis before it."
            )
        if usage.frames not in (None, found[0]):
            raise InputError(
                f"The network was trained on {usage.frames} frames a sample, and the data has {found[0]}. Give "
                f"--set dataset.frames={usage.frames}, and the run's other dataset keys, such as its binning."
            )
        if usage.steps not in (None, found[0]):
            raise InputError(f"The samples have {found[0]} steps of their own. Leave --steps out.")
        return found[0]


def load_nir(path: str | Path, **options: Any) -> NirNetwork:
    """The network in a NIR file. `options` are those of `NirNetwork`."""
    return NirNetwork(read_graph(Path(path)), **options).eval()


def _levels(usage: Usage, shape: tuple[int, ...]) -> list[Levels]:
    if not isinstance(scale := usage.input_scale, list):
        return [Levels(scale)] if scale else []
    if len(scale) != math.prod(shape):
        raise InputError(f"The file's metadata has {len(scale)} scales for an input of {list(shape)}.")
    return [Levels(torch.tensor(scale).view(shape))]


def _as_float_network(layer: layers.Layer) -> layers.Layer:
    """Undoes how an export writes a neuron, so that the file has the bounds of the network that it came from."""
    if not isinstance(layer, layers.Fire) or not layer.neuron.strict:
        return layer
    reached = as_tensor(layer.neuron.threshold).float().nextafter(torch.tensor(math.inf)).double()
    return replace(layer, neuron=centred(layer.neuron._replace(threshold=reached, strict=False)))


def _as_integer_network(nodes: Sequence[Node], usage: Usage) -> list[Node] | None:
    """The same for an integer network, unless the file holds numbers that are not whole."""
    whole = []
    for node in nodes:
        if isinstance(layer := node.layer, Levels):
            layer = layers.Round(layer.scale)
        elif isinstance(layer, layers.NeuronLayer):
            neuron = counted(layer.neuron, usage.gains.get(node.name, 1.0))
            leak = as_tensor(neuron.leak)
            if neuron.synapse or not leak.equal(leak.round()):
                return None
            if neuron.strict:
                neuron = neuron._replace(threshold=as_tensor(neuron.threshold).floor() + 1, strict=False)
            layer = replace(layer, neuron=centred(neuron._replace(integer=True)))
        whole.append(replace(node, layer=layer, steps=usage.steps or usage.frames or 1))
    levels = InputRange(0, MOST_COUNT if usage.input_scale == 1 else INPUT_LEVELS, counts=True)
    total = Node("output", layers.Total(1, mean=False), (len(whole) - 1,), 1, whole[-1].shape)
    exact = is_exact(Graph((*whole, total)), InputRange.of(usage.inputs) if usage.inputs else levels)
    return whole if exact else None


def _fits(found: list[int], shape: tuple[int, ...]) -> bool:
    """Whether the two agree but for axes of length one, or one is the other flattened."""
    long, wanted = ([size for size in sizes if size != 1] for sizes in (found, shape))
    return long == wanted or [math.prod(found)] == wanted or long == [math.prod(shape)]
