"""Reading a regression's ``y``: labels or counts."""

from typing import Any

import numpy as np

from fastapprox._arguments import refuse_where
from fastapprox._types import Array, PerRow
from fastapprox.design.inputs import per_row, per_row_numbers
from fastapprox.design.rows import Rows
from fastapprox.glm.likelihood import Outcome
from fastapprox.tabular.labels import encode_labels

_TABLE = 1024  # counts below this look their log factorial up


def log_factorial(counts: Array) -> Array:
    """The log of each count's factorial."""
    from scipy.special import gammaln

    if len(counts) > _TABLE and counts.max() < _TABLE:
        return gammaln(np.arange(1.0, _TABLE + 1))[counts.astype(np.intp)]
    return gammaln(counts + 1)


def read_counts(value: Any, name: str, rows: Rows, remedy: str) -> PerRow:
    """A whole number for each row."""
    counts = per_row_numbers(value, name, rows)
    whole = np.rint(counts)
    if (counts != whole).any():  # a proportion times its trials may be a rounding error off
        bad = abs(counts - whole) > 1e-9 * (1 + counts)
        refuse_where(bad, counts, name, f"It must be a whole number. {remedy}")
    return rows.place(whole)


def read_classes(y: Any, rows: Rows, classes: Any, binary: bool) -> Outcome:
    """Each row's class."""
    codes, classes = encode_labels(per_row(y, "y", rows), classes, binary)
    return Outcome(rows.place(codes), classes)
