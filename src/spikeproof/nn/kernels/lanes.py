"""A vector type for numba: `Lanes` holds four registers of float32, and computes like one number.

Left to vectorize plain loops, numba keeps each intermediate in memory, which made the backward pass
several times slower. There is no fast-math here: every operation rounds as it does in PyTorch.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_model

Lanes: TypeAlias = Any
# An intrinsic is defined on types and called on values, which no annotation can say.
intrinsic: Any = extending.intrinsic

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
WIDTH = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
# Numba had LLVM 15 before 20, and that has no code for the type.
HAS_BFLOAT = "+avx512bf16" in _FEATURES and binding.llvm_version_info >= (20,)
VECTOR = ir.VectorType(ir.FloatType(), 4 * WIDTH)
INTEGERS = ir.VectorType(ir.IntType(32), 4 * WIDTH)


class _LanesType(types.Type):
    pass


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: types.Type) -> None:
        super().__init__(manager, kind, VECTOR)


LANES = _LanesType("Lanes")


def shuffle(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(indices))(indices))


def splat(builder: Any, scalar: Any, count: int = 4 * WIDTH) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, ir.IntType(32)(0))
    return shuffle(builder, single, single, [0] * count)


def _lanewise(build: Callable) -> Any:
    """An operation on up to three Lanes, from the code that builds it. Numbers are repeated across lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = (
            value if kind == LANES else splat(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(arguments, signature.args, strict=True)
        )
        return build(builder, *vectors)

    typers = (
        lambda _, a: (LANES(a), generate),
        lambda _, a, b: (LANES(a, b), generate),
        lambda _, a, b, c: (LANES(a, b, c), generate),
    )
    return intrinsic(typers[build.__code__.co_argcount - 2])


def _define(symbol: Callable, instruction: str) -> None:
    operation = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b))

    @overload(symbol, jit_options={"forceinline": True})
    def _(a, b):  # type: ignore[no-untyped-def]  # numba compares annotations with the lambda's
        return (lambda a, b: operation(a, b)) if LANES in (a, b) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@_lanewise
def full(builder: Any, value: Any) -> Any:
    return value


@_lanewise
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c, rounded once where the processor can, as in PyTorch's batch norm."""
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


@_lanewise
def magnitude(builder: Any, a: Any) -> Any:
    absolute = f"llvm.fabs.v{4 * WIDTH}f32"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, ir.FunctionType(VECTOR, [VECTOR]), absolute), [a]
    )


@_lanewise
def if_at_least(builder: Any, a: Any, b: Any, value: Any) -> Any:
    """`value` where a ≥ b, else 0."""
    return builder.select(builder.fcmp_ordered(">=", a, b), value, VECTOR(None))


@_lanewise
def if_below(builder: Any, a: Any, b: Any, value: Any) -> Any:
    """`value` where a < b, else 0. A NaN counts as below, so that it is passed on."""
    return builder.select(builder.fcmp_unordered("<", a, b), value, VECTOR(None))


@_lanewise
def power_of_two(builder: Any, rounded: Any) -> Any:
    """2^k, given the float 1.5·2^23 + k, whose last bits hold the whole number k."""
    exponent = builder.add(builder.bitcast(rounded, INTEGERS), INTEGERS(127))
    return builder.bitcast(builder.shl(exponent, INTEGERS(23)), VECTOR)


@_lanewise
def sum_of_quarters(builder: Any, a: Any) -> Any:
    """The sum of the four registers, in each of them."""
    for distance in (2 * WIDTH, WIDTH):
        a = builder.fadd(a, shuffle(builder, a, a, [lane ^ distance for lane in range(4 * WIDTH)]))
    return a
