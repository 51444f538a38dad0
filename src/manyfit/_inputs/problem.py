"""A call's arguments, checked and ready to run."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend, backend_of
from manyfit._data import Data, Model, Operand
from manyfit._inputs.arguments import argument
from manyfit._inputs.arrays import Argument, is_lazy, on_backend, working_dtype
from manyfit._inputs.labels import Placed, check_pairs, unsorted_times
from manyfit._inputs.options import (
    HAC,
    Cluster,
    CovType,
    boolean,
    check_cov_type,
    code_range,
    codes_argument,
    omits,
)
from manyfit._inputs.shapes import Place, as_axis, locate
from manyfit._kernels import for_size
from manyfit._models.sandwich import Covariance
from manyfit._tree import Array, Shape, Tree, tree_map

# A fit takes some ten k x k matrices, and k³ steps.
MOST_COLUMNS = 5000


class Layout(NamedTuple):
    """Where the rows of the x operands, y, the weights and the clusters are."""

    places: tuple[Place, ...]
    ndim: int

    def arrange(
        self, backend: Backend, data: Data, clusters: Array | None
    ) -> tuple[Data, Array | None]:
        operands = [
            Operand(*[a if a is None else place.arrange(backend, a, self.ndim) for a in operand])
            for operand, place in zip(data.operands, self.places, strict=False)
        ]
        if clusters is not None:
            clusters = self.places[-1].arrange(backend, clusters, self.ndim)
        return Data(tuple(operands[: len(data.x)]), *operands[len(data.x) :]), clusters


class Problem(NamedTuple):
    backend: Backend
    #: As the user laid them out, so that a compiled call can rearrange them without a copy.
    data: Data
    clusters: Array | None
    layout: Layout
    model: Model
    covariance: Covariance | None
    n: int
    #: The predictors' names, if they have any.
    columns: tuple[Any, ...] | None
    library: str | None
    lazy: bool
    #: The arguments that have labels.
    labelled: Sequence[Placed] = ()

    @property
    def batches(self) -> list[Shape]:
        """The batch shapes of the x operands, y and the weights."""
        shapes = (operand.values.shape for operand in self.data.operands)
        return [
            place.batch(shape) for place, shape in zip(self.layout.places, shapes, strict=False)
        ]

    def run(self, function: Callable[..., Tree], options: Any, *more: Any) -> Tree:
        """`function(backend, options, data, clusters, *more)`, with all arrays arranged."""
        plan = (function, options, self.layout)
        return self.backend.run(_arranged, plan, None, self.data, self.clusters, *more)


def in_time_order(problem: Problem, repeats: str = "raise") -> tuple[Problem, Array | None]:
    """The problem with its rows sorted if their labels are times, and the order that did it.

    `repeats` says what to do where a time occurs twice: "raise", "sort" or "leave".
    """
    times = unsorted_times(problem.labelled) if problem.labelled else None
    if times is None or (repeats == "leave" and not times.is_unique):
        return problem, None
    if problem.lazy or times.hasnans or (repeats == "raise" and not times.is_unique):
        raise ValueError(
            "the result depends on the order of the rows, whose times are not sorted: sort them, "
            "or for a panel use formula with order= and panel="
        )
    backend, order = problem.backend, times.argsort(kind="stable")

    def rearranged(tree: Tree, place: Place) -> Tree:
        axis, at = -2 if place.has_columns else place.axis, la.asarray(backend, order)
        return tree_map(lambda array: backend.take(array, at, axis), tree)

    places, first = problem.layout.places, len(problem.data.x)
    operands = list(map(rearranged, problem.data.operands, places))
    data = Data(tuple(operands[:first]), *operands[first:])
    return problem._replace(data=data, clusters=rearranged(problem.clusters, places[-1])), order


def with_a_row(backend: Backend, data: Data, clusters: Array | None) -> tuple[Data, Array | None]:
    """No rows at all become one row that is removed."""
    if data.n != 0:
        return data, clusters
    data, clusters = tree_map(lambda array: la.pad(array, 1, -2), (data, clusters))
    removed = la.full(backend, (1,) * (data.ndim + 2), True, backend.xp.bool)
    return data._replace(y=data.y._replace(missing=removed)), clusters  # type: ignore[union-attr]


def _arranged(
    backend: Backend, plan: tuple[Any, Any, Layout], data: Data, clusters: Any, *more: Any
) -> Any:
    function, options, layout = plan
    return function(
        backend, options, *with_a_row(backend, *layout.arrange(backend, data, clusters)), *more
    )


def codes_on(backend: Backend, codes: Array, count: int) -> Array:
    """Host codes on the back end, whose integers may be too narrow for one far out of range."""
    if backend.on_host or not isinstance(codes, np.ndarray):
        return codes
    return la.asarray(backend, np.clip(codes, -1, count), backend.default_int)


def _clusters(cov_type: Cluster) -> tuple[Argument, int]:
    if isinstance(cov_type.codes, str):
        raise TypeError("Cluster takes a column's name only in formula: pass integer codes")
    codes = codes_argument("Cluster codes", cov_type.codes)
    if cov_type.num_groups is not None:
        return codes, cov_type.num_groups
    count = code_range(codes.name, codes.values)[1] + 1
    if count > math.prod(codes.shape):
        # Identifiers far apart would need a sum for every number between them.
        values = backend_of(codes.values).to_host(codes.values)
        labels, numbers = np.unique(values, return_inverse=True)
        codes = codes._replace(operand=Operand(np.where(values < 0, -1, numbers)))
        count = len(labels)
    return codes, max(count, 1)


def _elements(arrays: Sequence[Array]) -> int:
    return sum([array.size for array in arrays if type(array) is np.ndarray])


def prepare(
    designs: Sequence[Argument],
    x: Argument | None,
    y: Any,
    *,
    weights: Any,
    intercept: bool,
    nan_policy: str,
    cov_type: CovType = "classic",
    axis: int = -1,
    others: Sequence[Any] = (),
    either_side: bool = False,
    ordered: bool = True,
    call: str = "ols({}{})",
) -> Problem:
    """The predictors are the `designs` (..., n, p) and then `x`, which has no column axis.

    `others` are further arrays that decide the back end. With `either_side`, the solver can work
    on the rows if they are fewer than the columns. With `ordered`, `HAC` sorts them by time.
    `call` is the caller's form, for messages.
    """
    intercept, omit = boolean("intercept", intercept), omits(nan_policy)
    check_cov_type(cov_type)
    predictors = [*designs] if x is None else [*designs, x]
    numeric = [*predictors, argument("y", y)]
    if weights is not None:
        numeric.append(argument("weights", weights))
    everything, covariance, codes = numeric, None, None
    if isinstance(cov_type, Cluster):
        codes, count = _clusters(cov_type)
        everything, covariance = [*numeric, codes], Covariance("cluster", count)
    elif isinstance(cov_type, HAC):
        covariance = Covariance("HAC", cov_type.lags)
    elif cov_type != "classic":
        covariance = Covariance(cov_type)

    first, arrays = len(predictors), [item.operand.values for item in everything]
    shapes = tuple([(item.name, item.operand.values.shape) for item in everything])
    places, ndim, n, widths, axis = locate(shapes, len(designs), first, as_axis(axis), call)
    libraries = [item.library for item in everything if item.library]
    labelled = [pair for pair in zip(everything, places, strict=True) if pair[0].axes]
    if labelled:
        check_pairs(labelled)
    eager = [array for array in arrays if not is_lazy(array)]
    backend, lazy = backend_of(*eager, *others), len(eager) < len(arrays)
    if lazy and not backend.on_host:
        raise TypeError("Dask arrays can be mixed only with NumPy arrays")
    dtype = working_dtype(backend, [array.dtype for array in arrays[: len(numeric)]])
    operands = [on_backend(backend, item.operand, dtype) for item in numeric]

    exact: tuple[bool, ...] = ()
    for operand, width in zip(operands, widths, strict=False):
        exact += (operand.is_exact(backend.xp, dtype),) * width
    if not exact and not intercept:
        raise ValueError("X has no columns and intercept is False, so there is nothing to fit")
    if len(exact) > MOST_COLUMNS and not (either_side and n <= MOST_COLUMNS):
        raise ValueError(
            f"X has {len(exact):,} columns, and the limit is {MOST_COLUMNS:,}. If the predictors "
            "are in its rows, transpose it. For more columns than rows, use ridge"
        )
    problem = Problem(
        backend if lazy else for_size(backend, _elements(arrays)),
        Data(tuple(operands[:first]), *operands[first:]),
        None if codes is None else codes_on(backend, codes.values, count),
        Layout(places, ndim),
        Model(intercept, omit, dtype, exact, axis),
        covariance,
        n,
        predictors[-1].columns,
        libraries[0] if libraries else None,
        lazy,
        labelled,
    )
    return in_time_order(problem)[0] if ordered and isinstance(cov_type, HAC) else problem
