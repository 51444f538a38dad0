"""Making, reading and indexing arrays, in the array API standard alone."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from manyfit._tree import Array, DType, Shape, Tree, joint_shape

# One integer array per batch axis, which together name some fits. None names all of them.
Index: TypeAlias = tuple[Array, ...] | None


class Arrays:
    #: Whether derivatives may be taken, so that every stored value has to be finite.
    differentiable = False
    #: Whether its arrays are NumPy's, which need no moving and cost no wait to read.
    on_host = False

    def __init__(self, xp: Any, device: Any = None) -> None:
        self.xp = xp
        self.device = device

    @functools.cached_property
    def _defaults(self) -> dict[str, DType]:
        return self.xp.__array_namespace_info__().default_dtypes(device=self.device)

    @property
    def default_float(self) -> DType:
        return self._defaults["real floating"]

    @property
    def float32(self) -> DType:
        return self.xp.float32

    @property
    def default_int(self) -> DType:
        return self._defaults["indexing"]

    def asarray(self, values: Any, dtype: DType = None) -> Array:
        return self.xp.asarray(values, dtype=dtype, device=self.device)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def arange(self, stop: int) -> Array:
        return self.xp.arange(stop, device=self.device)

    def eye(self, size: int, dtype: DType) -> Array:
        return self.xp.eye(size, dtype=dtype, device=self.device)

    def cast(self, values: Array, dtype: DType) -> Array:
        return values if values.dtype == dtype else self.xp.astype(values, dtype)

    def broadcast(self, values: Array, shape: Shape) -> Array:
        """`values` at `shape`, with memory of its own if it had to grow."""
        if values.shape == shape:
            return values
        return self.copy(self.xp.broadcast_to(values, shape))

    def copy(self, values: Array) -> Array:
        return self.xp.asarray(values, copy=True)

    def copy_like(self, values: Array, like: Array) -> Array:
        """`values`, laid out in memory as `like` is if that makes a difference."""
        return values

    def scratch_like(self, values: Array) -> Array:
        """An array to be filled in."""
        return self.xp.empty_like(values)

    def hold(self, values: Array, axis: int) -> Array:
        """An operand whose rows were moved from `axis`, in a form that is cheap to cut up.

        The result has a shape and a type, and can be cut by `map_blocks` and `window`. `gather`
        makes an array of it again.
        """
        return values

    def pin(self, values: Tree) -> Tree:
        """`values`, which a compiler should compute once and keep."""
        return values

    def across_batch(self, matrices: Array) -> Array:
        """Small matrices, laid out for loops that run across the batch."""
        return matrices

    def join(self, parts: Sequence[Array]) -> Array:
        """A new array of per-fit vectors end to end, whose batch axes broadcast."""
        if len(parts) == 1:
            return self.copy(parts[0])
        batch = joint_shape(*(part.shape[:-1] for part in parts))
        whole = [self.xp.broadcast_to(part, (*batch, part.shape[-1])) for part in parts]
        return self.xp.concat(whole, axis=-1)

    def pad(self, values: Array, count: int, axis: int, before: bool = False) -> Array:
        """`values` with `count` zeros after, or before, its entries along `axis`."""
        if not count:
            return values
        shape = list(values.shape)
        shape[axis] = count
        zeros = self.full(tuple(shape), 0, values.dtype)
        return self.xp.concat([zeros, values] if before else [values, zeros], axis=axis)

    def with_first(self, vectors: Array, first: Array) -> Array:
        """`vectors` with a new first entry."""
        return self.join([first[..., None], vectors[..., 1:]])

    def add_after_first(self, vectors: Array, rest: Array) -> Array:
        """`vectors`, which may be overwritten, plus `rest` from their second entry on."""
        later = vectors[..., 1:]
        later += rest
        return vectors

    def flag(self, mask: Array, bit: int) -> Array:
        """A status with `bit` set under `mask`."""
        return self.cast(mask, self.xp.uint8) * bit

    def mark_unless(self, mask: Array, status: Array, bit: int) -> Array:
        """`status`, with `bit` set where `mask` is false."""
        return self.xp.where(mask, status, status | bit)

    def triangles(self, size: int, ndim: int, dtype: DType) -> tuple[Array, Array]:
        """The identity matrix and the ones above its diagonal, with `ndim` more axes."""
        eye, shape = self.eye(size, dtype), (size, size, *[1] * ndim)
        above = self.xp.triu(self.xp.ones_like(eye), k=1)
        return self.xp.reshape(eye, shape), self.xp.reshape(above, shape)

    def lowest(self, dtype: DType) -> float:
        """Less than any float, or than any position."""
        return -math.inf if self.xp.isdtype(dtype, "real floating") else -1

    def scalar(self, value: Any, like: Array) -> Any:
        """A number computed from a loop's counter, such that it takes the type of `like`."""
        return value

    def sortable(self, values: Array) -> Array:
        """`values` in a type that `argmax` takes."""
        return self.xp.astype(values, self.xp.int8) if values.dtype == self.xp.bool else values

    def is_concrete(self, values: Array) -> bool:
        """Whether the host could read `values` now."""
        return True

    def has_values(self, values: Array) -> bool:
        """Whether `values` and what is computed from them can be shown now."""
        return True

    def immediately(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which concrete arrays give concrete results, on their own device."""
        return contextlib.nullcontext()

    def to_host(self, values: Array) -> Any:
        """`values` as a NumPy array, for display and tables."""
        return np.from_dlpack(self.xp.asarray(values, device=self.xp.Device("CPU_DEVICE")))

    def export(self, values: Array) -> Array:
        """`values`, as a scalar if it has no axes and the library has those."""
        return values

    # Indexing

    def window(self, values: Array, start: Any, size: int, axis: int) -> Array:
        """`size` entries from `start` along a negative `axis`; `start` may be a loop's counter."""
        return values[(..., slice(start, start + size), *[slice(None)] * (-1 - axis))]

    def assign(self, target: Array, start: Any, values: Array, axis: int) -> Array:
        """`target` with `values` written to that window. `target` may be overwritten."""
        cut = slice(start, start + values.shape[axis])
        target[(..., cut, *[slice(None)] * (-1 - axis))] = values
        return target

    def put(self, target: Array, place: Any, values: Array) -> Array:
        """`target` with `values` at one `place` of its first axis. It may be overwritten."""
        target[place, ...] = values
        return target

    def take(self, values: Array, places: Array, axis: int) -> Array:
        return self.xp.take(values, places, axis=axis)

    def index(self, values: Array, key: tuple[Any, ...]) -> Array:
        """`values[key]` on the leading axes."""
        while key and isinstance(key[-1], slice) and key[-1] == slice(None):
            key = key[:-1]
        if not key or not all(hasattr(part, "ndim") for part in key):
            return values[(*key, ...)]
        return self.gather(values, tuple(at % n for at, n in zip(key, values.shape, strict=False)))

    def true_places(self, mask: Array) -> Array:
        """Where a 1-D mask is true. The standard's `nonzero` is optional."""
        order = self.xp.argsort(self.sortable(~mask), stable=True)
        return order[: int(self.xp.count_nonzero(mask))]

    def argsort(self, values: Array) -> Array:
        """An order along the last axis of values that are not negative. Ties fall either way."""
        return self.xp.argsort(values, axis=-1)

    def unsort(self, values: Array, order: Array) -> Array:
        """Undo `take_along_axis` with a permutation."""
        return self.xp.take_along_axis(values, self.argsort(order), axis=-1)

    def _flat_places(self, shape: Shape, index: tuple[Array, ...]) -> Array:
        places = self.full((1,), 0, self.default_int)
        for size, at in zip(shape, index, strict=False):
            places = places if size == 1 else places * size + at
        return places

    def gather(self, values: Array, index: Index) -> Array:
        """`values` at `index` on its leading axes. What all fits share keeps size 1."""
        if index is None:
            return values
        xp, lead, core = self.xp, values.shape[: len(index)], values.shape[len(index) :]
        places = self._flat_places(lead, index)
        flat = xp.reshape(values, (math.prod(lead), *core))
        return xp.reshape(xp.take(flat, xp.reshape(places, (-1,)), axis=0), (*places.shape, *core))

    def scatter(self, target: Array, index: tuple[Array, ...], values: Array) -> Array:
        """The reverse of `gather`. `target` may be overwritten."""
        xp, lead, core = self.xp, target.shape[: len(index)], target.shape[len(index) :]
        places = self._flat_places(lead, index)
        source, found = self._locate(places, math.prod(lead))
        source = xp.minimum(source, values.shape[0] - 1)
        moved = xp.reshape(xp.take(values, source, axis=0), target.shape)
        return xp.where(xp.reshape(found, (*lead, *[1] * len(core))), moved, target)

    def _locate(self, places: Array, size: int) -> tuple[Array, Array]:
        """For each number below `size`, its last position in `places`, and whether it has one."""
        xp, wanted = self.xp, self.arange(size)
        order = xp.argsort(places, stable=True)
        last = xp.searchsorted(xp.take(places, order), wanted, side="right") - 1
        source = xp.take(order, xp.maximum(last, 0))
        return source, xp.take(places, source) == wanted

    # Operations that a back end with derivatives has to guard

    def divide(self, a: Array, b: Array) -> Array:
        """`a / b`, with derivative 0 where `b` is 0."""
        return a / b

    def sqrt(self, values: Array) -> Array:
        """The square root, with derivative 0 at 0."""
        return self.xp.sqrt(values)

    def log(self, values: Array) -> Array:
        """The logarithm, with derivative 0 at 0."""
        return self.xp.log(values)

    def constant(self, values: Tree) -> Tree:
        """`values` with derivative 0."""
        return values

    def finite(self, values: Tree) -> Tree:
        """`values`, without the NaN and infinities that would spoil other fits' derivatives."""
        return values

    def only(self, mask: Array, values: Array, filler: float = 0) -> Array:
        """`values`, of which only those under `mask` matter. The rest may become `filler`."""
        return values
