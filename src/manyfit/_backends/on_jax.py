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
from manyfit._backends.arrays import Index
from manyfit._backends.base import Combine
from manyfit._backends.blocks import assembled_shape
from manyfit._backends.jax_arrays import cut
from manyfit._backends.jax_gram import JaxGram
from manyfit._tree import Array, DType, Shape, Tree, tree_map

WORD = 32


class JaxBackend(JaxGram):
    @classmethod
    def for_arrays(cls, arrays: Sequence[Array]) -> "JaxBackend":
        pytrees.register()
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            # Automatic sharding is decided after tracing, so any spare device may take part.
            mesh = jax.sharding.get_abstract_mesh()
            local = jax.device_count() == 1 or mesh.are_all_axes_manual
            return cls(jax.default_backend() == "cpu", not local)
        devices = set().union(*(array.sharding.device_set for array in arrays))
        return cls(next(iter(devices)).platform == "cpu", len(devices) > 1)

    def run(self, kernel: Callable[..., Tree], options: Any, ndim: int | None, *trees: Any) -> Tree:
        return jax_transforms.compiled(self, kernel, options, ndim)(*trees)

    def run_blocked(
        self,
        kernel: Callable[..., Tree],
        options: Any,
        ndim: int | None,
        *trees: Any,
        tangent: Callable[..., Tree] | None = None,
    ) -> Tree:
        backend = self if self.blocked else dataclasses.replace(self, blocked=True)
        return jax_transforms.transformable(backend, kernel, options, ndim, tangent)(*trees)

    @property
    def is_unbounded(self) -> bool:  # type: ignore[override]
        return self.distributed or not self.blocked

    def map_statistic(
        self, kernel: Callable[..., Tree], trees: Any, ndim: int, size: float
    ) -> Tree:
        return kernel(*trees)

    def local(self) -> "JaxBackend":
        return dataclasses.replace(self, distributed=False)

    def repair_budget(self, dtype: DType) -> float:
        # A run has a fixed size, so a single failure costs as much as a full one.
        return self.budget(dtype) / (16 if self.on_cpu else 64)

    def budget(self, dtype: DType) -> float:
        if self.is_unbounded:
            return math.inf
        # XLA spreads an operation over the cores only if it is fairly large.
        return (2**23 if self.on_cpu else 2**31) / np.dtype(dtype).itemsize

    def _map_blocks(
        self, kernel: Callable[..., Tree], trees: tuple[Any, ...], batch: Shape, block: Shape
    ) -> Tree:
        counts = tuple(-(-whole // size) for whole, size in zip(batch, block, strict=True))

        def corner(step: Array, shape: Shape) -> list[tuple[int, Array]]:
            # The last block overlaps the one before, so that all have one shape.
            places = self.unravel(step, counts)
            split = [i for i, count in enumerate(counts) if count > 1 and shape[i] > 1]
            return [(i, jnp.minimum(places[i] * block[i], batch[i] - block[i])) for i in split]

        def starts(step: Array, array: Array) -> list[Array]:
            known = dict(corner(step, array.shape))
            return [known.get(axis, jnp.zeros_like(step)) for axis in range(array.ndim)]

        def read(step: Array, array: Array) -> Array:
            sizes = (*map(min, array.shape, block), *array.shape[len(block) :])
            return cut(array, starts(step, array), sizes)

        @jax.jit  # traced once, for its shapes and for the loop
        def part(step: Array) -> Tree:
            return kernel(*tree_map(functools.partial(read, step), trees))

        def body(step: Array, result: Tree) -> Tree:
            def write(target: Array, values: Array) -> Array:
                at = starts(step, target)
                return lax.dynamic_update_slice(target, values, at, allow_negative_indices=False)

            return tree_map(write, result, part(step))

        def blank(like: Any) -> Array:
            return jnp.zeros(assembled_shape(like.shape, block, batch), like.dtype)

        return self.loop(math.prod(counts), body, tree_map(blank, jax.eval_shape(part, 0)))

    def reduce(self, part: Callable[[Any], Tree], count: Any, combine: Combine) -> Tree:
        if isinstance(count, int) and count == 1:
            return part(0)
        part = jax.jit(part)

        def neutral(like: Any) -> Array:
            return jnp.full(
                like.shape, 0 if combine == "sum" else self.lowest(like.dtype), like.dtype
            )

        start = tree_map(neutral, jax.eval_shape(part, 0))

        def fold(function: Callable[[Any], Tree], count: Any) -> Tree:
            return self.loop(count, lambda i, total: self.merge(combine, total, function(i)), start)

        if isinstance(count, int) and count <= 64:
            return fold(part, count)
        # Two levels keep float32 sums short.
        return fold(
            lambda run: fold(lambda i: part(64 * run + i), jnp.minimum(64, count - 64 * run)),
            (count + 63) // 64,
        )

    def loop(self, count: Any, body: Callable[[Any, Tree], Tree], state: Tree) -> Tree:
        if isinstance(count, int) and count <= 1:
            return super().loop(count, body, state)
        return lax.fori_loop(0, count, lambda i, s: self._vary(body(i, s)), self._vary(state))

    def iterate(
        self, unfinished: Callable[[Tree], Array], body: Callable[[Tree], Tree], state: Tree
    ) -> Tree:
        return lax.while_loop(
            lambda s: jnp.any(unfinished(s)), lambda s: self._vary(body(s)), self._vary(state)
        )

    def is_none(self, mask: Array) -> bool:
        return mask.size == 0

    def widened(self, mask: Array, condition: Array, more: Callable[[], Array]) -> Array:
        more = jax.jit(more)
        nothing = jnp.zeros(jax.eval_shape(more).shape, bool)
        return mask | lax.cond(
            jnp.any(condition), lambda: self._vary(more()), lambda: self._vary(nothing)
        )

    def select(self, mask: Array, size: int) -> tuple[Any, Callable[[Any], tuple[Array, Any]]]:
        # `nonzero` would take a running sum of the whole mask. Bits make that 32 times shorter.
        size = min(size, mask.size)
        bits = jnp.arange(WORD, dtype=jnp.uint32)
        flags = jnp.pad(mask, (0, -mask.size % WORD)).reshape(-1, WORD).astype(jnp.uint32)
        words = jnp.sum(flags << bits, axis=1, dtype=jnp.uint32)
        counts = lax.population_count(words).astype(self.default_int)
        total = jnp.sum(counts)

        def add_previous(i: Array, sums: Array) -> Array:
            return self.put(sums, i + 1, self.window(sums, i, 2, 0).sum())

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

    def repair(self, mask: Array, redo: Callable[[Index], Tree], result: Tree, size: float) -> Tree:
        if self.distributed:
            return self._repair_in_place(mask, redo, result)
        count, run = self.select(mask.reshape(-1), int(size))

        def body(i: Array, current: Tree) -> Tree:
            places, real = run(i)
            index = self.unravel(places, mask.shape)
            kept = tuple(jnp.where(real, at, n) for at, n in zip(index, mask.shape, strict=True))
            return tree_map(lambda a, b: self.scatter(a, kept, b), current, redo(index))

        return self.loop(count, body, result)

    def _repair_in_place(self, mask: Array, redo: Callable[[Index], Tree], result: Tree) -> Tree:
        def choose(old: Array, new: Array) -> Array:
            shared = tuple(axis for axis in range(mask.ndim) if old.shape[axis] == 1)
            chosen = jnp.any(mask, axis=shared, keepdims=True)
            return jnp.where(jnp.expand_dims(chosen, range(mask.ndim, old.ndim)), new, old)

        return lax.cond(
            jnp.any(mask),
            lambda: self._vary(tree_map(choose, result, redo(None))),
            lambda: self._vary(result),
        )
