"""The primitives of `_layouts.products` for groups. A call sums the rows of some of them."""

import math
from typing import Any

import numpy as np
from numba import types

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Index, Model, Origins, Ranges, Scales, Sums
from manyfit._kernels.on_numba.compiling import kernel
from manyfit._kernels.on_numba.lanes import Lanes, like
from manyfit._kernels.on_numba.memory import at_address, prefetch, registers, zero
from manyfit._kernels.on_numba.rows import (
    FLOATS,
    INTEGERS,
    TABLE,
    Format,
    column_table,
    counts_of,
    covers,
    read_row,
)
from manyfit._kernels.on_numba.sources import residual_inputs
from manyfit._linalg.doubled import Doubled
from manyfit._tree import Array, tree_map

# A kernel returns to Python after this many rows, so that an interrupt is prompt.
MOST_ROWS = 2**21
# The rows of the wanted groups are picked from this many at a time, without branches.
PICKED_ROWS = 1024
# A group's sums are fetched this many rows before they are needed.
AHEAD = 16
# A group's sums move to its totals after this many rows, which keeps both short.
RUN = 128
PRODUCTS, RANGES, SQUARES = range(3)


@kernel
def _groups(form: Format, task: int, parts: int, chooses: bool, ranged: bool) -> Any:
    p, ones, weighted, stored, working = form
    m, kind = p + ones + 1, Lanes(types.float64, 1, parts)
    a_row, a_shifted_row = types.UniTuple(types.float64, m), types.UniTuple(kind, m)
    # A group's state has what it is given, then its counts, then its results.
    given = {PRODUCTS: p + 1 + m * (parts - 1), RANGES: 0, SQUARES: 2 * p + 3}[task]
    results, pairs = given + (3 if weighted else 1), m * (m + 1) // 2

    def groups(
        columns: Array,
        codes: Array,
        table: Array,
        first: int,
        picked: Array,
        states: Array,
        totals: Array,
    ) -> None:
        row, z, count = registers(a_row), registers(a_shifted_row), np.uint64(len(states))
        for start in range(0, len(codes), PICKED_ROWS):
            found: Any = 0
            for i in range(start, min(start + PICKED_ROWS, len(codes))):
                slot = codes[np.uint64(i)] - first
                if not ranged:
                    slot = table[min(np.uint64(slot), np.uint64(len(table) - 1))]
                picked[np.uint64(found), 0], picked[np.uint64(found), 1] = i, slot
                found += np.uint64(slot) < count
            for number in range(found):
                i, slot = picked[np.uint64(number), 0], picked[np.uint64(number), 1]
                later = states.ctypes.data + np.uint64(
                    picked[np.uint64(number + AHEAD), 1] * states.strides[0]
                )
                for line in range(0, 8 * (results + parts * pairs) + 56, 64):
                    prefetch(later + np.uint64(line))
                weight = read_row(stored, columns, 1, i, row)
                if weight == 0:
                    continue
                address = states.ctypes.data + np.uint64(slot * states.strides[0])
                state, root = at_address(types.float64, address), working(math.sqrt(abs(weight)))
                if task == RANGES:
                    for j in range(p + 2):
                        value, at = row[j - 1] if j else 1.0, results + 3 * j
                        state[at], state[at + 1] = max(state[at], value), max(state[at + 1], -value)
                        state[at + 2] = max(state[at + 2], abs(value) * root)
                    continue
                if task == SQUARES:
                    residual = (row[p] - state[p]) - state[2 * p + 1]
                    for j in range(p):
                        residual -= (row[j] - state[j]) * state[p + 1 + j]
                    residual /= state[2 * p + 2]
                    state[results] += residual * weight * residual
                    continue

                if chooses and state[given] == 0:
                    for j in range(p + 1):
                        state[j] = working(row[j])
                state[given] += 1
                if weighted:
                    state[given + 1] += math.log(abs(weight))
                    state[given + 2] += weight < 0
                for j in range(m):
                    z[j] = (
                        zero(kind) + 1
                        if j < ones
                        else like(zero(kind), row[j - ones]) - state[j - ones]
                    )
                    z[j] = z[j] * state[p + 1 + j] if parts == 2 else z[j]
                    z[j] = z[j] * root if weighted else z[j]
                sums, entry = at_address(kind, address + np.uint64(8 * results)), 0
                for a in range(m):
                    for b in range(m):
                        if b >= a:
                            sums[entry] = sums[entry] + z[a] * z[b]
                            entry += 1
                if int(state[given]) & (RUN - 1) == 0:
                    total = at_address(
                        kind, totals.ctypes.data + np.uint64(slot * totals.strides[0])
                    )
                    for entry in range(pairs):
                        total[entry], sums[entry] = total[entry] + sums[entry], zero(kind)

    return groups, (TABLE, INTEGERS, INTEGERS, types.int64, TABLE, FLOATS, FLOATS)


