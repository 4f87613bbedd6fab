"""The NIR graph of a folded network, in the nodes that most libraries read.

NIR's neurons start at zero, fire above their threshold and reset to a value. Others differ in all three, and
each difference has an exact form:

- The membrane is counted from the initial one, which lowers the threshold, the reset and the resting level.
- A threshold that is reached becomes the next lower number, which is exceeded.
- A subtractive reset becomes an integrator, a Threshold node, and an edge back that takes the threshold away.

Several spikes in a step have no such form. Those neurons are written as Sinabs writes them, and the file names
the reading that runs them.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spikeproof.graph import Graph, Node, NotUnderstood, layers
from spikeproof.graph.folding import by_channel, mixing
from spikeproof.graph.membranes import as_tensor, counted, everywhere, input_gain, is_shiftable
from spikeproof.graph.nir.file import FlatGraph, nir_package
from spikeproof.graph.nir.readings import DT
from spikeproof.graph.nir.usage import READOUTS
from spikeproof.nn.step import Neuron, Number, charged, integrator

LEAST_DECAY = 1e-9  # stands for no leak among neurons that have one, and rounds to none in float32
MOST_MIXED = 1 << 11  # channels that a diagonal matrix is written for
USE_C = "Export it with --set bits=8 to a file that ends in .c"


class Writing:
    """`file` has the nodes, `usage` what they cannot say, and `spiking` the names of those that fire, in order."""

    def __init__(self, graph: Graph) -> None:
        self.nir, self.graph, first = nir_package(), graph, graph.nodes[0]
        self.file, self.spiking = FlatGraph({"input": self.nir.Input(np.array(first.shape))}), list[str]()
        timing = "frames" if first.layer.settings()["frames"] else "steps"
        self.usage: dict[str, Any] = {"dt": DT, timing: max(node.steps for node in graph.nodes)}
        self.ends = [["input"]]  # for each node, those of the file whose sum is its output
        for node in graph.nodes[1:]:
            try:
                self.ends.append(self._write(node, *(self.ends[number] for number in node.inputs)))
            except NotUnderstood as failure:
                raise NotUnderstood(f"{node.name or 'The model'} {failure}.") from None

    def _write(self, node: Node, sources: list[str], others: list[str] | None = None) -> list[str]:
        nir, source = self.nir, self.graph.nodes[node.inputs[0]]
        taken = self._signal(source) or source.shape
        if "output" in self.file.nodes and node is not self.graph.nodes[-1]:
            raise NotUnderstood(f"follows a maximum over the steps, with which a NIR graph must end. {USE_C}")
        match layer := node.layer:
            case layers.Round(scale=scale):
                each = isinstance(scale, Tensor)
                self.usage["input_scale"] = _each(scale, taken).flatten() if each else scale
                return sources
            case layers.Reshape() if taken in (node.shape, self._signal(node)):
                return sources
            case layers.Reshape(shape=(_,)):
                # Libraries disagree on whether axis 0 is the batch, but not on the axes counted from the end.
                return self._add(nir.Flatten(np.array(taken), start_dim=-len(taken)), sources)
            case layers.Reshape() if len(self.file.nodes) == len(self.graph.readers(node.inputs[0])) == 1:
                self.file.nodes["input"] = nir.Input(np.array(node.shape))
                return sources
            case layers.Conv() | layers.Linear():
                return self._weights(layer, taken, sources)
            case layers.AveragePool() if len(taken) == 2:
                ones = torch.ones(taken[0], 1, layer.kernel[1])
                pool = layers.Conv(ones, None, layer.stride[1:], layer.padding[1:], (1,), taken[0])
                return self._weights(pool, taken, sources)
            case layers.AveragePool():
                sizes = map(np.array, (layer.kernel, layer.stride, layer.padding))
                return self._add(nir.SumPool2d(*sizes), sources)
            case layers.Select() if (matrix := _of_channels(layer, taken)) is not None:
                return self._weights(mixing(matrix, len(taken)), taken, sources)
            case layers.Delay():
                return self._add(nir.Delay(_each(layer.steps * DT, taken)), sources)
            case layers.Add() if others:
                twice = set(sources) & set(others)  # An edge cannot be listed twice.
                return sources + (self._shifted(0.0, taken, others) if twice else others)
            case layers.Affine() if "output" in self.file.nodes:
                self.usage["output_scale"] = self.usage.get("output_scale", 1.0) * layer.scale
                return sources
            case layers.Affine():
                return self._shifted(layer.shift, taken, sources)
            case layers.NeuronLayer():
                return self._neurons(layer, taken, sources)
            case layers.Readout():
                self.usage["reduce"] = next(
                    name for name, kind in READOUTS.items() if isinstance(layer, kind)
                )
                if isinstance(layer, layers.Total) and not layer.mean:
                    self.usage["output_scale"] = float(layer.steps)
                return self._add(nir.Output(np.array(taken)), sources, "output")
            case layers.MaxPool():
                raise NotUnderstood(f"is max pooling, which NIR lacks. {USE_C}, or pool by averaging")
        raise NotUnderstood(f"moves entries between positions, which NIR cannot. {USE_C}")

    def _signal(self, node: Node) -> tuple[int, ...] | None:
        """The shape [C, L] of a signal that is one row of an image only to be pooled. NIR pools it by a convolution."""
        source = self.graph.nodes[node.inputs[0]] if node.inputs else node
        if isinstance(node.layer, layers.AveragePool):
            return self._signal(source) and node.shape[::2]
        readers = self.graph.readers(self.graph.nodes.index(node))
        pooled = all(hasattr(self.graph.nodes[n].layer, "kernel") for n in readers)
        is_row = len(source.shape) == 2 and node.shape == (source.shape[0], 1, source.shape[1])
        return source.shape if is_row and pooled else None

    def _weights(
        self, layer: layers.Conv | layers.Linear, taken: tuple[int, ...], sources: list[str]
    ) -> list[str]:
        weight = layer.weight
        bias = _each(0.0 if layer.bias is None else layer.bias, weight.shape[:1])
        if isinstance(layer, layers.Linear):
            return self._add(self.nir.Affine(weight.float().numpy(), bias), sources)
        # The nir package takes no groups, so the weights between them are written as zeros.
        apart = torch.eye(layer.groups).view(layer.groups, 1, layer.groups, *[1] * (weight.ndim - 1))
        blocks = weight.float().unflatten(0, (layer.groups, -1, 1)).where(apart > 0, 0.0)
        dense = blocks.flatten(2, 3).flatten(0, 1).numpy()
        if len(taken) == 3:
            conv = self.nir.Conv2d(taken[1:], dense, layer.stride, layer.padding, layer.dilation, 1, bias)
        else:
            padding = layer.padding if isinstance(layer.padding, str) else layer.padding[0]
            conv = self.nir.Conv1d(taken[1], dense, layer.stride[0], padding, layer.dilation[0], 1, bias)
        return self._add(conv, sources)

    def _shifted(self, shift: Number, shape: tuple[int, ...], sources: list[str]) -> list[str]:
        """A bias that differs by position is the resting level of a membrane that remembers nothing."""
        if (bias := by_channel(as_tensor(shift).expand(shape))) is None or shape[0] > MOST_MIXED:
            return self._add(self._integrator(integrator(0.0, drift=shift), shape), sources)
        return self._weights(mixing(torch.eye(shape[0]), len(shape), bias), shape, sources)

    def _neurons(self, layer: layers.NeuronLayer, shape: tuple[int, ...], sources: list[str]) -> list[str]:
        gain, whole = float(input_gain(layer.neuron)), layer.neuron.integer
        neuron = _simplest(layer)
        if is_shiftable(neuron) and isinstance(layer, layers.Fire):
            neuron = counted(neuron, zero=neuron.initial)
        if obstacle := _obstacle(neuron, layer):
            raise NotUnderstood(f"{obstacle}, which NIR cannot say. {USE_C}")
        if whole and neuron.most_spikes == 1:
            # Half a unit below a whole number suits the libraries that fire on reaching it as well.
            neuron = neuron._replace(threshold=neuron.threshold - 0.5, reset_value=neuron.reset, strict=True)
        neuron = counted(neuron, 1 / gain)
        threshold = _each(neuron.threshold, shape, exact=whole)
        if neuron.most_spikes == 1 and not neuron.strict:
            threshold = np.nextafter(threshold, -np.inf)
        if neuron.most_spikes > 1:
            self._needs("multiples" if neuron.floor is None else "sinabs")
        elif neuron.most_spikes:
            self._needs("nir")
        if neuron.most_spikes > 1 or (neuron.most_spikes and neuron.hard_reset):
            reset = _each(neuron.reset * neuron.hard_reset, shape, exact=whole)
            ends = self._add(self._integrator(neuron, shape, threshold, reset), sources)
        elif neuron.most_spikes:
            if neuron.synapse:  # The edge back must not pass through it.
                sources = self._add(self._integrator(neuron.synapse, shape), sources)
            membrane = self._add(self._integrator(neuron._replace(synapse=None), shape), sources)
            ends = self._add(self.nir.Threshold(threshold), membrane)
            taken = neuron.reset * (1 if neuron.timing == "late" else neuron.leak)
            (back,) = self._add(self.nir.Scale(_each(-taken, shape, exact=whole)), ends)
            self.file.edges.append((back, membrane[0]))
        else:
            return self._add(self._integrator(neuron, shape), sources)
        self.spiking += ends
        if whole and gain != 1:
            self.usage.setdefault("gains", {})[ends[0]] = gain
        return ends

    def _integrator(self, neuron: Neuron, shape: tuple[int, ...], *firing: np.ndarray) -> Any:
        """A node with the neuron's leak, drift and synapse. `firing` is its threshold and its reset."""
        nir, decay = self.nir, as_tensor(1 - neuron.leak).clamp(min=LEAST_DECAY)
        if everywhere(neuron.leak == 1) and everywhere(neuron.drift == 0) and not neuron.synapse:
            return (nir.IF if firing else nir.I)(_each(1 / DT, shape), *firing)
        leaky = [_each(number, shape) for number in (DT / decay, 1 / decay, neuron.drift / decay)]
        if not neuron.synapse:
            return (nir.LIF if firing else nir.LI)(*leaky, *firing)
        steps = 1 / as_tensor(1 - neuron.synapse.leak).clamp(min=LEAST_DECAY)
        cuba = nir.CubaLIF if firing else nir.CubaLI
        return cuba(_each(DT * steps, shape), *leaky, *firing, w_in=_each(steps, shape))

    def _needs(self, reading: str) -> None:
        if self.usage.setdefault("reading", reading) != reading:
            raise NotUnderstood(
                f"fires by another rule than the neurons before it, and a file has one. {USE_C}"
            )

    def _add(self, node: Any, sources: list[str], name: str | None = None) -> list[str]:
        name = name or f"{type(node).__name__.lower()}_{len(self.file.nodes):03}"
        self.file.nodes[name] = node
        self.file.edges += [(source, name) for source in sources]
        return [name]


