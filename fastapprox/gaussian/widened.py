"""A covariance on the columns that some row touches, beside the prior's on all the others."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, cast

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.blocks import Block, SparseBlock
from fastapprox.design.local import LocalRows
from fastapprox.design.pattern import Entries
from fastapprox.design.rows import Pass, Rows
from fastapprox.design.touched import Touched, as_sparse
from fastapprox.gaussian.block_diagonal import BlockDiagonal
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.coupled import Coupled
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.exchangeable import Exchangeable, coupling
from fastapprox.gaussian.form import Form, Precision, Whitening, units
from fastapprox.gaussian.recentred import Recentred
from fastapprox.gaussian.scores import Scored, Scores
from fastapprox.gaussian.split import Split
from fastapprox.gaussian.subspace import Basis, Subspace
from fastapprox.kernels.runtime.jit import frozen

_Map = Callable[[Array], Array]
_MOST_LISTED = 2000  # coefficients of a dense form, whose entries may begin a sparse one


@dataclass(frozen=True, eq=False)
class Widened(Form):
    """``inner`` on some coefficients of each linear predictor; the others are independent of all.

    Attributes
    ----------
    inner : Form
    kept : ndarray
        The rising positions of those coefficients, in one linear predictor.
    sd : ndarray of shape (p,)
        The others' sds, with their classes exchangeable. Its entries at ``kept`` are not used.
    """

    inner: Form
    kept: Array
    sd: Array

    def __post_init__(self) -> None:
        vars(self).update(name=self.inner.name, remarks=self.inner.remarks)

    @property
    def predictors(self) -> int:
        """Linear predictors for each row."""
        return self.inner.dim // len(self.kept)

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self.predictors * len(self.sd)

    @cached
    def _places(self) -> Array:
        """Each coefficient's position among the ``kept``, or -1."""
        places = np.full(len(self.sd), -1, np.int32)
        places[self.kept] = np.arange(len(self.kept))
        return places

    @cached
    def _others(self) -> Array:
        return np.flatnonzero(self._places < 0)

    @cached
    def _shares(self) -> Array:
        """Each class's part in the variance of an independent coefficient."""
        return np.array([0.0, 1.0]) if self.predictors == 1 else np.full(self.predictors + 1, 0.5)

    @cached
    def _outer(self) -> Scores:
        return Scores(np.outer(self._shares, self.sd[self._others] ** 2))

    def _joined(self, inner: Array, outer: Array, count: int | None = None) -> Array:
        """Values for the two sets as one array, whose first axis has ``count`` runs."""
        count = count or self.predictors
        rest = inner.shape[1:]
        out = np.empty((count, len(self.sd), *rest))
        out[:, self.kept] = inner.reshape(count, len(self.kept), *rest)
        out[:, self._others] = outer.reshape(count, len(self._others), *rest)
        return out.reshape(count * len(self.sd), *rest)

    def _each(self, inner: _Map, outer: _Map, V: Array) -> Array:
        blocks = V.reshape(self.predictors, len(self.sd), *V.shape[1:])
        kept = inner(blocks[:, self.kept].reshape(-1, *V.shape[1:]))
        others = outer(blocks[:, self._others].reshape(-1, *V.shape[1:]))
        return self._joined(kept, others)

    def _everywhere(self, positions: Array) -> Array:
        """These positions, in each linear predictor."""
        return (np.arange(0, self.dim, len(self.sd))[:, None] + positions).ravel()

    @cached
    def log_det(self) -> float:
        """Log det P."""
        return self.inner.log_det + self._outer.log_det

    @property
    def log_det_se(self) -> float:
        """The standard error of `log_det`."""
        return self.inner.log_det_se

    @property
    def row_variance_error(self) -> float:
        """The relative standard error of `row_variances`."""
        return self.inner.row_variance_error

    @property
    def growing_cost(self) -> float:
        """The inner form's."""
        return self.inner.growing_cost

    def times(self, V: Array) -> Array:
        """P V."""
        return self._each(self.inner.times, self._outer.times, V)

    def solve(self, V: Array) -> Array:
        """Σ V."""
        return self._each(self.inner.solve, self._outer.solve, V)

    def draw(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero, as columns."""
        return self._joined(self.inner.draw(rng, k), self._outer.draw(rng, k))

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return self._joined(self.inner.noise(rng, k), self._outer.noise(rng, k))

    def whitening(self) -> Whitening:
        """Each part's."""
        inner = self.inner.whitening()
        outer = self._outer.whitening()
        return Whitening(
            partial(self._each, inner.color, outer.color),
            partial(self._each, inner.color_transpose, outer.color_transpose),
            lambda rng, k: self._joined(inner.draw(rng, k), outer.draw(rng, k)),
        )

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return self._joined(self.inner.variances(), self._outer.variances())

    def summed_variances(self, predictors: int) -> Array:
        """The variance of each coefficient's sum over the linear predictors."""
        inner = self.inner.summed_variances(predictors)
        return self._joined(inner, self._outer.summed_variances(predictors), 1)

    def variances_along(self, direction: Array) -> Array:
        """The variance of each linear predictor at the row ``direction``."""
        outer = np.square(direction * self.sd)[self._others].sum()
        return self.inner.variances_along(direction[self.kept]) + outer

    def sd_se(self) -> Array:
        """The standard error of each sd."""
        return self._joined(self.inner.sd_se(), self._outer.sd_se())

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self._joined(self.inner.precision_diagonal(), self._outer.precision_diagonal())

    def class_precisions(self, predictors: int, axes: Array | None = None) -> Array:
        """The precision of each class's score along each column of ``axes``, with all else held."""
        if axes is not None:
            inner = self.inner.class_precisions(predictors, axes[self.kept])
            return inner + self._outer.class_precisions(predictors, axes[self._others])
        inner = self.inner.class_precisions(predictors).ravel()
        outer = self._outer.class_precisions(predictors).ravel()
        return self._joined(inner, outer, predictors + 1).reshape(predictors + 1, -1)

    def split(self, *shifts: Array | None) -> Split | None:
        """P as sparse entries and a thin factor, in coordinates that ``shifts`` shear."""
        given = [shift for shift in shifts if shift is not None]
        columns = self.kept[1:] - 1
        inner = _split(self.inner, [shift[columns] for shift in given])
        if inner is None:
            return None
        kept = self._everywhere(self.kept)
        others = self._everywhere(self._others)
        outer = Exchangeable(self.sd[self._others], self.predictors).sparse()
        entries = Entries(
            np.append(kept[inner.entries.i], others[outer.i]),
            np.append(kept[inner.entries.j], others[outer.j]),
            np.append(inner.entries.values, outer.values),
        )
        thin, outside = (
            self._joined(part, np.zeros((len(others), part.shape[1])))
            for part in (inner.thin, inner.outside)
        )
        split = Split(entries, thin, outside, inner.weights)
        sheared = split.sheared(*(shift * (self._places[1:] < 0) for shift in given))
        return None if len(split.weights) and sheared is not split else sheared

    def without_solves(self) -> Self:
        """With the inner form's."""
        return replace(self, inner=cast(Form, self.inner.without_solves()))

    def owned(self) -> Self:
        """With its own copy of any rows that it holds."""
        return replace(self, inner=self.inner.owned())

    def blended(self, prior: Precision, keep: float) -> tuple[Self, Precision]:
        """The form of keep P + (1 - keep) prior, for the first prior of its chain of updates."""
        # The other columns still have that very prior.
        return replace(self, inner=self.inner.blended(_narrowed(prior, self.kept), keep)[0]), prior

    def variance_pass(self, rows: Rows, predictors: int = 1) -> Pass:
        """zᵀ Σ z for each row."""
        inner = self.inner.variance_pass(self._no_rows(rows), predictors)
        return self._with_others(inner, rows, coupling(predictors).squeeze())

    def _no_rows(self, like: Rows) -> LocalRows:
        """The layout of such rows, on the kept columns."""
        skip = int(like.intercept)
        columns = self.kept[skip:] - skip
        empty = SparseBlock(
            np.zeros(1, np.int64), np.zeros(0, np.uint32), np.zeros(0), len(columns)
        )
        return LocalRows(empty, like.intercept, None if like.shift is None else like.shift[columns])

    def _with_others(self, inner: Pass, rows: Rows, shares: Array) -> Pass:
        """The inner pass on the kept columns, plus ``shares`` of the other columns' variance."""
        skip = int(rows.intercept)
        places = self._places[skip:]
        sd = self.sd[skip:]

        def step(total: None, block: Block) -> Array:
            whole = as_sparse(block)
            used = slice(whole.starts[0], whole.starts[-1])
            starts = whole.starts - whole.starts[0]
            values = whole.values[used]
            numbers = places[whole.columns[used]]
            known = numbers >= 0
            narrow = SparseBlock(
                frozen(np.append(0, np.cumsum(known))[starts]),
                frozen((numbers[known] - skip).astype(np.uint32)),
                frozen(values[known]),
                len(self.kept) - skip,
            )
            owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))[~known]
            squares = np.square(values * sd[whole.columns[used]])[~known]
            outer = np.bincount(owners, squares, len(starts) - 1)
            return inner.step(total, narrow) + np.multiply.outer(outer, shares)

        return replace(inner, step=step)


