"""Fitted values for any rows, and their intervals."""

import math

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Model, Operand
from manyfit._layouts.columns import apply
from manyfit._layouts.rows import Rows
from manyfit._lstsq.dependence import NewRows, breaks_dependence
from manyfit._lstsq.solution import Design, shifted_params
from manyfit._stats.inference import Statistics
from manyfit._tree import Array, joint_shape


def new_rows(
    backend: Backend, design: Design, x: tuple[Operand, ...], like: Array, constant: Array = None
) -> tuple[Array, Array]:
    """[1, X - origin] as (..., k, m), and which rows (..., m) have no prediction.

    With the weights by which X makes a `constant`, a row's own takes the place of 1.
    """
    xp, model = backend.xp, Model(design.origin is not None, False, like.dtype, ())
    columns = Rows(backend, model, Data(x, None)).all_x(design.origin)
    unknown = ~la.all(xp.isfinite(columns).mT)
    for operand in x:
        if operand.missing is not None:
            unknown = unknown | xp.any(operand.missing, axis=-1)
    columns = la.finite(columns)
    if constant is not None:
        origin = la.pad(design.origin, 1, -1, before=True)
        excess = plane(backend, la.dot(constant, design.origin) - 1, constant, columns[..., 1:, :])
        columns = (
            columns
            + la.with_first(-origin, xp.ones_like(origin[..., 0]))[..., None] * excess[..., None, :]
        )
    if design.basis is None or not backend.may_hold(design.aliased):
        return columns, unknown
    fixed = backend.stop_gradient((design, columns))
    if not backend.compiles:
        return columns, unknown | breaks_dependence(NewRows(backend), *fixed)
    shape = (*joint_shape(design.aliased.shape[:-1], columns.shape[:-2]), columns.shape[-1])
    broken = backend.apply_where(
        xp.any(design.aliased),
        lambda _: breaks_dependence(NewRows(backend), *fixed),
        xp.zeros(shape, bool),
        1,
    )
    return columns, unknown | broken


def plane(backend: Backend, level: Array | None, shifted: Array, columns: Array) -> Array:
    """Fitted values (..., m) from coefficients about the origins."""
    values = apply(backend, shifted[..., None], columns)[..., 0, :]
    return values if level is None else values + level[..., None]


def _fitted(fit: Statistics, x: tuple[Operand, ...]) -> tuple[Array, Array, Array]:
    backend, response = fit.backend, fit.response
    constant, shifted = fit.solution.constant, shifted_params(fit.design, response)
    columns, unknown = new_rows(
        backend, fit.design, x, response.unit, constant and constant.weights
    )
    if constant is None:
        return plane(backend, response.origin, shifted, columns), columns, unknown
    level = response.origin[..., None] * columns[..., 0, :]  # type: ignore[index]
    return plane(backend, None, shifted, columns) + level, columns, unknown


def predict(fit: Statistics, x: tuple[Operand, ...]) -> Array:
    values, _, unknown = _fitted(fit, x)
    return fit.unless(values, unknown, fit.flagged()[..., None])


def predict_interval(
    fit: Statistics, x: tuple[Operand, ...], tail: Array, weights: Operand | None
) -> tuple[Array, Array]:
    """For the mean, or with `weights` (..., m or 1, 1) for new observations."""
    backend, xp = fit.backend, fit.xp
    values, columns, unknown = _fitted(fit, x)
    z = apply(backend, fit.design.live_basis(), columns).mT
    if weights is None:
        spread = fit.spread(z)
    else:
        given = la.cast(weights.values, fit.dtype)[..., 0]
        unknown = unknown | ~(given > 0)
        if weights.missing is not None:
            unknown = unknown | weights.missing[..., 0]
        noise = 1 / xp.where(given > 0, given, 1.0)
        spread = xp.sqrt(la.dot(z, z) + noise) * fit.sigma[..., None]
    half = spread * (fit.critical(tail) * fit.response.unit)[..., None]
    gaps = (unknown, *fit.is_degenerate(z), *(gap[..., None] for gap in fit.no_inference()))
    return fit.unless(values - half, *gaps), fit.unless(values + half, *gaps)


def interval_without_weights(
    fit: Statistics, x: tuple[Operand, ...], tail: Array, weights: Operand | None
) -> tuple[Array, Array]:
    """For new observations of weight 1. A fit that turns out to be weighted has none."""
    lower, upper = predict_interval(fit, x, tail, weights)
    gaps = () if fit.solution.weighted is None else (fit.solution.weighted[..., None],)
    return fit.unless(lower, *gaps), fit.unless(upper, *gaps)


def nan_where(backend: Backend, gap: Array, values: Array) -> Array:
    return backend.xp.where(gap, math.nan, values)
