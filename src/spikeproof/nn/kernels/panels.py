"""Float32 matrix products in numba, for the many short ones of Winograd's form.

oneDNN reaches the same rate, but PyTorch gives it one product in a call. A panel of the result is `ROWS` rows of
one or two cache lines, and stays in registers for the whole of its sums.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from spikeproof.nn.kernels.lanes import WIDTH, intrinsic, splat
from spikeproof.nn.kernels.memory import fetch, take_ticket
from spikeproof.nn.kernels.sweeps import Job, inlined
from spikeproof.nn.kernels.winograd.forms import CHANNEL_GROUP

LINE, LINE_BYTES = ir.VectorType(ir.FloatType(), CHANNEL_GROUP), 4 * CHANNEL_GROUP
ROWS = WIDTH // 2
LINES = 2 if WIDTH == 16 else 1  # The sums fill half of the registers.

_STRIDES = ("out_matrix", "out_row", "a_matrix", "a_row", "a_depth", "b_matrix", "b_depth", "b_line")
_COUNTS = ("count", "rows", "columns", "depth", "chunks", "next_chunk")
JOB_TYPE = np.dtype([(name, np.int64) for name in ("out", "a", "b", *_STRIDES, *_COUNTS)])


@intrinsic
def _multiply_panel(_: Any, lines: Any, out: Any, a: Any, b: Any, depth: Any, adding: Any) -> Any:
    if not isinstance(lines, types.IntegerLiteral):
        return None
    places = [(row, line) for row in range(ROWS) for line in range(lines.literal_value)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (out, a, b), (depth, adding) = (
            (cgutils.unpack_tuple(builder, m) for m in arguments[1:4]),
            arguments[4:],
        )

        def at(matrix: Any, first: Any, second: Any, kind: ir.Type = LINE) -> Any:
            address = matrix[0]
            for index, stride in zip((first, second), matrix[1:], strict=True):
                index = stride.type(index) if type(index) is int else index
                address = builder.add(address, builder.mul(index, stride))
            return builder.inttoptr(address, kind.as_pointer())

        sums = {place: cgutils.alloca_once_value(builder, LINE(None)) for place in places}
        with builder.if_then(adding):
            for place, total in sums.items():
                builder.store(builder.load(at(out, *place), align=4), total)
        with cgutils.for_range(builder, depth) as loop:
            for (row, line), total in sums.items():
                factor = splat(builder, builder.load(at(a, row, loop.index, ir.FloatType())), CHANNEL_GROUP)
                term = builder.fmul(
                    factor, builder.load(at(b, loop.index, line), align=4), flags=["contract"]
                )
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for place, total in sums.items():
            builder.store(builder.load(total), at(out, *place), align=4)

    matrix = types.UniTuple(types.int64, 3)
    return types.void(lines, matrix, matrix, matrix, types.int64, types.boolean), generate


@inlined
def multiply_panel(out: Any, a: Any, b: Any, row: int, line: int, shape: Any, adding: bool) -> None:
    """The panel of out = a·b, or of out += a·b, that begins at this row and line.

    Each matrix is its address and the bytes to its next row and column. For out and b, a column is a whole line.
    `shape` is the rows and columns of out, and the sums' length. There must be room for a multiple of `ROWS` rows.
    """
    out = out[0] + row * out[1] + line * out[2], out[1], out[2]
    a, b = (a[0] + row * a[1], a[1], a[2]), (b[0] + line * b[2], b[1], b[2])
    if (line + LINES) * CHANNEL_GROUP <= shape[1]:
        _multiply_panel(LINES, out, a, b, shape[2], adding)
    else:
        _multiply_panel(1, out, a, b, shape[2], adding)


@inlined
def multiply(out: Any, a: Any, b: Any, shape: Any, adding: bool) -> None:
    """All panels, for matrices that are in the cache."""
    for line in range(0, shape[1] // CHANNEL_GROUP, LINES):
        for row in range(0, shape[0], ROWS):
            multiply_panel(out, a, b, row, line, shape, adding)


@inlined
def _fetch_share(start: int, size: int, part: int, parts: int) -> None:
    share = (size // parts // LINE_BYTES + 1) * LINE_BYTES
    for address in range(start + part * share, start + (part + 1) * share, LINE_BYTES):
        fetch(address)


def multiply_stacks(job: Job) -> None:
    """out = a·b for `count` matrices each. Every panel sends for its share of the factors that come next."""
    strips, panels = -(-job.columns // (LINES * CHANNEL_GROUP)), -(-job.rows // ROWS)
    shape, total = (job.rows, job.columns, job.depth), job.count * strips
    chunk = take_ticket(job.next_chunk)
    while chunk < job.chunks:
        for place in range(chunk * total // job.chunks, (chunk + 1) * total // job.chunks):
            matrix, strip = divmod(place, strips)
            out = job.out + matrix * job.out_matrix, job.out_row, LINE_BYTES
            a = job.a + matrix * job.a_matrix, job.a_row, job.a_depth
            b = job.b + matrix * job.b_matrix, job.b_depth, job.b_line
            for panel in range(panels):
                _fetch_share(a[0] + job.a_matrix, job.a_matrix, strip * panels + panel, strips * panels)
                if job.b_line > job.b_depth:  # A strip lies in one piece.
                    _fetch_share(b[0] + (strip + 1) * LINES * job.b_line, LINES * job.b_line, panel, panels)
                else:
                    _fetch_share(b[0] + job.b_matrix, job.b_matrix, strip * panels + panel, strips * panels)
                multiply_panel(out, a, b, panel * ROWS, strip * LINES, shape, False)
        chunk = take_ticket(job.next_chunk)
