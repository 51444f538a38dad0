"""One fit per window of rows, at a cost that does not depend on the window's length.

Time is cut into chunks. The windows that end in one chunk consist of a suffix of some earlier
rows (the head), whole chunks that they all share (the core), and a prefix of the chunk itself
(the tail). Sums over these only ever add, so a row affects only the windows that hold it. A short
window is as long as a chunk and has no core. A long window's core is a merged factor.
"""

from typing import Any, NamedTuple

from manyfit._backends import Backend
from manyfit._backends.arrays import Index
from manyfit._solver.data import Data, Model
from manyfit._solver.derivative import BasisMoments, moments_in_basis, row_changes, solution_tangent
from manyfit._solver.factor import pair_products, symmetric
from manyfit._solver.fast import fast_pass
from manyfit._solver.handover import finish, is_finished
from manyfit._solver.merge import (
    Factor,
    as_rows,
    columns_about,
    factor_of,
    merge,
    origin_difference,
)
from manyfit._solver.piece import Counts, Moments, Origins, Piece
from manyfit._solver.rows import DenseRows
from manyfit._solver.solution import Solution
from manyfit._status import TOO_FEW_ROWS
from manyfit._tree import Array, Tree, tree_map

LONGEST_CHUNK = 256
CORE_CHUNK = 128


class Windowing(NamedTuple):
    model: Model
    #: At most the number of rows.
    length: int
    min_obs: int
    #: The fits before this one have no answer.
    first: int


class _Chunks(NamedTuple):
    size: int
    #: The number of chunks in a core.
    core: int
    #: The number of a window's rows outside its core.
    rest: int

    @classmethod
    def of(cls, window: int) -> "_Chunks":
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
    return _without(tree_map(take, data), xp.reshape(absent, (*[1] * data.ndim, *places.shape, 1)))


def _without(data: Data, absent: Array) -> Data:
    assert data.y is not None
    missing = absent if data.y.missing is None else data.y.missing | absent
    return data._replace(y=data.y._replace(missing=missing))


def _chunk_rows(be: Backend, chunks: _Chunks, data: Data, starts: Array) -> Data:
    """The head and tail of the chunks that begin at `starts`, with an empty row between."""
    offsets = be.arange(chunks.rest + chunks.size) - chunks.rest
    places = be.xp.where(offsets < 0, offsets + 1 - chunks.core * chunks.size, offsets)
    return _rows_at(be, data, starts[:, None] + places, offsets != -1)


def _window_sums(be: Backend, chunks: _Chunks, values: Array) -> Array:
    """Sums (..., size) over the head and tail of each window."""
    heads = be.running_sum(values[..., : chunks.rest], reverse=True)
    return be.running_sum(values[..., chunks.rest :]) + heads[..., : chunks.size]


def _tail_origins(be: Backend, chunks: _Chunks, piece: Piece) -> Origins:
    """The tail's first retained row, which is in every window that has any row of the tail."""
    assert piece.keep is not None
    first = be.xp.argmax(be.sortable(piece.keep[..., chunks.rest :]), axis=-1, keepdims=True)
    return piece.origins_at(first + chunks.rest)


