"""pandas, Polars and Arrow tables, however they store their columns."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from manyfit._backends import NUMPY
from manyfit._data import Operand
from manyfit._extras import require
from manyfit._inputs.arrays import Axis, is_partitioned, table_library, working_dtype


class _Joined(str):
    """The name of a column that was given beside the table. It equals no other name."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


class Table:
    """Only the columns that are read have to make sense."""

    def __init__(self, native: Any, name: str, lazy: bool = False) -> None:
        """With `lazy`, the caller will `collect` the columns that it needs."""
        self.native = native
        self.library: Any = table_library(native)
        self._lazy = self.library == "polars" and hasattr(native, "collect")
        if is_partitioned(native):
            raise TypeError(f"{name} is a Dask DataFrame, which only formula takes: compute() it")
        if self._lazy and not lazy:
            raise TypeError(f"{name} is a lazy table: collect it first")
        if not self._lazy and (self.library is None or len(getattr(native, "shape", ())) != 2):
            raise TypeError(
                f"{name} must be a pandas, Polars or Arrow table, not {type(native).__name__}"
            )
        columns = (
            native.collect_schema()
            if self._lazy
            else getattr(native, "column_names" if self.library == "pyarrow" else "columns")
        )
        self.columns, self._joined = list(columns), dict[Any, Any]()
        self.rows = Axis(None, native.index if self.library == "pandas" else None)
        self._counts = Counter(self.columns)
        levels = [] if self.rows.labels is None else self.rows.labels.names
        self._levels = [
            level for level in levels if level is not None and level not in self._counts
        ]
        self._counts.update(self._levels)

    def collect(self, names: Sequence[Any]) -> None:
        """Run a lazy table's query once, for those of the columns that it has."""
        if self._lazy:
            used = [name for name in dict.fromkeys(names) if name in self._counts] or self.columns[
                :1
            ]
            # Names are not patterns.
            self.native = self.native.select(
                require("polars", "tables").nth(list(map(self.columns.index, used)))
            ).collect()

    def joined(self, option: str, column: Any) -> Any:
        """A name for a column that is not one of the table's."""
        import narwhals as nw

        if np.shape(column) != (len(self),) and not (
            hasattr(column, "type") and len(column) == len(self)
        ):
            raise ValueError(f"{option} must be a column's name or have {len(self)} values")
        name, own = _Joined(getattr(column, "name", None) or option), table_library(column)
        indexed = own == self.library == "pandas" and hasattr(column, "iloc")
        if indexed and not column.index.equals(self.rows.labels):
            raise ValueError(f"the index of {option} differs from that of data: align them")
        if self.library == "pandas" and not indexed:
            column = require("pandas", "tables").Series(
                column if own in (None, "pandas") else column.to_numpy()
            )
        elif own != self.library:
            column = nw.new_series("key", np.asarray(column), backend=self.library).to_native()
        self._joined[name] = as_series(column).alias(str(name))
        return name

    def __len__(self) -> int:
        return len(self.native)

    def require(self, names: Sequence[Any]) -> None:
        for name in names:
            if not self._counts[name]:
                shown = ", ".join(map(repr, self.columns[:20])) + ", ..." * (len(self.columns) > 20)
                raise ValueError(f"the table has no column {name!r}: its columns are {shown}")
            if self._counts[name] > 1:
                raise ValueError(f"the table has several columns named {name!r}: rename some")

    def __getitem__(self, name: Any) -> Any:
        """A column or a level of the index, as a narwhals series."""
        if name in self._joined:
            return self._joined[name]
        self.require([name])
        if name in self._levels:
            return as_series(self.rows.labels.get_level_values(name).to_series(self.rows.labels))
        return as_series(self.native[name]).alias(name)

    def like(self, names: str | list[str], values: Any) -> Any:
        """A column of this table's kind, or a table from several (c, n). NaN becomes its gap."""
        import narwhals as nw

        single = isinstance(names, str)
        columns = {names: values} if single else dict(zip(names, values, strict=True))
        if self.library == "pandas":
            frame = require("pandas", "tables").DataFrame(columns, self.rows.labels, copy=False)
        else:
            frame = nw.from_dict(columns, backend=self.library)  # type: ignore[arg-type]
            frame = (
                frame.select(nw.all().fill_nan(None)) if np.isnan(values).any() else frame
            ).to_native()
        return frame[names] if single else frame


