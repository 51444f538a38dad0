"""Ridge regression with more columns than rows, through the n x n matrix X Xᵀ + alpha I."""

import math

from manyfit._backends import Backend
from manyfit._solver.careful import least_penalty
from manyfit._solver.data import Data, Model, Operand
from manyfit._solver.dense import solve
from manyfit._solver.factor import solve_normal
from manyfit._solver.moments import choose_origins
from manyfit._solver.piece import Piece
from manyfit._solver.precision import precision
from manyfit._solver.ridge import Errors, RidgeSolution
from manyfit._solver.rows import row_loads
from manyfit._solver.solution import Design, unshift
from manyfit._status import CONSTANT_Y, INVALID, NONFINITE, RANK_DEFICIENT, TOO_FEW_ROWS, VOID
from manyfit._tree import Array, batch_shape

# Each step multiplies the error by the square of eps times the condition number.
REFINEMENTS = 2


def solve_wide_ridge(be: Backend, model: Model, data: Data, alpha: Array) -> RidgeSolution:
    return be.run_blocked(_wide, model, data.ndim, data, alpha)


def _wide(be: Backend, model: Model, data: Data, alpha: Array) -> RidgeSolution:
    loads = [*row_loads(data, data.n), (batch_shape((data, alpha), data.ndim), data.n + model.k)]
    return be.map_blocks(
        lambda *block: _wide_block(be, model, *block), (data, alpha), loads, model.dtype
    )


def _multipliers_and_slopes(
    be: Backend, x: Array, y: Array, basis: Array, alpha: Array
) -> tuple[Array, Array, Array]:
    """m = (X Xᵀ + alpha I)⁻¹ y for a y of length 1, Xᵀ m, and whether that agrees with m."""

    def inverse(values: Array) -> Array:
        return be.pin(solve_normal(be, basis, values)[1])

    def missed(slopes: Array) -> Array:
        return explained - be.cross(x.mT, slopes[..., None, :])[..., 0]

    multipliers = inverse(y)
    slopes, explained = be.pin(be.matvec(x, multipliers)), y - alpha * multipliers
    # Xᵀ m cancels in columns that are much larger than the rest, which the fitted values show.
    for _ in range(REFINEMENTS):
        slopes = be.pin(slopes + be.matvec(x, inverse(missed(slopes))))
    miss, terms = missed(slopes), slopes * be.sqrt(be.dot(x, x))
    limits = precision(be.xp, x.dtype)
    most = (limits.column_loss * limits.eps) ** 2 * (1 + be.dot(terms, terms))
    return multipliers, slopes, be.dot(miss, miss) <= most


def _wide_block(be: Backend, model: Model, data: Data, alpha: Array) -> RidgeSolution:
    xp, raw, piece = be.xp, Piece(be, model, data), Piece(be, model, data, clean=True)
    origins, counts = be.constant(choose_origins(piece, shared=False)), raw.counts()
    x, y = piece.x(origins.x)[..., int(model.intercept) :, :], piece.y(origins.y)
    weights = piece.row_weights()
    root = be.sqrt(weights)
    if model.intercept:
        total = be.sum(weights)[..., None]
        share = weights / xp.where(total > 0, total, 1.0)
        x_mean, y_mean = be.dot(x, share), be.dot(y, share)
        x, y = x - x_mean[..., None], y - y_mean[..., None]
    x, y = x * root, (y * root)[..., 0, :]
    size = be.constant(be.norm(y))
    unit = xp.where(size > 0, size, 1.0)
    y = y / unit[..., None]

    features = x
    if model.intercept:
        # Centring leaves one direction empty. Filling it changes nothing else, as y has no part
        # in it, and keeps the matrix as well conditioned as the data.
        filler = be.constant(be.norm(be.norm(x)) / math.sqrt(data.n))[..., None]
        filler, empty = xp.where(filler > 0, filler, 1.0), be.sqrt(share)
        features = be.stack([(x, None), (filler[..., None] * empty, None)], False)
    blank = Operand(be.full((*[1] * data.ndim, features.shape[-2], 1), 1, model.dtype))
    on_rows = Model(False, False, model.dtype, (True,) * data.n)
    dual = solve(be, on_rows, Data((Operand(features),), blank), alpha)
    basis, alpha = dual.design.live_basis(be), be.finite(alpha)[..., None]

    multipliers, slopes, settled = _multipliers_and_slopes(be, x, y, basis, alpha)
    shifted = slopes * unit[..., None]
    keep, limits = weights[..., 0, :] > 0, precision(xp, model.dtype)
    diagonal = whole = be.dot(basis, basis)
    pivotal = ~(whole > 0)
    if model.intercept:
        diagonal = whole - share[..., 0, :] / (filler * filler + alpha)
        pivotal = xp.minimum(diagonal / whole, 1 - share[..., 0, :]) <= limits.eps**0.5
        shifted = be.join([y_mean - be.dot(shifted, x_mean)[..., None], shifted])
    left_out = multipliers / xp.where(keep & (diagonal > 0), diagonal, 1.0)
    errors = Errors(
        be.dot(alpha * multipliers, alpha * multipliers),
        be.dot(left_out, left_out),
        be.sum(xp.where(keep, 1 - alpha * diagonal, 0.0)),
        be.count(keep & pivotal),
    )

    finite = be.all(be.all(xp.isfinite(raw.whitened(raw.x(None)))))
    finite = finite & be.all(xp.isfinite(raw.y(None)))[..., 0]
    status = dual.response.status & VOID | be.flag(~finite, NONFINITE)
    status = status | be.flag(counts.nobs == 0, TOO_FEW_ROWS)
    if counts.negative_weights is not None:
        status = status | be.flag(counts.negative_weights > 0, INVALID)
    # The solver raises a penalty below the rounding of a whole row, which may hide small columns.
    raised = least_penalty(be.dot(features.mT, features.mT) * limits.aliasing**2) - alpha
    resolved = settled & be.all(whole * raised <= limits.eps * limits.column_loss)
    deficient = (alpha[..., 0] == 0) | ~resolved
    trouble = be.flag(size == 0, CONSTANT_Y) | be.flag(deficient, RANK_DEFICIENT)
    aliased = be.broadcast(deficient[..., None], (*deficient.shape, model.k))
    params = unshift(be, origins.x, shifted, 0 if origins.y is None else origins.y)
    return RidgeSolution(
        Design(origins.x, None, aliased), origins.y, params, shifted, unit,
        be.dot(y, y), errors, counts.nobs, xp.where(status == 0, trouble, status),
    )  # fmt: skip
