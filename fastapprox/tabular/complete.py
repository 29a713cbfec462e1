"""The rows that a formula can fit, and the weights, offsets and trials that go with them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from fastapprox._errors import warn
from fastapprox._types import Array
from fastapprox.tabular.factorizing import tidy
from fastapprox.tabular.factors import missing_error
from fastapprox.tabular.gaps import Need, Needs
from fastapprox.tabular.libraries import pandas
from fastapprox.tabular.table import Table


def attach(arguments: Mapping[str, Any], table: Table) -> list[str]:
    """Add those that are arrays to the table's vectors, so that they lose the rows that it does.

    Returns the columns that others name.
    """
    named = []
    for argument, value in arguments.items():
        if isinstance(value, str):
            table.require([value], f"{argument}={value!r}")
            named.append(value)
        elif value is not None and argument not in table.vectors and np.ndim(value):
            table.vectors[argument] = _aligned(argument, value, table)
    return named


def per_row_argument(argument: str, value: Any, table: Table) -> Any:
    """An attached argument's values in the table's rows, unless it is None or a scalar."""
    if isinstance(value, str):
        return table.per_row(lambda part: part.values(value))
    if argument in table.vectors:
        return table.per_row(lambda part: part.vectors[argument])
    return value


def _aligned(argument: str, value: Any, table: Table) -> Array:
    if len(value) != len(table):
        raise ValueError(f"{argument} has {len(value):,} values, but data has {len(table):,} rows.")
    if isinstance(value, pandas().Series) and table.index is not None:
        if not value.index.equals(table.index):
            raise ValueError(
                f"The indexes of data and {argument} differ, so their rows may not match. "
                f"Align them, or pass {argument}.to_numpy() to match by position."
            )
    elif np.ma.isMaskedArray(value):
        value = np.ma.filled(value.astype(np.float64), np.nan)
    return tidy(value)


def complete_rows(table: Table, needs: Needs, named: Sequence[str], missing: str) -> Table:
    """The rows to fit: those that meet the formula's ``needs``, and have the ``named`` columns."""
    if not table.total:
        raise ValueError("data has no rows. A model needs at least one.")
    needs += tuple(map(Need.of, named))
    find = partial(_gaps, needs, missing == "drop")
    reports = list(filter(None, table.each(partial(_report, find))))
    if not reports:
        return table
    lost = sum(lost for _, _, lost in reports)
    counts = sum((Counter(counts) for counts, _, _ in reports), Counter[str]())
    if missing == "raise":
        name = next(need.name for need in needs if counts[need.name])
        first = next(places[name] for _, places, _ in reports if name in places)
        raise missing_error(name, counts[name], first, table.argument)
    where = ", ".join(f"{count:,} in {name}" for name, count in counts.most_common())
    if lost == table.total:
        raise ValueError(f"Every row of data has a missing value ({where}). Fill some in.")
    warn(f"Dropped {lost:,} of {table.total:,} rows with missing values ({where}).")
    return table.where(lambda part: ~_any_of(find(part), part))


def _gaps(needs: Iterable[Need], vectors_too: bool, table: Table) -> dict[str, Array]:
    """The rows that are missing, for each cause that has any."""
    gaps: dict[str, Array] = {}
    for need in needs:
        for name in need.lacking:
            if not table.column(name).has_missing:
                break
        else:
            if (unmet := need.unmet(table)).any():
                gaps[need.name] = unmet | gaps.get(need.name, False)
    for argument, values in table.vectors.items() if vectors_too else ():
        mask = pandas().isna(values).reshape(len(table), -1).any(axis=1)
        if (unmet := mask & ~_any_of(gaps, table)).any():
            gaps[f"{argument}="] = unmet
    return gaps


def _any_of(gaps: dict[str, Array], table: Table) -> Array:
    return reduce(np.logical_or, gaps.values(), np.zeros(len(table), bool))


def _report(
    find: Callable[[Table], dict[str, Array]], table: Table
) -> tuple[dict[str, int], dict[str, str], int] | None:
    """For each cause the number of rows and the first of them; and the number lost in all."""
    gaps = find(table)
    if not gaps:
        return None
    counts = {name: int(mask.sum()) for name, mask in gaps.items()}
    places = {name: table.row(int(gaps[name].argmax())) for name in counts}
    return counts, places, int(np.count_nonzero(_any_of(gaps, table)))
