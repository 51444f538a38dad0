"""Fits along a named dimension. Coordinates are kept, and Dask arrays stay lazy."""

import datetime
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from manyfit._entry import dense
from manyfit._entry import residuals as on_arrays
from manyfit._extras import require
from manyfit._inputs.arguments import argument
from manyfit._inputs.arrays import table_library
from manyfit._inputs.options import Cluster, CovType, lags_of, ways_of, with_ways
from manyfit._results.attributes import read_together
from manyfit._results.fit import Fit
from manyfit._results.frames import MODEL_COLUMNS

__all__ = ["line", "ols", "pearson", "residuals"]

xr, pd = require("xarray", "xarray"), require("pandas", "xarray")

_PER_TERM = ("params", "stderr", "tvalue", "pvalue", "log_pvalue", "aliased")
_SLOPE = ("slope", "slope_stderr", "slope_tvalue", "slope_pvalue", "slope_log_pvalue")
_YEARS_PER_UNIT = {"year": 1, "decade": 10}
_DAYS_PER_YEAR = {"360_day": 360, "noleap": 365, "365_day": 365, "all_leap": 366, "366_day": 366}


def _labelled(name: str, value: Any, y: Any, dim: Any) -> Any:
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
    if isinstance(dim, list):
        raise TypeError(f"with several dimensions to fit along, {name} must be a DataArray")
    most = 2 if name in ("X", "covariates") else 1
    ndim = len(value.shape) if hasattr(value, "shape") else np.ndim(value)
    if not 1 <= ndim <= most:
        raise TypeError(f"{name} must be a DataArray, a coordinate's name, or values along {dim!r}")
    dims = (dim, "_column")[:ndim]
    if table_library(value) == "pandas" and hasattr(value, "iloc"):
        labels = {dim: value.index.rename(dim)}
    else:
        labels = {}
    numeric = name != "x" or getattr(getattr(value, "dtype", None), "kind", "O") not in "MmO"
    sample = np.zeros(0) if numeric else np.asanyarray(value)
    if sample.dtype.kind in "Mm" or (sample.size and hasattr(sample.flat[0], "year")):
        return xr.DataArray(sample, labels, dims)
    given = argument(name, value)
    values, _, missing = given.operand
    if missing is not None:
        values = np.ma.MaskedArray(values, missing)
    if ndim == 2 and given.columns is not None:
        labels["_column"] = list(given.columns)
    return _with_mask(values, labels, dims)


def _with_mask(values: Any, labels: dict[Hashable, Any], dims: tuple[Hashable, ...]) -> Any:
    """xarray would turn a mask into NaN, which removes a row only if gaps are omitted."""
    array = xr.DataArray(np.ma.getdata(values) if np.ma.isMA(values) else values, labels, dims)
    return array.assign_coords(_mask=(dims, values.mask)) if np.ma.isMA(values) else array


def _elapsed(x: Any, unit: str | None) -> tuple[Any, dict[str, Any]]:
    """Dates as time since the earliest, and attributes that say so."""
    if unit not in (None, "day", *_YEARS_PER_UNIT):
        raise ValueError(f"time_unit must be 'day', 'year' or 'decade', not {unit!r}")
    zoned = getattr(x.dtype, "tz", None) is not None
    values = pd.Index(x.data).tz_convert(None).to_numpy() if zoned else np.zeros(0)
    values = x.values if x.dtype.kind in "MmO" and not zoned else values
    first = values.flat[0] if values.dtype == object and values.size else None
    if isinstance(first, datetime.date):
        stamps = pd.to_datetime(values.ravel(), utc=True).tz_localize(None)
        values, first = stamps.to_numpy().reshape(values.shape), None
    if values.dtype.kind not in "Mm" and not hasattr(first, "calendar"):
        if unit is not None:
            raise ValueError(f"time_unit is for dates, but x has dtype {x.dtype}")
        return x, {}
    if unit is None:
        raise TypeError("x holds dates or durations: pass time_unit='day', 'year' or 'decade'")
    if first is None:
        origin, days = _days(values)
    else:
        origin = values.min()
        days = np.vectorize(lambda date: (date - origin).total_seconds() / 86400, [float])(values)
    year = _DAYS_PER_YEAR.get(getattr(first, "calendar", ""), 365.25)
    length = 1 if unit == "day" else year * _YEARS_PER_UNIT[unit]
    attributes = {"time_unit": unit, "time_origin": str(origin), "days_per_time_unit": length}
    return xr.DataArray(days / length, x.coords, x.dims, x.name), attributes


def _days(values: Any) -> tuple[Any, Any]:
    """The earliest date, or a duration of 0, and the days since."""
    known, ticks = ~np.isnat(values), values.astype(np.int64)
    tick = np.array(1, values.dtype.str.replace("M8", "m8")) / np.timedelta64(1, "D")
    if values.dtype.kind == "m" or not known.any():
        return 0, np.where(known, ticks * tick, np.nan)
    # Two dates may be further apart than a signed integer reaches.
    since = (ticks - ticks[known].min()).view(np.uint64)
    return values[known].min(), np.where(
        known, since / round(1 / tick) if tick < 1 else since * tick, np.nan
    )


