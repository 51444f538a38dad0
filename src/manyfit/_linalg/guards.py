"""Operations that keep NaN and infinity out of derivatives.

A NaN that is masked out of a result still spoils its derivative, as 0 times NaN is NaN. Where no
derivative can be taken, these do nothing extra.
"""

from collections.abc import Callable

from manyfit._backends import backend_of
from manyfit._tree import Array, Tree, tree_map


def _guarded(function: Callable[..., Array], singular: Array, *rest: Array) -> Array:
    backend = backend_of(singular)
    if not backend.differentiable:
        return function(singular, *rest)
    xp, regular = backend.xp, singular != 0
    smooth = function(xp.where(regular, singular, 1), *rest)
    return xp.where(regular, smooth, function(*backend.stop_gradient((singular, *rest))))


def divide(a: Array, b: Array) -> Array:
    """`a / b`, with derivative 0 where `b` is 0."""
    return _guarded(lambda b, a: a / b, b, a)


def sqrt(values: Array) -> Array:
    """The square root, with derivative 0 at 0."""
    return _guarded(backend_of(values).xp.sqrt, values)


def log(values: Array) -> Array:
    """The logarithm, with derivative 0 at 0."""
    return _guarded(backend_of(values).xp.log, values)


def only(mask: Array, values: Array, filler: float = 0) -> Array:
    """`values`, of which only those under `mask` matter. The rest may become `filler`."""
    backend = backend_of(values)
    return backend.xp.where(mask, values, filler) if backend.differentiable else values


def finite(values: Tree) -> Tree:
    """`values`, of which only the finite ones matter. The rest may become 0."""

    def of_array(array: Array) -> Array:
        backend = backend_of(array)
        return only(backend.xp.isfinite(array), array) if backend.differentiable else array

    return tree_map(of_array, values)
