"""Vectors of 16 floats for numba, whose compiler makes slow code of loops as short as an attention head.

LLVM splits them into whatever registers the processor has. A place counts floats from a contiguous array's start.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
_FLOATS, _INTEGERS = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), ir.IntType(32)))
_LARGEST_EXPONENT = 60.0  # Results stay far from overflow, and from the denormal numbers that are slow.


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, _FLOATS)  # type: ignore[no-untyped-call]


_VECTOR = _Vector("float32x16")


def _operation(result: Any, *operands: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function for compiled code out of one that emits instructions. An array arrives as its address."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            arguments = [
                context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
                for kind, value in zip(signature.args, values, strict=True)
            ]
            return emit(builder, *arguments)

        def declare(*given: Any) -> Any:
            kinds = (one if wanted is types.Array else wanted for wanted, one in zip(operands, given, strict=True))
            return result(*kinds), generate

        by_count = (lambda _, a: declare(a), lambda _, a, b: declare(a, b), lambda _, a, b, c: declare(a, b, c))
        return intrinsic(by_count[len(operands) - 1])

    return decorate


def _call(builder: Any, name: str, result: Any, *values: Any, fastmath: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, values, fastmath=fastmath)


def _multiply_add(builder: Any, left: Any, right: Any, term: Any) -> Any:
    return _call(builder, "fmuladd", _FLOATS, left, right, term)


def _larger(builder: Any, left: Any, right: Any) -> Any:
    """`right` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _constant(value: float) -> Any:
    return ir.Constant(_FLOATS, [value] * LANES)


multiply_add = _operation(_VECTOR, _VECTOR, _VECTOR, _VECTOR)(_multiply_add)
larger = _operation(_VECTOR, _VECTOR, _VECTOR)(_larger)
add = _operation(_VECTOR, _VECTOR, _VECTOR)(ir.IRBuilder.fadd)


@_operation(_VECTOR, types.Array, types.intp)
def load(builder: Any, address: Any, place: Any) -> Any:
    return builder.load(builder.gep(address, [place]), align=4, typ=_FLOATS)


@_operation(types.void, types.Array, types.intp, _VECTOR)
def store(builder: Any, address: Any, place: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(builder.gep(address, [place]), _FLOATS.as_pointer()), align=4)


@_operation(_VECTOR, types.float32)
def spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_constant(0), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(_INTEGERS, [0] * LANES))


@_operation(types.float32, _VECTOR)
def total(builder: Any, vector: Any) -> Any:
    return _call(builder, "vector.reduce.fadd", ir.FloatType(), ir.FloatType()(-0.0), vector, fastmath=("reassoc",))


@_operation(types.float32, _VECTOR)
def largest(builder: Any, vector: Any) -> Any:
    """Of the lanes that are not NaN."""
    numbers = _larger(builder, vector, _constant(-math.inf))
    return _call(builder, "vector.reduce.fmax", ir.FloatType(), numbers, fastmath=("nnan",))


@_operation(_VECTOR, _VECTOR)
def exp(builder: Any, vector: Any) -> Any:
    """To a relative 3e-7 from -60 to 60, and level outside that."""
    low, high, magic = _constant(-_LARGEST_EXPONENT), _constant(_LARGEST_EXPONENT), _constant(1.5 * 2**23 + 127)
    vector = _larger(builder, low, builder.select(builder.fcmp_ordered("<", high, vector), high, vector))
    # Adding so large a number rounds to a whole one, and leaves the exponent of its power of two in the lowest bits.
    shifted = _multiply_add(builder, vector, _constant(1 / math.log(2)), magic)
    power = builder.bitcast(
        builder.shl(builder.bitcast(shifted, _INTEGERS), ir.Constant(_INTEGERS, [23] * LANES)), _FLOATS
    )
    doublings = builder.fsub(shifted, magic)
    for part in (355 / 512, math.log(2) - 355 / 512):  # The first product is exact.
        vector = _multiply_add(builder, doublings, _constant(-part), vector)
    series = _constant(1 / math.factorial(6))
    for degree in reversed(range(6)):
        series = _multiply_add(builder, series, vector, _constant(1 / math.factorial(degree)))
    return builder.fmul(series, power)
