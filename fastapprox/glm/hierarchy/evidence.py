"""A method's log evidence, plus the log hyperprior, as a function of the hyperparameters.

VI's and EP's evidences are stationary in everything that the fit chose, so their gradient is that
of the expected log prior. Laplace's is not: its curvature moves with the mode, which adds a term.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.glm.fitting.ep import ep
from fastapprox.glm.fitting.laplace import laplace
from fastapprox.glm.fitting.least_squares import least_squares
from fastapprox.glm.fitting.spike_slab import solve
from fastapprox.glm.fitting.vi import vi
from fastapprox.glm.hierarchy.dispersion_score import (
    RowLoss,
    at_mode,
    dispersion_score,
    on_average,
    over_cavity,
)
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Method, Solved, Solver, Warm
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.optimize.ascent import Trial
from fastapprox.optimize.line_search import Point
from fastapprox.priors.hyperparameters import Score, limits, log_hyperprior
from fastapprox.priors.terms import Moments

_LEAST_INFORMATION = 1e-200
# A rival is sought if the noise is over 0.8 of its first guess, and begins at a fifth of it.
_LOUD, _QUIETER, _RIVAL_SWEEPS = np.log(1.25), np.log(5), 100
_ROW_LOSSES: dict[Method, RowLoss] = {
    laplace: at_mode,
    least_squares: at_mode,
    vi: on_average,
    ep: over_cavity,
}


# From the hyperparameters and the fit for them, a term of the log evidence.
Correction = Callable[[Array, Solved], float]


class State(NamedTuple):
    """What an evaluation of the evidence leaves.

    Attributes
    ----------
    solution : Solved
    information : ndarray
        Roughly, minus the second derivative in each hyperparameter.
    sensitivity : float
        By how much an error in the fit is magnified in the hyperparameters.
    """

    solution: Solved
    information: Array
    sensitivity: float


@dataclass(frozen=True)
class Evidence:
    """The function to maximise, of x: the hyperparameters, after any coefficients in `profiled`.

    ``correction`` gives what a fit's log evidence is known to lack. The gradient leaves it out.
    """

    objective: Regression
    solver: Solver
    method: Method
    settings: Settings
    correction: Correction | None = None

    @property
    def profiled(self) -> Array:
        """The positions of the coefficients that are maximised over, not integrated out."""
        return np.arange(0)

    def solve(
        self,
        objective: Regression,
        start: Array | None,
        warm: Warm | None,
        tol: float,
        most: int | None = None,
    ) -> Solved:
        """One unreported fit."""
        quiet = replace(self.settings, start=start, tol=tol, max_iter=most, report=lambda _: None)
        return solve(self.method, objective, self.solver, quiet, warm)

    def first(self) -> Trial[State]:
        """The evaluation at the hyperparameters' first guesses."""
        x = np.array([each.start for each in self.objective.hyperparameters])
        tol = self.settings.tol
        return self._assessed(
            x, self.solve(self.objective.at(x), self.settings.start, None, tol), tol
        )

    def rival(self, best: Trial[State]) -> Trial[State] | None:
        """A point higher than the mode ``best``, from the one place where another mode is likely.

        Under spikes, with few rows, noise can stand in for many slopes that are not zero.
        """
        objective, tol = self.objective, 100 * self.settings.tol
        own, few = objective.likelihood.dispersion, objective.rows.n < 2 * objective.dim
        if not (objective.terms.spiked and own and few and best.x[-1] > own.start - _LOUD):
            return None
        x = np.append(best.x[:-1], max(best.x[-1] - _QUIETER, own.low))
        with suppress(FitError):
            solution = self.solve(objective.at(x), None, None, tol, _RIVAL_SWEEPS)
            if solution.fit.converged:
                trial = self._assessed(x, solution, tol)
                return trial if trial.value > best.value + 1 else None
        return None

    def evaluate(self, x: Array, near: Trial[State], accuracy: float) -> Trial[State]:
        """The evaluation at ``x``, as `ascend` asks for it."""
        (fit, warm), tol = near.state.solution, self.fit_tol(near.state, accuracy)
        trial = self._assessed(x, self.solve(self.objective.at(x), fit.mean, warm, tol), accuracy)
        if self.solver.correlated or is_noisy(fit) or (x == near.x).all():
            return trial
        # Sds that ignore correlations understate the leverage, which shows in the means.
        seen = fit.form.distance(trial.state.solution.fit.mean - fit.mean) / abs(x - near.x).max()
        return replace(trial, leverage=trial.leverage.clip(seen))

    def fit_tol(self, near: State, accuracy: float) -> float:
        """How precise a fit must be, for this accuracy in the hyperparameters."""
        if is_noisy(near.solution.fit):
            return self.settings.tol
        return min(max(accuracy / near.sensitivity, 1e-8), 0.03)

    def principal_moves(self, best: Trial[State]) -> Array:
        """Columns that move the `profiled` coefficients, with the others following."""
        return np.empty((self.objective.dim, 0))

    def given(
        self, values: Array, start: Array, warm: Warm, curvature: Array, tol: float
    ) -> Solved:
        """The fit for these hyperparameters; ``curvature`` is that along the `principal_moves`."""
        return self.solve(self.objective.at(values), start, warm, tol)

    def at_peak(
        self, values: Array, mean: Array, warm: Warm, curvature: Array, tol: float
    ) -> Solved:
        """As `given`, where ``mean`` has had Newton's step along all the `principal_moves`."""
        return self.given(values, mean, warm, curvature, tol)

    def lacking(self, x: Array, solution: Solved) -> float:
        """The correction, if there is one."""
        return self.correction(x, solution) if self.correction else 0.0

    def _assessed(self, values: Array, solution: Solved, accuracy: float) -> Trial[State]:
        objective, fit = self.objective.at(values), solution.fit
        tilt = np.zeros(1)
        if self.method is laplace:
            tilt = self.solver.newton_step(objective, fit, log_det_gradient(objective, fit))
        return self.scored(values, solution, tilt, accuracy)

    def _dispersion_score(self, value: float, solution: Solved, tilt: Array) -> Score:
        (fit, warm), likelihood = solution, self.objective.likelihood
        moves = np.column_stack(np.broadcast_arrays(fit.mean, tilt))
        rows = fit.form.row_variances(likelihood.rows), warm.sites()
        return dispersion_score(likelihood, value, _ROW_LOSSES[self.method], moves, *rows)

    def scored(self, values: Array, solution: Solved, tilt: Array, accuracy: float) -> Trial[State]:
        """The trial for a fit whose mean, were the determinant counted, would be ``tilt`` less."""
        objective, fit = self.objective, solution.fit
        hyperparameters, m = objective.hyperparameters, objective.predictors
        moments = Moments(fit.mean, fit.form, fit.mean - 2 * tilt, m, objective.rows.n)
        score = objective.terms.score(values, moments)
        if objective.likelihood.dispersion:
            score = Score.joined([score, self._dispersion_score(values[-1], solution, tilt)])
        log_prior, slope, bend = log_hyperprior(hyperparameters, values)
        gradient = score.gradient + slope
        information = np.maximum(score.information + bend, _LEAST_INFORMATION)
        steps = [
            h.step(*pair) for h, *pair in zip(hyperparameters, gradient, information, strict=True)
        ]
        gain = np.divide(
            steps, gradient, out=1 / information, where=abs(gradient) > 1e-9 * information
        )
        # What is reported in its own right must itself be placed to within tol of its sd.
        own = np.sqrt(information) * [not each.empirical for each in hyperparameters]
        leverage = np.maximum(score.leverage, own)
        held = Point(values, 0.0, -gradient).blocked(limits(hyperparameters))
        sensitivity = np.max(score.informed * gain * leverage / 3, where=~held, initial=1.0)
        return Trial(
            values,
            fit.log_evidence + log_prior.sum(),
            3 * fit.log_evidence_se + 30 * max(accuracy, self.settings.tol),
            gradient,
            score.preconditioner(gradient, gain, held),
            leverage,
            State(solution, information, min(sensitivity, max(100, own.max(initial=0)))),
        )


def is_noisy(fit: Fit) -> bool:
    """Whether a fit rests on random draws."""
    return fit.log_evidence_se != 0 or fit.form.row_variance_error > 0


def log_det_gradient(objective: Regression, fit: Fit) -> Array:
    """The gradient of ½ log det P in the point at which Laplace's curvature is taken."""
    variances = fit.form.row_variances(objective.rows, objective.predictors)
    return objective.likelihood.log_det_gradient(fit.mean, variances)
