"""Which method `fit` applies to a regression, and when no Gaussian will do."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastapprox._types import Array
from fastapprox.design.curvature import site_shape, site_variances
from fastapprox.gaussian.form import units
from fastapprox.glm.diagnosing.laplace_error import laplace_error
from fastapprox.glm.diagnosing.skew import likelihood_of
from fastapprox.glm.mean_field.costs import suits_fit
from fastapprox.glm.mean_field.sites import best_method
from fastapprox.glm.objective import Regression
from fastapprox.inference.accuracy import Accuracy, MeanError
from fastapprox.inference.model import Fit

_MANY_ROWS = 10  # for each coefficient
_WORTH_SAVING = 1e5  # entries
_STEP = 0.3  # sds


class RegressionAccuracy(Accuracy):
    """Uses that the loss is a sum over rows, each through its own linear predictors."""

    objective: Regression

    @property
    def asks_for_mode(self) -> bool:
        """Whether the fixed slopes have a flat prior; or the intercepts, if there are no slopes."""
        objective = self.objective
        rows = objective.rows
        return objective.flat_slopes if rows.d > objective.levels else not objective.proper

    @property
    def misleads_laplace(self) -> bool:
        """Whether the sd of some slopes is learned from few rows.

        Laplace's evidence is too low for wide priors, so it can settle on a narrow one. Under that
        prior its own error is then small.
        """
        objective = self.objective
        if objective.likelihood.family.quadratic or objective.rows.n > _MANY_ROWS * objective.dim:
            return False
        return any(
            term.hyperparameters and not term.is_group_term for term in objective.terms.terms
        )

    @property
    def averages_slowly(self) -> bool:
        """It does over group sds, and there another method often follows."""
        return bool(self.objective.levels) and not self.objective.likelihood.family.quadratic

    def first_method(self, covariance: str) -> str:
        """Laplace's, unless it cannot serve the model or is sure to be wasted."""
        if self.objective.terms.spiked:
            return "ep"
        if covariance == "kronecker" or (covariance == "auto" and suits_fit(self.objective)):
            return best_method(self.objective)
        return "laplace"

    def better_methods(self, laplace: Fit) -> Sequence[str]:
        """EP is the more accurate. VI takes half the time, and is as good where rows are narrow."""
        objective = self.objective
        rows = objective.rows
        tall = rows.n > _MANY_ROWS * objective.dim and rows.work > _WORTH_SAVING
        if objective.levels or not tall or not rows.intercept:
            return "ep", "vi"
        # It is dim over the rows' summed curvature, which is about the intercept's precision.
        mean_row_variance = objective.dim * laplace.form.variances()[0]
        return ("vi",) if mean_row_variance < 1 else ("ep", "vi")

    def laplace_error(self, fit: Fit, limit: float) -> MeanError:
        """The error of a converged fit by Laplace's method. Under ``limit`` it may be a bound."""
        return laplace_error(self.objective, fit, limit)

    def _by_importance(self) -> Sequence[Array]:
        """A skewed group effect leaves the fixed ones sound, but not its own level's bands."""
        fixed = self.objective.fixed_effects
        return fixed, np.delete(np.arange(self.objective.dim), fixed)

    @np.errstate(all="ignore")  # an overflow counts as too skewed
    def _skewness(self, fit: Fit, positions: Array) -> Array:
        """The size of these coefficients' skewness.

        To first order it is the loss's expected third derivative, along the move of one sd in the
        coefficient that the others follow. That is a second difference of expected gradients.
        """
        objective = self.objective
        likelihood = likelihood_of(objective, fit)
        rows = likelihood.rows
        variances = fit.form.row_variances(rows, objective.predictors)
        if objective.predictors > 1:
            variances = rows.map(site_variances, site_shape(objective.predictors), variances)
        expected = replace(likelihood, variances=variances)
        centring = fit.centring or objective.centring
        contrasts = centring.gradient_from_user(units(objective.dim, positions))
        directions = fit.form.solve(contrasts)
        directions = directions / np.sqrt(np.einsum("ij,ij->j", contrasts, directions))

        middle = expected.evaluate(fit.mean).gradient
        skewness = np.empty(len(positions))
        for i, direction in enumerate(directions.T):
            above = expected.evaluate(fit.mean + _STEP * direction).gradient
            below = expected.evaluate(fit.mean - _STEP * direction).gradient
            skewness[i] = abs(direction @ (above + below - 2 * middle)) / _STEP**2
        return skewness
