"""Penalised fits."""

from typing import Any

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._dask import plans
from manyfit._data import Data
from manyfit._entry.execute import execute, labels_of
from manyfit._inputs.arguments import argument, complete
from manyfit._inputs.arrays import on_backend
from manyfit._inputs.labels import check_pairs
from manyfit._inputs.options import boolean
from manyfit._inputs.problem import prepare
from manyfit._inputs.shapes import check_broadcast
from manyfit._models.ridge import RidgeSolution, Ridging, solve_ridge
from manyfit._models.ridge_path import solve_path, suits
from manyfit._models.wide_ridge import solve_wide_ridge
from manyfit._results.base import with_ndim
from manyfit._results.ridge_fit import RidgeFit
from manyfit._tree import Array


def ridge(
    X: Any,
    y: Any,
    alpha: Any,
    *,
    weights: Any = None,
    intercept: bool = True,
    nan_policy: str = "propagate",
    axis: int = -1,
    weight_type: str = "relative",
    loo: bool = True,
) -> RidgeFit:
    """Minimise RSS + `alpha` times the sum of the squared slopes. The options are those of `ols`.

    Columns are penalised as given, and the intercept is not. `alpha` broadcasts with the batch.
    For `alpha > 0` nothing is aliased and p may exceed n, at the cost of the smaller side. With
    `alpha` 0, the fit is that of `ols`. A path of penalties on one design shares one
    decomposition.

    :param loo: False skips the pass over the rows that `loo_mse` needs.

    >>> import manyfit as mf
    >>> mf.ridge([1, 2, 3, 4, 5], [2, 3, 5, 4, 8], [0, 3, 16]).params[:, 1]
    array([1.3, 1. , 0.5])
    """
    penalty = complete(argument("alpha", alpha))
    problem = prepare(
        [argument("X", X)], None, y,
        weights=weights, intercept=intercept, nan_policy=nan_policy, axis=axis,
        weight_type=weight_type,
        others=[penalty.values], either_side=True, call="ridge({}, alpha{})",
    )  # fmt: skip
    model, batches = problem.model, problem.batches
    check_broadcast([f"alpha {penalty.shape}", "the data"], [penalty.shape, *batches])
    problem = problem._replace(
        layout=problem.layout._replace(ndim=max(map(len, [penalty.shape, *batches])))
    )
    check_pairs([*problem.labelled, (penalty, None)])
    alpha = on_backend(problem.backend, penalty.operand, model.dtype).values
    known = isinstance(penalty.values, np.ndarray) and bool((penalty.values > 1e-30).all())
    options = Ridging(model, boolean("loo", loo), not known)
    plan = plans.ridge(options.loo) if model.k <= problem.n else None
    return execute(problem, _ridge, options, RidgeFit, labels_of(problem), alpha, plan=plan)


def _ridge(backend: Backend, options: Ridging, data: Data, _: None, alpha: Array) -> RidgeSolution:
    model = options.model
    alpha = with_ndim(la.cast(alpha, model.dtype), alpha.ndim, data.ndim)
    if data.p > data.n:
        return solve_wide_ridge(backend, options, data, alpha)
    solver = solve_path if suits(backend, model, data, alpha) else solve_ridge
    return solver(backend, options, data, alpha)
