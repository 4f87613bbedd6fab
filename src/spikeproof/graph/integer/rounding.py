"""Choosing whole numbers for a folded network.

Each block has one unit, which for neurons is their threshold in whole numbers. That threshold is chosen so that
the block's weights, as numbers of `bits` bits, have the least squared error. No data takes part.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof.graph import Graph, NotUnderstood, layers
from spikeproof.graph.folding import Block, Term, fold, takes_frames
from spikeproof.graph.integer.layers import HIGHEST, LEAK_UNIT, IntegerFire, Round
from spikeproof.nn.step import Neuron

# Below this, biases and initial membranes would be too coarse, so the weights get a power of two as a factor.
# From 8 bits on that is put off, since many chips have no such factor.
LEAST_THRESHOLD, LEAST_THRESHOLD_FROM_8_BITS = 64, 16
# A membrane has room for eight thresholds. Under a constant current it needs only two.
MOST_THRESHOLD, MOST_THRESHOLD_IF_CONSTANT = 1 << 12, HIGHEST // 2
LARGEST_NUMBER = (1 << 31) - 1
PIXEL_LEVELS = 255
CLIPPING = torch.arange(16, 2, -1, dtype=torch.float64) / 16  # the shares of the largest weight to try


class Rounded(NamedTuple):
    """A unit says how many whole numbers make up a value of one in the float network."""

    blocks: list[Block]  # those of `folded`, with one that rounds the input in second place
    units: list[float]  # of each block's sum
    output_units: list[float]  # of what each block puts out, which is 1 for spikes
    folded: list[Block]


def input_scale(graph: Graph) -> int:
    """Events are counted, and a pixel in [0, 1] is one of 256 levels."""
    return 1 if takes_frames(graph) else PIXEL_LEVELS


def rounded(graph: Graph, bits: int) -> Rounded:
    """The folded graph in whole numbers."""
    scale, largest = input_scale(graph), 2 ** (bits - 1) - 1
    folded = fold(graph, scale)
    blocks = [folded[0], replace(folded[0], name="levels", layer=Round(scale), terms=(Term(0),))]
    units, output_units = [1.0, scale], [1.0, scale]
    for block in folded[1:]:
        block = replace(block, terms=tuple(replace(term, source=term.source + 1) for term in block.terms))
        if isinstance(block.layer, layers.Fire | layers.Total):
            terms = tuple(_in_whole_inputs(term, output_units[term.source], largest) for term in block.terms)
            constant = all(blocks[term.source].steps == 1 for term in terms)
            block, unit = _weighted_block(replace(block, terms=terms), largest, constant)
            output_units.append(1.0)
        else:
            unit = output_units[block.terms[0].source]
            output_units.append(unit)
        bias = None if block.bias is None else _whole(block.bias * unit, block.name)
        blocks.append(replace(block, bias=bias))
        units.append(unit)
    return Rounded(blocks, units, output_units, folded)


def _in_whole_inputs(term: Term, unit: float, largest: int) -> Term:
    """The term with all weights but its last rounded, and with those scaled for whole numbers as inputs."""
    *earlier, last = term.weighted
    for place in earlier:
        scale = largest / (float(term.weight(place).abs().max()) or 1.0)
        term, unit = term.with_weight(place, (term.weight(place) * scale).round()), unit * scale
    return term.with_weight(last, term.weight(last) / unit)


def _weighted_block(block: Block, largest: int, constant: bool) -> tuple[Block, float]:
    weights = torch.cat([term.weight(term.weighted[-1]).flatten() for term in block.terms])
    if not weights.isfinite().all():
        raise NotUnderstood(f"{block.name} has weights that are not finite.")
    peak = _best_peak(weights.abs(), largest)
    layer, factor = block.layer, 1
    threshold = layer.neuron.threshold if isinstance(layer, layers.Fire) else 1.0
    least = LEAST_THRESHOLD if largest < 127 else LEAST_THRESHOLD_FROM_8_BITS
    # Rounding up, short of a hair, gives weights that are rounded already the same unit again.
    while (whole := math.ceil(factor * threshold * largest / peak - 1e-2)) < least:
        factor *= 2
    unit = factor * largest / peak
    if isinstance(layer, layers.Fire):
        leak, _, hard_reset, initial = layer.neuron[:4]
        whole = min(whole, MOST_THRESHOLD_IF_CONSTANT if constant else MOST_THRESHOLD)
        unit = whole / threshold
        neuron = Neuron(round(leak * LEAK_UNIT) / LEAK_UNIT, whole, hard_reset, math.floor(initial * unit))
        layer = IntegerFire(neuron, layer.steps)
    terms = []
    for term in block.terms:
        steps = (term.weight(term.weighted[-1]) * (unit / factor)).round().clamp(-largest, largest)
        terms.append(term.with_weight(term.weighted[-1], _whole(steps * factor, block.name)))
    return replace(block, layer=layer, terms=tuple(terms)), unit


def _best_peak(sizes: Tensor, largest: int) -> float:
    """The size that becomes `largest`. With few bits, clipping some large weights spares many small ones."""
    peaks = (float(sizes.max()) or 1.0) * CLIPPING
    # Weights below half of the finest step become zero in any case.
    sizes = sizes[sizes > peaks.min() / (2 * largest)]
    errors = [
        ((sizes / step).round().clamp(max=largest) * step - sizes).square().sum() for step in peaks / largest
    ]
    return float(peaks[torch.stack(errors).argmin()])


def _whole(values: Tensor, name: str) -> Tensor:
    if not torch.all(values.abs() <= LARGEST_NUMBER):
        raise NotUnderstood(f"{name} has a weight or a bias that 32 bits cannot hold at its threshold.")
    return values.round()
