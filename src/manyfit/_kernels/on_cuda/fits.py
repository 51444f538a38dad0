"""A thread for each fit: the small algebra, the check, statistics and their tails."""

import math
from collections.abc import Callable
from typing import Any

from manyfit._kernels.on_cuda import source
from manyfit._kernels.on_cuda.source import Program, numbered, text
from manyfit._tree import Shape, joint_shape

KERNEL = """
    def kernel(count, {parameters}):
        fit = this_thread()
        if fit < count:
            {subscripts}
            {body}
            {stores}
"""


@source.planner
def _plan(
    function: Callable[..., Any], trees: Any, batch: Shape, differentiable: bool
) -> tuple[Program, str]:
    program, ndim = Program(function, trees, len(batch), differentiable), len(batch)
    return program, source.filled(
        KERNEL,
        [*numbered("size", ndim), *program.parameters, *numbered("r", len(program.outputs))],
        subscripts=source.unravelled(ndim),
        body=source.statements(value for value, _ in program.terms),
        stores=program.stores(batch, text),
    )


def over_fits(backend: Any, function: Callable[..., Any], core: int, trees: Any) -> Any:
    """`function(backend, *trees)`. The array with the fewest axes has `core` after the batch's."""
    arrays = source.arrays_in(backend, trees)
    ndim = min(array.ndim for array in arrays) - core
    batch = joint_shape(*(array.shape[:ndim] for array in arrays))
    if 0 in batch:
        return None
    trees, sizes = source.described(backend, trees, ndim), tuple(min(n, 2) for n in batch)
    plan = _plan(function, trees, sizes, backend.differentiable)
    if plan is None:
        return None
    (program, code), count = plan, math.prod(batch)
    if outputs := program.empty(backend, batch):
        backend.launch(code, (), count, count, *batch, *source.with_an_axis([*arrays, *outputs]))
    return program.result(arrays, outputs)
