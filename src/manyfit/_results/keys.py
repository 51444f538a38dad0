"""Which fit is which: the keys and places that fits had before any indexing."""

import dataclasses
import functools
import warnings
from typing import Any

import numpy as np

from manyfit._backends import backend_of
from manyfit._extras import require
from manyfit._tree import Array, Shape


@dataclasses.dataclass(frozen=True, eq=False)
class Keys:
    """It compares by identity, as static data of a pytree must."""

    shape: Shape
    #: For each axis of that batch, a narwhals table with a row for each entry, or None.
    frames: tuple[Any, ...]
    #: Whether the user asked for one column rather than a list of them.
    single: bool = False
    #: The column, or the axis, along which the fits are windows in time.
    time: str | int | None = None
    #: The indices since. They are followed only when needed, so indexing stays cheap.
    steps: tuple[tuple[Any, ...], ...] = ()

    @classmethod
    def numbered(cls, shape: Shape) -> "Keys":
        return cls(shape, (None,) * len(shape))

    @property
    def labelled(self) -> bool:
        return any(frame is not None for frame in self.frames)

    def indexed(self, parts: list[Any]) -> "Keys":
        return dataclasses.replace(self, steps=(*self.steps, tuple(parts)))

    @functools.cached_property
    def places(self) -> list[Array]:
        """For each original axis, where every fit was along it."""
        places = [np.broadcast_to(at, self.shape) for at in np.indices(self.shape, sparse=True)]
        for parts in self.steps:
            index = tuple(backend_of(p).to_host(p) if hasattr(p, "dtype") else p for p in parts)
            places = [np.asarray(at[index]) for at in places]
        return places

    def columns(self, places: list[Array]) -> dict[str, Any]:
        """The keys at those places, or the places themselves along an axis without keys."""
        import narwhals as nw

        found: dict[str, Any] = {}
        for axis, (frame, at) in enumerate(zip(self.frames, places, strict=True)):
            if frame is None:
                found["fit" if len(places) == 1 else f"fit_{axis}"] = at
            else:
                rows = nw.maybe_reset_index(frame[at])
                found |= {
                    name + "_" * (name in found): rows.get_column(name) for name in rows.columns
                }
        return found

    @functools.cached_property
    def _grid(self) -> list[Array]:
        """`places`, with only the first entry of the axes that the keys do not vary along."""
        keyed = [
            at for at, frame in zip(self.places, self.frames, strict=True) if frame is not None
        ]
        ndim = keyed[0].ndim
        varies = [ndim == 1 or any(np.diff(at, axis=i).any() for at in keyed) for i in range(ndim)]
        return [at[(*(slice(None if v else 1) for v in varies), ...)] for at in self.places]

    @functools.cached_property
    def frame(self) -> Any:
        import narwhals as nw

        columns = self.columns([at.ravel() for at in self._grid])
        keys = {name: column for name, column in columns.items() if isinstance(column, nw.Series)}
        return nw.from_dict(keys, backend=nw.get_native_namespace(next(iter(keys.values()))))

    @functools.cached_property
    def _numbers(self) -> Any:
        pd, frame = require("pandas", "tables"), self.frame
        columns = [frame.get_column(name).to_numpy() for name in frame.columns]
        index = pd.Index(columns[0]) if len(columns) == 1 else pd.MultiIndex.from_arrays(columns)
        return pd.Series(np.arange(len(index)), index)

    def index_of(self, key: Any) -> tuple[Any, ...]:
        """What picks the fits that pandas' `loc` would."""
        # pandas warns that keys which are not sorted are slow to search.
        with warnings.catch_warnings(action="ignore"):
            numbers, shape = np.asarray(self._numbers.loc[key]), self._grid[0].shape
        places = np.unravel_index(numbers, shape) if shape else ()
        sizes = zip(shape, self.places[0].shape, strict=True)
        return tuple(
            at if own == whole else slice(None)
            for at, (own, whole) in zip(places, sizes, strict=True)
        )


class Loc:
    """Picks fits by their keys."""

    def __init__(self, result: Any, keys: Keys) -> None:
        self._result, self._keys = result, keys

    def __getitem__(self, key: Any) -> Any:
        return self._result[self._keys.index_of(key)]
