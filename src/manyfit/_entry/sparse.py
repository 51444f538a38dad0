"""A call whose responses are a SciPy sparse array."""

from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit._backends import Backend
from manyfit._data import Data, Operand
from manyfit._inputs.problem import Problem
from manyfit._models.given import with_constant
from manyfit._models.partial import fit_partial, last_column_only
from manyfit._models.robust import fit_dense
from manyfit._models.sparse import dense_blocks, solve_sparse


def run_sparse(problem: Problem, function: Callable[..., Any], options: Any, *more: Any) -> Any:
    """As `problem.run`. Only the classic fit works on the stored values themselves."""
    given, first = problem.data.y.values, len(problem.data.x)  # type: ignore[union-attr]
    y = (given if problem.model.axis == -1 else given.T).tocsr()
    if any(batch not in ((), (1,)) for i, batch in enumerate(problem.batches) if i != first) or any(
        a.ndim for a in more
    ):
        raise ValueError(
            "a sparse y takes one design and one set of weights: call y.toarray() for more"
        )
    # The other arguments are arranged beside a single dense response.
    blank = np.zeros((1, problem.n) if problem.model.axis == -1 else (problem.n, 1), np.int8)

    def run(backend: Backend, _: None, data: Data, codes: Any) -> Any:
        model, places = problem.model, np.arange(y.shape[0])
        classic = function in (fit_dense, fit_partial) and problem.covariance is None
        if not (classic and len(places) > 1) or (model.omit and np.isnan(y.data).any()):
            return dense_blocks(
                backend, lambda own: function(backend, options, own, codes, *more), data, y, places
            )
        solution = solve_sparse(backend, model._replace(axis=-1), data, y)
        solution = with_constant(backend, solution) if model.given else solution
        return last_column_only(backend, solution) if function is fit_partial else solution

    return problem._replace(data=problem.data._replace(y=Operand(blank))).run(run, None)
