"""The parameters of a prior or a likelihood that a fit learns, on an unconstrained scale."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fastapprox._types import Array

# Limits on a learned sd, relative to the one that spreads the linear predictor by a typical amount.
FLOOR, CEILING = 1e-3, 1e3


@dataclass(frozen=True)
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
    """

    name: str
    start: float
    low: float
    high: float
    prior: float | None = None
    empirical: bool = False

    def log_prior(self, value: Any) -> tuple[Any, Any, Any]:
        """The log density of a proper prior, its slope, and minus its second derivative."""
        raise NotImplementedError

    def step(self, gradient: float, information: float) -> float:
        """Fisher's scoring step, shortened where it is long."""
        return math.asinh(gradient / information)

    def at_limit(self, upper: bool) -> str:
        """What it means to end on a limit, with {} for the names of those that did."""
        return "On a limit, where the effects are perfectly correlated: {}."


@dataclass(frozen=True)
class Scale(Hyperparameter):
    """The log of an sd, whose prior is exponential with mean ``prior``."""

    @classmethod
    def around(
        cls, name: str, typical: float, prior: float | None, empirical: bool = False
    ) -> Self:
        """With a start at ``typical``, and limits far to each side."""
        low = FLOOR * min(typical, prior or typical)
        return cls(
            name, math.log(typical), math.log(low), math.log(CEILING * typical), prior, empirical
        )

    def log_prior(self, value: Any) -> tuple[Any, Any, Any]:
        """The log density of a proper prior, its slope, and minus its second derivative."""
        ratio = np.exp(value) / self.prior
        return np.log(ratio) - ratio, 1 - ratio, ratio

    def step(self, gradient: float, information: float) -> float:
        """Fisher's scoring step, taken in the variance, where it can reach zero.

        A proper prior's Jacobian adds the log sd itself, which keeps the step short of zero.
        """
        jacobian = float(self.prior is not None)
        half = 0.5 + (gradient - jacobian) / information
        ratio = half + math.hypot(half, math.sqrt(2 * jacobian / information))
        return math.log(max(ratio, 1e-3)) / 2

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


@dataclass(frozen=True)
class ConditionalScale(Scale):
    """The log sd of one of a level's effects, given the earlier ones."""

    def at_limit(self, upper: bool) -> str:
        """What it means to end on a limit, with {} for the names of those that did."""
        return (
            super().at_limit(upper)
            if upper
            else (
                "Singular fit: the effect in {} is zero, or perfectly correlated with its term's "
                "others. Simplify the term, or use a proper group_prior, such as "
                "fa.GroupPrior(autoscale=True)."
            )
        )


@dataclass(frozen=True)
class PartialCorrelation(Hyperparameter):
    """The atanh of a partial correlation, whose prior is Beta(prior, prior) on (-1, 1)."""

    def log_prior(self, value: Any) -> tuple[Any, Any, Any]:
        """The log density of a proper prior, its slope, and minus its second derivative."""
        assert self.prior is not None
        b, cosh = self.prior, np.cosh(value)
        constant = math.lgamma(b + 0.5) - math.lgamma(b) - math.log(math.pi) / 2
        return constant - 2 * b * np.log(cosh), -2 * b * np.tanh(value), 2 * b / cosh**2


class Score(NamedTuple):
    """What a fit says of the log evidence as a function of each hyperparameter.

    Attributes
    ----------
    gradient : ndarray
    information : ndarray
        Roughly, minus the second derivative.
    leverage : ndarray
        How far the posterior moves, in its sds, for each unit of the hyperparameter.
    informed : ndarray
        The effective number of coefficients, or rows, that speak to it.
    couplings : tuple
        Runs of hyperparameters that the data confound: the first's position, and their information
        matrix scaled to a unit diagonal.
    """

    gradient: Array
    information: Array
    leverage: Array
    informed: Array
    couplings: tuple[tuple[int, Array], ...] = ()

    @classmethod
    def joined(cls, scores: Iterable["Score"]) -> "Score":
        """One after the other."""
        fields, couplings = np.empty((4, 0)), []
        for score in scores:
            couplings += [(fields.shape[1] + first, matrix) for first, matrix in score.couplings]
            fields = np.hstack([fields, score[:4]])
        gradient, information, leverage, informed = fields
        return cls(gradient, information, leverage, informed, tuple(couplings))

    def preconditioner(self, gradient: Array, gain: Array, held: Array) -> Callable[[Array], Array]:
        """From a gradient to a step, where ``gain`` would do that for each one alone."""
        blocks = []
        for first, matrix in self.couplings:
            free = np.flatnonzero(~held[first : first + len(matrix)])
            roots = np.sqrt(gain[first + free])
            # The coupling holds only nearby, so it is weakened until the step is short.
            for ridge in (1e-3, 1e-2, 0.1, 0.3, 1.0):
                mixed = (1 - ridge) * matrix[free][:, free] + ridge * np.eye(len(free))
                inverse = roots * np.linalg.inv(mixed) * roots[:, None]
                if np.abs(inverse @ gradient[first + free]).max(initial=0) < 1:
                    break
            blocks.append((first + free, inverse))

        def precondition(gradient: Array) -> Array:
            step = gain * gradient
            for positions, inverse in blocks:
                step[positions] = inverse @ gradient[positions]
            return step

        return precondition


def log_hyperprior(hyperparameters: Sequence[Hyperparameter], values: Array) -> Array:
    """Each one's `log_prior`, zero where that is flat, of shape (3, *values.shape)."""
    terms = np.zeros((3, *values.shape))
    for i, hyperparameter in enumerate(hyperparameters):
        if hyperparameter.prior is not None:
            terms[:, i] = hyperparameter.log_prior(values[i])
    return terms


def limits(hyperparameters: Sequence[Hyperparameter]) -> tuple[Array, Array]:
    """The lowest and highest values."""
    return np.array([h.low for h in hyperparameters]), np.array([h.high for h in hyperparameters])
