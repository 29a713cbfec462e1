"""The checks on a regression's columns, and the centring that they call for."""

import numpy as np

from fastapprox._arguments import check_size, listing
from fastapprox._errors import warn
from fastapprox._types import Array, PerRow
from fastapprox.design.inputs import Design, refuse_non_finite
from fastapprox.design.statistics import ColumnStatistics, column_statistics
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.prior import Stated
from fastapprox.inference.names import INTERCEPT, Names
from fastapprox.kernels import columns as kernels
from fastapprox.priors.stated import Flat, Normal

_FEWEST_VECTORS = 5  # of the coefficients' length, which any fit holds at once


def check_coefficients(count: int) -> None:
    """Refuse a model of many classes that no method could fit."""
    remedy = "Use fewer columns, or merge the rare classes."
    check_size((_FEWEST_VECTORS, count), f"A fit of {count:,} coefficients", remedy)


def centring_for(
    columns: ColumnStatistics, intercept: bool, levels: int, stated: Stated
) -> tuple[Centring, Array]:
    """The coordinates to fit in, and the largest value in each column of the design there."""
    prior = stated.slopes
    width = columns.table.shape[1]
    centre = np.zeros(width)
    far = np.zeros(width, bool)
    extent = np.empty(1 + width)
    extent[0] = 1
    # Centred group columns would leave part of the group effects in the intercept.
    count = width - levels if intercept else 0
    # Any other prior on the intercept is stated at the means.
    flat = isinstance(prior, Flat) and not isinstance(stated.intercept, Normal)
    kernels.centres(columns.table, columns.weight, count, flat, centre, far, extent[1:])
    if not intercept:
        return Centring(), extent[1:]
    known = prior._centring.far if isinstance(prior, Gaussian) else None
    if known is not None and len(known) == len(far):
        # A small batch's constant columns tell nothing, and far ones fill a sparse precision.
        far &= known | (columns.high > columns.low) | (np.abs(centre) > kernels.FAR**3)
    return (Centring(centre, far) if width else Centring()), extent


def checked_columns(
    design: Design, weight: PerRow | None, intercept: bool, update: bool
) -> ColumnStatistics:
    """The column statistics, once the columns have passed their checks."""
    rows = design.rows
    if not rows.d and not intercept:
        raise ValueError("X has no columns and there is no intercept, so there is nothing to fit.")
    if intercept and INTERCEPT in (design.names or ()):
        raise ValueError(f"X has a column named {INTERCEPT!r}. Drop it, or pass intercept=False.")
    columns = column_statistics(rows, weight)
    if not columns.weight > 0:
        raise ValueError("Every row has zero weight or zero trials. A model needs at least one.")
    unusable, constant, zero = columns.survey
    if unusable >= 0:
        refuse_non_finite(rows, design.names)
        name = Names(design.names, rows.d, intercept).column(unusable)
        raise ValueError(f"X's column {name!r} is too large or too small to square. Rescale it.")
    # In one batch of an update a column may well be constant, and in a single row each one is.
    if constant > zero and intercept and not update and rows.n > 1:
        names = Names(design.names, rows.d, intercept)
        held = np.flatnonzero((columns.low == columns.high) & (columns.mean != 0))
        which = listing([names.column(j) for j in held.tolist()])
        warn(
            f"X has constant columns beside the intercept: {which}. These rows say nothing of "
            "their slopes. Unless they vary in a later batch, drop them."
        )
    return columns
