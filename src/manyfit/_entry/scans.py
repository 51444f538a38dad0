"""What `top_pairs` and `permutation_test` share: their arguments, and a bar for their blocks."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from manyfit._data import Model, Operand
from manyfit._extras import require
from manyfit._inputs.arguments import argument
from manyfit._inputs.arrays import Argument
from manyfit._inputs.options import boolean
from manyfit._inputs.problem import Problem, prepare
from manyfit._tree import tree_map


def with_bar(items: Sequence[Any], progress: Any, unit: str) -> Iterable[Any]:
    return (
        require("tqdm.auto", "progress").tqdm(items, unit=unit)
        if boolean("progress", progress)
        else items
    )


def scan_problem(call: str, x: Argument, y: Argument, covariates: Any, nan_policy: str) -> Problem:
    """Its predictors are the covariates, which may be none, and then x."""
    given = (
        np.empty((y.shape[-1] if y.shape else 0, 0), np.int8) if covariates is None else covariates
    )
    design = argument("covariates", given)
    if len(design.shape) > 2:
        raise ValueError(f"covariates {design.shape} must be (n,) or (n, c)")
    return prepare(
        [design], x, y, intercept=True, nan_policy=nan_policy, call=call + "({}{})", sparse=True
    )


def adjusting(model: Model) -> Model:
    """For the fit of one series on the covariates."""
    return model._replace(exact=model.exact[:-1], omit=False)


def as_columns(covariates: Operand) -> Operand:
    """(1, n, c)"""
    return tree_map(lambda a: a[None, :, None] if a.ndim == 1 else a[None, ...], covariates)
