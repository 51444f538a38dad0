"""What the core is given, and the sums that it makes of it.

All arrays have the same number of batch axes, which are of size 1 where fits share an array.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from manyfit._tree import Array, DType, Namespace, Shape, joint_shape

# An array, or a `Doubled` pair of them.
Number: TypeAlias = Array
# One integer array per batch axis, which together name some fits. None names all of them.
Index: TypeAlias = tuple[Array, ...] | None
# Columns (..., c, n), and what to subtract from each (..., c).
Shifted: TypeAlias = tuple[Array, Array | None]


class Operand(NamedTuple):
    """Columns (..., n, c) as the user holds them. They are converted a block at a time."""

    values: Array
    #: What rounding `values` to the working precision left over.
    low: Array | None = None
    missing: Array | None = None

    def columns(self) -> list["Operand"]:
        return [
            Operand(*(part if part is None else part[..., i : i + 1] for part in self))
            for i in range(self.values.shape[-1])
        ]

    def is_exact(self, xp: Namespace, dtype: DType) -> bool:
        """Whether the values have more precision than `dtype` can hold."""
        return self.low is not None or self._wide_bits(xp, dtype) > 0

    def _wide_bits(self, xp: Namespace, dtype: DType) -> int:
        if self.values.dtype == dtype or not xp.isdtype(self.values.dtype, "integral"):
            return 0
        bits = xp.iinfo(self.values.dtype).bits
        return bits if bits >= xp.finfo(dtype).bits else 0

    def parts(self, xp: Namespace, dtype: DType) -> tuple[Array, Array | None]:
        """The values in `dtype`, and what that conversion lost."""
        if self.values.dtype == dtype:
            return self.values, self.low
        high, bits = xp.astype(self.values, dtype), self._wide_bits(xp, dtype)
        if not bits:
            return high, self.low if self.low is None else xp.astype(self.low, dtype)
        if bits == 64 and dtype == xp.float32 and xp.isdtype(self.values.dtype, "signed integer"):
            # Some devices have no float64.
            near = xp.minimum(high, 2.0**63 - 2.0**39)
            return high, xp.astype(self.values - xp.astype(near, self.values.dtype), dtype) + (
                near - high
            )
        # Without its last bits, an integer is exact in a float of its own width.
        wide, last_bits = (xp.float64, 2047) if bits == 64 else (xp.float32, 255)
        rest = self.values & last_bits
        top = xp.astype(self.values ^ rest, wide)
        return high, xp.astype((top - xp.astype(high, wide)) + xp.astype(rest, wide), dtype)


class Data(NamedTuple):
    #: Groups of columns, each with its own batch shape.
    x: tuple[Operand, ...]
    #: None where only the design matters.
    y: Operand | None
    weights: Operand | None = None

    @property
    def ndim(self) -> int:
        return self.x[0].values.ndim - 2

    @property
    def n(self) -> int:
        return self.x[0].values.shape[-2]

    @property
    def p(self) -> int:
        return sum(operand.values.shape[-1] for operand in self.x)

    @property
    def operands(self) -> list[Operand]:
        x, y, weights = self
        return [*x, *filter(None, (y, weights))]

    @property
    def batch(self) -> Shape:
        return batch_of(self.operands)


def batch_of(operands: Iterable[Operand | None]) -> Shape:
    """The broadcast batch shape. A low part has that of its values, but gaps may have another."""
    shapes = []
    for values, _, missing in filter(None, operands):
        shapes.append(values.shape[:-2])
        if missing is not None:
            shapes.append(missing.shape[:-2])
    return joint_shape(*shapes)


class Model(NamedTuple):
    """The options that a fit is compiled for."""

    intercept: bool
    omit: bool
    dtype: DType
    #: For each column of x, whether its values are exact or have been rounded to `dtype`.
    exact: tuple[bool, ...]
    #: Where y's rows lie in memory, from the end.
    axis: int = -1
    #: A fit with fewer retained rows has no answer.
    min_obs: int = 1
    #: "relative", "frequency" or "absolute".
    weight_type: str = "relative"
    #: Whether X spans a constant, which then stands for the intercept.
    given: bool = False

    @property
    def k(self) -> int:
        return len(self.exact) + self.intercept


def has_gaps(model: Model, data: Data) -> bool:
    """Whether the data's own values may remove rows."""
    return model.omit or any(operand.missing is not None for operand in data.operands)


def design_batch(model: Model, data: Data) -> Shape:
    """The batch shape of the designs. Gaps in y give each response its own."""
    if model.omit or (data.y is not None and data.y.missing is not None):
        return data.batch
    return batch_of((*data.x, data.weights))


class Origins(NamedTuple):
    """What is subtracted from X (..., p) and from y. Without an intercept, nothing is."""

    x: Array | None = None
    y: Array | None = None


class Scales(NamedTuple):
    """Powers of two that the weighted columns of A (..., k), and y, are divided by."""

    x: Array
    y: Array


class Ranges(NamedTuple):
    """For each column, the largest over the retained rows of three things."""

    value: Array
    negated: Array
    #: The magnitude times the root of the weight.
    weighted: Array


class Counts(NamedTuple):
    nobs: Array
    #: The sum of the logarithms of the weights, and how many are invalid. None without weights.
    log_weights: Array | None = None
    negative_weights: Array | None = None
    #: Empty, and not None, if the weights are absolute. JAX compiles for that difference.
    absolute: tuple[()] | None = None


class Sums(NamedTuple):
    """The weighted cross-products of A = [1, X - origin] and y - origin."""

    origins: Origins
    xx: Number
    xy: Number
    yy: Number
    counts: Counts
    #: Only sums in doubled precision are scaled.
    scales: Scales | None = None

    @classmethod
    def of(
        cls, origins: Origins, gram: Number, counts: Counts, scales: Scales | None = None
    ) -> "Sums":
        """From the cross-products of [A, y]."""
        xx, xy, yy = gram[..., :-1, :-1], gram[..., :-1, -1], gram[..., -1, -1]
        return cls(origins, xx, xy, yy, counts, scales)
