"""The variables of a design: how each is learned from training rows, and read from any rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from fastapprox._arguments import listing
from fastapprox._cached import cached
from fastapprox._errors import warn
from fastapprox._types import Array
from fastapprox.tabular.column_data import ArrayColumn, ColumnData
from fastapprox.tabular.disguises import (
    AS_TIME,
    check_spelling,
    first_unreadable,
    place_of,
    refuse_disguises,
)
from fastapprox.tabular.expressions import Column, Expression
from fastapprox.tabular.factorizing import Factorized, tidy
from fastapprox.tabular.labels import fold_loosely
from fastapprox.tabular.levels import Level, Spellings, as_level, as_levels, refuse_rounded
from fastapprox.tabular.libraries import pandas
from fastapprox.tabular.matrix import TermColumns
from fastapprox.tabular.table import Table

SAVED_INDEXES = frozenset({"Unnamed: 0", "__index_level_0__"})  # pandas' in CSV, and in Arrow


class HasLevels:
    """A fixed factor or a grouping factor."""

    levels: tuple[Any, ...]

    @cached
    def positions(self) -> dict[Any, int]:
        """Each level's."""
        return dict(zip(self.levels, range(len(self.levels)), strict=True))


@dataclass(frozen=True)
class Numeric:
    """Numbers.

    Attributes
    ----------
    name : str
    source : Expression
    parts : tuple of str or None
        The names of its columns, if there are several: a spline's basis, say.
    rotation : tuple of tuple of float or None
        A matrix that multiplies the source's columns, to take the constant out of their span.
    """

    name: str
    source: Expression
    parts: tuple[str, ...] | None = None
    rotation: tuple[tuple[float, ...], ...] | None = None

    @property
    def names(self) -> list[str]:
        """Its columns' names."""
        return [self.name] if self.parts is None else [f"{self.name}[{p}]" for p in self.parts]

    @property
    def width(self) -> int:
        """The number of its columns."""
        return 1 if self.parts is None else len(self.parts)

    def read(self, table: Table) -> TermColumns:
        """Its columns, all finite."""
        values = numbers(self.name, evaluate(self.name, self.source, table), table)
        if self.rotation is not None:
            values = values @ np.array(self.rotation)
        width = self.width
        if values.shape[1] != width:
            raise ValueError(
                f"{self.name!r} gives {values.shape[1]} columns for {table.argument}, but gave "
                f"{width} in training. Compute them beforehand."
            )
        return TermColumns(values, None, width)


@dataclass(frozen=True)
class Categorical(HasLevels):
    """Labels.

    Attributes
    ----------
    name : str
    source : Expression
    levels : tuple
    reference : int or None
        The position of the level that has no column; None gives every level one.
    contrasts : dict or None
        In place of dummies: for each column's name, its value at each level.
    utc : bool
        Whether levels that are times without a zone are known to be in UTC.
    """

    name: str
    source: Expression
    levels: tuple[Level, ...]
    reference: int | None = None
    contrasts: dict[str, tuple[float, ...]] | None = None
    utc: bool = False

    @property
    def names(self) -> list[str]:
        """Its columns' names, spelled as by formulaic and statsmodels."""
        if self.contrasts is not None:
            return list(self.contrasts)
        if self.reference is None:
            return [f"{self.name}[{level}]" for level in self.levels]
        return [f"{self.name}[T.{v}]" for i, v in enumerate(self.levels) if i != self.reference]

    @property
    def width(self) -> int:
        """The number of its columns."""
        if self.contrasts is not None:
            return len(self.contrasts)
        return len(self.levels) - (self.reference is not None)

    @cached
    def _spellings(self) -> Spellings:
        return Spellings(self.levels, self.utc)

    @cached
    def _coding(self) -> TermColumns:
        """Its columns, with a row for each level."""
        if self.contrasts is not None:
            return TermColumns(np.array(list(self.contrasts.values())).T, None, self.width)
        if self.width == 0:  # a lone reference level leaves no column to point at
            return TermColumns(np.zeros((1, 0)), np.zeros((1, 0), np.intp), 0)
        values = np.ones((len(self.levels), 1))
        if self.reference is not None:
            values[self.reference] = 0
        if self.width == 1:
            return TermColumns(values, None, 1)
        indices = np.arange(len(self.levels))[:, None]
        if self.reference is not None:
            indices[max(self.reference, 1) :] -= 1
        return TermColumns(values, indices, self.width)

    def read(self, table: Table) -> TermColumns:
        """Its columns; a level that training did not see raises."""
        positions = look_up((self.source,), self, table)
        if positions is None:
            positions = self._match(table)
        values, indices, width = self._coding
        indices = None if indices is None else indices.take(positions, 0)
        return TermColumns(values.take(positions, 0), indices, width)

    def _match(self, table: Table) -> Array:
        """Each row's position among the levels."""
        given = read_labels(self.name, self.source, table)
        codes = given.codes
        if given.levels == self.levels:
            return codes
        labels = self._spellings.respelled(given.labels, place_of(self.name, table))
        found = map(self.positions.get, labels, repeat(-1))
        positions = np.fromiter(found, np.intp, len(labels))[codes]
        if (positions < 0).any():
            row = int(np.argmax(positions < 0))
            raise self._unknown(labels[codes[row]], row, table)
        return positions

    def _unknown(self, label: Level, row: int, table: Table) -> ValueError:
        alike = [level for level in self.levels if fold_loosely(level) == fold_loosely(label)]
        remedy = (
            "Correct or drop such rows, or list every level in the first fit's formula, as "
            "C(f, levels=[...]). Only a group term, (1 | g), allows new levels."
        )
        return ValueError(
            f"{table.argument} has the level {label!r} in {table.row(row)} of {self.name!r}, but "
            f"the model knows only {listing(self.levels)}. "
            + (f"If it is {alike[0]!r}, spell it so, and in the same type." if alike else remedy)
        )


