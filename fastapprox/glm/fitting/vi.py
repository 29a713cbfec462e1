"""Gaussian VI for a regression.

At the optimum, a row's τ is its expected curvature (Opper and Archambeau, 2009). One sweep is

    Σ = (P₀ + Zᵀ diag(τ) Z)⁻¹,   vᵢ = zᵢᵀ Σ zᵢ
    m = argmin  Σᵢ E ℓᵢ(ηᵢ) + ½ (m - m₀)ᵀ P₀ (m - m₀),   ηᵢ ~ N(zᵢᵀ m, vᵢ), which is convex
    τᵢ ← E ℓᵢ″(ηᵢ).

With over two classes a row has a τ and a v for each pair of them, and its expectations are taken at
fixed points. Other sets of points show the error of that, and more are used until it is small.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array, PerRow
from fastapprox.design.curvature import as_sites, site_shape, site_variances
from fastapprox.gaussian.form import Form
from fastapprox.glm.diagnosing import failures
from fastapprox.glm.fitting.laplace import first_mode
from fastapprox.glm.fitting.replicates import Replicates, on_points
from fastapprox.glm.fitting.sweeps import Sweep, iterate
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Factorisation, Mode, Solved, Solver, Warm
from fastapprox.inference.model import Fit
from fastapprox.inference.monte_carlo import monte_carlo_vi
from fastapprox.inference.settings import AUTO_FULL, Settings

_WIDEST_START = 16.0  # a row's variance; from far wider, an exponential loss overflows
_ERROR_PER_TOL = 20.0  # allowed to fixed points, as to random draws
_LEVELS = 4
_SWEEPS_A_LEVEL = 60
_REPLICATES = 8
_MOST_SITES = 2**24  # in memory, where mixing keeps about twenty numbers for each


def is_sampled(objective: Regression, settings: Settings) -> bool:
    """Whether VI is Monte Carlo: if asked, or if sites for all pairs of classes would not fit."""
    rows = objective.rows
    shape = site_shape(objective.predictors)
    crowded = bool(shape) and rows.in_memory and rows.n * math.prod(shape) > _MOST_SITES
    return settings.draws is not None or crowded


def _answered(variance: Array, tau: Array, new: Array) -> Array:
    """Sherman and Morrison's variance after a row's own change of τ, at most tripled."""
    return variance / np.maximum(1 + variance * (new - tau), 1 / 3)


def _squared_changes(variance: Array, *taus: Array) -> Array:
    return np.square(np.diff(taus, axis=0) * variance).sum(1)


@dataclass(frozen=True)
class _Sweeper:
    objective: Regression
    solver: Solver
    tol: float
    tightening: float = 1e4  # the most that the search for the mean divides tol by
    slack: float = 0.0

    def _variances(self, form: Form) -> PerRow:
        rows = self.objective.rows
        m = self.objective.predictors
        variances = form.row_variances(rows, m)
        return variances if m == 1 else rows.map(site_variances, site_shape(m), variances)

    def sweep(self, tau: PerRow, mean: Array, near: Factorisation | None) -> Sweep | None:
        """All three lines; None if the precision is singular or the loss overflows."""
        if (inverse := self.solver.invert(self.objective, tau, near, self.tol)) is None:
            return None
        return self.given(tau, *inverse, self._variances(inverse[0]), mean)

    def given(
        self, tau: PerRow, form: Form, factor: Factorisation | None, variances: PerRow, mean: Array
    ) -> Sweep | None:
        """The last two lines."""
        objective = self.objective
        rows = self.objective.rows
        # Wide rows magnify an error in the mean, through τ and then from sweep to sweep.
        widest = float(rows.max(np.ravel, variances))
        tol = self.tol / min(1 + 5 * math.sqrt(widest) + 10 * widest, self.tightening)
        try:
            mode = self.solver.refine(objective.averaged(variances), mean, factor, tol)
        except FitError:
            return None
        # The prior's expected loss has tr(P₀ Σ) = dim - Σ τ v.
        elbo = objective.log_integral(
            mode.loss - float(rows.sum(np.vdot, tau, variances)) / 2, form
        )
        slack = self.slack + (factor.log_det_error if factor else 0.0)
        factor = factor if self.solver.exact else mode.factor
        slow = self._anticipates(variances)
        proposal = self._anticipated(tau, variances, mode, tol) if slow else mode.tau
        gaussian = mode.theta, form, factor
        return Sweep(tau, proposal, variances, *gaussian, elbo, None, mode.converged, slack)

    def _anticipates(self, variances: PerRow) -> bool:
        """Wide rows answer each other's changes more than their own, and would be misled."""
        rows = self.objective.rows
        slow = self.solver.factors_slowly(self.objective)
        slow = slow and self.objective.predictors == 1  # a row's pairs answer each other too
        return slow and rows.sum(np.sum, variances) <= _WIDEST_START * rows.n

    def _anticipated(self, tau: PerRow, variances: PerRow, mode: Mode, tol: float) -> PerRow:
        """The curvatures once each row's variance has answered the change in its own τ.

        With many columns that is most of what a new factor would tell, for a few passes.
        """
        rows = self.objective.rows
        objective = self.objective.averaged(rows.map(_answered, (), variances, tau, mode.tau))
        try:
            latest = self.solver.refine(objective, mode.theta, mode.factor, tol)
        except FitError:
            return mode.tau
        # A correction that rivals the plain step has overshot, and might even lead downhill.
        step, correction = rows.sum(_squared_changes, variances, tau, mode.tau, latest.tau)
        return latest.tau if correction < step / 4 else mode.tau

    def first(self, settings: Settings) -> Sweep:
        """The sweep from Laplace's Gaussian, narrowed where it is very wide."""
        rows = self.objective.rows
        mode, form = first_mode(self.objective, self.solver, settings)
        variances = self._variances(form)
        if shape := site_shape(self.objective.predictors):  # whose loss cannot overflow
            tau = rows.map(as_sites, shape, mode.tau)
            sweep = self.given(tau, form, mode.factor, variances, mode.theta)
        elif rows.max(lambda v: v, variances) > _WIDEST_START:
            vectors = mode.tau, variances
            tau = rows.map(lambda t, v: t + (v > _WIDEST_START) / _WIDEST_START, (), *vectors)
            sweep = None
            if self._anticipates(variances):  # get nearer with the factor at hand
                narrowed = rows.map(_answered, (), variances, mode.tau, tau)
                if guess := self.given(tau, form, mode.factor, narrowed, mode.theta):
                    sweep = self.following(guess.proposal, guess)
            sweep = sweep or self.sweep(tau, mode.theta, mode.factor)
        else:
            sweep = self.given(mode.tau, form, mode.factor, variances, mode.theta)
        if sweep is None:
            raise failures.singular(self.objective, mode.theta, None)
        return sweep

    def following(self, tau: PerRow, last: Sweep) -> Sweep | None:
        """The sweep from these curvatures, starting where the last one ended."""
        return self.sweep(tau, last.mean, last.factor)

    def finish(self, last: Sweep) -> Sweep | None:
        """The first line alone."""
        inverse = self.solver.invert(self.objective, last.proposal, last.factor, self.tol)
        return inverse and replace(last, sites=last.proposal, form=inverse[0], factor=inverse[1])


