"""All pairs of two sets of series, of which only the best are kept."""

import contextlib
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.threads import thread_limit
from manyfit._dask.grid import FAN_IN, on_worker
from manyfit._data import Operand, has_gaps
from manyfit._entry.scans import adjusting, as_columns, scan_problem, with_bar
from manyfit._extras import require
from manyfit._inputs.arguments import argument, in_memory
from manyfit._inputs.arrays import Argument, Axis, is_lazy
from manyfit._inputs.options import whole_number
from manyfit._inputs.problem import with_gaps_known
from manyfit._lstsq.solution import Solution
from manyfit._models import scan
from manyfit._results.base import Labels
from manyfit._results.scans import Hits, Named, TopPairs
from manyfit._stats import screening
from manyfit._tree import Array, tree_map

# A block has this many series of each set, so that its products run at full speed.
X_BLOCK, Y_BLOCK = 1024, 1024
# The directions of y are kept between blocks of x if they take no more bytes than this.
MOST_KEPT = 2**26
# Screening passes pairs this far short of the threshold. They are fitted before they are kept.
MARGIN = 1e-3
# Up to this many rows, the rounding of single precision lets few more pairs through.
LONGEST_IN_SINGLE = 2**14


class _Scan:
    def __init__(self, x: Any, y: Any, covariates: Any, nan_policy: str) -> None:
        x, y = argument("x", x), argument("y", y, sparse=True)
        if len(x.shape) != 2 or len(y.shape) != 2 or not y.shape[1]:
            raise ValueError(f"top_pairs takes x (A, n) and y (B, n), not {x.shape} and {y.shape}")
        self.labels = Named(*(given.axes[0].labels if given.axes else None for given in (x, y)))
        apart = tree_map(lambda a: a[:, None, :], x.operand)
        paired = x._replace(operand=apart, axes=x.axes and (x.axes[0], Axis(), x.axes[1]))
        problem = with_gaps_known(scan_problem("top_pairs", paired, y, covariates, nan_policy))
        self.backend, self.model, self.library = problem.backend, problem.model, problem.library
        (design, first), second = problem.data.x, problem.data.y
        self.covariates = in_memory(as_columns(design))
        self.gaps = has_gaps(problem.model, problem.data)
        self.sets: Any = (tree_map(lambda a: a[:, 0, :], first), second)
        self.sizes, self.n = (x.shape[0], y.shape[0]), problem.n
        #: For each block, how many of its pairs have a p-value.
        self.tests: list[Array] = []

    def series(self, side: int, which: Any) -> Operand:
        """(m, n, 1), of x for side 0 and of y for side 1."""
        backend = self.backend

        def pick(array: Array) -> Array:
            direct = isinstance(which, slice) or backend.on_host
            return array[which, :] if direct else backend.take(array, which, 0)

        return tree_map(lambda array: array[..., None], in_memory(tree_map(pick, self.sets[side])))

    def _run(self, function: Callable[..., Any], options: Any, *series: Any) -> Any:
        arguments = self.backend.stop_gradient((self.covariates, *series))
        return self.backend.run(function, options, None, *arguments)

    def _block(self, side: int, start: int) -> Any:
        stop = min(start + (X_BLOCK, Y_BLOCK)[side], self.sizes[side])
        block = self.series(side, slice(start, stop))
        options = (adjusting(self.model), not side)
        return block if self.gaps else self._run(scan.directions, options, block)

    def _merits(self, function: Any, options: Any, bar: bool) -> Iterator[tuple[int, int, Array]]:
        """Where each block begins in x and in y, and `function` of it."""
        y_block: Callable[[int], Any] = functools.partial(self._block, 1)
        if 8 * self.sizes[1] * self.n <= MOST_KEPT:
            y_block = functools.cache(y_block)
        for first in with_bar(range(0, self.sizes[0], X_BLOCK), bar, "block"):
            x = self._block(0, first)
            for start in range(0, self.sizes[1], Y_BLOCK):
                merit, count = self._run(function, options, x, y_block(start))
                self.tests.append(count)
                yield first, start, merit

    def best(self, top: int, bar: bool) -> Iterator[tuple[Array, Array]]:
        """The places in x and in y of each y's best pairs."""
        backend, xp = self.backend, self.backend.xp
        best: dict[int, Any] = {}
        merit = screening.surprise if self.gaps else screening.closeness
        for first, start, merits in self._merits(merit, self.model, bar):
            offset = la.asarray(backend, first, backend.default_int)
            best[start] = backend.run(screening.best, top, None, best.get(start), merits, offset)
        for start, (_, places) in best.items():
            owners = la.arange(backend, places.shape[0])[:, None] + start
            yield xp.reshape(places, (-1,)), xp.reshape(owners + 0 * places, (-1,))

    def beyond(self, pvalue: float, bar: bool) -> Iterator[tuple[Array, Array]]:
        """The same for the pairs that may have at most that p-value."""
        backend, xp = self.backend, self.backend.xp
        plan: Any = (screening.surprising, (self.model, -math.log(pvalue) * (1 - MARGIN)))
        if not self.gaps:
            dtype = backend.float32 if self.n <= LONGEST_IN_SINGLE else self.model.dtype
            least = float(self._run(screening.critical, (adjusting(self.model), pvalue)))
            least = least * (1 - MARGIN) - (self.n + 4) * la.precision(xp, dtype).eps
            plan = (screening.correlated, (dtype, least))
        for first, start, passed in self._merits(plan[0], plan[1], bar):
            places = backend.true_places(xp.reshape(passed, (-1,)))
            yield places % passed.shape[1] + first, places // passed.shape[1] + start

    def fitted(self, x_index: Array, y_index: Array) -> Solution:
        """The pairs as `line` fits them."""
        backend, count = self.backend, x_index.shape[0]
        size = max(int(min(backend.budget(self.model.dtype) / self.n / 2, count)), 1)

        def of_block(start: int) -> Solution:
            cut = slice(start, min(start + size, count))
            series = self.series(0, x_index[cut]), self.series(1, y_index[cut])
            return backend.run(screening.fitted, self.model, None, self.covariates, *series)

        parts = backend.each(of_block, range(0, max(count, 1), size))
        return tree_map(lambda *arrays: backend.xp.concat(arrays), *parts)

    def num_tests(self, traced: bool) -> Array:
        backend = self.backend
        if traced:
            return sum(la.cast(n, backend.default_float) for n in self.tests)[None]  # type: ignore[index]
        total = sum(map(int, self.tests))
        fits = total <= backend.xp.iinfo(backend.default_int).max
        return la.asarray(backend, [total], backend.default_int if fits else backend.default_float)


