"""JAX: operands whose rows do not lie last in memory.

XLA would transpose all of such an operand before a loop over its blocks. So loops get it as it is
stored, and transpose only what they cut out.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from manyfit._tree import Array, DType, Shape


@dataclasses.dataclass(frozen=True)
class Stored:
    """An operand (..., n, 1), whose rows are on `axis` of `array`."""

    array: Array
    axis: int

    def view(self, part: Array) -> Array:
        return jnp.moveaxis(part, self.axis, -2)

    def in_stored_order(self, per_axis: Sequence[Any]) -> tuple[Any, ...]:
        items = list(per_axis)
        items.insert(self.axis, items.pop(-2))
        return tuple(items)

    @property
    def shape(self) -> Shape:
        sizes = self.array.shape
        return (*sizes[: self.axis], *sizes[self.axis + 1 : -1], sizes[self.axis], 1)

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    def __getitem__(self, key: tuple[Any, ...]) -> Array:
        """The fits at an index of the batch."""
        places = [at if isinstance(at, int) else at[:, None] for at in key]
        return self.array[self.in_stored_order([*places, jnp.arange(self.shape[-2]), 0])][..., None]


def cut(values: Array, starts: Sequence[Any], sizes: Shape) -> Array:
    if isinstance(values, Stored):
        order = values.in_stored_order
        return values.view(cut(values.array, order(starts), order(sizes)))
    return lax.dynamic_slice(values, starts, sizes, allow_negative_indices=False)
