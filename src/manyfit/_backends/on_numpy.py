"""NumPy: cache-sized blocks on all cores."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from manyfit._backends.base import Combine, Item
from manyfit._backends.numpy_gram import NumpyGram
from manyfit._backends.numpy_products import FEW_ROWS, copied
from manyfit._backends.threads import map_threaded, thread_count
from manyfit._tree import Array, DType, Shape, Tree


def _batch_last(shape: Shape, dtype: DType) -> Array:
    """Empty vectors whose entries each lie contiguously across the batch."""
    return np.empty((shape[-1], *shape[:-1]), dtype).transpose(*range(1, len(shape)), 0)


class NumpyBackend(NumpyGram):
    on_host = True
    block_bytes = 2**23
    default_float = np.dtype(np.float64)
    float32 = np.dtype(np.float32)
    default_int = np.dtype(np.intp)

    def __init__(self) -> None:
        super().__init__(np)

    def cast(self, values: Array, dtype: DType) -> Array:
        if values.dtype == dtype:
            return values
        return values.astype(dtype) if values.ndim else np.array(values, dtype)[()]

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        # Arithmetic on scalars is several times faster than on arrays without axes.
        if not shape:
            return np.array(value, dtype)[()]
        return np.full(shape, value, dtype) if value else np.zeros(shape, dtype)

    def copy(self, values: Array) -> Array:
        return values.copy() if values.ndim else values[()]

    def copy_like(self, values: Array, like: Array) -> Array:
        return values if values.ndim == 1 else copied(values, np.empty_like(like))

    def across_batch(self, matrices: Array) -> Array:
        return np.asfortranarray(matrices) if matrices.shape[-1] < FEW_ROWS else matrices

    def flag(self, mask: Array, bit: int) -> Array:
        return mask.view(np.uint8) * bit if mask.ndim else np.uint8(bit if mask else 0)

    def mark_unless(self, mask: Array, status: Array, bit: int) -> Array:
        # `where` takes several times longer than arithmetic on bytes.
        return status | self.flag(~mask, bit)

    def join(self, parts: Sequence[Array]) -> Array:
        if len(parts) > 1:
            return super().join(parts)
        if parts[0].ndim == 1:
            return parts[0].copy()
        return copied(parts[0], _batch_last(parts[0].shape, parts[0].dtype))

    def with_first(self, vectors: Array, first: Array) -> Array:
        if first.shape != vectors.shape[:-1]:
            return super().with_first(vectors, first)
        vectors = vectors.copy("K")
        vectors[..., 0] = first
        return vectors

    @functools.lru_cache(maxsize=256)  # noqa: B019  (there is one instance, and it never dies)
    def triangles(self, size: int, ndim: int, dtype: DType) -> tuple[Array, Array]:
        return super().triangles(size, ndim, dtype)

    def has_values(self, values: Array) -> bool:
        return isinstance(values, np.ndarray | np.generic)

    def to_host(self, values: Array) -> Any:
        return np.asarray(values)

    def export(self, values: Array) -> Array:
        return values[()]

    def after(self, step: Any) -> slice:
        return slice(step + 1, None)

    def _empty(self, likes: list[Array], shapes: list[Shape]) -> list[Array]:
        # One large allocation gets huge pages, where several smaller ones would fault page by page.
        sizes = [math.prod(shape) * a.itemsize for a, shape in zip(likes, shapes, strict=True)]
        starts = [0, *itertools.accumulate(size + -size % 64 for size in sizes)]
        memory, arrays = np.empty(starts[-1], np.uint8), []
        for like, shape, start, size in zip(likes, shapes, starts, sizes, strict=False):
            order = np.argsort([-abs(stride) for stride in like.strides], stable=True)
            flat = memory[start : start + size].view(like.dtype)
            arrays.append(
                flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
            )
        return arrays

    def _each(self, function: Callable[[Any], Item], items: Sequence[Any]) -> list[Item]:
        return map_threaded(function, items)

    def reduce(self, part: Callable[[Any], Tree], count: Any, combine: Combine) -> Tree:
        # Short runs keep an interrupt prompt, and float32 sums accurate.
        length = min(-(-count // thread_count()), 64)
        runs = [range(start, min(start + length, count)) for start in range(0, count, length)]
        merge = functools.partial(self.merge, combine)
        totals = self._each(lambda run: functools.reduce(merge, map(part, run)), runs)
        return self._pairwise(totals, combine)

    def is_none(self, mask: Array) -> bool:
        return not self.may_hold(mask)

    def may_hold(self, mask: Array) -> bool:
        return bool(np.count_nonzero(mask) if mask.ndim else mask)

    def holds_for_all(self, mask: Array) -> bool:
        return bool(np.count_nonzero(mask) == mask.size if mask.ndim else mask)

    def is_moderate(self, values: Array, least: float) -> bool:
        if values.ndim == 1 and len(values) < FEW_ROWS:
            return all([least <= value <= 1 / least for value in values.tolist()])  # noqa: C419
        return not values.size or bool(least <= values.min() and values.max() <= 1 / least)

    def collapse(self, counts: Array) -> Array:
        if counts.size == 1 or (counts.size and counts.min() == counts.max()):
            return counts[(0,) * counts.ndim]
        return counts

    def unsort(self, values: Array, order: Array) -> Array:
        unsorted = np.empty_like(values)
        np.put_along_axis(unsorted, order, values, -1)
        return unsorted

    def minimum_from_end(self, values: Array) -> Array:
        return np.minimum.accumulate(values[..., ::-1], -1)[..., ::-1]

    def take(self, values: Array, places: Array, axis: int) -> Array:
        if values.flags.c_contiguous:
            return values.take(places, axis)
        # `take` would first copy all of `values`.
        return values[(*[slice(None)] * (axis % values.ndim), places)]
