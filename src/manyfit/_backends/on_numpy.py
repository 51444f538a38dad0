"""NumPy: cache-sized blocks on all cores, laid out so that inner loops are long."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from manyfit._backends.base import Backend, Item, Reduction
from manyfit._backends.threads import map_threaded
from manyfit._data import Index
from manyfit._tree import Array, Shape, Tree

# Below this many entries, a loop along an axis is too short, and runs across the batch instead.
SHORT_AXIS = 32
# Below this many elements, the number of calls is all that matters.
SMALL = 8192
# Up to this many segments, many short series are summed fastest by a matrix product.
FEW_SEGMENTS = 128


class NumpyBackend(Backend):
    on_host = True
    block_bytes = 2**23

    def __init__(self, kernels: tuple[str, ...] = ("on_numpy",)) -> None:
        super().__init__(np)
        self.kernels = kernels

    def _empty(self, likes: list[Array], shapes: list[Shape]) -> list[Array]:
        # One large allocation gets huge pages, where several smaller ones would fault page by page.
        sizes = [math.prod(shape) * a.itemsize for a, shape in zip(likes, shapes, strict=True)]
        starts = [0, *itertools.accumulate(size + -size % 64 for size in sizes)]
        memory, arrays = np.empty(starts[-1], np.uint8), []
        for like, shape, start, size in zip(likes, shapes, starts, sizes, strict=False):
            order = sorted(range(like.ndim), key=lambda axis, a=like: -abs(a.strides[axis]))  # type: ignore[misc]
            stored = (
                memory[start : start + size].view(like.dtype).reshape([shape[i] for i in order])
            )
            arrays.append(stored.transpose([order.index(axis) for axis in range(like.ndim)]))
        return arrays

    def each(self, function: Callable[[Any], Item], items: Sequence[Any]) -> list[Item]:
        return map_threaded(function, items)

    def fold(
        self,
        part: Callable[[Any], Tree],
        count: Any,
        merge: Callable[[Tree, Tree], Tree],
        reduction: Reduction = "sum",
    ) -> Tree:
        # Threads take short runs of parts, which keeps an interrupt prompt.
        in_pairs, length = functools.partial(super().fold, merge=merge), min(-(-count // 4), 32)
        totals = self.each(
            lambda start: in_pairs(lambda i: part(start + i), min(length, count - start)),
            range(0, count, length),
        )
        return in_pairs(totals.__getitem__, len(totals))

    def may_hold(self, mask: Array, wait: bool = False) -> bool:
        return bool(np.count_nonzero(mask) if mask.ndim else mask)

    def gather(self, values: Array, index: Index) -> Array:
        if index and len(index) == 1 == index[0].ndim and len(values) > 1:
            return self.take(values, index[0], 0)
        return super().gather(values, index)

    def take(self, values: Array, places: Array, axis: int) -> Array:
        if values.flags.c_contiguous:
            return values.take(places, axis)
        if values.ndim > 1 and values.strides[axis] == values.itemsize:
            # Keep that axis innermost.
            last = values.swapaxes(axis, -1)
            if last.size < 16 * places.size * math.prod(last.shape[:-1]):
                return last.take(places, -1).swapaxes(axis, -1)
        # `take` would first copy all of `values`.
        return values[(*[slice(None)] * (axis % values.ndim), places)]

    def segment_reduce(
        self, values: Array, codes: Array, count: int, reduction: Reduction = "sum"
    ) -> Array:
        if reduction == "max" and values.dtype.kind == "i" and values.size == codes.size:
            np.maximum.at(largest := np.full(count, -1, values.dtype), codes, values.ravel())
            return largest.reshape(*values.shape[:-1], count)
        series = math.prod(values.shape[:-1])
        if reduction == "sum" and values.dtype.kind == "f" and values.ndim > 2:
            if count <= FEW_SEGMENTS <= series and codes.size <= SMALL // 4:
                members = (codes[:, None] == np.arange(count)).astype(values.dtype)
                return (values.reshape(series, -1) @ members).reshape(*values.shape[:-1], count)
            sums = self.segment_reduce(values.reshape(series, codes.size), codes, count)
            return sums.reshape(*values.shape[:-1], count)
        if reduction != "sum" or values.ndim != 2 or codes.size < 4 * len(values):
            return super().segment_reduce(values, codes, count, reduction)
        sums = np.empty((len(values), count), values.dtype)
        # Runs of one code, if a sample shows them, are summed several times faster as runs.
        if codes.size >= SMALL and np.count_nonzero(codes[1:1025] != codes[:1024]) < 128:
            starts = np.flatnonzero(np.concat([[True], codes[1:] != codes[:-1]]))
            values, codes = np.add.reduceat(values, starts, -1), codes[starts]
        for total, terms in zip(sums, values, strict=True):
            total[...] = np.bincount(codes, terms, count)
        return sums

    def matmul(self, a: Array, b: Array) -> Array:
        if a.ndim < 3 or b.size < SMALL or max(*a.shape[-2:], b.shape[-1]) > SHORT_AXIS // 2:
            return a @ b
        if a.shape[-1] <= 5 and a.shape == b.shape and a.strides[-3] == b.strides[-3] == a.itemsize:
            return np.einsum("...ij,...jk->...ik", a, b)
        # OpenBLAS has a fast way for small matrices, unless the second is transposed.
        return a @ (np.ascontiguousarray(b) if b.strides[-2] == b.itemsize else b)

    def sum(self, values: Array) -> Array:
        return np.add.reduce(values, -1)

    def vecdot(self, a: Array, b: Array) -> Array:
        if a.size < SMALL > b.size and a.shape[-1] == b.shape[-1]:
            return a.dot(b) if b.ndim == 1 else np.vecdot(a, b)
        if a.shape[-1] == 1:
            return a[..., 0] * b[..., 0]
        if a.shape[-1] >= SHORT_AXIS and a.strides[-1] == b.strides[-1] == a.itemsize:
            return np.vecdot(a, b)
        return np.einsum("...i,...i->...", a, b)
