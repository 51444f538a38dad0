"""y less its fit."""

from typing import Any

from manyfit._backends import Backend, backend_of
from manyfit._dask import plans
from manyfit._data import Data
from manyfit._entry.execute import absorbing, execute
from manyfit._entry.layouts import by_groups
from manyfit._inputs.arguments import argument
from manyfit._inputs.problem import prepare
from manyfit._models.absorb import absorbed_residuals
from manyfit._models.residuals import dense_residuals, group_residuals
from manyfit._results.base import Labels, Result
from manyfit._tree import Array


class PerRow(Result):
    """Values (..., n), as a result, so that Dask can map the call that makes them."""

    __slots__ = ()

    @property
    def _anchor(self) -> Array:
        return backend_of(self._tree).xp.sum(self._tree[..., :0], axis=-1)

    @property
    def residuals(self) -> Array:
        return backend_of(self._tree).xp.moveaxis(self._tree, -1, self._labels.axis)


def _dense(backend: Backend, options: Any, data: Data, codes: Any) -> Array:
    own, n = options
    found = (
        dense_residuals(backend, own, data)
        if codes is None
        else absorbed_residuals(backend, own, data, codes)
    )
    return found[..., :n]


def _grouped(backend: Backend, options: Any, data: Data, _: None, codes: Array) -> Array:
    return group_residuals(backend, options[0], data, codes)[: options[1]]


def residuals(
    X: Any, y: Any, groups: Any, num_groups: int | None, axis: int, absorb: Any, **options: Any
) -> Array:
    if groups is not None:
        if absorb is not None or axis not in (0, -1):
            raise ValueError(
                "groups takes one long y and no absorb: give each group levels of its own"
            )
        problem, grouping, codes, _ = by_groups(X, y, groups, num_groups, **options)
        own, groups = (grouping, problem.n), (codes, grouping.groups)
        return execute(
            problem._replace(labelled=()),
            _grouped,
            own,
            PerRow,
            Labels(),
            plan=plans.residuals,
            groups=groups,
        ).residuals
    if num_groups is not None:
        raise ValueError("num_groups needs groups")
    problem = prepare(
        [argument("X", X)], None, y, axis=axis, absorb=absorb, call="residuals({}{})", **options
    )
    model, plan = (
        (absorbing(problem), None) if problem.factors else (problem.model, plans.residuals)
    )
    labels = Labels(axis=problem.model.axis)
    return execute(problem, _dense, (model, problem.n), PerRow, labels, plan=plan).residuals
