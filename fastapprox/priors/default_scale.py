"""The default prior's scale, which is learned where the data cannot pin each coefficient."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fastapprox._immutable import immutable
from fastapprox._types import Array
from fastapprox.priors.hyperparameters import Hyperparameter, Scale
from fastapprox.priors.level_covariance import LevelCovariance
from fastapprox.priors.shared import Conflicts, SharedScales
from fastapprox.priors.terms import Moments

# Its names, which depend on whether any slope has another prior.
OF_ALL_SLOPES = "sd(slopes)"
OF_OTHER_SLOPES = "sd(other slopes)"


@immutable()
class DefaultScale(Scale):
    """The log sd of the slopes whose prior was left to the library."""

    floor_stands_for_zero = False

    def at_limit(self, upper: bool) -> str:
        """Its limits are part of the default prior, so to end on one is no fault."""
        return "At a limit of the range in which it is learned: {}."


@immutable()
class CommonScale(DefaultScale):
    """That of most of them, beside some that stand out."""

    def at_limit(self, upper: bool) -> str:
        """Its lower limit is the value that it had when those were found."""
        if upper:
            return super().at_limit(upper)
        return "Some slopes stand out, and have a wider prior than the {} of the rest."


@dataclass(frozen=True, eq=False)
class DefaultSlopes(SharedScales):
    """The slopes that have such scales, which no sampler moves.

    Attributes
    ----------
    extra_width : ndarray
        The factor in each of the ``units`` by which a column with many events is wider than most.
    rows : ndarray
        About how many rows inform each slope.
    added : ndarray or None
        Variances besides, for the slopes that stand out. They do not grow with the scale, since
        separable classes cannot tell all slopes from a multiple of them.
    """

    extra_width: Array = field(kw_only=True)
    rows: Array = field(kw_only=True)
    added: Array | None = field(default=None, kw_only=True)

    @property
    def level_covariance(self) -> LevelCovariance | None:
        """None, if its variances are no multiples of the scale's."""
        return super().level_covariance if self.added is None else None

    def scaled_sds(self, values: Array) -> Array:
        """Each coordinate's scale times its unit."""
        return super().sds(values)

    def own_sds(self, values: Array) -> Array:
        """The sds of its independent coordinates."""
        scaled = self.scaled_sds(values)
        return scaled if self.added is None else np.sqrt(scaled**2 + self.added)

    def sds(self, values: Array) -> Array:
        """Its coefficients' sds."""
        return self.own_sds(values)

    def conflicts(self, values: Array, moments: Moments) -> Conflicts:
        """Along each coefficient's `scaled_sds`, which is the part that moves with its scale."""
        squares, informed = super().conflicts(values, moments)
        share = (self.scaled_sds(values) / self.own_sds(values)) ** 2
        return Conflicts(share * squares, share * informed)

    def taken(self, positions: Array, own: Array) -> SharedScales:
        """With its coefficients ``own`` at ``positions``."""
        added = None if self.added is None else self.added[own]
        thin = replace(self, extra_width=self.extra_width[own], rows=self.rows[own], added=added)
        return SharedScales.taken(thin, positions, own)


def is_default_alone(hyperparameters: Sequence[Hyperparameter]) -> bool:
    """Whether the default prior's scales are all that there is to learn."""
    return bool(hyperparameters) and all(isinstance(each, DefaultScale) for each in hyperparameters)
