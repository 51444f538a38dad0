"""Doubled precision: float64 for float32 where there is one, and otherwise pairs of floats.

A `Number` is an array or a `Doubled`, and the functions here take either. In arithmetic that mixes
the two, the `Doubled` goes on the left.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from manyfit._backends import Backend, backend_of
from manyfit._data import Number
from manyfit._linalg import arrays, products
from manyfit._linalg.precision import precision
from manyfit._tree import Array, DType, Shape, tree_map


class Slicing(NamedTuple):
    """Values are cut into `digits` to `base`, whose products add up exactly over `rows`."""

    digits: int
    base: float
    rows: int


# By a float's bits. The digits reach beyond those, to leave room for the rounding of the rest.
SLICINGS = {24: Slicing(4, 2.0**8, 128), 53: Slicing(3, 2.0**20, 2048)}


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """`a + b` as rounded, and the error of that."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(values: Array) -> tuple[Array, Array]:
    """Two parts of half the digits each, so that their products are exact (Veltkamp)."""
    bits = precision(backend_of(values).xp, values.dtype).bits
    lifted = values * 2.0 ** ((bits + 1) // 2) + values
    high = lifted - (lifted - values)
    return high, values - high


def two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """`a * b` as rounded, and the error of that (Dekker).

    Compilers fuse a product with a sum, which skips the product's rounding. Every product here
    is exact, so that changes nothing.
    """
    (a1, a2), (b1, b2) = _halves(a), _halves(b)
    large, middle = a1 * b1, a1 * b2 + a2 * b1
    product = large + middle
    return product, ((large - product) + middle) + a2 * b2


class Doubled(NamedTuple):
    """The sum of two arrays, of which `low` is about as large as the rounding of `high`."""

    high: Array
    low: Array

    @property
    def shape(self) -> Shape:
        return self.high.shape

    @property
    def dtype(self) -> DType:
        return self.high.dtype

    def __getitem__(self, key: Any) -> "Doubled":
        return Doubled(self.high[key], self.low[key])

    def __neg__(self) -> "Doubled":
        return Doubled(-self.high, -self.low)

    def __add__(self, other: Number) -> "Doubled":
        if isinstance(other, Doubled):
            high, error = two_sum(self.high, other.high)
            return normalised(high, error + (self.low + other.low))
        high, error = two_sum(self.high, other)
        return normalised(high, error + self.low)

    def __sub__(self, other: Number) -> "Doubled":
        return self + -other

    def __mul__(self, other: Number) -> "Doubled":
        if isinstance(other, Doubled):
            high, error = two_product(self.high, other.high)
            return Doubled(high, error + (self.high * other.low + self.low * other.high))
        high, error = two_product(self.high, other)
        return Doubled(high, error + self.low * other)

    def __truediv__(self, other: "Doubled") -> "Doubled":
        quotient = self.high / other.high
        high, error = two_product(other.high, quotient)
        rest = ((self.high - high) - error) + (self.low - other.low * quotient)
        return Doubled(quotient, rest / other.high)


def normalised(high: Array, low: Array) -> Doubled:
    # XLA would compute `low` once for each half of the result, and might round it differently.
    return Doubled(*two_sum(*backend_of(high).barrier((high, low))))


def wide_dtype(backend: Backend, dtype: DType) -> DType | None:
    """The type with twice the precision of `dtype`, or None if that takes pairs."""
    return None if dtype == backend.default_float else backend.default_float


def widened(values: Array) -> Number:
    """`values` in doubled precision."""
    backend = backend_of(values)
    wide = wide_dtype(backend, values.dtype)
    if wide is None:
        return Doubled(values, backend.xp.zeros_like(values))
    return arrays.cast(values, wide)


def of_pair(pair: Doubled) -> Number:
    """A pair of floats in doubled precision as `widened` holds it."""
    wide = wide_dtype(backend_of(pair.high), pair.dtype)
    return pair if wide is None else arrays.cast(pair.high, wide) + arrays.cast(pair.low, wide)


def rounded(number: Number) -> Array:
    """The nearest plain array."""
    return number.high + number.low if isinstance(number, Doubled) else number


def scaled(number: Number, factor: Array | float) -> Number:
    """`number` times a power of two, or 0, which is exact."""
    return tree_map(lambda part: part * factor, number)


def where(mask: Array, number: Number, other: float) -> Number:
    xp = backend_of(mask).xp
    if isinstance(number, Doubled):
        return Doubled(xp.where(mask, number.high, other), xp.where(mask, number.low, 0.0))
    return xp.where(mask, number, other)


def power_of_two(values: Array) -> Array:
    """A power of two from half of each value up to it."""
    xp = backend_of(values).xp
    limits = precision(xp, values.dtype)
    values = xp.maximum(backend_of(values).stop_gradient(values), limits.smallest)
    # The gap to the next float down is a power of two, unless it underflows.
    small = values < 1
    lifted = xp.where(small, values / limits.eps, values)
    gap = lifted - xp.nextafter(lifted, xp.zeros_like(lifted))
    return xp.where(small, gap, gap / limits.eps)


def _on_grid(values: Array, grid: Array | float) -> Array:
    return backend_of(values).xp.round(values / grid) * grid


def total(
    terms: Number,
    add: Callable[[Array], Array] = products.sum,
    spread: Callable[[Array], Array] = lambda sums: sums[..., None],
) -> Number:
    """Sums over the last axis, or over the sets that `add` sums and `spread` maps back to.

    Multiples of a coarse enough grid add up exactly in plain precision. So each round takes those
    off the terms, until what is left is too small for its rounding to matter.
    """
    if not isinstance(terms, Doubled):
        return add(terms)
    xp = backend_of(terms.high).xp
    bits = precision(xp, terms.dtype).bits
    gain = bits - 2 - terms.shape[-1].bit_length()
    grid = spread(power_of_two(add(xp.abs(terms.high))) * 2.0 ** (3 - bits))
    rest, sums = terms.high, []
    for _ in range(-(-bits // gain)):
        coarse = _on_grid(rest, grid)
        rest = rest - coarse
        grid = xp.maximum(grid * 2.0**-gain, xp.finfo(grid.dtype).smallest_normal)
        sums.append(add(coarse))
    return _sum_of([*sums, add(rest + terms.low)])


def careful_sums(
    values: Array, add: Callable[[Array], Array], spread: Callable[[Array], Array]
) -> Array:
    """`add(values)`, which `spread` maps back, without the rounding of large partial sums."""
    xp = backend_of(values).xp
    grid = spread(power_of_two(add(xp.abs(values))) * 2.0 ** (3 - precision(xp, values.dtype).bits))
    coarse = backend_of(values).stop_gradient(_on_grid(values, grid))
    return add(coarse) + add(values - coarse)


def _sum_of(terms: list[Array]) -> Doubled:
    """The sum of a few arrays of decreasing size."""
    high, low = terms[0], 0.0
    for term in terms[1:]:
        high, error = two_sum(high, term)
        low = low + error
    return normalised(high, low)


def _slices(columns: Doubled, slicing: Slicing) -> tuple[list[Array], dict[int, Array], Array]:
    """The digits; what follows the later ones, in the unit of each; and the first one's unit."""
    xp, (count, base, _) = backend_of(columns.high).xp, slicing
    unit = power_of_two(xp.max(xp.abs(columns.high), axis=-1, keepdims=True)) * (2 / base)
    (rest, low), digits, rests = scaled(columns, 1 / unit), [], {}
    for place in range(count):
        rest = rest * base if place else rest
        digits.append(xp.round(rest))
        rest = rest - digits[-1]
        if place:
            rests[place] = rest + low * base**place
    return digits, rests, unit


def cross(a: Number, b: Number) -> Number:
    """`products.cross`, for pairs through plain matrix products of slices (Ozaki's scheme).

    A product of two slices has so few digits that it is summed exactly.
    """
    if not isinstance(a, Doubled):
        return products.cross(a, b)
    xp, n = backend_of(a.high).xp, a.shape[-1]
    slicing = SLICINGS[precision(xp, a.dtype).bits]
    if n > slicing.rows:
        runs = -(-n // slicing.rows)

        def in_runs(part: Array) -> Array:
            part = arrays.pad(part, -n % runs, -1)
            return xp.moveaxis(xp.reshape(part, (*part.shape[:-1], runs, -(-n // runs))), -2, -3)

        left = tree_map(in_runs, a)
        sums = cross(left, left if b is a else tree_map(in_runs, b))
        return total(tree_map(lambda part: xp.moveaxis(part, -3, -1), sums))

    s, s_rests, s_unit = sliced = _slices(a, slicing)
    t, t_rests, t_unit = sliced if b is a else _slices(b, slicing)

    def both(i: int, s_late: Array, t_late: Array) -> Array:
        product = products.cross(s[i], t_late)
        if s_late is s[i]:
            return product
        return product + (product.mT if b is a else products.cross(s_late, t[i]))

    levels, last = [], slicing.digits - 1
    for level in range(slicing.digits):
        terms = [both(i, s[level - i], t[level - i]) for i in range(level // 2 + 1)]
        levels.append(sum(terms[1:], terms[0]) / slicing.base**level)
    # Only this is rounded.
    rest = both(0, s_rests[last], t_rests[last]) + both(1, s_rests[last - 1], t_rests[last - 1])
    rest = rest / slicing.base**last + products.cross(s_rests[1], t_rests[1]) / slicing.base**2
    return scaled(_sum_of([*levels, rest]), s_unit * t_unit.mT)
