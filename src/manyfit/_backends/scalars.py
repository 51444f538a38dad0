"""Straight-line programs on scalars, recorded one operation at a time.

An operand is a `Value` or a Python number. Operations have NumPy's names and meaning, except that
a literal 0 annuls whatever it multiplies, which is what makes a triangular matrix cheap.
"""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from manyfit._tree import DType

# Compiling takes about 2 ms for each operation.
MOST_OPERATIONS = 12_000
_COMMUTATIVE = ("add", "multiply", "bitwise_and", "bitwise_or", "maximum", "minimum")


class NotScalar(Exception):
    """The code branches on values, indexes by them, or is too long for one program."""


class Value:
    __slots__ = ("dtype", "name", "number", "operands", "types")

    def __init__(self, number: int, name: str, operands: Any, types: Any, dtype: DType) -> None:
        self.number, self.name, self.operands = number, name, operands
        self.types, self.dtype = types, dtype


Scalar: TypeAlias = Value | float
_program: contextvars.ContextVar[dict[Any, Value]] = contextvars.ContextVar("program")


@contextlib.contextmanager
def recording() -> Iterator[None]:
    token = _program.set({})
    try:
        yield
    finally:
        _program.reset(token)


def record(name: str, operands: tuple[Any, ...], types: tuple[DType, ...], dtype: DType) -> Value:
    """An operation that is repeated gives the same value."""
    program = _program.get()
    parts = [part if isinstance(part, Value) else repr(part) for part in operands]
    key = (name, types, dtype, frozenset(parts) if name in _COMMUTATIVE else tuple(parts))
    if key not in program:
        if len(program) >= MOST_OPERATIONS:
            raise NotScalar
        program[key] = Value(len(program), name, operands, types, dtype)
    return program[key]


def cast(dtype: DType, value: Scalar) -> Scalar:
    if not isinstance(value, Value):
        return np.asarray(value).astype(dtype).item()
    return value if value.dtype == dtype else record(dtype.name, (value,), (value.dtype,), dtype)


def where(dtype: DType, condition: Scalar, yes: Scalar, no: Scalar) -> Scalar:
    if not isinstance(condition, Value):
        return yes if condition else no
    return yes if yes == no else record("where", (condition, yes, no), (bool, dtype, dtype), dtype)


def operate(name: str, types: tuple[DType, ...], dtype: DType, *operands: Scalar) -> Scalar:
    if not any(isinstance(operand, Value) for operand in operands):
        return getattr(np, name)(*(t.type(v) for t, v in zip(types, operands, strict=True))).item()
    a, b = operands[0], operands[-1]
    if name in _COMMUTATIVE and not isinstance(a, Value):
        a, b = b, a
    if b == 0 and name in ("add", "subtract", "bitwise_or"):
        return a
    if b == 1 and (name in ("multiply", "divide") or (name == "bitwise_and" and dtype.kind == "b")):
        return a
    if (b == 0 and name in ("multiply", "bitwise_and")) or (a == 0 and name == "divide"):
        return dtype.type(0).item()
    return record(name, operands, types, dtype)


def needed_for(results: Iterable[Scalar]) -> list[Value]:
    """The operations that the results depend on, in the order in which they were recorded."""
    found, waiting = set(), list(results)
    while waiting:
        if isinstance(value := waiting.pop(), Value) and value not in found:
            found.add(value)
            waiting += value.operands
    return sorted(found, key=lambda value: value.number)
