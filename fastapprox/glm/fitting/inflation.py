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
from fastapprox.gaussian.factored import Factored
from fastapprox.gaussian.low_rank import LowRank
from fastapprox.glm.building.default_prior.learned import EVENTS_TO_LEARN, between
from fastapprox.glm.diagnosing.skew import likelihood_of, skew_gradient
from fastapprox.glm.fitting.pilots import Pilot, Stage
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.inference.noise import BINARY, CLASSES
from fastapprox.kernels.linalg import eigh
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


class _Whitened(NamedTuple):
    """The default slopes in a fit.

    Attributes
    ----------
    sd : ndarray
        The prior's, for all the coefficients.
    whitener : ndarray
        From the slopes to the coordinates in which Q = I.
    mean : ndarray
        m, in those.
    axes, precisions : ndarray
        The eigenvectors and eigenvalues of P.
    """

    sd: Array
    whitener: Array
    mean: Array
    axes: Array
    precisions: Array

    def inner(self, move: Array) -> float:
        """mᵀ P move."""
        return float((self.mean @ self.axes * self.precisions) @ (move @ self.axes))

    @property
    def distance(self) -> float:
        """Of m from zero, in posterior sds."""
        return math.sqrt(max(self.inner(self.mean), 1e-300))

    @property
    def informed(self) -> float:
        """The effective number of slopes that the rows decide."""
        return float(np.sum(1 - 1 / self.precisions))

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
        Those of the default slopes, but for independent ones whose columns are empty.
    extent : float
        How much of the inflation is to be cancelled with so many slopes and events, from 0 to 1.
    """

    positions: Array
    extent: float

    @classmethod
    def of(cls, objective: Regression) -> "Inflation | None":
        """None, unless a single linear predictor has many default slopes.

        Group effects and large factors are left to their own priors, which pool them.
        """
        terms = objective.terms
        likelihood = objective.observations
        noise = likelihood.family.noise
        if len(terms.defaults) <= _SLOPES[0] or noise not in (BINARY, CLASSES):
            return None
        if objective.predictors > 1 or objective.levels or terms.spiked:
            return None
        assert objective.density is not None
        positions = terms.defaults[objective.density[terms.defaults - objective.rows.p] > 0]
        count = max(len(positions), 1)
        for_each = max(likelihood.total * noise.events(likelihood.share), 1.0) / count
        extent = between(count, *_SLOPES) * between(for_each, *_EVENTS_FOR_EACH)
        # Once a learned scale is free between its limits, it cancels the bias itself.
        is_free = count >= likelihood.family.crowded[1] and for_each < EVENTS_TO_LEARN[1]
        if not extent or is_free or count > min(_MOST_SLOPES, likelihood.total):
            return None
        has_large_factor = any(isinstance(block, LowRank) for _, block in objective.prior.blocks)
        if has_large_factor:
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
            kept = slopes.inner(slopes.whitener @ fit.mean[self.positions]) / slopes.distance**2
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
        contrasts = np.zeros((objective.dim, len(at)))
        contrasts[at] = whitener.T
        variances, axes = eigh(contrasts.T @ fit.form.solve(contrasts))
        precisions = 1 / np.clip(variances, 1e-15, 1)
        return _Whitened(sd, whitener, whitener @ fit.mean[at], axes, precisions)

    def _inflation(self, objective: Regression, fit: Fit, slopes: _Whitened) -> float:
        """2 mᵀ P δ."""
        likelihood = likelihood_of(objective, fit)
        rows = likelihood.rows
        variances = fit.form.variance_pass(rows)
        gradient = skew_gradient(rows, likelihood.family, fit.mean, variances, likelihood.data)
        return -2 * slopes.inner(slopes.whitener @ fit.form.solve(gradient)[self.positions])

    def _under(self, objective: Regression, slopes: _Whitened, block: Factored) -> Regression:
        """With this block in place of the default slopes' terms. A learned scale is then held."""
        terms = objective.terms
        at = self.positions
        stated = [term for term in terms.terms[1:] if term.positions[0] not in terms.defaults]
        known = np.setdiff1d(np.union1d(terms.independent.positions, terms.defaults), at)
        independent = Fixed(known, objective.prior.mean[known], slopes.sd[known])
        tied = FixedCorrelated(at, np.zeros(len(at)), block)
        return objective.under(replace(terms, terms=(independent, tied, *stated), provisional=True))


def _unexplained(objective: Regression, fit: Fit, slopes: _Whitened) -> float:
    """The loss to expect on as many new rows, by Akaike's rule, over that without slopes."""
    fitted = likelihood_of(objective, fit).evaluate(fit.mean).loss
    constant = objective.likelihood.evaluate(objective.baseline()).loss
    return max((fitted + slopes.informed) / constant, 1e-300)
