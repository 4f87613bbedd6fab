"""Giving a copy's convolutions and matrix products the faster forms that our own layers have."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from spikeproof.nn import faster
from spikeproof.nn.kernels import dense, direct
from spikeproof.nn.kernels.winograd.convolution import gradients

aten = torch.ops.aten


def in_faster_form(operator: Any, varying: Collection[int]) -> Callable:
    """`operator`, or one that stands in for it if its weights are not among the `varying` arguments."""
    stand_in, weights = _STAND_INS.get(operator, (operator, ()))
    return operator if any(place in varying for place in weights) else stand_in


def _mm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    products = faster.allowed_products()
    return dense.product(x, weight.T, bias, products.backward, products)


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, **factors: float) -> Tensor:
    if factors or bias.shape != weight.shape[1:]:
        return aten.addmm(bias, x, weight, **factors)
    return _mm(x, weight, bias)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, _, groups = settings
    geometry, products = (stride, padding, dilation, groups), faster.allowed_products()
    out = None if transposed else faster.faster_conv2d(x, weight, bias, geometry, products)
    return aten.convolution(x, weight, bias, *settings) if out is None else out


def _convolution_backward(upstream: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Any:
    _, stride, padding, dilation, transposed, _, groups, wanted = settings
    geometry, products = (stride, padding, dilation, groups), faster.allowed_products()
    if not transposed and not any(wanted[1:]):
        if form := faster.winograd_form(x.shape, weight, geometry, products):
            return gradients(upstream, None, weight, form, products, through=True)[0]
        if direct.gains(x.shape, weight, geometry, products):
            return direct.input_gradient(upstream, x.shape, weight, geometry, products)
    return aten.convolution_backward(upstream, x, weight, *settings)


# Each with the places of its weights. Where MKL is missing, no other library has been measured.
_STAND_INS: dict[Any, tuple[Callable, tuple[int, ...]]] = (
    {
        aten.mm.default: (_mm, (1,)),
        aten.addmm.default: (_addmm, (0, 2)),
        aten.convolution.default: (_convolution, (1, 2)),
        aten.convolution_backward.default: (_convolution_backward, (2,)),
    }
    if torch.backends.mkl.is_available()
    else {}
)
