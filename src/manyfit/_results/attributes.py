"""Attributes that are computed from a solution whenever they are read."""

import functools
from collections.abc import Sequence
from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._lstsq.solution import Solution
from manyfit._results.base import Reading
from manyfit._stats.inference import Statistics
from manyfit._tree import Array

_READ_FROM_MATRICES = ("stderr", "tvalue", "conf_int", "cov", "vif", "f")


def statistic(backend: Backend, solution: Solution, *rest: Any) -> Array:
    """`rest` is the statistic's arguments, its name, and whether it is the last column's."""
    *arguments, name, last = rest
    values = getattr(Statistics(backend, solution, last), name)(*arguments)
    return values[..., 0] if last else values


def with_statistics(backend: Backend, solution: Solution, *rest: Any) -> Any:
    """`rest` is a function's further arguments, and then the function."""
    return rest[-1](Statistics(backend, solution), *rest[:-1])


@functools.lru_cache(maxsize=1024)
def reading_of(name: str, last: bool, k: int, shared: bool = False) -> Reading:
    """`shared` says that the k x k matrices are not each fit's own."""
    k, squares = 1 if last else k, ("cov",) if shared else _READ_FROM_MATRICES
    size = k * k + 2 if name in squares else k + 3
    return Reading(statistic, (name, last), k * (k + 6) if "pvalue" in name else size)


class _Attribute(property):
    statistic: str
    last: bool
    whole: bool


def attribute(name: str, doc: str, *, last: bool = False, whole: bool = False) -> Any:
    """A property for a method of `Statistics`. `whole` marks one that needs all coefficients."""

    def get(self: Any) -> Array:
        if whole:
            self._require_all(name)
        design, response, _, sandwich, *_ = self._tree
        shared = sandwich is None and design.aliased.shape != response.params.shape
        return self._read(reading_of(name, last, response.params.shape[-1], shared))

    get.__doc__ = doc
    made = _Attribute(get)
    made.statistic, made.last, made.whole = name, last, whole
    return made


def _statistics(
    backend: Backend, solution: Solution, *wanted: tuple[str, bool]
) -> tuple[Array, ...]:
    shared = Statistics(backend, solution)
    found = ((getattr(shared, name)(), last) for name, last in wanted)
    return tuple(la.copy(values[..., -1]) if last else values for values, last in found)


def read_together(fit: Any, names: Sequence[str]) -> dict[str, Array]:
    """Those of the attributes that a fit can give, in one reading that shares their work."""
    every = {name: getattr(type(fit), name) for name in names}
    known = {name: a for name, a in every.items() if not a.whole or fit._can_give(a.statistic)}
    wanted = tuple((a.statistic, a.last) for a in known.values())
    reading = Reading(_statistics, wanted, reading_of("pvalue", False, fit._k).size)
    return dict(zip(known, fit._read(reading), strict=True))
