"""Labels on the arguments' axes. They have to pair up, and may put the rows in order."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from manyfit._inputs.arrays import Argument, Axis
from manyfit._inputs.shapes import Place

# An argument and where its rows are, or None if it has batch axes only.
Placed = tuple[Argument, Place | None]
_ROWS = "rows"
_TIMES = ("date", "datetime", "datetime64", "period", "timedelta", "timedelta64")


def _roles(item: Argument, place: Place | None) -> dict[Hashable, Axis]:
    """The axes that pair up with other arguments': the rows, and batch axes from the end."""
    if not item.axes:
        return {}
    numbers = tuple(range(len(item.axes)))
    batch = numbers if place is None else place.batch(numbers)
    roles: dict[Hashable, Axis] = {
        i - len(batch): item.axes[at] for i, at in enumerate(batch) if item.shape[at] > 1
    }
    return roles if place is None else roles | {_ROWS: item.axes[place.rows(numbers)]}


def same_labels(a: Any, b: Any) -> bool:
    both_indexes = hasattr(a, "equals") and hasattr(b, "equals")
    return a.equals(b) if both_indexes else list(a) == list(b)


def check_pairs(items: Sequence[Placed]) -> None:
    """Arrays pair up by position, so their labels must agree with that."""
    seen: list[tuple[str, Hashable, Axis]] = []
    for item, place in items:
        for role, axis in _roles(item, place).items():
            for first, its_role, its in seen:
                named = None not in (axis.name, its.name)
                if named and (axis.name == its.name) != (role == its_role):
                    raise ValueError(
                        f"the dimensions of {item.name} and {first} do not pair up by position "
                        f"({axis.name!r} and {its.name!r}): call manyfit.xarray, which matches "
                        "them by name"
                    )
                labelled = role == its_role and axis.labels is not None and its.labels is not None
                if labelled and not same_labels(axis.labels, its.labels):
                    raise ValueError(
                        f"the index of {item.name} differs from that of {first}, so their "
                        f"{_ROWS if role == _ROWS else 'fits'} do not pair up: align them, as with "
                        "reindex_like, or pass to_numpy() to pair them by position"
                    )
            # Comparing with one argument that has both a name and labels is enough.
            if not any(
                r == role and a.name == axis.name and a.labels is not None for _, r, a in seen
            ):
                seen.append((item.name, role, axis))


def unsorted_times(items: Sequence[Placed]) -> Any:
    """The labels of the rows, if they are times and do not increase. Otherwise None."""
    for item, place in items:
        name, labels = _roles(item, place).get(_ROWS, Axis())
        if not hasattr(labels, "inferred_type"):
            continue
        dated = labels.inferred_type in _TIMES or hasattr(labels, "calendar")
        if dated or (name == "time" and np.dtype(labels.dtype).kind in "iuf"):
            return None if labels.is_monotonic_increasing else labels
    return None
