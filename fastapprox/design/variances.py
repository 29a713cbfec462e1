"""Passes that give each row's zᵀ Σ z, for the ways in which Σ can be held.

With several linear predictors the result is a matrix for each row, of shape (n, m, m).
"""

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import TILED_COLUMNS, Block, DenseBlock
from fastapprox.design.rows import CACHED, Pass, Rows
from fastapprox.design.squares import squares_times
from fastapprox.kernels import gram, linalg, sparse
from fastapprox.kernels.runtime.jit import frozen


def _shape(predictors: int) -> tuple[int, ...]:
    return () if predictors == 1 else (predictors, predictors)


def by_factor(rows: Rows, factor: Array, predictors: int) -> Pass:
    """For Σ = factor factorᵀ."""
    bias, slopes = rows.inward(factor, predictors)

    def step(_: None, block: Block) -> Array:
        products = block.times(bias, slopes)
        if predictors == 1:
            return np.einsum("ij,ij->i", products, products)
        stacked = products.reshape(len(products), predictors, -1)
        return stacked @ stacked.transpose(0, 2, 1)

    k = len(bias)
    return Pass(step, per_row=_shape(predictors), cost=1 + k / 8, least_rows=32, extra=k)


def by_paired_draws(rows: Rows, draws: Array, partners: Array, diagonal: Array) -> Pass:
    """An estimate, from draws x with E[x xᵀ] = Σ and partners u with E[x uᵀ] = diag(``diagonal``).

    Both are columns over the root of their number. For a row z, the mean of (z·x)(z·u) has a known
    expectation, so it is a control variate for that of (z·x)². On the log scale, which keeps the
    result positive, the best coefficient is 2 r² / (1 + r²), where r is their correlation.
    """
    of_draws = rows.inward(draws)
    of_partners = rows.inward(partners)
    expectation = squares_times(rows, diagonal[:, None])

    def step(_: None, block: Block) -> Array:
        x = block.times(*of_draws)
        u = block.times(*of_partners)
        variance = np.vecdot(x, x)
        control = abs(np.vecdot(x, u))
        with np.errstate(all="ignore"):  # a row of zeros has no correlation
            r_squared = control / variance * control / np.vecdot(u, u)
            factor = (expectation(block)[:, 0] / control) ** (2 * r_squared / (1 + r_squared))
        return np.where(control > 0, variance * factor, variance)

    k = 2 * draws.shape[1]
    return Pass(step, per_row=(), cost=4 + k / 8, least_rows=32, extra=k)


def by_triangle(rows: Rows, root: Array, lower: bool) -> Pass:
    """For Σ = root rootᵀ with a triangular root, and one predictor."""
    skip = int(not rows.intercept)
    shift = rows.shift

    if not rows.sparse and shift is None and rows.d <= TILED_COLUMNS:
        laid_out = gram.padded_root(root, rows.d)

        def fused(_: None, block: DenseBlock) -> Array:
            return gram.variances(block.X, block.centre, laid_out, lower)

        return Pass(fused, per_row=(), cost=1 + rows.d / 20, entries=8 * CACHED)

    def step(_: None, block: Block) -> Array:
        design = block.design()
        if shift is not None:
            design[:, 1:] -= shift
        products = linalg.triangular_times(root.T, not lower, design[:, skip:].T)
        return np.einsum("ij,ij->j", products, products)

    extra = rows.d * (2 if rows.sparse else 1)
    return Pass(step, per_row=(), cost=1 + rows.d / 20, least_rows=256, extra=extra)


def by_matrix(rows: Rows, matrix: Array, first_column: Array, first: float) -> Pass:
    """For sparse rows, whose work then follows the pairs of non-zeros.

    ``matrix`` is Σ's lower triangle. The blocks' own intercept has variance ``first`` and
    covariance ``first_column`` with the slopes.
    """
    edge = np.concatenate([[first], first_column])
    skip = int(rows.intercept)

    def step(_: None, block: Block) -> Array:
        parts = block.parted()
        out = np.empty(block.shape[0])
        sparse.quadratic_forms(*parts.sparse.arrays, edge, frozen(matrix), out)
        if len(parts.dense_columns):
            X = parts.dense.X
            own = parts.dense_columns + skip
            across = np.where(own > np.arange(len(matrix))[:, None], matrix[own].T, matrix[:, own])
            products = 2 * parts.sparse.times(edge[parts.dense_columns + 1], across[skip:].copy())
            out += np.einsum("ij,ij->i", X, products + X @ across[own])
        return np.maximum(out, 0)

    return Pass(step, per_row=(), cost=rows.gram_cost)


def by_diagonal(rows: Rows, variances: Array, predictors: int) -> Pass:
    """For a diagonal Σ."""
    multiply = squares_times(rows, variances.reshape(predictors, rows.p).T)

    def step(_: None, block: Block) -> Array:
        out = multiply(block)
        return out[:, 0] if predictors == 1 else out[:, :, None] * np.eye(predictors)

    return Pass(step, per_row=_shape(predictors), cost=3)
