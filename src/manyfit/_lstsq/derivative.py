"""The derivative of a solution, in closed form.

Everything follows from how the sums of products of Z = A @ basis and of the residuals r change
while the basis and the coefficients are held fixed. These formulas are themselves differentiable,
which gives the higher orders. Origins and units are constants.
"""

from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Counts, Data, Operand
from manyfit._layouts.rows import Rows
from manyfit._lstsq.solution import (
    Design,
    Response,
    Solution,
    scaled_residuals,
    unshift,
)
from manyfit._tree import Array


class Changes(NamedTuple):
    """Tangents of X (..., p, n), y and the weights. None stands for zero."""

    x: Array | None
    y: Array | None
    weights: Array | None
    log_weights: Array | None


class Tangents(NamedTuple):
    """Tangents of ZᵀWZ, ZᵀWr, rᵀWr and the sum of the log weights. None stands for zero."""

    zz: Array | None
    zr: Array | None
    rr: Array | None
    log_weights: Array | None

    @classmethod
    def of(cls, gram: Array, log_weights: Array | None) -> "Tangents":
        """From the tangent of the cross-products of [Z, r]."""
        return cls(gram[..., :-1, :-1], gram[..., :-1, -1], gram[..., -1, -1], log_weights)


def _total(*terms: Array | None) -> Array | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def row_changes(rows: Rows, data: Data, tangents: Data) -> Changes:
    """The tangents of a block's retained rows."""
    xp, model = rows.backend.xp, rows.model
    x = None
    if any(operand.values is not None for operand in tangents.x):
        blocks = [
            xp.zeros_like(operand.values) if change.values is None else change.values
            for operand, change in zip(data.x, tangents.x, strict=True)
        ]
        x = rows.masked(la.stack([la.cast(v.mT, model.dtype) for v in blocks]))

    def column(operand: Operand | None) -> Array | None:
        if operand is None or operand.values is None:
            return None
        return rows.masked(la.cast(operand.values.mT, model.dtype))

    weights = column(tangents.weights)
    logs = (
        None if weights is None else weights / xp.where(rows.row_weights() > 0, rows.weights, 1.0)
    )
    return Changes(x, column(tangents.y), weights, logs)


def row_tangents(rows: Rows, data: Data, tangents: Data, solution: Solution) -> Tangents:
    design, response = solution[:2]
    change = row_changes(rows, data, tangents)
    basis, x = design.live_basis(), rows.predictors(design.origin)
    first = int(solution.intercept)
    residuals = scaled_residuals(rows, solution, *x)

    moved = None
    if change.x is not None:
        moved = rows.apply(-response.params[..., first:, None], change.x)
    moved = _total(moved, change.y)
    if moved is not None:
        moved = rows.weighted(moved) / rows.spread(response.unit[..., None])
        moved = la.only(rows.spread(response.answered[..., None]), moved)
    reweighted = None if change.weights is None else change.weights * residuals
    if moved is None and reweighted is None:
        return Tangents(None, None, None, None)

    pull = _total(moved, reweighted)
    xr = la.join([rows.cross(columns, pull)[..., 0] for columns in x])
    if change.x is not None:
        # Taken afresh, so that the two parts of a gradient are added in the layout of X.
        again = row_changes(rows, data, tangents).x
        xr = xr + rows.cross(again, rows.weighted(residuals))[..., 0]
    if first:
        xr = la.join([rows.sum(pull), xr])
    rr = rows.dot(_total(moved, moved, reweighted), residuals)

    zz = None
    wanted = rows.backend.is_differentiated(design.basis, response.effects)
    if wanted and (change.x is not None or change.weights is not None):
        z, slopes = rows.apply(basis, rows.x(design.origin)), basis[..., first:, :]
        half = _total(
            None if change.x is None else rows.weighted(rows.apply(slopes, change.x)),
            None if change.weights is None else z * change.weights / 2,
        )
        zz = rows.cross(z, half)
        zz = zz + zz.mT
    logs = None if change.log_weights is None else rows.sum(change.log_weights)[..., 0]
    return Tangents(zz, la.matvec(basis.mT, xr), rr, logs)


def solution_tangent(
    backend: Backend, solution: Solution, sums: Tangents, penalty_change: Array | None = None
) -> Solution:
    xp, (design, response) = backend.xp, solution[:2]
    basis, k = design.live_basis(), design.aliased.shape[-1]
    zz, zr, rr = sums[:3]
    if penalty_change is not None:
        first = int(solution.intercept)
        rows = basis[..., first:, :]
        slopes = response.params[..., first:] / response.unit[..., None]
        zz = _total(zz, penalty_change[..., None, None] * la.matmul(rows.mT, rows))
        zr = _total(zr, -penalty_change[..., None] * la.matvec(rows.mT, slopes))
        rr = _total(rr, penalty_change * la.dot(slopes, slopes))
    if zr is None:
        return Solution(None, None, None)  # type: ignore[arg-type]

    params = unshift(design.origin, la.matvec(basis, zr) * response.unit[..., None])
    effects, basis_change = zr, None
    if zz is not None:
        # Z stays orthonormal and the basis triangular if it changes by -basis @ upper.
        upper = xp.triu(zz) - zz * la.eye(backend, k, zz.dtype) / 2
        basis_change, effects = -la.matmul(basis, upper), zr + la.matvec(upper, response.effects)
    return Solution(
        Design(None, basis_change, None),
        Response(None, None, params, effects, rr, None),
        Counts(None, None if solution.counts.log_weights is None else sums.log_weights),
    )
