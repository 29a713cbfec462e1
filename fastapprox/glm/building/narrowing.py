"""A model of sparse rows leaves out their empty columns, before anything else is computed.

Their coefficients keep their prior, so one of them can stand for all. The model is that of the
narrow rows, and its posterior makes arrays of the full width only when they are read.
"""

from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.inputs import Design
from fastapprox.design.statistics import check_width
from fastapprox.design.touched import NumberedColumns, Touched, touched_marks
from fastapprox.glm.building.prior import Stated
from fastapprox.priors.stated import LearnedNormal, Normal

FEWEST_EMPTY = 1024  # fewer cost less than narrowing the rows, and each later prediction, would
_MOST_TOUCHED = 0.8  # likewise, as a share of all


class Narrowed(NamedTuple):
    """A model's rows and priors on the ``touched`` columns."""

    touched: Touched
    design: Design
    stated: Stated


def as_fitted(prior: object) -> Any:
    """A posterior on the columns that it was fitted to; any other prior as it is."""
    return getattr(prior, "_narrow", prior)


def narrowed(design: Design, y: PerRow, stated: Stated) -> Narrowed | None:
    """None unless many columns are empty, and alike under the prior with a mean of zero."""
    rows = design.rows
    prior = stated.slopes
    if design.encoding or not rows.declares_sparse or rows.d <= FEWEST_EMPTY:
        return None
    if not _may_be_alike(prior, rows.d):
        return None
    check_width(rows.d)
    marks = touched_marks(rows)
    earlier = _touched_by(prior)
    if earlier:  # whose columns stay, though these rows may lack them
        marks[np.delete(earlier.columns, earlier.spare)] = True
    count = np.count_nonzero(marks)
    if rows.d - count <= FEWEST_EMPTY or count > _MOST_TOUCHED * rows.d:
        return None

    touched = Touched.of(marks)
    if earlier:
        prior = prior._as_prior_on(touched)
    elif isinstance(prior, Normal):
        if not _is_alike(prior, marks):
            return None
        blocks = tuple((touched.sources[at].astype(np.intp), block) for at, block in prior._blocks)
        prior = prior._mapped(touched.narrowed, blocks)
    names = NumberedColumns(touched.columns)
    design = design._replace(rows=touched.narrowed_rows(rows, y), numbered=names)
    return Narrowed(touched, design, stated._replace(slopes=prior))


def _touched_by(prior: object) -> Touched | None:
    """The columns of an earlier posterior, if it left some out."""
    return getattr(prior, "_touched", None)


def _may_be_alike(prior: object, width: int) -> bool:
    """By its kind alone. One that does not suit the width is left for the model to refuse."""
    if earlier := _touched_by(prior):
        return earlier.width == width
    if isinstance(prior, LearnedNormal):
        return prior.groups is None
    if isinstance(prior, Normal):
        shapes = {np.shape(prior.mean), np.shape(prior.sd)}
        return shapes <= {(), (width,)} and not any(prior._labels.values())
    return prior is None


def _is_alike(prior: Normal, marks: Array) -> bool:
    """Whether the columns that are not marked are independent, with mean zero and one sd."""
    mean = prior.mean[~marks] if np.ndim(prior.mean) else prior.mean
    sd = prior.sd[~marks] if np.ndim(prior.sd) else prior.sd
    independent = all(marks[positions].all() for positions, _ in prior._blocks)
    return independent and not np.any(mean) and np.min(sd) == np.max(sd) < np.inf
