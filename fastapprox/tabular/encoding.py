"""How the columns of a frame become a design matrix, at fitting and ever after."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import listing
from fastapprox._types import Array
from fastapprox.tabular.expressions import Column, Expression
from fastapprox.tabular.factors import Categorical, Factor, Numeric, numbers
from fastapprox.tabular.matrix import TermColumns, assemble
from fastapprox.tabular.table import Table


class Encoded(NamedTuple):
    """A design without its intercept, and for each random factor the rows with a new level."""

    matrix: Any
    unseen: dict[str, Array]


class Encoding(ABC):
    """What was learned about a frame's columns. Subclasses are frozen dataclasses.

    Attributes
    ----------
    names : tuple of str
        The design's columns, without the intercept.
    """

    names: tuple[str, ...]

    @property
    def groups(self) -> tuple[str | None, ...] | None:
        """For each column its random factor or None; None if there are no random factors."""
        return None

    @property
    def needs_frame(self) -> bool:
        """False if the design is the frame's own columns, so that an array can stand for it."""
        return False

    @property
    @abstractmethod
    def sources(self) -> tuple[Expression, ...]:
        """Everything that it reads from a frame."""

    @abstractmethod
    def encode(self, table: Table) -> Encoded:
        """`transform`, for a frame that is already wrapped."""

    def transform(self, X: Any) -> Encoded:
        """The design for every row of the frame ``X``, whose columns are matched by name."""
        return self.encode(Table(X, "X"))


@dataclass(frozen=True)
class ColumnEncoding(Encoding):
    """Numeric columns as they are, read in one piece however many there are."""

    names: tuple[str, ...]

    @property
    def sources(self) -> tuple[Expression, ...]:
        """The columns."""
        return tuple(Column(name) for name in self.names)

    def encode(self, table: Table) -> Encoded:
        """The columns in the order of training, without a copy where the frame allows."""
        table.require(self.names)
        matrix = table.block(self.names) if table.is_numeric(self.names) else None
        if matrix is None or not _looks_finite(matrix):
            matrix = np.empty((len(table), len(self.names)), order="F")
            for j, name in enumerate(self.names):
                matrix[:, j : j + 1] = numbers(name, table.values(name), table)
        return Encoded(matrix, {})


@dataclass(frozen=True)
class TermEncoding(Encoding):
    """Products of factors, followed by a dummy for every level of each random factor.

    Attributes
    ----------
    terms : tuple of tuple of Factor
    random : tuple of Categorical
    labels : tuple of str
        The terms as a formula spells them, by which to recognise that formula again.
    """

    terms: tuple[tuple[Factor, ...], ...]
    random: tuple[Categorical, ...]
    labels: tuple[str, ...]

    def __post_init__(self) -> None:
        # Within a product the first factor varies fastest, as in R.
        fixed = [
            ":".join(reversed(parts))
            for term in self.terms
            for parts in product(*(factor.names for factor in reversed(term)))
        ]
        names = (*fixed, *(name for factor in self.random for name in factor.names))
        repeated = [name for name, count in Counter(names).items() if count > 1]
        if repeated:
            raise ValueError(
                f"Two coefficients would be named {listing(repeated)}. Rename a column or level."
            )
        object.__setattr__(self, "names", names)

    @cached_property
    def groups(self) -> tuple[str | None, ...] | None:
        """For each column its random factor or None; None if there are no random factors."""
        labels = [factor.name for factor in self.random for _ in factor.levels]
        return (*[None] * (len(self.names) - len(labels)), *labels) if labels else None

    @cached_property
    def needs_frame(self) -> bool:
        """True unless every term is a numeric column as it stands."""
        return bool(self.random) or not all(
            isinstance(first, Numeric) and isinstance(first.source, Column) and not rest
            for first, *rest in self.terms
        )

    @property
    def sources(self) -> tuple[Expression, ...]:
        """Those of its factors."""
        return tuple(factor.source for term in (*self.terms, self.random) for factor in term)

    def encode(self, table: Table) -> Encoded:
        """The design: sparse if it has random factors or is mostly dummies."""
        table.require(dict.fromkeys(name for source in self.sources for name in source.columns))
        if not len(table):  # whose columns may have any dtype
            unseen = {factor.name: np.zeros(0, dtype=bool) for factor in self.random}
            return Encoded(np.zeros((0, len(self.names))), unseen)
        blocks = [reduce(_interact, (f.read(table) for f in term)) for term in self.terms]
        unseen = {}
        for factor in self.random:
            block, unseen[factor.name] = factor.read_random(table)
            blocks.append(block)
        return Encoded(assemble(blocks, len(table), bool(self.random)), unseen)


def _looks_finite(matrix: Array) -> bool:
    """One pass at BLAS speed and no mask: NaN and infinity both survive a sum."""
    with np.errstate(all="ignore"):
        return bool(np.isfinite(matrix @ np.ones(matrix.shape[1], matrix.dtype)).all())


def _interact(fast: TermColumns, slow: TermColumns) -> TermColumns:
    """Every product of a column of one block with a column of the other."""
    shape = len(fast.values), fast.values.shape[1] * slow.values.shape[1]
    values = (slow.values[:, :, None] * fast.values[:, None, :]).reshape(shape)
    if fast.indices is None and slow.indices is None:
        return TermColumns(values, None, shape[1])
    indices = slow.positions()[:, :, None] * fast.width + fast.positions()[:, None, :]
    return TermColumns(values, indices.reshape(shape), fast.width * slow.width)
