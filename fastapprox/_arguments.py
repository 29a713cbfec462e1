"""Checks on arguments. Each error names the argument, the place and the remedy."""

import math
import numbers
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from fastapprox._errors import RowError
from fastapprox._types import Array, PerRow, Seed

MOST_SQUARE = 20_000  # the side of the largest square matrix that we allocate: 3.2 GB
FILL_OR_DROP = "Drop the row or fill in the value."
# The built-in type comes first, since a test for an abstract one takes ten times as long.
_INTEGERS = int, numbers.Integral
_REALS = float, numbers.Real


def is_dask(value: Any) -> bool:
    """Whether this is a Dask collection, without importing Dask."""
    return _is_dask_type(type(value))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _is_dask_type(kind: type) -> bool:
    # Not by its `__dask_graph__`, which xarray's objects have even when they are in memory.
    return kind.__module__.startswith("dask.")


def is_sparse(value: Any) -> bool:
    """Whether this is a SciPy sparse matrix or array, without importing that module."""
    module = None if type(value) is np.ndarray else sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(value)


def _place(index: Any) -> str:
    axes = zip(("row", "column"), index, strict=False)
    return ", ".join(f"{axis} {i}" for axis, i in axes) or "its only entry"


def decoded(value: Any) -> Any:
    """Undo Arrow's dictionary encoding, whose conversion puts a real value in a null's place."""
    kind: Any = getattr(value, "type", None)
    return value.cast(kind.value_type) if hasattr(kind, "index_type") else value


def as_array(value: Any, name: str) -> Array:
    """Any array-like as an array, refusing masked entries and ragged lists."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        place = _place(np.argwhere(np.ma.getmaskarray(value))[0])
        raise ValueError(f"{name} has a masked value at {place}. {FILL_OR_DROP}")
    try:
        return np.asarray(decoded(value))
    except ValueError as error:
        raise ValueError(f"{name} is ragged. Give every row the same length.") from error


def is_missing(value: Any) -> bool:
    """Whether one Python object stands for a missing value: None, NaN, NaT or pandas' NA."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def check_real(dtype: Any, name: str) -> None:
    """Refuse a dtype that is not boolean, integer or floating."""
    if dtype.kind == "c":
        raise TypeError(f"{name} holds complex values. Pass real ones, such as {name}.real.")
    if dtype.kind not in "biuf":
        raise TypeError(
            f"{name} holds values of type {dtype}, not numbers. Convert them to numbers; "
            "in a data frame given as X, text columns become categories."
        )


def as_real(value: Any, name: str) -> Array:
    """An array of any real dtype, not copied if it is one. Missing objects become NaN."""
    array = as_array(value, name)
    if array.dtype.kind == "O":
        converted = np.empty(array.shape)
        for index, item in np.ndenumerate(array):
            try:
                if isinstance(item, str | bytes | complex):
                    raise TypeError
                converted[index] = np.nan if is_missing(item) else float(item)
            except (TypeError, ValueError):
                raise TypeError(
                    f"{name} has {item!r:.60} at {_place(index)}, which is not a real number. "
                    "Convert it to one."
                ) from None
        return converted
    check_real(array.dtype, name)
    return array


def refuse_where(bad: PerRow, values: PerRow, name: str, remedy: str) -> None:
    """Raise, naming the first row and its value, if ``bad`` holds anywhere."""
    if np.count_nonzero(bad):
        row = int(bad.argmax())
        raise RowError(f"{name} is {np.asarray(values[row : row + 1])[0]}", row, remedy)


def as_vector(value: Any, name: str, size: int | None = None) -> Array:
    """A finite 1-D float64 copy."""
    vector = np.array(as_real(value, name), dtype=np.float64, ndmin=1)
    if vector.ndim != 1 or size not in (None, len(vector)):
        wanted = "one dimension" if size is None else f"shape ({size},)"
        raise ValueError(f"{name} has shape {vector.shape}, but must have {wanted}.")
    if not np.isfinite(vector).all():
        at = int(np.isfinite(vector).argmin())
        raise ValueError(f"{name} is {vector[at]} at position {at}. Pass finite values.")
    return vector


def as_count(value: Any, name: str, least: int = 1) -> int:
    """An integer of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def as_fraction(value: Any, name: str, example: float = 0.95) -> float:
    """A number strictly between 0 and 1."""
    if not isinstance(value, _REALS) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as {example}, not {value!r}.")
    return float(value)


def as_flag(value: Any, name: str) -> bool:
    """True or False."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def lazy_rng(seed: Seed) -> Callable[[], np.random.Generator]:
    """Check ``seed`` now; the result makes one generator from it, when first called."""
    if seed is not None and not isinstance(seed, np.random.Generator):
        seed = as_count(seed, "seed (if not a numpy.random.Generator)", 0)

    def generator() -> np.random.Generator:
        nonlocal seed
        return (seed := np.random.default_rng(seed))  # which passes a generator through

    return generator


def as_rng(seed: Seed) -> np.random.Generator:
    """A generator from an integer, a generator, or None for fresh entropy."""
    return lazy_rng(seed)()


def check_size(shape: tuple[int, ...], what: str, remedy: str, itemsize: int = 8) -> None:
    """Refuse an array above the size limit, before allocating it."""
    size = math.prod(shape, start=float(itemsize))
    if size > 8 * MOST_SQUARE**2:
        raise ValueError(
            f"{what} would need a {' x '.join(f'{side:,}' for side in shape)} array of "
            f"{size * 1e-9:,.1f} GB; the limit is {MOST_SQUARE**2 * 8e-9:.1f} GB. {remedy}"
        )


def check_square_size(dim: int, what: str, remedy: str) -> None:
    """Refuse a dim x dim array above the size limit."""
    check_size((dim, dim), what, remedy)


def listing(items: Any, most: int = 8) -> str:
    """A few items, quoted, for a message."""
    items = list(items.tolist() if isinstance(items, np.ndarray) else items)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(repr, items[:most])) + more
