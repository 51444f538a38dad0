"""All the rows of some fits, visited in pieces of bounded size."""

import math
from collections.abc import Callable
from typing import Any, Protocol

from manyfit._backends import Backend
from manyfit._backends.arrays import Index
from manyfit._backends.base import Combine
from manyfit._backends.blocks import Load
from manyfit._backends.products import LONGEST_SUM
from manyfit._solver.data import Data, Model
from manyfit._solver.piece import Piece
from manyfit._tree import Shape, Tree, tree_map

# Pieces have at least this many rows, so that the products in them run at full speed.
SHORTEST_PIECE = 1024


class Rows(Protocol):
    @property
    def two_part(self) -> bool:
        """Whether any values have a low part."""

    def reduce(self, function: Callable[[Piece], Tree], combine: Combine = "sum") -> Tree:
        """The sum or maximum of a function's per-fit results over all pieces."""


def reduce_windows(
    be: Backend, part: Callable[[Any, int], Tree], n: int, length: int, combine: Combine
) -> Tree:
    """Combine `part(start, size)` over windows of `length` that cover `n` rows."""
    if length == n:
        return part(0, n)
    total = be.reduce(lambda i: part(i * length, length), n // length, combine)
    rest = n % length
    return be.merge(combine, total, part(n - rest, rest)) if rest else total


def piece_length(n: int, most: float) -> int:
    """A length near `most`, and if possible one that leaves no ragged piece to compile."""
    if most == math.inf or n <= 2 * most:
        return n
    count = math.ceil(n / most)
    return n // next((c for c in range(count, 2 * count) if n % c == 0), count)


def dense_piece_length(be: Backend, model: Model, data: Data, batch: Shape) -> int:
    if be.is_unbounded or data.n <= 2 * SHORTEST_PIECE:
        return data.n
    budget, fits = be.budget(model.dtype), math.prod(batch)
    # Many fits at a time keep loops long whichever axis is contiguous.
    most = max(SHORTEST_PIECE, budget / ((model.k + 1) * min(max(fits, 1), 64)))
    if be.sums_in_sequence and (fits > 1 or model.dtype == be.float32):
        # A single fit's sums are contiguous, and are added in several lanes.
        most = min(most, LONGEST_SUM * (0.5 if fits > 1 else 4))
    return piece_length(data.n, most)


def row_loads(data: Data, rows: int) -> list[Load]:
    """What `rows` rows of each operand take."""
    return [(op.values.shape[:-2], rows * op.values.shape[-1]) for op in data.operands]


class DenseRows:
    """The rows of a dense batch, or of its fits at `index`."""

    def __init__(
        self,
        be: Backend,
        model: Model,
        data: Data,
        length: int,
        index: Index = None,
        clean: bool = False,
    ) -> None:
        self._be, self._model, self._data = be, model, data
        self._length, self._index, self._clean = length, index, clean
        self._only = self._piece(data) if length == data.n else None

    @property
    def two_part(self) -> bool:
        return self._data.has_low_parts(self._be, self._model.dtype)

    def _piece(self, data: Data) -> Piece:
        if self._index is not None or self._model.axis != -1:
            data = tree_map(lambda array: self._be.gather(array, self._index), data)
        return Piece(self._be, self._model, data, self._clean)

    def _window(self, start: Any, size: int) -> Piece:
        return self._piece(tree_map(lambda a: self._be.window(a, start, size, -2), self._data))

    def middle(self) -> Piece:
        return self._only or self._window((self._data.n - self._length) // 2, self._length)

    def reduce(self, function: Callable[[Piece], Tree], combine: Combine = "sum") -> Tree:
        if self._only:
            return function(self._only)
        return reduce_windows(
            self._be, lambda *cut: function(self._window(*cut)), self._data.n, self._length, combine
        )
