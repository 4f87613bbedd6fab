"""A padded 3×3 convolution in one of the forms of `winograd_forms`, joined to autograd.

The backward pass runs the same steps transposed. A batch goes through in slabs, whose positions stay in the
processor's cache between the transforms and the matrix products.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from spikeproof.nn.kernels.layout import channels_last
from spikeproof.nn.kernels.winograd_forms import Matrix, Transform, WinogradForm

TILES_PER_SLAB = 256


def convolve(images: Tensor, weight: Tensor, form: WinogradForm, transformed: Tensor | None = None) -> Tensor:
    """`conv2d(images, weight, padding=1)`, channels-last. `transformed` spares `transform_weight` its work."""
    return _Convolve.apply(channels_last(images), weight, form, transformed)


def transform_weight(weight: Tensor, form: WinogradForm) -> Tensor:
    """[outputs, inputs, 3, 3] -> [positions, outputs, inputs]."""
    return (_both_axes(form.weights) @ weight.detach().reshape(-1, 9).T).view(-1, *weight.shape[:2])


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
    _transform_tiles(transform, images, positions)
    return positions


def _transform_tiles(transform: Transform, images: Tensor, positions: Tensor) -> None:
    from spikeproof.nn.kernels import cpu  # Numba takes a while to import.

    cpu.transform_tiles(transform, images, positions)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weight: Tensor, form: WinogradForm, transformed: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(images if ctx.needs_input_grad[1] else None, weight)
        ctx.form, ctx.transformed, ctx.shape = form, transformed, images.shape
        transformed = transform_weight(weight, form) if transformed is None else transformed
        out, (into, out_of, _, _) = _empty_images(images, len(weight)), form.transforms()
        for given, result in _slabs(form, images, out):
            _transform_tiles(out_of, result, _positions_of(given, form, into) @ transformed.mT)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        (images, weight), form = ctx.saved_tensors, ctx.form
        wants_images, wants_weight = ctx.needs_input_grad[:2]
        if torch.is_grad_enabled():  # Under `create_graph` the result must be differentiable too.
            return (
                conv2d_input(ctx.shape, weight, upstream, padding=1) if wants_images else None,
                conv2d_weight(images, weight.shape, upstream, padding=1) if wants_weight else None,
                None,
                None,
            )
        upstream, (into, _, back_into, back_out_of) = channels_last(upstream), form.transforms()
        of_images, transformed, total = _empty_images(upstream, weight.shape[1]), ctx.transformed, None
        if transformed is None and wants_images:
            transformed = transform_weight(weight, form)
        slabs = _slabs(form, upstream, of_images, images if wants_weight else upstream)
        for number, (slab, result, given) in enumerate(slabs, 1):
            positions = _positions_of(slab, form, back_into)
            if wants_images:
                _transform_tiles(back_out_of, result, positions @ transformed)
            if number == len(slabs):
                transformed = None  # It is four times the weight, and so is the total.
            if wants_weight:
                factors = positions.mT, _positions_of(given, form, into)
                total = torch.bmm(*factors) if total is None else total.baddbmm_(*factors)
                del factors
        del positions
        of_weight = None if total is None else _weight_gradient(total, form)
        return of_images if wants_images else None, of_weight, None, None


def _weight_gradient(total: Tensor, form: WinogradForm) -> Tensor:
    """The transpose of `transform_weight`. MKL is twice as fast with the long axis last."""
    return (_both_axes(form.weights).T @ total.flatten(1)).T.contiguous().view(*total.shape[1:], 3, 3)


def _empty_images(like: Tensor, channels: int) -> Tensor:
    count, _, height, width = like.shape
    strides = height * width * channels, 1, width * channels, channels
    return like.new_empty_strided((count, channels, height, width), strides)
