"""Laplace's method with the group effects u integrated out before the fixed ones β are maximised.

The joint mode is biased however many groups there are, since each u is seen through few rows. So,
as glmer and glmmTMB do, β and the hyperparameters together minimise

    loss(β, û) + ½ log det H_uu(β, û),   where û minimises the loss given β.

A prior so narrow that it pins β turns the integral over u into an ordinary Laplace fit, which any
solver can make.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.low_rank import principal_moves, updated
from fastapprox.glm.diagnosing import failures
from fastapprox.glm.hierarchy.evidence import Evidence, State, log_det_gradient
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Solved, Solver, Warm
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.optimize.ascent import Trial, ascend

_PINNED = 1e-8  # the pinning prior's sds, relative to the posterior's
_STALE = 0.3  # how far a hyperparameter may move before the preconditioner is renewed
# The curvature in β is measured along at least so many directions, and more while that is cheap.
_LEAST_MOVES, _MOVES_BUDGET = 16, 1e8


class _Joint(NamedTuple):
    """The joint covariance at some hyperparameters, which preconditions the steps in β."""

    values: Array
    form: Form


@dataclass(frozen=True)
class _Trial(Trial[State]):
    joint: _Joint
    tau: PerRow
    loss: float


@dataclass(frozen=True)
class MarginalEvidence(Evidence):
    """Its x is β, then the hyperparameters."""

    @cached_property
    def profiled(self) -> Array:
        """The fixed effects whose prior is known."""
        columns, p = self.objective.terms.terms[0].positions, self.objective.rows.p
        return (columns[:, None] + np.arange(0, self.objective.dim, p)).ravel()

    @cached_property
    def _joint_mode(self) -> Fit:
        """A start, whose search also finds any separation or collinearity."""
        return self.solve(self.objective, self.settings.start, None, 0.3).fit

    @cached_property
    def _sds(self) -> Array:
        return np.sqrt(self._joint_mode.form.variances()[self.profiled])

    def _pinned(self, values: Array, fixed: Array) -> Regression:
        terms, m = self.objective.terms, self.objective.predictors
        first = replace(terms.terms[0], sd=_PINNED * self._sds[::m])  # type: ignore[call-arg]
        prior = replace(terms, terms=(first, *terms.terms[1:])).at(
            values[: len(terms.hyperparameters)]
        )
        prior.mean[self.profiled] = fixed
        return replace(self.objective.at(values), prior=prior)

    def _joint_form(self, objective: Regression, theta: Array, tau: PerRow) -> Form:
        def invert(problem: Regression, solver: Solver, settings: Settings, _: Any) -> Solved:
            if (inverse := solver.invert(problem, tau, None, settings.tol)) is None:
                raise failures.singular(objective, theta, None)
            assert settings.start is not None
            return Solved(Fit(settings.start, inverse[0], math.nan, True), Warm(None))

        return self.solver.run(
            invert, objective, replace(self.settings, start=theta), None
        ).fit.form

    def _step(self, form: Form, gradient: Array) -> Array:
        """Newton's step for a gradient in β alone: the group effects follow."""
        whole = np.zeros(form.dim)
        whole[self.profiled] = gradient
        return form.solve(whole)

    def _trial(
        self,
        x: Array,
        start: Array,
        warm: Warm | None,
        joint: _Joint | None,
        tol: float,
        accuracy: float,
        restricted: bool,
    ) -> _Trial:
        """If ``restricted``, the hyperparameters are judged with β integrated out, as in REML."""
        fixed, values = x[: len(self.profiled)], x[len(self.profiled) :]
        objective, pinned, start = (
            self.objective.at(values),
            self._pinned(values, fixed),
            start.copy(),
        )
        start[self.profiled] = fixed
        fit, warm = self.solve(pinned, start, warm, tol)

        # The gradient of both terms in (β, u), less what u takes up by following β.
        point = objective.evaluate(fit.mean, keep_tau=True)
        gradient = point.gradient + log_det_gradient(objective, fit)
        tilt = fit.form.solve(gradient)
        gradient = (objective.operator(point.tau).times(tilt) - gradient)[self.profiled]

        if restricted or joint is None or np.abs(values - joint.values).max(initial=0) > _STALE:
            joint = _Joint(values, self._joint_form(objective, fit.mean, point.tau))
        form = joint.form
        integrated = form if restricted else fit.form
        evidence = objective.log_integral(point.loss, integrated)
        if restricted:
            evidence += objective.likelihood.log_jacobian(fit.mean)
        fit = replace(fit, form=integrated, log_evidence=evidence)
        rest = self.scored(values, Solved(fit, warm), tilt, accuracy)

        def precondition(gradient: Array) -> Array:
            step = self._step(form, gradient[: len(fixed)])[self.profiled]
            return np.concatenate([step, rest.precondition(gradient[len(fixed) :])])

        gradient, leverage = (
            np.append(gradient, rest.gradient),
            np.append(1 / self._sds, rest.leverage),
        )
        state = rest.state._replace(sensitivity=max(rest.state.sensitivity, self._sensitivity))
        parts = precondition, leverage, state, joint, point.tau, point.loss
        return _Trial(x, rest.value, rest.error, gradient, *parts)

    @property
    def _proper(self) -> bool:
        return any(each.prior is not None for each in self.objective.hyperparameters)

    @property
    def _sensitivity(self) -> float:
        """The determinant sums an error in the curvature over all the levels."""
        return 1 + math.sqrt(self.objective.levels) / 3

    def first(self) -> Trial[State]:
        """The evaluation at the joint mode, for the hyperparameters' first guesses."""
        values, fit = np.array([h.start for h in self.objective.hyperparameters]), self._joint_mode
        x = np.append(fit.mean[self.profiled], values)
        return self._trial(
            x, fit.mean, None, _Joint(values, fit.form), 0.01, self._sensitivity / 100, self._proper
        )

    def evaluate(self, x: Array, near: Trial[State], accuracy: float) -> Trial[State]:
        """The evaluation at ``x``, as `ascend` asks for it."""
        assert isinstance(near, _Trial)
        (fit, warm), tol = near.state.solution, self.fit_tol(near.state, accuracy)
        return self._trial(x, fit.mean, warm, near.joint, tol, accuracy, self._proper)

    def principal_moves(self, best: Trial[State]) -> Array:
        """Those of the first fixed effects, in which the joint covariance has unit curvature."""
        assert isinstance(best, _Trial)
        objective = self.objective.at(best.x[len(self.profiled) :])
        form = self._joint_form(objective, best.state.solution.fit.mean, best.tau)
        count = max(_LEAST_MOVES, int(_MOVES_BUDGET // (objective.rows.work + 2e5)))
        return principal_moves(form, self.profiled[:count])

    def _curved(self, joint: Form, curvature: Array) -> Form:
        """The joint covariance with the measured ``curvature`` put in."""
        change = np.linalg.inv(curvature) - np.eye(len(curvature))
        return updated(joint, principal_moves(joint, self.profiled[: len(change)]), change)

    def at_peak(
        self, values: Array, mean: Array, warm: Warm, curvature: Array, tol: float
    ) -> Solved:
        """If those are all the moves that there are, only the covariance remains to be found."""
        if len(curvature) < len(self.profiled):
            return self.given(values, mean, warm, curvature, tol)
        objective = self.objective.at(values)
        point = objective.evaluate(mean, keep_tau=True)
        form = self._curved(self._joint_form(objective, mean, point.tau), curvature)
        evidence = objective.log_integral(point.loss, form) + objective.likelihood.log_jacobian(
            mean
        )
        return Solved(Fit(mean, form, evidence, True), warm)

    def given(
        self, values: Array, start: Array, warm: Warm, curvature: Array, tol: float
    ) -> Solved:
        """The same search in β alone, ended by a Newton step."""
        objective, first = self.objective.at(values), len(self.profiled)

        def evaluate(x: Array, near: Any, accuracy: float) -> Trial[State]:
            mean, state = (
                (near.state.solution.fit.mean, near.state.solution.warm) if near else (start, warm)
            )
            return self._trial(x, mean, state, None, tol, tol * self._sensitivity, False)

        best, converged = evaluate(np.append(start[self.profiled], values), None, 0), True
        # The last step's own error is a small part of its length.
        close = max(min(100 * tol * self._sensitivity, 0.5), 0.02)
        if best.gradient[:first] @ best.precondition(best.gradient)[:first] > close**2:
            box: Any = [np.append(np.full(first, end), values) for end in (-np.inf, np.inf)]
            best, converged = ascend(evaluate, best, box, close, lambda _: 1.0, 50, lambda _: None)

        assert isinstance(best, _Trial)
        (fit, warm), gradient = best.state.solution, best.gradient[:first]
        step = self._step(form := self._curved(best.joint.form, curvature), gradient)
        evidence = objective.log_integral(best.loss - gradient @ step[self.profiled] / 2, form)
        evidence += objective.likelihood.log_jacobian(fit.mean + step)
        return Solved(
            Fit(fit.mean + step, form, evidence, fit.converged and converged, fit.log_evidence_se),
            warm,
        )


def has_marginal_mode(objective: Regression) -> bool:
    """Whether there are group effects to integrate out, and fixed ones to maximise over."""
    terms = objective.terms.terms
    return bool(objective.levels and terms and len(terms[0].positions))
