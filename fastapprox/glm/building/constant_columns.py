"""The prior of a column that is constant in the first batches of a chain of updates.

Such a column has scale 1 for want of any other. The data say nothing about its slope until it
varies, so the slope still has its prior, and a later batch can rescale that exactly.
"""

from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import listing
from fastapprox._errors import warn
from fastapprox._types import Array
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import scaled
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.names import Names

_NEAR = 10  # 1 stands for a scale within this factor of it, which a few rows would judge no better
_MOST_DENSE = 2000  # coefficients, whose square root is quick to form


class ConstantColumns(NamedTuple):
    """The columns that have no scale yet, and the value that each has held."""

    positions: Array
    values: Array

    @classmethod
    def among(cls, columns: ColumnStatistics, autoscaled: Array, first: int) -> "ConstantColumns":
        """Those of a first batch, of the slopes ``autoscaled``. X's begin at ``first``."""
        if not columns.survey.constant:
            return NO_COLUMNS
        candidates = autoscaled - first
        positions = candidates[(columns.low == columns.high)[candidates]]
        return cls(positions, columns.low[positions])

    def after(
        self, columns: ColumnStatistics, q: Gaussian, first: Any, names: Names, predictors: int
    ) -> tuple["ConstantColumns", Gaussian, Any]:
        """Those that a later batch leaves constant, and ``q`` and its first prior, rescaled."""
        at, values = self
        moved = (columns.low[at] != values) | (columns.high[at] != values)
        rest = ConstantColumns(at[~moved], values[~moved])
        at = at[moved]
        values = values[moved]
        if not len(at):
            return rest, q, first
        # The earlier rows count as one, which gives a batch of a single row a second value.
        scale = columns.take(at).merged(ColumnStatistics.of_row(values)).scale
        far = np.abs(np.log(scale)) > np.log(_NEAR)
        # Without an intercept, a constant other than zero has already informed its slope.
        free = (names.intercept | (values == 0)) & (q._form.independent or q.dim <= _MOST_DENSE)
        for tied, _ in getattr(first, "blocks", ()):  # their slopes cannot be rescaled alone
            free &= ~np.isin(names.leading + at, tied)
        if (stuck := far & ~free).any():
            which = listing([names.column(j) for j in at[stuck].tolist()])
            warn(
                f"X's columns {which} were constant when the prior took its scales, and prove far "
                "from the scale of 1 that they got. Start the chain with a batch in which they "
                "vary, or with prior=fa.Normal(0, sd)."
            )
        if not (chosen := far & free).any():
            return rest, q, first
        factors = np.ones((predictors, q.dim // predictors))
        factors[:, names.leading + at[chosen]] = 1 / scale[chosen]
        first = first and first.scaled(names.leading + at[chosen], 1 / scale[chosen])
        return rest, _rescaled(q, factors.ravel()), first


NO_COLUMNS = ConstantColumns(np.empty(0, np.int64), np.empty(0))


def _rescaled(q: Gaussian, factors: Array) -> Gaussian:
    form = (
        Diagonal(factors * np.sqrt(q._form.variances()))
        if q._form.independent
        else Dense.from_factor(scaled(factors, q._form.square_root()))
    )
    return Gaussian._of(factors * q._theta, form, q._centring)
