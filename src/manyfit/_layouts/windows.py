"""One fit per window of rows, at a cost that does not depend on the window's length.

Time is cut into chunks. The windows that end in one chunk consist of a suffix of some earlier
rows (the head), whole chunks that they all share (the core), and a prefix of the chunk itself
(the tail). Sums over these only ever add, so a row affects only the windows that hold it. A short
window is as long as a chunk and has no core.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Counts, Data, Index, Model, Origins, Sums
from manyfit._kernels import primitive
from manyfit._layouts.dense import Dense
from manyfit._layouts.merge import Partial, joint_origin, merge
from manyfit._layouts.products import origins_at
from manyfit._layouts.rows import Rows
from manyfit._linalg import doubled
from manyfit._tree import Array, Tree, tree_map

LONGEST_CHUNK = 256
CORE_CHUNK = 128


class Chunks(NamedTuple):
    size: int
    #: The number of chunks in a core.
    core: int
    #: The number of a window's rows outside its core.
    rest: int
    #: A row with next to no weight may be anywhere. An origin has this share of the heaviest.
    lightest_origin: float = 2.0**-10

    @classmethod
    def of(cls, window: int) -> "Chunks":
        size = window if window <= LONGEST_CHUNK else CORE_CHUNK
        return cls(size, window // size - 1, size + window % size)

    def places(self, backend: Backend, starts: Array) -> Array:
        """The head and tail of the chunks that begin at `starts`, with no row (-1) between."""
        xp, offsets = backend.xp, la.arange(backend, self.rest + self.size) - self.rest
        places = starts[:, None] + xp.where(
            offsets < 0, offsets + 1 - self.core * self.size, offsets
        )
        return xp.where(offsets == -1, -1, places)

    def window_sums(self, backend: Backend, values: Array) -> Array:
        """Sums (..., size) over the head and tail of each window."""
        heads = running_sum(backend, values[..., : self.rest], True)
        return running_sum(backend, values[..., self.rest :], False) + heads[..., : self.size]

    def origins(self, rows: Rows) -> Origins:
        """The row that most windows hold: the tail's first, or else the head's last."""
        backend, usable, places = rows.backend, rows.keep, la.arange(rows.backend, rows.n)
        xp = backend.xp
        if rows.weights is not None:
            heaviest = xp.max(backend.stop_gradient(rows.weights), axis=-1, keepdims=True)
            usable = usable & ~(rows.weights < heaviest * self.lightest_origin)
        merit = xp.where(places < self.rest, places + 1, 2 * rows.n - places)
        return origins_at(rows, xp.argmax(xp.where(usable, merit, 0), axis=-1, keepdims=True))


@primitive
def running_sum(backend: Backend, values: Array, reverse: bool) -> Array:
    xp = backend.xp
    if reverse:
        return xp.flip(xp.cumulative_sum(xp.flip(values, axis=-1), axis=-1), axis=-1)
    return xp.cumulative_sum(values, axis=-1)


def rows_at(backend: Backend, data: Data, places: Array) -> Data:
    """The rows at `places` (chunks, length), as a batch with one more axis. Others are gaps."""
    xp, inside = backend.xp, (places >= 0) & (places < data.n)
    flat = xp.reshape(xp.where(inside, places, 0), (-1,))

    def take(array: Array) -> Array:
        shape = (*array.shape[:-2], *places.shape, array.shape[-1])
        return xp.reshape(backend.take(array, flat, -2), shape)

    return _without(tree_map(take, data), xp.reshape(~inside, (*[1] * data.ndim, *places.shape, 1)))


def _without(data: Data, absent: Array) -> Data:
    assert data.y is not None
    missing = absent if data.y.missing is None else data.y.missing | absent
    return data._replace(y=data.y._replace(missing=missing))


@primitive
def window_products(
    backend: Backend, model: Model, data: Data, chunks: Chunks, starts: Array
) -> tuple[Origins, Array, Counts]:
    """Each chunk's origins (..., chunks), and the sums (..., chunks, size) of heads and tails."""
    rows = Rows(backend, model, rows_at(backend, data, chunks.places(backend, starts)))
    origins = chunks.origins(rows)
    counted = [la.cast(values, model.dtype) for values in rows.counted() if values is not None]
    terms = la.stack([*la.pair_products(rows.whitened(rows.xy(origins))), *counted])
    sums = backend.xp.moveaxis(chunks.window_sums(backend, terms), -2, 0)
    nobs, *more = (sums[i, ...] for i in range(-len(counted), 0))
    logs, negative = (more[0], la.cast(more[1], backend.default_int)) if more else (None, None)
    counts = Counts(la.cast(nobs, backend.default_int), logs, negative)
    return origins, la.symmetric(sums, model.k + 1), counts


