"""JAX: sums and products, in the forms that XLA runs fastest."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from manyfit._backends.jax_arrays import JaxArrays
from manyfit._backends.products import LONGEST_SUM, Scaling, Shifted
from manyfit._tree import Array, DType, joint_shape

# Up to this many columns, one fused reduction of all products beats a matrix product.
FEW_COLUMNS = 9
# That reduction adds its terms one by one, so it runs over this many rows at most.
FUSED_ROWS = 256
# An axis of up to this many entries is unrolled.
SHORT = 6


class JaxProducts(JaxArrays):
    def fuses_gram(self, width: int, stored: DType, dtype: DType) -> bool:
        return width <= FEW_COLUMNS

    def count(self, mask: Array) -> Array:
        return self.sum(mask.astype(self.default_int))

    def _entries(self, values: Array) -> list[Array] | None:
        """A short last axis as separate arrays, whose arithmetic XLA fuses with its neighbours'."""
        size = values.shape[-1]
        return (
            [values[..., i] for i in range(size)]
            if isinstance(size, int) and 0 < size <= SHORT
            else None
        )

    def sum(self, values: Array) -> Array:
        entries = self._entries(values)
        return functools.reduce(jnp.add, entries) if entries else jnp.sum(values, axis=-1)

    def all(self, mask: Array) -> Array:
        entries = self._entries(mask)
        return functools.reduce(jnp.logical_and, entries) if entries else jnp.all(mask, axis=-1)

    def running_sum(self, values: Array, reverse: bool = False) -> Array:
        if not self.on_cpu:
            return lax.cumsum(values, values.ndim - 1, reverse=reverse)
        rows = jnp.moveaxis(values, -1, 0)
        start = self._vary(jnp.zeros_like(rows[0]))
        _, sums = lax.scan(lambda total, row: (total + row,) * 2, start, rows, reverse=reverse)
        return jnp.moveaxis(sums, 0, -1)

    def minimum_from_end(self, values: Array) -> Array:
        return lax.cummin(values, values.ndim - 1, reverse=True)

    def unsort(self, values: Array, order: Array) -> Array:
        return jnp.put_along_axis(values, order, values, -1, inplace=False)

    def diagonal(self, matrix: Array) -> Array:
        k = matrix.shape[-1]
        return matrix.reshape(*matrix.shape[:-2], k * k)[..., :: k + 1]

    def matmul(self, a: Array, b: Array) -> Array:
        # The default would be TF32 on a GPU.
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)

    def _fuses(self, a: Array, b: Array) -> bool:
        """Without blocks, a product with one column should fuse rather than store its operand."""
        return not self.blocked and a.shape[:-2] == b.shape[:-2]

    def cross(self, a: Array, b: Array) -> Array:
        if b.shape[-2] == 1 and self._fuses(a, b):
            return self.dot(a, b)[..., None]
        return super().cross(a, b)

    def combine(self, matrix: Array, columns: Array) -> Array:
        if matrix.shape[-1] == 1 and self._fuses(matrix, columns):
            return self.dot(matrix.mT, columns.mT)[..., None, :]
        return super().combine(matrix, columns)

    def gram(self, blocks: Sequence[Shifted], ones: bool, scaling: Scaling = Scaling()) -> Array:
        if scaling.keep is not None or scaling.root is not None:
            blocks, ones = [(self.scaled(self.stack(blocks, ones), scaling), None)], False
        if sum(values.shape[-2] for values, _ in blocks) > FEW_COLUMNS:
            return self._wide_gram(blocks, ones)
        parts = [self.stack([block], False) for block in blocks]
        columns = [part[..., i, :] for part in parts for i in range(part.shape[-2])]
        if not columns:
            return super().gram(blocks, ones)
        shape = joint_shape(*(column.shape for column in columns))
        columns = [jnp.broadcast_to(column, shape) for column in columns]
        pairs = [(i, j) for i in range(len(columns)) for j in range(i + 1)]
        terms = [columns[i] * columns[j] for i, j in pairs]
        sums = _fused_sums(terms + columns if ones else terms)
        entries = {(i + ones, j + ones): total for (i, j), total in zip(pairs, sums, strict=False)}
        if ones:
            entries |= {(i + 1, 0): total for i, total in enumerate(sums[len(pairs) :])}
            entries[0, 0] = jnp.full_like(sums[0], shape[-1])
        size = len(columns) + ones
        gram = jnp.stack([entries[max(i, j), min(i, j)] for i in range(size) for j in range(size)])
        return jnp.moveaxis(gram.reshape(size, size, *shape[:-1]), (0, 1), (-2, -1))

    def _wide_gram(self, blocks: Sequence[Shifted], ones: bool) -> Array:
        """X keeps its layout, and meets the ones and y in a thin product of their own."""
        # XLA vectorises the subtraction only if the origin is an array of its own.
        blocks = [(values, self.pin(shift)) for values, shift in blocks]
        if len(blocks) != 2 or blocks[0][0].shape[:-2] != blocks[1][0].shape[:-2]:
            return super().gram(blocks, ones)
        values, shift = blocks[0]
        if isinstance(values.shape[-1], int) and values.shape[-1] > LONGEST_SUM:
            return self._tall_gram(blocks, ones)
        rows = values.mT if shift is None else values.mT - shift[..., None, :]
        wide, thin = self.pin(rows).mT, self.stack(blocks[1:], ones)
        side, corner = self.cross(thin, wide), self.dot(thin[..., None, :], thin[..., None, :, :])
        middle = jnp.concat(
            [side[..., :ones, :], self.cross(wide, wide), side[..., ones:, :]], axis=-2
        )
        edges = jnp.concat([corner[..., :ones, :], side.mT, corner[..., ones:, :]], axis=-2)
        return jnp.concat([edges[..., :ones], middle, edges[..., ones:]], axis=-1)

    def _tall_gram(self, blocks: Sequence[Shifted], ones: bool) -> Array:
        """Tiles of rows as a batch. They are cut before transposing, which XLA would carry out."""
        n = blocks[0][0].shape[-1]
        tiles = -(-n // LONGEST_SUM)
        whole = n - n % tiles

        def tiled(values: Array, shift: Array | None) -> Shifted:
            shape = (*values.shape[:-2], tiles, whole // tiles, values.shape[-2])
            rows = values.mT[..., :whole, :].reshape(shape)
            return rows.mT, None if shift is None else shift[..., None, :]

        total = jnp.sum(self._wide_gram([tiled(*block) for block in blocks], ones), axis=-3)
        if whole == n:
            return total
        return total + self._wide_gram([(v[..., whole:], shift) for v, shift in blocks], ones)

    def segment_sum(self, values: Array, codes: Array, count: int) -> Array:
        rows = jnp.moveaxis(values, -1, 0)
        if jnp.issubdtype(values.dtype, jnp.floating):
            rows = rows.astype(self.default_float)
        return jnp.moveaxis(jax.ops.segment_sum(rows, codes, count), 0, -1).astype(values.dtype)

    def segment_max(self, values: Array, codes: Array, count: int) -> Array:
        return jnp.moveaxis(jax.ops.segment_max(jnp.moveaxis(values, -1, 0), codes, count), 0, -1)

    def segment_member(self, codes: Array, count: int) -> Array:
        return jnp.full(count, -1).at[codes].set(jnp.arange(codes.shape[0]), mode="drop")


def _fused_sums(terms: list[Array]) -> Sequence[Array]:
    """Sums over the last axis, in one pass over whatever the terms are computed from."""
    *batch, n = terms[0].shape

    def reduce(parts: list[Array]) -> Sequence[Array]:
        zeros = [jnp.zeros((), part.dtype) for part in parts]
        return lax.reduce(parts, zeros, lambda a, b: list(map(lax.add, a, b)), (parts[0].ndim - 1,))

    if not isinstance(n, int) or n <= FUSED_ROWS * (1 if terms[0].dtype == np.float32 else 16):
        return reduce(terms)
    whole = n - n % FUSED_ROWS
    tiles = reduce(
        [term[..., :whole].reshape(*batch, n // FUSED_ROWS, FUSED_ROWS) for term in terms]
    )
    sums = jnp.sum(jnp.stack(tiles), axis=-1)
    return list(sums if whole == n else sums + jnp.stack(reduce([t[..., whole:] for t in terms])))
