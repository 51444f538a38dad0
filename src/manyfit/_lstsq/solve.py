"""From cross-products to a solution: in plain precision with a check, and in doubled precision.

A remainder is what is left of a column, or of y, after projecting out earlier columns. Its sum of
squares is a difference of larger terms, and their size relative to it is the factor by which
rounding errors grow. The check bounds that loss.
"""

from manyfit import _linalg as la
from manyfit._backends import Backend, backend_of
from manyfit._data import Counts, Model, Origins, Scales, Sums
from manyfit._kernels import primitive
from manyfit._layouts.products import rescaled
from manyfit._linalg import cholesky, doubled
from manyfit._linalg.cholesky import Factor
from manyfit._lstsq.solution import Design, Response, Solution, unshift
from manyfit._status import (
    CONSTANT_Y,
    INVALID,
    NEEDS_DOUBLED,
    NEEDS_RESIDUALS,
    NONFINITE,
    TOO_FEW_ROWS,
    VOID,
)
from manyfit._tree import Array, tree_map

solve_normal = primitive(cholesky.solve_normal)


def solve_plain(backend: Backend, model: Model, sums: Sums, penalty: Array | None) -> Solution:
    """Fits that fail the check are marked in `status`."""
    if penalty is not None:
        sums = _with_ridge(backend, sums, _on_slopes(backend, model, backend.xp.abs(penalty)))
    factor = solve_normal(backend, sums.xx, sums.xy, sums.yy, None)
    design_passes, status = _check(backend, model, sums, factor)
    status = _with_trouble(backend, model, sums, penalty, status)
    params = unshift(sums.origins.x, factor.coefficients, sums.origins.y)
    return _solution(backend, sums, factor, params, design_passes, status)


def _check(backend: Backend, model: Model, sums: Sums, factor: Factor) -> tuple[Array, Array]:
    """Whether the design passes, and the status that says what else each fit needs."""
    xp, limits = backend.xp, la.precision(backend.xp, model.dtype)
    squares, design = la.diagonal(sums.xx), factor.loss <= limits.column_loss
    if not la.is_moderate(squares, limits.smallest):
        design = design & la.all((squares >= limits.smallest) & (squares <= 1 / limits.smallest))
    if sums.origins.x is not None:
        # A column that may be constant up to rounding is for doubled precision to judge.
        share = squares[..., :1] * (4 * limits.aliasing**2 * limits.column_loss)
        design = design & la.all(offset_squares(model, sums.origins.x, share) <= squares[..., 1:])

    # What is left of RSS's terms, after anything that underflow may have touched.
    left = (factor.rss - limits.smallest) / factor.terms
    passes = design & (left > 1 / limits.rss_loss)
    if backend.on_host and not backend.may_hold(~passes):
        return design, la.full(backend, passes.shape, 0, xp.uint8)
    sound = left > 1 / limits.residual_loss
    if sums.origins.y is not None:
        # An origin far from all of y costs the coefficients digits too, and not only RSS.
        sound = sound & (factor.effects[..., 0] ** 2 <= sums.yy * (1 - 1 / limits.rss_loss))
    residuals_do = design & (sound | (sums.yy == 0))
    status = NEEDS_DOUBLED - la.flag(residuals_do, NEEDS_DOUBLED - NEEDS_RESIDUALS)
    return design, status * la.cast(~passes, xp.uint8) if backend.on_host else xp.where(
        passes, 0, status
    )


def _with_trouble(
    backend: Backend, model: Model, sums: Sums, penalty: Array | None, status: Array
) -> Array:
    """`status`, with the bits of fits that have no answer in any precision."""
    xp, (nobs, _, negative) = backend.xp, sums.counts
    if model.min_obs > 1 or backend.may_hold(status):
        # Squares that overflow give infinity. Only the data can make them NaN.
        total = la.sum(la.diagonal(doubled.rounded(sums.xx))) + doubled.rounded(sums.yy)
        status = la.marked(status, xp.isnan(total), NONFINITE)
        status = la.marked(status, nobs < model.min_obs, TOO_FEW_ROWS)
    if negative is not None:
        status = la.marked(status, negative > 0, INVALID)
    if penalty is not None:
        status = la.marked(
            la.marked(status, penalty < 0, INVALID), ~xp.isfinite(penalty), NONFINITE
        )
    return status


def _on_slopes(backend: Backend, model: Model, values: Array) -> Array:
    """Each fit's value for all columns (..., k) but the intercept's."""
    return backend.xp.where(
        la.arange(backend, model.k) >= int(model.intercept), values[..., None], 0.0
    )


def _with_ridge(backend: Backend, sums: Sums, penalties: Array) -> Sums:
    diagonal = la.eye(backend, penalties.shape[-1], backend.xp.bool)
    return sums._replace(xx=sums.xx + backend.xp.where(diagonal, penalties[..., None], 0.0))


# Aliasing


def offset_squares(model: Model, origin: Array, weight: Array) -> Array:
    """What the shift took out of the predictors' sums of squares, as far as it is rounded."""
    if any(model.exact):
        # An exact column is held in two floats. The margin leaves an ok fit 2 or 3 digits.
        backend = backend_of(origin)
        share = 4 * la.precision(backend.xp, model.dtype).eps
        origin = origin * la.asarray(
            backend, [share if e else 1 for e in model.exact], origin.dtype
        )
    return origin * weight * origin


def rounding_noise(backend: Backend, model: Model, squares: Array, origin: Array | None) -> Array:
    """For each column, the sum of squares that the rounding of its values may amount to.

    A remainder is aliased if it is within the noise of the columns that it combines.
    """
    if origin is not None:
        squares = squares + la.pad(
            offset_squares(model, origin, squares[..., :1]), 1, -1, before=True
        )
    return squares * la.precision(backend.xp, model.dtype).aliasing ** 2


