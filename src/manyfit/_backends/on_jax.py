"""JAX: blocks, loops and branches as compiled control flow."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from manyfit._backends import jax_transforms, pytrees
from manyfit._backends.base import Backend, Reduction, neutral_of, unravel
from manyfit._backends.blocks import assembled_shape, shared_key
from manyfit._backends.jax_shards import mesh_of
from manyfit._backends.jax_stored import Stored, cut
from manyfit._backends.segments import sum_in_lanes
from manyfit._data import Index
from manyfit._tree import Array, DType, Shape, Tree, tree_map

# An axis of up to this many entries is unrolled, and XLA then fuses its sum with other work.
SHORT_AXIS = 6
WORD = 32
_sum_in_lanes = jax.jit(sum_in_lanes, static_argnums=(0, 1, 4))


@dataclasses.dataclass(frozen=True)
class JaxBackend(Backend):
    """Hashable, so that compiled functions can be cached by it."""

    on_cpu: bool
    #: The batch may lie on several devices, where a block or a gather would move it.
    distributed: bool = False
    is_shard: bool = False
    #: Loops over blocks have quadratic cost in reverse mode, so derivatives run without.
    blocked: bool = True
    #: The `shard_map` axes that the data varies over.
    varying: frozenset[Any] = frozenset()

    kernels = ("on_xla",)
    differentiable = compiles = True
    xp = jnp
    device = None

    @classmethod
    def for_arrays(cls, arrays: Sequence[Array]) -> "JaxBackend":
        pytrees.register()
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            return cls(jax.default_backend() == "cpu", mesh_of(arrays) is not None)
        devices = set().union(*(array.sharding.device_set for array in arrays))
        return cls(next(iter(devices)).platform == "cpu", len(devices) > 1)

    @property
    def default_float(self) -> DType:
        return jax.dtypes.canonicalize_dtype(np.float64)

    @property
    def default_int(self) -> DType:
        return jax.dtypes.canonicalize_dtype(np.int64)

    @property
    def block_bytes(self) -> float:  # type: ignore[override]
        if self.distributed or not self.blocked:
            return math.inf
        # XLA spreads an operation over the cores only if it is fairly large.
        return 2**23 if self.on_cpu else 2**31

    @property
    def fallback_share(self) -> float:  # type: ignore[override]
        # A block has a fixed size, so a single failure costs as much as a full one.
        return 1 / 16 if self.on_cpu else 1 / 64

    def run(
        self, function: Callable[..., Tree], options: Any, ndim: int | None, *trees: Any
    ) -> Tree:
        return jax_transforms.compiled(self, function, options, ndim)(*trees)

    def run_blocked(
        self,
        function: Callable[..., Tree],
        options: Any,
        ndim: int | None,
        *trees: Any,
        tangent: Callable[..., Tree] | None = None,
    ) -> Tree:
        backend = dataclasses.replace(self, blocked=True)
        return jax_transforms.transformable(backend, function, options, ndim, tangent)(*trees)

    def local(self) -> "JaxBackend":
        return dataclasses.replace(self, distributed=False)

    def _vary(self, state: Tree) -> Tree:
        """Under `shard_map`, a loop's state must be typed as varying from the start."""

        def cast(leaf: Array) -> Array:
            missing = self.varying - jax_transforms.varying_axes(leaf)
            return lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

        return tree_map(cast, state) if self.varying else state

    def _cut(self, array: Array, starts: list[Array], sizes: Shape) -> Array:
        if self.on_cpu or isinstance(array, Stored) or array.shape[1:] != sizes[1:]:
            return cut(array, starts, sizes)
        # With its axes apart, XLA would transpose all of the array to suit the loop's body.
        return cut(
            array.reshape(len(array), -1),
            [starts[0], 0 * starts[0]],
            (sizes[0], math.prod(sizes[1:])),
        ).reshape(sizes)

    def _map_blocks(
        self, function: Callable[..., Tree], trees: Any, batch: Shape, block: Shape
    ) -> Tree:
        counts = tuple(-(-whole // size) for whole, size in zip(batch, block, strict=True))

        def starts(step: Array, array: Array) -> list[Array]:
            # The last block overlaps the one before, so that all have one shape.
            corner = [jnp.zeros_like(step)] * array.ndim
            for axis, place in enumerate(unravel(step, counts)):
                if counts[axis] > 1 and array.shape[axis] > 1:
                    corner[axis] = jnp.minimum(place * block[axis], batch[axis] - block[axis])
            return corner

        def read(step: Array, array: Array) -> Array:
            sizes = (*map(min, array.shape, block), *array.shape[len(block) :])
            return self._cut(array, starts(step, array), sizes)

        @jax.jit  # traced once, for its shapes and for the loop
        def part(step: Array) -> Tree:
            return function(*tree_map(functools.partial(read, step), trees))

        def body(step: Array, result: Tree) -> Tree:
            def write(target: Array, values: Array) -> Array:
                at = starts(step, target)
                return lax.dynamic_update_slice(target, values, at, allow_negative_indices=False)

            return tree_map(write, result, part(step))

        def blank(like: Any) -> Array:
            return jnp.zeros(assembled_shape(like.shape, block, batch), like.dtype)

        return self.loop(math.prod(counts), body, tree_map(blank, jax.eval_shape(part, 0)))

    def fold(
        self,
        part: Callable[[Any], Tree],
        count: Any,
        merge: Callable[[Tree, Tree], Tree],
        reduction: Reduction = "sum",
    ) -> Tree:
        if isinstance(count, int) and count == 1:
            return part(0)
        part = jax.jit(part)
        start = tree_map(
            lambda a: jnp.full(a.shape, neutral_of(jnp, reduction, a.dtype), a.dtype),
            jax.eval_shape(part, 0),
        )

        def in_turn(function: Callable[[Any], Tree], count: Any) -> Tree:
            return self.loop(count, lambda i, total: merge(total, function(i)), start)

        if isinstance(count, int) and count <= 64:
            return in_turn(part, count)
        # Two levels keep the sums short.
        return in_turn(
            lambda run: in_turn(lambda i: part(64 * run + i), jnp.minimum(64, count - 64 * run)),
            (count + 63) // 64,
        )

    def loop(self, count: Any, body: Callable[[Any, Tree], Tree], state: Tree) -> Tree:
        if isinstance(count, int) and count <= 1:
            return super().loop(count, body, state)
        return lax.fori_loop(0, count, lambda i, s: self._vary(body(i, s)), self._vary(state))

    def iterate(self, most: int, step: Callable[[Tree], tuple[Tree, Array]], state: Tree) -> Tree:
        def body(carry: Any) -> Any:
            return self._vary((*step(carry[0]), carry[2] + 1))

        start = self._vary((state, jnp.array(True), jnp.array(0)))
        return lax.while_loop(lambda carry: carry[1] & (carry[2] < most), body, start)[0]

    def solve_linear(
        self, product: Callable[[Array], Array], solve: Callable[[Array], Array], values: Array
    ) -> Array:
        return lax.custom_linear_solve(product, values, lambda _, b: solve(b), symmetric=True)

    def scan(self, body: Callable[[Any, Any], Any], state: Any, steps: Any) -> Any:
        return lax.scan(lambda *both: self._vary(body(*both)), self._vary(state), steps)[1]

    def may_hold(self, mask: Array, wait: bool = False) -> bool:
        return mask.size != 0 or not wait

    def select(self, mask: Array, size: int) -> tuple[Any, Callable[[Any], tuple[Array, Any]]]:
        # `nonzero` would take a running sum of the whole mask. Bits make that 32 times shorter.
        size = min(size, mask.size)
        bits = jnp.arange(WORD, dtype=jnp.uint32)
        flags = jnp.pad(mask, (0, -mask.size % WORD)).reshape(-1, WORD).astype(jnp.uint32)
        words = jnp.sum(flags << bits, axis=1, dtype=jnp.uint32)
        counts = lax.population_count(words).astype(self.default_int)
        total = jnp.sum(counts)

        def add_previous(i: Array, sums: Array) -> Array:
            return lax.dynamic_update_index_in_dim(sums, self.slice(sums, i, 2, 0).sum(), i + 1, 0)

        if self.on_cpu and 1 < len(counts) < 8192:
            # This compiles faster than `cumsum`, and does not run at all for a clean batch.
            ends = self.loop(jnp.where(total > 0, len(counts) - 1, 0), add_previous, counts)
        else:
            ends = jnp.cumsum(counts)

        def run(i: Array) -> tuple[Array, Array]:
            rank = i * size + jnp.arange(size)
            real = rank < total
            rank = jnp.where(real, rank, i * size)
            word = jnp.searchsorted(ends, rank, side="right").astype(rank.dtype)
            from_here = lax.population_count(words[word][:, None] >> bits).astype(rank.dtype)
            bit = jnp.sum(from_here >= (ends[word] - rank)[:, None], axis=1) - 1
            return word * WORD + bit, real

        return (total + size - 1) // size, run

    def apply_where(
        self, mask: Array, function: Callable[[Index], Tree], result: Tree, size: float
    ) -> Tree:
        if self.block_bytes == math.inf or not mask.ndim:
            return lax.cond(
                jnp.any(mask),
                lambda: self._vary(self.chosen(mask, function(None), result)),
                lambda: self._vary(result),
            )
        count, run = self.select(mask.reshape(-1), max(int(size), 1))

        def apply(i: Array, current: Tree) -> Tree:
            places, real = run(i)
            index = unravel(places, mask.shape)
            kept = tuple(jnp.where(real, at, n) for at, n in zip(index, mask.shape, strict=True))
            return tree_map(lambda a, b: self.scatter(a, kept, b), current, function(index))

        return self.loop(count, apply, result)

    def stop_gradient(self, values: Tree) -> Tree:
        return lax.stop_gradient(values)

    def barrier(self, values: Tree) -> Tree:
        return lax.optimization_barrier(values)

    def as_stored(self, values: Array, axis: int) -> Array:
        if axis == -1 or values.shape[-1] != 1 or self.block_bytes == math.inf:
            return values
        return Stored(jnp.moveaxis(values, -2, axis - 1), values.ndim + axis - 1)

    def slice(self, values: Array, start: Any, size: int, axis: int) -> Array:
        if isinstance(values, Stored):
            return Stored(self.slice(values.array, start, size, values.axis), values.axis)
        return lax.dynamic_slice_in_dim(values, start, size, axis, allow_negative_indices=False)

    def take(self, values: Array, places: Array, axis: int) -> Array:
        return jnp.take(values, places, axis=axis, mode="clip")

    def gather(self, values: Array, index: Index) -> Array:
        if index is not None and (key := shared_key(values.shape, index)) is not None:
            return values[key]
        whole = super().gather(
            values.view(values.array) if isinstance(values, Stored) else values, index
        )
        # Work that does not depend on the index would be hoisted out of a loop that never runs.
        return whole if index is None else self.barrier((whole, index))[0]

    def scatter(self, target: Array, index: tuple[Array, ...], values: Array) -> Array:
        key = shared_key(target.shape, index)
        if key is None:
            return jnp.broadcast_to(values[0], target.shape)
        return target.at[key].set(values, mode="drop")

    def segment_reduce(
        self, values: Array, codes: Array, count: int, reduction: Reduction = "sum"
    ) -> Array:
        # XLA scatters whole rows at the cost of single values.
        rows, reduce = jnp.moveaxis(values, -1, 0), jax.ops.segment_max
        if reduction == "sum":
            if jnp.issubdtype(values.dtype, jnp.floating):
                rows = rows.astype(self.default_float)
            reduce = jax.ops.segment_sum
            if rows.dtype == self.float32:
                reduce = functools.partial(_sum_in_lanes, self, reduce)
        return jnp.moveaxis(reduce(rows, codes, count), 0, -1).astype(values.dtype)

    def matmul(self, a: Array, b: Array) -> Array:
        # The default would be TF32 on a GPU.
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)

    def sum(self, values: Array) -> Array:
        size = values.shape[-1]
        if isinstance(size, int) and 0 < size <= SHORT_AXIS:
            return functools.reduce(jnp.add, [values[..., i] for i in range(size)])
        return jnp.sum(values, axis=-1)

    def is_concrete(self, values: Array) -> bool:
        return not isinstance(values, jax.core.Tracer)

    def immediately(self) -> Any:
        return jax.ensure_compile_time_eval()
