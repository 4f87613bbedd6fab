"""Describing tensors to the numba kernels of Winograd's form. Positions are [positions, rows, channels]."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spikeproof.nn.kernels import panels
from spikeproof.nn.kernels.compiling import launch
from spikeproof.nn.kernels.winograd import blocks, sweeps
from spikeproof.nn.kernels.winograd.forms import CHANNEL_GROUP, FOUR_BY_FOUR, Transform, WinogradForm


def _launch(sweep: Callable, job_type: np.dtype, **fields: Any) -> None:
    launch(sweep, job_type, fields, torch.get_num_threads())


def _strides(tensor: Tensor, *names: str) -> dict[str, int]:
    return {name: stride * tensor.itemsize for name, stride in zip(names, tensor.stride(), strict=False)}


def transform_tiles(transform: Transform, images: Tensor, positions: Tensor) -> None:
    """Fill one of the images, channels-last [N, C, H, W], and their tiles' positions from the other."""
    _launch(
        sweeps.tile_sweep(transform, images.itemsize, positions.itemsize),
        sweeps.TILE_JOB,
        images=images,
        positions=positions,
        outside=images.new_zeros(images.shape[:2]),
        **dict(zip(("count", "channels", "height", "width"), images.shape, strict=True)),
        **_strides(positions, "position_stride", "row_stride"),
    )


def transform_filters(transform: Transform, filters: Tensor, positions: Tensor) -> None:
    """Between filters [runs, lines, 16, 3, 3] and positions [positions, runs, lines, 16]. Filters are added to."""
    _launch(
        sweeps.filter_sweep(transform, positions.itemsize),
        sweeps.FILTER_JOB,
        filters=filters,
        positions=positions,
        count=len(filters),
        lines=filters.shape[1],
        **_strides(filters, "run_stride", "line_stride", "filter_stride"),
        **_strides(positions, "position_stride", "position_run_stride", "position_line_stride"),
    )


def in_lines(tensor: Tensor, axis: int) -> Tensor:
    return tensor.unflatten(axis, (-1, CHANNEL_GROUP))


def weight_positions(weight: Tensor, form: WinogradForm, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs, 3, 3] -> [positions, outputs, inputs]."""
    positions = weight.new_empty(form.positions, *weight.shape[:2], dtype=dtype)
    transform_filters(form.weight_transforms()[0], in_lines(weight.contiguous(), 1), in_lines(positions, 2))
    return positions


def weight_panels(weight: Tensor, form: WinogradForm, backward: bool, dtype: torch.dtype) -> Tensor:
    """The second factor of a pass for `panels`, [positions, depth, lines, 16], with each line's depth in a piece."""
    if dtype == torch.bfloat16:
        pieces = weight_panels(weight, form, backward, torch.float32).transpose(1, 2).unflatten(2, (-1, 2)).mT
        return pieces.to(dtype, memory_format=torch.contiguous_format).transpose(1, 2)
    weight = weight.contiguous()
    filters = in_lines(weight.transpose(0, 1) if backward else weight, 0).transpose(1, 2)
    # A spare line keeps the positions out of one set of the cache.
    positions = weight.new_empty(form.positions, weight.shape[:2].numel() + CHANNEL_GROUP)
    positions = positions[:, :-CHANNEL_GROUP].unflatten(1, filters.shape[:3])
    transform_filters(form.weight_transforms()[0], filters, positions)
    return positions.transpose(1, 2)


def padded_positions(like: Tensor, count: int, rows: int, channels: int) -> Tensor:
    """Empty float32 positions with the room that `multiply` needs, whose rows and matrices spread over the cache."""
    row = channels + CHANNEL_GROUP
    matrix = -(-rows // panels.ROWS) * panels.ROWS * row + CHANNEL_GROUP
    room = like.new_empty(count * matrix, dtype=torch.float32)
    return room.as_strided((count, rows, channels), (matrix, row, 1))


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """a·b for `padded_positions` or their transpose, and b: [count, depth, lines, 16]."""
    (count, rows, depth), columns = a.shape, b.shape[2] * CHANNEL_GROUP
    out = padded_positions(a, count, rows, columns)
    _launch(
        panels.multiply_stacks,
        panels.JOB_TYPE,
        **{"out": out, "a": a, "b": b, "count": count, "rows": rows, "columns": columns, "depth": depth},
        chunks=9 * torch.get_num_threads(),
        **_strides(out, "out_matrix", "out_row"),
        **_strides(a, "a_matrix", "a_row", "a_depth"),
        **_strides(b, "b_matrix", "b_depth", "b_line"),
    )
    return out


def _block(inputs: int, outputs: int) -> int:
    """A block's tiles. More of them leave the cache, and fewer fetch a wider layer's weights too often."""
    return 16 if inputs * outputs <= 64 * 128 else 32


def convolve_blocks(images: Tensor, results: Tensor, weights: Tensor) -> None:
    sweep, chunks = blocks.forward_sweep(images.itemsize, weights.itemsize), 8 * torch.get_num_threads()
    _launch_blocks(sweep, images.shape[1], results, weights, images=images, chunks=chunks)


def convolve_blocks_backward(
    upstream: Tensor, inputs: int, images: Tensor | None, of_images: Tensor | None, weights: Tensor
) -> Tensor | None:
    """Fill `of_images` if it is given. With the `images`, return the gradient of the weights' positions."""
    # Each chunk has a total of its own, so that the result does not depend on which thread took it.
    count, outputs, height, width = upstream.shape
    most = math.ceil(count * FOUR_BY_FOUR.tiles(height, width) / _block(inputs, outputs))
    chunks = min(count, most, torch.get_num_threads() * (8 if images is None else 2))
    totals = (
        None
        if images is None
        else images.new_empty(chunks, blocks.POSITIONS, outputs, inputs, dtype=torch.float32)
    )
    fields = {"images": images, "of_images": of_images, "totals": totals, "chunks": chunks}
    _launch_blocks(
        blocks.backward_sweep(upstream.itemsize, weights.itemsize), inputs, upstream, weights, **fields
    )
    return None if totals is None else totals.sum(0)


def _launch_blocks(sweep: Callable, inputs: int, results: Tensor, weights: Tensor, **fields: Any) -> None:
    block = _block(inputs, results.shape[1])
    size = torch.get_num_threads() * blocks.scratch_size(block, inputs, results.shape[1])
    _launch(
        sweep,
        blocks.JOB_TYPE,
        results=results,
        weights=weights,
        inputs=inputs,
        block=block,
        scratch=results.new_empty(size, dtype=torch.uint8),
        **dict(zip(("count", "outputs", "height", "width"), results.shape, strict=True)),
        **_strides(weights, "weight_stride"),
        **fields,
    )
