"""The test that a formula's own Python gives each row a value that is that row's alone.

The interpreter's functions do so by construction, and so does code made only of the methods listed
here. Any other is run on telling rows, each alone and in lopsided company, where a use of the other
rows shows whatever ties the data have.
"""

import ast
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from fastapprox._errors import quiet
from fastapprox._types import Array
from fastapprox.tabular.elementwise import ELEMENTWISE
from fastapprox.tabular.expressions import Python
from fastapprox.tabular.factorizing import tidy
from fastapprox.tabular.factors import evaluate
from fastapprox.tabular.libraries import pandas
from fastapprox.tabular.table import Table

_BY_ROW = (ELEMENTWISE - {"isin"}) | frozenset(
    {"fillna", "isna", "isnull", "notna", "notnull", "isnan", "between", "round"}
    | {"str", "len", "lower", "upper", "strip", "contains", "startswith", "endswith"}
    | {"dt", "year", "quarter", "month", "day", "dayofweek", "dayofyear", "hour", "days"}
)
_PLAIN = (ast.Name, ast.Constant, ast.BinOp, ast.UnaryOp, ast.Compare)
_MOST_PROBES = 16
_CROWD = 200  # copies of one row, enough to move every quantile that people cut at


def check_row_by_row(name: str, source: Python, table: Table) -> None:
    """Refuse the likes of ``x - x.mean()``, which would mean something else at prediction."""
    if _is_proven(source):
        return
    whole = evaluate(name, source, table).values
    frame = pandas().DataFrame({column: table.series(column) for column in source.columns})
    with quiet():
        rows = telling_rows(whole, table, source.columns)
        probes = frame.iloc[rows]
        mixes = _aggregates(source, probes) or not all(_agreements(source, probes, whole[rows]))
    if mixes:
        raise ValueError(
            f"The formula's {name!r} gives a row a value that depends on the other rows, so "
            "predictions would be wrong. Write such figures as numbers, use center, scale, poly or "
            "bs, which remember the training data, or compute the column beforehand."
        )


def _is_proven(source: Python) -> bool:
    """Whether it has only operators, listed methods, columns and single values."""

    def plain(node: ast.AST) -> bool:
        match node:
            case ast.Call(function, _, keywords):
                return isinstance(function, ast.Attribute) and not keywords
            case ast.Attribute(_, name):
                return name in _BY_ROW
        return isinstance(node, _PLAIN) or not isinstance(node, ast.expr | ast.MatMult)

    return (
        set(source.modules.values()) <= {"numpy", "pandas"}
        and all(map(np.isscalar, source.scope.values()))
        and all(map(plain, ast.walk(ast.parse(source.source))))
    )


def telling_rows(whole: Array, table: Table, columns: tuple[str, ...]) -> Array:
    """The ends of the frame; and of the result and each column, the ends and values between."""
    rows = [0, len(table) - 1]
    vectors = [*whole.reshape(len(whole), -1).T[:4], *map(table.values, dict.fromkeys(columns))]
    for vector in vectors:
        keys = vector if vector.dtype.kind != "O" else pandas().factorize(vector.astype(str))[0]
        first = np.unique(keys, return_index=True)[1]  # a gap sorts last
        spread = np.linspace(0, len(first) - 1, max(3, _MOST_PROBES // len(vectors))).astype(int)
        rows += [*first[spread], *first[-2:]]
    return np.unique(rows)


def _aggregates(source: Python, probes: Any) -> bool:
    """Whether a call in the code turns a column into a single value, as ``x.max()`` does."""
    for node in ast.walk(ast.parse(source.source)):
        names = {n.id for n in ast.walk(node) if isinstance(n, ast.Name)}
        if isinstance(node, ast.Call) and not names.isdisjoint(source.variables):
            part = replace(source, source=ast.unparse(node), state=deepcopy(source.state))
            result = _attempt(part, probes)
            if result is not None and pandas().api.types.is_scalar(result) and not np.ndim(result):
                return True
    return False


def _agreements(source: Python, probes: Any, expected: Array) -> Iterator[bool]:
    """For each batch on which the code runs, whether its rows keep the values that they had."""
    each = np.arange(len(probes))
    for rows in (each, each[::-1], *each[:, None], *(np.r_[[i] * _CROWD, each] for i in each)):
        found = _values(source, probes.iloc[rows])
        yield found is None or _same(found, expected[rows])
    # Rows unlike any in training reach a threshold that those all fall on one side of.
    for column in probes.select_dtypes("number"):
        values = tidy(probes[column]).astype(float)
        size = 1 + 3 * int(np.abs(values[np.isfinite(values)]).max(initial=0))
        for value in (size, -size, np.nan):
            stranger = probes.iloc[:1].assign(**{column: value})
            crowd = pandas().concat([probes.iloc[np.resize(each, _CROWD)], stranger])
            alone = _values(source, crowd.iloc[-1:])
            found = _values(source, crowd)
            yield alone is None or found is None or _same(found[-1:], alone)
            if found is not None and crowd[column].dtype == probes[column].dtype:
                yield _same(found[: len(each)], expected)


def _attempt(source: Python, rows: Any) -> Any:
    """None if the code refuses these rows: at prediction it would do so too, and aloud."""
    try:
        return source.evaluate(Table(rows, "data"))
    except Exception:
        return None


def _values(source: Python, rows: Any) -> Array | None:
    result = _attempt(source, rows)
    if isinstance(result, dict):
        return np.column_stack(list(result.values()))
    return None if result is None else np.atleast_1d(tidy(result))


def _same(found: Array, expected: Array) -> bool:
    if found.shape != expected.shape:
        return False
    gaps = pandas().isna(found)
    if not np.array_equal(gaps, pandas().isna(expected)):
        return False
    found = found[~gaps]
    expected = expected[~gaps]
    if found.dtype.kind in "biuf" and expected.dtype.kind in "biuf":
        # Vector and scalar code may round differently.
        tolerance = 1e-5 if np.float32 in (found.dtype, expected.dtype) else 1e-11
        size = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
        return np.allclose(found, expected, tolerance, 1e-3 * tolerance * size)
    return found.tolist() == expected.tolist()
