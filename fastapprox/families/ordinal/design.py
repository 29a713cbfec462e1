"""The design of an ordinal likelihood's factors, which passes read from X a piece at a time.

The columns are the cutpoints', then X's. Above cutpoint k lies the probability σ(xᵀw - c_k), so
that factor has -1 in column k. The factor of a gap has only the two cutpoints around it.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.blocks import Block, DenseBlock, MixedBlock, SparseBlock
from fastapprox.design.inputs import as_rows
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import CACHED, Rows
from fastapprox.families.ordinal.family import ManyClassesFamily, OrdinalFamily
from fastapprox.glm.likelihoods.family import Responses, response_column
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.kernels.families.ordinal import LEAST_GAP
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.shared_rows import fill_dense, fill_sparse

# A gap's row is scaled so that its η is about this. The loss is then exact down to a twentieth of
# the gap's rough size, and the quadrature resolves it however rare the class is.
GAP_ETA = 20 * LEAST_GAP
_HELD = 2**21  # entries, so few that writing them out once beats doing so in every pass


@dataclass(frozen=True, eq=False)
class FactorDesign:
    """The rows of some factors, as a recipe over the user's ``block``; see `kernels.shared_rows`.

    Attributes
    ----------
    block : Block
        Uncentred.
    means : ndarray of shape (d,)
        What is subtracted from X.
    owners, marks : ndarray of shape (factors,)
        Each factor's observation, in order, after -1 for each gap; and its (lower) cutpoint.
    scales : ndarray of shape (cutpoints - 1,)
        What multiplies each gap.
    """

    block: Block
    means: Array
    owners: Array
    marks: Array
    scales: Array

    @property
    def shape(self) -> tuple[int, int]:
        """Factors and columns."""
        return len(self.owners), len(self.scales) + 1 + self.block.shape[1]

    @property
    def entries(self) -> int:
        """About how many values the rows have when written out."""
        count, width = self.shape
        if isinstance(self.block, DenseBlock):
            return count * width
        return count + count * self.block.entries // max(self.block.shape[0], 1)

    @property
    def most_entries(self) -> int:
        """How many values `ready` should be asked for at once, so that they stay in cache."""
        return 2 * CACHED

    def split(self, parts: int) -> list[int]:
        """Row numbers that bound parts of about equal work."""
        return [len(self.owners) * i // parts for i in range(parts + 1)]

    def ready(self, rows: slice | Array) -> Block:
        """These factors' rows, written out."""
        owners = self.owners[rows]
        observed = owners >= 0
        if isinstance(rows, slice):
            first = int(owners[observed.argmax()]) if observed.any() else 0
            block = self.block.ready(slice(first, int(owners.max(initial=-1)) + 1))
            owners = np.where(observed, owners - first, -1)
        else:
            block = self.block.ready(owners[observed])
            owners = np.where(observed, np.cumsum(observed) - 1, -1)
        return replace(self, block=block, owners=owners, marks=self.marks[rows]).whole()

    def whole(self) -> Block:
        """All the rows, in the storage of a ``block`` that is ready for kernels."""
        block = self.block
        own = len(self.scales) + 1
        if isinstance(block, DenseBlock):
            return self._dense(block, self.means, own)
        if isinstance(block, SparseBlock):
            return self._sparse(block, self.means)
        rest = self.means.copy()
        rest[block.dense_columns] = 0
        dense = self._dense(block.dense, self.means[block.dense_columns], 0)
        columns = frozen(block.dense_columns + own)
        return MixedBlock(dense, columns, self._sparse(block.sparse, rest))

    @property
    def _recipe(self) -> tuple[Array, Array, Array]:
        return frozen(self.owners), frozen(self.marks), frozen(self.scales)

    def _dense(self, block: DenseBlock, means: Array, own: int) -> DenseBlock:
        out = np.empty((len(self.owners), own + len(means)))
        fill_dense(block.X, frozen(means), *self._recipe, out)
        return DenseBlock(frozen(out), frozen(np.zeros(out.shape[1])))

    def _sparse(self, block: SparseBlock, means: Array) -> SparseBlock:
        count, width = self.shape
        shifted = np.flatnonzero(means)
        most = 2 * block.entries + count * (1 + len(shifted)) + len(self.scales)
        out = np.empty(count + 1, np.int64), np.empty(most, np.uint32), np.empty(most)
        fill_sparse(block.arrays, (shifted, means[shifted]), *self._recipe, out)
        starts, columns, values = out
        used = slice(starts[-1])
        return SparseBlock(frozen(starts), frozen(columns[used]), frozen(values[used]), width)


