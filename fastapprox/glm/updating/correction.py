"""An update that takes the earlier rows' quadratic again, at the point where the posterior ends.

Each round fits the batch under the quadratic that the stand-ins give at the last round's result.
That is Newton's method for the earlier rows, with the batch's own loss exact.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastapprox._cached import cached
from fastapprox._errors import FitError
from fastapprox._later import changed
from fastapprox._types import Array
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.likelihoods.pointwise import Pointwise
from fastapprox.glm.objective import Regression
from fastapprox.glm.updating.drift import Drift, Step
from fastapprox.glm.updating.pooling import is_dense, precision_matrix
from fastapprox.glm.updating.quadratic import covariance_times
from fastapprox.glm.updating.stand_ins import Expansion, StandIns
from fastapprox.glm.updating.update import Update
from fastapprox.inference.model import Fit
from fastapprox.priors.prior import GaussianPrior

_NEGLIGIBLE = 0.025  # sds; a quarter of the error that `fit` accepts
# Rows that enter with unequal weights stay so, which leaves undone this share of the chain's move.
_SAME_WEIGHT = 0.005
_MOST_ROUNDS = 20


def is_correctable(objective: Regression) -> bool:
    """Whether the prior is dense, and each row has one linear predictor with an intercept."""
    family = objective.likelihood.family
    if not isinstance(family, Pointwise) or family.quadratic or objective.levels:
        return False
    source = objective.prior.source
    return objective.rows.intercept and source is not None and is_dense(source._form)


def is_worth_correcting(step: Step, earlier: Drift) -> bool:
    """By the error of all that has changed since the last correction."""
    if not (step.fit.converged and is_dense(step.fit.form)):
        return False
    drift = step.added_to(earlier)
    move = step.move + covariance_times(step.objective, step.fit, earlier.lag)
    error = step.in_sds(step.beyond_chance(float(drift.lag @ move), step.chance))
    return error > _NEGLIGIBLE or step.reweighting(drift) > _SAME_WEIGHT


@dataclass(frozen=True, eq=False)
class Correction:
    """What stays the same in all rounds.

    Attributes
    ----------
    objective : Regression
        Under the earlier posterior.
    update : Update
    earlier : Drift
    first : GaussianPrior
        The prior with which the chain began.
    method : str
        This fit's.
    """

    objective: Regression
    update: Update
    earlier: Drift
    first: GaussianPrior
    method: str

    def settled(self, step: Step, refit: Callable[[Regression, Array], Fit]) -> Step | None:
        """The corrected ``step``, or None if the rounds fail. ``refit`` takes a starting point."""
        at = self._expansion_after(step)
        damping = 1.0
        last = math.inf
        for _ in range(_MOST_ROUNDS):
            try:
                with np.errstate(divide="raise", over="raise", invalid="raise"):
                    objective = self._objective_at(at, step.chance)
                step = Step.of(objective, refit(objective, at.mean), 1, self.objective)
            except (FloatingPointError, np.linalg.LinAlgError, FitError):
                return None
            target = self._expansion_after(step)
            gap = target.mean - at.mean
            distance = math.sqrt(abs(gap @ objective.prior.precision.times(gap)))  # in sds
            if distance < 2 * _NEGLIGIBLE:
                return step if step.fit.converged else None
            if distance > last:
                damping /= 2
            last = distance
            at = at.toward(target, damping)
        return None

    def drift_after(self, step: Step) -> Drift:
        """What a corrected step leaves.

        The stand-ins have the rows' dispersion and their mean move, but not their skewness. So the
        moves about the mean remain, and the mean as far as it changes the curvatures unequally.
        """
        earlier = self.earlier
        total = step.curvatures[0]
        # The correction has multiplied the earlier rows' curvatures, and so their sums, by this.
        factor = total / self._precision[0, 0]
        chance = earlier.chance + (factor - 1) * min(earlier.chance, earlier.square)
        earlier = earlier._replace(
            gradient=factor * earlier.gradient, square=factor * earlier.square, chance=chance
        )
        drift = step.added_to(earlier)
        mean_move = np.zeros(len(step.move))  # of their linear predictors, as an intercept's
        mean_move[0] = drift.gradient[0] / total
        evenness = 1 - self._stand_ins.unevenness(self._expansion_after(step))
        return drift._replace(
            gradient=drift.gradient - step.objective.prior.precision.times(mean_move),
            lag=np.zeros(len(mean_move)),
            square=max(drift.square - evenness * total * mean_move[0] ** 2, 0.0),
            log_noise=0.0,
        )

    def _expansion_after(self, step: Step) -> Expansion:
        mean = self.objective.prior.mean + step.move
        covariance = None
        if self.method != "laplace":
            covariance = covariance_times(step.objective, step.fit, np.eye(len(mean)))
        return Expansion(mean, covariance, step.noise_move)

    def _objective_at(self, at: Expansion, chance: float) -> Regression:
        """The batch, under the first prior times the earlier rows' quadratic at ``at``."""
        gradient, hessian = self._stand_ins.quadratic_at(at)
        form = Dense.from_precision(self._first_precision + hessian)
        mean = at.mean - form.solve(gradient + self.first.penalty(at.mean)[1])
        centring = self.objective.centring
        prior = GaussianPrior.from_gaussian(Gaussian._of(mean, form, centring), centring)
        return replace(self.objective, prior=prior, likelihood=self._likelihood_at(at, chance))

    def _likelihood_at(self, at: Expansion, chance: float) -> Likelihood:
        """With the dispersion's prior moved, since a move beyond chance adds to the residuals.

        That prior's variance is one over twice the earlier rows' number.
        """
        likelihood = self.objective.likelihood
        dispersion = likelihood.dispersion
        if dispersion is None or dispersion.prior is None:
            return likelihood
        excess = self._stand_ins.deviance_at(at.mean) - chance
        share = likelihood.dispersed.typical_share(likelihood.share[0])
        growth = max(1 + 2 * dispersion.prior**2 * share * excess, 0.5)
        start = dispersion.start + math.log(growth) / 2
        return changed(likelihood, dispersion=replace(dispersion, start=start))

    @cached
    def _stand_ins(self) -> StandIns:
        """Taken where the rows' quadratic was, on average."""
        prior = self.objective.prior
        precision = self._precision
        covariance = Dense.from_precision(precision.copy()).solve(np.eye(len(precision)))
        mean = prior.mean - covariance @ self.earlier.lag
        update = self.update
        before = Expansion(mean, covariance if update.averaged else None, -self.earlier.log_noise)
        gradient = prior.penalty(mean)[1] - self.first.penalty(mean)[1]
        hessian = precision - self._first_precision
        stand_ins = StandIns.of(self.objective.likelihood, gradient, hessian, update.offset, before)
        return stand_ins.counting(update.weight, covariance)

    @cached
    def _precision(self) -> Array:
        return precision_matrix(self.objective.prior)

    @cached
    def _first_precision(self) -> Array:
        return precision_matrix(self.first)
