"""The fixed-point iteration on per-row sites that VI and EP share.

Plain sweeps oscillate or crawl on hard data, so they are mixed by Anderson acceleration, and a
sweep that makes things worse is taken back. A small residual proves little where convergence is
slow, so it is scaled by how far the posterior has been seen to move for each unit of residual.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.rows import Rows
from fastapprox.gaussian.form import Form
from fastapprox.glm.solvers.solver import Factorisation
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.optimize.anderson import Anderson

_MOST_SWEEPS = 300


@dataclass(frozen=True)
class Sweep:
    """The Gaussian that some sites give, and the sites that it asks for in turn.

    Attributes
    ----------
    sites, proposal : per-row values
        Each row's curvature τ; for EP, a second column holds its slope. With several linear
        predictors, a τ for each pair of classes.
    variances : per-row values
    mean : ndarray
    form : Form
    factor : Factorisation or None
    log_evidence : float
    pull : ndarray or None
        The gradient that the proposal would add at the mean, where the mean has not yet followed.
    settled : bool
        False if the search for the mean gave up.
    slack : float
        How far the errors of the rows' expectations and of the factor may put ``log_evidence`` out.
    """

    sites: PerRow
    proposal: PerRow
    variances: PerRow
    mean: Array
    form: Form
    factor: Factorisation | None
    log_evidence: float
    pull: Array | None = None
    settled: bool = True
    slack: float = 0.0


def _tau(sites: Array) -> Array:
    return sites[:, 0] if sites.ndim == 2 else sites


def _pull_in_sds(form: Form, pull: Array) -> float:
    return form.distance(form.solve(pull))


def _changes(*sites: Array) -> Array:
    """The sizes of each τ's residual, of the change in that, and of its own change."""
    tau, proposed, old_tau, old_proposed = map(_tau, sites)
    residual = proposed - tau
    return np.abs([residual, residual - (old_proposed - old_tau), tau - old_tau])


def _measure(rows: Rows, new: Sweep, old: Sweep) -> tuple[float, float, float, float]:
    """The residual, how far it and the posterior moved since ``old``, and the widest variance."""
    # Most pairs of classes matter little to a row, so theirs count singly only by their leverage.
    paired = len(new.sites.shape) == 3
    floor = 1.0 if paired else 0.1 / rows.n

    def compare(v: Array, *sites: Array) -> Array:
        # Half the relative change in τ bounds that in any sd, but for rows too light to matter.
        changes = _changes(*sites) * (v / (2 * (_tau(sites[0]) * v + floor)))
        return np.append(changes.reshape(3, -1).max(1), v.max())[:, None]

    vectors = new.variances, new.sites, new.proposal, old.sites, old.proposal
    residual, turn, move, widest = rows.max(compare, *vectors).tolist()
    if paired:  # and together, over all rows
        sums = rows.sum(
            lambda v, *sites: (np.r_[_changes(*sites), [sites[0]]] * v).sum(1), *vectors
        )
        together = (sums[:3] / (2 * sums[3] + 0.2)).max((1, 2))
        residual, turn, move = np.maximum([residual, turn, move], together).tolist()
    if new.pull is not None and old.pull is not None:
        residual = max(residual, _pull_in_sds(new.form, new.pull))
        turn = max(turn, _pull_in_sds(new.form, new.pull - old.pull))
    if new is not old:
        move = max(move, new.form.distance(new.mean - old.mean))
    return residual, turn, move, widest


