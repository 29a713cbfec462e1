"""Leave-one-out cross-validation of a regression, with no refit for each row."""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from fastapprox._arguments import listing
from fastapprox._errors import quiet
from fastapprox._layout import paragraphs
from fastapprox._types import PerRow
from fastapprox.assess.loo_hyper import (
    count_of_fits,
    dispersion_moves_fit,
    fits_given_values,
    without_row,
)
from fastapprox.assess.loo_of_draws import left_out_of_draws
from fastapprox.assess.loo_refits import by_refits, can_refit
from fastapprox.assess.loo_sites import LooTerms, divided_out
from fastapprox.gaussian.scores import Scored
from fastapprox.glm.diagnosing.doubts import crowded
from fastapprox.glm.diagnosing.overdispersion import overdispersion
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.model import RegressionModel
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Model, as_model, check_pair
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.results.posterior import Posterior
from fastapprox.results.result import Result
from fastapprox.sampling import mcmc

_MOST_MISFIT = 0.5  # sds
_MOST_MISFIT_OF_MIXTURE = 2.0  # which only separated levels pass on real tables
_UNBALANCED = (
    "Unreliable: post was fitted to other data or another model, or else its levels are too skewed "
    "for one Gaussian. Pass its own model, or the result of fa.mcmc."
)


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
        False if the fit did not converge, or a row all but decides its own prediction and could
        not be refitted.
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


def own_rows(model: Model, values: PerRow | None) -> PerRow:
    """Per-row values, less those of any rows that the model took over from its prior."""
    assert model._n_obs is not None
    return None if values is None else values[-model._n_obs :]


def total_and_error(values: PerRow, frequencies: PerRow | None) -> tuple[float, float]:
    """The sum of per-row values over the observations, and its standard error."""
    powers = np.stack([np.ones_like(values), values, values**2])
    count, total, squares = np.asarray(weighted(powers, frequencies).sum(1)).tolist()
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
    objective = cast(RegressionModel, model)._whole()._objective_under(post)
    if isinstance(post, Posterior) and post._form.independent:
        raise ValueError(
            "loo needs each row's variance, which a diagonal posterior gets wrong. Refit with "
            'covariance="full" or "implicit".'
        )
    if isinstance(post, Posterior) and isinstance(post._form, Scored):
        raise ValueError(
            "loo needs each row's variance, which this posterior takes from a mean field. Score "
            'held-out rows by post.log_predictive, or refit with covariance="full" or "implicit".'
        )
    if (post.n_obs, post._predictor.model_name) != (model._n_obs, model._predictor.model_name):
        raise _other_model()
    return objective


def _other_model() -> ValueError:
    return ValueError("post was fitted to other data or another model. Pass its own, or refit.")


def _flatters(objective: Regression, post: Posterior, terms: LooTerms) -> bool:
    """Whether VI's `elpd` for several classes is too high by a tenth of its standard error.

    VI's variances are too small by a share that grows with the rows' leverage, p_loo / n, and so
    p_loo is too. Against refits on real tables, it fell short by about 0.3 p_loo² / n.
    """
    if post.method != "vi" or objective.predictors == 1 or not objective.rows.in_memory:
        return False
    likelihood = objective.likelihood
    elpd, se = total_and_error(terms.pointwise, likelihood.frequencies)
    return 0.3 * (terms.within - elpd) ** 2 / likelihood.total > se / 10


def _is_mixture(objective: Regression) -> bool:
    """Whether a fit averages over the sds of its prior."""
    return any(each.prior is not None for each in objective.terms.hyperparameters)


def _is_unbalanced(objective: Regression, post: Result, terms: LooTerms) -> bool:
    """Whether the rows are far from balancing the prior.

    No one value of an uncertain hyperparameter balances it as their mixture does.
    """
    if objective.likelihood.dispersion and post.hyper.sd[-1] > post.hyper.mean[-1] / 2:
        return False
    return terms.misfit > (_MOST_MISFIT_OF_MIXTURE if _is_mixture(objective) else _MOST_MISFIT)


def _is_foreign(objective: Regression, post: Result, terms: LooTerms) -> bool:
    """Whether ``post`` is not these rows' fit. The site of a decisive row may only be wrong."""
    return not terms.decisive and _is_unbalanced(objective, post, terms)


