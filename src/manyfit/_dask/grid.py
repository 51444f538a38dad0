"""Dask arrays with one tree of arrays in each chunk. Their last axis runs over pieces of rows."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit._backends import Backend, backend_of
from manyfit._backends.threads import thread_limit
from manyfit._extras import require
from manyfit._kernels import for_size
from manyfit._tree import Array, leaves

# The number of sums that one task merges.
FAN_IN = 4
Grid = Any


def boxed(value: Any, ndim: int) -> Array:
    """An array of one object, which can be a chunk."""
    box = np.empty((1,) * ndim, object)
    box[(0,) * ndim] = value
    return box


def meta(ndim: int) -> Array:
    return np.empty((0,) * ndim, object)


def on_worker(function: Callable[..., Any], *trees: Any) -> Any:
    """`function(backend, *trees)`, where their arrays are."""
    arrays = [leaf for leaf in leaves(trees) if hasattr(leaf, "shape")]
    backend: Backend = backend_of(*arrays)
    if backend.on_host:
        backend = for_size(backend, 8 * sum(array.size for array in arrays))
    # Dask's workers already use the cores.
    with thread_limit(1), np.errstate(all="ignore"), backend.on_device():
        return function(backend, *trees)


def _applied(function: Callable[..., Any], *boxes: Array) -> Array:
    return boxed(on_worker(function, *(box.item() for box in boxes)), boxes[0].ndim)


def each(function: Callable[..., Any], *grids: Grid) -> Grid:
    """`function(backend, *trees)` for each chunk. Axes of one chunk broadcast."""
    da, ndim = require("dask.array", "dask"), grids[0].ndim
    arguments = [entry for grid in grids for entry in (grid, range(ndim))]
    call = functools.partial(_applied, function)
    return da.blockwise(
        call, range(ndim), *arguments, meta=meta(ndim), token="manyfit", align_arrays=False
    )


def _merged(merge: Callable[..., Any], boxes: Array, **_: Any) -> Array:
    return boxed(functools.reduce(functools.partial(on_worker, merge), boxes.flat), boxes.ndim)


def _same(boxes: Array, *_: Any, **__: Any) -> Array:
    return boxes


def merged(merge: Callable[..., Any], grid: Grid) -> Grid:
    """`merge(backend, first, second)` over the pieces, in a tree."""
    return require("dask.array", "dask").reduction(
        grid, _same, functools.partial(_merged, merge), axis=-1, keepdims=True, dtype=object,
        split_every=FAN_IN, meta=meta(grid.ndim), name="manyfit-merge",
    )  # fmt: skip


def listed(values: list[Any], ndim: int) -> Grid:
    """One for each piece."""
    boxes = np.concat([boxed(value, ndim) for value in values], axis=-1)
    return require("dask.array", "dask").from_array(boxes, 1, meta=meta(ndim))


def _with_earlier(merge: Callable[..., Any], first: Array, second: Array) -> Array:
    return second if first.item() is None else _applied(merge, first, second)


def before(grid: Grid, merge: Callable[..., Any] | None = None) -> Grid:
    """For each piece the one before it, or with `merge` all of those. The first gets None."""
    da = require("dask.array", "dask")
    if merge is not None:
        step = functools.partial(_with_earlier, merge)
        grid = da.reductions.cumreduction(_same, step, None, grid, -1, object)
    nothing = da.full((*grid.shape[:-1], 1), None, dtype=object, chunks=1)
    return da.concatenate([nothing, grid[..., :-1]], axis=-1)
