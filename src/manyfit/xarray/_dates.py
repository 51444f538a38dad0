"""Dates and durations as numbers."""

import datetime
from typing import Any

import numpy as np

from manyfit._extras import require

xr, pd = require("xarray", "xarray"), require("pandas", "xarray")

_YEARS_PER_UNIT = {"year": 1, "decade": 10}
_DAYS_PER_YEAR = {"360_day": 360, "noleap": 365, "365_day": 365, "all_leap": 366, "366_day": 366}


def elapsed(x: Any, unit: str | None) -> tuple[Any, dict[str, Any]]:
    """Dates as time since the earliest, and attributes that say so."""
    if unit not in (None, "day", *_YEARS_PER_UNIT):
        raise ValueError(f"time_unit must be 'day', 'year' or 'decade', not {unit!r}")
    zoned = getattr(x.dtype, "tz", None) is not None
    values = pd.Index(x.data).tz_convert(None).to_numpy() if zoned else np.zeros(0)
    values = x.values if x.dtype.kind in "MmO" and not zoned else values
    first = values.flat[0] if values.dtype == object and values.size else None
    if isinstance(first, datetime.date):
        stamps = pd.to_datetime(values.ravel(), utc=True).tz_localize(None)
        values, first = stamps.to_numpy().reshape(values.shape), None
    if values.dtype.kind not in "Mm" and not hasattr(first, "calendar"):
        if unit is not None:
            raise ValueError(f"time_unit is for dates, but x has dtype {x.dtype}")
        return x, {}
    if unit is None:
        raise TypeError("x holds dates or durations: pass time_unit='day', 'year' or 'decade'")
    if first is None:
        origin, days = _days(values)
    else:
        origin = values.min()
        days = np.vectorize(lambda date: (date - origin).total_seconds() / 86400, [float])(values)
    year = _DAYS_PER_YEAR.get(getattr(first, "calendar", ""), 365.25)
    length = 1 if unit == "day" else year * _YEARS_PER_UNIT[unit]
    attributes = {"time_unit": unit, "time_origin": str(origin), "days_per_time_unit": length}
    return xr.DataArray(days / length, x.coords, x.dims, x.name), attributes


def _days(values: Any) -> tuple[Any, Any]:
    """The earliest date, or a duration of 0, and the days since."""
    known, ticks = ~np.isnat(values), values.astype(np.int64)
    tick = np.array(1, values.dtype.str.replace("M8", "m8")) / np.timedelta64(1, "D")
    if values.dtype.kind == "m" or not known.any():
        return 0, np.where(known, ticks * tick, np.nan)
    # Two dates may be further apart than a signed integer reaches.
    since = (ticks - ticks[known].min()).view(np.uint64)
    return values[known].min(), np.where(
        known, since / round(1 / tick) if tick < 1 else since * tick, np.nan
    )


def may_hold_dates(array: Any) -> bool:
    return array.dtype.kind in "MmO"
