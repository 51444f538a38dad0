"""Sums in doubled precision that stand for many rows, and add up without losing digits."""

from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend, backend_of
from manyfit._data import Counts, Number, Origins, Scales, Sums
from manyfit._layouts.products import nearest_zero
from manyfit._linalg import doubled
from manyfit._tree import Array, joint_shape, tree_map


class Partial(NamedTuple):
    """The `Sums` of [1, X, y] in one matrix. Each fit has arrays of its own."""

    #: (..., m), with 0 for the ones; None without an intercept.
    origin: Array | None
    scale: Array
    gram: Number
    counts: Counts

    @classmethod
    def of(cls, sums: Sums) -> "Partial":
        """From sums in doubled precision, or plain ones that have passed the check."""
        xp = backend_of(sums.counts.nobs).xp

        def bordered(xx: Array, xy: Array, yy: Array) -> Array:
            return la.stack(
                [la.join([xx, xy[..., None]]), la.join([xy, yy[..., None]])[..., None, :]]
            )

        gram, origin = tree_map(bordered, sums.xx, sums.xy, sums.yy), joint_origin(sums.origins)
        # A fit without rows may have taken its origin from any row.
        origin = tree_map(lambda a: xp.where(xp.isfinite(a), a, 0.0), origin)
        if sums.scales is not None:
            scale = la.join([sums.scales.x, sums.scales.y[..., None]])
        else:
            size = xp.sqrt(la.diagonal(gram))
            size = size if origin is None else size + xp.abs(origin) * size[..., :1]
            scale = doubled.power_of_two(xp.where(xp.isfinite(size), size, 0.0))
            gram = _times(doubled.widened(gram), 1 / scale)
        batch = joint_shape(gram.shape[:-2], sums.counts.nobs.shape)
        origin, scale = tree_map(lambda a: la.cast(a, gram.dtype), (origin, scale))
        partial = cls(origin, scale, gram, sums.counts)
        return tree_map(lambda a: la.broadcast(a, (*batch, *a.shape[len(batch) :])), partial)

    def sums(self) -> Sums:
        origins = Origins()
        if self.origin is not None:
            origins = Origins(self.origin[..., 1:-1], self.origin[..., -1])
        scales = Scales(self.scale[..., :-1], self.scale[..., -1])
        return Sums.of(origins, self.gram, self.counts, scales)

    def about(self, origin: Array | None, scale: Array | float) -> Number:
        """The cross-products with another shift and scale."""
        gram = self.gram
        if self.origin is not None:
            xp = backend_of(self.scale).xp
            step = self.origin - origin
            if isinstance(gram, doubled.Doubled):
                step = doubled.Doubled(*doubled.two_sum(self.origin, -origin))  # type: ignore[operator]
            factor = xp.where(
                self.counts.nobs[..., None] > 0, self.scale[..., :1] / self.scale, 0.0
            )
            step = doubled.scaled(step, factor)
            # Adding s to each column adds s hᵀ + h sᵀ, where h is its sum halfway there.
            half = gram[..., 0, :] + step * doubled.scaled(gram[..., :1, 0], 0.5)
            change = step[..., None] * half[..., None, :]
            gram = gram + (change + tree_map(lambda part: part.mT, change))
        return _times(gram, self.scale / scale)


def _times(gram: Number, factors: Array) -> Number:
    return doubled.scaled(doubled.scaled(gram, factors[..., None]), factors[..., None, :])


def joint_origin(origins: Origins) -> Array | None:
    if origins.y is None:
        return None
    return la.pad(la.join([origins.x, origins.y[..., None]]), 1, -1, before=True)


def merge(backend: Backend, first: Partial, second: Partial) -> Partial:
    xp, origin = backend.xp, None
    first, second = (Partial(*backend.stop_gradient(own[:2]), *own[2:]) for own in (first, second))
    if first.origin is not None:
        # A part without rows has no say.
        a = xp.where(first.counts.nobs[..., None] > 0, first.origin, second.origin)
        b = xp.where(second.counts.nobs[..., None] > 0, second.origin, a)
        origin = nearest_zero(backend, xp.minimum(a, b), xp.maximum(a, b))
    scale = xp.maximum(first.scale, second.scale)
    gram = first.about(origin, scale) + second.about(origin, scale)
    return Partial(origin, scale, gram, tree_map(xp.add, first.counts, second.counts))
