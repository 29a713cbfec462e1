"""Data frames given as ``X``: every column is a predictor."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fastapprox._arguments import listing
from fastapprox._types import PerRow
from fastapprox.tabular.encoding import ColumnEncoding, Encoding, TermEncoding
from fastapprox.tabular.expressions import Column
from fastapprox.tabular.factors import (
    Categorical,
    Numeric,
    learn_factor,
    warn_if_uninformative,
    warn_of_saved_index,
)
from fastapprox.tabular.libraries import is_instance
from fastapprox.tabular.table import Table, as_table, framed, is_dictionaries, is_frame

__all__ = [
    "by_position",
    "column",
    "framed",
    "is_frame",
    "labelled",
    "learn_encoding",
    "refuse_new_columns",
    "without",
]


def learn_encoding(frame: Any, intercept: bool) -> Encoding:
    """Keep numbers and booleans as they are, and turn text and categories into dummies.

    Each factor loses its first level to the intercept. Without one, the first factor keeps all.
    """
    table = Table(frame, "X")
    if not len(table):
        raise ValueError("X has no rows. A model needs at least one.")
    warn_of_saved_index(table.names, table)
    if table.is_numeric(table.names):
        return ColumnEncoding(table.names)
    factors = [learn_factor(name, Column(name), table) for name in table.names]
    if all(isinstance(factor, Numeric) for factor in factors):
        return ColumnEncoding(table.names)
    terms = []
    spanned = intercept
    for factor in factors:
        if isinstance(factor, Categorical):
            warn_if_uninformative(factor, table)
            factor = replace(factor, reference=0 if spanned else None)
            spanned = True
        terms.append((factor,))
    return TermEncoding(tuple(terms), (), table.names)


def by_position(X: Any) -> Encoding | None:
    """How a model fitted to an array reads a frame: it knows no names, and no levels."""
    if not is_frame(X):
        return None
    names = Table(X, "X").names
    # The order of a dictionary's keys is an accident, so they must be the coefficients' names.
    return ColumnEncoding(
        tuple(f"x{j}" for j in range(len(names))) if is_dictionaries(X) else names
    )


def labelled(X: Any, encoding: Encoding | None) -> Any:
    """A Series as a frame, if it has labels by which to match it to ``encoding``.

    It is one row if its index has the columns, as ``frame.iloc[0]`` does, and else one column.
    """
    is_pandas = is_instance(X, "pandas", "Series")
    if encoding is None or not (is_pandas or is_instance(X, "polars", "Series")):
        return X
    columns = {name for source in encoding.sources for name in source.columns}
    keyed = is_pandas and X.index.dtype.kind == "O" and X.index.is_unique
    if keyed and X.name not in columns and not columns.isdisjoint(X.index):
        return [X.to_dict()]
    unnamed = X.name in (None, "") or encoding.names == ("x0",)
    return X if unnamed and not encoding.needs_frame else framed(X)


def refuse_new_columns(X: Any, encoding: Encoding | None, named: Iterable[str]) -> None:
    """Raise if a later batch has a predictor that the earlier fit, and so ``encoding``, lacks."""
    if encoding is None or not (is_frame(X) or hasattr(X, "columns")):
        return
    if encoding.random or not all(isinstance(source, Column) for source in encoding.sources):
        return
    known = {*named, *(name for source in encoding.sources for name in source.columns)}
    names = Table(X, "X").names if is_frame(X) else map(str, X.columns)
    if new := [name for name in names if name not in known]:
        raise ValueError(
            f"X has the columns {listing(new)}, for which prior has no coefficients. Drop them, or "
            "fit all the data at once."
        )


def column(frame: Any, name: str, argument: str) -> PerRow:
    """The column that ``argument`` names, with NaN or None where a value is missing."""
    table = as_table(frame, "X")
    table.require([name], f"{argument}={name!r}")
    return table.per_row(lambda part: part.values(name))


def without(frame: Any, names: Iterable[str]) -> Any:
    """The frame less these columns."""
    table = Table(frame, "X")
    unwanted = set(names)
    return table.select([name for name in table.names if name not in unwanted])
