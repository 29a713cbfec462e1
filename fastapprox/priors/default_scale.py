"""The default prior's scale, which is learned where the data cannot pin each coefficient."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fastapprox._immutable import immutable
from fastapprox._types import Array
from fastapprox.priors.hyperparameters import Hyperparameter, Scale
from fastapprox.priors.level_covariance import LevelCovariance
from fastapprox.priors.shared import SharedScales


@immutable()
class DefaultScale(Scale):
    """The log sd of the slopes whose prior was left to the library."""

    floor_stands_for_zero = False

    def at_limit(self, upper: bool) -> str:
        """Its limits are part of the default prior, so to end on one is no fault."""
        return "At a limit of the range in which it is learned: {}."


@dataclass(frozen=True, eq=False)
class DefaultSlopes(SharedScales):
    """The slopes that have such scales, which no sampler moves.

    Attributes
    ----------
    excess : ndarray
        The factor in each of the ``units`` by which a column with many events is wider than most.
    added : ndarray or None
        Variances besides, for the slopes that stand out. They do not grow with the scale, since
        separable classes cannot tell all slopes from a multiple of them.
    freedom : float
        The degrees of freedom that were spent on fitting those to the data.
    """

    excess: Array = field(kw_only=True)
    added: Array | None = field(default=None, kw_only=True)
    freedom: float = field(default=0.0, kw_only=True)

    @property
    def level_covariance(self) -> LevelCovariance | None:
        """None, if its variances are no multiples of the scale's."""
        return super().level_covariance if self.added is None else None

    def own_sds(self, values: Array) -> Array:
        """The sds of its independent coordinates."""
        scaled = self.scaled_sds(values)
        return scaled if self.added is None else np.sqrt(scaled**2 + self.added)

    def taken(self, positions: Array, own: Array) -> SharedScales:
        """With its coefficients ``own`` at ``positions``."""
        added = None if self.added is None else self.added[own]
        thin = replace(self, excess=self.excess[own], added=added)
        return SharedScales.taken(thin, positions, own)


def is_default_alone(hyperparameters: Sequence[Hyperparameter]) -> bool:
    """Whether the default prior's scales are all that there is to learn."""
    return bool(hyperparameters) and all(isinstance(each, DefaultScale) for each in hyperparameters)
