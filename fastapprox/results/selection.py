"""Which of a posterior's coefficients belong to a name, a term or a column."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import listing
from fastapprox._types import Array
from fastapprox.inference.names import Names
from fastapprox.inference.record import FitRecord
from fastapprox.tabular.encoding import TermEncoding
from fastapprox.tabular.groups import GroupTerm
from fastapprox.tabular.products import Product, product_width


def intercepts(record: FitRecord) -> Array:
    """Their positions, one for each linear predictor."""
    names = record.names
    if isinstance(names, Names) and names.intercept:
        return np.arange(0, record.distribution.dim, names.width + 1)
    return np.arange(0)


class _Term(NamedTuple):
    """A term as the formula wrote it, and by its columns alone: ``C(a):log(x)`` and ``a:x``."""

    name: str
    columns: str
    random: bool
    positions: Array


def _terms(record: FitRecord) -> Iterator[_Term]:
    names, encoding = record.names, getattr(record.predictor, "encoding", None)
    if isinstance(names, Names) and isinstance(encoding, TermEncoding):
        blocks, start = (
            np.arange(record.distribution.dim).reshape(len(names.blocks), -1),
            int(names.intercept),
        )
        terms: list[Product | GroupTerm] = [*encoding.terms, *encoding.random]
        for term in terms:
            if isinstance(term, GroupTerm):
                name, sources, width = term.name, term.keys, term.width
            else:
                name, width = ":".join(factor.name for factor in term), product_width(term)
                sources = tuple(factor.source for factor in term)
            columns = ":".join(dict.fromkeys(c for source in sources for c in source.columns))
            positions = blocks[:, start : start + width].ravel()
            yield _Term(name, columns, isinstance(term, GroupTerm), positions)
            start += width


def random_levels(record: FitRecord) -> dict[str, Array]:
    """The positions of each grouping factor's effects."""
    found: dict[str, list[Array]] = {}
    for term in _terms(record):
        if term.random:
            found.setdefault(term.name, []).append(term.positions)
    return {name: np.concatenate(parts) for name, parts in found.items()}


def select(record: FitRecord, terms: Any) -> Array:
    """The positions that ``terms`` asks for, in its order, each once."""
    wanted = list(terms) if isinstance(terms, Iterable) and not isinstance(terms, str) else [terms]
    if not wanted or not all(isinstance(term, str) and term for term in wanted):
        raise TypeError(f"terms must be a name or a list of names, not {terms!r:.80}.")
    positions = np.concatenate([_match(record, term) for term in wanted])
    return positions[np.sort(np.unique(positions, return_index=True)[1])]


def _match(record: FitRecord, wanted: str) -> Any:
    """The first reading of ``wanted`` that finds anything, from the strictest to the loosest."""
    names = record.spelled
    # A softmax model has each column once for each class, behind that class's label.
    heads = dict.fromkeys(["", *getattr(record.names, "blocks", ())])
    spellings = tuple(head + wanted for head in heads)
    if found := [record.index[name] for name in spellings if name in record.index]:
        return found
    terms = list(_terms(record))
    if found := [i for t in terms if wanted in (t.name, t.columns) for i in t.positions]:
        return sorted(found)
    # Such as a network's "W1", or the "site" of dummies made beforehand; but "x1" is not "x10".
    for ends in ("[", "_:."):
        starts = tuple(name + end for name in spellings for end in ends)
        if found := [i for i, name in enumerate(names) if name.startswith(starts)]:
            return found
    choices = [term.name for term in terms] or names
    close = get_close_matches(wanted, choices[:1000], n=1)
    raise ValueError(
        f"terms has {wanted!r}, which matches no coefficient. The model has {listing(choices)}."
        + (f" Is {close[0]!r} meant?" if close else "")
    )