def top_pairs(
    x: Any,
    y: Any,
    covariates: Any = None,
    max_pvalue: float | None = None,
    top: int | None = None,
    progress: bool = False,
    *,
    nan_policy: str = "propagate",
) -> TopPairs:
    """The most significant of all pairs of `x` (A, n) and `y` (B, n), each as `line` fits it.

    Pairs are screened in blocks, so memory does not grow with A times B. They come sorted by y and
    then by p-value. Dask arrays are scanned chunk by chunk, at once, and give a result in memory.

    :param max_pvalue: Keep the pairs whose p-value is at most this.
    :param top: Keep at most this many for each y. Under `jit` this alone may be given, and there
        are always B times `top` results, with NaN and an `x_index` of -1 for those without a pair.
    :param progress: Show a bar, with the `progress` extra.

    >>> import manyfit as mf
    >>> x, y = [[1, 2, 3, 4, 5], [1, 0, 1, 0, 0]], [[2, 3, 5, 4, 8], [9, 2, 8, 1, 2]]
    >>> mf.top_pairs(x, y, top=1).x_index
    array([0, 1])
    """
    if max_pvalue is None and top is None:
        raise ValueError("top_pairs needs max_pvalue or top. For all, call line(x[:, None], y)")
    limit: Any = 1 if max_pvalue is None else max_pvalue
    if not (isinstance(limit, numbers.Real) and 0 < float(limit) <= 1):
        raise ValueError(f"max_pvalue must be a number above 0 and up to 1, not {max_pvalue!r}")
    top = None if top is None else whole_number("top", top, 1)
    pairs, limit = _Scan(x, y, covariates, nan_policy), float(limit)
    backend = pairs.backend
    # Under `jit`, even what is made of constants is traced.
    given = [backend.stop_gradient(own.values) for own in (*pairs.sets, pairs.covariates)]
    traced = backend.compiles and not all(backend.is_concrete(own[:0] * 0) for own in given)
    if traced and max_pvalue is not None:
        raise ValueError(
            "max_pvalue makes the result's size depend on data: under jit, pass only top"
        )
    if any(map(is_lazy, given)):
        hits = _in_chunks(pairs, (max_pvalue, top, nan_policy), progress)
    else:
        with backend.on_device():
            found = pairs.beyond(limit, progress) if top is None else pairs.best(top, progress)
            none = la.arange(backend, 0)
            places = tree_map(lambda *parts: backend.xp.concat(parts), (none, none), *found)
            hits = Hits(
                pairs.fitted(*places), *places, pairs.num_tests(traced and bool(pairs.tests))
            )
            hits = _ranked(backend, hits, None if traced else limit)
    return TopPairs(hits, Labels(("x",), library=pairs.library, encoder=pairs.labels))


