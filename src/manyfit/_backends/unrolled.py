"""An array library whose entries are scalars of a program. This module is its namespace.

Array code that runs on it, for one fit, unrolls into the body of a GPU kernel. `cupy.fuse` would
stop at the first index or sum over a fit's terms. NumPy's arrays of objects do the indexing here.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from manyfit._backends import scalars
from manyfit._backends.scalars import NotScalar, Value
from manyfit._tree import DType, Shape


class Unrolled:
    __slots__ = ("dtype", "entries")
    __array_ufunc__ = None

    def __init__(self, entries: Any, dtype: DType) -> None:
        self.entries, self.dtype = np.asarray(entries, object), np.dtype(dtype)

    shape = property(lambda self: self.entries.shape)
    ndim = property(lambda self: self.entries.ndim)
    size = property(lambda self: self.entries.size)
    mT = property(lambda self: Unrolled(self.entries.mT, self.dtype))

    def __getitem__(self, key: Any) -> "Unrolled":
        return Unrolled(self.entries[key], self.dtype)

    def __bool__(self) -> Any:
        raise NotScalar

    def __pow__(self, exponent: int) -> "Unrolled":
        return functools.reduce(operator.mul, [self] * exponent)

    def __matmul__(self, other: "Unrolled") -> "Unrolled":
        return sum(self[..., None, :] * other.mT[..., None, :, :], axis=-1)


def _each(function: Callable[..., Any], dtype: DType, *arrays: Unrolled) -> Unrolled:
    return Unrolled(np.frompyfunc(function, len(arrays), 1)(*(a.entries for a in arrays)), dtype)


def asarray(values: Any, dtype: DType = None, device: None = None, copy: Any = None) -> Unrolled:
    if not isinstance(values, Unrolled):
        values = np.asarray(values).astype(dtype or np.asarray(values).dtype)
        return Unrolled(values.astype(object), values.dtype)
    if dtype is None or dtype == values.dtype:
        return Unrolled(values.entries, values.dtype)
    return _each(functools.partial(scalars.cast, np.dtype(dtype)), dtype, values)


astype = asarray


def _elementwise(ufunc: Any) -> Callable[..., Unrolled]:
    def call(*operands: Any) -> Unrolled:
        # Python's numbers take the type of the array that they meet.
        given = [type(v) if type(v) in (int, float) else asarray(v).dtype for v in operands]
        *types, dtype = ufunc.resolve_dtypes((*given, None))
        function = functools.partial(scalars.operate, ufunc.__name__, tuple(types), dtype)
        return _each(function, dtype, *map(asarray, operands, types))

    return call


def where(condition: Unrolled, yes: Any, no: Any) -> Unrolled:
    dtype = np.result_type(*(getattr(values, "dtype", values) for values in (yes, no)))
    choose = functools.partial(scalars.where, dtype)
    return _each(choose, dtype, condition, asarray(yes, dtype), asarray(no, dtype))


def _reduction(merge: Callable[..., Unrolled], neutral: Any = None) -> Callable[..., Unrolled]:
    def call(values: Unrolled, axis: int | None = None, keepdims: Any = False) -> Unrolled:
        if axis is None:
            raise NotScalar
        entries = np.moveaxis(values.entries, axis, 0)
        parts = [Unrolled(part, values.dtype) for part in entries]
        total = functools.reduce(merge, parts or [full(entries.shape[1:], neutral, values.dtype)])
        return Unrolled(np.expand_dims(total.entries, axis), total.dtype) if keepdims else total

    return call


def _rearranging(function: Any) -> Callable[..., Unrolled]:
    def call(values: Unrolled, *arguments: Any, **options: Any) -> Unrolled:
        return Unrolled(function(values.entries, *arguments, **options), values.dtype)

    return call


def _joining(function: Callable[..., Any]) -> Callable[..., Unrolled]:
    def call(parts: Sequence[Unrolled], axis: int = 0) -> Unrolled:
        dtype = np.result_type(*(part.dtype for part in parts))
        return Unrolled(function([asarray(part, dtype).entries for part in parts], axis), dtype)

    return call


def _constant(function: Any) -> Callable[..., Unrolled]:
    return lambda *arguments, **options: asarray(function(*arguments, **options))


def full_like(like: Unrolled, value: float, dtype: DType = None) -> Unrolled:
    return full(like.shape, value, dtype or like.dtype)


def broadcast_arrays(*arrays: Unrolled) -> list[Unrolled]:
    shape: Shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return [broadcast_to(array, shape) for array in arrays]


def take(values: Unrolled, places: Unrolled, axis: int) -> Unrolled:
    if Value in map(type, places.entries.flat):
        raise NotScalar
    return Unrolled(values.entries.take(places.entries.astype(int), axis), values.dtype)


def take_along_axis(values: Unrolled, places: Unrolled, axis: int) -> Unrolled:
    parts = np.split(values.entries, values.shape[axis], axis)
    picked = Unrolled(parts[0], values.dtype)
    for i, part in enumerate(parts):
        picked = where(equal(places, i), Unrolled(part, values.dtype), picked)
    return picked


def _place_of(extreme: Callable[..., Unrolled]) -> Callable[..., Unrolled]:
    def call(values: Unrolled, axis: int, keepdims: Any = False) -> Unrolled:
        values = moveaxis(values, axis, -1)
        found = logical_or(equal(values, extreme(values, -1, True)), not_equal(values, values))
        places = min(where(found, arange(values.shape[-1]), values.shape[-1]), -1, keepdims)
        return moveaxis(places, -1, axis) if keepdims else places

    return call


#: Those that a kernel can call.
UFUNCS = (
    "absolute", "copysign", "exp", "expm1", "hypot", "isfinite", "isinf", "isnan", "log", "log1p",
    "maximum", "minimum", "nextafter", "rint", "sqrt", "tanh",
)  # fmt: skip
#: Python's name, NumPy's, and the symbol.
OPERATORS = (
    ("add", "add", "+"), ("sub", "subtract", "-"), ("mul", "multiply", "*"),
    ("truediv", "divide", "/"), ("and", "bitwise_and", "&"), ("or", "bitwise_or", "|"),
    ("lt", "less", "<"), ("le", "less_equal", "<="), ("gt", "greater", ">"),
    ("ge", "greater_equal", ">="), ("eq", "equal", "=="), ("ne", "not_equal", "!="),
    ("neg", "negative", "-"), ("invert", "invert", "~"), ("mod", "remainder", "%"),
    ("xor", "bitwise_xor", "^"), ("floordiv", "floor_divide", "//"),
)  # fmt: skip

for _python, _name, _ in OPERATORS:
    _function = _elementwise(getattr(np, _name))
    setattr(Unrolled, f"__{_python}__", _function)
    setattr(Unrolled, f"__r{_python}__", lambda b, a, function=_function: function(a, b))
globals().update({name: _elementwise(getattr(np, name)) for name in UFUNCS})

add, equal, not_equal, abs, round, logical_or = map(
    _elementwise, (np.add, np.equal, np.not_equal, np.absolute, np.rint, np.bitwise_or)
)
sum, any, all = _reduction(add, 0), _reduction(logical_or, False), _reduction(operator.and_, True)
max, min = _reduction(_elementwise(np.maximum)), _reduction(_elementwise(np.minimum))
argmax, argmin = _place_of(max), _place_of(min)
reshape, permute_dims, moveaxis, broadcast_to, diagonal = map(
    _rearranging, (np.reshape, np.permute_dims, np.moveaxis, np.broadcast_to, np.linalg.diagonal)
)
concat, stack = _joining(np.concat), _joining(np.stack)
full, zeros, eye, arange = map(_constant, (np.full, np.zeros, np.eye, np.arange))
zeros_like, ones_like = functools.partial(full_like, value=0), functools.partial(full_like, value=1)
finfo, iinfo, isdtype, inf = np.finfo, np.iinfo, np.isdtype, np.inf
bool, uint8, int8, int32, float32, float64 = map(np.dtype, "?Bbifd")
linalg = type("linalg", (), {"diagonal": diagonal})
