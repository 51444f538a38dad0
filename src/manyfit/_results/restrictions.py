"""The arguments of `Fit.test`."""

import re
from typing import Any

import numpy as np

from manyfit._data import Operand
from manyfit._extras import require
from manyfit._inputs.arguments import argument, complete
from manyfit._inputs.arrays import Argument
from manyfit._inputs.labels import check_pairs
from manyfit._results.base import Labels, check_keys, labels_along
from manyfit._tree import Array


def _by_name(matrix: Argument, labels: Any, names: tuple[str, ...]) -> Argument:
    labels = list(map(str, labels))
    if unclear := [name for name in labels if not names.count(name) == labels.count(name) == 1]:
        raise ValueError(f"the labels {unclear} of L must each name one of {names}, and occur once")
    values = np.zeros((*matrix.shape[:-1], len(names)))
    values[..., list(map(names.index, labels))] = matrix.values
    return matrix._replace(operand=Operand(values))


def _from_text(text: str, names: tuple[str, ...]) -> tuple[Array, Array]:
    """The rows and values of restrictions such as "a = b, 2 * c = 1"."""
    formulaic = require("formulaic", "tables")

    class Spec(formulaic.ModelSpec):  # type: ignore[misc,name-defined]
        column_names = tuple(f"b{i}_" for i in range(len(names)))

    # A name may hold operators, as `a:b` and `I(x ** 2)` do, so the parser gets stand-ins.
    spelt = {
        form: f"b{i}_"
        for i, name in enumerate(names)
        for form in (f"`{name}`", name)
        if names.count(name) == 1
    }
    words = [
        form for form in sorted(spelt, key=len, reverse=True) if not re.fullmatch(r"[\d.]*", form)
    ]
    pattern = rf"(?<![\w.])({'|'.join(map(re.escape, words))})(?![\w.])"
    try:
        found = Spec(formula=[]).get_linear_constraints(
            re.sub(pattern, lambda m: spelt[m[1]], text)
        )
    except (formulaic.errors.FormulaicError, KeyError, RuntimeError, ValueError, SyntaxError):
        raise ValueError(
            f"{text!r} must be linear restrictions, with commas between, on {names}"
        ) from None
    matrix, values = (
        np.asarray(found.constraint_matrix, float),
        np.asarray(found.constraint_values, float),
    )
    return (matrix[0], values[0]) if len(matrix) == 1 else (matrix, values)


def restrictions(L: Any, value: Any, fit: Labels, joint: bool) -> tuple[Argument, Argument]:
    """`L` with a column for each parameter, and `value`."""
    names, k = fit.names, len(fit.names)
    if isinstance(L, str) or (isinstance(L, list | tuple) and L and isinstance(L[0], str)):
        L, stated = _from_text(L if isinstance(L, str) else ",".join(L), names)
        if np.any(stated) and not (np.isscalar(value) and value == 0):
            raise ValueError("the text of L states its values: drop value")
        value = stated if np.any(stated) else value
    elif isinstance(L, dict):
        weights = complete(argument("L", list(L.values())))
        L = _by_name(weights._replace(operand=Operand(weights.values.T)), list(L), names)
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
    if joint and isinstance(matrix.values, np.ndarray) and np.isfinite(matrix.values).all():
        even = matrix.values * 1.0
        for axis in (0, 1):
            even = even / np.abs(even).max(axis, keepdims=True).clip(1e-30)
        if np.linalg.matrix_rank(even) < len(even):
            raise ValueError("the rows of L depend on each other: drop the redundant restrictions")
    return matrix, target
