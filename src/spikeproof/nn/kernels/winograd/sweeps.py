"""The CPU kernels that take tiles of channels-last images, and 3×3 filters, to Winograd's positions or back.

Either way a tile X becomes M·X·Mᵀ for a small matrix M, 16 channels at a time and in float32. Images and positions
are stored as float32 or bfloat16, which a kernel knows by their sizes in bytes.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from spikeproof.nn.kernels.lanes import intrinsic
from spikeproof.nn.kernels.memory import array_at, clear, from_bfloat16, send_for, take_ticket, to_bfloat16
from spikeproof.nn.kernels.panels import LINE, LINE_BYTES
from spikeproof.nn.kernels.sweeps import FLOAT, Job, inlined
from spikeproof.nn.kernels.winograd.forms import CHANNEL_GROUP, FORMS, Transform

# Strides are in bytes. `outside` holds one pixel of zeros for each image, which stands for all beyond its edges.
_TILES = ("images", "positions", "position_stride", "row_stride", "outside", "height", "width", "channels")
# The filters are taken in `count` runs of `lines` lines. Their strides are to the next run, line and filter.
_FILTERS = ("filters", "run_stride", "line_stride", "filter_stride", "lines")
_POSITIONS = ("positions", "position_stride", "position_run_stride", "position_line_stride")
TILE_JOB, FILTER_JOB = (
    np.dtype([(name, np.int64) for name in (*names, "count", "next_chunk")])
    for names in (_TILES, _FILTERS + _POSITIONS)
)
TRANSFORMS = [transform for form in FORMS for transform in (*form.transforms(), *form.weight_transforms())]
_HALVES = ir.VectorType(ir.IntType(16), CHANNEL_GROUP)
_AHEAD = 1024  # bytes


def _combine(builder: Any, factors: tuple[float, ...], values: list[Any]) -> Any:
    """Σ factor·value, as code without the products by 0 and 1."""
    total = None
    for factor, value in sorted(zip(factors, values, strict=True), key=lambda term: term[0] != 1):
        if factor:
            term = value if factor == 1 else builder.fmul(value, LINE(float(factor)), flags=["contract"])
            total = term if total is None else builder.fadd(total, term, flags=["contract"])
    return total


@intrinsic
def transform_line(
    _: Any,
    number: Any,
    pixels: Any,
    pixel_size: Any,
    positions: Any,
    position_size: Any,
    channel: Any,
    far: Any,
) -> Any:
    """`TRANSFORMS[number]` on 16 channels from `channel` on, between the addresses in two square tables.

    With `far`, the positions are not in the cache, and those that follow are sent for.
    """
    if not all(isinstance(kind, types.Literal) for kind in (number, pixel_size, position_size, far)):
        return None
    transform = TRANSFORMS[number.literal_value]
    matrix = transform.matrix

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sides = (arguments[1], pixel_size.literal_value), (arguments[3], position_size.literal_value)
        source, target = sides if transform.to_positions else sides[::-1]

        def line(side: tuple[Any, int], entry: int) -> Any:
            (table, size), channel = side, arguments[5]
            address = builder.load(builder.gep(table, [channel.type(entry)]))
            address = builder.add(address, builder.mul(channel, channel.type(size)))
            if far.literal_value and side is sides[1]:
                send_for(builder, builder.inttoptr(builder.add(address, channel.type(_AHEAD)), table.type))
            return builder.inttoptr(address, (LINE if size == 4 else _HALVES).as_pointer())

        def load(side: tuple[Any, int], entry: int) -> Any:
            value = builder.load(line(side, entry), align=2)
            return value if side[1] == 4 else from_bfloat16(builder, value)

        size, halfway = len(matrix[0]), []
        for row in range(size):
            values = [load(source, row * size + column) for column in range(size)]
            halfway.append([_combine(builder, factors, values) for factors in matrix])
        for column in range(len(matrix)):
            for row, factors in enumerate(matrix):
                value = _combine(builder, factors, [values[column] for values in halfway])
                if transform.adds:
                    value = builder.fadd(value, load(target, row * len(matrix) + column))
                value = value if target[1] == 4 else to_bfloat16(builder, value)
                builder.store(value, line(target, row * len(matrix) + column), align=2)

    return types.void(number, pixels, pixel_size, positions, position_size, types.int64, far), generate


@intrinsic
def address_table(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            return builder.alloca(ir.IntType(64), max(form.positions for form in FORMS))

    return types.CPointer(types.int64)(), generate


@inlined
def locate_pixels(
    table: Any, job: Job, images: int, outside: int, size: int, number: int, tile: int, side: int
) -> None:
    """The addresses of the side² pixels of `size` bytes around tile `number`. Any beyond an edge is `outside`."""
    line, column = divmod(number, (job.width + tile - 1) // tile)
    image, row = divmod(line, (job.height + tile - 1) // tile)
    top, left = row * tile - (side - tile) // 2, column * tile - (side - tile) // 2
    for down in range(side):
        for across in range(side):
            y, x = top + down, left + across
            inside = (y >= 0) & (y < job.height) & (x >= 0) & (x < job.width)
            pixel = images + ((image * job.height + y) * job.width + x) * size
            table[down * side + across] = pixel if inside else outside


@functools.cache
def tile_sweep(transform: Transform, pixel_size: int, position_size: int) -> Callable[[Job], None]:
    """A thread takes whole images, since the tiles of an image overlap."""
    # Numba finds its cached code again only if the closure holds plain values.
    number, adds, tile = TRANSFORMS.index(transform), transform.adds, transform.tile
    side, places = transform.side, transform.positions

    def sweep(job: Job) -> None:
        pixels, positions, size = address_table(), address_table(), pixel_size * job.channels
        tiles = (job.height + tile - 1) // tile * ((job.width + tile - 1) // tile)
        image, image_size = take_ticket(job.next_chunk), job.height * job.width * size
        while image < job.count:
            if adds:
                clear(job.images + image * image_size, image_size)
            for at in range(image * tiles, (image + 1) * tiles):
                locate_pixels(pixels, job, job.images, job.outside + image * size, size, at, tile, side)
                for place in range(places):
                    positions[place] = job.positions + place * job.position_stride + at * job.row_stride
                for channel in range(0, job.channels, CHANNEL_GROUP):
                    transform_line(number, pixels, pixel_size, positions, position_size, channel, True)
            image = take_ticket(job.next_chunk)

    sweep.__name__ = f"tiles{number}_{pixel_size}_{position_size}"
    return sweep


@functools.cache
def filter_sweep(transform: Transform, position_size: int) -> Callable[[Job], None]:
    """Fills the positions from float32 filters, or adds what comes back from the positions to the filters."""
    number, to_positions, places = TRANSFORMS.index(transform), transform.to_positions, transform.positions

    def sweep(job: Job) -> None:
        taps, positions, turned = address_table(), address_table(), np.empty((9, CHANNEL_GROUP), np.float32)
        for tap in range(9):
            taps[tap] = turned.ctypes.data + tap * LINE_BYTES
        run = take_ticket(job.next_chunk)
        while run < job.count:
            for line in range(job.lines):
                first = job.filters + run * job.run_stride + line * job.line_stride
                start = job.positions + run * job.position_run_stride + line * job.position_line_stride
                for place in range(places):
                    positions[place] = start + place * job.position_stride
                if not to_positions:
                    transform_line(number, taps, 4, positions, position_size, 0, True)
                for lane in range(CHANNEL_GROUP):
                    values = array_at(FLOAT, first + lane * job.filter_stride)
                    for tap in range(9):
                        if to_positions:
                            turned[tap, lane] = values[tap]
                        else:
                            values[tap] += turned[tap, lane]
                if to_positions:
                    transform_line(number, taps, 4, positions, position_size, 0, True)
            run = take_ticket(job.next_chunk)
        turned[0, 0] = 0  # Numba frees an array after its last use by name.

    sweep.__name__ = f"filters{number}_{position_size}"
    return sweep
