"""One artificial row for each level of a factor, in place of the quadratic along its intercepts.

A level with little weight has a skewed likelihood, and its intercept moves far as the group sd, the
dispersion or the rows' weight changes. A quadratic holds for none of that. But the earlier rows'
Hessian H = Σ τ z zᵀ has, in the column of a level's intercept, that level's summed curvature τ̄ and
τ̄ times its mean row z̄. So

    H = Σ τ̄ z̄ z̄ᵀ + (the spread within levels),

and likewise for the gradient. A row z̄, with the weight and the response that give it the level's
slope and curvature, stands for the first part. Under a log link that is exact for any move of the
intercepts. Only the second part stays a quadratic. Nothing is stored: the rows come from the
posterior alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastapprox._later import changed
from fastapprox._types import Array
from fastapprox.design.blocks import Block, MixedBlock, MixedMatrix, read_block
from fastapprox.design.local import LocalRows
from fastapprox.glm.building.batch import Batch
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.likelihoods.pointwise import Pointwise
from fastapprox.glm.objective import Regression
from fastapprox.inference.named_blocks import group_blocks
from fastapprox.inference.pending import PendingRows
from fastapprox.priors.carried import CarriedPrior, Sites
from fastapprox.tabular.groups import GroupTerm

_SHARE = 0.999  # of each level. The rest keeps the quadratic proper under a flat prior.
_LEAST_LEVERAGE = 1e-6  # below which a level's curvature may be rounding in its prior's
_ROUNDING = 1e-12
_MOST_COLUMNS = 256  # in one row, whose pairs all join a sparse pattern
_RANGE = 1e6  # of a response, over or under the expected one
_FAR = 700.0  # a linear predictor whose response is the greatest there is
_MOST_WEIGHT = 100.0  # in one row, over that of all the earlier rows
_MOST_MISMATCH = 0.1  # sds
_STEPS = 10


class LevelRows(NamedTuple):
    """The rows, and the part of the quadratic that they replace."""

    sites: Sites
    y: Array
    weight: Array
    offset: float
    leverage: float

    def before(self, objective: Regression) -> Regression:
        """These rows and then the objective's, whose prior must be a `CarriedPrior`.

        That still counts the earlier rows' weight and constants, so the likelihood does not.
        """
        prior = objective.terms
        assert isinstance(prior, CarriedPrior)
        likelihood = objective.likelihood
        if likelihood.dispersion:
            likelihood = likelihood.with_family(likelihood.dispersed)
        rows = objective.rows
        y, _, offset = likelihood.data
        own = rows.centred(False, None, None)
        X = self._as_given(objective)
        weight = prior.kept * self.weight
        offsets = np.full(len(weight), self.offset) if self.offset else None
        earlier = PendingRows(X, self.y, weight, None, offsets, None, None, None, False, 0.0)
        batch = Batch(own, y, likelihood.frequencies, likelihood.trials, offset)
        batch = batch.after(earlier, (), ())
        batch.rows.sparse = rows.sparse  # which Dask's rows would learn only from a pass
        rows = batch.rows.centred(rows.intercept, objective.centring.centre, objective.centring.far)
        likelihood = changed(
            likelihood,
            rows=rows,
            data=batch.responses(),
            frequencies=batch.frequencies,
            trials=batch.trials,
        )
        rest = replace(prior, rows=rows, replaced=self.sites, tilt=None)
        return replace(objective, likelihood=likelihood, terms=rest)

    def _as_given(self, objective: Regression) -> Block:
        """Not centred, and stored as the objective's rows are."""
        from scipy import sparse

        rows = objective.rows
        X: Any = self.sites.rows.block.matrix()
        if (centre := objective.centring.centre) is not None:
            subtracted = centre if rows.shift is None else centre - rows.shift
            X = X + sparse.csr_array(np.ones((len(self.y), 1))) @ sparse.csr_array(subtracted[None])
        if not (isinstance(rows, LocalRows) and isinstance(rows.source, MixedBlock)):
            return read_block(X)
        columns = rows.source.dense_columns
        dense = X[:, columns].toarray()
        X = X.copy()
        X.data[np.isin(X.indices, columns)] = 0
        X.eliminate_zeros()
        X.sort_indices()
        return read_block(MixedMatrix(dense, columns, X))


def suits_level_rows(objective: Regression) -> bool:
    """Whether each observation is one row with one linear predictor, whose loss is no quadratic."""
    family = objective.observations.family
    is_one_row = objective.observations is objective.likelihood
    return is_one_row and isinstance(family, Pointwise) and not family.quadratic


