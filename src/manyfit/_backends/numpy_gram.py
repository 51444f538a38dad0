"""NumPy: Gram matrices, from shifted copies of one tile of the batch at a time."""

import math
from collections.abc import Sequence

import numpy as np

from manyfit._backends.blocks import block_shape, cuts_of
from manyfit._backends.indexed import stacked_batch
from manyfit._backends.numpy_products import (
    FEW_ROWS,
    FEW_VECTORS,
    SMALL,
    NumpyProducts,
    copied,
    zero_unless,
)
from manyfit._backends.products import LONGEST_SUM, Scaling, Shifted
from manyfit._tree import Array, DType, Shape, joint_shape

# Up to this many columns, one dot product per pair beats a BLAS call per fit.
FEW_COLUMNS = 7
# Smaller tiles would fit a faster cache, but threads would then queue for the interpreter.
TILE_BYTES = 6 * 2**20


class NumpyGram(NumpyProducts):
    def fuses_gram(self, width: int, stored: DType, dtype: DType) -> bool:
        return stored == dtype

    def gram(self, blocks: Sequence[Shifted], ones: bool, scaling: Scaling) -> Array:
        first = blocks[0][0]
        if first.ndim == 2 and first.size + first.shape[-1] < SMALL:
            columns = self.scaled(self.stack(blocks, ones), scaling)
            return columns.dot(columns.T)
        largest = max((values for values, _ in blocks), key=np.size)
        batch = joint_shape(
            stacked_batch(blocks), *[a.shape[:-2] for a in scaling if a is not None]
        )
        width, n = sum(values.shape[-2] for values, _ in blocks), largest.shape[-1]
        if math.prod(batch) * width * n < 8 * SMALL:
            return super().gram(blocks, ones, scaling)
        if scaling.keep is not None and scaling.keep.all():
            scaling = scaling._replace(keep=None)

        size, ndim = width + ones, len(batch)
        if width <= FEW_COLUMNS or (n < FEW_ROWS and width <= 2 * FEW_COLUMNS):
            gram = np.empty((size, size, *batch), largest.dtype)
            gram = gram.transpose(*range(2, ndim + 2), 0, 1)
            method = _across_batch if _is_faster_across(largest, batch) else _along_rows
        else:
            gram, method = np.empty((*batch, size, size), largest.dtype), _by_products

        # Tiles must not overlap, as threads add up their sums in place.
        def of_tile(cuts: tuple[slice, ...]) -> None:
            def part(array: Array | None) -> Array | None:
                if array is None:
                    return None
                sizes = zip(cuts, array.shape, strict=False)
                return array[tuple([cut if size > 1 else slice(None) for cut, size in sizes])]

            parts = [(part(values), part(shift)) for values, shift in blocks]
            method(gram[cuts], parts, ones, Scaling(*map(part, scaling)))

        tile = block_shape(batch, [(batch, size * n)], TILE_BYTES / largest.itemsize)
        self._each(of_tile, cuts_of(batch, tile))
        return gram


def _is_faster_across(values: Array, batch: Shape) -> bool:
    n = values.shape[-1]
    steps = [abs(values.strides[i]) for i in range(len(batch)) if values.shape[i] > 1]
    closer = min(steps, default=math.inf) < abs(values.strides[-1])
    return math.prod(batch) >= 64 and n <= LONGEST_SUM and (n < FEW_ROWS or closer)


def _fill(columns: Array, blocks: Sequence[Shifted], start: int, order: Shape) -> None:
    """Write shifted blocks to `columns` from `start` on. Its axes lie in memory in `order`."""
    for values, shift in blocks:
        target = columns[..., start : (start := start + values.shape[-2]), :]
        if shift is None:
            target[...] = values
            continue
        source, target = values.transpose(order), target.transpose(order)
        if abs(source.strides[-1]) > 16 * source.itemsize:
            # Far-apart values are copied faster than they are subtracted from.
            source = copied(source, target)
        np.subtract(source, shift[..., None].transpose(order), out=target, order="C")


