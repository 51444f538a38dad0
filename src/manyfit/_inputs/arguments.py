"""The one way in. An argument keeps its masks and labels, or is refused."""

import numbers as abstract
from collections.abc import Sequence
from typing import Any

import numpy as np

from manyfit._backends import NUMPY, is_foreign
from manyfit._data import Operand
from manyfit._inputs.arrays import (
    Argument,
    Axis,
    check_real,
    is_lazy,
    is_partitioned,
    is_sparse,
    libraries_of,
    table_library,
    unmasked,
)
from manyfit._inputs.labels import check_pairs
from manyfit._inputs.tables import Table, as_series, numbers, side_by_side
from manyfit._tree import tree_map

# How each library's values lose their units.
_WITHOUT_UNITS = {"astropy": "to_value(unit)", "unyt": "to_value(unit)", "pint": "m_as(unit)"}


def argument(
    name: str, value: Any, columns: Sequence[Any] | None = None, sparse: bool = False
) -> Argument:
    """If its columns have labels and `columns` is given, those are taken.

    With `sparse`, a SciPy sparse matrix stays one.
    """
    if type(value) is np.ndarray and value.dtype.kind == "f":
        return Argument(name, Operand(value))
    if isinstance(value, Argument):
        return value
    if sparse and is_sparse(value):
        if value.ndim != 2 or 0 in value.shape:
            return argument(name, value.toarray())
        check_real(name, value.dtype)
        return Argument(name, Operand(value if value.format in ("csr", "csc") else value.tocsr()))
    if isinstance(value, str | dict):
        kind, cure = "text", "For a formula on a table, call formula(spec, data)"
        if isinstance(value, dict):
            kind, cure = "a dict", "Make a table of it, as with pandas.DataFrame"
        raise TypeError(f"{name} must be an array or a table of numbers, not {kind}. {cure}")
    if is_partitioned(value):
        raise TypeError(f"{name} is a Dask table: call formula, or pass {name}.to_dask_array(True)")
    if "xarray" in libraries_of(value):
        return _from_xarray(name, value, columns)
    if table_library(value):
        return _from_table(name, value, columns)
    if isinstance(value, list | tuple) and not _is_plain(value):
        return _from_items(name, value)
    return _from_array(name, value)


def _from_table(name: str, value: Any, columns: Sequence[Any] | None) -> Argument:
    library = table_library(value)
    if len(getattr(value, "shape", ())) == 2 or (library == "polars" and hasattr(value, "collect")):
        table = Table(value, name)
        names = tuple(table.columns if columns is None else columns)
        operand = side_by_side([numbers(table[label]) for label in names], len(table))
        return Argument(
            name,
            operand,
            names,
            library,
            (
                table.rows,
                Axis(None, value.columns if library == "pandas" and columns is None else names),
            ),
        )
    if not hasattr(value, "__len__"):
        return _from_array(name, value)
    index = None
    if library == "pandas":
        import pandas as pd

        # An index or an extension array has no labels of its own.
        value, index = (value, value.index) if hasattr(value, "iloc") else (pd.Series(value), None)
    series = as_series(value)
    names = None if series.name in (None, "") else (series.name,)  # type: ignore[assignment]
    return Argument(name, numbers(series), names, library, (Axis(None, index),))


def _from_xarray(name: str, value: Any, columns: Sequence[Any] | None) -> Argument:
    if not hasattr(value, "get_axis_num"):
        raise TypeError(f"{name} is a Dataset: pick one variable, or call manyfit.xarray.ols")
    indexes, names = getattr(value, "indexes", {}), None
    if value.ndim > 1 and value.dims[-1] in indexes and name == "X":
        names = tuple(indexes[value.dims[-1]])
        if columns is not None and names != tuple(columns):
            if absent := [label for label in columns if label not in names]:
                raise ValueError(f"{name} has no {absent} along {value.dims[-1]!r}")
            return _from_xarray(name, value.sel({value.dims[-1]: list(columns)}), None)
    given = _from_array(name, value.data.compute() if is_lazy(value.data) else value.data)
    return given._replace(columns=names, axes=tuple(Axis(d, indexes.get(d)) for d in value.dims))


def _is_plain(items: Sequence[Any]) -> bool:
    """Whether nested lists hold nothing that NumPy's conversion would drop."""
    kinds = set(map(type, items))
    if not kinds.isdisjoint((list, tuple)):
        return all(_is_plain(v if type(v) in (list, tuple) else [v]) for v in items)
    plain = abstract.Number | np.generic | str | None
    return all(kind is np.ndarray or issubclass(kind, plain) for kind in kinds)


def _from_items(name: str, items: Sequence[Any]) -> Argument:
    given = [argument(f"{name}[{i}]", item) for i, item in enumerate(items)]
    if len({item.shape for item in given}) > 1:
        raise _ragged(name)
    check_pairs([(item, None) for item in given])
    operands = [tree_map(lambda a: NUMPY.to_host(a).ravel(), item.operand) for item in given]
    joined, shape = side_by_side(operands, len(operands[0].values)), (len(given), *given[0].shape)
    axes = next(((Axis(), *item.axes) for item in given if item.axes), None)
    return Argument(name, tree_map(lambda array: array.T.reshape(shape), joined), axes=axes)


def _ragged(name: str) -> ValueError:
    return ValueError(
        f"{name} is ragged: pad it with NaN and pass nan_policy='omit', or use grouped"
    )


def _from_array(name: str, value: Any) -> Argument:
    if hasattr(value, "nnz") or hasattr(value, "nse"):
        raise TypeError(f"{name} is sparse: convert it to a dense array, as with {name}.toarray()")
    if "sparse" in str(getattr(value, "layout", "")):
        raise TypeError(f"{name} is sparse: convert it to a dense tensor, with {name}.to_dense()")
    sample = value._meta if is_lazy(value) else value
    for library in libraries_of(sample) & _WITHOUT_UNITS.keys():
        if getattr(sample, "unit", getattr(sample, "units", None)) is not None:
            path = "quantity." * hasattr(sample, "quantity") + _WITHOUT_UNITS[library]
            raise TypeError(f"{name} has units, which a fit would drop: pass {name}.{path}")
    if is_lazy(value) and np.isnan(value.shape).any():
        raise ValueError(f"{name} has chunks of unknown size: call {name}.compute_chunk_sizes()")
    try:
        operand = Operand(value) if is_foreign(value) else unmasked(value)
    except ValueError as error:
        raise _ragged(name) from error
    check_real(name, operand.values.dtype)
    return Argument(name, operand)


def in_memory(block: Operand) -> Operand:
    """A sparse or a Dask array as a dense one."""
    if is_sparse(block.values):
        return Operand(block.values.toarray())
    return argument("", block.values.compute()).operand if is_lazy(block.values) else block


def complete(given: Argument) -> Argument:
    """`given`, for an argument in which a gap has no meaning."""
    missing = given.operand.missing
    if is_lazy(given.values) or (missing is not None and missing.any()):
        raise TypeError(f"{given.name} must be a number or an array in memory, without gaps")
    return given._replace(operand=given.operand._replace(missing=None))
