"""The rows from which the default prior judges how the columns correlate."""

import math

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block, DenseBlock
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Rows
from fastapprox.gaussian.factored import MOST_DENSE, Matrix

_LEAST_ROWS = 1024
_ROWS_FOR_A_COLUMN = 8
_MOST_ENTRIES = 2**21
_FREE_PRODUCTS = 2**15  # of sparse entries, which take no longer than the calls around them
_GOLDEN = (math.sqrt(5) - 1) / 2


def _size(rows: Rows, columns: int) -> int:
    """Enough rows to tell the columns apart, if their products cost less than a pass over all."""
    if columns <= MOST_DENSE:
        return _LEAST_ROWS
    in_a_row = max(rows.entries / rows.n, 1)
    affordable = _MOST_ENTRIES / in_a_row
    if rows.sparse:
        affordable = (_FREE_PRODUCTS + rows.entries / 4) / in_a_row**2
    return int(max(2 * MOST_DENSE, min(_ROWS_FOR_A_COLUMN * columns, affordable)))


def _spread_evenly(n: int, size: int) -> Array:
    """A row from each of ``size`` equal runs, at places that match no period in the data."""
    runs = np.arange(size + 1)
    edges = runs * n // size
    return edges[:-1] + (runs[:-1] * _GOLDEN % 1 * np.diff(edges)).astype(np.int64)


def _matrix(block: Block, columns: Array) -> Matrix:
    """These columns: as an array, unless they are many and stored sparse."""
    if isinstance(block, DenseBlock):
        X = block.X if len(columns) == block.shape[1] else block.X.take(columns, 1)
        return X.astype(np.float64, copy=False)
    return block.take(columns) if len(columns) <= MOST_DENSE else block.matrix()[:, columns]


def sample_of(rows: Rows, columns: Array, y: PerRow, weight: PerRow | None) -> tuple[Matrix, Array]:
    """Some rows of these columns, and their weights. The storage does not change which."""
    size = _size(rows, len(columns))
    chosen = _spread_evenly(rows.n, size) if size < rows.n else None

    def pick(first: int, y: Array, weight: Array | None) -> tuple[Array | slice, None]:
        if chosen is None:
            return slice(0, len(y)), None
        start, stop = np.searchsorted(chosen, [first, first + len(y)])
        return chosen[start:stop] - first, None

    def use(sample: LocalRows, _: None, y: Array, weight: Array | None) -> tuple[Matrix, Array]:
        X = _matrix(sample.block, columns)
        if weight is None:
            return X, np.ones(len(y))
        present = np.flatnonzero(weight)
        return X[present], weight[present]

    return rows.on_sample(pick, use, y, weight)
