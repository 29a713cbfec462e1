"""Less room in the default prior of a model of classes, where many columns inflate every slope.

Chance helps to separate the classes, so maximum likelihood overstates all slopes by a share that
grows with the coefficients for each event. To first order that bias equals the move δ from the
posterior's mode to its mean. So under a wide prior the mode is δ too large, and the mean 2 δ.

A share ρ of the rows' own precision H, added to the prior's Q, shrinks every slope by that share,
however the columns correlate. It is a Gaussian counterpart of Firth's penalty. Measured along the
mode m by P = H + Q, the mean is too large by the share ρ = (2 mᵀ P δ - mᵀ Q m) / mᵀ P m.

All this is done in the coordinates in which the prior is standard normal, so that Q = I. In the
user's own, products of years would be collinear to working precision.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.variances import by_factor
from fastapprox.gaussian.exchangeable import uncoupling_root
from fastapprox.gaussian.factored import Factored
from fastapprox.gaussian.low_rank import LowRank
from fastapprox.glm.building.default_prior.learned import as_features, between
from fastapprox.glm.diagnosing.skew import likelihood_of, skew_gradient
from fastapprox.glm.fitting.pilots import Pilot, Stage
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.kernels.linalg import eigh, inverse_cholesky
from fastapprox.priors.known import FixedCorrelated
from fastapprox.priors.terms import Fixed

# Each pair leads from no shrinkage to all of it.
_SLOPES = 6.0, 14.0  # with fewer, the bias lies in single columns more than in all together
_EVENTS_FOR_EACH = 40.0, 20.0  # with plenty, the default prior agrees with maximum likelihood
_BIASES = 0.3, 1.1  # of the mean along m, in posterior sds
_UNEXPLAINED = 0.15, 0.35  # share of a constant's loss; with less, the classes truly lie apart

_MARGIN = 0.9  # by which a user's fit must clear the least bias, since its method may differ
_MOST_SLOPES = 1024
_MOST_SHARE = 0.3  # ρ in one round, since a first-order estimate overshoots once it is large
_MOST_ROUNDS = 3
_LEAST_VARIANCE = 1e-12
_PROBES = 64  # directions in a root of the covariance, of which only a trace is needed


class _Whitened(NamedTuple):
    """The default slopes in a fit.

    Attributes
    ----------
    sd : ndarray
        The prior's, for all of one linear predictor's coefficients.
    whitener : ndarray
        From its slopes to the coordinates in which Q = I.
    contrasts : ndarray
        The same for all the linear predictors, as columns with a row for every coefficient.
    responses : ndarray
        The posterior covariance times those.
    mean : ndarray
        m, in those coordinates.
    axes, precisions : ndarray
        The eigenvectors and eigenvalues of P. Classes share a prior, so they share their mean P.
    """

    sd: Array
    whitener: Array
    contrasts: Array
    responses: Array
    mean: Array
    axes: Array
    precisions: Array

    def inner(self, move: Array) -> float:
        """mᵀ P move."""
        ours, theirs = np.reshape([self.mean, move], (2, -1, len(self.axes))) @ self.axes
        return float(np.sum(ours * self.precisions * theirs))

    @property
    def distance(self) -> float:
        """Of m from zero, in posterior sds."""
        return math.sqrt(max(self.inner(self.mean), 1e-300))

    @property
    def informed(self) -> float:
        """The effective number of slopes that the rows decide."""
        return len(self.mean) * float(np.mean(1 - 1 / self.precisions))

    def bias(self, inflation: float) -> float:
        """In posterior sds along m, given 2 mᵀ P δ."""
        return (inflation - float(self.mean @ self.mean)) / self.distance

    def narrowed(self, share: float, power: float) -> Factored:
        """The slopes' prior with the precision (I + share H), to this power."""
        stretches = (1 + share * (self.precisions - 1)) ** (power / 2)
        whitener = (self.axes * stretches) @ (self.axes.T @ self.whitener)
        root = np.linalg.solve(self.whitener, self.axes / stretches)
        log_det = np.linalg.slogdet(self.whitener)[1] + np.log(stretches).sum()
        return Factored(whitener, np.linalg.norm(root, axis=1), float(log_det))


