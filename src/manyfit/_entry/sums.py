"""Sums that stand for a piece of the rows."""

from typing import Any

from manyfit._backends import Backend
from manyfit._dask import plans
from manyfit._data import Data
from manyfit._entry.execute import execute, labels_of
from manyfit._entry.layouts import by_groups, without_groups
from manyfit._inputs.arguments import argument
from manyfit._inputs.problem import prepare
from manyfit._lstsq.pieces import Summing, piece_sums
from manyfit._results.sums import Options, Summed, Sums
from manyfit._tree import Array


def _summed(backend: Backend, summing: Summing, data: Data, _: None, codes: Array = None) -> Summed:
    return Summed.of(piece_sums(backend, summing, data, codes))


def sums(
    X: Any,
    y: Any,
    groups: Any = None,
    num_groups: int | None = None,
    *,
    weights: Any = None,
    intercept: bool = True,
    nan_policy: str = "propagate",
    axis: int = -1,
    weight_type: str = "relative",
) -> Sums:
    """The cross-products of a piece of the rows, with the arguments of `ols` or of `grouped`.

    Pieces of any size add up in any order, to the accuracy of a fit in memory. They need the same
    columns, options and float type.

    >>> import manyfit as mf
    >>> (mf.sums([1, 2, 3], [2, 3, 5]) + mf.sums([4, 5], [4, 8])).fit().params
    array([0.5, 1.3])
    """
    options: Any = {"weights": weights, "intercept": intercept, "nan_policy": nan_policy}
    options |= {"weight_type": weight_type}
    if groups is None:
        if num_groups is not None:
            raise ValueError("num_groups needs groups")
        problem = prepare([argument("X", X)], None, y, axis=axis, call="sums({}{})", **options)
        summing, codes = Summing(problem.model), None
    else:
        if axis not in (0, -1):
            raise ValueError(f"groups takes one long y, which has no axis {axis}")
        problem, grouping, codes, count = by_groups(X, y, groups, num_groups, **options)
        summing = Summing(problem.model, grouping.groups)
    open_ended = groups is not None and num_groups is None
    shared = Options(problem.model._replace(axis=-1), weights is not None, open_ended)
    labels = labels_of(problem)._replace(encoder=shared)
    found = execute(
        problem, _summed, summing, Sums, labels, plan=plans.sums, groups=(codes, summing.groups)
    )
    return found if groups is None or count else without_groups(found)
