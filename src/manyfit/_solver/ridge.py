"""Ridge regression: the solver with a penalty, on the columns or on the rows."""

import math
from typing import NamedTuple

from manyfit._backends import Backend
from manyfit._solver.data import Data, Model, Operand
from manyfit._solver.dense import solve
from manyfit._solver.moments import choose_origins
from manyfit._solver.piece import Piece
from manyfit._solver.robust import basis_and_residuals, leverage
from manyfit._solver.rows import DenseRows, dense_piece_length, row_loads
from manyfit._solver.solution import Design, Solution, shifted_params, unshift
from manyfit._status import (
    CONSTANT_Y,
    INVALID,
    NONFINITE,
    PUBLIC,
    RANK_DEFICIENT,
    TOO_FEW_ROWS,
    VOID,
)
from manyfit._tree import Array, batch_shape


class Errors(NamedTuple):
    """Sums over the rows, in the square of the response's unit."""

    rss: Array
    leave_one_out: Array
    df: Array
    #: The number of rows that cannot be left out.
    pivotal: Array


class RidgeSolution(NamedTuple):
    #: It has no basis if the fit was solved on the rows.
    design: Design
    y_origin: Array | None
    #: Coefficients as users see them, and about the origins.
    params: Array
    shifted: Array
    unit: Array
    tss: Array
    errors: Errors
    nobs: Array
    status: Array


def solve_ridge(be: Backend, model: Model, data: Data, alpha: Array) -> RidgeSolution:
    solution = solve(be, model, data, alpha)
    design, response = solution[:2]
    effects = response.effects[..., int(model.intercept) :]
    deficient = be.flag(~be.all(~design.aliased) & response.answered, RANK_DEFICIENT)
    return RidgeSolution(
        design,
        response.origin,
        response.params,
        shifted_params(be, design, response),
        response.unit,
        response.unexplained + be.dot(effects, effects),
        be.run_blocked(_errors, model, data.ndim, data, solution),
        solution.tally.nobs,
        response.status & PUBLIC | deficient,
    )


def _errors(be: Backend, model: Model, data: Data, solution: Solution) -> Errors:
    batch = solution.response.status.shape
    length = dense_piece_length(be, model, data, batch)

    def of_piece(piece: Piece, solution: Solution) -> Errors:
        z, residuals = basis_and_residuals(piece, solution)
        values, full = leverage(piece, z)
        left_out = residuals / be.xp.where(full, 1.0, 1 - values)
        return Errors(
            piece.dot(piece.weighted(residuals), residuals),
            piece.dot(piece.weighted(left_out), left_out),
            piece.sum(values)[..., 0],
            piece.count(full),
        )

    def of_block(data: Data, solution: Solution) -> Errors:
        rows = DenseRows(be, model, data, length, clean=True)
        return rows.reduce(lambda piece: of_piece(piece, solution))

    designs = solution.design.aliased.shape[:-1]
    loads = [*row_loads(data, length), (batch, length), (designs, length * model.k)]
    return be.map_blocks(of_block, (data, solution), loads, model.dtype)


def solve_wide_ridge(be: Backend, model: Model, data: Data, alpha: Array) -> RidgeSolution:
    """For more columns than rows, through the n x n matrix X Xᵀ + alpha I."""
    return be.run_blocked(_wide, model, data.ndim, data, alpha)


def _wide(be: Backend, model: Model, data: Data, alpha: Array) -> RidgeSolution:
    loads = [*row_loads(data, data.n), (batch_shape((data, alpha), data.ndim), data.n + model.k)]
    return be.map_blocks(
        lambda *block: _wide_block(be, model, *block), (data, alpha), loads, model.dtype
    )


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

    multipliers = be.matvec(basis, be.matvec(basis.mT, y))
    shifted = be.matvec(x, multipliers) * unit[..., None]
    diagonal = be.dot(basis, basis)
    if model.intercept:
        diagonal = diagonal - share[..., 0, :] / (filler * filler + alpha)
        shifted = be.join([y_mean - be.dot(shifted, x_mean)[..., None], shifted])
    keep = weights[..., 0, :] > 0
    left_out = multipliers / xp.where(keep & (diagonal > 0), diagonal, 1.0)
    errors = Errors(
        be.dot(alpha * multipliers, alpha * multipliers),
        be.dot(left_out, left_out),
        be.sum(xp.where(keep, 1 - alpha * diagonal, 0.0)),
        be.cast(counts.nobs <= int(model.intercept), be.default_int),
    )

    finite = be.all(be.all(xp.isfinite(raw.whitened(raw.x(None)))))
    finite = finite & be.all(xp.isfinite(raw.y(None)))[..., 0]
    status = dual.response.status & VOID | be.flag(~finite, NONFINITE)
    status = status | be.flag(counts.nobs == 0, TOO_FEW_ROWS)
    if counts.negative_weights is not None:
        status = status | be.flag(counts.negative_weights > 0, INVALID)
    unpenalised = alpha[..., 0] == 0
    trouble = be.flag(size == 0, CONSTANT_Y) | be.flag(unpenalised, RANK_DEFICIENT)
    aliased = be.broadcast(unpenalised[..., None], (*unpenalised.shape, model.k))
    params = unshift(be, origins.x, shifted, 0 if origins.y is None else origins.y)
    return RidgeSolution(
        Design(origins.x, None, aliased), origins.y, params, shifted, unit,
        be.dot(y, y), errors, counts.nobs, xp.where(status == 0, trouble, status),
    )  # fmt: skip
