"""The careful pass: orthogonalise and refine, in extra precision, until nothing changes.

Each round forms Z = A @ basis and the residuals almost exactly, and solves the normal equations
of those. Z is better conditioned each time, so two or three rounds reach the data's own limit.
A round needs only sums over rows, so it works for every layout and any number of rows.
"""

import math
from typing import NamedTuple

from manyfit._backends import Backend
from manyfit._solver.data import Model
from manyfit._solver.extended import power_of_two, split, two_sum
from manyfit._solver.factor import factorise, solve_normal
from manyfit._solver.fast import origin_squares
from manyfit._solver.frame import Frame, choose_frame
from manyfit._solver.piece import Piece
from manyfit._solver.precision import precision
from manyfit._solver.rows import Rows
from manyfit._solver.solution import Design, Response, unshift
from manyfit._status import CONSTANT_Y, NONFINITE, RANK_DEFICIENT
from manyfit._tree import Array, joint_shape


class _Sums(NamedTuple):
    zz: Array
    zy: Array
    yy: Array
    rr: Array
    #: Aᵀ W r, as an exact part and a small rest.
    ar_high: Array
    ar_low: Array


class _State(NamedTuple):
    """The solution so far, in the frame's units."""

    rounds: Array
    basis: Array
    live: Array
    #: The sums of squares of the columns of A.
    squares: Array
    design_done: Array
    params: Array
    effects: Array
    yy: Array
    rss: Array
    #: The squared length of the last correction to the fitted values.
    step: Array
    response_done: Array


def _sums(be: Backend, piece: Piece, frame: Frame, state: _State) -> _Sums:
    xp, model = be.xp, piece.model
    bits = precision(xp, model.dtype).bits
    # k products of two numbers of this many bits, and a sign, add up exactly.
    grid_bits = (bits - 2 - (model.k - 1).bit_length()) // 2
    fine = 2.0**-grid_bits
    y = piece.y(frame.origins.y) * piece.spread(frame.y_factor[..., None])
    weights = None
    if piece.weights is not None:
        root = piece.spread(frame.root_weight_scale[..., None])
        weights = piece.weights / root / root

    def weighted(values: Array) -> Array:
        return values if weights is None else values * weights

    def plain_sums(z: Array) -> tuple[Array, Array, Array]:
        wy = weighted(y)
        return piece.cross(weighted(z), z), piece.cross(z, wy)[..., 0], piece.dot(wy, y)

    if not be.may_hold(state.rounds > 0):
        # Z is still A and the residuals are still y, so nothing cancels yet.
        zz, zy, yy = plain_sums(piece.x(frame.origins.x) * piece.spread(1 / frame.x_scale))
        return _Sums(zz, zy, yy, yy, zy, xp.zeros_like(zy))
    high, low = split(be, piece.x(frame.origins.x) * piece.spread(1 / (frame.x_scale * fine)))

    def product(matrix: Array) -> tuple[Array, Array]:
        matrix = matrix * fine
        grid = power_of_two(be, xp.max(xp.abs(matrix), axis=-2, keepdims=True)) * fine
        leading, rest = split(be, matrix, grid)
        return piece.combine(leading, high), piece.combine(rest, high) + piece.combine(matrix, low)

    fitted, fitted_low = product(state.params[..., None])
    residuals, error = two_sum(y, -fitted)
    residuals, error = two_sum(residuals, be.pin(error - fitted_low))

    wr, error = weighted(residuals), weighted(error)
    grid = power_of_two(be, piece.sum(xp.abs(wr))) * 2.0 ** (grid_bits + 3 - bits)
    leading, rest = split(be, wr, piece.spread(grid))
    return _Sums(
        *plain_sums(xp.add(*product(state.basis))),
        piece.dot(wr, residuals),
        piece.cross(high, leading)[..., 0] * fine,
        (piece.cross(high, rest + error) + piece.cross(low, wr))[..., 0] * fine,
    )


def least_penalty(noise: Array) -> Array:
    """Ridge aliases nothing, so a penalty that rounding would swallow is raised above it."""
    return 4 * noise