def _insert_axis(tree: Tree, ndim: int) -> Tree:
    """A batch axis of size 1 after `ndim` others, which keeps blocks of time from cutting it."""
    return tree_map(lambda array: array[(*[slice(None)] * ndim, None, ...)], tree)


def _drop_axis(tree: Tree, ndim: int) -> Tree:
    return tree_map(lambda array: array[(*[slice(None)] * ndim, 0, ...)], tree)


class Windows:
    """The fits have the batch axes of `data`, and then one for the end of the window."""

    def __init__(
        self, backend: Backend, model: Model, data: Data, length: int, before: Partial | None = None
    ) -> None:
        """`before` stands for earlier rows that all windows hold."""
        self.backend, self.model, self.data = backend, model._replace(axis=-1), data
        self._length, self._chunks = length, Chunks.of(length)
        self._cores = self._merged_cores() if self._chunks.core else None
        if before is not None:
            batch = (*data.batch, -(-data.n // self._chunks.size) + 1)
            before = _insert_axis(before, data.ndim)
            before = tree_map(lambda a: la.broadcast(a, (*batch, *a.shape[len(batch) :])), before)
            self._cores = before if self._cores is None else merge(backend, self._cores, before)
        #: The elements that one fit's rows and algebra take.
        self.size = (model.k + 1) * (self._chunks.rest + 4 * model.k)

    def _partial(self, rows: Data) -> Partial:
        return Partial.of(Dense(self.backend, self.model, rows, rows.n).doubled_sums(None))

    def _merged_cores(self) -> Partial:
        """For each chunk and one more, the sums of the `core` chunks before it."""
        backend, model, data, (size, core, *_) = self.backend, self.model, self.data, self._chunks
        xp, ndim, count = backend.xp, data.ndim, -(-data.n // size) + 1
        numbers, batch = la.arange(backend, count), (*data.batch, count)

        def of_chunks(data: Data, numbers: Array) -> Partial:
            places = xp.reshape(numbers - 1, (-1, 1)) * size + la.arange(backend, size)
            return self._partial(rows_at(backend, _drop_axis(data, ndim), places))

        trees = (_insert_axis(data, ndim), xp.reshape(numbers, (*[1] * ndim, count)))
        span = backend.map_blocks(
            of_chunks, trees, [(batch, 4 * size * (model.k + 1))], model.dtype
        )

        def delayed(sums: Partial, by: Any) -> Partial:
            # Nothing comes before the first chunk, so its sums are the empty ones.
            return tree_map(lambda a: backend.take(a, xp.maximum(numbers - by, 0), ndim), sums)

        def merged(*pair: Partial) -> Partial:
            loads = [(batch, 8 * (model.k + 1) ** 2)]
            return backend.map_blocks(lambda *two: merge(backend, *two), pair, loads, model.dtype)

        def double(bit: Any, state: tuple[Partial, Partial]) -> tuple[Partial, Partial]:
            """`span` covers 2**bit chunks, and `done` as many as the lower bits of `core`."""
            (span, done), unset = state, 1 - (core >> bit) % 2
            done = merged(delayed(span, core % (1 << bit) + unset * count), done)
            return merged(delayed(span, 1 << bit), span), done

        return backend.loop(core.bit_length(), double, (span, delayed(span, count)))[1]

    def _sums(self, data: Data, cores: Partial | None, times: Array) -> Sums:
        """Of the windows that end at consecutive `times`."""
        backend, chunks, ndim, wanted = self.backend, self._chunks, data.ndim, times.shape[0]
        # Chunks may begin anywhere, unless they have to line up with the cores.
        start = times[:1] if cores is None else times[:1] - times[:1] % chunks.size
        xp, count = backend.xp, -(-wanted // chunks.size) + (cores is not None)
        starts = start + chunks.size * la.arange(backend, count)
        origins, gram, counts = window_products(backend, self.model, data, chunks, starts)
        if cores is not None:
            numbers = xp.minimum(starts // chunks.size, cores.scale.shape[-2] - 1)
            core = tree_map(lambda array: backend.take(array, numbers, ndim), cores)
            origin = tree_map(lambda a: la.cast(a, core.scale.dtype), joint_origin(origins))
            moved = doubled.rounded(core.about(origin, 1.0))
            # NaN has to mean that the data holds one. A pair also overflows to NaN.
            moved = xp.where(
                xp.isnan(moved) & ~xp.isnan(doubled.rounded(core.gram)), math.inf, moved
            )
            gram = gram + la.cast(moved, gram.dtype)[..., None, :, :]
            counts = tree_map(xp.add, counts, _insert_axis(core.counts, ndim + 1))

        def along_time(array: Array) -> Array:
            lead, core = array.shape[:ndim], array.shape[ndim + 2 :]
            array = la.broadcast(array, (*lead, count, chunks.size, *core))
            array = xp.reshape(array, (*lead, count * chunks.size, *core))
            return backend.slice(array, 0 if cores is None else (times - start)[0], wanted, ndim)

        return Sums.of(*tree_map(along_time, (_insert_axis(origins, ndim + 1), gram, counts)))

    def map_sums(self, solve: Callable[..., Tree], penalty: None) -> Tree:
        """`solve(sums, None)` over blocks of the windows."""
        backend, model, data, ndim = self.backend, self.model, self.data, self.data.ndim

        def of_block(uncut: tuple[Data, Partial | None], times: Array) -> Tree:
            return solve(
                self._sums(*_drop_axis(uncut, ndim), backend.xp.reshape(times, (-1,))), None
            )

        times = backend.xp.reshape(la.arange(backend, data.n), (*[1] * ndim, data.n))
        size = min(2 * (model.k + 1) ** 2, backend.budget(model.dtype) / 1024)
        trees = (_insert_axis((data, self._cores), ndim), times)
        return backend.map_blocks(of_block, trees, [((*data.batch, data.n), size)], model.dtype)

    def doubled_sums(self, index: Index) -> Sums:
        """Each window's head and tail are summed on their own, about its own origin."""
        assert index is not None
        backend, xp, chunks, (*series, ends) = self.backend, self.backend.xp, self._chunks, index
        places = (ends - (self._length - 1))[:, None] + la.arange(backend, chunks.rest)
        core_start = (ends // chunks.size - chunks.core)[:, None] * chunks.size
        places = xp.where(places >= core_start, places + chunks.core * chunks.size, places)
        at = (*(which[:, None] for which in series), xp.maximum(places, 0))

        def gather(array: Array) -> Array:
            return xp.broadcast_to(backend.gather(array, at), (*places.shape, array.shape[-1]))

        own = self._partial(_without(tree_map(gather, self.data), (places < 0)[..., None]))
        if self._cores is None:
            return own.sums()
        core = tree_map(lambda a: backend.gather(a, (*series, ends // chunks.size)), self._cores)
        return merge(backend, own, core).sums()
