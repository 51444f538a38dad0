"""Fits along a named dimension. Coordinates are kept, and Dask arrays stay lazy."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from manyfit._entry import dense
from manyfit._entry import residuals as on_arrays
from manyfit._extras import require
from manyfit._inputs.options import CovType
from manyfit._results.frames import MODEL_COLUMNS
from manyfit.xarray._call import Call, labelled
from manyfit.xarray._dates import elapsed, may_hold_dates

__all__ = ["line", "ols", "pearson", "residuals"]

xr = require("xarray", "xarray")

_SLOPE = ("slope", "slope_stderr", "slope_tvalue", "slope_pvalue", "slope_log_pvalue")


def _design(X: Any, y: Any, dim: Any, unit: str | None) -> tuple[Any, dict[str, Any]]:
    """X with its dates as time since the earliest, and attributes that say so."""
    if isinstance(X, xr.Dataset):
        dated = [name for name, array in X.items() if may_hold_dates(array)]
        if len(dated) > 1 or (unit is not None and not dated):
            raise ValueError(f"time_unit is for one variable of dates, but X has {len(dated)}")
        since, attributes = elapsed(X[dated[0]], unit) if dated else (None, {})
        return X.assign(dict.fromkeys(dated, since)), attributes
    if not isinstance(y, xr.DataArray):
        return X, {}
    return elapsed(labelled("x" if unit else "X", X, y, dim), unit)


def _model_columns(weight_type: str) -> tuple[str, ...]:
    return (*MODEL_COLUMNS, "chi2_pvalue") if weight_type == "absolute" else MODEL_COLUMNS


def line(
    x: Any,
    y: Any,
    dim: Hashable | list[Hashable],
    time_unit: str | None = None,
    *,
    covariates: Any = None,
    weights: Any = None,
    intercept: bool = True,
    nan_policy: str = "propagate",
    cov_type: CovType = "classic",
    weight_type: str = "relative",
    min_obs: int | None = None,
) -> Any:
    """`manyfit.line` along `dim`, as a Dataset with a variable for each attribute.

    `x` may be the name of a coordinate of `y`. Dates need `time_unit`: `"day"`, `"year"` or
    `"decade"`. They count from the earliest, and durations from 0. A year has 365.25 days unless
    the calendar has years of a fixed length. The Dataset's attributes record this.

    If `dim` is a list, each fit takes the values along all of those dimensions.
    """
    attributes: dict[str, Any] = {}
    if isinstance(y, xr.DataArray):
        x, attributes = elapsed(labelled("x", x, y, dim), time_unit)
    call = Call(y, dim, cov_type, x=x, covariates=covariates, weights=weights)
    fit = dense.line(
        call["x"], call["y"], call["covariates"],
        weights=call["weights"], intercept=intercept, nan_policy=nan_policy, cov_type=call.cov_type,
        weight_type=weight_type, min_obs=min_obs,
    )  # fmt: skip
    terms = (*fit.names[:-1], str(x.name or "x")) if covariates is None else ()
    return call.dataset(
        fit, (*_SLOPE, "intercept", "r", *_model_columns(weight_type)), terms, **attributes
    )


def ols(
    X: Any,
    y: Any,
    dim: Hashable | list[Hashable],
    time_unit: str | None = None,
    *,
    weights: Any = None,
    intercept: bool = True,
    nan_policy: str = "propagate",
    cov_type: CovType = "classic",
    weight_type: str = "relative",
    min_obs: int | None = None,
) -> Any:
    """`manyfit.ols` along `dim`, as a Dataset whose parameters lie along `"term"`.

    The predictors are the variables of a Dataset `X`, or lie along the last dimension of a
    DataArray `X` that `y` lacks. If there is none, `X` is one predictor. One of them may hold
    dates, which need `time_unit` as in `line`.
    """
    X, attributes = _design(X, y, dim, time_unit)
    call = Call(y, dim, cov_type, X=X, weights=weights)
    fit = dense.ols(
        call["X"], call["y"],
        weights=call["weights"], intercept=intercept, nan_policy=nan_policy, cov_type=call.cov_type,
        weight_type=weight_type, min_obs=min_obs,
    )  # fmt: skip
    design, column, terms = call.arrays["X"], call.columns["X"], fit.names
    if column in design.coords or (column is None and design.name is not None):
        names = [design.name] if column is None else design[column].values
        terms = (*terms[: int(intercept)], *map(str, names))
    return call.dataset(fit, _model_columns(weight_type), terms, **attributes)


def pearson(
    x: Any,
    y: Any,
    dim: Hashable | list[Hashable],
    *,
    covariates: Any = None,
    weights: Any = None,
    nan_policy: str = "propagate",
    weight_type: str = "relative",
    min_obs: int | None = None,
) -> Any:
    """`manyfit.pearson` along `dim`, as a Dataset. A correlation with dates needs no unit."""
    if isinstance(y, xr.DataArray):
        x = labelled("x", x, y, dim)
        x = elapsed(x, "day" if may_hold_dates(x) else None)[0]
    call = Call(y, dim, "classic", x=x, covariates=covariates, weights=weights)
    result = dense.pearson(
        call["x"], call["y"], call["covariates"], weights=call["weights"], nan_policy=nan_policy,
        weight_type=weight_type, min_obs=min_obs,
    )  # fmt: skip
    return call.dataset(result, ("r", "pvalue", "log_pvalue", "nobs", "status", "ok"))


def residuals(
    x: Any,
    y: Any,
    dim: Hashable | list[Hashable],
    time_unit: str | None = None,
    *,
    weights: Any = None,
    intercept: bool = True,
    nan_policy: str = "propagate",
    weight_type: str = "relative",
    min_obs: int | None = None,
) -> Any:
    """`y` less its fit on `x` along `dim`, as a DataArray like `y`.

    `x` is what `ols` takes as `X`. Dates need no unit, as the residuals do not depend on it.
    """
    if isinstance(y, xr.DataArray):
        x = x if isinstance(x, xr.Dataset) else labelled("x" if np.ndim(x) == 1 else "X", x, y, dim)
        dated = any(map(may_hold_dates, x.values() if isinstance(x, xr.Dataset) else [x]))
        x = _design(x, y, dim, time_unit or ("day" if dated else None))[0]
    call = Call(y, dim, "classic", X=x, weights=weights)
    found = on_arrays.residuals(
        call["X"], call["y"], None, None, -1, None, weights=call["weights"], intercept=intercept,
        nan_policy=nan_policy, weight_type=weight_type, min_obs=min_obs,
    )  # fmt: skip
    dims, found = [*call.dims, *call.along], found.reshape(*found.shape[:-1], *call.sizes)
    return xr.DataArray(found, call.coordinates(dims), dims, y.name, y.attrs).transpose(
        ..., *y.dims
    )
