"""Laying a table's rows out for fits that depend on their order."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from manyfit import _linalg as la
from manyfit._data import Operand
from manyfit._formula.timeline import Timeline
from manyfit._inputs.arrays import Argument
from manyfit._tree import Array, tree_map

# Periods may outnumber the rows by this factor, or reach this many.
SPARSEST = 100
MOST_PERIODS = 5_000_000


def check_span(timeline: Timeline, periods: int) -> None:
    rows = len(timeline.order)
    if periods > max(SPARSEST * rows, MOST_PERIODS):
        raise ValueError(
            f"with the gaps in {timeline.time or timeline.keys!r}, {rows:,} rows span {periods:,} "
            "periods: use a coarser period, a shorter window or fewer lags"
        )


def gathered(arguments: dict[str, Argument], sources: Array) -> dict[str, Any]:
    """The arguments' rows at `sources`, with a gap for -1."""

    def of(given: Argument) -> Argument:
        axis = -1 if given.name == "y" else 0
        operand = given.operand
        if not given.shape[axis]:
            operand = tree_map(lambda array: la.pad(array, 1, axis), operand)
        values, low, missing = tree_map(
            lambda array: array[..., sources] if axis else array[sources], operand
        )
        if given.name == "y" and (gaps := sources < 0).any():
            missing = np.broadcast_to(gaps, values.shape) if missing is None else missing | gaps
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
    check_span(timeline, steps.sum())
    places = steps.cumsum() - steps[:1]
    sources = np.full(places[-1] + 1 if len(places) else 0, -1)
    sources[places] = timeline.order
    return np.concat([sources, np.flatnonzero(timeline.units < 0)])


def size_classes(
    owners: Array, positions: Array, rows: Array
) -> Iterator[tuple[Array, Array, Any]]:
    """Series of similar lengths side by side, so that none is padded to more than twice its own.

    Yields their numbers, their `rows` at the `positions` with -1 between, and where those are.
    """
    lengths = np.zeros(owners.max(initial=-1) + 1, np.int64)
    np.maximum.at(lengths, owners, positions + 1)
    classes = np.where(lengths > 0, np.ceil(np.log2(np.maximum(lengths, 1))), -1)
    for size in np.unique(classes[classes >= 0]):
        members = classes == size
        own = members[owners]
        at = ((members.cumsum() - 1)[owners[own]], positions[own])
        sources = np.full((np.count_nonzero(members), lengths[members].max()), -1)
        sources[at] = rows[own]
        yield np.flatnonzero(members), sources, at
