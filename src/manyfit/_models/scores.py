"""What a second pass over the rows finds of the errors, with its own check and fallback."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend, backend_of
from manyfit._backends.base import at
from manyfit._data import Index
from manyfit._kernels import per_fit
from manyfit._layouts.products import Visitable, in_pairs
from manyfit._layouts.rows import Rows
from manyfit._lstsq.amplification import Amplification, amplification
from manyfit._lstsq.solution import Effective, Sandwich, Solution, scaled_residuals
from manyfit._models import projection, residuals
from manyfit._models.projection import Correction, limit, project, project_exactly
from manyfit._models.sandwich import Covariance, Meat, careful_root, meat_of, plain_root
from manyfit._status import FULL_LEVERAGE
from manyfit._tree import Array

# Sums a function of rows, arguments for each fit and the clusters, over all rows.
Visit = Callable[..., Any]
# All rows of the fits at an index, and their clusters, or None if the rows come in blocks.
Whole = Callable[[Index], tuple[Rows, Array] | None]


class Estimate(NamedTuple):
    sandwich: Sandwich | None
    effective: Effective | None
    #: The response's, which doubled precision may have improved.
    params: Array
    status: Array


class Found(NamedTuple):
    root: Array
    scale: Array
    tally: Array | None
    params: Array


@functools.lru_cache(maxsize=64)
def _plain_meat(covariance: Covariance) -> Callable[..., tuple[Meat, Array | None]]:
    """A primitive for the meat, and the number of rows whose 1 - h is imprecise."""

    def sums(rows: Rows, solution: Solution, growth: Amplification, codes: Array = None) -> Any:
        found, pivotal = project(rows, solution, covariance.needs_leverage), None
        if covariance.needs_leverage:
            most = limit(rows.backend, found.rest)
            pivotal = rows.count(projection.leverage_loss(rows, found, growth) > most)
        return meat_of(rows, covariance, found, codes), pivotal

    return sums


@per_fit
def _checked(
    backend: Backend,
    covariance: Covariance,
    solution: Solution,
    growth: Amplification,
    meat: Meat,
    pivotal: Array | None,
) -> tuple[Found, Array]:
    """What plain precision finds, and the fits for which that is not enough."""
    design, response, counts, *_ = solution
    most = limit(backend, response.unit)
    meat = meat._replace(matrix=la.only(response.answered[..., None, None], meat.matrix))
    (root, rank, inverse), scale = plain_root(backend, meat, design.aliased), meat.scale(backend)
    # Rounding errors are squared in the meat, and come in through each residual.
    squared, parts = scale, la.cast(counts.nobs, scale.dtype)
    if covariance.kind == "cluster":
        squared, parts = la.largest(la.diagonal(meat.matrix)), la.cast(meat.tally, scale.dtype)
    elif covariance.kind == "HAC":
        parts = backend.xp.maximum(parts / (covariance.size + 1), 1.0)
    noise, inverse = scale + growth.terms * growth.loss / parts, inverse / root.shape[-1]
    passes = (squared * inverse <= most / 4) & (noise * inverse <= most**2)
    regular = rank == la.count(~design.aliased)
    if covariance.kind == "cluster" and scale.dtype != backend.float32:
        # Few clusters make the meat singular. Its rank is known, but more of it counts as noise.
        scale = backend.xp.where(regular, scale, scale * most**2)
        regular = regular | (rank + 1 == meat.tally)
    failed = ~(passes & regular) & (response.unexplained > 0)
    failed = failed if pivotal is None else failed | (pivotal > 0)
    count = None if meat.tally is None else la.broadcast(meat.tally, failed.shape)
    return Found(root, scale, count, la.copy(response.params)), failed & response.answered


def _careful(
    covariance: Covariance,
    fits: Visitable,
    whole: tuple[Rows, Array] | None,
    solution: Solution,
    growth: Amplification,
) -> Found:
    backend, k, leverage = fits.backend, fits.model.k, covariance.needs_leverage
    fix = projection.correction(fits, solution, growth)
    found = None if whole is None else project_exactly(whole[0], solution, fix, leverage)

    @in_pairs
    def sums(rows: Rows, solution: Solution, fix: Correction, mixing: Array) -> Meat:
        return meat_of(
            rows, covariance, project_exactly(rows, solution, fix, leverage), None, mixing
        )

    def meat_under(mixing: Array) -> Meat:
        if whole is None or found is None:
            return fits.reduce(sums, solution, fix, mixing)
        return meat_of(whole[0], covariance, found, whole[1], mixing)

    eye = la.broadcast(la.eye(backend, k, fits.model.dtype), (*fix.step.shape, k))
    root, meat = careful_root(backend, meat_under, eye)
    count = None if meat.tally is None else la.broadcast(meat.tally, root.shape[:-2])
    return Found(root, meat.scale(backend), count, projection.exact_params(backend, solution, fix))


def _fused_meat(
    covariance: Covariance, solution: Solution, growth: Amplification, sums: Any
) -> tuple[Meat, Array | None] | None:
    """What `_plain_meat` gives, from the sums of the kernel `score_products`."""
    if sums is None:
        return None
    (matrix, squares, more), backend = sums, backend_of(growth.drift)
    tally, matrix = more[..., 0], (matrix + matrix.mT) / 2 if covariance.kind == "HAC" else matrix
    if covariance.needs_leverage:
        precise = growth.drift * tally < limit(backend, tally) * (1 - tally)
        return Meat(matrix, None, la.cast(tally >= 1, backend.default_int)), ~precise
    clusters = la.cast(tally, backend.default_int) if covariance.kind == "cluster" else None
    return Meat(matrix, squares if covariance.couples_rows else None, clusters), None


def _sandwich(
    covariance: Covariance,
    fits: Visitable,
    visit: Visit,
    whole: Whole,
    solution: Solution,
    picks: bool,
    sums: Any,
) -> Estimate:
    backend, xp, growth = fits.backend, fits.backend.xp, amplification(fits.backend, solution)
    meat = _fused_meat(covariance, solution, growth, sums) or visit(
        _plain_meat(covariance), solution, growth
    )
    found, failed = _checked(backend, covariance, solution, growth, *meat)

    def redo(index: Index) -> Found:
        return _careful(
            covariance, fits.at(index), whole(index), *at(backend, index, (solution, growth))
        )

    size = fits.fallback_size(copies=16)
    found = backend.apply_where(failed if picks else xp.any(failed), redo, found, size)
    return finished(backend, covariance, solution, growth, found)


def finished(
    backend: Backend,
    covariance: Covariance,
    solution: Solution,
    growth: Amplification,
    found: Found,
) -> Estimate:
    xp, kind, response = backend.xp, covariance.kind, solution.response
    root, scale, count, params = found

    def ratio(above: Array, below: Array) -> Array:
        return la.cast(xp.maximum(above, 1), root.dtype) / la.cast(xp.maximum(below, 1), root.dtype)

    # R's small-sample factors.
    nobs, status = solution.counts.nobs, response.status
    df_resid, factor = nobs - la.count(~solution.design.aliased), xp.ones_like(scale)
    if kind == "HC1":
        factor = xp.sqrt(ratio(nobs, df_resid))
    elif kind == "cluster":
        factor = xp.sqrt(ratio(nobs - 1, df_resid) * ratio(count, count - 1))  # type: ignore[operator]
    elif count is not None:
        status = status | la.flag((count > 0) & response.answered, FULL_LEVERAGE)
    eps, varies = la.precision(xp, root.dtype).eps, response.answered & (response.unexplained > 0)
    root = xp.where(varies[..., None, None], root * factor[..., None, None], 0.0)
    # If the residuals are all rounding, so is every variance, and none is singled out.
    imperfect = varies & (response.unexplained > (4 * eps) ** 2 * growth.uncentred)
    noise = xp.where(imperfect, 32 * eps * xp.sqrt(scale) * factor, 0.0)
    return Estimate(
        Sandwich(root, noise, count if kind == "cluster" else None), None, params, status
    )


def autocorrelation(
    backend: Backend, n: Array, squares: Array, lagged: Array, pairs: Array
) -> Array:
    xp, below = backend.xp, squares * pairs
    rho = lagged * (n - 1) / xp.where(below > 0, below, 1.0)
    return xp.where(rho > 0, xp.minimum(rho, 1.0), 0.0)


def _of_errors(rows: Rows, errors: Array) -> Array:
    """Of neighbouring retained rows, from 0 to 1."""
    errors, keep = rows.whitened(errors), la.cast(rows.row_weights() > 0, errors.dtype)
    sums = (rows.dot(errors, errors), rows.dot(errors, rows.earlier(errors, 1)))
    return autocorrelation(
        rows.backend, rows.dot(keep, keep), *sums, rows.dot(keep, rows.earlier(keep, 1))
    )


def _plain_autocorrelation(rows: Rows, solution: Solution, _: None) -> Array:
    x = rows.predictors(solution.design.origin)
    return _of_errors(rows, scaled_residuals(rows, solution, *x))


def _effective(
    fits: Visitable, visit: Visit, whole: Whole, solution: Solution, picks: bool, sums: Any
) -> Estimate:
    backend, growth = fits.backend, amplification(fits.backend, solution)

    def redo(index: Index) -> Array:
        rows, own = whole(index)[0], at(backend, index, (solution, growth))  # type: ignore[index]
        return _of_errors(rows, residuals.exactly(fits.at(index), rows, *own))

    failed = residuals.cancels(backend, solution, growth)
    rho = (
        visit(_plain_autocorrelation, solution)
        if sums is None
        else autocorrelation(backend, *backend.xp.unstack(sums[2], axis=-1))
    )
    size = fits.fallback_size(copies=16)
    rho = backend.apply_where(failed if picks else backend.xp.any(failed), redo, rho, size)
    return effective(backend, solution, rho)


def effective(backend: Backend, solution: Solution, rho: Array) -> Estimate:
    response = solution.response
    rho = backend.xp.where(response.answered & (response.unexplained > 0), rho, 0.0)
    nobs = la.cast(solution.counts.nobs, rho.dtype) * (1 - rho) / (1 + rho)
    return Estimate(None, Effective(nobs), response.params, response.status)


def estimate(
    covariance: Covariance,
    fits: Visitable,
    visit: Visit,
    whole: Whole,
    solution: Solution,
    picks: bool = True,
    sums: Any = None,
) -> Estimate:
    """Unless it `picks` the fits that fail the check, one failure has all of them redone.

    `sums` are those of the kernel `score_products`, if it ran.
    """
    if covariance.kind == "AR1":
        return _effective(fits, visit, whole, solution, picks, sums)
    return _sandwich(covariance, fits, visit, whole, solution, picks, sums)
