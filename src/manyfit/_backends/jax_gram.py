"""JAX: Gram matrices, in the forms that XLA runs fastest."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from manyfit._backends.jax_products import FEW_COLUMNS, JaxProducts
from manyfit._backends.products import LONGEST_SUM, Scaling, Shifted
from manyfit._tree import Array, DType, joint_shape, leaves, tree_map

# A fused reduction adds its terms one by one, so it runs over this many rows at most.
FUSED_ROWS = 256
# Below this many columns, cutting them into strips costs what it saves.
FEWEST_FOR_STRIPS = 192


class JaxGram(JaxProducts):
    def fuses_gram(self, width: int, stored: DType, dtype: DType) -> bool:
        return width <= FEW_COLUMNS

    def gram(self, blocks: Sequence[Shifted], ones: bool, scaling: Scaling) -> Array:
        if sum(values.shape[-2] for values, _ in blocks) > FEW_COLUMNS:
            return self._wide_gram(blocks, ones, scaling)
        # Columns are cut before they are shifted, or XLA would store them.
        parts = [
            values[..., i : i + 1, :] - (0 if shift is None else shift[..., i : i + 1, None])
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
        if isinstance(values.shape[-1], int) and values.shape[-1] > _tile_rows(values):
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
        if width < FEWEST_FOR_STRIPS:
            return self.cross(columns, columns)
        strips = [s.mT for s in self.pin(jnp.array_split(columns.mT, 4, axis=-1))]
        upper = {(i, j): self.cross(strips[i], strips[j]) for j in range(4) for i in range(j + 1)}
        return jnp.block(
            [[upper[i, j] if i <= j else upper[j, i].mT for j in range(4)] for i in range(4)]
        )

    def _tall_gram(self, blocks: Sequence[Shifted], ones: bool, scaling: Scaling) -> Array:
        """Tiles of rows as a batch. They are cut before transposing, which XLA would carry out."""
        n = blocks[0][0].shape[-1]
        tiles = -(-n // _tile_rows(blocks[0][0]))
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


def _tile_rows(columns: Array) -> int:
    """A product adds its terms one by one too. A tile's sums are no larger than the tile."""
    return max(2 * FUSED_ROWS, columns.shape[-2]) if columns.dtype == np.float32 else LONGEST_SUM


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
