"""The normal equations of many fits, by a Cholesky factorisation that cannot raise.

This is the reference for the primitive `solve_normal`. It runs in either precision, and keeps the
batch last, where loops over it are long.

Elimination works on the columns of the matrix. A finished column holds its pivot on the diagonal,
and below it the entries that it eliminates. Above, it holds the combination of earlier columns
that was taken from it, which is a column of the inverse factor.
"""

import math
from typing import Any, NamedTuple

from manyfit._backends import Backend, backend_of
from manyfit._data import Number
from manyfit._linalg import arrays, doubled, products
from manyfit._linalg.doubled import rounded
from manyfit._tree import Array, joint_shape, tree_map

# Wider matrices are eliminated in panels, so that most of the work is in matrix products.
WIDEST_PANEL = 20


class Factor(NamedTuple):
    #: (..., k, k), upper triangular: basisᵀ xx basis = I on the live columns.
    basis: Array
    #: (..., k), or None if there was no floor.
    live: Array | None
    #: (..., k): basisᵀ xy, and the solution of xx b = xy.
    effects: Array
    coefficients: Number
    rss: Array
    #: A remainder's sum of squares is a difference of larger terms. This is the largest ratio of
    #: their sum to it, among the columns.
    loss: Array
    #: The sum of those terms for RSS.
    terms: Array


def solve_normal(
    backend: Backend, xx: Number, xy: Number, yy: Number, floor: Array | None = None
) -> Factor:
    """With a `floor` (..., k), a column is live only if its pivot exceeds Σ u² floor.

    Here u is the combination that its remainder is. A dead column's part of the basis is u over
    the root of that sum, and later columns do not use it. Without a floor, a singular matrix gives
    garbage, which shows in `loss`.
    """
    work, live = _eliminate(backend, xx, floor)
    basis, lengths = _basis(backend, work, live, floor)
    if live is None:
        return solve_with(basis, xx, xy, yy)
    effects, coefficients, rss = _substitute(backend, work, live, xy, yy)
    effects = _batch_first(backend, effects / lengths, 1)
    return _factor(basis, _batch_first(backend, live, 1), effects, coefficients, rss, xx, yy)


def inverse_factor(backend: Backend, gram: Array, floor: Array) -> tuple[Array, Array]:
    """The `basis` and `live` of `solve_normal`."""
    work, live = _eliminate(backend, gram, floor)
    return _basis(backend, work, live, floor)[0], _batch_first(backend, live, 1)


def solve_with(basis: Array, xx: Array, xy: Array, yy: Array) -> Factor:
    """The rest of `solve_normal` without a floor. Responses that share a design are one product."""
    effects = products.matvec(basis.mT, xy)
    rss = yy - products.dot(effects, effects)
    return _factor(basis, None, effects, products.matvec(basis, effects), rss, xx, yy)


def _factor(
    basis: Array, live: Array, effects: Array, b: Number, rss: Array, xx: Number, yy: Number
) -> Factor:
    squares, size = arrays.diagonal(rounded(xx)), rounded(b)
    # In this order, the products neither overflow nor underflow before the sums of squares do.
    losses = products.dot((basis * squares[..., None]).mT, basis.mT)
    terms = rounded(yy) + products.dot(size * squares, size)
    return Factor(basis, live, effects, b, rss, arrays.largest(losses), terms)


def _batch_last(backend: Backend, values: Array, core: int) -> Array:
    ndim = values.ndim - core
    return backend.xp.permute_dims(values, (*range(ndim, ndim + core), *range(ndim)))


def _batch_first(backend: Backend, values: Array, core: int) -> Array:
    return backend.xp.permute_dims(values, (*range(core, values.ndim), *range(core)))


def _cut(backend: Backend, number: Number, start: Any, size: int, axis: int) -> Number:
    return tree_map(lambda part: backend.slice(part, start, size, axis), number)


def _places(backend: Backend, size: int, ndim: int) -> tuple[Array, Array]:
    """The row and the column numbers of a matrix (size, size, ...)."""
    rows = backend.xp.reshape(arrays.arange(backend, size), (size, 1, *[1] * ndim))
    return rows, backend.xp.reshape(rows, (1, size, *[1] * ndim))


