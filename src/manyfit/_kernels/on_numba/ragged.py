"""The primitives for groups and windows, which visit one row at a time.

They are compiled for the number of columns, so that a row stays in registers, and add in float64.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Counts, Data, Index, Model, Origins, Ranges, Scales, Sums
from manyfit._kernels.on_numba.compiling import kernel
from manyfit._kernels.on_numba.lanes import ADDRESS, Lanes, builtin, like
from manyfit._kernels.on_numba.memory import at_address, prefetch, registers, zero
from manyfit._kernels.on_numba.sources import addresses, is_readable, stored_type
from manyfit._linalg.doubled import Doubled
from manyfit._tree import Array, Shape, tree_map

# Beyond this many columns, unrolling their products takes too long to compile.
MOST_COLUMNS = 16
# A kernel returns to Python after this many rows, so that an interrupt is prompt.
MOST_ROWS = 2**21
# The rows of the wanted groups are picked from this many at a time, without branches.
PICKED_ROWS = 1024
# A group's sums are fetched this many rows before they are needed.
AHEAD = 16
# A group's sums move to its totals after this many rows, which keeps both short.
RUN = 128
PRODUCTS, RANGES, SQUARES = range(3)

DOUBLE = ir.DoubleType()
_FLOATS, _INTEGERS = types.Array(types.float64, 2, "C"), types.Array(types.int64, 2, "C")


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
        kinds = [from_dtype(stored_type(a)) for a in _arrays(data) for _ in range(a.shape[-1])]
        weighted, values = data.weights is not None, data.p + 1
        roles = (kinds[:values], kinds[values : values + weighted], kinds[values + weighted :])
        stored = types.Tuple([*map(types.Tuple, roles), types.literal(model.omit)])
        return cls(data.p, int(model.intercept), weighted, stored, from_dtype(model.dtype))


def _arrays(data: Data) -> list[Array]:
    masks = [op.missing for op in data.operands if op.missing is not None]
    return [op.values for op in data.operands] + masks


def _columns(data: Data, batch: Shape) -> Array:
    """Each column's row stride, and then its address in each series."""
    found = [
        np.concat([[array.strides[-2]], addresses(array, batch) + j * array.strides[-1]])
        for array in _arrays(data)
        for j in range(array.shape[-1])
    ]
    return np.ascontiguousarray(np.transpose(found))


@builtin(lambda stored, columns, series, i, row: types.float64)
def _read_row(context: Any, builder: Any, signature: Any, _: Any, *arguments: Any) -> Any:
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


def _covers(model: Model, data: Data) -> bool:
    return data.p <= MOST_COLUMNS and is_readable(model, data)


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
            found = 0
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
                weight = _read_row(stored, columns, 1, i, row)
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

    numbers = types.Array(types.int64, 1, "A", readonly=True)
    return groups, (_INTEGERS, numbers, numbers, types.int64, _INTEGERS, _FLOATS, _FLOATS)


def _by_group(
    rows: tuple[Model, Data, Array, int, Index], task: int, given: list[Array], size: int, *how: Any
) -> tuple[Array, Array, Array] | None:
    """Each group's `given` values (groups, c) as they end up, its counts and its `size` results."""
    model, data, codes, groups, index = rows
    if not _covers(model, data):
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
    states, totals = (
        np.zeros((count, results + size)),
        np.zeros((count, size if task == PRODUCTS else 0)),
    )
    np.concat([states[:, :0], *given], axis=1, out=states[:, :start])
    states[:, results:] = -np.inf if task == RANGES else 0
    function, picked = (
        _groups(Format.of(model, data), task, *how, bool(ranged)),
        np.zeros((PICKED_ROWS + AHEAD, 2), np.int64),
    )
    for at in range(0, data.n, MOST_ROWS):
        block = tree_map(lambda array, at=at: array[at : at + MOST_ROWS], data)  # type: ignore[misc]
        function(
            _columns(block, ()), codes[at : at + MOST_ROWS], table, first, picked, states, totals
        )
    return states[:, :start].T, states[:, start:results].T, (states[:, results:].T, totals.T)


def _counts(counts: Array, dtype: Any) -> Counts:
    nobs, *more = counts
    if not more:
        return Counts(nobs.astype(np.intp))
    return Counts(nobs.astype(np.intp), more[0].astype(dtype), more[1].astype(np.intp))


def _group_sums(rows: Any, origins: Origins, scales: Scales | None) -> Sums | None:
    model, data, _, groups, index = rows
    count, m, parts = (
        groups if index is None else len(index[0]),
        model.k + 1,
        1 if scales is None else 2,
    )
    given = (
        [np.zeros((count, data.p + 1))] if origins.x is None else [origins.x, origins.y[:, None]]
    )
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
    return Sums.of(origins, gram, _counts(counts, model.dtype), scales)


def group_cross_products(backend: Backend, *arguments: Any) -> Sums | None:
    return _group_sums(arguments[:-1], arguments[-1], None)


def group_doubled_products(backend: Backend, *arguments: Any) -> Sums | None:
    return _group_sums(arguments[:-2], *arguments[-2:])


def group_ranges(backend: Backend, *rows: Any) -> tuple[Ranges, Ranges] | None:
    model, data = rows[:2]
    found = _by_group(rows, RANGES, [], 3 * (data.p + 2), 1, False)  # type: ignore[arg-type]
    if found is None:
        return None
    each = found[2][0].astype(model.dtype).reshape(data.p + 2, 3, -1).transpose(1, 2, 0)
    return Ranges(*each[..., 1 - model.intercept : -1]), Ranges(*each[..., -1:])


