"""The checks on a regression's columns, and the centring that they call for."""

import numpy as np

from fastapprox._arguments import listing
from fastapprox._errors import warn
from fastapprox._types import Array, PerRow
from fastapprox.design.inputs import (
    Design,
    refuse_non_finite,
)
from fastapprox.design.statistics import ColumnStatistics, column_statistics
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.names import INTERCEPT, Names

_FAR = 10  # a mean this many sds from zero is subtracted before any product is taken


def centring_for(
    columns: ColumnStatistics, intercept: bool, levels: int, prior: object
) -> tuple[Centring, Array]:
    """The coordinates to fit in, and the largest value in each column of the design there."""
    centre = columns.mean * intercept
    centre[len(centre) - levels :] = 0  # or the intercept would hold part of the group effects
    extent = np.maximum(columns.high - centre, centre - columns.low)
    if not intercept:
        return Centring(), extent
    far = np.abs(centre) > _FAR * columns.sd
    known = prior._centring.far if isinstance(prior, Gaussian) else None
    if known is not None and len(known) == len(far):
        # A small batch's constant columns tell nothing, and far ones fill a sparse precision.
        far &= known | (columns.high > columns.low) | (np.abs(centre) > _FAR**3)
    centring = Centring(centre, far) if len(centre) else Centring()
    return centring, np.concatenate([[1.0], extent])


def checked_columns(
    design: Design, weight: PerRow | None, intercept: bool, update: bool
) -> ColumnStatistics:
    """The column statistics, once the columns have passed their checks."""
    rows, names = design.rows, Names(design.names, design.rows.d, intercept)
    if not rows.d and not intercept:
        raise ValueError("X has no columns and there is no intercept, so there is nothing to fit.")
    if intercept and INTERCEPT in (design.names or ()):
        raise ValueError(f"X has a column named {INTERCEPT!r}. Drop it, or pass intercept=False.")
    columns = column_statistics(rows, weight)
    if not columns.weight > 0:
        raise ValueError("Every row has zero weight or zero trials. A model needs at least one.")
    span = columns.high - columns.low
    usable = (columns.squares < 1e280) & (np.abs(columns.mean) < 1e140)
    constant = span == 0
    if np.count_nonzero(usable := usable & ((span > 1e-140) | constant)) < rows.d:
        refuse_non_finite(rows, design.names)
        name = names.column(int(usable.argmin()))
        raise ValueError(f"X's column {name!r} is too large or too small to square. Rescale it.")
    # In one batch of an update a column may well be constant, and in a single row each one is.
    held = columns.mean[constant]
    if intercept and not update and rows.n > 1 and np.count_nonzero(held):
        which = listing([names.column(j) for j in np.flatnonzero(constant)[held != 0].tolist()])
        warn(
            f"X has constant columns beside the intercept: {which}. These rows say nothing of "
            "their slopes. Unless they vary in a later batch, drop them."
        )
    return columns
