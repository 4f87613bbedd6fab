"""The tables of an integer graph, as C."""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any

import jinja2
import torch
from torch import Tensor

from spikeproof.graph import Node, NotUnderstood, layers
from spikeproof.graph.bounds import neurons
from spikeproof.graph.bounds.margins import needs_only_counts
from spikeproof.graph.folding import by_channel
from spikeproof.graph.integer.network import IntegerNetwork, largest_sum, sum_gains
from spikeproof.graph.integer.rounding import LEAK_UNIT, MOST_COUNT
from spikeproof.graph.membranes import as_tensor, everywhere, one_number
from spikeproof.nn.step import Neuron, Number
from spikeproof.records.input import InputSpec

LONGEST_TEXT = 4095  # bytes that C99 promises a string may have
_READOUTS = {layers.Total: "TOTAL", layers.LastStep: "LAST_STEP", layers.Peak: "PEAK"}


def c_source(network: IntegerNetwork, name: str, inputs: InputSpec | None, classes: Sequence[str]) -> str:
    graph, levels = network.graph().map(Tensor.double), network.input_range
    first, *body, readout, scale = graph.nodes
    steps, frames = max(node.steps for node in graph.nodes), first.layer.settings()["frames"]
    tables, gains = _Tables(first, steps), sum_gains(graph)
    for number, node in enumerate(body, 1):
        tables.add(node, graph.nodes[node.inputs[0]], gains.get(number, 1))
    shape = (steps,) * frames + first.shape
    count = readout.shape[0]
    # Under shift, the bounds on one step may hold the events of all.
    largest = largest_sum(graph, levels) * (steps if frames else 1)
    lowest, highest = (
        tables.numbers(f"input_{side}", end.clamp(-(2**31), 2**31 - 1), first.shape)
        for side, end in zip(("low", "high"), levels.levels, strict=True)
    )
    template, runtime = (
        files(__package__).joinpath(file).read_text() for file in ("tables.c.j2", "runtime.c")
    )
    head = jinja2.Template(template, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        vars(tables),
        bits=network.bits,
        name=_text(name),
        inputs=_text(inputs.model_dump_json(exclude_defaults=True) if inputs else "{}"),
        classes=[_text(classes[n] if n < len(classes) else str(n)) for n in range(count)],
        shape=list(shape),
        axes=f" with the axes {inputs.axes}" if inputs and re.fullmatch("[A-Z]+", inputs.axes) else "",
        sample=math.prod(shape),
        frames=frames,
        counts=levels.counts,
        scale=" or, by channel, ".join(f"{s:.9g}" for s in as_tensor(levels.scale).flatten().tolist()),
        logit_scale=repr(scale.layer.settings()["scale"] / gains.get(readout.inputs[0], 1)),
        value_bits=32 if largest < 2**30 else 64,
        weight_bits=8 if network.bits <= 8 else 16,
        only_counts=needs_only_counts(graph),
        dense_head=isinstance(body[-1].layer, layers.Linear),
        readout=_READOUTS[type(readout.layer)],
        lowest=lowest,
        highest=highest,
    )
    return head + runtime


