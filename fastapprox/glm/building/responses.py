"""What a regression knows of each row besides X: its response, weight and offset."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastapprox._types import PerRow
from fastapprox.design.inputs import Design, per_row_numbers
from fastapprox.design.rows import Rows
from fastapprox.glm.likelihoods.family import Family, Responses
from fastapprox.glm.likelihoods.likelihood import Outcome
from fastapprox.glm.predicting.predictor import RegressionPredictor


class RowValues(NamedTuple):
    """The values that go with the rows.

    Attributes
    ----------
    data : Responses
        Whose weight counts the trials too, and whose offset has the formula's too.
    frequencies : per-row values or None
        The argument ``weights``.
    has_offset : bool
        Whether the argument ``offset`` is other than zero in any row.
    """

    data: Responses
    frequencies: PerRow | None
    has_offset: bool


def _numbers(design: Design, argument: str, signed: bool = False) -> PerRow | None:
    if (value := design.vectors.get(argument)) is None:
        return None
    return design.rows.place(per_row_numbers(value, argument, design.rows, signed))


def _combined(
    rows: Rows, combine: Callable[..., PerRow], first: PerRow | None, second: PerRow | None
) -> PerRow | None:
    """Two per-row vectors as one, where either may be absent."""
    if second is None:
        return first
    if first is None:
        return rows.place(second)
    return rows.place(combine(first, rows.place(second)))


def read_responses(design: Design, outcome: Outcome, family: Family) -> RowValues:
    """Check the weights and the offset, and join them with the outcome."""
    if design.offset is not None and "offset" not in design.vectors:
        raise ValueError(f"{family.name} has no offset. Take it out of the formula.")
    frequencies = _numbers(design, "weights")
    offset = _numbers(design, "offset", signed=True)
    data = Responses(
        outcome.y,
        _combined(design.rows, np.multiply, frequencies, outcome.trials),
        _combined(design.rows, np.add, offset, design.offset),
    )
    return RowValues(data, frequencies, offset is not None and bool(offset.any()))


def offset_source(
    argument: object, has_offset: bool, earlier: RegressionPredictor | None
) -> tuple[str | None, bool]:
    """The column that holds the offset, if any; and whether new rows need it given as numbers."""
    if isinstance(argument, str):
        return argument, False
    inherited = earlier is not None and (earlier.unnamed_offset or earlier.offset is not None)
    return None, inherited or has_offset
