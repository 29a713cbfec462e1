"""The prior with which a chain of updates began, and to which forgetting returns."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.block_diagonal import Blocks
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.factored import Factored
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.low_rank import LowRank


@dataclass(frozen=True, eq=False)
class Reach:
    """Which parts of a first prior are the default, and how far the rows have drifted from them.

    Attributes
    ----------
    marks : ndarray
        True for the intercepts and fixed effects that have a default prior.
    of_groups : bool
        Whether any group sds have one.
    unit : float
        The linear predictor's, in which those priors were stated.
    spread : float
        The responses' root mean square distance from the prior's mean, as the rows now weigh.
    columns : ndarray
        The columns of X that are followed.
    then, now : ndarray of shape (columns, 2)
        Their means and scales: in the first rows, and as the rows now weigh.
    discount : float
        Σ w (1 - w), where w is the weight that forgetting has left to each observation.
    """

    marks: Array
    of_groups: bool
    unit: float
    spread: float
    columns: Array
    then: Array
    now: Array
    discount: float = 0.0


@dataclass(frozen=True, eq=False)
class FirstPrior:
    """A prior that was stated by its sds, with any hyperparameters as the first fit found them.

    Attributes
    ----------
    mean, sd : ndarray
        For one linear predictor's coefficients. An infinite sd means flat.
    centring : Centring
        The first fit's coordinates, in which those hold.
    levels : tuple of int
        How many each group term had then.
    blocks : tuple
        The positions and the precision of each set of fixed effects that correlate.
    unit : float or None
        The unit of the linear predictor, if the prior is the default.
    reach : Reach or None
        That of a regression's.
    """

    mean: Array
    sd: Array
    centring: Centring = field(default_factory=Centring)
    levels: tuple[int, ...] = ()
    blocks: Blocks = ()
    unit: float | None = None
    reach: Reach | None = None

    @property
    def is_default(self) -> bool:
        """Whether it took all its scales from the data."""
        return self.unit is not None

    @property
    def dummies(self) -> Array:
        """The positions of the slopes that share the directions of large factors."""
        own = [positions for positions, block in self.blocks if isinstance(block, LowRank)]
        return np.concatenate([np.empty(0, np.int64), *own])

    def widened(self, factors: Array) -> "FirstPrior":
        """With its first so many sds times ``factors``, which are alike within each block."""
        sd = self.sd.copy()
        sd[: len(factors)] *= factors
        blocks = tuple((at, _scaled(block, factors[at[0]])) for at, block in self.blocks)
        return replace(self, sd=sd, blocks=blocks)

    def scaled(self, positions: Array, factors: Array) -> "FirstPrior":
        """With these independent coefficients' means and sds times ``factors``."""
        whole = np.ones(len(self.sd))
        whole[positions] = factors
        return replace(self, mean=whole * self.mean, sd=whole * self.sd)


def _scaled(block: Any, factor: float) -> Any:
    """From the precision of some coefficients, that of those times the factor."""
    if factor == 1:
        return block
    if isinstance(block, LowRank):
        return LowRank(_scaled(block.base, factor), factor * block.directions, block.change)
    if isinstance(block, Factored):
        log_det = block.log_det_whitener - block.dim * math.log(factor)
        return Factored(block.whitener / factor, factor * block.sd, log_det)
    return Diagonal(factor * block.sd)


def first_of(prior: Any) -> FirstPrior | Gaussian | None:
    """What a model takes over from this Gaussian: a posterior's first prior, or itself."""
    if hasattr(prior, "_record"):
        return prior._record.first_prior
    return Gaussian._of(prior._theta, prior._form, prior._centring)


# What a result keeps as the prior with which its chain of updates began.
First = FirstPrior | Gaussian | None
