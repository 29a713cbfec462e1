"""Reading a regression's ``y``: labels or counts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastapprox._arguments import refuse_where
from fastapprox._types import Array, PerRow
from fastapprox.design.extremes import extremes
from fastapprox.design.inputs import per_row, per_row_numbers
from fastapprox.design.rows import Rows
from fastapprox.glm.likelihoods.likelihood import Outcome
from fastapprox.tabular.labels import declared_order, encode_labels

RATES = "For rates, pass the counts as y, with offset=np.log(exposure)."
_FEW_COUNTS = 256  # which take no longer than it would to make a table


def by_count(function: Callable[[Array], Array], counts: Array) -> Array:
    """A costly function of whole numbers, looked up in a table where they are few."""
    if counts.size > _FEW_COUNTS and (largest := counts.max()) < counts.size / 2:
        return function(np.arange(largest + 1))[counts.astype(np.intp)]
    return function(counts)


def log_factorial(counts: Array) -> Array:
    """The log of each count's factorial."""
    from scipy.special import gammaln

    return by_count(lambda each: gammaln(each + 1), counts)


def read_counts(value: Any, name: str, rows: Rows, remedy: str) -> PerRow:
    """A whole number for each row."""
    counts = per_row_numbers(value, name, rows)
    _, _, are_whole = extremes(counts)
    if are_whole:
        return rows.place(counts)
    whole = np.rint(counts)  # a proportion times its trials may be a rounding error off
    bad = abs(counts - whole) > 1e-9 * (1 + counts)
    refuse_where(bad, counts, name, f"It must be a whole number. {remedy}")
    return rows.place(whole)


def read_classes(
    y: Any, rows: Rows, classes: Any, binary: bool, order: list[Any] | None = None
) -> Outcome:
    """Each row's class. ``order`` is that of an ordered categorical which a formula has read."""
    if classes is None and order is None:
        order = declared_order(y)
    codes, classes = encode_labels(per_row(y, "y", rows), classes, binary, order)
    return Outcome(rows.place(codes), classes)
