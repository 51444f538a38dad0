"""The driver on each layout, with its derivative."""

from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Model, batch_of
from manyfit._layouts.dense import Dense
from manyfit._layouts.groups import Grouping, GroupRows, Groups
from manyfit._layouts.rows import Rows
from manyfit._layouts.windows import Windows
from manyfit._lstsq import shared_derivative
from manyfit._lstsq.derivative import row_tangents, solution_tangent
from manyfit._lstsq.driver import least_squares
from manyfit._lstsq.shared import SharedDesign
from manyfit._lstsq.solution import Solution
from manyfit._lstsq.window_derivative import window_tangents
from manyfit._status import INVALID, TOO_FEW_ROWS
from manyfit._tree import Array

# In a derivative, XLA makes no shifted copy of separate columns. Each takes time to compile.
MOST_SEPARATE_COLUMNS = 64


def solve(backend: Backend, model: Model, data: Data, penalty: Array | None = None) -> Solution:
    """Fits with n rows each. `penalty` weighs the sum of their squared slopes."""
    return backend.run_blocked(_dense, model, data.ndim, data, penalty, tangent=_dense_tangent)


def _dense(backend: Backend, model: Model, data: Data, penalty: Array | None) -> Solution:
    fits = Dense.of(backend, model, data)
    if penalty is None and SharedDesign.suits(fits):
        fits = SharedDesign(
            backend, model, data._replace(y=fits.data.y, weights=fits.data.weights), fits.length
        )
    return least_squares(fits, penalty)


def _dense_tangent(
    backend: Backend,
    model: Model,
    solution: Solution,
    arguments: tuple[Data, Array | None],
    tangents: tuple[Data, Array | None],
) -> Solution:
    data = split = arguments[0]
    shared = shared_derivative.suits(data, tangents[0], solution)
    if 1 < data.p <= MOST_SEPARATE_COLUMNS and batch_of(data.x) == solution.response.status.shape:
        split = data._replace(x=tuple(column for operand in data.x for column in operand.columns()))
    function = shared_derivative.shared_tangents if shared else row_tangents
    sums = function(Rows(backend, model, split, clean=True), data, tangents[0], solution)
    return solution_tangent(backend, solution, sums, tangents[1])


def solve_groups(backend: Backend, grouping: Grouping, data: Data, codes: Array) -> Solution:
    """`data` has no batch axes. The solution has one, for the groups."""
    return backend.local().run_blocked(_groups, grouping, None, data, codes, tangent=_group_tangent)


def _groups(backend: Backend, grouping: Grouping, data: Data, codes: Array) -> Solution:
    solution = least_squares(Groups(backend, grouping, data, codes))
    if grouping.tidy:
        return solution
    return solution.flagged(backend.xp.any(codes >= grouping.groups), INVALID)


def _group_tangent(
    backend: Backend,
    grouping: Grouping,
    solution: Solution,
    arguments: tuple[Data, Array],
    tangents: tuple[Data, None],
) -> Solution:
    rows = GroupRows(backend, grouping, *arguments, clean=True)
    sums = row_tangents(rows, arguments[0], tangents[0], solution)
    return solution_tangent(backend, solution, sums)


class Windowing(NamedTuple):
    model: Model
    #: At most the number of rows.
    length: int
    #: The fits before this one have no answer.
    first: int


def solve_windows(backend: Backend, windowing: Windowing, data: Data) -> Solution:
    """The solution has the batch axes of `data`, and then one for the end of the window."""
    return backend.local().run_blocked(
        _windows, windowing, data.ndim, data, tangent=_window_tangent
    )


def _windows(backend: Backend, windowing: Windowing, data: Data) -> Solution:
    solution = least_squares(Windows(backend, windowing.model, data, windowing.length))
    return solution.flagged(la.arange(backend, data.n) < windowing.first, TOO_FEW_ROWS)


def _window_tangent(
    backend: Backend,
    windowing: Windowing,
    solution: Solution,
    arguments: tuple[Data],
    tangents: tuple[Data],
) -> Solution:
    sums = window_tangents(backend, *windowing[:2], arguments[0], tangents[0], solution)
    return solution_tangent(backend, solution, sums)
