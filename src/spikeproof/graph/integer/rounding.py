"""Choosing whole numbers for a network.

Each sum has one unit, which for neurons is their threshold in whole numbers. That threshold is chosen so that
the sum's weights, as numbers of `bits` bits, have the least squared error. No data takes part.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spikeproof.graph import Graph, Node, NotUnderstood, layers
from spikeproof.graph.folding import WEIGHTED, fold, summed
from spikeproof.graph.membranes import as_tensor, compact, counted, everywhere, one_number
from spikeproof.nn.step import HIGHEST, Neuron, Number
from spikeproof.records.input import InputSpec

# Below this, biases and initial membranes would be too coarse, so the neurons take their sum times a power of
# two. From 8 bits on that is put off, since many chips have no such gain.
LEAST_THRESHOLD, LEAST_THRESHOLD_FROM_8_BITS = 64, 16
# A membrane of 16 bits has room for eight thresholds. A plain one under a constant current needs only two.
MOST_THRESHOLD, MOST_THRESHOLD_IF_CONSTANT = 1 << 12, HIGHEST // 2
# Where that would leave the largest weight fewer levels than this, the membrane is as wide as it needs to be.
LEAST_LEVELS = 32
MOST_WIDE_THRESHOLD, MOST_GAIN, MOST_BIAS = 1 << 36, 1 << 20, 1 << 18  # the last in thresholds
LEAK_UNIT = 1 << 12
INPUT_LEVELS = 255
MOST_COUNT = HIGHEST  # of events or spikes in one place and step
CLIPPING = torch.arange(16, 2, -1, dtype=torch.float64) / 16  # the shares of the largest weight to try


@dataclass(frozen=True)
class InputRange:
    """The values of an input. Counts are taken as they are, and any other range is cut into 256 levels."""

    low: Number = 0.0
    high: Number = 1.0
    counts: bool = False

    @staticmethod
    def of(spec: InputSpec) -> "InputRange":
        if not spec.channel_ranges:
            return InputRange(*spec.range, counts=spec.units == "events")
        ends = as_tensor(spec.channel_ranges).T.view(2, -1, *[1] * (len(spec.axes) - 1 - spec.channel_axis))
        return InputRange(ends[0], ends[1], counts=spec.units == "events")

    @property
    def scale(self) -> Number:
        if self.counts:
            return 1.0
        scale = (INPUT_LEVELS / as_tensor(self.high - self.low)).float()
        if not everywhere(scale.isfinite() & (scale > 0)):
            raise NotUnderstood("Its inputs are no counts and have no finite range to round. Give --range.")
        return one_number(scale)

    @property
    def levels(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest whole number that an input becomes."""
        low, high = (as_tensor(end).nan_to_num(0, MOST_COUNT, -MOST_COUNT) for end in (self.low, self.high))
        return (low * self.scale).round(), (high * self.scale).round()

    @property
    def offset(self) -> Number:
        """The level nearest to zero. Were it left on the input, it would multiply each weight's error."""
        return one_number(as_tensor(0.0).clamp(*self.levels))


