"""Origins and scales that bring data near 1 without rounding it."""

import math
from typing import NamedTuple

from manyfit._backends import Backend
from manyfit._solver.data import Model
from manyfit._solver.extended import power_of_two
from manyfit._solver.piece import Origins, Piece
from manyfit._solver.precision import precision
from manyfit._solver.rows import Rows
from manyfit._tree import Array


class Frame(NamedTuple):
    origins: Origins
    #: Powers of two: (..., k), (...) and (...).
    x_scale: Array
    y_scale: Array
    root_weight_scale: Array
    #: 1 / y_scale, or 0 where y is constant.
    y_factor: Array
    #: The square root of each column's ridge penalty, after scaling.
    root_penalty: Array | None
    x_finite: Array
    y_finite: Array


class _Range(NamedTuple):
    """The largest value and the largest negated value, of which one is infinite if any is NaN."""

    up: Array
    down: Array

    def finite(self) -> Array:
        return (self.up < math.inf) & (self.down < math.inf)

    def reach(self, be: Backend, origin: Array | float = 0.0) -> Array:
        """The largest distance from `origin`, or 0 if there is no such number."""
        reach = be.xp.maximum(self.up - origin, self.down + origin)
        return be.xp.where(be.xp.isfinite(reach), reach, 0.0)

    def origin(self, be: Backend) -> Array:
        """The midpoint if all values are near it, as subtracting it is then exact, or else 0."""
        middle = self.up / 2 - self.down / 2
        near = be.xp.isfinite(middle) & (self.reach(be, middle) <= be.xp.abs(middle) / 4)
        return be.xp.where(near, middle, 0.0)


def _ranges(rows: Rows, origins: Origins) -> tuple[_Range, _Range, Array | None]:
    def of_piece(piece: Piece) -> tuple[_Range, _Range, Array | None]:
        def span(values: Array) -> _Range:
            return _Range(*piece.extremes(values))

        heaviest = None if piece.weights is None else span(piece.weights).up[..., 0]
        return span(piece.all_x(origins.x)), span(piece.all_y(origins.y)), heaviest

    return rows.reduce(of_piece, "max")


def choose_frame(be: Backend, model: Model, rows: Rows, penalty: Array | None) -> Frame:
    xp, eps = be.xp, precision(be.xp, model.dtype).eps
    x, y, heaviest = _ranges(rows, Origins())
    x_finite, y_finite = be.all(x.finite()), y.finite()[..., 0]

    origins = Origins()
    x_reach, y_reach = x.reach(be), y.reach(be)
    constant = y_reach == 0
    if model.intercept:
        x_origin, y_origin = be.with_first(x.origin(be), xp.zeros_like(x.up[..., 0])), y.origin(be)
        origins = Origins(x_origin[..., 1:], y_origin[..., 0])
        x_reach, y_reach = x.reach(be, x_origin), y.reach(be, y_origin)
        if rows.two_part:
            # The low parts of the values show only after the origin is gone.
            x, y, _ = _ranges(rows, origins)
            x_reach, y_reach = x.reach(be), y.reach(be)
        x_reach = xp.maximum(x_reach, xp.abs(x_origin) * eps)
        constant = y.up == -y.down

    def scale(reach: Array) -> Array:
        return xp.where(reach > 0, power_of_two(be, reach), 1.0)

    root_weight = be.full((1,) * x_finite.ndim, 1, model.dtype)
    if heaviest is not None:
        x_finite = x_finite & (heaviest < math.inf)
        root_weight = scale(xp.sqrt(xp.where(xp.isfinite(heaviest), heaviest, 0.0)))
    root_penalty = None
    if penalty is not None:
        root_penalty = (xp.sqrt(xp.abs(penalty)) / root_weight)[..., None]
        root_penalty = xp.where(be.arange(model.k) >= int(model.intercept), root_penalty, 0.0)
        x_reach = xp.maximum(x_reach, root_penalty)
    x_scale, y_scale = scale(x_reach), scale(y_reach)[..., 0]
    if root_penalty is not None:
        scaled = xp.maximum(root_penalty / x_scale, eps * eps)
        root_penalty = xp.where(root_penalty > 0, scaled, 0.0)
    y_factor = xp.where(constant[..., 0], 0.0, 1 / y_scale)
    return Frame(origins, x_scale, y_scale, root_weight, y_factor, root_penalty, x_finite, y_finite)
