"""Which method `fit` applies to a regression, and when no Gaussian will do."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastapprox.design.curvature import site_shape, site_variances
from fastapprox.gaussian.form import units
from fastapprox.gaussian.gaussian import variances_in
from fastapprox.glm.diagnosing.laplace_error import laplace_error, likelihood_of
from fastapprox.glm.objective import Regression
from fastapprox.inference.accuracy import Accuracy, MeanError
from fastapprox.inference.model import Fit

# A posterior's mean is about half its skewness from its mode, so only those that moved can be bad.
_LEAST_MOVE = 0.25
_MOST_SUSPECTS = 3
_MOST_SKEWNESS = 0.6


class RegressionAccuracy(Accuracy):
    """Uses that the loss is a sum over rows, each through its own linear predictors."""

    objective: Regression

    @property
    def asks_for_mode(self) -> bool:
        """Whether the fixed slopes have a flat prior; or the intercepts, if there are no slopes."""
        objective = self.objective
        rows = objective.rows
        return objective.flat_slopes if rows.d > objective.levels else not objective.proper

    def first_method(self, covariance: str) -> str:
        """Laplace's, unless it cannot serve the model or is sure to be wasted."""
        return "ep" if self.objective.terms.spiked else "laplace"

    def better_methods(self, laplace: Fit, error: MeanError) -> Sequence[str]:
        """EP is the more accurate, and VI serves more forms and always converges."""
        return "ep", "vi"

    def laplace_error(self, fit: Fit, limit: float) -> MeanError:
        """The error of a converged fit by Laplace's method. Under ``limit`` it may be a bound."""
        return laplace_error(self.objective, fit, limit)

    def too_skewed(self, laplace: Fit, fit: Fit) -> int | None:
        """The fixed effect of greatest skewness, if that is too great for a Gaussian's intervals.

        The skewness is about minus the loss's expected third derivative, along the move of one sd
        in that coefficient which the others follow.
        """
        objective = self.objective
        centring = fit.centring or objective.centring
        sd = np.sqrt(variances_in(fit.form, centring))
        mode = (laplace.centring or objective.centring).to_user(laplace.mean)
        moves = np.abs(centring.to_user(fit.mean) - mode) / sd
        fixed = objective.fixed_effects
        suspects = fixed[np.argsort(-moves[fixed])[:_MOST_SUSPECTS]]
        suspects = suspects[moves[suspects] > _LEAST_MOVE]
        if not len(suspects):
            return None

        likelihood = likelihood_of(objective, fit)
        rows = likelihood.rows
        variances = fit.form.row_variances(rows, objective.predictors)
        if objective.predictors > 1:
            variances = rows.map(site_variances, site_shape(objective.predictors), variances)
        expected = replace(likelihood, variances=variances)
        contrasts = centring.gradient_from_user(units(objective.dim, suspects))
        directions = fit.form.solve(contrasts) / sd[suspects]
        step = 0.3
        middle = expected.evaluate(fit.mean).gradient
        skewness = np.empty(len(suspects))
        for i, direction in enumerate(directions.T):
            above = expected.evaluate(fit.mean + step * direction).gradient
            below = expected.evaluate(fit.mean - step * direction).gradient
            skewness[i] = abs(direction @ (above + below - 2 * middle)) / step**2
        return None if skewness.max() <= _MOST_SKEWNESS else int(suspects[skewness.argmax()])
