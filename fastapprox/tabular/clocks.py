"""The unit and the zone in which a formula's own Python first saw a column of times."""

from typing import Any, NamedTuple

from fastapprox.tabular.libraries import pandas


class Clock(NamedTuple):
    """``t.dt.hour`` depends on the zone, and ``t.astype(int)`` on the unit."""

    unit: str
    zone: Any

    @classmethod
    def of(cls, series: Any) -> "Clock | None":
        """None unless the Series holds times or durations."""
        if series.dtype.kind not in "mM" or not hasattr(series.dt, "unit"):
            return None
        return cls(series.dt.unit, series.dt.tz if series.dtype.kind == "M" else None)

    def applied(self, series: Any) -> Any:
        """The same times by this clock.

        UTC is taken to be how they were stored. In another zone either the same instants or the
        same hours of the day might be meant, so that is refused.
        """
        if series.dtype == object:
            series = pandas().Series(series.tolist(), name=series.name)
        if (own := Clock.of(series)) is None:
            raise TypeError(f"{series.name!r} held times in the first fit. Convert it to those.")
        if own == self:
            return series
        series = series.dt.as_unit(self.unit)
        if str(own.zone) == str(self.zone):
            return series
        zones = own.zone, self.zone
        if "UTC" not in map(str, zones):
            found, first = (f"in {zone}" if zone else "without a zone" for zone in zones)
            raise ValueError(
                f"{series.name!r} has times {found}, but had them {first} in the first fit. Use "
                "tz_convert for the same instants, or tz_localize for the same hours of the day."
            )
        return (series if own.zone else series.dt.tz_localize("UTC")).dt.tz_convert(self.zone)
