"""Fits on groups and windows of rows."""

import math
import numbers
from typing import Any

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._dask import plans
from manyfit._data import Data, Model, Operand, has_gaps
from manyfit._entry.execute import execute, labels_of
from manyfit._inputs.arguments import argument
from manyfit._inputs.labels import check_pairs
from manyfit._inputs.options import CovType, code_range, codes_argument, lags_of, whole_number
from manyfit._inputs.problem import Problem, codes_on, in_time_order, prepare
from manyfit._inputs.shapes import Place
from manyfit._kernels import for_size
from manyfit._layouts.groups import Grouping
from manyfit._layouts.spans import Spans
from manyfit._lstsq.driver import least_squares
from manyfit._lstsq.fits import Windowing, solve_windows
from manyfit._lstsq.solution import Solution
from manyfit._models.discounted import solve_discounted
from manyfit._models.robust import fit_groups
from manyfit._results.fit import Fit
from manyfit._tree import Array, tree_map

# Inferred groups may outnumber the rows by this many. More suggests identifiers, not codes.
MOST_EMPTY_GROUPS = 1_000_000


def by_groups(
    X: Any, y: Any, groups: Any, num_groups: int | None, **options: Any
) -> tuple[Problem, Grouping, Array, int]:
    """With the codes on the back end, and the number of groups."""
    design, response, codes = argument("X", X), argument("y", y), codes_argument("groups", groups)
    problem = prepare(
        [design], None, response,
        **options,
        others=[codes.values], ordered=False,
        call="grouped({}, groups{})",
    )  # fmt: skip
    if problem.layout.ndim or codes.shape != (problem.n,):
        raise ValueError(
            f"grouped takes X (N, p), y (N,), weights (N,) and groups (N,), not X {design.shape}, "
            f"y {response.shape} and groups {codes.shape}"
        )
    labelled = [*problem.labelled, (codes, Place())]
    check_pairs(labelled)
    if lags_of(options.get("cov_type")) is not None:
        problem, order = in_time_order(problem._replace(labelled=labelled), "sort")
        codes = codes if order is None else codes._replace(operand=Operand(codes.values[order]))

    count, tidy = None if num_groups is None else whole_number("num_groups", num_groups, 0), False
    if count is None or (problem.backend.on_host and not problem.lazy):
        least, greatest = code_range("groups", codes.values)
        if count is None and greatest > problem.n + MOST_EMPTY_GROUPS:
            raise ValueError(
                f"groups has the code {greatest} but only {problem.n} rows: number the groups from "
                "0, as np.unique(groups, return_inverse=True)[1] does, or pass num_groups"
            )
        count = max(greatest + 1, 0) if count is None else count
        tidy = problem.backend.on_host and 0 <= least <= greatest < count
    grouping = Grouping(problem.model, max(count, 1), tidy)
    codes = codes_on(problem.backend, codes.values if problem.n else np.full(1, -1), count)
    return problem, grouping, codes, count


def without_groups(result: Any) -> Any:
    """The solver is given one empty group in place of none."""
    result = getattr(result, "_sample", result)
    return type(result)(result[:0]._tree, result._labels)


def grouped(
    X: Any,
    y: Any,
    groups: Any,
    num_groups: int | None = None,
    *,
    weights: Any = None,
    intercept: bool = True,
    nan_policy: str = "propagate",
    cov_type: CovType = "classic",
    weight_type: str = "relative",
    min_obs: int | None = None,
) -> Fit:
    """One fit for each group of the rows of `X` (N, p) and `y` (N,).

    The options are those of `ols`.

    :param groups: Integer codes from 0, in any order. A negative code removes its row.
    :param num_groups: The number of fits, by default the largest code plus 1. `jit` needs it. A
        code of `num_groups` or more makes every fit `INVALID`.

    >>> import manyfit as mf
    >>> mf.grouped([1, 1, 2, 2, 3, 3], [1, 5, 3, 4, 5, 3], [0, 1, 0, 1, 0, 1]).params
    array([[-1.,  2.],
           [ 6., -1.]])
    """
    problem, grouping, codes, count = by_groups(
        X, y, groups, num_groups, weights=weights, intercept=intercept, nan_policy=nan_policy,
        cov_type=cov_type, weight_type=weight_type, min_obs=min_obs,
    )  # fmt: skip
    options, plan = (grouping, problem.covariance), plans.fit(problem.covariance, grouped=True)
    fit = execute(
        problem,
        fit_groups,
        options,
        Fit,
        labels_of(problem),
        plan=plan,
        groups=(codes, grouping.groups),
    )
    return fit if count else without_groups(fit)


def check_halflife(halflife: Any, window: Any, weight_type: str) -> float:
    if (
        isinstance(halflife, bool)
        or not isinstance(halflife, numbers.Real)
        or not float(halflife) > 0
    ):
        raise ValueError(f"halflife must be a positive number that is known now, not {halflife!r}")
    if window is not None or weight_type == "absolute":
        raise ValueError("halflife goes with neither a window nor absolute weights: drop one")
    return float(halflife)


