"""Leave-one-out densities from a Gaussian fit, by dividing each row's site out of it."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.assess.loo_dispersion import learned_precision
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Sums
from fastapprox.families.ordinal.objective import OrdinalRegression
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.hierarchy.factorised import Factorised, SiteFit, corrections
from fastapprox.glm.likelihoods.family import linear_predictor, weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.objective import Regression
from fastapprox.results.posterior import Posterior

_MOST_LEVERAGE = 0.9  # beyond this, dividing a site out magnifies the approximation's error
_TOL = 1e-3


class LooTerms(NamedTuple):
    """What leaving each row out gives.

    Attributes
    ----------
    pointwise : per-row values
    within : float
        The in-sample log density.
    decisive : int
        How many rows all but decide their own prediction.
    marks : per-row values or None
        Not zero for those rows.
    misfit : float
        How far the mean is from that of a fit to these rows, in sds.
    has_skewed_levels : bool
        Whether their cavities were corrected.
    informed : float
        Where a dispersion is learned, the rows' summed leverage: the coefficients they decide.
    """

    pointwise: PerRow
    within: float
    decisive: int
    marks: PerRow | None = None
    misfit: float = 0.0
    has_skewed_levels: bool = False
    informed: float = 0.0

    def marking(self, marks: Array) -> "LooTerms":
        """With these as the decisive rows."""
        return self._replace(marks=marks, decisive=int(np.count_nonzero(marks)))


def _scan(
    objective: Regression, likelihood: Likelihood, post: Posterior, q: Gaussian, variances: PerRow
) -> tuple[LooTerms, PerRow]:
    """The terms under each row's cavity, and the leverage and first slope of all its copies."""
    family = likelihood.family
    m = objective.predictors
    method = post.method
    rows = likelihood.rows
    bias, slopes = rows.inward(q._theta, m)
    constants = likelihood.constants
    precision = learned_precision(objective, post, variances)

    def step(total: Sums, block: Block, v: Array, y: Array, offset: Any, *counts: Any) -> Array:
        copies, trials = (np.ones(len(y)) if count is None else count for count in counts)
        part = np.minimum(copies, 1)
        with np.errstate(all="ignore"):  # a row of no weight may overflow
            eta = linear_predictor(block, bias, slopes, offset)
            terms = family.left_out(method, eta, v, y, trials, part)
            without = terms.without
            decisive = terms.leverage > _MOST_LEVERAGE
            if precision:
                gain, decides = precision.correction(eta, v, terms, y, part)
                without = without + gain
                decisive |= decides
            decisive |= ~np.isfinite(without) & (copies > 0)
        constant = constants(y, trials) if constants else 0.0
        total[0] += float(weighted(terms.within - constant, copies).sum())
        total[1] += int(np.count_nonzero(decisive))
        of_all_copies = np.column_stack([terms.leverage, terms.slope])
        of_all_copies *= np.maximum(copies, 1)[:, None]
        block.add_transposed(of_all_copies[:, 1:], total[2])
        return np.column_stack([without - constant, decisive, of_all_copies[:, :2]])

    shape = rows.d + 1, m
    y, _, offset = likelihood.data
    work = Pass(step, lambda: Sums([0.0, 0, np.zeros(shape)]), (4,), cost=4, extra=20 * m * m)
    vectors = variances, y, offset, likelihood.frequencies, likelihood.trials
    (within, decisive, sums), found = rows.scan(work, *vectors)
    # In the model that was fitted, the sites balance the prior at the mean.
    between = objective.centring.seen_from(q._centring)
    prior = objective.prior
    pull = between.gradient_to_user(prior.precision.times(between.from_user(q._theta) - prior.mean))
    pull = pull + rows.outward(sums, m)[:, 0]
    if spiked := objective.terms.spiked:  # whose own sites, which are not kept, balance the rest
        pull[spiked.positions] = 0
    misfit = math.sqrt(abs(pull @ q._form.solve(pull)) / post.dim)
    pointwise = objective.rows.place(found[:, 0])
    return LooTerms(pointwise, within, decisive, found[:, 1], misfit), found[:, 2:]


def _skewed_factors(
    objective: Regression, likelihood: Likelihood, mean: Array, found: PerRow, variances: PerRow
) -> list[Factorised]:
    """Those whose levels are so skewed that a row's Gaussian cavity misstates the others.

    ``found`` is the second result of `_scan`.
    """

    def sites_of(found: Array, variance: Array) -> Array:
        leverage, slope = found.T
        return np.column_stack([leverage / np.where(variance > 0, variance, 1), slope])

    sites = likelihood.rows.map(sites_of, (2,), found, variances)
    fit = SiteFit(likelihood, objective.prior.precision, mean, sites, variances, _TOL)
    return [each.for_leaving_out() for each in corrections(objective, fit)]


def divided_out(objective: Regression, post: Posterior, q: Gaussian) -> LooTerms:
    """Divide each row's site out of ``q``, which is ``post`` or one of the fits that it mixes."""
    likelihood = objective.likelihood
    if q._centring is not objective.centring:
        likelihood = likelihood.centred(q._centring)
    variances = q._form.row_variances(likelihood.rows, objective.predictors)
    terms, found = _scan(objective, likelihood, post, q, variances)
    skewed = []
    if post.method == "ep" and objective.levels and not likelihood.family.quadratic:
        skewed = _skewed_factors(objective, likelihood, q._theta, found, variances)
    if isinstance(objective, OrdinalRegression):  # whose observations each have several rows
        by_observation = objective.left_out(q, post.method, _MOST_LEVERAGE, skewed)
        return LooTerms(*by_observation, None, terms.misfit, bool(skewed))
    pointwise = sum((each.left_out_gains() for each in skewed), terms.pointwise)
    informed = 0.0
    if likelihood.dispersion:
        informed = float(likelihood.rows.sum(lambda found: found[:, 0].sum(), found))
    return terms._replace(pointwise=pointwise, has_skewed_levels=bool(skewed), informed=informed)
