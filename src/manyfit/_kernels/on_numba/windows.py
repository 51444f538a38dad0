"""`_layouts.windows.window_products`, by running sums that only add."""

import math
from typing import Any

import numpy as np
from numba import types

from manyfit._backends import Backend
from manyfit._data import Counts, Data, Model, Origins
from manyfit._kernels.on_numba.compiling import kernel
from manyfit._kernels.on_numba.memory import registers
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
from manyfit._tree import Array, tree_map


@kernel
def _windows(form: Format) -> Any:
    p, ones, weighted, stored, working = form
    m = p + ones + 1
    pairs, counted = m * (m + 1) // 2, 3 if weighted else 1
    a_row = types.UniTuple(types.float64, m)
    the_sums = types.UniTuple(types.float64, pairs + counted)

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
        row, z, origin = registers(a_row), registers(a_row), registers(a_row)
        sums = registers(the_sums)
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
                    weight = abs(read_row(stored, columns, series, i, row)) if 0 <= i < n else 0.0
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
                    weight = read_row(stored, columns, series, i, row) if 0 <= i < n else 0.0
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
                    head = np.uint64(step if tail else last - 1 - step)
                    fit, entry = np.uint64(chunk * size + step), 0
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

    found = types.Array(working, 2, "C")
    sizes = (*[types.int64] * 3, types.float64)
    return windows, (TABLE, types.int64, INTEGERS, *sizes, FLOATS, found, found, FLOATS)


def window_products(
    backend: Backend, model: Model, data: Data, chunks: Any, starts: Array
) -> tuple[Origins, Array, Counts] | None:
    core, m, batch = chunks.core * chunks.size, model.k + 1, (*data.batch, len(starts))
    spans = [
        (starts[0] - core - chunks.rest, starts[-1] - core),
        (starts[0], starts[-1] + chunks.size),
    ]
    for span in np.maximum(spans, 0):
        if not covers(model, tree_map(lambda a, cut=slice(*span): a[..., cut, :], data)):
            return None
    fits, counted = math.prod(batch) * chunks.size, 1 if data.weights is None else 3
    origins = np.empty((data.p + 1, math.prod(batch)), model.dtype)
    counts = np.empty((counted, fits))
    gram = np.empty((m * m, fits), model.dtype)
    heads = np.zeros((chunks.rest, m * (m + 1) // 2 + counted))
    sizes = (chunks.size, chunks.rest, core, chunks.lightest_origin)
    _windows(Format.of(model, data))(
        column_table(data), data.n, starts, *sizes, heads, origins, gram, counts
    )
    origins = np.moveaxis(origins.reshape(len(origins), *batch), 0, -1)
    batch = (*batch, chunks.size)
    return (
        Origins(origins[..., :-1], origins[..., -1]) if model.intercept else Origins(),
        np.moveaxis(gram.reshape(m, m, *batch), (0, 1), (-2, -1)),
        counts_of(counts.reshape(counted, *batch), model.dtype),
    )
