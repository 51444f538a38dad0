"""From key columns to group codes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from manyfit._inputs.tables import column, is_number, numbers
from manyfit._tree import Array


def _ranks(values: Array) -> tuple[Array, int]:
    """Each value's rank among the distinct ones, and their number."""
    if values.dtype.kind in "iu" and values.size:
        low, high = int(values.min()), int(values.max())
        if high - low <= 4 * values.size:
            # Counting is several times faster than sorting.
            wide = values if values.itemsize == 8 else values.astype(np.intp)
            offsets = (wide - low if low else wide).astype(np.intp, copy=False)
            present = np.zeros(high - low + 1, bool)
            present[offsets] = True
            count = np.count_nonzero(present)
            return (offsets if present.all() else (present.cumsum() - 1).take(offsets)), int(count)
    distinct, ranks = np.unique(values, return_inverse=True)
    return ranks, len(distinct)


def _column_codes(series: Any) -> tuple[Array, int, Array | None]:
    """Sorted codes, an upper bound on them, and which are null."""
    import narwhals as nw

    if is_number(series):
        values, _, missing = numbers(series)
        if values.dtype.kind == "f":
            missing = np.isnan(values) if missing is None else missing | np.isnan(values)
        return *_ranks(values), missing
    missing = series.is_null().to_numpy() if series.null_count() else None
    if hasattr(series.to_native(), "factorize"):
        codes, distinct = series.to_native().factorize(sort=True)
        return codes, len(distinct), missing
    keys = (
        (series.cast(nw.String) if series.dtype == nw.Categorical else series)
        .alias("key")
        .to_frame()
    )
    distinct = keys.drop_nulls().unique().sort("key").with_row_index("code")
    joined = keys.with_row_index("row").join(distinct, on="key")
    codes = np.zeros(len(series), np.intp)
    codes[joined["row"].to_numpy()] = joined["code"].to_numpy()
    return codes, len(distinct), missing


def group_codes(frame: Any, names: Sequence[Any]) -> tuple[Array, int]:
    """Codes in the order of the keys, with -1 where a key is null, and the number of groups."""
    codes, count, missing = _column_codes(column(frame, names[0]))
    for name in names[1:]:
        more, size, gaps = _column_codes(column(frame, name))
        codes, count = _ranks(codes * (size + 1) + more)
        missing = gaps if missing is None else missing if gaps is None else missing | gaps
    if missing is None or not missing.any():
        return codes, count
    ranks, count = _ranks(codes[~missing])
    codes = np.full(len(frame), -1)
    codes[~missing] = ranks
    return codes, count


def key_table(frame: Any, names: Sequence[Any], codes: Array, count: int) -> Any:
    """One row for each group."""
    import narwhals as nw

    members = np.empty(count + 1, np.intp)
    members[codes] = np.arange(len(codes))
    return nw.maybe_reset_index(frame[:, list(map(frame.columns.index, names))][members[:-1]])
