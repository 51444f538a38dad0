"""Fits that depend on the order of a table's rows: windows, and sums over neighbours."""

from typing import Any

import numpy as np

from manyfit._data import Operand
from manyfit._entry.layouts import rolling
from manyfit._formula.timeline import Timeline
from manyfit._inputs.arrays import Argument
from manyfit._results.fit import Fit
from manyfit._tree import Array, tree_map

# Periods may outnumber the rows by this factor, or reach this many.
SPARSEST = 100
MOST_PERIODS = 5_000_000


def _check_span(timeline: Timeline, periods: int) -> None:
    rows = len(timeline.order)
    if periods > max(SPARSEST * rows, MOST_PERIODS):
        raise ValueError(
            f"with the gaps in {timeline.time or timeline.keys!r}, {rows:,} rows span {periods:,} "
            "periods: use a coarser period, a shorter window or fewer lags"
        )


def gathered(arguments: dict[str, Argument], sources: Array) -> dict[str, Any]:
    """The arguments' rows at `sources`, with a gap for -1."""

    def of(given: Argument) -> Argument:
        padded = tree_map(
            lambda a: a if len(a) else np.zeros((1, *a.shape[1:]), a.dtype), given.operand
        )
        values, low, missing = tree_map(lambda array: array[sources], padded)
        if given.name == "y":
            missing = sources < 0 if missing is None else missing | (sources < 0)
        return given._replace(operand=Operand(values, low, missing), axes=None)

    return {name: of(given) for name, given in arguments.items()}


def spaced(timeline: Timeline, lags: int) -> Array:
    """Row numbers by unit and time, with gaps (-1) that keep rows as far apart as they are.

    Beyond `lags`, distances do not matter. The rows without a unit come last.
    """
    steps = timeline.steps(lags + 1)
    if lags and (steps > 1).all() and not timeline.starts.all():
        raise ValueError(
            f"no two rows are in consecutive periods of {timeline.time!r}: number the periods in "
            "steps of 1, or use dates"
        )
    _check_span(timeline, steps.sum())
    places = steps.cumsum() - steps[:1]
    sources = np.full(places[-1] + 1 if len(places) else 0, -1)
    sources[places] = timeline.order
    return np.concat([sources, np.flatnonzero(timeline.units < 0)])


def roll(
    arguments: dict[str, Argument],
    timeline: Timeline,
    by_period: bool,
    window: int | None,
    **options: Any,
) -> Fit:
    """One fit per row, in the rows' order. A row without a unit is in no window."""
    groups, rows, starts = timeline.units, timeline.order, timeline.starts
    # No window spans a longer gap, and an expanding one does not notice any.
    totals = np.where(starts, 0, timeline.steps(window or 1, by_period)).cumsum()
    owners, positions = groups[rows], totals - np.maximum.accumulate(np.where(starts, totals, 0))
    lengths = np.zeros(groups.max(initial=-1) + 1, np.int64)
    np.maximum.at(lengths, owners, positions + 1)
    _check_span(timeline, lengths.sum())

    def fit_series(sources: Array) -> Fit:
        return rolling(window=window, nan_policy="omit", **gathered(arguments, sources), **options)

    # Series of similar lengths go together, so that none is padded to more than twice its own.
    blank = fit_series(np.full((1, 1), -1))
    parts, places, used = [blank[0]._tree], np.zeros(len(groups), np.intp), 1
    classes = np.ceil(np.log2(np.maximum(lengths, 1))).astype(int)
    for size in np.unique(classes[owners]):
        members = classes == size
        own = members[owners]
        series = (members.cumsum() - 1)[owners[own]]
        sources = np.full((np.count_nonzero(members), lengths[members].max()), -1)
        sources[series, positions[own]] = rows[own]
        parts.append(fit_series(sources)[series, positions[own]]._tree)
        places[rows[own]] = used + np.arange(len(series))
        used += len(series)
    return Fit(
        tree_map(lambda *arrays: np.concatenate(arrays).take(places, 0), *parts), blank._labels
    )
