"""The derivative of a solution, in closed form.

Everything follows from how the sums of products of Z = A @ basis and of the residuals r change
while the basis and the coefficients are held fixed. These formulas are themselves differentiable,
which gives the higher orders. Origins and units are constants.
"""

from typing import NamedTuple

from manyfit._backends import Backend
from manyfit._solver.data import Data, Operand
from manyfit._solver.piece import Piece
from manyfit._solver.solution import Design, Response, Solution, Tally, shifted_params, unshift
from manyfit._tree import Array


class Changes(NamedTuple):
    """Tangents of X (..., p, n), y and the weights. None stands for zero."""

    x: Array | None
    y: Array | None
    weights: Array | None
    log_weights: Array | None


class BasisMoments(NamedTuple):
    """Tangents of ZᵀWZ, ZᵀWr, rᵀWr and the sum of the log weights. None stands for zero."""

    zz: Array | None
    zr: Array | None
    rr: Array | None
    log_weights: Array | None


def _total(*terms: Array | None) -> Array | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def row_changes(piece: Piece, data: Data, tangents: Data) -> Changes:
    """The tangents of a piece's retained rows."""
    be, xp, model = piece.be, piece.be.xp, piece.model
    x = None
    if any(operand.values is not None for operand in tangents.x):
        blocks = [
            xp.zeros_like(operand.values) if change.values is None else change.values
            for operand, change in zip(data.x, tangents.x, strict=True)
        ]
        x = piece.masked(be.stack([(be.cast(v.mT, model.dtype), None) for v in blocks], False))

    def column(operand: Operand | None) -> Array | None:
        if operand is None or operand.values is None:
            return None
        return piece.masked(be.cast(operand.values.mT, model.dtype))

    weights = column(tangents.weights)
    logs = (
        None if weights is None else weights / xp.where(piece.row_weights() > 0, piece.weights, 1.0)
    )
    return Changes(x, column(tangents.y), weights, logs)


def basis_moments(piece: Piece, data: Data, tangents: Data, solution: Solution) -> BasisMoments:
    be, (design, response) = piece.be, solution[:2]
    change = row_changes(piece, data, tangents)
    basis, x = design.live_basis(be), piece.predictors(design.origin)
    first = int(solution.intercept)
    residuals = piece.residuals(design, response, *x)

    moved = None
    if change.x is not None:
        moved = piece.combine(-response.params[..., first:, None], change.x)
    moved = _total(moved, change.y)
    if moved is not None:
        moved = piece.weighted(moved) / piece.spread(response.unit[..., None])
        moved = be.only(piece.spread(response.answered[..., None]), moved)
    reweighted = None if change.weights is None else change.weights * residuals
    if moved is None and reweighted is None:
        return BasisMoments(None, None, None, None)

    pull = _total(moved, reweighted)
    xr = be.join([piece.cross(columns, pull)[..., 0] for columns in x])
    if change.x is not None:
        # Taken afresh, so that the two parts of a gradient are added in the layout of X.
        again = row_changes(piece, data, tangents).x
        xr = xr + piece.cross(again, piece.weighted(residuals))[..., 0]
    if first:
        xr = be.join([piece.sum(pull), xr])
    rr = piece.dot(_total(moved, moved, reweighted), residuals)

    zz = None
    if change.x is not None or change.weights is not None:
        z, rows = piece.combine(basis, piece.x(design.origin)), basis[..., first:, :]
        half = _total(
            None if change.x is None else piece.weighted(piece.combine(rows, change.x)),
            None if change.weights is None else z * change.weights / 2,
        )
        zz = piece.cross(z, half)
        zz = zz + zz.mT
    logs = None if change.log_weights is None else piece.sum(change.log_weights)[..., 0]
    return BasisMoments(zz, be.matvec(basis.mT, xr), rr, logs)


def solution_tangent(
    be: Backend, solution: Solution, moments: BasisMoments, penalty_change: Array | None = None
) -> Solution:
    xp, (design, response) = be.xp, solution[:2]
    basis, k = design.live_basis(be), design.aliased.shape[-1]
    zz, zr, rr = moments[:3]
    if penalty_change is not None:
        first = int(solution.intercept)
        rows, slopes = (
            basis[..., first:, :],
            response.params[..., first:] / response.unit[..., None],
        )
        zz = _total(zz, penalty_change[..., None, None] * be.matmul(rows.mT, rows))
        zr = _total(zr, -penalty_change[..., None] * be.matvec(rows.mT, slopes))
        rr = _total(rr, penalty_change * be.dot(slopes, slopes))
    if zr is None:
        return Solution(None, None, None)  # type: ignore[arg-type]

    params = unshift(be, design.origin, be.matvec(basis, zr) * response.unit[..., None])
    effects, basis_change = zr, None
    if zz is not None:
        # Z stays orthonormal and the basis triangular if it changes by -basis @ upper.
        upper = xp.triu(zz) - zz * be.eye(k, zz.dtype) / 2
        basis_change, effects = -be.matmul(basis, upper), zr + be.matvec(upper, response.effects)
    return Solution(
        Design(None, basis_change, None),
        Response(None, None, params, effects, rr, None),
        Tally(None, moments.log_weights),
    )


def moments_in_basis(
    be: Backend, solution: Solution, change: Array, offset: Array | None
) -> tuple[Array, Array, Array]:
    """The first three `BasisMoments`, from the tangent of the Gram matrix of [1, X, y] - origins.

    `offset` (..., p + 1) is those origins less the solution's own.
    """
    xp, (design, response) = be.xp, solution[:2]
    basis = be.pad(design.live_basis(be), 1, -2)
    params = shifted_params(be, design, response)
    residual = (
        xp.concat([-params, xp.ones_like(params[..., :1])], axis=-1) / response.unit[..., None]
    )
    residual = be.only(response.answered[..., None], residual)
    both = be.stack([(basis.mT, None), (residual[..., None, :], None)], False)
    if offset is not None:
        both = unshift(be, -offset[..., None, :], both)
    moved = be.matmul(both, be.matmul(change, both.mT))
    return moved[..., :-1, :-1], moved[..., :-1, -1], moved[..., -1, -1]
