"""Group terms, such as ``(1 + x | clinic)``: a set of effects for every level of a factor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import listing
from fastapprox._cached import cached
from fastapprox._errors import warn
from fastapprox._types import Array
from fastapprox.tabular.disguises import place_of
from fastapprox.tabular.expressions import Column, Expression
from fastapprox.tabular.factors import HasLevels, look_up, read_labels, sorted_levels
from fastapprox.tabular.labels import fold_loosely
from fastapprox.tabular.levels import Spellings, as_levels
from fastapprox.tabular.matrix import TermColumns, side_by_side
from fastapprox.tabular.products import (
    Product,
    check_term_size,
    product_names,
    product_width,
    read_products,
)
from fastapprox.tabular.readers import pandas
from fastapprox.tabular.table import Table

INTERCEPT = "intercept"
_FIRST_LOOK = 4096  # rows
_MOST_CORRELATED = 64  # effects; the search's Hessian grows as the fourth power of their number


class Unseen(NamedTuple):
    """The rows for whose level a group term has no coefficients.

    Attributes
    ----------
    codes : ndarray of shape (n,)
        -1 for the other rows; else 0, 1, ..., the same for rows of one level.
    values : ndarray of shape (n, q)
        What each effect multiplies.
    """

    codes: Array
    values: Array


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
        return tuple([name or INTERCEPT for term in self.products for name in product_names(term)])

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
        n, q = len(table), len(self.effects)
        if groups == "zero" or not n:
            return self._no_columns(n), Unseen(np.full(n, -1), np.zeros((n, q)))
        values = self.covariates(table)
        if groups == "new":
            labelled = all(name in table for key in self.keys for name in key.columns)
            codes = _distinct(self.name, self.keys, table)[0] if labelled else np.arange(n)
            return self._no_columns(n), Unseen(codes, values)
        if (known := look_up(self.keys, self, table)) is not None:
            return self._columns(values, known), Unseen(np.full(n, -1), values)

        codes, labels, found = self._match(table)
        if labels is self.levels:
            return self._columns(values, codes), Unseen(np.full(n, -1), values)
        new = found < 0
        if not new.any():
            return self._columns(values, found[codes]), Unseen(np.full(n, -1), values)
        self._check_new([labels[i] for i in np.flatnonzero(new).tolist()], table)
        columns = self._columns(values * ~new[codes, None], np.maximum(found, 0)[codes])
        return columns, Unseen(np.where(new, np.cumsum(new) - 1, -1)[codes], values)

    def covariates(self, table: Table) -> Array:
        """What each effect multiplies, of shape (rows, effects)."""
        if id(self) not in table.computed:
            blocks = read_products(self.products, table)
            table.computed[id(self)] = self, side_by_side(blocks, len(table))
        return table.computed[id(self)][1]

    def extended(self, table: Table) -> "GroupTerm":
        """The term with the table's new levels after its own."""
        if not len(table):
            return self
        _, labels, found = self._match(table)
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

    def _match(self, table: Table) -> tuple[Array, Sequence[Any], Array]:
        """Each row's position among the table's levels; those; and their positions here, or -1."""
        codes, parts = _distinct(self.name, self.keys, table)
        labels = _as_levels(parts)
        if tuple(labels) == self.levels:  # as in training
            return codes, self.levels, np.arange(len(labels))
        found = self._look_up(labels)
        if found.min() < 0 or any(part.dtype.kind == "f" for part in parts):
            place = place_of(self.name, table)
            pairs = zip(self._spellings, parts, strict=True)
            labels = _zipped([known.respelled(part, place) for known, part in pairs])
            found = self._look_up(labels)
        return codes, labels, found

    def _look_up(self, labels: Sequence[Any]) -> Array:
        return np.fromiter(map(self.positions.get, labels, repeat(-1)), np.intp, len(labels))

    def _columns(self, values: Array, positions: Array) -> TermColumns:
        q = values.shape[1]
        if q == 1:
            return TermColumns(values, positions[:, None], self.width)
        return TermColumns(values, (positions * q + np.arange(q)[:, None]).T, self.width)

    def _no_columns(self, rows: int) -> TermColumns:
        return TermColumns(np.zeros((rows, 0)), np.zeros((rows, 0), np.intp), self.width)

    def _check_new(self, levels: Sequence[Any], table: Table) -> None:
        """A level that is only spelled or typed differently would silently lose its effect."""
        for labels, (known, spellings, text) in zip(self.by_key(levels), self._parts, strict=True):
            new = [label for label in dict.fromkeys(labels) if label not in known]
            if new and isinstance(new[0], str) not in text:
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
    orders = [sorted_levels(_key_name(name, key), key, table, declared=True) for key in keys]
    levels: Sequence[Any] = orders[0]
    if len(keys) > 1:
        labels = _as_levels(_distinct(name, keys, table)[1])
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