def truncates(layer: layers.Layer) -> bool:
    """Whether it is an integer neuron whose leak drops fractions, which NIR's keeps."""
    if not isinstance(layer, layers.NeuronLayer) or not layer.neuron.integer:
        return False
    neuron = _simplest(layer)
    return bool(neuron.synapse) or not everywhere(as_tensor(neuron.leak) % 1 == 0)


def _simplest(layer: layers.NeuronLayer) -> Neuron:
    """The simplest neuron with the same spikes. Without a second step or a memory, the reset has no effect."""
    neuron = layer.neuron
    if not isinstance(layer, layers.Fire) or not is_shiftable(neuron) or neuron.synapse:
        return neuron
    if layer.steps == 1:
        start = charged(neuron, neuron.initial, as_tensor(neuron.drift))
        return Neuron(1.0, neuron.threshold - start, True, gain=neuron.gain, strict=neuron.strict)
    forgets = everywhere(neuron.leak == 0) and neuron.timing == "at once"
    return neuron._replace(hard_reset=True, reset_value=None) if forgets else neuron


def _obstacle(neuron: Neuron, layer: layers.NeuronLayer) -> str | None:
    several = neuron.most_spikes > 1
    as_in_sinabs = several and everywhere(neuron.leak == 1) and not neuron.synapse
    if neuron.timing == "withheld" or (neuron.timing == "late" and (neuron.hard_reset or several)):
        return "holds a spike or an input back after it has fired"
    if neuron.most_spikes and isinstance(layer, layers.Integrate):
        return "puts out the membrane of neurons that fire"
    if several and (
        neuron.most_spikes < math.inf or neuron.hard_reset or not everywhere(neuron.reset == neuron.threshold)
    ):
        return "fires several spikes in a step, and limits them or does not subtract their thresholds"
    if neuron.floor is not None and not (as_in_sinabs and everywhere(neuron.floor == -neuron.threshold)):
        return "has a floor under its membrane"
    if not all(everywhere(part.initial == 0) for part in (neuron, neuron.synapse or neuron)):
        return "does not start at zero"
    return None


def _of_channels(layer: layers.Select, taken: tuple[int, ...]) -> Tensor | None:
    """The matrix of zeros and ones that picks as `layer` does, if that picks whole channels."""
    if layer.index.shape[1:] != taken[1:] or len(taken) > 3 or taken[0] > MOST_MIXED:
        return None
    positions = math.prod(taken[1:])
    index = layer.index.reshape(-1, positions)
    channels = index[:, :1] // positions
    if not index.equal(torch.where(channels < 0, -1, channels * positions + torch.arange(positions))):
        return None
    return (channels == torch.arange(taken[0])).float()


def _each(value: Number, shape: tuple[int, ...], exact: bool = False) -> np.ndarray:
    """In float32, unless it is to be `exact` and would not be."""
    wide = as_tensor(value).expand(shape).numpy() + 0.0
    narrow = wide.astype(np.float32)
    return wide if exact and (narrow != wide).any() else narrow
