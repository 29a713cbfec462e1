"""NumPy's functions that treat each row alone, made safe for columns as users have them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastapprox._arguments import listing
from fastapprox._types import Array
from fastapprox.tabular.factorizing import factorize, tidy

_KEEP_INTEGERS = frozenset(
    {"add", "subtract", "multiply", "floor_divide", "mod", "power", "negative"}
    | {"abs", "square", "minimum", "maximum"}
)
ARITHMETIC = _KEEP_INTEGERS | frozenset(
    {"divide", "sign", "sqrt", "cbrt", "floor", "ceil", "clip"}
    | {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p"}
    | {"sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh"}
    | {"logical_and", "logical_or", "logical_not"}
)
INEQUALITIES = frozenset({"less", "less_equal", "greater", "greater_equal"})
COMPARISONS = INEQUALITIES | {"equal", "not_equal", "isin"}
ELEMENTWISE = ARITHMETIC | COMPARISONS | {"where"}
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?")  # NumPy would read 20200131 as a year
_EXACT = 2**53  # floats hold every integer below this


def apply(name: str, values: Sequence[Any], order: Sequence[Any] | None = None) -> Any:
    """One of `ELEMENTWISE`. An inequality compares labels by their place in ``order``."""
    function = getattr(np, name)
    if len(values) > getattr(function, "nin", 3):  # NumPy would write into the next one
        raise TypeError(f"{name} was given too many arguments")
    if name.startswith("logical_") and not all(map(_is_condition, values)):
        raise TypeError("&, | and ~ join conditions, each in its own brackets")
    if name in ARITHMETIC:
        # In floats, since small integers overflow and booleans add up to True.
        result = function(*(None if value is None else floats(value) for value in values))
        if name in _KEEP_INTEGERS and all(map(_is_integer, values)):
            return _in_integers(function, values, result)
        return result
    if order is not None:
        return function(*(_ranks(value, order) for value in values))
    return function(*(_comparable(values) if name in COMPARISONS else values))


def _comparable(values: Sequence[Any]) -> Sequence[Any]:
    """With a date that is written as text read as one. NumPy would compare unlike things too."""
    kinds = [np.asarray(value).dtype.kind for value in values]
    if sorted(kinds) == ["M", "U"]:
        if not all(map(_DATE.fullmatch, np.ravel(values[kinds.index("U")]))):
            raise TypeError("it compares times with text that is not like '2020-01-31 08:00'")
        return [np.asarray(value, "datetime64") for value in values]
    if len(set(map(_is_text, values))) > 1:
        raise TypeError("it compares text with numbers or dates")
    if "m" in kinds and len(set(kinds)) > 1:
        raise TypeError(
            "it compares a duration with a number, which has no unit. Make the column a number "
            "first, such as delay.dt.total_seconds() / 60"
        )
    return values


def floats(value: Any) -> Array:
    """As float64; TypeError unless it holds numbers."""
    array = np.asarray(value)
    if array.dtype.kind == "O" and not _is_integer(array):
        array = tidy(array)
    if array.dtype.kind not in "biuf" and not _is_integer(array):
        raise TypeError(f"it needs numbers, and was given {array.ravel()[:1].tolist()}")
    return array.astype(np.float64, copy=False)


def floats_if_exact(result: Array) -> Array:
    """The outcome of arithmetic, as floats unless that would merge two ids."""
    if result.dtype.kind == "f" or not _is_integer(result):
        return result
    rounded = result.astype(np.float64)
    return result if _EXACT <= np.abs(rounded).max(initial=0) < 2**63 else rounded


def _in_integers(function: Any, values: Sequence[Any], rounded: Array) -> Array:
    """The same result with every digit, so that ``id % 2`` is right for any id."""
    peak = np.max([np.abs(floats(value)).max(initial=0) for value in (rounded, *values)])
    if not np.isfinite(peak) or (function is np.power and np.min(values[1]) < 0):
        return rounded
    return function(*(np.asarray(v).astype(np.int64 if peak < 2**62 else object) for v in values))


def _is_integer(value: Any) -> bool:
    array = np.asarray(value)
    return array.dtype.kind in "biu" or (
        array.dtype.kind == "O" and all(type(item) is int for item in array.flat)
    )


def _is_condition(value: Any) -> bool:
    return np.asarray(value).dtype.kind == "b" or bool(np.isin(value, (0, 1)).all())


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (
        np.asarray(value).dtype.kind in "OU" and not _is_integer(value)
    )


def _ranks(value: Any, order: Sequence[Any]) -> Array:
    found = factorize(np.atleast_1d(value))
    labels = found.labels.tolist()
    rank = {label: position for position, label in enumerate(order)}
    if unknown := [label for label in labels if label not in rank]:
        raise ValueError(f"{unknown[0]!r} is not among the ordered levels {listing(order)}")
    return np.array([rank[label] for label in labels])[found.codes]
