"""Which rows of a table follow each other: those of one unit, in the order of their times."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from manyfit._formula.keys import column_codes, group_codes, ranks
from manyfit._inputs.tables import Table, categories, is_category, is_time, numbers, typed
from manyfit._tree import Array


def whole_periods(series: Any) -> tuple[Array, Array | None] | None:
    """A column's integers and which are null, or None if it holds anything else."""
    if not series.dtype.is_numeric():
        return None
    values, _, missing = numbers(series)
    if values.dtype.kind == "f":
        missing = np.isnan(values) if missing is None else missing | np.isnan(values)
        values = np.where(missing, 0, values)
        if not np.all((values == values.round()) & (np.abs(values) < 2.0**63)):
            return None
    return values.astype(np.int64, copy=False), missing


def _periods(series: Any) -> tuple[Array, Array | None]:
    """Integers are periods already. Of other times, each distinct one is a period."""
    if (whole := whole_periods(series)) is not None:
        return whole
    ordered = is_category(series) and categories(series).ordered
    if not (ordered or is_time(series) or series.dtype.is_numeric()):
        raise TypeError(
            f"column {series.name!r} holds {series.dtype} values, which have no order in time: "
            "cast it to dates or numbers"
        )
    codes, _, missing = column_codes(series)
    return codes, missing


class Timeline:
    """`keys` name the columns that tell units apart, and `time` the one that orders their rows."""

    def __init__(self, table: Table, keys: Sequence[Any], time: Any, codes: Array = None) -> None:
        """`codes` are those of the keys, if they are known."""
        self.table, self.keys, self.time, self._codes = table, keys, time, codes

    @functools.cached_property
    def _times(self) -> tuple[Array | None, Array | None]:
        return (None, None) if self.time is None else _periods(typed(self.table[self.time]))

    @property
    def periods(self) -> Array:
        """Each row's period. Dates are numbered in order, from 0."""
        return self._times[0]

    @functools.cached_property
    def units(self) -> Array:
        """Each row's unit, or -1 if a key or its time is missing."""
        codes = group_codes(self.table, self.keys)[0] if self._codes is None else self._codes
        return codes if self._times[1] is None else np.where(self._times[1], -1, codes)

    @functools.cached_property
    def order(self) -> Array:
        """The rows that have a unit, by unit and then by time."""
        units, periods = self.units + 1, self._times[0]
        if periods is not None:
            numbers, count = ranks(periods)
            places, distinct = ranks(units * count + numbers)
            if distinct == len(units):
                order = np.empty_like(places)
                order[places] = np.arange(distinct)
            else:
                order = np.argsort(places, kind="stable")
        else:
            # NumPy sorts narrow integers by counting.
            order = np.argsort(
                units.astype(np.min_scalar_type(units.max(initial=0))), kind="stable"
            )
        return order[np.count_nonzero(units == 0) :]

    @functools.cached_property
    def _sorted_units(self) -> Array:
        counts = np.bincount(self.units + 1)[1:]
        return np.arange(len(counts), dtype=np.int32).repeat(counts)

    @functools.cached_property
    def starts(self) -> Array:
        """Along `order`, whether a row is the first of its unit."""
        return np.diff(self._sorted_units, prepend=np.int32(-1)) != 0

    @functools.cached_property
    def _intervals(self) -> Array | None:
        """Along `order`, the periods since the row before, and 1 at the start of a unit."""
        if self._times[0] is None:
            return None
        periods = self._times[0][self.order]
        # A difference may be too large for a signed integer.
        intervals = np.diff(periods, prepend=periods[:1]).view(np.uint64)
        intervals[self.starts] = 1
        if not intervals.all():
            repeated = self.table[self.time][int(self.order[intervals.argmin()])]
            raise ValueError(
                f"column {self.time!r} has the period {repeated} twice in one group: "
                "pass by= or panel=, or aggregate the rows"
            )
        return intervals

    def steps(self, most: int, by_period: bool = True) -> Array:
        """Along `order`, the periods or rows since the row before. `most` stands for any more."""
        if self._intervals is None or not by_period:
            return np.where(self.starts, most, 1)
        return np.where(self.starts, most, np.minimum(self._intervals, most).astype(np.intp))

    def earlier(self, count: int, by_period: bool) -> Array:
        """For each row, the one of its unit that is `count` periods or rows before it, or -1."""
        order, sources = self.order, np.full(len(self.table), -1)
        if self._intervals is not None and by_period and self._intervals.max(initial=1) > 1:
            places = self.steps(abs(count) + 1).cumsum()
            found = np.searchsorted(places, places - count).clip(max=len(order) - 1)
            sources[order] = np.where(places[found] == places - count, order[found], -1)
            return sources
        first, second = slice(max(len(order) - abs(count), 0)), slice(abs(count), None)
        source, target = (first, second) if count >= 0 else (second, first)
        same = self._sorted_units[first] == self._sorted_units[second]
        sources[order[target]] = np.where(same, order[source], -1)
        return sources
