"""The unit and the zone in which a formula's own Python first saw a column of times."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from fastapprox.tabular.libraries import pandas

_TO_NUMBERS = re.compile(r"\b(astype|to_numeric|view|values?|to_numpy|asarray|array|u?int\d*)\b")


def may_read_units(source: str, scope: dict[str, Any]) -> bool:
    """Whether this code may take a time as the integer that stores it."""
    return bool(_TO_NUMBERS.search(source)) or any(map(callable, scope.values()))


class Clock(NamedTuple):
    """``t.dt.hour`` depends on the zone, and ``t.astype(int)`` on the unit.

    The unit is None where it does not matter, so that finer times keep their digits.
    """

    unit: str | None
    zone: Any

    @classmethod
    def of(cls, series: Any, with_unit: bool = True) -> "Clock | None":
        """None unless the Series holds times or durations."""
        if series.dtype.kind in "mM":
            with suppress(NotImplementedError):  # Arrow's dates have no unit
                unit = series.dt.unit
                zone = series.dt.tz if series.dtype.kind == "M" else None
                return cls(unit if with_unit else None, zone)
        return None

    def applied(self, series: Any) -> Any:
        """The same times by this clock. Anything else is left for the code to convert."""
        times = series
        if series.dtype.kind == "O":  # Python's own times, or categories
            times = pandas().Series(series.tolist(), name=series.name)
        if (own := Clock.of(times)) is None:
            return series
        if self.unit not in (None, own.unit):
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
