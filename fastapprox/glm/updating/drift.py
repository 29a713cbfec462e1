"""How far a chain of updates may be from one fit to all its rows.

A row enters the Gaussian as a quadratic, taken at the linear predictor of that time. Its curvature
τ changes by up to a factor of e for each unit that the predictor moves, so after a move u its slope
is off by up to about τ u² / 2. Summed over the rows, that is a gradient which the chain lacks. The
precisions give Σ τ u² with no rows, and a chain carries it from step to step.

That is the first term of a series, which says nothing where the predictors were uncertain by 1 or
more, as those of separated rows are. One fit would also weigh the earlier rows by the latest
dispersion, and take the default prior's scales from all the rows. Each of the four is a term of the
error, in posterior sds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.gaussian.form import Precision, units
from fastapprox.glm.objective import Regression
from fastapprox.glm.updating.contradiction import MOST_COMPARED, at_fitted_values
from fastapprox.glm.updating.overturning import refuse_overturning
from fastapprox.glm.updating.pooling import is_dense
from fastapprox.glm.updating.quadratic import between, mean_of, mean_square
from fastapprox.inference.model import Fit
from fastapprox.kernels.hyper.scoring import NORMAL
from fastapprox.priors.prior import GaussianPrior

_ALARMING = 0.5  # sds, as for Laplace's own error
_FEW_EVENTS = 2  # as Σ τ, which is about the number of rows in the rarer class
_TINY = 1e-12
_MOST_BETWEEN = 0.99  # of a column's variance


class Drift(NamedTuple):
    """What has changed since each of the earlier rows entered the Gaussian.

    Attributes
    ----------
    gradient : ndarray of shape (dim,)
        Σ τ u z over the rows z. It has signs, so a chain that moves back undoes its drift.
    lag : ndarray of shape (dim,)
        The same, for the moves since the rows' quadratic was last taken again.
    square : float
        Σ τ u².
    chance : float
        The expected value of ``square``, for rows in random order.
    log_noise : float
        The change in the log of the noise's sd, averaged over the rows.
    first_share : float
        The share of the rows from which the first prior took its scales.
    """

    gradient: Array
    lag: Array
    square: float = 0.0
    chance: float = 0.0
    log_noise: float = 0.0
    first_share: float = 1.0

    def mapped(self, change: Callable[[Array], Array]) -> "Drift":
        """With its two vectors in other coordinates."""
        return self._replace(gradient=change(self.gradient), lag=change(self.lag))


class DefaultPrior(NamedTuple):
    """A chain's ``first`` prior, and the positions of any large factors' ``dummies`` in it."""

    first: GaussianPrior
    dummies: Array


class ChainError(NamedTuple):
    """The distance from one fit, in posterior sds, by its cause."""

    curvature: float = 0.0
    dispersion: float = 0.0
    prior: float = 0.0
    vagueness: float = 0.0

    @property
    def size(self) -> float:
        """Of all together, which have no reason to point the same way."""
        return math.hypot(*self)

    @property
    def message(self) -> str:
        """For a warning."""
        causes = (
            "the posterior has moved far from where its Gaussian took them",
            "their weight in its Gaussian rests on another shape or noise_sd",
            "the default prior took its scales from the first of them alone",
            "its Gaussian is a poor summary of them, since they were few or nearly separated",
        )
        # The estimate is the first term of a series, and overshoots once it is large.
        size = f"about {self.size:.1f} sd" if self.size < 1 else "an sd or more"
        return (
            f"This update may be off by {size} from one fit to all the rows: prior no longer has "
            f"the earlier rows, and {causes[int(np.argmax(self))]}. Use larger batches in random "
            "order, fit all the rows at once, or save a short chain with keep_rows=True. If the "
            "truth drifts, pass prior=post.forget(keep)."
        )


@dataclass(frozen=True, eq=False)
class Step:
    """One update, in the coordinates of its objective.

    Attributes
    ----------
    objective : Regression
    fit : Fit
        Both at the hyperparameters that the fit found.
    move : ndarray
        Of the mean.
    noise_move : float
        Of the log of the noise's sd.
    intercepts : ndarray
        Their positions, or those of the cutpoints.
    origin : GaussianPrior
        The earlier posterior, before any correction.
    """

    objective: Regression
    fit: Fit
    move: Array
    noise_move: float
    intercepts: Array
    origin: GaussianPrior

    @classmethod
    def of(
        cls, objective: Regression, fit: Fit, leading: int, origin: Regression | None = None
    ) -> "Step":
        """From the priors of ``origin``, or else of ``objective``, to the fit.

        Each linear predictor's coefficients begin with ``leading`` intercepts.
        """
        objective, fit = at_fitted_values(objective, fit)
        origin = origin or objective
        dispersion = origin.likelihood.dispersion
        noise_move = 0.0
        if dispersion and dispersion.density == NORMAL and fit.conditional:
            noise_move = float(fit.conditional.values[-1]) - dispersion.start
        move = mean_of(objective, fit) - origin.prior.mean
        intercepts = np.arange(0, objective.dim, objective.rows.p)[:, None] + np.arange(leading)
        return cls(objective, fit, move, noise_move, intercepts.ravel(), origin.prior)

    @cached
    def gradient(self) -> Array:
        """That of the prior's loss, after the move."""
        return self.objective.prior.precision.times(self.move)

    @cached
    def chance(self) -> float:
        """The expected square of the move, in prior sds.

        A direction whose precision grows r times adds 1 - 1 / r, and the determinants give the
        mean of log r over the directions that the batch can inform.
        """
        objective = self.objective
        before = objective.prior.precision.without_solves().log_det
        gain = max(self.fit.form.without_solves().log_det - before, 0.0)
        directions = min(objective.dim, objective.rows.n * objective.predictors)
        return -directions * math.expm1(-gain / directions)

    @property
    def leverage(self) -> float:
        """Σ τ v over the earlier rows, where v is the variance of a linear predictor.

        It is the number of directions in which the batch adds its share of the precision, as far
        as the rows, and not the prior, inform the coefficients.
        """
        count = min(self.chance / max(self.batch_share, _TINY), self.directions)
        return count**2 / self.directions

    @property
    def batch_share(self) -> float:
        """Of Σ τ."""
        before, after = self.curvatures
        return 1 - before / after

    @property
    def directions(self) -> float:
        """How many there are in which the earlier rows' quadratic can be off."""
        return self.objective.dim

    @cached
    def curvatures(self) -> tuple[float, float]:
        """Σ τ before the batch and after it: the precision of the least known intercept."""
        before = self._curvature(self.objective.prior.precision)
        return before, max(before, self._curvature(self.fit.form))

    def _curvature(self, precision: Precision) -> float:
        if len(self.intercepts):
            return float(precision.precision_diagonal()[self.intercepts].min())
        mean = mean_of(self.objective, self.fit)
        size = mean_square(self.objective, mean)
        return float(mean @ precision.times(mean)) / size if size else 1.0

    def added_to(self, earlier: Drift) -> Drift:
        """The drift after this step."""
        before, after = self.curvatures
        square = earlier.square + float((2 * earlier.gradient + self.gradient) @ self.move)
        return Drift(
            earlier.gradient + self.gradient,
            earlier.lag + self.gradient,
            max(square, 0.0),
            earlier.chance + self.chance,
            (earlier.log_noise + self.noise_move) * before / after,
            earlier.first_share * before / after,
        )

    def beyond_chance(self, square: float, chance: float) -> float:
        """The part of Σ τ u² that makes an error, for each intercept.

        VI and EP have allowed for its expected value. The excess over that is taken to be at least
        its chi-squared sd, as far as the rows, and not the prior, inform the coefficients.
        """
        count = max(len(self.intercepts), 1)
        informed = min(chance / self.directions, 1.0)
        return max((square - chance) / count, informed * math.sqrt(2 * chance / count))

    def in_sds(self, square: float) -> float:
        """The missing gradient Σ τ u² / 2, over the square root of the precision Σ τ."""
        return square / (2 * math.sqrt(self.curvatures[1]))

    def reweighting(self, drift: Drift) -> float:
        """The log of the factor by which the latest dispersion would change the rows' weight."""
        likelihood = self.objective.likelihood
        if not (likelihood.dispersion and drift.log_noise):
            return 0.0
        wider = likelihood.dispersed.at(likelihood.dispersion.start + max(self.noise_move, 0))
        share = wider.typical_share(likelihood.share[0])  # of the variance, the dispersion's part
        return -math.log(1 - share + share * math.exp(-2 * abs(drift.log_noise)))

    def doubts(
        self, drift: Drift, weight: float, default_prior: DefaultPrior | None
    ) -> tuple[str, ...]:
        """A warning if the `error` is large. It raises if the result would mean nothing."""
        error = self.error(drift, weight, default_prior)
        if error.size <= _ALARMING:
            return ()
        if self._curvature(self.origin.precision) < _FEW_EVENTS:
            mean = mean_of(self.objective, self.fit)
            refuse_overturning(self.objective, self.origin.mean, mean, weight)
        return (error.message,)

    def error(self, drift: Drift, weight: float, default_prior: DefaultPrior | None) -> ChainError:
        """After this step the chain has ``drift``, and rows of this ``weight``.

        Its first prior is given if that is the default.
        """
        objective = self.objective
        fixed = objective.fixed_effects
        prior = 0.0
        if default_prior is not None:
            first, dummies = default_prior
            prior = (1 - drift.first_share) * self._shrinkage(first, fixed)
            if len(dummies):
                prior = max(prior, self._confounding(first, dummies))
        if len(fixed) > MOST_COMPARED:  # among so many, some rare column is always far off
            fixed = self.intercepts
        precisions, gradient = self._about_weighted_means(drift.gradient, fixed)
        moves = abs(gradient) / np.sqrt(precisions)  # in sds, with the other slopes held

        # A wrong weight changes the sds, and leaves undone that share of each move.
        dispersion = math.expm1(self.reweighting(drift)) * moves.max(initial=1.0)
        curvature = self._curvature_error(drift, fixed, precisions, moves)
        return ChainError(curvature, dispersion, prior, self._vagueness(weight))

    def _about_weighted_means(self, gradient: Array, fixed: Array) -> tuple[Array, Array]:
        """The precisions of these coefficients and their gradient, with the intercepts free.

        That centres each column as the curvatures weigh it. About any other centre, a level that
        the earlier rows separated would borrow the intercept's precision.
        """
        precision = self.objective.prior.precision
        diagonal = precision.precision_diagonal()[fixed]
        intercepts = self.intercepts
        is_slope = ~np.isin(fixed, intercepts)
        if not (len(intercepts) and is_slope.any()):
            return diagonal, gradient[fixed]
        columns = precision.times(units(len(gradient), intercepts))
        means = is_slope[:, None] * np.linalg.lstsq(columns[intercepts], columns[fixed].T)[0].T
        left = np.maximum(diagonal - np.vecdot(means, columns[fixed]), _TINY * diagonal)
        return left, gradient[fixed] - means @ gradient[intercepts]

    def _vagueness(self, weight: float) -> float:
        """The root of u² / 2, for the moves u that this batch could give the earlier predictors.

        Where that is 1, the curvatures were open to a factor of e, wherever the posterior ends.
        The batch's share is counted in rows, since separated ones add next to no curvature.
        """
        if self.objective.likelihood.family.quadratic:
            return 0.0
        share = self.objective.observations.total / weight
        return math.sqrt(share * self.leverage / self.curvatures[0] / 2)

    def _curvature_error(
        self, drift: Drift, fixed: Array, precisions: Array, moves: Array
    ) -> float:
        """From the moves of all the rows, or from those in one column."""
        if self.objective.likelihood.family.quadratic:
            return 0.0
        in_one_column = float((moves**2 * self._skewness(fixed, precisions)).max(initial=0))
        in_all = self.beyond_chance(drift.square, drift.chance)
        return self.in_sds(max(in_all, in_one_column))

    def _density(self, fixed: Array) -> Array:
        """The share of the batch's rows in which each of these columns is not zero."""
        rows = self.objective.rows
        density = np.ones(rows.p)
        if self.objective.density is not None:
            density[int(rows.intercept) :] = self.objective.density
        return density[fixed % rows.p]

    def _skewness(self, fixed: Array, precisions: Array) -> Array:
        """Roughly that of these columns, and at least 1. It multiplies the error of a slope's move.

        A column that is not zero in a share d of the rows has 1 / √d. One with a long tail has
        about half the sds by which its extreme exceeds that of n normal values.
        """
        objective = self.objective
        rows = objective.rows
        density = self._density(fixed)
        density = np.where(density > 0, density, 1.0)
        extremes = objective.extent[fixed] * np.sqrt(self.curvatures[0] / precisions)
        return np.maximum(density**-0.5, (extremes - math.sqrt(2 * math.log(rows.n))) / 2)

    def _confounding(self, first: GaussianPrior, dummies: Array) -> float:
        """The sds by which a slope would move, if a large factor's effects followed its column.

        The first prior lets them follow the first rows' means in each level, and one fit's would
        take all the rows'. Freeing a direction u takes q qᵀ / uᵀq from the precision, for the first
        prior's q = Q u. By Sherman and Morrison's formula, that moves the mean m along Σ q.
        """
        objective = self.objective
        form = self.fit.form
        fixed = objective.fixed_effects
        is_common = self._density(fixed) > 0.5
        common = fixed[is_common & ~np.isin(fixed, self.intercepts)]
        if form.solves_by_passes or form.independent or len(common) > MOST_COMPARED:
            return 0.0
        levels = fixed[~is_common & np.isin(fixed % objective.rows.p, dummies)]
        # The rows' part of the precision has each level's weight, and its sum of each column.
        weights = (form.precision_diagonal() - first.precision.precision_diagonal())[levels]
        picks = units(objective.dim, common)
        sums = form.times(picks) - first.precision.times(picks)
        means = np.zeros(picks.shape)
        means[levels] = sums[levels] / np.where(weights > 0, weights, np.inf)[:, None]
        # The effects do not follow a column that is constant within levels.
        varies = np.vecdot(means.T, sums.T) < _MOST_BETWEEN * sums[common].diagonal()

        pulls = first.precision.times(means)
        moves = form.solve(pulls)
        left = np.maximum(np.vecdot((means - moves).T, pulls.T), _TINY)
        shifts = moves[common].diagonal() * ((mean_of(objective, self.fit) - first.mean) @ pulls)
        sds = np.sqrt(form.solve(picks)[common].diagonal())
        return float(abs(shifts / left / sds).max(initial=0, where=varies))

    def _shrinkage(self, first: GaussianPrior, fixed: Array) -> float:
        """The sds by which the first prior holds back the worst fixed effect.

        Among very many it is a typical one; or a common column's, which adds up the pull on all
        the levels of a large factor.
        """
        objective = self.objective
        form = self.fit.form
        gradient = np.zeros(objective.dim)
        gradient[fixed] = first.penalty(mean_of(objective, self.fit))[1][fixed]
        gradient = between(objective, self.fit).gradient_to_user(gradient)
        if is_dense(form) or (len(fixed) <= MOST_COMPARED and not form.solves_by_passes):
            shift = form.solve(gradient)[fixed]
            return float((abs(shift) / np.sqrt(form.variances()[fixed])).max(initial=0))
        typical = math.sqrt(np.mean(gradient[fixed] ** 2 / form.precision_diagonal()[fixed]))
        common = fixed[self._density(fixed) > 0.5]
        if form.solves_by_passes or not 0 < len(common) <= MOST_COMPARED:
            return typical
        columns = form.solve(units(objective.dim, common))
        shifts = gradient @ columns / np.sqrt(columns[common].diagonal())
        return max(typical, float(abs(shifts).max()))
