"""One argument: its values, gaps, labels and number type."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Operand
from manyfit._tree import Array, DType, Shape, tree_map

TABLE_LIBRARIES = ("pandas", "polars", "pyarrow")


class Axis(NamedTuple):
    """xarray's name for an axis, and the labels along it."""

    name: Hashable = None
    labels: Any = None


class Argument(NamedTuple):
    name: str
    operand: Operand
    #: For a table or a series: its columns' names, and its library.
    columns: tuple[Any, ...] | None = None
    library: str | None = None
    axes: tuple[Axis, ...] | None = None

    @property
    def values(self) -> Array:
        return self.operand.values

    @property
    def shape(self) -> Shape:
        return self.operand.values.shape


def libraries_of(value: Any) -> set[str]:
    """The packages that define the value's class and its bases."""
    return {cls.__module__.partition(".")[0] for cls in type(value).__mro__}


def table_library(value: Any) -> str | None:
    if type(value) is np.ndarray:
        return None
    return next(iter(libraries_of(value).intersection(TABLE_LIBRARIES)), None)


def is_sparse(value: Any) -> bool:
    return type(value) is not np.ndarray and hasattr(value, "tocsr")


def is_partitioned(value: Any) -> bool:
    """Whether it is a Dask DataFrame or Series."""
    return "dask" in libraries_of(value) and hasattr(value, "to_dask_array")


def is_lazy(value: Any) -> bool:
    return type(value) is not np.ndarray and compat.is_dask_array(value)


def unmasked(values: Any) -> Operand:
    """As a NumPy array. If reading gives a mask, that becomes the operand's gaps."""
    if type(values) is np.ndarray:
        return Operand(values)
    values = np.asanyarray(values)
    mask = getattr(values, "mask", False)
    return Operand(np.asarray(values), None, mask if np.ndim(mask) or mask else None)


def _kind(dtype: DType) -> str:
    """NumPy's letter for a dtype of any library."""
    kind = getattr(dtype, "kind", None)
    if kind is not None and kind != "V":
        return kind
    text = str(dtype)
    kinds = {"complex": "c", "float": "f", "uint": "u", "int": "i", "bool": "b"}
    return next((k for word, k in kinds.items() if word in text and "[" not in text), "V")


def is_integer(dtype: DType) -> bool:
    return _kind(dtype) in "iu"


def check_real(name: str, dtype: DType) -> None:
    kind = _kind(dtype)
    if kind == "M":
        raise TypeError(
            f"{name} holds dates: choose a unit, as in "
            f"({name} - {name}.min()) / np.timedelta64(1, 'D')"
        )
    if kind == "m":
        raise TypeError(
            f"{name} holds durations: choose a unit, as in {name} / np.timedelta64(1, 'D')"
        )
    if kind == "c":
        raise TypeError(f"{name} is complex: fit its real and imaginary parts separately")
    if kind not in "fiub":
        raise TypeError(
            f"{name} has dtype {dtype}, but must hold real numbers: convert it with astype(float), "
            "or dates by subtracting an origin and dividing by a unit"
        )


@functools.lru_cache(maxsize=64, typed=True)
def _float_bits(dtype: DType) -> int:
    if _kind(dtype) != "f":
        return 0
    return 8 * dtype.itemsize if hasattr(dtype, "itemsize") else 64 if "64" in str(dtype) else 32


def working_dtype(backend: Backend, dtypes: Iterable[DType]) -> DType:
    bits = max(map(_float_bits, dtypes))
    if not bits:
        return backend.float_for_integers
    return backend.float32 if bits <= 32 else backend.default_float


def on_backend(backend: Backend, operand: Operand, dtype: DType) -> Operand:
    """Move NumPy values to the back end, in two parts if its types are too narrow for them."""
    values = operand.values
    if backend.on_host or not isinstance(values, np.ndarray):
        return operand
    host_dtype = np.float32 if dtype == backend.float32 else np.float64
    if operand.low is not None or (values.itemsize > 4 and dtype == backend.float32):
        with np.errstate(all="ignore"):
            high, low = operand.parts(np, np.dtype(np.float64))
            rounded = high.astype(host_dtype)
            rest = high - rounded if low is None else high - rounded + low
        operand = Operand(
            rounded, np.where(np.isfinite(rest), rest, 0).astype(host_dtype), operand.missing
        )
    elif _kind(values.dtype) == "f":
        operand = operand._replace(values=values.astype(host_dtype, copy=False))
    return tree_map(
        lambda a: la.asarray(backend, a.astype(a.dtype.newbyteorder("="), copy=False)), operand
    )
