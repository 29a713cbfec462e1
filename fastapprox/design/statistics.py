"""Weighted means, sds and scales of the columns, from one pass."""

from typing import NamedTuple, Self

import numpy as np

from fastapprox._arguments import MOST_SQUARE, check_size
from fastapprox._cached import cached
from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import NO_PLACES, Block, DenseBlock, MixedBlock, SparseBlock
from fastapprox.design.rows import Pass, Rows
from fastapprox.kernels import columns as kernels
from fastapprox.kernels import statistics as raw
from fastapprox.kernels.link import NOTHING
from fastapprox.kernels.runtime.jit import frozen

_FEWER_COLUMNS = "Hash them to fewer, such as 2**22, or drop those that are empty."


class Survey(NamedTuple):
    """The first column that float64 cannot square, or -1; and how many are constant, and zero."""

    unusable: int
    constant: int
    zero: int


class ColumnStatistics:
    """Statistics over the rows of positive weight, in a table as `kernels.columns` lays it out."""

    def __init__(self, weight: float, table: Array) -> None:
        self.weight = weight
        self.table = table

    @classmethod
    def of_row(cls, values: Array) -> Self:
        """Those of a single row."""
        table = np.zeros((kernels.FIELDS, len(values)))
        table[[kernels.MEAN, kernels.LOW, kernels.HIGH]] = values
        table[kernels.NONZERO] = values != 0
        return cls(1.0, table)

    def take(self, columns: Array) -> "ColumnStatistics":
        """Those of these columns."""
        return ColumnStatistics(self.weight, self.table.take(columns, 1))

    def merged(self, other: "ColumnStatistics") -> "ColumnStatistics":
        """Those of both sets of rows."""
        table = np.empty(self.table.shape)
        kernels.merge(self.table, self.weight, other.table, other.weight, table)
        return ColumnStatistics(self.weight + other.weight, table)

    @property
    def mean(self) -> Array:
        """The weighted mean."""
        return self.table[kernels.MEAN]

    @property
    def squares(self) -> Array:
        """The weighted sum of squares about the mean."""
        return self.table[kernels.SQUARES]

    @property
    def low(self) -> Array:
        """The least value."""
        return self.table[kernels.LOW]

    @property
    def high(self) -> Array:
        """The greatest value."""
        return self.table[kernels.HIGH]

    @property
    def nonzero(self) -> Array:
        """The weight of the rows where it is not zero."""
        return self.table[kernels.NONZERO]

    @property
    def is_two_valued(self) -> Array:
        """Marks the columns that take just two values."""
        return (self.high > self.low) & (self.table[kernels.VARIED] == 0)

    def share_at_high(self, columns: Array) -> Array:
        """Of the weight, in each of these two-valued columns."""
        low = self.low[columns]
        return (self.mean[columns] - low) / (self.high[columns] - low)

    @cached
    def survey(self) -> Survey:
        """What the checks on a model's columns ask."""
        return Survey(*kernels.survey(self.table))

    @property
    def sd(self) -> Array:
        """With ddof 0."""
        return np.sqrt(self.squares / self.weight)

    @cached
    def scale(self) -> Array:
        """A typical step in each column, which for a rare feature is far above its sd."""
        out = np.empty(self.table.shape[1])
        kernels.scales(self.table, self.weight, out)
        return out


class _Tally:
    """The raw sums of a run of blocks, or the statistics of the runs that were merged into it."""

    dense_sums: Array | None = None
    sparse_sums: Array | None = None
    dense_columns = NO_PLACES  # in a mixed block
    done: ColumnStatistics | None = None
    weight = 0.0
    rows = 0
    entries = 0
    sparse = False

    def add(self, block: Block, weights: Array | None) -> None:
        if weights is None:
            weights = NOTHING
            rows = weight = block.shape[0]
            heaviest = 0
        else:
            rows, weight, heaviest = raw.weigh(weights)
        if isinstance(block, MixedBlock):
            self.dense_columns = block.dense_columns
            self._add_dense(block.dense.X, weights, heaviest)
            self._add_sparse(block.sparse, weights)
        elif isinstance(block, DenseBlock):
            self._add_dense(block.X, weights, heaviest)
        else:
            self._add_sparse(block, weights)
        self.entries += block.entries
        self.rows += rows
        self.weight += weight

    def _add_dense(self, X: Array, weights: Array, heaviest: int) -> None:
        if self.dense_sums is None:
            self.dense_sums = np.zeros((raw.FIELDS, X.shape[1]))
        if not self.weight:
            raw.begin(X, heaviest, self.dense_sums)
        raw.dense_statistics(X, weights, self.dense_sums)

    def _add_sparse(self, block: SparseBlock, weights: Array) -> None:
        if self.sparse_sums is None:
            self.sparse_sums = np.zeros((block.width, raw.FIELDS))
            self.sparse = True
        raw.sparse_statistics(block.starts, block.columns, block.values, weights, self.sparse_sums)

    def columns(self) -> ColumnStatistics | None:
        """None if there were no rows."""
        if self.sparse_sums is not None:
            table = np.zeros((kernels.FIELDS, len(self.sparse_sums)))
            kernels.finish_sparse(self.sparse_sums, self.rows, self.weight, table)
        elif self.dense_sums is not None:
            table = np.empty((kernels.FIELDS, self.dense_sums.shape[1]))
        else:
            return self.done
        if self.dense_sums is not None:
            kernels.finish_dense(self.dense_sums, self.weight, self.dense_columns, table)
        self.dense_sums = self.sparse_sums = None
        self.done = ColumnStatistics(self.weight, table)
        return self.done

    def __iadd__(self, other: Self) -> Self:
        mine = self.columns()
        theirs = other.columns()
        self.done = mine.merged(theirs) if mine and theirs else mine or theirs
        self.entries += other.entries
        self.sparse = self.sparse or other.sparse
        return self


def check_width(width: int) -> None:
    """Refuse so many columns that a few values for each would not fit in memory."""
    if width * raw.FIELDS > MOST_SQUARE**2:
        check_size((width, raw.FIELDS), f"X, with {width:,} columns,", _FEWER_COLUMNS)


def column_statistics(rows: Rows, weights: PerRow | None) -> ColumnStatistics:
    """One pass, which also records the storage that it met. Bad values give non-finite results."""
    check_width(rows.d)
    work = Pass(_Tally.add, _Tally, total_size=40 * rows.d, entries=2**22)
    tally = rows.scan(work, weights)[0]
    rows.entries = tally.entries
    rows.sparse = tally.sparse
    return tally.columns()


def product_statistics(rows: Rows, weights: PerRow | None, slopes: Array) -> ColumnStatistics:
    """Those of the blocks times ``slopes``, of shape (d, k), with no copy of all the products."""
    zeros = frozen(np.zeros(slopes.shape[1]))

    def step(tally: _Tally, block: Block, weights: Array | None) -> None:
        tally.add(DenseBlock(frozen(block.times(zeros, slopes)), zeros), weights)

    return rows.scan(Pass(step, _Tally, extra=len(zeros)), weights)[0].columns()
