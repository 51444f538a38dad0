"""Ridge regression: the solver with a penalty, and a pass for the leave-one-out errors."""

from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.base import at
from manyfit._data import Data, Index, Model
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
    #: In place of a basis, (..., k): its product with a row that can be predicted is 0.
    dependence: Array | None = None


def solve_ridge(backend: Backend, model: Model, data: Data, alpha: Array) -> RidgeSolution:
    solution = solve(backend, model, data, alpha)
    design, response = solution[:2]
    effects = response.effects[..., int(model.intercept) :]
    deficient = la.flag(~la.all(~design.aliased) & response.answered, RANK_DEFICIENT)
    return RidgeSolution(
        design,
        response.origin,
        response.params,
        shifted_params(design, response),
        response.unit,
        response.unexplained + la.dot(effects, effects),
        backend.run_blocked(_errors, model, data.ndim, data, solution, alpha),
        solution.counts.nobs,
        response.status & PUBLIC | deficient,
    )


def _sums(rows: Rows, found: Projection) -> Errors:
    left_out = found.residuals / found.rest
    return Errors(
        rows.dot(rows.weighted(found.residuals), found.residuals),
        rows.dot(rows.weighted(left_out), left_out),
        rows.sum(found.leverage)[..., 0],
        rows.count(found.full),
    )


def _plain(rows: Rows, solution: Solution, growth: Amplification) -> tuple[Errors, Array, Array]:
    """With the number of rows whose 1 - h is imprecise, and the sum of 1 / (1 - h)²."""
    found = project(rows, solution, True)
    most = projection.limit(rows.backend, found.rest)
    pivotal = rows.count(projection.leverage_loss(rows, found, growth) > most)
    gains = rows.masked(1 / rows.backend.stop_gradient(found.rest))
    return _sums(rows, found), pivotal, rows.dot(gains, gains)


@in_pairs
def _exact(rows: Rows, solution: Solution, fix: Correction) -> Errors:
    return _sums(rows, project_exactly(rows, solution, fix, True))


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
