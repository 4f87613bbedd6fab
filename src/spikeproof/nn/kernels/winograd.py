"""A padded 3×3 convolution in one of the forms of `winograd_forms`, joined to autograd.

The backward pass runs the same steps transposed. A narrow layer is one kernel, from `winograd_blocks`. A wide
one goes through in slabs: the transforms of `winograd_sweeps`, with PyTorch's matrix products between them.
"""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from spikeproof.nn.kernels.layout import channels_last
from spikeproof.nn.kernels.winograd_forms import FOUR_BY_FOUR, Matrix, Transform, WinogradForm

TILES_PER_SLAB = 256
WIDEST_NARROW_LAYER = 128 * 128  # inputs times outputs


class WeightPositions(NamedTuple):
    forward: Tensor  # [positions, inputs, outputs]
    backward: Tensor  # [positions, outputs, inputs]


def convolve(
    images: Tensor, weight: Tensor, form: WinogradForm, transformed: WeightPositions | None = None
) -> Tensor:
    """`conv2d(images, weight, padding=1)`, channels-last. `transformed` spares `transform_weight` its work."""
    return _Convolve.apply(channels_last(images), weight, form, transformed)


def transform_weight(weight: Tensor, form: WinogradForm) -> WeightPositions:
    positions = _weight_positions(weight, form)
    return WeightPositions(positions.mT.contiguous() if _is_narrow(weight, form) else positions.mT, positions)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weight: Tensor, form: WinogradForm, kept: WeightPositions | None
    ) -> Tensor:
        ctx.save_for_backward(images if ctx.needs_input_grad[1] else None, weight)
        ctx.form, ctx.kept, ctx.shape = form, kept, images.shape
        out, weights = _empty_images(images, len(weight)), (kept or transform_weight(weight, form)).forward
        if _is_narrow(weight, form):
            _cpu().convolve_blocks(images, out, weights)
            return out
        into, out_of, _, _ = form.transforms()
        for given, result in _slabs(form, images, out):
            _cpu().transform_tiles(out_of, result, _positions_of(given, form, into) @ weights)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        (images, weight), form, wants_images = ctx.saved_tensors, ctx.form, ctx.needs_input_grad[0]
        if torch.is_grad_enabled():  # Under `create_graph` the result must be differentiable too.
            return (
                conv2d_input(ctx.shape, weight, upstream, padding=1) if wants_images else None,
                None if images is None else conv2d_weight(images, weight.shape, upstream, padding=1),
                None,
                None,
            )
        upstream = channels_last(upstream)
        of_images = _empty_images(upstream, weight.shape[1]) if wants_images else None
        if _is_narrow(weight, form):
            weights = ctx.kept.backward if ctx.kept else _weight_positions(weight, form)
            total = _cpu().convolve_blocks_backward(upstream, images, of_images, weights)
        else:
            total = _backward_in_slabs(upstream, images, of_images, weight, form, ctx.kept)
        return of_images, None if total is None else _weight_gradient(total, form), None, None


def _backward_in_slabs(
    upstream: Tensor,
    images: Tensor | None,
    of_images: Tensor | None,
    weight: Tensor,
    form: WinogradForm,
    kept: WeightPositions | None,
) -> Tensor | None:
    """Fill `of_images` if it is given. With the `images`, return the gradient of the weight's positions."""
    into, _, back_into, back_out_of = form.transforms()
    weights, total = kept.backward if kept else _weight_positions(weight, form), None
    slabs = _slabs(form, *(upstream if batch is None else batch for batch in (upstream, of_images, images)))
    for number, (slab, result, given) in enumerate(slabs, 1):
        positions = _positions_of(slab, form, back_into)
        if of_images is not None:
            _cpu().transform_tiles(back_out_of, result, positions @ weights)
        if number == len(slabs):
            del weights  # They are four times the weight's size, and so is the total.
        if images is not None:
            factors = positions.mT, _positions_of(given, form, into)
            total = torch.bmm(*factors) if total is None else total.baddbmm_(*factors)
            del factors
    return total


def _is_narrow(weight: Tensor, form: WinogradForm) -> bool:
    return form is FOUR_BY_FOUR and weight.shape[:2].numel() <= WIDEST_NARROW_LAYER


def _cpu() -> ModuleType:
    from spikeproof.nn.kernels import cpu  # Numba takes a while to import.

    return cpu


def _weight_positions(weight: Tensor, form: WinogradForm) -> Tensor:
    """[outputs, inputs, 3, 3] -> [positions, outputs, inputs]."""
    return (_both_axes(form.weights) @ weight.detach().reshape(-1, 9).T).view(-1, *weight.shape[:2])


def _weight_gradient(total: Tensor, form: WinogradForm) -> Tensor:
    """The transpose of `_weight_positions`. MKL is twice as fast with the long axis last."""
    return (_both_axes(form.weights).T @ total.flatten(1)).T.contiguous().view(*total.shape[1:], 3, 3)


@functools.cache
@torch.inference_mode(False)
def _both_axes(matrix: Matrix) -> Tensor:
    one = torch.tensor(matrix, dtype=torch.float64, device="cpu")
    return torch.kron(one, one).float()


def _slabs(form: WinogradForm, *batches: Tensor) -> list[tuple[Tensor, ...]]:
    count, _, height, width = batches[0].shape
    slabs = min(count, max(1, round(count * form.tiles(height, width) / TILES_PER_SLAB)))
    return list(zip(*(batch.tensor_split(slabs) for batch in batches), strict=True))


def _positions_of(images: Tensor, form: WinogradForm, transform: Transform) -> Tensor:
    """[N, C, H, W] -> [positions, N·tiles, C]."""
    count, channels, height, width = images.shape
    positions = images.new_empty(form.positions, count * form.tiles(height, width), channels)
    _cpu().transform_tiles(transform, images, positions)
    return positions


def _empty_images(like: Tensor, channels: int) -> Tensor:
    count, _, height, width = like.shape
    strides = height * width * channels, 1, width * channels, channels
    return like.new_empty_strided((count, channels, height, width), strides)
