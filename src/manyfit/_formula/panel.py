"""Windows over the rows of a table, within groups and over periods."""

from typing import Any

import numpy as np

from manyfit._data import Operand
from manyfit._entry.layouts import rolling
from manyfit._inputs.arrays import Argument
from manyfit._inputs.tables import column, numbers
from manyfit._results.fit import Fit
from manyfit._tree import Array, tree_map

# Periods may outnumber the rows by this factor, or reach this many.
SPARSEST = 100
MOST_PERIODS = 5_000_000


def periods_of(frame: Any, on: Any) -> tuple[Array, Array | None]:
    """The integer periods, and which are null."""
    series = column(frame, on)
    if series.dtype.is_numeric():
        values, _, missing = numbers(series)
        if values.dtype.kind == "f":
            missing = np.isnan(values) if missing is None else missing | np.isnan(values)
            values = np.where(missing, 0, values)
        if values.dtype.kind != "f" or np.all((values == values.round()) & np.isfinite(values)):
            return values.astype(np.int64), missing
    raise TypeError(
        f"on={on!r} must be a column of integer periods, not {series.dtype}: number them, "
        "as with 12 * year + month"
    )


def _positions(groups: Array, periods: Array | None, window: int | None, on: Any) -> Array:
    """Each row's place in its group's series, for rows sorted by group and period."""
    starts = np.diff(groups, prepend=-1) != 0
    steps = np.ones(len(groups), np.int64)
    if periods is not None:
        steps = np.diff(periods, prepend=periods[:1])
        if np.any((steps == 0) & ~starts):
            repeated = periods[(steps == 0) & ~starts][0]
            raise ValueError(
                f"column {on!r} has the period {repeated} twice in one group: "
                "pass by=, or aggregate the rows"
            )
        # No window spans a longer gap, and an expanding one does not notice any.
        steps = np.minimum(steps, window or 1)
    totals = np.where(starts, 0, steps).cumsum()
    return totals - np.maximum.accumulate(np.where(starts, totals, 0))


def roll(
    arguments: dict[str, Argument],
    groups: Array,
    periods: Array | None,
    on: Any,
    window: int | None,
    **options: Any,
) -> Fit:
    """One fit per row, in the rows' order. A row with a negative group is in no window."""
    rows = np.flatnonzero(groups >= 0)
    keys = (groups[rows],) if periods is None else (periods[rows], groups[rows])
    rows = rows[np.lexsort(keys)]
    owners = groups[rows]
    positions = _positions(owners, None if periods is None else periods[rows], window, on)
    lengths = np.zeros(groups.max(initial=-1) + 1, np.int64)
    np.maximum.at(lengths, owners, positions + 1)
    if lengths.sum() > max(SPARSEST * len(rows), MOST_PERIODS):
        raise ValueError(
            f"column {on!r} spans {lengths.sum():,} periods for {len(rows):,} rows: "
            "use a coarser period"
        )

    def fit_series(sources: Array) -> Fit:
        """`sources` (series, length) are row numbers, or -1 for a gap."""

        def gathered(given: Argument) -> Argument:
            padded = tree_map(
                lambda a: a if len(a) else np.zeros((1, *a.shape[1:]), a.dtype), given.operand
            )
            values, low, missing = tree_map(lambda array: array[sources], padded)
            if given.name == "y":
                missing = sources < 0 if missing is None else missing | (sources < 0)
            return given._replace(operand=Operand(values, low, missing))

        given: dict[str, Any] = {name: gathered(value) for name, value in arguments.items()}
        return rolling(window=window, nan_policy="omit", **given, **options)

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
