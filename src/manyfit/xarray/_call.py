"""From named dimensions to axes, and back."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from manyfit._extras import require
from manyfit._inputs.arguments import argument
from manyfit._inputs.arrays import table_library
from manyfit._inputs.options import Cluster, CovType, lags_of, ways_of, with_ways
from manyfit._results.attributes import read_together
from manyfit._results.fit import Fit

xr = require("xarray", "xarray")

PER_TERM = ("params", "stderr", "tvalue", "pvalue", "log_pvalue", "aliased")


def labelled(name: str, value: Any, y: Any, dim: Any) -> Any:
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


class Call:
    """Named arrays as positional ones, with the same batch axes and then `dim`."""

    def __init__(self, y: Any, dim: Any, cov_type: CovType, **given: Any) -> None:
        if not isinstance(y, xr.DataArray):
            raise TypeError(f"y must be a DataArray, not {type(y).__name__}")
        given |= {"y": y} | {f"clusters{i}": way.codes for i, way in enumerate(ways_of(cov_type))}
        self.along = along = dim if isinstance(dim, list) else [dim]
        if len(along) > 1 and lags_of(cov_type) is not None:
            raise ValueError("HAC and AR1 follow one dimension in time: pass a single dim")
        dim = along[0] if len(along) == 1 else along
        named = {name: labelled(name, v, y, dim) for name, v in given.items() if v is not None}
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
        if clash := {*coords, *self.dims} & {*names, *(["term", *PER_TERM] if terms else [])}:
            raise ValueError(
                f"the coordinates {sorted(map(str, clash))} have the names of results: rename them"
            )
        if terms:
            names, coords["term"] = (*names, *PER_TERM), list(terms)
        if isinstance(result, Fit):
            values = read_together(result, names)
        else:
            values = {name: getattr(result, name, None) for name in names}
        variables = {
            name: (self.dims if name not in PER_TERM or not terms else [*self.dims, "term"], array)
            for name, array in values.items()
            if array is not None
        }
        return xr.Dataset(variables, coords, attributes)
