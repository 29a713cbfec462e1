"""The coordinates in which a mean field is independent, and the design as seen in them.

They lie along the principal axes, where little correlation is left to ignore. But sparse rows fill
in when they are rotated, so large or very sparse ones keep their columns.
"""

from dataclasses import dataclass

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block, DenseBlock
from fastapprox.design.curvature import Curvature
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Pass, Rows
from fastapprox.design.squares import add_transposed_squares, squares_times, transposed_squares
from fastapprox.gaussian.kronecker import Axes, Kronecker
from fastapprox.gaussian.scores import Scored, Scores
from fastapprox.glm.mean_field.costs import rotates
from fastapprox.glm.objective import Regression
from fastapprox.kernels import linalg
from fastapprox.kernels.runtime.jit import frozen

_BLOCK_ROWS = 512  # with fewer, adding a block's sums would rival the product that makes them
_TYPICAL_CURVATURE = 0.5  # of a row, summed over the classes
_FLAT_UNIT = 10.0


class Piece:
    """A block of rows. Coordinates have the shape (p, k), and the rows' values (n, k)."""

    def __init__(self, rows: LocalRows) -> None:
        self._rows = rows

    @cached
    def _squared(self) -> Block:
        return self._rows.block.squared()

    def times(self, U: Array) -> Array:
        """Z U."""
        return self._rows.block.times(*self._rows.inward(U))

    def transposed(self, factors: Array) -> Array:
        """Zᵀ factors."""
        sums = np.zeros((self._rows.d + 1, factors.shape[1]))
        self._rows.block.add_transposed(factors, sums)
        return self._rows.outward(sums)

    def squares_times(self, V: Array) -> Array:
        """Z² V, where the square is that of each entry."""
        return squares_times(self._rows, V)(self._rows.block, self._squared)

    def fourth_powers_times(self, V: Array) -> Array:
        """Z⁴ V, with sparse columns left uncentred, which changes little where they are rare."""
        uncentred = LocalRows(self._squared, self._rows.intercept)
        return squares_times(uncentred, V)(uncentred.block)

    def squares_transposed(self, factors: Array) -> Array:
        """Z²ᵀ factors."""
        sums = np.zeros((2, self._rows.d + 1, factors.shape[1]))
        shifted = self._rows.shift is not None
        add_transposed_squares(self._rows.block, self._squared, shifted, factors, sums)
        return transposed_squares(self._rows, sums)


class _Rotated(Piece):
    """Rows that are held rotated. Their columns are orthogonal, so even in float32 none cancel."""

    def __init__(self, rotated: Array) -> None:
        self._rotated = rotated

    @cached
    def _squares(self) -> Array:
        return np.square(self._rotated, dtype=np.float32)

    def times(self, U: Array) -> Array:
        return self._rotated @ U.astype(self._rotated.dtype)

    def transposed(self, factors: Array) -> Array:
        return self._rotated.T @ factors.astype(self._rotated.dtype, copy=False)

    def squares_times(self, V: Array) -> Array:
        return self._squares @ V.astype(np.float32)

    def squares_transposed(self, factors: Array) -> Array:
        return self._squares.T @ factors.astype(np.float32, copy=False)


class _Streamed(_Rotated):
    """Rows that are too many to copy. They are rotated anew, and only for their squares."""

    def __init__(self, rows: LocalRows, axes: Array) -> None:
        self._plain = Piece(rows)
        self._axes = axes

    @cached
    def _squares(self) -> Array:
        return np.square(_flushed(self._plain.times(self._axes), np.float32))

    def times(self, U: Array) -> Array:
        return self._plain.times(self._axes @ U)

    def transposed(self, factors: Array) -> Array:
        return self._axes.T @ self._plain.transposed(factors)


def _flushed(rotated: Array, dtype: type) -> Array:
    """Less the rounding error on axes that no row has, whose squares are subnormal in float32."""
    flushed: Array = rotated.astype(dtype)
    flushed[np.abs(flushed) < 1e-9] = 0
    return flushed


