"""Kernels in plain NumPy. They lay their work out so that inner loops are long."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.on_numpy import SHORT_AXIS, SMALL
from manyfit._data import Shifted
from manyfit._linalg.cholesky import Factor, solve_with
from manyfit._linalg.products import LONGEST_SUM
from manyfit._tree import Array, Shape, joint_shape

__all__ = [
    "any_column",
    "apply",
    "cross",
    "gram",
    "masked",
    "minimum_from_end",
    "places_of_largest",
    "shifted",
    "solve_normal",
    "unsort",
]  # fmt: skip

# Up to this many columns, one dot product per pair beats a BLAS call per fit.
FEW_COLUMNS = 7
# Beyond this many small matrices, loops across the batch beat a LAPACK call for each.
FEW_MATRICES = 100
# Up to this many vectors meet a matrix one by one, as a matrix product would mostly be packing it.
FEW_VECTORS = 4


def _batch(blocks: Sequence[Shifted], *more: Array | None) -> Shape:
    shapes = [
        values.shape[:-2] for values in (*(v for v, _ in blocks), *more) if values is not None
    ]
    return joint_shape(*shapes, *[shift.shape[:-1] for _, shift in blocks if shift is not None])


def _fill(
    columns: Array, blocks: Sequence[Shifted], start: int, order: Shape | None = None
) -> None:
    """Write shifted blocks to `columns` from `start` on. Its axes lie in memory in `order`."""
    for values, shift in blocks:
        target = columns[..., start : (start := start + values.shape[-2]), :]
        if shift is None:
            target[...] = values
            continue
        shift = shift[..., None]
        if order is not None:
            values, shift, target = (a.transpose(order) for a in (values, shift, target))
            if abs(values.strides[-1]) > 16 * values.itemsize:
                # Far-apart values are copied faster than they are subtracted from.
                target[...], values = values, target
        # Left to itself, the inner loop would run along the few columns of the source.
        np.subtract(values, shift, out=target, order="C")


def shifted(backend: Backend, blocks: Sequence[Shifted], ones: bool) -> Array | None:
    first = blocks[0][0]
    if len(blocks) == 1 and not ones and first.shape[-2] == 1:
        return None
    width = ones + sum([values.shape[-2] for values, _ in blocks])
    batch, n = _batch(blocks) if first.ndim > 2 else (), first.shape[-1]
    if first.shape[-2] >= SHORT_AXIS and first.strides[-2] == first.itemsize:
        # Many columns keep their layout, as transposing them would cost as much as a product.
        columns = np.empty((*batch, n, width), first.dtype).mT
        columns[..., :ones, :], ndim = 1, len(batch)
        _fill(columns, blocks, ones, (*range(ndim), ndim + 1, ndim))
        return columns
    columns = np.empty((*batch, width, n), first.dtype)
    if ones:
        columns[..., 0, :] = 1
    _fill(columns, blocks, ones)
    return columns


def masked(backend: Backend, keep: Array, columns: Array, out: Array | None = None) -> Array | None:
    """On the bits, which is several times faster than `where`."""
    if columns.size < SMALL and out is None:
        return None
    if keep.all() and joint_shape(keep.shape, columns.shape) == columns.shape:
        return columns
    bits = np.dtype(f"i{columns.itemsize}")
    target = None if out is None else out.view(bits)
    return np.bitwise_and(columns.view(bits), np.negative(keep, dtype=bits), target).view(
        columns.dtype
    )


def any_column(backend: Backend, mask: Array) -> Array:
    if mask.shape[-2] and not mask.any():
        return mask[..., :1, :]
    mask = np.ascontiguousarray(mask) if mask.shape[-2] < SHORT_AXIS else mask
    return mask.any(axis=-2, keepdims=True)


def _scale(backend: Backend, columns: Array, keep: Array | None, root: Array | None) -> None:
    """In place, by factors that are first laid out as one of the columns is."""

    def laid_out(values: Array) -> Array:
        target = np.empty_like(columns[..., :1, :], values.dtype)
        target[...] = values
        return target

    if keep is not None:
        masked(backend, laid_out(keep), columns, columns)
    if root is not None:
        columns *= laid_out(root)


def gram(
    backend: Backend, blocks: Sequence[Shifted], ones: bool, keep: Array | None, root: Array | None
) -> Array | None:
    (first, _), n = blocks[0], blocks[0][0].shape[-1]
    if first.ndim == 2 and keep is None and len(blocks) > 1 and first.size + n < SMALL:
        columns = shifted(backend, blocks, ones)
        return columns.dot(columns.T)  # type: ignore[union-attr]
    batch, width = _batch(blocks, keep, root), sum(values.shape[-2] for values, _ in blocks)
    if math.prod(batch) * width * n < 8 * SMALL:
        return None
    keep = None if keep is None or keep.all() else keep
    if width > FEW_COLUMNS * (2 if n < SHORT_AXIS else 1):
        return _by_products(backend, batch, blocks, ones, keep, root)

    # Sums run across the batch if the rows are few, or lie further apart than the fits do.
    largest, ndim, size = max((v for v, _ in blocks), key=np.size), len(batch), width + ones
    steps = [abs(largest.strides[i]) for i in range(ndim) if largest.shape[i] > 1]
    closer = min(steps, default=math.inf) < abs(largest.strides[-1])
    across = math.prod(batch) >= 64 and n <= LONGEST_SUM and (n < SHORT_AXIS or closer)
    order = (ndim, ndim + 1, *range(ndim)) if across else (ndim, *range(ndim), ndim + 1)
    implied = int(ones and keep is None and root is None)
    stored = np.empty([(*batch, size - implied, n)[axis] for axis in order], first.dtype)
    columns = stored.transpose([order.index(axis) for axis in range(len(order))])
    stored[: ones - implied] = 1
    _fill(columns, blocks, ones - implied, order)
    _scale(backend, columns, keep, root)

    sums = np.empty((size, size, *batch), first.dtype)
    for i, column in enumerate(stored, implied):
        if across:
            np.einsum("n...,jn...->j...", column, stored[i - implied :], out=sums[i, i:])
        else:
            np.vecdot(column, stored[i - implied :], out=sums[i, i:])
    if implied:
        rows = stored.reshape(width, n, -1).mT if across else stored.reshape(-1, n)
        sums[0, 0], sums[0, 1:] = n, (rows @ np.ones(n, first.dtype)).reshape(width, *batch)
    for i in range(1, size):
        sums[i, :i] = sums[:i, i]
    return sums.transpose(*range(2, ndim + 2), 0, 1)


def _by_products(
    backend: Backend, batch: Shape, blocks: Sequence[Shifted], ones: bool, *scaling: Array | None
) -> Array:
    """The first block keeps its layout, as transposing it would cost as much as the product."""
    (values, shift), (width, n) = blocks[0], blocks[0][0].shape[-2:]
    if shift is not None and values.strides[-2] == values.itemsize and shift.shape[:-1] == batch:
        # A repeated shift makes one long loop of the subtraction.
        wide = np.repeat(shift[..., None, :], n, -2)
        wide = np.subtract(values.mT, wide, out=wide).mT
    else:
        wide = np.empty_like(values, shape=(*batch, width, n))
        np.subtract(values, 0 if shift is None else shift[..., None], out=wide)
    thin = np.empty((*batch, ones + sum(v.shape[-2] for v, _ in blocks[1:]), n), values.dtype)
    thin[..., :ones, :] = 1
    _fill(thin, blocks[1:], ones)
    _scale(backend, wide, *scaling)
    _scale(backend, thin, *scaling)

    size, middle = width + thin.shape[-2], slice(ones, ones + width)
    edges = np.array([*range(ones), *range(middle.stop, size)], np.intp)
    if len(edges) <= FEW_VECTORS:
        side = (thin[..., None, :] @ wide.mT[..., None, :, :])[..., 0, :]
    else:
        side = thin @ wide.mT
    sums = np.empty((*batch, size, size), values.dtype)
    sums[..., middle, middle] = wide @ wide.mT
    sums[..., edges, middle], sums[..., middle, edges] = side, side.mT
    sums[..., edges[:, None], edges] = np.vecdot(thin[..., None, :], thin[..., None, :, :])
    return sums


def cross(backend: Backend, a: Array, b: Array) -> Array | None:
    """With one column, a BLAS call per fit would cost more than its arithmetic."""
    width, n = a.shape[-2:]
    if b.shape[-2] == 1 and a.shape[:-2] == b.shape[:-2] and a.strides[-1] == a.itemsize:
        return la.dot(a, b)[..., None]
    if b.shape[-2] == 1 and a.size == width * n and 0 < width <= FEW_VECTORS and n <= LONGEST_SUM:
        sums = np.stack([b[..., 0, :] @ column for column in a.reshape(width, n)])
        return sums.transpose(*range(1, sums.ndim), 0)[..., None]
    return None


def apply(backend: Backend, matrix: Array, columns: Array) -> Array:
    if matrix.shape[-1] == 1 and matrix.shape[:-2] == columns.shape[:-2]:
        return np.einsum("...kj,...kn->...jn", matrix, columns)
    # NumPy passes only contiguous matrices to BLAS without more ado.
    return la.matmul(np.ascontiguousarray(matrix.mT), columns)


def solve_normal(backend: Backend, xx: Array, xy: Array, yy: Array, floor: None) -> Factor | None:
    if floor is not None:
        return None
    k = xx.shape[-1]
    if k < SHORT_AXIS and xx.size > FEW_MATRICES * k * k:
        return solve_with(_eliminate(xx), xx, xy, yy)
    try:
        if xx.ndim == 2 and k < SHORT_AXIS:
            bordered = _border(k).copy()
            bordered[:k, :k] = xx
            return solve_with(la.cast(np.linalg.cholesky(bordered)[k:, :k], xx.dtype), xx, xy, yy)
        return solve_with(_inverse(np.linalg.cholesky(xx, upper=True)), xx, xy, yy)
    except np.linalg.LinAlgError:
        # One matrix fails the whole stack.
        return None


def _eliminate(matrices: Array) -> Array:
    """The reference's elimination in place, on only the entries that change."""
    k, ndim = matrices.shape[-1], matrices.ndim - 2
    work = matrices.transpose(ndim, ndim + 1, *range(ndim)).copy()
    scales = np.empty_like(work[0])
    for j in range(k):
        ratios = work[j + 1 :, j] / work[j, j]
        scales[j], work[j, j], work[j, j + 1 :] = work[j, j], 1, 0
        work[:, j + 1 :] -= work[:, j, None] * ratios
        work[j + 1 :, j] = 0
    work *= 1 / np.sqrt(scales)
    return work.transpose(*range(2, ndim + 2), 0, 1)


