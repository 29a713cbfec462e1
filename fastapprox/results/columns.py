"""One raw column of a user's rows, and those rows with other values in it."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import as_real, is_dask, is_sparse, listing
from fastapprox._types import Array
from fastapprox.inference.model import Predictor
from fastapprox.tabular.assign import assigned
from fastapprox.tabular.columns import labelled
from fastapprox.tabular.encoding import Encoding, TermEncoding
from fastapprox.tabular.expressions import Column
from fastapprox.tabular.factors import Categorical, evaluate, sorted_levels
from fastapprox.tabular.table import Table, is_frame


class RawColumn(NamedTuple):
    """A column as the user gave it.

    Attributes
    ----------
    name : str
    values : ndarray
    levels : tuple or None
        In the model's order; None for numbers.
    reference : int
        The position of the level with which the others are compared.
    grouping : bool
        Whether it only tells the level of a group term.
    has_steps : bool
        Whether it is a number that some term turns into labels, as a comparison does.
    replaced : callable
        From a value for each row, to the rows with those.
    """

    name: str
    values: Array
    replaced: Callable[[Array], Any]
    levels: tuple[Any, ...] | None = None
    reference: int = 0
    grouping: bool = False
    has_steps: bool = False

    def held_at(self, value: Any) -> Any:
        """The rows with this value in every one."""
        kind = object if isinstance(value, str) else None
        return self.replaced(np.full(len(self.values), value, kind))


def group_levels(encoding: Encoding | None) -> dict[str, tuple[Any, ...]]:
    """The levels of each column that a group term takes as it stands."""
    return {
        key.name: tuple(dict.fromkeys(levels))
        for group in (encoding.random if encoding else ())
        for key, levels in zip(group.keys, group.by_key(group.levels), strict=True)
        if isinstance(key, Column)
    }


def factors(encoding: Encoding | None) -> dict[str, Categorical]:
    """The factor of each column that a term takes as labels."""
    if not isinstance(encoding, TermEncoding):
        return {}
    slopes = (term for group in encoding.random for term in group.products)
    return {
        factor.source.name: factor
        for term in (*slopes, *encoding.terms)
        for factor in term
        if isinstance(factor, Categorical) and isinstance(factor.source, Column)
    }


def raw_column(predictor: Predictor, X: Any, column: Any) -> RawColumn:
    """The column of this name; or in an array, at this position."""
    if is_dask(X):
        raise TypeError("X is a Dask collection. Pass X.compute(), or a sample of its rows.")
    encoding = getattr(predictor, "encoding", None)
    X = labelled(X, encoding)
    if is_frame(X):
        found = _of_frame(X, str(column), encoding, getattr(predictor, "offset", None))
    else:
        found = _of_array(X, column, encoding, predictor.column_axis)
    if not len(found.values):
        raise ValueError("X has no rows to average over. Pass some.")
    return found


def _of_frame(X: Any, name: str, encoding: Encoding | None, offset: str | None) -> RawColumn:
    table = Table(X, "X")
    used = [c for source in encoding.sources for c in source.columns] if encoding else table.names
    if name not in (*used, offset):
        raise ValueError(
            f"column is {name!r}, but the model reads only {listing(dict.fromkeys(used))}. Name a "
            "column of X, not a term or a coefficient."
        )
    table.require([name])
    found = RawColumn(name, table.values(name), partial(assigned, X, name))
    if factor := factors(encoding).get(name):
        return found._replace(levels=factor.levels, reference=factor.reference or 0)
    if levels := group_levels(encoding).get(name):
        assert isinstance(encoding, TermEncoding)
        fixed = any(name in factor.source.columns for term in encoding.terms for factor in term)
        if not (fixed and found.values.dtype.kind in "iuf"):
            return found._replace(levels=levels, grouping=True)
    if found.values.dtype.kind == "b":
        return found._replace(levels=(False, True))
    if found.values.dtype.kind == "O":  # text that only an expression reads
        return found._replace(levels=sorted_levels(name, Column(name), table, declared=True))
    return found._replace(has_steps=has_steps(name, encoding, table))


def _is_staircase(x: Array, values: Array) -> bool:
    """Whether they are boolean; or else mostly level between neighbours in x, as no hinge is."""
    if values.dtype.kind == "b":
        return True
    if values.ndim > 1:
        return False
    in_order = values[np.unique(x, return_index=True)[1]]
    changes = np.flatnonzero(in_order[1:] != in_order[:-1])
    runs = np.diff(changes, prepend=-1, append=len(in_order) - 1)
    return bool(np.count_nonzero(runs > 1) > max(len(runs) / 2, 1))


def has_steps(name: str, encoding: Encoding | None, table: Table) -> bool:
    """Whether some term turns this numeric column into labels or steps, as a comparison does."""
    terms = encoding.terms if isinstance(encoding, TermEncoding) else ()
    return any(
        isinstance(factor, Categorical)
        or _is_staircase(table.values(name), evaluate(factor.name, factor.source, table).values)
        for term in terms
        for factor in term
        if name in factor.source.columns
    )


def _of_array(X: Any, column: Any, encoding: Encoding | None, axis: int) -> RawColumn:
    if encoding and encoding.needs_frame:
        raise TypeError(f"X must be a data frame, as the model's was, not {type(X).__name__}.")
    matrix: Any = X.tocsc() if is_sparse(X) else np.atleast_1d(as_real(X, "X"))
    width = 1 if matrix.ndim == 1 else matrix.shape[axis]
    names = list(encoding.names[:width] if encoding else map("x{}".format, range(width)))
    if isinstance(column, Integral) and 0 <= int(column) < len(names):
        column = names[int(column)]
    if width == 1 and not encoding and column == "x":
        names = ["x"]
    if column not in names:
        raise ValueError(
            f"column is {column!r}, but X has the columns {listing(names)}. Give one of those, or "
            "its position."
        )
    if matrix.ndim == 1:
        return RawColumn(column, matrix, lambda values: values)
    j = names.index(column)
    if is_sparse(matrix):
        return RawColumn(column, matrix[:, [j]].toarray().ravel(), partial(_in_sparse, matrix, j))

    def replaced(values: Array) -> Array:
        copy = matrix.astype(np.float64)
        np.moveaxis(copy, axis, 0)[j] = values
        return copy

    levels = (False, True) if matrix.dtype == bool else None
    return RawColumn(column, matrix.take(j, axis), replaced, levels)


def _in_sparse(matrix: Any, j: int, values: Array) -> Any:
    from scipy.sparse import csc_array, hstack

    parts = [matrix[:, :j], csc_array(as_real(values, "values")[:, None] * 1.0), matrix[:, j + 1 :]]
    return hstack(parts, format="csr")
