"""One fit per row, on all rows so far, whose weights decay with their age.

The sums follow a recurrence, so no weight is ever a power that could overflow. Their origin follows
the discounted mean, so that a series may drift as far as it likes. Ages count up to the last
retained row, which keeps the sums from underflowing in a long gap.
"""

from typing import Any

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Number
from manyfit._kernels import primitive
from manyfit._layouts.rows import Rows
from manyfit._linalg import doubled
from manyfit._tree import Array, joint_shape, tree_map


@primitive
def recurrence(backend: Backend, values: Number, factors: Array) -> Number:
    """s = factor · (the s before) + value along the last axis. A factor of 0 forgets even NaN."""
    xp, n, shape = backend.xp, values.shape[-1], joint_shape(values.shape, factors.shape)
    values = tree_map(lambda part: xp.broadcast_to(part, shape), values)
    factors = (
        doubled.Doubled(factors, factors * 0) if isinstance(values, doubled.Doubled) else factors
    )

    def double(bit: Any, state: tuple[Number, Number]) -> tuple[Number, Number]:
        """Each entry covers 2**bit rows."""
        before = tree_map(
            lambda a: backend.slice(la.pad(a, n, -1, True), n - (1 << bit), n, -1), state
        )
        sums, factors = state
        return sums + doubled.where(
            doubled.rounded(factors) != 0, before[0] * factors, 0.0
        ), factors * before[1]

    return backend.loop((n - 1).bit_length(), double, (values, factors))[0]


def decay(rows: Rows, steps: Array) -> tuple[Array, Array]:
    """Each row's factor, and the discount of the last retained row. `steps` are in half-lives."""
    backend, xp = rows.backend, rows.backend.xp
    if rows.keep is None:
        return 2.0**-steps, xp.ones_like(steps)
    absent = la.cast(~rows.keep, steps.dtype)
    discount = 2.0 ** -recurrence(backend, steps, rows.earlier(absent, 1))
    return xp.where(rows.keep, discount, 1.0), xp.where(rows.keep, 1.0, discount)


def centres(rows: Rows, factors: Array) -> Array:
    """Nearly the discounted means of [X, y], and exactly the value of a column that is constant."""
    backend, xp, rows = rows.backend, rows.backend.xp, rows.constant()
    latest = rows.masked(la.stack([parts[0] for parts in (*rows.x_parts, rows.y_parts) if parts]))
    factors = backend.stop_gradient(factors)
    if rows.keep is not None:
        latest = recurrence(backend, latest, la.cast(~rows.keep, latest.dtype))
    total = recurrence(backend, rows.row_weights(), factors)
    moved = (rows.earlier(latest, 1) - latest) * (factors * rows.earlier(total, 1))
    return latest + recurrence(backend, moved, factors) / xp.where(total > 0, total, 1.0)


def discounted_gram(rows: Rows, columns: Number, origins: Number | None, factors: Array) -> Number:
    """(..., n, m, m): the sums of products of the ones, if there are origins, and the columns."""
    backend, weights, count = rows.backend, rows.row_weights(), columns.shape[-2]
    pairs = [la.asarray(backend, places, backend.default_int) for places in np.triu_indices(count)]

    def products(a: Number, b: Number) -> Number:
        a, b = (
            tree_map(lambda v, at=at: backend.take(v, at, -2), side)
            for side, at in zip((a, b), pairs, strict=True)
        )
        return a * b

    def carried(sums: Number) -> Number:
        return tree_map(lambda part: rows.earlier(part, 1), sums) * factors

    if origins is None:
        parts = [recurrence(backend, products(columns * weights, columns), factors)]
    else:
        own = tree_map(rows.masked, columns - origins)
        step, weighted = (
            origins - tree_map(lambda part: rows.earlier(part, 1), origins),
            own * weights,
        )
        paired = isinstance(own, doubled.Doubled)
        total = recurrence(
            backend, doubled.Doubled(weights, weights * 0) if paired else weights, factors
        )
        # Moving the origin by s takes s hᵀ + h sᵀ off the sums, where h is their first row halfway.
        pulled = step * carried(total)
        first = recurrence(backend, weighted - pulled, factors)
        half = carried(first) - doubled.scaled(pulled, 0.5)
        added = products(weighted, own) - (products(half, step) + products(step, half))
        parts = [total, first, recurrence(backend, added, factors)]

    def matrices(*parts: Array) -> Array:
        return la.symmetric(
            backend.xp.moveaxis(la.stack(parts), -2, 0), count + (origins is not None)
        )

    return tree_map(matrices, *parts)
