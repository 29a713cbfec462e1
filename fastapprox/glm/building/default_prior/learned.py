"""The default prior's scale, where there are too many slopes for the data to pin each one.

Together they then tell how large a slope tends to be, so their common sd is learned. Nothing
switches at a threshold. As columns are added, first the room for narrow directions fades out, since
it would tie the slopes together. Then the limits on the learned sd open out from the fixed default.
"""

import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import as_index
from fastapprox.design.inputs import Design
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.kernels.default_prior import PLENTY
from fastapprox.priors.default_scale import DefaultScale
from fastapprox.tabular.encoding import TermEncoding

# Events for each coefficient. These pairs, like `Family.crowded`, span both stages: the learning
# begins at the geometric mean. A common scale pulls a weak slope into the crowd, and with it the
# adjustment for confounders. So it waits until maximum likelihood would be of little use.
_EVENTS_TO_LEARN = 5.2, 1.3
# It begins sooner for slopes that are seldom read singly: a factor's levels, the many features of a
# matrix, and those of many classes.
_EVENTS_TO_LEARN_SOONER = 14.0, 3.5
_FEATURES = 100, 400  # coefficients
_CLASSES = 3, 12  # linear predictors
_EVENTS_TO_POOL = PLENTY, 0.7 * PLENTY  # for each level, from no pooling to the most
# With a smaller sd, a few levels that stand out would be pooled with the many that do not.
_LEAST_POOLED = 0.75
_MOST_WIDENING = 10.0  # of the sd, over the fixed default
_EVENTS_TO_DOUBLE = 300
_MOST_NARROWING = 1000.0
_SAME_UNIT = 8.0  # rare columns whose scales are within this factor of their median share it


class Crowding(NamedTuple):
    """How far the slopes outnumber what the data can pin.

    Attributes
    ----------
    degree : float
        From 0 to 1.
    for_levels : float
        The same, if they are the levels of a factor.
    coefficients, events : float
        The slopes that some row informs, and the events in all the rows.
    pooling : float
        From 0 to 1: how far the sd of a factor's levels may fall, even if the degree is low.
    """

    degree: float = 0.0
    for_levels: float = 0.0
    coefficients: float = 0.0
    events: float = 0.0
    pooling: float = 0.0

    @classmethod
    def of(
        cls, design: Design, likelihood: Likelihood, columns: ColumnStatistics, chosen: Array
    ) -> "Crowding":
        """That of the ``chosen`` columns."""
        family = likelihood.family
        if family.predictors * len(chosen) <= family.crowded[0]:
            return cls()
        informed = np.count_nonzero((columns.high > columns.low)[as_index(chosen)])
        coefficients = family.predictors * max(int(informed), 1)
        events = max(min(likelihood.events, likelihood.total), 1.0)
        for_each = events / coefficients
        many = between(coefficients, *family.crowded)
        sooner = min(many, between(for_each, *_EVENTS_TO_LEARN_SOONER))
        degree = min(many, between(for_each, *_EVENTS_TO_LEARN))
        if family.predictors > 1 or not isinstance(design.encoding, TermEncoding):
            degree = max(degree, min(sooner, as_features(coefficients, family.predictors)))
        return cls(degree, sooner, coefficients, events)

    def of_levels(self, likelihood: Likelihood, count: int) -> "Crowding":
        """For so many dummies of large factors, whose scale alone is to be learned.

        With classes, a free effect for each level inflates the other slopes by a share of about one
        over its events. That is the incidental parameter problem, and in sds it grows with the
        levels. A prior that suits the levels removes it.
        """
        family = likelihood.family
        levels = self._replace(degree=self.for_levels)
        if not family.noise.is_class:
            return levels
        events = max(likelihood.events, 1.0)
        pooling = between(events / (family.predictors * count), *_EVENTS_TO_POOL)
        return levels._replace(events=events, pooling=pooling)

    @property
    def widening(self) -> float:
        """The factor on the eigenvalue below which a direction counts as narrow."""
        return 0.0 if self.degree >= 0.5 else 1e-12 ** ((2 * self.degree) ** 3)

    @property
    def learning(self) -> float:
        """From 0, for a fixed sd, to 1, for one that is free."""
        return max(2 * self.degree - 1, 0.0)


def between(value: float, first: float, last: float) -> float:
    """The share of the way from ``first`` to ``last``, on a log scale."""
    return min(max(math.log(value / first) / math.log(last / first), 0.0), 1.0)


def as_features(coefficients: float, predictors: int) -> float:
    """From 0 to 1, as the slopes become too many to be read one by one."""
    return max(between(coefficients, *_FEATURES), between(predictors, *_CLASSES))


def shared_unit(
    scale: Array, columns: ColumnStatistics, own: Array | slice, crowding: Crowding
) -> Array | None:
    """What takes the place of the ``scale`` of the columns ``own``; None unless most are rare.

    Words and hashed features are rare columns in one unit. Their own scales differ by chance, or by
    a weighting that the user meant; and an empty column has none.
    """
    nonzero = columns.nonzero[own]
    occupied = np.flatnonzero(nonzero > 0)
    rare = occupied[nonzero[occupied] < columns.weight / 2]
    if len(rare) < len(occupied) / 2:
        return None
    common = float(np.median(scale[rare]))
    band = _SAME_UNIT**crowding.learning
    shared = np.full(len(scale), common**crowding.learning)
    shared[occupied] = scale[occupied]
    shared[rare] /= np.clip(scale[rare] / common, 1 / band, band)
    return shared


def default_scale(name: str, default: float, spread: float, crowding: Crowding) -> DefaultScale:
    """The learned sd of slopes whose fixed default would be ``default``.

    That default would give the linear predictor the sd ``spread``, in its own unit. The learned
    sd stays above what the events could tell from zero, or the intervals would collapse. And few
    events may hardly widen it: they are separable, and then the evidence is flat in a wide sd.
    """
    detectable = (2 * crowding.coefficients) ** 0.25 / math.sqrt(crowding.events)
    lowest = min(max(detectable / spread, 1 / _MOST_NARROWING), 1.0)
    pooled = min(_LEAST_POOLED / default, 1.0)
    low = default * min(lowest**crowding.learning, pooled**crowding.pooling)
    highest = min(1 + crowding.events / _EVENTS_TO_DOUBLE, _MOST_WIDENING)
    high = default * highest**crowding.learning
    # A search is quicker from a narrow prior, under which each fit is easy.
    start = min(max(default * 2 / spread, low), default)
    return DefaultScale(name, math.log(start), math.log(low), math.log(high), None, True)