@functools.lru_cache(maxsize=SHORT_AXIS)
def _border(k: int) -> Array:
    """[[0, 0], [I, ∞ I]]. With G in the corner, one Cholesky call gives its inverse factor too."""
    return np.eye(2 * k, k=-k) + np.diag(np.full(2 * k, np.inf))


def _inverse(upper: Array) -> Array:
    """NumPy has no triangular inverse, and the general one does eight times the work."""
    half = upper.shape[-1] // 2
    if half < 12:
        return np.linalg.inv(upper)
    inverse = np.zeros_like(upper)
    first = inverse[..., :half, :half] = _inverse(upper[..., :half, :half])
    second = inverse[..., half:, half:] = _inverse(upper[..., half:, half:])
    inverse[..., :half, half:] = -(first @ upper[..., :half, half:]) @ second
    return inverse


def places_of_largest(backend: Backend, values: Array, count: int) -> Array:
    if count == 1:
        return values.argmax(-1, keepdims=True)
    return np.argpartition(values, -count, -1)[..., -count:]


def unsort(backend: Backend, values: Array, order: Array) -> Array:
    unsorted = np.empty_like(values)
    np.put_along_axis(unsorted, order, values, -1)
    return unsorted


def minimum_from_end(backend: Backend, values: Array) -> Array:
    return np.minimum.accumulate(values[..., ::-1], -1)[..., ::-1]
