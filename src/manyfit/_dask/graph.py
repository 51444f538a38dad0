"""The task graph of a fit: a Dask array with one in-memory result in each chunk."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit._backends import NUMPY, Backend
from manyfit._backends.threads import thread_limit
from manyfit._dask.lazy import LazyResult, boxed
from manyfit._extras import require
from manyfit._inputs.arrays import is_lazy, unmasked
from manyfit._inputs.problem import Problem, with_a_row
from manyfit._results.base import Labels, Result, with_ndim
from manyfit._solver.data import Data, Model, Operand
from manyfit._solver.dense import solve
from manyfit._solver.merge import Factor, as_rows, merge, quick_factor
from manyfit._solver.partial import fit_partial, last_column_only
from manyfit._solver.robust import fit_dense
from manyfit._solver.solution import Solution, Tally
from manyfit._status import INVALID, TOO_FEW_ROWS
from manyfit._tree import Array, leaves, tree_map


@dataclasses.dataclass(frozen=True)
class _Job:
    """What each task does with its chunks. It holds no data."""

    kernel: Callable[..., Any]
    options: Any
    model: Model
    result: type[Result]
    labels: Labels
    #: The arguments' tree, with each array's position among the chunks in its place.
    skeleton: Any

    def _arguments(self, chunks: tuple[Array, ...]) -> tuple[Any, ...]:
        data, clusters, per_fit = tree_map(chunks.__getitem__, self.skeleton)

        def plain(operand: Operand | None) -> Operand | None:
            masked = operand is not None and operand.missing is None
            return unmasked(operand.values)._replace(low=operand.low) if masked else operand  # type: ignore[union-attr]

        data = Data(tuple(map(plain, data.x)), plain(data.y), plain(data.weights))  # type: ignore[arg-type]
        return *with_a_row(NUMPY, data, clusters), *(array[..., 0, 0] for array in per_fit)

    def fit(self, *chunks: Array) -> Array:
        # Dask's workers already use the cores.
        with thread_limit(1):
            tree = NUMPY.run(self.kernel, self.options, None, *self._arguments(chunks))
        return boxed(self.result(tree, self.labels), chunks[0].ndim - 1)

    def factor(self, *chunks: Array) -> Array:
        # One more axis gives a single fit an index. Merges add up roundings, so they are float64.
        data = with_ndim(self._arguments(chunks)[0], 0, 1)
        with thread_limit(1):
            factor = NUMPY.run(
                quick_factor, self.model._replace(dtype=np.dtype(np.float64)), None, data
            )
        return boxed(factor, chunks[0].ndim - 1)

    def solve(self, factors: Array, **_: Any) -> Array:
        with thread_limit(1):
            solution = NUMPY.run(_solve_factor, self.model, None, _merged(factors).item())
            if self.kernel is fit_partial:
                solution = last_column_only(NUMPY, solution)
        tree = tree_map(lambda array: array[0, ...], solution)
        return boxed(self.result(tree, self.labels), factors.ndim)


def _merged(factors: Array, **_: Any) -> Array:
    with np.errstate(all="ignore"):
        return boxed(functools.reduce(functools.partial(merge, NUMPY), factors.flat), factors.ndim)


def _solve_factor(be: Backend, model: Model, factor: Factor) -> Solution:
    def narrowed(operand: Operand) -> Operand:
        high = be.cast(operand.values, model.dtype)
        return Operand(high, be.cast(operand.values - high + operand.low, model.dtype))

    rows, (nobs, log_weights, negative) = as_rows(be, factor), factor.counts
    assert rows.y is not None
    rows = rows._replace(x=(narrowed(rows.x[0]),), y=narrowed(rows.y))
    solution = solve(be, model._replace(omit=False), rows)
    status = solution.response.status | be.flag(nobs == 0, TOO_FEW_ROWS)
    if negative is not None:
        status, log_weights = (
            status | be.flag(negative > 0, INVALID),
            be.cast(log_weights, model.dtype),
        )
    return Solution(
        solution.design, solution.response._replace(status=status), Tally(nobs, log_weights)
    )


def lazy_result(
    problem: Problem,
    kernel: Callable[..., Any],
    options: Any,
    result: type[Result],
    labels: Labels,
    per_fit: tuple[Array, ...],
    time_axis: int | None,
) -> LazyResult:
    da, ndim = require("dask.array", "dask"), problem.layout.ndim
    per_fit = tuple(with_ndim(array, array.ndim, ndim)[..., None, None] for array in per_fit)
    tree = (*problem.layout.arrange(NUMPY, problem.data, problem.clusters), per_fit)
    arrays, places = leaves(tree), iter(range(len(leaves(tree))))
    if any(np.isnan(array.shape).any() for array in arrays):
        raise ValueError(
            "a Dask array has chunks of unknown size: call compute_chunk_sizes() first"
        )
    job = _Job(
        kernel, options, problem.model, result, labels, tree_map(lambda _: next(places), tree)
    )

    # Other results need all of a fit's rows at once.
    mergeable = kernel in (fit_dense, fit_partial) and problem.covariance is None
    whole = {-1: -1} if mergeable else {-2: -1, -1: -1}
    axes, arguments = tuple(range(ndim + 1)), []
    for i, array in enumerate(arrays):
        array = array.rechunk(whole) if is_lazy(array) else da.from_array(array, chunks=-1)
        arguments += [array, (*axes, ndim + 1 + i)]
    chunks, arguments[::2] = da.core.unify_chunks(*arguments, warn=False)
    split = len(chunks[ndim]) > 1
    meta = np.empty((0,) * len(axes), object)
    parts = da.blockwise(
        job.factor if split else job.fit, axes, *arguments,
        adjust_chunks=dict.fromkeys(axes, 1), concatenate=True, meta=meta, token="manyfit",
    )  # fmt: skip
    if split:
        parts = da.reduction(
            parts, lambda chunk, **_: chunk, job.solve, axis=ndim, keepdims=True, dtype=object,
            combine=_merged, split_every=4, meta=meta, name="manyfit-merge",
        )  # fmt: skip

    rows = 1 if mergeable else problem.n
    sample = [np.zeros((*[1] * ndim, min(a.shape[-2], rows), a.shape[-1]), a.dtype) for a in arrays]
    return LazyResult(parts, [chunks[axis] for axis in axes], job.fit(*sample).item(), time_axis)
