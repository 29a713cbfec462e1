"""The error of Laplace's integral over levels that have several linear predictors or a given sd.

Write a level's effect as u ~ N(μ, Q⁻¹). The exact evidence's gradients in μ and in the log sd are
sums over levels of the scores Q E[u - μ] and E[(u - μ)ᵀ Q (u - μ)] - m. Laplace's have its own
moments in their place. The difference, times the inverse information, is the shift in the
estimates. `kernels.level_error` does the same, faster, for one linear predictor and learned sds.
"""

import numpy as np

from fastapprox._types import Array
from fastapprox.design.variances import by_factor
from fastapprox.glm.diagnosing.skew import skew_gradient
from fastapprox.glm.hierarchy.level_quadrature import (
    Levels,
    error_bound,
    learned_effects,
    level_blocks,
    normalised,
    spherical_radial_rule,
)
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Conditional
from fastapprox.priors.prior import GaussianPrior

_FRAMES = 2


def error_of_scores(
    objective: Regression, likelihood: Likelihood, fit: Conditional, limit: float
) -> float:
    """The largest shift in standard errors. Under ``limit`` the result may be zero."""
    effects = [(effect, False) for effect in objective.terms.given_effects]
    if objective.predictors > 1:
        effects += [(effect, True) for effect in learned_effects(objective)]
    if not effects or objective.prior.sd is None:  # an earlier posterior ties the levels together
        return 0.0
    diagonal = fit.form.precision_diagonal()
    prior = objective.prior_at(fit.values)
    shifts = [
        _largest_shift(Levels.of(likelihood, fit.mean, fit.form, effect), prior, is_learned)
        for effect, is_learned in effects
        if error_bound(objective, diagonal, effect) > limit
    ]
    return max(shifts, default=0.0)


def _leading_skew(levels: Levels) -> Array:
    """Each level's mean to leading order, in its standard coordinates."""
    likelihood = levels.likelihood
    m = likelihood.family.predictors
    variances = by_factor(likelihood.rows, levels.offsets(np.eye(m)), m)
    gradient = skew_gradient(
        likelihood.rows, likelihood.family, levels.mean, variances, likelihood.data
    )
    return -np.einsum("jab,ja->jb", levels.roots, gradient[levels.positions])


def _largest_shift(levels: Levels, prior: GaussianPrior, is_learned: bool) -> float:
    """Among the parts of μ and, if it is learned, the log sd."""
    count, m = levels.positions.shape
    roots = levels.roots
    precisions = level_blocks(prior.precision, levels.positions)
    pulls = prior.penalty(levels.mean)[1][levels.positions]
    # The prior's slope and curvature in each level's standard coordinates.
    slopes = np.einsum("jab,ja->jb", roots, pulls)
    curvatures = roots.mT @ precisions @ roots

    points, weights = spherical_radial_rule(m, _FRAMES)
    products = (points[:, :, None] * points[:, None]).reshape(len(points), -1)
    linear = slopes @ points.T
    quadratic = curvatures.reshape(count, -1) @ products.T
    logs = np.vecdot(points, points) / 2 - levels.losses(points) - linear - quadratic / 2
    exact = normalised(logs, weights)
    first = exact @ points
    second = np.vecdot(exact, quadratic)

    # Laplace's gradient has the mean's leading correction already, from its determinant.
    missed = first - _leading_skew(levels)
    loadings = precisions @ roots
    gaps = np.einsum("jab,jb->a", loadings, missed)
    scores = pulls + np.einsum("jab,jb->ja", loadings, first)
    # Two levels' worth of a normal model's information keeps it regular where the levels are few.
    least = 2 * (precisions - loadings @ loadings.mT).mean(0).diagonal()
    if is_learned:
        traces = np.trace(curvatures, 0, 1, 2)
        gaps = np.append(gaps, (2 * np.vecdot(slopes, missed) + second - traces).sum())
        squares = np.vecdot(pulls, (levels.mean - prior.mean)[levels.positions])
        scores = np.column_stack([scores, squares + 2 * np.vecdot(slopes, first) + second - m])
        least = np.append(least, 4 * np.square(m - traces).mean() / m)
    covariance = np.linalg.pinv(scores.T @ scores + np.diag(least), hermitian=True)
    errors = np.sqrt(covariance.diagonal())
    return float(np.max(abs(covariance @ gaps) / np.where(errors > 0, errors, np.inf)))
