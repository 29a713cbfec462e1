"""What a regression knows of each row besides X: its response, weight and offset."""

import numpy as np

from fastapprox._types import PerRow
from fastapprox.design.inputs import Design, per_row_numbers
from fastapprox.glm.building.batch import Batch, combined
from fastapprox.glm.likelihoods.likelihood import Likelihood, Outcome
from fastapprox.glm.predicting.predictor import RegressionPredictor

_FEWEST = 5  # observations
_MANY = 10  # rows for each of those
_HEAVY = 10  # a mean weight that suggests a survey's


def _numbers(design: Design, argument: str, signed: bool = False) -> PerRow | None:
    if (value := design.vectors.get(argument)) is None:
        return None
    return design.rows.place(per_row_numbers(value, argument, design.rows, signed))


def read_batch(design: Design, outcome: Outcome) -> tuple[Batch, bool]:
    """The rows with their checked values; and whether ``offset`` is other than zero in any."""
    frequencies = _numbers(design, "weights")
    offset = _numbers(design, "offset", signed=True)
    whole = combined(design.rows, np.add, offset, design.offset)
    batch = Batch(design.rows, outcome.y, frequencies, outcome.trials, whole)
    return batch, offset is not None and bool(offset.any())


def are_relative(counted: float, rows: int) -> bool:
    """Whether weights that count for so little, in so many rows, can hardly be frequencies."""
    return rows >= _MANY and counted < min(_FEWEST, rows / _MANY)


def refuse_relative_weights(likelihood: Likelihood) -> None:
    """Raise for those of a first fit, which the default prior would swamp."""
    frequencies = likelihood.frequencies
    if frequencies is None or likelihood.total >= _FEWEST:
        return
    count = int(likelihood.rows.sum(np.count_nonzero, frequencies))
    if are_relative(max(likelihood.total, likelihood.events), count):  # they may be exposures
        raise ValueError(
            f"weights count as frequencies, and these sum to {likelihood.total:.3g} in {count:,} "
            "rows, so the prior would decide the fit. If only their ratios matter, divide them by "
            "their mean. For weighted least squares, pass each row's noise_sd to fa.Linear. If "
            "they are meant to be so light, state a prior."
        )


def weights_note(batch: Batch) -> tuple[str, ...]:
    """For the summary, if the user's weights are not whole, as a survey's seldom are."""
    weights = batch.frequencies
    if weights is None:
        return ()
    total, whole = batch.rows.sum(lambda w: np.array([w.sum(), np.floor(w).sum()]), weights)
    if total == whole:
        return ()
    note = f"weights count as frequencies, and these sum to {total:,.1f}."
    if total > _HEAVY * batch.rows.n:
        note += " If they are a survey's, the sds are far too small: divide them by their mean."
    return (note,)


def offset_source(
    argument: object, has_offset: bool, earlier: RegressionPredictor | None
) -> tuple[str | None, bool]:
    """The column that holds the offset, if any; and whether new rows need it given as numbers."""
    if isinstance(argument, str):
        return argument, False
    inherited = earlier is not None and (earlier.unnamed_offset or earlier.offset is not None)
    return None, inherited or has_offset
