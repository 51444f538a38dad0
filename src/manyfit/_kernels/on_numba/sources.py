"""Where the data lies in memory, and whether a kernel can read it there."""

import numpy as np

from manyfit._data import Data, Index, Model, Operand, Origins
from manyfit._linalg import precision
from manyfit._tree import Array, DType, Shape


def stored_type(array: Array) -> DType:
    return np.dtype(np.uint8) if array.dtype == bool else array.dtype


def is_readable(model: Model, data: Data, index: Index = None) -> bool:
    """Whether all values have a type that the processor has, and convert without rounding.

    Kernels count rows, and not frequencies.
    """

    def converts(operand: Operand) -> bool:
        values, dtype = operand.values, operand.values.dtype
        if operand.low is not None or not dtype.isnative or dtype.char in "eg":
            return False
        if not operand.is_exact(np, model.dtype) or not values.size:
            return True
        if index is not None:
            values = values[
                tuple(at if n > 1 else 0 for at, n in zip(index, values.shape, strict=False))
            ]
        return max(-int(values.min()), int(values.max())) <= 2 ** precision(np, model.dtype).bits

    return model.weight_type != "frequency" and all(map(converts, data.operands))


def addresses(array: Array, batch: Shape, index: Index = None) -> Array:
    """Of the first value of each fit, or of those at `index`, in one row."""
    found = np.array(array.__array_interface__["data"][:1])
    for axis, size in enumerate(batch):
        stride = array.strides[axis] if array.shape[axis] > 1 else 0
        if index:
            found = found + index[axis] * stride
        elif len(found) == 1 and stride:
            found = np.arange(found[0], found[0] + size * stride, stride)
        else:
            found = (found[:, None] + np.arange(size) * stride).ravel()
    return found


def arrays_of(data: Data) -> list[Array]:
    """X, y, the weights and then all masks."""
    masks = [operand.missing for operand in data.operands if operand.missing is not None]
    return [operand.values for operand in data.operands] + masks


def residual_inputs(origins: Origins, b: Array, unit: Array) -> list[Array]:
    """The origins of X and y, the slopes, the level at the origin, and the unit, each (..., c)."""
    if origins.y is None:
        nothing = np.zeros_like(b[..., :1])
        return [np.zeros_like(b), nothing, b, nothing, unit[..., None]]
    return [origins.x, origins.y[..., None], b[..., 1:], b[..., :1], unit[..., None]]