def _scale(columns: Array, scaling: Scaling) -> None:
    """Scale `columns` in place, by factors that are first laid out as one of them is."""
    like = columns[..., :1, :]
    if scaling.keep is not None:
        zero_unless(copied(scaling.keep, np.empty_like(like, bool)), columns, out=columns)
    if scaling.root is not None:
        columns *= copied(scaling.root, np.empty_like(like))


def _columns(
    gram: Array, blocks: Sequence[Shifted], ones: bool, scaling: Scaling, order: Shape
) -> Array:
    """The columns, with their axes in `order`. The ones are left out unless they are scaled."""
    scaled = scaling.keep is not None or scaling.root is not None
    shape = (*gram.shape[:-2], gram.shape[-1] - (ones and not scaled), blocks[0][0].shape[-1])
    stored = np.empty([shape[axis] for axis in order], gram.dtype)
    columns = stored.transpose([order.index(axis) for axis in range(len(order))])
    _fill(columns, blocks, ones and scaled, order)
    if scaled:
        stored[:ones] = 1
        _scale(columns, scaling)
    return stored


def _by_pairs(gram: Array, columns: Array, across: bool) -> None:
    gram = gram.transpose(-2, -1, *range(gram.ndim - 2))
    first = len(gram) - len(columns)
    for i, column in enumerate(columns, first):
        if across:
            np.einsum("n...,jn...->j...", column, columns[i - first :], out=gram[i, i:])
        else:
            np.vecdot(column, columns[i - first :], out=gram[i, i:])
    if first:
        n = columns.shape[1 if across else -1]
        ones = np.ones(n, gram.dtype)
        rows = columns.reshape(len(columns), n, -1).mT if across else columns.reshape(-1, n)
        sums = rows @ ones
        gram[0, 0], gram[0, 1:] = n, sums.reshape(gram[0, 1:].shape)
    for i in range(1, len(gram)):
        gram[i, :i] = gram[:i, i]


def _along_rows(gram: Array, blocks: Sequence[Shifted], ones: bool, scaling: Scaling) -> None:
    ndim = gram.ndim - 2
    _by_pairs(gram, _columns(gram, blocks, ones, scaling, (ndim, *range(ndim), ndim + 1)), False)


def _across_batch(gram: Array, blocks: Sequence[Shifted], ones: bool, scaling: Scaling) -> None:
    ndim = gram.ndim - 2
    _by_pairs(gram, _columns(gram, blocks, ones, scaling, (ndim, ndim + 1, *range(ndim))), True)


def _by_products(gram: Array, blocks: Sequence[Shifted], ones: bool, scaling: Scaling) -> None:
    """The first block keeps its layout, as transposing it would cost as much as the product."""
    (values, shift), batch = blocks[0], gram.shape[:-2]
    width, n = values.shape[-2:]
    if shift is not None and values.strides[-2] == values.itemsize and shift.shape[:-1] == batch:
        # A repeated shift makes one long loop of the subtraction.
        wide = np.repeat(shift[..., None, :], n, -2)
        wide = np.subtract(values.mT, wide, out=wide).mT
    else:
        wide = np.empty_like(values, shape=(*batch, width, n))
        np.subtract(values, 0 if shift is None else shift[..., None], out=wide)
    thin = np.empty((*batch, gram.shape[-1] - width, n), gram.dtype)
    thin[..., :ones, :] = 1
    _fill(thin, blocks[1:], ones, tuple(range(thin.ndim)))
    _scale(wide, scaling)
    _scale(thin, scaling)

    middle = slice(ones, ones + width)
    edges = np.array([*range(ones), *range(middle.stop, gram.shape[-1])], np.intp)
    if len(edges) <= FEW_VECTORS:
        side = (thin[..., None, :] @ wide.mT[..., None, :, :])[..., 0, :]
    else:
        side = thin @ wide.mT
    gram[..., middle, middle] = wide @ wide.mT
    gram[..., edges, middle], gram[..., middle, edges] = side, side.mT
    gram[..., edges[:, None], edges] = np.vecdot(thin[..., None, :], thin[..., None, :, :])
