"""From a design matrix to the slots of `design.Design`.

A coefficient's number here is the model's own: the intercept if there is one, then the columns.
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.engine.terms import EFFECTS, LEVELS
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.simd import pointer, prefetch

_AHEAD = 16  # rows between asking for their cache lines and using them


class Columns(NamedTuple):
    """A design matrix as a `MixedBlock` holds it.

    Attributes
    ----------
    starts, sparse_columns, entries : ndarray
        CSR rows.
    dense, dense_columns : ndarray
        Columns that those lack, and their positions.
    shift : ndarray
        What is subtracted from each of the first columns, none of which is a group effect's.
    intercept : bool
        Whether a column of ones comes before all these.
    """

    starts: Array
    sparse_columns: Array
    entries: Array
    dense: Array
    dense_columns: Array
    shift: Array
    intercept: bool


@kernel
def slots_and_indices(order: Array, factors: Array) -> tuple[Array, Array]:
    """Each coefficient's slot; and its level in the leading factor, or its position in the core.

    ``order`` lists the coefficients as the kernels hold them, and ``factors`` has the rows of
    `Terms.layout` that are group terms. A dense column's index is -1, since its slot has no other
    coefficient.
    """
    slot_of = np.empty(len(order), np.int64)
    index_of = np.empty(len(order), np.int64)
    leading = factors[0, EFFECTS] * factors[0, LEVELS] if len(factors) else 0
    slot = 0
    position = 0
    for factor in factors:
        for _ in range(factor[EFFECTS]):
            for level in range(factor[LEVELS]):
                slot_of[order[position]] = slot
                index_of[order[position]] = level if position < leading else position - leading
                position += 1
            slot += 1
    for k in range(len(order) - position):
        slot_of[order[position + k]] = slot + k
        index_of[order[position + k]] = -1
    return slot_of, index_of


@kernel
def sorted_by_level(
    columns: Columns, slot_of: Array, index_of: Array, factors: Array
) -> tuple[Array, Array]:
    """The rows' numbers in order of the leading factor's level, by a stable counting sort.

    The second result has where each level's rows begin in that order, and last the number of rows.
    """
    n = len(columns.starts) - 1
    levels = np.zeros(n, np.uint32)
    for i in range(n):
        for entry in range(columns.starts[i], columns.starts[i + 1]):
            coefficient = int(columns.intercept) + columns.sparse_columns[entry]
            if slot_of[coefficient] < factors[0, EFFECTS]:
                levels[i] = index_of[coefficient]

    before = np.zeros(factors[0, LEVELS] + 1, np.int64)
    for i in range(n):
        before[levels[i]] += 1
    for level in range(1, len(before)):
        before[level] += before[level - 1]
    rows = np.empty(n, np.int64)
    for i in range(n - 1, -1, -1):
        before[levels[i]] -= 1
        rows[before[levels[i]]] = i
    return rows, before


@kernel
def fill_slots(
    columns: Columns,
    slot_of: Array,
    index_of: Array,
    factors: Array,
    rows: Array,
    first_level: int,
    values: Array,
    indices: Array,
) -> None:
    """Copy these ``rows`` of the design matrix to ``values`` and ``indices``, which start at zero.

    ``values`` becomes `Design.values`. The first row of ``indices`` becomes `Design.levels`,
    counted from ``first_level``, and its other rows become `Design.places`.
    """
    effects = factors[0, EFFECTS] if len(factors) else 0
    n = values.shape[1]
    # A row with no entry in a slot of another factor takes that slot's first place.
    row = 1
    place = 0
    for factor in factors[1:]:
        for _ in range(factor[EFFECTS]):
            for i in range(n):
                indices[row, i] = place
            row += 1
            place += factor[LEVELS]

    first = int(columns.intercept)
    width = len(columns.dense_columns)
    for i, source in enumerate(rows):
        # The rows lie anywhere in memory. Fetch a row's start first, as its entries depend on that.
        if i + 2 * _AHEAD < n:
            soon = rows[i + _AHEAD]
            prefetch(pointer(columns.starts, 0), rows[i + 2 * _AHEAD])
            prefetch(pointer(columns.sparse_columns, 0), columns.starts[soon])
            prefetch(pointer(columns.entries, 0), columns.starts[soon])
            prefetch(pointer(columns.dense, 0), soon * width)
            prefetch(pointer(columns.dense, 0), soon * width + width - 1)
        for entry in range(columns.starts[source], columns.starts[source + 1]):
            coefficient = first + columns.sparse_columns[entry]
            slot = slot_of[coefficient]
            values[slot, i] = columns.entries[entry]
            if slot < effects:
                indices[0, i] = index_of[coefficient] - first_level
            elif index_of[coefficient] >= 0:
                indices[1 + slot - effects, i] = index_of[coefficient]
        for k, column in enumerate(columns.dense_columns):
            values[slot_of[first + column], i] = columns.dense[source, k]
    for column, shift in enumerate(columns.shift):
        if shift:
            for i in range(n):
                values[slot_of[first + column], i] -= shift
    if columns.intercept:
        values[slot_of[0]].fill(1.0)