def _products(rows: Rows, variances: PerRow, *vectors: PerRow) -> Array:
    """Inner products of the residuals, in which each site counts by its effect on its own row."""

    def products(v: Array, *sites: Array) -> Array:
        scale = np.stack([v, np.sqrt(v)], 1) if sites[0].ndim == 2 else v
        residuals = np.empty((len(sites) // 2, *scale.shape))
        for out, old, proposal in zip(residuals, sites[::2], sites[1::2], strict=True):
            np.subtract(proposal, old, out=out)
        residuals = np.multiply(residuals, scale, out=residuals).reshape(len(residuals), -1)
        return residuals @ residuals.T

    return rows.sum(products, variances, *vectors)


def mixed_sites(rows: Rows, weights: Array, vectors: Sequence[PerRow]) -> PerRow:
    """A weighted sum of sites, whose curvatures stay over a tenth of those in the last two."""

    def mix(*sites: Array) -> Array:
        mixed = weights @ np.reshape(sites, (len(sites), -1))
        mixed = mixed.reshape(sites[0].shape)
        least = reduce(np.minimum, map(_tau, sites[-2:])) / 10
        np.maximum(_tau(mixed), least, out=_tau(mixed))
        return mixed

    return rows.map(mix, vectors[0].shape[1:], *vectors)


def _mix(rows: Rows, history: Anderson) -> PerRow:
    """The next sites."""
    if len(history.vectors) == 2 and history.damping == 1:
        return history.vectors[1]
    return mixed_sites(rows, history.weights(), history.vectors)


def _goes_along(rows: Rows, current: Sweep, sites: PerRow) -> bool:
    """Whether the step to these sites is at an acute angle to the residual."""
    vectors = current.sites, sites, current.sites, current.proposal
    return bool(_products(rows, current.variances, *vectors)[0, 1] > 0)


def _improves(trial: Sweep, current: Sweep, history: Anderson, damping: float) -> bool:
    """VI's evidence must not fall. EP maximises nothing, so its residual must not leap."""
    if trial.pull is None:
        noise = trial.form.log_det_se / 2 + trial.form.row_variance_error
        slack = noise + max(trial.slack, current.slack) + 1e-9 * (abs(trial.log_evidence) + 100)
        return trial.log_evidence >= current.log_evidence - slack
    return bool(history.products[-1, -1] <= 4 * history.products[-2, -2] / damping**2)


def iterate(
    rows: Rows,
    sweep: Callable[[PerRow, Sweep], Sweep | None],
    current: Sweep,
    settings: Settings,
    finish: Callable[[Sweep], Sweep | None] | None = None,
    log_concave: bool = True,
) -> tuple[Sweep, Fit]:
    """Sweep until the sites settle.

    ``finish`` renews the covariance alone, which on easy data is all that a second sweep would do.

    Unless every factor is ``log_concave``, the residual has false minima and unstable zeros, which
    attract the mixer. Sweeps are then damped, may raise the residual, and must go along it.
    """
    tol = settings.tol
    dim = len(current.mean)
    damping = 1.0 if log_concave else 0.5
    history = Anderson((current.sites, current.proposal), damping=damping, ceiling=damping)
    residual, _, _, widest = _measure(rows, current, current)
    # With no history, only narrow rows bound the residual that the next sweep would leave.
    next_residual = residual * (2 * math.sqrt(dim * widest) + 100 * widest)
    distance = residual + next_residual
    gains = list[float]()
    is_easy = next_residual <= tol < distance and residual <= math.sqrt(tol / dim)
    if is_easy and settings.max_iter != 1 and finish and (last := finish(current)):
        settings.report(distance)
        current = last
        distance = next_residual
    for left in reversed(range(settings.max_iter or _MOST_SWEEPS)):
        settings.report(distance)
        if (distance <= tol and current.settled) or not left:
            break
        sites = _mix(rows, history)
        if not (log_concave or _goes_along(rows, current, sites)):
            sites = _mix(rows, history := history.restarted())
        trial = sweep(sites, current)
        if trial is None or not math.isfinite(trial.log_evidence):
            history = history.restarted()
            continue
        longer = history.extended(
            trial.sites, trial.proposal, partial(_products, rows, trial.variances)
        )
        if log_concave and not _improves(trial, current, longer, history.damping):
            history = history.restarted()
            continue
        residual, turn, move, _ = _measure(rows, trial, current)
        gains = [*gains[-3:], min(move / max(turn, 1e-300), 1e4)]
        current = trial
        history = longer
        distance = 2 * residual * max(1, *gains)
    converged = distance <= tol and current.settled and current.form.solved
    form = current.form
    return current, Fit(current.mean, form, current.log_evidence, converged, form.log_det_se / 2)