def least_penalty(noise: Array) -> Array:
    """Ridge aliases nothing, so a penalty that rounding would swallow is raised above it."""
    return 4 * noise


# Doubled precision


def solve_doubled(backend: Backend, model: Model, sums: Sums, penalty: Array | None) -> Solution:
    """Nothing is left to check, and this alone decides what is aliased."""
    assert sums.scales is not None
    xp, limits, scales = backend.xp, la.precision(backend.xp, model.dtype), sums.scales
    # A column of zeros has no size of its own.
    x_scale = xp.where(
        la.diagonal(doubled.rounded(sums.xx)) + scales.x > limits.smallest, scales.x, 1.0
    )
    if penalty is not None:
        penalties = _on_slopes(backend, model, la.cast(xp.abs(penalty), x_scale.dtype))
        x_scale = xp.maximum(x_scale, doubled.power_of_two(xp.sqrt(penalties)))
        sums = rescaled(sums, Scales(scales.x / x_scale, xp.ones_like(scales.y)))
    scales, origins, yy = Scales(x_scale, scales.y), sums.origins, doubled.rounded(sums.yy)
    if origins.x is not None:
        ones = x_scale[..., :1]
        origins = Origins(origins.x / x_scale[..., 1:] * ones, origins.y / scales.y * ones[..., 0])

    squares = la.diagonal(doubled.rounded(sums.xx))
    floor = xp.maximum(rounding_noise(backend, model, squares, origins.x), limits.smallest)
    if penalty is not None:
        least = least_penalty(
            xp.maximum(rounding_noise(backend, model, squares, None), limits.smallest)
        )
        raised = xp.maximum(penalties / x_scale / x_scale, least)
        sums = _with_ridge(backend, sums, xp.where(penalties > 0, raised, 0.0))
        floor = xp.where(penalties > 0, 0.0, floor)
    factor = solve_normal(backend, sums.xx, sums.xy, sums.yy, floor)

    # Of a perfect fit's RSS, only the rounding of its terms is left, which may be negative.
    paired = isinstance(sums.yy, doubled.Doubled)
    resolution = (limits.eps / 2) ** 2 if paired else la.precision(xp, yy.dtype).eps
    rss = xp.where(factor.rss <= resolution * factor.terms, 0.0, factor.rss)
    explained = factor.effects[..., int(model.intercept) :]
    constant = rss + la.dot(explained, explained) <= limits.aliasing**2 * yy
    varies = ~constant[..., None] | (la.arange(backend, model.k) < int(model.intercept))
    coefficients = doubled.where(varies, factor.coefficients, 0.0)
    params = doubled.rounded(unshift(origins.x, coefficients, origins.y))
    params = la.cast(params * scales.y[..., None] / x_scale, model.dtype)
    factor = factor._replace(
        basis=factor.basis / x_scale[..., None],
        effects=xp.where(varies, factor.effects, 0.0),
        rss=xp.where(constant, 0.0, rss),
    )

    # Scaling has ruled out overflow, so what is not finite comes from the data or is the answer.
    design_finite = xp.isfinite(la.sum(squares))
    finite = xp.isfinite(la.cast(xp.sqrt(yy) * scales.y, model.dtype))
    finite = design_finite & finite & la.all(xp.isfinite(params))
    status = xp.where(finite, la.flag(constant, CONSTANT_Y), NONFINITE)
    status = _with_trouble(backend, model, sums, penalty, status)
    factor = factor._replace(live=factor.live | ~design_finite[..., None])
    solution = _solution(backend, sums, factor, params, design_finite, status)

    def narrowed(array: Array) -> Array:
        return la.cast(array, model.dtype) if array.dtype == x_scale.dtype else array

    return tree_map(narrowed, solution)


def _solution(
    backend: Backend, sums: Sums, factor: Factor, params: Array, usable: Array, status: Array
) -> Solution:
    """`usable` says which designs have a basis."""
    xp, (x_origin, y_origin), basis = backend.xp, sums.origins, factor.basis
    yy, answered = doubled.rounded(sums.yy), None
    if backend.differentiable:
        answered = status & (VOID | NEEDS_DOUBLED) == 0
        yy = xp.where(answered, yy, 0.0)
    measurable = yy > 0
    if not backend.on_host or backend.may_hold(~measurable):
        yy = xp.where(measurable, yy, 1.0)
    unit = norm = xp.sqrt(yy)
    if sums.scales is not None:
        unit = xp.where(measurable, norm * sums.scales.y, 1.0)
    effects, rss = factor.effects / norm[..., None], factor.rss / yy
    if answered is not None:
        x_origin, y_origin = la.finite((x_origin, y_origin))
        basis = xp.where(usable[..., None, None], basis, 0.0)
        params, effects = (xp.where(answered[..., None], v, 0.0) for v in (params, effects))
        rss = xp.where(answered, rss, 0.0)
    if x_origin is not None:
        # Doubled precision chooses its own origins, so fits that it may redo cannot share them.
        x_origin = la.broadcast(x_origin, (*basis.shape[:-2], x_origin.shape[-1]))
        y_origin = la.broadcast(y_origin, status.shape)
    aliased = xp.zeros_like(basis[..., 0], dtype=xp.bool) if factor.live is None else ~factor.live
    return Solution(
        Design(x_origin, basis, aliased),
        Response(y_origin, la.broadcast(unit, status.shape), params, effects, rss, status),
        Counts(sums.counts.nobs, la.finite(sums.counts.log_weights)),
    )
