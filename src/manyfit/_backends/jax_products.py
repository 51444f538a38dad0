"""JAX: sums and products, in the forms that XLA runs fastest."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from manyfit._backends.jax_arrays import JaxArrays
from manyfit._backends.products import LONGEST_SUM, Scaling, Shifted
from manyfit._tree import Array, DType, joint_shape, leaves, tree_map

# Up to this many columns, one fused reduction of all products beats a matrix product.
FEW_COLUMNS = 9
# That reduction adds its terms one by one, so it runs over this many rows at most.
FUSED_ROWS = 256
# An axis of up to this many entries is unrolled.
SHORT = 6
NARROWEST_STRIP = 48
NARROWEST_FOR_LAPACK = 21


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

    def any_column(self, mask: Array) -> Array:
        return ~self.all(~mask.mT)[..., None, :]

    def running_sum(self, values: Array, reverse: bool = False) -> Array:
        if not self.on_cpu:
            return lax.cumsum(values, values.ndim - 1, reverse=reverse)
        rows = jnp.moveaxis(values, -1, 0)
        start = self._vary(jnp.zeros_like(rows[0]))
        _, sums = lax.scan(lambda total, row: (total + row,) * 2, start, rows, reverse=reverse)
        return jnp.moveaxis(sums, 0, -1)

    def minimum_from_end(self, values: Array) -> Array:
        return lax.cummin(values, values.ndim - 1, reverse=True)

    def argsort(self, values: Array) -> Array:
        # Such floats are in the order of their bits, which XLA compares much faster.
        return jnp.argsort(values.view(f"i{values.dtype.itemsize}"), stable=False)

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
            # Rows go first, as in X, or its gradient would be transposed through a copy.
            return jnp.sum(a.mT * b.mT, axis=-2)[..., None]
        return super().cross(a, b)

    def combine(self, matrix: Array, columns: Array) -> Array:
        k, single = matrix.shape[-2], matrix.shape[-1] == 1
        if single and self._fuses(matrix, columns):
            return jnp.sum(matrix.mT * columns.mT, axis=-1)[..., None, :]
        if single and 0 < k <= FEW_COLUMNS and matrix.shape[:-2] == columns.shape[:-2]:
            terms = [matrix[..., i, :, None] * columns[..., i, None, :] for i in range(k)]
            return functools.reduce(jnp.add, terms)
        return super().combine(matrix, columns)

    def gram(self, blocks: Sequence[Shifted], ones: bool, scaling: Scaling) -> Array:
        if sum(values.shape[-2] for values, _ in blocks) > FEW_COLUMNS:
            return self._wide_gram(blocks, ones, scaling)
        # Columns are cut before they are shifted, or XLA would store them.
        parts = [
            self.stack(
                [(values[..., i : i + 1, :], shift if shift is None else shift[..., i : i + 1])],
                False,
            )
            for values, shift in blocks
            for i in range(values.shape[-2])
        ]
        if not parts:
            return super().gram(blocks, ones, scaling)
        if ones and leaves(scaling):
            parts, ones = [jnp.ones_like(parts[0]), *parts], False
        columns = [self.scaled(part, scaling)[..., 0, :] for part in parts]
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

    def _wide_gram(self, blocks: Sequence[Shifted], ones: bool, scaling: Scaling) -> Array:
        """X keeps its layout, and meets the ones and y in a thin product of their own."""
        # XLA vectorises the subtraction only if the origin is an array of its own.
        blocks = [(values, self.pin(shift)) for values, shift in blocks]
        batches = [array.shape[:-2] for array in (*(v for v, _ in blocks), *leaves(scaling))]
        if len(blocks) != 2 or not batches[0] == batches[1] == joint_shape(*batches):
            return super().gram(blocks, ones, scaling)
        values, shift = blocks[0]
        if isinstance(values.shape[-1], int) and values.shape[-1] > LONGEST_SUM:
            return self._tall_gram(blocks, ones, scaling)
        rows = values.mT if shift is None else values.mT - shift[..., None, :]
        wide = self.pin(self.scaled(rows, tree_map(jnp.matrix_transpose, scaling))).mT
        thin = self.scaled(self.stack(blocks[1:], ones), scaling)
        side, corner = self.cross(thin, wide), self.dot(thin[..., None, :], thin[..., None, :, :])
        middle = jnp.concat([side[..., :ones, :], self._square(wide), side[..., ones:, :]], axis=-2)
        edges = jnp.concat([corner[..., :ones, :], side.mT, corner[..., ones:, :]], axis=-2)
        return jnp.concat([edges[..., :ones], middle, edges[..., ones:]], axis=-1)

    def _square(self, columns: Array) -> Array:
        """XLA has no symmetric product. Strips of many columns skip most of one triangle."""
        width = columns.shape[-2]
        if width < 4 * NARROWEST_STRIP:
            return self.cross(columns, columns)
        strips = [s.mT for s in self.pin(jnp.array_split(columns.mT, 4, axis=-1))]
        upper = {(i, j): self.cross(strips[i], strips[j]) for j in range(4) for i in range(j + 1)}
        return jnp.block(
            [[upper[i, j] if i <= j else upper[j, i].mT for j in range(4)] for i in range(4)]
        )

    def _tall_gram(self, blocks: Sequence[Shifted], ones: bool, scaling: Scaling) -> Array:
        """Tiles of rows as a batch. They are cut before transposing, which XLA would carry out."""
        n = blocks[0][0].shape[-1]
        tiles = -(-n // LONGEST_SUM)
        whole = n - n % tiles

        def tiled(values: Array) -> Array:
            shape = (*values.shape[:-2], tiles, whole // tiles, values.shape[-2])
            return values.mT[..., :whole, :].reshape(shape).mT

        parts = [(tiled(v), None if shift is None else shift[..., None, :]) for v, shift in blocks]
        total = jnp.sum(self._wide_gram(parts, ones, tree_map(tiled, scaling)), axis=-3)
        if whole == n:
            return total
        rest = [(values[..., whole:], shift) for values, shift in blocks]
        return total + self._wide_gram(rest, ones, tree_map(lambda a: a[..., whole:], scaling))

    def inverse_root(self, gram: Array) -> Array | None:
        if not self.on_cpu or self.distributed or gram.shape[-1] < NARROWEST_FOR_LAPACK:
            return None
        lower = lax.linalg.cholesky(gram, symmetrize_input=False)
        eye = jnp.broadcast_to(self.eye(gram.shape[-1], gram.dtype), gram.shape)
        return lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True, transpose_a=True)

    # XLA gathers and scatters whole rows at the cost of single values.

    def to_rows(self, values: Array, codes: Array) -> Array:
        return self.take(values, codes, 0).mT

    def segment_columns(self, blocks: Sequence[Shifted], ones: bool, scaling: Scaling) -> Array:
        rows = jnp.concat([self.stack([block], False).mT for block in blocks], axis=-1)
        rows = jnp.pad(rows, ((0, 0), (int(ones), 0)), constant_values=1)
        return self.pin(self.scaled(rows, tree_map(jnp.matrix_transpose, scaling))).mT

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
