"""The task graph of a fit: a Dask array with one in-memory result in each chunk."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit._backends import NUMPY
from manyfit._backends.threads import thread_limit
from manyfit._dask.lazy import LazyResult, boxed
from manyfit._data import Data, Model, Operand
from manyfit._extras import require
from manyfit._inputs.arrays import is_lazy, unmasked
from manyfit._inputs.problem import Problem, with_a_row
from manyfit._kernels import for_size
from manyfit._layouts.merge import merge
from manyfit._lstsq.fits import partial_sums, solve_partial
from manyfit._models.given import with_constant
from manyfit._models.partial import fit_partial, last_column_only
from manyfit._models.robust import fit_dense
from manyfit._results.base import Labels, Result, with_ndim
from manyfit._tree import Array, leaves, tree_map


@dataclasses.dataclass(frozen=True)
class _Job:
    """What each task does with its chunks. It holds no data."""

    function: Callable[..., Any]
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

    def _run(self, function: Callable[..., Any], options: Any, data: Any, *more: Any) -> Any:
        backend = for_size(NUMPY, sum(array.size for array in leaves(data)))
        # Dask's workers already use the cores.
        with thread_limit(1):
            return backend.run(function, options, None, data, *more)

    def fit(self, *chunks: Array) -> Array:
        tree = self._run(self.function, self.options, *self._arguments(chunks))
        return boxed(self.result(tree, self.labels), chunks[0].ndim - 1)

    def sum(self, *chunks: Array) -> Array:
        sums = self._run(partial_sums, self.model, self._arguments(chunks)[0])
        return boxed(sums, chunks[0].ndim - 1)

    def solve(self, parts: Array, **_: Any) -> Array:
        with thread_limit(1):
            solution = NUMPY.run(solve_partial, self.model, None, _merged(parts).item())
            solution = with_constant(NUMPY, solution) if self.model.given else solution
            if self.function is fit_partial:
                solution = last_column_only(NUMPY, solution)
        return boxed(self.result(solution, self.labels), parts.ndim)


def _merged(parts: Array, **_: Any) -> Array:
    with np.errstate(all="ignore"):
        return boxed(functools.reduce(functools.partial(merge, NUMPY), parts.flat), parts.ndim)


def lazy_result(
    problem: Problem,
    function: Callable[..., Any],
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
    job = _Job(
        function, options, problem.model, result, labels, tree_map(lambda _: next(places), tree)
    )

    # Other results need all of a fit's rows at once.
    mergeable = function in (fit_dense, fit_partial) and problem.covariance is None
    whole = {-1: -1} if mergeable else {-2: -1, -1: -1}
    axes, arguments = tuple(range(ndim + 1)), []
    for i, array in enumerate(arrays):
        array = array.rechunk(whole) if is_lazy(array) else da.from_array(array, chunks=-1)
        arguments += [array, (*axes, ndim + 1 + i)]
    chunks, arguments[::2] = da.core.unify_chunks(*arguments, warn=False)
    split = len(chunks[ndim]) > 1
    meta = np.empty((0,) * len(axes), object)
    parts = da.blockwise(
        job.sum if split else job.fit, axes, *arguments,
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
