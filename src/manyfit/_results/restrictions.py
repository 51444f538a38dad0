"""The arguments of `Fit.test`."""

from typing import Any

import numpy as np

from manyfit._data import Operand
from manyfit._inputs.arguments import argument, complete
from manyfit._inputs.arrays import Argument
from manyfit._inputs.labels import check_pairs
from manyfit._results.base import Labels, check_keys, labels_along


def _by_name(matrix: Argument, labels: Any, names: tuple[str, ...]) -> Argument:
    labels = list(map(str, labels))
    if unclear := [name for name in labels if not names.count(name) == labels.count(name) == 1]:
        raise ValueError(f"the labels {unclear} of L must each name one of {names}, and occur once")
    values = np.zeros((*matrix.shape[:-1], len(names)))
    values[..., list(map(names.index, labels))] = matrix.values
    return matrix._replace(operand=Operand(values))


def restrictions(L: Any, value: Any, fit: Labels) -> tuple[Argument, Argument]:
    """`L` with a column for each parameter, and `value`."""
    names, k = fit.names, len(fit.names)
    if isinstance(L, str | dict) or (isinstance(L, list) and L and isinstance(L[0], str)):
        raise TypeError(
            f"L must hold numbers: one for each of {names}, or a pandas Series labelled with some "
            "of them. For a = b, that is pd.Series({'a': 1, 'b': -1})"
        )
    matrix, target = complete(argument("L", L)), complete(argument("value", value))
    if (labels := labels_along(matrix)) is not None:
        matrix = _by_name(matrix, labels, names)
    if len(matrix.shape) not in (1, 2) or matrix.shape[-1] != k or 0 in matrix.shape:
        raise ValueError(
            f"L {matrix.shape} must be ({k},) or (q, {k}), with one column for each of {names}"
        )
    if len(matrix.shape) == 1:
        check_keys(target, fit)
        return matrix, target
    if matrix.axes:
        rows = Argument("L", Operand(matrix.values[:, 0]), axes=matrix.axes[:1])
        check_pairs([(rows, None), (target, None)])
    if isinstance(matrix.values, np.ndarray) and np.isfinite(matrix.values).all():
        even = matrix.values * 1.0
        for axis in (0, 1):
            even = even / np.abs(even).max(axis, keepdims=True).clip(1e-30)
        if np.linalg.matrix_rank(even) < len(even):
            raise ValueError("the rows of L depend on each other: drop the redundant restrictions")
    return matrix, target
