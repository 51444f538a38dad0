"""The step that all entry points end with."""

import functools
from collections.abc import Callable
from typing import Any

from manyfit._dask.graph import Call, lazy_result
from manyfit._dask.plans import Plan
from manyfit._entry.sparse import run_sparse
from manyfit._extras import require
from manyfit._inputs.arrays import is_sparse
from manyfit._inputs.labels import same_labels
from manyfit._inputs.problem import Problem
from manyfit._models.absorb import Absorbing
from manyfit._results.base import Labels, Result
from manyfit._results.keys import Keys
from manyfit._tree import Shape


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
    elif covariance is not None and covariance.second:
        method = "two-way cluster"
    return Labels(
        ("Intercept",) * (model.intercept and not (problem.factors or model.given)) + names,
        problem.columns,
        method,
        problem.library,
    )


def _keys(problem: Problem, shape: Shape, time_axis: int | None) -> Keys | None:
    """The labels of a table of responses."""
    frames: list[Any] = [None] * len(shape)
    for y, place in problem.labelled:
        table = y.name == "y" and y.library and len(y.shape) == 2
        labels = y.axes[-1 - (place.axis == -1)].labels if table and y.axes and place else None
        axis = -2 if time_axis == -1 else -1
        if (
            labels is not None
            and len(labels) == shape[axis]
            and not same_labels(labels, range(len(labels)))
        ):
            frames[axis] = _frame(labels, y.library)
    time = None if time_axis is None else len(shape) + time_axis
    single = sum(len(frame.columns) for frame in frames if frame is not None) == 1
    return (
        Keys(shape, tuple(frames), single, time)
        if time is not None or any(f is not None for f in frames)
        else None
    )


def _frame(labels: Any, library: Any) -> Any:
    import narwhals as nw

    if library != "pandas":
        return nw.from_dict({"response": list(labels)}, backend=library)
    index = require("pandas", "tables").Index(labels)
    names = [
        str(name or "response" + f"_{i}" * (index.nlevels > 1))
        for i, name in enumerate(index.names)
    ]
    return nw.from_native(index.to_frame(False, names if index.nlevels > 1 else names[0]))


def absorbing(problem: Problem) -> Absorbing:
    counts, tidy = zip(*(codes[1:] for codes in problem.factors), strict=True)
    return Absorbing(problem.model, problem.covariance, counts, all(tidy))


def execute(
    problem: Problem,
    function: Callable[..., Any],
    options: Any,
    result: type[Result],
    labels: Labels,
    *per_fit: Any,
    time_axis: int | None = None,
    plan: Plan | None = None,
    groups: tuple[Any, int | None] = (None, None),
) -> Any:
    """`time_axis` is where the result has a batch axis for the rows, if it has one.

    Without a `plan`, Dask joins each fit's rows. `groups` are their codes and their number.
    """
    if problem.lazy:
        call = Call(function, options, result, labels)
        return lazy_result(problem, call, plan, per_fit, groups, time_axis)
    per_fit = per_fit if groups[0] is None else groups[:1]
    sparse = is_sparse(problem.data.y.values)  # type: ignore[union-attr]
    tree = (
        run_sparse(problem, function, options, *per_fit)
        if sparse
        else problem.run(function, options, *per_fit)
    )
    found = result(tree, labels)
    if time_axis is None and not problem.labelled:
        return found
    return result(found._tree, labels._replace(keys=_keys(problem, found.shape, time_axis)))
