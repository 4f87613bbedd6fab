"""The CPU kernels of a whole F(4×4, 3×3) convolution with few channels.

Such a layer's products are too short to hide the positions' way through memory. So each thread takes a block of
tiles through all three steps by itself, and the positions never leave its own cache.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from spikeproof.nn.kernels.memory import clear, take_ticket
from spikeproof.nn.kernels.panels import LINE_BYTES, multiply
from spikeproof.nn.kernels.sweeps import Job, inlined
from spikeproof.nn.kernels.winograd.forms import CHANNEL_GROUP, FOUR_BY_FOUR
from spikeproof.nn.kernels.winograd.sweeps import TRANSFORMS, address_table, locate_pixels, transform_line

_TENSORS = ("images", "results", "of_images", "weights", "weight_stride", "totals", "scratch")
_COUNTS = ("next_thread", "next_chunk", "chunks", "count", "height", "width", "inputs", "outputs")
JOB_TYPE = np.dtype([(name, np.int64) for name in _TENSORS + _COUNTS])

_BLOCK = 32  # tiles
_TILE, _SIDE, POSITIONS = FOUR_BY_FOUR.tile, len(FOUR_BY_FOUR.inputs), FOUR_BY_FOUR.positions
_INTO, _OUT_OF, _BACK_INTO, _BACK_OUT_OF = map(TRANSFORMS.index, FOUR_BY_FOUR.transforms())


@inlined
def _stride(channels: int) -> int:
    """The bytes from one position of a block to the next. A spare line keeps them out of one set of the cache."""
    return 4 * (_BLOCK * channels + CHANNEL_GROUP)


@inlined
def scratch_size(inputs: int, outputs: int) -> int:
    """A thread's bytes: a block's positions on either side, and then the pixels that `_scratch` describes."""
    return POSITIONS * (_stride(inputs) + _stride(outputs)) + 8 * max(inputs, outputs)


@inlined
def _scratch(job: Job) -> tuple[int, int, int, int]:
    """This thread's positions of inputs and of outputs, and a pixel each to read and to write beyond an edge."""
    before = job.scratch + take_ticket(job.next_thread) * scratch_size(job.inputs, job.outputs)
    after = before + POSITIONS * _stride(job.inputs)
    zeros, size = after + POSITIONS * _stride(job.outputs), 4 * max(job.inputs, job.outputs)
    clear(zeros, 2 * size)
    return before, after, zeros, zeros + size


@inlined
def _locate_positions(table: Any, block: int, row: int, channels: int) -> None:
    for place in range(POSITIONS):
        table[place] = block + place * _stride(channels) + 4 * row * channels


@inlined
def _tiles(job: Job) -> int:
    return (job.height + _TILE - 1) // _TILE * ((job.width + _TILE - 1) // _TILE)


@inlined
def _times_weights(job: Job, place: int, out: int, given: int, shape: tuple[int, int, int]) -> None:
    _, columns, depth = shape
    weights = job.weights + place * job.weight_stride, LINE_BYTES, LINE_BYTES * depth
    multiply((out, 4 * columns, LINE_BYTES), (given, 4 * depth, 4), weights, shape, False)


@njit(inline="always")  # Inlined before typing, so that `number` and `size` stay constants.
def _transform(job: Job, number: int, side: int, size: int, where: Any, first: int, rows: int) -> None:
    """Run a transform on `rows` tiles from `first` on. `where`: the images, beyond them, the block, the channels."""
    pixels, positions, (images, outside, block, channels) = address_table(), address_table(), where
    for row in range(rows):
        locate_pixels(pixels, job, images, outside, size * channels, first + row, _TILE, side)
        _locate_positions(positions, block, row, channels)
        for channel in range(0, channels, CHANNEL_GROUP):
            transform_line(number, pixels, size, positions, 4, channel, False)


@functools.cache
def forward_sweep(size: int) -> Callable[[Job], None]:
    """results = the convolution of images, both with numbers of `size` bytes."""

    def sweep(job: Job) -> None:
        before, after, zeros, waste = _scratch(job)
        inputs, outputs, tiles = job.inputs, job.outputs, job.count * _tiles(job)
        first = take_ticket(job.next_chunk) * _BLOCK
        while first < tiles:
            rows = min(_BLOCK, tiles - first)
            _transform(job, _INTO, _SIDE, size, (job.images, zeros, before, inputs), first, rows)
            for place in range(POSITIONS):
                given, result = before + place * _stride(inputs), after + place * _stride(outputs)
                _times_weights(job, place, result, given, (rows, outputs, inputs))
            _transform(job, _OUT_OF, _TILE, size, (job.results, waste, after, outputs), first, rows)
            first = take_ticket(job.next_chunk) * _BLOCK

    sweep.__name__ = f"forward{size}"
    return sweep


@inlined
def _backward_products(job: Job, chunk: int, rows: int, before: int, after: int) -> None:
    """Add to the chunk's total, and then replace the inputs' positions by their gradient."""
    inputs, outputs = job.inputs, job.outputs
    for place in range(POSITIONS):
        given, upstream = before + place * _stride(inputs), after + place * _stride(outputs)
        if job.totals:
            total = job.totals + 4 * (chunk * POSITIONS + place) * inputs * outputs, 4 * inputs, LINE_BYTES
            factors = (upstream, 4, 4 * outputs), (given, 4 * inputs, LINE_BYTES)
            multiply(total, factors[0], factors[1], (outputs, inputs, rows), True)
        if job.of_images:
            _times_weights(job, place, given, upstream, (rows, inputs, outputs))


@functools.cache
def backward_sweep(size: int) -> Callable[[Job], None]:
    """From the gradient in results, that of the images, and each chunk's total for the weights' positions.

    A chunk holds whole images, since their tiles overlap.
    """

    def sweep(job: Job) -> None:
        (before, after, zeros, waste), inputs, tiles = _scratch(job), job.inputs, _tiles(job)
        image_size, total_size = size * job.height * job.width * inputs, 4 * POSITIONS * inputs * job.outputs
        chunk = take_ticket(job.next_chunk)
        while chunk < job.chunks:
            if job.totals:
                clear(job.totals + chunk * total_size, total_size)
            end = (chunk + 1) * job.count // job.chunks * tiles
            for first in range(chunk * job.count // job.chunks * tiles, end, _BLOCK):
                rows = min(_BLOCK, end - first)
                _transform(
                    job, _BACK_INTO, _TILE, size, (job.results, zeros, after, job.outputs), first, rows
                )
                if job.totals:
                    _transform(job, _INTO, _SIDE, size, (job.images, zeros, before, inputs), first, rows)
                _backward_products(job, chunk, rows, before, after)
                if job.of_images:
                    for image in range(-(-first // tiles), -(-(first + rows) // tiles)):
                        clear(job.of_images + image * image_size, image_size)
                    _transform(
                        job, _BACK_OUT_OF, _SIDE, size, (job.of_images, waste, before, inputs), first, rows
                    )
            chunk = take_ticket(job.next_chunk)

    sweep.__name__ = f"backward{size}"
    return sweep
