"""Prior sds that maximise a method's own evidence.

Each round fits once, reads the evidence's gradient off the posterior, and moves each sd to where
that gradient would vanish if all of its group's directions were equally well informed. Secant
(Broyden) corrections make up for the rest, and a round that lowers the evidence is taken back.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.data.blocks import Block
from fastapprox.data.curvature import weigh
from fastapprox.data.rows import Pass
from fastapprox.gaussian.forms import Diagonal, coupling, mixed
from fastapprox.gaussian.implicit import Implicit
from fastapprox.methods.fit import Fit, Settings
from fastapprox.methods.regression.laplace import Sites
from fastapprox.models.likelihood import predictor, weighted
from fastapprox.models.regression_objective import Regression
from fastapprox.models.regression_prior import as_used

_MOST_ROUNDS = 100
_LONGEST = 1.5  # step in a log sd
# Bounds on how far a group's prior spreads the linear predictor.
_FLOOR, _CEILING = 1e-3, 1e3


def _tilt(objective: Regression, fit: Fit) -> Array:
    """Σ times the gradient of ½ log det P in the mode, which moves with the prior."""
    rows, m, likelihood = objective.rows, objective.predictors, objective.likelihood
    bias, slopes = rows.inward(fit.mean, m)
    family, shape = likelihood.family if m == 1 else None, (rows.d + 1, m)

    def step(total: Array, block: Block, v: Array, tau: Array, *data: Any) -> None:
        if family is None:
            shares = tau[:, 1:] / np.maximum(tau.sum(1, keepdims=True), 1e-300)
            change = weigh(tau, v.diagonal(0, 1, 2) - 2 * np.einsum("iab,ib->ia", v, shares))
        else:
            eta = predictor(block, bias, slopes, data[2])
            above, below = (family.terms(eta + side, data[0])[2] for side in (1e-4, -1e-4))
            change = weighted(v * (above - below) / 2e-4, data[1])[:, None]
        block.add_transposed(change / 2, total)

    vectors = fit.form.row_variances(rows, m), fit.sites.state, *likelihood.data
    sums = rows.scan(Pass(step, lambda: np.zeros(shape), cost=3), *vectors)[0]
    gradient = rows.outward(sums, m)
    if isinstance(fit.form, Diagonal):
        return objective.operator(fit.sites.state).solve(gradient, relative=1e-8).x[:, 0]
    return fit.form.solve(gradient)[:, 0]


@dataclass(frozen=True)
class _Round:
    log_sds: Array
    objective: Regression
    fit: Fit
    step: Array  # in the log sds
    leverage: Array  # how far the posterior moves, in its sds, for each unit of step


def _assess(objective: Regression, fit: Fit, at_mode: bool) -> tuple[Array, Array]:
    """Each group's step and leverage."""
    learning, rows, m = objective.learning, objective.rows, objective.predictors
    assert learning is not None and objective.prior.sd is not None
    slopes, sd = slice(rows.intercept, None), objective.prior.sd[rows.intercept :]
    moved = fit.mean - 2 * _tilt(objective, fit) if at_mode else fit.mean
    pulls = mixed(np.linalg.inv(coupling(m)), fit.mean)
    signal = (moved * pulls).reshape(m, -1).sum(0)[slopes] / sd**2
    variances = fit.form.variances().reshape(m, -1)[:, slopes]
    left = variances[0]
    if m > 1:
        left = 2 * (variances.sum(0) - fit.form.summed_variances(m)[slopes] / (m + 1))
    informed = np.clip(1 - left / (m * sd**2), 0, 1)
    count = np.maximum(learning.total(informed), 1e-300)
    # No more directions can be informed than there are rows.
    share = np.maximum(learning.total(informed**2) / count, count / rows.n)
    ratio = 1 + (learning.total(signal) / (m * count) - 1) / np.maximum(share, 1e-100)
    step = np.log(np.clip(ratio, np.exp(-4 * _LONGEST), np.exp(4 * _LONGEST))) / 2
    means = np.abs(fit.mean).reshape(m, -1)[:, slopes]
    effects = (np.maximum(2 * means * np.sqrt(variances), variances) / sd**2).max(0)
    leverage = np.zeros(len(step) + 1)
    np.maximum.at(leverage, learning.groups, effects)
    return np.where(count > 1e-12, step, 0.0), leverage[:-1]


