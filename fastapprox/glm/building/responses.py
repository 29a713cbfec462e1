"""What a regression knows of each row besides X: its response, weight and offset."""

import numpy as np

from fastapprox._types import PerRow
from fastapprox.design.inputs import Design, per_row_numbers
from fastapprox.glm.building.batch import Batch, combined
from fastapprox.glm.likelihoods.likelihood import Likelihood, Outcome
from fastapprox.glm.predicting.predictor import RegressionPredictor

_LIGHTEST = 0.1  # mean weight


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


def are_relative(counted: float, rows: int, columns: int) -> bool:
    """Whether weights that count for so little, in so many rows, can hardly be frequencies."""
    needed = columns + 2 if rows > columns + 2 else 2
    return counted < min(needed, _LIGHTEST * rows)


def refuse_relative_weights(likelihood: Likelihood) -> None:
    """Raise for those of a first fit, which the default prior would swamp."""
    rows = likelihood.rows
    frequencies = likelihood.frequencies
    counted = max(likelihood.total, likelihood.events)  # as weights may be a count's exposures
    if frequencies is None or counted >= rows.d + 2:
        return
    count = int(rows.sum(np.count_nonzero, frequencies))
    if are_relative(counted, count, rows.d):
        raise ValueError(
            f"weights count as frequencies, and these sum to {likelihood.total:.3g} in {count:,} "
            "rows, so the prior would decide the fit. If only their ratios matter, divide them by "
            "their mean. For weighted least squares, pass each row's noise_sd to fa.Linear instead."
        )


def offset_source(
    argument: object, has_offset: bool, earlier: RegressionPredictor | None
) -> tuple[str | None, bool]:
    """The column that holds the offset, if any; and whether new rows need it given as numbers."""
    if isinstance(argument, str):
        return argument, False
    inherited = earlier is not None and (earlier.unnamed_offset or earlier.offset is not None)
    return None, inherited or has_offset
