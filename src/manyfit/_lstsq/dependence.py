"""Whether a row keeps the dependence of an aliased column on the others, and so has a fit."""

from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._layouts import columns
from manyfit._lstsq.solution import Design
from manyfit._tree import Array


class NewRows(NamedTuple):
    """As much of `Rows` as is needed for rows that a batch of fits has not seen."""

    backend: Backend

    def apply(self, matrix: Array, values: Array) -> Array:
        return columns.apply(self.backend, matrix, values)

    def spread(self, values: Array) -> Array:
        return values[..., None]


def breaks_dependence(rows: Any, design: Design, values: Array) -> Array:
    """Whether columns (..., k, n) of [1, X - origin] depart from it by more than rounding could."""
    xp, aliased = rows.backend.xp, rows.spread(design.aliased)
    z, size = rows.apply(design.basis, values), xp.abs(values)
    if design.origin is not None:
        offsets = rows.spread(la.pad(xp.abs(design.origin), 1, -1, before=True))
        size = size + size[..., :1, :] * offsets
    # The dependence is known only up to the training rows' noise, which extrapolation magnifies.
    magnified = la.norm(xp.where(aliased, 0.0, z).mT)[..., None, :]
    rounding = la.precision(xp, z.dtype).aliasing * rows.apply(xp.abs(design.basis), size)
    return xp.any(aliased & ~(xp.abs(z) <= 2 * (magnified + rounding)), axis=-2)