class Rounding:
    """`graph` is the folded graph in whole numbers, and `ratios` says by what factor that changed each weight.

    Weights have `bits` bits. Where neurons have a gain, their bias is whole once it is multiplied by it.
    """

    def __init__(self, graph: Graph, bits: int, inputs: InputRange) -> None:
        self.nodes = list(fold(graph, inputs.scale, inputs.offset).nodes)
        self.largest = 2 ** (bits - 1) - 1
        self.ratios: list[tuple[str, Tensor]] = []
        self.units: list[float] = []  # how many whole numbers make up a value of one in each node's output
        ends = [
            n
            for n, node in enumerate(self.nodes)
            if isinstance(node.layer, layers.NeuronLayer | layers.Readout)
        ]
        last_weights = {number for end in ends for number in summed(self.nodes, end)}
        for number, node in enumerate(self.nodes):
            unit = self.units[node.inputs[0]] if node.inputs else 1.0
            if number in ends and summed(self.nodes, number):
                unit = self._round_sum(number)
            elif isinstance(node.layer, WEIGHTED) and number not in last_weights:
                # Each such layer multiplies the size of the sums, so it gets no more than eight bits.
                scale = min(self.largest, 127) / _peak(node, node.layer.weight, min(self.largest, 127))
                self._round_weights(number, scale, min(self.largest, 127))
                unit *= scale
            self.units.append(unit)
        self._scale_logits()
        self.graph = Graph(tuple(self.nodes)).map(Tensor.float)

    def _round_sum(self, end: int) -> float:
        node, numbers = self.nodes[end], summed(self.nodes, end)
        taken = {
            n: self.units[self.nodes[n].inputs[0]]
            for n in numbers
            if isinstance(self.nodes[n].layer, WEIGHTED)
        }
        weights = [self.nodes[n].layer.settings()["weight"].flatten() / unit for n, unit in taken.items()]
        unit, gain, wide = self._unit(node, _peak(node, torch.cat(weights), self.largest))
        for number in numbers:
            if number in taken:
                self._round_weights(number, unit / gain / taken[number], self.largest)
            layer = self.nodes[number].layer
            for key, bias in layer.settings().items():
                if key in ("bias", "shift") and bias is not None:
                    if not everywhere(bias.abs() <= MOST_BIAS * _threshold(node)):
                        raise NotUnderstood(f"{node.name} has a bias that is not finite, or far too large.")
                    self._set(number, **{key: (bias * unit).round() / gain})
        if isinstance(node.layer, layers.NeuronLayer):
            neuron = _whole_neuron(node.layer.neuron, unit, gain)
            # A chip fires as the events come, so it never holds the whole step's charge of such a neuron.
            several = neuron.most_spikes > 1
            self._set(end, neuron=compact(neuron._replace(saturates=not (wide or several))))
        if isinstance(node.layer, layers.Fire):
            return 1.0
        return unit / gain

    def _unit(self, node: Node, peak: float) -> tuple[float, int, bool]:
        """A sum's unit, the gain that is part of it, and whether 16 bits are too few for it."""
        threshold, largest = _threshold(node), self.largest
        if isinstance(node.layer, layers.Integrate):
            return largest / peak, 1, True
        least = LEAST_THRESHOLD if largest < 127 else LEAST_THRESHOLD_FROM_8_BITS
        fires = isinstance(node.layer, layers.Fire)
        plain = fires and node.layer.settings()["neuron"]._replace(strict=False, timing="at once").plain
        constant = plain and self.nodes[node.inputs[0]].steps == 1
        most = MOST_THRESHOLD_IF_CONSTANT if constant else MOST_THRESHOLD
        if wide := fires and most * peak / threshold < min((largest + 1) / 2, LEAST_LEVELS):
            least, most = MOST_THRESHOLD_IF_CONSTANT + 1, MOST_WIDE_THRESHOLD
        gain = 1
        # Rounding up, short of a hair, gives weights that are rounded already the same unit again.
        while (whole := math.ceil(gain * threshold * largest / peak - 1e-2)) < least:
            if (gain := 2 * gain) > MOST_GAIN:
                raise NotUnderstood(f"{node.name} has weights that are far too large for its threshold.")
        return (min(whole, most) / threshold if fires else gain * largest / peak), gain, wide

    def _round_weights(self, number: int, scale: float, largest: int) -> None:
        exact = self.nodes[number].layer.settings()["weight"] * scale
        whole = exact.round().clamp(-largest, largest)
        self.ratios.append((self.nodes[number].name, torch.where(exact == 0, 1.0, whole / exact)))
        self._set(number, weight=whole)

    def _scale_logits(self) -> None:
        """One factor comes after the readout, so that equal sums of whole numbers stay equal."""
        scale = 1 / self.units[-1]
        if isinstance(last := self.nodes[-1].layer, layers.Affine):
            scale *= float(last.scale)
            self.nodes.pop()
        if isinstance(total := self.nodes[-1].layer, layers.Total):
            self._set(-1, mean=False)
            scale /= total.steps
        self.nodes.append(replace(self.nodes[-1], layer=layers.Affine(scale), inputs=(len(self.nodes) - 1,)))

    def _set(self, number: int, **settings: object) -> None:
        self.nodes[number] = replace(self.nodes[number], layer=replace(self.nodes[number].layer, **settings))


def _threshold(node: Node) -> float:
    if not isinstance(node.layer, layers.Fire):
        return 1.0
    if not everywhere(node.layer.neuron.threshold > 0):
        raise NotUnderstood(f"{node.name} has a threshold that is not above its reset.")
    return float(as_tensor(node.layer.neuron.threshold).max())


def _whole_neuron(neuron: Neuron, unit: float, gain: float) -> Neuron:
    """It fires on reaching its threshold, which differs from passing it by less than the rounding does."""
    scaled = counted(neuron, unit)
    return neuron._replace(
        leak=(as_tensor(neuron.leak) * LEAK_UNIT).round() / LEAK_UNIT,
        threshold=as_tensor(scaled.threshold).round().clamp(min=1),
        initial=as_tensor(scaled.initial).floor(),
        gain=1.0 if neuron.synapse else float(gain),
        drift=as_tensor(scaled.drift).round(),
        reset_value=None if neuron.reset_value is None else as_tensor(scaled.reset).round(),
        floor=None if scaled.floor is None else as_tensor(scaled.floor).round(),
        synapse=neuron.synapse and _whole_neuron(neuron.synapse, unit, gain),
        strict=False,
        integer=True,
    )


def _peak(node: Node, weights: Tensor, largest: int) -> float:
    """The size that becomes `largest`. With few bits, clipping some large weights spares many small ones."""
    if not weights.float().isfinite().all():
        raise NotUnderstood(f"{node.name} has weights that are not finite.")
    sizes = weights.abs().flatten()
    peaks = (float(sizes.max()) or 1.0) * CLIPPING
    # Weights below half of the finest step become zero in any case.
    sizes = sizes[sizes > peaks.min() / (2 * largest)]
    errors = [
        ((sizes / step).round().clamp(max=largest) * step - sizes).square().sum() for step in peaks / largest
    ]
    return float(peaks[torch.stack(errors).argmin()])
