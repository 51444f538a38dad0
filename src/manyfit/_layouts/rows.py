"""A block of rows, as columns in the working precision with their weights and gaps.

Per-row arrays are (..., c, n): c columns of n rows. Per-fit arrays are (..., c).
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Counts, Data, Model, Number, Operand, Origins, Shifted
from manyfit._layouts import columns
from manyfit._linalg import doubled
from manyfit._tree import Array, joint_shape, tree_map

Parts = tuple[Array, Array | None]


class Rows:
    """Rows of a dense batch: every fit has its own n rows, or shares them by broadcasting."""

    #: Each row's fit, where fits do not have batch axes of their own.
    owners: Array | None = None

    def __init__(
        self, backend: Backend, model: Model, data: Data, clean: bool = False, present: Array = None
    ) -> None:
        """`clean` zeroes NaN and infinities, for work whose derivative will be taken."""
        self.backend, self.model, self.n, self.data = backend, model, data.n, data
        #: The columns as they were given, each with what rounding it left over.
        self.x_parts = tuple(map(self._parts, data.x))
        self.y_parts = None if data.y is None else self._parts(data.y)
        weights = None if data.weights is None else self._parts(data.weights)[0]
        #: (..., 1, n), or None if all rows are retained.
        self.keep = self._retained(data, weights, present)
        if clean:
            self.x_parts = la.finite(self.x_parts)
            self.y_parts, weights = la.finite((self.y_parts, weights))
        self._signed_weights = None if weights is None else self.masked(weights)
        #: (..., 1, n), 0 on removed rows, or None if all retained rows have weight 1.
        self.weights = None if weights is None else backend.xp.abs(self._signed_weights)

    def _parts(self, operand: Operand) -> Parts:
        high, low = operand.parts(self.backend.xp, self.model.dtype)
        return high.mT, None if low is None else low.mT

    def _retained(self, data: Data, weights: Array | None, keep: Array | None) -> Array | None:
        gaps = [operand.missing.mT for operand in data.operands if operand.missing is not None]
        if self.model.omit:
            values = [parts[0] for parts in (*self.x_parts, self.y_parts, (weights,)) if parts]
            gaps += [self.backend.xp.isnan(block) for block in values if block is not None]
        if weights is not None:
            gaps.append(weights == 0)
        for gap in gaps:
            present = ~(gap if gap.shape[-2] == 1 else columns.any_column(self.backend, gap))
            keep = present if keep is None else keep & present
        return keep

    def constant(self) -> Self:
        """The same rows, through which no derivative passes."""
        rows = copy.copy(self)
        for name in ("x_parts", "y_parts", "weights"):
            setattr(rows, name, self.backend.stop_gradient(getattr(self, name)))
        return rows

    def unmasked(self) -> Self:
        """The same rows with none removed."""
        rows = copy.copy(self)
        rows.keep = None
        return rows

    # What differs for groups

    def spread(self, values: Array) -> Array:
        """Each fit's values on its rows."""
        return values[..., None]

    def sum(self, values: Array) -> Array:
        return la.sum(values)

    def largest(self, values: Array) -> Array:
        """The maximum over the retained rows."""
        return la.largest(self.masked(values, -math.inf))

    def count(self, mask: Array | None) -> Array:
        """The number of rows under `mask`, or of all rows."""
        if mask is None:
            return la.full(self.backend, (1,) * self.data.ndim, self.n, self.backend.default_int)
        return la.count(mask[..., 0, :])

    def dot(self, a: Array, b: Array) -> Array:
        """The sum of the products of two single columns."""
        return la.dot(a[..., 0, :], b[..., 0, :])

    def cross(self, a: Number, b: Number) -> Number:
        """Sums (..., i, j) of the products of columns."""
        if isinstance(a, doubled.Doubled):
            return doubled.cross(a, b)
        return columns.cross(self.backend, a, b)

    def gram(self, blocks: list[Shifted]) -> Array:
        """Weighted sums of products of the blocks' columns, after the ones if there are any."""
        return columns.gram(self.backend, blocks, self.model.intercept, self.keep, self.root)

    def apply(self, matrix: Number, values: Number) -> Number:
        """The j combinations of k columns that each fit's matrix (..., k, j) gives."""
        if isinstance(values, doubled.Doubled):
            return doubled.cross(*tree_map(lambda part: part.mT, (matrix, values)))
        return columns.apply(self.backend, matrix, values)

    def earlier(self, values: Array, lag: int) -> Array:
        """The values that many rows earlier, or 0."""
        return la.pad(values[..., : max(self.n - lag, 0)], min(lag, self.n), -1, before=True)

    def cluster_sums(self, values: Array, codes: Array, count: int) -> Array:
        """Sums (..., c, count) over each fit's rows with the same code (..., n)."""
        backend, xp = self.backend, self.backend.xp
        if all(size == 1 for size in codes.shape[:-1]):
            return backend.segment_reduce(values, xp.reshape(codes, (-1,)), count)
        batch = joint_shape(values.shape[:-2], codes.shape[:-1])
        fits, width = math.prod(batch), values.shape[-2]
        codes = xp.reshape(codes + count * xp.reshape(la.arange(backend, fits), (*batch, 1)), (-1,))
        values = xp.moveaxis(xp.broadcast_to(values, (*batch, width, self.n)), -2, 0)
        totals = backend.segment_reduce(xp.reshape(values, (width, -1)), codes, fits * count)
        return xp.moveaxis(xp.reshape(totals, (width, *batch, count)), 0, -2)

    def clusters(self, codes: Array, count: int) -> "Clusters":
        def spread(sums: Array) -> Array:
            return self.backend.xp.take_along_axis(sums, codes[..., None, :], axis=-1)

        return Clusters(self, lambda values: self.cluster_sums(values, codes, count), spread)

    def _shifted(self, parts: Parts, origin: Array | None) -> Shifted:
        high, low = parts
        if low is None:
            return high, origin
        return (high if origin is None else high - self.spread(origin)) + low, None

    # Weights

    def masked(self, values: Array, filler: float = 0.0) -> Array:
        if self.keep is None:
            return values
        if filler:
            return self.backend.xp.where(self.keep, values, filler)
        return columns.masked(self.backend, self.keep, values)

    @property
    def root(self) -> Array | None:
        return None if self.weights is None else la.sqrt(self.weights)

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else values * self.weights

    def whitened(self, values: Number) -> Number:
        return values if self.weights is None else values * self.root

    @property
    def copies(self) -> Array | None:
        """The number of observations that each row stands for, if the weights say that."""
        return self.weights if self.model.weight_type == "frequency" else None

    def own(self, values: Number, root: bool = False) -> Number:
        """Times the weight, or its root, of a single observation."""
        if self.copies is not None:
            return values
        return self.whitened(values) if root else self.weighted(values)

    def repeated(self, values: Array) -> Array:
        return values if self.copies is None else values * self.copies

    def row_weights(self) -> Array:
        """The weights as an array, even if they are all 0 or 1."""
        if self.weights is not None:
            return self.weights
        if self.keep is not None:
            return la.cast(self.keep, self.model.dtype)
        return la.full(self.backend, (*[1] * (self.data.ndim + 1), self.n), 1, self.model.dtype)

    def counted(self) -> Counts:
        """What each row adds to the counts."""
        if self._signed_weights is None:
            return Counts(self.keep)
        if self.copies is not None:
            xp, most = self.backend.xp, self.backend.xp.iinfo(self.backend.default_int).max / 2
            whole = self.backend.stop_gradient(
                xp.where(self.copies < most, xp.round(self.copies), 0.0)
            )
            invalid = (self._signed_weights != whole) & xp.isfinite(self.copies)
            return Counts(la.cast(whole, self.backend.default_int), xp.zeros_like(whole), invalid)
        logs = self.backend.xp.log(self.masked(self.weights, 1.0))
        return Counts(self.keep, logs, self._signed_weights < 0)

    def counts(self) -> Counts:
        keep, logs, negative, _ = self.counted()
        if logs is None:
            return Counts(self.count(keep))
        nobs = self.count(keep) if self.copies is None else self.sum(keep)[..., 0]
        return Counts(nobs, self.sum(logs)[..., 0], self.count(negative))

    # Columns

    def x_blocks(self, origin: Array | None) -> list[Shifted]:
        blocks, start = [], 0
        for parts in self.x_parts:
            stop = start + parts[0].shape[-2]
            blocks.append(self._shifted(parts, None if origin is None else origin[..., start:stop]))
            start = stop
        return blocks

    def y_block(self, origin: Array | None) -> Shifted:
        assert self.y_parts is not None
        return self._shifted(self.y_parts, None if origin is None else origin[..., None])

    def all_x(self, origin: Array | None) -> Array:
        """[1, X - origin] on all rows, removed ones too."""
        return columns.shifted(self.backend, self.x_blocks(origin), self.model.intercept)

    def all_y(self, origin: Array | None) -> Array:
        return columns.shifted(self.backend, [self.y_block(origin)], False)

    def x(self, origin: Array | None) -> Array:
        """[1, X - origin], with zeros on removed rows."""
        return self.masked(self.all_x(origin))

    def y(self, origin: Array | None) -> Array:
        return self.masked(self.all_y(origin))

    def xy(self, origins: Origins) -> Array:
        blocks = [*self.x_blocks(origins.x), self.y_block(origins.y)]
        return self.masked(columns.shifted(self.backend, blocks, self.model.intercept))

    def predictors(self, origin: Array | None) -> list[Array]:
        """`x` without its ones and with its operands apart, which a compiler need not store."""
        blocks = self.x_blocks(origin)
        return [self.masked(columns.shifted(self.backend, [block], False)) for block in blocks]

    def residuals(self, origin: Array | None, coefficients: Array, *x: Array) -> Array:
        """y - origin less a combination of `x` or of `predictors` and the ones."""
        start = self.model.k - sum(part.shape[-2] for part in x)
        terms = [self.masked(self.spread(coefficients[..., :1]))] if start else []
        for part in x:
            slopes = coefficients[..., start : (start := start + part.shape[-2]), None]
            terms.append(self.apply(slopes, part))
        return self.y(origin) - sum(terms[1:], terms[0])

    def exactly(self, parts: Sequence[Parts], ones: bool, origin: Array | None) -> doubled.Doubled:
        """Columns less their origin (..., c), as pairs. Removed rows are 0."""
        backend, xp = self.backend, self.backend.xp
        high = columns.shifted(backend, [(values, None) for values, _ in parts], ones)
        # A compiler that knows the values would cancel the error-free steps.
        high, low = backend.barrier(high), None
        if origin is not None:
            # No retained value is smaller than its origin, so three steps give the error.
            shift = self.spread(origin)
            difference = high - shift
            high, low = difference, (high - difference) - shift
        result = doubled.Doubled(high, xp.zeros_like(high) if low is None else low)
        if any(rest is not None for _, rest in parts):
            rests = [xp.zeros_like(values) if rest is None else rest for values, rest in parts]
            result = result + la.pad(la.stack(rests), int(ones), -2, before=True)
        return tree_map(self.masked, result)


class Clusters(NamedTuple):
    #: These sum over each fit's clusters.
    rows: Rows
    #: From values on the rows to their sums for each cluster, and back.
    add: Callable[[Array], Array]
    spread: Callable[[Array], Array]
