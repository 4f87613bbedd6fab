"""Matrix products in numba, for the many short ones of Winograd's form.

oneDNN reaches the same rate, but PyTorch gives it one product in a call. A panel of the result is `ROWS` rows of
one or two cache lines, and stays in registers for the whole of its sums, which are float32.

Factors are float32, or bfloat16 with AVX-512. Then each four bytes hold a pair of neighbours in the sum, and count
as one element.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload

from spikeproof.nn.kernels.lanes import WIDTH, intrinsic, splat
from spikeproof.nn.kernels.memory import BFLOAT, array_at, call, fetch, take_ticket
from spikeproof.nn.kernels.sweeps import Job, inlined
from spikeproof.nn.kernels.winograd.forms import CHANNEL_GROUP

LINE, LINE_BYTES = ir.VectorType(ir.FloatType(), CHANNEL_GROUP), 4 * CHANNEL_GROUP
ROWS = WIDTH // 2
LINES = 2 if WIDTH == 16 else 1  # The sums fill half of the registers.

_STRIDES = ("out_matrix", "out_row", "a_matrix", "a_row", "a_depth", "b_matrix", "b_depth", "b_line")
_COUNTS = ("count", "rows", "columns", "depth", "chunks", "next_chunk")
JOB_TYPE = np.dtype([(name, np.int64) for name in ("out", "a", "b", *_STRIDES, *_COUNTS)])


def with_constants(function: Callable) -> Callable:
    """As `inlined`, and an argument that is a constant stays one, for the intrinsics that build code from it."""
    options: Any = {"forceinline": True, "error_model": "numpy"}
    overload(function, options, strict=False, prefer_literal=True)(lambda *_: function)
    return function


def _add_products(builder: Any, total: Any, a: Any, b: Any, size: int) -> Any:
    if size == 4:
        return builder.fadd(total, builder.fmul(a, b, flags=["contract"]), flags=["contract"])
    pairs = (builder.bitcast(factor, ir.VectorType(BFLOAT, 2 * CHANNEL_GROUP)) for factor in (a, b))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", LINE, total, *pairs)


@intrinsic
def _multiply_panel(_: Any, size: Any, lines: Any, out: Any, a: Any, b: Any, depth: Any, adding: Any) -> Any:
    if not isinstance(lines, types.IntegerLiteral) or not isinstance(size, types.IntegerLiteral):
        return None
    places = [(row, line) for row in range(ROWS) for line in range(lines.literal_value)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (out, a, b), (depth, adding) = (
            (cgutils.unpack_tuple(builder, m) for m in arguments[2:5]),
            arguments[5:],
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
                factors = factor, builder.load(at(b, loop.index, line), align=4)
                builder.store(
                    _add_products(builder, builder.load(total), *factors, size.literal_value), total
                )
        for place, total in sums.items():
            builder.store(builder.load(total), at(out, *place), align=4)

    matrix = types.UniTuple(types.int64, 3)
    return types.void(size, lines, matrix, matrix, matrix, types.int64, types.boolean), generate


@with_constants
def multiply_panel(
    size: int, out: Any, a: Any, b: Any, row: int, line: int, shape: Any, adding: bool
) -> None:
    """The panel of out = a·b, or of out += a·b, that begins at this row and line. A factor has `size` bytes.

    Each matrix is its address and the bytes to its next row and column. For out and b, a column is a whole line.
    `shape` is the rows and columns of out, and the sums' length. There must be room for a multiple of `ROWS` rows.
    """
    out = out[0] + row * out[1] + line * out[2], out[1], out[2]
    a, b = (a[0] + row * a[1], a[1], a[2]), (b[0] + line * b[2], b[1], b[2])
    if (line + LINES) * CHANNEL_GROUP <= shape[1]:
        _multiply_panel(size, LINES, out, a, b, shape[2], adding)
    else:
        _multiply_panel(size, 1, out, a, b, shape[2], adding)


@with_constants
def multiply(size: int, out: Any, a: Any, b: Any, shape: Any, adding: bool) -> None:
    """All panels, for matrices that are in the cache."""
    for line in range(0, shape[1] // CHANNEL_GROUP, LINES):
        for row in range(0, shape[0], ROWS):
            multiply_panel(size, out, a, b, row, line, shape, adding)


@inlined
def fetch_share(start: int, size: int, part: int, parts: int) -> None:
    """Send for one of so many equal parts of `size` bytes."""
    share = (size // parts // LINE_BYTES + 1) * LINE_BYTES
    for address in range(start + part * share, start + (part + 1) * share, LINE_BYTES):
        fetch(address)


@inlined
def pair_rows(out: int, matrix: int, rows: int, columns: int) -> None:
    """Make bfloat16 rows into half as many rows of pairs, for a product that sums over them."""
    for row in range(0, rows, 2):
        pairs, at = array_at(np.uint32(0), out + 2 * row * columns), matrix + 2 * row * columns
        first, second = array_at(np.uint16(0), at), array_at(np.uint16(0), at + 2 * columns)
        kept = 0xFFFF if row + 1 < rows else 0
        for column in range(columns):
            pairs[column] = np.int64(first[column]) | (np.int64(second[column]) & kept) << 16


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
                fetch_share(a[0] + job.a_matrix, job.a_matrix, strip * panels + panel, strips * panels)
                if job.b_line > job.b_depth:  # A strip lies in one piece.
                    fetch_share(b[0] + (strip + 1) * LINES * job.b_line, LINES * job.b_line, panel, panels)
                else:
                    fetch_share(b[0] + job.b_matrix, job.b_matrix, strip * panels + panel, strips * panels)
                multiply_panel(4, out, a, b, panel * ROWS, strip * LINES, shape, False)
        chunk = take_ticket(job.next_chunk)
