"""The components of the posterior's mixture: the fit for any value of the hyperparameters θ.

Under Laplace's method the fixed effects are *held* in each trial, so a component must also move
them to their mode. Those whose curvature the search *measured* are given that curvature.
"""

import math
from copy import copy

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.glm.hierarchy.axes import Axes
from fastapprox.glm.hierarchy.evidence import Evidence
from fastapprox.glm.objective import Regression
from fastapprox.inference.integration.nodes import Node
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.kernels.hyper.peak import Peak
from fastapprox.kernels.linalg import cholesky, inverse_cholesky
from fastapprox.priors.hyperparameters import log_hyperprior

_MOST_MATCHED = 200  # coefficients whose covariance is the mixture's exactly
_LARGE = 8  # times the rows of an average level
_MOST_LARGE = 16  # such levels of one term
_LEAST_UNEXPLAINED = 1e-9  # share of a variance, below which a covariance has too few digits
_FEW_AXES = 1  # that are wide. Two take a lattice of about a hundred nodes.
_MOST_STEPS = 20  # in the held coefficients, for one θ


def _is_regular(covariance: Array) -> bool:
    """Whether no coefficient is nearly determined by the others, as under a tiny noise."""
    try:
        unexplained = cholesky(covariance).diagonal() ** 2
    except np.linalg.LinAlgError:
        return False
    return bool((unexplained > _LEAST_UNEXPLAINED * covariance.diagonal()).all())


def _unlike_levels(objective: Regression, is_wide: Array, room: int) -> Array:
    """The positions of group effects whose variance no central θ would give.

    They are those of terms with a hyperparameter that ``is_wide``. Small terms are taken whole, and
    of the others the few levels that have far more rows than most.
    """
    learned = objective.terms.learned()
    terms = [term.positions for term, own in learned if term.is_group_term and is_wide[own].any()]
    firsts = np.arange(0, objective.dim, objective.rows.p)[:, None]  # of each linear predictor
    room //= len(firsts)
    chosen = np.empty(0, np.int64)
    for positions in sorted(terms, key=len):
        if len(chosen) + len(positions) > room and objective.density is not None:
            shares = objective.density[positions - objective.rows.intercept]
            largest = np.argsort(-shares, kind="stable")[:_MOST_LARGE]
            positions = positions[largest[shares[largest] > _LARGE * shares.mean()]]
        if len(chosen) + len(positions) <= room:
            chosen = np.append(chosen, positions)
    return (firsts + chosen).ravel()


