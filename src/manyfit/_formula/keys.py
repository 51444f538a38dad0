"""From key columns to group codes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from manyfit._extras import require
from manyfit._inputs.arrays import table_library
from manyfit._inputs.tables import Table, categories, is_category, is_number, numbers
from manyfit._tree import Array


def ranks(values: Array) -> tuple[Array, int]:
    """Each value's rank among the distinct ones, and their number."""
    if values.dtype.kind in "iu" and values.size:
        low, high = int(values.min()), int(values.max())
        if high - low <= 4 * values.size:
            # Counting is several times faster than hashing.
            wide = values if values.itemsize == 8 else values.astype(np.intp)
            offsets = (wide - low if low else wide).astype(np.intp, copy=False)
            present = np.zeros(high - low + 1, bool)
            present[offsets] = True
            count = np.count_nonzero(present)
            return (offsets if present.all() else (present.cumsum() - 1).take(offsets)), int(count)
    codes, distinct = require("pandas", "tables").factorize(values, True, False)
    return codes, len(distinct)


def column_codes(series: Any) -> tuple[Array, int, Array | None]:
    """Sorted codes, an upper bound on them, and which are null."""
    import narwhals as nw

    if is_number(series):
        values, _, missing = numbers(series)
        if values.dtype.kind == "f":
            missing = np.isnan(values) if missing is None else missing | np.isnan(values)
        return *ranks(values), missing
    missing = series.is_null().to_numpy() if series.null_count() else None
    library = table_library(series.to_native())
    if is_category(series) and library != "polars":
        return *ranks(categories(series).codes), missing
    if library == "pandas":
        codes, distinct = series.to_native().factorize(sort=True)
        return codes, len(distinct), missing
    if series.dtype in (nw.Date, nw.Datetime):
        return *ranks(series.to_numpy().view(np.int64)), missing
    keys = series.cast(nw.String) if series.dtype == nw.Categorical else series
    keys = keys.alias("key").to_frame()
    distinct = keys.drop_nulls().unique().sort("key").with_row_index("code")
    joined = keys.with_row_index("row").join(distinct, on="key")
    codes = np.zeros(len(series), np.intp)
    codes[joined["row"].to_numpy()] = joined["code"].to_numpy()
    return codes, len(distinct), missing


def group_codes(table: Table, names: Sequence[Any]) -> tuple[Array, int]:
    """Codes in the order of the keys, with -1 where a key is null, and the number of groups."""
    if not names:
        return np.zeros(len(table), np.intp), 1
    codes, count, missing = column_codes(table[names[0]])
    for name in names[1:]:
        more, size, gaps = column_codes(table[name])
        codes, count = ranks(codes * (size + 1) + more)
        missing = gaps if missing is None else missing if gaps is None else missing | gaps
    if missing is None or not missing.any():
        return codes, count
    present, count = ranks(codes[~missing])
    codes = np.full(len(table), -1)
    codes[~missing] = present
    return codes, count


def key_table(table: Table, names: Sequence[Any], codes: Array, count: int) -> Any:
    """One row for each group."""
    import narwhals as nw

    members = np.empty(count + 1, np.intp)
    members[codes] = np.arange(len(codes))
    columns: dict[Any, Any] = {}
    for name in names:
        # A column that was given may have the name of another.
        label = str(name) + "_" * (str(name) in columns) if isinstance(name, str) else name
        columns[label] = nw.maybe_reset_index(table[name][members[:-1]])
    return nw.from_dict(columns, backend=table.library)
