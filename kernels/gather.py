"""SIMD vectors to and from scattered places."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fastapprox.kernels.simd import DOUBLES, I32, I64, LANES, IndexPointer, Pointer, Vector, vector


def _indexed(
    builder: ir.IRBuilder, address: ir.Value, indices: ir.Value, offset: ir.Value
) -> list[ir.Value]:
    """The address of each lane's value. Scalar accesses beat AMD's gather instruction."""
    places = [builder.gep(indices, [builder.add(offset, I64(lane))]) for lane in range(LANES)]
    return [builder.gep(address, [builder.load(place)]) for place in places]


def _gather(typing: object, address: types.Type, indices: types.Type, offset: types.Type) -> Any:
    """The float64 values at the next ``LANES`` int64 ``indices``."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        values = ir.Constant(DOUBLES, None)
        for lane, slot in enumerate(_indexed(builder, *args)):
            values = builder.insert_element(values, builder.load(slot), I32(lane))
        return values

    return vector(address, indices, types.int64), emit


def _scatter(
    typing: object, address: types.Type, indices: types.Type, offset: types.Type, value: types.Type
) -> Any:
    """Write where `gather` reads."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        for lane, slot in enumerate(_indexed(builder, *args[:3])):
            builder.store(builder.extract_element(args[3], I32(lane)), slot)
        return context.get_dummy_value()

    return types.none(address, indices, types.int64, vector), emit


gather: Callable[[Pointer, IndexPointer, int], Vector] = intrinsic(_gather)
scatter: Callable[[Pointer, IndexPointer, int, Vector], None] = intrinsic(_scatter)
