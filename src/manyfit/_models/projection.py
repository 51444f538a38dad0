"""Each row in a fit's orthonormal basis, with its residual and leverage, at two precisions.

Residuals and 1 - h are differences. Whatever uses them checks what they lost, and takes them in
doubled precision for the fits that fail. Derivatives always come from the plain formulas.
"""

from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Number, Origins, Sums
from manyfit._kernels import primitive
from manyfit._layouts.merge import joint_origin
from manyfit._layouts.products import Visitable, in_pairs
from manyfit._layouts.rows import Rows
from manyfit._linalg import doubled
from manyfit._linalg.cholesky import inverse_factor
from manyfit._linalg.doubled import rounded
from manyfit._lstsq.amplification import Amplification
from manyfit._lstsq.solution import (
    Response,
    Solution,
    combinations,
    scaled_residuals,
    shifted_params,
    unshift,
)
from manyfit._tree import Array, tree_map


class Projection(NamedTuple):
    #: (..., k, n)
    z: Array
    #: (..., 1, n), in the response's unit.
    residuals: Array
    leverage: Array = None
    #: 1 - h, or 1 where `full` says that h is 1.
    rest: Array = None
    full: Array = None
    #: RSS without each row.
    others: Array = None


class Correction(NamedTuple):
    """What the stored solution misses of the exact one."""

    #: To add to the effects, in `unit_of`.
    step: Array
    #: (ZᵀWZ)⁻¹ - I
    excess: Array
    #: 1 - h is rounding noise up to this.
    least_rest: Array
    #: The share of a sum that doubled precision resolves.
    resolution: Array
    #: In the square of `unit_of` and in doubled precision, if the rows at hand are not all.
    rss: Number = None


def limit(backend: Backend, like: Array) -> float:
    """The most that rounding errors may be amplified in plain precision."""
    return 4 * la.precision(backend.xp, like.dtype).rss_loss


def project(rows: Rows, solution: Solution, leverage: bool, others: bool = False) -> Projection:
    """In plain precision. `others` needs all of each fit's rows."""
    xp, x = rows.backend.xp, rows.x(solution.design.origin)
    z, residuals = rows.apply(solution.design.live_basis(), x), scaled_residuals(rows, solution, x)
    if not leverage:
        return Projection(z, residuals)
    hat = la.dot(rows.own(z).mT, z.mT)[..., None, :]
    full = hat >= 1
    result = Projection(z, residuals, hat, xp.where(full, 1.0, 1 - hat), full)
    return result._replace(others=_others(rows, result)) if others else result


def _others(rows: Rows, found: Projection) -> Array:
    squares = rows.own(found.residuals) * found.residuals
    return rows.spread(rows.sum(rows.repeated(squares))) - squares / found.rest


def _others_apart(rows: Rows, found: Projection, exact: Array) -> Array:
    """The same, with the least summed afresh: without an outlier, the rest of RSS is tiny."""
    xp = rows.backend.xp
    least = la.arange(rows.backend, rows.n) == xp.argmin(exact, axis=-1, keepdims=True)
    pull = rows.sum(xp.where(least, rows.own(found.z) * (found.residuals / found.rest), 0.0))
    left = found.residuals + rows.apply(pull[..., None], found.z)
    remaining = xp.where(
        least, 0.0 if rows.copies is None else left * (rows.copies - 1), rows.weighted(left)
    )
    return xp.where(least, rows.spread(rows.sum(remaining * left)), _others(rows, found))


def leverage_loss(rows: Rows, found: Projection, growth: Amplification) -> Array:
    """For each row, the relative error of 1 - h in eps."""
    odds = rows.backend.xp.where(found.full, float("inf"), found.leverage / found.rest)
    return rows.spread(growth.drift[..., None]) * odds


def unit_of(response: Response) -> Array:
    return doubled.power_of_two(response.unit)


@primitive
def exact_combinations(
    backend: Backend, rows: Rows, matrix: Array, columns: Number, origin: Array | None
) -> Number:
    """`rows.apply` to the columns less their origin, in doubled precision. Removed rows are 0."""
    columns = columns if origin is None else columns - rows.spread(origin)
    # A product of pairs is accurate relative to its largest terms, so those are balanced.
    scale = doubled.power_of_two(la.largest(backend.xp.abs(matrix)))
    columns = doubled.scaled(tree_map(rows.masked, columns), rows.spread(scale))
    return rows.apply(doubled.widened(matrix / scale[..., None]), columns)


def _exact_columns(rows: Rows, solution: Solution) -> Number:
    assert rows.y_parts is not None
    design, response = solution[:2]
    matrix = combinations(solution, unit_of(response)).mT
    columns = doubled.of_pair(rows.exactly([*rows.x_parts, rows.y_parts], solution.intercept, None))
    origin = joint_origin(Origins(design.origin, response.origin))
    return exact_combinations(rows.backend, rows, matrix, columns, origin)


@in_pairs
def _products(rows: Rows, solution: Solution) -> Sums:
    columns = rows.whitened(_exact_columns(rows, solution))
    return Sums.of(Origins(), rows.cross(columns, columns), None)  # type: ignore[arg-type]


