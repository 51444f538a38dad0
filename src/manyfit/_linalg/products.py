"""Sums and products that broadcast without copying, and stay accurate over many terms."""

import math
from collections.abc import Iterator

from manyfit._backends import backend_of
from manyfit._linalg.arrays import arange
from manyfit._linalg.guards import sqrt
from manyfit._tree import Array, joint_shape

# A library's sum or product may add its terms one by one, which float32 cannot afford for long.
LONGEST_SUM = 4096


def _in_runs(values: Array) -> tuple[Array, Array]:
    """The last axis as (runs, LONGEST_SUM), and what is left over."""
    runs, xp = values.shape[-1] // LONGEST_SUM, backend_of(values).xp
    whole = xp.reshape(values[..., : runs * LONGEST_SUM], (*values.shape[:-1], runs, LONGEST_SUM))
    return whole, values[..., runs * LONGEST_SUM :]


def _is_long(values: Array) -> bool:
    return isinstance(values.shape[-1], int) and values.shape[-1] > 2 * LONGEST_SUM


def sum(values: Array) -> Array:
    """The sum over the last axis."""
    add = backend_of(values).sum
    if not _is_long(values):
        return add(values)
    runs, rest = _in_runs(values)
    return add(add(runs)) + add(rest)


def dot(a: Array, b: Array) -> Array:
    """The sum of `a * b` over the last axis."""
    backend = backend_of(a)
    if (backend.on_host and a.size < LONGEST_SUM) or not _is_long(a):
        return backend.vecdot(a, b)
    (a_runs, a_rest), (b_runs, b_rest) = _in_runs(a), _in_runs(b)
    return backend.sum(backend.vecdot(a_runs, b_runs)) + backend.vecdot(a_rest, b_rest)


def norm(values: Array) -> Array:
    """The length of vectors along the last axis, whose squares may overflow."""
    backend = backend_of(values)
    largest = backend.stop_gradient(backend.xp.max(backend.xp.abs(values), axis=-1))
    scale = backend.xp.where(largest > 0, largest, 1.0)
    values = values / scale[..., None]
    return scale * sqrt(dot(values, values))


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, as one large product along the batch axes that either operand shares."""
    backend = backend_of(a)
    if a.shape[:-2] == b.shape[:-2]:
        return backend.matmul(a, b)
    xp, ndim = backend.xp, a.ndim - 2
    left = [i for i in range(ndim) if b.shape[i] == 1 != a.shape[i]]
    right = [i for i in range(ndim) if a.shape[i] == 1 != b.shape[i]]
    both = [i for i in range(ndim) if a.shape[i] == b.shape[i]]
    stack = tuple(a.shape[i] for i in both)
    rows = (*(a.shape[i] for i in left), a.shape[-2])
    columns = (*(b.shape[i] for i in right), b.shape[-1])
    lead = stack if math.prod(stack) != 1 else ()
    order = (*both, *left, *right, ndim, ndim + 1)
    a = xp.reshape(xp.permute_dims(a, order), (*lead, math.prod(rows), a.shape[-1]))
    b = xp.reshape(xp.permute_dims(b.mT, order), (*lead, math.prod(columns), b.shape[-2]))
    product = xp.reshape(backend.matmul(a, b.mT), (*stack, *rows, *columns))
    axes = [*both, *left, ndim, *right, ndim + 1]
    return xp.permute_dims(product, tuple(axes.index(i) for i in range(ndim + 2)))


def matvec(matrix: Array, vector: Array) -> Array:
    if vector.ndim == 1 and backend_of(matrix).on_host:
        return matrix.dot(vector)
    if matrix.shape[:-2] == vector.shape[:-1] or vector.shape[-1] == 1:
        return dot(matrix, vector[..., None, :])
    if backend_of(matrix).on_host and matrix.shape[-3] == 1:
        # This leaves the batch last in memory.
        return matmul(matrix, vector[..., None])[..., 0]
    return matmul(vector[..., None, :], matrix.mT)[..., 0, :]


def cross(a: Array, b: Array) -> Array:
    """Sums (..., i, j) over rows of the products of columns (..., i, n) and (..., j, n)."""
    if not _is_long(a):
        # The many fits that share the other operand make the product's rows.
        swap = a.shape[:-2] != b.shape[:-2] and b.shape[-2] == 1
        swap = swap and joint_shape(a.shape[:-2], b.shape[:-2]) == b.shape[:-2]
        return matmul(b, a.mT).mT if swap else matmul(a, b.mT)
    xp, ((a_runs, a_rest), (b_runs, b_rest)) = backend_of(a).xp, map(_in_runs, (a, b))
    runs = matmul(xp.moveaxis(a_runs, -2, -3), xp.moveaxis(b_runs, -2, -3).mT)
    return xp.sum(runs, axis=-3) + matmul(a_rest, b_rest.mT)


def pair_products(columns: Array) -> Iterator[Array]:
    """For each of the columns (..., m, n), its products with itself and the later ones."""
    return (columns[..., i : i + 1, :] * columns[..., i:, :] for i in range(columns.shape[-2]))


def symmetric(packed: Array, m: int) -> Array:
    """Matrices (..., m, m) from entries (pairs, ...) in the order of `pair_products`."""
    backend = backend_of(packed)
    xp, places = backend.xp, arange(backend, m)
    low, high = xp.minimum(places, places[:, None]), xp.maximum(places, places[:, None])
    entries = backend.take(packed, xp.reshape(low * (2 * m - low - 1) // 2 + high, (-1,)), 0)
    return xp.moveaxis(xp.reshape(entries, (m, m, *packed.shape[1:])), (0, 1), (-2, -1))
