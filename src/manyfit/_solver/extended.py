"""Extra precision from ordinary floats.

Numbers rounded to a coarse grid multiply and add exactly. What the rounding leaves is small, so
its products need no such care.
"""

from manyfit._backends import Backend
from manyfit._solver.precision import precision
from manyfit._tree import Array


def power_of_two(be: Backend, values: Array) -> Array:
    """A power of two from half of each value up to it. Scaling by it is exact."""
    xp, limits = be.xp, precision(be.xp, values.dtype)
    values = xp.maximum(values, limits.smallest)
    # The gap to the next float down is a power of two, unless it underflows.
    small = values < 1
    lifted = xp.where(small, values / limits.eps, values)
    gap = lifted - xp.nextafter(lifted, xp.zeros_like(lifted))
    return xp.where(small, gap, gap / limits.eps)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """`a + b` as rounded, and the error of that."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def split(be: Backend, values: Array, grid: Array | None = None) -> tuple[Array, Array]:
    """The nearest multiples of `grid`, or of 1, and the rest."""
    high = be.xp.round(values) if grid is None else be.xp.round(values / grid) * grid
    return high, values - high
