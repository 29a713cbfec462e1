"""Between a regression's own arrays and those of these kernels."""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.engine.terms import EFFECTS, LEVELS
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.vectors import add_multiple, dot


@kernel
def fill_slots(
    rows: tuple[Array, Array, Array, int],
    order: Array,
    factors: Array,
    values: Array,
    indices: Array,
) -> Array:
    """Put each entry of CSR ``rows`` in its slot, and return each coefficient's slot.

    ``order`` lists the coefficients as the kernels hold them, and ``factors`` has the rows of
    `Terms.layout` that are group terms. The last of ``rows`` is 1 if there is an intercept.
    ``indices`` gets each row's level of the leading factor, and then its `Design.places`. Where a
    row has no entry in a slot, it keeps the zero in ``values``, and gets the slot's first place.
    """
    starts, columns, entries, skipped = rows
    slot_of = np.empty(len(order), np.int64)
    index_of = np.empty(len(order), np.int64)
    effects = factors[0, EFFECTS] if len(factors) else 0
    leading = effects * factors[0, LEVELS] if effects else 0
    slot = 0
    position = 0
    for factor in factors:
        for _ in range(factor[EFFECTS]):
            if slot >= effects:
                for i in range(indices.shape[1]):
                    indices[1 + slot - effects, i] = position - leading
            for level in range(factor[LEVELS]):
                slot_of[order[position]] = slot
                index_of[order[position]] = level if slot < effects else position - leading
                position += 1
            slot += 1
    for k in range(len(order) - position):
        slot_of[order[position + k]] = slot + k

    first_dense = slot
    for i in range(len(starts) - 1):
        for entry in range(starts[i], starts[i + 1]):
            coefficient = skipped + columns[entry]
            slot = slot_of[coefficient]
            values[slot, i] = entries[entry]
            if slot < first_dense:
                indices[max(1 + slot - effects, 0), i] = index_of[coefficient]
    return slot_of


@kernel
def triangular_factor(columns: Array) -> Array:
    """Rᵀ, where the matrix with these ``columns`` as its rows is (Q R)ᵀ. They are overwritten.

    By modified Gram-Schmidt, whose R is as accurate as Householder's (Björck and Paige, 1992).
    """
    count = len(columns)
    out = np.zeros((count, count))
    for k in range(count):
        square = dot(columns[k], columns[k])
        out[k, k] = math.sqrt(square)
        for later in range(k + 1, count if square > 0 else 0):
            overlap = dot(columns[k], columns[later])
            out[later, k] = overlap / out[k, k]
            add_multiple(columns[later], -overlap / square, columns[k])
    return out


@kernel
def as_matrix(panel: Array, core: Array, order: Array) -> Array:
    """The lower triangle of a precision's `Blocks`, for coefficients at the positions ``order``."""
    _, q, levels = panel.shape
    first = q * levels
    out = np.zeros((len(order), len(order)))
    for a in range(len(panel)):
        for b in range(min(a + 1, q)):
            for j in range(levels):
                row = order[a * levels + j] if a < q else order[first + a - q]
                column = order[b * levels + j]
                out[max(row, column), min(row, column)] = panel[a, b, j]
    for c in range(len(core)):
        for d in range(c + 1):
            row = order[first + c]
            column = order[first + d]
            out[max(row, column), min(row, column)] = core[c, d]
    return out
