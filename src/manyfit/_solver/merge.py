"""Small triangular factors that stand for many rows, and merge without squaring them."""

import math
from typing import NamedTuple

from manyfit._backends import Backend
from manyfit._backends.arrays import Index
from manyfit._solver.data import Data, Model, Operand
from manyfit._solver.dense import dense_moments
from manyfit._solver.factor import factorise, triangularise
from manyfit._solver.fast import is_safe
from manyfit._solver.moments import choose_origins
from manyfit._solver.piece import Counts, Origins, Piece
from manyfit._solver.precision import precision
from manyfit._solver.rows import dense_piece_length
from manyfit._tree import Array, tree_map


class Factor(NamedTuple):
    """Rows [1, X - origin, y - origin] have the same weighted sums of products as `triangle`."""

    origins: Origins
    triangle: Array
    counts: Counts


def _unshared(be: Backend, factor: Factor) -> Factor:
    batch = factor.triangle.shape[:-2]
    return tree_map(lambda array: be.broadcast(array, (*batch, *array.shape[len(batch) :])), factor)


def factor_of(piece: Piece) -> Factor:
    """By orthogonalising the rows."""
    be, origins = piece.be, choose_origins(piece, shared=False)
    triangle = triangularise(be, piece.whitened(piece.xy(origins)))
    return _unshared(be, Factor(origins, triangle, piece.counts()))


def quick_factor(be: Backend, model: Model, data: Data) -> Factor:
    """From the moments for fits that pass the fast pass's check, and else by `factor_of`."""
    xp, length = be.xp, dense_piece_length(be, model, data, data.batch)
    (xx, xy, yy), origins, counts = dense_moments(be, model, length, data)
    assert xy is not None and yy is not None
    top = be.join([xx, xy[..., None]])
    gram = be.across_batch(xp.concat([top, be.join([xy, yy[..., None]])[..., None, :]], axis=-2))
    basis, squares = factorise(be, gram)[0], be.diagonal(gram)
    triangle = xp.triu(be.dot(basis.mT[..., None, :], gram[..., None, :, :]))
    empty = counts.nobs == 0
    factor = _unshared(be, Factor(origins, xp.where(empty[..., None, None], 0.0, triangle), counts))

    def orthogonalise(index: Index) -> Factor:
        return factor_of(Piece(be, model, tree_map(lambda array: be.gather(array, index), data)))

    cost = squares / precision(xp, model.dtype).column_loss
    settled = is_safe(be, basis, squares, cost) | empty | xp.isnan(be.sum(squares))
    size = max(1, be.repair_budget(model.dtype) / (data.n * (model.k + 1)))
    return be.repair(~settled, orthogonalise, factor, size)


def _joined(be: Backend, origins: Origins) -> Array:
    """(..., p + 1), for the columns of X and then y."""
    assert origins.y is not None
    return be.join([origins.x, origins.y[..., None]])


def origin_difference(be: Backend, first: Origins, second: Origins) -> Array:
    return _joined(be, first) - _joined(be, second)


def columns_about(be: Backend, factor: Factor, origins: Origins) -> Array:
    """The factor as columns (..., m, m) of rows that were shifted by other origins."""
    columns = factor.triangle.mT
    if origins.x is None:
        return columns
    shift = be.pad(origin_difference(be, factor.origins, origins), 1, -1, before=True)
    return be.with_first(columns, columns[..., 0] + columns[..., :1, 0] * shift)


def _joint_mean(be: Backend, first: Factor, second: Factor) -> Origins:
    """Nothing checks what a merge loses to its origin, so it takes the one that loses least."""
    xp, roots = be.xp, [part.triangle[..., 0, :1] for part in (first, second)]
    total = xp.hypot(*roots)
    # The origin of a part with little or no weight may be anywhere.
    heavier = xp.where(roots[0] > roots[1], _joined(be, first.origins), _joined(be, second.origins))
    base = Origins(heavier[..., :-1], heavier[..., -1])
    step = sum(
        columns_about(be, part, base)[..., 1:, 0] / total * (root / total)
        for part, root in zip((first, second), roots, strict=True)
    )
    mean = heavier + xp.where(xp.isfinite(step), step, 0.0)
    return Origins(mean[..., :-1], mean[..., -1])


def merge(be: Backend, first: Factor, second: Factor) -> Factor:
    xp = be.xp
    origins = Origins() if first.origins.x is None else _joint_mean(be, first, second)
    columns = xp.concat([columns_about(be, part, origins) for part in (first, second)], axis=-1)
    return Factor(origins, triangularise(be, columns), be.merge("sum", first.counts, second.counts))


def as_rows(be: Backend, factor: Factor) -> Data:
    """A few weighted rows with the factor's sums, which the solver takes like any others."""
    xp, triangle = be.xp, factor.triangle
    if factor.origins.y is None:
        high, low, weights = triangle, xp.zeros_like(triangle), xp.ones_like(triangle[..., :1])
    else:
        # Pairs of rows on either side of the mean keep the column of ones.
        root, pairs = triangle[..., :1, :1], triangle.shape[-1] - 1
        divisor = xp.where(root == 0, 1.0, root)
        mean, steps = triangle[..., :1, 1:] / divisor, triangle[..., 1:, 1:] / divisor
        low = mean + xp.concat([steps, -steps], axis=-2) * math.sqrt(pairs)
        high = xp.broadcast_to(_joined(be, factor.origins)[..., None, :], low.shape)
        weights = xp.broadcast_to(root * root / (2 * pairs), (*low.shape[:-1], 1))
    x, y = Operand(high[..., :-1], low[..., :-1]), Operand(high[..., -1:], low[..., -1:])
    return Data((x,), y, Operand(weights))
