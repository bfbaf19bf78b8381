"""The innermost loop of a matrix product of few rows, in LLVM's instructions for numba.

Matrix libraries first copy the weight into a layout of their own, which for few rows takes longer than the product.
This reads it where it lies.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

COLUMNS = 4  # With two rows, that is eight sums: as many as two multipliers keep in flight.
_INT = ir.IntType(32)
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), 8), ir.VectorType(_INT, 8)
_SHORTS, _BYTES = ir.VectorType(ir.IntType(16), 16), ir.VectorType(ir.IntType(8), 32)


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)


def _multiply_add(builder: Any, left: Any, right: Any, sums: Any) -> Any:
    """Of floats; or, with AVX2, of unsigned bytes by signed ones, four to each sum."""
    if left.type == _FLOATS:
        return _call(builder, "fmuladd.v8f32", _FLOATS, left, right, sums)
    pairs = _call(builder, "x86.avx2.pmadd.ub.sw", _SHORTS, left, right)
    return builder.add(sums, _call(builder, "x86.avx2.pmadd.wd", _INTEGERS, pairs, _SHORTS([1] * 16)))


def _lanes(builder: Any, left: Any, right: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT, len(places))(places))


def _totals(builder: Any, sums: list[Any]) -> Any:
    """The total of each of eight vectors, as one vector of floats."""
    is_float = sums[0].type == _FLOATS
    neighbours = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
    halves = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
    for picks in (neighbours, neighbours, halves):
        pairs = zip(sums[::2], sums[1::2], strict=True)
        terms = [[_lanes(builder, *pair, places) for places in picks] for pair in pairs]
        sums = [builder.fadd(*both) if is_float else builder.add(*both) for both in terms]
    return sums[0] if is_float else builder.sitofp(sums[0], _FLOATS)


def _emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
    rows, weight, product = (
        context.make_array(kind)(context, builder, value)
        for kind, value in zip(signature.args[:3], values, strict=False)
    )
    *pair, column = values[3:]
    size, is_float = column.type, signature.args[0].dtype == types.float32
    operand, total = (_FLOATS, _FLOATS) if is_float else (_BYTES, _INTEGERS)

    def address(array: Any, row: Any, place: Any) -> Any:
        start = builder.mul(row, builder.extract_value(array.shape, 1))
        return builder.gep(array.data, [builder.add(start, place)])

    sums = [cgutils.alloca_once_value(builder, total(None)) for _ in range(2 * COLUMNS)]
    width = builder.extract_value(rows.shape, 1)
    with cgutils.for_range_slice(builder, size(0), width, size(operand.count)) as (place, _):
        # The next tile's weights are fetched meanwhile. A fetch past the end is ignored.
        ahead = address(weight, builder.add(column, size(2 * COLUMNS)), builder.mul(place, size(COLUMNS)))
        for line in (ahead, builder.gep(ahead, [size(2 * operand.count)])):
            line = builder.bitcast(line, cgutils.voidptr_t)
            _call(builder, "prefetch.p0", ir.VoidType(), line, _INT(0), _INT(3), _INT(1))
        lefts = [builder.load(address(rows, row, place), align=1, typ=operand) for row in pair]
        for offset in range(COLUMNS):
            right = builder.load(address(weight, builder.add(column, size(offset)), place), align=1, typ=operand)
            for left, one in zip(lefts, sums[offset::COLUMNS], strict=True):
                builder.store(_multiply_add(builder, left, right, builder.load(one)), one)
    totals = _totals(builder, [builder.load(one) for one in sums])
    for row, first in zip(pair, (0, COLUMNS), strict=True):
        part = _lanes(builder, totals, totals, [*range(first, first + COLUMNS)])
        builder.store(part, builder.bitcast(address(product, row, column), part.type.as_pointer()), align=4)


def _multiply_tile(_: Any, rows: Any, weight: Any, product: Any, first: Any, second: Any, column: Any) -> Any:
    """Fills the rows `first` and `second` of `product = rows @ weight.T`, for `COLUMNS` columns from `column` on.

    A row's length must be a multiple of 32 bytes.
    """
    return types.void(rows, weight, product, types.intp, types.intp, types.intp), _emit


multiply_tile: Any = intrinsic(_multiply_tile)
