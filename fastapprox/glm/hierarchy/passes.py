"""The evidence by passes over the rows, for any storage, form and prior.

VI's and EP's evidences are stationary in everything that the fit chose, so their gradient is that
of the expected log prior. Laplace's is not: its curvature moves with the mode, which adds a term.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.glm.fitting.least_squares import least_squares
from fastapprox.glm.fitting.spike_slab import solve
from fastapprox.glm.fitting.vi import is_sampled
from fastapprox.glm.hierarchy.continuation import Continuation
from fastapprox.glm.hierarchy.dispersion_score import dispersion_score
from fastapprox.glm.hierarchy.evidence import NONE_HELD, Evidence
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Method, Solved, Solver, Warm
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.kernels.hyper.scoring import (
    Scoring,
    scored_step,
    scoring,
)
from fastapprox.priors.carried import CarriedPrior
from fastapprox.priors.hyperparameters import joined_scores, log_hyperprior
from fastapprox.priors.terms import Moments

# A second mode is sought if the noise's sd is over 0.8 of its first guess, from a fifth of it.
_NOISY = math.log(0.8)
_QUIETER = math.log(5)
_SECOND_MODE_SWEEPS = 100
_FIRST_SWEEPS = 0.1  # the tolerance of a first trial by sweeps, which only points the way


class State(NamedTuple):
    """What a trial leaves."""

    scoring: Scoring
    solved: Solved


def _is_noisy(fit: Fit) -> bool:
    return fit.log_evidence_se != 0 or fit.form.row_variance_error > 0


def log_det_gradient(objective: Regression, fit: Fit) -> Array:
    """The gradient of ½ log det P in the point at which Laplace's curvature is taken."""
    variances = fit.form.row_variances(objective.rows, objective.predictors)
    return objective.likelihood.log_det_gradient(fit.mean, variances)


