"""Turning a trained ReLU twin into its spiking network.

A neuron with no leak, a soft reset and a membrane that starts at half its threshold fires, under a constant
input, at that input's rate, clipped to [0, 1] and rounded to a multiple of 1/T. So each channel is scaled to
put its useful range in [0, 1], and the next layer's weights undo the scale.

Where k neurons stand for one channel, each starts 1/k of a spike ahead of the one before. Their mean rate is then
rounded to a multiple of 1/(kT).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from spikeproof.errors import InputError
from spikeproof.models.classifier import Classifier
from spikeproof.nn.blocks import ConvBlock
from spikeproof.nn.modes import hooked

CONVERSION_NEURON = {"tau": "none", "threshold": 1.0, "reset": "soft", "initial": 0.5}
CEILING_CANDIDATES = torch.linspace(0.1, 1.0, 19)
VALUES_PER_CHANNEL = 8192


@torch.no_grad()
def converted_weights(
    twin: nn.Module, spiking: nn.Module, images: Tensor, copies: Sequence[int] | None = None
) -> dict[str, Tensor]:
    """A state dict for `spiking`, with each channel's range calibrated on `images`."""
    assert isinstance(twin, Classifier) and isinstance(spiking, Classifier)
    blocks = {name: module for name, module in twin.named_modules() if isinstance(module, ConvBlock)}
    _, *consumers = (name for name, layer in twin.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    if twin.shape != spiking.shape or len(consumers) != len(blocks):
        raise InputError(
            "This twin was made for other inputs, or is no plain stack of layers. Use another --init."
        )
    if any(parametrize.is_parametrized(module) for module in twin.modules()):
        raise InputError("This twin's weights are random, so they cannot be rescaled. Use another --init.")
    steps = spiking.shape_after("encoder")[0]
    activations = _activations(twin, blocks, images)
    weights = {key: tensor.clone() for key, tensor in twin.state_dict().items()}
    for name, consumer, count in zip(blocks, consumers, copies or [1] * len(blocks), strict=True):
        ceiling = best_ceiling(activations[name], steps * count)
        weights[f"{name}.norm.weight"] /= ceiling
        weights[f"{name}.norm.bias"] /= ceiling
        for key, tensor in weights.items():
            if key.startswith(f"{name}.") and tensor.ndim:
                weights[key] = tensor.repeat_interleave(count, 0)
        leads = (torch.arange(count) + 0.5) / count - 0.5
        weights[f"{name}.norm.bias"] += leads.repeat(len(ceiling)) / steps
        following = weights[f"{consumer}.weight"]
        scaled = following.reshape(len(following), len(ceiling), -1) * (ceiling[:, None] / count)
        shape = (len(following), -1, *following.shape[2:])
        weights[f"{consumer}.weight"] = scaled.repeat_interleave(count, 1).reshape(shape)
    return weights


def best_ceiling(activations: Tensor, steps: int) -> Tensor:
    """For [channels, values], the full-rate level of each channel that loses least to clipping and rounding."""
    peak = activations.amax(1, keepdim=True)
    candidates = torch.where(peak > 0, peak, 1.0) * CEILING_CANDIDATES
    errors = [
        (((activations / ceiling).clamp(0, 1) * steps).round() / steps * ceiling - activations)
        .square()
        .mean(1)
        for ceiling in candidates.T[:, :, None]
    ]
    return candidates.gather(1, torch.stack(errors, 1).argmin(1, keepdim=True))[:, 0]


def _activations(twin: Classifier, blocks: dict[str, ConvBlock], images: Tensor) -> dict[str, Tensor]:
    seen: dict[nn.Module, Tensor] = {}

    def keep(activation: nn.Module, _: object, output: Tensor) -> None:
        values = output.movedim(-3, 0).flatten(1)
        chosen = torch.randperm(values.shape[1], generator=torch.Generator().manual_seed(0))
        seen[activation] = values[:, chosen[:VALUES_PER_CHANNEL]]

    with hooked((block.activation for block in blocks.values()), after=keep):
        twin(images)
    return {name: seen[block.activation] for name, block in blocks.items()}
