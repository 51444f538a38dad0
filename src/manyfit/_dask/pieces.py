"""A call's Dask arrays as a grid of pieces, each with all arguments for some fits and rows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend, backend_of
from manyfit._dask import grid
from manyfit._dask.grid import Grid, boxed
from manyfit._data import Data, Operand
from manyfit._extras import require
from manyfit._inputs.arrays import is_lazy, on_backend, unmasked
from manyfit._models.second_pass import Piece
from manyfit._tree import Array, DType, Shape, leaves, tree_map

# Thin chunks are joined until their rows take this many times the memory of their sums.
LEAST_ROWS, AMPLE_ROWS = 2, 16


def _joined_operands(backend: Backend, parts: Sequence[Operand], axis: int) -> Operand:
    """Some may have masks or low parts where others have none."""
    xp = backend.xp

    def join(field: int, dtype: DType) -> Array | None:
        arrays = [part[field] for part in parts]
        if all(array is None for array in arrays):
            return None
        arrays = [
            xp.zeros_like(part.values, dtype=dtype) if array is None else array
            for part, array in zip(parts, arrays, strict=True)
        ]
        # Each array's values then stay together in memory.
        return xp.moveaxis(xp.concat([xp.moveaxis(array, axis, 0) for array in arrays]), 0, axis)

    return parts[0] if len(parts) == 1 else Operand(join(0, None), join(1, None), join(2, xp.bool))


def joined(backend: Backend, *pieces: Piece) -> Piece:
    """The rows of several, one after another."""
    each = zip(*(piece.data.operands for piece in pieces), strict=True)
    operands, first = (
        [_joined_operands(backend, parts, -2) for parts in each],
        len(pieces[0].data.x),
    )
    codes = tree_map(lambda *arrays: backend.xp.concat(arrays, axis=-2), *(p[1:] for p in pieces))
    return Piece(Data(tuple(operands[:first]), *operands[first:]), *codes)


def piece_of(skeleton: Piece, dtype: DType, *chunks: Any) -> Array:
    """`skeleton` has each array's position in its place. An array is a list of its columns."""
    backend = backend_of(*(part for chunk in chunks for part in chunk))

    def read(place: int) -> Operand:
        parts = [unmasked(a) if isinstance(a, np.ndarray) else Operand(a) for a in chunks[place]]
        return _joined_operands(backend, [on_backend(backend, p, dtype) for p in parts], -1)

    def operand(own: Operand) -> Operand:
        found, (_, low, missing) = read(own.values), tree_map(lambda place: read(place).values, own)
        return Operand(
            found.values,
            found.low if low is None else low,
            found.missing if missing is None else missing,
        )

    def codes(place: int) -> Array:
        (values,) = chunks[place]
        values = (
            np.ma.filled(values.astype(np.intp), -1) if isinstance(values, np.ndarray) else values
        )
        return la.asarray(backend, values, backend.default_int)

    with backend.on_device():
        operands, first = list(map(operand, skeleton.data.operands)), len(skeleton.data.x)
        piece = Piece(
            Data(tuple(operands[:first]), *operands[first:]), *tree_map(codes, skeleton[1:])
        )
    return boxed(piece, chunks[0][0].ndim - 1)


def _runs(sizes: Shape, least: float) -> list[list[int]]:
    """Consecutive sizes in runs that each come to at least `least`, if all of them do."""
    runs: list[list[int]] = [[]]
    total = 0
    for size in sizes:
        if total >= least:
            runs.append([])
            total = 0
        runs[-1].append(size)
        total += size
    if total < least and len(runs) > 1:
        rest = runs.pop()
        runs[-1] += rest
    return runs


def _joined_boxes(boxes: Array) -> Array:
    return boxed(grid.on_worker(joined, *boxes.flat), boxes.ndim)


def pieces_of(whole: Piece, dtype: DType, fewest: float, summary: int) -> tuple[Grid, list[Shape]]:
    """With the chunks of the batch and of the rows.

    A piece has at least the `fewest` rows. Its sums take `summary` values for each fit.
    """
    dask, da, ndim = require("dask", "dask"), require("dask.array", "dask"), whole.data.ndim
    arrays, axes, arguments = leaves(whole), tuple(range(ndim + 1)), list[Any]()
    for i, array in enumerate(arrays):
        array = array if is_lazy(array) else da.from_array(array, chunks=-1, asarray=False)
        arguments += [array, (*axes, ndim + 1 + i)]
    chunks, arguments[::2] = da.core.unify_chunks(*arguments, warn=False)
    places = iter(range(len(arrays)))
    skeleton = tree_map(lambda _: next(places), whole)
    pieces = da.blockwise(
        functools.partial(piece_of, skeleton, dtype), axes, *arguments, align_arrays=False,
        adjust_chunks=dict.fromkeys(axes, 1), meta=grid.meta(ndim + 1), token="manyfit-piece",
    )  # fmt: skip

    *batch, sizes = (chunks[axis] for axis in axes)
    row = sum(math.prod(a.chunksize[:-2]) * a.shape[-1] * a.itemsize for a in arguments[::2])
    even = 8 * summary * math.prod(map(max, batch)) / max(row, 1)
    allowed = dask.utils.parse_bytes(dask.config.get("array.chunk-size")) / max(row, 1)
    runs = _runs(sizes, max(fewest, 1, min(AMPLE_ROWS * even, max(allowed, LEAST_ROWS * even))))
    if len(runs) < len(sizes):
        pieces = pieces.rechunk({ndim: tuple(map(len, runs))}, method="tasks")
        pieces = pieces.map_blocks(
            _joined_boxes, chunks=(1,) * (ndim + 1), meta=grid.meta(ndim + 1)
        )
    return pieces, [*batch, tuple(map(sum, runs))]


def _tail(count: int, backend: Backend, piece: Piece) -> Piece:
    return tree_map(la.copy, piece.cut(backend, piece.data.n - count, piece.data.n))


def _led(backend: Backend, piece: Piece, tail: Piece | None) -> tuple[Piece, int]:
    return (piece, 0) if tail is None else (joined(backend, tail, piece), tail.data.n)


def overlapping(pieces: Grid, count: int) -> Grid:
    """Each piece after the last `count` rows of the one before, and how many it got."""
    if not count:
        return grid.each(functools.partial(_led, tail=None), pieces)
    return grid.each(_led, pieces, grid.before(grid.each(functools.partial(_tail, count), pieces)))
