"""The primitives of `_layouts.products` for a dense batch, with a fit in each lane."""

import math
from collections.abc import Callable

import numpy as np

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
from manyfit._kernels.on_numba import memory, tile_sums
from manyfit._kernels.on_numba.sources import is_readable, residual_inputs
from manyfit._kernels.on_numba.tiles import ROWS, Tiles
from manyfit._linalg import doubled
from manyfit._tree import Array, Shape

# Beyond this many columns in plain and in doubled precision, BLAS is faster.
MOST_COLUMNS = {1: 128, 2: 256}
# The same for the columns of a design that is shared, and their products.
MOST_SHARED_COLUMNS = 96
# This many of those are summed at once.
SHARED_BLOCK = 12
# A few long fits fill the lanes with runs of their rows, of up to this many.
LONGEST_RUN = 4096


def _batch(data: Data, index: Index) -> Shape:
    return data.batch if index is None else index[0].shape


def _covers(model: Model, data: Data, index: Index, parts: int) -> bool:
    """Results for each fit would not do where the reference keeps one for all."""
    own = design_batch(model, data) == data.batch
    narrow = 0 < data.p + (data.y is not None) <= MOST_COLUMNS[parts]
    return own and narrow and 0 not in data.batch and is_readable(model, data, index)


def _runs(model: Model, data: Data, index: Index) -> int:
    """How many runs each fit's rows are cut into."""
    width = memory.SIZE // model.dtype.itemsize
    if math.prod(_batch(data, index)) > width // 2 or data.n < width * ROWS:
        return 1
    return width * -(-data.n // (width * LONGEST_RUN))


def _over_runs(
    model: Model,
    data: Data,
    index: Index,
    function: Callable[[Tiles, Array], list[Array]],
    *given: Array,
) -> list[Array]:
    """The planes of `function(tiles, given values)`, as (parts, i, j, fits, runs of rows)."""
    batch, n, runs = _batch(data, index), data.n, _runs(model, data, index)
    nothing = np.empty((1, 1, 0, math.prod(batch)), model.dtype)
    values = np.concat([nothing, *(memory.to_planes(entry, batch) for entry in given)], axis=2)

    def on(starts: Array, length: int) -> list[Array]:
        tiles = Tiles(model, data, index, starts, length)
        found = function(tiles, values if len(starts) == 1 else values.repeat(len(starts), -1))
        return [a[..., : tiles.fits].reshape(*a.shape[:-1], -1, len(starts)) for a in found]

    found = on(np.arange(runs) * (n // runs), n // runs)
    if not n % runs:
        return found
    rest = on(np.array([n - n % runs]), n % runs)
    return [np.concat(both, axis=-1) for both in zip(found, rest, strict=True)]


def _sums(
    model: Model, data: Data, index: Index, origins: Origins, scales: Scales | None
) -> Sums | None:
    kind, batch = memory.lanes_of(model.dtype, 1 if scales is None else 2), _batch(data, index)
    values, ones = data.p + (data.y is not None), int(model.intercept)
    given, known = [np.zeros((*batch, values), model.dtype)] * (1 - ones), values
    if ones:
        given = [origin for origin in origins if origin is not None]
        known = 0 if origins.x is None else data.p + (origins.y is not None)
    # Runs would each choose their own origin.
    if not _covers(model, data, index, kind.parts) or (
        known < values and _runs(model, data, index) > 1
    ):
        return None

    def function(tiles: Tiles, given: Array) -> list[Array]:
        m = values + ones
        gram = memory.new_planes(kind, m, m, tiles.fits)
        found = memory.new_planes(kind.plain, 1, values + 4, tiles.fits)
        space = memory.workspace(
            kind.parts * (m + tile_sums.BLOCK) * (ROWS + m + tile_sums.BLOCK + 1)
        )
        tile_sums.products(kind)(tiles.address, space.ctypes.data, ones, known, given, gram, found)
        return [gram, found]

    def total(runs: Array) -> Array:
        return runs[..., 0] if runs.shape[-1] == 1 else runs.sum(-1)

    gram, found = _over_runs(model, data, index, function, *given, *(1 / s for s in scales or ()))
    paired = scales is not None and gram.shape[-1] > 1
    gram = memory.from_planes(
        np.stack(doubled.total(doubled.Doubled(*gram))) if paired else total(gram), batch
    )

    nobs, negative, fraction, exponent = found[0, 0, values:].reshape(4, *batch, -1)
    counts = Counts(np.full((1,) * len(batch), data.n))
    if data.weights is not None or has_gaps(model, data):
        counts = Counts(total(nobs).astype(np.intp))
    if data.weights is not None:
        logs = total(np.log(fraction) + exponent * math.log(2))
        counts = Counts(counts.nobs, logs, total(negative).astype(np.intp))
    if known < values:
        own = memory.from_planes(found[:, 0, :values, :, 0], batch)
        x = own[..., : data.p] if origins.x is None else origins.x
        origins = Origins(x, None if data.y is None else own[..., -1])
    if data.y is None:
        return Sums(origins, gram, None, None, counts)
    return Sums.of(origins, gram, counts, scales)


def _one_design(model: Model, data: Data, origins: Origins, gaps: bool) -> Sums | None:
    """For responses without weights that share a finite X. With `gaps`, each has its own xx."""
    (x, *more), kind, batch, k = data.x, memory.lanes_of(model.dtype), data.batch, model.k
    plain = not more and data.weights is None and x.missing is None and data.y is not None
    if not plain or x.values.size != data.n * data.p or math.prod(batch) < kind.width:
        return None
    unshifted = model.intercept and (origins.x is None or origins.x.size != data.p)
    if (
        unshifted
        or k * (1 + gaps * (k + 1) / 2) > MOST_SHARED_COLUMNS
        or not is_readable(model, data)
    ):
        return None
    design = x.values.reshape(data.n, data.p).astype(model.dtype)
    (left, right) = np.triu_indices(k * gaps)
    if origins.x is not None:
        design = np.concat([np.ones((data.n, 1), model.dtype), design - origins.x.reshape(-1)], 1)
    block = max(4, min(k + 1, 8)) if gaps else -(-k // -(-k // SHARED_BLOCK))
    start = -(-k // block) * block
    table = np.zeros((data.n, start + -(-len(left) // block) * block), model.dtype)
    table[:, :k], table[:, start : start + len(left)] = design, design[:, left] * design[:, right]
    if not np.isfinite(table).all():
        return None

    tiles = Tiles(model, Data((), data.y), None, np.zeros(1, int), data.n)
    if tiles.fits != math.prod(batch):
        return None
    found = memory.new_planes(kind, 1, table.shape[1] + 3, tiles.fits)
    shifts = model.intercept and origins.y is None
    found[0, 0, -2, : tiles.fits] = 0 if origins.y is None else origins.y.reshape(-1)
    tile_sums.shared_products(kind, block)(tiles.address, table, start, shifts, found)
    found = memory.from_planes(found[:, 0], batch)
    origins = Origins(origins.x, found[..., -2] if model.intercept else None)
    xx = la.symmetric(np.moveaxis(found[..., start:], -1, 0), k) if gaps else None
    return Sums(origins, xx, found[..., :k], found[..., -3], Counts(found[..., -1].astype(np.intp)))


def cross_products(
    backend: Backend, model: Model, data: Data, index: Index, origins: Origins
) -> Sums | None:
    shared = index is None and has_gaps(model, data) and _one_design(model, data, origins, True)
    return shared or _sums(model, data, index, origins, None)


def response_products(
    backend: Backend, model: Model, data: Data, index: None, origins: Origins
) -> Sums | None:
    sums = _one_design(model, data, origins, False)
    return sums and sums._replace(counts=None)  # type: ignore[arg-type]


def doubled_products(
    backend: Backend, model: Model, data: Data, index: Index, origins: Origins, scales: Scales
) -> Sums | None:
    return _sums(model, data, index, origins, scales)


def ranges(
    backend: Backend, model: Model, data: Data, index: Index
) -> tuple[Ranges, Ranges] | None:
    def function(tiles: Tiles, _: Array) -> list[Array]:
        kind = memory.lanes_of(model.dtype)
        tile_sums.ranges(kind)(
            tiles.address, found := memory.new_planes(kind, 3, data.p + 2, tiles.fits)
        )
        return [found]

    if not _covers(model, data, index, 2):
        return None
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
    def function(tiles: Tiles, given: Array) -> list[Array]:
        kind = memory.lanes_of(model.dtype)
        found = memory.new_planes(kind, 1, 1, tiles.fits)
        tile_sums.residual_squares(kind)(tiles.address, given, found)
        return [found]

    if not is_readable(model, data, index):
        return None
    (found,) = _over_runs(model, data, index, function, *residual_inputs(origins, b, unit))
    return found.sum(-1).reshape(_batch(data, index))
