"""A regression on the columns that some row touches. Hashing leaves most of them empty."""

from dataclasses import dataclass, replace

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import MixedBlock, SparseBlock
from fastapprox.design.local import LocalRows
from fastapprox.gaussian.scores import Scored
from fastapprox.gaussian.widened import Widened, narrowed, narrowed_centring
from fastapprox.glm.objective import Regression
from fastapprox.priors.prior import GaussianPrior

_MOST_TOUCHED = 0.8  # with a larger share, leaving out the rest would not pay


@dataclass(frozen=True)
class Touched:
    """The ``whole`` objective, and the ``narrow`` one on the coefficients at ``kept``.

    ``kept`` is None if the two are the same.
    """

    whole: Regression
    narrow: Regression
    kept: Array | None = None

    @classmethod
    def of(cls, objective: Regression) -> "Touched":
        """Leave out the empty columns, if they are many and the prior lets them go."""
        kept = _kept(objective)
        if kept is None or (narrow := _narrowed(objective, kept)) is None:
            return cls(objective, objective)
        return cls(objective, narrow, kept)

    def narrow_point(self, theta: Array) -> Array:
        """The kept coefficients."""
        return theta if self.kept is None else _taken(theta, self.whole.predictors, self.kept)

    def whole_point(self, theta: Array) -> Array:
        """With the prior's mean for the other coefficients."""
        if self.kept is None:
            return theta
        predictors = self.whole.predictors
        whole = self.whole.prior.mean.reshape(predictors, -1).copy()
        whole[:, self.kept] = theta.reshape(predictors, -1)
        return whole.ravel()

    def whole_form(self, form: Scored, prior: GaussianPrior) -> Scored:
        """With the covariance of ``prior``, the whole objective's, for the other coefficients."""
        if self.kept is None:
            return form
        earlier = _earlier_form(self.whole)
        sd = earlier.sd if earlier else prior.sd
        assert sd is not None
        return Widened(form, self.kept, sd)


def _earlier_form(objective: Regression) -> Widened | None:
    source = objective.prior.source
    return source._form if source and isinstance(source._form, Widened) else None


def _taken(theta: Array, predictors: int, kept: Array) -> Array:
    return theta.reshape(predictors, -1)[:, kept].ravel()


def _kept(objective: Regression) -> Array | None:
    """One linear predictor's coefficients that these rows or earlier ones touch, if few."""
    rows = objective.rows
    if not (isinstance(rows, LocalRows) and isinstance(rows.block, SparseBlock | MixedBlock)):
        return None
    parts = rows.block.parted()
    touched = np.zeros(rows.p, bool)
    touched[: rows.intercept] = True
    slopes = touched[rows.intercept :]
    slopes[parts.dense_columns] = True
    slopes[parts.sparse.columns[parts.sparse.starts[0] : parts.sparse.starts[-1]]] = True
    if earlier := _earlier_form(objective):
        touched[earlier.kept] = True
    kept = np.flatnonzero(touched)
    return kept if 0 < len(kept) <= _MOST_TOUCHED * rows.p else None


def _narrowed(objective: Regression, kept: Array) -> Regression | None:
    rows = objective.rows
    prior = objective.prior
    predictors = objective.predictors
    assert isinstance(rows, LocalRows)
    if prior.sd is None and not _earlier_form(objective):
        return None
    precision = narrowed(prior.precision, kept)
    terms = objective.terms.narrowed(kept, rows.p)
    if precision is None or terms is None:
        return None
    sd = None if prior.sd is None else prior.sd[kept]
    return Regression(
        replace(objective.likelihood, rows=rows.narrowed(kept)),
        _taken(objective.extent, predictors, kept),
        (),
        narrowed_centring(objective.centring, kept),
        GaussianPrior(_taken(prior.mean, predictors, kept), precision, sd),
        terms=terms,
    )
