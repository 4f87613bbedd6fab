"""Moving `Lanes` to and from tensors that are given by their address.

A tile says where the four registers lie: `(offsets, counts)`, each four numbers of elements. Lanes past a
count are read as zero and never written. No count may be smaller than the last.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from spikeproof.nn.kernels.lanes import HAS_BFLOAT, LANES, VECTOR, WIDTH, intrinsic, shuffle, splat

_INT32, _BYTES = ir.IntType(32), ir.IntType(8).as_pointer()
_FOUR = types.UniTuple(types.int64, 4)
_TILE = types.UniTuple(_FOUR, 2)
# In bytes. Pooling reads two lines of pixels at once, so this must reach past both. In VGG a line has 8 KiB.
_AHEAD = 16384


def call(builder: Any, name: str, result: ir.Type, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def send_for(builder: Any, pointer: Any) -> None:
    """Prefetch for reading, into the second-level cache, as data. It never faults."""
    pointer = builder.bitcast(pointer, _BYTES)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(2), _INT32(1))


class _Access:
    """Builds the code for one load or store. `element` is float32, or uint16 for bfloat16."""

    def __init__(self, builder: Any, element: Any, address: Any, first: Any, tile: Any) -> None:
        self.builder, self.size = builder, element.bitwidth // 8
        scalar, suffix = (ir.FloatType(), "f32") if self.size == 4 else (ir.IntType(16), "i16")
        self.register, self.suffix = ir.VectorType(scalar, WIDTH), f"v{WIDTH}{suffix}.p0"
        offsets, self.counts = (
            cgutils.unpack_tuple(builder, part) for part in cgutils.unpack_tuple(builder, tile)
        )
        start = builder.gep(builder.inttoptr(address, scalar.as_pointer()), [first])
        self.pointers = [
            builder.bitcast(builder.gep(start, [at]), self.register.as_pointer()) for at in offsets
        ]
        self.whole = builder.icmp_signed("==", self.counts[3], self.counts[3].type(WIDTH))

    def fetch_ahead(self) -> None:
        for pointer in self.pointers:
            send_for(self.builder, self.builder.gep(self.builder.bitcast(pointer, _BYTES), [_INT32(_AHEAD)]))

    def mask(self, quarter: int) -> Any:
        count = splat(self.builder, self.builder.trunc(self.counts[quarter], _INT32), WIDTH)
        return self.builder.icmp_signed("<", count.type(list(range(WIDTH))), count)

    def load(self) -> Any:
        builder, name = self.builder, f"llvm.masked.load.{self.suffix}"
        slots = [cgutils.alloca_once(builder, self.register) for _ in self.pointers]
        with builder.if_else(self.whole) as (whole, partial):
            with whole:
                for pointer, slot in zip(self.pointers, slots, strict=True):
                    builder.store(builder.load(pointer, align=self.size), slot)
            with partial:
                for quarter, pointer in enumerate(self.pointers):
                    arguments = pointer, _INT32(self.size), self.mask(quarter), self.register(None)
                    builder.store(call(builder, name, self.register, *arguments), slots[quarter])
        a, b, c, d = map(builder.load, slots)
        half = list(range(2 * WIDTH))
        vector = shuffle(
            builder, shuffle(builder, a, b, half), shuffle(builder, c, d, half), list(range(4 * WIDTH))
        )
        return vector if self.size == 4 else from_bfloat16(builder, vector)

    def store(self, vector: Any) -> None:
        builder, name = self.builder, f"llvm.masked.store.{self.suffix}"
        vector = vector if self.size == 4 else to_bfloat16(builder, vector)
        parts = [shuffle(builder, vector, vector, list(range(q * WIDTH, (q + 1) * WIDTH))) for q in range(4)]
        with builder.if_else(self.whole) as (whole, partial):
            with whole:
                for part, pointer in zip(parts, self.pointers, strict=True):
                    builder.store(part, pointer, align=self.size)
            with partial:
                for quarter, pointer in enumerate(self.pointers):
                    arguments = parts[quarter], pointer, _INT32(self.size), self.mask(quarter)
                    call(builder, name, ir.VoidType(), *arguments)


class _Bfloat(ir.Type):
    """LLVM's own type, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _Bfloat()


def from_bfloat16(builder: Any, halves: Any) -> Any:
    integers, floats = (ir.VectorType(kind, halves.type.count) for kind in (_INT32, ir.FloatType()))
    return builder.bitcast(builder.shl(builder.zext(halves, integers), integers(16)), floats)


def to_bfloat16(builder: Any, vector: Any) -> Any:
    """Round to the nearest, ties to even."""
    integers, halves = (ir.VectorType(ir.IntType(bits), vector.type.count) for bits in (32, 16))
    if HAS_BFLOAT:
        return builder.bitcast(builder.fptrunc(vector, ir.VectorType(BFLOAT, halves.count)), halves)
    bits = builder.bitcast(vector, integers)
    odd = builder.and_(builder.lshr(bits, integers(16)), integers(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, integers(0x7FFF))), integers(16))
    rounded = builder.select(builder.fcmp_unordered("uno", vector, vector), integers(0x7FC0), rounded)
    return builder.trunc(rounded, halves)


@intrinsic
def load(_: Any, element: types.Type, address: types.Type, first: types.Type, tile: types.Type) -> Any:
    """The tile, counted from element `first` of a tensor whose elements have the type of `element`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _Access(builder, element, *arguments[1:]).load()

    return LANES(element, types.int64, types.int64, _TILE), generate


@intrinsic
def store(
    _: Any, element: types.Type, address: types.Type, first: types.Type, tile: types.Type, value: types.Type
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _Access(builder, element, *arguments[1:4]).store(arguments[4])

    return types.void(element, types.int64, types.int64, _TILE, LANES), generate


@intrinsic
def fetch_ahead(_: Any, element: types.Type, address: types.Type, first: types.Type, tile: types.Type) -> Any:
    """Send for the memory some way past a tile, which never faults. A processor cannot follow T streams."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _Access(builder, element, *arguments[1:]).fetch_ahead()

    return types.void(element, types.int64, types.int64, _TILE), generate


@intrinsic
def fetch(_: Any, address: types.Type) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        send_for(builder, builder.inttoptr(arguments[0], _BYTES))

    return types.void(types.int64), generate


@intrinsic
def clear(_: Any, address: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t), arguments[1], 0)

    return types.void(types.int64, types.int64), generate


@intrinsic
def copied(_: Any, record: Any) -> Any:
    """The record on this thread's stack. No store to a tensor can reach it there, so its fields stay in registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        own = cgutils.alloca_once(builder, arguments[0].type.pointee)
        own.align = 8
        cgutils.raw_memcpy(builder, own, arguments[0], ir.IntType(64)(record.size), 1)
        return own

    return record(record), generate


@intrinsic
def array_at(_: Any, like: types.Type, address: types.Type) -> Any:
    """The memory at `address` as an array of numbers such as `like`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[1], context.get_value_type(signature.return_type))

    return types.CPointer(like)(like, types.int64), generate


@intrinsic
def lanes_at(_: Any, address: types.Type) -> Any:
    """Scratch memory as an array of Lanes. The address must be a multiple of their size."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], VECTOR.as_pointer())

    return types.CPointer(LANES)(types.int64), generate


@intrinsic
def take_ticket(_: Any, address: types.Type) -> Any:
    """Read the int64 counter at `address` and add one to it, atomically."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")

    return types.int64(types.int64), generate
