"""Loops over a frame's columns, each in place of several passes by NumPy."""

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper


@kernel
def extremes(values: Array) -> tuple[int, int]:
    """The least and the greatest of some integers, of which there is at least one."""
    low = high = values[0]
    for i in range(values.size):
        low = values[i] if values[i] < low else low
        high = values[i] if values[i] > high else high
    return low, high


@kernel
def rank(values: Array, low: int, labels: Array, codes: Array) -> int:
    """Put the distinct values in order in ``labels``, and count them; ``codes`` are their places.

    ``labels`` starts as a zero for each integer from ``low`` to the greatest value.
    """
    for i in range(values.size):
        labels[values[i] - low] = 1
    count = 0
    for k in range(labels.size):
        count += labels[k]
        labels[k] = count
    for i in range(values.size):
        codes[i] = labels[values[i] - low] - 1
    found = 0
    for k in range(labels.size):
        if labels[k] > found:
            labels[found] = low + k
            found += 1
    return count


@kernel
def constant_within(codes: Array, values: Array, column: int, first: Array) -> bool:
    """Whether a finite column is the same in all rows of a code. ``first`` has room for each."""
    for code in range(first.size):
        first[code] = np.nan
    for i in range(codes.size):
        if np.isnan(first[codes[i]]):
            first[codes[i]] = values[i, column]
        elif first[codes[i]] != values[i, column]:
            return False
    return True


@kernel
def effect_columns(levels: Array, out: Array) -> None:
    """For each row, the columns of its level's effects, in a term that goes level by level."""
    effects = out.shape[1]
    for i in range(levels.size):
        for effect in range(effects):
            out[i, effect] = levels[i] * effects + effect


@kernel
def put_entries(
    values: Array,
    indices: Array,
    start: int,
    slot: int,
    each: int,
    all_values: Array,
    all_indices: Array,
) -> None:
    """Copy a block whose first column is ``start`` to rows of ``each`` entries, from ``slot``."""
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            all_values[i * each + slot + j] = values[i, j]
            all_indices[i * each + slot + j] = start + indices[i, j]


@kernel
def drop_zeros(values: Array, indices: Array, each: int, starts: Array) -> int:
    """Make CSR rows, in place, of rows that have ``each`` entries. Return how many are left."""
    kept = 0
    for i in range(starts.size - 1):
        starts[i] = kept
        for entry in range(i * each, (i + 1) * each):
            if values[entry] != 0:
                values[kept] = values[entry]
                indices[kept] = indices[entry]
                kept += 1
    starts[-1] = kept
    return kept


@helper
def _place(wanted: Array, column: int | np.int64) -> int:
    """Where a column is among the sorted ``wanted``, or -1."""
    low = 0
    high = wanted.size
    while low < high:
        middle = (low + high) // 2
        if wanted[middle] < column:
            low = middle + 1
        else:
            high = middle
    return low if low < wanted.size and wanted[low] == column else -1


@kernel
def take_columns(
    starts: Array,
    columns: Array,
    values: Array,
    dense: Array,
    dense_columns: Array,
    wanted: Array,
    out: Array,
) -> None:
    """Copy the sorted ``wanted`` columns of a mixed block to ``out``, which starts at zero."""
    for i in range(starts.size - 1):
        for entry in range(starts[i], starts[i + 1]):
            place = _place(wanted, np.int64(columns[entry]))
            if place >= 0:
                out[i, place] = values[entry]
    for j in range(dense_columns.size):
        place = _place(wanted, dense_columns[j])
        if place >= 0:
            for i in range(len(out)):
                out[i, place] = dense[i, j]
