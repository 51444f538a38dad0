"""Ridge regression: the solver with a penalty, and a pass for the leave-one-out errors."""

from typing import NamedTuple

from manyfit._backends import Backend
from manyfit._solver.data import Data, Model
from manyfit._solver.dense import solve
from manyfit._solver.piece import Piece
from manyfit._solver.robust import basis_and_residuals, leverage
from manyfit._solver.rows import DenseRows, dense_piece_length, row_loads
from manyfit._solver.solution import Design, Solution, shifted_params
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


def solve_ridge(be: Backend, model: Model, data: Data, alpha: Array) -> RidgeSolution:
    solution = solve(be, model, data, alpha)
    design, response = solution[:2]
    effects = response.effects[..., int(model.intercept) :]
    deficient = be.flag(~be.all(~design.aliased) & response.answered, RANK_DEFICIENT)
    return RidgeSolution(
        design,
        response.origin,
        response.params,
        shifted_params(be, design, response),
        response.unit,
        response.unexplained + be.dot(effects, effects),
        be.run_blocked(_errors, model, data.ndim, data, solution),
        solution.tally.nobs,
        response.status & PUBLIC | deficient,
    )


def _errors(be: Backend, model: Model, data: Data, solution: Solution) -> Errors:
    batch = solution.response.status.shape
    length = dense_piece_length(be, model, data, batch)

    def of_piece(piece: Piece, solution: Solution) -> Errors:
        z, residuals = basis_and_residuals(piece, solution)
        values, full = leverage(piece, z)
        left_out = residuals / be.xp.where(full, 1.0, 1 - values)
        return Errors(
            piece.dot(piece.weighted(residuals), residuals),
            piece.dot(piece.weighted(left_out), left_out),
            piece.sum(values)[..., 0],
            piece.count(full),
        )

    def of_block(data: Data, solution: Solution) -> Errors:
        rows = DenseRows(be, model, data, length, clean=True)
        return rows.reduce(lambda piece: of_piece(piece, solution))

    designs = solution.design.aliased.shape[:-1]
    loads = [*row_loads(data, length), (batch, length), (designs, length * model.k)]
    return be.map_blocks(of_block, (data, solution), loads, model.dtype)
