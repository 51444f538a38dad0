"""What NumPy and CuPy share beyond the standard: integer-array indexing, `out` and `ufunc.at`."""

import math
from collections.abc import Sequence
from typing import Any

from manyfit._backends.arrays import Index
from manyfit._backends.base import Backend
from manyfit._backends.products import Shifted
from manyfit._tree import Array, Shape, joint_shape


def stacked_batch(blocks: Sequence[Shifted]) -> Shape:
    shapes = [values.shape[:-2] for values, _ in blocks]
    return joint_shape(*shapes, *[shift.shape[:-1] for _, shift in blocks if shift is not None])


def shared_key(shape: Shape, index: tuple[Array, ...]) -> tuple[Any, ...] | None:
    """`index` for an array with axes of size 1, or None if it has no other axes."""
    lead = shape[: len(index)]
    if 1 not in lead:
        return index
    if lead.count(1) == len(lead):
        return None
    return tuple(0 if size == 1 else at for size, at in zip(shape, index, strict=False))


def gather(values: Array, index: Index) -> Array:
    """`Backend.gather` without a flat copy of `values`."""
    if index is None:
        return values
    key = shared_key(values.shape, index)
    return values.reshape(1, *values.shape[len(index) :]) if key is None else values[key]


class IndexedBackend(Backend):
    """An eager back end whose arrays are updated in place through integer arrays."""

    def copy(self, values: Array) -> Array:
        return values.copy(order="C")

    def sortable(self, values: Array) -> Array:
        return values

    def diagonal(self, matrix: Array) -> Array:
        return matrix.diagonal(0, -2, -1)

    def index(self, values: Array, key: tuple[Any, ...]) -> Array:
        return values[(*key, ...)]

    def true_places(self, mask: Array) -> Array:
        return mask.nonzero()[0]

    def gather(self, values: Array, index: Index) -> Array:
        return gather(values, index)

    def scatter(self, target: Array, index: tuple[Array, ...], values: Array) -> Array:
        key = shared_key(target.shape, index)
        if key is None:
            # Work on a single fit may have left a NumPy scalar here.
            target = self.xp.asarray(target)
            target[...] = values[0]
        else:
            target[key] = values
        return target

    def subtract(self, a: Array, b: Array, out: Array) -> Array:
        return self.xp.subtract(a, b, out=out)

    def stack(self, blocks: Sequence[Shifted], ones: bool) -> Array:
        """Each block is shifted straight into its place, which saves a pass over the data."""
        values, shift = blocks[0]
        if len(blocks) == 1 and not ones and values.shape[-2] == 1:
            return values if shift is None else values - shift[..., None]
        batch = stacked_batch(blocks) if values.ndim > 2 else ()
        width, start = ones + sum([values.shape[-2] for values, _ in blocks]), int(ones)
        columns = self.xp.empty((*batch, width, values.shape[-1]), dtype=values.dtype)
        if ones:
            columns[..., 0, :] = 1
        for values, shift in blocks:
            target = columns[..., start : (start := start + values.shape[-2]), :]
            if shift is None:
                target[...] = values
            else:
                self.subtract(values, shift[..., None], out=target)
        return columns

    def segment_sum(self, values: Array, codes: Array, count: int) -> Array:
        shape = (*values.shape[:-1], count)
        sums = self.full((math.prod(shape),), 0, self.xp.float64)
        self.xp.add.at(
            sums, self._flat_codes(values, codes, count), self.cast(values, sums.dtype).ravel()
        )
        return self.cast(sums, values.dtype).reshape(shape)

    def _flat_codes(self, values: Array, codes: Array, count: int) -> Array:
        return (codes + count * self.arange(math.prod(values.shape[:-1]))[:, None]).ravel()

    def segment_max(self, values: Array, codes: Array, count: int) -> Array:
        shape = (*values.shape[:-1], count)
        # CuPy's `at` takes float64 but not int64.
        largest = self.full((math.prod(shape),), self.lowest(values.dtype), self.xp.float64)
        codes = self._flat_codes(values, codes, count)
        self.xp.maximum.at(largest, codes, self.cast(values, largest.dtype).ravel())
        return self.cast(largest, values.dtype).reshape(shape)

    def segment_member(self, codes: Array, count: int) -> Array:
        member = self.full((count,), -1, self.default_int)
        member[codes] = self.arange(codes.shape[0])
        return member