class _Call:
    """Named arrays as positional ones, with the same batch axes and then `dim`."""

    def __init__(self, y: Any, dim: Any, cov_type: CovType, **given: Any) -> None:
        if not isinstance(y, xr.DataArray):
            raise TypeError(f"y must be a DataArray, not {type(y).__name__}")
        given |= {"y": y} | {f"clusters{i}": way.codes for i, way in enumerate(ways_of(cov_type))}
        self.along = along = dim if isinstance(dim, list) else [dim]
        if len(along) > 1 and lags_of(cov_type) is not None:
            raise ValueError("HAC and AR1 follow one dimension in time: pass a single dim")
        dim = along[0] if len(along) == 1 else along
        named = {name: _labelled(name, v, y, dim) for name, v in given.items() if v is not None}
        for name, array in named.items():
            if not along or not (all if name == "y" else any)(d in array.dims for d in along):
                raise ValueError(
                    f"{name} has no dimension {dim!r}: its dimensions are {array.dims}"
                )
        try:
            self.arrays = dict(
                zip(named, xr.align(*named.values(), join="exact", copy=False), strict=True)
            )
        except ValueError as error:
            raise ValueError(f"the coordinates of {', '.join(named)} differ: {error}") from error

        times = next(
            (a.indexes[along[0]] for a in self.arrays.values() if along[0] in a.indexes), None
        )
        in_time = times is not None and times.inferred_type not in ("string", "mixed-integer")
        if lags_of(cov_type) is not None and in_time and not times.is_monotonic_increasing:  # type: ignore[union-attr]
            order = times.argsort(kind="stable")  # type: ignore[union-attr]
            self.arrays = {name: array.isel({dim: order}) for name, array in self.arrays.items()}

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
        self.dims = [d for d in dict.fromkeys([*y.dims, *dims]) if d not in along]
        self.sizes = [y.sizes[d] for d in along]
        ways = [
            Cluster(self[f"clusters{i}"], w.num_groups) for i, w in enumerate(ways_of(cov_type))
        ]
        self.cov_type = with_ways(cov_type, ways)

    def __getitem__(self, name: str) -> Any:
        if name not in self.arrays:
            return None
        array, dims = self.arrays[name], [*self.dims, *self.along]
        if name in self.columns:
            dims.append(self.columns[name])
        array = array.transpose(*(d for d in dims if d in array.dims))
        present = array.data
        if "_mask" in array.coords:
            present = np.ma.MaskedArray(present, array["_mask"].data)
        present = present[tuple(slice(None) if d in array.dims else None for d in dims)]
        if len(self.along) == 1:
            return present
        lead, columns = (
            present.shape[: len(self.dims)],
            present.shape[len(self.dims) + len(self.along) :],
        )
        return np.broadcast_to(present, (*lead, *self.sizes, *columns)).reshape(
            *lead, math.prod(self.sizes), *columns
        )

    def coordinates(self, dims: Sequence[Hashable]) -> dict[Hashable, Any]:
        # A scalar coordinate, as a selection leaves, gives way to the dimension of its name.
        return {
            name: coord.variable
            for array in self.arrays.values()
            for name, coord in array.coords.items()
            if set(coord.dims) <= set(dims)
            and (name not in dims or name in coord.dims)
            and name != "_mask"
        }

    def dataset(
        self, result: Any, names: Sequence[str], terms: Sequence[str] = (), **attributes: Any
    ) -> Any:
        coords = self.coordinates(self.dims)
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


def _design(X: Any, y: Any, dim: Any, unit: str | None) -> tuple[Any, dict[str, Any]]:
    """X with its dates as time since the earliest, and attributes that say so."""
    if isinstance(X, xr.Dataset):
        dated = [name for name, array in X.items() if _may_hold_dates(array)]
        if len(dated) > 1 or (unit is not None and not dated):
            raise ValueError(f"time_unit is for one variable of dates, but X has {len(dated)}")
        elapsed, attributes = _elapsed(X[dated[0]], unit) if dated else (None, {})
        return X.assign(dict.fromkeys(dated, elapsed)), attributes
    if not isinstance(y, xr.DataArray):
        return X, {}
    return _elapsed(_labelled("x" if unit else "X", X, y, dim), unit)


def _may_hold_dates(array: Any) -> bool:
    return array.dtype.kind in "MmO"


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
        x, attributes = _elapsed(_labelled("x", x, y, dim), time_unit)
    call = _Call(y, dim, cov_type, x=x, covariates=covariates, weights=weights)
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
    call = _Call(y, dim, cov_type, X=X, weights=weights)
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
        x = _labelled("x", x, y, dim)
        x = _elapsed(x, "day" if _may_hold_dates(x) else None)[0]
    call = _Call(y, dim, "classic", x=x, covariates=covariates, weights=weights)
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
        x = (
            x
            if isinstance(x, xr.Dataset)
            else _labelled("x" if np.ndim(x) == 1 else "X", x, y, dim)
        )
        dated = any(map(_may_hold_dates, x.values() if isinstance(x, xr.Dataset) else [x]))
        x = _design(x, y, dim, time_unit or ("day" if dated else None))[0]
    call = _Call(y, dim, "classic", X=x, weights=weights)
    found = on_arrays.residuals(
        call["X"], call["y"], None, None, -1, None, weights=call["weights"], intercept=intercept,
        nan_policy=nan_policy, weight_type=weight_type, min_obs=min_obs,
    )  # fmt: skip
    dims, found = [*call.dims, *call.along], found.reshape(*found.shape[:-1], *call.sizes)
    return xr.DataArray(found, call.coordinates(dims), dims, y.name, y.attrs).transpose(
        ..., *y.dims
    )
