"""Leave-one-out cross-validation of a regression, without refits."""

import math
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from fastapprox._layout import paragraphs
from fastapprox._types import Array, PerRow
from fastapprox.assess.loo_of_draws import left_out_of_draws
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Rows, Sums
from fastapprox.families.ordinal.objective import OrdinalRegression
from fastapprox.glm.diagnosing.doubts import crowded
from fastapprox.glm.diagnosing.overdispersion import overdispersion
from fastapprox.glm.likelihoods.family import linear_predictor, weighted
from fastapprox.glm.model import RegressionModel
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Model, as_model, check_pair
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.results.posterior import Posterior
from fastapprox.results.result import Result

_MOST_LEVERAGE = 0.9  # beyond this, dividing a site out magnifies the approximation's error


@dataclass(frozen=True, eq=False, repr=False)
class Loo:
    """The result of `loo`.

    Attributes
    ----------
    elpd, se : float
        Expected log predictive density, summed over the observations, and its standard error.
    p_loo : float
        Effective number of parameters.
    pointwise : ndarray of shape (n,)
        Each row's term, for one copy of it: ``elpd`` is their sum times the weights. Lazy if
        ``X`` is a Dask array.
    reliable : bool
        False if the fit did not converge, or a row all but decides its own prediction.
    """

    elpd: float
    se: float
    p_loo: float
    pointwise: PerRow
    reliable: bool
    _doubts: tuple[str, ...]

    def __repr__(self) -> str:
        head = f"Leave-one-out: elpd {self.elpd:.1f} ± {self.se:.1f}, p_loo {self.p_loo:.1f}."
        return paragraphs([head, *self._doubts])


def total_and_error(rows: Rows, values: PerRow, frequencies: PerRow | None) -> tuple[float, float]:
    """The sum of per-row values over the observations, and its standard error."""

    def powers(values: Array, frequencies: Array | None) -> Array:
        return weighted(np.stack([np.ones(len(values)), values, values**2]), frequencies).sum(1)

    count, total, squares = rows.sum(powers, values, frequencies).tolist()
    return total, math.sqrt(max(squares - total**2 / count, 0))


def regression_of(model: Model, post: Result) -> Regression:
    """The objective that ``post`` was fitted to, if leave-one-out serves the two."""
    if not isinstance(as_model(model), RegressionModel):
        raise TypeError(
            f"loo serves the regression models, not a {type(model).__name__}. Use log_evidence, "
            "or predict held-out data."
        )
    if not isinstance(post, Result):
        raise TypeError(
            "post must be the result of fa.laplace, fa.vi, fa.ep or fa.mcmc on this model."
        )
    check_pair(model, post, "post", Result)
    objective = cast(RegressionModel, model)._objective_under(post)
    if isinstance(post, Posterior) and post._form.independent:
        raise ValueError(
            "loo needs each row's variance, which a diagonal posterior gets wrong. Refit with "
            'covariance="full" or "implicit".'
        )
    if (post.n_obs, post._predictor.model_name) != (model._n_obs, model._predictor.model_name):
        raise _other_model()
    return objective


def _other_model() -> ValueError:
    return ValueError("post was fitted to other data or another model. Pass its own, or refit.")


def _scan(objective: Regression, post: Posterior) -> tuple[PerRow, float, int, float]:
    """Pointwise terms, in-sample density, rows of high leverage, and the mean's misfit in sds."""
    likelihood, m, centring, method = (
        objective.likelihood,
        objective.predictors,
        post._centring,
        post.method,
    )
    rows = objective.rows
    if centring is not objective.centring:
        rows = rows.centred(rows.intercept, centring.centre, centring.far)
    bias, slopes = rows.inward(post._theta, m)
    family, constants = likelihood.family, likelihood.constants

    def step(total: Sums, block: Block, v: Array, y: Array, offset: Any, *counts: Any) -> Array:
        copies, trials = (np.ones(len(y)) if count is None else count for count in counts)
        part = np.minimum(copies, 1)
        with np.errstate(all="ignore"):  # a row of no weight may overflow
            eta = linear_predictor(block, bias, slopes, offset)
            terms = family.left_out(method, eta, v, y, trials, part)
        constant = constants(y, trials) if constants else 0.0
        total[0] += float(weighted(terms.within - constant, copies).sum())
        total[1] += int(np.count_nonzero(terms.leverage > _MOST_LEVERAGE))
        block.add_transposed(terms.slope * np.maximum(copies, 1)[:, None], total[2])
        return terms.without - constant

    shape, (y, _, offset) = (rows.d + 1, m), likelihood.data
    work = Pass(step, lambda: Sums([0.0, 0, np.zeros(shape)]), (), cost=4, extra=20 * m * m)
    vectors = (
        post._form.row_variances(rows, m),
        y,
        offset,
        likelihood.frequencies,
        likelihood.trials,
    )
    (within, decisive, sums), pointwise = rows.scan(work, *vectors)
    # In the model that was fitted, the sites balance the prior at the mean.
    between, prior = objective.centring.seen_from(centring), objective.prior
    pull = between.gradient_to_user(
        prior.precision.times(between.from_user(post._theta) - prior.mean)
    )
    pull = pull + rows.outward(sums, m)[:, 0]
    if spiked := objective.terms.spiked:  # whose own sites, which are not kept, balance the rest
        pull[spiked.positions] = 0
    return pointwise, within, decisive, math.sqrt(abs(pull @ post._form.solve(pull)) / post.dim)


def _left_out(objective: Regression, post: Any) -> tuple[PerRow, float, int, float]:
    """As `_scan`, for any result of any regression."""
    if not isinstance(post, Posterior):
        return *left_out_of_draws(objective, post._held._points), 0.0
    by_row = _scan(objective, post)
    if isinstance(objective, OrdinalRegression):  # whose observations each have several rows
        return *objective.left_out(post, post.method, _MOST_LEVERAGE), by_row[3]
    return by_row


def loo(model: Model, post: Result) -> Loo:
    """Leave-one-out cross-validation, from one fit and in linear memory.

    A weighted row loses one copy; a row with ``trials`` goes whole. A learned prior or
    dispersion stays as it is. The result says if Poisson or binomial counts are overdispersed.

    Parameters
    ----------
    model : a regression model
    post : Posterior
        A fit to ``model`` with a full or implicit covariance; or the result of `mcmc`, whose
        draws are weighed by Pareto-smoothed importance sampling.

    Returns
    -------
    Loo
        With ``elpd``, ``se``, ``p_loo``, ``pointwise`` and ``reliable``.
    """
    objective = regression_of(model, post)
    with using_threads():
        pointwise, within, decisive, misfit = _left_out(objective, post)
        observed = objective.observations
        elpd, se = total_and_error(observed.rows, pointwise, observed.frequencies)
        spread = overdispersion(objective, post.mean)
    # No one value of a very uncertain dispersion balances the prior as their mixture does.
    vague = objective.likelihood.dispersion and post.hyper.sd[-1] > post.hyper.mean[-1] / 2
    if post.converged and not decisive and not vague and misfit > 0.5:
        raise _other_model()
    doubts = [] if post.converged else ["Unreliable: the fit did not converge."]
    if doubt := crowded(objective):
        doubts.append(f"Unreliable: {doubt}")
    if decisive or not math.isfinite(elpd):
        doubts.append(
            f"Unreliable: {decisive:,} rows all but decide their own prediction. Use a narrower "
            "prior, or cross-validate by refitting."
        )
    return Loo(elpd, se, within - elpd, pointwise, not doubts, (*doubts, *spread))
