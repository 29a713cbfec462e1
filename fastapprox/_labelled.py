"""Vectors and matrices whose entries carry labels, as a pandas Series or frame does."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastapprox._arguments import as_real, listing
from fastapprox._errors import warn
from fastapprox._types import Array


def labels_of(value: Any) -> tuple[Hashable, ...] | None:
    """The labels along the last axis, unless they only count the positions."""
    labels = getattr(value, "columns", getattr(value, "index", None))
    if labels is None or callable(labels) or not all(isinstance(x, Hashable) for x in labels):
        return None
    return None if list(labels) == list(range(len(labels))) else tuple(labels)


def by_label(
    value: Any, names: Sequence[Hashable] | None, argument: str, absent: float | None = None
) -> Array:
    """``value`` as an array, with its last axis in the order of ``names``.

    A name without an entry gets ``absent``, if that is given. Labels that are not the names are
    read by position, provided that none of them says otherwise.
    """
    array = as_real(value, argument)
    labels = labels_of(value)
    if labels is None or names is None or labels == tuple(names):
        return array
    places = {name: position for position, name in enumerate(names)}
    unknown = [label for label in labels if label not in places]
    if unknown:
        moved = any(places.get(label, i) != i for i, label in enumerate(labels))
        if moved or len(labels) != len(names) or set(labels) == set(range(len(labels))):
            raise ValueError(
                f"{argument} has the labels {listing(unknown)}, which are not among "
                f"{listing(names)}. Correct them, or pass an array to go by position."
            )
        warn(
            f"{argument} is read by position, since {listing(unknown)} are not among "
            f"{listing(names)}. Correct the labels, or pass an array."
        )
        return array
    if len(set(labels)) < len(labels) or len(places) < len(names):
        raise ValueError(f"{argument} cannot be matched by label, as some repeat. Pass an array.")
    if absent is None and len(labels) < len(names):
        missing = listing(sorted(places.keys() - set(labels), key=places.__getitem__))
        raise ValueError(f"{argument} has no entry for {missing}. Give one for each name.")
    ordered = np.full((*array.shape[:-1], len(names)), absent, np.float64)
    ordered[..., [places[label] for label in labels]] = array
    return ordered


@dataclass(frozen=True, eq=False)
class Labelled:
    """A vector that keeps its labels until there are names to match them to."""

    values: Array
    index: tuple[Hashable, ...] | None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)
