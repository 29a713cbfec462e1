"""The cases in which a fit converges, and yet is known to be off."""

import math
from collections.abc import Iterator

import numpy as np

from fastapprox._arguments import listing
from fastapprox.gaussian.form import units
from fastapprox.glm.diagnosing.level_error import integral_error
from fastapprox.glm.diagnosing.skew import likelihood_of
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings

_ROWS_FOR_AN_SD = 10
_MOST_BIAS = 0.5  # sds
_MOST_DOUBTFUL = 100  # slopes
_MOST_INFLATION = 3.0


def crowded(objective: Regression) -> str | None:
    """A warning, if empirical Bayes has so many sds to set that it fits the noise."""
    count = sum(each.empirical for each in objective.hyperparameters)
    n = objective.rows.n
    # Weights and trials add observations, but no more columns can be told apart than rows.
    if count <= max(3, min(n / 2, max(n, objective.likelihood.total) / _ROWS_FOR_AN_SD)):
        return None
    return (
        f"{count:,} learned sds are too many for {n:,} rows: they fit the noise, so slopes may be "
        "far too large and their sds too small. Use fewer groups, or fa.SpikeSlab with fa.ep."
    )


def _interchangeable(objective: Regression, fit: Fit) -> str | None:
    """A warning, if EP has shared an effect among columns of which one would do.

    The true posterior then has a mode for each. A Gaussian spans them by a strong correlation,
    which shows as variance inflation among the likeliest of the doubtful slopes.
    """
    if fit.inclusion is None:
        return None
    doubtful = np.flatnonzero((fit.inclusion > 0.01) & (fit.inclusion < 0.9))
    at = np.sort(doubtful[np.argsort(-fit.inclusion[doubtful])[:_MOST_DOUBTFUL]])
    if len(at) < 2:
        return None
    covariance = fit.form.solve(units(objective.dim, at))[at]
    sd = np.sqrt(covariance.diagonal())
    inflation = np.linalg.inv(covariance / sd / sd[:, None] + 1e-10 * np.eye(len(at))).diagonal()
    if not (names := [objective.names[j] for j in at[inflation > _MOST_INFLATION].tolist()]):
        return None
    return (
        f"{listing(names)} have near copies among the columns, so their inclusion probabilities "
        "may be far too low, even if one of them is sure to matter. Keep one of each such set."
    )


def _like_noise(objective: Regression, fit: Fit) -> str | None:
    """A warning, if so many of a factor's levels have one row that its variance passes for noise.

    The two log sds then lie along a curved ridge, about 1 / √(2n) thick. With ν repeated rows it is
    1 / √ν long and bends by 1 / ν, and no parabola fits it once that nears its thickness. The full
    form integrates along the ridge, but only if both have a proper prior.
    """
    likelihood = objective.likelihood
    noise = likelihood.dispersion
    if not (objective.levels and noise):
        return None
    if objective.leading_prior.sd is None:  # an update, whose earlier rows count too
        return None
    n = likelihood.total
    fewest_repeats = min(2 * math.sqrt(2 * n), n / 4)
    for term in objective.terms.terms:
        if not (term.is_group_term and (covariance := term.level_covariance)):
            continue
        is_proper = term.hyperparameters[0].prior is not None and noise.prior is not None
        if is_proper and fit.form.name == "full":
            continue
        positions = term.positions.reshape(-1, covariance.effects)
        if n - len(positions) >= fewest_repeats:
            continue
        has_intercept = (objective.extent[positions] == 1).all(0).any()
        if has_intercept:
            name = term.hyperparameters[0].name
            return (
                f"Most levels have one row, so the rows can hardly tell {name} from {noise.name}. "
                "Their intervals, and those of the levels, may be far too narrow. Drop the term, "
                f"give {noise.name}, or use the default priors and the full covariance."
            )
    return None


def _biases_vi(objective: Regression, fit: Fit) -> bool:
    """Whether VI's integral over the levels moves an estimate by over half an sd."""
    likelihood = likelihood_of(objective, fit)
    return integral_error(objective, likelihood, fit, "vi", _MOST_BIAS) > _MOST_BIAS


def doubts_about(objective: Regression, method: str, settings: Settings, fit: Fit) -> Iterator[str]:
    """What the user should be warned of."""
    if doubt := crowded(objective):
        yield doubt
    if doubt := _interchangeable(objective, fit):
        yield doubt
    if doubt := _like_noise(objective, fit):
        yield doubt
    if objective.levels and settings.covariance == "diagonal":
        yield (
            'covariance="diagonal" ignores that group effects correlate with each other and the '
            'intercept, so the group sds can be far too small. Use covariance="auto".'
        )
    elif objective.levels and method == "vi" and _biases_vi(objective, fit):
        yield (
            "fa.vi is biased here, in the group sds and the fixed effects: each level has little "
            "data for so large an sd. Use fa.ep, or fa.mcmc."
        )