class WidenedScores(Widened, Scored):
    """Its ``inner`` form keeps the classes' scores independent."""

    inner: Scored

    def score_pass(self, rows: Rows) -> Pass:
        """The work that gives the variance of each row's score for each class."""
        return self._with_others(self.inner.score_pass(self._no_rows(rows)), rows, self._shares)


def beside_prior(inner: Form, kept: Array, sd: Array) -> Widened:
    """The kind of `Widened` that suits ``inner``."""
    return (WidenedScores if isinstance(inner, Scored) else Widened)(inner, kept, sd)


def widened_form(form: Form, touched: Touched, leading: int) -> Form:
    """On all the columns, after ``leading`` intercepts. An update can go on in the same form."""
    if len(touched.columns) == touched.width:
        return form
    coefficients = touched.after(leading)
    if isinstance(form, Diagonal):
        return Diagonal(coefficients.widened(form.sd))
    if isinstance(form, Subspace):
        basis = form.basis
        columns = touched.after(leading - basis.rows.intercept)
        shift = None if basis.rows.shift is None else columns.widened(basis.rows.shift)
        rows = LocalRows(columns.widened_block(basis.rows.block), basis.rows.intercept, shift)
        kept = coefficients.columns[basis.kept]
        return Subspace(
            Basis(rows, coefficients.widened(basis.sd), kept, basis.inverse), form.inner
        )
    spare = coefficients.spare
    precision = form.times(units(form.dim, np.array([spare])))[spare, 0]
    predictors = form.dim // len(coefficients.columns)
    sd = math.sqrt(2 * predictors / (predictors + 1) / precision)  # as under `Exchangeable`
    return beside_prior(form, coefficients.columns, np.broadcast_to(sd, coefficients.width))


