"""A covariance on the columns that some row touches, beside the prior's on all the others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block, SparseBlock
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Pass, Rows
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.exchangeable import Exchangeable
from fastapprox.gaussian.form import Form, Precision
from fastapprox.gaussian.recentred import Recentred
from fastapprox.gaussian.scores import Scored, Scores
from fastapprox.kernels.runtime.jit import frozen


@dataclass(frozen=True, eq=False)
class Widened(Scored):
    """``inner`` on some coefficients of each linear predictor; the others are independent of all.

    Attributes
    ----------
    inner : Scored
    kept : ndarray
        The rising positions of those coefficients, in one linear predictor.
    sd : ndarray of shape (p,)
        The others' sds, with their classes exchangeable. Its entries at ``kept`` are not used.
    """

    inner: Scored
    kept: Array
    sd: Array

    def __post_init__(self) -> None:
        vars(self).update(name=self.inner.name, remarks=self.inner.remarks)

    @property
    def predictors(self) -> int:
        """Linear predictors for each row."""
        return self.inner.predictors

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self.predictors * len(self.sd)

    @cached_property
    def _places(self) -> Array:
        """Each coefficient's position among the ``kept``, or -1."""
        places = np.full(len(self.sd), -1, np.int32)
        places[self.kept] = np.arange(len(self.kept))
        return places

    @cached_property
    def _others(self) -> Array:
        return np.flatnonzero(self._places < 0)

    @cached_property
    def _shares(self) -> Array:
        """Each class's part in the variance of an independent coefficient."""
        return np.array([0.0, 1.0]) if self.predictors == 1 else np.full(self.predictors + 1, 0.5)

    @cached_property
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

    def _each(self, apply: Callable[[Form, Array], Array], V: Array) -> Array:
        blocks = V.reshape(self.predictors, len(self.sd), *V.shape[1:])
        inner = apply(self.inner, blocks[:, self.kept].reshape(-1, *V.shape[1:]))
        outer = apply(self._outer, blocks[:, self._others].reshape(-1, *V.shape[1:]))
        return self._joined(inner, outer)

    @cached_property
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

    def times(self, V: Array) -> Array:
        """P V."""
        return self._each(lambda form, part: form.times(part), V)

    def solve(self, V: Array) -> Array:
        """Σ V."""
        return self._each(lambda form, part: form.solve(part), V)

    def draw(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero, as columns."""
        return self._joined(self.inner.draw(rng, k), self._outer.draw(rng, k))

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return self._joined(self.inner.noise(rng, k), self._outer.noise(rng, k))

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

    def without_solves(self) -> "Widened":
        """With the inner form's."""
        return replace(self, inner=cast(Scored, self.inner.without_solves()))

    def owned(self) -> "Widened":
        """With its own copy of any rows that it holds."""
        return replace(self, inner=self.inner.owned())

    def blended(self, prior: Precision, keep: float) -> tuple["Widened", Precision]:
        """The form of keep P + (1 - keep) prior, and the prior as far as this form can hold it."""
        own = narrowed(prior, self.kept)
        if own is None:
            raise ValueError(
                "forget cannot return this fit to a first prior whose coefficients correlate. "
                'Fit with covariance="full" or "diagonal".'
            )
        # The other columns still have that very prior.
        return replace(self, inner=self.inner.blended(own, keep)[0]), prior

    def score_pass(self, rows: Rows) -> Pass:
        """The inner pass on the kept columns, plus the other columns' part."""
        skip = int(rows.intercept)
        columns = self.kept[skip:] - skip
        places = self._places[skip:]
        sd = self.sd[skip:]
        empty = SparseBlock(np.zeros(1, np.int64), np.zeros(0, np.uint32), sd[:0], len(columns))
        shift = None if rows.shift is None else rows.shift[columns]
        inner = self.inner.score_pass(LocalRows(empty, rows.intercept, shift))

        def step(total: None, block: Block) -> Array:
            whole = block if isinstance(block, SparseBlock) else block.parted().merged()
            used = slice(whole.starts[0], whole.starts[-1])
            starts = whole.starts - whole.starts[0]
            values = whole.values[used]
            numbers = places[whole.columns[used]]
            known = numbers >= 0
            narrow = SparseBlock(
                frozen(np.append(0, np.cumsum(known))[starts]),
                frozen((numbers[known] - skip).astype(np.uint32)),
                frozen(values[known]),
                len(columns),
            )
            owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))[~known]
            squares = np.square(values * sd[whole.columns[used]])[~known]
            outer = np.bincount(owners, squares, len(starts) - 1)
            return inner.step(total, narrow) + np.outer(outer, self._shares)

        return replace(inner, step=step)


def narrowed_centring(centring: Centring, kept: Array) -> Centring:
    """The centring of the coefficients at ``kept``, which begin with the intercept."""
    if centring.centre is None:
        return centring
    columns = kept[1:] - 1
    return Centring(
        centring.centre[columns], None if centring.far is None else centring.far[columns]
    )


def narrowed(prior: Precision, kept: Array) -> Precision | None:
    """A prior on the coefficients at ``kept``; None unless the others are independent of all."""
    if isinstance(prior, Diagonal | Exchangeable):
        return replace(prior, sd=prior.sd[kept])
    if isinstance(prior, Widened):
        return Widened(prior.inner, np.searchsorted(kept, prior.kept), prior.sd[kept])
    if isinstance(prior, Recentred):
        own: Any = narrowed(prior.form, kept)  # a first prior is no form, but is recentred as one
        return own and Recentred(own, narrowed_centring(prior.centring, kept))
    return None
