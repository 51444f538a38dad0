"""Ridge regression: the solver with a penalty, and a pass for the leave-one-out errors."""

import functools
from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.base import at
from manyfit._data import Data, Index, Model
from manyfit._kernels import per_fit
from manyfit._layouts.dense import Dense, row_block_length, row_loads, two_levels
from manyfit._layouts.products import in_pairs, streams
from manyfit._layouts.rows import Rows
from manyfit._lstsq.amplification import Amplification, amplification
from manyfit._lstsq.fits import solve
from manyfit._lstsq.solution import Design, Solution, shifted_params
from manyfit._models import projection
from manyfit._models.projection import Correction, Projection, project, project_exactly
from manyfit._status import PUBLIC, RANK_DEFICIENT
from manyfit._tree import Array, tree_map

# Without the pass, RSS and the trace are differences of terms at most this much larger.
MOST_CANCELLED = 8


class Ridging(NamedTuple):
    model: Model
    #: Whether the leave-one-out errors are wanted.
    loo: bool
    #: Where alpha is known not to be 0, the code for that need not be compiled.
    may_be_zero: bool


class Errors(NamedTuple):
    """Sums over the rows, in the square of the response's unit."""

    rss: Array
    leave_one_out: Array | None
    df: Array
    #: The number of rows that cannot be left out.
    pivotal: Array | None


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
    #: In place of a basis, (..., k): its product with a row that can be predicted is 0.
    dependence: Array | None = None


def solve_ridge(backend: Backend, options: Ridging, data: Data, alpha: Array) -> RidgeSolution:
    model, errors = options.model, _errors if options.loo else _from_summary
    solution = solve(backend, model, data, alpha)
    found = backend.run_blocked(errors, model, data.ndim, data, solution, alpha)
    return ridge_solution(solution, found)


def ridge_solution(solution: Solution, errors: Errors) -> RidgeSolution:
    design, response = solution[:2]
    effects = response.effects[..., int(solution.intercept) :]
    deficient = la.flag(~la.all(~design.aliased) & response.answered, RANK_DEFICIENT)
    return RidgeSolution(
        design,
        response.origin,
        response.params,
        shifted_params(design, response),
        response.unit,
        response.unexplained + la.dot(effects, effects),
        errors,
        solution.counts.nobs,
        response.status & PUBLIC | deficient,
    )


def error_sums(rows: Rows, found: Projection) -> Errors:
    left_out = found.residuals / found.rest
    return Errors(
        rows.dot(rows.weighted(found.residuals), found.residuals),
        rows.dot(rows.weighted(left_out), left_out),
        rows.sum(rows.repeated(found.leverage))[..., 0],
        rows.count(found.full),
    )


def _plain(rows: Rows, solution: Solution, growth: Amplification) -> tuple[Errors, Array, Array]:
    """With the number of rows whose 1 - h is imprecise, and the sum of 1 / (1 - h)²."""
    found = project(rows, solution, True)
    most = projection.limit(rows.backend, found.rest)
    pivotal = rows.count(projection.leverage_loss(rows, found, growth) > most)
    gains = rows.masked(1 / rows.backend.stop_gradient(found.rest))
    return error_sums(rows, found), pivotal, rows.dot(gains, gains)


@in_pairs
def _exact(rows: Rows, solution: Solution, fix: Correction) -> Errors:
    return error_sums(rows, project_exactly(rows, solution, fix, True))


def _errors(backend: Backend, model: Model, data: Data, solution: Solution, alpha: Array) -> Errors:
    batch = solution.response.status.shape
    length = row_block_length(backend, model, data, batch)

    designs = solution.design.aliased.shape[:-1]
    loads = [*row_loads(data, length), (batch, length), (designs, length * model.k)]
    outer, inner = two_levels(backend, loads, (designs, model.k**2), streams(backend, model))

    def of_block(fits: Dense, solution: Solution, alpha: Array) -> Errors:
        growth, response = amplification(backend, solution), solution.response
        errors, pivotal, gains = fits.map_fits(
            lambda some, *rest: some.reduce(_plain, *rest), (solution, growth), inner
        )
        noise = growth.terms * growth.loss / projection.limit(backend, gains) ** 2
        rows = la.cast(solution.counts.nobs, noise.dtype)
        imprecise = (noise > errors.rss) | (noise * gains > errors.leave_one_out * rows)
        failed = response.answered & ((pivotal > 0) | (imprecise & (response.unexplained > 0)))

        def whole(errors: Errors) -> Errors:
            return tree_map(lambda values: la.broadcast(values, errors.rss.shape), errors)

        def redo(index: Index) -> Errors:
            own, *rest = at(backend, index, (solution, growth, alpha))
            fix = projection.correction(fits.at(index), own, *rest)
            return whole(fits.at(index).reduce(_exact, own, fix))

        return backend.apply_where(failed, redo, whole(errors), fits.fallback_size())

    return Dense(backend, model, data, length, clean=True).map_fits(
        of_block, (solution, alpha), outer
    )


@per_fit
def differences(backend: Backend, solution: Solution, alpha: Array) -> tuple[Array, Array, Array]:
    """RSS and the trace of the hat matrix, and the fits in which too much of either cancels."""
    xp, (design, response), first = backend.xp, solution[:2], int(solution.intercept)
    root = la.sqrt(la.finite(xp.abs(alpha)))[..., None]
    slopes, basis = (
        response.params[..., first:] / response.unit[..., None] * root,
        design.live_basis(),
    )
    rows, rank = (
        basis[..., first:, :] * root[..., None],
        la.cast(la.count(~design.aliased), root.dtype),
    )
    rss, df = response.unexplained - la.dot(slopes, slopes), rank - la.sum(la.dot(rows, rows))
    # The solver raises a penalty that rounding would swallow. It takes nearly dependent columns.
    scale = la.diagonal(basis)
    rows = backend.stop_gradient(basis / xp.where(scale != 0, scale, 1.0)[..., None])
    plain = la.largest(la.dot(rows, rows)) <= la.precision(xp, root.dtype).column_loss
    passes = plain & (response.unexplained <= MOST_CANCELLED * rss) & (rank <= MOST_CANCELLED * df)
    return rss, la.broadcast(df, rss.shape), response.answered & ~passes


def _from_summary(
    backend: Backend, model: Model, data: Data, solution: Solution, alpha: Array
) -> Errors:
    """Without a pass over the rows, except for fits that need one."""
    rss, df, failed = la.map_statistic(
        backend, functools.partial(differences, backend), (solution, alpha), data.ndim, model.k**2
    )

    def redo(index: Index) -> tuple[Array, Array]:
        errors = _errors(
            backend, model._replace(axis=-1), *at(backend, index, (data, solution, alpha))
        )
        return errors.rss, errors.df

    size = backend.budget(model.dtype) * backend.fallback_share / (model.k * (data.n + model.k))
    rss, df = backend.apply_where(failed, redo, (rss, df), size)
    return Errors(rss, None, df, None)
