"""All that is kept of a finished fit: what a result wraps, a summary reads and a file holds."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import fields, replace
from typing import Any, Self

from fastapprox._cached import cached
from fastapprox._immutable import immutable
from fastapprox._later import on_use
from fastapprox._types import Array
from fastapprox.gaussian.distribution import Distribution
from fastapprox.inference.model import Predictor
from fastapprox.inference.pending import PendingRows
from fastapprox.priors.first import First
from fastapprox.priors.hyper import Hyper


@immutable(eq=False)
class FitRecord:
    """A posterior distribution, and where it came from.

    Attributes
    ----------
    distribution : Distribution
        Of the coefficients.
    names : sequence of str
    predictor : Predictor
    history : ndarray
        Each iteration's distance from the answer.
    notes : tuple of str
        Sentences for the summary.
    inclusion : ndarray or None
        None unless the prior lets coefficients be zero.
    first_prior : FirstPrior, Gaussian or None
        That of the chain of updates, if it is known and Gaussian.
    kept : float
        The weight that forgetting has left to the data since the fit.
    pending : PendingRows or None
        The rows for which the distribution cannot stand in an update.

    The others are the result's attributes of the same names.
    """

    distribution: Distribution
    names: Sequence[str]
    predictor: Predictor
    hyper: Hyper
    classes: Array | None
    n_obs: int | None
    method: str
    covariance: str
    log_evidence_se: float
    converged: bool
    n_iter: int
    history: Array
    notes: tuple[str, ...]
    prior: on_use[Any] = on_use()
    log_evidence: on_use[float] = on_use()
    inclusion: Array | None = None
    first_prior: on_use[First] = on_use(None)
    kept: float = 1.0
    pending: PendingRows | None = None

    def __post_init__(self) -> None:
        standing = self.distribution._standing_for(self.predictor.student)
        object.__setattr__(self, "distribution", standing)

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        if self.pending and not self.pending.essential:
            state["pending"] = None
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, a copy stays in the process, and so shares all the pending rows."""
        state = self.__getstate__()
        del state["pending"]
        return type(self)(**deepcopy(state, memo), pending=self.pending)

    def without_rows(self) -> Self:
        """Less any pending rows."""
        return replace(self, pending=None) if self.pending else self

    @cached
    def spelled(self) -> tuple[str, ...]:
        """Every name, spelled out."""
        return tuple(self.names)

    @cached
    def index(self) -> dict[str, int]:
        """Each name's position."""
        return {name: position for position, name in enumerate(self.spelled)}


class SampleRecord(FitRecord):
    """The record of Markov chains, which a file holds under a tag of its own."""
