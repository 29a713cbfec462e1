"""Expectation propagation for a regression, with all rows updated at once.

A row's site is a quadratic in its linear predictor: a curvature τ, and a slope s at the predictor
of a fixed reference point r. Measuring from there keeps large offsets from cancelling digits. One
sweep is

    Σ = (P₀ + Zᵀ diag(τ) Z)⁻¹,   m = r - Σ (Zᵀ s + P₀ (r - m₀))
    (τᵢ, sᵢ) ← the site whose product with the cavity has the tilted mean and variance.
"""

from functools import cache, partial
from typing import Any

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.design.rows import CACHED, Pass, Rows, Sums
from fastapprox.gaussian.form import Form
from fastapprox.glm.diagnosing import failures
from fastapprox.glm.fitting.laplace import first_mode
from fastapprox.glm.fitting.sweeps import Sweep, iterate
from fastapprox.glm.likelihoods.family import linear_predictor, weighted
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Factorisation, Mode, Solved, Solver, Warm
from fastapprox.inference.settings import Settings


def _laplace_sites(objective: Regression, mode: Mode) -> PerRow:
    rows = objective.rows
    family = objective.likelihood.pointwise
    bias, slopes = rows.inward(mode.theta)

    def step(_: Sums, block: Block, tau: Array, y: Array, weight: Any, offset: Any) -> Array:
        slope = family.terms(linear_predictor(block, bias, slopes, offset), y)[1]
        return np.stack([tau, weighted(slope, weight)], 1)

    return rows.scan(Pass(step, per_row=(2,)), mode.tau, *objective.likelihood.data)[1]


def sweep_with(
    objective: Regression, reference: Array, sites: PerRow, form: Form, factor: Factorisation | None
) -> Sweep:
    """One sweep from these sites, given the ``form`` that they make."""
    rows = objective.rows
    prior = objective.prior
    likelihood = objective.likelihood
    move = -form.solve(rows.transposed_times(sites[:, 1:])[:, 0] + prior.penalty(reference)[1])
    mean = reference + move
    variances = form.row_variances(rows)
    family = likelihood.pointwise
    at_mean = rows.inward(mean)
    at_move = rows.inward(move)

    def step(total: Sums, block: Block, sites: Array, v: Array, count: Any, *data: Any) -> Array:
        y, weight, offset = data
        eta = linear_predictor(block, *at_mean, offset)
        shift = linear_predictor(block, *at_move, None)
        tau = sites[:, 0]
        slope = sites[:, 1] + sites[:, 0] * shift
        with np.errstate(all="ignore"):  # a sweep that overflows is taken back
            new = family.matched_sites(eta, v, tau, slope, y, count, weight)
            total[0] += float(new.log_evidence.sum())
            block.add_transposed((new.slope - slope)[:, None], total[1])
            return np.stack([new.tau, new.slope - new.tau * shift], 1)

    shape = (rows.d + 1, 1)
    entries = CACHED * (4 if rows.sparse else 1)
    work = Pass(step, lambda: Sums([0.0, np.zeros(shape)]), (2,), cost=4, entries=entries, extra=20)
    vectors = sites, variances, likelihood.frequencies, *likelihood.data
    (log_sites, pull), proposal = rows.scan(work, *vectors)
    log_evidence = objective.log_integral(prior.penalty(mean)[0] - log_sites, form)
    pull = rows.outward(pull)[:, 0]
    log_evidence = log_evidence if np.isfinite(pull).all() else np.nan
    return Sweep(sites, proposal, variances, mean, form, factor, log_evidence, pull)


def sweep_from(
    objective: Regression,
    solver: Solver,
    reference: Array,
    sites: PerRow,
    near: Factorisation | None,
    tol: float,
) -> Sweep | None:
    """One sweep from these sites; None if they make the precision singular."""
    inverse = solver.invert(objective, sites[:, 0].copy(), near, tol)
    return inverse and sweep_with(objective, reference, sites, *inverse)


def moved(rows: Rows, sites: PerRow, move: Array) -> PerRow:
    """The same sites, measured from a reference point that is ``move`` further."""
    return rows.map(lambda s, shift: s + s[:, :1] * shift * [0, 1], (2,), sites, rows.times(move))


def settled(
    objective: Regression, solver: Solver, reference: Array, first: Sweep, settings: Settings
) -> Solved:
    """Sweep on from the ``first``, whose sites are measured from ``reference``."""

    def following(sites: PerRow, last: Sweep) -> Sweep | None:
        return sweep_from(objective, solver, reference, sites, last.factor, settings.tol)

    last, fit = iterate(objective.rows, following, first, settings)
    # A fit that starts from this one takes its mean for the reference.
    sites = cache(partial(moved, objective.rows, last.sites, fit.mean - reference))
    return Solved(fit, Warm(last.factor, sites))


def ep(objective: Regression, solver: Solver, settings: Settings, warm: Warm | None) -> Solved:
    """The Gaussian whose moments each row's exact likelihood would leave unchanged."""
    first = None
    if warm is not None and settings.start is not None:
        reference = settings.start
        first = sweep_from(objective, solver, reference, warm.sites(), warm.factor, settings.tol)
    if first is None or not np.isfinite(first.log_evidence):
        mode, form = first_mode(objective, solver, settings)
        reference = mode.theta
        first = sweep_with(objective, reference, _laplace_sites(objective, mode), form, mode.factor)
    if not np.isfinite(first.log_evidence):
        raise failures.overflow()
    return settled(objective, solver, reference, first, settings)
