"""The arguments of `Fit.test`."""

from typing import Any

import numpy as np

from manyfit._data import Operand
from manyfit._inputs.arguments import argument, complete
from manyfit._inputs.arrays import Argument
from manyfit._inputs.labels import check_pairs, same_labels
from manyfit._results.base import Labels


def _labels_along(given: Argument) -> Any:
    """Those of the last axis. Numbers from 0 are what pandas puts in place of none."""
    labels = given.axes[-1].labels if given.axes else None
    return None if labels is None or same_labels(labels, range(len(labels))) else labels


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
    if (labels := _labels_along(matrix)) is not None:
        matrix = _by_name(matrix, labels, names)
    if len(matrix.shape) not in (1, 2) or matrix.shape[-1] != k or 0 in matrix.shape:
        raise ValueError(
            f"L {matrix.shape} must be ({k},) or (q, {k}), with one column for each of {names}"
        )
    if len(matrix.shape) == 1:
        labels = _labels_along(target)
        keys = None if fit.keys is None or labels is None else fit.keys.frame.rows()
        if keys and not same_labels(labels, [key[0] if len(key) == 1 else key for key in keys]):
            raise ValueError("the index of value differs from the fit's keys: reindex it by them")
        return matrix, target
    if matrix.axes:
        rows = Argument("L", Operand(matrix.values[:, 0]), axes=matrix.axes[:1])
        check_pairs([(rows, None), (target, None)])
    if isinstance(matrix.values, np.ndarray) and np.isfinite(matrix.values).all():
        rows = matrix.values * 1.0
        for axis in (0, 1):
            rows = rows / np.abs(rows).max(axis, keepdims=True).clip(1e-30)
        if np.linalg.matrix_rank(rows) < len(rows):  # type: ignore[arg-type]
            raise ValueError("the rows of L depend on each other: drop the redundant restrictions")
    return matrix, target
