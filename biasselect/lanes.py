"""Eight float64 values held in vector registers, for numba kernels.

The kernels' loops are too short for LLVM to vectorise by itself, and their matrices too small to repay a BLAS call.
These are LLVM's portable vector operations, so they compile for any processor. Nothing here checks bounds: arrays
are C-contiguous float64, with rows padded to a whole number of lanes.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

LANES = 8
intrinsic: Any = extending.intrinsic  # its declared type keeps the first argument, which callers do not pass
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


@extending.register_model(_Lanes)
class _LanesModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_lanes = _Lanes()


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, row: Any, column: Any) -> Any:
    struct = context.make_array(array_type)(context, builder, array)
    item = cgutils.get_item_pointer(context, builder, array_type, struct, [row, column])
    return builder.bitcast(item, _VECTOR.as_pointer())


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(_VECTOR, None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    """array[row, column : column + 8]"""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, signature.args[0], *args), align=8)

    return _lanes(array, types.intp, types.intp), build


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, values: Any) -> Any:
    """array[row, column : column + 8] = values"""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _pointer(context, builder, signature.args[0], *args[:3]), align=8)

    return types.void(array, types.intp, types.intp, _lanes), build


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """The same value in every lane."""
    return _lanes(types.float64), lambda context, builder, signature, args: _splat(builder, args[0])


@intrinsic
def add_times(_: Any, total: Any, factor: Any, values: Any) -> Any:
    """total + factor · values, for a scalar factor"""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        product = builder.fmul(_splat(builder, args[1]), args[2], flags=["contract"])
        return builder.fadd(args[0], product, flags=["contract"])

    return _lanes(_lanes, types.float64, _lanes), build


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    """The larger value in each lane."""
    return _lanes(_lanes, _lanes), lambda context, builder, signature, args: _larger(builder, *args)


@intrinsic
def highest(_: Any, values: Any) -> Any:
    """The largest of the lanes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        best = args[0]
        for distance in (4, 2, 1):
            swapped = ir.Constant(ir.VectorType(ir.IntType(32), LANES), [lane ^ distance for lane in range(LANES)])
            best = _larger(builder, best, builder.shuffle_vector(best, best, swapped))
        return builder.extract_element(best, ir.IntType(32)(0))

    return types.float64(_lanes), build


@intrinsic
def at_least(_: Any, values: Any, limit: Any) -> Any:
    """An integer whose bit l says whether values[l] ≥ limit."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.fcmp_ordered(">=", args[0], _splat(builder, args[1]))
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(_lanes, types.float64), build


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest set bit."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.cttz(args[0], cgutils.false_bit)