Factor: TypeAlias = Numeric | Categorical


def evaluate(name: str, source: Expression, table: Table) -> ColumnData:
    """An expression's values, which are computed once for each table."""
    if isinstance(source, Column):
        return table.column(source.name)
    if id(source) not in table.computed:
        # The expression is kept beside its values, so that no other can take its id.
        table.computed[id(source)] = source, _evaluate(name, source, table)
    return table.computed[id(source)][1]


def _evaluate(name: str, source: Expression, table: Table) -> ColumnData:
    for need in source.needs:
        refuse_missing(need.name, need.unmet(table), table)
    result = computed(name, source.evaluate, table)
    if isinstance(result, dict):
        return ArrayColumn(np.column_stack(list(result.values())), tuple(map(str, result)))
    values = tidy(result)
    if values.ndim not in (1, 2) or len(values) != len(table):
        raise ValueError(f"{name!r} must give one value for each row of {table.argument}.")
    if values.ndim == 1:
        return ArrayColumn(values)
    parts = getattr(getattr(result, "__formulaic_metadata__", None), "column_names", None)
    return ArrayColumn(values, tuple(map(str, parts or range(values.shape[1]))))


def computed(name: str, compute: Callable[[Table], Any], table: Table) -> Any:
    """``compute(table)``, whose errors name the formula's variable."""
    try:
        with np.errstate(all="ignore"):  # `numbers` reports what is not finite, with its row
            return compute(table)
    except Exception as error:
        raise ValueError(f"Cannot compute {name!r} from {table.argument}: {error}") from error


def refuse_missing(name: str, missing: Array, table: Table) -> None:
    """Raise if any row is marked as missing."""
    if count := np.count_nonzero(missing):
        raise missing_error(name, int(count), table.row(int(np.argmax(missing))), table.argument)


def missing_error(name: str, count: int, first: str, argument: str) -> ValueError:
    """The error for ``count`` gaps in a column."""
    others = f", and in {count - 1:,} more" if count > 1 else ""
    return ValueError(
        f"{argument} has a missing value (NaN) in {first}, column {name!r}{others}. Fill or drop "
        'such rows; when fitting a formula, missing="drop" drops them.'
    )