def _left_out(model: Model, objective: Regression, post: Result) -> LooTerms:
    """For any result of any regression."""
    if not isinstance(post, Posterior):
        return LooTerms(*left_out_of_draws(objective, post))
    terms = divided_out(objective, post, post)
    if _is_foreign(objective, post, terms):
        return terms
    if _flatters(objective, post, terms):
        with quiet():  # the fit has given any doubts about the model
            draws = mcmc(model, start=post, progress=False)
        return LooTerms(*left_out_of_draws(objective, draws)) if draws.converged else terms
    if count := count_of_fits(objective, post, terms):
        terms = _averaged(objective, post, terms, count)
    return _refitted(objective, post, terms)


def _averaged(objective: Regression, post: Posterior, terms: LooTerms, count: int) -> LooTerms:
    """From fits at so many values of the hyperparameters."""
    moves = dispersion_moves_fit(objective, post, terms)
    fits = fits_given_values(objective, post, count, holds_dispersion=not moves)
    logs = [divided_out(given, post, q).pointwise for given, q in fits]
    pointwise, decides = without_row(logs, objective.observations.frequencies)
    terms = terms._replace(pointwise=objective.observations.rows.place(pointwise))
    if terms.marks is None:
        return terms
    # Given its noise sd, a linear model's row divides out exactly, whatever its leverage.
    is_exact = moves and objective.likelihood.family.quadratic
    if is_exact and not can_refit(objective, post, terms.decisive):
        return terms.marking(decides)
    return terms.marking(np.maximum(terms.marks, decides))


def _refitted(objective: Regression, post: Posterior, terms: LooTerms) -> LooTerms:
    """With a fit of its own for each row that all but decides its prediction."""
    if terms.marks is None or not terms.decisive:
        return terms
    if _is_unbalanced(objective, post, terms) or not can_refit(objective, post, terms.decisive):
        return terms
    positions = np.flatnonzero(terms.marks)
    densities = by_refits(objective, post.method, positions)
    found = np.isfinite(densities)
    pointwise = terms.pointwise.copy()
    pointwise[positions[found]] = densities[found]
    marks = terms.marks.copy()
    marks[positions[found]] = 0
    return terms._replace(pointwise=pointwise).marking(marks)


def _decisive_rows(terms: LooTerms, model: Model) -> str:
    """A sentence that names them by their positions in the user's data."""
    marks = own_rows(model, terms.marks)
    if marks is None or not marks.any():
        return f"{terms.decisive:,} rows all but decide their own prediction."
    positions = np.flatnonzero(np.asarray(marks))
    if (kept := getattr(model, "_kept", None)) is not None:
        positions = np.asarray(kept)[positions].astype(np.int64)
    if len(positions) == 1:
        return f"row {positions[0]} all but decides its own prediction."
    return f"rows {listing(positions.tolist())} all but decide their own prediction."


def loo(model: Model, post: Result) -> Loo:
    """Leave-one-out cross-validation, with no refit for each row, and in linear memory.

    A weighted row loses one copy; a row with ``trials`` goes whole. A dispersion and group sds
    are learned without the row. Only the few rows that all but decide their own prediction are
    refitted. For `Softmax` with few rows a coefficient, where VI would flatter the model, it weighs
    the draws of `mcmc`. The result says if Poisson or binomial counts are overdispersed.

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
        terms = _left_out(model, objective, post)
        frequencies = objective.observations.frequencies
        pointwise = terms.pointwise
        if freedom := objective.terms.freedom:  # a prior fitted to y gains a nat for each
            pointwise = pointwise - freedom / objective.observations.count_observations()
        p_loo = terms.within - total_and_error(pointwise, frequencies)[0]
        pointwise = own_rows(model, pointwise)
        elpd, se = total_and_error(pointwise, own_rows(model, frequencies))
        spread = overdispersion(cast(Regression, model._whole()._objective), post.mean)
    doubts = [] if post.converged else ["Unreliable: the fit did not converge."]
    if post.converged and _is_foreign(objective, post, terms):
        if not _is_mixture(objective):
            raise _other_model()
        doubts.append(_UNBALANCED)
    if doubt := crowded(objective):
        doubts.append(f"Unreliable: {doubt}")
    if terms.decisive or not math.isfinite(elpd):
        doubts.append(
            f"Unreliable: {_decisive_rows(terms, model)} Refit without each such row to predict "
            "it, or if there are many, use a narrower prior."
        )
    return Loo(elpd, se, p_loo, pointwise, not doubts, (*doubts, *spread))
