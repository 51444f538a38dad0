"""Adjustment for many tests."""

import math

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._kernels import primitive
from manyfit._tree import Array


@primitive
def sorting_order(backend: Backend, values: Array) -> Array:
    """An order along the last axis of values that are not negative. Ties fall either way."""
    return backend.xp.argsort(values, axis=-1)


@primitive
def unsort(backend: Backend, values: Array, order: Array) -> Array:
    """Undo `take_along_axis` with a permutation."""
    return backend.xp.take_along_axis(values, backend.xp.argsort(order, axis=-1), axis=-1)


@primitive
def minimum_from_end(backend: Backend, values: Array) -> Array:
    """The least of each entry and all that follow it along the last axis."""
    for step in (2**i for i in range(max(values.shape[-1] - 1, 0).bit_length())):
        ahead = backend.xp.minimum(values[..., :-step], values[..., step:])
        values = backend.xp.concat([ahead, values[..., -step:]], axis=-1)
    return values


def benjamini_hochberg(backend: Backend, pvalues: Array) -> Array:
    """Adjusted values along the last axis. NaN, or a value outside [0, 1], gives NaN."""
    xp, counted = backend.xp, (pvalues >= 0) & (pvalues <= 1)
    pvalues = xp.where(counted, pvalues, 2.0)
    order = sorting_order(backend, backend.stop_gradient(pvalues))
    ranks = la.cast(la.arange(backend, pvalues.shape[-1]) + 1, pvalues.dtype)
    count = la.cast(la.count(counted), pvalues.dtype)[..., None]
    ascending = xp.take_along_axis(pvalues, order, axis=-1)
    scaled = xp.where(ascending <= 1, xp.minimum(ascending * (count / ranks), 1.0), 1.0)
    return xp.where(counted, unsort(backend, minimum_from_end(backend, scaled), order), math.nan)