@dataclass(frozen=True, eq=False)
class Inflation:
    """A default prior that may have to narrow.

    Attributes
    ----------
    positions : ndarray
        Those of the default slopes, but for a large factor's and those of empty columns.
    extent : float
        How much of the inflation is to be cancelled with so many slopes and events, from 0 to 1.
    """

    positions: Array
    extent: float

    @classmethod
    def of(cls, objective: Regression) -> "Inflation | None":
        """None, unless a model of classes has many default slopes."""
        terms = objective.terms
        likelihood = objective.observations
        is_few = objective.predictors * len(terms.defaults) <= _SLOPES[0]
        if is_few or not likelihood.family.noise.is_class or terms.spiked:
            return None
        if terms.learning == 1:  # a scale that is free between its limits cancels the bias itself
            return None
        assert objective.density is not None
        positions = terms.defaults[objective.density[terms.defaults - objective.rows.p] > 0]
        for own, _ in _large_factors(objective):
            positions = np.setdiff1d(positions, own)
        count = max(objective.predictors * len(positions), 1)
        for_each = max(likelihood.events, 1.0) / count
        extent = between(count, *_SLOPES) * between(for_each, *_EVENTS_FOR_EACH)
        if objective.predictors > 1:  # a mean field fits many classes far sooner than a pilot
            extent *= max(1 - 2 * as_features(count, objective.predictors), 0.0)
        if not extent or count > min(_MOST_SLOPES, likelihood.total):
            return None
        if terms.tied:
            positions = np.union1d(positions, terms.tied.positions)
        return cls(positions, extent)

    def applied(self, given: Stage) -> Stage:
        """Under the prior that these data need."""
        slopes = None
        if fit := given.usual_fit:
            if fit.form.name == "implicit":
                return given
            # Each informed slope adds to 2 mᵀ P δ a weighted mean of η tanh(η / 2) over the linear
            # predictors η. That rises to 1 as they spread, for a logit.
            slopes = self._whitened(given.objective, fit)
            if slopes.bias(self.extent * slopes.informed) < _MARGIN * _BIASES[0]:
                return given
        first = Pilot().fitted(given)
        if first.fit is None or first.fit.form.name == "implicit":
            return given
        if slopes is None or first is not given:
            slopes = self._whitened(first.objective, first.fit)
        return self._narrowed(first, first.fit, slopes)

    def _narrowed(self, first: Stage, fit: Fit, slopes: _Whitened) -> Stage:
        """From the first pilot's stage, with its fit and slopes."""
        stage = first
        first_evidence = fit.log_evidence
        extent = self.extent * between(_unexplained(stage.objective, fit, slopes), *_UNEXPLAINED)
        freedom = 0.0
        for _ in range(_MOST_ROUNDS):
            inflation = self._inflation(stage.objective, fit, slopes)
            bias = slopes.bias(extent * inflation)
            if not bias > _BIASES[0]:
                break
            share = min(bias / slopes.distance, _MOST_SHARE)
            power = between(bias, *_BIASES)
            narrower = self._under(stage.objective, slopes, slopes.narrowed(share, power))
            following = Pilot().fitted(Stage(narrower, notes=first.notes), fit.mean)
            if following.fit is None:
                break
            stage = following
            fit = following.fit
            # H and ρ fall as m grows, so a row that moves m is shrunk the less for it.
            kept = slopes.inner(fit.mean @ slopes.contrasts) / slopes.distance**2
            freedom += (1 / kept - 1) * (inflation + 2)
            if share < _MOST_SHARE:
                break
            slopes = self._whitened(narrower, fit)
        if stage is first:
            return first
        # This prior corrects estimates, and was fitted to y. Models compare under the given one.
        given = first.objective.terms
        terms = replace(
            stage.objective.terms,
            freedom=given.freedom + freedom,
            optimism=given.optimism + fit.log_evidence - first_evidence,
        )
        return stage._replace(objective=stage.objective.under(terms))

    def _whitened(self, objective: Regression, fit: Fit) -> _Whitened:
        at = self.positions
        conditional = fit.conditional
        sd = (objective.prior_at(conditional.values) if conditional else objective.prior).sd
        assert sd is not None
        whitener = objective.terms.whitener(at, sd)
        m = objective.predictors
        picks = np.zeros((objective.rows.p, len(at)))
        picks[at] = whitener.T
        contrasts = np.kron(uncoupling_root(m), picks)
        responses = fit.form.solve(contrasts)
        covariances = (contrasts.T @ responses).reshape(m, len(at), m, len(at))
        variances, axes = eigh(covariances.trace(0, 0, 2) / m)
        precisions = 1 / np.clip(variances, _LEAST_VARIANCE, 1)
        mean = fit.mean @ contrasts
        return _Whitened(sd, whitener, contrasts, responses, mean, axes, precisions)

    def _inflation(self, objective: Regression, fit: Fit, slopes: _Whitened) -> float:
        """2 mᵀ P δ."""
        likelihood = likelihood_of(objective, fit)
        rows = likelihood.rows
        root = _thinned(_unpooled_root(objective, fit, slopes))
        variances = by_factor(rows, root, objective.predictors)
        gradient = skew_gradient(rows, likelihood.family, fit.mean, variances, likelihood.data)
        return -2 * slopes.inner(gradient @ slopes.responses)

    def _under(self, objective: Regression, slopes: _Whitened, block: Factored) -> Regression:
        """With this block in place of the default slopes' terms. A learned scale is then held."""
        terms = objective.terms
        at = self.positions
        kept = [term for term in terms.terms[1:] if not np.isin(term.positions, at).any()]
        covered = np.concatenate([at, *(term.positions for term in kept)])
        known = np.setdiff1d(np.union1d(terms.independent.positions, terms.defaults), covered)
        independent = Fixed(known, objective.prior.mean[known], slopes.sd[known])
        tied = FixedCorrelated(at, np.zeros(len(at)), block)
        return objective.under(replace(terms, terms=(independent, tied, *kept), provisional=True))