def level_rows(
    prior: CarriedPrior,
    values: Array,
    likelihood: Likelihood,
    method: str,
    skew: Array,
    offset: float,
    groups: Sequence[GroupTerm],
) -> LevelRows | None:
    """For the factor with the most levels; None if no level has a row.

    ``likelihood`` is the batch's, at the earlier dispersion. ``values``, ``method`` and the
    ``offset`` are the earlier fit's, and ``skew`` leads from its mean to where it took the slopes.
    """
    rows = prior.rows
    blocks = [block for term, block in group_blocks(groups, rows.p) if not term.products[0]]
    blocks.sort(key=len, reverse=True)
    means_of = (_mean_rows(prior, block) for block in blocks)
    if (first := next(filter(None, means_of), None)) is None:
        return None
    intercepts, tau, Z = first

    def design(part: Any) -> LocalRows:
        return LocalRows(read_block(part[:, int(rows.intercept) :]), rows.intercept, rows.shift)

    means = design(Z)
    eta = means.times(prior.posterior.mean + skew)[:, 0] + offset
    form: Any = prior.at(values).precision
    # The rows' slope balances the prior's, both where it was taken and at the mean.
    pull = prior.prior.penalty(prior.posterior.mean)[1][intercepts]
    pull_of_skew = prior.prior.precision.times(skew)[intercepts]
    site = np.array([-pull - pull_of_skew, tau])
    variance = form.row_variances(means)
    levels = _Levels(likelihood.pointwise, method, eta, variance, site)
    with np.errstate(all="ignore"):  # a level whose rows are far in a tail has no match
        y, weight, loss = levels.matched()
    found = np.isfinite(loss) & (weight < _MOST_WEIGHT * prior.weight)
    if not found.any():
        return None
    # From the mode back to the mean, along which the slope is minus the prior's pull.
    loss += means.times(skew)[:, 0] * (pull + pull_of_skew / 2)
    slope = -_SHARE * pull[found]
    sites = Sites(
        design(Z[found]),
        int(intercepts[0]),
        _SHARE * float(loss[found].sum()),
        slope,
        _SHARE * tau[found],
    )
    leverage = float(sites.tau @ variance[found])
    return LevelRows(sites, y[found], _SHARE * weight[found], offset, leverage)


def _mean_rows(prior: CarriedPrior, block: Array) -> tuple[Array, Array, Any] | None:
    """For the levels that have a row: their intercepts' positions, τ̄, and z̄ before `Rows.shift`.

    None if the Hessian ties these levels to each other, as the mean rows of a crossed factor do.
    So a chain stays with its first factor.
    """
    from scipy import sparse

    intercepts = block[:, 0]
    hessian = prior.hessian_rows(intercepts)
    among_levels = hessian[:, intercepts]
    tau = among_levels.diagonal()
    whole = prior.posterior.precision.precision_diagonal()[intercepts]
    if (abs(among_levels).sum(1) - abs(tau) > _LEAST_LEVERAGE * whole).any():
        return None
    informed = tau > _LEAST_LEVERAGE * whole
    Z = sparse.csr_array(sparse.diags_array(1 / tau[informed]) @ hessian[informed])
    Z.data[(abs(Z.data) < _ROUNDING) & (Z.indices >= intercepts[0])] = 0
    Z.eliminate_zeros()
    narrow = np.diff(Z.indptr) <= _MOST_COLUMNS
    if not narrow.any():
        return None
    return intercepts[informed][narrow], tau[informed][narrow], Z[narrow]


class _Levels(NamedTuple):
    """The mean and variance of each mean row's linear predictor, and its level's slope and τ̄."""

    family: Pointwise
    method: str
    eta: Array
    variance: Array
    site: Array

    def matched(self) -> tuple[Array, Array, Array]:
        """Responses and weights with those sites, and the sites' values; NaN where there are none.

        A row's slope and curvature are linear in its response. So it is a sum of two rows, with
        the least response and the greatest, whose weights solve two linear equations. Under EP
        that holds only nearly, and further steps mend the rest.
        """
        typical = self.family.predictive(self.eta, self.variance)
        highest = self.family.response(np.array([_FAR]))
        ends = np.array([typical / _RANGE, np.minimum(typical * _RANGE, highest)])
        low, high = (self._of_unit_weight(y)[1:] for y in ends)
        goal = self.site.copy()
        for _ in range(_STEPS if self.method == "ep" else 1):
            parts = _nonnegative_parts(goal, low, high)
            weight = parts.sum(0)
            y = np.minimum((parts * ends).sum(0) / weight, highest)
            loss, slope, tau = self._quadratic(y, weight)
            goal += self.site - [slope, tau]
        is_matched = abs(slope - self.site[0]) * np.sqrt(self.variance) < _MOST_MISMATCH
        # The evidence's determinant has any curvature that could not be matched.
        loss += (tau - self.site[1]) * self.variance / 2
        return y, weight, np.where(is_matched, loss, np.nan)

    def _of_unit_weight(self, y: Array) -> Array:
        if self.method == "laplace":
            return self.family.terms(self.eta, y)
        return self.family.expected(self.eta, self.variance, y)

    def _quadratic(self, y: Array, weight: Array) -> Array:
        """The method's for each row: its value, slope and curvature at ``eta``."""
        if self.method != "ep":
            loss, slope, tau = weight * self._of_unit_weight(y)
            if self.method != "laplace":
                loss -= tau * self.variance / 2
            return np.array([loss, slope, tau])
        copies = np.maximum(weight, 1)
        slope, tau = self.site / copies
        new = self.family.matched_site(self.eta, self.variance, tau, slope, y, weight / copies)
        loss = (np.log(self.variance / new.spread) - new.gap * slope) / 2 - new.log_integral
        return copies * np.array([loss, new.slope, new.tau])


def _nonnegative_parts(site: Array, low: Array, high: Array) -> Array:
    """The weights with which two rows add up to this slope and curvature; or else to the slope.

    A slope that stayed in the quadratic, with no curvature, would let the evidence grow without
    end in the group sd.
    """
    determinant = low[0] * high[1] - low[1] * high[0]
    of_low = site[0] * high[1] - site[1] * high[0]
    of_high = low[0] * site[1] - low[1] * site[0]
    parts = np.array([of_low, of_high]) / determinant
    alone = np.maximum(site[0] / [low[0], high[0]], 0)
    return np.where(parts.min(0) < 0, alone, parts)
