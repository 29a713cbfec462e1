"""The posterior averaged over the hyperparameters θ, which is a mixture, as one Gaussian.

That Gaussian is the one for a central θ, with three changes. It has the mixture's mean. Its fixed
effects have the components' average covariance. And the spread of the components' means is added,
as a term of low rank.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI, Form
from fastapprox.gaussian.low_rank import principal_moves, updated
from fastapprox.glm.hierarchy.evidence import Evidence
from fastapprox.glm.hierarchy.mode import Mode
from fastapprox.glm.hierarchy.peak import Correction, Peak
from fastapprox.inference.integration import WIDE, Mixture, Node, integrate, normal_points
from fastapprox.inference.model import Conditional, Fit
from fastapprox.optimize.ascent import Trial
from fastapprox.priors.hyperparameters import central_values, log_hyperprior

_MOST_MATCHED = 200  # fixed effects whose covariance is the mixture's exactly
_MOST_STEPS = 20  # in the held coefficients, for one θ


class Axes(NamedTuple):
    """Independent axes of the Gaussian approximation to θ, as columns that are one sd long.

    Attributes
    ----------
    values, means : ndarray
        How far θ moves along each, and how far the coefficients' mean does.
    wide : ndarray of bool
        Those along which the Gaussian will not do.
    log_volume : float
        The log of the volume that they span.
    """

    values: Array
    means: Array
    wide: Array
    log_volume: float


def _towards_coordinates(axes: Array) -> Array:
    """The rotation that brings orthonormal columns nearest to axes of single hyperparameters.

    Skew lies along those. Principal axes of nearly equal length would also turn at any change.
    """
    nearest = np.sort(np.argsort(np.vecdot(axes, axes))[-axes.shape[1] :])
    left, _, right = np.linalg.svd(axes[nearest])
    return (left @ right).T


def principal_axes(evidence: Evidence, peak: Peak, chosen: Array) -> Axes:
    """For the ``chosen`` among the measured hyperparameters, given the others."""
    first = peak.held_directions
    kept = np.concatenate([np.ones(first, bool), chosen])
    covariance = peak.covariance if chosen.all() else np.linalg.inv(peak.hessian[kept][:, kept])
    with_values = covariance[:, first:] * peak.steps[chosen]
    variances, turn = np.linalg.eigh(with_values[first:] * peak.steps[chosen, None])
    sds = np.sqrt(variances)
    values = np.zeros((len(evidence.table.start), len(sds)))
    values[peak.measured[chosen]] = turn * sds
    # The regression of every direction on an axis says how the held coefficients follow it.
    means = peak.mean_rates[:, kept] @ (with_values @ turn / sds)
    # Without a prior there is no posterior to integrate, and the Gaussian gives standard errors.
    wide = (sds > WIDE) & evidence.table.density[peak.measured[chosen]].all()
    if wide.sum() > 1:
        rotation = _towards_coordinates(turn[:, wide])
        values[:, wide] = values[:, wide] @ rotation
        means[:, wide] = means[:, wide] @ rotation
    return Axes(values, means, wide, float(np.log(sds).sum()))


class _Components:
    """The mixture's components: the fit for any θ.

    Attributes
    ----------
    matched : ndarray
        The coefficients whose covariance each component keeps.
    """

    def __init__(
        self, evidence: Evidence, mode: Mode, peak: Peak, wide: bool, correction: Correction | None
    ) -> None:
        self._evidence = evidence
        self._correction = correction
        self.tol = evidence.fit_tolerance(mode.trial, 3 * evidence.settings.tol)
        # The joint covariance gives the held coefficients unit curvature along their directions.
        # The measured one also has the determinant's, and is taken to be the same for every θ.
        count = peak.held_directions
        curvatures, axes = np.linalg.eigh(peak.hessian[:count, :count])
        self._stretch = axes / curvatures @ axes.T
        self._log_stretch = -float(np.log(curvatures).sum())
        self.matched = evidence.held[:count]
        if wide and not count:
            self.matched = evidence.objective.fixed_effects[:_MOST_MATCHED]

    def _covariance(self, trial: Trial) -> tuple[Array, Array]:
        """The matched coefficients': as the trial has it, and with the measured curvature."""
        if not len(self.matched):
            return np.empty((0, 0)), np.empty((0, 0))
        joint = self._evidence.covariance(trial, self.matched)
        if not self._stretch.size:
            return joint, joint
        root = np.linalg.cholesky(joint)
        return joint, root @ self._stretch @ root.T

    def _newton_step(self, trial: Trial) -> tuple[Array, float]:
        """The step to the held coefficients' mode, with the others following, and its gain."""
        held = self._evidence.held
        gradient = np.zeros(self._evidence.objective.dim)
        gradient[held] = trial.gradient[: len(held)]
        step = self._evidence.covariance_times(trial, gradient)
        if self._stretch.size:
            joint, measured = self._covariance(trial)
            pull = np.linalg.solve(joint, step[self.matched])
            gradient[self.matched] += np.linalg.solve(joint, measured @ pull) - pull
            step = self._evidence.covariance_times(trial, gradient)
        return step, float(trial.gradient[: len(held)] @ step[held]) / 2

    def node(self, values: Array, trial: Trial, mean: Array, gain: float = 0.0) -> Node:
        """The component that a trial stands for."""
        evidence = self._evidence
        log_density = trial.value + gain + self._log_stretch / 2
        inside = trial.x[len(evidence.held) :]
        if (values != inside).any():  # past a limit, only the hyperprior still changes
            log_density += log_hyperprior(evidence.table, np.c_[values, inside])[0].sum(0) @ [1, -1]
        if self._correction:
            log_density += self._correction(trial)
        covariance = self._covariance(trial)[1]
        return Node(
            log_density, mean, covariance, evidence.converged(trial), evidence.inclusion(trial)
        )

    def at(self, values: Array, guess: Array, near: Trial, tol: float) -> tuple[Node, Trial]:
        """The component for this θ, from a guess at its mean and a trial nearby."""
        evidence = self._evidence
        inside = np.clip(values, evidence.table.low, evidence.table.high)
        trial = evidence.fit_at(np.concatenate([guess[evidence.held], inside]), near, guess, tol)
        if not len(evidence.held):
            return self.node(values, trial, evidence.mean(trial)), trial

        # The last step's own error is a small part of its length.
        close = max(min(100 * tol * near.state.scoring.sensitivity, 0.5), 0.02)
        share = 1.0
        step, gain = self._newton_step(trial)
        for _ in range(_MOST_STEPS):
            if 2 * gain <= close**2:
                return self.node(values, trial, evidence.mean(trial) + step, gain), trial
            guess = evidence.mean(trial) + share * step
            moved = evidence.fit_at(
                np.concatenate([guess[evidence.held], inside]), trial, guess, tol
            )
            following = self._newton_step(moved)
            if following[1] < gain:
                trial = moved
                step, gain = following
            else:
                share /= 2
        return self.node(values, trial, evidence.mean(trial))._replace(converged=False), trial