def _large_factors(objective: Regression) -> list[tuple[Array, LowRank]]:
    """Their positions, and their prior."""
    return [(own, block) for own, block in objective.prior.blocks if isinstance(block, LowRank)]


def _unpooled_root(objective: Regression, fit: Fit, slopes: _Whitened) -> Array:
    """A root of the covariance that is due to coefficients with a wide prior, as the rest follow.

    Those are the slopes, and the few directions in which large factors have room. Levels whose
    prior suits them inflate nothing.
    """
    contrasts = slopes.contrasts
    responses = slopes.responses
    for own, block in _large_factors(objective):
        picks = np.zeros((objective.rows.p, len(block.change)))
        picks[own] = block.base.times(block.directions)
        more = np.kron(np.eye(objective.predictors), picks)
        contrasts = np.hstack([contrasts, more])
        responses = np.hstack([responses, fit.form.solve(more)])
    covariance = contrasts.T @ responses + _LEAST_VARIANCE * np.eye(contrasts.shape[1])
    return responses @ inverse_cholesky(covariance).T


def _thinned(root: Array) -> Array:
    """A few random sums of its columns, if they are many. That is Hutchinson's trace estimator."""
    if root.shape[1] <= 4 * _PROBES:
        return root
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (root.shape[1], _PROBES))
    return root @ signs / math.sqrt(_PROBES)


def _unexplained(objective: Regression, fit: Fit, slopes: _Whitened) -> float:
    """The loss to expect on as many new rows, by Akaike's rule, over that without slopes."""
    fitted = likelihood_of(objective, fit).evaluate(fit.mean).loss
    constant = objective.likelihood.evaluate(objective.baseline()).loss
    return max((fitted + slopes.informed) / constant, 1e-300)
