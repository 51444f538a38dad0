"""What the driver needs of a block of rows: their cross-products, and their residuals.

These are the references for the kernels that read data as it is stored. A layout's `reduce` runs
one of them over all its rows.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.base import Reduction
from manyfit._data import Data, Index, Model, Origins, Ranges, Scales, Sums, batch_of, design_batch
from manyfit._kernels import Function
from manyfit._layouts import columns
from manyfit._layouts.rows import Rows
from manyfit._linalg import doubled
from manyfit._tree import Array, DType, Tree, joint_shape, tree_map

# Beyond this, a table of the products of all pairs of a shared design's columns is too large.
WIDEST_PRODUCT_TABLE = 24
# Up to this many parameters, a GPU's kernels hold a fit's sums and its algebra in registers.
WIDEST_UNROLLED = 20
# Blocks have at least this many rows, so that the products in them run at full speed.
FEWEST_ROWS = 1024


# The shift. Sums of squares about a point among the data cancel far less than those about 0.


def heaviest_row(rows: Rows) -> Origins:
    """In plain precision, any retained row will do: the check measures what it costs."""
    if not rows.model.intercept:
        return Origins()
    if rows.keep is None:
        middle = rows.n // 2
        x = la.join([values[..., middle] for values, _ in rows.x_parts])
        return Origins(
            x, None if rows.y_parts is None else la.copy(rows.y_parts[0][..., 0, middle])
        )
    xp, merit = rows.backend.xp, rows.weights
    if merit is None:
        # The middle of a trend is nearer to its mean than the start is.
        rank = la.cast(la.arange(rows.backend, rows.n) == rows.n // 2, xp.int8) + 1
        merit = la.cast(rows.keep, xp.int8) * rank
    place = xp.argmax(merit, axis=-1, keepdims=True)
    if not _crosses(rows):
        return origins_at(rows, place)
    # Each y keeps one origin for all its designs.
    middle = xp.full_like(place[(*[slice(1)] * rows.data.ndim, ...)], rows.n // 2)
    return origins_at(rows, place, middle)


def _crosses(rows: Rows) -> bool:
    """Whether each y meets many sets of retained rows, and each of those many y."""
    if rows.keep is None or rows.y_parts is None:
        return False
    batches = (rows.keep.shape[:-2], rows.y_parts[0].shape[:-2])
    return joint_shape(*batches) not in batches


def origins_at(rows: Rows, place: Array, y_place: Array = None) -> Origins:
    """The values on each fit's row at `place` (..., 1, 1)."""
    xp = rows.backend.xp

    def pick(values: Array, place: Array = place) -> Array:
        picked = xp.take_along_axis(values, place, axis=-1)[..., 0]
        # A fit may have no retained row in this block.
        return rows.backend.stop_gradient(xp.where(xp.isfinite(picked), picked, 0.0))

    if not rows.model.intercept:
        return Origins()
    y = (
        None
        if rows.y_parts is None
        else pick(rows.y_parts[0], place if y_place is None else y_place)[..., 0]
    )
    return Origins(la.join([pick(values) for values, _ in rows.x_parts]), y)


def nearest_zero(backend: Backend, least: Array, greatest: Array) -> Array:
    """In doubled precision nothing checks the shift, so it is one that enlarges no value."""
    xp = backend.xp
    origin = xp.where(least > 0, least, xp.where(greatest < 0, greatest, 0.0))
    return xp.where(xp.isfinite(origin), origin, 0.0)


# The primitives

_MAXIMA: set[Callable[..., Any]] = set()
IN_PAIRS: set[Any] = set()


def by_maximum(function: Function) -> Function:
    """Mark a function whose results for two blocks of rows merge by their maximum, not sum."""
    _MAXIMA.add(function)
    return function


def in_pairs(function: Function) -> Function:
    """Mark a function that works in doubled precision, and so needs smaller blocks."""
    IN_PAIRS.add(function.__code__)
    return function


def cross_products(rows: Rows, given: Origins) -> Sums:
    """In plain precision, about the origins that are given, or else about the heaviest row."""
    origins, data, model = given, rows.data, rows.model
    if model.intercept and (given.x is None or (given.y is None and data.y is not None)):
        own = heaviest_row(rows)
        origins = Origins(own.x if given.x is None else given.x, own.y)
    blocks, counts = rows.x_blocks(origins.x), rows.counts()
    if data.y is None:
        return Sums(origins, rows.gram(blocks), None, None, counts)
    if not data.ndim or _own_designs(rows, origins):
        return Sums.of(origins, rows.gram([*blocks, rows.y_block(origins.y)]), counts)
    own_gaps = design_batch(model, data) != batch_of(data.x)
    xx = (
        _from_table(rows, origins.x)
        if own_gaps and _has_table(rows, origins)
        else rows.gram(blocks)
    )
    return response_products(rows, origins)._replace(xx=xx, counts=counts)


def _has_table(rows: Rows, origins: Origins) -> bool:
    batch = batch_of(rows.data.x)
    shared = origins.x is None or joint_shape(batch, origins.x.shape[:-1]) == batch
    return shared and rows.model.k <= WIDEST_PRODUCT_TABLE and batch != rows.data.batch


