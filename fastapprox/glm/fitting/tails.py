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

from fastapprox._types import Array
from fastapprox.glm.fitting.pilots import Pilot, Stage
from fastapprox.glm.mean_field.costs import suits_fit
from fastapprox.glm.mean_field.sites import best_method
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.kernels.default_prior import USUAL_WIDTH
from fastapprox.priors.default_scale import CommonScale, DefaultSlopes
from fastapprox.priors.heavy_tails import Estimates, Mixture, fitted_mixture
from fastapprox.priors.hyperparameters import Hyperparameter
from fastapprox.priors.prior import Prior
from fastapprox.priors.shared import Conflicts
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
_FEWEST_ROWS = 8  # of a slope that may stand out: fewer cannot tell it from an outlier in y
_FEWEST_SLOPES = 2
_LEAST_INFORMED = 1e-6  # share of a prior variance


class _Seen(NamedTuple):
    """Those at ``at`` in the term, which have the scale of this ``label``, as a fit shows them.

    ``variances`` are their prior's in that fit. All is in units that make the slopes alike.
    """

    label: int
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


def _estimates(conflicts: Conflicts, variances: Array, predictors: int) -> Estimates:
    """From the ``conflicts`` along one prior sd of each slope, whose prior has these variances.

    A slope's mean is k b, where k = v / (v + e) is the share of its variance v that is informed.
    """
    squares, k = conflicts
    squared_means = np.where(k > _LEAST_INFORMED, variances * squares, 0)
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
    """

    objective: Regression
    term: DefaultSlopes
    places: Array

    @classmethod
    def of(cls, objective: Regression) -> "Tails | None":
        """None, unless the default prior has a learned scale. No pilot can fit a spike and slab."""
        for term, places in objective.terms.learned():
            if isinstance(term, DefaultSlopes) and not objective.terms.spiked:
                return cls(objective, term, places)
        return None

    def _pilot(self) -> Pilot:
        """As `fit` begins, but for the costly average over group sds."""
        if suits_fit(self.objective):
            return Pilot(best_method(self.objective), mean_field=True, integrates=True)
        return Pilot(integrates=not self.objective.levels)

    def applied(self, given: Stage) -> Stage:
        """Under the prior that these data need."""
        seen = None
        if fit := given.usual_fit:
            seen = self._seen(self.term, fit)
            if all(each.gain < _GAINS[0] - _MARGIN for each in seen):
                return given
        pilot = self._pilot()
        stage = pilot.fitted(given)
        if not (fit := stage.fit):
            return given
        if seen is None or stage is not given:
            seen = self._seen(self.term, fit)
        # Later fits have priors that were fitted to the data, so the first judges the evidence.
        trust = [each.trust for each in seen]
        for _ in range(_MOST_ROUNDS if any(trust) else 0):
            term, prior, move = self._next_prior(seen, trust)
            if move < _LEAST_MOVE:
                break
            wider = pilot.fitted(Stage(self.objective.under(prior)), fit.mean)
            if not (fit := wider.fit):
                break  # as when the slopes that it frees predict y exactly
            stage = wider
            if not (seen := self._seen(term, fit)):
                break
        return stage

    def _seen(self, term: DefaultSlopes, fit: Fit) -> list[_Seen]:
        """Each scale's slopes, from a fit under this version of the term.

        The implicit form shows none. It has only a mean field's variances at hand, and those
        mistake columns that come together, as words do, for separate evidence.
        """
        if fit.form.name == "implicit":
            return []
        assert fit.conditional is not None
        predictors = self.objective.predictors
        values, mean, form, _ = fit.conditional
        values = values[self.places]
        moments = Moments(mean, form, mean, predictors, self.objective.rows.n)
        conflicts = term.conflicts(values, moments)
        sd = term.own_sds(values)
        stretch = (sd / term.scaled_sds(values)) ** 2  # from the conflicts' moves to one prior sd
        variances = (sd * term.extra_width / term.units) ** 2
        usual = math.log(USUAL_WIDTH * self.objective.likelihood.unit)

        seen = []
        for label, scale in enumerate(self.term.hyperparameters):
            (at,) = np.nonzero((term.labels == label) & (term.rows >= _FEWEST_ROWS))
            if len(at) < _FEWEST_SLOPES:
                continue
            own = Conflicts(*(each[at] * stretch[at] for each in conflicts))
            estimates = _estimates(own, variances[at], predictors)
            unresolved = math.log(_LEAST_COMMON * math.sqrt(np.median(estimates.errors)))
            limits = max(scale.low, min(unresolved, values[label])), scale.high
            mixture = fitted_mixture(estimates, values[label], limits, max(usual, scale.high))
            seen.append(_Seen(label, at, estimates, variances[at], mixture))
        return seen

    def _next_prior(
        self, seen: Sequence[_Seen], trust: Sequence[float]
    ) -> tuple[DefaultSlopes, Prior, float]:
        """The term that they ask for, its prior, and the most posterior sds that a mean moves."""
        built = self.term
        added = np.zeros(len(built.labels))
        scales = list(built.hyperparameters)
        freedom = optimism = move = 0.0
        for (label, at, estimates, old, mixture), share in zip(seen, trust, strict=True):
            if not share:
                continue
            common = mixture.common * built.extra_width[at] ** 2
            matched = mixture.variances(estimates)
            new = common * np.maximum(matched / common, 1) ** share
            added[at] = (new - common) * (built.units / built.extra_width)[at] ** 2
            scales[label] = _held_up(scales[label], math.log(mixture.common) / 2, share)
            freedom += share * float(mixture.freedom(estimates)[new > common].sum())
            optimism += share * mixture.optimism(estimates, matched)
            move = max(move, estimates.largest_move(old, new))
        term = replace(built, added=added, hyperparameters=tuple(scales))
        terms = tuple(term if each is built else each for each in self.objective.terms.terms)
        prior = replace(self.objective.terms, terms=terms, freedom=freedom, optimism=optimism)
        return term, prior, move


def _held_up(scale: Hyperparameter, common: float, share: float) -> CommonScale:
    """With its lower limit so far on the way to the log sd ``common``.

    The added variances follow the data, so beside them a fit would learn too low a scale.
    """
    low = scale.low + share * (common - scale.low)
    return CommonScale(scale.name, common, low, scale.high, None, True)
