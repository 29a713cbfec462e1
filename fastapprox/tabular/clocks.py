"""How a formula's own Python first saw a column of times: its type, unit and zone.

``t.dt.hour`` depends on the zone. ``t.astype(int)`` depends on the unit, and so on the type too,
since `pandas.to_datetime` gives text one unit and dates another.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from fastapprox.tabular.libraries import pandas

_TO_NUMBERS = re.compile(r"\b(astype|to_numeric|view|values?|to_numpy|(as)?array|asi8|u?int\d*)\b")
_TO_TIMES = re.compile(r"(?i)datetime|timestamp|timedelta")
_TIMES = "times"


def _as_times(series: Any) -> Any:
    """With Python's own times, or categories of them, in a dtype of times."""
    if series.dtype.kind != "O":
        return series
    return pandas().Series(series.tolist(), name=series.name)


class Clock(NamedTuple):
    """What a column holds.

    Attributes
    ----------
    kind : str
        "times", which covers durations; or what pandas infers, such as "string" or "date".
    unit, zone
        Those of times.
    reads_units : bool
        Whether the code may take a time as the integer that stores it. If not, finer times keep
        their digits.
    """

    kind: str
    unit: str | None = None
    zone: Any = None
    reads_units: bool = False

    @classmethod
    def of(cls, series: Any) -> "Clock":
        """That of a pandas Series."""
        if series.dtype.kind in "mM":
            with suppress(NotImplementedError):  # Arrow's dates have no unit
                unit = series.dt.unit
                return cls(_TIMES, unit, series.dt.tz if series.dtype.kind == "M" else None)
        return cls(pandas().api.types.infer_dtype(series.dropna()[:1].tolist()))

    @classmethod
    def for_code(cls, series: Any, source: str, scope: dict[str, Any]) -> "Clock | None":
        """None unless the Series holds times, or the code may make times of it."""
        if series.dtype.kind in "biuf":
            return None
        clock = cls.of(series)
        if clock.kind in ("datetime", "timedelta"):
            clock = cls.of(_as_times(series))
        may_convert = clock.kind == "string" and _TO_TIMES.search(source)
        if not (may_convert or clock.kind in (_TIMES, "date")):
            return None
        reads_units = bool(_TO_NUMBERS.search(source)) or any(map(callable, scope.values()))
        return clock._replace(reads_units=reads_units)

    def applied(self, series: Any) -> Any:
        """The same times by this clock. Other types are left to the code, where that is safe."""
        times = _as_times(series)
        own = Clock.of(times)
        is_other = own.kind not in (self.kind, "empty")
        if is_other and (self.reads_units or own.zone or self.zone):
            raise TypeError(
                f"{series.name!r} was of the kind {self.kind!r} in the first fit, and is now "
                f"{own.kind!r}, so its unit or zone may differ. Convert the column."
            )
        if not own.kind == self.kind == _TIMES:
            return series
        if self.reads_units:
            times = times.dt.as_unit(self.unit)
        return times if own.zone == self.zone else self._in_zone(times, own.zone)

    def _in_zone(self, times: Any, zone: Any) -> Any:
        """UTC is taken to be how times were stored.

        Between other zones either the same instants or the same hours of the day might be meant,
        so that is refused unless they come to the same.
        """
        moved = (times if zone else times.dt.tz_localize("UTC")).dt.tz_convert(self.zone)
        if "UTC" in (str(zone), str(self.zone)):
            return moved
        if zone and self.zone and moved.dt.tz_localize(None).equals(times.dt.tz_localize(None)):
            return moved
        found, first = (f"in {each}" if each else "without a zone" for each in (zone, self.zone))
        raise ValueError(
            f"{times.name!r} has times {found}, but had them {first} in the first fit. Use "
            "tz_convert for the same instants, or tz_localize for the same hours of the day."
        )
