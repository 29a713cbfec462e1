"""Weighted means, sds and scales of the columns, from one pass."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastapprox._arguments import check_size
from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block, DenseBlock, MixedBlock
from fastapprox.design.rows import Pass, Rows
from fastapprox.kernels import statistics as kernels
from fastapprox.kernels.columns import scales
from fastapprox.kernels.link import NOTHING
from fastapprox.kernels.statistics import FIRST, NONZERO

_FEWER_COLUMNS = "Hash them to fewer, such as 2**22, or drop those that are empty."


@dataclass(frozen=True)
class ColumnStatistics:
    """Statistics over the rows of positive weight; ``squares`` are summed about the mean."""

    weight: Any
    mean: Array
    squares: Array
    low: Array
    high: Array
    varied: Array  # takes three or more values
    nonzero: Array  # weight of the rows where it is not zero

    def merged(self, other: "ColumnStatistics") -> "ColumnStatistics":
        """The statistics of both sets of rows (Chan, Golub and LeVeque's update)."""
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / np.where(weight > 0, weight, 1)
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        varied = self.varied | other.varied
        for value in (self.low, self.high, other.low, other.high):
            varied |= (low < value) & (value < high)
        mean = np.where(share == 1, other.mean + 0 * gap, self.mean + share * gap)
        squares = self.squares + other.squares + gap * (gap * share * self.weight)
        return ColumnStatistics(
            weight, mean, squares, low, high, varied, self.nonzero + other.nonzero
        )

    @property
    def sd(self) -> Array:
        """With ddof 0."""
        return np.sqrt(self.squares / self.weight)

    @property
    def scale(self) -> Array:
        """A typical step in each column, which for a rare feature is far above its sd."""
        out = np.empty(len(self.mean))
        fields = self.mean, self.squares, self.low, self.high, self.varied, self.nonzero
        scales(float(self.weight), *fields, out)
        return out


def _from_sums(sums: Array, weight: Any) -> ColumnStatistics:
    """``weight`` is one number, or one for each column."""
    return ColumnStatistics(weight, *kernels.finish(sums, np.array(weight, ndmin=1)))


@np.errstate(invalid="ignore", over="ignore")
def _from_stored(sums: Array, rows: int, weight: float) -> ColumnStatistics:
    """From the sums of sparse entries. Columns without any, often most, are all zeros."""
    width, used = sums.shape[1], np.flatnonzero((sums[-1] != 0) | (sums[FIRST] != 0))
    sums = np.ascontiguousarray(sums.T[used].T)
    unstored = np.where(sums[-1] < rows, weight - sums[NONZERO], 0.0)
    zeros = _from_sums(np.zeros(sums.shape), np.maximum(unstored, 0))
    fields = vars(_from_sums(sums, sums[NONZERO]).merged(zeros))
    whole = {name: np.zeros(width, values.dtype) for name, values in fields.items()}
    for name, values in fields.items():
        whole[name][used] = values
    if not weight > 0:
        whole["low"][:], whole["high"][:] = np.inf, -np.inf
    return replace(ColumnStatistics(**whole), weight=weight)


class _Tally:
    """A run of blocks' raw sums, and the statistics of the runs merged into it."""

    def __init__(self) -> None:
        self.sums: Array | None = None
        self.done: ColumnStatistics | None = None
        self.beside: tuple[Array, _Tally] | None = None  # a mixed block's dense columns
        self.weight = 0.0
        self.rows = 0
        self.entries = 0
        self.sparse = False

    def add(self, block: Block, weights: Array | None) -> None:
        if isinstance(block, MixedBlock):
            self.beside = self.beside or (block.dense_columns, _Tally())
            self.beside[1].add(block.dense, weights)
            self.entries, block = self.entries + block.dense.entries, block.sparse
        n, d = block.shape
        given = NOTHING if weights is None else weights
        self.entries += block.entries
        if isinstance(block, DenseBlock):
            if self.sums is None:
                self.sums = np.zeros((kernels.FIELDS, d))
            if not self.weight:
                kernels.begin(block.X, 0 if weights is None else int(weights.argmax()), self.sums)
            kernels.dense_statistics(block.X, given, self.sums)
        else:
            if self.sums is None:
                self.sums, self.sparse = np.zeros((d, kernels.FIELDS)).T, True
            kernels.sparse_statistics(*block.arrays, given, self.sums.T)
        self.weight += n if weights is None else float(weights.sum())
        self.rows += n if weights is None else int(np.count_nonzero(weights))

    def columns(self) -> ColumnStatistics | None:
        if self.sums is not None:
            sums, self.sums = self.sums, None
            if self.sparse:
                self.done = _from_stored(sums, self.rows, self.weight)
                if self.beside:
                    columns, tally = self.beside
                    for name, values in vars(tally.columns()).items():
                        if name != "weight":
                            getattr(self.done, name)[columns] = values
            else:
                self.done = _from_sums(sums, self.weight)
        return self.done

    def __iadd__(self, other: Self) -> Self:
        with np.errstate(invalid="ignore", over="ignore"):
            mine, theirs = self.columns(), other.columns()
            self.done = mine.merged(theirs) if mine and theirs else mine or theirs
        self.entries, self.sparse = self.entries + other.entries, self.sparse or other.sparse
        return self


def column_statistics(rows: Rows, weights: PerRow | None) -> ColumnStatistics:
    """One pass, which also records the storage that it met. Bad values give non-finite results."""
    check_size((rows.d, kernels.FIELDS), f"X, with {rows.d:,} columns,", _FEWER_COLUMNS)
    work = Pass(_Tally.add, _Tally, total_size=40 * rows.d, entries=2**22)
    tally = rows.scan(work, weights)[0]
    rows.entries, rows.sparse = tally.entries, tally.sparse
    return tally.columns()
