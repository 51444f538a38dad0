"""y less its fit, on removed rows too. Residuals that cancel are taken in doubled precision."""

import math

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.base import at
from manyfit._data import Data, Index, Model
from manyfit._layouts.dense import Dense, row_block_length, row_loads
from manyfit._layouts.groups import Grouping, GroupRows, Groups
from manyfit._layouts.products import Visitable
from manyfit._layouts.rows import Rows
from manyfit._lstsq.amplification import Amplification, amplification
from manyfit._lstsq.dependence import breaks_dependence
from manyfit._lstsq.fits import solve, solve_groups
from manyfit._lstsq.solution import Solution, shifted_params
from manyfit._models import projection
from manyfit._models.given import with_constant
from manyfit._models.projection import Correction
from manyfit._tree import Array


def cancels(backend: Backend, solution: Solution, growth: Amplification) -> Array:
    """The fits whose residuals are too small a part of their terms for plain precision."""
    response = solution.response
    most = projection.limit(backend, response.unit) ** 2 * response.unexplained
    return response.answered & (growth.terms * growth.loss > most) & (most > 0)


def exactly(fits: Visitable, rows: Rows, solution: Solution, growth: Amplification) -> Array:
    """The residuals (..., 1, n) of the retained rows, in the response's unit."""
    fix = projection.correction(fits, solution, growth)
    return projection.project_exactly(rows, solution, fix, False).residuals


def plain(rows: Rows, solution: Solution) -> Array:
    """(..., n), in the units of y."""
    backend, xp, (design, response) = rows.backend, rows.backend.xp, solution[:2]
    x, y = rows.all_x(design.origin), rows.all_y(response.origin)
    unknown = (
        [~la.all(xp.isfinite(x).mT)[..., None, :], ~xp.isfinite(y)]
        if backend.differentiable
        else []
    )
    x, y = la.finite((x, y))
    residuals = y - rows.apply(shifted_params(design, response)[..., None], x)
    for operand in (*rows.data.x, rows.data.y):
        if operand is not None and operand.missing is not None:
            unknown.append(xp.any(operand.missing, axis=-1)[..., None, :])
    if backend.may_hold(~response.answered):
        unknown.append(rows.spread(~response.answered[..., None]))
    if rows.keep is not None and backend.may_hold(design.aliased):
        fixed = backend.stop_gradient((design, x))
        unknown.append(~rows.keep & breaks_dependence(rows, *fixed)[..., None, :])
    for gap in [*unknown, xp.isinf(residuals)]:
        residuals = xp.where(gap, math.nan, residuals) if backend.may_hold(gap) else residuals
    return residuals[..., 0, :]


def mended(
    rows: Rows, solution: Solution, growth: Amplification, fix: Correction, rough: Array
) -> Array:
    """What `plain` gave, with the residuals that cancel taken in doubled precision."""
    found = projection.project_exactly(rows, solution, fix, False).residuals
    found = found * rows.spread(solution.response.unit[..., None])
    used = rows.spread(cancels(rows.backend, solution, growth)[..., None])
    used = used if rows.keep is None else used & rows.keep
    return rows.backend.xp.where(used[..., 0, :], found[..., 0, :], rough)


def _mended(
    fits: Visitable, rows: Rows, solution: Solution, growth: Amplification, rough: Array
) -> Array:
    return mended(rows, solution, growth, projection.correction(fits, solution, growth), rough)


def dense_residuals(backend: Backend, model: Model, data: Data) -> Array:
    """(..., n)"""
    solution = solve(backend, model, data)
    solution = with_constant(backend, solution) if model.given else solution
    return backend.run_blocked(_dense, model, data.ndim, data, solution)


def _dense(backend: Backend, model: Model, data: Data, solution: Solution) -> Array:
    def of_block(data: Data, solution: Solution) -> Array:
        rough, growth = (
            plain(Rows(backend, model, data), solution),
            amplification(backend, solution),
        )
        length = row_block_length(backend, model, data, solution.response.status.shape)
        fits = Dense(backend, model, data, length, clean=True)

        def redo(index: Index) -> Array:
            some = fits.at(index)
            return _mended(some, some.rows(), *at(backend, index, (solution, growth, rough)))

        size = fits.fallback_size(copies=16) * length / data.n
        return backend.apply_where(cancels(backend, solution, growth), redo, rough, size)

    loads = [*row_loads(data, data.n), (solution.response.status.shape, 2 * data.n)]
    loads.append((solution.design.aliased.shape[:-1], data.n * model.k))
    return backend.map_blocks(of_block, (data, solution), loads, model.dtype)


def group_residuals(backend: Backend, grouping: Grouping, data: Data, codes: Array) -> Array:
    """(n,). A row outside all groups has none."""
    solution = solve_groups(backend, grouping, data, codes)
    return backend.local().run_blocked(_grouped, grouping, None, data, codes, solution)


def _grouped(
    backend: Backend, grouping: Grouping, data: Data, codes: Array, solution: Solution
) -> Array:
    xp, model, growth = backend.xp, grouping.model, amplification(backend, solution)
    fits, failed = (
        Groups(backend, grouping, data, codes, clean=True),
        cancels(backend, solution, growth),
    )

    def of_rows(data: Data, codes: Array) -> Array:
        found = plain(GroupRows(backend, grouping, data, codes), solution)
        return found if grouping.tidy else xp.where(codes < 0, math.nan, found)

    rough = backend.map_blocks(of_rows, (data, codes), [((data.n,), 4 * model.k)], model.dtype)
    if not backend.on_host:
        rows = GroupRows(backend, grouping, data, codes, True)
        return backend.apply_where(
            xp.any(failed), lambda _: _mended(fits, rows, solution, growth, rough), rough, 1
        )
    if backend.may_hold(failed):
        # Only the host can pick out a number of rows that depends on the data.
        some = fits.at(index := failed.nonzero())
        rows, places = some.rows()
        rough[places] = _mended(some, rows, *at(backend, index, (solution, growth)), rough[places])
    return rough
