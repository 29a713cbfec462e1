"""Expectation propagation for a regression, with all rows updated at once.

A row's site is a quadratic in its linear predictor: a curvature τ, and a slope at the predictor
of a fixed reference point. Measuring from there keeps large offsets from cancelling digits.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Sums
from fastapprox.glm import failures
from fastapprox.glm.laplace import Sites, first_mode
from fastapprox.glm.likelihood import predictor, weighted
from fastapprox.glm.objective import Regression
from fastapprox.glm.sites import cavity
from fastapprox.glm.solvers.dense import Factor
from fastapprox.glm.solvers.solver import Solver, evidence
from fastapprox.glm.sweeps import Sweep, iterate
from fastapprox.inference.settings import Fit, Settings


def _laplace_sites(objective: Regression, mode: Array, tau: PerRow) -> PerRow:
    rows, family = objective.rows, objective.likelihood.family
    bias, slopes = rows.inward(mode)

    def step(_: Sums, block: Block, tau: Array, y: Array, mass: Any, offset: Any) -> Array:
        slope = family.terms(predictor(block, bias, slopes, offset), y)[1]
        return np.stack([tau, weighted(slope, mass)], 1)

    return rows.scan(Pass(step, per_row=(2,)), tau, *objective.likelihood.data)[1]


def _sweep(objective: Regression, reference: Array, state: PerRow, factor: Factor) -> Sweep:
    rows, prior, likelihood = objective.rows, objective.prior, objective.likelihood
    form, family = factor.form, likelihood.family
    gradient = rows.transposed_times(state[:, 1:])[:, 0]
    move = -form.solve(gradient + prior.precision.times(reference - prior.mean))
    mean, variances = reference + move, form.row_variances(rows)
    at_mean, at_move = rows.inward(mean), rows.inward(move)

    def step(total: Sums, block: Block, sites: Array, v: Array, count: Any, *data: Any) -> Array:
        y, mass, offset = data
        eta, shift = predictor(block, *at_mean, offset), predictor(block, *at_move, None)
        tau, slope = sites[:, 0], sites[:, 1] + sites[:, 0] * shift
        copies = np.ones(len(y)) if count is None else np.maximum(count, 1)
        power = copies if mass is None else mass / copies
        with np.errstate(all="ignore"):  # a sweep that overflows is taken back
            gap, spread = cavity(v, tau / copies, slope / copies)
            tilted = weighted(family.tilted(eta + gap, spread, y, power), (power > 0) * copies)
            log_mass, pull, new_tau = tilted
            new_slope = pull - new_tau * (gap - spread * pull / copies)
            widening = np.log(np.divide(spread, v, out=np.ones(len(v)), where=v > 0))
            total[0] += float(log_mass.sum() + (copies @ widening + gap @ slope) / 2)
            block.add_transposed((new_slope - slope)[:, None], total[1])
            return np.stack([new_tau, new_slope - new_tau * shift], 1)

    shape = rows.d + 1, 1
    work = Pass(step, lambda: Sums([0.0, np.zeros(shape)]), (2,), cost=4, extra=20)
    vectors = state, variances, likelihood.frequencies, *likelihood.data
    (log_sites, pull), proposal = rows.scan(work, *vectors)
    gap = mean - prior.mean
    log_evidence = evidence(objective, gap @ prior.precision.times(gap) / 2 - log_sites, form)
    pull = rows.outward(pull)[:, 0]
    log_evidence = log_evidence if np.isfinite(pull).all() else np.nan
    return Sweep(state, proposal, variances, mean, form, factor, log_evidence, pull)


def ep(objective: Regression, solver: Solver, settings: Settings, warm: Sites | None) -> Fit:
    """The Gaussian whose moments each row's exact likelihood would leave unchanged."""

    def sweep(state: PerRow, earlier: Factor | None) -> Sweep | None:
        factor = solver.form(objective, state[:, 0], earlier, settings.tol)[1]
        return _sweep(objective, reference, state, factor) if factor else None

    first = None
    if warm is not None and settings.start is not None:
        reference = settings.start
        first = sweep(warm.state, warm.factor)
    if first is None or not np.isfinite(first.log_evidence):
        mode = first_mode(objective, solver, settings)
        assert mode.factor is not None
        reference = mode.theta
        state = _laplace_sites(objective, reference, mode.tau)
        first = _sweep(objective, reference, state, mode.factor)
    if not np.isfinite(first.log_evidence):
        raise failures.overflow()
    fit = iterate(objective.rows, lambda s, last: sweep(s, last.factor), first, settings, False)
    if objective.learning is None:
        return fit
    # The next fit will take this one's mean for its reference.
    shift = objective.rows.times(fit.mean - reference)
    state = objective.rows.map(lambda s, d: s + s[:, :1] * d * [0, 1], (2,), fit.sites.state, shift)
    return replace(fit, sites=Sites(state, fit.sites.factor))
