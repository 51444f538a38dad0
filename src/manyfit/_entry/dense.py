"""Fits whose rows form a regular array."""

from typing import Any

import numpy as np

from manyfit._dask import plans
from manyfit._data import has_gaps
from manyfit._entry.execute import absorbing, execute, labels_of
from manyfit._inputs.arguments import argument
from manyfit._inputs.options import CovType, lags_of
from manyfit._inputs.problem import Problem, in_time_order, is_all_pairs, prepare
from manyfit._models.absorb import fit_absorbed
from manyfit._models.partial import fit_partial
from manyfit._models.robust import fit_dense
from manyfit._results.base import Labels
from manyfit._results.diagnostics import Diagnostics
from manyfit._results.fit import Correlation, Fit, LineFit
from manyfit._stats import influence


def _fit(problem: Problem, function: Any, result: Any, labels: Labels) -> Any:
    options = (problem.model, problem.covariance)
    plan = plans.fit(problem.covariance, function is fit_partial) if problem.lazy else None
    return execute(problem, function, options, result, labels, plan=plan)


def ols(
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    intercept: bool | str = True,
    nan_policy: str = "propagate",
    cov_type: CovType = "classic",
    axis: int = -1,
    weight_type: str = "relative",
    min_obs: int | None = None,
    absorb: Any = None,
) -> Fit:
    """Least squares of `y` (..., n) on `X` (..., n, p), for each index of the batch axes.

    Batch axes broadcast, and a shared design is factorised once. Trouble in one fit's data never
    raises: that fit gets NaN and a `status`.

    :param X: The predictors, without a column of ones. A 2-D `X` is one design, and a 1-D `X` one
        predictor. With p = 0 the fit is the mean.
    :param y: The responses. With one design, they may be a SciPy sparse array.
    :param weights: Relative inverse variances, laid out as `y` is or 1-D. Weight 0 removes a row.
    :param intercept: Whether to fit one. It is the first parameter. `"given"` says that X spans a
        constant itself: none is added, and TSS, R² and F are centred.
    :param nan_policy: `"omit"` removes, for each fit, the rows with a NaN. Masked entries and
        nulls are always removed.
    :param cov_type: `"classic"`, `"HC0"` to `"HC3"`, `HAC(lags)`, `AR1()`, `Cluster(codes)` or
        `TwoWayCluster(a, b)`.
    :param axis: The observation axis of `y` and `weights`.
    :param weight_type: With `"frequency"`, a weight is the number of times that its row was
        observed. With `"absolute"`, it is 1 / σ², and standard errors do not depend on RSS.
    :param min_obs: A fit with fewer retained rows is `TOO_FEW_ROWS`.
    :param absorb: Integer codes (n,), or a tuple of them, for fixed effects that are fitted and
        not reported. They take the intercept's place. A negative code removes its row.

    >>> import manyfit as mf
    >>> mf.ols([[1], [2], [3], [4], [5]], [[2, 3, 5, 4, 8], [9, 7, 8, 3, 1]]).params
    array([[ 0.5,  1.3],
           [11.6, -2. ]])
    """
    problem = prepare(
        [argument("X", X)], None, y,
        weights=weights, intercept=intercept, nan_policy=nan_policy, cov_type=cov_type, axis=axis,
        weight_type=weight_type, min_obs=min_obs, absorb=absorb, sparse=True,
    )  # fmt: skip
    if problem.factors:
        if not problem.model.exact:
            raise ValueError(
                "X has no columns beside the absorbed effects: call residuals for those"
            )
        return execute(problem, fit_absorbed, absorbing(problem), Fit, labels_of(problem))
    return _fit(problem, fit_dense, Fit, labels_of(problem))


def line(
    x: Any,
    y: Any,
    covariates: Any = None,
    *,
    weights: Any = None,
    intercept: bool = True,
    nan_policy: str = "propagate",
    cov_type: CovType = "classic",
    axis: int = -1,
    weight_type: str = "relative",
    min_obs: int | None = None,
) -> LineFit:
    """A straight line through `x` and `y`, both (..., n). The options are those of `ols`.

    `x` (A, 1, n) against `y` (B, n) fits all pairs with one matrix product. With `covariates`
    (n, c), the slope is that of `ols` on the covariates and then `x`.

    >>> import manyfit as mf
    >>> mf.line([1, 2, 3, 4, 5], [2, 3, 5, 4, 8])
    <LineFit: Intercept, x; slope=1.3, slope_stderr=0.378594, r=0.892844, nobs=5>
    """
    problem = prepare(
        [] if covariates is None else [argument("covariates", covariates)], argument("x", x), y,
        weights=weights, intercept=intercept, nan_policy=nan_policy, cov_type=cov_type, axis=axis,
        weight_type=weight_type, min_obs=min_obs, call="line({}{})", sparse=True,
    )  # fmt: skip
    if problem.columns is not None and problem.data.x[-1].values.ndim > 1:
        # This table's columns are separate fits.
        problem = problem._replace(columns=None)
    function, labels = fit_dense, labels_of(problem, ("x",))
    if covariates is not None:
        function, labels = fit_partial, labels._replace(names=labels.names[-1:])
    return _fit(problem, function, LineFit, labels)


def pearson(
    x: Any,
    y: Any,
    covariates: Any = None,
    *,
    weights: Any = None,
    nan_policy: str = "propagate",
    axis: int = -1,
    weight_type: str = "relative",
    min_obs: int | None = None,
) -> Correlation:
    """The correlation of `x` and `y`, which is partial with `covariates`. Shapes are as in `line`.

    >>> import manyfit as mf
    >>> mf.pearson([1, 2, 3, 4, 5], [2, 3, 5, 4, 8])
    <Correlation: r=0.892844, pvalue=0.0414242, nobs=5>
    """
    options: Any = {"weights": weights, "intercept": True, "nan_policy": nan_policy, "axis": axis}
    options |= {"weight_type": weight_type, "min_obs": min_obs, "sparse": True}
    options["call"], series = "pearson({}{})", argument("x", x)
    problem = prepare(
        [] if covariates is None else [argument("covariates", covariates)], series, y, **options
    )
    if (
        covariates is None
        and not has_gaps(problem.model, problem.data)
        and is_all_pairs(problem.batches[:2])
    ):
        # Centring each series first leaves less to compute and to keep for each pair.
        covariates = np.empty((problem.n, 0), np.int8)
        problem = prepare([argument("covariates", covariates)], series, y, **options)
    function = fit_dense if covariates is None else fit_partial
    return _fit(problem, function, Correlation, labels_of(problem))


def diagnose(
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    intercept: bool | str = True,
    nan_policy: str = "propagate",
    cov_type: CovType = "classic",
    axis: int = -1,
    weight_type: str = "relative",
) -> Diagnostics:
    problem = prepare(
        [argument("X", X)], None, y,
        weights=weights, intercept=intercept, nan_policy=nan_policy, cov_type=cov_type, axis=axis,
        weight_type=weight_type, ordered=False, call="diagnose({}{})",
    )  # fmt: skip
    problem, order = in_time_order(problem, "leave" if lags_of(cov_type) is None else "raise")
    labels = labels_of(problem)._replace(axis=problem.model.axis)
    function = influence.diagnose if problem.n else influence.diagnose_no_rows
    options, plan = (problem.model, problem.covariance), plans.diagnose(problem.covariance)
    result = execute(problem, function, options, Diagnostics, labels, plan=plan)
    return result if order is None else result._at_rows(np.argsort(order))
