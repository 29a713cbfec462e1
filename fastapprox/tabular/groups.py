"""Group terms, such as ``(1 + x | clinic)``: a set of effects for every level of a factor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._errors import warn
from fastapprox._types import Array
from fastapprox.kernels import tables
from fastapprox.tabular.cells import Cells, Combinations, key_name, read_cells
from fastapprox.tabular.disguises import place_of
from fastapprox.tabular.expressions import Expression
from fastapprox.tabular.factors import HasLevels, look_up, sorted_levels
from fastapprox.tabular.labels import fold_loosely
from fastapprox.tabular.levels import Spellings
from fastapprox.tabular.matrix import TermColumns, side_by_side
from fastapprox.tabular.products import (
    Product,
    check_term_size,
    product_names,
    product_width,
    read_products,
)
from fastapprox.tabular.table import Table

INTERCEPT = "intercept"
_MOST_CORRELATED = 64  # effects; the search's Hessian grows as the fourth power of their number


class Unseen(NamedTuple):
    """The rows for whose level a group term has no coefficients.

    Attributes
    ----------
    values : ndarray of shape (n, q)
        What each effect multiplies.
    new_codes : ndarray of shape (n,) or None
        The `codes`, if there is any such row.
    """

    values: Array
    new_codes: Array | None = None

    @property
    def codes(self) -> Array:
        """-1 for the other rows; else 0, 1, ..., the same for rows of one level."""
        return np.full(len(self.values), -1) if self.new_codes is None else self.new_codes


@dataclass(frozen=True)
class GroupTerm(HasLevels):
    """Its columns go level by level: effect e of level l is column ``l * len(effects) + e``.

    Attributes
    ----------
    name : str
        The grouping factor: "g", or "a:b".
    keys : tuple of Expression
        Whose values make a level.
    levels : tuple
        Those that occur. With several keys, each is a tuple.
    products : tuple of tuple of Factor
        The effects; the empty product is the intercept.
    correlated : bool
        Whether there are several effects, with correlations to learn.
    label : str
        The term as a formula spells it, by which to recognise that formula again.
    utc : bool
        Whether levels that are times without a zone are known to be in UTC.
    """

    name: str
    keys: tuple[Expression, ...]
    levels: tuple[Any, ...]
    products: tuple[Product, ...]
    correlated: bool
    label: str
    utc: bool = False

    @cached
    def effects(self) -> tuple[str, ...]:
        """The names of one level's effects."""
        names = []
        for term in self.products:
            names += product_names(term) if term else [INTERCEPT]
        return tuple(names)

    @property
    def components(self) -> tuple[str, ...]:
        """The names of the variance components, one for each effect: "g" and "x|g"."""
        return tuple(self.name if e == INTERCEPT else f"{e}|{self.name}" for e in self.effects)

    @cached
    def width(self) -> int:
        """The number of its columns."""
        return len(self.levels) * len(self.effects)

    @property
    def names(self) -> list[str]:
        """Its columns' names."""
        ends = ["]" if effect == INTERCEPT else f"]:{effect}" for effect in self.effects]
        start = f"{self.name}["
        levels = self.levels if len(self.keys) == 1 else map(_joined, self.levels)
        return [f"{start}{level}{end}" for level in levels for end in ends]

    @property
    def sources(self) -> tuple[Expression, ...]:
        """Everything that it reads from a frame."""
        return (*self.keys, *(factor.source for term in self.products for factor in term))

    def read(self, table: Table, groups: str) -> tuple[TermColumns, Unseen]:
        """Its columns, and the rows that have none. ``groups`` is as for `Encoding.transform`."""
        n = len(table)
        if groups == "zero" or not n:
            return self._no_columns(n), Unseen(np.zeros((n, len(self.effects))))
        values = self.covariates(table)
        if groups == "new":
            labelled = all(name in table for key in self.keys for name in key.columns)
            codes = self.cells(table).codes if labelled else np.arange(n)
            return self._no_columns(n), Unseen(values, codes)
        if (known := look_up(self.keys, self, table)) is not None:
            return self._columns(values, known), Unseen(values)

        cells = self.cells(table)
        codes = cells.codes
        if cells.levels == self.levels:  # as in training
            return self._columns(values, codes), Unseen(values)
        labels, found = self._match(cells, table)
        new = found < 0
        if not new.any():
            return self._columns(values, found[codes]), Unseen(values)
        self._check_new([labels[i] for i in np.flatnonzero(new).tolist()], table)
        columns = self._columns(values * ~new[codes, None], np.maximum(found, 0)[codes])
        return columns, Unseen(values, np.where(new, np.cumsum(new) - 1, -1)[codes])

    def cells(self, table: Table) -> Cells:
        """The table's own levels, and each row's among them."""
        return read_cells(self.name, self.keys, table)

    def covariates(self, table: Table) -> Array:
        """What each effect multiplies, of shape (rows, effects)."""
        if self.products == ((),):
            return np.ones((len(table), 1))
        if id(self) not in table.computed:
            blocks = read_products(self.products, table)
            table.computed[id(self)] = self, side_by_side(blocks, len(table))
        return table.computed[id(self)][1]

    def extended(self, table: Table) -> "GroupTerm":
        """The term with the table's new levels after its own."""
        if not len(table):
            return self
        labels, found = self._match(self.cells(table), table)
        new = [labels[i] for i in np.flatnonzero(found < 0).tolist()]
        if not new:
            return self
        self._check_new(new, table)
        return replace(self, levels=(*self.levels, *new))

    @cached
    def _parts(self) -> list[tuple[dict[Any, None], dict[str, Any], set[bool]]]:
        """For each key: its labels, those by their loose spelling, and whether they are text."""
        parts = [dict.fromkeys(labels) for labels in self.by_key(self.levels)]
        return [
            (known, {fold_loosely(v): v for v in known}, {isinstance(v, str) for v in known})
            for known in parts
        ]

    def by_key(self, levels: Sequence[Any]) -> list[Sequence[Any]]:
        """For each key, its part of each of these levels."""
        return [levels] if len(self.keys) == 1 else list(zip(*levels, strict=True))

    @cached
    def _spellings(self) -> list[Spellings]:
        return [Spellings(labels, self.utc) for labels in self.by_key(self.levels)]

    def _match(self, cells: Cells, table: Table) -> tuple[Sequence[Any], Array]:
        """The table's levels, and their positions among the term's, or -1."""
        labels: Sequence[Any] = cells.levels
        if labels == self.levels:
            return labels, np.arange(len(labels))
        found = self._look_up(labels)
        parts = cells.parts if isinstance(cells, Combinations) else [cells.labels]
        if found.min() < 0 or any(part.dtype.kind == "f" for part in parts):
            place = place_of(self.name, table)
            pairs = zip(self._spellings, parts, strict=True)
            spelled = [known.respelled(part, place) for known, part in pairs]
            labels = spelled[0] if len(spelled) == 1 else list(zip(*spelled, strict=True))
            found = self._look_up(labels)
        return labels, found

    def _look_up(self, labels: Sequence[Any]) -> Array:
        return np.fromiter(map(self.positions.get, labels, repeat(-1)), np.intp, len(labels))

    def _columns(self, values: Array, positions: Array) -> TermColumns:
        if values.shape[1] == 1:
            return TermColumns(values, positions[:, None], self.width)
        indices = np.empty(values.shape, np.intp)
        tables.effect_columns(positions, indices)
        return TermColumns(values, indices, self.width)

    def _no_columns(self, rows: int) -> TermColumns:
        return TermColumns(np.zeros((rows, 0)), np.zeros((rows, 0), np.intp), self.width)

    def _check_new(self, levels: Sequence[Any], table: Table) -> None:
        """A level that is only spelled or typed differently would silently lose its effect."""
        keys = zip(self.by_key(levels), self._parts, self._spellings, strict=True)
        for labels, (known, spellings, text), values in keys:
            new = [label for label in dict.fromkeys(labels) if label not in known]
            if new and (isinstance(new[0], str) not in text or values.is_foreign(new[0])):
                raise TypeError(
                    f"{table.argument} has labels such as {new[0]!r} in {self.name!r}, but the "
                    f"model was fitted to labels such as {next(iter(known))!r}. Convert the column."
                )
            alike = next((label for label in new if fold_loosely(label) in spellings), None)
            if alike is not None:
                warn(
                    f"{table.argument} has the level {alike!r} in {self.name!r}. It counts as "
                    f"new, though it looks like {spellings[fold_loosely(alike)]!r}. If they are "
                    "the same, spell it as the model does."
                )


