"""The CPU kernel that takes the tiles of channels-last images to Winograd's positions, or back.

Either way a tile X becomes M·X·Mᵀ for a small matrix M, one cache line of channels at a time. A thread takes
whole images, since the tiles of an image overlap.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from spikeproof.nn.kernels.lanes import intrinsic
from spikeproof.nn.kernels.memory import take_ticket
from spikeproof.nn.kernels.sweeps import Job, inlined
from spikeproof.nn.kernels.winograd_forms import CHANNEL_GROUP, FORMS, Transform

# `outside` holds one pixel of zeros for each image, which stands for all that lie beyond its edges.
_ADDRESSES = ("images", "positions", "outside", "next_image")
JOB_TYPE = np.dtype([(name, np.int64) for name in (*_ADDRESSES, "count", "height", "width", "channels")])
TRANSFORMS = [transform for form in FORMS for transform in form.transforms()]
LINE = ir.VectorType(ir.FloatType(), CHANNEL_GROUP)


def _combine(builder: Any, factors: tuple[float, ...], values: list[Any]) -> Any:
    """Σ factor·value, as code without the products by 0 and 1."""
    total = None
    for factor, value in sorted(zip(factors, values, strict=True), key=lambda term: term[0] != 1):
        if factor:
            term = value if factor == 1 else builder.fmul(value, LINE(float(factor)), flags=["contract"])
            total = term if total is None else builder.fadd(total, term, flags=["contract"])
    return total


@intrinsic
def transform_line(_: Any, number: Any, sources: Any, targets: Any, offset: Any) -> Any:
    """`TRANSFORMS[number]`, on the lines that lie `offset` bytes past the addresses in two square tables."""
    if not isinstance(number, types.IntegerLiteral):
        return None
    transform = TRANSFORMS[number.literal_value]
    matrix = transform.matrix

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, sources, targets, offset = arguments

        def line(table: Any, entry: int) -> Any:
            address = builder.load(builder.gep(table, [ir.IntType(64)(entry)]))
            return builder.inttoptr(builder.add(address, offset), LINE.as_pointer())

        size, halfway = len(matrix[0]), []
        for row in range(size):
            values = [builder.load(line(sources, row * size + column), align=4) for column in range(size)]
            halfway.append([_combine(builder, factors, values) for factors in matrix])
        for column in range(len(matrix)):
            for row, factors in enumerate(matrix):
                value = _combine(builder, factors, [values[column] for values in halfway])
                target = line(targets, row * len(matrix) + column)
                if transform.adds:
                    value = builder.fadd(value, builder.load(target, align=4))
                builder.store(value, target, align=4)

    return types.void(number, sources, targets, offset), generate


@intrinsic
def address_table(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            return builder.alloca(ir.IntType(64), max(form.positions for form in FORMS))

    return types.CPointer(types.int64)(), generate


@inlined
def locate_pixels(
    table: Any, job: Job, images: int, outside: int, channels: int, number: int, tile: int, side: int
) -> None:
    """The addresses of the side² pixels around the batch's tile `number`. Any beyond an edge is `outside`."""
    line, column = divmod(number, (job.width + tile - 1) // tile)
    image, row = divmod(line, (job.height + tile - 1) // tile)
    top, left = row * tile - (side - tile) // 2, column * tile - (side - tile) // 2
    for down in range(side):
        for across in range(side):
            y, x = top + down, left + across
            inside = (y >= 0) & (y < job.height) & (x >= 0) & (x < job.width)
            pixel = images + 4 * ((image * job.height + y) * job.width + x) * channels
            table[down * side + across] = pixel if inside else outside


@functools.cache
def sweep_for(transform: Transform) -> Callable[[Job], None]:
    # Numba finds its cached code again only if the closure holds plain values.
    number, to_positions, tile = TRANSFORMS.index(transform), transform.to_positions, transform.tile
    side, places = transform.side, transform.positions

    def sweep(job: Job) -> None:
        pixels, positions, size = address_table(), address_table(), 4 * job.channels
        tiles = (job.height + tile - 1) // tile * ((job.width + tile - 1) // tile)
        image = take_ticket(job.next_image)
        while image < job.count:
            for at in range(image * tiles, (image + 1) * tiles):
                locate_pixels(
                    pixels, job, job.images, job.outside + image * size, job.channels, at, tile, side
                )
                for place in range(places):
                    positions[place] = job.positions + (place * job.count * tiles + at) * size
                for offset in range(0, size, 4 * CHANNEL_GROUP):
                    if to_positions:
                        transform_line(number, pixels, positions, offset)
                    else:
                        transform_line(number, positions, pixels, offset)
            image = take_ticket(job.next_image)

    sweep.__name__ = f"winograd{number}"
    return sweep
