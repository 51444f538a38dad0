"""SciPy's sparse responses on one design. Only blocks of them are ever dense."""

from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.base import at
from manyfit._data import Counts, Data, Model, Operand, Origins, Sums
from manyfit._layouts.rows import Rows
from manyfit._linalg import doubled
from manyfit._lstsq.fits import solve
from manyfit._lstsq.solution import Solution, unshift
from manyfit._lstsq.solve import solve_plain
from manyfit._status import CONSTANT_Y
from manyfit._tree import Array, Tree, tree_map


def dense_blocks(
    backend: Backend, function: Callable[[Data], Tree], data: Data, y: Any, places: Array
) -> Tree:
    """`function` of the data with the responses (B, n) at `places`, a dense block at a time."""

    def of_block(places: Array) -> Tree:
        return function(data._replace(y=Operand(y[places].toarray()[..., None])))

    return backend.map_blocks(of_block, (places,), [(places.shape, data.n)], backend.default_float)


def _sums(backend: Backend, y: Any, columns: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Of each response: its products with the columns (n, k), with itself, and whether it is 0."""

    def of_block(places: Array) -> tuple[Array, Array, Array]:
        block = y[places[0] : places[-1] + 1].astype(np.float64)
        block.sum_duplicates()
        products, blank = block @ columns, np.diff(block.indptr) == 0
        block.data *= block.data
        return products, block @ weights, blank

    places = np.arange(y.shape[0])
    return backend.map_blocks(
        of_block, (places,), [(places.shape, y.nnz / len(places) + 1)], backend.default_float
    )


def solve_sparse(backend: Backend, model: Model, data: Data, y: Any) -> Solution:
    """`y` is (B, n) in rows. It meets the design's orthonormal columns unshifted, in float64."""
    precise, places = model._replace(dtype=backend.default_float), np.arange(y.shape[0])
    data = data._replace(y=Operand(np.zeros((1, data.n, 1), model.dtype)))
    design, alone, counts = solve(backend, model, data)[:3]
    rows, k = Rows(backend, precise, data), model.k
    origin = (
        None if design.origin is None else la.pad(design.origin.astype(float), 1, -1, before=True)
    )
    columns, basis = (
        rows.exactly(rows.x_parts, model.intercept, origin),
        design.live_basis().astype(float),
    )
    scale = doubled.power_of_two(np.abs(basis).max(-1))
    z = doubled.rounded(
        rows.apply(
            doubled.widened(basis / scale[..., None]), doubled.scaled(columns, scale[..., None])
        )
    )
    xy, yy, blank = _sums(
        backend, y, np.ascontiguousarray(rows.weighted(z)[0].T), rows.row_weights()[0, 0]
    )

    xx = la.cross(rows.weighted(z), z) + design.aliased[..., None] * np.eye(k)
    on_z = Model(False, False, precise.dtype, (False,) * k)
    own, response = solve_plain(
        backend, on_z, Sums(Origins(), xx, xy, yy, Counts(counts.nobs)), None
    )[:2]
    # Without a shift, a y that is far from 0 would lose digits in its slopes.
    first = int(model.intercept)
    centred = (
        la.dot(response.effects[:, first:], response.effects[:, first:]) + response.unexplained
    )
    failed = ~blank & (
        (response.status != 0) | (64 * centred < 1) | (64 * response.unexplained < 1)
    )
    response = response._replace(
        origin=None if origin is None else np.zeros_like(yy),
        params=unshift(design.origin, la.matvec(basis, response.params)),
        status=np.where(blank, CONSTANT_Y, response.status) | alone.status & ~np.uint8(CONSTANT_Y),
    )
    basis = np.where(design.aliased[..., None, :], design.basis, basis @ own.basis)
    design, response = tree_map(
        lambda a: la.cast(a, model.dtype) if a.dtype == precise.dtype else a,
        (design._replace(basis=basis), response),
    )
    response = response._replace(status=response.status.astype(np.uint8))
    failed = alone.answered & (failed | ~np.isfinite(response.unit) | (response.unit == 0))

    def redo(index: Any) -> Any:
        return dense_blocks(
            backend,
            lambda own: solve(backend, model, own).response,
            data,
            y,
            at(backend, index, places) + 0 * index[0],
        )

    return Solution(design, backend.apply_where(failed, redo, response, len(places)), counts)
