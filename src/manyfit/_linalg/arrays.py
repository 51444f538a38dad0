"""Making and rearranging arrays."""

from collections.abc import Callable, Sequence
from typing import Any

from manyfit._backends import Backend, backend_of
from manyfit._tree import Array, DType, Shape, Tree, batch_shape, joint_shape


def asarray(backend: Backend, values: Any, dtype: DType = None) -> Array:
    return backend.xp.asarray(values, dtype=dtype, device=backend.device)


def full(backend: Backend, shape: Shape, value: float, dtype: DType) -> Array:
    if backend.on_host and not shape:
        # Arithmetic on scalars is several times faster than on arrays without axes.
        return backend.xp.array(value, dtype)[()]
    if not value:
        return backend.xp.zeros(shape, dtype=dtype, device=backend.device)
    return backend.xp.full(shape, value, dtype=dtype, device=backend.device)


def arange(backend: Backend, stop: int) -> Array:
    return backend.xp.arange(stop, device=backend.device)


def eye(backend: Backend, size: int, dtype: DType) -> Array:
    return backend.xp.eye(size, dtype=dtype, device=backend.device)


def cast(values: Array, dtype: DType) -> Array:
    if values.dtype == dtype:
        return values
    backend = backend_of(values)
    return values.astype(dtype) if backend.on_host else backend.xp.astype(values, dtype)


def copy(values: Array) -> Array:
    """`values` with memory of their own, if the library lets users write to arrays."""
    backend = backend_of(values)
    if backend.on_host:
        return values.copy("K") if values.ndim else values[()]
    return values if backend.compiles else backend.xp.asarray(values, copy=True)


def contiguous(values: Array) -> Array:
    """`values`, which on the host lie in memory in the order of their axes."""
    backend = backend_of(values)
    return backend.xp.ascontiguousarray(values) if backend.on_host else values


def export(values: Array) -> Array:
    """`values`, as a scalar if it has no axes and the library has those."""
    return values[()] if not values.ndim and backend_of(values).on_host else values


def broadcast(values: Array, shape: Shape) -> Array:
    """`values` at `shape`, with memory of their own if they had to grow."""
    if values.shape == shape:
        return values
    return copy(backend_of(values).xp.broadcast_to(values, shape))


def join(parts: Sequence[Array]) -> Array:
    """A new array of per-fit vectors end to end, whose batch axes broadcast."""
    backend, ndim = backend_of(parts[0]), parts[0].ndim - 1
    xp = backend.xp
    if not ndim:
        return xp.concat(parts)
    batch = joint_shape(*(part.shape[:-1] for part in parts))
    parts = [
        p if p.shape[:-1] == batch else xp.broadcast_to(p, (*batch, p.shape[-1])) for p in parts
    ]
    if not backend.on_host:
        return xp.concat(parts, axis=-1)
    # With the batch last in memory, NumPy's inner loops are long.
    stored = xp.empty((sum(part.shape[-1] for part in parts), *batch), parts[0].dtype)
    return xp.concat(parts, axis=-1, out=stored.transpose(*range(1, ndim + 1), 0))


def with_first(vectors: Array, first: Array) -> Array:
    """`vectors` with a new first entry."""
    if backend_of(vectors).on_host and first.shape == vectors.shape[:-1]:
        vectors = vectors.copy("K")
        vectors[..., 0] = first
        return vectors
    return join([first[..., None], vectors[..., 1:]])


def stack(blocks: Sequence[Array], ones: bool = False) -> Array:
    """Columns (..., c, n) side by side, after a column of ones if `ones`."""
    if len(blocks) == 1 and not ones:
        return blocks[0]
    backend, n = backend_of(blocks[0]), blocks[0].shape[-1]
    xp, batch = backend.xp, joint_shape(*(block.shape[:-2] for block in blocks))
    parts = [full(backend, (1, n), 1, blocks[0].dtype), *blocks] if ones else blocks
    parts = [xp.broadcast_to(part, (*batch, part.shape[-2], n)) for part in parts]
    if not backend.on_host:
        return xp.concat(parts, axis=-2)
    # NumPy would keep the few columns of X innermost, where loops over them are short.
    shape = (*batch, sum(part.shape[-2] for part in parts), n)
    return xp.concat(parts, axis=-2, out=xp.empty(shape, parts[0].dtype))


