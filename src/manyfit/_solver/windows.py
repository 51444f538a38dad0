"""One fit per window of rows, at a cost that does not depend on the window's length."""

from typing import NamedTuple

from manyfit._backends import Backend
from manyfit._backends.arrays import Index
from manyfit._solver.chunks import (
    Chunks,
    chunk_rows,
    core_factors,
    drop_time_axis,
    tail_origins,
    window_sums,
    with_time_axis,
    without,
)
from manyfit._solver.data import Data, Model
from manyfit._solver.derivative import BasisMoments, moments_in_basis, row_changes, solution_tangent
from manyfit._solver.factor import pair_products, symmetric
from manyfit._solver.fast import fast_pass
from manyfit._solver.handover import finish, is_finished
from manyfit._solver.merge import (
    Factor,
    as_rows,
    columns_about,
    origin_difference,
)
from manyfit._solver.moments import Moments
from manyfit._solver.piece import Counts, Origins, Piece
from manyfit._solver.rows import DenseRows
from manyfit._solver.solution import Solution
from manyfit._status import TOO_FEW_ROWS
from manyfit._tree import Array, tree_map


class Windowing(NamedTuple):
    model: Model
    #: At most the number of rows.
    length: int
    min_obs: int
    #: The fits before this one have no answer.
    first: int


def _fast_block(
    be: Backend, windowing: Windowing, data: Data, cores: Factor | None, times: Array
) -> Solution:
    """The fits whose windows end at consecutive `times`."""
    xp, model, chunks = be.xp, windowing.model, Chunks.of(windowing.length)
    data, times = drop_time_axis(data), xp.reshape(times, (-1,))
    ndim, wanted = data.ndim, times.shape[0]
    # Chunks may begin anywhere, unless they have to line up with the cores.
    start = times[:1] if cores is None else times[:1] - times[:1] % chunks.size
    count = -(-wanted // chunks.size) + (cores is not None)
    starts = start + chunks.size * be.arange(count)
    piece = Piece(be, model, chunk_rows(be, chunks, data, starts))
    origins = tail_origins(be, chunks, piece)

    columns = piece.whitened(piece.xy(origins))
    tallies = [piece.keep, piece.log_weights(), piece.negative_weights()]
    terms = [*pair_products(columns), *(be.cast(t, model.dtype) for t in tallies if t is not None)]
    sums = xp.moveaxis(window_sums(be, chunks, be.stack([(t, None) for t in terms], False)), -2, 0)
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
        counts = be.merge("sum", counts, with_time_axis(core.counts, 0))

    origins = Origins(with_time_axis(origins.x, 1), with_time_axis(origins.y, 0))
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
    xp, model, chunks = be.xp, windowing.model, Chunks.of(windowing.length)
    *series, ends = index
    places = (ends - (windowing.length - 1))[:, None] + be.arange(chunks.rest)
    core_start = (ends // chunks.size - chunks.core)[:, None] * chunks.size
    places = xp.where(places >= core_start, places + chunks.core * chunks.size, places)
    at = (*(which[:, None] for which in series), xp.maximum(places, 0))

    def gather(array: Array) -> Array:
        return xp.broadcast_to(be.gather(array, at), (*places.shape, array.shape[-1]))

    rows = without(tree_map(gather, data), (places < 0)[..., None])
    if cores is None:
        return DenseRows(be, model, rows, rows.n)
    core = as_rows(be, tree_map(lambda a: be.gather(a, (*series, ends // chunks.size)), cores))
    rows = tree_map(lambda *both: xp.concat(both, axis=-2), Piece(be, model, rows).plain(), core)
    return DenseRows(be, model._replace(omit=False), rows, rows.n)


def solve_windows(be: Backend, windowing: Windowing, data: Data) -> Solution:
    """The solution has the batch axes of `data`, and then one for the end of the window."""
    return be.local().run_blocked(_solve, windowing, data.ndim, data, tangent=_tangent)


def _solve(be: Backend, windowing: Windowing, data: Data) -> Solution:
    model, chunks, ndim = windowing.model, Chunks.of(windowing.length), data.ndim
    cores = core_factors(be, model, chunks, data) if chunks.core else None
    uncut = tree_map(lambda array: array[(*[slice(None)] * ndim, None, ...)], cores)
    times = be.xp.reshape(be.arange(data.n), (*[1] * ndim, data.n))
    solution = be.map_blocks(
        lambda *block: _fast_block(be, windowing, *block),
        (with_time_axis(data), uncut, times),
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
    chunks, ndim = Chunks(windowing.length, 0, windowing.length), data.ndim
    starts = chunks.size * be.arange(-(-data.n // chunks.size))
    piece = Piece(be, model, chunk_rows(be, chunks, data, starts), clean=True)
    origins = tail_origins(be, chunks, piece)
    columns = piece.xy(origins)

    def filled(array: Array, change: Array | None) -> Array:
        return xp.zeros_like(array, dtype=model.dtype) if change is None else change

    operands = [
        op._replace(values=filled(op.values, d.values), low=None, missing=None)
        for op, d in zip(data.operands, tangents.operands, strict=True)
    ]
    dense = Data(tuple(operands[: len(data.x)]), *operands[len(data.x) :])
    change = row_changes(piece, data, chunk_rows(be, chunks, dense, starts))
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

    gram = along_time(window_sums(be, chunks, columns[..., None, :] * half[..., None, :, :]))
    offset = logs = None
    if model.intercept:
        own = Origins(solution.design.origin, solution.response.origin)
        offset = origin_difference(be, tree_map(lambda a: along_time(a[..., None]), origins), own)
    if change.log_weights is not None:
        logs = along_time(window_sums(be, chunks, change.log_weights))[..., 0]
    moments = moments_in_basis(be, solution, gram + gram.mT, offset)
    return solution_tangent(be, solution, BasisMoments(*moments, logs))
