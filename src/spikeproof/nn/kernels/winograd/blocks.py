"""The CPU kernels of a whole F(4×4, 3×3) convolution with few channels.

Such a layer's products are too short to hide the positions' way through memory. So each thread takes a block of
tiles through all three steps by itself, and the positions never leave its own cache.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from spikeproof.nn.kernels.memory import clear, take_ticket
from spikeproof.nn.kernels.panels import LINE_BYTES, fetch_share, multiply, pair_rows, with_constants
from spikeproof.nn.kernels.sweeps import Job, inlined
from spikeproof.nn.kernels.winograd.forms import CHANNEL_GROUP, FOUR_BY_FOUR
from spikeproof.nn.kernels.winograd.sweeps import TRANSFORMS, address_table, locate_pixels, transform_line

_TENSORS = ("images", "results", "of_images", "weights", "weight_stride", "totals", "scratch")
_COUNTS = ("next_thread", "next_chunk", "chunks", "block", "count", "height", "width", "inputs", "outputs")
JOB_TYPE = np.dtype([(name, np.int64) for name in _TENSORS + _COUNTS])

_TILE, _SIDE, POSITIONS = FOUR_BY_FOUR.tile, len(FOUR_BY_FOUR.inputs), FOUR_BY_FOUR.positions
_INTO, _OUT_OF, _BACK_INTO, _BACK_OUT_OF = map(TRANSFORMS.index, FOUR_BY_FOUR.transforms())


@inlined
def _stride(block: int, channels: int) -> int:
    """The bytes from one position of a block to the next. A spare line keeps them out of one set of the cache."""
    return 4 * block * channels + LINE_BYTES


@inlined
def scratch_size(block: int, inputs: int, outputs: int) -> int:
    """A thread's bytes, for what `_scratch` describes."""
    return (POSITIONS + 1) * (_stride(block, inputs) + _stride(block, outputs)) + 8 * max(inputs, outputs)


@inlined
def _scratch(job: Job) -> tuple[int, int, int, int]:
    """This thread's positions of inputs and of outputs, and a pixel each to read and to write beyond an edge.

    Either side has one position to spare, for `pair_rows`.
    """
    before = job.scratch + take_ticket(job.next_thread) * scratch_size(job.block, job.inputs, job.outputs)
    after = before + (POSITIONS + 1) * _stride(job.block, job.inputs)
    zeros, size = after + (POSITIONS + 1) * _stride(job.block, job.outputs), 4 * max(job.inputs, job.outputs)
    clear(zeros, 2 * size)
    return before, after, zeros, zeros + size


@inlined
def _tiles(job: Job) -> int:
    return (job.height + _TILE - 1) // _TILE * ((job.width + _TILE - 1) // _TILE)


@inlined
def _fetch_pixels(job: Job, images: int, size: int, first: int, place: int) -> None:
    """While one position is multiplied, send for its share of the pixels of the block from tile `first` on."""
    if images:
        tile = job.height * job.width * size // _tiles(job)
        fetch_share(images + first * tile, job.block * tile, place, POSITIONS)


@with_constants
def _times_weights(job: Job, size: int, place: int, out: int, given: int, shape: Any) -> None:
    columns, depth = shape[1], shape[2] * size // 4
    weights = job.weights + place * job.weight_stride, LINE_BYTES, LINE_BYTES * depth
    multiply(
        size,
        (out, 4 * columns, LINE_BYTES),
        (given, 4 * depth, 4),
        weights,
        (shape[0], columns, depth),
        False,
    )


@with_constants
def _transform(
    job: Job, number: int, side: int, size: int, position_size: int, where: Any, tiles: Any
) -> None:
    """Run a transform on a range of tiles. `where`: the images, a pixel beyond them, the block, the channels."""
    pixels, positions, (images, outside, block, channels) = address_table(), address_table(), where
    for row in range(tiles[1]):
        locate_pixels(pixels, job, images, outside, size * channels, tiles[0] + row, _TILE, side)
        for place in range(POSITIONS):
            positions[place] = block + place * _stride(job.block, channels) + position_size * row * channels
        for channel in range(0, channels, CHANNEL_GROUP):
            transform_line(number, pixels, size, positions, position_size, channel, False)