def _is_unmoved(evidence: Evidence, best: Trial, peak: Peak) -> bool:
    """Whether Newton's last step is too short to change an sd, so that no new fit is needed."""
    held = evidence.held
    step = abs(peak.x - best.x)
    if peak.held_directions < len(held):
        return False
    # An sd changes by at most the share that a log sd does, or half that of a linear predictor.
    drift = step[: len(held)] @ evidence.objective.extent[held] / 2
    return bool(drift + step[len(held) :].max(initial=0) <= evidence.settings.tol / 2)


def _with_moments(form: Form, matched: Array, within: Array, between: Array) -> Form:
    """The form with the covariance ``within`` for the ``matched``, plus between betweenᵀ."""
    middle = np.eye(len(matched) + between.shape[1])
    if len(matched):
        moves = principal_moves(form, matched)
        whiten = np.linalg.inv(moves[matched])
        own = slice(len(matched))
        middle[own, own] = whiten @ within @ whiten.T - middle[own, own]
        between = np.hstack([moves, between])
    return updated(form, between, middle)


def averaged_fit(
    evidence: Evidence, mode: Mode, peak: Peak, axes: Axes, correction: Correction | None
) -> tuple[Fit, Array]:
    """The mixture over these axes as one Gaussian, and equally weighted draws of θ as rows."""
    table = evidence.table
    wide = axes.wide
    narrow = ~wide
    top = peak.x[len(evidence.held) :]
    components = _Components(evidence, mode, peak, bool(wide.any()), correction)

    def conditional(
        place: Array, neighbour: tuple[Array, Array, Trial] | None
    ) -> tuple[Node, tuple[Array, Array, Trial]]:
        origin, guess, near = neighbour or (0 * place, peak.mean, mode.trial)
        if abs(origin).max() < 2:  # further out, the mean's rates at the mode no longer hold
            guess = guess + axes.means[:, wide] @ (place - origin)
        values = top + axes.values[:, wide] @ place
        node, trial = components.at(values, guess, near, 3 * components.tol)
        return node, (place, node.mean, trial)

    draws = top[None]
    if narrow.any() and table.density.any():
        draws = top + normal_points(int(narrow.sum()), 1) @ axes.values[:, narrow].T
    if wide.any():
        mixture = integrate(conditional, int(wide.sum()))
        draws = np.clip(draws + mixture.draws @ axes.values[:, wide].T, table.low - 10, table.high)
        centre, trial = components.at(
            central_values(table, draws), peak.mean, mode.trial, components.tol
        )
    else:
        if _is_unmoved(evidence, mode.trial, peak):
            trial = mode.trial
            gain = float(trial.gradient @ (peak.x - trial.x)) / 2
            centre = components.node(trial.x[len(evidence.held) :], trial, peak.mean, gain)
        elif peak.held_directions < len(evidence.held):
            centre, trial = components.at(top, peak.mean, mode.trial, components.tol)
        else:
            x = np.concatenate([peak.x[: len(evidence.held)], np.clip(top, table.low, table.high)])
            trial = evidence.fit_at(x, mode.trial, peak.mean, components.tol)
            centre = components.node(top, trial, evidence.mean(trial))
        mixture = Mixture([centre], np.ones(1), centre.log_density, draws)

    weights = mixture.weights
    means = np.array([node.mean for node in mixture.nodes])
    mean = weights @ means
    within = sum(
        weight * node.covariance for weight, node in zip(weights, mixture.nodes, strict=True)
    )
    between = axes.means[:, narrow]
    if wide.any():
        between = np.hstack([(means - mean).T * np.sqrt(weights), between])
    fit = evidence.solved(trial).fit
    inclusion = fit.inclusion
    if inclusion is not None:
        exclusion = weights @ (1 - np.array([node.inclusion for node in mixture.nodes]))
        inclusion = np.clip(1 - exclusion, 0, 1)
    failed = weights @ [not node.converged for node in mixture.nodes]
    averaged = replace(
        fit,
        mean=mean,
        form=_with_moments(fit.form, components.matched, np.asarray(within), between),
        log_evidence=mixture.log_integral + axes.log_volume + narrow.sum() * LOG_2PI / 2,
        converged=bool(centre.converged and failed < 0.01),
        inclusion=inclusion,
        conditional=Conditional(trial.x[len(evidence.held) :], centre.mean, fit.form),
    )
    return averaged, draws
