"""`_linalg.cholesky.solve_normal` with a fit in each lane, and y as one more column."""

import math
from typing import Any

import numpy as np
from numba import types

from manyfit._backends import Backend
from manyfit._data import Number
from manyfit._kernels.on_numba import memory
from manyfit._kernels.on_numba.compiling import kernel, planes
from manyfit._kernels.on_numba.dense import MOST_COLUMNS
from manyfit._kernels.on_numba.lanes import Lanes, add_product, root, rounded, where
from manyfit._kernels.on_numba.memory import at_address, read, write, zero
from manyfit._linalg.cholesky import Factor
from manyfit._tree import Array, leaves


@kernel
def _solve(kind: Lanes) -> Any:
    plain, width, size = kind.plain, kind.width, kind.parts * memory.SIZE

    def solve(
        space: int, xx: Array, xy: Array, yy: Array, floors: Array, found: Array, b: Array
    ) -> None:
        """Below the basis, `found` gets the effects, which columns are live, and three sums."""
        k, m, bounded, one = xx.shape[1], xx.shape[1] + 1, floors.shape[2] > 0, zero(plain) + 1
        work, squares = at_address(kind, space), at_address(plain, space + m * m * size)
        for first in range(0, xx.shape[3], width):
            for j in range(k):
                for i in range(j, k):
                    work[j * m + i] = read(kind, xx, i, j, first)
                work[j * m + k], squares[j] = read(kind, xy, 0, j, first), rounded(work[j * m + j])
            work[k * m + k] = read(kind, yy, 0, 0, first)
            loss, terms = zero(plain), rounded(work[k * m + k])

            for j in range(k):
                column, pivot = j * m, work[j * m + j]
                live, length, own = one == 1, rounded(pivot), squares[j]
                if bounded:
                    least = read(plain, floors, 0, j, first)
                    for i in range(j):
                        u = rounded(work[column + i])
                        least = add_product(least, u * read(plain, floors, 0, i, first), u)
                    live = length > least
                    length = where(live, length, where(least == 0, 1, least))
                    write(where(live, one, 0), found, k + 1, j, first)
                scale = one / root(length)
                own = own * scale * scale
                for i in range(k):
                    entry = (
                        rounded(work[column + i]) * scale
                        if i < j
                        else scale
                        if i == j
                        else zero(plain)
                    )
                    own = add_product(own, entry * squares[i], entry) if i < j else own
                    write(entry, found, i, j, first)
                loss = where((own > loss) | (own != own), own, loss)
                write(where(live, rounded(work[column + k]) * scale, 0), found, k, j, first)

                for later in range(j + 1, m):
                    ratio, target = where(live, work[column + later] / pivot, 0), later * m
                    for i in range(j):
                        work[target + i] = work[target + i] - work[column + i] * ratio
                    work[target + j] = zero(kind) - ratio
                    for i in range(later, m):
                        work[target + i] = work[target + i] - work[column + i] * ratio

            for i in range(k):
                write(zero(kind) - work[k * m + i], b, 0, i, first)
                terms = add_product(
                    terms, rounded(work[k * m + i]) * squares[i], rounded(work[k * m + i])
                )
            write(rounded(work[k * m + k]), found, k + 2, 0, first)
            write(loss, found, k + 3, 0, first)
            write(terms, found, k + 4, 0, first)

    return solve, (types.int64, *[planes(kind, readonly=True)] * 4, *[planes(kind)] * 2)


def solve_normal(
    backend: Backend, xx: Number, xy: Number, yy: Number, floor: Array | None
) -> Factor | None:
    k, batch, kind = xx.shape[-1], xx.shape[:-2], memory.lanes_of(xx.dtype, len(leaves(xx)))
    fits, shared = math.prod(batch), np.broadcast_shapes(batch, xy.shape[:-1], yy.shape) != batch
    if shared or k > MOST_COLUMNS[kind.parts] or fits < (kind.width if floor is None else 1):
        return None
    inputs = [memory.to_planes(values, batch) for values in (xx, xy, yy)]
    floors = inputs[2][:1, :, :0] if floor is None else memory.to_planes(floor, batch)
    found, b = memory.new_planes(kind.plain, k + 5, k, fits), memory.new_planes(kind, 1, k, fits)
    space = memory.workspace(kind.parts * (k + 1) ** 2 + k)
    _solve(kind)(space.ctypes.data, *inputs, floors, found, b)
    found = memory.from_planes(found, batch)
    live = None if floor is None else found[..., k + 1, :] > 0
    sums = (found[..., k + i, 0] for i in (2, 3, 4))
    return Factor(
        found[..., :k, :], live, found[..., k, :], memory.from_planes(b[:, 0], batch), *sums
    )
