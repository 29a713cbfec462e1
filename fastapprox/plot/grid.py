"""Rows in which one column runs over its range while the others stay at typical values."""

from datetime import date
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import is_sparse, listing
from fastapprox._types import Array
from fastapprox.design.inputs import read_design
from fastapprox.results.columns import factors, group_levels, has_steps
from fastapprox.results.levels import key_columns
from fastapprox.results.result import Result
from fastapprox.results.rows import remembered_counts
from fastapprox.tabular.column_data import ArrayColumn
from fastapprox.tabular.encoding import Encoding, TermEncoding
from fastapprox.tabular.factors import numbers
from fastapprox.tabular.levels import as_level
from fastapprox.tabular.libraries import pandas
from fastapprox.tabular.table import Table, framed, is_frame

_POINTS = 200


class Grid(NamedTuple):
    """``grid`` places each of ``rows`` on an axis, and ``observed`` each of the user's rows.

    ``present`` marks the user's rows that have any weight, and ``chosen`` names the columns whose
    values are the user's choice: the one that varies, and those that are constant in ``X``.
    ``levels`` labels the grid of a categorical column, and is None for numbers.
    """

    name: str
    rows: Any
    grid: Array
    observed: Array
    present: Array
    chosen: tuple[str, ...] = ()
    levels: list[str] | None = None


def grid_along(post: Result, X: Any, along: Any) -> Grid:
    """Vary the column ``along``, or if that is None the only one that varies in ``X``."""
    encoding = getattr(post._predictor, "encoding", None)
    X = framed(X) if encoding and encoding.needs_frame else X
    if is_frame(X):
        return _of_frame(post, Table(X, "X"), encoding, along)
    matrix = read_design(X, encoding).matrix
    _check_rows(matrix.shape[0])
    if is_sparse(matrix):
        matrix = matrix.tocsc()
        # A column that is zero in most rows has the median zero.
        busy = np.flatnonzero(2 * np.diff(matrix.indptr) >= matrix.shape[0])
        typical = np.zeros(matrix.shape[1])
        typical[busy] = _median(matrix[:, busy].toarray())
        varies = np.ravel(matrix.max(axis=0).toarray() != matrix.min(axis=0).toarray())
    else:
        matrix = np.asarray(matrix, np.float64)
        typical = _median(matrix)
        varies = np.nanmax(matrix, axis=0) != np.nanmin(matrix, axis=0)
    names = encoding.names if encoding else [f"x{j}" for j in range(matrix.shape[1])]
    if isinstance(along, Integral) and 0 <= int(along) < len(names):
        along = names[int(along)]
    j = names.index(_choose(along, dict(zip(names, varies, strict=False))))
    observed = np.ravel(matrix[:, [j]].toarray() if is_sparse(matrix) else matrix[:, j])
    present = np.ones(len(observed), bool)
    grid = np.linspace(np.nanmin(observed), np.nanmax(observed), _POINTS)
    if is_sparse(matrix):
        from scipy.sparse import csr_array

        typical[j] = 0
        moving = csr_array((grid, ([*range(_POINTS)], [j] * _POINTS)), (_POINTS, len(typical)))
        rows = csr_array(typical[None])[[0] * _POINTS] + moving
        return Grid(names[j], rows, grid, observed, present)
    rows = np.tile(typical, (_POINTS, 1))
    rows[:, j] = grid
    return Grid(names[j], rows, grid, observed, present)


