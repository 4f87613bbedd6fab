"""The CPU kernels of a whole F(4×4, 3×3) convolution with few channels.

Such a layer's products are too short to hide the positions' way through memory. So each thread takes a block of
tiles through all three steps by itself, and the positions never leave its own cache.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from spikeproof.nn.kernels.lanes import WIDTH, intrinsic, splat
from spikeproof.nn.kernels.memory import take_ticket
from spikeproof.nn.kernels.sweeps import Job, inlined
from spikeproof.nn.kernels.winograd_forms import CHANNEL_GROUP, FOUR_BY_FOUR
from spikeproof.nn.kernels.winograd_sweeps import (
    LINE,
    TRANSFORMS,
    address_table,
    locate_pixels,
    transform_line,
)

TENSORS = ("images", "results", "of_images", "weights", "totals", "scratch")
_COUNTS = ("next_thread", "next_chunk", "chunks", "count", "height", "width", "inputs", "outputs")
JOB_TYPE = np.dtype([(name, np.int64) for name in TENSORS + _COUNTS])

_BLOCK = 32  # tiles
_ROWS = min(8, max(2, WIDTH // 2))  # of a product at a time: eight registers of sums
_TILE, _SIDE, _POSITIONS = FOUR_BY_FOUR.tile, len(FOUR_BY_FOUR.inputs), FOUR_BY_FOUR.positions
_INTO, _OUT_OF, _BACK_INTO, _BACK_OUT_OF = map(TRANSFORMS.index, FOUR_BY_FOUR.transforms())


@intrinsic
def _multiply_panel(_: Any, out: Any, a: Any, b: Any, strides: Any, depth: Any, adding: Any) -> Any:
    """`_ROWS` lines of out = a·b, or out += a·b. The strides, in bytes, are a's two and that of the others' rows."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, a, b, strides, depth, adding = arguments
        a_row, a_column, row = cgutils.unpack_tuple(builder, strides)

        def at(start: Any, index: Any, stride: Any) -> Any:
            return builder.add(
                start, builder.mul(stride.type(index) if type(index) is int else index, stride)
            )

        def load(address: Any, kind: ir.Type) -> Any:
            return builder.load(builder.inttoptr(address, kind.as_pointer()), align=4)

        sums = [cgutils.alloca_once_value(builder, LINE(None)) for _ in range(_ROWS)]
        with builder.if_then(adding):
            for number, total in enumerate(sums):
                builder.store(load(at(out, number, row), LINE), total)
        with cgutils.for_range(builder, depth) as loop:
            line = load(at(b, loop.index, row), LINE)
            for number, total in enumerate(sums):
                factor = load(at(at(a, number, a_row), loop.index, a_column), ir.FloatType())
                term = builder.fmul(splat(builder, factor, CHANNEL_GROUP), line, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for number, total in enumerate(sums):
            builder.store(
                builder.load(total), builder.inttoptr(at(out, number, row), LINE.as_pointer()), align=4
            )

    whole = types.int64
    return types.void(whole, whole, whole, types.UniTuple(whole, 3), whole, types.boolean), generate


@intrinsic
def _clear(_: Any, address: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t), arguments[1], 0)

    return types.void(types.int64, types.int64), generate


@inlined
def _multiply(out: int, a: int, b: int, shape: tuple[int, int, int], summing_tiles: bool) -> None:
    """out = a·b, or out += aᵀ·b over the tiles. `shape` is the rows and columns of out, and the sum's length."""
    rows, columns, depth = shape
    strides = (4, 4 * rows, 4 * columns) if summing_tiles else (4 * depth, 4, 4 * columns)
    for offset in range(0, 4 * columns, 4 * CHANNEL_GROUP):
        for row in range(0, rows, _ROWS):
            panel = out + row * strides[2] + offset
            _multiply_panel(panel, a + row * strides[0], b + offset, strides, depth, summing_tiles)


@inlined
def _stride(channels: int) -> int:
    """The bytes from one position of a block to the next. A spare line keeps them out of one set of the cache."""
    return 4 * (_BLOCK * channels + CHANNEL_GROUP)


@inlined
def scratch_size(inputs: int, outputs: int) -> int:
    """A thread's bytes: a block's positions on either side, and then the pixels that `_scratch` describes."""
    return _POSITIONS * (_stride(inputs) + _stride(outputs)) + 8 * max(inputs, outputs)


@inlined
def _scratch(job: Job) -> tuple[int, int, int, int]:
    """This thread's positions of inputs and of outputs, and a pixel each to read and to write beyond an edge."""
    before = job.scratch + take_ticket(job.next_thread) * scratch_size(job.inputs, job.outputs)
    after = before + _POSITIONS * _stride(job.inputs)
    zeros, size = after + _POSITIONS * _stride(job.outputs), 4 * max(job.inputs, job.outputs)
    _clear(zeros, 2 * size)
    return before, after, zeros, zeros + size