class _Tables:
    """A reshape needs no layer, and a neuron's synapse and drift each get their own."""

    def __init__(self, first: Node, steps: int) -> None:
        self.steps = steps
        self.definitions: list[str] = []
        self.layers: list[str] = []
        self.values = self.widest = self.neurons = 0
        self.places = [self._layer(first, "INPUT", 0)]  # for each node of the graph, its layer in the tables

    def add(self, node: Node, source: Node, gain: int) -> None:
        """`gain` is that of the sum which the node is part of. Its last weights take it as their factor."""
        place, *others = (self.places[number] for number in node.inputs)
        name = f"layer{len(self.layers)}"
        match layer := node.layer:
            case layers.Round() | layers.Reshape():
                pass
            case layers.Conv() | layers.Linear():
                weight = layer.weight.movedim(1, -1)
                fields = {"weights": self._array("weight", f"{name}_weights", weight), "factor": gain}
                if layer.bias is not None:
                    fields["bias"] = self.numbers(
                        f"{name}_bias", (layer.bias * gain).view(-1, *[1] * (len(node.shape) - 1)), node.shape
                    )
                group = len(weight) // getattr(layer, "groups", 1)
                fields |= _window(node, source, layer.weight.shape[2:], weight.shape[-1], group)
                place = self._layer(node, "WEIGH", place, **fields)
            case layers.AveragePool() | layers.MaxPool():
                kind = "MAX_POOL" if isinstance(layer, layers.MaxPool) else "SUM_POOL"
                place = self._layer(node, kind, place, factor=1, **_window(node, source, layer.kernel, 1, 1))
            case layers.Select():
                place = self._layer(
                    node, "PICK", place, picks=self._array("int32_t", f"{name}_picks", layer.index)
                )
            case layers.Affine():
                place = self._shift(node, place, layer.shift * gain)
            case layers.Add():
                place = self._layer(node, "ADD", place, other=others[0])
            case layers.NeuronLayer(neuron=neuron) if layer.steps == self.steps:
                if neuron.synapse:
                    place = self._neurons(node, place, neuron.synapse, membrane=True, constant=False)
                if not everywhere(neuron.drift == 0):
                    place = self._shift(node, place, neuron.drift)
                constant = source.steps == 1 and not neuron.synapse
                place = self._neurons(node, place, neuron, isinstance(layer, layers.Integrate), constant)
            case _:
                raise NotUnderstood(
                    f"{node.name or 'The model'} is a {type(layer).__name__} layer, which a C file cannot hold "
                    "in this place. Export to a file that ends in .nir."
                )
        self.places.append(place)

    def numbers(self, name: str, values: Number, shape: tuple[int, ...]) -> str:
        """The shortest of one number, one for each channel and one for each entry."""
        each, repeat = as_tensor(values).expand(shape), 1
        if not isinstance(one_number(each), Tensor):
            return f"{{(const value[]){{{int(each.min())}}}, 1, 1}}"
        if (channels := by_channel(each)) is not None and channels.equal(each.reshape(len(each), -1).amax(1)):
            each, repeat = channels, math.prod(shape[1:])
        return f"{{{self._array('value', name, each)}, {each.numel()}, {repeat}}}"

    def _shift(self, node: Node, source: int, shift: Number) -> int:
        return self._layer(
            node, "SHIFT", source, bias=self.numbers(f"layer{len(self.layers)}_bias", shift, node.shape)
        )

    def _neurons(self, node: Node, source: int, neuron: Neuron, membrane: bool, constant: bool) -> int:
        name = f"layer{len(self.layers)}"
        try:
            neurons.require_covered(neuron)
        except NotUnderstood as reason:
            raise NotUnderstood(f"{node.name} {reason}, so a C file could prove nothing of it.") from None
        numbers = {key: getattr(neuron, key) for key in ("threshold", "reset", "initial", "floor")}
        numbers["leak"] = neuron.leak * LEAK_UNIT
        fields: dict[str, Any] = {
            key: self.numbers(f"{name}_{key}", value, node.shape)
            for key, value in numbers.items()
            if value is not None
        }
        counted = "BY_CHARGE" if neurons.counts_spikes(neuron) else neurons.counts_rise(neuron) and "BY_RUNS"
        fields |= {
            "most_spikes": int(min(neuron.most_spikes, MOST_COUNT)),
            "timing": neuron.timing.upper().replace(" ", "_"),
            "hard_reset": neuron.hard_reset,
            "has_floor": neuron.floor is not None,
            "saturates": neuron.saturates,
            "puts_out_membrane": membrane,
            "counted": not membrane and counted,
            "may_saturate": neurons.may_saturate(neuron),
            "charge_may_saturate": counted == "BY_CHARGE" and neurons.counts_may_saturate(neuron, constant),
            "first": self.neurons,
        }
        self.neurons += math.prod(node.shape)
        self.definitions.append(f"static const struct neuron {name}_neuron = {_struct(fields, 4)};")
        return self._layer(replace(node, steps=2), "NEURONS", source, neuron=f"&{name}_neuron")

    def _layer(self, node: Node, kind: str, source: int, **fields: Any) -> int:
        size = math.prod(node.shape)
        placed = {"kind": kind, "source": source, "other": source, "first": self.values, "size": size}
        label = re.sub(r"[^A-Za-z0-9_.]+", " ", node.name)[:60].strip()
        comment = f"/* {len(self.layers)}: {label} {list(node.shape)} */"
        self.layers.append(f"{comment}\n    {_struct(placed | {'constant': node.steps == 1} | fields, 5)}")
        self.values, self.widest = self.values + size, max(self.widest, size)
        return len(self.layers) - 1

    def _array(self, kind: str, name: str, values: Tensor) -> str:
        numbers = list(map(str, values.flatten().to(torch.int64).tolist()))
        rows = (", ".join(numbers[start : start + 20]) for start in range(0, len(numbers), 20))
        body = ",\n    ".join(rows)
        self.definitions.append(f"static const {kind} {name}[{len(numbers)}] = {{\n    {body}\n}};")
        return name


def _window(node: Node, source: Node, kernel: Sequence[int], read: int, group: int) -> dict[str, Any]:
    """A signal is an image of one row, and a matrix a convolution over one pixel."""
    settings, axes = node.layer.settings(), ["{1, 1, 1, 1, 0, 1}"] * 2
    for axis, size in enumerate(kernel):
        dilation, padding = settings.get("dilation", (1, 1))[axis], settings["padding"]
        before = (
            (padding == "same") * dilation * (size - 1) // 2 if isinstance(padding, str) else padding[axis]
        )
        numbers = (
            source.shape[axis + 1],
            node.shape[axis + 1],
            size,
            settings["stride"][axis],
            before,
            dilation,
        )
        axes.append(f"{{{', '.join(map(str, numbers))}}}")
    return {"rows": axes[-2], "columns": axes[-1], "channels_read": read, "channels_in_group": group}


def _struct(fields: dict[str, Any], indent: int) -> str:
    """Fields that are zero are left out. Lines break only between two of them."""
    entries = (f".{key} = {int(v) if isinstance(v, bool) else v}" for key, v in fields.items() if v)
    text = ", ".join(entry.replace(" ", "~") for entry in entries)
    return (
        "{"
        + textwrap.fill(text, 100, subsequent_indent=" " * indent, break_on_hyphens=False).replace("~", " ")
        + "}"
    )


def _text(text: str) -> str:
    """A string literal. Any byte that could end it, escape or form a trigraph is written in octal."""
    raw = text.encode(errors="replace")[:LONGEST_TEXT]
    escapes = {ord('"'): '\\"', ord("\\"): "\\\\", ord("?"): "\\?"}
    return '"' + "".join(escapes.get(b) or (chr(b) if 32 <= b < 127 else f"\\{b:03o}") for b in raw) + '"'
