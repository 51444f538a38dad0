"""Kernels for JAX: the forms of the primitives that XLA fuses or runs fastest."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from manyfit import _linalg as la
from manyfit._data import Data, Model, Shifted, has_gaps
from manyfit._linalg.cholesky import Factor, solve_with
from manyfit._linalg.products import LONGEST_SUM
from manyfit._tree import Array, joint_shape, leaves, tree_map

__all__ = [
    "apply", "cross", "fuses_columns", "gram", "minimum_from_end", "origins_first",
    "places_of_largest", "recurrence", "running_sum", "segment_columns", "solve_normal",
    "sorting_order", "unsort",
]  # fmt: skip

# Up to this many columns, fused arithmetic on each of them beats a matrix product.
FEW_COLUMNS = 9
# A fused reduction adds its terms one by one, so it runs over this many rows at most.
FUSED_ROWS = 256
# On a GPU, XLA stores the columns of a fused reduction, but not those of one sum over stacked
# terms. That loads its columns from the cache for each term, so it is for this many at most.
MOST_STACKED = 21
# From this many columns, a LAPACK call per matrix beats loops across the batch.
FEWEST_FOR_LAPACK = 21
# On a GPU, each step of such a loop would move all matrices. Up to this many steps fuse instead.
MOST_UNROLLED = 6
# Below this many columns, cutting them into strips costs what it saves.
FEWEST_FOR_STRIPS = 192
# In float64, `top_k` sorts all the values, which takes as long as finding this many one by one.
MOST_MAXIMA = 12


def fuses_columns(backend: Any, model: Model, data: Data) -> bool:
    """Whether `gram` makes no copy of the columns."""
    narrow = backend.on_cpu and data.p < FEW_COLUMNS
    return narrow and not any(op.is_exact(jnp, model.dtype) for op in data.operands)


def origins_first(backend: Any, model: Model, data: Data) -> bool:
    """Whether to pick all origins before a loop over blocks, where each use would pick anew."""
    return not (backend.on_cpu or has_gaps(model, data) or data.weights or model.axis != -1)


def _minus(values: Array, shift: Array | None) -> Array:
    return values if shift is None else values - shift[..., None]


def _scaled(columns: Array, keep: Array | None, root: Array | None) -> Array:
    columns = columns if keep is None else jnp.where(keep, columns, 0.0)
    return columns if root is None else columns * root


def gram(
    backend: Any, blocks: Sequence[Shifted], ones: bool, *scaling: Array | None
) -> Array | None:
    if sum(values.shape[-2] for values, _ in blocks) > FEW_COLUMNS:
        return _wide_gram(backend, blocks, ones, scaling)
    # Columns are cut before they are shifted, or XLA would store them.
    parts = [
        values.mT[..., i] - (0 if shift is None else shift[..., i, None])
        for values, shift in blocks
        for i in range(values.shape[-2])
    ]
    if not parts:
        return None
    if ones and leaves(scaling):
        parts, ones = [jnp.ones_like(parts[0]), *parts], False
    factors = tree_map(lambda factor: factor[..., 0, :], scaling)
    columns = jnp.broadcast_arrays(*(_scaled(part, *factors) for part in parts))
    terms = [*columns] * ones + [a * b for i, a in enumerate(columns) for b in columns[i:]]
    if not backend.on_cpu and len(terms) <= MOST_STACKED:
        sums: Any = jnp.unstack(la.sum(jnp.stack(terms, axis=-2)), axis=-1)
    else:
        sums = _fused_sums(terms)
    sums = [jnp.full_like(sums[0], columns[0].shape[-1])] * ones + list(sums)
    size = len(columns) + ones
    places = np.zeros((size, size), int)
    places[np.triu_indices(size)] = range(len(sums))
    entries = jnp.stack([sums[place] for place in np.maximum(places, places.T).flat])
    return jnp.moveaxis(entries.reshape(size, size, *sums[0].shape), (0, 1), (-2, -1))


def _fused_sums(terms: list[Array]) -> Sequence[Array]:
    """Sums over the last axis, in one pass over whatever the terms are computed from."""
    *batch, n = terms[0].shape

    def reduce(parts: list[Array]) -> Sequence[Array]:
        zeros = [jnp.zeros((), part.dtype) for part in parts]
        return lax.reduce(parts, zeros, lambda a, b: list(map(lax.add, a, b)), (parts[0].ndim - 1,))

    if not isinstance(n, int) or n <= FUSED_ROWS * (1 if terms[0].dtype == np.float32 else 16):
        return reduce(terms)
    whole = n - n % FUSED_ROWS
    runs = reduce(
        [term[..., :whole].reshape(*batch, n // FUSED_ROWS, FUSED_ROWS) for term in terms]
    )
    sums = jnp.sum(jnp.stack(runs), axis=-1)
    return list(sums if whole == n else sums + jnp.stack(reduce([t[..., whole:] for t in terms])))


def _wide_gram(backend: Any, blocks: Sequence[Shifted], ones: bool, scaling: Any) -> Array | None:
    """On a CPU, X meets the ones and y in a thin product of their own. It keeps its layout."""
    batches = [array.shape[:-2] for array in (*(v for v, _ in blocks), *leaves(scaling))]
    if len(blocks) != 2 or not batches[0] == batches[1] == joint_shape(*batches):
        return None
    # XLA vectorises the subtraction only if the origin is an array of its own.
    (values, shift), y = blocks = [(values, backend.barrier(shift)) for values, shift in blocks]
    # A product adds its terms one by one too.
    width, n = values.shape[-2:]
    longest = max(2 * FUSED_ROWS, width) if values.dtype == np.float32 else LONGEST_SUM
    if isinstance(n, int) and n > longest:
        return _tall_gram(backend, blocks, ones, scaling, -(-n // longest))
    if not backend.on_cpu:
        columns = segment_columns(backend, blocks, ones, *scaling)
        return la.cross(columns, columns)
    rows = values.mT if shift is None else values.mT - shift[..., None, :]
    wide = backend.barrier(_scaled(rows, *tree_map(jnp.matrix_transpose, scaling))).mT
    thin = _scaled(la.stack([_minus(*y)], ones), *scaling)
    side, corner = la.cross(thin, wide), la.dot(thin[..., None, :], thin[..., None, :, :])
    middle = jnp.concat([side[..., :ones, :], _square(backend, wide), side[..., ones:, :]], axis=-2)
    edges = jnp.concat([corner[..., :ones, :], side.mT, corner[..., ones:, :]], axis=-2)
    return jnp.concat([edges[..., :ones], middle, edges[..., ones:]], axis=-1)


def _square(backend: Any, columns: Array) -> Array:
    """XLA has no symmetric product. Strips of many columns skip most of one triangle."""
    if columns.shape[-2] < FEWEST_FOR_STRIPS:
        return la.cross(columns, columns)
    strips = [s.mT for s in backend.barrier(jnp.array_split(columns.mT, 4, axis=-1))]
    upper = {(i, j): la.cross(strips[i], strips[j]) for j in range(4) for i in range(j + 1)}
    return jnp.block(
        [[upper[i, j] if i <= j else upper[j, i].mT for j in range(4)] for i in range(4)]
    )


def _tall_gram(
    backend: Any, blocks: Sequence[Shifted], ones: bool, scaling: Any, runs: int
) -> Array:
    """Runs of rows as a batch. They are cut before transposing, which XLA would carry out."""
    n = blocks[0][0].shape[-1]
    whole = n - n % runs

    def cut(values: Array) -> Array:
        shape = (*values.shape[:-2], runs, whole // runs, values.shape[-2])
        return values.mT[..., :whole, :].reshape(shape).mT

    parts = [(cut(v), None if shift is None else shift[..., None, :]) for v, shift in blocks]
    total = jnp.sum(_wide_gram(backend, parts, ones, tree_map(cut, scaling)), axis=-3)  # type: ignore[arg-type]
    if whole == n:
        return total
    rest = [(values[..., whole:], shift) for values, shift in blocks]
    last: Array = _wide_gram(backend, rest, ones, tree_map(lambda a: a[..., whole:], scaling))
    return total + last


def _is_fusable(backend: Any, a: Array, b: Array) -> bool:
    """Without blocks, a product with one column should fuse rather than store its operand."""
    return not backend.blocked and a.shape[:-2] == b.shape[:-2]


def cross(backend: Any, a: Array, b: Array) -> Array | None:
    # Rows go first, as in X, or its gradient would be transposed through a copy.
    fusable = b.shape[-2] == 1 and _is_fusable(backend, a, b)
    return jnp.sum(a.mT * b.mT, axis=-2)[..., None] if fusable else None


def apply(backend: Any, matrix: Array, columns: Array) -> Array | None:
    k, single = matrix.shape[-2], matrix.shape[-1] == 1
    if single and _is_fusable(backend, matrix, columns):
        return jnp.sum(matrix.mT * columns.mT, axis=-1)[..., None, :]
    if single and 0 < k <= FEW_COLUMNS and matrix.shape[:-2] == columns.shape[:-2]:
        terms = [matrix[..., i, :, None] * columns[..., i, None, :] for i in range(k)]
        return functools.reduce(jnp.add, terms)
    return None


def solve_normal(backend: Any, xx: Array, xy: Array, yy: Array, floor: None) -> Factor | None:
    small = xx.shape[-1] < FEWEST_FOR_LAPACK
    if floor is None and not backend.on_cpu and xx.shape[-1] <= MOST_UNROLLED:
        return solve_with(_by_entries(xx), xx, xy, yy)
    if floor is not None or (small and backend.on_cpu) or backend.block_bytes == math.inf:
        return None
    lower = lax.linalg.cholesky(xx, symmetrize_input=False)
    eye = jnp.broadcast_to(jnp.eye(xx.shape[-1], dtype=xx.dtype), xx.shape)
    basis = lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True, transpose_a=True)
    return solve_with(basis, xx, xy, yy)


def _by_entries(xx: Array) -> Array:
    """The reference's elimination, with an array for each entry."""
    k = xx.shape[-1]
    work, scales = [[xx[..., max(i, j), min(i, j)] for i in range(k)] for j in range(k)], []
    for j, column in enumerate(work):
        pivot, column[j] = column[j], jnp.ones_like(column[j])
        scales.append(jnp.sqrt(pivot))
        for later in range(j + 1, k):
            work[later][j], ratio = 0, column[later] / pivot
            work[later] = [a - b * ratio for a, b in zip(work[later], column, strict=True)]
    zero = jnp.zeros_like(scales[0])
    entries = [work[j][i] / scales[j] if i <= j else zero for i in range(k) for j in range(k)]
    return jnp.moveaxis(jnp.stack(entries).reshape(k, k, *zero.shape), (0, 1), (-2, -1))


