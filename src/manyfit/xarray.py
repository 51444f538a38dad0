"""Fits along a named dimension. Coordinates are kept, and Dask arrays stay lazy."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from manyfit._entry import dense
from manyfit._extras import require
from manyfit._inputs.options import Cluster, CovType
from manyfit._results.attributes import read_together
from manyfit._results.fit import Fit
from manyfit._results.frames import MODEL_COLUMNS

__all__ = ["line", "ols", "pearson"]

xr = require("xarray", "xarray")

_PER_TERM = ("params", "stderr", "tvalue", "pvalue", "log_pvalue", "aliased")
_SLOPE = ("slope", "slope_stderr", "slope_tvalue", "slope_pvalue", "slope_log_pvalue")
_YEARS_PER_UNIT = {"year": 1, "decade": 10}
_DAYS_PER_YEAR = {"360_day": 360, "noleap": 365, "365_day": 365, "all_leap": 366, "366_day": 366}


def _labelled(name: str, value: Any, y: Any, dim: Hashable) -> Any:
    """A DataArray from one, from the name of a coordinate of y, or from values along `dim`."""
    if isinstance(value, xr.Dataset):
        return value.to_dataarray("_column")
    if isinstance(value, str):
        if value not in y.coords:
            raise ValueError(
                f"{name}={value!r} is not a coordinate of y, which has {list(y.coords)}"
            )
        return y[value]
    if value is None or isinstance(value, xr.DataArray):
        return value
    most = 2 if name in ("X", "covariates") else 1
    if not 1 <= np.ndim(value) <= most:
        raise TypeError(f"{name} must be a DataArray, a coordinate's name, or values along {dim!r}")
    return xr.DataArray(np.asanyarray(value), dims=(dim, "_column")[: np.ndim(value)])


def _elapsed(x: Any, unit: str | None) -> tuple[Any, dict[str, Any]]:
    """Dates as time since the earliest, and attributes that say so."""
    if unit not in (None, "day", *_YEARS_PER_UNIT):
        raise ValueError(f"time_unit must be 'day', 'year' or 'decade', not {unit!r}")
    first = x.values.flat[0] if x.dtype == object and x.size else None
    if x.dtype.kind not in "Mm" and not hasattr(first, "calendar"):
        if unit is not None:
            raise ValueError(f"time_unit is for dates, but x has dtype {x.dtype}")
        return x, {}
    if unit is None:
        raise TypeError("x holds dates: pass time_unit='day', 'year' or 'decade'")
    values = x.values
    if first is None:
        known = values[~np.isnat(values)]
        origin = known.min() if known.size else values.dtype.type("NaT")
        days = (values - origin) / np.timedelta64(1, "D")
    else:
        origin = values.min()
        days = np.vectorize(lambda date: (date - origin).total_seconds() / 86400, [float])(values)
    year = _DAYS_PER_YEAR.get(getattr(first, "calendar", ""), 365.25)
    length = 1 if unit == "day" else year * _YEARS_PER_UNIT[unit]
    attributes = {"time_unit": unit, "time_origin": str(origin), "days_per_time_unit": length}
    return x.copy(data=days / length), attributes


class _Call:
    """Named arrays as positional ones, with the same batch axes and then `dim`."""

    def __init__(self, y: Any, dim: Hashable, cov_type: CovType, **given: Any) -> None:
        if not isinstance(y, xr.DataArray):
            raise TypeError(f"y must be a DataArray, not {type(y).__name__}")
        given |= {"y": y, "clusters": getattr(cov_type, "codes", None)}
        named = {name: _labelled(name, v, y, dim) for name, v in given.items() if v is not None}
        for name, array in named.items():
            if dim not in array.dims:
                raise ValueError(
                    f"{name} has no dimension {dim!r}: its dimensions are {array.dims}"
                )
        try:
            self.arrays = dict(
                zip(named, xr.align(*named.values(), join="exact", copy=False), strict=True)
            )
        except ValueError as error:
            raise ValueError(f"the coordinates of {', '.join(named)} differ: {error}") from error

        # A design's columns are along its last dimension that y lacks.
        self.columns = {
            name: next(
                (d for d in ("_column", *array.dims[::-1]) if d in array.dims and d not in y.dims),
                None,
            )
            for name, array in named.items()
            if name in ("X", "covariates")
        }
        dims = [d for name, a in named.items() for d in a.dims if d != self.columns.get(name)]
        self.dim, self.dims = dim, [d for d in dict.fromkeys([*y.dims, *dims]) if d != dim]
        self.cov_type = cov_type
        if isinstance(cov_type, Cluster):
            self.cov_type = Cluster(self["clusters"], cov_type.num_groups)

    def __getitem__(self, name: str) -> Any:
        if name not in self.arrays:
            return None
        array, dims = self.arrays[name], [*self.dims, self.dim]
        if name in self.columns:
            dims.append(self.columns[name])
        present = array.transpose(*(d for d in dims if d in array.dims)).data
        return present[tuple(slice(None) if d in array.dims else None for d in dims)]

    def dataset(
        self, result: Any, names: Sequence[str], terms: Sequence[str] = (), **attributes: Any
    ) -> Any:
        coords = {
            name: coord.variable
            for array in self.arrays.values()
            for name, coord in array.coords.items()
            if set(coord.dims) <= set(self.dims)
        }
        if clash := {*coords, *self.dims} & {*names, *(["term", *_PER_TERM] if terms else [])}:
            raise ValueError(
                f"the coordinates {sorted(map(str, clash))} have the names of results: rename them"
            )
        if terms:
            names, coords["term"] = (*names, *_PER_TERM), list(terms)
        if isinstance(result, Fit):
            values = read_together(result, names)
        else:
            values = {name: getattr(result, name, None) for name in names}
        variables = {
            name: (self.dims if name not in _PER_TERM or not terms else [*self.dims, "term"], array)
            for name, array in values.items()
            if array is not None
        }
        return xr.Dataset(variables, coords, attributes)


def line(
    x: Any,
    y: Any,
    dim: Hashable,
    time_unit: str | None = None,
    *,
    covariates: Any = None,
    weights: Any = None,
    intercept: bool = True,
    nan_policy: str = "propagate",
    cov_type: CovType = "classic",
) -> Any:
    """`manyfit.line` along `dim`, as a Dataset with a variable for each attribute.

    `x` may be the name of a coordinate of `y`. Dates need `time_unit`: `"day"`, `"year"` or
    `"decade"`. They count from the earliest, and a year has 365.25 days unless the calendar has
    years of a fixed length. The Dataset's attributes record this.
    """
    attributes: dict[str, Any] = {}
    if isinstance(y, xr.DataArray):
        x, attributes = _elapsed(_labelled("x", x, y, dim), time_unit)
    call = _Call(y, dim, cov_type, x=x, covariates=covariates, weights=weights)
    fit = dense.line(
        call["x"], call["y"], call["covariates"],
        weights=call["weights"], intercept=intercept, nan_policy=nan_policy, cov_type=call.cov_type,
    )  # fmt: skip
    terms = (*fit.names[:-1], str(x.name or "x")) if covariates is None else ()
    return call.dataset(fit, (*_SLOPE, "intercept", "r", *MODEL_COLUMNS), terms, **attributes)


def ols(
    X: Any,
    y: Any,
    dim: Hashable,
    *,
    weights: Any = None,
    intercept: bool = True,
    nan_policy: str = "propagate",
    cov_type: CovType = "classic",
) -> Any:
    """`manyfit.ols` along `dim`, as a Dataset whose parameters lie along `"term"`.

    The predictors are the variables of a Dataset `X`, or lie along the last dimension of a
    DataArray `X` that `y` lacks. If there is none, `X` is one predictor.
    """
    call = _Call(y, dim, cov_type, X=X, weights=weights)
    fit = dense.ols(
        call["X"], call["y"],
        weights=call["weights"], intercept=intercept, nan_policy=nan_policy, cov_type=call.cov_type,
    )  # fmt: skip
    design, column, terms = call.arrays["X"], call.columns["X"], fit.names
    if column in design.coords or (column is None and design.name is not None):
        names = [design.name] if column is None else design[column].values
        terms = (*terms[: int(intercept)], *map(str, names))
    return call.dataset(fit, MODEL_COLUMNS, terms)


def pearson(
    x: Any,
    y: Any,
    dim: Hashable,
    *,
    covariates: Any = None,
    weights: Any = None,
    nan_policy: str = "propagate",
) -> Any:
    """`manyfit.pearson` along `dim`, as a Dataset. A correlation with dates needs no unit."""
    if isinstance(y, xr.DataArray):
        x = _labelled("x", x, y, dim)
        x = _elapsed(x, "day" if x.dtype.kind in "MmO" else None)[0]
    call = _Call(y, dim, "classic", x=x, covariates=covariates, weights=weights)
    result = dense.pearson(
        call["x"], call["y"], call["covariates"], weights=call["weights"], nan_policy=nan_policy
    )
    return call.dataset(result, ("r", "pvalue", "log_pvalue", "nobs", "status", "ok"))
