"""Prior sds that maximise a method's own evidence.

The evidence is level where a group's squared means, in prior sds, sum to the number of directions
that the data inform (MacKay's condition). Each round fits once and measures the imbalance. The
first step would cancel it if all those directions were equally well informed. Secants make up for
the rest, and a round that lowers the evidence is taken back.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.curvature import weigh
from fastapprox.design.rows import Pass
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.exchangeable import coupling, mixed
from fastapprox.gaussian.implicit import Implicit
from fastapprox.glm.laplace import Sites
from fastapprox.glm.likelihood import predictor, weighted
from fastapprox.glm.objective import Regression
from fastapprox.glm.prior import as_used
from fastapprox.inference.settings import Fit, Settings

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
    imbalance: Array
    gain: Array  # the step in a log sd for each unit of imbalance
    informed: Array  # directions
    leverage: Array  # how far the posterior moves, in its sds, for each unit of step


def _assess(objective: Regression, fit: Fit, at_mode: bool) -> tuple[Array, ...]:
    """Each group's imbalance, gain, informed directions and leverage."""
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
    ratio = np.where(count > 1e-12, learning.total(signal) / (m * count), 1.0)
    imbalance = np.log(np.maximum(ratio, 1e-3)) / 2
    step = np.log(np.maximum(1 + (ratio - 1) / np.maximum(share, 1e-100), 1e-3)) / 2
    gain = np.divide(step, imbalance, out=np.ones(len(step)), where=imbalance != 0)
    means = np.abs(fit.mean).reshape(m, -1)[:, slopes]
    effects = (np.maximum(2 * means * np.sqrt(variances), variances) / sd**2).max(0)
    leverage = np.zeros(len(step) + 1)
    np.maximum.at(leverage, learning.groups, effects)
    return imbalance, gain, count, leverage[:-1]


def _step(best: _Round, most_gain: Array, secants: list[tuple[Array, Array]]) -> Array:
    """The step in the log sds that would cancel the imbalance, by the latest secants."""
    gain = np.minimum(best.gain, most_gain)
    plain = gain * best.imbalance
    # A group that is at a bound, or making for one, has no root for secants to find.
    near = (plain != 0) & (np.abs(plain) < _LONGEST)
    if not secants or not near.any():
        return plain
    moves, turns = np.transpose(secants[-min(near.sum(), 5) :], (1, 2, 0))[:, near]
    shares = np.linalg.lstsq(turns, best.imbalance[near], rcond=1e-6)[0]
    step = plain.copy()
    step[near] -= (moves + gain[near, None] * turns) @ shares
    if step[near] @ (best.imbalance * best.informed)[near] > 0:
        return step
    # The evidence is not concave here, so only the direction can be trusted.
    return plain + secants[-1][0] * (plain * secants[-1][0] > 0)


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

    def run(log_sds: Array, last: _Round | None, tol: float) -> _Round:
        problem = replace(objective, prior=learning.apply(objective.prior, np.exp(log_sds)))
        start, sites = (last.fit.mean, last.fit.sites) if last else (settings.start, None)
        quiet = replace(settings, start=start, tol=tol, max_iter=None, report=lambda distance: None)
        fit = once(problem, quiet, sites)
        imbalance, *rest = _assess(problem, fit, at_mode)
        held = np.where(imbalance < 0, log_sds <= low, log_sds >= high)
        return _Round(log_sds, problem, fit, imbalance * ~held, *rest)

    best, reach = run(np.log(learning.neutral), None, settings.tol), _LONGEST
    secants: list[tuple[Array, Array]] = []
    most_gain, seen = np.full(len(low), np.inf), 0.0
    noisy = best.fit.log_evidence_se > 0 or isinstance(best.fit.form, Implicit)
    tol = settings.tol * (20 if noisy else 1)
    for count in range(settings.max_iter or _MOST_ROUNDS, 0, -1):
        step = np.clip(_step(best, most_gain, secants), low - best.log_sds, high - best.log_sds)
        # Leverage is a local rate, which says nothing of a long step.
        leverage = np.maximum(best.leverage.clip(seen), np.abs(step))
        distance = 2 * float(np.max(np.abs(step) * leverage))
        settings.report(distance)
        if distance <= tol or count == 1:
            break
        # Where the evidence is nearly level, a fit's own error is magnified in the sd.
        magnified = 1 if noisy else np.abs(step).max() / np.abs(best.imbalance).max() / 3
        target = np.clip(best.log_sds + np.clip(step, -reach, reach), low, high)
        trial = run(target, best, settings.tol / np.clip(magnified, 1, 100))
        move, turn = trial.log_sds - best.log_sds, trial.imbalance - best.imbalance
        secants.append((move, turn))
        if isinstance(trial.fit.form, Diagonal) and not noisy:  # whose sds understate the leverage
            seen = (
                np.abs((trial.fit.mean - best.fit.mean) / trial.fit.form.sd).max() / abs(move).max()
            )
        # Correlated columns make the gain too high, which shows when a step overshoots.
        overshot = trial.imbalance * best.imbalance < 0
        most_gain *= 2
        most_gain[overshot] = np.maximum(np.abs(move[overshot] / turn[overshot]), 0.5)
        slack = 3 * trial.fit.log_evidence_se + 30 * settings.tol
        if trial.fit.log_evidence < best.fit.log_evidence - slack:
            reach, secants = min(reach, float(np.abs(step).max())) / 2, []
        else:
            best, reach = trial, min(2 * reach, 2 * _LONGEST)
    notes = _notes(learning.labels, best.log_sds, low + 1e-9, high - 1e-9)
    return replace(
        best.fit,
        converged=best.fit.converged and distance <= tol,
        notes=(*notes, *best.fit.notes),
        prior=as_used(best.objective.prior, objective.rows.d),
    )