def _by_group(
    rows: tuple[Model, Data, Array, int, Index], task: int, given: list[Array], size: int, *how: Any
) -> tuple[Array, Array, Array] | None:
    """Each group's `given` values (groups, c) as they end up, its counts and its `size` results."""
    model, data, codes, groups, index = rows
    if not covers(model, data):
        return None
    count, first, table = groups if index is None else len(index[0]), 0, np.zeros(1, np.int64)
    ranged = index is None or index[0][-1] - index[0][0] == count - 1
    if index is not None and ranged:
        first = index[0][0]
    elif index is not None:
        table = np.full(groups + 1, -1)
        table[index] = np.arange(count)
    start = sum(part.shape[1] for part in given)
    results = start + (1 if data.weights is None else 3)
    states = np.zeros((count, results + size))
    totals = np.zeros((count, size if task == PRODUCTS else 0))
    np.concat([states[:, :0], *given], axis=1, out=states[:, :start])
    states[:, results:] = -np.inf if task == RANGES else 0
    function = _groups(Format.of(model, data), task, *how, bool(ranged))
    picked = np.zeros((PICKED_ROWS + AHEAD, 2), np.int64)
    for at in range(0, data.n, MOST_ROWS):
        block = tree_map(lambda array, at=at: array[at : at + MOST_ROWS], data)
        function(
            column_table(block), codes[at : at + MOST_ROWS], table, first, picked, states, totals
        )
    return states[:, :start].T, states[:, start:results].T, (states[:, results:].T, totals.T)


def _group_sums(rows: Any, origins: Origins, scales: Scales | None) -> Sums | None:
    model, data, _, groups, index = rows
    count = groups if index is None else len(index[0])
    m = model.k + 1
    parts = 1 if scales is None else 2
    given = [np.zeros((count, data.p + 1))]
    if origins.x is not None and origins.y is not None:
        given = [origins.x, origins.y[:, None]]
    given += [] if scales is None else [1 / scales.x, 1 / scales.y[:, None]]
    chooses = model.intercept and origins.x is None
    found = _by_group(rows, PRODUCTS, given, parts * m * (m + 1) // 2, parts, chooses)
    if found is None:
        return None
    shifts, counts, (sums, totals) = found
    if chooses:
        shifts = np.array(shifts, model.dtype, order="C")
        origins = Origins(shifts[:-1].T, shifts[-1])
    if scales is None:
        packed = np.add(sums, totals, out=np.empty(sums.shape, model.dtype))
    else:
        packed = Doubled(sums[::2], sums[1::2]) + Doubled(totals[::2], totals[1::2])
    gram = tree_map(lambda part: la.symmetric(part, m), packed)
    return Sums.of(origins, gram, counts_of(counts, model.dtype), scales)


def group_cross_products(backend: Backend, *arguments: Any) -> Sums | None:
    return _group_sums(arguments[:-1], arguments[-1], None)


def group_doubled_products(backend: Backend, *arguments: Any) -> Sums | None:
    return _group_sums(arguments[:-2], *arguments[-2:])


def group_ranges(backend: Backend, *rows: Any) -> tuple[Ranges, Ranges] | None:
    model, data = rows[:2]
    found = _by_group(rows, RANGES, [], 3 * (data.p + 2), 1, False)
    if found is None:
        return None
    each = found[2][0].astype(model.dtype).reshape(data.p + 2, 3, -1).transpose(1, 2, 0)
    return Ranges(*each[..., 1 - model.intercept : -1]), Ranges(*each[..., -1:])


def group_residual_squares(backend: Backend, *arguments: Any) -> Array | None:
    rows = arguments[:-3]
    found = _by_group(rows, SQUARES, residual_inputs(*arguments[-3:]), 1, 1, False)
    return None if found is None else found[2][0][0].astype(rows[0].dtype)
