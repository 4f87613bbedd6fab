"""Writing an integer graph in Sinabs' own layers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError
from spikeproof.graph import Graph, Node, NotUnderstood, layers
from spikeproof.graph.membranes import everywhere
from spikeproof.nn.step import LOWEST


def as_sinabs(graph: Graph) -> nn.Sequential:
    """A flat sequence that maps whole inputs [N·T, ...] to outputs [N·T, classes], whose sums over T are the logits."""
    try:
        import sinabs.layers
    except ImportError:
        raise InputError("to_sinabs needs Sinabs. Install it with `pip install sinabs`.") from None
    ends = [number for number, node in enumerate(graph.nodes) if isinstance(node.layer, layers.Total)]
    if not ends:
        raise NotUnderstood("Sinabs puts out every step, so the logits must be a sum or a mean over time.")
    modules: list[nn.Module] = []
    weighted = None
    for number, node in enumerate(graph.nodes[1 : ends[0]]):
        if node.inputs != (number,):
            raise NotUnderstood(f"{node.name} joins or skips layers, which a sequence cannot.")
        match layer := node.layer:
            case layers.Round():
                pass
            case layers.Conv() | layers.Linear():
                modules.append(weighted := _weighted(layer))
            case layers.Affine(scale=1.0) if len(node.shape) > 1 and weighted is None:
                # Sinabs has no shift, but a convolution of size one can add it.
                channels, ones = node.shape[0], (1,) * (len(node.shape) - 1)
                shift = torch.as_tensor(layer.shift).expand(channels, *ones).flatten()
                modules.append(
                    _weighted(
                        layers.Conv(torch.ones(channels, 1, *ones), shift, ones, "valid", ones, channels)
                    )
                )
            case layers.AveragePool(divisor=1, padding=(0, 0)):
                modules.append(sinabs.layers.SumPool2d(layer.kernel, layer.stride, layer.ceil_mode))
            case layers.Reshape() if node.shape == graph.nodes[number].shape:
                pass
            case layers.Reshape(shape=(_,)):
                modules.append(nn.Flatten())
            case layers.Fire() if weighted is not None:
                modules.append(_neurons(node, layer, weighted))
                weighted = None
            case _:
                raise NotUnderstood(
                    f"{node.name} ({type(layer).__name__}) has no counterpart in Sinabs at that place."
                )
    return nn.Sequential(*modules).eval()


def _weighted(layer: layers.Conv | layers.Linear) -> nn.Module:
    outputs, inputs, *kernel = layer.weight.shape
    module: Any
    with torch.device("meta"):  # Drawing first weights would move the caller's generator.
        if isinstance(layer, layers.Linear):
            module = nn.Linear(inputs, outputs)
        else:
            kind: Any = nn.Conv2d if len(kernel) == 2 else nn.Conv1d
            module = kind(
                inputs * layer.groups,
                outputs,
                kernel,
                layer.stride,
                layer.padding,
                layer.dilation,
                layer.groups,
            )
    module.weight = nn.Parameter(layer.weight.float().contiguous().clone())
    has_bias = layer.bias is not None and layer.bias.any()
    module.bias = nn.Parameter(layer.bias.float().clone()) if has_bias else None  # type: ignore[union-attr]
    return module


def _neurons(node: Node, layer: layers.Fire, before: nn.Module) -> nn.Module:
    """Sinabs starts every membrane at zero, so the threshold and the floor come down by the initial one.

    The neurons' gain goes into the weights `before` them.
    """
    from sinabs import activation
    from sinabs.layers import IAFSqueeze

    neuron = layer.neuron
    counts = everywhere(neuron.leak == 1) and everywhere(neuron.drift == 0) and not neuron.synapse
    prompt = neuron.timing == "at once" and not neuron.strict and neuron.most_spikes in (1, math.inf)
    shifts = not neuron.hard_reset and neuron.most_spikes == 1
    starts = shifts or (everywhere(neuron.initial == 0) and neuron.reset_value is None)
    if not (counts and prompt and starts) or any(isinstance(number, Tensor) for number in neuron):
        raise NotUnderstood(
            f"Sinabs' IAF cannot run the neurons of {node.name} exactly. It takes those of the recipes speck and "
            "certified, which have no leak."
        )
    for parameter in before.parameters():
        parameter.data *= neuron.gain
    subtracted = None if neuron.reset == neuron.threshold - neuron.initial else float(neuron.reset)
    floor = neuron.floor if neuron.floor is not None else LOWEST if neuron.saturates else None
    return IAFSqueeze(
        num_timesteps=layer.steps,
        spike_threshold=torch.tensor(float(neuron.threshold - neuron.initial)),
        spike_fn=activation.SingleSpike if neuron.most_spikes == 1 else activation.MultiSpike,
        reset_fn=activation.MembraneReset() if neuron.hard_reset else activation.MembraneSubtract(subtracted),
        min_v_mem=None if floor is None else float(floor - neuron.initial),
    )
