"""The primitives of `_layouts.products` for a dense batch, with a fit in each lane."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import (
    Counts,
    Data,
    Index,
    Model,
    Origins,
    Ranges,
    Scales,
    Sums,
    design_batch,
    has_gaps,
)
from manyfit._kernels.on_numba import memory
from manyfit._kernels.on_numba.compiling import kernel, planes
from manyfit._kernels.on_numba.lanes import (
    Lanes,
    add_product,
    anywhere,
    fraction_and_exponent,
    like,
    magnitude,
    root_of_magnitude,
    where,
)
from manyfit._kernels.on_numba.memory import at_address, read, registers, run, write, zero
from manyfit._kernels.on_numba.sources import is_readable
from manyfit._kernels.on_numba.tiles import (
    COLUMNS,
    FITS,
    MASKS,
    OMIT,
    RAW,
    ROWS,
    STAGE,
    VALUES,
    WEIGHTED,
    WEIGHTS,
    N,
    Tiles,
)
from manyfit._linalg import doubled
from manyfit._tree import Array, Shape

# Beyond this many columns in plain and in doubled precision, BLAS is faster.
MOST_COLUMNS = {1: 128, 2: 256}
# The same for the columns of a design that is shared, and their products.
MOST_SHARED_COLUMNS = 96
# A few long fits fill the lanes with runs of their rows, of at least and at most this many.
SHORTEST_RUN, LONGEST_RUN = 32, 4096
# Products are summed for 3 x 3 pairs of columns at once, or up to 12 of a shared design's.
BLOCK, SHARED_BLOCK = 3, 12
SIZE = memory.VECTOR_BYTES


@kernel
def _products(kind: Lanes) -> Any:
    plain, width, size = kind.plain, kind.width, kind.parts * SIZE
    block = types.UniTuple(kind, BLOCK * BLOCK)
    subnormal = float(np.finfo(str(kind.scalar)).smallest_normal)

    def products(
        address: int,
        space: int,
        ones: int,
        given: int,
        origins: Array,
        factors: Array,
        gram: Array,
        counts: Array,
    ) -> None:
        plan = at_address(types.int64, address)
        n, rows, values, m = plan[N], plan[ROWS], plan[VALUES], plan[VALUES] + ones
        raw, weights = at_address(plain, plan[RAW]), at_address(plain, plan[WEIGHTS])
        columns = at_address(types.int64, address + 8 * plan[COLUMNS])
        padded, tiles, gaps = (
            -(-m // BLOCK) * BLOCK,
            -(-n // rows),
            plan[WEIGHTED] + plan[MASKS] + plan[OMIT],
        )
        tile, totals = at_address(kind, space), at_address(kind, space + padded * rows * size)
        origin = at_address(plain, space + padded * (rows + padded) * size)
        sums, nothing = registers(block), zero(plain)
        for first in range(0, plan[FITS], width):
            # The origin is the middle row, unless another is heavier.
            heaviest, staged = nothing, -1
            for step in range(tiles if given < values else 0):
                staged = (n // 2 // rows + step) % tiles * rows
                count = min(rows, n - staged)
                run(plan[STAGE], (address, first, staged, count))
                for i in range(-1 if step == 0 else 0, count):
                    if i >= 0 and not (plan[WEIGHTED] or anywhere(heaviest == 0)):
                        break
                    row = n // 2 % rows if i < 0 else i
                    heavier = weights[row] > heaviest
                    heaviest = where(heavier, weights[row], heaviest)
                    for j in range(given, values):
                        origin[j] = where(
                            heavier, raw[columns[2 * j] + row * columns[2 * j + 1]], origin[j]
                        )
                if not (plan[WEIGHTED] or anywhere(heaviest == 0)):
                    break
            for j in range(values):
                if j < given:
                    origin[j] = read(plain, origins, 0, j, first)
                else:
                    origin[j] = where((origin[j] * 0 != 0) | (heaviest == 0), 0, origin[j])
                    write(origin[j], counts, 1, j, first)

            nobs, negative, fraction, exponent = (
                nothing + (0 if gaps else n),
                nothing,
                nothing + 1,
                nothing,
            )
            for step in range(tiles):
                start = (max(staged, 0) + step * rows) % (tiles * rows)
                count = min(rows, n - start)
                if step or staged < 0:
                    run(plan[STAGE], (address, first, start, count))
                for row in range(count if gaps else 0):
                    weight = weights[row]
                    nobs = where(weight != 0, nobs + 1, nobs)
                    if plan[WEIGHTED]:
                        # The logarithms of the weights add up to that of their product.
                        weights[row], negative = (
                            root_of_magnitude(weight),
                            where(weight < 0, negative + 1, negative),
                        )
                        tiny = magnitude(weight) < subnormal
                        more, power = fraction_and_exponent(
                            where(tiny, where(weight == 0, 1, weight) * 2.0**64, weight)
                        )
                        fraction, exponent = (
                            fraction * more,
                            exponent + where(tiny, power - 64, power),
                        )
                fraction, power = fraction_and_exponent(fraction)
                exponent = exponent + power
                for j in range(m):
                    factor = read(plain, factors, 0, j, first) if size > SIZE else nothing + 1
                    if j < ones:
                        for row in range(count):
                            tile[row] = like(zero(kind), weights[row] * factor)
                        continue
                    place, stride, shift = (
                        columns[2 * (j - ones)],
                        columns[2 * (j - ones) + 1],
                        origin[j - ones],
                    )
                    for row in range(count):
                        value = like(zero(kind), raw[place + row * stride]) - shift
                        value = (value * factor if size > SIZE else value) * weights[row]
                        tile[j * rows + row] = where(weights[row] != 0, value, 0)
                for a in range(0, padded, BLOCK):
                    for b in range(a, padded, BLOCK):
                        for i in range(BLOCK * BLOCK):
                            sums[i] = zero(kind)
                        for row in range(count):
                            for i in range(BLOCK * BLOCK):
                                left, right = (a + i // BLOCK) * rows, (b + i % BLOCK) * rows
                                sums[i] = add_product(sums[i], tile[left + row], tile[right + row])
                        for i in range(BLOCK * BLOCK):
                            entry = (a + i // BLOCK) * padded + b + i % BLOCK
                            totals[entry] = (totals[entry] if step else zero(kind)) + sums[i]
            for a in range(m):
                for b in range(m):
                    write(totals[min(a, b) * padded + max(a, b)], gram, a, b, first)
            write(nobs, counts, 0, 0, first)
            write(negative, counts, 0, 1, first)
            write(fraction, counts, 0, 2, first)
            write(exponent, counts, 0, 3, first)

    inputs, outputs = (planes(kind, readonly=True),) * 2, (planes(kind),) * 2
    return products, (*[types.int64] * 4, *inputs, *outputs)


@kernel
def _ranges(kind: Lanes) -> Any:
    width = kind.width

    def ranges(address: int, found: Array) -> None:
        plan = at_address(types.int64, address)
        raw, weights = at_address(kind, plan[RAW]), at_address(kind, plan[WEIGHTS])
        columns, lowest = (
            at_address(types.int64, address + 8 * plan[COLUMNS]),
            zero(kind) - math.inf,
        )
        for first in range(0, plan[FITS], width):
            for start in range(0, plan[N], plan[ROWS]):
                count = min(plan[ROWS], plan[N] - start)
                run(plan[STAGE], (address, first, start, count))
                for row in range(count if plan[WEIGHTED] else 0):
                    weights[row] = root_of_magnitude(weights[row])
                # The ones come first.
                for j in range(plan[VALUES] + 1):
                    up = read(kind, found, 0, j, first) if start else lowest
                    down = read(kind, found, 1, j, first) if start else lowest
                    size = read(kind, found, 2, j, first) if start else lowest
                    for row in range(count):
                        value = (
                            raw[columns[2 * j - 2] + row * columns[2 * j - 1]]
                            if j
                            else zero(kind) + 1
                        )
                        value = where(weights[row] != 0, value, math.nan)
                        negated, weighted = zero(kind) - value, magnitude(value) * weights[row]
                        up, down = (
                            where(value > up, value, up),
                            where(negated > down, negated, down),
                        )
                        size = where(weighted > size, weighted, size)
                    write(up, found, 0, j, first)
                    write(down, found, 1, j, first)
                    write(size, found, 2, j, first)

    return ranges, (types.int64, planes(kind))


@kernel
def _squares(kind: Lanes) -> Any:
    width = kind.width

    def squares(address: int, space: int, fits: Array, found: Array) -> None:
        """`fits` has the origins of X and y, and the slopes and then the level and the unit."""
        plan, residuals = at_address(types.int64, address), at_address(kind, space)
        raw, weights = at_address(kind, plan[RAW]), at_address(kind, plan[WEIGHTS])
        columns, p = at_address(types.int64, address + 8 * plan[COLUMNS]), plan[VALUES] - 1
        for first in range(0, plan[FITS], width):
            total, factor = zero(kind), (zero(kind) + 1) / read(kind, fits, 0, 2 * p + 2, first)
            for start in range(0, plan[N], plan[ROWS]):
                count = min(plan[ROWS], plan[N] - start)
                run(plan[STAGE], (address, first, start, count))
                origin, level = read(kind, fits, 0, p, first), read(kind, fits, 0, 2 * p + 1, first)
                for row in range(count):
                    residuals[row] = (raw[columns[2 * p] + row] - origin) - level
                for j in range(p):
                    origin, slope = (
                        read(kind, fits, 0, j, first),
                        read(kind, fits, 0, p + 1 + j, first),
                    )
                    place, stride = columns[2 * j], columns[2 * j + 1]
                    for row in range(count):
                        residuals[row] = add_product(
                            residuals[row], origin - raw[place + row * stride], slope
                        )
                part = zero(kind)
                for row in range(count):
                    residual = where(weights[row] != 0, residuals[row] * factor, 0)
                    part = add_product(part, residual * weights[row], residual)
                total = total + part
            write(total, found, 0, 0, first)

    return squares, (types.int64, types.int64, planes(kind, readonly=True), planes(kind))


@kernel
def _shared(kind: Lanes, block: int) -> Any:
    width, the_sums = kind.width, types.UniTuple(kind, block)

    def shared(address: int, table: Array, k: int, shifts: bool, found: Array) -> None:
        """The first k columns of `table` meet y, and the rest the mask of retained rows.

        After those sums, `found` has yy, the origin and the count.
        """
        plan, sums, size = at_address(types.int64, address), registers(the_sums), table.shape[1]
        y, keep = at_address(kind, plan[RAW]), at_address(kind, plan[WEIGHTS])
        n, rows, gaps = plan[N], plan[ROWS], plan[OMIT] + plan[MASKS]
        tiles = -(-n // rows)
        for first in range(0, plan[FITS], width):
            origin, nobs, yy = read(kind, found, 0, size + 1, first), zero(kind), zero(kind)
            for step in range(tiles):
                start = (n // 2 // rows + step) % tiles * rows
                count = min(rows, n - start)
                run(plan[STAGE], (address, first, start, count))
                # The origin is the first retained row from near the middle on.
                for row in range(count - 1 if shifts and anywhere(nobs == 0) else -1, -1, -1):
                    origin = where(nobs == 0, where(keep[row] != 0, y[row], origin), origin)
                for row in range(count if gaps else 0):
                    y[row], nobs = where(keep[row] != 0, y[row], origin), nobs + keep[row]
                for j in range(0, size, block):
                    values, shift, squares = (
                        y if j < k else keep,
                        origin if j < k else zero(kind),
                        zero(kind),
                    )
                    for i in range(block):
                        sums[i] = zero(kind)
                    for row in range(count):
                        value = values[row] - shift
                        squares = add_product(squares, value, value)
                        for i in range(block):
                            sums[i] = add_product(
                                sums[i], value, table[np.uint64(start + row), np.uint64(j + i)]
                            )
                    for i in range(block):
                        write(
                            read(kind, found, 0, j + i, first) + sums[i] if step else sums[i],
                            found,
                            0,
                            j + i,
                            first,
                        )
                    yy = yy + squares if j == 0 else yy
                nobs = nobs if gaps else nobs + count
            write(yy, found, 0, size, first)
            write(origin, found, 0, size + 1, first)
            write(nobs, found, 0, size + 2, first)

    table = types.Array(kind.scalar, 2, "C")
    return shared, (types.int64, table, types.int64, types.boolean, planes(kind))


def _batch(data: Data, index: Index) -> Shape:
    return data.batch if index is None else index[0].shape


def _covers(model: Model, data: Data, index: Index, parts: int = 1) -> bool:
    """Results for each fit would not do where the reference keeps one for all."""
    own = design_batch(model, data) == data.batch
    narrow = 0 < data.p + (data.y is not None) <= MOST_COLUMNS[parts]
    return own and narrow and 0 not in data.batch and is_readable(model, data, index)


def _runs(model: Model, data: Data, index: Index) -> int:
    """How many runs each fit's rows are cut into."""
    fits, width = math.prod(_batch(data, index)), SIZE // model.dtype.itemsize
    if fits > width // 2 or data.n < width * SHORTEST_RUN:
        return 1
    return width * -(-data.n // (width * LONGEST_RUN))


def _over_runs(
    model: Model, data: Data, index: Index, function: Callable[..., Any], *fits: Array
) -> list[Array]:
    """The planes that `function(tiles, *fits)` returns, as (parts, i, j, fits, runs of rows)."""
    count, n, runs = math.prod(_batch(data, index)), data.n, _runs(model, data, index)

    def on(starts: Array, length: int) -> list[Array]:
        tiles = Tiles(model, data, data.batch, index, starts, length)
        found = function(
            tiles, *(a if len(starts) == 1 else a.repeat(len(starts), -1) for a in fits)
        )
        return [a[..., : tiles.fits].reshape(*a.shape[:-1], count, len(starts)) for a in found]

    found = on(np.arange(runs) * (n // runs), n // runs)
    if not n % runs:
        return found
    return [
        np.concat(both, axis=-1)
        for both in zip(found, on(np.array([n - n % runs]), n % runs), strict=True)
    ]


def _joined(batch: Shape, dtype: Any, *entries: Array | None) -> Array:
    """Per-fit vectors and numbers end to end, as planes."""
    found = [memory.to_planes(entry, batch) for entry in entries if entry is not None]
    return np.concat(found, axis=2) if found else np.empty((1, 1, 0, math.prod(batch)), dtype)


def _sums(
    model: Model, data: Data, index: Index, origins: Origins, scales: Scales | None
) -> Sums | None:
    kind, batch = memory.lanes_of(model.dtype, 1 if scales is None else 2), _batch(data, index)
    values, ones = data.p + (data.y is not None), int(model.intercept)
    if not _covers(model, data, index, kind.parts):
        return None
    shifts = _joined(
        batch, model.dtype, *(origins if ones else [np.zeros((*batch, values), model.dtype)])
    )
    given, m = shifts.shape[2], values + ones
    if given < values and _runs(model, data, index) > 1:
        return None
    factors = shifts if scales is None else 1 / _joined(batch, model.dtype, *scales)

    def function(tiles: Tiles, shifts: Array, factors: Array) -> tuple[Array, Array]:
        gram = memory.new_planes(kind, m, m, tiles.fits)
        counts = memory.new_planes(kind.plain, 2, max(values, 4), tiles.fits)
        space = memory.workspace(kind.parts * (m + BLOCK) * (tiles.rows + m + BLOCK + 1))
        _products(kind)(
            tiles.address, space.ctypes.data, ones, given, shifts, factors, gram, counts
        )
        return gram, counts

    gram, found = _over_runs(model, data, index, function, shifts, factors)
    if gram.shape[-1] > 1:
        gram = np.stack(doubled.total(doubled.Doubled(*gram))) if scales else gram.sum(-1)
    gram = memory.from_planes(gram.reshape(*gram.shape[:3], -1), batch)

    def total(values: Array) -> Array:
        return (values[:, 0] if values.shape[1] == 1 else values.sum(1)).reshape(batch)

    nobs, negative, fraction, exponent = found[0, 0, :4]
    if data.weights is not None:
        logs = total(np.log(fraction) + exponent * math.log(2))
        counts = Counts(total(nobs).astype(np.intp), logs, total(negative).astype(np.intp))
    elif has_gaps(model, data):
        counts = Counts(total(nobs).astype(np.intp))
    else:
        counts = Counts(np.full((1,) * len(batch), data.n))
    if given < values:
        own = memory.from_planes(found[:, 1, :values, :, 0], batch)
        origins = Origins(
            own[..., : data.p] if origins.x is None else origins.x,
            None if data.y is None else own[..., -1],
        )
    if data.y is None:
        return Sums(origins, gram, None, None, counts)
    return Sums.of(origins, gram, counts, scales)


def cross_products(
    backend: Backend, model: Model, data: Data, index: Index, origins: Origins
) -> Sums | None:
    return (index is None and _one_design(model, data, origins, True)) or _sums(
        model, data, index, origins, None
    )


def doubled_products(
    backend: Backend, model: Model, data: Data, index: Index, origins: Origins, scales: Scales
) -> Sums | None:
    return _sums(model, data, index, origins, scales)


def ranges(
    backend: Backend, model: Model, data: Data, index: Index
) -> tuple[Ranges, Ranges] | None:
    if not _covers(model, data, index, 2):
        return None
    kind = memory.lanes_of(model.dtype)

    def function(tiles: Tiles) -> list[Array]:
        found = memory.new_planes(kind, 3, data.p + 2, tiles.fits)
        _ranges(kind)(tiles.address, found)
        return [found]

    (found,) = _over_runs(model, data, index, function)
    found = np.moveaxis(memory.from_planes(found.max(-1), _batch(data, index)), -2, 0)
    return Ranges(*found[..., 1 - model.intercept : -1]), Ranges(*found[..., -1:])


def residual_squares(
    backend: Backend,
    model: Model,
    data: Data,
    index: Index,
    origins: Origins,
    b: Array,
    unit: Array,
) -> Array | None:
    if not is_readable(model, data, index):
        return None
    kind, batch = memory.lanes_of(model.dtype), _batch(data, index)
    if model.intercept:
        fits = _joined(batch, model.dtype, *origins, b[..., 1:], b[..., 0], unit)
    else:
        nothing = np.zeros_like(unit)
        fits = _joined(batch, model.dtype, np.zeros_like(b), nothing, b, nothing, unit)

    def function(tiles: Tiles, fits: Array) -> list[Array]:
        found, space = memory.new_planes(kind, 1, 1, tiles.fits), memory.workspace(tiles.rows)
        _squares(kind)(tiles.address, space.ctypes.data, fits, found)
        return [found]

    return _over_runs(model, data, index, function, fits)[0].sum(-1).reshape(batch)


def response_products(
    backend: Backend, model: Model, data: Data, index: None, origins: Origins
) -> Sums | None:
    return _one_design(model, data, origins, False)


def _one_design(model: Model, data: Data, origins: Origins, gaps: bool) -> Sums | None:
    """For responses without weights that share a finite X. With `gaps`, each has its own xx."""
    (x, *more), kind, batch, k = data.x, memory.lanes_of(model.dtype), data.batch, model.k
    plain = not more and data.weights is None and x.missing is None and data.y is not None
    if not plain or x.values.size != data.n * data.p or math.prod(batch) < kind.width:
        return None
    left, right = np.triu_indices(k * gaps)
    unshifted = model.intercept and (origins.x is None or origins.x.size != data.p)
    if k + len(left) > MOST_SHARED_COLUMNS or unshifted or not is_readable(model, data):
        return None
    design = x.values.reshape(data.n, data.p).astype(model.dtype)
    if origins.x is not None:
        design = np.concat(
            [np.ones((data.n, 1), model.dtype), design - origins.x.reshape(-1)], axis=1
        )
    block = -(-k // -(-k // SHARED_BLOCK)) if not gaps else max(4, min(k + 1, 8))
    start = -(-k // block) * block
    table = np.zeros((data.n, start + -(-len(left) // block) * block), model.dtype)
    table[:, :k], table[:, start : start + len(left)] = design, design[:, left] * design[:, right]
    if not np.isfinite(table).all():
        return None

    tiles = Tiles(model, Data((), data.y), batch, None, np.zeros(1, int), data.n)
    found = memory.new_planes(kind, 1, table.shape[1] + 3, tiles.fits)
    found[0, 0, -2, : tiles.fits] = 0 if origins.y is None else origins.y.reshape(-1)
    _shared(kind, block)(tiles.address, table, start, model.intercept and origins.y is None, found)
    found = memory.from_planes(found[:, 0], batch)
    origins = Origins(origins.x, found[..., -2] if model.intercept else None)
    xx = la.symmetric(np.moveaxis(found[..., start:], -1, 0), k) if gaps else None
    counts = Counts(found[..., -1].astype(np.intp)) if gaps else None
    return Sums(origins, xx, found[..., :k], found[..., -3], counts)  # type: ignore[arg-type]
