"""Reading a regression's ``y``: labels, successes out of trials, or counts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import refuse_where
from fastapprox._types import Array, PerRow
from fastapprox.design.inputs import per_row, per_row_numbers
from fastapprox.design.rows import Rows
from fastapprox.tabular.labels import encode_labels

_TABLE = 1024  # counts below this look their log factorial up


class Outcome(NamedTuple):
    """``constants(y, trials)`` is the part of each row's loss that is free of the coefficients."""

    y: PerRow
    classes: Array | None = None
    trials: PerRow | None = None
    constants: Callable[..., Array] | None = None


def _log_factorial(counts: Array) -> Array:
    from scipy.special import gammaln

    if len(counts) > _TABLE and counts.max() < _TABLE:
        return gammaln(np.arange(1.0, _TABLE + 1))[counts.astype(np.intp)]
    return gammaln(counts + 1)


def _poisson_constants(y: Array, trials: None) -> Array:
    return _log_factorial(y)


def _binomial_constants(share: Array, trials: Array) -> Array:
    successes = np.rint(share * trials)
    return _log_factorial(successes) + _log_factorial(trials - successes) - _log_factorial(trials)


def _counts(value: Any, name: str, rows: Rows, remedy: str) -> PerRow:
    counts = per_row_numbers(value, name, rows)
    whole = np.rint(counts)
    if (counts != whole).any():  # a proportion times its trials may be a rounding error off
        bad = abs(counts - whole) > 1e-9 * (1 + counts)
        refuse_where(bad, counts, name, f"It must be a whole number. {remedy}")
    return rows.place(whole)


def read_labels(y: Any, rows: Rows, classes: Any, binary: bool) -> Outcome:
    """Each row's class."""
    codes, classes = encode_labels(per_row(y, "y", rows), classes, binary)
    return Outcome(rows.place(codes), classes)


def read_successes(y: Any, trials: Any, rows: Rows) -> Outcome:
    """Each row's share of successes."""
    trials = _counts(trials, "trials", rows, "For other weights, use weights=.")
    successes = _counts(y, "y", rows, "With trials, pass the successes, not their proportion.")
    refuse_where(successes > trials, successes, "y", "That exceeds trials, of which y is a part.")
    return Outcome(rows.place(successes / np.maximum(trials, 1)), None, trials, _binomial_constants)


def read_counts(y: Any, rows: Rows) -> Outcome:
    """Each row's count."""
    remedy = "For rates, pass the counts as y, with offset=np.log(exposure)."
    return Outcome(_counts(y, "y", rows, remedy), constants=_poisson_constants)