def learn_group(
    name: str,
    keys: tuple[Expression, ...],
    products: tuple[Product, ...],
    correlated: bool,
    label: str,
    table: Table,
) -> GroupTerm:
    """The term with the levels of the training rows, in sorted or declared order."""
    orders = [sorted_levels(key_name(name, key), key, table, declared=True) for key in keys]
    levels: Sequence[Any] = orders[0]
    if len(keys) > 1:
        labels = read_cells(name, keys, table).levels
        ranks = [
            list(map(dict(zip(order, range(len(order)), strict=True)).get, part))
            for order, part in zip(orders, zip(*labels, strict=True), strict=True)
        ]
        levels = [labels[i] for i in np.lexsort(np.array(ranks[::-1])).tolist()]
    q = sum(map(product_width, products))
    if correlated and q > _MOST_CORRELATED:
        raise ValueError(
            f"({label}) has {q:,} correlated effects, whose sds and correlations are "
            f"{q * (q + 1) // 2:,} parameters; the limit is {_MOST_CORRELATED} effects. For a "
            "factor f within the groups g, write (1 | g / f)."
        )
    check_term_size(f"({label})", len(levels) * q, q, table.total)
    return GroupTerm(name, keys, tuple(levels), products, correlated and q > 1, label)


def _joined(level: tuple[Any, ...]) -> str:
    return ":".join(map(str, level))
