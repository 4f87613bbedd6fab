"""Letting a user's convolutions and dense layers take the faster forms of ours, while an attack proposes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from spikeproof.adapters.foreign.intercept import replaced, unwatched
from spikeproof.nn import faster


@contextmanager
def faster_layers(model: nn.Module) -> Iterator[None]:
    """No weight may change within the block. Unlike a copy, this costs nothing to set up after one has."""
    with ExitStack() as undo:
        undo.enter_context(faster.FasterForms(coarse=True).allowed())
        layer: Any
        for layer in model.modules():
            kind, own = type(layer), vars(layer)
            if "weight" not in layer._parameters or own.keys() & {"forward", "_conv_forward"}:
                continue
            if kind.forward is nn.Linear.forward:
                undo.enter_context(replaced(own, "forward", partial(_linear, layer)))
            elif getattr(kind, "_conv_forward", None) is nn.Conv2d._conv_forward:
                undo.enter_context(replaced(own, "_conv_forward", partial(_convolve, layer)))
        yield


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    with unwatched():
        out = faster.faster_linear(input, layer.weight, layer.bias, faster.allowed_products())
    return F.linear(input, layer.weight, layer.bias) if out is None else out


def _convolve(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight is layer.weight and layer.padding_mode == "zeros" and x.ndim == 4:
        geometry = layer.stride, layer.padding, layer.dilation, layer.groups
        with unwatched():
            if (
                out := faster.faster_conv2d(x, weight, bias, geometry, faster.allowed_products())
            ) is not None:
                return out.contiguous() if x.is_contiguous() else out  # The model may take a view of it.
    return nn.Conv2d._conv_forward(layer, x, weight, bias)
