"""How a batch is cut into blocks."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

from manyfit._tree import Array, Shape

# The batch shape of some working array, and its number of elements per batch index.
Load: TypeAlias = tuple[Shape, float]


def footprint(loads: Sequence[Load], block: Shape | None = None) -> float:
    """The number of elements that the loads take for one block, or for the whole batch."""
    return sum(size * math.prod(map(min, shape, block or shape)) for shape, size in loads)


def block_shape(batch: Shape, loads: Sequence[Load], budget: float) -> Shape:
    """Halve batch axes until a block's loads come to at most `budget` elements.

    The axis that saves most goes first, so all pairs are cut into square tiles. An axis along
    which something is shared keeps two entries, so that a result of size 1 there is known to be
    shared too.
    """
    block = batch
    while footprint(loads, block) > budget:
        halved = [
            (*block[:axis], (size + 1) // 2, *block[axis + 1 :])
            for axis, size in enumerate(block)
            if size > (2 if any(shape[axis] == 1 for shape, _ in loads) else 1)
        ]
        if not halved:
            break
        least = min(footprint(loads, shape) for shape in halved)
        # What is shared may exceed the budget alone. Smaller blocks would only repeat its work.
        if least > 0.9 * footprint(loads, block):
            break
        # Among near equals the outermost axis wins, which keeps blocks contiguous.
        block = next(shape for shape in halved if footprint(loads, shape) <= 1.35 * least)
    return block


def cuts_of(batch: Shape, block: Shape, shortest: int = 1) -> list[tuple[slice, ...]]:
    """The slices of each block. A last one below `shortest` overlaps the one before."""
    spans = (
        [slice(min(at, n - min(size, shortest)), min(at + size, n)) for at in range(0, n, size)]
        for n, size in zip(batch, block, strict=True)
    )
    return list(itertools.product(*spans))


def assembled_shape(part: Shape, block: Shape, batch: Shape) -> Shape:
    """The shape of a whole result, from that of one block's."""
    spans = zip(part, block, batch, strict=False)
    return (*(whole if size == cut else 1 for size, cut, whole in spans), *part[len(batch) :])


def shared_key(shape: Shape, index: tuple[Array, ...]) -> tuple[Array | int, ...] | None:
    """`index` for an array with axes of size 1, or None if it has no other batch axes."""
    lead = shape[: len(index)]
    if lead.count(1) == len(lead):
        return None
    return tuple(0 if size == 1 else at for size, at in zip(lead, index, strict=True))