def _eliminate(backend: Backend, gram: Number, floor: Array | None) -> tuple[Number, Array | None]:
    """The finished columns (k, k, ...), and which are live (k, ...)."""
    xp, k, ndim = backend.xp, gram.shape[-1], len(gram.shape) - 2
    panels = 1 if k <= WIDEST_PANEL else -(-k // max(WIDEST_PANEL, 2 * math.isqrt(k)))
    width = -(-k // panels)
    size = panels * width
    rows, columns = _places(backend, size, ndim)
    work = tree_map(lambda part: arrays.contiguous(_batch_last(backend, part, 2)), gram)
    if floor is not None:
        floor = arrays.pad(_batch_last(backend, floor, 1), size - k, 0)[:, None, ...]
    if panels == 1:
        return _eliminate_panel(backend, work, 0, rows, floor)
    work = tree_map(lambda part: arrays.pad(arrays.pad(part, size - k, 0), size - k, 1), work)
    work = doubled.where((rows != columns) | (rows < k), work, 1.0)

    def update(number: Any, state: tuple[Number, Array]) -> tuple[Number, Array]:
        (work, live), start = state, number * width
        panel = _cut(backend, work, start, width, 1)
        panel, own = _eliminate_panel(backend, panel, start, rows, floor)
        pivots = tree_map(_pivots, _cut(backend, panel, start, width, 0))[None, ...]
        later, diagonal = rows >= start + width, columns[:, :width, ...] + start
        ratios = doubled.where(later if own is None else later & own, panel / pivots, 0.0)
        combinations = doubled.where(rows != diagonal, panel, 1.0)
        combinations = doubled.where(later | (rows <= diagonal), combinations, 0.0)
        # A product of pairs is accurate relative to its largest terms, so those are balanced.
        root = doubled.power_of_two(xp.sqrt(xp.abs(rounded(pivots))))
        root = root if own is None else xp.where(own, root, 1.0)
        factors = (doubled.scaled(combinations, 1 / root), doubled.scaled(ratios, root))
        change = doubled.cross(*tree_map(lambda part: _batch_first(backend, part, 2), factors))
        kept = doubled.where((rows < start) | later | (columns < start), work, 0.0)
        work = kept - tree_map(lambda part: _batch_last(backend, part, 2), change)

        def placed(whole: Array, part: Array, axis: int) -> Array:
            tiled = backend.take(part, arrays.arange(backend, size) % width, axis)
            inside = columns // width == number
            return xp.where(inside if axis else inside[0, ...], tiled, whole)

        work = tree_map(lambda whole, part: placed(whole, part, 1), work, panel)
        return work, None if own is None else placed(live, own, 0)

    work, live = backend.loop(panels, update, (work, _all_live(backend, work, floor)))
    return work[:k, :k, ...], None if live is None else live[:k, ...]


def _all_live(backend: Backend, work: Number, floor: Array | None) -> Array | None:
    return None if floor is None else arrays.full(backend, work.shape[1:], True, backend.xp.bool)


def _eliminate_panel(
    backend: Backend, panel: Number, start: Any, rows: Array, floor: Array | None
) -> tuple[Number, Array | None]:
    """Finish columns (k, width, ...) from column `start`, which owe nothing to earlier ones."""
    xp, width = backend.xp, panel.shape[1]
    columns = xp.reshape(backend.slice(rows, start, width, 0), (1, width, *rows.shape[2:]))

    def step(offset: Any, state: tuple[Number, Array]) -> tuple[Number, Array]:
        (panel, live), j = state, start + offset
        column = _cut(backend, panel, offset, 1, 1)
        pivot, other, later = _cut(backend, column, j, 1, 0), rows != j, columns > j
        combination, used = doubled.where(other, column, 1.0), later
        if floor is not None:
            u = xp.where(rows <= j, rounded(combination), 0.0)
            clear = rounded(pivot) > xp.sum(u * floor * u, axis=0, keepdims=True)
            live, used = live & (clear | (columns != j))[0, ...], later & clear
            pivot = doubled.where(clear, pivot, 1.0)
        # The matrix is symmetric, so the column also gives the row.
        row = tree_map(lambda part: part[None, :, 0, ...], _cut(backend, column, start, width, 0))
        ratios = doubled.where(used, row / pivot, 0.0)
        return doubled.where(other | ~later, panel, 0.0) - combination * ratios, live

    return backend.loop(width - (floor is None), step, (panel, _all_live(backend, panel, floor)))


def _pivots(work: Array) -> Array:
    xp = backend_of(work).xp
    return xp.moveaxis(arrays.diagonal(xp.moveaxis(work, (0, 1), (-2, -1))), -1, 0)


def _basis(
    backend: Backend, work: Number, live: Array | None, floor: Array | None
) -> tuple[Array, Array]:
    """The basis, and what its unit triangular columns (k, ...) were divided by."""
    xp, work = backend.xp, rounded(work)
    rows, columns = _places(backend, work.shape[0], work.ndim - 2)
    eye = xp.reshape(
        arrays.eye(backend, work.shape[0], work.dtype), (*work.shape[:2], *rows.shape[2:])
    )
    combinations = xp.where(rows < columns, work, eye)
    pivots = _pivots(work)
    if floor is not None:
        floor = _batch_last(backend, floor, 1)[:, None, ...]
        pivots = xp.where(live, pivots, xp.sum(combinations * floor * combinations, axis=0))
        pivots = xp.where(pivots == 0, 1.0, pivots)
    lengths = xp.sqrt(pivots)
    return _batch_first(backend, combinations / lengths, 2), lengths


def _substitute(
    backend: Backend, work: Number, live: Array, xy: Number, yy: Number
) -> tuple[Array, Number, Array]:
    """Eliminate y as one more column. Near aliasing, a product with the basis would lose digits.

    Returns its remainder's product with that of each column (k, ...), the coefficients, and RSS.
    """
    xp, k = backend.xp, work.shape[0]
    rows = _places(backend, k, len(work.shape) - 2)[0][:, 0, ...]
    y = tree_map(lambda part: arrays.contiguous(_batch_last(backend, part, 1)), xy)
    batch = joint_shape(work.shape[2:], y.shape[1:], yy.shape)
    y = tree_map(lambda part: xp.broadcast_to(part, (k, *batch)), y)
    rss = tree_map(lambda part: xp.broadcast_to(part, (1, *batch)), yy)

    def step(j: Any, state: tuple[Array, Number, Number]) -> tuple[Array, Number, Number]:
        (effects, y, rss), other = state, rows != j
        column, clear = _cut(backend, work, j, 1, 1)[:, 0, ...], backend.slice(live, j, 1, 0)
        entry = doubled.where(clear, _cut(backend, y, j, 1, 0), 0.0)
        ratio = entry / doubled.where(clear, _cut(backend, column, j, 1, 0), 1.0)
        y = doubled.where(other, y, 0.0) - doubled.where(other, column, 1.0) * ratio
        return xp.where(other, effects, rounded(entry)), y, rss - entry * ratio

    effects, y, rss = backend.loop(k, step, (rounded(y), y, rss))
    return (
        effects,
        tree_map(lambda part: _batch_first(backend, 0 - part, 1), y),
        rounded(rss)[0, ...],
    )