def pad(values: Array, count: int, axis: int, before: bool = False) -> Array:
    """`values` with `count` zeros after, or before, their entries along `axis`."""
    if not count:
        return values
    backend, shape = backend_of(values), list(values.shape)
    shape[axis] = count
    zeros = full(backend, tuple(shape), 0, values.dtype)
    return backend.xp.concat([zeros, values] if before else [values, zeros], axis=axis)


def diagonal(matrices: Array) -> Array:
    backend, k = backend_of(matrices), matrices.shape[-1]
    if backend.compiles:
        # XLA's own is a gather, which it does not fuse.
        return matrices.reshape(*matrices.shape[:-2], k * k)[..., :: k + 1]
    return matrices.diagonal(0, -2, -1) if backend.on_host else backend.xp.linalg.diagonal(matrices)


def flag(mask: Array, bit: int) -> Array:
    """A status with `bit` set under `mask`."""
    return cast(mask, backend_of(mask).xp.uint8) * bit


def marked(status: Array, mask: Array, bit: int) -> Array:
    """`status`, with `bit` set under `mask`."""
    backend = backend_of(status)
    if backend.on_host:
        # `where` takes several times longer than arithmetic on bytes.
        return status | mask.view(status.dtype) * bit
    return backend.xp.where(mask, status | bit, status)


def count(mask: Array) -> Array:
    """The number of true entries along the last axis."""
    backend = backend_of(mask)
    xp = backend.xp
    if not backend.on_host:
        return backend.sum(xp.astype(mask, backend.default_int))
    if mask.ndim == 1:
        return xp.intp(xp.count_nonzero(mask))
    narrow = xp.uint16 if mask.shape[-1] < 2**16 else xp.intp
    return xp.add.reduce(mask.view(xp.uint8), -1, narrow).astype(xp.intp)


def all(mask: Array) -> Array:
    """Whether `mask` holds all along the last axis."""
    backend = backend_of(mask)
    if backend.on_host:
        return backend.xp.logical_and.reduce(mask, -1)
    return count(~mask) == 0 if backend.compiles else backend.xp.all(mask, axis=-1)


def largest(values: Array) -> Array:
    """The maximum along the last axis, or NaN if there is one."""
    backend = backend_of(values)
    xp = backend.xp
    return xp.maximum.reduce(values, -1) if backend.on_host else xp.max(values, axis=-1)


def is_moderate(values: Array, least: float) -> bool:
    """True only if all values lie from `least` to its reciprocal, and looking costs no wait."""
    if not backend_of(values).on_host or not values.size:
        return False
    if values.ndim == 1 and len(values) < 32:
        return not [value for value in values.tolist() if not least <= value <= 1 / least]
    return bool(least <= values.min() and values.max() <= 1 / least)


def collapse(counts: Array) -> Array:
    """`counts`, or one scalar if they are all equal and looking costs no wait."""
    if not backend_of(counts).on_host or not counts.size:
        return counts
    equal = counts.size == 1 or counts.min() == counts.max()
    return counts[(0,) * counts.ndim] if equal else counts


def map_statistic(
    backend: Backend, function: Callable[..., Tree], trees: Any, ndim: int, size: float
) -> Tree:
    """`map_blocks` for elementwise work on `size` elements per fit, unless a compiler fuses it."""
    if not ndim or backend.compiles:
        return function(*trees)
    return backend.map_blocks(function, trees, [(batch_shape(trees, ndim), size)], None)
