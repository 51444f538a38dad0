"""JAX: the operations that a kernel is traced with."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from manyfit._backends import indexed, jax_transforms, pytrees
from manyfit._backends.base import Backend, Combine, Index, Shifted
from manyfit._backends.blocks import assembled_shape
from manyfit._tree import Array, DType, Shape, Tree, joint_shape, tree_map

# Up to this many columns, one fused reduction of all products beats a matrix product.
FEW_COLUMNS = 9
# That reduction adds its terms one by one, so it runs over this many rows at most.
FUSED_ROWS = 256
SHORT = 6
WORD = 32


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


def _cut(values: Array, starts: Sequence[Any], sizes: Shape) -> Array:
    if isinstance(values, _Stored):
        return values.view(_cut(values.array, *map(values.in_stored_order, (starts, sizes))))  # type: ignore[arg-type]
    return lax.dynamic_slice(values, starts, sizes, allow_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class JaxBackend(Backend):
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

    # Arrays

    @property
    def default_float(self) -> DType:
        return jax.dtypes.canonicalize_dtype(np.float64)

    @property
    def default_int(self) -> DType:
        return jax.dtypes.canonicalize_dtype(np.int64)

    @property
    def widens_segment_sums(self) -> bool:  # type: ignore[override]
        return self.default_float == np.float64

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

    # Kernels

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

    def fuses_gram(self, width: int) -> bool:
        return width <= FEW_COLUMNS

    def repair_budget(self, dtype: DType) -> float:
        # A run has a fixed size, so a single failure costs as much as a full one.
        return self.budget(dtype) / (16 if self.on_cpu else 64)

    def budget(self, dtype: DType) -> float:
        if self.is_unbounded:
            return math.inf
        # XLA spreads an operation over the cores only if it is fairly large.
        return (2**23 if self.on_cpu else 2**31) / np.dtype(dtype).itemsize

    def scratch_like(self, values: Array) -> Array:
        return jnp.zeros_like(values)

    def _vary(self, state: Tree) -> Tree:
        """Under `shard_map`, a loop's state must be typed as varying from the start."""

        def cast(leaf: Array) -> Array:
            missing = self.varying - jax_transforms.varying_axes(leaf)
            return lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

        return tree_map(cast, state) if self.varying else state

    def _map_blocks(
        self, kernel: Callable[..., Tree], trees: tuple[Any, ...], batch: Shape, block: Shape
    ) -> Tree:
        counts = tuple(-(-whole // size) for whole, size in zip(batch, block, strict=True))

        def corner(step: Array, shape: Shape) -> list[tuple[int, Array]]:
            # The last block overlaps the one before, so that all have one shape.
            places = self.unravel(step, counts)
            cut = [i for i, count in enumerate(counts) if count > 1 and shape[i] > 1]
            return [(i, jnp.minimum(places[i] * block[i], batch[i] - block[i])) for i in cut]

        def starts(step: Array, array: Array) -> list[Array]:
            known = dict(corner(step, array.shape))
            return [known.get(axis, jnp.zeros_like(step)) for axis in range(array.ndim)]

        def read(step: Array, array: Array) -> Array:
            sizes = (*map(min, array.shape, block), *array.shape[len(block) :])
            return _cut(array, starts(step, array), sizes)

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

    def loop(self, count: int, body: Callable[[Any, Tree], Tree], state: Tree) -> Tree:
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

    def select(self, mask: Array, size: int) -> tuple[Any, Callable[[Any], tuple[Array, Any]]]:
        # `nonzero` would take a running sum of the whole mask. Bits make that 32 times shorter.
        size = min(size, mask.size)
        bits = jnp.arange(WORD, dtype=jnp.uint32)
        flags = jnp.pad(mask, (0, -mask.size % WORD)).reshape(-1, WORD).astype(jnp.uint32)
        words = jnp.sum(flags << bits, axis=1, dtype=jnp.uint32)
        counts = lax.population_count(words).astype(self.default_int)
        total = jnp.sum(counts)

        def count_up(seen: Array, count: Array) -> tuple[Array, Array]:
            return seen + count, seen + count

        # On a CPU, `cumsum` is slower than this loop, and far slower to compile.
        ends = lax.scan(count_up, total * 0, counts)[1] if self.on_cpu else jnp.cumsum(counts)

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
        if not isinstance(values, _Stored) or index is None:
            return indexed.gather(self._release(values), index)
        key = indexed.shared_key(values.shape, index)
        if key is None:
            return indexed.gather(self._release(values), index)
        places = [at if isinstance(at, int) else at[:, None] for at in key]
        return values.array[
            tuple(values.in_stored_order([*places, self.arange(values.shape[-2]), 0]))
        ][..., None]

    def scatter(self, target: Array, index: tuple[Array, ...], values: Array) -> Array:
        key = indexed.shared_key(target.shape, index)
        if key is None:
            return jnp.broadcast_to(values[0], target.shape)
        return target.at[key].set(values, mode="drop")

    # Sums and products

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

    def running_sum(self, values: Array, reverse: bool = False) -> Array:
        if not self.on_cpu:
            return lax.cumsum(values, values.ndim - 1, reverse=reverse)
        rows = jnp.moveaxis(values, -1, 0)
        start = self._vary(jnp.zeros_like(rows[0]))
        _, sums = lax.scan(lambda total, row: (total + row,) * 2, start, rows, reverse=reverse)
        return jnp.moveaxis(sums, 0, -1)

    def minimum_from_end(self, values: Array) -> Array:
        return lax.cummin(values, values.ndim - 1, reverse=True)

    def unsort(self, values: Array, order: Array) -> Array:
        return jnp.put_along_axis(values, order, values, -1, inplace=False)

    def diagonal(self, matrix: Array) -> Array:
        k = matrix.shape[-1]
        return matrix.reshape(*matrix.shape[:-2], k * k)[..., :: k + 1]

    def matmul(self, a: Array, b: Array) -> Array:
        # The default would be TF32 on a GPU.
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)

    def gram(self, blocks: Sequence[Shifted], ones: bool) -> Array:
        if sum(values.shape[-2] for values, _ in blocks) > FEW_COLUMNS:
            return self._wide_gram(blocks, ones)
        parts = [self.stack([block], False) for block in blocks]
        columns = [part[..., i, :] for part in parts for i in range(part.shape[-2])]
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

    def _wide_gram(self, blocks: Sequence[Shifted], ones: bool) -> Array:
        """X keeps its layout, and meets the ones and y in a thin product of their own."""
        # XLA vectorises the subtraction only if the origin is an array of its own.
        blocks = [(values, self.pin(shift)) for values, shift in blocks]
        if len(blocks) != 2 or blocks[0][0].shape[:-2] != blocks[1][0].shape[:-2]:
            return super().gram(blocks, ones)
        values, shift = blocks[0]
        rows = values.mT if shift is None else values.mT - shift[..., None, :]
        wide, thin = self.pin(rows).mT, self.stack(blocks[1:], ones)
        side, corner = self.cross(thin, wide), self.dot(thin[..., None, :], thin[..., None, :, :])
        middle = jnp.concat(
            [side[..., :ones, :], self.cross(wide, wide), side[..., ones:, :]], axis=-2
        )
        edges = jnp.concat([corner[..., :ones, :], side.mT, corner[..., ones:, :]], axis=-2)
        return jnp.concat([edges[..., :ones], middle, edges[..., ones:]], axis=-1)

    def segment_sum(self, values: Array, codes: Array, count: int) -> Array:
        rows = jnp.moveaxis(values, -1, 0)
        if jnp.issubdtype(values.dtype, jnp.floating):
            rows = rows.astype(self.default_float)
        return jnp.moveaxis(jax.ops.segment_sum(rows, codes, count), 0, -1).astype(values.dtype)

    def segment_max(self, values: Array, codes: Array, count: int) -> Array:
        return jnp.moveaxis(jax.ops.segment_max(jnp.moveaxis(values, -1, 0), codes, count), 0, -1)

    def segment_member(self, codes: Array, count: int) -> Array:
        return jnp.full(count, -1).at[codes].set(jnp.arange(codes.shape[0]), mode="drop")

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