class EvidenceByPasses(Evidence):
    """Each trial applies ``function``, which is that of the method, with this solver."""

    def __init__(
        self,
        objective: Regression,
        solver: Solver,
        function: Method,
        settings: Settings,
        held: Array = NONE_HELD,
    ) -> None:
        method = "laplace" if function is least_squares else function.__name__
        super().__init__(objective, method, settings, held)
        self.solver = solver
        self.function = function
        self.smooth = solver.exact and not (method == "vi" and is_sampled(objective, settings))
        self.continuation = Continuation(objective.rows)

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
        return solve(self.function, objective, self.solver, quiet, warm)

    @property
    def _is_continued(self) -> bool:
        """Whether fits are by sweeps, and smooth enough in the hyperparameters to be predicted."""
        return self.method != "laplace" and self.smooth and not self.objective.terms.spiked

    def _fitted(self, x: Array, start: Array | None, warm: Warm | None, tol: float) -> Solved:
        """The fit at ``x``, from which later ones may be predicted."""
        solved = self.solve(self.objective.at(x), start, warm, tol)
        if self._is_continued and solved.fit.converged:
            self.continuation.add(x, solved, tol)
        return solved

    def _fitted_from(self, x: Array, near: Trial, guess: Array, tol: float) -> Solved:
        """Sweeps need sites to go with their start, so they take no ``guess``."""
        fit, warm = solved = near.state.solved
        if not self._is_continued:
            return self._fitted(x, guess if self.method == "laplace" else fit.mean, warm, tol)
        start, sites = self.continuation.predicted(x, near.x, solved, tol)
        return self._fitted(x, start, Warm(warm.factor, lambda: sites), tol)

    def first(self) -> Trial:
        """The trial at `start`."""
        x = self.start
        tol = self.settings.tol
        if self._is_continued:
            tol = max(tol, _FIRST_SWEEPS)
        solved = self._fitted(x, self.settings.start, None, tol)
        # How accurate that is depends on the sensitivity, which was not yet known.
        return self._trial(x, solved, tol)._replace(accuracy=math.inf)

    def evaluate(self, x: Array, near: Trial, accuracy: float) -> Trial:
        """See `ascent.Function`."""
        try:
            return self._evaluate(x, near, accuracy)
        except FitError:
            return near._replace(x=x, value=math.nan)

    def _evaluate(self, x: Array, near: Trial, accuracy: float) -> Trial:
        before = near.state.solved.fit
        tol = self.fit_tolerance(near, accuracy)
        trial = self._trial(x, self._fitted_from(x, near, before.mean, tol), accuracy)
        if self.solver.correlated or _is_noisy(before) or (x == near.x).all():
            return trial
        # Sds that ignore correlations understate that rate, which shows in how the means moved.
        seen = before.form.distance(self.mean(trial) - before.mean) / abs(x - near.x).max()
        return trial._replace(sds_per_unit=trial.sds_per_unit.clip(seen))

    def _trial(self, values: Array, solved: Solved, accuracy: float) -> Trial:
        shift = np.zeros(1)
        if self.method == "laplace" and self.function is not least_squares:
            objective = self.objective.at(values)
            gradient = log_det_gradient(objective, solved.fit)
            shift = self.solver.newton_step(objective, solved.fit, gradient)
        found = self.scored(values, solved, shift)
        value = solved.fit.log_evidence + found.log_prior
        error = 3 * solved.fit.log_evidence_se + self.value_error(accuracy)
        state = State(found, solved)
        return Trial(values, value, error, accuracy, found.gradient, found.sds_per_unit, state)

    def scored(self, values: Array, solved: Solved, shift: Array) -> Scoring:
        """For a fit whose mode, were the determinant counted, would be ``shift`` less."""
        objective = self.objective
        fit, warm = solved
        corrected = fit.mean - 2 * shift
        moments = Moments(fit.mean, fit.form, corrected, objective.predictors, objective.rows.n)
        scores = [objective.terms.score(values, moments)]
        if objective.likelihood.dispersion:
            likelihood = objective.likelihood.at(values[-1])
            score = dispersion_score(likelihood, self.method, fit, shift, warm.sites())
            if isinstance(objective.terms, CarriedPrior) and objective.terms.log_noise is not None:
                score = objective.terms.noise_score(values, moments, score)
            scores.append(score)
        levels = objective.levels if len(self.held) else 0
        return scoring(self.table, values, joined_scores(scores), levels)

    def precondition(self, trial: Trial, gradient: Array) -> Array:
        """Fisher's scoring step."""
        return scored_step(trial.state.scoring, gradient)

    def other_start(self, best: Trial) -> Trial:
        """Under spikes, with few rows, noise can stand in for many slopes that are not zero."""
        objective = self.objective
        noise = objective.likelihood.dispersion
        if not (noise and objective.terms.spiked and objective.rows.n < 2 * objective.dim):
            return best
        if best.x[-1] <= noise.start + _NOISY:
            return best
        x = np.append(best.x[:-1], max(best.x[-1] - _QUIETER, noise.low))
        tol = 100 * self.settings.tol
        with suppress(FitError):
            solved = self.solve(objective.at(x), None, None, tol, _SECOND_MODE_SWEEPS)
            if (
                solved.fit.converged
                and (trial := self._trial(x, solved, tol)).value > best.value + 1
            ):
                return trial
        return best

    def fit_at(self, x: Array, near: Trial, guess: Array, tol: float) -> Trial:
        """With the gradient and the scoring of ``near``."""
        solved = self._fitted_from(x, near, guess, tol)
        value = solved.fit.log_evidence + log_hyperprior(self.table, x)[0].sum()
        return near._replace(x=x, value=value, state=State(near.state.scoring, solved))

    def hyper_gradient(self, trial: Trial) -> Array:
        """Without held coefficients `fit_at` leaves it out, so it is found now."""
        if len(self.held):
            return super().hyper_gradient(trial)
        return self._trial(trial.x, trial.state.solved, 0.0).gradient

    def mean(self, trial: Trial) -> Array:
        """That of a trial's fit."""
        return trial.state.solved.fit.mean

    def solved(self, trial: Trial) -> Solved:
        """A trial's fit."""
        return trial.state.solved

    def is_noisy(self, trial: Trial) -> bool:
        """Whether a trial's fit rests on random draws, or on points that stand for them."""
        return _is_noisy(trial.state.solved.fit)
