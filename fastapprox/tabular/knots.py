"""A check that a batch lies among the knots that a spline took from a chain's first rows.

The coefficients belong to that basis, so it cannot change. Past its ends a curve is a straight
line, or repeats. Rows that come in the order of the spline's variable would all be fitted so.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np

from fastapprox._errors import warn
from fastapprox._types import Array
from fastapprox.tabular.elementwise import floats
from fastapprox.tabular.expressions import Call, Expression
from fastapprox.tabular.table import Table

_ENDS = "lower_bound", "upper_bound"
_BEYOND = 0.1  # of the distance between the ends
_FEWEST = 5  # rows. Fewer may be outliers, so they only warn, and from a whole such distance.


def _counts(spline: Call, part: Table) -> Array:
    """The rows that lie beyond its ends; and those that lie far beyond."""
    low, high = (spline.state[end] for end in _ENDS)
    x = floats(spline.arguments[0].evaluate(part))
    excess = np.maximum(low - x, x - high) / (high - low)
    return np.array([np.count_nonzero(excess > _BEYOND), np.count_nonzero(excess > 1)])


def check_within_knots(sources: Iterable[Expression], table: Table) -> None:
    """Raise if most of these rows lie beyond the ends of a spline, unless the user set those."""
    for spline in sources:
        if not isinstance(spline, Call) or _ENDS[0] not in spline.state:
            continue
        if all(end in spline.options for end in _ENDS):
            continue
        beyond, far = np.sum(table.each(partial(_counts, spline)), 0)
        if beyond <= table.total / 2 or not (far or beyond >= _FEWEST):
            continue
        low, high = (spline.state[end] for end in _ENDS)
        message = (
            f"The spline in {spline.columns[0]!r} took its knots from the first batch, between "
            f"{low:g} and {high:g}, and most of these rows lie beyond. There it is straight, "
            "or repeats. Shuffle the rows, or start the chain with knots=, lower_bound= and "
            "upper_bound= for them all."
        )
        if beyond >= _FEWEST and spline.function != "cc":  # whose first batch may span one period
            raise ValueError(message)
        warn(message)