def _ranked(backend: Backend, hits: Hits, limit: float | None, top: int | None = None) -> Hits:
    """By y and then by p-value. Without a `limit`, even those without a p-value stay."""
    xp, logs = backend.xp, backend.stop_gradient(TopPairs(hits, Labels(("x",))).slope_log_pvalue)
    order = xp.argsort(xp.where(xp.isnan(logs), math.inf, logs), stable=True)
    order = backend.take(order, xp.argsort(backend.take(hits.y_index, order, 0), stable=True), 0)
    if limit is not None:
        kept, owners = (
            backend.take(logs, order, 0) <= math.log(limit),
            backend.take(hits.y_index, order, 0),
        )
        if top is not None:
            kept = kept & (
                la.arange(backend, owners.shape[0]) - xp.searchsorted(owners, owners) < top
            )
        order = backend.take(order, backend.true_places(kept), 0)
    own = hits._replace(x_index=xp.where(xp.isnan(logs), -1, hits.x_index), tests=None)
    return tree_map(lambda array: backend.take(array, order, 0), own)._replace(tests=hits.tests)


def _of_chunks(options: Any, covariates: Operand, x: Any, y: Any, starts: tuple[int, int]) -> Hits:
    given = Argument("covariates", tree_map(lambda array: array[0, ...], covariates))
    with thread_limit(1):
        hits = top_pairs(x, y, given, *options[:2], nan_policy=options[2])._tree
    return hits._replace(x_index=hits.x_index + starts[0], y_index=hits.y_index + starts[1])


def _united(top: int | None, backend: Backend, *parts: Hits) -> Hits:
    hits = tree_map(lambda *arrays: backend.xp.concat(arrays), *parts)
    return _ranked(backend, hits._replace(tests=backend.xp.sum(hits.tests, keepdims=True)), 1, top)


def _in_chunks(pairs: _Scan, options: Any, progress: bool) -> Hits:
    """Each pair of chunks is a task, and their hits are united in a tree."""
    dask = require("dask", "dask")

    def chunks(name: str, series: Operand) -> list[tuple[int, Any]]:
        if not is_lazy(series.values):
            return [(0, dask.delayed(Argument(name, series), traverse=False))]
        whole = series.values
        whole = whole if whole.numblocks[1] == 1 else whole.rechunk(("auto", -1))
        return list(
            zip(itertools.accumulate((0, *whole.chunks[0])), whole.to_delayed().flat, strict=False)
        )

    scan_chunks = dask.delayed(functools.partial(_of_chunks, options, pairs.covariates))
    unite = dask.delayed(functools.partial(on_worker, functools.partial(_united, options[1])))
    both = itertools.product(*map(chunks, "xy", pairs.sets))
    parts = [scan_chunks(x, y, (a, b)) for (a, x), (b, y) in both]
    while len(parts) > 1:
        parts = [unite(*parts[i : i + FAN_IN]) for i in range(0, len(parts), FAN_IN)]
    bar = require("tqdm.dask", "progress").TqdmCallback if progress else contextlib.nullcontext
    with bar():
        return parts[0].compute()
