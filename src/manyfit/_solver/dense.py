"""Solve a batch of fits that have n rows each."""

import functools

from manyfit._backends import Backend
from manyfit._backends.blocks import Load
from manyfit._solver.data import Data, Model, batch_of, design_batch, has_gaps
from manyfit._solver.derivative import basis_moments, solution_tangent
from manyfit._solver.fast import CheckedDesign, fast_pass, solve_design, solve_response
from manyfit._solver.handover import finish, is_finished
from manyfit._solver.moments import (
    WIDEST_PRODUCT_TABLE,
    Moments,
    choose_origins,
    choose_y_origin,
    moments_of,
    response_moments,
)
from manyfit._solver.piece import Counts, Origins, Piece
from manyfit._solver.precondition import Preconditioner, precondition, restore
from manyfit._solver.rows import DenseRows, dense_piece_length, row_loads
from manyfit._solver.solution import Response, Solution
from manyfit._tree import Array, Shape, batch_shape, joint_shape, tree_map

# The temporaries of the k x k algebra, in matrices per fit.
SOLVE_SIZE = 3
# In a derivative, XLA makes no shifted copy of separate columns. Each takes time to compile.
MOST_SEPARATE_COLUMNS = 64


def solve(be: Backend, model: Model, data: Data, penalty: Array | None = None) -> Solution:
    """Least squares, plus `penalty` times the sum of the squared slopes."""
    return be.run_blocked(_solve, model, data.ndim, data, penalty, tangent=_tangent)


def _solve(be: Backend, model: Model, data: Data, penalty: Array | None) -> Solution:
    penalties, single = () if penalty is None else (penalty.shape,), not data.ndim
    batch = () if single else joint_shape(data.batch, *penalties)
    if model.axis != -1:
        data = tree_map(lambda array: be.hold(array, model.axis), data)
    length = dense_piece_length(be, model, data, batch)
    if single:
        solution = fast_pass(be, model, *_moments(be, model, length, data), penalty)
    elif joint_shape(design_batch(model, data), *penalties) == batch:
        solution = _fast_together(be, model, length, data, penalty, batch)
    else:
        solution = _fast_separately(be, model, length, data, penalty, batch)
    if is_finished(be, solution):
        return solution

    if single:
        data, penalty, solution = tree_map(
            lambda array: array[None, ...], (data, penalty, solution)
        )
    size = max(1, be.repair_budget(model.dtype) / ((model.k + 1) * (length + 2 * model.k)))
    solution = finish(
        be, model, solution, lambda index: DenseRows(be, model, data, length, index), size, penalty
    )
    return tree_map(lambda array: array[0, ...], solution) if single else solution


def _moment_loads(be: Backend, model: Model, data: Data, length: int) -> list[Load]:
    """The working arrays of `moments_of`."""
    x_batch, designs = batch_of(data.x), design_batch(model, data)
    if x_batch != designs and model.k <= WIDEST_PRODUCT_TABLE:
        return [(x_batch, length * model.k**2), (designs, 2 * length)]
    fused = all(be.fuses_gram(data.p + 1, op.values.dtype, model.dtype) for op in data.operands)
    fused = fused and not data.has_low_parts(be, model.dtype)
    if data.weights is None and not has_gaps(model, data) and len(data.x) == 1:
        return [] if fused else row_loads(data, length)
    if fused:
        return [(designs, length * (2 + model.k / 4))]
    return [*row_loads(data, length), (designs, length * model.k)]


def _solve_loads(be: Backend, loads: list[Load], batch: Shape, per_fit: int) -> list[Load]:
    return [(batch, per_fit), *((shape, size / be.blocks_per_solve) for shape, size in loads)]


def _moments(be: Backend, model: Model, length: int, data: Data) -> tuple[Moments, Origins, Counts]:
    rows = DenseRows(be, model, data, length)
    origins = choose_origins(rows.middle())
    moments, counts = rows.reduce(lambda piece: (moments_of(piece, origins), piece.counts()))
    return moments, origins, counts


def dense_moments(
    be: Backend, model: Model, length: int, data: Data
) -> tuple[Moments, Origins, Counts]:
    loads = _moment_loads(be, model, data, length)
    return be.map_blocks(
        functools.partial(_moments, be, model, length), (data,), loads, model.dtype
    )


def _can_precondition(model: Model, data: Data, length: int) -> bool:
    """One column has nothing to be orthogonal to, and the new ones are held whole."""
    return model.intercept and len(data.x) == 1 and data.p > 1 and data.n <= 16 * length


def _fast_together(
    be: Backend, model: Model, length: int, data: Data, penalty: Array | None, batch: Shape
) -> Solution:
    def of_block(data: Data, penalty: Array | None, change: Preconditioner | None) -> Solution:
        solution = fast_pass(be, model, *dense_moments(be, model, length, data), penalty)
        return solution if change is None else restore(be, solution, change)

    change, one_design = None, all(size == 1 for size in batch_of(data.x))
    if (
        one_design
        and data.batch != (1,) * data.ndim
        and penalty is None
        and _can_precondition(model, data, length)
    ):
        data, change = precondition(be, model, data)
    loads = _solve_loads(
        be, _moment_loads(be, model, data, length), batch, SOLVE_SIZE * (model.k + 1) ** 2
    )
    return be.map_blocks(of_block, (data, penalty, change), loads, model.dtype)


def _fast_separately(
    be: Backend, model: Model, length: int, data: Data, penalty: Array | None, batch: Shape
) -> Solution:
    """Factorise each design once, and then solve for all the responses that share it."""

    def of_designs(data: Data, penalty: Array | None) -> CheckedDesign:
        moments, origins, counts = dense_moments(be, model, length, data)
        return solve_design(be, model, moments.xx, origins.x, counts, penalty)

    def moments_of_responses(data: Data, origin: Array | None) -> tuple[Moments, Array | None]:
        rows = DenseRows(be, model, data, length)
        origins = Origins(origin, be.pin(choose_y_origin(rows.middle())))
        return rows.reduce(lambda piece: response_moments(piece, origins)), origins.y

    def of_responses(data: Data, checked: CheckedDesign) -> Response:
        loads = [*row_loads(data, length), (data.batch, model.k)]
        trees = (data, checked.design.origin)
        moments, origin = be.map_blocks(moments_of_responses, trees, loads, model.dtype)
        return solve_response(be, model, checked, moments, origin)

    bare = data._replace(y=None)
    designs = batch_shape((bare, penalty), data.ndim)
    loads = _solve_loads(
        be, _moment_loads(be, model, bare, length), designs, SOLVE_SIZE * model.k**2
    )
    checked = be.map_blocks(of_designs, (bare, penalty), loads, model.dtype)
    loads = _solve_loads(be, row_loads(data, length), batch, 2 * model.k)
    response = be.map_blocks(of_responses, (data, checked), loads, model.dtype)
    return Solution(checked.design, response, checked.tally)


def _tangent(
    be: Backend,
    model: Model,
    solution: Solution,
    arguments: tuple[Data, Array | None],
    changes: tuple[Data, Array | None],
) -> Solution:
    data = rows = arguments[0]
    if 1 < data.p <= MOST_SEPARATE_COLUMNS and batch_of(data.x) == solution.response.status.shape:
        rows = data._replace(x=tuple(column for operand in data.x for column in operand.columns()))
    moments = basis_moments(Piece(be, model, rows, clean=True), data, changes[0], solution)
    return solution_tangent(be, solution, moments, changes[1])
