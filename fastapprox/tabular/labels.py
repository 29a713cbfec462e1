"""Class labels, as users hold them, to integer codes."""

import math
import re
import sys
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fastapprox._arguments import (
    FILL_OR_DROP,
    as_array,
    check_real,
    check_square_size,
    is_dask,
    is_missing,
    listing,
    refuse_where,
)
from fastapprox._types import Array, PerRow
from fastapprox.kernels.responses import second_of_two
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.tabular.libraries import is_instance
from fastapprox.tabular.table import Table, is_frame

_MANY_CLASSES = 256
_COMPILED = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))  # the numbers that kernels take
_IDLE_ZEROS = re.compile(r"(?<![\d.])0+(?=\d)|(?<=\d)\.0+$")


def as_labels(y: Any, name: str = "y") -> PerRow:
    """An array of labels. A list keeps its objects, or NaN beside text would become "nan"."""
    if is_dask(y):
        return y
    array = as_array(y, name)
    if isinstance(y, list | tuple) and array.dtype.kind == "U":
        return np.array(y, dtype=object)
    return array


def declared_order(y: Any) -> list[Any] | None:
    """The labels of an ordered categorical, from the lowest; None for any other ``y``."""
    if isinstance(y, np.ndarray):
        return None
    if is_dask(y):
        if not getattr(getattr(y, "dtype", None), "ordered", False):
            return None
        return y.cat.as_known().dtype.categories.tolist()
    if is_instance(y, "pandas", "Series", "Categorical", "CategoricalIndex"):
        if y.dtype.kind in "biuf":
            return None
        y = sys.modules["pandas"].DataFrame({"y": y})
    elif is_instance(y, "polars", "Series"):
        y = y.to_frame()
    elif is_instance(y, "pyarrow", "Array", "ChunkedArray"):
        y = sys.modules["pyarrow"].table({"y": y})
    if not is_frame(y) or len((table := Table(y, "y")).names) != 1:
        return None
    declared = table.column(table.names[0]).categories()
    return declared.labels if declared and declared.ordered else None


def fold(label: Any) -> str:
    """A label less what a reader overlooks: case, spaces, Unicode form and a final full stop."""
    text = " ".join(unicodedata.normalize("NFKC", str(label)).split())
    text = text if text.isprintable() else "".join(filter(str.isprintable, text))
    return text.rstrip(".").casefold()


def fold_all(labels: Sequence[Any]) -> list[str]:
    """`fold` of each. Most long lists are of plain codes, which one look at them all shows."""
    labels = list(map(str, labels))
    text = "".join(labels)
    plain = text.isascii() and text.isprintable() and " " not in text and "." not in text
    return list(map(str.lower if plain else fold, labels))


def fold_loosely(label: Any) -> str:
    """`fold`, less all spaces and the zeros that a trip through a number adds or loses."""
    return _IDLE_ZEROS.sub("", fold(label).replace(" ", ""))


def _missing(y: Array) -> Array:
    if y.dtype.kind in "OT":
        return np.fromiter(map(is_missing, y.tolist()), bool, len(y))
    return ~np.isfinite(y) if y.dtype.kind in "fmM" else np.zeros(len(y), bool)


def _distinct(y: Array) -> Array:
    """The labels that occur, unsorted. Numbers with two values skip the sort."""
    if y.dtype.kind in "OT":
        return np.array(list(dict.fromkeys(y.tolist())), dtype=object)
    if y.dtype in _COMPILED and len(y):
        second = second_of_two(frozen(np.ascontiguousarray(y)))
        if second:
            return y[: second + 1 : second]
    return np.unique(y)


def _found(y: PerRow) -> list[Any]:
    if y.dtype.kind == "c":
        check_real(y.dtype, "y")
    found = _distinct(y.map_blocks(_distinct, dtype=y.dtype).compute() if is_dask(y) else y)
    labels = found.tolist()
    are_finite = found.dtype.kind in "biuf" and all(map(math.isfinite, labels))
    if not are_finite and np.count_nonzero(_missing(found)):
        bad = y.map_blocks(_missing, dtype=bool) if is_dask(y) else _missing(y)
        refuse_where(bad, y, "y", f"A label is missing. {FILL_OR_DROP}")
    return labels


