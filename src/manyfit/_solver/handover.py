"""Finish the fits that failed the fast pass's check, and only those."""

from collections.abc import Callable

from manyfit._backends import Backend
from manyfit._backends.arrays import Index
from manyfit._solver.careful import careful_pass
from manyfit._solver.data import Model
from manyfit._solver.piece import Piece
from manyfit._solver.rows import Rows
from manyfit._solver.solution import Design, Response, Solution
from manyfit._status import CONSTANT_Y, NEEDS_CARE, NEEDS_RESIDUALS, VOID
from manyfit._tree import Array, tree_map


def is_finished(be: Backend, solution: Solution) -> bool:
    """The one read by the host that well-conditioned data needs."""
    return be.is_none(solution.response.status >= NEEDS_RESIDUALS)


def finish(
    be: Backend,
    model: Model,
    solution: Solution,
    select: Callable[[Index], Rows],
    size: float,
    penalty: Array | None = None,
) -> Solution:
    """`select` gives the rows of the fits at an index, of which there are up to `size`."""
    design, response = solution.design, solution.response

    def pass_over_residuals(index: Index) -> tuple[Array, Array]:
        fits = tree_map(lambda array: be.gather(array, index), (design, response))
        return _residual_pass(be, select(index), *fits, _gather(be, penalty, index))

    pending = response.status == NEEDS_RESIDUALS
    redone = be.repair(pending, pass_over_residuals, (response.unexplained, response.status), size)
    response = response._replace(unexplained=redone[0], status=redone[1])

    def take_care(index: Index) -> tuple[Design, Response]:
        return careful_pass(be, model, select(index), _gather(be, penalty, index))

    pending = response.status & (VOID | NEEDS_CARE) == NEEDS_CARE
    design, response = be.repair(pending, take_care, (design, response), size)
    return solution._replace(design=design, response=response)


def _gather(be: Backend, values: Array | None, index: Index) -> Array | None:
    return None if values is None else be.gather(values, index)


def _residual_pass(
    be: Backend, rows: Rows, design: Design, response: Response, penalty: Array | None
) -> tuple[Array, Array]:
    """RSS from the residuals, for fits whose coefficients are good. Returns it and the status."""

    def sums(piece: Piece) -> tuple[Array, Array]:
        residuals = piece.residuals(design, response, piece.x(design.origin))
        size = piece.sum(be.xp.abs(piece.y(response.origin)))[..., 0]
        return piece.dot(piece.weighted(residuals), residuals), size

    unexplained, size = rows.reduce(sums)
    # The fast pass sends only those fits here that have a clear RSS, or that saw no y at all.
    unseen = response.unexplained == 0
    if penalty is not None:
        slopes = response.params[..., int(design.origin is not None) :] / response.unit[..., None]
        unexplained = unexplained + penalty * be.dot(slopes, slopes)
    status = be.flag(unseen & (size == 0), CONSTANT_Y) | be.flag(unseen & (size != 0), NEEDS_CARE)
    return unexplained, status
