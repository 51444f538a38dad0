"""Ridge regression with more columns than rows, through the n x n matrix X Xᵀ + alpha I."""

import math

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.base import at
from manyfit._data import Data, Index
from manyfit._layouts.dense import row_loads
from manyfit._layouts.products import heaviest_row
from manyfit._layouts.rows import Rows
from manyfit._lstsq.solution import Design, unshift
from manyfit._models.dual import solve_dual
from manyfit._models.ridge import Errors, RidgeSolution, Ridging
from manyfit._models.unpenalised import solve_unpenalised
from manyfit._status import CONSTANT_Y, INVALID, NONFINITE, RANK_DEFICIENT, TOO_FEW_ROWS, VOID
from manyfit._tree import Array, batch_shape, tree_map


def solve_wide_ridge(backend: Backend, options: Ridging, data: Data, alpha: Array) -> RidgeSolution:
    return backend.run_blocked(_wide, options, data.ndim, data, alpha)


def _wide(backend: Backend, options: Ridging, data: Data, alpha: Array) -> RidgeSolution:
    model = options.model

    def of_block(data: Data, alpha: Array) -> RidgeSolution:
        fit = _wide_block(backend, options, data, alpha)
        if not options.may_be_zero:
            return fit

        def unshared(fit: RidgeSolution) -> RidgeSolution:
            batch = fit.status.shape
            return tree_map(lambda a: la.broadcast(a, (*batch, *a.shape[len(batch) :])), fit)

        def redo(index: Index) -> RidgeSolution:
            own = solve_unpenalised(backend, options, at(backend, index, data))
            return unshared(own._replace(status=own.status | at(backend, index, fit.status) * 0))

        fit = unshared(fit._replace(dependence=backend.xp.zeros_like(fit.params)))
        size = backend.budget(model.dtype) * backend.fallback_share / (data.n * model.k)
        return backend.apply_where((alpha == 0) & (fit.status & VOID == 0), redo, fit, size)

    loads = [*row_loads(data, data.n), (batch_shape((data, alpha), data.ndim), data.n + model.k)]
    return backend.map_blocks(of_block, (data, alpha), loads, model.dtype)


def _wide_block(backend: Backend, options: Ridging, data: Data, given: Array) -> RidgeSolution:
    model = options.model
    xp, raw, rows = backend.xp, Rows(backend, model, data), Rows(backend, model, data, clean=True)
    origins, counts = backend.stop_gradient(heaviest_row(rows)), raw.counts()
    x, y = rows.x(origins.x)[..., int(model.intercept) :, :], rows.y(origins.y)
    weights = rows.row_weights()
    root = la.sqrt(weights)
    if model.intercept:
        total = la.sum(weights)[..., None]
        share = weights / xp.where(total > 0, total, 1.0)
        x_mean, y_mean = la.dot(x, share), la.dot(y, share)
        x, y = x - x_mean[..., None], y - y_mean[..., None]
    x, y = x * root, (y * root)[..., 0, :]
    size = backend.stop_gradient(la.norm(y))
    unit = xp.where(size > 0, size, 1.0)
    y = y / unit[..., None]

    features = x
    if model.intercept:
        # Centring leaves one direction empty. Filling it changes nothing else, as y has no part
        # in it, and keeps the matrix as well conditioned as the data.
        filler = backend.stop_gradient(la.norm(la.norm(x)) / math.sqrt(data.n))[..., None]
        filler, empty = xp.where(filler > 0, filler, 1.0), la.sqrt(share)
        features = la.stack([x, filler[..., None] * empty])
    alpha = xp.where((given > 0) & (given < math.inf), given, 1.0)
    basis, multipliers, slopes, resolved = solve_dual(backend, features, y, alpha)
    keep, limits, alpha = weights[..., 0, :] > 0, la.precision(xp, model.dtype), alpha[..., None]
    shifted = slopes[..., : data.p] * unit[..., None]
    diagonal = whole = la.dot(basis, basis)
    pivotal = ~(whole > 0)
    if model.intercept:
        diagonal = whole - share[..., 0, :] / (filler * filler + alpha)
        pivotal = xp.minimum(diagonal / whole, 1 - share[..., 0, :]) <= limits.eps**0.5
        shifted = la.join([y_mean - la.dot(shifted, x_mean)[..., None], shifted])
    left_out = multipliers / xp.where(keep & (diagonal > 0), diagonal, 1.0)
    if rows.copies is not None:
        # The other copies of a row stay in.
        several, copies = weights[..., 0, :] > 1, xp.maximum(weights[..., 0, :], 2.0)
        rest = (copies - 1 + alpha * diagonal) / copies
        left_out, pivotal = (
            xp.where(several, alpha * multipliers / rest, left_out),
            pivotal & ~several,
        )
    errors = Errors(
        la.dot(alpha * multipliers, alpha * multipliers),
        la.dot(left_out, left_out) if options.loo else None,
        la.sum(xp.where(keep, 1 - alpha * diagonal, 0.0)),
        la.count(keep & pivotal) if options.loo else None,
    )

    finite = la.all(la.all(xp.isfinite(raw.whitened(raw.x(None)))))
    finite = finite & la.all(xp.isfinite(raw.y(None)))[..., 0]
    status = la.flag(~(finite & xp.isfinite(given)), NONFINITE) | la.flag(given < 0, INVALID)
    status = status | la.flag(counts.nobs == 0, TOO_FEW_ROWS)
    if counts.negative_weights is not None:
        status = status | la.flag(counts.negative_weights > 0, INVALID)
    deficient = (given == 0) | ~resolved
    trouble = la.flag(size == 0, CONSTANT_Y) | la.flag(deficient, RANK_DEFICIENT)
    aliased = la.broadcast(deficient[..., None], (*deficient.shape, model.k))
    params = unshift(origins.x, shifted, origins.y)
    return RidgeSolution(
        Design(origins.x, None, aliased), origins.y, params, shifted, unit,
        la.dot(y, y), errors, counts.nobs, xp.where(status == 0, trouble, status),
    )  # fmt: skip
