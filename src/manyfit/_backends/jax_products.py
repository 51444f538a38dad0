"""JAX: sums and products, in the forms that XLA runs fastest."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from manyfit._backends.jax_arrays import JaxArrays
from manyfit._backends.jax_segments import sum_in_lanes
from manyfit._backends.products import Scaling, Shifted
from manyfit._tree import Array, tree_map

# Up to this many columns, fused arithmetic on each of them beats a matrix product.
FEW_COLUMNS = 9
# An axis of up to this many entries is unrolled.
SHORT = 6
# From this many columns, a LAPACK call per matrix beats loops across the batch.
NARROWEST_FOR_LAPACK = 21


class JaxProducts(JaxArrays):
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
        add = sum_in_lanes if rows.dtype == self.float32 else jax.ops.segment_sum
        return jnp.moveaxis(add(rows, codes, count), 0, -1).astype(values.dtype)

    def segment_max(self, values: Array, codes: Array, count: int) -> Array:
        return jnp.moveaxis(jax.ops.segment_max(jnp.moveaxis(values, -1, 0), codes, count), 0, -1)

    def segment_member(self, codes: Array, count: int) -> Array:
        return jnp.full(count, -1).at[codes].set(jnp.arange(codes.shape[0]), mode="drop")