def _of_frame(post: Result, table: Table, encoding: Encoding | None, along: Any) -> Grid:
    pd = pandas()
    _check_rows(len(table))
    grouping = _only_grouping(encoding)
    used = [name for s in encoding.sources for name in s.columns] if encoding else table.names
    used = [name for name in used if name in table or name not in grouping]
    table.require(used)
    offset = getattr(post._predictor, "offset", None)
    used = [*used, offset] if offset and offset in table else used
    counts = remembered_counts(post._predictor, table, len(table)).values
    known = {name: pd.notna(table.values(name)) & (counts > 0) for name in used}
    present = {name: table.values(name)[rows] for name, rows in known.items()}
    for name in (name for name, values in present.items() if not len(values)):
        raise ValueError(f"Column {name!r} of X has only missing values. Give it a value.")
    varies = {name: bool((values != values[0]).any()) for name, values in present.items()}
    moving = [name for name in varies if varies[name] and name not in grouping]
    if along is None and len(moving) == 1:
        along = moving[0]
    name = _choose(along if along is None else str(along), varies)
    orders = _orders(encoding)
    labelled = {
        key
        for key, values in present.items()
        if key in orders or (values.dtype.kind in "Ob" and not are_times(values))
    }
    if name in labelled:
        rank = {level: position for position, level in enumerate(orders.get(name, ()))}
        values = np.sort(pd.unique(present[name]))
        values = values[np.argsort([rank.get(as_level(v), 0) for v in values], kind="stable")]
        grid = np.arange(len(values), dtype=float)
        levels = [str(as_level(v)) for v in values]
        codes = pd.Index(values).get_indexer(table.values(name))
        # Spread out, or all of a level's responses would fall on one spot.
        jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(codes))
        observed = np.where(codes < 0, np.nan, codes + jitter)
    else:
        observed = table.values(name)
        levels = None
        if are_times(present[name]) or has_steps(name, encoding, table):
            values = grid = occurring(present[name])
        else:
            finite = numbers(name, ArrayColumn(present[name]), table)
            values = grid = np.linspace(finite.min(), finite.max(), _POINTS)
    held = {}
    for key, own in present.items():
        typical = _mode if key in labelled else _median
        held[key] = typical(own, counts[known[key]])
    chosen = (name, *(key for key in varies if not varies[key]))
    rows = pd.DataFrame({**held, name: values})
    return Grid(name, rows, grid, observed, counts > 0, chosen, levels)


def are_times(values: Array) -> bool:
    """Whether they are dates or durations. Those with a time zone are held as objects."""
    return values.dtype.kind in "mM" or isinstance(values[0], date)


def occurring(values: Array) -> Array:
    """The distinct values in order; or of many, evenly spaced quantiles, which keep common ones."""
    if len(distinct := np.unique(values)) <= _POINTS:
        return distinct
    ranks = np.linspace(0, len(values) - 1, _POINTS).round().astype(np.intp)
    return np.unique(np.sort(values)[ranks])


def _only_grouping(encoding: Encoding | None) -> set[str]:
    """The columns that the model reads for nothing but a group term's levels."""
    if not isinstance(encoding, TermEncoding):
        return set()
    keys = {name for term in encoding.random for name in key_columns(term)}
    slopes = [product for term in encoding.random for product in term.products]
    products = *encoding.terms, encoding.offsets, *slopes
    return keys - {name for product in products for each in product for name in each.source.columns}


def _orders(encoding: Encoding | None) -> dict[str, tuple[Any, ...]]:
    """The levels of each column that the model takes as labels."""
    return group_levels(encoding) | {name: f.levels for name, f in factors(encoding).items()}


def _choose(along: Any, varies: dict[str, bool]) -> str:
    if along is None:
        moving = [name for name, flag in varies.items() if flag]
        if len(moving) != 1:
            raise ValueError(
                f"{len(moving)} columns of X vary. Pass along= with one of {listing(varies)}."
            )
        return moving[0]
    if along not in varies:
        raise ValueError(f"along is {along!r}, but the model's columns are {listing(varies)}.")
    return along


def _check_rows(count: int) -> None:
    if not count:
        raise ValueError("X has no rows. Pass some that span the range to draw.")


def _median(values: Array, counts: Array | None = None) -> Any:
    """The lower one, which is a value that occurs: a dummy stays 0 or 1."""
    if not values.size:
        return np.empty(0)
    return np.nanquantile(values, 0.5, axis=0, method="inverted_cdf", weights=counts)


def _mode(values: Array, counts: Array) -> Any:
    codes, labels = pandas().factorize(values)
    return labels[np.bincount(codes, counts).argmax()]
