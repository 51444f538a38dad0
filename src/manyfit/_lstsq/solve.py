"""From cross-products to a solution: in plain precision with a check, and in doubled precision."""

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Counts, Model, Origins, Scales, Sums
from manyfit._kernels import per_fit, primitive
from manyfit._layouts.products import rescaled
from manyfit._linalg import cholesky, doubled
from manyfit._linalg.cholesky import Factor
from manyfit._linalg.doubled import rounded
from manyfit._lstsq.check import check, least_penalty, rounding_noise
from manyfit._lstsq.solution import Design, Response, Solution, unshift
from manyfit._status import CONSTANT_Y, INVALID, NEEDS_DOUBLED, NONFINITE, TOO_FEW_ROWS, VOID
from manyfit._tree import Array, tree_map

solve_normal = primitive(per_fit(cholesky.solve_normal))


@per_fit
def solve_plain(backend: Backend, model: Model, sums: Sums, penalty: Array | None) -> Solution:
    """Fits that fail the check are marked in `status`."""
    if penalty is not None:
        sums = _with_ridge(backend, sums, _on_slopes(backend, model, penalty))
    factor = solve_normal(backend, sums.xx, sums.xy, sums.yy, None)
    design_passes, status = check(backend, model, sums, factor)
    status = _with_trouble(backend, model, sums, penalty, status)
    params = unshift(sums.origins.x, factor.coefficients, sums.origins.y)
    return _solution(backend, model, sums, factor, params, design_passes, status)


@per_fit
def solve_doubled(backend: Backend, model: Model, sums: Sums, penalty: Array | None) -> Solution:
    """Nothing is left to check, and this alone decides what is aliased."""
    assert sums.scales is not None
    xp, limits = backend.xp, la.precision(backend.xp, model.dtype)
    (x_scale, y_scale), origins, squares = sums.scales, sums.origins, la.diagonal(rounded(sums.xx))
    # A column of zeros has no size of its own.
    x_scale = xp.where(squares + x_scale > limits.smallest, x_scale, 1.0)
    if penalty is not None:
        penalties = _on_slopes(backend, model, la.cast(penalty, x_scale.dtype))
        x_scale = xp.maximum(x_scale, doubled.power_of_two(xp.sqrt(penalties)))
        sums = rescaled(sums, Scales(sums.scales.x / x_scale, xp.ones_like(y_scale)))
        squares = la.diagonal(rounded(sums.xx))
    if origins.x is not None:
        ones = x_scale[..., :1]
        origins = Origins(origins.x / x_scale[..., 1:] * ones, origins.y / y_scale * ones[..., 0])

    floor = rounding_noise(backend, model, squares, origins.x, squares[..., :1])
    if penalty is not None:
        least = least_penalty(rounding_noise(backend, model, squares))
        raised = xp.maximum(penalties / x_scale / x_scale, least)
        sums = _with_ridge(backend, sums, xp.where(penalties > 0, raised, 0.0))
        floor = xp.where(penalties > 0, 0.0, floor)
    factor = solve_normal(backend, sums.xx, sums.xy, sums.yy, floor)
    factor, constant = _without_noise(backend, model, sums, factor)
    params = rounded(unshift(origins.x, factor.coefficients, origins.y))
    params = la.cast(params * y_scale[..., None] / x_scale, model.dtype)

    # Scaling has ruled out overflow, so what is not finite comes from the data or is the answer.
    usable = xp.isfinite(la.sum(squares))
    length = la.cast(xp.sqrt(rounded(sums.yy)) * y_scale, model.dtype)
    finite = usable & xp.isfinite(length) & la.all(xp.isfinite(params))
    status = xp.where(finite, la.flag(constant, CONSTANT_Y), NONFINITE)
    status = _with_trouble(backend, model, sums, penalty, status)
    basis, live = factor.basis / x_scale[..., None], factor.live | ~usable[..., None]
    factor = factor._replace(basis=basis, live=live)
    solution = _solution(backend, model, sums, factor, params, usable, status)
    return tree_map(lambda a: la.cast(a, model.dtype) if a.dtype == basis.dtype else a, solution)


