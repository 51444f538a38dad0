"""Products of the rows' scores, with a fit in each lane. `_models.scores` has the reference."""

import math
from typing import Any

import numpy as np
from numba import types

from manyfit._backends import Backend
from manyfit._data import Data, Model, Origins
from manyfit._kernels.on_numba import memory
from manyfit._kernels.on_numba.compiling import kernel, planes
from manyfit._kernels.on_numba.lanes import Lanes, add_product, magnitude, root, where
from manyfit._kernels.on_numba.memory import SIZE, at_address, read, run, write, zero
from manyfit._kernels.on_numba.sources import is_readable
from manyfit._kernels.on_numba.tiles import FITS, READ, ROWS, TILE, VALUES, N, Tiles
from manyfit._tree import Array

# What pairs up: a row with itself, after dividing by √(1 - h) or 1 - h; rows within some lags;
# rows of one cluster; or each residual with the one before.
OWN, ROOT, WHOLE, LAGGED, CLUSTERED, NEIGHBOURS = range(6)
KINDS = {"HC2": ROOT, "HC3": WHOLE, "HAC": LAGGED, "cluster": CLUSTERED, "AR1": NEIGHBOURS}
# All of a fit's scores are kept, and should stay in the cache.
MOST_SCORES = 2**14


@kernel
def _scores(kind: Lanes) -> Any:
    width = kind.width

    def loop(
        address: int, space: int, way: int, size: int, codes: Array, given: Array, found: Array
    ) -> None:
        """`given` has a row for each of Z and the residual, and then the origins.

        `found` gets the matrix, the squares, and the largest h or the number of clusters.
        """
        plan, nothing, k = at_address(types.int64, address), zero(kind), given.shape[1] - 2
        n, values, tile = plan[N], plan[VALUES], at_address(kind, plan[TILE])
        ones, length = k + 1 - values, 2 * n + size + ROWS
        z, h = at_address(kind, space), at_address(kind, space + (k + 1) * ROWS * SIZE)
        s = at_address(kind, space + (k + 2) * ROWS * SIZE)
        for first in range(0, plan[FITS], width):
            tally = squares = lagged = pairs = before = kept = nothing
            for i in range((2 * k + 1) * size if way == CLUSTERED else 0):
                s[i // size * length + i % size] = nothing
            for start in range(0, n, ROWS):
                run(plan[READ], (address, first, start))
                rows = min(ROWS, n - start)
                for j in range(values):
                    origin = read(kind, given, k + 1, ones + j, first)
                    for at in range((1 + j) * ROWS, (1 + j) * ROWS + rows):
                        tile[at] = where(tile[at % ROWS] != 0, tile[at] - origin, 0)
                for j in range(k if way == NEIGHBOURS else 0, k + 1):
                    level = read(kind, given, j, 0, first) * ones
                    for row in range(rows):
                        z[j * ROWS + row] = level
                    for i in range(ones, j + 1):
                        factor = read(kind, given, j, i, first)
                        for row in range(rows):
                            z[j * ROWS + row] = add_product(
                                z[j * ROWS + row], tile[(1 + i - ones) * ROWS + row], factor
                            )
                for row in range(rows):
                    weight, residual, leverage = magnitude(tile[row]), z[k * ROWS + row], nothing
                    if way == NEIGHBOURS:
                        error, here = residual * root(weight), where(weight != 0, nothing + 1, 0)
                        squares, lagged = squares + error * error, lagged + error * before
                        tally, pairs, before, kept = tally + here, pairs + here * kept, error, here
                        continue
                    for j in range(k if way in (ROOT, WHOLE) else 0):
                        leverage = add_product(leverage, z[j * ROWS + row], z[j * ROWS + row])
                    h[row] = residual * weight
                    if way in (ROOT, WHOLE):
                        leverage = leverage * weight
                        tally, rest = (
                            where(leverage > tally, leverage, tally),
                            nothing + 1 - leverage,
                        )
                        h[row] = h[row] / (root(rest) if way == ROOT else rest)
                    elif way == CLUSTERED:
                        at = 2 * k * length + codes[start + row]
                        s[at] = where(weight != 0, s[at] + 1, s[at])
                for j in range(0 if way == NEIGHBOURS else k):
                    for row in range(rows):
                        score = z[j * ROWS + row] * h[row]
                        if way == CLUSTERED:
                            at = j * length + codes[start + row]
                            s[at], s[at + k * length] = (
                                s[at] + score,
                                s[at + k * length] + score * score,
                            )
                        else:
                            s[j * length + start + row] = score

            count, right = size if way == CLUSTERED else n, k * length if way == LAGGED else 0
            for g in range(size if way == CLUSTERED else 0):
                tally = where(s[2 * k * length + g] != 0, tally + 1, tally)
            for j in range(k if way in (LAGGED, CLUSTERED) else 0):
                own, flat, sloped, at = nothing, nothing, nothing, j * length
                for t in range(count):
                    if way == CLUSTERED:
                        own = add_product(own, s[at + k * length + t], s[2 * k * length + t])
                        continue
                    # Bartlett's weights by running sums, restarted to keep errors small.
                    if t % (size + 1 + ROWS) == 0:
                        flat = sloped = nothing
                        for lag in range(1, min(size + 1, t) + 1):
                            flat, sloped = (
                                flat + s[at + t - lag],
                                sloped + s[at + t - lag] * (size + 2 - lag),
                            )
                    sloped = sloped + s[at + t] * (size + 1) - flat
                    flat = flat + s[at + t] - (s[at + t - size - 1] if t > size else nothing)
                    s[at + right + t] = sloped * (2 / (size + 1)) - s[at + t]
                    own = add_product(own, s[at + t], s[at + t])
                write(own, found, k, j, first)
            for a in range(0 if way == NEIGHBOURS else k):
                for b in range(0 if way == LAGGED else a, k):
                    total = nothing
                    for start in range(0, count, ROWS):
                        even = odd = nothing
                        at, other, stop = a * length, right + b * length, min(start + ROWS, count)
                        for t in range(start, stop - 1, 2):
                            even = add_product(even, s[at + t], s[other + t])
                            odd = add_product(odd, s[at + t + 1], s[other + t + 1])
                        if (stop - start) % 2:
                            even = add_product(even, s[at + stop - 1], s[other + stop - 1])
                        total = total + (even + odd)
                    write(total, found, a, b, first)
                    if way != LAGGED:
                        write(total, found, b, a, first)
            for i, value in enumerate((tally, squares, lagged, pairs)):
                write(value, found, k + 1, i, first)

    codes = types.Array(types.int64, 1, "A", readonly=True)
    return loop, (*[types.int64] * 4, codes, planes(kind, readonly=True), planes(kind))


def score_products(
    backend: Backend,
    model: Model,
    data: Data,
    covariance: Any,
    origins: Origins,
    matrix: Array,
    codes: Array,
) -> tuple[Array, Array, Array] | None:
    """The matrix (..., k, k), the squares (..., k), and four more sums (..., 4) as in `_scores`."""
    kind, batch, k, way = (
        memory.lanes_of(model.dtype),
        data.batch,
        model.k,
        KINDS.get(covariance[0], OWN),
    )
    shared = codes is None or codes.size == data.n
    if (
        not shared
        or math.prod(batch) < kind.width
        or k * (data.n + covariance[1]) > MOST_SCORES
        or not is_readable(model, data)
    ):
        return None
    given = np.zeros((*batch, k + 2, k + 1), model.dtype)
    given[..., :-1, :] = matrix
    if origins.y is not None:
        given[..., -1, 1:-1], given[..., -1, -1] = origins.x, origins.y
    tiles, size = Tiles(model, data, None, np.zeros(1, int), data.n), covariance[1]
    found = memory.new_planes(kind, k + 2, max(k, 4), tiles.fits)
    space = memory.workspace((k + 2) * ROWS + (2 * k + 1) * (2 * data.n + size + ROWS))
    codes = np.zeros(1, np.int64) if codes is None else codes.ravel().astype(np.int64)
    _scores(kind)(
        tiles.address, space.ctypes.data, way, size, codes, memory.to_planes(given, batch), found
    )
    found = memory.from_planes(found, batch)
    return found[..., :k, :k], found[..., k, :k], found[..., k + 1, :4]
