"""A padded 3×3 convolution in one of the `forms`, joined to autograd.

The backward pass runs the same steps transposed. A narrow layer is one kernel, from `blocks`. A wide one goes
through in slabs: the transforms of `sweeps`, with matrix products between them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from spikeproof.nn.kernels import processor
from spikeproof.nn.kernels.lanes import HAS_BFLOAT
from spikeproof.nn.kernels.layout import channels_last
from spikeproof.nn.kernels.packing import Products
from spikeproof.nn.kernels.winograd import launching
from spikeproof.nn.kernels.winograd.forms import FOUR_BY_FOUR, Transform, WinogradForm

TILES_PER_SLAB = 256
# Inputs times outputs. Up to there, staying in the cache is worth more than a faster product.
WIDEST_NARROW_LAYER = 128 * 128


def convolve(images: Tensor, weight: Tensor, form: WinogradForm, products: Products) -> Tensor:
    """`conv2d(images, weight, padding=1)` for a float32 weight, channels-last and of the images' type."""
    return _Convolve.apply(channels_last(images), weight, form, products)


def gradients(
    upstream: Tensor,
    images: Tensor | None,
    weight: Tensor,
    form: WinogradForm,
    products: Products,
    through: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The images' gradient if it is to pass `through` the layer, and the weight's if the `images` are given."""
    upstream, dtype = channels_last(upstream), products.backward
    of_images = _empty_images(upstream, weight.shape[1]) if through else None
    of_weight = None if images is None else weight.new_zeros(weight.shape)

    def add_to_weight(total: Tensor | None) -> None:
        if of_weight is not None and total is not None:
            lines = launching.in_lines(of_weight, 1), launching.in_lines(total, 2)
            launching.transform_filters(form.weight_transforms()[1], *lines)

    if _is_narrow(weight, form):
        panels = _narrow_weights(weight, products, backward=True)
        add_to_weight(
            launching.convolve_blocks_backward(upstream, weight.shape[1], images, of_images, panels)
        )
        return of_images, of_weight
    into, _, back_into, back_out_of = form.transforms()
    weights = _wide_weights(weight, form, products, backward=True) if through else None
    slabs = _slabs(form, *(upstream if batch is None else batch for batch in (upstream, of_images, images)))
    for number, (slab, result, given) in enumerate(slabs, 1):
        positions = _positions_of(slab, form, back_into, dtype)
        if weights is not None:
            launching.transform_tiles(back_out_of, result, _multiply(positions, weights))
        if number == len(slabs):
            weights = None  # They are four times the weight's size, and so is the next product.
        if images is not None:
            add_to_weight(_multiply(positions.mT, _positions_of(given, form, into, dtype)))
    return of_images, of_weight


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, form: WinogradForm, products: Products) -> Tensor:
        ctx.save_for_backward(images if ctx.needs_input_grad[1] else None, weight)
        ctx.form, ctx.products, ctx.shape = form, products, images.shape
        out = _empty_images(images, len(weight))
        if _is_narrow(weight, form):
            launching.convolve_blocks(images, out, _narrow_weights(weight, products, backward=False))
            return out
        (into, out_of, _, _), weights = (
            form.transforms(),
            _wide_weights(weight, form, products, backward=False),
        )
        for given, result in _slabs(form, images, out):
            positions = _positions_of(given, form, into, products.forward)
            launching.transform_tiles(out_of, result, _multiply(positions, weights))
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        (images, weight), through = ctx.saved_tensors, ctx.needs_input_grad[0]
        if not torch.is_grad_enabled():
            return *gradients(upstream, images, weight, ctx.form, ctx.products, through), None, None
        # Under `create_graph` the result must be differentiable too.
        return (
            conv2d_input(ctx.shape, weight.to(upstream.dtype), upstream, padding=1) if through else None,
            None if images is None else conv2d_weight(images, weight.shape, upstream, padding=1),
            None,
            None,
        )


def _is_narrow(weight: Tensor, form: WinogradForm) -> bool:
    return form is FOUR_BY_FOUR and weight.shape[:2].numel() <= WIDEST_NARROW_LAYER


def _by_panels(dtype: torch.dtype) -> bool:
    """Whether our own products are faster than `bmm`, which gives float32 to MKL and bfloat16 to oneDNN."""
    return dtype == torch.float32 and processor.mkl_lags()


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    if _by_panels(a.dtype):
        return launching.multiply(a, b if b.ndim == 4 else launching.in_lines(b, 2))
    with torch.autocast("cpu", enabled=False):
        return torch.bmm(a, b)


def _narrow_weights(weight: Tensor, products: Products, backward: bool) -> Tensor:
    dtype = torch.float32 if not HAS_BFLOAT else products.backward if backward else products.forward
    return products.packed(launching.weight_panels, weight, FOUR_BY_FOUR, backward, dtype)


def _wide_weights(weight: Tensor, form: WinogradForm, products: Products, backward: bool) -> Tensor:
    dtype = products.backward if backward else products.forward
    if _by_panels(dtype):
        return products.packed(launching.weight_panels, weight, form, backward, dtype)
    positions = products.packed(launching.weight_positions, weight, form, dtype)
    return positions if backward else positions.mT


def _slabs(form: WinogradForm, *batches: Tensor) -> list[tuple[Tensor, ...]]:
    count, _, height, width = batches[0].shape
    slabs = min(count, max(1, round(count * form.tiles(height, width) / TILES_PER_SLAB)))
    return list(zip(*(batch.tensor_split(slabs) for batch in batches), strict=True))


def _positions_of(images: Tensor, form: WinogradForm, transform: Transform, dtype: torch.dtype) -> Tensor:
    """[N, C, H, W] -> [positions, N·tiles, C]."""
    count, channels, height, width = images.shape
    rows = count * form.tiles(height, width)
    if _by_panels(dtype):
        positions = launching.padded_positions(images, form.positions, rows, channels)
    else:
        positions = images.new_empty(form.positions, rows, channels, dtype=dtype)
    launching.transform_tiles(transform, images, positions)
    return positions


def _empty_images(like: Tensor, channels: int) -> Tensor:
    count, _, height, width = like.shape
    strides = height * width * channels, 1, width * channels, channels
    return like.new_empty_strided((count, channels, height, width), strides)
