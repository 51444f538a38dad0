"""NumPy: sums and products, laid out so that inner loops are long."""

import functools

import numpy as np

from manyfit._backends.indexed import IndexedBackend
from manyfit._backends.products import LONGEST_SUM
from manyfit._tree import Array, joint_shape

# Below this many rows, loops along the rows are too short and run across the batch instead.
FEW_ROWS = 32
# Below this many elements, the number of calls is all that matters.
SMALL = 8192
# Beyond this many small matrices, loops across the batch beat a LAPACK call for each.
FEW_MATRICES = 100
# Up to this many vectors meet a matrix one by one, as a matrix product would mostly be packing it.
FEW_VECTORS = 4


def runs_along_last_axis(values: Array) -> bool:
    return values.strides[-1] == values.itemsize


def copied(values: Array, target: Array) -> Array:
    target[...] = values
    return target


def zero_unless(keep: Array, values: Array, out: Array | None = None) -> Array:
    """`where(keep, values, 0)` on the bits, which is several times faster."""
    bits = np.dtype(f"i{values.itemsize}")
    mask = np.negative(keep, dtype=bits)
    target = None if out is None else out.view(bits)
    return np.bitwise_and(values.view(bits), mask, out=target).view(values.dtype)


@functools.lru_cache(maxsize=FEW_ROWS)
def _border(k: int) -> Array:
    """[[0, 0], [I, ∞ I]]. With G in the corner, one Cholesky call gives its inverse root too."""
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


def _has_long_runs(codes: Array) -> bool:
    """A guess from a sample. Runs are summed several times faster than scattered rows."""
    return codes.size >= SMALL and int(np.count_nonzero(codes[1:1025] != codes[:1024])) < 128


class NumpyProducts(IndexedBackend):
    sums_in_sequence = True
    # Left to itself, the inner loop would run along the few columns of the source.
    subtract = staticmethod(functools.partial(np.subtract, order="C"))

    def sum(self, values: Array) -> Array:
        return np.add.reduce(values, -1)

    def all(self, mask: Array) -> Array:
        return np.logical_and.reduce(mask, -1)

    def any_column(self, mask: Array) -> Array:
        if mask.shape[-2] and not mask.any():
            return mask[..., :1, :]
        if mask.shape[-2] < FEW_ROWS:
            mask = np.ascontiguousarray(mask)
        return super().any_column(mask)

    def count(self, mask: Array) -> Array:
        if mask.ndim == 1:
            return np.intp(np.count_nonzero(mask))
        if mask.size < SMALL or mask.shape[-1] >= 2**16:
            return np.add.reduce(mask, -1, np.intp)
        return np.add.reduce(mask.view(np.uint8), -1, np.uint16).astype(np.intp)

    def masked(self, keep: Array, values: Array) -> Array:
        if values.size < SMALL:
            return super().masked(keep, values)
        if keep.all() and joint_shape(keep.shape, values.shape) == values.shape:
            return values
        return zero_unless(keep, values)

    def dot(self, a: Array, b: Array) -> Array:
        if a.shape == b.shape and a.size < SMALL:
            return a.dot(b) if a.ndim == 1 else np.vecdot(a, b)
        if a.shape[-1] == 1:
            return a[..., 0] * b[..., 0]
        if a.shape[-1] >= FEW_ROWS and runs_along_last_axis(a) and runs_along_last_axis(b):
            return np.vecdot(a, b)
        return np.einsum("...i,...i->...", a, b)

    def matvec(self, matrix: Array, vector: Array) -> Array:
        return matrix.dot(vector) if matrix.ndim == 2 else super().matvec(matrix, vector)

    def cross(self, a: Array, b: Array) -> Array:
        # BLAS has a cost per call, and a lock that threads queue for.
        if b.shape[-2] == 1 and a.shape[:-2] == b.shape[:-2] and runs_along_last_axis(a):
            return self.dot(a, b)[..., None]
        width, n = a.shape[-2:]
        shared = a.size == width * n
        if b.shape[-2] == 1 and shared and 0 < width <= FEW_VECTORS and n <= LONGEST_SUM:
            sums = np.stack([b[..., 0, :] @ column for column in a.reshape(width, n)])
            return sums.transpose(*range(1, sums.ndim), 0)[..., None]
        return super().cross(a, b)

    def combine(self, matrix: Array, columns: Array) -> Array:
        if matrix.shape[-1] == 1 and matrix.shape[:-2] == columns.shape[:-2]:
            return np.einsum("...kj,...kn->...jn", matrix, columns)
        # NumPy passes only contiguous matrices to BLAS without more ado.
        return self.matmul(np.ascontiguousarray(matrix.mT), columns)

    def inverse_root(self, gram: Array) -> Array | None:
        k = gram.shape[-1]
        if k < FEW_ROWS and gram.size > FEW_MATRICES * k * k:
            return None
        try:
            if gram.ndim == 2 and k < FEW_ROWS:
                bordered = _border(k).copy()
                bordered[:k, :k] = gram
                return self.cast(np.linalg.cholesky(bordered)[k:, :k], gram.dtype)
            return _inverse(np.linalg.cholesky(gram, upper=True))
        except np.linalg.LinAlgError:
            # One matrix fails the whole stack.
            return None

    def segment_count(self, codes: Array, count: int) -> Array:
        return np.bincount(codes, minlength=count)

    def segment_sum(self, values: Array, codes: Array, count: int) -> Array:
        if values.ndim != 2 or codes.size < 4 * len(values):
            return super().segment_sum(values, codes, count)
        dtype = values.dtype
        if _has_long_runs(codes):
            starts = np.flatnonzero(np.concat([[True], codes[1:] != codes[:-1]]))
            values, codes = np.add.reduceat(values, starts, -1), codes[starts]
        sums = np.empty((len(values), count), dtype)
        for total, series in zip(sums, values, strict=True):
            total[...] = np.bincount(codes, series, count)
        return sums
