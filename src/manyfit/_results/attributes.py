"""Attributes that are computed from a solution whenever they are read."""

from typing import Any

from manyfit._backends import Backend
from manyfit._results.base import Reading
from manyfit._solver.solution import Solution
from manyfit._stats.inference import Statistics
from manyfit._tree import Array


def statistic(be: Backend, solution: Solution, *rest: Any) -> Array:
    """`rest` is the statistic's arguments, its name, and whether it is the last column's."""
    *arguments, name, last = rest
    values = getattr(Statistics(be, solution, last), name)(*arguments)
    return values[..., 0] if last else values


def with_statistics(be: Backend, solution: Solution, *rest: Any) -> Any:
    """`rest` is a function's further arguments, and then the function."""
    return rest[-1](Statistics(be, solution), *rest[:-1])


def working_size(solution: Solution, name: str, last: bool) -> int:
    k = 1 if last else solution.response.params.shape[-1]
    if "pvalue" in name:
        return k * (k + 6)
    return 2 * k * k + 2 if name in ("stderr", "tvalue", "conf_int", "cov", "vif", "f") else k + 3


def attribute(name: str, doc: str, *, last: bool = False, whole: bool = False) -> Any:
    """A property for a method of `Statistics`. `whole` marks one that needs all coefficients."""

    def get(self: Any) -> Array:
        if whole:
            self._require_all(name)
        return self._read(Reading(statistic, (name, last), working_size(self._tree, name, last)))

    return property(get, doc=doc)
