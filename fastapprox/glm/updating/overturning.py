"""The refusal of a batch that overturns earlier rows which lacked a class or were separated.

Such rows only bound the coefficients on one side, and their Gaussian does not show where. If they
lacked events by chance, as in a stream of rare ones, later rows soon make up for that. If the rows
are sorted, nothing does.
"""

from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Sums
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.objective import Regression

_FEW_ROWS = 50  # for which later ones soon make up, however they are ordered
_SURPRISE = 2.0  # nats
_UNLIKELY = 1e-3
_OVERTURNED = (
    "These rows cannot update prior. Its Gaussian is a poor summary of the earlier rows, which "
    "were separated or without some class, and it no longer has them. Shuffle the rows so that "
    "each batch has every class, fit them all at once, or save a chain of up to 16 MB with "
    "save(path, keep_rows=True)."
)


def refuse_overturning(objective: Regression, before: Array, after: Array, weight: float) -> None:
    """Raise, if chance would hardly put all the surprising rows in this batch.

    ``before`` and ``after`` are the means, and ``weight`` is that of all the chain's rows.
    """
    likelihood = objective.observations
    size = likelihood.total
    # With offsets, the earlier rows may only have had less exposure.
    if weight - size <= _FEW_ROWS or likelihood.data.offset is not None:
        return
    surprises = _surprises(objective, before, after)
    # The first is always in the latest batch, so it shows nothing, whatever its weight.
    share = (surprises.sum() - surprises.max()) / size
    # A heavy row is one chance event, unless the rows are so few that they must be counts.
    count = share * min(size, max(likelihood.rows.n, _FEW_ROWS))
    if (size / weight) ** count < _UNLIKELY:
        raise ValueError(_OVERTURNED)


def _surprises(objective: Regression, before: Array, after: Array) -> Array:
    """The weight of each row that the update makes far more likely, and zero for the others."""
    losses_of = objective.losses_of(objective.centring.to_user(np.column_stack([before, after])))

    def step(_: Sums, block: Block, y: Array, copies: Any, trials: Any) -> Array:
        with np.errstate(all="ignore"):  # a row of no weight may overflow
            earlier, now = weighted(losses_of(block, y, None).T, trials)
            return weighted(np.where(earlier - now > _SURPRISE, 1.0, 0.0), copies)

    likelihood = objective.observations
    work = Pass(step, per_row=(), cost=2, extra=2 * objective.predictors)
    vectors = likelihood.data.y, likelihood.frequencies, likelihood.trials
    return np.asarray(likelihood.rows.scan(work, *vectors)[1])
