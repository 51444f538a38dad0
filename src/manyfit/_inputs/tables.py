"""pandas, Polars and Arrow tables, through narwhals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from manyfit._backends import NUMPY
from manyfit._data import Operand
from manyfit._extras import require
from manyfit._inputs.arrays import Argument, array_argument, table_library, working_dtype


def as_frame(table: Any, name: str) -> Any:
    import narwhals as nw

    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy table: collect it first")
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(
            f"{name} must be a pandas, Polars or Arrow table, not {type(table).__name__}"
        )
    return frame


def column(frame: Any, name: Any) -> Any:
    if name not in frame.columns:
        shown = ", ".join(map(repr, frame.columns[:20])) + (
            ", ..." if len(frame.columns) > 20 else ""
        )
        raise ValueError(f"the table has no column {name!r}: its columns are {shown}")
    return frame.get_column(name)


def is_number(series: Any) -> bool:
    import narwhals as nw

    return series.dtype.is_numeric() or series.dtype == nw.Boolean


def numbers(series: Any) -> Operand:
    """A column's values (n,). Nulls are gaps. In pandas, NaN is how a float column holds one."""
    import narwhals as nw

    if series.dtype.is_temporal():
        raise TypeError(
            f"column {series.name!r} holds dates or durations: subtract an origin and divide by "
            "a unit, such as one day"
        )
    if not is_number(series):
        raise TypeError(
            f"column {series.name!r} holds {series.dtype} values, such as text, and not numbers: "
            "cast it to a numeric type, or use formula for categories"
        )
    if series.dtype == nw.Decimal:
        series = series.cast(nw.Float64)
    if not series.null_count():
        return Operand(series.to_numpy())
    filled = series.fill_null(False if series.dtype == nw.Boolean else 0)
    return Operand(filled.to_numpy(), None, series.is_null().to_numpy())


def side_by_side(columns: Sequence[Operand], n: int) -> Operand:
    """Columns (n,) as one operand (n, p), in which integers keep all their digits."""
    if not columns:
        return Operand(np.empty((n, 0), np.float32))
    values, low, missing = [c.values for c in columns], None, None
    if len({array.dtype for array in values}) > 1:
        dtype = working_dtype(NUMPY, (array.dtype for array in values))
        parts = [c.parts(np, dtype) for c in columns]
        values = [high for high, _ in parts]
        if any(rest is not None and rest.any() for _, rest in parts):
            low = np.stack([np.zeros(n, dtype) if rest is None else rest for _, rest in parts]).T
    if any(c.missing is not None for c in columns):
        missing = np.stack(
            [np.zeros(n, bool) if c.missing is None else c.missing for c in columns]
        ).T
    return Operand(np.stack(values).T, low, missing)


def argument(name: str, value: Any, columns: Sequence[Any] | None = None) -> Argument:
    """Any argument. Of a table, `columns` are taken if given."""
    if type(value) is np.ndarray and value.dtype.kind == "f":
        return Argument(name, Operand(value))
    if isinstance(value, Argument):
        return value
    library = table_library(value)
    if library is None:
        return array_argument(name, value)
    import narwhals as nw

    if library == "pyarrow" and not hasattr(value, "schema") and not hasattr(value, "chunks"):
        value = require(library, "tables").chunked_array([value])
    table = nw.from_native(value, allow_series=True, pass_through=True)
    if table is value:
        return array_argument(name, value)
    index = value.index if library == "pandas" else None
    if isinstance(table, nw.Series):
        names = None if table.name in (None, "") else (table.name,)
        return Argument(name, numbers(table), names, library, index)
    frame = as_frame(value, name)
    names = tuple(frame.columns if columns is None else columns)
    operand = side_by_side([numbers(column(frame, label)) for label in names], len(frame))
    return Argument(name, operand, names, library, index)


def check_indexes(arguments: Sequence[Argument]) -> None:
    indexed = [a for a in arguments if a.row_labels is not None]
    for other in indexed[1:]:
        if not other.row_labels.equals(indexed[0].row_labels):
            first = indexed[0].name
            raise ValueError(
                f"the index of {other.name} differs from that of {first}, so their rows do not "
                f"pair up: align them, as with {other.name}.loc[{first}.index]"
            )
