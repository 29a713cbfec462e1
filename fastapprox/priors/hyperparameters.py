"""The parameters of a prior or a likelihood that a fit learns, on an unconstrained scale."""

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar, Self

import numpy as np

from fastapprox._immutable import immutable
from fastapprox._types import Array
from fastapprox.kernels.hyper import scoring
from fastapprox.kernels.hyper.scoring import EXPONENTIAL, FLAT, Score, Table

# Limits on a learned sd, relative to the one that spreads the linear predictor by a typical amount.
# A search lowers the floor where the data resolve smaller effects.
FLOOR = 1e-3
CEILING = 1e3
_LEAST_REGULAR = 0.05
_MOST_RISE = 100.0


@immutable()
class Hyperparameter:
    """One unconstrained value.

    Attributes
    ----------
    name : str
        As ``post.hyper`` shows it.
    start, low, high : float
        Where a search begins, and its limits.
    prior : float or None
        The one parameter of its prior; None if that is flat, so that it is held at its mode.
    empirical : bool
        Whether it is held there as empirical Bayes, which treats it as known.
    density : int
        The kind of a prior that is not flat: one of the constants in `kernels.hyper.scoring`.
    """

    name: str
    start: float
    low: float
    high: float
    prior: float | None = None
    empirical: bool = False
    density: int = EXPONENTIAL

    is_scale: ClassVar[bool] = False
    floor_stands_for_zero: ClassVar[bool] = False  # so that a search may lower it

    def at_limit(self, upper: bool) -> str:
        """What it means to end on a limit, with {} for the names of those that did."""
        return "On a limit, where the effects are perfectly correlated: {}."

    def regular(self, value: float) -> float:
        """The value; or one nearby, if this makes the prior nearly singular."""
        return value


@immutable()
class Scale(Hyperparameter):
    """The log of an sd."""

    is_scale = True
    floor_stands_for_zero = True

    @classmethod
    def around(
        cls, name: str, typical: float, prior: float | None, empirical: bool = False
    ) -> Self:
        """With a start at ``typical``, limits far to each side, and an exponential prior."""
        low = math.log(FLOOR * min(typical, prior or typical))
        return cls(name, math.log(typical), low, math.log(CEILING * typical), prior, empirical)

    def at_limit(self, upper: bool) -> str:
        """What it means to end on a limit, with {} for the names of those that did."""
        if upper:
            return "At the ceiling, since these columns separate the outcomes: {}."
        if self.empirical:
            return "At the floor, since the data show no effect of these columns: {}."
        return (
            "Singular fit: {} ended at zero, so those levels' intervals are far too narrow. Use a "
            "proper group_prior, such as fa.GroupPrior(autoscale=True)."
        )


@immutable()
class ConditionalScale(Scale):
    """The log sd of one of a level's effects, given the earlier ones."""

    def regular(self, value: float) -> float:
        """Small ones multiply in the prior's precision, which then swamps the rows' curvature.

        The rise is limited, since the noise may be as tiny as the sd.
        """
        return min(max(value, math.log(_LEAST_REGULAR)), value + math.log(_MOST_RISE))

    def at_limit(self, upper: bool) -> str:
        """What it means to end on a limit, with {} for the names of those that did."""
        if upper:
            return super().at_limit(upper)
        return (
            "Singular fit: the effect in {} is zero, or perfectly correlated with its term's "
            "others. Simplify the term, or use a proper group_prior, such as "
            "fa.GroupPrior(autoscale=True)."
        )


def table_of(hyperparameters: Sequence[Hyperparameter]) -> Table:
    """As kernels take them."""
    rows = [
        (
            FLAT if each.prior is None else each.density,
            each.prior or 0.0,
            each.start,
            each.low,
            each.high,
            each.is_scale,
            each.empirical,
            each.floor_stands_for_zero,
        )
        for each in hyperparameters
    ]
    return Table(*np.array(rows, np.float64, order="F").reshape(-1, len(Table._fields)).T)


def log_hyperprior(table: Table, values: Array) -> Array:
    """Each one's log density, slope and curvature, zero if it is flat: (3, *values.shape)."""
    points = np.array(values, np.float64, order="C").reshape(len(values), -1)
    return scoring.log_priors(table, points).reshape(3, *values.shape)


def central_values(table: Table, draws: Array, power: int = 1) -> Array:
    """One set of values to stand for the rows of ``draws``: each sd's mean, and the others' means.

    With ``power`` 2, an sd's is its root mean square. Unlike means on the scale that users see,
    these do not depend on where a covariate's origin lies.
    """
    centre = draws.mean(0)
    if len(draws) > 1:
        centre += table.is_scale * np.log(np.exp(power * (draws - centre)).mean(0)) / power
    return centre


def joined_scores(scores: Iterable[Score]) -> Score:
    """One after the other."""
    scores = list(scores)
    vectors = np.hstack([np.empty((4, 0)), *(score[:4] for score in scores)])
    size = vectors.shape[1] if any(score.coupling.size for score in scores) else 0
    coupling = np.zeros((size, size))
    first = 0
    for score in scores:
        own = slice(first, first + len(score.coupling))
        coupling[own, own] = score.coupling
        first += len(score.gradient)
    return Score(vectors[0], vectors[1], vectors[2], vectors[3], coupling)


def limits(hyperparameters: Sequence[Hyperparameter]) -> tuple[Array, Array]:
    """The lowest and highest values."""
    return np.array([h.low for h in hyperparameters]), np.array([h.high for h in hyperparameters])