@dataclass(frozen=True)
class Reader:
    """Makes a `Piece` of each block. It holds no rows, so it is cheap to send to workers."""

    intercept: bool
    shift: Array | None = None
    axes: Array | None = None
    rotated: bool = False

    def __call__(self, block: Block) -> Piece:
        """The block in the mean field's coordinates."""
        if self.rotated:
            return _Rotated(block.matrix())
        rows = LocalRows(block, self.intercept, self.shift)
        return Piece(rows) if self.axes is None else _Streamed(rows, self.axes)


@dataclass(frozen=True)
class Coordinates:
    """The ``rows`` to pass over, how to ``read`` them, and the ``axes`` if there are any."""

    rows: Rows
    read: Reader
    axes: Axes | None = None

    @classmethod
    def of(cls, objective: Regression) -> "Coordinates":
        """Those that suit the objective's rows."""
        rows = objective.rows
        if not rotates(objective):
            return cls(rows, Reader(rows.intercept, rows.shift))
        axes = _principal_axes(objective)
        if not isinstance(rows, LocalRows) or _is_mapped(objective.observations.rows):
            return cls(rows, Reader(rows.intercept, rows.shift, axes.matrix), axes)
        # Normal noise may be far smaller than float32 resolves in y.
        dtype = np.float64 if objective.likelihood.family.quadratic else np.float32
        return cls(_rotate(rows, axes.matrix, dtype), Reader(False, rotated=True), axes)

    def scan(self, work: Pass, classes: int, *vectors: PerRow | None) -> tuple[Array, PerRow]:
        """Make a pass whose blocks are large beside its sums."""
        size = self.rows.p * classes
        sized = Pass(
            work.step,
            work.zero,
            work.per_row,
            cost=work.cost * (1 + classes / 8),
            total_size=size,
            entries=max(2**21, 8 * size) if self.rows.sparse else work.entries,
            least_rows=_BLOCK_ROWS,
            extra=classes,
        )
        return self.rows.scan(sized, *vectors)

    def to_coefficients(self, U: Array) -> Array:
        """A point or a move, as coefficients."""
        return self.axes.to_coefficients(U) if self.axes else U

    def from_coefficients(self, V: Array) -> Array:
        """The inverse of `to_coefficients`."""
        return self.axes.from_coefficients(V) if self.axes else V

    def gradient_from_coefficients(self, V: Array) -> Array:
        """A gradient in the coefficients, as one in these coordinates."""
        return self.axes.gradient_from_coefficients(V) if self.axes else V

    def form(self, scores: Scores) -> Scored:
        """The coefficients' covariance."""
        return Kronecker(self.axes, scores) if self.axes else scores


def _is_mapped(rows: Rows) -> bool:
    return isinstance(rows, LocalRows) and isinstance(rows.block.matrix(), np.memmap)


def _units(objective: Regression) -> Array:
    """The sds of the prior that began the chain of updates, as far as they are known."""
    prior = objective.prior
    if prior.source and isinstance(prior.source._form, Kronecker):
        return prior.source._form.axes.units
    sd = prior.sd
    if sd is None:
        sd = prior.precision.precision_diagonal()[: objective.rows.p] ** -0.5
    return np.where(sd < np.inf, sd, _FLAT_UNIT)


def _principal_axes(objective: Regression) -> Axes:
    """The axes on which the stated prior and the data, pooled over classes, are both diagonal.

    An earlier posterior is the same prior plus earlier data, so it joins the new rows.
    """
    gram = Curvature(objective.rows, objective.likelihood.row_weights()).matrix()
    pooled = _TYPICAL_CURVATURE * linalg.mirror(gram)
    pooled += objective.prior.precision.pooled(objective.predictors)
    units = _units(objective)
    return Axes(units, np.linalg.eigh(pooled * units * units[:, None])[1])


def _rotate(rows: LocalRows, axes: Array, dtype: type) -> LocalRows:
    rotated: Array = np.empty((rows.n, rows.p), dtype)
    bias, slopes = rows.inward(axes)

    def step(_: None, block: Block, out: Array) -> None:
        out[:] = _flushed(block.times(bias, slopes), dtype)

    rows.scan(Pass(step, cost=rows.p / 8, least_rows=_BLOCK_ROWS), rotated)
    return LocalRows(DenseBlock(frozen(rotated), frozen(np.zeros(rows.p))))
