"""A sparse Cholesky factor that ends in a dense core, its solves and its selected inverse.

Matrices are held by column, below the diagonal: column j has the sorted, unsigned ``rows`` from
``starts[j]``. The first ``pivots.size`` columns are sparse and include their fill; ``pivots`` holds
the reciprocals of the factor's diagonal. ``splits[j]`` is where column j's rows enter the core.
The same entries are listed by row too: row i has ``slots`` and ``columns`` from ``row_starts[i]``.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import LANES, Index, IndexPointer, Pointer, load, pointer, store


@intrinsic
def _either(typing: object, condition: types.Type, a: types.Type, b: types.Type) -> Any:
    """``a if condition else b``, marked so that LLVM does not turn it into a branch."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        chosen = builder.select(*args)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), emit


@helper
def search(rows: IndexPointer, first: int, last: int, row: int) -> int:
    """Where ``row`` lies among sorted ``rows[first:last]``, or -1. It takes no branch on them."""
    count = last - first
    while count > 1:
        half = count >> 1
        first = _either(rows[first + half] <= row, first + half, first)
        count -= half
    return first if count and rows[first] == row else -1


@helper
def _subtract(
    rows: IndexPointer, values: Pointer, first: Index, last: Index, factor: float, out: Pointer
) -> None:
    for slot in range(first, last):
        out[rows[slot]] -= factor * values[slot]


@helper
def _gathered(rows: IndexPointer, values: Pointer, first: int, last: int, vector: Pointer) -> float:
    """Σ values[slot] × vector[rows[slot]]. Four sums at once hide the latency of adding."""
    a = b = c = d = 0.0
    whole = last - (last - first) % 4
    for slot in range(first, whole, 4):
        a += values[slot] * vector[rows[slot]]
        b += values[slot + 1] * vector[rows[slot + 1]]
        c += values[slot + 2] * vector[rows[slot + 2]]
        d += values[slot + 3] * vector[rows[slot + 3]]
    for slot in range(whole, last):
        a += values[slot] * vector[rows[slot]]
    return (a + b) + (c + d)


@kernel
def factor_columns(
    starts: Array,
    rows: Array,
    row_starts: Array,
    slots: Array,
    columns: Array,
    below: Array,
    diagonal: Array,
    factor: Array,
    pivots: Array,
) -> bool:
    """Fill ``factor`` and ``pivots`` for the sparse columns; False if not positive definite."""
    work = np.empty(diagonal.size)
    index = pointer(rows, 0)
    values = pointer(factor, 0)
    for j in range(pivots.size):
        for slot in range(starts[j], starts[j + 1]):
            work[index[slot]] = below[slot]
        square = diagonal[j]
        for entry in range(row_starts[j], row_starts[j + 1]):
            own = np.int64(slots[entry])
            last = starts[columns[entry] + 1]
            square -= values[own] ** 2
            _subtract(index, values, own + 1, last, values[own], pointer(work, 0))
        if not 0 < square < np.inf:
            return False
        pivots[j] = 1 / math.sqrt(square)
        for slot in range(starts[j], starts[j + 1]):
            values[slot] = work[index[slot]] * pivots[j]
    return True


@kernel
def update_core(
    splits: Array,
    rows: Array,
    row_starts: Array,
    slots: Array,
    columns: Array,
    factor: Array,
    core: Array,
    first: int,
    last: int,
) -> None:
    """Subtract the sparse columns' outer products from these rows of the core's lower triangle."""
    index = pointer(rows, 0)
    values = pointer(factor, 0)
    count = splits.size
    for i in range(first, last):
        line = pointer(core, i * len(core) - count)
        for entry in range(row_starts[count + i], row_starts[count + i + 1]):
            slot = np.int64(slots[entry])
            _subtract(index, values, splits[columns[entry]], slot + 1, values[slot], line)


@kernel
def forward(starts: Array, rows: Array, factor: Array, pivots: Array, V: Array) -> None:
    """Take ``V`` (size, k) through the sparse columns' part of L⁻¹, in place."""
    k = V.shape[1]
    index = pointer(rows, 0)
    values = pointer(factor, 0)
    out = pointer(V, 0)
    for j in range(pivots.size):
        if k == 1:
            out[j] *= pivots[j]
            _subtract(index, values, starts[j], starts[j + 1], out[j], out)
            continue
        for c in range(0, k, LANES):
            solved = load(out, j * k + c, k - c) * pivots[j]
            store(out, j * k + c, k - c, solved)
            for slot in range(starts[j], starts[j + 1]):
                at = index[slot] * k + c
                store(out, at, k - c, load(out, at, k - c) - values[slot] * solved)


