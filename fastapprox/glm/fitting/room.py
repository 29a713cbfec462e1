"""More room in the default prior, for effects that are larger than it expects and that data pin.

No fixed width serves both a steep boundary, which needs a wide prior, and separated classes, whose
Gaussian a wide prior ruins. A pilot fit under a vast prior tells them apart. A coefficient that the
data pin stays many sds from zero there, while a separated one's sd outgrows its estimate. Only the
first kind is given room, so a level without events keeps its prior beside a steep slope.

All this is done in the coordinates in which the default prior is standard normal. They are free of
the variables' origins and units.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.blocks import NO_PLACES
from fastapprox.gaussian.exchangeable import uncoupled
from fastapprox.gaussian.factored import Factored, entries_of, square_matrix
from fastapprox.glm.fitting.pilots import Pilot, Stage
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.kernels.default_prior import PLENTY
from fastapprox.priors.known import FixedCorrelated

# Each pair is for few events and for plenty. With few, shrinking is the prior's purpose, so only a
# clear conflict with the data widens it.
_MOST_PULL = 1.0, 0.2  # posterior sds by which the prior may move what the data pin
_PINNED = 4.0, 2.0  # posterior sds from the prior's mean; one more earns the room in full
_FREED = 1.0  # likewise, for a pilot to free it: shrinking can hide that the data pin it
_MARGIN = 0.75  # by which a user's fit must clear a pilot's limits, since their methods differ
_ROWS_FOR_A_COEFFICIENT = 2  # with fewer, a pilot pins whatever fits the noise
_LEAST_NOTED = 0.3  # posterior sds
_MOST_COEFFICIENTS = 1024
_MOST_PILOTS = 4
_FAR_REACH = 15.0  # by which one posterior sd of a slope moves the linear predictor of an outlier
_VAST = 1e3, 1e7  # limits on a pilot's factor, which must grow with the rows to outrun separation


def _density(objective: Regression) -> Array:
    """That of the columns of X, without any cutpoints'."""
    assert objective.density is not None
    return objective.density[len(objective.density) - objective.width :]


