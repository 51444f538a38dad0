"""Fitted values for any rows, and their intervals."""

import math

from manyfit._backends import Backend
from manyfit._solver.data import Data, Model, Operand
from manyfit._solver.piece import Piece
from manyfit._solver.precision import precision
from manyfit._solver.solution import Design, shifted_params
from manyfit._stats.inference import Statistics
from manyfit._tree import Array


def new_rows(
    be: Backend, design: Design, x: tuple[Operand, ...], like: Array
) -> tuple[Array, Array]:
    """[1, X - origin] as (..., k, m), and which rows (..., m) have no prediction."""
    xp, model = be.xp, Model(design.origin is not None, False, like.dtype, ())
    columns = Piece(be, model, Data(x, None)).all_x(design.origin)
    unknown = ~be.all(xp.isfinite(columns).mT)
    for operand in x:
        if operand.missing is not None:
            unknown = unknown | xp.any(operand.missing, axis=-1)
    columns = be.finite(columns)
    if design.basis is not None:
        fixed = be.constant((design, columns))
        unknown = be.widened(unknown, design.aliased, lambda: _breaks_dependence(be, *fixed))
    return columns, unknown


def _breaks_dependence(be: Backend, design: Design, columns: Array) -> Array:
    """Whether a row departs from an aliased column's dependence by more than rounding could."""
    xp, aliased = be.xp, design.aliased[..., None]
    z, size = be.combine(design.basis, columns), xp.abs(columns)
    if design.origin is not None:
        size = size + be.pad(xp.abs(design.origin), 1, -1, before=True)[..., None]
    # The dependence is known only up to the training rows' noise, which extrapolation magnifies.
    magnified = be.norm(xp.where(aliased, 0.0, z).mT)[..., None, :]
    rounding = precision(xp, z.dtype).aliasing * be.combine(xp.abs(design.basis), size)
    return xp.any(aliased & ~(xp.abs(z) <= 2 * (magnified + rounding)), axis=-2)


def plane(be: Backend, level: Array | None, shifted: Array, columns: Array) -> Array:
    """Fitted values (..., m) from coefficients about the origins."""
    values = be.combine(shifted[..., None], columns)[..., 0, :]
    return values if level is None else values + level[..., None]


def _fitted(fit: Statistics, x: tuple[Operand, ...]) -> tuple[Array, Array, Array]:
    be, response = fit.be, fit.response
    columns, unknown = new_rows(be, fit.design, x, response.unit)
    return (
        plane(be, response.origin, shifted_params(be, fit.design, response), columns),
        columns,
        unknown,
    )


def predict(fit: Statistics, x: tuple[Operand, ...]) -> Array:
    values, _, unknown = _fitted(fit, x)
    return fit.unless(values, unknown, fit.flagged()[..., None])


def predict_interval(
    fit: Statistics, x: tuple[Operand, ...], tail: Array, weights: Operand | None
) -> tuple[Array, Array]:
    """For the mean, or with `weights` (..., m or 1, 1) for new observations."""
    be, xp = fit.be, fit.xp
    values, columns, unknown = _fitted(fit, x)
    z = be.combine(fit.design.live_basis(be), columns).mT
    if weights is None:
        spread = fit.spread(z)
    else:
        given = be.cast(weights.values, fit.dtype)[..., 0]
        unknown = unknown | ~(given > 0)
        if weights.missing is not None:
            unknown = unknown | weights.missing[..., 0]
        noise = 1 / xp.where(given > 0, given, 1.0)
        spread = xp.sqrt(be.dot(z, z) + noise) * be.sqrt(fit.variance)[..., None]
    half = spread * (fit.critical(tail) * fit.response.unit)[..., None]
    gaps = (unknown, *(gap[..., None] for gap in fit.no_inference()))
    return fit.unless(values - half, *gaps), fit.unless(values + half, *gaps)


def nan_where(be: Backend, gap: Array, values: Array) -> Array:
    return be.xp.where(gap, math.nan, values)
