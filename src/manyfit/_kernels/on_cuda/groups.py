"""Sums by group, with a thread for each row that adds its terms atomically in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit._backends import Backend
from manyfit._data import Data
from manyfit._kernels.on_cuda import source
from manyfit._kernels.on_cuda.fits import over_fits
from manyfit._kernels.on_cuda.rows import one_row
from manyfit._kernels.on_cuda.source import Input, Program, text
from manyfit._linalg.doubled import two_sum
from manyfit._tree import Array, leaves, tree_map

# Threads that add to one place wait for each other. So few groups get several copies of their sums.
ENOUGH_PLACES, MOST_COPIES = 2**14, 64

KERNEL = """
    def kernel(n, count, copies, codes, totals, {parameters}):
        row = this_thread()
        if row < n:
            i0 = np.int64(codes[row])
            copy = row % copies
            if (i0 >= 0) & (i0 < count):
                {body}
"""


def _unpacked(backend: Backend, totals: Array, places: Any) -> tuple[Array, ...]:
    xp = backend.xp
    return tuple(
        xp.astype(xp.take(totals, xp.asarray(np.reshape(at, shape)), axis=-1), dtype)
        for at, shape, dtype in places
    )


@source.planner
def _sums(function: Callable[..., Any], trees: Any) -> tuple[Program, str, Any, int, int]:
    program = Program(function, trees, 1)
    terms = {term: i for i, term in enumerate(program.terms)}
    body, parts = source.statements(value for value, _ in terms), 1
    for (value, dtype), i in terms.items():
        term = f"np.float64({text(value, dtype)})"
        body.append(f"before = jit.atomic_add(totals, (copy, i0, {i}), {term})")
        if dtype == np.float64:
            # A group's sum may have millions of terms, so what each addition loses is kept too.
            error, parts = f"two_sum(before, {term})[1]", 2
            body.append(f"jit.atomic_add(totals, (copies + copy, i0, {i}), {error})")
    places = tuple(
        (tuple(terms[v, out.dtype] for _, v in program.entries(out)), out.shape[1:], out.dtype)
        for out in program.outputs
    )
    return program, source.filled(KERNEL, program.parameters, body=body), places, len(terms), parts


def _described(backend: Backend, data: Data, arguments: Any) -> Any:
    def of_its_group(leaf: Any) -> Any:
        return Input(leaf.dtype, (1,), leaf.core, leaf.lead) if isinstance(leaf, Input) else leaf

    given = tree_map(of_its_group, source.described(backend, arguments, 1))
    return one_row(data, lambda _: ((1,), ())), *given


def _copies(count: int) -> int:
    return max(min(ENOUGH_PLACES // count, MOST_COPIES), 1)


def over_groups(
    backend: Any, function: Callable[..., Any], data: Data, codes: Array, count: int, arguments: Any
) -> Any:
    """The sums of `function(backend, one row, *its group's arguments)`."""
    plan = _sums(function, _described(backend, data, arguments))
    if plan is None:
        return None
    (program, code, places, terms, parts), xp, copies = plan, backend.xp, _copies(count)
    arrays = [*leaves(data), *source.arrays_in(backend, arguments)]
    totals = xp.zeros((parts * copies, count, terms), dtype=xp.float64)
    backend.launch(code, (two_sum,), data.n, data.n, count, copies, codes, totals, *arrays)
    if parts == 2:
        # The error of an infinite sum is NaN.
        totals = xp.where(xp.isfinite(totals[:copies]), totals[copies:], 0.0) + totals[:copies]
    totals = xp.sum(totals, axis=0) if copies > 1 else totals[0]
    return program.result(arrays, over_fits(backend, _unpacked, 1, (totals, places)))


@source.planner
def _last(function: Callable[..., Any], trees: Any) -> str:
    program = Program(function, trees, 1)
    ((counts, dtype),) = program.terms
    last = f"jit.atomic_max(totals, (copy, i0), np.uint64(row * {text(counts, dtype)}))"
    return source.filled(KERNEL, program.parameters, body=[*source.statements([counts]), last])


def last_rows(
    backend: Any, function: Callable[..., Any], data: Data, codes: Array, count: int, arguments: Any
) -> Array:
    """Each group's last row for which `function(backend, one row, *arguments)` holds, or 0."""
    code, xp, copies = (
        _last(function, _described(backend, data, arguments)),
        backend.xp,
        _copies(count),
    )
    if code is None:
        return None
    rows = xp.zeros((copies, count), dtype=xp.uint64)
    backend.launch(code, (), data.n, data.n, count, copies, codes, rows, *leaves(data))
    return xp.max(rows, axis=0).view(xp.int64)
