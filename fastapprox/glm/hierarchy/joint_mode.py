"""Laplace's method in the coefficients and the dispersion together, where nothing else is learned.

Under a flat prior that is maximum likelihood. With plenty of rows it is also what integrating over
the coefficients would give, since their determinant then hardly bears on the dispersion. Leaving
it out spares the rows' variances, and makes the curvature analytic: a large fit then takes one
Hessian in all.
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.design.rows import CACHED, Pass, Sums
from fastapprox.glm.fitting.laplace import laplace
from fastapprox.glm.hierarchy.passes import EvidenceByPasses
from fastapprox.glm.likelihoods.family import linear_predictor, weighted
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.newton import Factoring
from fastapprox.glm.solvers.solver import Solved, Warm
from fastapprox.inference.settings import Settings
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.kernels.hyper.mode import Mode
from fastapprox.kernels.hyper.peak import Rates
from fastapprox.kernels.hyper.scoring import Score, Scoring, dispersion_information, scoring
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.priors.hyperparameters import log_hyperprior

_SAMPLE = 30_000  # rows that give a first guess at the dispersion


class _Derivatives(NamedTuple):
    """The log likelihood's, in the dispersion.

    Attributes
    ----------
    gradient, observed, expected : float
        The first; and minus the second, as it is and roughly as it is expected to be.
    cross : ndarray
        The derivative of the loss's gradient in the coefficients.
    """

    gradient: float
    observed: float
    expected: float
    cross: Array


class _State(NamedTuple):
    """What a trial leaves, with the profile's curvature and how the mode follows the dispersion."""

    scoring: Scoring
    solved: Solved
    curvature: float
    mean_rates: Array


def _derivatives(
    objective: Regression, theta: Array, value: float, stride: int = 1
) -> _Derivatives:
    """From every ``stride``-th row."""
    likelihood = objective.likelihood
    rows = objective.rows
    family = likelihood.dispersed.at(value)
    bias, slopes = rows.inward(theta)

    def step(total: Sums, block: Block, *data: PerRow) -> None:
        if stride > 1:
            block = block.ready(np.arange(0, block.shape[0], stride))
            data = tuple(v if v is None else frozen(v[::stride].copy()) for v in data)
        y, frequency, offset = data
        eta = linear_predictor(block, bias, slopes, offset)
        terms = weighted(family.derivatives(eta, y), frequency)
        counts, copies = family.merged(y, frequency)
        total[0] += terms.sum(1)
        total[1] += family.constant_terms(counts) @ copies
        total[2] += copies.sum(), weighted(y, frequency).sum()
        block.add_transposed(terms[5][:, None], total[3])

    def zero() -> Sums:
        return Sums([np.zeros(8), np.zeros(3), np.zeros(2), np.zeros((rows.d + 1, 1))])

    work = Pass(step, zero, cost=3 / stride, entries=4 * CACHED * min(stride, 4), extra=8)
    sums, constant, (count, tally), cross = rows.scan(work, *likelihood.data)[0]
    if not count:  # the sample holds only rows of no weight
        return _derivatives(objective, theta, value)
    _, _, curvature, _, loss_rate, _, curvature_rate, loss_second = sums
    gradient = -stride * (loss_rate + constant[1])
    if likelihood.dispersion and likelihood.dispersion.prior is not None:
        # Integrating the coefficients out leaves their determinant, which grows with the curvature.
        gradient -= objective.dim / 2 * curvature_rate / curvature
    observed = stride * (loss_second + constant[2])
    expected = 2 * stride * count * family.typical_share(tally / count) ** 2
    return _Derivatives(gradient, observed, expected, stride * rows.outward(cross)[:, 0])


def is_joint_mode_enough(objective: Regression, tol: float) -> bool:
    """Whether the joint mode is what was asked for, or does as well."""
    dispersion = objective.likelihood.dispersion
    if dispersion is None or objective.terms.hyperparameters or objective.levels:
        return False
    return dispersion.prior is None or objective.dim < tol * objective.rows.n


class JointEvidence(EvidenceByPasses):
    """The log posterior at the coefficients' mode, as a function of the dispersion."""

    maximises_jointly = True
    solver: Factoring

    def __init__(self, objective: Regression, solver: Factoring, settings: Settings) -> None:
        super().__init__(objective, solver, laplace, settings)

    def _scoring(self, x: Array, derivatives: _Derivatives) -> Scoring:
        """For Newton's step near the mode, and else for Fisher's."""
        gradient, observed, expected, _ = derivatives
        near = abs(gradient) < 0.2 * observed
        information = observed if near else dispersion_information(expected, gradient)
        score = Score(*np.array([[gradient], [information], [1.0], [0.0]]))
        return scoring(self.table, x, score, 0)

    def _stepped(self, x: Array, theta: Array, stride: int) -> Array:
        found = self._scoring(x, _derivatives(self.objective, theta, x[0], stride))
        step = np.nan_to_num(np.minimum(found.gain * found.gradient, 2.0))
        return np.clip(x + step, self.table.low, self.table.high)

    def first(self) -> Trial:
        """At a guess from samples of the rows, which takes no Hessian of all of them."""
        objective = self.objective
        x = self.table.start
        theta = self.settings.start_or(objective.start)
        theta, steering = self.solver.first_guess(objective, theta)
        if steering is None:
            return self._trial_at(x, theta, None)
        for _ in range(8):
            before = x
            x = self._stepped(x, theta, 1 + objective.rows.n // _SAMPLE)
            if abs(x - before) <= 0.03:
                break
        given = objective.at(x)
        theta, steering = self.solver.first_guess(given, theta)
        mode = self.solver.refine(given, theta, steering.factor if steering else None, 3.0)
        return self._trial_at(self._stepped(x, mode.theta, 1), mode.theta, Warm(mode.factor))

    def _trial_at(self, x: Array, start: Array, warm: Warm | None) -> Trial:
        tol = self.settings.tol
        solved = self.solve(self.objective.at(x), start, warm, tol)
        fit = solved.fit
        derivatives = _derivatives(self.objective, fit.mean, x[0])
        mean_rates = -fit.form.solve(derivatives.cross)
        profiled = derivatives.observed + mean_rates @ derivatives.cross
        found = self._scoring(x, derivatives._replace(observed=profiled))
        value = fit.log_evidence + found.log_prior
        if not self.has_hyperprior:
            value += fit.form.log_det / 2
        # A search stops when twice its step times this is under 30 tol. The curvature is exact, so
        # Newton's last step may be 0.8 sd: hence the second term. But the coefficients' sds change
        # with the dispersion up to in proportion, so that step must also be under tol / 2.
        sds_per_unit = 30 * np.maximum(1.0, 0.6 * tol * np.sqrt(found.information))
        curvature = profiled + float(log_hyperprior(self.table, x)[2, 0])
        state = _State(found, solved, curvature, mean_rates)
        return Trial(x, value, self.value_error(0.0), 0.0, found.gradient, sds_per_unit, state)

    def _evaluate(self, x: Array, near: Trial, accuracy: float) -> Trial:
        fit, warm = near.state.solved
        step = x[0] - near.x[0]
        start = fit.mean + step * near.state.mean_rates if abs(step) < 0.2 else fit.mean
        return self._trial_at(x, start, warm)

    def rates(self, mode: Mode, directions: Array) -> Rates:
        """From the derivatives that the trial took."""
        state = mode.trial.state
        hessian = state.curvature * directions @ directions.T
        return Rates(hessian, directions * state.mean_rates, np.zeros(len(directions)), True)
