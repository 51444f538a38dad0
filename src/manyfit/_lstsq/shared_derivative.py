"""The derivative's sums for fits that share their columns, without a copy of those for each fit.

Residuals would take a value for each fit and row. So the change in the cross-products of [A, y] is
summed instead, by matrix products, and then combined as the residuals are.
"""

import math
from typing import Any

from manyfit import _linalg as la
from manyfit._data import Data, Origins, batch_of
from manyfit._layouts.merge import joint_origin
from manyfit._layouts.rows import Rows
from manyfit._lstsq.derivative import Tangents, row_changes
from manyfit._lstsq.solution import Solution, combinations, unshift
from manyfit._tree import Array, Shape

# Rows may be expanded to this many times the size of the operands.
MOST_EXPANSION = 4


def suits(data: Data, tangents: Data, solution: Solution) -> bool:
    """A change in the weights is left to the rows, as these sums would square its errors."""
    if tangents.weights is not None and tangents.weights.values is not None:
        return False
    k, designs = solution.design.aliased.shape[-1], solution.design.aliased.shape[:-1]
    expanded = max(math.prod(solution.response.status.shape), math.prod(designs) * k)
    held = sum(math.prod(op.values.shape[:-2]) * op.values.shape[-1] for op in data.operands)
    shared = math.prod(batch_of(data.x)) * k * k < expanded if isinstance(expanded, int) else False
    return shared and expanded > MOST_EXPANSION * held


def _common(rows: Rows, origins: Array, counted: Array, batch: Shape) -> Array:
    """The mean of the origins (..., c) of the fits that share an operand with this batch."""
    xp, share = rows.backend.xp, la.cast(counted, origins.dtype)[..., None]
    axes = tuple(axis for axis, size in enumerate(batch) if size == 1)
    if not axes:
        return origins
    share = share / xp.maximum(xp.sum(share, axis=axes, keepdims=True), 1.0)
    return rows.backend.stop_gradient(xp.sum(origins * share, axis=axes, keepdims=True))


def shared_tangents(rows: Rows, data: Data, tangents: Data, solution: Any) -> Tangents:
    assert data.y is not None
    xp, (design, response), first = rows.backend.xp, solution[:2], int(solution.intercept)
    change, origins = row_changes(rows.unmasked(), data, tangents), Origins()
    both = combinations(solution, response.unit)
    if first:
        origins = Origins(
            _common(rows, design.origin, response.answered, batch_of(data.x)),
            _common(rows, response.origin[..., None], response.answered, batch_of([data.y]))[
                ..., 0
            ],
        )
        offset = joint_origin(Origins(design.origin, response.origin)) - joint_origin(origins)  # type: ignore[operator]
        both = unshift(offset[..., None, 1:], both)
    x, y, weights = rows.all_x(origins.x), rows.all_y(origins.y), rows.row_weights()

    def crossed(a: Array, b: Array) -> Array:
        """The weights go where they expand least, which may be to a table of all products."""
        table = math.prod(map(max, a.shape[:-1], b.shape[:-1])) * min(a.shape[-2], b.shape[-2])
        sizes = [math.prod(map(max, side.shape[:-1], weights.shape[:-1])) for side in (a, b)]
        if min(sizes) <= table:
            return rows.cross(a * weights, b) if sizes[0] < sizes[1] else rows.cross(a, b * weights)
        products = a[..., None, :] * b[..., None, :, :]
        sums = rows.cross(xp.reshape(products, (*products.shape[:-3], -1, rows.n)), weights)
        return xp.reshape(sums, (*sums.shape[:-2], a.shape[-2], b.shape[-2]))

    def with_residuals(sums: Array, parts: Array) -> Array:
        """The change in the residuals' products with Z and themselves, as `parts` of them move."""
        ours = la.matvec(both, la.matvec(sums, parts[..., -1, :]))
        return ours + la.matvec(parts, la.matvec(sums.mT, both[..., -1, :]))

    moved = zz = None
    if change.x is not None:
        basis, xx = design.live_basis(), crossed(x, change.x)
        z = basis.mT if not first else unshift((design.origin - origins.x)[..., None, :], basis.mT)
        zz = la.matmul(la.matmul(z, xx), basis[..., first:, :])
        sums = la.stack([xx, crossed(y, change.x)])
        zz, moved = zz + zz.mT, with_residuals(sums, both[..., first:-1])
    if change.y is not None:
        own = with_residuals(la.stack([crossed(x, change.y), crossed(y, change.y)]), both[..., -1:])
        moved = own if moved is None else moved + own
    if moved is None:
        return Tangents(None, None, None, None)
    return Tangents(zz, moved[..., :-1], moved[..., -1], None)