def _plain_arrow(values: Any) -> Any:
    """An Arrow column in a type that Arrow's own functions take."""
    pa = require("pyarrow", "tables")
    values = values if hasattr(values, "chunks") else pa.chunked_array([values])
    if pa.types.is_run_end_encoded(values.type):
        values = require("pyarrow.compute", "tables").run_end_decode(values)
    plain = {pa.string_view(): pa.large_string(), pa.null(): pa.int8(), pa.float16(): pa.float32()}
    if pa.types.is_dictionary(values.type) and values.type.value_type in plain:
        kind = values.type
        return values.cast(pa.dictionary(pa.int32(), plain[kind.value_type], kind.ordered))
    return values.cast(plain[values.type]) if values.type in plain else values


def _arrow_categories(values: Any) -> Any:
    labels = values.to_pandas().array
    return labels if labels.ordered else labels.reorder_categories(labels.categories.sort_values())


def as_series(native: Any) -> Any:
    import narwhals as nw

    library = table_library(native)
    if library == "pyarrow":
        native = _plain_arrow(native)
    elif library == "polars" and native.dtype == require(library, "tables").Null:
        native = native.cast(int)
    elif library == "pandas":
        pd = require(library, "tables")
        if isinstance(native.dtype, pd.ArrowDtype):
            values = _plain_arrow(native.array.__arrow_array__())
            labelled = hasattr(values.type, "ordered")
            values = (_arrow_categories if labelled else pd.arrays.ArrowExtensionArray)(values)
            native = pd.Series(values, native.index, name=native.name)
        elif isinstance(native.dtype, pd.SparseDtype):
            native = native.sparse.to_dense()
    return nw.from_native(native, series_only=True)


def unboxed(values: Any) -> Any:
    """A pandas series of Python objects in the type that they have, if it is not text."""
    pd = require("pandas", "tables")
    if values.dtype != object:
        return values
    kind = pd.api.types.infer_dtype(values.dropna())
    if kind == "integer":
        values = values.where(values.notna(), None)
        small = values.dropna().abs().max() < 2**63
        return values.astype("Int64" if small else float)
    if kind in ("floating", "mixed-integer-float", "decimal", "empty"):
        return values.where(values.notna(), np.nan).astype(float)
    if kind in ("date", "datetime", "datetime64"):
        return pd.Series(
            pd.array(values.map(pd.Timestamp).tolist()), values.index, name=values.name
        )
    return values.convert_dtypes() if kind == "boolean" else values.infer_objects()


def typed(series: Any) -> Any:
    native = series.to_native()
    return as_series(unboxed(native)) if table_library(native) == "pandas" else series


def is_number(series: Any) -> bool:
    import narwhals as nw

    return series.dtype.is_numeric() or series.dtype == nw.Boolean


def is_category(series: Any) -> bool:
    import narwhals as nw

    return series.dtype in (nw.Categorical, nw.Enum)


def is_time(series: Any) -> bool:
    return series.dtype.is_temporal() or "period" in str(getattr(series.to_native(), "dtype", ""))


def categories(series: Any) -> Any:
    """A column of categories as pandas holds them. Unless they have an order, they are sorted."""
    import narwhals as nw

    native = series.to_native()
    if table_library(native) == "pandas":
        return native.array
    if table_library(native) == "pyarrow":
        return _arrow_categories(native)
    levels = series.dtype.categories if series.dtype == nw.Enum else None
    return require("pandas", "tables").Categorical(series.to_numpy(), levels, levels is not None)


def numbers(series: Any) -> Operand:
    """A column's values (n,). Nulls are gaps. In pandas, NaN is how a float column holds one."""
    import narwhals as nw

    series = series if is_number(series) else typed(series)
    if is_time(series):
        raise TypeError(
            f"column {series.name!r} holds dates or durations: subtract an origin and divide by "
            "a unit, such as one day"
        )
    if not is_number(series):
        raise TypeError(
            f"column {series.name!r} holds {series.dtype} values, such as text, and not numbers: "
            "cast it to a numeric type, or use formula for categories"
        )
    if series.dtype in (nw.Decimal, nw.Int128, nw.UInt128):
        series = series.cast(nw.Float64)
    if not series.null_count():
        return Operand(series.to_numpy())
    filled = series.fill_null(False if series.dtype == nw.Boolean else 0)
    return Operand(filled.to_numpy(), None, series.is_null().to_numpy())


def side_by_side(columns: Sequence[Operand], n: int) -> Operand:
    """Columns (n,) as one operand (n, p), in which integers keep all their digits."""
    if not columns:
        return Operand(np.empty((n, 0), np.int8))
    values, low, missing = [c.values for c in columns], None, None
    if len({array.dtype for array in values}) > 1 or any(c.low is not None for c in columns):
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
