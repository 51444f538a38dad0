"""The fast pass: normal equations on shifted data, and a check of what they lost.

A remainder is what is left of a column after projecting out earlier ones. Its sum of squares is
a difference of larger terms, and their size relative to it is the factor by which rounding errors
grow. That factor is the loss that the check bounds, for each column and for y.
"""

from typing import NamedTuple

from manyfit._backends import Backend
from manyfit._solver.data import Model
from manyfit._solver.factor import factorise
from manyfit._solver.moments import Moments
from manyfit._solver.piece import Counts, Origins
from manyfit._solver.precision import precision
from manyfit._solver.solution import Design, Response, Solution, Tally, unshift
from manyfit._status import INVALID, NEEDS_CARE, NEEDS_RESIDUALS, NONFINITE, TOO_FEW_ROWS, VOID
from manyfit._tree import Array


class CheckedDesign(NamedTuple):
    design: Design
    tally: Tally
    #: The diagonal of the Gram matrix.
    squares: Array
    status: Array


def origin_squares(be: Backend, model: Model, origin: Array, total_weight: Array) -> Array:
    """What shifting took out of each column's sum of squares (..., p), as far as it is rounded."""
    if any(model.exact):
        # An exact column is held in two floats. The margin leaves an ok fit 2 or 3 digits.
        share = 4 * precision(be.xp, model.dtype).eps
        origin = origin * be.asarray([share if exact else 1 for exact in model.exact], model.dtype)
    return origin * origin * total_weight[..., None]


def is_safe(be: Backend, basis: Array, squares: Array, cost: Array) -> Array:
    """Whether each column's terms, at `cost` each, come to at most 1, and all are in range."""
    smallest = precision(be.xp, squares.dtype).smallest
    safe = be.matvec((basis * basis).mT, cost) <= 1
    if not be.is_moderate(squares, smallest):
        safe = safe & (squares >= smallest) & (squares <= 1 / smallest)
    return be.all(safe)


def solve_design(
    be: Backend,
    model: Model,
    gram: Array,
    origin: Array | None,
    counts: Counts,
    penalty: Array | None = None,
) -> CheckedDesign:
    xp, limits = be.xp, precision(be.xp, model.dtype)
    if penalty is not None:
        slopes = be.eye(model.k, model.dtype) * be.cast(
            be.arange(model.k) >= int(model.intercept), model.dtype
        )
        gram = gram + xp.where(slopes > 0, xp.abs(penalty)[..., None, None], 0.0)
    basis, _ = factorise(be, gram)
    squares = be.copy_like(be.diagonal(gram), basis[..., 0])
    batch = basis.shape[:-2]

    cost = squares * (1 / limits.column_loss)
    if origin is not None:
        origin = be.broadcast(origin, (*batch, model.k - 1))
        # A column that may be constant up to rounding is for the careful pass to judge.
        noise = origin_squares(be, model, origin * (2 * limits.aliasing), squares[..., 0])
        cost = be.add_after_first(cost, noise)
    safe = is_safe(be, basis, squares, cost)

    status = be.flag(~safe, NEEDS_CARE)
    if not be.holds_for_all(safe) or penalty is not None:
        # Squares overflow to infinity, never to NaN.
        status = xp.where(xp.isnan(be.sum(squares)), NONFINITE, status)
        status = xp.where(counts.nobs == 0, TOO_FEW_ROWS, status)
    if counts.negative_weights is not None:
        status = status | be.flag(counts.negative_weights > 0, INVALID)
    if penalty is not None:
        status = status | be.flag(penalty < 0, INVALID) | be.flag(~xp.isfinite(penalty), NONFINITE)
    if be.differentiable:
        origin, basis = be.finite(origin), xp.where((status == 0)[..., None, None], basis, 0.0)
    design = Design(origin, basis, be.full(squares.shape, False, xp.bool))
    return CheckedDesign(design, Tally(counts.nobs, be.finite(counts.log_weights)), squares, status)


def solve_response(
    be: Backend, model: Model, checked: CheckedDesign, moments: Moments, origin: Array | None
) -> Response:
    xp, limits = be.xp, precision(be.xp, model.dtype)
    basis, yy = checked.design.basis, be.export(moments.yy)
    # The check limits what cancels here, so this is cheaper than `solve_normal` and as good.
    effects = be.matvec(basis.mT, moments.xy)
    shifted = be.matvec(basis, effects)
    in_range = (yy >= limits.smallest) & (yy <= 1 / limits.smallest)
    square = yy if be.holds_for_all(in_range) else xp.where(in_range, yy, 1.0)
    unit = xp.sqrt(square)
    effects /= unit[..., None]
    # Out of range this is at most 0, which fails the check unless y is all 0 too. That may be a
    # constant or an underflow, which the pass over the residuals tells apart.
    unexplained = be.cast(in_range, model.dtype) - be.dot(effects, effects)
    terms = (yy + be.dot(shifted * shifted, checked.squares)) / square

    clear = terms < unexplained * limits.rss_loss
    status = be.mark_unless(clear, checked.status, NEEDS_RESIDUALS)
    if not be.holds_for_all(clear):
        status = xp.where(xp.isnan(yy), status | NONFINITE, status)
        sound = terms <= unexplained * limits.residual_loss
        if origin is not None:
            # An origin far from all of y costs the coefficients digits too, and not only RSS.
            sound = sound & (effects[..., 0] ** 2 <= 1 - 1 / limits.rss_loss)
        status = be.mark_unless(sound, status, NEEDS_CARE)

    params = unshift(be, checked.design.origin, shifted, 0 if origin is None else origin)
    if origin is not None:
        # The careful pass chooses its own origin, so fits cannot share one.
        origin, unit = (
            be.broadcast(be.finite(origin), status.shape),
            be.broadcast(unit, status.shape),
        )
    if be.differentiable:
        usable = status & (VOID | NEEDS_CARE) == 0
        params, effects = (xp.where(usable[..., None], v, 0.0) for v in (params, effects))
        unexplained = xp.where(usable, unexplained, 0.0)
    return Response(origin, unit, params, effects, unexplained, status)


def fast_pass(
    be: Backend,
    model: Model,
    moments: Moments,
    origins: Origins,
    counts: Counts,
    penalty: Array | None = None,
) -> Solution:
    """Solve from moments. Fits that fail the check are marked in `status`."""
    checked = solve_design(be, model, moments.xx, origins.x, counts, penalty)
    response = solve_response(be, model, checked, moments, origins.y)
    return Solution(checked.design, response, checked.tally)
