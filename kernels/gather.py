"""SIMD vectors to and from scattered places."""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from fastapprox.kernels.simd import DOUBLES, I32, I64, LANES, vector

_intrinsic: Any = intrinsic


def _indexed(builder: Any, address: Any, indices: Any, offset: Any) -> list[Any]:
    """The address of each lane's value. Scalar accesses beat AMD's gather instruction."""
    places = [builder.gep(indices, [builder.add(offset, I64(lane))]) for lane in range(LANES)]
    return [builder.gep(address, [builder.load(place)]) for place in places]


@_intrinsic
def gather(typing: Any, address: Any, indices: Any, offset: Any) -> Any:
    """The float64 values at the next ``LANES`` int64 ``indices``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = ir.Constant(DOUBLES, None)
        for lane, slot in enumerate(_indexed(builder, *args)):
            values = builder.insert_element(values, builder.load(slot), I32(lane))
        return values

    return vector(address, indices, types.int64), emit


@_intrinsic
def scatter(typing: Any, address: Any, indices: Any, offset: Any, value: Any) -> Any:
    """Write where `gather` reads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for lane, slot in enumerate(_indexed(builder, *args[:3])):
            builder.store(builder.extract_element(args[3], I32(lane)), slot)
        return context.get_dummy_value()

    return types.none(address, indices, types.int64, vector), emit
