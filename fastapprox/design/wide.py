"""Sums over columns, for data with more columns than rows.

Each takes a weight for each of X's columns, and leaves the intercept out.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block, DenseBlock, read_block
from fastapprox.design.curvature import Curvature
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Rows
from fastapprox.kernels import linalg, sparse
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import checkpoint, run, thread_count

_WORTH_SINGLE = 1e9  # multiply-adds


def _over_panels(
    block: DenseBlock, use: Callable[..., None], zero: Callable[[], Any], least: int
) -> list[Any]:
    """Call ``use(total, columns, centred panel)`` for runs of columns; a total for each thread."""
    n, d = block.shape
    panels = linalg.tiles(d, step=max(least, 2**17 // max(n, 1)))
    lanes = min(thread_count(), len(panels), 2 + 2**27 // (n * n + 1))

    def lane(index: int) -> Any:
        total = zero()
        for columns in panels[index::lanes]:
            checkpoint()
            use(
                total, columns, np.subtract(block.X[:, columns], block.centre[columns], dtype=float)
            )
        return total

    return run(lane, range(lanes))


def _plain(rows: LocalRows, slopes: Array) -> Array:
    """Sparse rows, with their shift not subtracted, times one vector."""
    return rows.block.times(np.zeros(1), slopes[:, None])[:, 0]


def _by_column(block: Block, weights: Array | None = None) -> Any:
    matrix: Any = block.matrix()
    return read_block((matrix if weights is None else matrix * weights).T.tocsr())


def _centred(rows: LocalRows) -> Array:
    """The rows' centred columns, as an array after a column of ones."""
    design = rows.block.ready(slice(0, rows.n)).design()
    if rows.shift is not None:
        design[:, 1:] -= rows.shift
    return design


def stacked(first: LocalRows, second: LocalRows) -> LocalRows:
    """Two sets of rows with one centre, one after the other."""
    if first.sparse and second.sparse:
        from scipy.sparse import vstack

        matrix = vstack([first.block.matrix(), second.block.matrix()])
        return LocalRows(read_block(matrix), first.intercept, first.shift)
    matrix = np.vstack([_centred(first)[:, 1:], _centred(second)[:, 1:]])
    return LocalRows(read_block(matrix), first.intercept)


def row_products(rows: LocalRows, weights: Array) -> Array:
    """The lower triangle of X diag(weights) Xᵀ, for centred X."""
    if isinstance(rows.block, DenseBlock):
        roots = np.sqrt(weights)

        def add(total: Array, columns: slice, panel: Array) -> None:
            panel *= roots[columns]
            linalg.add_square(panel.T, total)

        total, *others = _over_panels(rows.block, add, lambda: np.zeros((rows.n, rows.n)), 2048)
        for other in others:
            total += other
        return total
    products = Curvature(LocalRows(_by_column(rows.block)), weights).matrix()
    if rows.shift is not None:
        half = _plain(rows, weights * rows.shift) - weights @ rows.shift**2 / 2
        products -= half
        products -= half[:, None]
    return products


def cross_products(rows: LocalRows, others: Rows, weights: Array) -> Callable[[Block], Array]:
    """X diag(weights) Yᵀ for any block Y of the ``others``, which have the same centre."""
    intercept = others.intercept
    shift = others.shift

    def dense(block: Block) -> Array:
        design = _centred(LocalRows(block, intercept, shift))
        design *= np.concatenate([[0], weights])
        return rows.times(design[:, not rows.intercept :].T)

    if not (rows.sparse and others.sparse):
        return dense
    columns = _by_column(rows.block, weights)
    pulled = np.zeros(rows.d) if rows.shift is None else weights * rows.shift
    own = _plain(rows, pulled) - (0 if rows.shift is None else pulled @ rows.shift)

    def scattered(block: Block) -> Array:
        products = np.zeros((block.shape[0], rows.n))
        sparse.add_product(*block.parted().merged().arrays, *columns.arrays, products)
        products -= block.times(np.zeros(1), pulled[:, None])
        return (products - own).T

    return scattered


def _dense_column_forms(block: DenseBlock, matrix: Array, weights: Array) -> Array:
    n, d = block.shape
    half = np.tril(matrix)
    half[np.diag_indices(n)] /= 2
    out = np.empty(d)
    norm = max(np.abs(matrix).sum(1).max(), 1e-300)
    single = (half / norm).astype(np.float32) if n * n * d > _WORTH_SINGLE else None

    def forms(half: Array, panel: Array) -> Array:
        products = linalg.triangular_times(half, True, panel, 64 if n < 2048 else 256)
        return 2 * np.einsum("ij,ij->j", panel, products)

    def fill(_: None, columns: slice, panel: Array) -> None:
        squares = np.einsum("ij,ij->j", panel, panel) + 1e-300
        if single is not None and (weights[columns] * norm * squares).max() < 0.5:
            panel *= squares**-0.5  # so that nothing leaves float32's range
            out[columns] = norm * squares * forms(single, panel.astype(np.float32))
        else:
            out[columns] = forms(half, panel)

    _over_panels(block, fill, lambda: None, 512)
    return out


def column_forms(rows: LocalRows, matrix: Array, weights: Array) -> Array:
    """xᵀ A x for each centred column x, for a symmetric n x n matrix A.

    Times its weight, each is to be added to 1. Where a bound shows it to be the lesser part of that
    sum, it is found in float32, which keeps seven of the sum's digits.
    """
    if isinstance(rows.block, DenseBlock):
        return _dense_column_forms(rows.block, matrix, weights)
    out = np.empty(rows.d)
    columns = _by_column(rows.block)
    for part in linalg.tiles(rows.d, step=max(1, rows.d * 2**12 // (rows.entries + 1))):
        block = columns.ready(part)
        sparse.quadratic_forms(*block.arrays, np.zeros(rows.n + 1), frozen(matrix), out[part])
    if rows.shift is not None:
        sums = matrix.sum(1)
        crossed = columns.times(np.zeros(1), sums[:, None])[:, 0]
        out += rows.shift * (rows.shift * sums.sum() - 2 * crossed)
    return out
