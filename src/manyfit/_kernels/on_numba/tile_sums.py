"""The loops that sum over the tiles of a dense batch. `dense.py` calls them."""

import math
from typing import Any

import numpy as np
from numba import types

from manyfit._kernels.on_numba.compiling import kernel, planes
from manyfit._kernels.on_numba.lanes import (
    Lanes,
    add_product,
    anywhere,
    like,
    magnitude,
    root,
    split_exponent,
    where,
)
from manyfit._kernels.on_numba.memory import SIZE, at_address, read, registers, run, write, zero
from manyfit._kernels.on_numba.tiles import FITS, MASKS, OMIT, READ, ROWS, TILE, VALUES, WEIGHTED, N
from manyfit._tree import Array

# Products are summed for this many by this many columns at once, which fills 16 registers.
BLOCK = 3
INTEGER = types.int64


@kernel
def products(kind: Lanes) -> Any:
    plain, width, paired = kind.plain, kind.width, kind.parts == 2
    block, size = types.UniTuple(kind, BLOCK * BLOCK), kind.parts * SIZE
    subnormal = float(np.finfo(str(kind.scalar)).smallest_normal)

    def loop(
        address: int, space: int, ones: int, known: int, given: Array, gram: Array, found: Array
    ) -> None:
        """`given` has `known` origins and, for pairs, a factor for each column.

        `found` gets the other origins, and then the counts of rows and of negative weights, and
        the product of the weights as a fraction and an exponent.
        """
        plan, sums, nothing = at_address(INTEGER, address), registers(block), zero(plain)
        n, values, tile = plan[N], plan[VALUES], at_address(plain, plan[TILE])
        m, tiles, gaps = values + ones, -(-n // ROWS), plan[WEIGHTED] + plan[MASKS] + plan[OMIT]
        padded = -(-m // BLOCK) * BLOCK
        z, totals = at_address(kind, space), at_address(kind, space + padded * ROWS * size)
        origin = at_address(plain, space + padded * (ROWS + padded) * size)
        for first in range(0, plan[FITS], width):
            # The origin is the middle row, unless another is heavier.
            heaviest, start = nothing, 0
            for step in range(tiles if known < values else 0):
                start = (n // 2 // ROWS + step) % tiles * ROWS
                run(plan[READ], (address, first, start))
                for i in range(-1 if step == 0 else 0, min(ROWS, n - start)):
                    row = n // 2 % ROWS if i < 0 else i
                    heavier = tile[row] > heaviest
                    heaviest = where(heavier, tile[row], heaviest)
                    for j in range(known, values):
                        origin[j] = where(heavier, tile[(1 + j) * ROWS + row], origin[j])
                    if not (plan[WEIGHTED] or anywhere(heaviest == 0)):
                        break
                if not (plan[WEIGHTED] or anywhere(heaviest == 0)):
                    break
            for j in range(values):
                unusable = (origin[j] * 0 != 0) | (heaviest == 0)
                origin[j] = (
                    read(plain, given, 0, j, first) if j < known else where(unusable, 0, origin[j])
                )
                write(origin[j], found, 0, j, first)

            nobs, negative, fraction, exponent = nothing, nothing, nothing + 1, nothing
            for step in range(tiles):
                start = (start + ROWS) % (tiles * ROWS) if step else start
                if step or known == values:
                    run(plan[READ], (address, first, start))
                rows = min(ROWS, n - start)
                for row in range(rows if gaps else 0):
                    weight = tile[row]
                    nobs = where(weight != 0, nobs + 1, nobs)
                    if plan[WEIGHTED]:
                        negative = where(weight < 0, negative + 1, negative)
                        tile[row], tiny = root(magnitude(weight)), magnitude(weight) < subnormal
                        weight = where(tiny, where(weight == 0, 1, weight) * 2.0**64, weight)
                        more, power = split_exponent(weight)
                        fraction = fraction * more
                        exponent = exponent + where(tiny, power - 64, power)
                fraction, power = split_exponent(fraction)
                exponent = exponent + power

                for j in range(m):
                    factor = read(plain, given, 0, known + j, first) if paired else nothing + 1
                    for row in range(rows if j < ones else 0):
                        z[row] = like(zero(kind), tile[row] * factor)
                    for row in range(0 if j < ones else rows):
                        value = (
                            like(zero(kind), tile[(1 + j - ones) * ROWS + row]) - origin[j - ones]
                        )
                        value = (value * factor if paired else value) * tile[row]
                        z[j * ROWS + row] = where(tile[row] != 0, value, 0)
                for a in range(0, padded, BLOCK):
                    for b in range(a, padded, BLOCK):
                        for i in range(BLOCK * BLOCK):
                            sums[i] = zero(kind)
                        for row in range(rows):
                            for i in range(BLOCK * BLOCK):
                                left, right = (a + i // BLOCK) * ROWS, (b + i % BLOCK) * ROWS
                                sums[i] = add_product(sums[i], z[left + row], z[right + row])
                        for i in range(BLOCK * BLOCK):
                            entry = (a + i // BLOCK) * padded + b + i % BLOCK
                            totals[entry] = (totals[entry] if step else zero(kind)) + sums[i]

            for a in range(m):
                for b in range(m):
                    write(totals[min(a, b) * padded + max(a, b)], gram, a, b, first)
            write(nobs, found, 0, values, first)
            write(negative, found, 0, values + 1, first)
            write(fraction, found, 0, values + 2, first)
            write(exponent, found, 0, values + 3, first)

    return loop, (*[INTEGER] * 4, planes(kind, readonly=True), planes(kind), planes(kind))


@kernel
def shared_products(kind: Lanes, block: int) -> Any:
    width, the_sums = kind.width, types.UniTuple(kind, block)

    def loop(address: int, table: Array, k: int, shifts: bool, found: Array) -> None:
        """The first k columns of `table` meet y, and the rest the mask of retained rows.

        After those sums, `found` has yy, the origin and the count of rows.
        """
        plan, sums, size = at_address(INTEGER, address), registers(the_sums), table.shape[1]
        keep, y = at_address(kind, plan[TILE]), at_address(kind, plan[TILE] + ROWS * SIZE)
        n, tiles, gaps = plan[N], -(-plan[N] // ROWS), plan[OMIT] + plan[MASKS]
        for first in range(0, plan[FITS], width):
            origin, nobs, yy = read(kind, found, 0, size + 1, first), zero(kind), zero(kind)
            for step in range(tiles):
                start = (n // 2 // ROWS + step) % tiles * ROWS
                run(plan[READ], (address, first, start))
                rows = min(ROWS, n - start)
                # The origin is the first retained row from near the middle on.
                for row in range(rows - 1 if shifts and anywhere(nobs == 0) else -1, -1, -1):
                    origin = where(nobs == 0, where(keep[row] != 0, y[row], origin), origin)
                for row in range(rows if gaps else 0):
                    y[row], nobs = where(keep[row] != 0, y[row], origin), nobs + keep[row]
                nobs = nobs if gaps else nobs + rows

                for j in range(0, size, block):
                    values, shift = (y, origin) if j < k else (keep, zero(kind))
                    squares = zero(kind)
                    for i in range(block):
                        sums[i] = zero(kind)
                    for row in range(rows):
                        value, at = values[row] - shift, np.uint64(start + row)
                        squares = add_product(squares, value, value)
                        for i in range(block):
                            sums[i] = add_product(sums[i], value, table[at, np.uint64(j + i)])
                    for i in range(block):
                        total = read(kind, found, 0, j + i, first) + sums[i] if step else sums[i]
                        write(total, found, 0, j + i, first)
                    yy = yy + squares if j == 0 else yy
            write(yy, found, 0, size, first)
            write(origin, found, 0, size + 1, first)
            write(nobs, found, 0, size + 2, first)

    table = types.Array(kind.scalar, 2, "C")
    return loop, (INTEGER, table, INTEGER, types.boolean, planes(kind))


@kernel
def ranges(kind: Lanes) -> Any:
    width = kind.width

    def loop(address: int, found: Array) -> None:
        """`found` gets the three fields of `Ranges`, for the ones and then the values."""
        plan, lowest = at_address(INTEGER, address), zero(kind) - math.inf
        tile = at_address(kind, plan[TILE])
        for first in range(0, plan[FITS], width):
            for start in range(0, plan[N], ROWS):
                run(plan[READ], (address, first, start))
                rows = min(ROWS, plan[N] - start)
                for row in range(rows if plan[WEIGHTED] else 0):
                    tile[row] = root(magnitude(tile[row]))
                for j in range(plan[VALUES] + 1):
                    up = read(kind, found, 0, j, first) if start else lowest
                    down = read(kind, found, 1, j, first) if start else lowest
                    size = read(kind, found, 2, j, first) if start else lowest
                    for row in range(rows):
                        value = tile[j * ROWS + row] if j else zero(kind) + 1
                        value = where(tile[row] != 0, value, math.nan)
                        negated, weighted = zero(kind) - value, magnitude(value) * tile[row]
                        up = where(value > up, value, up)
                        down = where(negated > down, negated, down)
                        size = where(weighted > size, weighted, size)
                    write(up, found, 0, j, first)
                    write(down, found, 1, j, first)
                    write(size, found, 2, j, first)

    return loop, (INTEGER, planes(kind))


@kernel
def residual_squares(kind: Lanes) -> Any:
    width = kind.width

    def loop(address: int, given: Array, found: Array) -> None:
        """`given` has the origins of X and y, the slopes, the level at the origin, and the unit."""
        plan = at_address(INTEGER, address)
        p, tile = plan[VALUES] - 1, at_address(kind, plan[TILE])
        y = at_address(kind, plan[TILE] + (1 + p) * ROWS * SIZE)
        for first in range(0, plan[FITS], width):
            total, factor = zero(kind), (zero(kind) + 1) / read(kind, given, 0, 2 * p + 2, first)
            for start in range(0, plan[N], ROWS):
                run(plan[READ], (address, first, start))
                rows, part = min(ROWS, plan[N] - start), zero(kind)
                origin = read(kind, given, 0, p, first)
                level = read(kind, given, 0, 2 * p + 1, first)
                for row in range(rows):
                    y[row] = (y[row] - origin) - level
                for j in range(p):
                    origin = read(kind, given, 0, j, first)
                    slope = read(kind, given, 0, p + 1 + j, first)
                    for row in range(rows):
                        y[row] = add_product(y[row], origin - tile[(1 + j) * ROWS + row], slope)
                for row in range(rows):
                    residual = where(tile[row] != 0, y[row] * factor, 0)
                    part = add_product(part, residual * tile[row], residual)
                total = total + part
            write(total, found, 0, 0, first)

    return loop, (INTEGER, planes(kind, readonly=True), planes(kind))