class FactorRows(LocalRows):
    """Rows that passes make as they go. Only a form that keeps its rows asks for all at once."""

    def __init__(self, design: FactorDesign) -> None:
        self.pieces = design
        self.n, self.d = design.shape
        self.entries = design.entries
        self.sparse = not isinstance(design.block, DenseBlock)

    @cached
    def block(self) -> Block:
        """All the rows, written out."""
        return self.pieces.ready(slice(0, self.n))

    def centred(self, intercept: bool, centre: Array | None, far: Array | None) -> Self:
        """Itself: the cutpoints stand for the intercept, and the means are already taken off."""
        return self


def at_no_cutpoint(block: Block, means: Array, count: int) -> LocalRows:
    """The rows less the ``means``, after ``count`` columns of zeros."""
    n = block.shape[0]
    marks = np.full(n, -1, np.int32)
    design = FactorDesign(block.ready(slice(0, n)), means, np.arange(n), marks, np.ones(count - 1))
    return LocalRows(design.whole())


@dataclass(frozen=True, eq=False)
class Factors:
    """How observations become factors.

    Attributes
    ----------
    means : ndarray of shape (d,)
        What is subtracted from X.
    weights : ndarray of shape (classes,)
    gaps : ndarray of shape (classes - 2,)
        Roughly, the distance between the cutpoints on each side of each inner class.
    concentration : float
        The power α in the prior on the gaps; see `ManyClassesFamily`.
    """

    means: Array
    weights: Array
    gaps: Array
    concentration: float

    @property
    def count(self) -> int:
        """Number of cutpoints."""
        return len(self.weights) - 1

    def _sides(self, y: Array) -> tuple[Array, Array]:
        """Each factor's observation, and 1 if its cutpoint is the one below the class, else 0."""
        places = np.flatnonzero(np.column_stack([y < self.count, y > 0]))
        return places >> 1, places & 1

    def _gaps_in(self, first: int) -> int:
        """The gaps' factors go with the first block of observations."""
        return 0 if first else len(self.gaps)

    def _size(self, first: int, y: Array, *_: Any) -> int:
        sides = np.count_nonzero(y < self.count) + np.count_nonzero(y > 0)
        return self._gaps_in(first) + int(sides)

    def _design(self, block: Block, first: int, y: Array) -> FactorDesign:
        owners, above = self._sides(y)
        gaps = np.arange(self._gaps_in(first))
        marks = np.concatenate([gaps, y[owners] - above]).astype(np.int32)
        owners = np.concatenate([np.full(len(gaps), -1), owners])
        return FactorDesign(block, self.means, owners, marks, GAP_ETA / self.gaps)

    def _matrix(self, block: Block, first: int, y: Array) -> Any:
        design = self._design(block, first, y)
        return design.ready(slice(0, design.shape[0])).matrix()

    def _vectors(self, _: None, first: int, y: Array, weight: Any, offset: Any) -> Array:
        """For each factor: the kernel's y and its share, the weight and the offset."""
        owners, above = self._sides(y)
        gaps = self._gaps_in(first)
        table = np.zeros((4, gaps + len(owners)))
        table[0, gaps:] = above
        table[2, gaps:] = 1.0 if weight is None else weight[owners]
        if offset is not None:
            table[3, gaps:] = offset[owners]
        if gaps:
            copies = self.weights[1:-1]
            shares = (1 - self.concentration) / np.maximum(copies, 1)
            table[:3, :gaps] = -self.gaps / GAP_ETA, shares, copies
        return table.T

    def _rows(self, rows: Rows, y: Array) -> Rows:
        if isinstance(rows, LocalRows):
            lazy = FactorRows(self._design(rows.block, 0, y))
            return lazy if lazy.entries > _HELD else LocalRows(lazy.block)
        wide = as_rows(rows.rebuilt(self._matrix, self._size, self.count + rows.d, True, y))
        # Which it would else learn in a pass.
        wide.sparse = rows.sparse
        wide.entries = wide.n * (1 + rows.entries // rows.n)
        return wide

    def likelihood(self, observed: Likelihood, constant: float) -> Likelihood:
        """That of the gaps' factors and then the observations', whose rows must not be centred."""
        rows = self._rows(observed.rows, observed.data.y)
        table = observed.rows.rebuilt(self._vectors, self._size, 4, False, *observed.data)
        many = self.concentration < 1
        y = rows.place(table[:, :2] if many else table[:, 0])
        weight = rows.place(table[:, 2])
        offset = None if observed.data.offset is None else rows.place(table[:, 3])
        # A gap's copies go whole, like a row's trials. As EP's separate sites they would each see
        # the others as Gaussian, and leave the sds of cutpoints beside small classes too small.
        trials = rows.place(rows.map(_trials, (), y, weight))
        return Likelihood(
            rows,
            ManyClassesFamily() if many else OrdinalFamily(),
            Responses(y, weight, offset),
            2 * self.weights.sum() - self.weights[[0, -1]].sum(),
            np.array([0.5]),
            constant,
            rows.place(weight / trials),
            trials,
        )


def _trials(y: Array, weight: Array) -> Array:
    return np.where(response_column(y) < 0, np.maximum(weight, 1), 1.0)