@kernel
def backward(starts: Array, rows: Array, factor: Array, pivots: Array, V: Array) -> None:
    """The transpose of `forward`."""
    k = V.shape[1]
    index = pointer(rows, 0)
    values = pointer(factor, 0)
    out = pointer(V, 0)
    for j in range(pivots.size - 1, -1, -1):
        if k == 1:
            out[j] = (out[j] - _gathered(index, values, starts[j], starts[j + 1], out)) * pivots[j]
            continue
        for c in range(0, k, LANES):
            rest = load(out, j * k + c, k - c)
            for slot in range(starts[j], starts[j + 1]):
                rest -= values[slot] * load(out, index[slot] * k + c, k - c)
            store(out, j * k + c, k - c, rest * pivots[j])


@kernel
def core_products(
    starts: Array,
    splits: Array,
    rows: Array,
    row_starts: Array,
    slots: Array,
    columns: Array,
    factor: Array,
    core: Array,
    inverse: Array,
    first: int,
    last: int,
) -> None:
    """Put these rows of the inverse's whole ``core``, times the sparse columns, in ``inverse``.

    This is most of the work of `invert_columns`, done by row to keep the core in cache.
    """
    index = pointer(rows, 0)
    values = pointer(factor, 0)
    count = splits.size
    for i in range(first, last):
        line = pointer(core, i * len(core) - count)
        for entry in range(row_starts[count + i], row_starts[count + i + 1]):
            j = columns[entry]
            inverse[slots[entry]] = _gathered(index, values, splits[j], starts[j + 1], line)


@kernel
def invert_columns(
    starts: Array,
    splits: Array,
    rows: Array,
    factor: Array,
    pivots: Array,
    inverse: Array,
    diagonal: Array,
) -> None:
    """Takahashi's recurrence. ``inverse`` holds the `core_products`, and zeros elsewhere."""
    column = np.zeros(diagonal.size)
    products = np.zeros(diagonal.size)
    index = pointer(rows, 0)
    values = pointer(factor, 0)
    out = pointer(inverse, 0)
    for j in range(pivots.size - 1, -1, -1):
        first = starts[j]
        last = starts[j + 1]
        if splits[j] > first:
            for slot in range(first, last):
                column[index[slot]] = values[slot]
                products[index[slot]] = out[slot]
            for slot in range(first, splits[j]):
                k = index[slot]
                value = values[slot]
                top = starts[k]
                bottom = starts[k + 1]
                summed = diagonal[k] * value
                # Where column k is far longer than the rest of j, search it and do not scan it.
                if bottom - top > 16 * (last - slot):
                    for other in range(slot + 1, last):
                        entry = out[max(search(index, top, bottom, index[other]), top)]
                        summed += entry * values[other]
                        products[index[other]] += entry * value
                else:
                    summed += _gathered(index, out, top, bottom, pointer(column, 0))
                    _subtract(index, out, top, bottom, -value, pointer(products, 0))
                products[k] += summed
            for slot in range(first, last):
                column[index[slot]] = 0.0
                out[slot] = products[index[slot]]
        summed = 1.0
        for slot in range(first, last):
            summed += values[slot] * out[slot]
            out[slot] *= -pivots[j]
        diagonal[j] = summed * pivots[j] ** 2


@kernel
def solved_forms(
    row_starts: Array,
    columns: Array,
    entries: Array,
    wanted: Array,
    places: Array,
    starts: Array,
    rows: Array,
    factor: Array,
    pivots: Array,
    core: Array,
    work: Array,
    seen: Array,
    out: Array,
) -> None:
    """Add xᵀ A⁻¹ x to ``out`` for the ``wanted`` CSR rows, whose pairs may lie off the pattern.

    Only a row's own columns and their ancestors are visited. ``core`` is the inverse's, and
    ``work`` and ``seen`` are zeros, one for each column of A, which are left as they came.
    """
    count = pivots.size
    size = work.size
    index = pointer(rows, 0)
    values = pointer(factor, 0)
    stack = np.empty(count, np.int64)
    held = np.empty(len(core), np.uint32)
    packed = work[count:]
    for i in wanted:
        top = count
        summed = 0.0
        for entry in range(row_starts[i], row_starts[i + 1]):
            k = np.int64(places[columns[entry]])
            length = 0
            if 0 <= k < size:
                work[k] = entries[entry]
            while 0 <= k < count and not seen[k]:
                stack[length] = k
                seen[k] = True
                length += 1
                # A column's first row is its parent in the elimination tree.
                k = np.int64(index[starts[k]]) if starts[k + 1] > starts[k] else np.int64(-1)
            for step in range(length - 1, -1, -1):  # so that each comes before its ancestors
                top -= 1
                stack[top] = stack[step]
        for j in stack[top:]:
            solved = work[j] * pivots[j]
            work[j] = 0.0
            seen[j] = False
            summed += solved**2
            _subtract(index, values, starts[j], starts[j + 1], solved, pointer(work, 0))
        length = 0
        for j in range(len(core)):
            value = packed[j]
            if value != 0:
                line = pointer(core, j * len(core))
                across = _gathered(pointer(held, 0), pointer(packed, 0), 0, length, line)
                summed += value * (2 * across + value * line[j])
                packed[j] = 0.0
                held[length] = j
                packed[length] = value
                length += 1
        for j in range(length):
            packed[j] = 0.0
        out[i] += summed
