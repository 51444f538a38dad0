"""The task graph of a call on Dask arrays: a Dask array with one in-memory result in each chunk."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import NUMPY, Backend, backend_of
from manyfit._dask import grid
from manyfit._dask.grid import Grid
from manyfit._dask.lazy import LazyResult
from manyfit._dask.pieces import piece_of, pieces_of
from manyfit._dask.plans import Job, Plan
from manyfit._extras import require
from manyfit._inputs.arrays import is_lazy
from manyfit._inputs.problem import Problem, with_a_row
from manyfit._models.second_pass import Piece
from manyfit._results.base import Labels, Result, with_ndim
from manyfit._tree import Array, Shape, leaves, tree_map


class Call(NamedTuple):
    """`function(backend, options, data, clusters, ...)` gives the tree of a result."""

    function: Callable[..., Any]
    options: Any
    result: type[Result]
    labels: Labels

    def wrapped(self, _: Backend, tree: Any) -> Result:
        return self.result(tree, self.labels)

    def in_memory(self, backend: Backend, piece: Piece, *per_fit: Array) -> Result:
        data, (clusters, groups) = with_a_row(backend, piece.data, piece[1:])
        more = [la.asarray(backend, a) for a in per_fit] if groups is None else [groups[:, 0]]
        return self.wrapped(
            backend, backend.run(self.function, self.options, None, data, clusters, *more)
        )


def _per_fit(array: Array, chunks: list[Shape]) -> Grid:
    """In the chunks of the batch, as far as it has its axes."""
    own = [sizes if sum(sizes) == n else -1 for sizes, n in zip(chunks, array.shape, strict=False)]
    array = require("dask.array", "dask").from_array(array[..., None], (*own, 1), asarray=False)
    return array.map_blocks(_boxed_per_fit, chunks=(1,) * array.ndim, meta=grid.meta(array.ndim))


def _boxed_per_fit(chunk: Array) -> Array:
    return grid.boxed(chunk[..., 0], chunk.ndim)


def _sample(whole: Piece, rows: int, dtype: Any) -> Piece:
    """Zeros in the chunks' own library, whose result shows the shapes and types of all others."""
    arrays, places = leaves(whole), iter(range(len(leaves(whole))))
    backend = backend_of(*(array._meta if is_lazy(array) else array for array in arrays))
    shapes = ((*[1] * (a.ndim - 2), rows, a.shape[-1]) for a in arrays)
    chunks = (
        [la.full(backend, shape, 0, a.dtype)] for shape, a in zip(shapes, arrays, strict=True)
    )
    return piece_of(tree_map(lambda _: next(places), whole), dtype, *chunks).item()


def result_of(
    call: Call,
    job: Job,
    plan: Plan | None,
    chunks: list[Shape],
    sample: Result,
    time_axis: int | None = None,
) -> LazyResult:
    """With one piece, or without a plan, each chunk of the batch is a call in memory."""
    if plan is None or job.pieces.shape[-1] == 1:
        grids = [
            grid.each(call.in_memory, job.pieces, *([] if job.per_fit is None else [job.per_fit]))
        ]
    else:
        built = plan.build(job)
        grids = [
            grid.each(call.wrapped, own) for own in (built if isinstance(built, tuple) else [built])
        ]
    if job.groups is not None and sample.shape:
        grids, chunks = [grids[0][None]], [sample.shape, *chunks]
    return LazyResult(grids[0], chunks, sample, time_axis, *grids[1:])


def lazy_result(
    problem: Problem,
    call: Call,
    plan: Plan | None,
    per_fit: tuple[Array, ...],
    groups: tuple[Array | None, int | None],
    time_axis: int | None,
) -> LazyResult:
    (codes, count), model, ndim = groups, problem.model, problem.layout.ndim
    arranged = problem.layout.arrange(NUMPY, problem.data, problem.clusters)
    whole = Piece(*arranged, None if codes is None or not problem.n else codes[:, None])
    whole = whole._replace(groups=np.empty((0, 1), int)) if count and not problem.n else whole
    fewest = math.inf if plan is None else plan.overlap
    summary = 2 * (model.k + 2) ** 2 * (count or 1)
    pieces, chunks = pieces_of(whole, model.dtype, fewest, summary)

    alpha = [with_ndim(array, array.ndim, ndim) for array in per_fit]
    job = Job(pieces, model, problem.covariance, count, *(_per_fit(a, chunks) for a in alpha))
    for array in alpha:
        chunks[:-1] = [
            own if sum(own) != 1 else (n,) for own, n in zip(chunks, array.shape, strict=False)
        ]
    ones = (la.full(NUMPY, (1,) * ndim, 1, model.dtype) for _ in alpha)
    sample = _sample(whole, min(problem.n, model.k + 1), model.dtype)
    return result_of(
        call, job, plan, chunks, grid.on_worker(call.in_memory, sample, *ones), time_axis
    )