def _notes(labels: Any, log_sds: Array, low: Array, high: Array) -> tuple[str, ...]:
    notes = []
    for label, value, floor, ceiling in zip(labels[:8], log_sds, low, high, strict=False):
        ends = " (the floor: the data show no effect of these columns)" if value <= floor else ""
        ends += " (the ceiling: these columns separate the outcomes)" if value >= ceiling else ""
        notes.append(f"Learned prior sd of {label}: {np.exp(value):.3g}{ends}.")
    if len(labels) > 8:
        floored = np.count_nonzero(log_sds <= low)
        notes.append(f"Of all {len(labels):,} learned sds, {floored:,} are at the floor.")
    return tuple(notes)


def learn(
    objective: Regression,
    settings: Settings,
    once: Callable[[Regression, Settings, Sites | None], Fit],
    at_mode: bool,
) -> Fit:
    """Alternate ``once`` with steps in the sds. ``at_mode`` says that it is Laplace's method."""
    learning = objective.learning
    assert learning is not None
    low, high = np.log(learning.neutral * _FLOOR), np.log(learning.neutral * _CEILING)

    def run(log_sds: Array, last: _Round | None) -> _Round:
        problem = replace(objective, prior=learning.apply(objective.prior, np.exp(log_sds)))
        start, sites = (last.fit.mean, last.fit.sites) if last else (settings.start, None)
        quiet = replace(settings, start=start, max_iter=None, report=lambda distance: None)
        fit = once(problem, quiet, sites)
        step, leverage = _assess(problem, fit, at_mode)
        return _Round(log_sds, problem, fit, np.clip(step, low - log_sds, high - log_sds), leverage)

    best, secants, reach = run(np.log(learning.neutral), None), [], _LONGEST
    noisy = best.fit.log_evidence_se > 0 or isinstance(best.fit.form, Implicit)
    tol = settings.tol * (20 if noisy else 1)
    for count in range(settings.max_iter or _MOST_ROUNDS, 0, -1):
        step = best.step
        if secants:
            moves, turns = np.transpose(secants[-min(len(step), 5) :], (1, 2, 0))
            step = step - (moves + turns) @ np.linalg.lstsq(turns, step, rcond=1e-6)[0]
            if step @ best.step <= 0:
                step, secants = best.step, []
        step = np.clip(step, low - best.log_sds, high - best.log_sds)
        distance = float(np.max(np.maximum(np.abs(step), np.abs(best.step)) * best.leverage))
        settings.report(distance)
        if distance <= tol or count == 1:
            break
        trial = run(np.clip(best.log_sds + np.clip(step, -reach, reach), low, high), best)
        slack = 3 * trial.fit.log_evidence_se + 30 * settings.tol
        if trial.fit.log_evidence < best.fit.log_evidence - slack:
            reach, secants = min(reach, float(np.abs(step).max())) / 2, []
            continue
        # A step at its limit says only which way to go.
        smooth = max(np.abs(trial.step).max(), np.abs(best.step).max()) < 2 * _LONGEST
        secants = [*secants, (trial.log_sds - best.log_sds, trial.step - best.step)] * int(smooth)
        best, reach = trial, min(2 * reach, 2 * _LONGEST)
    notes = _notes(learning.labels, best.log_sds, low + 1e-9, high - 1e-9)
    return replace(
        best.fit,
        converged=best.fit.converged and distance <= tol,
        notes=(*notes, *best.fit.notes),
        prior=as_used(best.objective.prior, objective.rows.d),
    )