def segment_columns(backend: Any, blocks: Sequence[Shifted], ones: bool, *scaling: Array) -> Array:
    """Stored row by row, as XLA scatters whole rows at the cost of single values."""
    rows = jnp.concat([_minus(*block).mT for block in blocks], axis=-1)
    rows = jnp.concat([jnp.ones_like(rows, shape=(*rows.shape[:-1], int(ones))), rows], axis=-1)
    return backend.barrier(_scaled(rows, *tree_map(jnp.matrix_transpose, scaling))).mT


def running_sum(backend: Any, values: Array, reverse: bool) -> Array:
    if not backend.on_cpu or backend.varying:
        return lax.cumsum(values, values.ndim - 1, reverse=reverse)
    rows = jnp.moveaxis(values, -1, 0)
    add = lambda total, row: (total + row,) * 2  # noqa: E731
    return jnp.moveaxis(lax.scan(add, jnp.zeros_like(rows[0]), rows, reverse=reverse)[1], 0, -1)


def recurrence(backend: Any, values: Any, factors: Array) -> Array | None:
    # Adding term by term is accurate enough only in float64.
    if not backend.on_cpu or isinstance(values, tuple) or values.dtype != np.float64:
        return None

    def add(total: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        return (jnp.where(step[1] != 0, total * step[1], 0.0) + step[0],) * 2

    steps = tree_map(lambda array: jnp.moveaxis(array, -1, 0), (values, factors))
    return jnp.moveaxis(backend.scan(add, jnp.zeros_like(steps[0][0] * steps[1][0]), steps), 0, -1)


def sorting_order(backend: Any, values: Array) -> Array:
    # Floats that are not negative are in the order of their bits, which XLA compares much faster.
    return jnp.argsort(values.view(f"i{values.dtype.itemsize}"), stable=False)


def places_of_largest(backend: Any, values: Array, count: int) -> Array:
    if values.dtype != jnp.float64 or count > MOST_MAXIMA:
        return lax.top_k(values, count)[1]

    def take_largest(rest: Array, _: None) -> tuple[Array, Array]:
        place = jnp.argmax(rest, -1, keepdims=True)
        return jnp.put_along_axis(rest, place, -jnp.inf, -1, inplace=False), place[..., 0]

    # Only places that are taken may hold -inf, or they could be taken twice.
    values = jnp.maximum(values, jnp.finfo(values.dtype).min)
    return jnp.moveaxis(lax.scan(take_largest, values, length=count)[1], 0, -1)


def unsort(backend: Any, values: Array, order: Array) -> Array:
    return jnp.put_along_axis(values, order, values, -1, inplace=False)


def minimum_from_end(backend: Any, values: Array) -> Array:
    return lax.cummin(values, values.ndim - 1, reverse=True)
