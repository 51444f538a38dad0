"""A call's arguments, checked and ready to run."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import NUMPY, Backend, backend_of
from manyfit._data import Data, Model, Operand
from manyfit._inputs.arguments import argument
from manyfit._inputs.arrays import Argument, is_lazy, is_sparse, on_backend, working_dtype
from manyfit._inputs.labels import Placed, check_pairs, unsorted_times
from manyfit._inputs.options import (
    HAC,
    Cluster,
    CovType,
    boolean,
    check_cov_type,
    checked_weight_type,
    code_range,
    codes_argument,
    lags_of,
    omits,
    ways_of,
    whole_number,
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
            pairs = zip(clusters, self.places[len(operands) :], strict=True)
            clusters = tuple(place.arrange(backend, codes, self.ndim) for codes, place in pairs)
        return Data(tuple(operands[: len(data.x)]), *operands[len(data.x) :]), clusters


class Problem(NamedTuple):
    backend: Backend
    #: As the user laid them out, so that a compiled call can rearrange them without a copy.
    data: Data
    #: The codes of each kind of cluster, and then of each absorbed factor.
    clusters: tuple[Array, ...] | None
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
    factors: Sequence["Codes"] = ()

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
    clusters = tuple(map(rearranged, problem.clusters or (), places[len(operands) :]))
    return problem._replace(data=data, clusters=clusters or None), order


def is_all_pairs(batches: Sequence[Shape]) -> bool:
    """Whether the fits far outnumber each operand's series."""
    if not all(isinstance(size, int) for batch in batches for size in batch):
        return False
    return math.prod(np.broadcast_shapes(*batches)) > 8 * max(map(math.prod, batches))


def with_gaps_known(problem: Problem) -> Problem:
    """NaN as masks on the operands that have any, so that the others can stay shared."""
    backend, operands = problem.backend, problem.data.operands
    if not problem.model.omit or problem.lazy:
        return problem
    if any(is_sparse(op.values) or not backend.is_concrete(op.values) for op in operands):
        return problem

    def masked(operand: Operand) -> Operand:
        if not backend.xp.isdtype(operand.values.dtype, "real floating"):
            return operand
        gaps = backend.xp.isnan(operand.values)
        if not backend.to_host(backend.xp.any(gaps)):
            return operand
        return operand._replace(missing=gaps if operand.missing is None else gaps | operand.missing)

    with backend.immediately():
        operands, first = list(map(masked, operands)), len(problem.data.x)
    data = Data(tuple(operands[:first]), *operands[first:])
    return problem._replace(data=data, model=problem.model._replace(omit=False))


def with_a_row(backend: Backend, data: Data, clusters: Tree) -> tuple[Data, Tree]:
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


class Codes(NamedTuple):
    given: Argument
    #: A bound on them, or 0 if they are traced and have none.
    size: int
    #: Whether all are known to lie from 0 to that bound.
    tidy: bool


def _counted(name: str, value: Any, count: int | None, traced: bool = False) -> Codes:
    """`traced` allows codes that are, without a count."""
    if isinstance(value, str):
        raise TypeError(f"{name} may be a column's name only in formula: pass integer codes")
    codes = codes_argument(name, value)
    if count is not None and not isinstance(codes.values, np.ndarray):
        return Codes(codes, count, False)
    if (
        traced
        and not is_lazy(codes.values)
        and not backend_of(codes.values).is_concrete(codes.values)
    ):
        return Codes(codes, 0, False)
    least, greatest = code_range(codes.name, codes.values)
    if count is None and greatest >= math.prod(codes.shape):
        # Identifiers far apart would need a sum for every number between them.
        values = backend_of(codes.values).to_host(codes.values)
        labels, numbers = np.unique(values, return_inverse=True)
        codes = codes._replace(operand=Operand(np.where(values < 0, -1, numbers)))
        greatest = len(labels) - 1
    count = count or max(greatest + 1, 1)
    return Codes(codes, count, 0 <= least <= greatest < count)


def _covariance(cov_type: CovType) -> tuple[Covariance | None, list[Codes]]:
    ways: list[Cluster] = ways_of(cov_type)
    if codes := [_counted("Cluster codes", way.codes, way.num_groups) for way in ways]:
        sizes = [own.size for own in codes] + [0]
        return Covariance("cluster", *sizes[:2], all(own.tidy for own in codes)), codes  # type: ignore[arg-type,call-arg]
    if isinstance(cov_type, str):
        return None if cov_type == "classic" else Covariance(cov_type), []
    return Covariance("HAC", cov_type.lags) if isinstance(cov_type, HAC) else Covariance("AR1"), []


