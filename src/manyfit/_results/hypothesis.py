"""The result of a hypothesis test."""

import math

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._inputs.options import tail_of
from manyfit._results.base import Reading, Result, with_ndim
from manyfit._results.text import describe
from manyfit._stats.hypothesis import Test, log_pvalue, tail_df
from manyfit._stats.inference import exp_of
from manyfit._stats.student import t_critical
from manyfit._tree import Array


def _field(backend: Backend, test: Test, name: str) -> Array:
    return la.copy(getattr(test, name))


def _tail(backend: Backend, test: Test, distribution: str, alternative: str, log: bool) -> Array:
    xp, logs = backend.xp, log_pvalue(backend, distribution, test)
    if alternative != "two-sided":
        beyond = test.statistic > 0 if alternative == "greater" else test.statistic < 0
        logs = xp.where(
            beyond | xp.isnan(logs),
            logs - math.log(2),
            xp.log1p(-xp.exp(xp.where(xp.isnan(logs), 0.0, logs)) / 2),
        )
    return logs if log else exp_of(backend, logs)


def _interval(backend: Backend, test: Test, tail: Array, alternative: str) -> Array:
    xp, sign = backend.xp, 1.0
    if alternative != "two-sided":
        tail, sign = (
            2 * xp.minimum(tail, 1 - tail),
            xp.where(tail < 0.5, xp.ones_like(tail), xp.where(tail > 0.5, -1.0, 0 * tail)),
        )
        tail = xp.where(tail < 1, tail, 0.5)
    half = (
        sign
        * t_critical(backend, tail, tail_df(backend, test.df_den, tail.dtype))
        * la.finite(test.stderr)
    )
    endless, gap = xp.full_like(half, math.inf), xp.isnan(test.stderr)
    lower = -endless if alternative == "less" else test.estimate - half
    upper = endless if alternative == "greater" else test.estimate + half
    return xp.stack([xp.where(gap, math.nan, end) for end in (lower, upper)], axis=-1)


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
        """The p-value. That of a t test is two-sided, unless `alternative` was given."""
        return self._read(Reading(_tail, (self._labels.method, self._labels.alternative, False)))

    @property
    def log_pvalue(self) -> Array:
        """The natural logarithm of `pvalue`, which is finite where that underflows."""
        return self._read(Reading(_tail, (self._labels.method, self._labels.alternative, True)))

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

    def conf_int(self, level: float = 0.95) -> Array:
        """(2,) For a t test, a confidence interval for `estimate`, with as many sides."""
        if self._tree.stderr is None:
            raise ValueError(
                f"conf_int needs a t test, not an {self._labels.method} test: pass joint=False"
            )
        tail = with_ndim(
            la.asarray(self._backend, tail_of(level), self._anchor.dtype), 0, len(self.shape)
        )
        return self._read(Reading(_interval, (self._labels.alternative,)), tail)

    def __repr__(self) -> str:
        return describe(
            self, f"{self._labels.method} test", "statistic", "df_num", "df_den", "pvalue"
        )
