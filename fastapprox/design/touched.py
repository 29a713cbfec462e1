"""The columns that some row touches. Hashing leaves most of them empty."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block, DenseBlock, SparseBlock
from fastapprox.design.inputs import as_rows
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Pass, Rows
from fastapprox.kernels.ordering import mark_columns
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.touched import fold


@dataclass(frozen=True, eq=False)
class Touched:
    """Some ``columns`` out of ``width``: those with an entry, and one without.

    The empty columns are all alike, so whatever is found for that one holds for the others.

    Attributes
    ----------
    columns : ndarray
        Rising.
    spare : int
        The empty one's position among them.
    width : int
    """

    columns: Array
    spare: int
    width: int

    @classmethod
    def of(cls, marks: Array) -> "Touched":
        """The marked columns, and the first that is not."""
        spare = int(marks.argmin())
        return cls(np.insert(np.flatnonzero(marks), spare, spare), spare, len(marks))

    def __reduce__(self) -> tuple[Any, ...]:
        return Touched, (self.columns, self.spare, self.width)

    @cached
    def sources(self) -> Array:
        """For each of all the columns, the position of the one that stands for it."""
        sources = np.full(self.width, self.spare, np.uint32)
        sources[self.columns] = np.arange(len(self.columns))
        return frozen(sources)

    def within(self, wider: "Touched") -> "Touched":
        """These columns, out of those of ``wider``."""
        return Touched(np.searchsorted(wider.columns, self.columns), self.spare, len(wider.columns))

    def after(self, leading: int) -> "Touched":
        """With so many more in front, as a model's coefficients have its intercept."""
        columns = np.append(np.arange(leading), self.columns + leading)
        return Touched(columns, self.spare + leading, self.width + leading)

    def narrowed(self, values: Array) -> Array:
        """From runs of a value for every column, to runs for these."""
        return values.reshape(-1, self.width)[:, self.columns].ravel()

    def widened(self, values: Array) -> Array:
        """From runs of a value for each of these columns, to runs for all."""
        return values.reshape(-1, len(self.columns)).take(self.sources, 1).ravel()

    def widened_subset(self, positions: Array) -> tuple[Array, Array]:
        """All the columns for which those at ``positions`` stand, and which entry does for each."""
        entries = np.full(len(self.columns), -1)
        entries[positions] = np.arange(len(positions))
        entries = self.widened(entries)
        columns = np.flatnonzero(entries >= 0)
        return columns, entries[columns]

    def narrowed_rows(self, rows: Rows, y: PerRow) -> Rows:
        """These columns of rows that are not centred, and have no entry in any other."""
        if isinstance(rows, LocalRows):
            return LocalRows(as_sparse(rows.block).narrowed(self.columns))
        build = partial(_narrowed_matrix, self.columns)
        return as_rows(rows.rebuilt(build, lambda _, y: len(y), len(self.columns), True, y))

    def widened_block(self, block: Block) -> SparseBlock:
        """Rows of these columns, at the full width."""
        sparse = as_sparse(block)
        columns = frozen(self.columns.astype(np.uint32)[sparse.columns])
        return SparseBlock(sparse.starts, columns, sparse.values, self.width)

    def folded(self, block: SparseBlock) -> SparseBlock:
        """New rows on these columns, with the norm of all their other entries in the spare one.

        The empty columns' coefficients are independent and alike, with mean zero. So each row's
        linear predictor keeps its distribution, though the rows' covariances change.
        """
        starts = np.empty(len(block.starts), np.int64)
        columns = np.empty(block.entries, np.uint32)
        values = np.empty(block.entries)
        fold(*block.arrays, self.sources, self.spare, starts, columns, values)
        used = slice(starts[-1])
        return SparseBlock(
            frozen(starts), frozen(columns[used]), frozen(values[used]), len(self.columns)
        )


@dataclass(frozen=True, eq=False)
class NumberedColumns(Sequence[str]):
    """The names that these columns have in the whole array, spelled out on demand."""

    numbers: Array

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, position: Any) -> Any:
        return f"x{self.numbers[position]}"

    def __contains__(self, name: object) -> bool:
        return str(name).startswith("x") and super().__contains__(name)


def as_sparse(block: Block) -> SparseBlock:
    """The same rows, with every column stored sparse."""
    return block if isinstance(block, SparseBlock) else block.parted().merged()


def _narrowed_matrix(columns: Array, block: Block, first: int, y: Array) -> Any:
    return as_sparse(block).narrowed(columns).matrix()


def _mark(marks: Array, block: Block) -> None:
    if isinstance(block, DenseBlock):
        marks |= block.X.any(0)
    else:
        sparse = as_sparse(block)
        mark_columns(sparse.columns[sparse.starts[0] : sparse.starts[-1]], marks)


def touched_marks(rows: Rows) -> Array:
    """Whether each column has an entry."""
    work = Pass(_mark, partial(np.zeros, rows.d, bool), total_size=rows.d // 8, entries=2**22)
    return rows.scan(work)[0]
