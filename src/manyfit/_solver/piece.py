"""Some rows of some fits, and the few operations that the solver needs on them.

Per-row arrays are (..., c, n): c columns of n rows. Per-fit arrays are (..., c).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from manyfit._backends import Backend
from manyfit._backends.base import Combine
from manyfit._backends.products import Scaling, Shifted
from manyfit._solver.data import Data, Model, Operand
from manyfit._solver.solution import Design, Response, shifted_params
from manyfit._tree import Array, Tree, joint_shape

Parts = tuple[Array, Array | None]


class Origins(NamedTuple):
    x: Array | None = None
    y: Array | None = None


class Counts(NamedTuple):
    nobs: Array
    log_weights: Array | None = None
    negative_weights: Array | None = None


class Piece:
    """Rows of a dense batch: every fit has its own n rows, or shares them by broadcasting."""

    def __init__(
        self, be: Backend, model: Model, data: Data, clean: bool = False, present: Array = None
    ) -> None:
        """`clean` zeroes NaN and infinities, for work whose derivative will be taken."""
        self.be, self.model, self.n, self.data = be, model, data.n, data
        self._x = [self._parts(operand) for operand in data.x]
        self._y = None if data.y is None else self._parts(data.y)
        weights = None if data.weights is None else self._parts(data.weights)[0]
        #: (..., 1, n), or None if all rows are retained.
        self.keep = self._retained(data, weights, present)
        if clean:
            self._x = [be.finite(parts) for parts in self._x]
            self._y, weights = be.finite((self._y, weights))
        self.y_values = None if self._y is None else self._y[0]
        self._signed_weights = None if weights is None else self.masked(weights)
        #: (..., 1, n), 0 on removed rows, or None if all retained rows have weight 1.
        self.weights = None if weights is None else be.xp.abs(self._signed_weights)

    @property
    def two_part(self) -> bool:
        return self.data.has_low_parts(self.be, self.model.dtype)

    def _parts(self, operand: Operand) -> Parts:
        high, low = operand.parts(self.be, self.model.dtype)
        return high.mT, None if low is None else low.mT

    def _retained(self, data: Data, weights: Array | None, keep: Array | None) -> Array | None:
        xp = self.be.xp
        gaps = [operand.missing.mT for operand in data.operands if operand.missing is not None]
        if self.model.omit:
            values = [parts[0] for parts in (*self._x, self._y, (weights,)) if parts is not None]
            gaps += [xp.isnan(block) for block in values if block is not None]
        if weights is not None:
            gaps.append(weights == 0)
        for gap in gaps:
            present = ~(gap if gap.shape[-2] == 1 else self.be.any_column(gap))
            keep = present if keep is None else keep & present
        return keep

    def reduce(self, function: Callable[["Piece"], Tree], combine: Combine = "sum") -> Tree:
        """A piece may be all the rows."""
        return function(self)

    # What differs between layouts

    def spread(self, values: Array) -> Array:
        """Each fit's values on its rows."""
        return values[..., None]

    def sum(self, values: Array) -> Array:
        return self.be.sum(values)

    def count(self, mask: Array | None) -> Array:
        """The number of rows under `mask`, or of all rows."""
        if mask is None:
            return self.be.full((1,) * (self._x[0][0].ndim - 2), self.n, self.be.default_int)
        return self.be.count(mask[..., 0, :])

    def extremes(self, values: Array) -> tuple[Array, Array]:
        """The largest retained value, which is infinite if any is NaN, and the least negated."""
        xp = self.be.xp
        up = xp.max(self.masked(values, -math.inf), axis=-1)
        down = -xp.min(self.masked(values, math.inf), axis=-1)
        return xp.where(xp.isnan(up), math.inf, up), xp.where(xp.isnan(down), math.inf, down)

    def dot(self, a: Array, b: Array) -> Array:
        """The sum of the products of two single columns."""
        return self.be.dot(a[..., 0, :], b[..., 0, :])

    def cross(self, a: Array, b: Array) -> Array:
        """Sums (..., i, j) of the products of columns."""
        return self.be.cross(a, b)

    def combine(self, matrix: Array, columns: Array) -> Array:
        """The j combinations of k columns that each fit's matrix (..., k, j) gives."""
        return self.be.combine(matrix, columns)

    def earlier(self, values: Array, most: int) -> Callable[[Any], Array]:
        """A function from a lag of up to `most` to the values that many rows earlier, or 0."""
        padded = self.be.pad(values, most, -1, before=True)
        return lambda lag: self.be.window(padded, most - lag, self.n, -1)

    def cluster_totals(
        self, values: Array, codes: Array, count: int, combine: Combine = "sum"
    ) -> Array:
        """On each row, the sum or maximum over that fit's rows with the same code (..., n)."""
        be, xp = self.be, self.be.xp
        segments = be.segment_sum if combine == "sum" else be.segment_max
        if all(size == 1 for size in codes.shape[:-1]):
            codes = xp.reshape(codes, (-1,))
            return be.take(segments(values, codes, count), codes, -1)
        batch = joint_shape(values.shape[:-2], codes.shape[:-1])
        fits, columns = math.prod(batch), values.shape[-2]
        codes = xp.reshape(codes + count * xp.reshape(be.arange(fits), (*batch, 1)), (-1,))
        values = xp.moveaxis(xp.broadcast_to(values, (*batch, columns, self.n)), -2, 0)
        totals = segments(xp.reshape(values, (columns, -1)), codes, fits * count)
        return xp.moveaxis(xp.reshape(be.take(totals, codes, -1), values.shape), 0, -2)

    def count_clusters(self, codes: Array, count: int) -> Array:
        """The number of codes with retained rows."""
        assert self.keep is not None
        # With retained rows numbered in order, one row of a cluster has its largest number.
        numbers = self.be.xp.where(self.keep, self.be.arange(self.n), -1)
        last = self.cluster_totals(numbers, codes, count, "max")
        return self.count(self.keep & (numbers == last))

    def _shifted(self, parts: Parts, origin: Array | None) -> Shifted:
        high, low = parts
        if low is None:
            return high, origin
        return (high if origin is None else high - self.spread(origin)) + low, None

    def gram(self, blocks: list[Shifted]) -> Array:
        """Weighted sums of products of the blocks' columns, after the ones if there are any."""
        return self.be.gram(blocks, self.model.intercept, self._scaling())

    # Columns

    def masked(self, values: Array, filler: float = 0.0) -> Array:
        if self.keep is None:
            return values
        if filler:
            return self.be.xp.where(self.keep, values, filler)
        return self.be.masked(self.keep, values)

    def _scaling(self) -> Scaling:
        return Scaling(self.keep, None if self.weights is None else self.be.sqrt(self.weights))

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else values * self.weights

    def row_weights(self) -> Array:
        """The weights as an array, even if they are all 0 or 1."""
        if self.weights is not None:
            return self.weights
        if self.keep is not None:
            return self.be.cast(self.keep, self.model.dtype)
        return self.be.full((*[1] * (self._x[0][0].ndim - 1), self.n), 1, self.model.dtype)

    def x_values(self) -> list[Array]:
        return [high for high, _ in self._x]

    def plain(self) -> Data:
        """These rows in the working precision, with their gaps as zero weights."""
        assert self._y is not None

        def operand(parts: list[Parts]) -> Operand:
            lows = [self.be.xp.zeros_like(high) if low is None else low for high, low in parts]
            halves = ([high for high, _ in parts], lows)
            return Operand(*(self.be.stack([(v, None) for v in half], False).mT for half in halves))

        return Data((operand(self._x),), operand([self._y]), Operand(self.row_weights().mT))

    def x_blocks(self, origin: Array | None) -> list[Shifted]:
        blocks, start = [], 0
        for parts in self._x:
            stop = start + parts[0].shape[-2]
            blocks.append(self._shifted(parts, None if origin is None else origin[..., start:stop]))
            start = stop
        return blocks

    def _y_block(self, origin: Array | None) -> Shifted:
        assert self._y is not None
        return self._shifted(self._y, None if origin is None else origin[..., None])

    def all_x(self, origin: Array | None) -> Array:
        """[1, X - origin] on all rows, removed ones too."""
        return self.be.stack(self.x_blocks(origin), self.model.intercept)

    def all_y(self, origin: Array | None) -> Array:
        return self.be.stack([self._y_block(origin)], False)

    def x(self, origin: Array | None) -> Array:
        """[1, X - origin], with zeros on removed rows."""
        return self.masked(self.all_x(origin))

    def predictors(self, origin: Array | None) -> list[Array]:
        """`x` without its ones and with its operands apart, which a compiler need not store."""
        return [self.masked(self.be.stack([block], False)) for block in self.x_blocks(origin)]

    def y(self, origin: Array | None) -> Array:
        return self.masked(self.all_y(origin))

    def blocks(self, origins: Origins) -> list[Shifted]:
        return self.x_blocks(origins.x) + ([] if self._y is None else [self._y_block(origins.y)])

    def xy(self, origins: Origins) -> Array:
        """[1, X - origin, y - origin], with zeros on removed rows."""
        return self.masked(self.be.stack(self.blocks(origins), self.model.intercept))

    def whitened(self, values: Array) -> Array:
        return values if self.weights is None else values * self.be.sqrt(self.weights)

    def residuals(self, design: Design, response: Response, *x: Array) -> Array:
        """The residuals in the response's unit, given `x` or `predictors` about the origin."""
        params = shifted_params(self.be, design, response)
        start = self.model.k - sum(columns.shape[-2] for columns in x)
        terms = [self.masked(self.spread(params[..., :1]))] if start else []
        for columns in x:
            slopes = params[..., start : (start := start + columns.shape[-2]), None]
            terms.append(self.combine(slopes, columns))
        fitted = sum(terms[1:], terms[0])
        residuals = (self.y(response.origin) - fitted) / self.spread(response.unit[..., None])
        return self.be.only(self.spread(response.answered[..., None]), residuals)

    # Counts

    def log_weights(self) -> Array | None:
        if self.weights is None:
            return None
        return self.be.xp.log(self.masked(self.weights, 1.0))

    def negative_weights(self) -> Array | None:
        return None if self._signed_weights is None else self._signed_weights < 0

    def counts(self) -> Counts:
        logs = self.log_weights()
        if logs is None:
            return Counts(self.count(self.keep))
        negative = self.count(self.negative_weights())
        return Counts(self.count(self.keep), self.sum(logs)[..., 0], negative)
