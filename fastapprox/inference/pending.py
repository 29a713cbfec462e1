"""Rows that a posterior keeps for its next update, because its Gaussian cannot stand for them."""

from typing import Any

from fastapprox._immutable import immutable
from fastapprox._later import on_use
from fastapprox._types import Array
from fastapprox.design.blocks import Block

MOST_VALUES = 2**21  # in the stored entries of X, and y: 16 MB as float64


@immutable(eq=False)
class PendingRows:
    """The next update fits these together with its own rows, under the priors that they had.

    Attributes
    ----------
    X : Block
        Encoded, not centred, and in the order of arrival.
    y : ndarray
        As the likelihood takes it.
    frequencies, trials, offset : ndarray or None
    prior, intercept_prior, group_prior
        The model's arguments. An earlier posterior is held as its `FitRecord`.
    log_evidence : float
        Of these rows, under those priors.
    essential : bool
        Whether they show that an update could be far off without them, as when they are sorted or
        separated. Otherwise they are a precaution, which a pickle leaves out.
    """

    X: Block
    y: Array
    frequencies: Array | None
    trials: Array | None
    offset: Array | None
    prior: Any
    intercept_prior: Any
    group_prior: Any
    essential: bool
    log_evidence: on_use[float] = on_use()
