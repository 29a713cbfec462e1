"""A posterior's precision as `factor.Blocks`, for vectors in the model's own order.

``order`` has the model's position of each of the blocks' coefficients.
"""

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.engine.factor import (
    Blocks,
    Factor,
    copied,
    covariance,
    eliminate,
    solve,
    times,
)
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import add_multiple, inverse, matrix_product, sum_of_logs


@kernel
def as_matrix(precision: Blocks, order: Array) -> Array:
    """The lower triangle."""
    panel, core = precision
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


@kernel
def inverted(precision: Blocks, order: Array) -> tuple[Factor, Array]:
    """The factor over all coefficients, and the diagonal of the inverse."""
    _, q, levels = precision.panel.shape
    size = len(precision.core)
    elimination = eliminate(copied(precision, size))
    core, pivots = inverse(elimination.schur, size)
    factor = Factor(elimination.panel, core, elimination.log_det + sum_of_logs(pivots))
    panel = covariance(factor).panel
    variances = np.empty(len(order))
    for a in range(q):
        for j in range(levels):
            variances[order[a * levels + j]] = panel[a, a, j]
    for c in range(size):
        variances[order[q * levels + c]] = core[c, c]
    return factor, variances


@routine
def _taken(columns: Array, k: int, order: Array) -> Array:
    vector = np.empty(len(order))
    for i in range(len(order)):
        vector[i] = columns[order[i], k]
    return vector


@routine
def _put(columns: Array, k: int, order: Array, vector: Array) -> None:
    for i in range(len(order)):
        columns[order[i], k] = vector[i]


@kernel
def solved(factor: Factor, order: Array, columns: Array) -> Array:
    """Overwrite the columns with the inverse times them, and return them."""
    for k in range(columns.shape[1]):
        _put(columns, k, order, solve(factor, _taken(columns, k, order)))
    return columns


@kernel
def multiplied(precision: Blocks, order: Array, columns: Array) -> Array:
    """Overwrite the columns with the precision times them, and return them."""
    for k in range(columns.shape[1]):
        _put(columns, k, order, times(precision, _taken(columns, k, order)))
    return columns


@kernel
def covariance_among(factor: Factor, places: Array) -> Array:
    """The inverse's block at these places among the blocks' own coefficients.

    It is U S⁻¹ Uᵀ plus A⁻¹, where U has -Rᵀ above the identity.
    """
    _, q, levels = factor.panel.shape
    first = q * levels
    loadings = np.zeros((len(factor.core), len(places)))
    for i, place in enumerate(places):
        if place >= first:
            loadings[place - first, i] = 1.0
        else:
            for c in range(len(factor.core)):
                loadings[c, i] = -factor.panel[q + c, place // levels, place % levels]
    halfway = matrix_product(factor.core, loadings)
    out = np.zeros((len(places), len(places)))
    rows = np.empty(first, np.int64)
    rows.fill(-1)
    for i, place in enumerate(places):
        for c in range(len(factor.core)):
            if loadings[c, i]:
                add_multiple(out[i], loadings[c, i], halfway[c])
        if place < first:
            rows[place] = i
    for level in range(levels):
        for a in range(q):
            for b in range(q):
                i = rows[a * levels + level]
                j = rows[b * levels + level]
                if i >= 0 and j >= 0:
                    out[i, j] += factor.panel[a, b, level]
    return out
