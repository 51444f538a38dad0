"""A result that has not been computed yet."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from manyfit._backends import backend_of
from manyfit._backends.threads import thread_limit
from manyfit._dask.grid import boxed
from manyfit._results.base import Result
from manyfit._results.diagnostics import PER_ROW
from manyfit._tree import Array, Shape, tree_map


def _read(box: Array, function: Callable[[Any], Any], rebox: bool) -> Array:
    with thread_limit(1):
        value = function(box.item())
    return boxed(value, box.ndim) if rebox else backend_of(value).xp.asarray(value)


def _item(function: Callable[[Any], Any], place: int, result: Result) -> Array:
    return function(result)[place]


def _joined(results: Array, axes: Sequence[int], part: Callable[[Any], Any]) -> Any:
    """One tree from a grid of results, whose axes are these `axes` of its arrays."""
    if not axes:
        return part(results.item().broadcast()._tree)
    parts = [_joined(results[i, ...], axes[1:], part) for i in range(len(results))]
    return tree_map(lambda *arrays: backend_of(*arrays).xp.concat(arrays, axis=axes[0]), *parts)


class LazyResult:
    """The result of a call on Dask arrays.

    It has the attributes and methods of the result in memory, which here give Dask arrays. Compute
    several together with `dask.compute`, or `persist` first, so that the data is read only once.
    Indexing, `summary` and `to_frame` compute the whole result.
    """

    def __init__(
        self,
        parts: Any,
        chunks: list[Shape],
        sample: Result,
        time_axis: int | None,
        rows: Any = None,
    ) -> None:
        """`rows` has the values for each row, if those are in more pieces than the `parts`."""
        self._parts, self._chunks, self._sample, self._time_axis = parts, chunks, sample, time_axis
        self._rows = rows

    def _axes(self, rows_at: int | None) -> list[int]:
        """The parts' axes in a value whose rows are at `rows_at`, from the end."""
        *axes, rows = range(len(self._chunks))
        if rows_at is not None:
            axes.insert(len(axes) + 1 + rows_at, rows)
        return axes

    @property
    def shape(self) -> Shape:
        """The batch shape."""
        return tuple(sum(self._chunks[axis]) for axis in self._axes(self._time_axis))

    def persist(self, **options: Any) -> "LazyResult":
        """Start computing, and keep the fits in the workers' memory."""
        import dask

        parts, rows = dask.persist(self._parts, self._rows, **options)
        return LazyResult(parts, self._chunks, self._sample, self._time_axis, rows)

    def compute(self, **options: Any) -> Any:
        """The result in memory. `options` go to Dask."""
        import dask

        (results, rows), order = (
            dask.compute(self._parts, self._rows, **options),
            self._axes(self._time_axis),
        )
        axes = [order.index(axis) for axis in sorted(order)]
        tree = _joined(results, axes, lambda own: own)
        if rows is not None:
            rows = _joined(rows, [*axes, -1], lambda own: own.influence.rows)
            tree = tree._replace(influence=tree.influence._replace(rows=rows))
        return type(self._sample)(tree, self._sample._labels)

    def _map(self, function: Callable[[Any], Any], rows_at: int | None) -> Any:
        import dask.array as da

        value, own = function(self._sample), tuple(range(len(self._chunks)))
        if value is None:
            return None
        if isinstance(value, tuple):
            ends = (functools.partial(_item, function, i) for i in range(len(value)))
            return tuple(self._map(end, rows_at) for end in ends)
        axes = self._axes(rows_at)
        parts = self._parts if rows_at is None or self._rows is None else self._rows
        if rows_at == self._time_axis and value.shape[: len(axes)] != self._sample.shape:
            raise ValueError(
                "arguments with batch axes need the result in memory: compute() it first"
            )
        read = functools.partial(_read, function=function, rebox=isinstance(value, Result))
        if isinstance(value, Result):
            parts = parts.map_blocks(read, meta=parts._meta)
            return LazyResult(parts, self._chunks, value, self._time_axis)
        meta = backend_of(value).xp.empty((0,) * value.ndim, dtype=value.dtype)
        core = {len(own) + i: size for i, size in enumerate(value.shape[len(axes) :])}
        return da.blockwise(
            read, (*axes, *core), parts, own,
            new_axes=core, adjust_chunks={axis: self._chunks[axis] for axis in axes},
            concatenate=True, meta=meta, token="manyfit-read",
        )  # fmt: skip

    def _call(self, name: str, *arguments: Any, axis: int = -1, **options: Any) -> Any:
        if name.startswith("predict") and np.ndim(arguments[0]) > 2 - hasattr(
            self._sample, "slope"
        ):
            raise ValueError(
                "new rows with batch axes need the result in memory: compute() it first"
            )
        if options.get("groups") is not None:
            raise ValueError("groups needs the result in memory: compute() it first")
        value = self._map(operator.methodcaller(name, *arguments, **options), self._time_axis)
        return value if axis == -1 else tree_map(lambda array: np.moveaxis(array, -1, axis), value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("loc", "moderated"):
            raise AttributeError(f"{name} needs the result in memory: compute() it first")
        if name in ("names", "keys"):
            return getattr(self._sample, name)
        if name in ("summary", "to_frame", "broadcast"):
            return lambda *arguments: getattr(self.compute(), name)(*arguments)
        if callable(getattr(type(self._sample), name)):
            return functools.partial(self._call, name)
        rows_at = self._sample._labels.axis if name in PER_ROW else self._time_axis
        return self._map(operator.attrgetter(name), rows_at)

    def __getitem__(self, index: Any) -> Any:
        return self.compute()[index]

    def __iter__(self) -> Any:
        return iter(self.compute())

    def __repr__(self) -> str:
        return f"<LazyResult: {type(self._sample).__name__} of shape {self.shape}>"