def _own_designs(rows: Rows, origins: Origins) -> bool:
    return design_batch(rows.model, rows.data) == rows.data.batch and not _has_table(rows, origins)


def _from_table(rows: Rows, origin: Array | None) -> Array:
    """All Gram matrices of one X, as one product of its pairs of columns with the weights."""
    xp, k, x = rows.backend.xp, rows.model.k, rows.all_x(origin)
    table = xp.reshape(x[..., None, :] * x[..., None, :, :], (*x.shape[:-2], k * k, rows.n))
    usable = xp.all(xp.isfinite(table), axis=-2, keepdims=True)
    table = xp.concat([xp.where(usable, table, 0.0), la.cast(~usable, x.dtype)], axis=-2)
    sums = rows.cross(table, rows.row_weights())[..., 0]
    # A fit that retains a row with NaN or overflow has to fail the check.
    gram = xp.where(sums[..., -1:] > 0, math.inf, sums[..., :-1])
    return xp.reshape(gram, (*gram.shape[:-1], k, k))


def response_products(rows: Rows, origins: Origins) -> Sums:
    """Only the cross-products that involve y, without a copy of a shared X for each fit."""
    backend, xp = rows.backend, rows.backend.xp
    if rows.model.intercept and origins.y is None:
        origins = origins._replace(y=backend.barrier(heaviest_row(rows).y))
    if _crosses(rows):
        x, y = rows.weighted(rows.x(origins.x)), rows.all_y(origins.y)
        usable, squares = xp.isfinite(la.dot(y, y)), y * y
        if backend.may_hold(~usable):
            # Doubled precision finds out which fits retain the rows that are not finite.
            y, squares = (xp.where(usable[..., None], own, 0.0) for own in (y, squares))
        yy = rows.cross(rows.row_weights(), squares)[..., 0] + xp.where(
            usable, 0.0, la.full(backend, (), math.inf, y.dtype)
        )
        return Sums(origins, None, rows.cross(x, y)[..., 0], yy[..., 0], None)  # type: ignore[arg-type]
    x, y = rows.all_x(origins.x), backend.barrier(rows.y(origins.y))
    if rows.keep is not None:
        x = xp.where(xp.isfinite(x), x, 0.0)
    weighted = rows.weighted(y)
    return Sums(origins, None, rows.cross(x, weighted)[..., 0], rows.dot(weighted, y), None)  # type: ignore[arg-type]


@by_maximum
def ranges(rows: Rows) -> tuple[Ranges, Ranges]:
    """Of [1, X] and of y."""
    xp = rows.backend.xp

    def of(parts: Sequence[Any], ones: bool) -> Ranges:
        values = columns.shifted(rows.backend, [(high, None) for high, _ in parts], ones)
        value, negated = rows.largest(values), rows.largest(-values)
        if rows.weights is None:
            return Ranges(value, negated, xp.maximum(value, negated))
        return Ranges(value, negated, rows.largest(rows.whitened(xp.abs(values))))

    return of(rows.x_parts, rows.model.intercept), of([rows.y_parts], False)


@in_pairs
def doubled_products(rows: Rows, origins: Origins, scales: Scales) -> Sums:
    """The cross-products as pairs of floats."""
    assert rows.y_parts is not None
    model, xp = rows.model, rows.backend.xp

    def of(parts: Sequence[Any], ones: bool, origin: Array | None, scale: Array) -> doubled.Doubled:
        return rows.whitened(
            doubled.scaled(rows.exactly(parts, ones, origin), rows.spread(1 / scale))
        )

    x_origin = None if origins.x is None else la.pad(origins.x, 1, -1, before=True)
    y_origin = None if origins.y is None else origins.y[..., None]
    if scales.x.shape[:-1] == scales.y.shape:
        origin = None if x_origin is None else xp.concat([x_origin, y_origin], axis=-1)
        scale = xp.concat([scales.x, scales.y[..., None]], axis=-1)
        z = of([*rows.x_parts, rows.y_parts], model.intercept, origin, scale)
        return Sums.of(origins, rows.cross(z, z), rows.counts(), scales)
    x = of(rows.x_parts, model.intercept, x_origin, scales.x)
    y = of([rows.y_parts], False, y_origin, scales.y[..., None])
    xx, xy, yy = rows.cross(x, x), rows.cross(x, y)[..., 0], rows.cross(y, y)[..., 0, 0]
    return Sums(origins, xx, xy, yy, rows.counts(), scales)


def residual_squares(rows: Rows, origins: Origins, coefficients: Array, unit: Array) -> Array:
    """The weighted sum of the squares of (y - A @ coefficients) / unit, about the origins."""
    residuals = rows.residuals(origins.y, coefficients, rows.x(origins.x))
    residuals = residuals / rows.spread(unit[..., None])
    return rows.dot(rows.weighted(residuals), residuals)


# Over all rows


