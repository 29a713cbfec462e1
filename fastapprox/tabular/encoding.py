"""How the columns of a frame become a design matrix, at fitting and ever after."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array, PerRow
from fastapprox.tabular.column_names import ColumnNames
from fastapprox.tabular.expressions import Column, Expression
from fastapprox.tabular.factors import Numeric, numbers
from fastapprox.tabular.groups import GroupTerm, Unseen
from fastapprox.tabular.matrix import assemble, side_by_side
from fastapprox.tabular.products import Product, product_names, read_products
from fastapprox.tabular.table import Table


class Encoded(NamedTuple):
    """Rows as a model reads them.

    Attributes
    ----------
    matrix : ndarray or sparse matrix
        The design, without its intercept.
    unseen : tuple of Unseen
        For each group term, the rows whose level has no coefficients.
    offset : ndarray or None
        The sum of the formula's ``offset(...)`` terms.
    """

    matrix: Any
    unseen: tuple[Unseen, ...] = ()
    offset: PerRow | None = None


def check_groups_option(groups: str) -> None:
    """Raise unless it is a value that ``groups=`` takes."""
    if not isinstance(groups, str) or groups not in ("fitted", "new", "zero"):
        raise ValueError(f'groups must be "fitted", "new" or "zero", not {groups!r:.60}.')


class Encoding(ABC):
    """What was learned about a frame's columns. Subclasses are frozen dataclasses.

    Attributes
    ----------
    names : sequence of str
        The design's columns, without the intercept.
    random : tuple of GroupTerm
        Whose columns come last.
    """

    names: Sequence[str]
    random: tuple[GroupTerm, ...] = ()

    @property
    def needs_frame(self) -> bool:
        """False if the design is the frame's own columns, so that an array can stand for it."""
        return False

    @property
    @abstractmethod
    def sources(self) -> tuple[Expression, ...]:
        """Everything that it reads from a frame."""

    @abstractmethod
    def require(self, table: Table, groups: str = "fitted") -> None:
        """Raise unless the table has the columns that this value of ``groups`` reads."""

    @abstractmethod
    def encode(self, table: Table, groups: str = "fitted", dense_rows: int = 0) -> Encoded:
        """`transform`, for a table that is known to have the columns."""

    def transform(self, X: Any, groups: str = "fitted", dense_rows: int = 0) -> Encoded:
        """The design for every row of the frame ``X``, whose columns are matched by name.

        With ``groups="new"`` every level of a group term is unseen, and with "zero" the group
        terms have no part. Neither needs the grouping columns. Up to ``dense_rows`` rows come as
        an array, which for so few is quicker to make than a sparse matrix.
        """
        check_groups_option(groups)
        table = Table(X, "X")
        self.require(table, groups)
        return self.encode(table, groups, dense_rows)

    def extended(self, X: Any) -> "Encoding":
        """The encoding with the new levels in ``X`` appended to each group term."""
        return self


@dataclass(frozen=True)
class ColumnEncoding(Encoding):
    """Numeric columns as they are, read in one piece however many there are."""

    names: tuple[str, ...]

    @property
    def sources(self) -> tuple[Expression, ...]:
        """The columns."""
        return tuple(Column(name) for name in self.names)

    def require(self, table: Table, groups: str = "fitted") -> None:
        """All of them."""
        table.require(self.names)

    def encode(self, table: Table, groups: str = "fitted", dense_rows: int = 0) -> Encoded:
        """The columns in the order of training, without a copy where the frame allows."""
        matrix = table.block(self.names)
        if matrix is None or not _looks_finite(matrix):
            matrix = np.empty((len(table), len(self.names)), order="F")
            for j, name in enumerate(self.names):
                matrix[:, j : j + 1] = numbers(name, table.column(name), table)
        return Encoded(matrix)


@dataclass(frozen=True)
class TermEncoding(Encoding):
    """Products of factors, followed by the columns of each group term.

    Attributes
    ----------
    terms : tuple of tuple of Factor
    random : tuple of GroupTerm
    labels : tuple of str
        The fixed terms as a formula spells them, by which to recognise that formula again.
    offsets : tuple of Numeric
    """

    terms: tuple[Product, ...]
    random: tuple[GroupTerm, ...] = ()
    labels: tuple[str, ...] = ()
    offsets: tuple[Numeric, ...] = ()

    def __post_init__(self) -> None:
        fixed = tuple(chain.from_iterable(map(product_names, self.terms)))
        names = ColumnNames(fixed, self.random)
        names.check_distinct()
        object.__setattr__(self, "names", names if self.random else fixed)

    @cached
    def needs_frame(self) -> bool:
        """True unless every term is a numeric column as it stands."""
        return bool(self.random or self.offsets) or not all(
            isinstance(first, Numeric) and isinstance(first.source, Column) and not rest
            for first, *rest in self.terms
        )

    @property
    def sources(self) -> tuple[Expression, ...]:
        """Those of its terms, offsets and group terms."""
        fixed = [factor.source for term in (*self.terms, self.offsets) for factor in term]
        return (*fixed, *[source for term in self.random for source in term.sources])

    @cached
    def _columns(self) -> dict[str, None]:
        return dict.fromkeys([name for source in self.sources for name in source.columns])

    def require(self, table: Table, groups: str = "fitted") -> None:
        """Only "fitted" reads the grouping columns, and "zero" none of a group term's."""
        if table.has_all(self._columns):
            return
        terms = [*self.terms, self.offsets]
        if groups != "zero":
            terms += [term for group in self.random for term in group.products]
        table.require(name for term in terms for f in term for name in f.source.columns)
        if groups == "fitted":
            table.require(self._columns, 'the model, unless groups="new" or "zero",')

    def encode(self, table: Table, groups: str = "fitted", dense_rows: int = 0) -> Encoded:
        """The design: sparse if it has group terms or is mostly dummies."""
        rows = len(table)
        # The columns of an empty frame may have any dtype.
        blocks = read_products(self.terms, table) if rows else []
        unseen = []
        for term in self.random:
            block, new = term.read(table, groups)
            blocks.append(block)
            unseen.append(new)
        if not rows:
            offset = np.zeros(0) if self.offsets else None
            return Encoded(np.zeros((0, len(self.names))), tuple(unseen), offset)
        offset = None
        if self.offsets:
            offset = np.sum([factor.read(table).values[:, 0] for factor in self.offsets], axis=0)
        if rows <= dense_rows:
            return Encoded(side_by_side(blocks, rows), tuple(unseen), offset)
        return Encoded(assemble(blocks, rows, bool(self.random)), tuple(unseen), offset)

    def extended(self, X: Any) -> "TermEncoding":
        """Itself if there are none."""
        if not self.random:
            return self
        table = Table(X, "X")
        table.require(self._columns)
        random = tuple(term.extended(table) for term in self.random)
        same = all(new is old for new, old in zip(random, self.random, strict=True))
        return self if same else replace(self, random=random)


def _looks_finite(matrix: Array) -> bool:
    """One pass at BLAS speed and no mask: NaN and infinity both survive a sum."""
    with np.errstate(all="ignore"):
        return bool(np.isfinite(matrix @ np.ones(matrix.shape[1], matrix.dtype)).all())
