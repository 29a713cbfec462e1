"""Text that is not what it seems: numbers, dates, and one label spelled two ways."""

import re
from collections.abc import Sequence
from datetime import date, time, timedelta
from typing import Any

import numpy as np

from fastapprox._errors import warn
from fastapprox._types import Array
from fastapprox.tabular.labels import fold_all
from fastapprox.tabular.libraries import pandas
from fastapprox.tabular.table import Table

# A number as people type one: 1,200.50  3,5  1 200  $12  (12)  12-  45%  1e-3  <5
_NUMBER = re.compile(
    r"[\s'(<>=+\-−$€£¥]*(\d[\d\s,.'’]*|[.,]\d+)(e[+\-]?\d+)?[\s)%$€£¥\-]*", re.IGNORECASE
)
_BOUND = re.compile("[<>]")
_RANGE = re.compile(r"[^\w<>]*\d[\d\s,.%]*(-|–|to)[\s<$€£¥]*\d[\d\s,.%]*")
_OR_MORE = re.compile(r"\d+ ?\+")  # the last of a few counts, as in 0, 1, 2, 3+
_MOST_BANDS = 12
_DATE = re.compile(
    r"\s*(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[- ][a-z]{3,9}[- ,]+\d{2,4}"
    r"|[a-z]{3,9}\.? \d{1,2},? \d{4})([T ].*)?",
    re.IGNORECASE,
)
_AS_CATEGORIES = "give the column a categorical dtype, or write C(...) in a formula"
AS_TIME = (
    "Turn them into numbers in the unit you mean, such as days since a start, or into categories "
    "such as the month."
)


def place_of(name: str, table: Table) -> str:
    """A column, at the start of a message."""
    return f"Column {name!r} of {table.argument}"


def first_unreadable(values: Array) -> int:
    """The row that kept a column from being read as numbers, or else the first."""
    return int(np.argmax(pandas().isna(pandas().to_numeric(values, errors="coerce"))))


def _are_numbers(labels: Sequence[str]) -> bool:
    """Whether most are. "<5" is a number beside "7.2", and a band beside "5-10" or ">=5"."""
    numbers = list(filter(_NUMBER.fullmatch, labels))
    exact = [label for label in numbers if not _BOUND.search(label)]
    banded = not exact or any(map(_RANGE.fullmatch, labels))
    if len(labels) <= _MOST_BANDS and any(map(_OR_MORE.fullmatch, labels)):
        return False
    return len(exact if banded else numbers) > len(labels) / 2


def refuse_disguises(name: str, codes: Array, labels: list[Any], table: Table) -> None:
    """Raise if text is mostly numbers or dates, which would silently become one dummy each."""
    place = place_of(name, table)
    dates = [
        isinstance(v, date | time | timedelta) or bool(_DATE.fullmatch(str(v))) for v in labels
    ]
    if sum(dates) > len(dates) / 2:
        example = str(labels[dates.index(True)])
        raise TypeError(f"{place} holds dates or durations, such as {example!r}. {AS_TIME}")
    if _are_numbers(list(map(str, labels))):
        row = first_unreadable(np.array(labels, dtype=object)[codes])
        raise TypeError(
            f"{place} holds numbers as text: {table.row(row)} is {labels[codes[row]]!r}. Convert "
            "it to a numeric dtype (see the decimal, thousands and na_values options of "
            f"pandas.read_csv). If the values are labels, {_AS_CATEGORIES}."
        )
    other = next((label for label in labels if not isinstance(label, str)), None)
    if other is not None:
        raise TypeError(
            f"{place} holds {other!r}, which is not text, in a column that is not numeric. Give "
            f"all its values one type. If they are labels, {_AS_CATEGORIES}."
        )


def check_spelling(name: str, levels: Sequence[Any], table: Table, declared: bool) -> None:
    """Labels that differ only by case or spaces are typing slips, or genotypes: ask which."""
    spellings = fold_all(levels)
    if len(set(spellings)) == len(levels):
        return
    seen: dict[str, Any] = {}
    for spelling, level in zip(spellings, levels, strict=True):
        first = seen.setdefault(spelling, level)
        if first is not level:
            found = (
                f"{place_of(name, table)} has the labels {first!r} and {level!r}, which differ "
                "only by case, spacing or form. If they mean the same, spell them alike."
            )
            if not declared:
                raise ValueError(f"{found} If not, {_AS_CATEGORIES}.")
            warn(f"{found} They count as separate levels.")
            return
