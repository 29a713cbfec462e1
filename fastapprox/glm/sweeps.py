"""The fixed-point iteration on per-row sites that VI and EP share.

Plain sweeps oscillate or crawl on hard data, so they are mixed by Anderson acceleration, and a
sweep that makes things worse is taken back. A small residual proves little where convergence is
slow, so it is scaled by how far the posterior has been seen to move for each unit of residual.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.rows import Rows
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.form import Form
from fastapprox.glm.laplace import Sites
from fastapprox.glm.solvers.dense import Factor
from fastapprox.glm.solvers.solver import evidence_error, is_solved
from fastapprox.inference.settings import Fit, Settings

_MEMORY = 8
_MOST_SWEEPS = 300


@dataclass(frozen=True)
class Sweep:
    """The Gaussian that some sites give, and the sites that it asks for in turn.

    Attributes
    ----------
    state, proposal : per-row values
        Each row's curvature τ; for EP, a second column holds its slope.
    variances : per-row values
    mean : ndarray
    form : Form
    factor : Factor or None
    log_evidence : float
    pull : ndarray or None
        The gradient that the proposal would add at the mean, where the mean has not yet followed.
    settled : bool
        False if the search for the mean gave up.
    """

    state: PerRow
    proposal: PerRow
    variances: PerRow
    mean: Array
    form: Form
    factor: Factor | None
    log_evidence: float
    pull: Array | None = None
    settled: bool = True


def _tau(state: Array) -> Array:
    return state if state.ndim == 1 else state[:, 0]


def _in_sds(form: Form, move: Array) -> float:
    if isinstance(form, Dense):  # which bounds every contrast, and so every coefficient
        return math.sqrt(max(float(move @ form.times(move)), 0))
    return float(np.max(np.abs(move) / np.sqrt(form.variances())))


def _pull_in_sds(form: Form, pull: Array | None) -> float:
    return 0.0 if pull is None else math.sqrt(max(float(pull @ form.solve(pull)), 0))


def _measure(rows: Rows, new: Sweep, old: Sweep) -> tuple[float, float, float, float]:
    """The residual, how far it and the posterior moved since ``old``, and the widest variance."""
    floor = 0.1 / rows.n

    def compare(v: Array, *states: Array) -> Array:
        tau, proposed, old_tau, old_proposed = map(_tau, states)
        # Half the relative change in τ bounds that in any sd, but for rows too light to matter.
        scale, residual = v / (2 * (tau * v + floor)), proposed - tau
        changes = np.abs([residual, residual - (old_proposed - old_tau), tau - old_tau]) * scale
        return np.append(changes.max(1), v.max())[:, None]

    vectors = new.variances, new.state, new.proposal, old.state, old.proposal
    residual, turn, move, widest = rows.max(compare, *vectors).tolist()
    if new.pull is not None and old.pull is not None:
        residual = max(residual, _pull_in_sds(new.form, new.pull))
        turn = max(turn, _pull_in_sds(new.form, new.pull - old.pull))
    if new is not old:
        move = max(move, _in_sds(new.form, new.mean - old.mean))
    return residual, turn, move, widest


def _products(rows: Rows, variances: PerRow, history: list[tuple[PerRow, PerRow]]) -> Array:
    """Inner products of the residuals, in which each site counts by its effect on its own row."""

    def products(v: Array, *states: Array) -> Array:
        scale = v if states[0].ndim == 1 else np.stack([v, np.sqrt(v)], 1)
        pairs = zip(states[::2], states[1::2], strict=True)
        residuals = np.array([((proposal - state) * scale).ravel() for state, proposal in pairs])
        return residuals @ residuals.T

    return rows.sum(products, variances, *(part for pair in history for part in pair))


def _mix(rows: Rows, history: list[tuple[PerRow, PerRow]], shares: Array, damping: float) -> PerRow:
    if len(history) == 1 and damping == 1:
        return history[0][1]
    weights = np.outer(shares, [1 - damping, damping]).ravel()

    def mix(*states: Array) -> Array:
        mixed: Any = sum(weight * state for weight, state in zip(weights, states, strict=True))
        least = np.minimum(_tau(states[-2]), _tau(states[-1])) / 10
        np.maximum(_tau(mixed), least, out=_tau(mixed))
        return mixed

    return rows.map(mix, history[0][0].shape[1:], *(part for pair in history for part in pair))


def _shares(products: Array) -> Array:
    """The weights, summing to 1, whose mixture of residuals is least."""
    scale = 1 / np.sqrt(np.maximum(products.diagonal(), 1e-300))
    scaled = products * scale * scale[:, None] + 1e-10 * np.eye(len(scale))
    shares = scale * np.linalg.solve(scaled, scale / scale.max())
    return shares / shares.sum()


def iterate(
    rows: Rows,
    sweep: Callable[[PerRow, Sweep], Sweep | None],
    current: Sweep,
    settings: Settings,
    ascending: bool,
    finish: Callable[[Sweep], Sweep | None] | None = None,
) -> Fit:
    """Sweep until the sites settle. If ``ascending``, the evidence must not fall.

    ``finish`` renews the covariance alone, which on easy data is all that a second sweep would do.
    """
    history, damping = [(current.state, current.proposal)], 1.0
    gains: list[float] = []
    residual, _, _, widest = _measure(rows, current, current)
    # With no history, only narrow rows give a bound on the gain.
    dim = len(current.mean)
    echo = residual * (2 * math.sqrt(dim * widest) + 100 * widest)
    distance = residual + echo
    easy = max(echo, dim * residual**2) <= settings.tol < distance and settings.max_iter != 1
    if easy and finish and (last := finish(current)):
        settings.report(distance)
        current, distance = last, echo
    shares = np.ones(1)
    for count in range(settings.max_iter or _MOST_SWEEPS, 0, -1):
        settings.report(distance)
        if (distance <= settings.tol and current.settled) or count == 1:
            break
        trial = sweep(_mix(rows, history, shares, damping), current)
        accepted = trial is not None and math.isfinite(trial.log_evidence)
        if trial is not None and accepted:
            residual, turn, move, _ = _measure(rows, trial, current)
            longer = [*history[-_MEMORY:], (trial.state, trial.proposal)]
            products = _products(rows, trial.variances, longer)
            if ascending:
                slack = evidence_error(trial.form) + 1e-9 * (abs(trial.log_evidence) + 100)
                accepted = trial.log_evidence >= current.log_evidence - slack
            else:
                accepted = products[-1, -1] <= 4 * products[-2, -2] / damping**2
        if trial is None or not accepted:
            damping /= 2 if len(history) == 1 else 1
            history, shares = history[-1:], np.ones(1)
            continue
        gains = [*gains[-3:], min(move / max(turn, 1e-300), 1e4)]
        distance = 2 * residual * max(1, *gains)
        current, history, shares = trial, longer, _shares(products)
        damping = min(1.0, 1.25 * damping)
    converged = distance <= settings.tol and current.settled and is_solved(current.form)
    return Fit(
        current.mean,
        current.form,
        current.log_evidence,
        converged,
        evidence_error(current.form),
        sites=Sites(current.state, current.factor),
    )
