"""From a graph to the cores that a chip would hold."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from spikeproof.graph import Graph, Node, NotUnderstood, layers
from spikeproof.graph.chip.core import Core, Shape
from spikeproof.graph.membranes import compact, everywhere, one_number
from spikeproof.nn.step import HIGHEST, LOWEST, Neuron, is_number

ORDER = "A chip runs pooling, then a convolution or a linear layer, then neurons, and so on in one chain."
WEIGHT_LIMITS = (-128, 127)


def cores_of(graph: Graph) -> list[Core]:
    """The cores, on the graph's own weights. Its logits must be the last neurons' spikes, summed or averaged."""
    first, *nodes = graph.nodes
    if not first.layer.settings()["frames"]:
        raise NotUnderstood("A chip takes events, and this model's input has no axis of time.")
    cores: list[Core] = []
    shape, pool, scale, pending, summed = _as_image(first.shape), 1, 1.0, None, False
    for number, node in enumerate(nodes):
        layer, idle = node.layer, pending is None and not summed
        if node.inputs != (number,):
            raise NotUnderstood(f"{node.name} joins or skips layers. {ORDER}")
        if isinstance(layer, layers.Reshape) or (isinstance(layer, layers.Round) and layer.scale == 1):
            continue
        if isinstance(layer, layers.Affine):
            scale *= _factor(node, layer)
        elif isinstance(layer, layers.AveragePool) and idle:
            _require_shape(node, graph.nodes[number], shape, pool)
            side = _side(node, layer)
            pool, scale = pool * side, scale / (layer.divisor or side**2)
        elif isinstance(layer, layers.Conv | layers.Linear) and idle:
            if isinstance(layer, layers.Conv) or len(graph.nodes[number].shape) > 1:
                _require_shape(node, graph.nodes[number], shape, pool, dense=isinstance(layer, layers.Linear))
            pending = _synapses(node, layer, shape, pool)
        elif isinstance(layer, layers.Fire) and pending:
            cores.append(_with_neurons(replace(pending, weight=pending.weight * scale), node, layer.neuron))
            shape, pool, scale, pending = pending.neurons, 1, 1.0, None
        elif isinstance(layer, layers.Total) and idle and cores and pool == 1:
            summed = True
        elif isinstance(layer, layers.Readout) and pending:
            raise NotUnderstood(
                f"{pending.name} gives the logits, and a chip puts out only spikes. Add neurons after it."
            )
        else:
            raise NotUnderstood(f"{node.name} ({type(layer).__name__}) is out of place. {ORDER}")
    if not summed:
        raise NotUnderstood("The logits must be the sum or the mean of the last neurons' spikes.")
    return cores


def in_whole_numbers(core: Core) -> Core:
    """The core as Sinabs' `DynapcnnNetwork` loads it: scaled until weights fill 8 bits or limits 16, and rounded.

    A core with whole weights of 8 bits and the lowest floor stays as it is.
    """
    weight, limits = core.weight.detach().float().cpu(), torch.tensor([core.floor, core.threshold]).float()
    scale = min(_room(weight, *WEIGHT_LIMITS), _room(limits, LOWEST, HIGHEST))
    whole, (floor, threshold) = (weight * scale).round(), (limits * scale).round().tolist()
    if not whole.isfinite().all():
        raise NotUnderstood(f"{core.name} has weights that are not finite.")
    if threshold < 1 or (
        core.floor == LOWEST and (whole - weight * scale).abs().max() > 0.1 * whole.abs().max()
    ):
        raise NotUnderstood(
            f"Rounding {core.name} for the chip would ruin it, since its floor of {core.floor:g} leaves no room to "
            "scale its weights. Give a run --set bits=8, and a layer of Sinabs a min_v_mem."
        )
    return replace(core, weight=whole, threshold=threshold, floor=floor)


def _room(values: Tensor, lowest: int, highest: int) -> Tensor:
    """The largest factor that keeps the values within the limits, in float32 as Sinabs computes it."""
    least, most = values.aminmax()
    return (highest / most if least.abs() <= most.abs() * abs(lowest / highest) else lowest / least).abs()


def _as_image(shape: tuple[int, ...]) -> Shape:
    return (shape[0], shape[1], shape[2]) if len(shape) == 3 else (math.prod(shape), 1, 1)


def _require_shape(node: Node, before: Node, shape: Shape, pool: int, dense: bool = False) -> None:
    if dense or before.shape != (shape[0], shape[1] // pool, shape[2] // pool):
        raise NotUnderstood(
            f"{node.name} takes its input as {list(before.shape)}, and a chip cannot reshape events so."
        )


def _factor(node: Node, layer: layers.Affine) -> float:
    scale = one_number(layer.scale) if isinstance(layer.scale, Tensor) else layer.scale
    if isinstance(scale, Tensor) or scale <= 0 or not everywhere(layer.shift == 0):
        raise NotUnderstood(
            f"{node.name} shifts its input or scales it unevenly, and a chip takes events as they come."
        )
    return scale


def _side(node: Node, layer: layers.AveragePool) -> int:
    side = layer.kernel[0]
    if {*layer.kernel, *layer.stride} != {side} or any(layer.padding) or layer.ceil_mode:
        raise NotUnderstood(
            f"{node.name} pools otherwise than a chip, which sums squares that lie side by side."
        )
    return side


def _synapses(node: Node, layer: layers.Conv | layers.Linear, shape: Shape, pool: int) -> Core:
    if layer.bias is not None and layer.bias.any():
        raise NotUnderstood(
            f"{node.name} has a bias, which on a chip follows a clock and not the events. Train without."
        )
    core = Core(node.name, shape, layer.weight, threshold=1.0, pool=pool)
    if isinstance(layer, layers.Linear):
        return replace(core, weight=layer.weight.reshape(-1, *core.pooled))
    if layer.groups > 1 or layer.dilation != (1, 1) or layer.padding == "same":
        raise NotUnderstood(f'{node.name} has groups, a dilation or the padding "same", which a chip lacks.')
    padding = (0, 0) if isinstance(layer.padding, str) else (layer.padding[0], layer.padding[1])
    return replace(core, stride=(layer.stride[0], layer.stride[1]), padding=padding)


def _with_neurons(core: Core, node: Node, neuron: Neuron) -> Core:
    neuron = compact(neuron)
    threshold, floor = neuron.threshold, LOWEST if neuron.floor is None else neuron.floor
    uneven = isinstance(threshold, Tensor) or isinstance(floor, Tensor)
    prompt = neuron.most_spikes and neuron.timing == "at once" and not neuron.strict
    reset = 0 if neuron.hard_reset else threshold
    faults = {
        "leak, or filter their input": not is_number(neuron.leak, 1) or neuron.synapse is not None,
        "scale or shift their input": not (is_number(neuron.gain, 1) and is_number(neuron.drift, 0)),
        "do not start from zero": not is_number(neuron.initial, 0),
        "need one threshold above zero and one floor below": uneven or not floor <= 0 < threshold,
        "fire or reset otherwise than on reaching the threshold": not prompt,
        "reset to another value than a chip's": not everywhere(neuron.reset == reset),
    }
    for fault in (fault for fault, found in faults.items() if found):
        raise NotUnderstood(
            f"The neurons of {node.name} {fault}. The recipe speck trains a network that a chip can run."
        )
    return replace(core, threshold=float(threshold), floor=float(floor), hard_reset=neuron.hard_reset)
