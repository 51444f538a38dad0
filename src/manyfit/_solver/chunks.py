"""How windows are put together from chunks of time.

Time is cut into chunks. The windows that end in one chunk consist of a suffix of some earlier
rows (the head), whole chunks that they all share (the core), and a prefix of the chunk itself
(the tail). Sums over these only ever add, so a row affects only the windows that hold it. A short
window is as long as a chunk and has no core. A long window's core is a merged factor.
"""

from typing import Any, NamedTuple

from manyfit._backends import Backend
from manyfit._solver.data import Data, Model
from manyfit._solver.merge import (
    Factor,
    factor_of,
    merge,
)
from manyfit._solver.moments import origins_at
from manyfit._solver.piece import Origins, Piece
from manyfit._tree import Array, Tree, tree_map

LONGEST_CHUNK = 256
CORE_CHUNK = 128
# As a share of the heaviest weight near it.
LIGHTEST_ORIGIN = 2.0**-10


class Chunks(NamedTuple):
    size: int
    #: The number of chunks in a core.
    core: int
    #: The number of a window's rows outside its core.
    rest: int

    @classmethod
    def of(cls, window: int) -> "Chunks":
        size = window if window <= LONGEST_CHUNK else CORE_CHUNK
        return cls(size, window // size - 1, size + window % size)


def _rows_at(be: Backend, data: Data, places: Array, present: Array | None = None) -> Data:
    """The rows at `places` (chunks, length), as a batch with one more axis."""
    xp = be.xp
    inside = (places >= 0) & (places < data.n)
    flat = xp.reshape(xp.where(inside, places, 0), (-1,))

    def take(array: Array) -> Array:
        return xp.reshape(
            be.take(array, flat, -2), (*array.shape[:-2], *places.shape, array.shape[-1])
        )

    absent = ~inside if present is None else ~(inside & present)
    return without(tree_map(take, data), xp.reshape(absent, (*[1] * data.ndim, *places.shape, 1)))


def without(data: Data, absent: Array) -> Data:
    assert data.y is not None
    missing = absent if data.y.missing is None else data.y.missing | absent
    return data._replace(y=data.y._replace(missing=missing))


def chunk_rows(be: Backend, chunks: Chunks, data: Data, starts: Array) -> Data:
    """The head and tail of the chunks that begin at `starts`, with an empty row between."""
    offsets = be.arange(chunks.rest + chunks.size) - chunks.rest
    places = be.xp.where(offsets < 0, offsets + 1 - chunks.core * chunks.size, offsets)
    return _rows_at(be, data, starts[:, None] + places, offsets != -1)


def window_sums(be: Backend, chunks: Chunks, values: Array) -> Array:
    """Sums (..., size) over the head and tail of each window."""
    heads = be.running_sum(values[..., : chunks.rest], reverse=True)
    return be.running_sum(values[..., chunks.rest :]) + heads[..., : chunks.size]


def tail_origins(be: Backend, chunks: Chunks, piece: Piece) -> Origins:
    """The row that most windows hold: the tail's first, or else the head's last."""
    xp, usable, places = be.xp, piece.keep, be.arange(piece.n)
    if piece.weights is not None:
        # A row with next to no weight may be anywhere.
        heaviest = xp.max(be.constant(piece.weights), axis=-1, keepdims=True)
        usable = usable & ~(piece.weights < heaviest * LIGHTEST_ORIGIN)
    merit = xp.where(places < chunks.rest, places + 1, 2 * piece.n - places)
    return origins_at(piece, xp.argmax(xp.where(usable, merit, 0), axis=-1, keepdims=True))


def core_factors(be: Backend, model: Model, chunks: Chunks, data: Data) -> Factor:
    """For each chunk and one more, the factor of the `chunks.core` chunks before it."""
    xp, ndim, count = be.xp, data.ndim, -(-data.n // chunks.size) + 1

    def factors(data: Data, numbers: Array) -> Factor:
        places = xp.reshape(numbers - 1, (-1, 1)) * chunks.size + be.arange(chunks.size)
        return factor_of(Piece(be, model, _rows_at(be, drop_time_axis(data), places)))

    numbers = be.arange(count)
    trees = (with_time_axis(data), xp.reshape(numbers, (*[1] * ndim, count)))
    loads = [((*data.batch, count), 2 * chunks.size * (model.k + 1))]
    span = be.map_blocks(factors, trees, loads, model.dtype)

    def delayed(factor: Factor, by: Any) -> Factor:
        # Nothing comes before the first chunk, so its factor is the empty one.
        return tree_map(lambda a: be.take(a, xp.maximum(numbers - by, 0), ndim), factor)

    def merged(first: Factor, second: Factor) -> Factor:
        loads = [((*data.batch, count), 6 * (model.k + 1) ** 2)]
        return be.map_blocks(lambda *pair: merge(be, *pair), (first, second), loads, model.dtype)

    def double(bit: Any, state: tuple[Factor, Factor]) -> tuple[Factor, Factor]:
        """`span` covers 2**bit chunks, and `core` as many as the lower bits of its length."""
        span, core = state
        unset = 1 - (chunks.core >> bit) % 2
        core = merged(delayed(span, chunks.core % (1 << bit) + unset * count), core)
        return merged(delayed(span, 1 << bit), span), core

    return be.loop(chunks.core.bit_length(), double, (span, delayed(span, count)))[1]


def with_time_axis(tree: Tree, core_ndim: int = 2) -> Tree:
    """A last batch axis of size 1, which keeps blocks of time from cutting the rows."""
    return tree_map(lambda array: array[(..., None, *[slice(None)] * core_ndim)], tree)


def drop_time_axis(data: Data) -> Data:
    return tree_map(lambda array: array[..., 0, :, :], data)
