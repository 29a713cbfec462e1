"""Which of a posterior's coefficients belong to a name, a term or a column."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.inference.named_blocks import NamedBlocks
from fastapprox.inference.names import Names
from fastapprox.inference.record import FitRecord


def intercepts(record: FitRecord) -> Array:
    """Their positions, one for each linear predictor or cutpoint."""
    names = record.names
    if isinstance(names, Names) and names.intercept:
        firsts = np.arange(0, record.distribution.dim, names.width + names.leading)
        return (firsts[:, None] + np.arange(names.leading)).ravel()
    return np.arange(0)


def _blocks(record: FitRecord) -> NamedBlocks:
    return NamedBlocks(record.names, getattr(record.predictor, "encoding", None))


def random_levels(record: FitRecord) -> dict[str, Array]:
    """The positions of each grouping factor's effects."""
    found: dict[str, list[Array]] = {}
    for term in _blocks(record).terms:
        if term.grouped:
            found.setdefault(term.name, []).append(term.positions)
    return {name: np.concatenate(parts) for name, parts in found.items()}


def select(record: FitRecord, terms: Any) -> Array:
    """The positions that ``terms`` asks for, in its order, each once."""
    wanted = list(terms) if isinstance(terms, Iterable) and not isinstance(terms, str) else [terms]
    if not wanted or not all(isinstance(term, str) and term for term in wanted):
        raise TypeError(f"terms must be a name or a list of names, not {terms!r:.80}.")
    blocks = _blocks(record)
    positions = np.concatenate([blocks.find(term, "terms") for term in wanted])
    return positions[np.sort(np.unique(positions, return_index=True)[1])]