def check_groups(terms: Sequence[GroupTerm], table: Table) -> None:
    """Raise for an effect that is given twice; warn of variances that the rows cannot tell."""
    table = table.thinned(partial(_varying_rows, terms)) if terms else table
    for position, term in enumerate(terms):
        place = f"The grouping factor {term.name!r} of {table.argument}"
        if len(term.levels) == 1:
            warn(
                f"{place} has only the level {term.levels[0]!r}, so the spread between levels "
                "cannot be learned. Drop the term."
            )
        elif isinstance(term.levels[0], float) and np.mod(term.levels, 1).any():
            warn(
                f"{place} holds fractions, and each distinct value is a level. If it is a "
                "measurement, it belongs before the bar."
            )
        _check_slopes(term, table)
        for other in terms[:position]:
            _check_overlap(other, term, table)


def _varying_rows(terms: Sequence[GroupTerm], table: Table) -> Array:
    """Rows that show all that varies within a level: each level's first, and one unlike that."""
    codes, rows = [_distinct(term.name, term.keys, table)[0] for term in terms], []
    for term, own in zip(terms, codes, strict=True):
        first = np.unique(own, return_index=True)[1]
        vectors = *term.covariates(table).T, *codes
        rows += [first, np.array([np.argmax(v != v[first[own]]) for v in vectors])]
    return np.concatenate(rows)


def _check_slopes(term: GroupTerm, table: Table) -> None:
    if not (term.correlated or (len(term.effects) > 1 and INTERCEPT in term.effects)):
        return
    codes = _distinct(term.name, term.keys, table)[0]
    covariates = zip(term.effects, term.covariates(table).T, strict=True)
    constant = [e for e, values in covariates if e != INTERCEPT and _constant_within(codes, values)]
    if constant:
        warn(
            f"In ({term.label}), {listing(constant)} is constant within every level of "
            f"{term.name!r}, so no level's slope can be told from its intercept. Keep it as a "
            "fixed term only."
        )


def _check_overlap(first: GroupTerm, second: GroupTerm, table: Table) -> None:
    shared = [effect for effect in first.effects if effect in second.effects]
    if not shared or len(first.levels) != len(second.levels):
        return
    if set(first.name.split(":")) == set(second.name.split(":")):
        raise ValueError(
            f"({first.label}) and ({second.label}) both give each level of {first.name!r} the "
            f"effect {shared[0]!r}. Join them, as in (x + z | g), or keep it in one: (0 + z | g) "
            "has no intercept."
        )
    if _constant_within(*(_distinct(t.name, t.keys, table)[0] for t in (first, second))):
        warn(
            f"{first.name!r} and {second.name!r} divide the rows into the same groups, so only "
            "the sum of their variances can be learned. Drop one."
        )


def _constant_within(codes: Array, values: Array) -> bool:
    """The first rows usually show that they are not, which spares a look at all."""
    last = np.empty(len(codes), values.dtype)  # there are no more levels than rows
    for stop in (_FIRST_LOOK, len(codes)):
        last[codes[:stop]] = values[:stop]
        if np.count_nonzero(last.take(codes[:stop]) != values[:stop]):
            return False
    return True


def _key_name(name: str, key: Expression) -> str:
    return key.name if isinstance(key, Column) else name


def _joined(level: tuple[Any, ...]) -> str:
    return ":".join(map(str, level))


def first_of_each(name: str, keys: Sequence[Expression], table: Table) -> Array:
    """The row in which each level first occurs."""
    return np.unique(_distinct(name, keys, table)[0], return_index=True)[1]


def _distinct(name: str, keys: Sequence[Expression], table: Table) -> tuple[Array, list[Array]]:
    """Each row's position among the levels that occur, and each key's label in those levels."""
    if len(keys) == 1:
        codes, labels = read_labels(_key_name(name, keys[0]), keys[0], table)
        return codes, [labels]
    parts = [read_labels(_key_name(name, key), key, table) for key in keys]
    codes = parts[0].codes
    for part in parts[1:]:
        codes, cells = pandas().factorize(codes * len(part.labels) + part.codes)
    example = np.empty(len(cells), np.intp)
    example[codes] = np.arange(len(codes))
    return codes, [part.labels[part.codes[example]] for part in parts]


def _as_levels(parts: Sequence[Array]) -> list[Any]:
    return _zipped([as_levels(part) for part in parts])


def _zipped(parts: Sequence[list[Any]]) -> list[Any]:
    """Levels from each key's part of them: the inverse of `GroupTerm.by_key`."""
    return parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))