class Components:
    """Makes a `Node` for a θ: its log density, and the coefficients' mean and covariance there.

    Attributes
    ----------
    evidence : Evidence
    peak : Peak
    top : Trial
        That which stands for the peak.
    tol : float
        That of the central fit, whose covariance the posterior keeps.
    matched : ndarray
        The coefficients whose covariance each component keeps. The measured ones come first.
    """

    def __init__(self, evidence: Evidence, peak: Peak, top: Trial, axes: Axes) -> None:
        self.evidence = evidence
        self.peak = peak
        self.top = top
        self.tol = evidence.fit_tolerance(top, 3 * evidence.settings.tol)
        # The joint covariance gives the held coefficients unit curvature along their directions.
        # The measured one also has the determinant's, and is taken to be the same for every θ.
        count = peak.held_count
        self._excess = np.empty((0, 0))  # of their whitened covariance over the identity
        self._whitened_log_det = 0.0
        if count:
            root = inverse_cholesky(peak.hessian[:count, :count].copy())
            self._excess = root.T @ root - np.eye(count)
            self._whitened_log_det = 2 * sum(map(math.log, root.diagonal().tolist()))
        self._measured = evidence.held[:count]
        self.matched = self._measured
        self._has_many_nodes = axes.wide_count > _FEW_AXES
        if axes.wide_count:
            self.matched = self._worth_matching(axes.is_wide)

    def by(self, evidence: Evidence, top: Trial) -> "Components":
        """Those that a like evidence gives, from its trial at the same place."""
        other = copy(self)
        other.evidence = evidence
        other.top = top
        return other

    def _worth_matching(self, is_wide: Array) -> Array:
        """The fixed effects, and then the levels whose variances change most with θ."""
        objective = self.evidence.objective
        others = np.setdiff1d(objective.fixed_effects, self._measured, assume_unique=True)
        fixed = np.append(self._measured, others[: max(_MOST_MATCHED - len(self._measured), 0)])
        matched = np.append(fixed, _unlike_levels(objective, is_wide, _MOST_MATCHED - len(fixed)))
        if len(matched) == len(fixed) or _is_regular(self.evidence.covariance(self.top, matched)):
            return matched
        return fixed

    def _covariance(self, trial: Trial, positions: Array) -> tuple[Array, Array]:
        """Of these coefficients: as the trial has it, and with the measured curvature."""
        if not len(positions):
            return np.empty((0, 0)), np.empty((0, 0))
        joint = self.evidence.covariance(trial, positions)
        if not (count := len(self._measured)):
            return joint, joint
        # These columns move the measured coefficients by one sd each, and the others follow.
        moves = joint[:, :count] @ inverse_cholesky(joint[:count, :count].copy()).T
        return joint, joint + moves @ self._excess @ moves.T

    def _newton_step(self, trial: Trial) -> tuple[Array, float]:
        """The step to the held coefficients' mode, with the others following, and its gain."""
        held = self.evidence.held
        gradient = np.zeros(self.evidence.objective.dim)
        gradient[held] = trial.gradient[: len(held)]
        step = self.evidence.covariance_times(trial, gradient)
        if self._excess.size:
            at = self._measured
            joint, measured = self._covariance(trial, at)
            # The gradient that the measured ones have once the others follow is replaced by that
            # for which the joint covariance gives the step of their own curvature.
            marginal = np.linalg.solve(joint, step[at])
            gradient[at] += np.linalg.solve(joint, measured @ marginal) - marginal
            step = self.evidence.covariance_times(trial, gradient)
        return step, float(trial.gradient[: len(held)] @ step[held]) / 2

    def _correction(self, trial: Trial) -> float:
        """The evidence's. It costs more than the fit, so over many nodes its tangent serves."""
        if not self._has_many_nodes:
            return self.evidence.correction(trial)
        moves = self.evidence.hyperparameters_in(trial.x - self.top.x)
        return self._correction_at_top + float(self.correction_slopes @ moves)

    @cached
    def correction_slopes(self) -> Array:
        """Those in θ of the evidence's correction, which a trial's gradient leaves out."""
        peak = self.peak
        slopes = np.zeros(len(self.evidence.table.start))
        slopes[peak.measured] = peak.correction_rates[peak.held_count :] / peak.steps
        return slopes

    @cached
    def _correction_at_top(self) -> float:
        return self.evidence.correction(self.top)

    def _node(self, values: Array, trial: Trial, mean: Array, gain: float = 0.0) -> Node:
        """The component that a trial stands for, if a last step would add ``gain`` to its value."""
        evidence = self.evidence
        log_density = trial.value + gain + self._whitened_log_det / 2
        inside = evidence.hyperparameters_in(trial.x)
        if values.tolist() != inside.tolist():  # past a limit, only the hyperprior still changes
            there, here = log_hyperprior(evidence.table, np.c_[values, inside])[0].sum(0)
            log_density += there - here
        log_density += self._correction(trial)
        covariance = self._covariance(trial, self.matched)[1]
        return Node(
            log_density, mean, covariance, evidence.converged(trial), evidence.inclusion(trial)
        )

    def _fit(self, values: Array, guess: Array, near: Trial, tol: float) -> Trial:
        """The fit for this θ, with the held coefficients as the guess at the mean has them."""
        evidence = self.evidence
        inside = np.minimum(np.maximum(values, evidence.table.low), evidence.table.high)
        return evidence.fit_at(np.concatenate([guess[evidence.held], inside]), near, guess, tol)

    def at(self, values: Array, guess: Array, near: Trial, tol: float) -> tuple[Node, Trial]:
        """The component for this θ, from a guess at its mean and a trial nearby."""
        return self._with_held_settled(values, self._fit(values, guess, near, tol), tol)

    def _with_held_settled(self, values: Array, trial: Trial, tol: float) -> tuple[Node, Trial]:
        """From a trial at this θ, by Newton's steps in the held coefficients."""
        evidence = self.evidence
        if not len(evidence.held):
            return self._node(values, trial, evidence.mean(trial)), trial

        # The last step is taken without a fit. Its error is about a hundredth of its length, which
        # must be under half an sd for that to hold.
        close = max(min(100 * tol * trial.state.scoring.sensitivity, 0.5), 0.02)
        share = 1.0
        step, gain = self._newton_step(trial)
        for _ in range(_MOST_STEPS):
            if 2 * gain <= close**2:
                return self._node(values, trial, evidence.mean(trial) + step, gain), trial
            moved = self._fit(values, evidence.mean(trial) + share * step, trial, tol)
            next_step, next_gain = self._newton_step(moved)
            if next_gain < gain:
                trial = moved
                step = next_step
                gain = next_gain
                share = min(1.5 * share, 1.0)
            else:
                share /= 2
        return self._node(values, trial, evidence.mean(trial))._replace(converged=False), trial

    def at_top(self) -> tuple[Node, Trial]:
        """The component at the top of the parabola, with as few new fits as will do."""
        peak = self.peak
        top = self.top
        values = self.evidence.hyperparameters_in(top.x)
        if peak.held_count < len(self.evidence.held):  # the parabola has not placed them all
            return self._with_held_settled(values, top, self.tol)
        return self._node(values, top, peak.conditional_mean, peak.value - top.value), top
