"""A convolution of any shape for an attack: PyTorch's own forward pass, and a faster way to the input's gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input

from spikeproof.nn.kernels.packing import Products
from spikeproof.nn.kernels.winograd.forms import CHANNEL_GROUP

# With fewer multiplications for each number on either side, converting those to bfloat16 costs more than it saves.
LEAST_WORK = 256


def gains(shape: Sequence[int], weight: Tensor, geometry: tuple, products: Products) -> bool:
    """Whether it pays for images of this shape. `geometry` is the stride, padding, dilation and groups."""
    stride, padding, _, groups = geometry
    if products.kept is None or len(shape) != 4 or isinstance(padding, str) or groups != 1:
        return False
    if min(weight.shape[:2]) < CHANNEL_GROUP:
        # For an image's few channels, oneDNN's backward pass takes up to twice as long as a forward pass.
        return len(weight) >= CHANNEL_GROUP and _turned_padding(weight, geometry) is not None
    work = min(weight[0].numel(), weight[:, 0].numel() / torch.Size(stride).numel())
    return products.backward == torch.bfloat16 and work >= LEAST_WORK


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple, products: Products) -> Tensor:
    return _Convolve.apply(x, weight, bias, geometry, products)


def input_gradient(
    upstream: Tensor, shape: Sequence[int], weight: Tensor, geometry: tuple, products: Products
) -> Tensor:
    dtype = products.backward if upstream.dtype == torch.float32 else upstream.dtype
    factor = _converted(upstream, dtype)
    if padding := _turned_padding(weight, geometry):
        gradient = torch.conv2d(factor, products.packed(_turned, weight, dtype), padding=padding)
    else:
        gradient = conv2d_input(shape, products.packed(_converted, weight, dtype), factor, *geometry)
    return gradient.to(upstream.dtype)


def _turned_padding(weight: Tensor, geometry: tuple) -> list[int] | None:
    """The padding with which the gradient is itself a convolution, by the `_turned` weights, if it is one."""
    stride, padding, dilation, _ = geometry
    if [*stride, *dilation] != [1] * 4 or len(padding) != 2:
        return None
    turned = [side - 1 - border for side, border in zip(weight.shape[2:], padding, strict=True)]
    return turned if min(turned) >= 0 else None


def _turned(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return _converted(weight.flip(2, 3).transpose(0, 1), dtype)


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.channels_last)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *how: Any) -> Tensor:
        ctx.arguments = x.shape, weight, *how
        return torch.conv2d(x, weight, bias, *how[0])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        return input_gradient(upstream, *ctx.arguments), None, None, None, None