def _without_noise(
    backend: Backend, model: Model, sums: Sums, factor: Factor
) -> tuple[Factor, Array]:
    """The factor with 0 for what only rounding is left of, and whether y is constant."""
    xp, limits = backend.xp, la.precision(backend.xp, model.dtype)
    paired, first = isinstance(sums.yy, doubled.Doubled), int(model.intercept)
    resolution = (limits.eps / 2) ** 2 if paired else la.precision(xp, sums.yy.dtype).eps
    rss = xp.where(factor.rss <= resolution * factor.terms, 0.0, factor.rss)
    tss = rss + la.dot(factor.effects[..., first:], factor.effects[..., first:])
    constant = tss <= limits.aliasing**2 * rounded(sums.yy)
    kept = ~constant[..., None] | (la.arange(backend, model.k) < first)
    effects, coefficients = (doubled.where(kept, v, 0.0) for v in factor[2:4])
    rss = xp.where(constant, 0.0, rss)
    return factor._replace(effects=effects, coefficients=coefficients, rss=rss), constant


def _on_slopes(backend: Backend, model: Model, penalty: Array) -> Array:
    """Each fit's penalty on each column (..., k), which is 0 on the intercept's."""
    slopes = la.arange(backend, model.k) >= int(model.intercept)
    return backend.xp.where(slopes, backend.xp.abs(penalty)[..., None], 0.0)


def _with_ridge(backend: Backend, sums: Sums, penalties: Array) -> Sums:
    diagonal = la.eye(backend, penalties.shape[-1], backend.xp.bool)
    return sums._replace(xx=sums.xx + backend.xp.where(diagonal, penalties[..., None], 0.0))


def _with_trouble(
    backend: Backend, model: Model, sums: Sums, penalty: Array | None, status: Array
) -> Array:
    """`status`, with the bits of fits that have no answer in any precision."""
    xp, (nobs, _, negative, _) = backend.xp, sums.counts
    if model.min_obs > 1 or backend.may_hold(status):
        # Squares that overflow give infinity. Only the data can make them NaN.
        total = la.sum(la.diagonal(rounded(sums.xx))) + rounded(sums.yy)
        status = la.marked(status, xp.isnan(total), NONFINITE)
        status = la.marked(status, nobs < model.min_obs, TOO_FEW_ROWS)
    if negative is not None:
        status = la.marked(status, negative > 0, INVALID)
    if penalty is not None:
        status = la.marked(status, penalty < 0, INVALID)
        status = la.marked(status, ~xp.isfinite(penalty), NONFINITE)
    return status


def _solution(
    backend: Backend,
    model: Model,
    sums: Sums,
    factor: Factor,
    params: Array,
    usable: Array,
    status: Array,
) -> Solution:
    """`usable` says which designs have a basis."""
    xp, (x_origin, y_origin) = backend.xp, sums.origins
    basis, effects, rss, yy = factor.basis, factor.effects, factor.rss, rounded(sums.yy)
    logs = None if model.weight_type == "frequency" else sums.counts.log_weights
    if backend.differentiable and backend.may_hold(status):
        # A NaN that is stored would spoil the derivatives of all fits.
        answered = status & (VOID | NEEDS_DOUBLED) == 0
        x_origin, y_origin, logs = tree_map(
            lambda values: xp.where(xp.isfinite(values), values, 0.0), (x_origin, y_origin, logs)
        )
        basis = xp.where(usable[..., None, None], basis, 0.0)
        params, effects = (xp.where(answered[..., None], v, 0.0) for v in (params, effects))
        rss, yy = (xp.where(answered, v, 0.0) for v in (rss, yy))
    measurable = yy > 0
    if not backend.on_host or backend.may_hold(~measurable):
        yy = xp.where(measurable, yy, 1.0)
    unit = norm = xp.sqrt(yy)
    if sums.scales is not None:
        unit = xp.where(measurable, norm * sums.scales.y, 1.0)
    if x_origin is not None:
        # Doubled precision chooses its own origins, so fits that it may redo cannot share them.
        x_origin = la.broadcast(x_origin, (*basis.shape[:-2], x_origin.shape[-1]))
        y_origin = la.broadcast(y_origin, status.shape)
    none = la.full(backend, basis.shape[:-1], False, xp.bool)
    unit, effects = la.broadcast(unit, status.shape), effects / norm[..., None]
    return Solution(
        Design(x_origin, basis, none if factor.live is None else ~factor.live),
        Response(y_origin, unit, params, effects, rss / yy, status),
        Counts(sums.counts.nobs, logs, None, () if model.weight_type == "absolute" else None),
    )