def group_residual_squares(backend: Backend, *arguments: Any) -> Array | None:
    *rows, origins, b, unit = arguments
    model, nothing = rows[0], np.zeros((len(b), 1))
    given = [np.zeros_like(b), nothing, b, nothing]
    if model.intercept:
        given = [origins.x, origins.y[:, None], b[:, 1:], b[:, :1]]
    found = _by_group(rows, SQUARES, [*given, unit[:, None]], 1, 1, False)
    return None if found is None else found[2][0][0].astype(model.dtype)


@kernel
def _windows(form: Format) -> Any:
    p, ones, weighted, stored, working = form
    m = p + ones + 1
    pairs, counted = m * (m + 1) // 2, 3 if weighted else 1
    a_row, the_sums = (
        types.UniTuple(types.float64, m),
        types.UniTuple(types.float64, pairs + counted),
    )

    def windows(
        columns: Array,
        n: int,
        starts: Array,
        size: int,
        rest: int,
        core: int,
        lightest: float,
        heads: Array,
        origins: Array,
        gram: Array,
        counts: Array,
    ) -> None:
        row, z, origin, sums = (
            registers(a_row),
            registers(a_row),
            registers(a_row),
            registers(the_sums),
        )
        last, chunks = rest - 1, len(starts)
        for chunk in range((len(columns) - 1) * chunks):
            series, start = chunk // chunks + 1, starts[chunk % chunks]
            # Steps go forwards through the tail, and then backwards through the head.
            least, turn = 0.0, start - core - 1 + size
            for j in range(p + 1):
                origin[j] = 0.0
            for scan in range(0 if weighted else 1, 2 * ones):
                for step in range(size + last):
                    i = start + step if step < size else turn - step
                    weight = abs(_read_row(stored, columns, series, i, row)) if 0 <= i < n else 0.0
                    if scan == 0:
                        least = max(least, weight * lightest)
                    elif weight != 0 and not weight < least:
                        for j in range(p + 1):
                            origin[j] = working(row[j]) if math.isfinite(row[j]) else 0.0
                        break
            for j in range(p + 1):
                origins[j, chunk] = origin[j]

            for tail in range(2):
                for entry in range(pairs + counted):
                    sums[entry] = 0.0
                for step in range(size if tail else last):
                    i = start + step if tail else turn - size - step
                    weight = _read_row(stored, columns, series, i, row) if 0 <= i < n else 0.0
                    if weight != 0:
                        root, entry = math.sqrt(abs(weight)) if weighted else 1.0, 0
                        for j in range(m):
                            z[j] = root if j < ones else (row[j - ones] - origin[j - ones]) * root
                        for a in range(m):
                            for b in range(m):
                                if b >= a:
                                    sums[entry] += z[a] * z[b]
                                    entry += 1
                        sums[pairs] += 1
                        if weighted:
                            sums[pairs + 1] += math.log(abs(weight))
                            sums[pairs + 2] += weight < 0
                    head, fit, entry = (
                        np.uint64(step if tail else last - 1 - step),
                        np.uint64(chunk * size + step),
                        0,
                    )
                    if not tail:
                        for entry in range(pairs + counted):
                            heads[head, entry] = sums[entry]
                        continue
                    for a in range(m):
                        for b in range(m):
                            if b >= a:
                                gram[a * m + b, fit] = gram[b * m + a, fit] = (
                                    sums[entry] + heads[head, entry]
                                )
                                entry += 1
                    for entry in range(counted):
                        counts[entry, fit] = sums[pairs + entry] + heads[head, pairs + entry]

    found, numbers = types.Array(working, 2, "C"), types.Array(types.int64, 1, "C")
    return windows, (
        _INTEGERS,
        types.int64,
        numbers,
        *[types.int64] * 3,
        types.float64,
        _FLOATS,
        found,
        found,
        _FLOATS,
    )


def window_products(
    backend: Backend, model: Model, data: Data, chunks: Any, starts: Array
) -> tuple[Origins, Array, Counts] | None:
    core, m, batch = chunks.core * chunks.size, model.k + 1, (*data.batch, len(starts))
    spans = [
        (starts[0] - core - chunks.rest, starts[-1] - core),
        (starts[0], starts[-1] + chunks.size),
    ]
    for span in np.maximum(spans, 0):
        if not _covers(model, tree_map(lambda a, cut=slice(*span): a[..., cut, :], data)):  # type: ignore[misc]
            return None
    fits, counted = math.prod(batch) * chunks.size, 1 if data.weights is None else 3
    origins, counts = (
        np.empty((data.p + 1, math.prod(batch)), model.dtype),
        np.empty((counted, fits)),
    )
    gram, heads = (
        np.empty((m * m, fits), model.dtype),
        np.zeros((chunks.rest, m * (m + 1) // 2 + counted)),
    )
    sizes = (chunks.size, chunks.rest, core, chunks.lightest_origin)
    _windows(Format.of(model, data))(
        _columns(data, data.batch), data.n, starts, *sizes, heads, origins, gram, counts
    )
    origins, batch = (
        np.moveaxis(origins.reshape(len(origins), *batch), 0, -1),
        (*batch, chunks.size),
    )
    return (
        Origins(origins[..., :-1], origins[..., -1]) if model.intercept else Origins(),
        np.moveaxis(gram.reshape(m, m, *batch), (0, 1), (-2, -1)),
        _counts(counts.reshape(counted, *batch), model.dtype),
    )
