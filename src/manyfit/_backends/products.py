"""Sums and products, in the array API standard alone."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from manyfit._backends.arrays import Arrays
from manyfit._tree import Array, joint_shape

# Columns (..., c, n), and what to subtract from each (..., c).
Shifted: TypeAlias = tuple[Array, Array | None]

# A library's sum or product may add its terms one by one, which float32 cannot afford for long.
LONGEST_SUM = 4096


class Scaling(NamedTuple):
    """What becomes of each row (..., 1, n) before it is squared. None leaves it as it is."""

    #: Whether it is retained. The others count as 0, whatever they hold.
    keep: Array | None
    #: The square root of its weight.
    root: Array | None


class Products(Arrays):
    #: Whether some long sums add their terms one by one.
    sums_in_sequence = False

    def sum(self, values: Array) -> Array:
        """The sum over the last axis."""
        xp, (tiles, rest) = self.xp, divmod(values.shape[-1], LONGEST_SUM)
        if tiles < 2:
            return xp.sum(values, axis=-1)
        whole = tiles * LONGEST_SUM
        cut = xp.reshape(values[..., :whole], (*values.shape[:-1], tiles, LONGEST_SUM))
        total = xp.sum(xp.sum(cut, axis=-1), axis=-1)
        return total + xp.sum(values[..., whole:], axis=-1) if rest else total

    def all(self, mask: Array) -> Array:
        """Whether `mask` holds all along the last axis."""
        return self.xp.all(mask, axis=-1)

    def any_column(self, mask: Array) -> Array:
        """Whether `mask` (..., c, n) holds anywhere in a row, as (..., 1, n)."""
        return self.xp.any(mask, axis=-2, keepdims=True)

    def masked(self, keep: Array, values: Array) -> Array:
        """`values` under `keep`, and 0 elsewhere."""
        return self.xp.where(keep, values, 0.0)

    def scaled(self, columns: Array, scaling: Scaling) -> Array:
        columns = columns if scaling.keep is None else self.masked(scaling.keep, columns)
        return columns if scaling.root is None else columns * scaling.root

    def count(self, mask: Array) -> Array:
        """The number of true entries along the last axis."""
        return self.xp.sum(self.xp.astype(mask, self.xp.int8), axis=-1, dtype=self.default_int)

    def dot(self, a: Array, b: Array) -> Array:
        """The sum of `a * b` over the last axis."""
        # CuPy has no vecdot, and its stand-in expands both operands.
        return self.sum(a * b)

    def running_sum(self, values: Array, reverse: bool = False) -> Array:
        """Cumulative sums along the last axis, from its end if `reverse`."""
        if reverse:
            return self.xp.flip(self.running_sum(self.xp.flip(values, axis=-1)), axis=-1)
        return self.xp.cumulative_sum(values, axis=-1)

    def minimum_from_end(self, values: Array) -> Array:
        """The least of each entry and all that follow it along the last axis."""
        for step in (2**i for i in range(max(values.shape[-1] - 1, 0).bit_length())):
            ahead = self.xp.minimum(values[..., :-step], values[..., step:])
            values = self.xp.concat([ahead, values[..., -step:]], axis=-1)
        return values

    def diagonal(self, matrix: Array) -> Array:
        return self.xp.linalg.diagonal(matrix)

    def matvec(self, matrix: Array, vector: Array) -> Array:
        if matrix.shape[:-2] == vector.shape[:-1] or vector.shape[-1] == 1:
            return self.dot(matrix, vector[..., None, :])
        return self.matmul(vector[..., None, :], matrix.mT)[..., 0, :]

    def combine(self, matrix: Array, columns: Array) -> Array:
        """The combinations (..., j, n) of columns (..., k, n) that `matrix` (..., k, j) gives."""
        return self.matmul(matrix.mT, columns)

    def norm(self, values: Array) -> Array:
        """The length of vectors along the last axis, whose squares may overflow."""
        largest = self.constant(self.xp.max(self.xp.abs(values), axis=-1))
        scale = self.xp.where(largest > 0, largest, 1.0)
        values = values / scale[..., None]
        return scale * self.sqrt(self.dot(values, values))

    def matmul(self, a: Array, b: Array) -> Array:
        """`a @ b`, as one large product along the batch axes that either operand shares."""
        if a.shape[:-2] == b.shape[:-2]:
            return a @ b
        xp, ndim = self.xp, a.ndim - 2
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
        product = xp.reshape(a @ b.mT, (*stack, *rows, *columns))
        axes = [*both, *left, ndim, *right, ndim + 1]
        return xp.permute_dims(product, tuple(axes.index(i) for i in range(ndim + 2)))

    def cross(self, a: Array, b: Array) -> Array:
        """Sums over rows of the products of columns (..., i, n) and (..., j, n)."""
        n = a.shape[-1]
        if n <= LONGEST_SUM:
            # The many fits that share the other operand make the product's rows.
            swap = a.shape[:-2] != b.shape[:-2] and b.shape[-2] == 1
            return self.matmul(b, a.mT).mT if swap else self.matmul(a, b.mT)
        xp, tiles = self.xp, n // LONGEST_SUM
        whole = tiles * LONGEST_SUM

        def tiled(values: Array) -> Array:
            cut = xp.reshape(values[..., :whole], (*values.shape[:-1], tiles, LONGEST_SUM))
            return xp.moveaxis(cut, -2, -3)

        total = xp.sum(self.matmul(tiled(a), tiled(b).mT), axis=-3)
        return total if whole == n else total + self.matmul(a[..., whole:], b[..., whole:].mT)

    def stack(self, blocks: Sequence[Shifted], ones: bool) -> Array:
        """Shifted columns side by side as (..., m, n), after a column of ones if `ones`."""
        xp = self.xp
        parts = [values if shift is None else values - shift[..., None] for values, shift in blocks]
        batch, n = joint_shape(*(part.shape[:-2] for part in parts)), parts[0].shape[-1]
        if ones:
            parts.insert(0, self.full((1, n), 1, parts[0].dtype))
        if len(parts) == 1:
            return parts[0]
        return xp.concat([xp.broadcast_to(p, (*batch, p.shape[-2], n)) for p in parts], axis=-2)

    def gram(self, blocks: Sequence[Shifted], ones: bool, scaling: Scaling) -> Array:
        """`cross` of the scaled `stack(blocks, ones)` with itself."""
        columns = self.scaled(self.stack(blocks, ones), scaling)
        return self.cross(columns, columns)

    def inverse_root(self, gram: Array) -> Array | None:
        """The inverse of the upper Cholesky factor, or None unless a library call is faster.

        A matrix that is not positive definite may give anything, but leaves the others alone.
        """
        return None

    def to_rows(self, values: Array, codes: Array) -> Array:
        """Columns (c, n) that hold, on each row, the `values` (count, c) of its segment."""
        return self.take(values.mT, codes, -1)

    def segment_columns(self, blocks: Sequence[Shifted], ones: bool, scaling: Scaling) -> Array:
        """The scaled `stack`, laid out for `segment_sum`."""
        return self.scaled(self.stack(blocks, ones), scaling)

    def segment_sum(self, values: Array, codes: Array, count: int) -> Array:
        """Sums (..., count) of `values` (..., n) by `codes` (n,), which are below `count`."""
        return self._segments(values, codes, count, self.xp.add, 0)

    def segment_count(self, codes: Array, count: int) -> Array:
        return self.segment_sum(self.xp.ones_like(codes), codes, count)

    def segment_max(self, values: Array, codes: Array, count: int) -> Array:
        """As `segment_sum`, for values without NaN. An empty segment gives `lowest`."""
        return self._segments(values, codes, count, self.xp.maximum, self.lowest(values.dtype))

    def segment_member(self, codes: Array, count: int) -> Array:
        """The position of any one row of each segment, or -1 if it has none."""
        member, found = self._locate(codes, count)
        return self.xp.where(found, member, -1)

    def _segments(
        self, values: Array, codes: Array, count: int, combine: Callable[..., Array], empty: float
    ) -> Array:
        xp, n = self.xp, codes.shape[0]
        order = xp.argsort(codes, stable=True)
        codes, values = xp.take(codes, order), xp.take(values, order, axis=-1)
        for step in (2**i for i in range((n - 1).bit_length())):
            earlier = xp.where(codes[step:] == codes[:-step], values[..., :-step], empty)
            values = xp.concat([values[..., :step], combine(values[..., step:], earlier)], axis=-1)
        last, found = self._locate(codes, count)
        return xp.where(found, xp.take(values, last, axis=-1), empty)
