"""What a formula must know of rows that lie in partitions elsewhere.

Transforms learn their state from sums. All else depends only on which levels occur, so it is
learned as in memory, from one row for each level.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.tabular.cells import first_of_each
from fastapprox.tabular.expressions import (
    STATEFUL,
    Call,
    Constant,
    Expression,
    Python,
    as_json,
    learnable,
)
from fastapprox.tabular.factors import as_numeric, computed, evaluate
from fastapprox.tabular.parsing import Parsed
from fastapprox.tabular.rowwise import telling_rows
from fastapprox.tabular.table import Table

_Keys = Sequence[tuple[Expression, ...]]
# Formulaic's parameters after the data, with their defaults.
_PARAMETERS: dict[str, dict[str, Any]] = {
    "center": {"center": True, "scale": False, "ddof": 1},
    "scale": {"center": True, "scale": True, "ddof": 1},
    "standardize": {"center": True, "rescale": True, "ddof": 0},
    "poly": {"degree": 1, "raw": False},
}
_SPLINE = {"df": None, "knots": None}


def surveyed(table: Table, variables: Mapping[str, Parsed], groups: _Keys) -> Table:
    """Fill the variables' state, and hold rows with every level of them and of the groups."""
    for name, variable in variables.items():
        _learn_state(name, variable.source, table)
    return table.thinned(partial(_rows_with_levels, variables, groups))


def _rows_with_levels(variables: Mapping[str, Parsed], groups: _Keys, table: Table) -> Array:
    rows = [np.zeros(1, np.intp)]
    for name, (source, declared, *_) in variables.items():
        if isinstance(source, Python):
            rows.append(telling_rows(_stateless(name, source, table), table, source.columns))
        if any(source in keys for keys in groups):
            continue
        if declared or source.categories(table) or not as_numeric(name, source, table):
            rows.append(first_of_each(name, (source,), table))
    return np.concatenate(rows + [first_of_each("a group", keys, table) for keys in groups])


def _stateless(name: str, source: Python, table: Table) -> Array:
    """Its values, unless it learns from the rows, which each partition would do differently."""
    fresh = replace(source, state={})
    values = evaluate(name, fresh, table).values
    if any(fresh.state.values()):
        raise ValueError(
            f"The formula's {name!r} mixes a transform that learns from the rows with other "
            "Python, which cannot be done one partition at a time. Compute what it transforms as "
            "a column beforehand, and apply the transform to that."
        )
    return values


def _learn_state(name: str, call: Expression, table: Table) -> None:
    if not isinstance(call, Call):
        return
    for argument in call.arguments:
        _learn_state(name, argument, table)
    if call.function not in STATEFUL or not call.arguments:
        return
    inner, *given = call.arguments
    defaults = _PARAMETERS.get(call.function, _SPLINE)
    by_position = dict(zip(defaults, (each.evaluate(table) for each in given), strict=False))
    settings = defaults | by_position | call.options

    def read(part: Table) -> Array:
        return learnable(inner.evaluate(part), part)

    def reports(report: Callable[[Array], Any]) -> Array:
        return np.array(table.each(lambda part: report(computed(name, read, part))))

    def learn_from(values: list[float]) -> dict[str, Any]:
        """The state that these values give, once formulaic has checked the settings."""
        probe = replace(call, arguments=(Constant(values), *given), state={})
        computed(name, probe.evaluate, table)
        return probe.state

    if defaults is _SPLINE:
        _refuse_quantiles(name, settings)
        ends = reports(lambda x: (x.min(), x.max()))
        call.state.update(learn_from([ends.min(), ends.max()]))
    elif learn_from([0.0, 1.0]):
        learn = _recurrence if call.function == "poly" else _location_and_scale
        call.state.update(
            as_json(learn(reports, table.total, *(settings[key] for key in defaults)))
        )


def _refuse_quantiles(name: str, settings: Mapping[str, Any]) -> None:
    if settings["df"] is not None and settings["knots"] is None:
        raise ValueError(
            f"The formula's {name!r} puts its knots at quantiles, which cannot be found exactly "
            "from partitions. Give knots=[...] in place of df, say from the column's quantile()."
        )
    if isinstance(settings.get("constraints"), str):
        raise ValueError(
            f"The formula's {name!r} cannot learn its constraint from partitions. Leave "
            "constraints out: a basis is centred anyway where the model has an intercept."
        )


def _location_and_scale(reports: Any, n: int, center: Any, scale: Any, ddof: float) -> Any:
    """In two passes, since the squares of values far from zero would cancel."""
    if isinstance(center, bool):
        center = reports(lambda x: x.sum(0)).sum(0) / n if center else None
    if isinstance(scale, bool):
        shift = 0 if center is None else center
        squares = reports(lambda x: np.square(x - shift).sum(0)).sum(0) if scale else None
        scale = None if squares is None else np.sqrt(squares / (n - ddof))
    return {"ddof": ddof, "center": center, "scale": scale}


def _recurrence(reports: Any, n: int, degree: int, raw: bool) -> Any:
    """The three-term recurrence of the orthogonal polynomials, with a pass for each (Stieltjes)."""
    alpha: list[float] = []
    norms: list[float] = []

    def sums(x: Array) -> tuple[Any, Any]:
        before = np.zeros_like(x)
        now = np.ones_like(x)
        for k, centre in enumerate(alpha):
            before, now = now, (x - centre) * now - norms[k] / norms[max(k - 1, 0)] * before
        return now @ now, (x * now) @ now

    for _ in range(degree + 1):
        norm, moment = reports(sums).sum(0)
        norms.append(norm)
        alpha.append(moment / norm)
    return {"alpha": alpha[:-1], "norms2": norms}
