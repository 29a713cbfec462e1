"""Data frames given as ``X``: every column is a predictor."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fastapprox._types import Array
from fastapprox.tabular.encoding import ColumnEncoding, Encoding, TermEncoding
from fastapprox.tabular.expressions import Column
from fastapprox.tabular.factors import (
    Categorical,
    Numeric,
    learn_factor,
    warn_if_uninformative,
    warn_of_saved_index,
)
from fastapprox.tabular.table import Table, framed, is_frame

__all__ = ["by_position", "column", "framed", "is_frame", "learn_encoding", "without"]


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
    terms, spanned = [], intercept
    for factor in factors:
        warn_if_uninformative(factor, table)
        if isinstance(factor, Categorical):
            factor, spanned = replace(factor, reference=0 if spanned else None), True
        terms.append((factor,))
    return TermEncoding(tuple(terms), (), table.names)


def by_position(X: Any) -> Encoding | None:
    """How a model fitted to an array reads a frame: it knows no names, and no levels."""
    return ColumnEncoding(Table(X, "X").names) if is_frame(X) else None


def column(frame: Any, name: str, argument: str) -> Array:
    """The column that ``argument`` names, with NaN or None where a value is missing."""
    table = Table(frame, "X")
    table.require([name], f"{argument}={name!r}")
    return table.values(name)


def without(frame: Any, names: Iterable[str]) -> Any:
    """The frame less these columns."""
    table, unwanted = Table(frame, "X"), set(names)
    return table.select([name for name in table.names if name not in unwanted])
