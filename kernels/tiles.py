"""Small matrix products that stay in registers, and the aligned buffers that feed them."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from fastapprox._types import Array
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import (
    DOUBLES,
    F64,
    I64,
    LANES,
    REGISTERS,
    Pointer,
    pointer,
    splat,
)

TALL = REGISTERS // 4  # rows of a tile
WIDE = 3  # most vectors across a tile: with 16 registers, 12 sums, 3 vectors and a broadcast fit
_FUSE = {"flags": ("contract",)}


def aligned_zeros(shape: tuple[int, int], dtype: DTypeLike = np.float64) -> Array:
    """Zeros that start on a cache line; NumPy's own would split every vector between two."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # far quicker than raw.ctypes
    return np.ndarray(shape, dtype, raw, -address % 64)


def padded(width: int, dtype: DTypeLike = np.float64) -> int:
    """A row length of an odd number of cache lines, which spreads reads over the cache's sets."""
    line = 64 // np.dtype(dtype).itemsize
    lines = (width + line - 1) // line
    return (lines | 1) * line


def _slot(
    builder: ir.IRBuilder,
    base: ir.Value,
    stride: ir.Value,
    row: ir.Value | int,
    column: ir.Value | int,
    kind: ir.Type | None = None,
) -> ir.Value:
    row, column = (I64(index) if isinstance(index, int) else index for index in (row, column))
    address = builder.gep(base, [builder.add(builder.mul(row, stride), column)])
    return address if kind is None else builder.bitcast(address, kind.as_pointer())


def _add_to(builder: ir.IRBuilder, slot: ir.Value, value: ir.Value) -> None:
    builder.store(builder.fadd(builder.load(slot, align=8), value, **_FUSE), slot, align=8)


def _tile(
    transposed: bool, finish: Callable[..., None]
) -> Callable[[Pointer, Pointer, Pointer, int, int, int], None]:
    """A function ``(left, right, out, count, stride, wide)`` on pointers into rows of ``stride``.

    It sums ``count`` outer products of TALL values of ``left`` and ``wide`` vectors of ``right``.
    """

    def emit_one(builder: ir.IRBuilder, args: Sequence[ir.Value], lanes: int, wide: int) -> None:
        left, right, out, count, stride = args[:5]
        kind = ir.VectorType(left.type.pointee, lanes)
        zero = ir.Constant(kind, None)
        sums = [
            [cgutils.alloca_once_value(builder, zero) for _ in range(wide)] for _ in range(TALL)
        ]
        with cgutils.for_range(builder, count) as loop:
            slots = [
                _slot(builder, right, stride, loop.index, v * lanes, kind) for v in range(wide)
            ]
            vectors = [builder.load(slot, align=4) for slot in slots]
            for r, line in enumerate(sums):
                place = (loop.index, r) if transposed else (r, loop.index)
                factor = splat(builder, builder.load(_slot(builder, left, stride, *place)), lanes)
                for slot, vector in zip(line, vectors, strict=True):
                    _add_to(builder, slot, builder.fmul(factor, vector, **_FUSE))
        for r, line in enumerate(sums):
            for v, slot in enumerate(line):
                finish(builder, out, stride, r, v, builder.load(slot))

    def typer(
        typing: object,
        left: types.Type,
        right: types.Type,
        out: types.Type,
        count: types.Type,
        stride: types.Type,
        wide: types.Type,
    ) -> Any:
        def emit(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            args: Sequence[ir.Value],
        ) -> ir.Value:
            for width in range(1, WIDE + 1):
                with builder.if_then(builder.icmp_signed("==", args[-1], I64(width))):
                    emit_one(builder, args, LANES * 64 // left.dtype.bitwidth, width)
            return context.get_dummy_value()

        return types.none(left, right, out, *[types.int64] * 3), emit

    return intrinsic(typer)


def _accumulate(
    builder: ir.IRBuilder, out: ir.Value, stride: ir.Value, r: int, v: int, value: ir.Value
) -> None:
    doubles = ir.VectorType(F64, value.type.count)
    value = value if value.type == doubles else builder.fpext(value, doubles)
    _add_to(builder, _slot(builder, out, stride, r, v * doubles.count, doubles), value)


def _assign(
    builder: ir.IRBuilder, out: ir.Value, stride: ir.Value, r: int, v: int, value: ir.Value
) -> None:
    builder.store(value, _slot(builder, out, stride, r, v * value.type.count, value.type), align=4)


def _square(
    builder: ir.IRBuilder, out: ir.Value, stride: ir.Value, r: int, v: int, value: ir.Value
) -> None:
    slot = _slot(builder, out, I64(LANES), r, 0, DOUBLES)
    _add_to(builder, slot, builder.fmul(value, value, **_FUSE))


# out += leftᵀ right, in float64 whatever the factors' type.
add_products = _tile(True, _accumulate)
# out = left right.
set_products = _tile(False, _assign)
# For each row of left right, add its squares to one vector of out.
add_squares = _tile(False, _square)


@helper
def _next_width(vectors: int) -> int:
    """Tiles of even widths: one that is a single vector wide waits on its own sums."""
    return 2 if vectors == WIDE + 1 else min(vectors, WIDE)


@helper
def multiply(left: Array, right: Array, out: Array, rows: int, inner: int, columns: int) -> None:
    """Set ``out`` to left right, in whole tiles. All three have one type and one row length."""
    stride = left.shape[1]
    lanes = LANES * 8 // left.itemsize
    column = 0
    while column < columns:
        wide = _next_width((columns - column + lanes - 1) // lanes)
        for top in range(0, rows, TALL):
            tile = pointer(out, top * stride + column)
            set_products(
                pointer(left, top * stride), pointer(right, column), tile, inner, stride, wide
            )
        column += wide * lanes


@helper
def add_transposed(
    left: Array, right: Array, out: Array, rows: int, inner: int, columns: int
) -> None:
    """Add leftᵀ right to ``out``, which is float64, in whole tiles. All have one row length."""
    stride = left.shape[1]
    lanes = LANES * 8 // left.itemsize
    column = 0
    while column < columns:
        wide = _next_width((columns - column + lanes - 1) // lanes)
        for top in range(0, rows, TALL):
            tile = pointer(out, top * stride + column)
            add_products(pointer(left, top), pointer(right, column), tile, inner, stride, wide)
        column += wide * lanes
