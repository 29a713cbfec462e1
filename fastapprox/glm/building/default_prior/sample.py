"""The rows from which the default prior judges how the columns correlate."""

import math

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block, DenseBlock
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Rows
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.factored import MOST_DENSE, Matrix

_FEW_ROWS = 1024  # up to which all are taken, so that their order cannot matter
_LEAST_ROWS = 4 * MOST_DENSE
_ROWS_WITH_A_FEATURE = 16
_MOST_ENTRIES = 2**21
_QUICK_ENTRIES = 2**17
_FREE_PRODUCTS = 2**15  # of sparse entries, which take no longer than the calls around them
_GOLDEN = (math.sqrt(5) - 1) / 2


def sample_size(rows: Rows, columns: Array, statistics: ColumnStatistics) -> int:
    """Enough rows to see the rarest column, as far as that costs a fraction of a pass."""
    if rows.n <= _FEW_ROWS and len(columns) <= MOST_DENSE:
        return rows.n
    density = statistics.nonzero[columns] / statistics.weight
    wanted = _ROWS_WITH_A_FEATURE / density.min(where=density > 0, initial=1)
    if rows.sparse and len(density) > MOST_DENSE:
        in_a_row = max(rows.entries / rows.n, 1)
        affordable = (_FREE_PRODUCTS + rows.entries / 4) / in_a_row**2
    else:
        # A fit multiplies all the columns in pairs, so with many of them a copy costs little.
        affordable = max(_FEW_ROWS, rows.n / 8, 8 * len(density))
        affordable = min(affordable, _MOST_ENTRIES / len(density))
    return int(max(_LEAST_ROWS, min(wanted, affordable)))


def is_quick_in_full(rows: Rows, columns: Array) -> bool:
    """Whether all the rows of these columns take a few milliseconds at most."""
    return len(columns) <= MOST_DENSE and rows.n * len(columns) <= _QUICK_ENTRIES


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


def sample_of(
    rows: Rows, columns: Array, size: int, y: PerRow, weight: PerRow | None
) -> tuple[Matrix, Array]:
    """Some rows of these columns, and their weights. Dask's chunks do not change which."""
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
        present = weight.nonzero()[0]
        return X[present], weight[present]

    return rows.on_sample(pick, use, y, weight)