def _cores(be: Backend, model: Model, chunks: _Chunks, data: Data) -> Factor:
    """For each chunk and one more, the factor of the `chunks.core` chunks before it."""
    xp, ndim, count = be.xp, data.ndim, -(-data.n // chunks.size) + 1

    def factors(data: Data, numbers: Array) -> Factor:
        places = xp.reshape(numbers - 1, (-1, 1)) * chunks.size + be.arange(chunks.size)
        return factor_of(Piece(be, model, _rows_at(be, _drop_time_axis(data), places)))

    numbers = be.arange(count)
    trees = (_with_time_axis(data), xp.reshape(numbers, (*[1] * ndim, count)))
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


def _with_time_axis(tree: Tree, core_ndim: int = 2) -> Tree:
    """A last batch axis of size 1, which keeps blocks of time from cutting the rows."""
    return tree_map(lambda array: array[(..., None, *[slice(None)] * core_ndim)], tree)


def _drop_time_axis(data: Data) -> Data:
    return tree_map(lambda array: array[..., 0, :, :], data)


def _fast_block(
    be: Backend, windowing: Windowing, data: Data, cores: Factor | None, times: Array
) -> Solution:
    """The fits whose windows end at consecutive `times`."""
    xp, model, chunks = be.xp, windowing.model, _Chunks.of(windowing.length)
    data, times = _drop_time_axis(data), xp.reshape(times, (-1,))
    ndim, wanted = data.ndim, times.shape[0]
    # Chunks may begin anywhere, unless they have to line up with the cores.
    start = times[:1] if cores is None else times[:1] - times[:1] % chunks.size
    count = -(-wanted // chunks.size) + (cores is not None)
    starts = start + chunks.size * be.arange(count)
    piece = Piece(be, model, _chunk_rows(be, chunks, data, starts))
    origins = _tail_origins(be, chunks, piece)

    columns = piece.whitened(piece.xy(origins))
    tallies = [piece.keep, piece.log_weights(), piece.negative_weights()]
    terms = [*pair_products(columns), *(be.cast(t, model.dtype) for t in tallies if t is not None)]
    sums = xp.moveaxis(_window_sums(be, chunks, be.stack([(t, None) for t in terms], False)), -2, 0)
    gram = symmetric(be, sums, model.k + 1)
    counts = Counts(be.cast(sums[-1, ...], be.default_int))
    if piece.weights is not None:
        nobs, negative = (be.cast(sums[i, ...], be.default_int) for i in (-3, -1))
        counts = Counts(nobs, sums[-2, ...], negative)
    if cores is not None:
        numbers = xp.minimum(starts // chunks.size, cores.counts.nobs.shape[-1] - 1)
        at = (*[slice(None)] * ndim, 0, ...)
        core = tree_map(lambda array: be.take(array[at], numbers, ndim), cores)
        shared = columns_about(be, core, origins)
        gram = gram + be.cross(shared, shared)[..., None, :, :]
        counts = be.merge("sum", counts, _with_time_axis(core.counts, 0))

    origins = Origins(_with_time_axis(origins.x, 1), _with_time_axis(origins.y, 0))
    solution = fast_pass(be, model, Moments.from_gram(gram), origins, counts)

    def along_time(array: Array) -> Array:
        shape = (*array.shape[:ndim], count * chunks.size, *array.shape[ndim + 2 :])
        if cores is not None:
            return be.take(xp.reshape(array, shape), times - start, ndim)
        return xp.reshape(array, shape)[(*[slice(None)] * ndim, slice(wanted), ...)]

    solution = tree_map(along_time, solution)
    short = (solution.tally.nobs < windowing.min_obs) | (times < windowing.first)
    status = solution.response.status | be.flag(short, TOO_FEW_ROWS)
    return solution._replace(response=solution.response._replace(status=status))


def _window_rows(
    be: Backend, windowing: Windowing, data: Data, cores: Factor | None, index: Index
) -> DenseRows:
    """Some windows as a dense batch, with a few rows standing for each core."""
    assert index is not None
    xp, model, chunks = be.xp, windowing.model, _Chunks.of(windowing.length)
    *series, ends = index
    places = (ends - (windowing.length - 1))[:, None] + be.arange(chunks.rest)
    core_start = (ends // chunks.size - chunks.core)[:, None] * chunks.size
    places = xp.where(places >= core_start, places + chunks.core * chunks.size, places)
    at = (*(which[:, None] for which in series), xp.maximum(places, 0))

    def gather(array: Array) -> Array:
        return xp.broadcast_to(be.gather(array, at), (*places.shape, array.shape[-1]))

    rows = _without(tree_map(gather, data), (places < 0)[..., None])
    if cores is None:
        return DenseRows(be, model, rows, rows.n)
    core = as_rows(be, tree_map(lambda a: be.gather(a, (*series, ends // chunks.size)), cores))
    rows = tree_map(lambda *both: xp.concat(both, axis=-2), Piece(be, model, rows).plain(), core)
    return DenseRows(be, model._replace(omit=False), rows, rows.n)


def solve_windows(be: Backend, windowing: Windowing, data: Data) -> Solution:
    """The solution has the batch axes of `data`, and then one for the end of the window."""
    return be.local().run_blocked(_solve, windowing, data.ndim, data, tangent=_tangent)


def _solve(be: Backend, windowing: Windowing, data: Data) -> Solution:
    model, chunks, ndim = windowing.model, _Chunks.of(windowing.length), data.ndim
    cores = _cores(be, model, chunks, data) if chunks.core else None
    uncut = tree_map(lambda array: array[(*[slice(None)] * ndim, None, ...)], cores)
    times = be.xp.reshape(be.arange(data.n), (*[1] * ndim, data.n))
    solution = be.map_blocks(
        lambda *block: _fast_block(be, windowing, *block),
        (_with_time_axis(data), uncut, times),
        [((*data.batch, data.n), min(2 * (model.k + 1) ** 2, be.budget(model.dtype) / 1024))],
        model.dtype,
    )
    if is_finished(be, solution):
        return solution
    size = max(1, be.repair_budget(model.dtype) / ((model.k + 1) * (chunks.rest + 4 * model.k)))
    return finish(
        be, model, solution, lambda at: _window_rows(be, windowing, data, cores, at), size
    )


def _tangent(
    be: Backend,
    windowing: Windowing,
    solution: Solution,
    arguments: tuple[Data],
    changes: tuple[Data],
) -> Solution:
    xp, model, (data,), (tangents,) = be.xp, windowing.model, arguments, changes
    chunks, ndim = _Chunks(windowing.length, 0, windowing.length), data.ndim
    starts = chunks.size * be.arange(-(-data.n // chunks.size))
    piece = Piece(be, model, _chunk_rows(be, chunks, data, starts), clean=True)
    origins = _tail_origins(be, chunks, piece)
    columns = piece.xy(origins)

    def filled(array: Array, change: Array | None) -> Array:
        return xp.zeros_like(array, dtype=model.dtype) if change is None else change

    operands = [
        op._replace(values=filled(op.values, d.values), low=None, missing=None)
        for op, d in zip(data.operands, tangents.operands, strict=True)
    ]
    dense = Data(tuple(operands[: len(data.x)]), *operands[len(data.x) :])
    change = row_changes(piece, data, _chunk_rows(be, chunks, dense, starts))
    half = be.stack([(change.x, None), (change.y, None)], False)
    half = piece.weighted(be.pad(half, int(model.intercept), -2, before=True))
    if change.weights is not None:
        half = half + columns * change.weights / 2

    def along_time(values: Array) -> Array:
        """From (..., chunks, *core, size or 1) to (..., n, *core)."""
        values = xp.moveaxis(
            xp.broadcast_to(values, (*values.shape[:-1], chunks.size)), -1, ndim + 1
        )
        shape = (*values.shape[:ndim], starts.shape[0] * chunks.size, *values.shape[ndim + 2 :])
        return xp.reshape(values, shape)[(*[slice(None)] * ndim, slice(data.n), ...)]

    gram = along_time(_window_sums(be, chunks, columns[..., None, :] * half[..., None, :, :]))
    offset = logs = None
    if model.intercept:
        own = Origins(solution.design.origin, solution.response.origin)
        offset = origin_difference(be, tree_map(lambda a: along_time(a[..., None]), origins), own)
    if change.log_weights is not None:
        logs = along_time(_window_sums(be, chunks, change.log_weights))[..., 0]
    moments = moments_in_basis(be, solution, gram + gram.mT, offset)
    return solution_tangent(be, solution, BasisMoments(*moments, logs))