def widened_centring(centring: Centring, touched: Touched) -> Centring:
    """That of all the columns."""
    if centring.centre is None:
        return centring
    far = None if centring.far is None else touched.widened(centring.far)
    return replace(centring, centre=touched.widened(centring.centre), far=far)


def _split(form: Form, shifts: list[Array]) -> Split | None:
    """A first batch may have had so few columns that it was dense. Later ones need not be."""
    split = form.split(*shifts)
    if split is not None or form.name != "full" or form.dim > _MOST_LISTED:
        return split
    precision = form.times(np.eye(form.dim))
    for shift in shifts:
        shear = Centring(shift).gradient_to_user
        precision = shear(shear(precision).T)
    i, j = np.tril_indices(form.dim)
    return Split.plain(Entries(i, j, precision[i, j]), np.zeros((form.dim, 0)))


def _narrowed(prior: Precision, kept: Array) -> Precision:
    """A first prior on the coefficients at ``kept``, which include all that correlate."""
    if isinstance(prior, Recentred):
        centring = prior.centring
        assert centring.centre is not None
        count = centring.intercept_count
        own: Any = _narrowed(prior.form, kept)  # a first prior is no form, but is recentred as one
        return Recentred(own, Centring(centring.centre[kept[count:] - count], None, count))
    if isinstance(prior, Coupled):
        return Coupled(_narrowed(prior.one, kept), prior.predictors)
    if isinstance(prior, BlockDiagonal):
        places = (np.searchsorted(kept, at) for at in prior.positions)
        blocks = list(zip(places, prior.parts, strict=True))[:-1]  # the last has all the others
        return BlockDiagonal.beside(blocks, np.sqrt(prior.variances()[kept]))
    assert isinstance(prior, Diagonal | Exchangeable)
    return replace(prior, sd=prior.sd[kept])