def _round(be: Backend, model: Model, rows: Rows, frame: Frame, state: _State) -> _State:
    xp, limits = be.xp, precision(be.xp, model.dtype)
    sums = rows.reduce(lambda piece: _sums(be, piece, frame, state))
    first = state.rounds == 0
    gram, gradient, rr = sums.zz, sums.ar_high + sums.ar_low, sums.rr
    squares = xp.where(first, be.diagonal(gram), state.squares)

    # The rounding noise in each column. An all-zero column needs some, to be judged at all.
    noise = squares + limits.eps**2
    if frame.origins.x is not None:
        origin = frame.origins.x / frame.x_scale[..., 1:]
        shifted_out = origin_squares(be, model, origin, squares[..., 0])
        if frame.root_penalty is not None:
            shifted_out = xp.where(frame.root_penalty[..., 1:] > 0, 0.0, shifted_out)
        noise = be.add_after_first(noise, shifted_out)
    noise = noise * limits.aliasing**2

    if frame.root_penalty is not None:
        penalty = xp.maximum(frame.root_penalty**2, least_penalty(noise))
        penalty = xp.where(frame.root_penalty > 0, penalty, 0.0)
        gram = gram + be.matmul(state.basis.mT, penalty[..., None] * state.basis)
        gradient = gradient - penalty * state.params
        rr = rr + be.dot(penalty * state.params, state.params)
        noise = xp.where(frame.root_penalty > 0, 0.0, noise)

    # A column is used only if its remainder exceeds both the data's noise and this round's.
    # Live columns get a margin, so that a borderline one cannot alternate for ever.
    resolution, diagonal = limits.eps ** (2 / 3), be.diagonal(gram)
    floor = be.matvec((state.basis * state.basis).mT, noise)
    floor = xp.where(state.live & ~first, floor / 2, floor) + resolution * diagonal
    update, live = factorise(be, gram, floor)
    assert live is not None
    loss = be.matvec((update * update).mT, diagonal)
    steady = (live == state.live) & xp.where(live, loss <= 4, loss <= 0.01 / resolution)
    design_done = (be.all(steady) & ~first) | ~frame.x_finite

    # No other column may keep a part of one that has turned out to be aliased.
    own = be.eye(model.k, xp.bool)
    basis = xp.where(live[..., None] | own, be.matmul(state.basis, update), 0.0)
    live_basis = xp.where(live[..., None, :], basis, 0.0)
    correction, change = solve_normal(be, live_basis, gradient)
    # Dropping a column leaves the basis far from orthonormal, so the coefficients start afresh.
    intact = be.all(live | ~state.live) | first
    params = xp.where(intact[..., None], state.params + change, 0.0)
    step = be.dot(correction, correction)
    rss = xp.maximum(rr - step, 0.0)

    condition = xp.max(be.matvec((live_basis * live_basis).mT, squares), axis=-1)
    negligible = step * condition <= rss
    rounding = 16 * limits.eps**2 * be.dot(params * params, squares)
    # Near aliasing the steps shrink unevenly, so only a small one shows that they have stopped.
    small = step <= limits.column_loss * rounding + limits.eps**2 * condition * rss
    stalled = state.design_done & (state.response_done | (small & (4 * step > state.step)))
    response_done = negligible | (step <= rounding) | stalled | ~(frame.x_finite & frame.y_finite)
    effects = xp.where(live, be.matvec(update.mT, sums.zy), 0.0)
    return _State(
        state.rounds + 1, basis, live, squares, design_done,
        params, effects, be.broadcast(sums.yy, state.yy.shape), rss, step, response_done,
    )  # fmt: skip


def careful_pass(
    be: Backend, model: Model, rows: Rows, penalty: Array | None = None
) -> tuple[Design, Response]:
    xp, k, dtype = be.xp, model.k, model.dtype
    frame = choose_frame(be, model, rows, penalty)
    designs = frame.x_scale.shape[:-1]
    fits = joint_shape(designs, frame.y_scale.shape)
    zeros = be.full(fits, 0, dtype)
    start = _State(
        rounds=be.full((), 0, be.default_int),
        basis=be.broadcast(be.eye(k, dtype), (*designs, k, k)),
        live=be.full((*designs, k), True, xp.bool),
        squares=be.full((*designs, k), 0, dtype),
        design_done=be.full(designs, False, xp.bool),
        params=be.full((*fits, k), 0, dtype),
        effects=be.full((*fits, k), 0, dtype),
        yy=xp.zeros_like(frame.y_scale),
        rss=zeros,
        step=zeros + math.inf,
        response_done=be.full(fits, False, xp.bool),
    )
    # Each round settles at least one more column, and nearly always all that remain.
    state = be.iterate(
        lambda s: ~(s.design_done & s.response_done) & (s.rounds < 2 * k + 20),
        lambda s: _round(be, model, rows, frame, s),
        start,
    )
    return _in_data_units(be, frame, state)


def _in_data_units(be: Backend, frame: Frame, state: _State) -> tuple[Design, Response]:
    xp, root = be.xp, frame.root_weight_scale
    basis = state.basis / frame.x_scale[..., None] / root[..., None, None]
    # Rather than an answer that never settled, give none.
    aliased = ~(state.live & state.design_done[..., None]) & frame.x_finite[..., None]
    origin = frame.origins.x
    if origin is not None:
        origin = be.broadcast(origin, (*basis.shape[:-2], origin.shape[-1]))

    measurable = (state.yy > 0) & frame.y_finite
    norm = xp.sqrt(xp.where(measurable, state.yy, 1.0))
    unit = xp.where(measurable, norm * frame.y_scale * root, 1.0)
    effects = state.effects
    if origin is not None:
        # The level at the origin is read from the effects, and has to suit the refined slopes.
        shortfall = state.params[..., 0] - be.dot(state.basis[..., 0, :], effects)
        effects = be.with_first(effects, effects[..., 0] + shortfall / state.basis[..., 0, 0])
    shifted = state.params * frame.y_scale[..., None] / frame.x_scale
    level = frame.origins.y
    params = unshift(be, origin, shifted, 0 if level is None else level)
    finite = frame.x_finite & frame.y_finite & be.all(xp.isfinite(params)) & xp.isfinite(unit)
    unsettled = be.flag(~state.response_done, RANK_DEFICIENT)
    status = xp.where(finite, be.flag(frame.y_factor == 0, CONSTANT_Y) | unsettled, NONFINITE)
    response = Response(
        level,
        be.only(xp.isfinite(unit), unit, 1),
        be.only(finite[..., None], params),
        be.only(finite[..., None], effects / norm[..., None]),
        be.only(finite, state.rss / (norm * norm)),
        status,
    )
    return Design(origin, be.only(frame.x_finite[..., None, None], basis), aliased), response
