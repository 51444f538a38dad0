"""Moving `Lanes` between registers, working memory and arrays.

Arrays of per-fit values are "planes" (parts, i, j, fits), whose fits are contiguous.
"""

import math
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, from_dtype, types
from numba.core import cgutils

from manyfit._data import Number
from manyfit._kernels.on_numba.lanes import ADDRESS, INT, Lanes, builtin, call, splat
from manyfit._linalg.doubled import Doubled
from manyfit._tree import Array, DType, Shape, leaves

_FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()  # type: ignore[attr-defined]
# The bytes in a vector.
SIZE = 64 if "+avx512f" in _FEATURES else 32
BYTE = ir.IntType(8).as_pointer()


def lanes_of(dtype: DType, parts: int = 1) -> Lanes:
    return Lanes(from_dtype(dtype), SIZE // dtype.itemsize, parts)


def workspace(vectors: int) -> Array:
    """Zeroed bytes that are aligned for so many vectors."""
    memory = np.zeros((vectors + 1) * SIZE, np.uint8)
    return memory[-memory.ctypes.data % SIZE :]


def new_planes(kind: Lanes, rows: int, columns: int, fits: int) -> Array:
    """With room for whole vectors. An odd number keeps planes from sharing a set of the cache."""
    return np.empty(
        (kind.parts, rows, columns, (-(-fits // kind.width) | 1) * kind.width), str(kind.scalar)
    )


def to_planes(number: Number, batch: Shape) -> Array:
    """From arrays (*batch, *core), with up to two axes in the core."""
    parts, ndim = leaves(number), len(batch)
    core = parts[0].shape[ndim:]
    if parts[0].shape[:ndim] != batch:
        parts = [np.broadcast_to(part, (*batch, *core)) for part in parts]
    stacked = parts[0][None] if len(parts) == 1 else np.stack(parts)
    order = (0, *range(ndim + 1, stacked.ndim), *range(1, ndim + 1))
    planes = stacked.transpose(order).reshape(
        len(parts), *[1] * (2 - len(core)), *core, math.prod(batch)
    )
    return planes if planes.strides[-1] == planes.itemsize else np.ascontiguousarray(planes)


def from_planes(planes: Array, batch: Shape) -> Number:
    """The reverse, for planes (parts, *core, fits)."""
    core = planes.ndim - 2
    parts = planes[..., : math.prod(batch)].transpose(0, -1, *range(1, core + 1))
    parts = parts.reshape(len(planes), *batch, *planes.shape[1:-1])
    return parts[0] if len(parts) == 1 else Doubled(*parts)


@builtin(lambda kind: kind.instance_type)
def zero(context: Any, builder: Any, signature: Any, _: Any) -> Any:
    return context.get_value_type(signature.return_type)(None)


@builtin(lambda kind, address: types.CPointer(kind.instance_type))
def at_address(context: Any, builder: Any, signature: Any, _: Any, address: Any) -> Any:
    """Values of that type, from an address on."""
    return builder.inttoptr(address, context.get_value_type(signature.return_type))


@builtin(lambda kind: types.CPointer(kind.instance_type.dtype))
def registers(context: Any, builder: Any, signature: Any, _: Any) -> Any:
    """Room for a tuple's values, which stay in registers once the loops over them are unrolled."""
    kind = signature.args[0].instance_type
    return cgutils.alloca_once(builder, context.get_data_type(kind.dtype), kind.count)


def _places(context: Any, builder: Any, kind: Lanes, signature: Any, planes: Any, *at: Any) -> Any:
    array_type = next(t for t in signature.args if isinstance(t, types.Array))
    array = context.make_array(array_type)(context, builder, planes)
    for part in range(kind.parts):
        place = cgutils.get_item_pointer(context, builder, array_type, array, [ADDRESS(part), *at])
        yield (
            builder.bitcast(place, kind.vector.as_pointer()),
            builder.extract_value(array.shape, 3),
        )


@builtin(lambda kind, planes, i, j, first: kind.instance_type)
def read(context: Any, builder: Any, signature: Any, _: Any, planes: Any, *at: Any) -> Any:
    """Entry (i, j) of the fits from `first` on. Lanes past the last fit are 0."""
    kind, parts = signature.return_type, []
    numbers = ir.VectorType(INT, kind.width)(list(range(kind.width)))
    for place, fits in _places(context, builder, kind, signature, planes, *at):
        left = splat(builder, builder.trunc(builder.sub(fits, at[-1]), INT), kind.width)
        inside = builder.icmp_signed("<", numbers, left)
        parts.append(
            call(builder, "masked.load.*.p0", kind.vector, place, INT(1), inside, kind.vector(None))
        )
    return parts[0] if kind.parts == 1 else cgutils.pack_array(builder, parts)


@builtin(lambda value, planes, i, j, first: types.none)
def write(context: Any, builder: Any, signature: Any, value: Any, planes: Any, *at: Any) -> None:
    kind = signature.args[0]
    parts = [value] if kind.parts == 1 else cgutils.unpack_tuple(builder, value)
    for part, (place, _) in zip(
        parts, _places(context, builder, kind, signature, planes, *at), strict=True
    ):
        builder.store(part, place, align=1)


def _load(builder: Any, kind: Lanes, stored: Any, address: Any) -> Any:
    """Adjacent values of the `stored` type, converted."""
    vector = Lanes(stored, kind.width).vector
    value = builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)
    return _convert(builder, kind, stored, value)


def _convert(builder: Any, kind: Lanes, stored: Any, value: Any) -> Any:
    if stored in types.integer_domain:
        return (builder.sitofp if stored.signed else builder.uitofp)(value, kind.vector)
    return value if stored == kind.scalar else builder.fpext(value, kind.vector)


@builtin(lambda kind, stored, address: kind.instance_type)
def load(context: Any, builder: Any, signature: Any, _: Any, __: Any, address: Any) -> Any:
    return _load(builder, signature.return_type, signature.args[1].instance_type, address)


@builtin(lambda kind, stored, addresses, offset: kind.instance_type)
def gather(context: Any, builder: Any, signature: Any, _: Any, __: Any, *where: Any) -> Any:
    """The value at an offset from each lane's address."""
    kind, stored = signature.return_type, signature.args[1].instance_type
    (addresses, offset) = where
    values = Lanes(stored, kind.width).vector(None)
    for lane in range(kind.width):
        address = builder.add(builder.load(builder.gep(addresses, [INT(lane)])), offset)
        value = builder.load(builder.inttoptr(address, values.type.element.as_pointer()), align=1)
        values = builder.insert_element(values, value, INT(lane))
    return _convert(builder, kind, stored, values)


def _prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [BYTE, INT, INT, INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, BYTE), INT(0), INT(2), INT(1)])


@builtin(lambda address: types.none)
def prefetch(context: Any, builder: Any, signature: Any, address: Any) -> None:
    """Start moving memory into the cache. Any address is safe."""
    _prefetch(builder, address)


@builtin(lambda stored, addresses, offset, ahead, target, places: types.none)
def transpose(context: Any, builder: Any, signature: Any, _: Any, *arguments: Any) -> None:
    """What `gather` gives for as many adjacent values as there are lanes, to `target`.

    `places` is the address of their indexes there. Memory `ahead` of them is prefetched.
    """
    addresses, offset, ahead, target, indexes = arguments
    stored, kind, rows = signature.args[0].instance_type, signature.args[4].dtype, []
    for lane in range(kind.width):
        address = builder.add(builder.load(builder.gep(addresses, [INT(lane)])), offset)
        rows.append(_load(builder, kind, stored, address))
        _prefetch(builder, builder.add(address, ahead))
    half, places = kind.width // 2, ir.VectorType(INT, kind.width)
    woven = [
        [start + i // 2 + i % 2 * kind.width for i in range(kind.width)] for start in (0, half)
    ]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [builder.shuffle_vector(a, b, places(order)) for a, b in pairs for order in woven]
    for i, row in enumerate(rows):
        index = builder.gep(builder.inttoptr(indexes, ADDRESS.as_pointer()), [ADDRESS(i)])
        builder.store(row, builder.gep(target, [builder.load(index)]))


@builtin(lambda function, arguments: types.none)
def run(context: Any, builder: Any, signature: Any, function: Any, arguments: Any) -> None:
    """Call a kernel by its address, with integers. So others share it, compiled once."""
    values = cgutils.unpack_tuple(builder, arguments)
    kind = ir.FunctionType(ir.VoidType(), [ADDRESS] * len(values))
    builder.call(builder.inttoptr(function, kind.as_pointer()), values)
