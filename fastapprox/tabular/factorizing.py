"""A column as an array of plain values, or as its distinct labels and a code for each row."""

from typing import Any

import numpy as np

from fastapprox._arguments import decoded
from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.kernels import tables
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.tabular.levels import Level, as_levels
from fastapprox.tabular.libraries import pandas

# What pandas.api.types.infer_dtype calls Python objects that are all real numbers.
_NUMBERS = ("boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty")
_SMALL_TABLE = 4096  # entries of a table of integers, which are granted for any number of rows


class Factorized:
    """A column as labels.

    Attributes
    ----------
    codes : ndarray
        Each row's position among the labels; -1 where it is missing.
    labels : ndarray
        The distinct ones.
    is_text : bool
        Whether all are strings.
    """

    def __init__(self, codes: Array, labels: Array, is_text: bool = False) -> None:
        self.codes = codes
        self.labels = labels
        self.is_text = is_text

    @cached
    def levels(self) -> tuple[Level, ...]:
        """The labels as a factor stores them."""
        return tuple(self.labels.tolist() if self.is_text else as_levels(self.labels))


def factorize(values: Any) -> Factorized:
    """Hash a column once; all else is done on its distinct labels, sorted where they can be."""
    if values.dtype.kind not in "OUST":
        return _of_numbers(values)
    if isinstance(values, pandas().Categorical):
        found = _of_numbers(values.codes)
        codes = found.codes
        used = found.labels
        if len(used) and used[0] < 0:  # pandas' code for a missing value
            codes = codes - 1
            used = used[1:]
        return _without_blanks(codes, np.asarray(values.categories)[used])
    is_array = isinstance(values, np.ndarray)
    codes, labels = pandas().factorize(values) if is_array else values.factorize()
    labels = np.asarray(labels, object)
    text = labels.tolist()
    if set(map(type, text)) == {str}:  # which Python sorts much faster than NumPy does
        order = np.array(sorted(range(len(text)), key=text.__getitem__))
        ranks = np.empty(len(order) + 1, np.intp)
        ranks[order] = np.arange(len(order))
        ranks[-1] = -1
        codes = ranks.take(codes)
        labels = labels[order]
    return _without_blanks(codes, labels)


def _of_numbers(values: Any) -> Factorized:
    """Integers in a short range are marked in a table, which is several times faster to fill."""
    if values.dtype.kind == "i" and len(values):
        integers = frozen(np.ascontiguousarray(values, np.int64))
        low, high = tables.extremes(integers)
        if high - low < max(_SMALL_TABLE, len(values)):
            labels = np.zeros(high - low + 1, np.int64)
            codes = np.empty(len(values), np.intp)
            return Factorized(codes, labels[: tables.rank(integers, low, labels, codes)])
    codes, labels = pandas().factorize(values, sort=True)
    return Factorized(codes, np.asarray(labels))


def _without_blanks(codes: Array, labels: Array) -> Factorized:
    """With blank text as missing, and numbers that were held as objects in a numeric dtype."""
    if labels.dtype.kind != "O":
        return Factorized(codes, labels)
    if are_text(labels):
        return Factorized(codes, labels, is_text=True)
    labels = tidy(labels)
    present = pandas().notna(labels)
    if present.all():
        return Factorized(codes, labels)
    renumbered = np.append(np.where(present, np.cumsum(present) - 1, -1), -1)
    return Factorized(renumbered[codes], labels[present], are_text(labels[present]))


def are_text(values: Array) -> bool:
    """Whether all are strings, and none is blank."""
    items = values.tolist()
    return set(map(type, items)) == {str} and all(map(str.strip, items))


def tidy(values: Any) -> Array:
    """An array in which numbers have a numeric dtype, and a missing value is NaN, NaT or None."""
    array = values if type(values) is np.ndarray else np.asarray(decoded(values))
    if array.dtype.kind not in "OUST":
        return array
    array = array.astype(object, copy=False)
    if are_text(array):
        return array
    kind = pandas().api.types.infer_dtype(array, skipna=True)
    missing = pandas().isna(array)
    if kind == "string":
        # Arrow reads an empty cell of a text column as "", where the others read a null.
        missing[~missing] = [not label.strip() for label in array[~missing]]
    elif kind in ("boolean", "integer") and not missing.any():
        return np.array(array.tolist())
    elif kind in _NUMBERS or missing.all():
        return np.where(missing, np.nan, array).astype(np.float64)
    return np.where(missing, np.array(None), array) if missing.any() else array
