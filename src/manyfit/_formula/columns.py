"""Columns as a formula's terms hold them: pandas series over all rows, with their gaps.

Floats are float64 and integers int64. Integers and booleans with gaps have pandas' nullable types.
A term of several columns is a table of floats.
"""

import re
from typing import Any

import numpy as np

from manyfit._data import Operand
from manyfit._extras import require
from manyfit._inputs.arrays import table_library
from manyfit._inputs.tables import categories, is_category, is_number, numbers, typed, unboxed
from manyfit._tree import Array

pd = require("pandas", "tables")

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_SIGNS = r"[-+−()%‰$€£¥₹\s]*"
_NUMBER_OR_DATE = re.compile(
    rf"{_SIGNS}[.,]?\d[\d.,'\s]*(e[-+]?\d+)?{_SIGNS}"
    r"|\s*(\d{4}[-/.]\d\d?([-/.]\d\d?)?|\d\d?[-/.]\d\d?[-/.]\d{2,4})([ t]\d.*)?\s*"
    rf"|\s*(\d\d?[-/. ]*)?{_MONTH}[-/., ]*(\d\d?[-/, ]+)?\d{{2,4}}( \d.*)?\s*",
    re.IGNORECASE,
)


def from_table(series: Any) -> Any:
    series = typed(series)
    if is_category(series):
        return pd.Series(categories(series))
    if is_number(series):
        values, _, missing = numbers(series)
        column = tidy(values)
        return column if missing is None else taken(column, sources_of(~missing, in_place=True))
    if table_library(series.to_native()) == "pandas":
        return tidy(series.to_native())
    column, zone = tidy(series.to_numpy()), getattr(series.dtype, "time_zone", None)
    return column if zone is None else column.dt.tz_localize("UTC").dt.tz_convert(zone)


def holds_days(series: Any) -> bool:
    """Whether a table's column is of dates without a time."""
    native = series.to_native()
    boxed = table_library(native) == "pandas" and pd.api.types.infer_dtype(native) == "date"
    return boxed or str(series.dtype) == "Date"


def tidy(values: Any) -> Any:
    """Whatever a term gave, in the form above."""
    if isinstance(values, dict) or np.ndim(values) == 2:
        names = getattr(getattr(values, "__formulaic_metadata__", None), "column_names", None)
        values = getattr(values, "__wrapped__", values)
        return pd.DataFrame(values, columns=names).astype(float).reset_index(drop=True)
    values = unboxed(pd.Series(getattr(values, "array", values), copy=False))
    kind = values.dtype.kind
    if kind == "f" or (kind == "u" and values.max() >= 2**63):
        return values if values.dtype == np.float64 else values.astype(float)
    if kind in "iub":
        plain, nullable = (bool, "boolean") if kind == "b" else (np.int64, "Int64")
        return values.astype(nullable if values.hasnans else plain)
    return values


def sources_of(rows: Array, in_place: bool = False) -> Array:
    """For `taken`: the rows under a mask come from a column of them alone, or from themselves."""
    return np.where(rows, np.arange(len(rows)) if in_place else rows.cumsum() - 1, -1)


def taken(column: Any, sources: Array) -> Any:
    """The rows at `sources`, with a gap for -1."""
    if column.ndim == 2:
        return column.reindex(sources).reset_index(drop=True)
    values = column.array
    if column.dtype.kind in "ib":
        values = pd.array(column, "Int64" if column.dtype.kind == "i" else "boolean")
    return tidy(values.take(sources, allow_fill=True))


def gaps_of(column: Any) -> Array:
    gaps = column.isna().to_numpy()
    return gaps if gaps.ndim == 1 else gaps.any(axis=1)


def infinities_of(column: Any) -> Array:
    if column.ndim == 2:
        return np.isinf(column.to_numpy()).any(axis=1)
    floats = column.dtype == np.float64
    return np.isinf(column.to_numpy()) if floats else np.zeros(len(column), bool)


def as_floats(column: Any) -> Any:
    return column.astype(float) if column.ndim == 1 and column.dtype.kind in "ib" else column


def as_operand(column: Any) -> Operand:
    """A numeric column in float64, in which integers keep all their digits."""
    values, low = as_floats(column).to_numpy(), None
    if column.dtype.kind == "i" and (np.abs(values) >= 2.0**53).any():
        low = Operand(column.to_numpy(np.int64, na_value=0)).parts(np, np.dtype(float))[1]
    return Operand(values, low)


def is_numeric(column: Any) -> bool:
    return column.ndim == 2 or column.dtype.kind in "fib"


def check_meaning(name: str, column: Any) -> None:
    """Refuse what would become a dummy for each value, though it is a quantity."""
    if is_numeric(column) or column.dtype == "category":
        return
    if column.dtype.kind in "mM" or isinstance(column.dtype, pd.PeriodDtype):
        raise TypeError(
            f"{name!r} holds dates or durations: subtract an origin and divide by a unit, such as "
            "one day, or put it inside C() for a dummy per value"
        )
    counts = column.value_counts().head(1000)
    found = np.array([bool(_NUMBER_OR_DATE.fullmatch(str(label))) for label in counts.index], bool)
    # A stray marker, as after reading a file, may be most of the rows but not of the values.
    if 2 * found.sum() > len(found) or 2 * counts[found].sum() > counts.sum():
        raise TypeError(
            f"{name!r} holds numbers as text, or dates, such as {counts.index[found][0]!r}: "
            "convert it to numbers, or put it inside C() if they are categories"
        )