@functools.cache
def forward_sweep(size: int, factor_size: int) -> Callable[[Job], None]:
    """results = the convolution of images. Their numbers have `size` bytes, and the products' `factor_size`."""

    def sweep(job: Job) -> None:
        before, after, zeros, waste = _scratch(job)
        inputs, outputs, tiles = job.inputs, job.outputs, job.count * _tiles(job)
        chunk = take_ticket(job.next_chunk)
        while chunk < job.chunks:
            blocks = -(-tiles // job.block)
            for block in range(chunk * blocks // job.chunks, (chunk + 1) * blocks // job.chunks):
                first = block * job.block
                rows = min(job.block, tiles - first)
                _transform(
                    job, _INTO, _SIDE, size, factor_size, (job.images, zeros, before, inputs), (first, rows)
                )
                for place in range(POSITIONS):
                    _fetch_pixels(job, job.results, size * outputs, first, place)
                    _fetch_pixels(job, job.images, size * inputs, first + rows, place)
                    given = before + place * _stride(job.block, inputs)
                    result = after + place * _stride(job.block, outputs)
                    _times_weights(job, factor_size, place, result, given, (rows, outputs, inputs))
                _transform(job, _OUT_OF, _TILE, size, 4, (job.results, waste, after, outputs), (first, rows))
            chunk = take_ticket(job.next_chunk)

    sweep.__name__ = f"forward{size}_{factor_size}"
    return sweep


@with_constants
def _add_to_total(job: Job, size: int, total: int, upstream: int, given: int, spare: Any, rows: int) -> None:
    """total += upstreamᵀ·given."""
    if size == 2:
        pair_rows(spare[0], upstream, rows, job.outputs)
        pair_rows(spare[1], given, rows, job.inputs)
    a = spare[0] if size == 2 else upstream, 4, 4 * job.outputs
    b = spare[1] if size == 2 else given, 4 * job.inputs, LINE_BYTES
    shape = job.outputs, job.inputs, -(-rows * size // 4)
    multiply(size, (total, 4 * job.inputs, LINE_BYTES), a, b, shape, True)


@functools.cache
def backward_sweep(size: int, factor_size: int) -> Callable[[Job], None]:
    """From the gradient in results, that of the images, and each chunk's total for the weights' positions.

    A chunk holds whole images, since their tiles overlap.
    """

    def sweep(job: Job) -> None:
        (before, after, zeros, waste), tiles = _scratch(job), _tiles(job)
        inputs, outputs = job.inputs, job.outputs
        image_size, total_size = size * job.height * job.width * inputs, 4 * inputs * outputs
        input_stride, output_stride = _stride(job.block, inputs), _stride(job.block, outputs)
        spare = after + POSITIONS * output_stride, before + POSITIONS * input_stride
        chunk = take_ticket(job.next_chunk)
        while chunk < job.chunks:
            totals, end = (
                job.totals + chunk * POSITIONS * total_size,
                (chunk + 1) * job.count // job.chunks * tiles,
            )
            if job.totals:
                clear(totals, POSITIONS * total_size)
            for first in range(chunk * job.count // job.chunks * tiles, end, job.block):
                rows = min(job.block, end - first)
                span = first, rows
                _transform(
                    job, _BACK_INTO, _TILE, size, factor_size, (job.results, zeros, after, outputs), span
                )
                if job.totals:
                    _transform(
                        job, _INTO, _SIDE, size, factor_size, (job.images, zeros, before, inputs), span
                    )
                for place in range(POSITIONS):
                    _fetch_pixels(job, job.of_images, size * inputs, first, place)
                    _fetch_pixels(job, job.results, size * outputs, first + rows, place)
                    _fetch_pixels(job, job.images, size * inputs, first + rows, place)
                    given, upstream = before + place * input_stride, after + place * output_stride
                    if job.totals:
                        _add_to_total(
                            job, factor_size, totals + place * total_size, upstream, given, spare, rows
                        )
                    if job.of_images:  # Their gradient takes the place of the inputs.
                        _times_weights(job, factor_size, place, given, upstream, (rows, inputs, outputs))
                if job.of_images:
                    for image in range(-(-first // tiles), -(-(first + rows) // tiles)):
                        clear(job.of_images + image * image_size, image_size)
                    _transform(
                        job, _BACK_OUT_OF, _SIDE, size, 4, (job.of_images, waste, before, inputs), span
                    )
            chunk = take_ticket(job.next_chunk)

    sweep.__name__ = f"backward{size}_{factor_size}"
    return sweep
