"""Sums over each fit's rows, which read them once and keep the totals in registers.

A few threads, the lanes, share a run of one fit's rows. Runs are short enough to add term by term.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from manyfit import _linalg as la
from manyfit._backends.base import Reduction
from manyfit._data import Data, Index
from manyfit._kernels.on_cuda import source
from manyfit._kernels.on_cuda.source import Input, Program, Term, numbered, text
from manyfit._tree import Array, Shape, joint_shape, leaves, tree_map

# This many lanes read at least a whole sector of 32 bytes.
LANES = 8
# A thread has 255 registers of 4 bytes. Totals beyond these take another pass over the rows.
REGISTERS = 192
FEWEST_STEPS, MOST_STEPS = 32, 256
# About as many as an H100 runs at once.
ENOUGH_THREADS = 2**17

# Spare threads sum too, as a shuffle needs the whole warp.
KERNEL = """
    def kernel(count, runs, steps, n, {parameters}):
        thread = this_thread()
        lane = thread % LANES
        fit = thread // LANES % count
        run = thread // LANES // count
        {subscripts}
        {totals}
        for step in range(steps):
            row = (run * steps + step) * LANES + lane
            if row < n:
                {body}
        {across_lanes}
        if (lane == 0) & (run < runs):
            {stores}
"""


def one_row(data: Data, describe: Callable[[Shape], tuple[Shape, tuple[str, ...]]]) -> Data:
    """`describe` gives the batch shape and the subscripts of an operand with a given batch."""

    def of(array: Array) -> Input:
        batch, lead = describe(tuple(min(size, 2) for size in array.shape[:-2]))
        return Input(array.dtype, batch, (1, array.shape[-1]), (*lead, "row"))

    return tree_map(of, data)


def _passes(terms: list[Term]) -> Iterator[list[Term]]:
    count = -(-sum(dtype.itemsize for _, dtype in terms) // (4 * REGISTERS))
    return (terms[i * len(terms) // count : (i + 1) * len(terms) // count] for i in range(count))


def _source(
    program: Program, terms: list[Term], reduction: Reduction, batch: Shape, picks: int, lanes: int
) -> str:
    names, ndim = dict(zip(terms, numbered("total", len(terms)), strict=True)), len(batch)
    merge, neutral = ("{} + {}", 0) if reduction == "sum" else ("maximum({}, {})", -math.inf)
    # To cupyx.jit, a name that is assigned a constant is one.
    totals = [f"{names[t]} = np.{t[1]}(lane * 0) + {text(neutral, t[1])}" for t in terms]
    body = source.statements(value for value, _ in terms)
    body += [f"{total} = {merge.format(total, text(*term))}" for term, total in names.items()]
    partner = "jit.shfl_xor_sync(0xFFFFFFFF, {}, {}, width=32)"
    across = [
        f"{total} = {merge.format(total, partner.format(total, 2**bit))}"
        for bit in range(lanes.bit_length() - 1)
        for total in names.values()
    ]
    parameters = [*numbered("size", ndim), *numbered("index", picks), *program.parameters]
    return source.filled(
        KERNEL.replace("LANES", str(lanes)),
        [*parameters, *numbered("r", len(program.outputs))],
        subscripts=[*source.unravelled(ndim), *(f"j{i} = index{i}[i0]" for i in range(picks))],
        totals=totals,
        body=body,
        across_lanes=across,
        stores=program.stores(batch, lambda *term: names.get(term), "run"),
    )


@source.planner
def _plan(
    function: Callable[..., Any], trees: Any, reduction: Reduction, batch: Shape, *shape: int
) -> tuple[Program, list[str]]:
    program = Program(function, trees, len(batch))
    passes = _passes(program.terms)
    return program, [_source(program, terms, reduction, batch, *shape) for terms in passes]


def _lanes(data: Data) -> int:
    """If fits lie closer in memory than rows do, as in a cube, neighbouring threads take fits."""
    largest = max(leaves(data), key=lambda array: array.size)
    steps = [abs(step) for step, n in zip(largest.strides[:-2], largest.shape) if n > 1]  # noqa: B905
    return 1 if min(steps, default=math.inf) < abs(largest.strides[-2]) else LANES


def over_rows(
    backend: Any,
    function: Callable[..., Any],
    reduction: Reduction,
    data: Data,
    index: Index,
    arguments: Any,
) -> Any:
    """The sum or maximum of `function(backend, one row, *arguments)`, for the fits at `index`.

    An argument that the function returns is passed on as it is.
    """
    given, ndim = source.arrays_in(backend, arguments), data.ndim if index is None else 1
    fits = data.batch if index is None else index[0].shape
    batch = joint_shape(fits, *(array.shape[:ndim] for array in given))
    if 0 in batch:
        return None

    def describe(own: Shape) -> tuple[Shape, tuple[str, ...]]:
        if index is None:
            return own, source.subscripts(own)
        return (min(max(own), fits[0]),), source.subscripts(own, "j")

    trees = (one_row(data, describe), *source.described(backend, arguments, ndim))
    lanes, index = _lanes(data), index or ()
    plan = _plan(function, trees, reduction, tuple(min(n, 2) for n in batch), len(index), lanes)
    if plan is None:
        return None
    (program, passes), count, n = plan, math.prod(batch), data.n
    runs = -(-n // (lanes * min(max(n * count // ENOUGH_THREADS, FEWEST_STEPS), MOST_STEPS)))
    arrays, outputs = [*leaves(data), *given], program.empty(backend, batch, runs)
    sizes = (count, runs, -(-n // (lanes * runs)), n, *batch)
    for code in passes:
        backend.launch(
            code, (), count * runs * lanes, *sizes, *index, *source.with_an_axis(arrays), *outputs
        )
    merge = la.sum if reduction == "sum" else la.largest
    return program.result(arrays, (merge(part) if runs > 1 else part[..., 0] for part in outputs))
