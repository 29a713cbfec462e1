"""Named blocks of coefficients: how a name, a term or a column finds its positions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from fastapprox._arguments import listing
from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.inference.names import Names
from fastapprox.tabular.encoding import Encoding, TermEncoding
from fastapprox.tabular.groups import GroupTerm
from fastapprox.tabular.products import Product, product_width


class NamedBlock(NamedTuple):
    """The coefficients of one term.

    Attributes
    ----------
    name, columns : str
        As the formula has it, and by its columns alone: ``C(a):log(x)`` and ``a:x``.
    grouped : bool
        Whether they are group effects.
    positions : ndarray
        In every linear predictor.
    """

    name: str
    columns: str
    grouped: bool
    positions: Array


def _runs(widths: Sequence[int], p: int) -> Iterator[Array]:
    """The positions of runs of coefficients that end a linear predictor's ``p``."""
    start = p - sum(widths)
    for width in widths:
        yield np.arange(start, start := start + width)


def group_blocks(groups: Sequence[GroupTerm], p: int) -> Iterator[tuple[GroupTerm, Array]]:
    """Each term with its positions among a linear predictor's ``p``, as (levels, effects)."""
    for term, run in zip(groups, _runs([term.width for term in groups], p), strict=True):
        yield term, run.reshape(-1, len(term.effects))


def _block(term: Product | GroupTerm, positions: Array) -> NamedBlock:
    if isinstance(term, GroupTerm):
        name = term.name
        sources = term.keys
    else:
        name = ":".join(f.name for f in term)
        sources = tuple(f.source for f in term)
    columns = ":".join(dict.fromkeys(column for source in sources for column in source.columns))
    return NamedBlock(name, columns, isinstance(term, GroupTerm), positions)


@dataclass(frozen=True, eq=False)
class NamedBlocks:
    """A model's coefficients, and the encoding that made them from a frame, if one did."""

    names: Sequence[str]
    encoding: Encoding | None

    @cached
    def terms(self) -> list[NamedBlock]:
        """One block for each term, in order."""
        names = self.names
        encoding = self.encoding
        if not (isinstance(names, Names) and isinstance(encoding, TermEncoding)):
            return []
        p = len(names) // len(names.blocks)
        firsts = np.arange(0, len(names), p)[:, None]
        terms: list[Product | GroupTerm] = [*encoding.terms, *encoding.random]
        widths = [*map(product_width, encoding.terms), *(term.width for term in encoding.random)]
        runs = ((firsts + run).ravel() for run in _runs(widths, p))
        return list(map(_block, terms, runs))

    @cached
    def _index(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    def find(self, wanted: str, argument: str) -> Array:
        """The positions under the first reading of ``wanted`` that finds any, strictest first."""
        # A softmax model has each column once for each class, behind that class's label.
        heads = dict.fromkeys(["", *getattr(self.names, "blocks", ())])
        spellings = tuple(head + wanted for head in heads)
        if found := [self._index[name] for name in spellings if name in self._index]:
            return np.array(found)
        if runs := [term.positions for term in self.terms if wanted in (term.name, term.columns)]:
            return np.sort(np.concatenate(runs))
        # A term's name has the usual spaces, whatever the formula had.
        bare = wanted.replace(" ", "")
        if runs := [term.positions for term in self.terms if term.name.replace(" ", "") == bare]:
            return np.sort(np.concatenate(runs))
        # Such as a network's "W1", or the "site" of dummies made beforehand; but "x1" is not "x10".
        for ends in ("[", "_:."):
            starts = tuple(name + end for name in spellings for end in ends)
            if found := [i for i, name in enumerate(self.names) if name.startswith(starts)]:
                return np.array(found)
        choices = [term.name for term in self.terms] or list(self._index)
        close = get_close_matches(wanted, [*choices[:1000], *self.names[:1000]], n=1)
        raise ValueError(
            f"{argument} has {wanted!r}, which matches no coefficient. The model has "
            f"{listing(choices)}." + (f" Is {close[0]!r} meant?" if close else "")
        )
