"""NumPy: sums and products, laid out so that inner loops are long."""

import math
from collections.abc import Sequence

import numpy as np

from manyfit._backends.indexed import IndexedBackend
from manyfit._backends.products import LONGEST_SUM, Shifted
from manyfit._tree import Array, Shape, joint_shape

# Up to this many columns, one dot product per pair beats a BLAS call per fit.
FEW_COLUMNS = 7
# Below this many rows, loops along the rows are too short and run across the batch instead.
FEW_ROWS = 32
# Below this many elements, the number of calls is all that matters.
SMALL = 8192


def _runs_along_last_axis(values: Array) -> bool:
    return values.strides[-1] == values.itemsize


def copied(values: Array, target: Array) -> Array:
    target[...] = values
    return target


class NumpyProducts(IndexedBackend):
    sums_in_sequence = True

    def sum(self, values: Array) -> Array:
        return np.add.reduce(values, -1)

    def all(self, mask: Array) -> Array:
        return np.logical_and.reduce(mask, -1)

    def count(self, mask: Array) -> Array:
        return np.add.reduce(mask, -1, np.intp)

    def dot(self, a: Array, b: Array) -> Array:
        if a.size < SMALL > b.size and a.shape == b.shape:
            return np.vecdot(a, b)
        if a.shape[-1] == 1:
            return a[..., 0] * b[..., 0]
        if a.shape[-1] >= FEW_ROWS and _runs_along_last_axis(a) and _runs_along_last_axis(b):
            return np.vecdot(a, b)
        return np.einsum("...i,...i->...", a, b)

    def matvec(self, matrix: Array, vector: Array) -> Array:
        return matrix @ vector if matrix.ndim == 2 else super().matvec(matrix, vector)

    def cross(self, a: Array, b: Array) -> Array:
        # BLAS has a cost per call, and a lock that threads queue for.
        if b.shape[-2] == 1 and a.shape[:-2] == b.shape[:-2] and _runs_along_last_axis(a):
            return self.dot(a, b)[..., None]
        return super().cross(a, b)

    def combine(self, matrix: Array, columns: Array) -> Array:
        if matrix.shape[-1] == 1 and matrix.shape[:-2] == columns.shape[:-2]:
            return np.einsum("...kj,...kn->...jn", matrix, columns)
        # NumPy passes only contiguous matrices to BLAS without more ado.
        return self.matmul(np.ascontiguousarray(matrix.mT), columns)

    def stack(self, blocks: Sequence[Shifted], ones: bool) -> Array:
        values, shift = blocks[0]
        if len(blocks) == 1 and not ones and values.shape[-2] == 1:
            return values if shift is None else values - shift[..., None]
        batch, n = self._batch(blocks), values.shape[-1]
        columns = np.empty((*batch, ones + sum(v.shape[-2] for v, _ in blocks), n), values.dtype)
        if ones:
            columns[..., 0, :] = 1
        self._fill(columns[..., ones:, :], blocks)
        return columns

    def _batch(self, blocks: Sequence[Shifted]) -> Shape:
        shapes = [values.shape[:-2] for values, _ in blocks]
        return joint_shape(*shapes, *(s.shape[:-1] for _, s in blocks if s is not None))

    def _fill(self, columns: Array, blocks: Sequence[Shifted], order: Shape | None = None) -> None:
        """Write shifted blocks to `columns`, whose axes lie in memory in `order`."""
        start = 0
        for values, shift in blocks:
            target = columns[..., start : start + values.shape[-2], :]
            start += values.shape[-2]
            if shift is None:
                target[...] = values
            elif order is None:
                np.subtract(values, shift[..., None], out=target, order="C")
            else:
                source, target = values.transpose(order), target.transpose(order)
                if (
                    source.shape[-1] < target.shape[-1]
                    or abs(source.strides[-1]) > 16 * source.itemsize
                ):
                    # Far-apart values are copied faster than they are subtracted from.
                    source = copied(source, target)
                np.subtract(source, shift[..., None].transpose(order), out=target, order="C")

    def gram(self, blocks: Sequence[Shifted], ones: bool) -> Array:
        batch, last = self._batch(blocks), blocks[-1][0]
        width, n = sum(values.shape[-2] for values, _ in blocks), last.shape[-1]
        if math.prod(batch) * width * n < SMALL:
            return super().gram(blocks, ones)
        ndim, size = len(batch), width + ones
        by_pairs = width <= FEW_COLUMNS or (n < FEW_ROWS and width <= 2 * FEW_COLUMNS)
        if by_pairs:
            gram = np.empty((size, size, *batch), last.dtype)
            self._gram_by_pairs(gram, blocks, batch, ones)
            gram = gram.transpose(*range(2, ndim + 2), 0, 1)
        else:
            gram = np.empty((*batch, size, size), last.dtype)
            self._gram_by_blocks(gram, blocks, ones)
        if ones:
            gram[..., 0, 0] = n
        return gram

    def _gram_by_pairs(
        self, gram: Array, blocks: Sequence[Shifted], batch: Shape, ones: int
    ) -> None:
        last, ndim, width = blocks[-1][0], len(batch), len(gram) - ones
        n, axes = last.shape[-1], range(ndim)
        finest = min((abs(last.strides[i]) for i in axes if last.shape[i] > 1), default=math.inf)
        across = math.prod(batch) >= 64 and (n < FEW_ROWS or finest < abs(last.strides[-1]))
        across = across and n <= LONGEST_SUM
        order = (ndim, ndim + 1, *axes) if across else (ndim, *axes, ndim + 1)
        shape = (*batch, width, n)
        columns = np.empty([shape[axis] for axis in order], last.dtype)
        self._fill(columns.transpose([order.index(i) for i in range(ndim + 2)]), blocks, order)
        for i in range(width):
            row = gram[ones + i, ones + i :]
            if across:
                np.einsum("n...,jn...->j...", columns[i], columns[i:], out=row)
            else:
                np.vecdot(columns[i], columns[i:], out=row)
            gram[ones + i + 1 :, ones + i] = row[1:]
        if ones:
            sums = columns.sum(1) if across else columns.reshape(-1, n) @ np.ones(n, last.dtype)
            gram[0, 1:] = gram[1:, 0] = sums.reshape(width, *batch)

    def _gram_by_blocks(self, gram: Array, blocks: Sequence[Shifted], ones: int) -> None:
        """Wide blocks keep their layout: transposing them would cost as much as the product."""
        parts = [np.ones((blocks[0][0].shape[-1], 1), gram.dtype)] if ones else []
        for values, shift in blocks:
            rows = values.mT
            if shift is not None and rows.shape[-1] > 1 and rows.shape[:-2] == shift.shape[:-1]:
                # A repeated shift makes one long loop of the subtraction.
                shifted = np.repeat(shift[..., None, :], rows.shape[-2], -2)
                rows = np.subtract(rows, shifted, out=shifted)
            elif shift is not None:
                rows = rows - shift[..., None, :]
            parts.append(rows)
        ends = np.cumsum([part.shape[-1] for part in parts]).tolist()
        cuts = [slice(end - part.shape[-1], end) for end, part in zip(ends, parts, strict=True)]
        for i in range(ones, len(parts)):
            for j in range(i + 1):
                product = parts[j].mT @ parts[i]
                gram[..., cuts[j], cuts[i]] = product
                gram[..., cuts[i], cuts[j]] = product.mT

    def segment_count(self, codes: Array, count: int) -> Array:
        return np.bincount(codes, minlength=count)

    def segment_sum(self, values: Array, codes: Array, count: int) -> Array:
        if values.ndim != 2 or codes.size < SMALL:
            return super().segment_sum(values, codes, count)
        sums = np.empty((len(values), count), values.dtype)
        for total, series in zip(sums, values, strict=True):
            total[...] = np.bincount(codes, series, count)
        return sums
