"""The weighted Gram matrix of dense rows, accumulated in registers.

A few hundred rows at a time are centred, weighted and packed into a buffer that stays in cache.
The buffer may be float32, which doubles the speed; sums over buffers are always float64.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from fastapprox._types import Array
from fastapprox.kernels.jit import frozen, kernel
from fastapprox.kernels.simd import (
    F64,
    I64,
    LANES,
    REGISTERS,
    load,
    pointer,
    prefetch,
    splat,
    store,
)

_TALL = REGISTERS // 4  # rows of a tile
_WIDE = 3  # most vectors across a tile


def _emit_tile(builder: Any, args: Any, lanes: int, wide: int) -> None:
    """out[row : row + _TALL, column : column + wide × lanes] += that tile of packedᵀ packed."""
    packed, count, stride, row, column, out = args[:6]
    kind = ir.VectorType(packed.type.pointee, lanes)
    sums = [
        [cgutils.alloca_once_value(builder, ir.Constant(kind, None)) for _ in range(wide)]
        for _ in range(_TALL)
    ]

    def at(base: Any, first: Any, second: Any, extra: int) -> Any:
        offset = builder.add(builder.mul(first, stride), second)
        return builder.gep(base, [builder.add(offset, I64(extra))])

    with cgutils.for_range(builder, count) as loop:
        slots = [at(packed, loop.index, column, v * lanes) for v in range(wide)]
        right = [builder.load(builder.bitcast(s, kind.as_pointer()), align=4) for s in slots]
        for r, line in enumerate(sums):
            left = splat(builder, builder.load(at(packed, loop.index, row, r)), lanes)
            for slot, value in zip(line, right, strict=True):
                product = builder.fmul(left, value, flags=("contract",))
                builder.store(builder.fadd(builder.load(slot), product, flags=("contract",)), slot)
    doubles = ir.VectorType(F64, lanes)
    for r, line in enumerate(sums):
        for v, slot in enumerate(line):
            target = at(out, builder.add(row, I64(r)), column, v * lanes)
            target, value = builder.bitcast(target, doubles.as_pointer()), builder.load(slot)
            value = value if kind == doubles else builder.fpext(value, doubles)
            builder.store(builder.fadd(builder.load(target, align=8), value), target, align=8)


@intrinsic
def _tile(
    typing: Any, packed: Any, count: Any, stride: Any, row: Any, column: Any, out: Any, wide: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for width in range(1, _WIDE + 1):
            with builder.if_then(builder.icmp_signed("==", args[-1], I64(width))):
                _emit_tile(builder, args, LANES * 64 // packed.dtype.bitwidth, width)
        return context.get_dummy_value()

    return types.none(packed, *[types.int64] * 4, out, types.int64), emit


tile: Any = _tile


@kernel
def _accumulate(
    X: Array, centre: Array, tau: Array, packed: Array, products: Array, out: Array
) -> None:
    n, d = X.shape
    run, stride = packed.shape
    lanes, middle = LANES * 8 // packed.itemsize, pointer(centre, 0)
    # The intercept's products have the spare last row, so that d = 16 fills whole vectors.
    sums, mass = pointer(products, (products.shape[0] - 1) * stride), 0.0
    for start in range(0, n, run):
        count = min(run, n - start)
        for i in range(count):
            weight = tau[start + i]
            # In float32 so small a factor would make slow subnormal numbers.
            root = 0.0 if packed.itemsize == 4 and weight < 1e-30 else math.sqrt(weight)
            row, target = pointer(X, (start + i) * d), pointer(packed, i * stride)
            mass += weight
            for j in range(0, d, LANES):
                prefetch(row, j + 512)
                value = load(row, j, d - j) - load(middle, j, d - j)
                store(target, j, LANES, root * value)
                store(sums, j, LANES, load(sums, j, LANES) + weight * value)
        for column in range(0, d, _WIDE * lanes):
            for top in range(column, d, _TALL):
                wide = min(_WIDE, (min(top + _TALL, d) - column + lanes - 1) // lanes)
                tile(pointer(packed, 0), count, stride, top, column, pointer(products, 0), wide)
    out[0, 0] += mass
    for j in range(d):
        out[j + 1, 0] += sums[j]
        for k in range(j + 1):
            out[j + 1, k + 1] += products[j, k]


def _aligned(rows: int, stride: int, dtype: Any) -> Array:
    size = rows * stride * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    skip = -raw.__array_interface__["data"][0] % 64
    return raw[skip : skip + size].view(dtype).reshape(rows, stride)


def add_gram(X: Array, centre: Array, tau: Array, out: Array, dtype: Any) -> None:
    """Add the lower triangle of Zᵀ diag(τ) Z to ``out``, where Z = [1, X - centre] and τ ≥ 0."""
    d = X.shape[1]
    # An odd number of cache lines in a row spreads a tile's reads over the cache's sets.
    line = 64 // np.dtype(dtype).itemsize
    stride = (-(-d // line) | 1) * line
    packed = _aligned(min(max(len(X), 1), 128), stride, dtype)
    _accumulate(X, centre, frozen(tau), packed, _aligned(d + _TALL + 1, stride, np.float64), out)
