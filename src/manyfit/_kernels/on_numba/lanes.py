"""A Numba type for one number from each of several fits, which is a SIMD register or two.

With a fit in each lane, nothing is summed across lanes and the compiler need not reorder anything.
So the same kernel is fast for any number of columns, and exact in doubled precision.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from manyfit._linalg.doubled import two_sum

INT, ADDRESS = ir.IntType(32), ir.IntType(64)


class Lanes(types.Type):
    """`width` values of a scalar type, or pairs of them if `parts` is 2."""

    def __init__(self, scalar: Any, width: int, parts: int = 1) -> None:
        self.scalar, self.width, self.parts = scalar, width, parts
        super().__init__(f"{scalar}x{width}x{parts}")

    @property
    def plain(self) -> "Lanes":
        return Lanes(self.scalar, self.width)

    @property
    def vector(self) -> Any:
        floats = {types.float32: ir.FloatType(), types.float64: ir.DoubleType()}
        element = floats.get(self.scalar) or ir.IntType(getattr(self.scalar, "bitwidth", 1))
        return ir.VectorType(element, self.width)


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(
            manager, kind, kind.vector if kind.parts == 1 else ir.ArrayType(kind.vector, 2)
        )


def builtin(result: Callable[..., Any], *names: Any) -> Callable[[Any], Any]:
    """Define a function for kernels by what it emits: `emit(context, builder, types, *values)`.

    `result` gives its type from those of its arguments, or None if it does not apply.
    """

    def define(emit: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(context, builder, signature, *values)
            return context.get_dummy_value() if value is None else value

        count = result.__code__.co_argcount
        for name in names:
            type_callable(name)(lambda _: result)
            lower_builtin(name, Lanes, *[types.Any] * (count - 1))(lower)
        if not names:
            type_callable(emit)(lambda _: result)
            lower_builtin(emit, *[types.Any] * count)(lower)
        return emit

    return define


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """One of LLVM's own functions, for a vector of that type."""
    vector = result if isinstance(result, ir.VectorType) else values[0].type
    element = getattr(vector.element, "intrinsic_name", str(vector.element))
    name = f"llvm.{name.replace('*', f'v{vector.count}{element}')}"
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def splat(builder: Any, value: Any, width: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, width)(None), value, INT(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT, width)(None))


class _Vector:
    """Arithmetic on these emits instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: "_Vector") -> "_Vector":
        return _Vector(self.builder, self.builder.fadd(self.value, other.value))

    def __sub__(self, other: "_Vector") -> "_Vector":
        return _Vector(self.builder, self.builder.fsub(self.value, other.value))

    def __mul__(self, other: "_Vector") -> "_Vector":
        return _Vector(self.builder, self.builder.fmul(self.value, other.value))

    def __truediv__(self, other: "_Vector") -> "_Vector":
        return _Vector(self.builder, self.builder.fdiv(self.value, other.value))

    def __neg__(self) -> "_Vector":
        return _Vector(self.builder, self.builder.fneg(self.value))

    def call(self, name: str, *others: "_Vector") -> "_Vector":
        values = (vector.value for vector in (self, *others))
        return _Vector(self.builder, call(self.builder, f"{name}.*", self.value.type, *values))


def _widest(*kinds: Any) -> Lanes | None:
    lanes = [kind for kind in kinds if isinstance(kind, Lanes) and kind.scalar != types.boolean]
    return max(lanes, key=lambda kind: kind.parts, default=None)


def _mask(kind: Any) -> Lanes | None:
    return Lanes(types.boolean, kind.width) if isinstance(kind, Lanes) else None


def arithmetic(result: Callable[..., Any], *names: Any) -> Callable[[Any], Any]:
    """`builtin` for a function of numbers, each a list of one or two `_Vector`s.

    Its arguments all have as many parts as the widest, and scalars are in every lane.
    """

    def define(function: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, *values: Any) -> Any:
            widest: Any = _widest(*signature.args)

            def parts(kind: Any, value: Any) -> list[_Vector]:
                if not isinstance(kind, Lanes):
                    value = splat(
                        builder, context.cast(builder, value, kind, widest.scalar), widest.width
                    )
                pair = isinstance(value.type, ir.ArrayType)
                found = cgutils.unpack_tuple(builder, value) if pair else [value, value.type(None)]
                return [_Vector(builder, part) for part in found[: widest.parts]]

            found = [part.value for part in function(*map(parts, signature.args, values))]
            return found[0] if len(found) == 1 else cgutils.pack_array(builder, found)

        emit.__name__ = function.__name__
        return builtin(result, *names)(emit)

    return define


def _product(a: Any, b: Any) -> list[_Vector]:
    high = a[0] * b[0]
    if len(a) == 1:
        return [high]
    return [
        high,
        a[1].call("fmuladd", b[0], a[0].call("fmuladd", b[1], a[0].call("fma", b[0], -high))),
    ]


def _sum(a: Any, b: Any) -> list[_Vector]:
    if len(a) == 1:
        return [a[0] + b[0]]
    high, error = two_sum(a[0], b[0])
    return list(two_sum(high, error + (a[1] + b[1])))


def _quotient(a: Any, b: Any) -> list[_Vector]:
    high = a[0] / b[0]
    if len(a) == 1:
        return [high]
    return [high, ((-high).call("fma", b[0], a[0]) + (a[1] - b[1] * high)) / b[0]]


def _binary(a: Any, b: Any) -> Lanes | None:
    return _widest(a, b) if isinstance(a, Lanes) else None


arithmetic(_binary, operator.add)(_sum)
arithmetic(_binary, operator.sub)(lambda a, b: _sum(a, [-part for part in b]))
arithmetic(_binary, operator.mul)(_product)
arithmetic(_binary, operator.truediv)(_quotient)


@arithmetic(lambda total, a, b: total)
def add_product(total: Any, a: Any, b: Any) -> list[_Vector]:
    """`total + a * b`. A pair's low part grows with each call, until the next plain sum."""
    if len(total) == 1:
        return [a[0].call("fmuladd", b[0], total[0])]
    product = _product(a, b)
    high, error = two_sum(total[0], product[0])
    return [high, total[1] + (error + product[1])]