def _default_classes(found: list[Any], binary: bool) -> list[Any]:
    try:
        classes = sorted(found)
    except TypeError:
        raise TypeError(
            f"y mixes kinds of label: {listing(found)}. Convert them all to one type."
        ) from None
    if any(isinstance(label, float) and not label.is_integer() for label in classes):
        raise ValueError(
            f"y has fractions: {listing(classes)}. For proportions, pass the counts of successes "
            "as y, with trials=. If these are labels, list them in classes=."
        )
    spellings = [fold(label) for label in classes if isinstance(label, str)]
    if len(set(spellings)) < len(spellings) or "" in spellings:
        raise ValueError(
            f"y has labels that are blank or differ only in case or spaces: {listing(classes)}. "
            "Make the spelling uniform, or list them in classes= if they are meant."
        )
    if len(classes) == 1:
        if not (binary and classes[0] in (0, 1)):
            raise ValueError(
                f"y has the single label {classes[0]!r}. Pass classes= to say what the labels "
                "are, in order."
            )
        return [type(classes[0])(0), type(classes[0])(1)]
    return classes


def _declared_classes(found: list[Any], declared: list[Any], binary: bool) -> list[Any]:
    """Those that occur, as for a predictor; but of two, the other may be absent."""
    if len(declared) == 2:
        return declared
    occurring = set(found)
    classes = [label for label in declared if label in occurring]
    return classes if len(classes) > 1 else _default_classes(found, binary)


def encode_labels(
    y: Any, classes: Any, binary: bool, declared: list[Any] | None = None
) -> tuple[PerRow, Array]:
    """Each label's position in the classes, and the classes.

    ``binary`` demands two classes, and lets a lone 0 or 1 stand for itself. Without ``classes``,
    they are in the ``declared`` order of an ordered categorical, or else sorted.
    """
    y = as_labels(y)
    found = _found(y)
    if classes is None:
        if declared and set(found) <= set(declared):
            order = _declared_classes(found, declared, binary)
        else:
            order = _default_classes(found, binary)
        if not binary and len(order) > max(_MANY_CLASSES, len(y) / 2):
            raise ValueError(
                f"y has {len(order):,} labels in {len(y):,} rows, like an id or a measurement, and "
                "each would be a class. Merge them, or list them in classes= if they are meant."
            )
        if binary and len(order) > 2:
            raise ValueError(
                f"y has {len(order):,} labels: {listing(order)}. This model takes two: merge "
                "them, use fa.Softmax for more, or pass trials= if y counts successes."
            )
    else:
        given = as_labels(classes, "classes")
        order = given.tolist() if given.ndim == 1 else []
        if len(set(order)) != len(order) or len(order) < 2 or (binary and len(order) > 2):
            wanted = "two" if binary else "two or more"
            raise ValueError(f"classes must list {wanted} different labels, not {classes!r}.")
        known = set(order)
        if unknown := [label for label in found if label not in known]:
            raise ValueError(
                f"y has labels that are not among the classes {listing(order)}: "
                f"{listing(unknown)}. Correct them, or drop those rows. A chain of updates must "
                "start with all its labels in classes=."
            )
    if not binary:
        check_square_size(len(order), f"The {len(order):,} classes of y", "Merge the rare ones.")
    mixed = len(set(map(type, order))) > 1
    named = np.array(order, dtype=object if mixed else None)
    named.setflags(write=False)
    if y.dtype.kind in "mM":
        y = y.astype(object)  # as the labels found are
    if len(order) == 2:
        return (y == order[1]).view(np.int8), named
    positions = dict(zip(order, range(len(order)), strict=True))
    encode = partial(_codes, {label: positions[label] for label in found})
    return y.map_blocks(encode, dtype=np.int32) if is_dask(y) else encode(y), named


def _codes(positions: dict[Any, int], y: Array) -> Array:
    """In one pass, however many classes there are. ``positions`` has the labels that occur."""
    if y.dtype.kind in "OT":
        return np.fromiter(map(positions.__getitem__, y.tolist()), np.int32, len(y))
    labels = np.sort(np.array(list(positions), y.dtype))
    codes = np.array([positions[label] for label in labels.tolist()], np.int32)
    return codes[labels.searchsorted(y)]
