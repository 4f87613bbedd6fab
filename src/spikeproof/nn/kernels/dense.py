"""A dense layer's three matrix products on the CPU, through oneDNN."""

from typing import Any

import torch
from torch import Tensor

from spikeproof.nn.kernels import processor
from spikeproof.nn.kernels.packing import Products

LEAST_WORK = 2**21  # multiplications; a call of oneDNN costs as much as MKL loses on these
# A product with a narrower matrix is over before the other factor has been converted.
NARROWEST_COARSE = 128


def gains(rows: int, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether `product` beats PyTorch's float32 product of so many rows with `weight`."""
    faster = processor.mkl_lags() or _factor_type(weight, dtype) != torch.float32
    return faster and rows * weight.numel() >= LEAST_WORK


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, products: Products) -> Tensor:
    """`F.linear` for float32 tensors."""
    return _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias, products).view(*x.shape[:-1], -1)


def product(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, products: Products) -> Tensor:
    """x·weightᵀ + bias for x: [rows, inputs] and weight: [outputs, inputs], from factors of `dtype` if that pays."""
    if not gains(len(x), weight, dtype):
        return torch.nn.functional.linear(x, weight, bias)
    dtype = _factor_type(weight, dtype)
    weight = products.packed(_pack, weight, dtype, products.kept is not None)
    bias = None if bias is None else bias.to(dtype).contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.to(dtype), weight, bias, "none", [], "").float()


def _factor_type(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    return dtype if min(weight.shape) >= NARROWEST_COARSE else torch.float32


def _pack(weight: Tensor, dtype: torch.dtype, lasting: bool) -> Tensor:
    if lasting:
        return torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), 256)
    # oneDNN has fast code for a matrix and its transpose, and none for other strides.
    return weight if weight.T.is_contiguous() else weight.contiguous()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, products: Products) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.products = products
        return product(x, weight, bias, products.forward, products)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        (x, weight), (wants_x, _, wants_bias, _) = ctx.saved_tensors, ctx.needs_input_grad

        def times(a: Tensor, b: Tensor, products: Products) -> Tensor:
            # Under `create_graph` the result must be differentiable too.
            return a @ b if torch.is_grad_enabled() else product(a, b.T, None, products.backward, products)

        of_x = times(upstream, weight, ctx.products) if wants_x else None
        of_weight = None if x is None else times(upstream.T, x, Products())
        return of_x, of_weight, upstream.sum(0) if wants_bias else None, None
