"""Attributes that are computed from a solution whenever they are read."""

import functools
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


@functools.lru_cache(maxsize=1024)
def reading_of(name: str, last: bool, k: int) -> Reading:
    k = 1 if last else k
    size = 2 * k * k + 2 if name in ("stderr", "tvalue", "conf_int", "cov", "vif", "f") else k + 3
    return Reading(statistic, (name, last), k * (k + 6) if "pvalue" in name else size)


def attribute(name: str, doc: str, *, last: bool = False, whole: bool = False) -> Any:
    """A property for a method of `Statistics`. `whole` marks one that needs all coefficients."""

    def get(self: Any) -> Array:
        if whole:
            self._require_all(name)
        return self._read(reading_of(name, last, self._tree.response.params.shape[-1]))

    return property(get, doc=doc)
