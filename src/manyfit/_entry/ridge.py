"""Penalised fits."""

from typing import Any

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Model
from manyfit._entry.execute import execute, labels_of
from manyfit._inputs.arrays import is_lazy, on_backend
from manyfit._inputs.problem import prepare
from manyfit._inputs.shapes import check_broadcast
from manyfit._inputs.tables import argument
from manyfit._models.ridge import RidgeSolution, solve_ridge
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
) -> RidgeFit:
    """Minimise RSS + `alpha` times the sum of the squared slopes. The options are those of `ols`.

    Columns are penalised as given, and the intercept is not. `alpha` broadcasts with the batch.
    For `alpha > 0` nothing is aliased and p may exceed n, at the cost of the smaller side. Such
    a wide fit is `RANK_DEFICIENT` and NaN if its columns' scales are too far apart to resolve.

    >>> import manyfit as mf
    >>> mf.ridge([1, 2, 3, 4, 5], [2, 3, 5, 4, 8], [0, 3, 16]).params[:, 1]
    array([1.3, 1. , 0.5])
    """
    penalty = argument("alpha", alpha)
    if is_lazy(penalty.values) or penalty.operand.missing is not None:
        raise TypeError("alpha must be a number or an array in memory, without gaps")
    # Without a penalty, only the columns' side can say which of them are aliased.
    unpenalised = isinstance(penalty.values, np.ndarray) and not penalty.values.all()
    problem = prepare(
        [argument("X", X)], None, y,
        weights=weights, intercept=intercept, nan_policy=nan_policy, axis=axis,
        others=[penalty.values], either_side=not unpenalised,
    )  # fmt: skip
    model, batches = problem.model, problem.batches
    check_broadcast([f"alpha {penalty.shape}", "the data"], [penalty.shape, *batches])
    problem = problem._replace(
        layout=problem.layout._replace(ndim=max(map(len, [penalty.shape, *batches])))
    )
    wide = len(model.exact) > problem.n and not unpenalised
    alpha = on_backend(problem.backend, penalty.operand, model.dtype).values
    return execute(problem, _ridge, (model, wide), RidgeFit, labels_of(problem), alpha)


def _ridge(
    backend: Backend, options: tuple[Model, bool], data: Data, _: None, alpha: Array
) -> RidgeSolution:
    model, wide = options
    alpha = with_ndim(la.cast(alpha, model.dtype), alpha.ndim, data.ndim)
    return (solve_wide_ridge if wide else solve_ridge)(backend, model, data, alpha)
