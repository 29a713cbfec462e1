"""More room under a learned default scale, for the slopes that stand out from the rest.

A pilot fit tells what the data say of each slope, and `priors/heavy_tails.py` turns that into a
prior variance for each. The next pilot learns their common scale again. Once the largest slopes are
free, they leave less to the noise, so that smaller ones may stand out in turn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.glm.fitting.pilots import Pilot
from fastapprox.glm.mean_field.costs import suits_fit
from fastapprox.glm.mean_field.sites import best_method
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels.default_prior import USUAL_WIDTH
from fastapprox.priors.default_scale import DefaultSlopes
from fastapprox.priors.heavy_tails import Estimates, Mixture, fitted_mixture
from fastapprox.priors.terms import Moments

# The mixture's gain from which it counts, and from which it counts in full. Slopes that are truly
# normal give about -1, since the mixture expects at least one to stand out.
_GAINS = -1.0, 1.0
_MARGIN = 0.5  # by which a user's fit must clear the first, since a pilot's method may differ
_LEAST_MOVE = 0.5  # posterior sds, for which it is worth fitting again
_MOST_ROUNDS = 4
# Where some slopes stand out, others are likely to be too small for the data to show. So that their
# intervals do not collapse, the mixture lowers the common sd to so many standard errors at most.
_LEAST_COMMON = 0.6
_LEAST_INFORMED = 1e-6  # share of a prior variance


class _Slopes(NamedTuple):
    """Those at ``at`` in the term, which have one scale, as a fit shows them.

    ``variances`` are their prior's in that fit. All is in units that make the slopes alike.
    """

    at: Array
    estimates: Estimates
    variances: Array
    mixture: Mixture

    @property
    def gain(self) -> float:
        """Less a nat for each further class, as many classes detect harmless differences."""
        return self.mixture.gain - (self.estimates.predictors - 1)

    @property
    def trust(self) -> float:
        """From 0 to 1, so that the answer does not jump as evidence for the mixture grows."""
        least, full = _GAINS
        return min(max((self.gain - least) / (full - least), 0.0), 1.0)


def _estimates(
    squares: Array, informed: Array, scaled: Array, variances: Array, predictors: int
) -> Estimates:
    """From `Conflicts` along moves that have the share ``scaled`` of the prior ``variances``.

    A slope's mean is k b, where k = v / (v + e) is the share of its variance v that is informed.
    """
    k = informed / scaled
    squared_means = np.where(k > _LEAST_INFORMED, variances * squares / scaled, 0)
    k = np.clip(k, _LEAST_INFORMED, 1 - _LEAST_INFORMED**2)
    return Estimates(squared_means / k**2, variances * (1 / k - 1), predictors)


@dataclass(frozen=True, eq=False)
class Tails:
    """A learned default prior that may need heavier tails.

    Attributes
    ----------
    objective : Regression
        Under the prior as it was built.
    term : DefaultSlopes
        Likewise.
    places : ndarray
        The positions of its scales among the hyperparameters.
    first : Fit or None
        A user's fit that can stand for the first pilot.
    """

    objective: Regression
    term: DefaultSlopes
    places: Array
    first: Fit | None = None

    @classmethod
    def of(cls, objective: Regression) -> "Tails | None":
        """None, unless the default prior has a learned scale."""
        for term, places in objective.terms.learned():
            if isinstance(term, DefaultSlopes):
                return cls(objective, term, places)
        return None

    @cached
    def _pilot(self) -> Pilot:
        """As `fit` begins."""
        return Pilot(best_method(self.objective), True) if suits_fit(self.objective) else Pilot()

    def after(self, fit: Fit, method: str, settings: Settings) -> "Tails | None":
        """None if this fit, by any method, shows that `widened` would change nothing."""
        if not fit.converged or settings.covariance not in ("auto", "full"):
            return self
        if all(each.gain < _GAINS[0] - _MARGIN for each in self._seen(self.term, fit)):
            return None
        return replace(self, first=fit) if self._pilot.is_like(method, settings) else self

    def widened(self) -> tuple[Regression, tuple[str, ...]]:
        """The objective under the prior that these data need. It leaves nothing to note."""
        objective = self.objective
        fit = self.first or self._pilot.fit(objective)
        seen = self._seen(self.term, fit)
        # Later fits have priors that were fitted to the data, so the first judges the evidence.
        trust = [each.trust for each in seen]
        for _ in range(_MOST_ROUNDS):
            if not (fit and seen and any(trust)):
                break
            term, move = self._next_term(seen, trust)
            if move < _LEAST_MOVE:
                break
            terms = (term if each is self.term else each for each in self.objective.terms.terms)
            objective = self.objective.under(replace(self.objective.terms, terms=tuple(terms)))
            fit = self._pilot.fit(objective, fit.mean)  # if it fails, the user's fit will say why
            seen = self._seen(term, fit)
        return objective, ()

    def _seen(self, term: DefaultSlopes, fit: Fit | None) -> list[_Slopes]:
        """Each scale's slopes, from a fit under this version of the term.

        The implicit form shows none. It has only a mean field's variances at hand, and those
        mistake columns that come together, as words do, for separate evidence.
        """
        if fit is None or fit.form.name == "implicit":
            return []
        assert fit.conditional is not None
        predictors = self.objective.predictors
        values, mean, form, _ = fit.conditional
        values = values[self.places]
        moments = Moments(mean, form, mean, predictors, self.objective.rows.n)
        squares, informed = term.conflicts(values, moments)
        variances = (term.own_sds(values) * term.excess / term.units) ** 2
        scaled = (term.scaled_sds(values) * term.excess / term.units) ** 2
        usual = math.log(USUAL_WIDTH * self.objective.likelihood.unit)

        seen = []
        for label, scale in enumerate(self.term.hyperparameters):
            (at,) = np.nonzero(term.labels == label)
            own = variances[at]
            estimates = _estimates(squares[at], informed[at], scaled[at] / own, own, predictors)
            unresolved = math.log(_LEAST_COMMON * math.sqrt(np.median(estimates.errors)))
            limits = max(scale.low, min(unresolved, values[label])), scale.high
            mixture = fitted_mixture(estimates, values[label], limits, max(usual, scale.high))
            seen.append(_Slopes(at, estimates, own, mixture))
        return seen

    def _next_term(
        self, seen: Sequence[_Slopes], trust: Sequence[float]
    ) -> tuple[DefaultSlopes, float]:
        """The term that they ask for, and the most posterior sds by which it moves a mean."""
        added = np.zeros(len(self.term.labels))
        scales = list(self.term.hyperparameters)
        freedom = 0.0
        move = 0.0
        for label, (at, estimates, old, mixture) in enumerate(seen):
            if not (share := trust[label]):
                continue
            built = mixture.common * self.term.excess[at] ** 2
            new = np.maximum(mixture.variances(estimates), built)
            new = built * (new / built) ** share
            added[at] = new - built
            # The added variances follow the data, so beside them a fit would learn too low a scale.
            common = math.log(mixture.common) / 2
            low = scales[label].low + share * (common - scales[label].low)
            scales[label] = replace(scales[label], start=common, low=low)
            freedom += share * float(mixture.freedom(estimates)[new > built].sum())
            move = max(move, estimates.largest_move(old, new))
        added *= (self.term.units / self.term.excess) ** 2
        return replace(self.term, added=added, hyperparameters=tuple(scales), freedom=freedom), move