def _factors(absorb: Any, cov_type: CovType) -> list[Codes]:
    if absorb is None:
        return []
    if isinstance(cov_type, str) and cov_type in ("HC2", "HC3"):
        raise ValueError(f"{cov_type} needs the effects' leverage: use HC1 or clusters with absorb")
    factors = [
        _counted("absorb", own, None, True)
        for own in (absorb if isinstance(absorb, tuple) else [absorb])
    ]
    if not factors or any(len(own.given.shape) != 1 for own in factors):
        raise ValueError("absorb must be codes (n,), or a tuple of them")
    return factors


def _elements(arrays: Sequence[Array]) -> int:
    return sum([array.size for array in arrays if type(array) is np.ndarray])


def _home(arrays: Sequence[Array]) -> tuple[Backend, bool]:
    """The back end, and whether any array is Dask's. Then each task finds its chunks' own."""
    eager = [array for array in arrays if not is_lazy(array)]
    backend = backend_of(*eager)
    if len(eager) == len(arrays):
        return backend, False
    chunks = backend_of(*(array._meta for array in arrays if is_lazy(array)))
    if not backend.on_host and type(backend) is not type(chunks):
        raise TypeError("Dask arrays can be mixed only with NumPy arrays and their chunks' kind")
    return NUMPY, True


def prepare(
    designs: Sequence[Argument],
    x: Argument | None,
    y: Any,
    *,
    weights: Any = None,
    intercept: bool | str,
    nan_policy: str,
    weight_type: str = "relative",
    min_obs: int | None = None,
    absorb: Any = None,
    cov_type: CovType = "classic",
    axis: int = -1,
    others: Sequence[Any] = (),
    either_side: bool = False,
    ordered: bool = True,
    call: str = "ols({}{})",
    sparse: bool = False,
) -> Problem:
    """The predictors are the `designs` (..., n, p) and then `x`, which has no column axis.

    `others` are further arrays that decide the back end. With `either_side`, the solver can work
    on the rows if they are fewer than the columns. With `ordered`, `HAC` and `AR1` sort them by
    time. `call` is the caller's form, for messages.
    """
    given = isinstance(intercept, str) and intercept == "given"
    if given and (absorb is not None or not call.startswith(("ols", "diagnose", "residuals"))):
        raise ValueError(
            "intercept='given' is for ols, diagnose and residuals, without groups or absorb"
        )
    intercept, omit = given or boolean("intercept", intercept), omits(nan_policy)
    check_cov_type(cov_type)
    weight_type = checked_weight_type(weight_type, weights, cov_type)
    least = 1 if min_obs is None else min(max(whole_number("min_obs", min_obs, 0), 1), 2**31 - 1)
    predictors = [*designs] if x is None else [*designs, x]
    numeric = [*predictors, argument("y", y, sparse=sparse)]
    if weights is not None:
        numeric.append(argument("weights", weights))
    (covariance, ways), factors = _covariance(cov_type), _factors(absorb, cov_type)
    everything = [*numeric, *(codes.given for codes in (*ways, *factors))]

    first, arrays = len(predictors), [item.operand.values for item in everything]
    shapes = tuple([(item.name, item.operand.values.shape) for item in everything])
    places, ndim, n, widths, axis = locate(shapes, len(designs), first, as_axis(axis), call)
    libraries = [item.library for item in everything if item.library]
    labelled = [pair for pair in zip(everything, places, strict=True) if pair[0].axes]
    if labelled:
        check_pairs(labelled)
    backend, lazy = _home([*arrays, *others])
    if is_sparse(arrays[first]) and (lazy or not backend.on_host):
        raise TypeError(
            "a sparse y goes only with NumPy arrays: convert the others, or call y.toarray()"
        )
    dtype = working_dtype(backend, [array.dtype for array in arrays[: len(numeric)]])
    operands = [on_backend(backend, item.operand, dtype) for item in numeric]

    exact: tuple[bool, ...] = ()
    for operand, width in zip(operands, widths, strict=False):
        exact += (operand.is_exact(backend.xp, dtype),) * width
    if not exact and not intercept and not factors:
        raise ValueError("X has no columns and intercept is False, so there is nothing to fit")
    if len(exact) > MOST_COLUMNS and not (either_side and n <= MOST_COLUMNS):
        raise ValueError(
            f"X has {len(exact):,} columns, and the limit is {MOST_COLUMNS:,}. If the predictors "
            "are in its rows, transpose it. For more columns than rows, use ridge"
        )
    problem = Problem(
        backend if lazy else for_size(backend, _elements(arrays)),
        Data(tuple(operands[:first]), *operands[first:]),
        tuple(codes_on(backend, c.given.values, c.size) for c in (*ways, *factors)) or None,
        Layout(places, ndim),
        Model(intercept, omit, dtype, exact, axis, least, weight_type, given),
        covariance,
        n,
        predictors[-1].columns,
        libraries[0] if libraries else None,
        lazy,
        labelled,
        factors,
    )
    if omit and ndim > 1 and is_all_pairs(problem.batches):
        problem = with_gaps_known(problem)
    return in_time_order(problem)[0] if ordered and lags_of(cov_type) is not None else problem
