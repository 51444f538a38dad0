"""Primitives on columns (..., c, n), which hold c values for each of n rows."""

from collections.abc import Sequence

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Shifted
from manyfit._kernels import primitive
from manyfit._tree import Array


@primitive
def shifted(backend: Backend, blocks: Sequence[Shifted], ones: bool) -> Array:
    """Blocks of columns less their shifts, side by side, after a column of ones if `ones`."""
    parts = [values if shift is None else values - shift[..., None] for values, shift in blocks]
    return la.stack(parts, ones)


@primitive
def masked(backend: Backend, keep: Array, columns: Array) -> Array:
    """`columns` on the rows under `keep` (..., 1, n), and 0 on the others whatever they hold."""
    return backend.xp.where(keep, columns, 0.0)


@primitive
def any_column(backend: Backend, mask: Array) -> Array:
    """Whether `mask` holds anywhere in a row, as (..., 1, n)."""
    return backend.xp.any(mask, axis=-2, keepdims=True)


@primitive
def gram(
    backend: Backend, blocks: Sequence[Shifted], ones: bool, keep: Array | None, root: Array | None
) -> Array:
    """The cross-products of the shifted columns, masked by `keep` and multiplied by `root`."""
    columns = shifted(backend, blocks, ones)
    columns = columns if keep is None else masked(backend, keep, columns)
    columns = columns if root is None else columns * root
    return la.cross(columns, columns)


@primitive
def cross(backend: Backend, a: Array, b: Array) -> Array:
    """Sums (..., i, j) over the rows of the products of two sets of columns."""
    return la.cross(a, b)


@primitive
def apply(backend: Backend, matrix: Array, columns: Array) -> Array:
    """The j combinations of k columns that each fit's matrix (..., k, j) gives."""
    return la.matmul(matrix.mT, columns)