def numbers(name: str, column: ColumnData, table: Table) -> Array:
    """Finite floats of shape (rows, columns), or an error that says what is in the way."""
    if column.floats is not None:
        return column.floats
    values = column.values
    if values.dtype.kind in "mM":
        raise TypeError(f"{place_of(name, table)} holds dates or durations. {AS_TIME}")
    if values.dtype.kind == "c":
        raise TypeError(f"{place_of(name, table)} holds complex numbers. Pass real ones.")
    if values.dtype.kind not in "biuf":
        refuse_missing(name, pandas().isna(values), table)
        row = first_unreadable(values)
        raise TypeError(
            f"{place_of(name, table)} must hold numbers, but {table.row(row)} is {values[row]!r}. "
            "Convert the column to a numeric dtype."
        )
    floats = values.reshape(len(values), -1).astype(np.float64)
    if name in table:
        refuse_missing(name, np.isnan(floats[:, 0]), table)
    row, part = np.argwhere(~np.isfinite(floats))[0]
    raise ValueError(
        f"{table.argument} has a value that is not finite ({floats[row, part]}) in "
        f"{table.row(row)}, column {name!r}. Correct or drop that row."
    )


def learn_factor(name: str, source: Expression, table: Table, declared: bool = False) -> Factor:
    """Numbers or labels, as the values say; labels if the user has ``declared`` them so."""
    declared = declared or source.categories(table) is not None
    if not declared and (numeric := as_numeric(name, source, table)):
        return numeric
    return Categorical(name, source, sorted_levels(name, source, table, declared))


def as_numeric(name: str, source: Expression, table: Table) -> Numeric | None:
    """None if the values are text or other objects."""
    column = evaluate(name, source, table)
    if column.is_text() or column.values.dtype.kind == "O":
        return None
    numbers(name, column, table)
    return Numeric(name, source, column.parts)


def sorted_levels(name: str, source: Expression, table: Table, declared: bool) -> tuple[Level, ...]:
    """The levels that occur, since an unused category would be a column of zeros."""
    found = read_labels(name, source, table)
    labels = found.labels
    if not declared:
        refuse_disguises(name, found.codes, list(labels), table)
    kind = labels.dtype.kind
    if kind == "f":
        refuse_rounded(labels, place_of(name, table))
    if kind in "biuf" or found.is_text:
        levels = sorted(found.levels)
    elif kind == "O":
        levels = list(map(as_level, sorted(labels, key=lambda v: (isinstance(v, str), v))))
    else:  # times, which do not sort as their spellings do
        levels = as_levels(np.sort(labels))
    if kind == "O":
        check_spelling(name, levels, table, declared)
    if (categories := source.categories(table)) and categories.labels != levels:
        rank = {as_level(label): position for position, label in enumerate(categories.labels)}
        levels.sort(key=lambda level: rank.get(level, 0))
    return tuple(levels)


def look_up(keys: Sequence[Expression], factor: HasLevels, table: Table) -> Array | None:
    """`Table.look_up`, if that suits, and the keys are columns as they stand."""
    names = []
    for key in keys:
        if not (isinstance(key, Column) and table.suits_look_up(key.name)):
            return None
        names.append(key.name)
    return table.look_up(names, factor.positions)


def read_labels(name: str, source: Expression, table: Table) -> Factorized:
    """An expression's values as labels, of which none may be missing."""
    column = evaluate(name, source, table)
    try:
        found = column.factorized
    except TypeError as error:
        raise TypeError(
            f"{place_of(name, table)} holds nested values, such as lists. Give each its own column."
        ) from error
    if column.has_missing:
        refuse_missing(name, found.codes < 0, table)
    return found


def warn_if_uninformative(factor: Categorical, table: Table) -> None:
    """Warn of a fixed factor with one level, or with about a level for each row."""
    count = len(factor.levels)
    place = place_of(factor.name, table)
    if count == 1:
        warn(f"{place} has only the level {factor.levels[0]!r}, so its effect cannot be learned.")
    elif count > max(5, 0.9 * table.total):
        warn(
            f"{place} has {count:,} levels in {table.total:,} rows, like an id, and each gets a "
            "coefficient. Drop the column, or fit it as a group term such as (1 | g)."
        )


def warn_of_saved_index(columns: Iterable[str], table: Table) -> None:
    """Warn of the row numbers that pandas leaves in CSV, Parquet and Arrow data."""
    for name in sorted(SAVED_INDEXES.intersection(columns)):
        warn(f"{place_of(name, table)} looks like a saved index, yet gets a coefficient. Drop it.")
