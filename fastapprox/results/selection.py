"""Which of a posterior's coefficients belong to a name, a term or a column."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.predicting.predictor import RegressionPredictor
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


def level_counts(record: FitRecord) -> dict[str, int]:
    """How many levels each grouping factor has."""
    return {term.name: len(term.levels) for term in getattr(record.predictor, "groups", ())}


def uninformed(record: FitRecord) -> Array:
    """The positions of the coefficients that the data do not determine."""
    predictor = record.predictor
    if not isinstance(predictor, RegressionPredictor):
        return np.arange(0)
    firsts = np.arange(0, record.distribution.dim, predictor.width + predictor.leading)
    return (firsts[:, None] + predictor.leading + predictor.uninformed.columns).ravel()


def estimable(record: FitRecord, positions: Array) -> Array | None:
    """As rows, the combinations of these coefficients that the data determine; None if all."""
    from scipy.linalg import null_space

    if not np.isin(positions, uninformed(record)).any():
        return None
    predictor: Any = record.predictor
    blocks, within = np.divmod(positions, predictor.width + predictor.leading)
    directions = predictor.uninformed.directions(within - predictor.leading)
    # Each linear predictor has its own copy of every direction.
    copies = [directions * (blocks == block)[:, None] for block in np.unique(blocks)]
    return null_space(np.hstack(copies).T, rcond=1e-6).T


def select(record: FitRecord, terms: Any) -> Array:
    """The positions that ``terms`` asks for, in its order, each once."""
    wanted = list(terms) if isinstance(terms, Iterable) and not isinstance(terms, str) else [terms]
    if not wanted or not all(isinstance(term, str) and term for term in wanted):
        raise TypeError(f"terms must be a name or a list of names, not {terms!r:.80}.")
    blocks = _blocks(record)
    positions = np.concatenate([blocks.find(term, "terms") for term in wanted])
    return positions[np.sort(np.unique(positions, return_index=True)[1])]