def correction(
    fits: Visitable, solution: Solution, growth: Amplification, penalty: Array | None = None
) -> Correction:
    solution, penalty = fits.backend.stop_gradient((solution, penalty))
    sums = fits.constant().reduce(_products, solution)
    return correction_from(fits.backend, sums, solution, growth, penalty)


def correction_from(
    backend: Backend, sums: Sums, solution: Solution, growth: Amplification, penalty: Array | None
) -> Correction:
    """`sums` are those of Z and the residuals, in doubled precision."""
    xp, dtype, first = backend.xp, solution.response.unit.dtype, int(solution.intercept)
    limits, k = la.precision(xp, dtype), sums.xy.shape[-1]
    gram, cross = sums.xx, sums.xy
    if penalty is not None and k > first:
        # A penalty acts as one more row for each slope.
        slopes = doubled.widened(combinations(solution, unit_of(solution.response))[..., first:-1])
        slopes = slopes * xp.sqrt(xp.abs(penalty))[..., None, None]
        more = doubled.cross(slopes, slopes)
        gram, cross = gram + more[..., :-1, :-1], cross + more[..., :-1, -1]
    eye = la.eye(backend, k, dtype)
    error = la.cast(rounded(gram - xp.where(solution.design.aliased[..., None], 0.0, eye)), dtype)
    basis, live = inverse_factor(
        backend, eye + error, xp.ones_like(error[..., 0]) * limits.eps**0.5
    )
    basis = xp.where(live[..., None, :], basis, 0.0)
    inverse = la.matmul(basis, basis.mT)
    resolution = 32 * limits.eps**2 * growth.drift
    least = xp.minimum(limits.aliasing**2 * growth.loss, limits.eps**0.5)
    if penalty is not None:
        # With a penalty, every row can be left out, as far as precision reaches.
        least = xp.where(penalty > 0, resolution, least)
    step = la.matvec(inverse, la.cast(rounded(cross), dtype))
    return Correction(step, -la.matmul(error, inverse), least, resolution)


def with_derivative(backend: Backend, exact: Any, plain: Any) -> Any:
    """The values of `exact`, which change as those of `plain()` do."""
    if backend.blocked:
        return exact
    plain = backend.barrier(plain())
    changes = tree_map(lambda array: array - backend.stop_gradient(array), plain)
    return tree_map(backend.xp.add, la.finite(exact), changes)


def project_exactly(
    rows: Rows, solution: Solution, fix: Correction, leverage: bool, others: bool = False
) -> Projection:
    backend, xp, dtype = rows.backend, rows.backend.xp, rows.model.dtype
    fixed, constant = backend.stop_gradient(solution), rows.constant()

    def plain(number: Number) -> Array:
        return la.cast(rounded(number), dtype)

    columns = _exact_columns(constant, fixed)
    z, ratio = columns[..., :-1, :], unit_of(fixed.response) / fixed.response.unit
    residuals = columns[..., -1:, :] - rows.apply(fix.step[..., None], plain(z))
    more, ratio = rows.apply(fix.excess, plain(z)), rows.spread(ratio[..., None])
    found = Projection(plain(z) + more, plain(residuals) * ratio)
    if leverage:
        white = constant.own(z, root=True)
        hat = doubled.total(tree_map(lambda part: part.mT, white * white))[..., None, :]
        hat = hat + la.dot(constant.own(plain(z)).mT, more.mT)[..., None, :]
        full = plain(-hat + 1.0) <= rows.spread(fix.least_rest[..., None])
        rest = doubled.where(~full, -hat + 1.0, 1.0)
        found = found._replace(leverage=plain(hat), rest=plain(rest))
    if others:
        errors, every = constant.own(residuals, root=True), constant.whitened(residuals)
        rss = rows.cross(every, every) if fix.rss is None else fix.rss[..., None, None]
        left = plain(-(errors * errors / rest) + rss)
        noise = rows.spread(fix.resolution[..., None]) / 16 * plain(rss)
        found = found._replace(others=xp.where(left > noise, left, 0.0) * ratio * ratio)

    def by_plain_formulas() -> Projection:
        own = project(rows, solution, leverage)
        if not leverage:
            return own
        own = own._replace(rest=xp.where(full, 1.0, 1 - own.leverage), full=None)
        if not others:
            return own
        inner = with_derivative(backend, found._replace(others=None), lambda: own)
        return own._replace(others=_others_apart(rows, inner, found.others))

    found = with_derivative(backend, found, by_plain_formulas)
    return found._replace(full=full) if leverage else found


def exact_params(backend: Backend, solution: Solution, fix: Correction) -> Array:
    design, response = backend.stop_gradient(solution)[:2]
    step = fix.step * unit_of(response)[..., None]
    shifted = doubled.widened(shifted_params(design, response))
    params = unshift(design.origin, shifted + la.matvec(design.live_basis(), step), response.origin)
    exact = la.cast(rounded(params), step.dtype)
    return with_derivative(backend, exact, lambda: solution.response.params)
