"""Reading one row at a time, for groups and windows.

Their kernels are compiled for the number of columns, so that a row stays in registers, and they
add in float64.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils

from manyfit._data import Counts, Data, Model
from manyfit._kernels.on_numba.lanes import ADDRESS, builtin
from manyfit._kernels.on_numba.sources import addresses, arrays_of, is_readable, stored_type
from manyfit._tree import Array, DType

# Beyond this many columns, unrolling their products takes too long to compile.
MOST_COLUMNS = 16
DOUBLE = ir.DoubleType()
FLOATS, TABLE = types.Array(types.float64, 2, "C"), types.Array(types.int64, 2, "C")
INTEGERS = types.Array(types.int64, 1, "A", readonly=True)


class Format(NamedTuple):
    """What a kernel is compiled for."""

    p: int
    ones: int
    weighted: bool
    #: The stored types of the columns of values, weights and masks, and whether NaN is a gap.
    stored: Any
    working: Any

    @classmethod
    def of(cls, model: Model, data: Data) -> "Format":
        kinds = [from_dtype(stored_type(a)) for a in arrays_of(data) for _ in range(a.shape[-1])]
        weighted, values = data.weights is not None, data.p + 1
        roles = (kinds[:values], kinds[values : values + weighted], kinds[values + weighted :])
        stored = types.Tuple([*map(types.Tuple, roles), types.literal(model.omit)])
        return cls(data.p, int(model.intercept), weighted, stored, from_dtype(model.dtype))


def column_table(data: Data) -> Array:
    """Each column's row stride, and then its address in each series."""
    found = [
        np.concat([[array.strides[-2]], addresses(array, data.batch) + j * array.strides[-1]])
        for array in arrays_of(data)
        for j in range(array.shape[-1])
    ]
    return np.ascontiguousarray(np.transpose(found))


@builtin(lambda stored, columns, series, i, row: types.float64)
def read_row(context: Any, builder: Any, signature: Any, _: Any, *arguments: Any) -> Any:
    """Put the values of row i in `row`, and return its weight, which is 0 if it is removed.

    As a loop in a kernel, this would be vectorised with gathers, which are several times slower.
    """
    (columns, series, i, row), stored = arguments, signature.args[0].instance_type
    table = context.make_array(signature.args[1])(context, builder, columns).data
    starts = builder.gep(table, [builder.mul(series, ADDRESS(sum(map(len, stored[:3]))))])
    weight, gap, places = DOUBLE(1), cgutils.false_bit, itertools.count()
    for role, kinds in zip(("value", "weight", "mask"), stored, strict=False):
        for kind, j in zip(kinds, places, strict=False):
            start, stride = (builder.load(builder.gep(at, [ADDRESS(j)])) for at in (starts, table))
            address = builder.add(start, builder.mul(i, stride))
            place = builder.inttoptr(address, context.get_data_type(kind).as_pointer())
            value = context.cast(builder, builder.load(place, align=1), kind, types.float64)
            if role == "mask":
                gap = builder.or_(gap, builder.fcmp_ordered("!=", value, DOUBLE(0)))
            elif stored[3].literal_value:
                gap = builder.or_(gap, builder.fcmp_unordered("uno", value, value))
            if role == "value":
                builder.store(value, builder.gep(row, [ADDRESS(j)]))
            weight = value if role == "weight" else weight
    return builder.select(gap, DOUBLE(0), weight)


def covers(model: Model, data: Data) -> bool:
    return data.p <= MOST_COLUMNS and is_readable(model, data)


def counts_of(counts: Array, dtype: DType) -> Counts:
    nobs, *more = counts
    if not more:
        return Counts(nobs.astype(np.intp))
    return Counts(nobs.astype(np.intp), more[0].astype(dtype), more[1].astype(np.intp))
