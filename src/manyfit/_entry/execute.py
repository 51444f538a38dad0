"""The step that all entry points end with."""

import functools
from collections.abc import Callable
from typing import Any

from manyfit._dask.graph import lazy_result
from manyfit._inputs.problem import Problem
from manyfit._results.base import Labels, Result


@functools.lru_cache(maxsize=64)
def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"x{i + 1}" for i in range(count))


def labels_of(problem: Problem, default: tuple[str, ...] | None = None) -> Labels:
    model, covariance = problem.model, problem.covariance
    names = default or _numbered(len(model.exact))
    if problem.columns is not None:
        names = tuple(map(str, problem.columns))
    method = "classic" if covariance is None else covariance.kind
    if covariance is not None and method == "HAC":
        method = f"HAC({covariance.size})"
    return Labels(
        ("Intercept",) * model.intercept + names, problem.columns, method, problem.library
    )


def execute(
    problem: Problem,
    function: Callable[..., Any],
    options: Any,
    result: type[Result],
    labels: Labels,
    *per_fit: Any,
    time_axis: int | None = None,
) -> Any:
    """`time_axis` is where the result has a batch axis for the rows, if it has one."""
    if problem.lazy:
        return lazy_result(problem, function, options, result, labels, per_fit, time_axis)
    return result(problem.run(function, options, *per_fit), labels)
