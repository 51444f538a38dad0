"""Integer codes (..., n) that put rows into clusters, or into the levels of a factor."""

from collections.abc import Sequence

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Model, Operand
from manyfit._tree import Array


def as_weights(
    backend: Backend, model: Model, data: Data, codes: Sequence[Array], counts: Sequence[int]
) -> tuple[Data, tuple[Array, ...]]:
    """A negative code acts as weight 0, and one out of range as a negative weight."""
    xp, tidied = backend.xp, []
    given = data.weights or Operand(la.full(backend, (1,) * (data.ndim + 2), 1, model.dtype))
    weights = la.cast(given.values, model.dtype)
    for own, count in zip(codes, counts, strict=True):
        weights = xp.where(own[..., None] >= count, -1.0, weights)
        tidied.append(xp.where((own >= 0) & (own < count), own, 0))
    for own in codes:
        weights = xp.where(own[..., None] < 0, 0.0, weights)
    return data._replace(weights=Operand(weights, None, given.missing)), tuple(tidied)


def ranked(backend: Backend, *keys: Array) -> Array:
    """Numbers below n for the distinct combinations of the keys."""
    xp, order = backend.xp, None
    keys = tuple(xp.broadcast_arrays(*keys))
    for key in keys:
        own = xp.argsort(
            key if order is None else xp.take_along_axis(key, order, axis=-1), stable=True
        )
        order = own if order is None else xp.take_along_axis(order, own, axis=-1)
    ascending = xp.stack([xp.take_along_axis(key, order, axis=-1) for key in keys])
    changes = la.cast(
        xp.any(ascending[..., 1:] != ascending[..., :-1], axis=0), backend.default_int
    )
    numbers = xp.cumulative_sum(la.pad(changes, 1, -1, before=True), axis=-1)
    return xp.take_along_axis(numbers, xp.argsort(order), axis=-1)


def crossed(backend: Backend, codes: Sequence[Array], counts: Sequence[int]) -> tuple[Array, int]:
    """Codes for the combinations of two sets, and a bound on them."""
    n = codes[0].shape[-1]
    if counts[0] * counts[1] <= 4 * n:
        return codes[0] * counts[1] + codes[1], counts[0] * counts[1]
    return ranked(backend, *codes), n