@inlined
def _locate_positions(table: Any, block: int, row: int, channels: int) -> None:
    for place in range(_POSITIONS):
        table[place] = block + place * _stride(channels) + 4 * row * channels


@inlined
def _tiles(job: Job) -> int:
    return (job.height + _TILE - 1) // _TILE * ((job.width + _TILE - 1) // _TILE)


@inlined
def _gather_inputs(job: Job, first: int, rows: int, block: int, zeros: int) -> None:
    pixels, positions = address_table(), address_table()
    for row in range(rows):
        locate_pixels(pixels, job, job.images, zeros, job.inputs, first + row, _TILE, _SIDE)
        _locate_positions(positions, block, row, job.inputs)
        for offset in range(0, 4 * job.inputs, 4 * CHANNEL_GROUP):
            transform_line(_INTO, pixels, positions, offset)


def forward(job: Job) -> None:
    """results = the convolution of images, for weights [positions, inputs, outputs]."""
    pixels, positions, (before, after, zeros, waste) = address_table(), address_table(), _scratch(job)
    inputs, outputs, tiles = job.inputs, job.outputs, job.count * _tiles(job)
    first = take_ticket(job.next_chunk) * _BLOCK
    while first < tiles:
        rows = min(_BLOCK, tiles - first)
        _gather_inputs(job, first, rows, before, zeros)
        for place in range(_POSITIONS):
            given, result = before + place * _stride(inputs), after + place * _stride(outputs)
            _multiply(
                result, given, job.weights + 4 * place * inputs * outputs, (rows, outputs, inputs), False
            )
        for row in range(rows):
            locate_pixels(pixels, job, job.results, waste, outputs, first + row, _TILE, _TILE)
            _locate_positions(positions, after, row, outputs)
            for offset in range(0, 4 * outputs, 4 * CHANNEL_GROUP):
                transform_line(_OUT_OF, positions, pixels, offset)
        first = take_ticket(job.next_chunk) * _BLOCK


@inlined
def _backward_block(job: Job, chunk: int, first: int, rows: int, scratch: tuple[int, int, int, int]) -> None:
    pixels, positions, (before, after, zeros, waste) = address_table(), address_table(), scratch
    inputs, outputs, size = job.inputs, job.outputs, 4 * job.inputs * job.outputs
    for row in range(rows):
        locate_pixels(pixels, job, job.results, zeros, outputs, first + row, _TILE, _TILE)
        _locate_positions(positions, after, row, outputs)
        for offset in range(0, 4 * outputs, 4 * CHANNEL_GROUP):
            transform_line(_BACK_INTO, pixels, positions, offset)
    if job.totals:
        _gather_inputs(job, first, rows, before, zeros)
    for place in range(_POSITIONS):
        given, upstream = before + place * _stride(inputs), after + place * _stride(outputs)
        if job.totals:
            total = job.totals + (chunk * _POSITIONS + place) * size
            _multiply(total, upstream, given, (outputs, inputs, rows), True)
        if job.of_images:
            _multiply(given, upstream, job.weights + place * size, (rows, inputs, outputs), False)
    for row in range(rows if job.of_images else 0):
        image, at = divmod(first + row, _tiles(job))
        if at == 0:
            image_size = 4 * job.height * job.width * inputs
            _clear(job.of_images + image * image_size, image_size)
        locate_pixels(pixels, job, job.of_images, waste, inputs, first + row, _TILE, _SIDE)
        _locate_positions(positions, before, row, inputs)
        for offset in range(0, 4 * inputs, 4 * CHANNEL_GROUP):
            transform_line(_BACK_OUT_OF, positions, pixels, offset)


def backward(job: Job) -> None:
    """From the gradient in results, that of the images, and each chunk's total for the weights' positions.

    The weights are [positions, outputs, inputs]. A chunk holds whole images, since their tiles overlap.
    """
    scratch, size = _scratch(job), 4 * _POSITIONS * job.inputs * job.outputs
    chunk = take_ticket(job.next_chunk)
    while chunk < job.chunks:
        if job.totals:
            _clear(job.totals + chunk * size, size)
        end = (chunk + 1) * job.count // job.chunks * _tiles(job)
        for first in range(chunk * job.count // job.chunks * _tiles(job), end, _BLOCK):
            _backward_block(job, chunk, first, min(_BLOCK, end - first), scratch)
        chunk = take_ticket(job.next_chunk)
