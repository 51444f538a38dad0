"""Rotating a wide design's rows so that a column that dwarfs the others sits in one of them.

In X Xᵀ such a column would swamp every entry. After a QR factorisation with pivoting, the rows
are as graded as the columns were, which a Cholesky factorisation does not mind.
"""

from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.base import at
from manyfit._data import Index
from manyfit._models.projection import with_derivative
from manyfit._tree import Array


def _reflected(backend: Backend, columns: Array, turn: Array) -> tuple[Array, Array]:
    """Householder's reflections, of the columns (..., p, n) and of `turn` (..., n, n)."""
    xp, (p, n) = backend.xp, columns.shape[-2:]
    rows, noise = la.arange(backend, n), la.precision(xp, columns.dtype).aliasing * la.norm(columns)

    def reflect(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, turn = state
        lengths = la.norm(xp.where(rows >= j, columns, 0.0))
        # What rounding left of a large column could outweigh the small ones.
        spent = lengths <= noise
        columns = xp.where(spent[..., None] & (rows >= j), 0.0, columns)
        place = xp.argmax(xp.where(spent, 0.0, lengths), axis=-1, keepdims=True)
        pivot = xp.where(rows >= j, xp.take_along_axis(columns, place[..., None], axis=-2), 0.0)
        length = la.norm(pivot)[..., None]
        pivot = pivot / xp.where(length > 0, length, 1.0)
        first = backend.slice(pivot, j, 1, -1)
        mirror = pivot + xp.where(rows == j, xp.copysign(xp.ones_like(first), first), 0.0)
        scaled = xp.where(length > 0, mirror / (1 + xp.abs(first)), 0.0)
        columns, turn = (v - la.dot(v, mirror)[..., None] * scaled for v in (columns, turn))
        done = (la.arange(backend, p) == place)[..., None] & (rows > j)
        return xp.where(done, 0.0, columns), turn

    return backend.loop(n, reflect, (columns, turn))


def graded(backend: Backend, columns: Array) -> tuple[Array, Array | None]:
    """`columns @ turn`, and the orthogonal `turn`. It is I, or None, if their sizes are alike."""
    xp, fixed, (p, n) = backend.xp, backend.stop_gradient(columns), columns.shape[-2:]
    sizes = xp.sort(la.dot(fixed, fixed), axis=-1)[..., p - n :]
    least = xp.min(xp.where(sizes > 0, sizes, xp.inf), axis=-1)
    needed = ~(sizes[..., -1] * la.precision(xp, sizes.dtype).eps ** 0.6 <= least)
    if not backend.may_hold(needed):
        return columns, None
    eye = la.broadcast(la.eye(backend, n, columns.dtype), (*columns.shape[:-2], n, n))

    def rotate(index: Index) -> tuple[Array, Array]:
        return _reflected(backend, *at(backend, index, (fixed, eye)))

    size = backend.budget(columns.dtype) * backend.fallback_share / (n * p)
    rotated, turn = backend.apply_where(needed, rotate, (la.copy(fixed), la.copy(eye)), size)
    return with_derivative(backend, rotated, lambda: la.matmul(columns, turn)), turn
