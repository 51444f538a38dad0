"""Each fit's combinations of its columns, in pairs of floats, with a row in each lane."""

from typing import Any

import numpy as np
from numba import types

from manyfit._backends import Backend
from manyfit._data import Number
from manyfit._kernels.on_numba import memory
from manyfit._kernels.on_numba.compiling import kernel, planes
from manyfit._kernels.on_numba.lanes import Lanes, add_product
from manyfit._kernels.on_numba.memory import at_address, read, write, zero
from manyfit._kernels.on_numba.rows import INTEGERS
from manyfit._linalg.doubled import Doubled
from manyfit._tree import Array, joint_shape, tree_map


@kernel
def _combine(kind: Lanes) -> Any:
    plain, width = kind.plain, kind.width

    def combine(
        space: int, high: Array, low: Array, terms: Array, owners: Array, out: Array
    ) -> None:
        """`terms` (fits, m, j + 1) has the matrices, and then the origins."""
        own, m, count = at_address(kind, space), terms.shape[1], out.shape[2]
        for series in range(out.shape[1]):
            for first in range(0, high.shape[3], width):
                fit = owners[first] if len(owners) else series
                for i in range(m):
                    value = zero(kind) + read(plain, high, series, i, first) - terms[fit, i, count]
                    own[i] = value + read(plain, low, series, i, first)
                for j in range(count):
                    total = zero(kind)
                    for i in range(m):
                        total = add_product(total, own[i], terms[fit, i, j])
                    write(total + 0, out, series, j, first)

    given, terms = planes(kind, readonly=True), types.Array(kind.scalar, 3, "C")
    return combine, (types.int64, given, given, terms, INTEGERS, planes(kind))


def exact_combinations(
    backend: Backend, rows: Any, matrix: Array, columns: Number, origin: Array | None
) -> Number | None:
    if not isinstance(columns, Doubled) or not (matrix.size and rows.n):
        return None
    (m, count), kind, owners = matrix.shape[-2:], memory.lanes_of(matrix.dtype, 2), rows.owners
    origin = np.zeros_like(matrix[..., 0]) if origin is None else origin
    batch = fits = joint_shape(matrix.shape[:-2], origin.shape[:-1])
    if owners is None:
        batch = fits = joint_shape(fits, columns.shape[:-2])
        owners = np.empty(0, np.int64)
    else:
        # Adjacent rows belong to different groups.
        batch, kind = (), Lanes(kind.scalar, 1, 2)
    terms = np.empty((*fits, m, count + 1), matrix.dtype)
    terms[..., :-1], terms[..., -1] = matrix, origin
    parts = (np.broadcast_to(part, (*batch, m, rows.n)) for part in columns)
    high, low = (np.ascontiguousarray(part).reshape(1, -1, m, rows.n) for part in parts)
    out, space = memory.new_planes(kind, high.shape[1], count, rows.n), memory.workspace(2 * m)
    _combine(kind)(space.ctypes.data, high, low, terms.reshape(-1, m, count + 1), owners, out)
    return tree_map(rows.masked, Doubled(*out[..., : rows.n].reshape(2, *batch, count, rows.n)))
