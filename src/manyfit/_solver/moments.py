"""What the fast pass needs from a piece: a row to subtract, and sums of products about it."""

import math
from typing import NamedTuple

from manyfit._solver.data import design_batch
from manyfit._solver.piece import Origins, Piece
from manyfit._tree import Array, joint_shape

# Beyond this, a table of the products of all pairs of a shared design's columns is too large.
WIDEST_PRODUCT_TABLE = 24


class Moments(NamedTuple):
    """Weighted sums of products of A = [1, X - origin] and y - origin."""

    xx: Array | None
    xy: Array | None
    yy: Array | None

    @classmethod
    def from_gram(cls, gram: Array) -> "Moments":
        return cls(gram[..., :-1, :-1], gram[..., :-1, -1], gram[..., -1, -1])


def _shares_x(piece: Piece) -> bool:
    """Whether fits with one X differ in their gaps or weights."""
    if piece.keep is None or piece.model.k > WIDEST_PRODUCT_TABLE:
        return False
    batch = joint_shape(*(x.shape[:-2] for x in piece.x_values()))
    return batch != joint_shape(batch, piece.keep.shape[:-2])


def choose_origins(piece: Piece, shared: bool = True) -> Origins:
    """A row to subtract before squaring. Any will do: the check measures what it costs.

    If `shared`, fits with one X get one origin for it, which some may not have retained.
    """
    be, xp, middle = piece.be, piece.be.xp, piece.n // 2
    if not piece.model.intercept:
        return Origins()
    if piece.keep is None:
        return Origins(be.join([x[..., middle] for x in piece.x_values()]), choose_y_origin(piece))
    if not (shared and _shares_x(piece)):
        return origins_at(piece, _heaviest_row(piece))
    batch = joint_shape(*(x.shape[:-2] for x in piece.x_values()))
    axes = tuple(axis for axis, size in enumerate(batch) if size == 1)
    used = xp.any(piece.keep, axis=axes, keepdims=True)
    cost = xp.where(used, xp.abs(be.arange(piece.n) - middle), piece.n)
    row = xp.argmin(cost, axis=-1, keepdims=True)
    return Origins(_x_at(piece, row), choose_y_origin(piece))


def choose_y_origin(piece: Piece) -> Array | None:
    if piece.y_values is None or not piece.model.intercept:
        return None
    if piece.keep is None:
        return piece.be.copy(piece.y_values[..., 0, piece.n // 2])
    return _pick(piece, piece.y_values, _heaviest_row(piece))[..., 0]


def origins_at(piece: Piece, row: Array) -> Origins:
    """The values of each fit's `row` (..., 1, 1)."""
    if not piece.model.intercept:
        return Origins()
    level = None if piece.y_values is None else _pick(piece, piece.y_values, row)[..., 0]
    return Origins(_x_at(piece, row), level)


def _heaviest_row(piece: Piece) -> Array:
    merit = piece.be.sortable(piece.keep) if piece.weights is None else piece.weights
    return piece.be.xp.argmax(merit, axis=-1, keepdims=True)


def _x_at(piece: Piece, row: Array) -> Array:
    return piece.be.join([_pick(piece, x, row) for x in piece.x_values()])


def _pick(piece: Piece, values: Array, row: Array) -> Array:
    xp = piece.be.xp
    picked = xp.take_along_axis(values, row, axis=-1)[..., 0]
    # A fit may have no retained row in this piece.
    return piece.be.constant(xp.where(xp.isfinite(picked), picked, 0.0))


def moments_of(piece: Piece, origins: Origins) -> Moments:
    data, shares_x = piece.data, _shares_x(piece)
    own_designs = not data.ndim or design_batch(piece.model, data) == data.batch
    if data.y is not None and own_designs and not shares_x:
        return Moments.from_gram(piece.gram(piece.blocks(origins)))
    gram = _shared_gram(piece, origins.x) if shares_x else piece.gram(piece.x_blocks(origins.x))
    if data.y is None:
        return Moments(gram, None, None)
    return response_moments(piece, origins)._replace(xx=gram)


def response_moments(piece: Piece, origins: Origins) -> Moments:
    """The moments that involve y, without a copy of a shared X for each fit."""
    xp, x, y = piece.be.xp, piece.all_x(origins.x), piece.be.pin(piece.y(origins.y))
    if piece.keep is not None:
        x = xp.where(xp.isfinite(x), x, 0.0)
    weighted = piece.weighted(y)
    return Moments(None, piece.cross(x, weighted)[..., 0], piece.dot(weighted, y))


def _shared_gram(piece: Piece, origin: Array | None) -> Array:
    """All Gram matrices of one X, as one product of its pairs of columns with the weights."""
    be, xp, k, x = piece.be, piece.be.xp, piece.model.k, piece.all_x(origin)
    table = xp.reshape(x[..., None, :] * x[..., None, :, :], (*x.shape[:-2], k * k, piece.n))
    usable = xp.all(xp.isfinite(table), axis=-2, keepdims=True)
    table = xp.concat([xp.where(usable, table, 0.0), be.cast(~usable, x.dtype)], axis=-2)
    sums = piece.cross(table, piece.row_weights())[..., 0]
    # A fit that retains an unusable row is left to the careful pass.
    gram = xp.where(sums[..., -1:] > 0, math.inf, sums[..., :-1])
    return xp.reshape(gram, (*gram.shape[:-1], k, k))
