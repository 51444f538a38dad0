"""The result of a hypothesis test."""

import math

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._results.base import Reading, Result
from manyfit._results.text import describe
from manyfit._stats.hypothesis import Test, log_pvalue
from manyfit._stats.inference import exp_of
from manyfit._tree import Array


def _field(backend: Backend, test: Test, name: str) -> Array:
    return la.copy(getattr(test, name))


def _tail(backend: Backend, test: Test, distribution: str, log: bool) -> Array:
    logs = log_pvalue(backend, distribution, test)
    return logs if log else exp_of(backend, logs)


class TestResult(Result):
    """A t, F or chi-square test for each fit. All attributes have the batch shape."""

    __slots__ = ()
    __test__ = False  # not a class for pytest to collect

    @property
    def _anchor(self) -> Array:
        return self._tree.statistic

    def _stored(self, name: str) -> Array:
        return None if getattr(self._tree, name) is None else self._read(Reading(_field, (name,)))

    @property
    def statistic(self) -> Array:
        """The value of t, F or chi-square."""
        return self._stored("statistic")

    @property
    def pvalue(self) -> Array:
        """The p-value, which is two-sided for a t test."""
        return self._read(Reading(_tail, (self._labels.method, False)))

    @property
    def log_pvalue(self) -> Array:
        """The natural logarithm of `pvalue`, which is finite where that underflows."""
        return self._read(Reading(_tail, (self._labels.method, True)))

    @property
    def df_num(self) -> Array:
        """The number of restrictions."""
        return self._stored("df_num")

    @property
    def df_den(self) -> Array:
        """The denominator's degrees of freedom, which are infinite for a chi-square test."""
        if self._tree.df_den is None:
            return la.export(self._backend.xp.full_like(self._anchor, math.inf))
        return self._stored("df_den")

    @property
    def estimate(self) -> Array:
        """`L @ params` for a t test, else None."""
        return self._stored("estimate")

    @property
    def stderr(self) -> Array:
        """The standard error of `estimate` for a t test, else None."""
        return self._stored("stderr")

    def __repr__(self) -> str:
        return describe(
            self, f"{self._labels.method} test", "statistic", "df_num", "df_den", "pvalue"
        )