class Layout(Protocol):
    """Some fits, and where their rows are."""

    backend: Backend
    model: Model

    @property
    def size(self) -> float:
        """The elements that the work on one fit takes."""

    def map_sums(self, solve: Callable[..., Tree], penalty: Any) -> Tree:
        """`solve(sums, penalty)` over blocks of the fits, with the sums in plain precision."""

    def doubled_sums(self, index: Index) -> Sums:
        """The sums of the fits at `index` in doubled precision."""


class Visitable:
    """A layout that can visit each row of its fits once."""

    backend: Backend
    model: Model
    data: Data

    @property
    def size(self) -> float:
        raise NotImplementedError

    def fallback_size(self, copies: float = 1) -> float:
        """How many fits to redo at a time, with `copies` of their rows."""
        budget = self.backend.budget(self.model.dtype) * self.backend.fallback_share
        return budget / self.size / (copies if self.backend.on_host else 1)

    def constant(self) -> Self:
        """The same fits, through whose data no derivative passes."""
        fits = copy.copy(self)
        fits.data = self.backend.stop_gradient(self.data)
        return fits

    def at(self, index: Index) -> Self:
        """The fits at `index`."""
        raise NotImplementedError

    def reduce(self, primitive: Callable[..., Tree], *arguments: Any, dtype: DType = None) -> Tree:
        """`primitive(rows, *arguments)` over all rows, as `dtype` or in the working precision."""
        raise NotImplementedError

    def doubled_sums(self, index: Index) -> Sums:
        """Columns are scaled so that no square overflows."""
        backend, xp, fits, origins = self.backend, self.backend.xp, self.at(index), Origins()
        x, y = fits.reduce(ranges)
        if self.model.intercept:
            x_origin, y_origin = (nearest_zero(backend, -r.negated, r.value) for r in (x, y))
            origins = Origins(x_origin[..., 1:], y_origin[..., 0])
        sizes = (x.weighted, y.weighted[..., 0])
        scales = Scales(*(doubled.power_of_two(xp.where(xp.isfinite(s), s, 0.0)) for s in sizes))
        wide = doubled.wide_dtype(backend, self.model.dtype)
        if wide is None:
            return fits.reduce(doubled_products, origins, scales)
        origins, scales = tree_map(lambda array: la.cast(array, wide), (origins, scales))
        sums = fits.reduce(cross_products, origins, dtype=wide)
        return rescaled(sums, Scales(1 / scales.x, 1 / scales.y))._replace(scales=scales)


def rescaled(sums: Sums, factors: Scales) -> Sums:
    """The sums of columns that are multiplied by powers of two."""
    x, y, times = *factors, doubled.scaled
    return sums._replace(
        xx=times(times(sums.xx, x[..., None]), x[..., None, :]),
        xy=times(times(sums.xy, x), y[..., None]),
        yy=times(times(sums.yy, y), y),
    )


def _merged(backend: Backend, primitive: Any, first: Any, second: Any) -> Any:
    """A primitive's result for the rows of two blocks."""
    xp = backend.xp
    if not isinstance(first, Sums):
        return tree_map(xp.maximum if primitive in _MAXIMA else xp.add, first, second)
    xx, xy, yy = (a if a is None else a + b for a, b in zip(first[1:4], second[1:4], strict=True))
    return second._replace(
        xx=xx, xy=xy, yy=yy, counts=tree_map(xp.add, first.counts, second.counts)
    )


def reduction_of(primitive: Any) -> Reduction:
    return "max" if primitive in _MAXIMA else "sum"


def on_rows(
    backend: Backend,
    data: Data,
    primitive: Callable[..., Tree],
    model: Model,
    clean: bool,
    *more: Any,
) -> Tree:
    """A primitive as a function of arrays, for a kernel to unroll."""
    return primitive(Rows(backend, model, data, clean), *more)


def streams(backend: Backend, model: Model, primitive: Any = cross_products) -> bool:
    """Whether a GPU kernel runs the primitive on all rows, without a copy of them."""
    return backend.unrolls and model.k <= WIDEST_UNROLLED and primitive.__code__ not in IN_PAIRS


def fold_blocks(backend: Backend, primitive: Any, part: Callable[[Any], Tree], count: Any) -> Tree:
    """Merge `part(i)` for i below `count`."""
    merge = functools.partial(_merged, backend, primitive)
    return backend.fold(part, count, merge, reduction_of(primitive))


def fold_rows(
    backend: Backend, primitive: Any, part: Callable[[Any, int], Tree], n: int, length: int
) -> Tree:
    """Merge `part(start, size)` over blocks of `length` that cover `n` rows."""
    if length >= n:
        return part(0, n)
    total = fold_blocks(backend, primitive, lambda i: part(i * length, length), n // length)
    rest = n % length
    return _merged(backend, primitive, total, part(n - rest, rest)) if rest else total


def block_length(n: int, most: float) -> int:
    """A length near `most`, and if possible one that leaves no ragged block to compile."""
    if most == math.inf or n <= 2 * most:
        return n
    count = math.ceil(n / most)
    return n // next((c for c in range(count, 2 * count) if n % c == 0), count)
