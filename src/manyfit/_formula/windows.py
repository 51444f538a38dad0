"""Windows over a table's rows: of rows, of periods, of dates, or with a half-life."""

import datetime
from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit._entry.layouts import check_halflife, rolling, since, with_steps
from manyfit._formula.call import Call
from manyfit._formula.panel import check_span, gathered, size_classes
from manyfit._formula.timeline import Timeline, whole_periods
from manyfit._inputs.options import whole_number
from manyfit._inputs.tables import typed
from manyfit._results.fit import Fit
from manyfit._tree import Array, tree_map


def _ticks(timeline: Timeline) -> tuple[Array, int] | None:
    """The times along `order` as integers, and the nanoseconds in one. None if not dates."""
    from manyfit._formula.columns import from_table

    column = from_table(timeline.table[timeline.time])
    if column.dtype.kind not in "mM":
        return None
    ticks = column.array.view(np.int64) if column.dtype.kind == "m" else column.array.asi8
    return np.asarray(ticks)[timeline.order], int(
        np.timedelta64(1, column.dt.unit) / np.timedelta64(1, "ns")
    )


def _nanoseconds(name: str, length: Any, on: Any) -> int:
    from manyfit._formula.columns import pd

    if (
        not isinstance(length, str | datetime.timedelta | np.timedelta64)
        or str(length).strip().isdigit()
    ):
        raise TypeError(
            f"on={on!r} holds dates, so {name} must be a timedelta or text such as '90D', not "
            f"{length!r}. For a number of rows, pass order= in place of on="
        )
    try:
        span = pd.Timedelta(length)
    except ValueError:
        raise ValueError(
            f"{name}={length!r} is not a fixed length of time, such as '90D' or '12h'"
        ) from None
    if not span > pd.Timedelta(0):
        raise ValueError(f"{name} must be positive, not {length!r}")
    return int(span.asm8.view(np.int64)) * int(
        np.timedelta64(1, span.unit) / np.timedelta64(1, "ns")
    )


def _in_table_order(timeline: Timeline, blank: Fit, parts: list[tuple[Array, Fit]]) -> Fit:
    """From the fits of some rows at a time. A row in none of them gets the blank one."""
    places, rows = (
        np.zeros(len(timeline.table), np.intp),
        np.concat([[0], *(rows for rows, _ in parts)]),
    )
    places[rows[1:]] = np.arange(1, len(rows))
    trees = [fit._tree for fit in (blank, *(fit for _, fit in parts))]
    return Fit(
        tree_map(lambda *arrays: np.concatenate(arrays).take(places, 0), *trees), blank._labels
    )


def _padded(timeline: Timeline, steps: Array, fit_series: Callable[[Array], Fit]) -> Fit:
    """`fit_series(sources)` for units side by side, whose rows are `steps` positions apart."""
    totals = np.where(timeline.starts, 0, steps).cumsum()
    positions = totals - np.maximum.accumulate(np.where(timeline.starts, totals, 0))
    check_span(timeline, int(totals[-1]) if len(totals) else 0)
    classes = size_classes(timeline.units[timeline.order], positions, timeline.order)
    parts = [(sources[at], fit_series(sources)[at]) for _, sources, at in classes]
    return _in_table_order(timeline, fit_series(np.full((1, 1), -1))[0], parts)


def _of_dates(arguments: Any, timeline: Timeline, ticks: Array, length: int, **options: Any) -> Fit:
    """Windows (t - length, t]."""
    timeline.steps(1)
    elapsed = (ticks - ticks.min(initial=2**63 - 1)).view(np.uint64)
    length = min(length, 2**64 - 1)
    numbers = timeline.periods[timeline.order]
    times = np.zeros(numbers.max(initial=0) + 1, np.uint64)
    times[numbers] = elapsed
    # A date that only rows without a unit have must not break the order.
    times = np.maximum.accumulate(times)
    earliest = np.where(times >= length, np.searchsorted(times, times - length, "right"), 0)
    offsets = timeline.starts.cumsum() * len(times)
    starts = np.searchsorted(offsets + numbers, offsets + earliest[numbers])
    chunks = (
        timeline.starts | (np.diff((times // length)[numbers], prepend=np.uint64(0)) != 0)
    ).cumsum() - 1
    blank = since(
        np.zeros(1, int), np.zeros(1, int), **gathered(arguments, np.full(1, -1)), **options
    )
    parts = (
        [(timeline.order, since(starts, chunks, **gathered(arguments, timeline.order), **options))]
        if len(ticks)
        else []
    )
    return _in_table_order(timeline, blank, parts)


def roll(call: Call, arguments: Any, window: Any, halflife: Any, **options: Any) -> Fit:
    """One fit per row, in the rows' order. A row without a unit is in no window."""
    timeline, on, dates = call.timeline, call.on, None
    options |= {"intercept": call.intercept, "nan_policy": "omit"}
    if on is not None:
        timeline = timeline if on == timeline.time else Timeline(call.table, timeline.keys, on)
        if whole_periods(typed(call.table[on])) is None and (dates := _ticks(timeline)) is None:
            raise TypeError(
                f"on={on!r} must hold dates or integer periods, not {call.table[on].dtype}: "
                "number them, as with 12 * year + month, or pass order= for windows of rows"
            )
    if halflife is not None:
        halflife = halflife if dates is None else _nanoseconds("halflife", halflife, on) / dates[1]
        halflife, ages = (
            check_halflife(halflife, window, options["weight_type"]),
            np.zeros(len(call.table) + 1),
        )
        steps = timeline.steps(2**62, on is not None)
        steps = steps if dates is None else np.diff(dates[0], prepend=dates[0][:1]).view(np.uint64)
        ages[timeline.order] = steps / halflife
        return _padded(
            timeline,
            np.ones(len(steps), int),
            lambda at: with_steps(ages[at], **gathered(arguments, at), **options),
        )
    if dates is not None and window is not None:
        length = -(-_nanoseconds("window", window, on) // dates[1])
        return _of_dates(arguments, timeline, dates[0], length, **options)
    if isinstance(window, str | datetime.timedelta):
        raise TypeError(
            f"window={window!r} is a length of time, so on= must name a column of dates"
        )
    window = None if window is None else whole_number("window", window, 1)
    # No window spans a longer gap, and an expanding one does not notice any.
    steps = timeline.steps(window or 1, on is not None)
    return _padded(
        timeline, steps, lambda at: rolling(window=window, **gathered(arguments, at), **options)
    )
