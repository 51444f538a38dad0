"""The recurrence of `_layouts.discounted`, one row after another."""

from typing import Any

import numba
import numpy as np
from numba import types

from manyfit._backends import Backend
from manyfit._data import Number
from manyfit._kernels.on_numba.compiling import kernel
from manyfit._tree import Array, joint_shape


@kernel
def _running(name: str) -> Any:
    def function(values: Array, factors: Array, out: Array) -> None:
        for i in range(out.shape[0]):
            for j in range(out.shape[1]):
                total = lost = 0.0
                for t in range(out.shape[2]):
                    factor, value = factors[i, 0, t], values[i, j, t]
                    before, lost = (total * factor, lost * factor) if factor else (0.0, 0.0)
                    total = before + value
                    # What each addition loses is summed too, so that errors do not grow with t.
                    part = total - before
                    lost += (before - (total - part)) + (value - part)
                    out[i, j, t] = total + lost if lost == lost else total

    given = types.Array(numba.from_dtype(np.dtype(name)), 3, "A", readonly=True)
    return function, (given, given, given.copy(layout="C", readonly=False))


def recurrence(backend: Backend, values: Number, factors: Array) -> Array | None:
    if not isinstance(values, np.ndarray):
        return None
    out = np.empty(joint_shape(values.shape, factors.shape), values.dtype)
    if out.size:
        *batch, width, n = out.shape
        values = np.broadcast_to(values, out.shape).reshape(-1, width, n)
        factors = np.broadcast_to(factors.astype(out.dtype, copy=False), (*batch, 1, n))
        _running(out.dtype.name)(values, factors.reshape(-1, 1, n), out.reshape(values.shape))
    return out
