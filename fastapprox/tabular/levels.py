"""A factor's levels: how labels are stored, and how they are recognised in another frame."""

import ast
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TypeAlias

import numpy as np

from fastapprox._types import Array
from fastapprox.tabular.libraries import pandas

Level: TypeAlias = str | int | float

_ROUNDING = 1e-15  # as between 0.1 + 0.2 and 0.3
_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d+)?)?)?(Z|[+-]\d\d:\d\d)?)?")
_DURATION = re.compile(
    r"-?\d+ (day|hour|minute|(milli|micro|nano)?second)s"  # NumPy's spelling
    r"|(-?\d+ days?,? \+?)?\d+:\d\d:\d\d(\.\d+)?"  # pandas' and Python's
)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def as_level(label: object) -> Level:
    """A label as a JSON value."""
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, unit="auto"))
    if isinstance(label, np.generic) and not isinstance(label, np.timedelta64):
        label = label.item()
    return label if isinstance(label, str | int | float) else str(label)


def as_levels(labels: Array) -> list[Level]:
    """`as_level` of each, with no loop over numbers or text."""
    if labels.dtype.kind in "biuf" or set(map(type, labels.tolist())) == {str}:
        return labels.tolist()
    return list(map(as_level, labels))


def refuse_rounded(labels: Array, place: str) -> None:
    """Raise for floats so large that neighbouring whole numbers share one."""
    if labels.dtype.kind != "f" or not len(labels):
        return
    largest = np.abs(labels).max()
    if 2.0 ** (np.finfo(labels.dtype).nmant + 1) <= largest < np.inf:
        raise ValueError(
            f"{place} holds labels such as {largest:.0f} as {labels.dtype}, too large to keep "
            "every digit, so different ones may have merged. Read the column as integers or as "
            "text; if the values are exact, convert them to text."
        )


@dataclass(frozen=True)
class _Time:
    """An instant, and the offset from UTC in which it was written; None without a zone."""

    utc: datetime
    offset: timedelta | None = field(compare=False)


class Spellings:
    """The levels of a fitted factor, by the values that they stand for.

    A time, a duration or a UUID is stored as text, which differs with the time zone, the unit and
    the library that held it. ``utc`` says that levels written without a zone are in UTC.
    """

    def __init__(self, levels: Iterable[Level], utc: bool) -> None:
        self._utc = utc
        self._levels = dict.fromkeys(levels)
        self._by_value = {_value(level): level for level in self._levels}
        self._times = [value for value in self._by_value if isinstance(value, _Time)]
        self._has_floats = any(isinstance(level, float) for level in self._levels)
        fractions = [v for v in self._levels if isinstance(v, float) and not v.is_integer()]
        self._by_single = {_single(level): level for level in fractions}

    def respelled(self, labels: Array, place: str) -> list[Level]:
        """The labels as levels, with the fitted spelling of each that has one."""
        levels = as_levels(labels)
        unknown = [i for i, level in enumerate(levels) if level not in self._levels]
        if unknown or not self._has_floats:
            refuse_rounded(labels, place)
        values = [_value(levels[i]) for i in unknown]
        self._check_zones([value for value in values if isinstance(value, _Time)], place)
        for i, value in zip(unknown, values, strict=True):
            levels[i] = self._by_value.get(value, self._but_for_rounding(levels[i]))
        return levels

    def _but_for_rounding(self, label: Level) -> Level:
        """The level that a fraction is in other arithmetic, or in float32; or else itself."""
        if not (self._by_single and isinstance(label, float)):
            return label
        single = _single(label)
        level = self._by_single.get(single, label)
        is_same = single in (label, level) or math.isclose(label, level, rel_tol=_ROUNDING)
        return level if is_same else label

    def is_foreign(self, label: Level) -> bool:
        """Whether only one of it and the levels is read as times, though both may stand for them.

        So it is with a month, ``2020-01``, and the time at which it starts. A label with no digit,
        such as "new", can be no time, and so is a new level.
        """
        if isinstance(_value(label), _Time):
            return not self._times
        return len(self._times) == len(self._levels) and any(map(str.isdigit, str(label)))

    def _check_zones(self, times: Sequence[_Time], place: str) -> None:
        """A time without a zone may be local or UTC, which only in UTC comes to the same."""
        if not (times and self._times):
            return
        offsets = {time.offset for time in self._times}
        if self._utc and offsets == {None}:
            return
        offsets |= {time.offset for time in times}
        if None in offsets and any(offsets):
            raise ValueError(
                f"{place} holds times, and either they or the model's levels have no time zone, "
                "so they cannot be matched. Give both a zone, or neither."
            )


def _single(value: float) -> float:
    """As float32 holds it."""
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def _value(level: Level) -> Hashable:
    """What all spellings of a level share."""
    if not isinstance(level, str):
        return level
    with suppress(ValueError, SyntaxError):  # text that only looks like one of these
        if _TIME.fullmatch(level):
            time = pandas().Timestamp(level)
            return _Time(time.tz_convert(None) if time.tz else time, time.utcoffset())
        if _DURATION.fullmatch(level):
            return pandas().Timedelta(level)
        if _UUID.fullmatch(level):  # which Arrow holds as 16 bytes
            return bytes.fromhex(level.replace("-", ""))
        if level.startswith(("b'", 'b"')) and isinstance(raw := ast.literal_eval(level), bytes):
            return raw
    return level
