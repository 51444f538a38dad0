"""What the solver is given. All arrays have the same number of batch axes."""

from collections.abc import Iterable
from typing import NamedTuple

from manyfit._backends import Backend
from manyfit._tree import Array, DType, Shape, joint_shape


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

    def is_exact(self, be: Backend, dtype: DType) -> bool:
        """Whether the values have more precision than `dtype` can hold."""
        return self.low is not None or self._wide_bits(be, dtype) > 0

    def _wide_bits(self, be: Backend, dtype: DType) -> int:
        if self.values.dtype == dtype or not be.xp.isdtype(self.values.dtype, "integral"):
            return 0
        bits = be.xp.iinfo(self.values.dtype).bits
        return bits if bits >= be.xp.finfo(dtype).bits else 0

    def parts(self, be: Backend, dtype: DType) -> tuple[Array, Array | None]:
        """The values in `dtype`, and what that conversion lost."""
        if self.values.dtype == dtype:
            return self.values, self.low
        high = be.cast(self.values, dtype)
        bits = self._wide_bits(be, dtype)
        if not bits:
            return high, self.low
        # Without its last bits, an integer is exact in a float of its own width.
        wide, last_bits = (be.xp.float64, 2047) if bits == 64 else (be.xp.float32, 255)
        rest = self.values & last_bits
        top = be.cast(self.values - rest, wide)
        return high, be.cast((top - be.cast(high, wide)) + be.cast(rest, wide), dtype)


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

    def has_low_parts(self, be: Backend, dtype: DType) -> bool:
        return any(op.is_exact(be, dtype) for op in (*self.x, self.y) if op is not None)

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
    """The options that a kernel is compiled for."""

    intercept: bool
    omit: bool
    dtype: DType
    #: For each column of x, whether its values are exact or have been rounded to `dtype`.
    exact: tuple[bool, ...]
    #: Where y's rows lie in memory, from the end.
    axis: int = -1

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
