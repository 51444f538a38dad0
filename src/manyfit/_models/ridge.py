"""Ridge regression: the solver with a penalty, and a pass for the leave-one-out errors."""

from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Model
from manyfit._layouts.dense import Dense, row_block_length, row_loads
from manyfit._layouts.rows import Rows
from manyfit._lstsq.fits import solve
from manyfit._lstsq.solution import Design, Solution, shifted_params
from manyfit._models.robust import basis_and_residuals, leverage
from manyfit._status import PUBLIC, RANK_DEFICIENT
from manyfit._tree import Array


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
        backend.run_blocked(_errors, model, data.ndim, data, solution),
        solution.counts.nobs,
        response.status & PUBLIC | deficient,
    )


def _errors(backend: Backend, model: Model, data: Data, solution: Solution) -> Errors:
    batch = solution.response.status.shape
    length = row_block_length(backend, model, data, batch)

    def of_rows(rows: Rows, solution: Solution) -> Errors:
        z, residuals = basis_and_residuals(rows, solution)
        values, full = leverage(rows, z)
        left_out = residuals / backend.xp.where(full, 1.0, 1 - values)
        return Errors(
            rows.dot(rows.weighted(residuals), residuals),
            rows.dot(rows.weighted(left_out), left_out),
            rows.sum(values)[..., 0],
            rows.count(full),
        )

    def of_block(data: Data, solution: Solution) -> Errors:
        return Dense(backend, model, data, length, clean=True).reduce(of_rows, solution)

    designs = solution.design.aliased.shape[:-1]
    loads = [*row_loads(data, length), (batch, length), (designs, length * model.k)]
    return backend.map_blocks(of_block, (data, solution), loads, model.dtype)