def _debiased(objective: Regression, fit: Fit, variances: PerRow) -> Fit:
    """The expected loss is curved in a row's variance, so noise in the latter biases the ELBO."""
    if not (noise := fit.form.row_variance_error):
        return fit
    below, middle, above = (
        objective.averaged(variances * (1 + side)).evaluate(fit.mean).loss
        for side in (-noise, 0, noise)
    )
    bias = (below + above) / 2 - middle
    error = math.hypot(fit.log_evidence_se, bias / 2)
    return replace(fit, log_evidence=fit.log_evidence - bias, log_evidence_se=error)


def _settled(sweeper: _Sweeper, last: Sweep, settings: Settings) -> tuple[Sweep, Fit]:
    finish = sweeper.finish if sweeper.solver.exact else None
    return iterate(sweeper.objective.rows, sweeper.following, last, settings, finish)


def _refined(sweeper: _Sweeper, last: Sweep, settings: Settings) -> tuple[Sweep, Fit]:
    """Settle on ever more points, until their error is small enough."""
    objective = sweeper.objective
    target = _ERROR_PER_TOL * settings.tol
    limits = replace(settings, tol=sweeper.tol, max_iter=settings.max_iter or _SWEEPS_A_LEVEL)
    found = Replicates.of(objective, 0, last, 2)
    for level in range(_LEVELS):
        # The sites are not quite the gradient of the ELBO on the points, so that may fall a little.
        slack = float(np.ptp(found.losses))
        sweeper = replace(sweeper, objective=on_points(objective, level), slack=slack)
        if level:
            gaussian = last.form, last.factor, last.variances, last.mean
            last = sweeper.given(last.sites, *gaussian) or last
        last, fit = _settled(sweeper, last, limits)
        found = Replicates.of(objective, level, last, _REPLICATES)
        typical, worst = found.errors(objective, last)
        if (accurate := max(typical, worst / 4) <= target) or not fit.converged:
            break
    optimism, se = found.optimism()
    affordable = objective.dim <= AUTO_FULL or fit.form.independent
    if not (fit.converged and accurate) and settings.max_iter is None and affordable:
        # In a very wide row the curvature is a spike that few points hit; a gradient has none.
        return last, monte_carlo_vi(objective, fit.mean, fit.form, settings)
    return last, replace(
        fit,
        log_evidence=fit.log_evidence - optimism,
        log_evidence_se=se,
        converged=fit.converged and accurate,
        notes=(f"Quadrature error of the means: about {max(worst, 1e-6):.1g} sd.",),
    )


def vi(objective: Regression, solver: Solver, settings: Settings, warm: Warm | None) -> Solved:
    """The Gaussian with the highest ELBO."""
    if is_sampled(objective, settings):
        mode, form = first_mode(objective, solver, settings)
        return Solved(monte_carlo_vi(objective, mode.theta, form, settings), Warm(None))
    settings = replace(settings, tol=max(settings.tol, solver.finest_tol))
    sweeper = _Sweeper(objective, solver, settings.tol)
    settle = _settled
    first = None
    if not objective.likelihood.family.averages_exactly:
        # Costly passes would only chase the points' own error.
        tol = settings.tol * _ERROR_PER_TOL / 2
        sweeper = replace(sweeper, tol=tol, tightening=1)
        settle = _refined
    if warm is not None and settings.start is not None:
        first = sweeper.sweep(warm.sites(), settings.start, warm.factor)
    last, fit = settle(sweeper, first or sweeper.first(settings), settings)
    sites = last.sites
    return Solved(_debiased(objective, fit, last.variances), Warm(last.factor, lambda: sites))
