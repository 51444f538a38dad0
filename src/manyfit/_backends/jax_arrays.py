"""JAX: making and indexing arrays, and guarding their derivatives."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from manyfit._backends import indexed, jax_transforms
from manyfit._backends.arrays import Index
from manyfit._backends.base import Backend
from manyfit._tree import Array, DType, Shape, Tree, tree_map


@dataclasses.dataclass(frozen=True)
class _Stored:
    """An operand (..., n, 1) whose rows lie along another axis in memory.

    XLA would transpose all of it before a loop, so loops get it as it is stored.
    """

    array: Array
    axis: int

    def view(self, part: Array) -> Array:
        return jnp.moveaxis(part, self.axis, -2)

    def in_stored_order(self, per_axis: Sequence[Any]) -> list[Any]:
        items = list(per_axis)
        items.insert(self.axis, items.pop(-2))
        return items

    @property
    def shape(self) -> Shape:
        sizes = list(self.array.shape)
        return (*sizes[: self.axis], *sizes[self.axis + 1 : -1], sizes[self.axis], 1)

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def dtype(self) -> DType:
        return self.array.dtype


def cut(values: Array, starts: Sequence[Any], sizes: Shape) -> Array:
    if isinstance(values, _Stored):
        return values.view(cut(values.array, *map(values.in_stored_order, (starts, sizes))))  # type: ignore[arg-type]
    return lax.dynamic_slice(values, starts, sizes, allow_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class JaxArrays(Backend):
    """Hashable, so that it can be a static argument of `jit`."""

    on_cpu: bool
    #: The batch may lie on several devices, where a block or a gather would move it.
    distributed: bool = False
    #: Loops over blocks have quadratic cost in reverse mode, so derivatives run without.
    blocked: bool = True
    #: The `shard_map` axes that the data varies over.
    varying: frozenset[Any] = frozenset()

    # A block within a block would be copied.
    blocks_per_solve = 1
    differentiable = True
    xp = jnp
    device = None
    float32 = np.dtype(np.float32)

    @property
    def default_float(self) -> DType:
        return jax.dtypes.canonicalize_dtype(np.float64)

    @property
    def default_int(self) -> DType:
        return jax.dtypes.canonicalize_dtype(np.int64)

    def copy(self, values: Array) -> Array:
        return values

    def hold(self, values: Array, axis: int) -> Array:
        if axis == -1 or values.shape[-1] != 1 or self.is_unbounded:
            return values
        return _Stored(jnp.moveaxis(values, -2, axis - 1), values.ndim + axis - 1)

    def _release(self, values: Array) -> Array:
        return values.view(values.array) if isinstance(values, _Stored) else values

    def pin(self, values: Tree) -> Tree:
        return lax.optimization_barrier(values)

    def scalar(self, value: Any, like: Array) -> Any:
        return jnp.asarray(value, like.dtype)

    def is_concrete(self, values: Array) -> bool:
        return not isinstance(values, jax.core.Tracer)

    def has_values(self, values: Array) -> bool:
        return isinstance(values, jax.Array) and self.is_concrete(values + 0)

    def immediately(self) -> Any:
        return jax.ensure_compile_time_eval()

    def index(self, values: Array, key: tuple[Any, ...]) -> Array:
        return values[(*key, ...)]

    def to_host(self, values: Array) -> Any:
        return np.asarray(values)

    def scratch_like(self, values: Array) -> Array:
        return jnp.zeros_like(values)

    def _vary(self, state: Tree) -> Tree:
        """Under `shard_map`, a loop's state must be typed as varying from the start."""

        def cast(leaf: Array) -> Array:
            missing = self.varying - jax_transforms.varying_axes(leaf)
            return lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

        return tree_map(cast, state) if self.varying else state

    # Indexing

    def window(self, values: Array, start: Any, size: int, axis: int) -> Array:
        if isinstance(values, _Stored):
            return _Stored(self.window(values.array, start, size, values.axis), values.axis)
        return lax.dynamic_slice_in_dim(values, start, size, axis, allow_negative_indices=False)

    def assign(self, target: Array, start: Any, values: Array, axis: int) -> Array:
        return lax.dynamic_update_slice_in_dim(
            target, values, start, axis, allow_negative_indices=False
        )

    def put(self, target: Array, place: Any, values: Array) -> Array:
        return self.assign(target, place, jnp.broadcast_to(values, (1, *target.shape[1:])), 0)

    def subtract_from(self, target: Array, columns: slice, values: Array) -> Array:
        return target - values

    def add_after_first(self, vectors: Array, rest: Array) -> Array:
        return vectors + self.pad(rest, 1, -1, before=True)

    def take(self, values: Array, places: Array, axis: int) -> Array:
        return jnp.take(values, places, axis=axis, mode="clip")

    def gather(self, values: Array, index: Index) -> Array:
        if index is None:
            return self._release(values)
        key = indexed.shared_key(values.shape, index)
        if key is None:
            # Work that does not depend on the index would be hoisted out of a loop that never runs.
            return self.pin((indexed.gather(self._release(values), index), index))[0]
        if not isinstance(values, _Stored):
            return values[key]
        places = [at if isinstance(at, int) else at[:, None] for at in key]
        return values.array[
            tuple(values.in_stored_order([*places, self.arange(values.shape[-2]), 0]))
        ][..., None]

    def scatter(self, target: Array, index: tuple[Array, ...], values: Array) -> Array:
        key = indexed.shared_key(target.shape, index)
        if key is None:
            return jnp.broadcast_to(values[0], target.shape)
        return target.at[key].set(values, mode="drop")

    # Guards for derivatives

    def _guarded(self, function: Callable[..., Array], singular: Array, *rest: Array) -> Array:
        regular = singular != 0
        smooth = function(jnp.where(regular, singular, 1), *rest)
        return jnp.where(regular, smooth, function(*lax.stop_gradient((singular, *rest))))

    def divide(self, a: Array, b: Array) -> Array:
        return self._guarded(lambda b, a: a / b, b, a)

    def sqrt(self, values: Array) -> Array:
        return self._guarded(jnp.sqrt, values)

    def log(self, values: Array) -> Array:
        return self._guarded(jnp.log, values)

    def constant(self, values: Tree) -> Tree:
        return lax.stop_gradient(values)

    def finite(self, values: Tree) -> Tree:
        return tree_map(lambda array: jnp.where(jnp.isfinite(array), array, 0), values)

    def only(self, mask: Array, values: Array, filler: float = 0) -> Array:
        return jnp.where(mask, values, filler)
