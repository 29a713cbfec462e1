"""Laplace's method with the group effects u integrated out before the fixed ones β are maximised.

As in glmer and glmmTMB, β and the hyperparameters together minimise

    loss(β, û) + ½ log det H_uu(β, û),   where û minimises the loss given β.

With β held, the integral over u is an ordinary Laplace fit, which any solver can make.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array, PerRow
from fastapprox.gaussian.form import Form, units
from fastapprox.gaussian.low_rank import principal_moves
from fastapprox.glm.diagnosing import failures
from fastapprox.glm.fitting.laplace import laplace
from fastapprox.glm.hierarchy.passes import EvidenceByPasses, log_det_gradient
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Solved, Solver, Warm
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.kernels.hyper.scoring import Scoring, scored_step

_STALE = 0.3  # how far a hyperparameter may move before the preconditioner is renewed
# The curvature in β is measured along at least so many directions, and more while that is cheap.
_LEAST_DIRECTIONS = 16
_DIRECTIONS_BUDGET = 1e8


class _Preconditioner(NamedTuple):
    """The product with the covariance of β, with u following, as it was at some hyperparameters."""

    values: Array
    times: Callable[[Array], Array]


class _State(NamedTuple):
    """What a trial leaves.

    Attributes
    ----------
    scoring : Scoring
    solved : Solved
        The fit of u, with β held.
    tau : per-row values
        The curvatures there.
    joint : callable
        Gives the covariance of β and u together, which it finds on first need.
    preconditioner : _Preconditioner
    """

    scoring: Scoring
    solved: Solved
    tau: PerRow
    joint: Callable[[], Form]
    preconditioner: _Preconditioner


class MarginalEvidence(EvidenceByPasses):
    """Its x is β, then the hyperparameters."""

    def __init__(
        self, objective: Regression, solver: Solver, settings: Settings, held: Array
    ) -> None:
        super().__init__(objective, solver, laplace, settings, held)

    @cached
    def _joint_mode(self) -> Fit:
        """A start, whose search also finds any separation or collinearity."""
        return self.solve(self.objective, self.settings.start, None, 0.3).fit

    @cached
    def _sds(self) -> Array:
        return np.sqrt(self._joint_mode.form.variances()[self.held])

    def _padded(self, vector: Array) -> Array:
        """A vector on β, with zeros for u."""
        whole = np.zeros(self.objective.dim)
        whole[self.held] = vector
        return whole

    def _preconditioner(self, values: Array, joint: Form) -> _Preconditioner:
        """A search asks for many products, so for few β one solve for all of them is quicker."""
        held = self.held
        if self.smooth and len(held) <= _LEAST_DIRECTIONS:
            covariance = cache(lambda: joint.solve(units(joint.dim, held))[held])
            return _Preconditioner(values, lambda vector: covariance() @ vector)
        return _Preconditioner(values, lambda vector: joint.solve(self._padded(vector))[held])

    def _joint_form(self, objective: Regression, theta: Array, tau: PerRow) -> Form:
        def invert(problem: Regression, solver: Solver, settings: Settings, _: object) -> Solved:
            if (inverse := solver.invert(problem, tau, None, settings.tol)) is None:
                raise failures.singular(objective, theta, None)
            assert settings.start is not None
            return Solved(Fit(settings.start, inverse[0], math.nan, True), Warm(None))

        settings = replace(self.settings, start=theta)
        return self.solver.run(invert, objective, settings, None).fit.form

    def _trial_from(
        self,
        x: Array,
        start: Array,
        warm: Warm | None,
        preconditioner: _Preconditioner,
        tol: float,
        accuracy: float,
    ) -> Trial:
        fixed, values = np.split(x, [len(self.held)])
        objective = self.objective.at(values)
        start = start.copy()
        start[self.held] = fixed
        holding = replace(objective, prior=objective.prior.holding(self.held))
        solved = self.solve(holding, start, warm, tol)
        fit = solved.fit

        # g is the gradient of both terms in (β, u). As û follows β by -H_uu⁻¹ H_uβ, the gradient
        # in β is g_β - H_βu H_uu⁻¹ g_u. The fit's covariance is H_uu⁻¹, with zeros for β.
        point = objective.evaluate(fit.mean, keep_tau=True)
        gradient = point.gradient + log_det_gradient(objective, fit)
        shift = fit.form.solve(gradient)
        held_gradient = (objective.operator(point.tau).times(shift) - gradient)[self.held]

        joint = cache(lambda: self._joint_form(objective, fit.mean, point.tau))
        if self.restricted or abs(values - preconditioner.values).max(initial=0) > _STALE:
            preconditioner = self._preconditioner(values, joint())
        integrated = joint() if self.restricted else fit.form
        found = self.scored(values, solved._replace(fit=replace(fit, form=integrated)), shift)
        value = objective.log_integral(point.loss, integrated) + found.log_prior
        if self.restricted:
            value += objective.likelihood.log_jacobian(fit.mean)
        return Trial(
            x,
            value,
            3 * fit.log_evidence_se + self.value_error(accuracy),
            accuracy,
            np.append(held_gradient, found.gradient),
            np.append(1 / self._sds, found.sds_per_unit),
            _State(
                found,
                Solved(replace(fit, level_skew=shift), solved.warm),
                point.tau,
                joint,
                preconditioner,
            ),
        )

    def first(self) -> Trial:
        """The trial at the joint mode, for the hyperparameters' first guesses."""
        fit = self._joint_mode
        x = np.append(fit.mean[self.held], self.table.start)
        preconditioner = self._preconditioner(self.table.start, fit.form)
        accuracy = (1 + math.sqrt(self.objective.levels) / 3) / 100
        trial = self._trial_from(x, fit.mean, None, preconditioner, 0.01, accuracy)
        return trial._replace(accuracy=math.inf)

    def _evaluate(self, x: Array, near: Trial, accuracy: float) -> Trial:
        fit, warm = near.state.solved
        start = fit.mean
        move, change = np.split(x - near.x, [len(self.held)])
        if not change.any():  # û follows β so closely that the first pass may well be the last
            pull = self.objective.operator(near.state.tau).times(self._padded(move))
            start = start - fit.form.solve(pull)
            warm = warm._replace(close=True)
        tol = self.fit_tolerance(near, accuracy)
        return self._trial_from(x, start, warm, near.state.preconditioner, tol, accuracy)

    def precondition(self, trial: Trial, gradient: Array) -> Array:
        """Newton's step in β, with u following, and Fisher's in the hyperparameters."""
        fixed, rest = np.split(gradient, [len(self.held)])
        step = trial.state.preconditioner.times(fixed)
        return np.append(step, scored_step(trial.state.scoring, rest))

    def fit_at(self, x: Array, near: Trial, guess: Array, tol: float) -> Trial:
        """A whole trial, since the gradient in β is most of one."""
        return self._trial_from(x, guess, near.state.solved.warm, near.state.preconditioner, tol, 0)

    def solved(self, trial: Trial) -> Solved:
        """A trial's fit, with the covariance of β and u together."""
        fit, warm = trial.state.solved
        return Solved(replace(fit, form=trial.state.joint()), warm)

    def converged(self, trial: Trial) -> bool:
        """Whether a trial's fit did."""
        return trial.state.solved.fit.converged

    def held_directions(self, trial: Trial) -> Array:
        """As many as the size of the data allows."""
        if not self.smooth:
            return super().held_directions(trial)
        count = max(_LEAST_DIRECTIONS, int(_DIRECTIONS_BUDGET // (self.objective.rows.work + 2e5)))
        return principal_moves(trial.state.joint(), self.held[:count])[self.held].T