def rolling(
    X: Any,
    y: Any,
    window: int | None = None,
    min_obs: int | None = None,
    *,
    weights: Any = None,
    intercept: bool = True,
    nan_policy: str = "propagate",
    axis: int = -1,
    weight_type: str = "relative",
    halflife: float | None = None,
) -> Fit:
    """One fit for each position of `y`, on the rows up to it. The options are those of `ols`.

    The batch has the shape of `y`. A bad row affects only the windows that hold it.

    :param window: The number of positions in a window, or None to use all rows so far.
    :param min_obs: The fewest retained rows that get a fit. It defaults to `window`, or to k + 1
        when expanding or omitting. Unless it is given, the first `window - 1` fits are NaN.
    :param halflife: In place of a window, the number of positions over which a row's weight halves.

    >>> import manyfit as mf
    >>> mf.rolling([1, 2, 3, 4, 5], [2, 3, 5, 4, 8], 3).params[:, 1]
    array([nan, nan, 1.5, 0.5, 1.5])
    """
    problem = prepare(
        [argument("X", X)], None, y,
        weights=weights, intercept=intercept, nan_policy=nan_policy, axis=axis,
        weight_type=weight_type, call="rolling({}, window{})",
    )  # fmt: skip
    problem, order = in_time_order(problem)
    model, n, first = problem.model, problem.n, 0
    window = None if window is None else whole_number("window", window, 1)
    if halflife is not None:
        halflife = check_halflife(halflife, window, weight_type)
    if min_obs is not None:
        min_obs = whole_number("min_obs", min_obs, 0)
        if window is not None and min_obs > window and weight_type != "frequency":
            raise ValueError(f"min_obs ({min_obs}) cannot exceed window ({window})")
    elif window is None:
        min_obs = model.k + 1
    else:
        first = window - 1
        min_obs = min(model.k + 1, window) if has_gaps(model, problem.data) else window
    length = max(n if window is None else min(window, n), 1)
    windowing = Windowing(
        model._replace(min_obs=min(max(min_obs, 1), 2**31 - 1)), length, min(first, n)
    )
    if problem.backend.on_host and not problem.lazy:
        # Each series sums the design's products, even if it shares the design.
        elements = math.prod(np.broadcast_shapes(*problem.batches)) * n * model.k
        problem = problem._replace(backend=for_size(problem.backend, elements))
    options, labels = (windowing, n, halflife), labels_of(problem)
    labels = labels if halflife is None else labels._replace(method="discounted")
    plan = plans.rolling(windowing, window is None) if halflife is None else None
    fit = execute(problem, _rolling, options, Fit, labels, time_axis=model.axis, plan=plan)
    if order is None:
        return fit
    return Fit(fit[..., np.argsort(order), *[slice(None)] * (-1 - model.axis)]._tree, fit._labels)


def _rolling(
    backend: Backend, options: tuple[Windowing, int, Any], data: Data, _: None
) -> Solution:
    (windowing, n, halflife), ndim = options, data.ndim
    if halflife is None:
        solution = solve_windows(
            backend, windowing._replace(length=min(windowing.length, data.n)), data
        )
    else:
        steps = la.full(backend, (*[1] * (ndim + 1), data.n), 1 / halflife, backend.default_float)
        solution = solve_discounted(backend, windowing.model, data, steps)
    if n == 0:
        solution = tree_map(lambda array: array[(*[slice(None)] * ndim, slice(0), ...)], solution)
    return tree_map(
        lambda array: backend.xp.moveaxis(array, ndim, ndim + 1 + windowing.model.axis), solution
    )


def _least_rows(problem: Problem, min_obs: int | None) -> Model:
    least = problem.model.k + 1 if min_obs is None else whole_number("min_obs", min_obs, 0)
    return problem.model._replace(min_obs=max(least, 1))


def with_steps(steps: Array, X: Any, y: Any, min_obs: int | None, **options: Any) -> Fit:
    """`rolling` on NumPy with a half-life, of which `steps` (..., n) pass before each row."""
    problem = prepare([X], None, y, **options)
    solution = problem.run(_discounted, _least_rows(problem, min_obs), steps[..., None, :])
    return Fit(solution, labels_of(problem)._replace(method="discounted"))


def _discounted(backend: Backend, model: Model, data: Data, _: None, steps: Array) -> Solution:
    return solve_discounted(backend, model, data, steps)


def since(starts: Array, chunks: Array, X: Any, y: Any, min_obs: int | None, **options: Any) -> Fit:
    """On NumPy, one fit for each row, on the rows from its entry of `starts`. See `Spans`."""
    problem = prepare([X], None, y, **options)
    return Fit(
        problem.run(_spans, _least_rows(problem, min_obs), starts, chunks), labels_of(problem)
    )


def _spans(backend: Backend, model: Model, data: Data, _: None, *places: Array) -> Solution:
    return least_squares(Spans(backend, model, data, *places))