@dataclass(frozen=True, eq=False)
class Room:
    """A default prior that may have to widen.

    Attributes
    ----------
    objective : Regression
        Under the prior as it was built.
    intercepts : int
        How many of one linear predictor's first coefficients have the default intercept's prior.
    most_pull, pinned : float
        The limits for these data. They move from those for few events, at half of `PLENTY` for each
        coefficient, to those for plenty.
    """

    objective: Regression
    intercepts: int
    most_pull: float
    pinned: float

    @classmethod
    def of(cls, objective: Regression, default_intercept: bool) -> "Room | None":
        """None, unless some coefficient has the default prior, whose scale must be fixed."""
        terms = objective.terms
        width = objective.width
        intercepts = objective.rows.p - width if default_intercept else 0
        if not (intercepts or len(terms.defaults)):
            return None
        occupied = int(np.count_nonzero(_density(objective)[: width - objective.levels]))
        defaults = intercepts + min(len(terms.defaults), occupied)
        if not 0 < objective.predictors * defaults <= _MOST_COEFFICIENTS:
            return None
        likelihood = objective.observations
        slopes = objective.predictors * max(occupied, 1)
        plenty = min(max(2 * likelihood.events / slopes / PLENTY - 1, 0.0), 1.0)
        if terms.spiked or likelihood.total < _ROWS_FOR_A_COEFFICIENT * slopes:
            return None
        limits = (few + plenty * (many - few) for few, many in (_MOST_PULL, _PINNED))
        return cls(objective, intercepts, *limits)

    def _may_be_needed(self, fit: Fit) -> bool:
        """False if this fit, by any method, shows that the prior will do."""
        if len(self._with_outliers(fit)):
            return True
        prior = self.objective.prior
        gap = fit.mean - prior.mean
        gradient = prior.precision.times(gap)
        # A pinned coordinate u has an sd under |u| / pinned, so it pulls by under u² / pinned.
        least_squares = _MARGIN * self.most_pull * min(_PINNED)
        if gap @ gradient < least_squares:  # the quickest test, which counts stated priors too
            return False
        squares = (gap * gradient).reshape(self.objective.predictors, -1)
        slopes = squares.take(self.objective.terms.defaults, 1).sum()
        if slopes + squares[:, : self.intercepts].sum() < least_squares:
            return False
        if fit.form.name in ("diagonal", "kronecker"):  # whose sds may be far too small
            return True
        return self._nears_limits(fit, _MARGIN**2)

    def applied(self, given: Stage) -> Stage:
        """Under the prior that these data need, with a note on what they leave to it."""
        if given.fit and not self._may_be_needed(given.fit):
            return given
        given = Pilot().fitted(given)
        first = given.fit
        if not (first and self._may_be_needed(first)):
            return given
        has_outlier = np.isin(self._positions, self._with_outliers(first))
        if not (has_outlier.any() or self._nears_limits(first, _MARGIN)):
            return given

        # A coefficient may show as pinned only once the others are free to grow.
        vast = float(np.clip(self.objective.observations.total, *_VAST))
        freed = np.zeros(len(self._positions), bool)
        fit = first
        distances = np.where(has_outlier, np.inf, self._distances(fit))
        for _ in range(_MOST_PILOTS):
            if freed[distances > _FREED].all():
                break
            freed |= distances > _FREED
            pilot = Pilot().fitted(Stage(self._scaled(np.where(freed, vast, 1.0)))).fit
            if pilot is None:
                return given
            fit = pilot
            distances = self._distances(fit)

        # The pull falls as the square of the factor, so the more it was, the less is left.
        pinned = np.clip(distances - self.pinned, 0, 1)
        factor = min(self._pull(fit, pinned) / self.most_pull, vast)
        settled = Stage(self._scaled(factor**pinned)) if factor > 1 else given
        return settled._replace(notes=self._notes(first, freed * (1 - pinned)))

    def _with_outliers(self, fit: Fit) -> Array:
        """The positions of the default slopes whose scale a far value in the column may have set.

        A model of classes fits such a row perfectly and learns nothing from it. The prior is then
        so narrow for the other rows that they do not even pull on it.
        """
        objective = self.objective
        if not objective.observations.family.noise.is_class:
            return NO_PLACES
        at = objective.terms.defaults
        at = at[_density(objective)[at - objective.rows.p] > 0.5]  # a rare column has its own scale
        if not len(at):
            return at
        variances = fit.form.variances().reshape(objective.predictors, -1).max(0)
        return at[variances[at] * objective.extent[at] ** 2 > _FAR_REACH**2]

    def _notes(self, fit: Fit, unpinned: Array) -> tuple[str, ...]:
        """A sentence, if the prior moves far what the data do not pin."""
        if self._pull(fit, unpinned) < max(self.most_pull, _LEAST_NOTED):
            return ()
        sizes = np.abs(self._coordinates(fit)).max(0) * unpinned
        name = self.objective.names[int(self._positions[sizes.argmax()])]
        return (
            f"The data do not pin the size of {name!r}, as when outcomes are all but separated, "
            "so the estimate depends on its prior. If you know its likely size, state a prior.",
        )

    def _nears_limits(self, fit: Fit, share: float) -> bool:
        """Whether the prior pulls on what the data pin, with this share of both limits.

        A fit that shrinks leaves more to the noise, so the lower bar for pinning serves here.
        """
        limit = share * self.most_pull
        if self._pull(fit, np.ones(len(self._positions))) < limit:
            return False
        return self._pull(fit, self._distances(fit) > share * min(_PINNED)) >= limit

    @cached
    def _independent(self) -> Array:
        """The places in the prior's first term of the coefficients whose prior is the default.

        Those of empty columns are left out, as no data can pin them.
        """
        terms = self.objective.terms
        default = np.zeros(self.objective.rows.p, bool)
        default[: self.intercepts] = True
        default[terms.defaults] = True
        default[len(default) - self.objective.width :] &= _density(self.objective) > 0
        return default[terms.terms[0].positions].nonzero()[0]

    @cached
    def _tied(self) -> FixedCorrelated | None:
        """The term of the default slopes that correlate."""
        return self.objective.terms.tied

    @cached
    def _positions(self) -> Array:
        """Those of the independent coefficients, and then of the tied ones."""
        independent = self.objective.terms.terms[0].positions[self._independent]
        return np.append(independent, self._tied.positions) if self._tied else independent

    @cached
    def _whitener(self) -> Array:
        """From the coefficients at `_positions` to standard normal coordinates."""
        assert self.objective.prior.sd is not None
        return self.objective.terms.whitener(self._positions, self.objective.prior.sd)

    def _coordinates(self, fit: Fit) -> Array:
        """The fit's mean in those coordinates, with a row for each linear predictor."""
        gap = (fit.mean - self.objective.prior.mean).reshape(self.objective.predictors, -1)
        return gap[:, self._positions] @ self._whitener.T

    def _variance(self, fit: Fit, contrasts: Array) -> float:
        """That of a sum of the coefficients at `_positions`, with a row for each predictor."""
        whole = np.zeros((self.objective.predictors, self.objective.rows.p))
        whole[:, self._positions] = contrasts
        return max(float(whole.ravel() @ fit.form.solve(whole.ravel())), 0.0)

    def _pull(self, fit: Fit, weights: Array) -> float:
        """The most posterior sds by which the prior on the weighted coordinates moves anything.

        To first order, taking that prior away would move the mean by Σ times its gradient.
        """
        gradient = self._coordinates(fit) * weights @ self._whitener
        if (predictors := self.objective.predictors) > 1:
            gradient = uncoupled(gradient.ravel(), predictors).reshape(predictors, -1)
        return math.sqrt(self._variance(fit, gradient))

    def _distances(self, fit: Fit) -> Array:
        """Each coordinate's distance from zero, in posterior sds.

        Classes share a column's prior, so the least certain one speaks for them all.
        """
        predictors = self.objective.predictors
        variances = fit.form.variances().reshape(predictors, -1)[:, self._positions]
        variances = variances * self._whitener.diagonal() ** 2
        for j in range(len(self._independent), len(self._positions)):
            for k, unit in enumerate(np.eye(predictors)):
                variances[k, j] = self._variance(fit, np.outer(unit, self._whitener[j]))
        return np.abs(self._coordinates(fit)).max(0) / np.sqrt(variances.max(0))

    def _scaled(self, factors: Array) -> Regression:
        """The objective with each coordinate's prior sd times its factor."""
        first = self.objective.terms.independent
        others = list(self.objective.terms.terms[1:])
        count = len(self._independent)
        sd = first.sd.copy()
        sd[self._independent] *= factors[:count]
        if self.intercepts:  # cutpoints share one prior
            sd[: self.intercepts] = sd[: self.intercepts].max()
        if tied := self._tied:
            assert isinstance(tied.block, Factored)
            whitener = self._whitener[count:, count:] / factors[count:, None]
            block = Factored(
                square_matrix(len(whitener), *entries_of(whitener)),
                np.linalg.norm(np.linalg.inv(whitener), axis=1),
                tied.block.log_det_whitener - float(np.log(factors[count:]).sum()),
            )
            others = [replace(tied, block=block) if term is tied else term for term in others]
        terms = replace(self.objective.terms, terms=(replace(first, sd=sd), *others))
        return self.objective.under(terms)
