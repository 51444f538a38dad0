"""Small triangular algebra for statistics. It runs across the batch and cannot raise."""

from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._tree import Array

# Wider matrices are inverted by halves, so that most of the work is in matrix products.
WIDEST_LOOP = 48


def invert_triangle(backend: Backend, upper: Array) -> Array:
    """The inverse of an upper triangular matrix with no zero on its diagonal."""
    xp, k = backend.xp, upper.shape[-1]
    if k > WIDEST_LOOP:
        half = k // 2
        first = invert_triangle(backend, upper[..., :half, :half])
        second = invert_triangle(backend, upper[..., half:, half:])
        corner = -la.matmul(la.matmul(first, upper[..., :half, half:]), second)
        top = xp.concat([first, corner], axis=-1)
        return xp.concat([top, la.pad(second, half, -1, before=True)], axis=-2)
    eye, diagonal = la.eye(backend, k, upper.dtype), la.diagonal(upper)
    places = la.arange(backend, k)

    def substitute(j: Any, inverse: Array) -> Array:
        column = (eye[j, ...] - la.matvec(inverse, upper[..., j])) / diagonal[..., j, None]
        return xp.where(places == j, column[..., None], inverse)

    return backend.loop(k, substitute, xp.zeros_like(upper))


def triangularise(backend: Backend, columns: Array) -> Array:
    """The R (..., m, m) of a QR factorisation of columns (..., m, n), by modified Gram-Schmidt."""
    xp, m = backend.xp, columns.shape[-2]
    places = la.arange(backend, m)

    def project(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        work, triangle = state
        column = work[..., j, :]
        norm = la.sqrt(la.dot(column, column))[..., None]
        direction, row = column / xp.where(norm == 0, 1.0, norm), 0.0
        # Projecting twice leaves of a dependent column no more than its own rounding.
        for _ in range(2):
            part = xp.where(places >= j, la.matvec(work, direction), 0.0)
            work, row = work - part[..., None] * direction[..., None, :], row + part
        return work, xp.where(places[:, None] == j, row[..., None, :], triangle)  # type: ignore[index]

    return backend.loop(
        m, project, (columns, xp.zeros_like(columns[..., :1] * columns[..., :1].mT))
    )[1]
