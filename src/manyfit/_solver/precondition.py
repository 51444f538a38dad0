"""One design under many weightings or patterns of gaps.

If it is ill-conditioned, as polynomials are, every fit would need the careful pass. So its columns
are made orthogonal once, the fast pass runs on those, and its answers are mapped back.
"""

from typing import NamedTuple

from manyfit._backends import Backend
from manyfit._solver.data import Data, Model, Operand
from manyfit._solver.factor import factorise
from manyfit._solver.fast import is_safe
from manyfit._solver.moments import choose_origins
from manyfit._solver.piece import Piece
from manyfit._solver.precision import precision
from manyfit._solver.solution import Solution, unshift
from manyfit._status import NEEDS_CARE
from manyfit._tree import Array


class Preconditioner(NamedTuple):
    """The new columns are [1, X - origin] @ matrix, of which the first stays 1."""

    origin: Array
    matrix: Array
    #: The largest magnitude in each column of [1, X], before shifting.
    sizes: Array
    #: Whether the new columns are orthonormal over all rows, rather than the old ones.
    mixed: Array


def precondition(be: Backend, model: Model, data: Data) -> tuple[Data, Preconditioner]:
    """`data` with new columns. They are the old ones, shifted, if that is as good or is unsafe."""
    xp, limits, (operand,) = be.xp, precision(be.xp, model.dtype), data.x
    piece = Piece(be, model._replace(omit=False), Data((operand._replace(missing=None),), None))
    origin = choose_origins(piece).x
    assert origin is not None
    origin = xp.where(xp.isfinite(origin), origin, 0.0)
    columns = piece.all_x(origin)
    usable = xp.all(xp.isfinite(columns), axis=-2, keepdims=True)
    if operand.missing is not None:
        usable = usable & ~xp.any(operand.missing.mT, axis=-2, keepdims=True)
    clean = xp.where(usable, columns, 0.0)
    gram = be.cross(clean, clean)
    basis, squares = factorise(be, gram)[0], be.diagonal(gram)

    # Forming the new columns loses the square root of what the normal equations would.
    helps = is_safe(be, basis, squares, squares / limits.column_loss**2.5)
    matrix = xp.where(
        helps[..., None, None], basis / basis[..., :1, :1], be.eye(model.k, model.dtype)
    )
    # Rows that some fits may not retain keep their NaN and infinities as they are.
    new = xp.where(usable, be.combine(matrix, clean), columns)[..., 1:, :].mT
    sizes = xp.max(xp.abs(clean), axis=-1) + be.pad(xp.abs(origin), 1, -1, before=True)
    change = Preconditioner(origin, matrix, sizes, helps)
    return data._replace(x=(Operand(new, None, operand.missing),)), change


def restore(be: Backend, solution: Solution, change: Preconditioner) -> Solution:
    """The fast pass's solution on the new columns, in terms of the old ones."""
    xp, (design, response) = be.xp, solution[:2]
    assert design.origin is not None
    columns = unshift(be, design.origin[..., None, :], design.basis.mT)
    basis = be.matmul(columns, change.matrix.mT).mT
    params = unshift(be, change.origin, be.matvec(change.matrix, response.params))

    # The check saw the new columns, so it could not tell if the old ones are nearly aliased.
    first, limits = basis[..., :1, 0], precision(xp, basis.dtype)
    terms = be.matvec(xp.abs(basis).mT, change.sizes)
    clear = terms * (4 * limits.aliasing) <= first
    # Nor could it see what shifting lost, if the origin is a removed row far from the fit's own.
    most = first * limits.column_loss**0.5
    near = xp.abs(basis[..., 0, :]) <= most
    # Nor what mixing lost, if it was chosen for removed rows that are unlike the fit's own.
    typical = (be.sum(xp.abs(columns)) <= most) | ~change.mixed[..., None]
    status = be.mark_unless(be.all(clear & near & typical), response.status, NEEDS_CARE)
    design = design._replace(origin=be.broadcast(change.origin, design.origin.shape), basis=basis)
    return solution._replace(
        design=design, response=response._replace(params=params, status=status)
    )
