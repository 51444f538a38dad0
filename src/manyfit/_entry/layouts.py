"""Fits on groups and windows of rows."""

import math
from typing import Any

import numpy as np

from manyfit._backends import Backend
from manyfit._data import Data, Operand, has_gaps
from manyfit._entry.execute import execute, labels_of
from manyfit._inputs.arguments import argument
from manyfit._inputs.arrays import is_lazy
from manyfit._inputs.labels import check_pairs
from manyfit._inputs.options import HAC, CovType, code_range, codes_argument, whole_number
from manyfit._inputs.problem import codes_on, in_time_order, prepare
from manyfit._inputs.shapes import Place
from manyfit._kernels import for_size
from manyfit._layouts.groups import Grouping
from manyfit._lstsq.fits import Windowing, solve_windows
from manyfit._lstsq.solution import Solution
from manyfit._models.robust import fit_groups
from manyfit._results.fit import Fit
from manyfit._tree import tree_map

# Inferred groups may outnumber the rows by this many. More suggests identifiers, not codes.
MOST_EMPTY_GROUPS = 1_000_000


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
    design, response, codes = argument("X", X), argument("y", y), codes_argument("groups", groups)
    problem = prepare(
        [design], None, response,
        weights=weights, intercept=intercept, nan_policy=nan_policy, cov_type=cov_type,
        others=[] if is_lazy(codes.values) else [codes.values], ordered=False,
        call="grouped({}, groups{})",
    )  # fmt: skip
    if problem.lazy or is_lazy(codes.values):
        raise TypeError("grouped does not take Dask arrays: compute them first")
    if problem.layout.ndim or codes.shape != (problem.n,):
        raise ValueError(
            f"grouped takes X (N, p), y (N,), weights (N,) and groups (N,), not X {design.shape}, "
            f"y {response.shape} and groups {codes.shape}"
        )
    labelled = [*problem.labelled, (codes, Place())]
    check_pairs(labelled)
    if isinstance(cov_type, HAC):
        problem, order = in_time_order(problem._replace(labelled=labelled), "sort")
        codes = codes if order is None else codes._replace(operand=Operand(codes.values[order]))

    count, tidy = None if num_groups is None else whole_number("num_groups", num_groups, 0), False
    if count is None or problem.backend.on_host:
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
    fit = execute(
        problem, fit_groups, (grouping, problem.covariance), Fit, labels_of(problem), codes
    )
    return fit if count else fit[:0]


def rolling(
    X: Any,
    y: Any,
    window: int | None,
    min_obs: int | None = None,
    *,
    weights: Any = None,
    intercept: bool = True,
    nan_policy: str = "propagate",
    axis: int = -1,
) -> Fit:
    """One fit for each position of `y`, on the rows up to it. The options are those of `ols`.

    The batch has the shape of `y`. A bad row affects only the windows that hold it.

    :param window: The number of positions in a window, or None to use all rows so far.
    :param min_obs: The fewest retained rows that get a fit. It defaults to `window`, or to k + 1
        when expanding or omitting. Unless it is given, the first `window - 1` fits are NaN.

    >>> import manyfit as mf
    >>> mf.rolling([1, 2, 3, 4, 5], [2, 3, 5, 4, 8], 3).params[:, 1]
    array([nan, nan, 1.5, 0.5, 1.5])
    """
    problem = prepare(
        [argument("X", X)], None, y,
        weights=weights, intercept=intercept, nan_policy=nan_policy, axis=axis,
        call="rolling({}, window{})",
    )  # fmt: skip
    problem, order = in_time_order(problem)
    model, n, first = problem.model, problem.n, 0
    window = None if window is None else whole_number("window", window, 1)
    if min_obs is not None:
        min_obs = whole_number("min_obs", min_obs, 0)
        if window is not None and min_obs > window:
            raise ValueError(f"min_obs ({min_obs}) cannot exceed window ({window})")
    elif window is None:
        min_obs = model.k + 1
    else:
        first = window - 1
        min_obs = min(model.k + 1, window) if has_gaps(model, problem.data) else window
    length = max(n if window is None else min(window, n), 1)
    windowing = Windowing(
        model._replace(min_obs=min(max(min_obs, 1), n + 1)), length, min(first, n)
    )
    if problem.backend.on_host and not problem.lazy:
        # Each series sums the design's products, even if it shares the design.
        elements = math.prod(np.broadcast_shapes(*problem.batches)) * n * model.k
        problem = problem._replace(backend=for_size(problem.backend, elements))
    options = (windowing, n)
    fit = execute(problem, _rolling, options, Fit, labels_of(problem), time_axis=model.axis)
    return fit if order is None else fit[..., np.argsort(order), *[slice(None)] * (-1 - model.axis)]


def _rolling(backend: Backend, options: tuple[Windowing, int], data: Data, _: None) -> Solution:
    windowing, n = options
    ndim, solution = data.ndim, solve_windows(backend, windowing, data)
    if n == 0:
        solution = tree_map(lambda array: array[(*[slice(None)] * ndim, slice(0), ...)], solution)
    return tree_map(
        lambda array: backend.xp.moveaxis(array, ndim, ndim + 1 + windowing.model.axis), solution
    )