@arithmetic(lambda a: a.plain)
def rounded(a: Any) -> list[_Vector]:
    return [sum(a[1:], a[0])]


@arithmetic(lambda a: a)
def magnitude(a: Any) -> list[_Vector]:
    return [a[0].call("fabs")]


@arithmetic(lambda a: a)
def root(a: Any) -> list[_Vector]:
    return [a[0].call("sqrt")]


@arithmetic(lambda like, value: like)
def like(_: Any, value: Any) -> list[_Vector]:
    """`value` in the type of the first argument."""
    return value


@arithmetic(lambda mask, a, b: _widest(a, b))
def where(mask: Any, a: Any, b: Any) -> list[_Vector]:
    builder = mask[0].builder
    return [
        _Vector(builder, builder.select(mask[0].value, u.value, v.value))
        for u, v in zip(a, b, strict=True)
    ]


def _compare(symbol: str, name: Any) -> None:
    def compare(a: Any, b: Any) -> list[_Vector]:
        builder = a[0].builder
        emit = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return [_Vector(builder, emit(symbol, a[0].value, b[0].value))]

    arithmetic(lambda a, b: _mask(a), name)(compare)


for _symbol, _name in {
    "<": operator.lt,
    ">": operator.gt,
    "==": operator.eq,
    "!=": operator.ne,
}.items():
    _compare(_symbol, _name)
builtin(lambda a, b: _mask(a), operator.or_)(lambda _, builder, __, a, b: builder.or_(a, b))


@builtin(lambda mask: types.boolean)
def anywhere(context: Any, builder: Any, signature: Any, mask: Any) -> Any:
    return call(builder, "vector.reduce.or.*", ir.IntType(1), mask)


@builtin(lambda a: types.UniTuple(a, 2))
def split_exponent(context: Any, builder: Any, signature: Any, value: Any) -> Any:
    """A normal number's magnitude as f 2ᵉ, with f from 1 to 2."""
    kind = signature.args[0]
    digits, bias = (23, 127) if kind.scalar == types.float32 else (52, 1023)
    integers = ir.VectorType(ir.IntType(kind.scalar.bitwidth), kind.width)
    bits = builder.bitcast(call(builder, "fabs.*", value.type, value), integers)
    exponent = builder.sub(
        builder.lshr(bits, integers([digits] * kind.width)), integers([bias] * kind.width)
    )
    fraction = builder.sub(bits, builder.shl(exponent, integers([digits] * kind.width)))
    parts = [builder.bitcast(fraction, value.type), builder.sitofp(exponent, value.type)]
    return cgutils.pack_array(builder, parts)
