"""A convolution of any shape, whose input gets its gradient from bfloat16 factors. Its weights get none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input

from spikeproof.nn.kernels.packing import Products

# With fewer multiplications for each number on either side, converting those numbers costs more than is saved.
LEAST_WORK = 256


def gains(shape: Sequence[int], weight: Tensor, geometry: tuple, products: Products) -> bool:
    """Whether it pays for images of this shape. `geometry` is the stride, padding, dilation and groups."""
    stride, padding, _, groups = geometry
    if products.backward != torch.bfloat16 or len(shape) != 4 or isinstance(padding, str) or groups != 1:
        return False
    for_each_input = weight[:, 0].numel() / torch.Size(stride).numel()
    return min(weight.shape[:2]) >= 16 and min(weight[0].numel(), for_each_input) >= LEAST_WORK


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple, products: Products) -> Tensor:
    return _Convolve.apply(x, weight, bias, geometry, products)


def input_gradient(
    upstream: Tensor, shape: Sequence[int], weight: Tensor, geometry: tuple, products: Products
) -> Tensor:
    weight = products.packed(_in_bfloat16, weight)
    return conv2d_input(shape, weight, _in_bfloat16(upstream), *geometry).float()


def _in_bfloat16(tensor: Tensor) -> Tensor:
    return tensor.to(torch.bfloat16, memory_format=torch.channels_last)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *how: Any) -> Tensor:
        ctx.arguments = x.shape, weight, *how
        return torch.conv2d(x, weight, bias, *how[0])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        return input_gradient(upstream, *ctx.arguments), None, None, None, None
