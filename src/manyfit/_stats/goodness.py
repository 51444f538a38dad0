"""The statistics of a fit as a whole. Values are kept finite, and NaN goes in last."""

import functools
import math

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._lstsq.solution import Solution
from manyfit._stats.hypothesis import tail_df
from manyfit._stats.student import normal_critical
from manyfit._status import (
    CONSTANT_Y,
    FULL_LEVERAGE,
    VOID,
)
from manyfit._tree import Array, tree_map


class Goodness:
    """One reading of a solution. With `last`, per-term statistics are those of the last column."""

    def __init__(self, backend: Backend, solution: Solution, last: bool = False) -> None:
        self.backend, self.xp, self.solution = backend, backend.xp, solution
        design, response, _, sandwich, *_ = solution
        self.response, self.dtype = response, response.unit.dtype
        self.first = int(solution.intercept)
        self.design, self.coefficients = design, response.params
        self.root: Array = None if sandwich is None else sandwich.root
        self.minus: Array = None if sandwich is None else sandwich.minus
        #: Whether the errors' variances are given, and not estimated from RSS.
        self.known = solution.counts.absolute is not None
        self._discounted = solution.effective is not None and solution.effective.total is not None
        if last:
            # The basis is triangular, so its last row involves no other column.
            self.design = type(design)(None, design.basis[..., -1:, -1:], design.aliased[..., -1:])
            self.coefficients = response.params[..., -1:]
            self.root, self.minus = tree_map(lambda root: root[..., -1:], (self.root, self.minus))

    # Where there is an answer

    def unless(self, values: Array, *gaps: Array) -> Array:
        """`values`, with NaN under any of `gaps`."""
        present = [gap for gap in gaps if self.backend.may_hold(gap)]
        if not present:
            return values
        return self.xp.where(functools.reduce(self.xp.logical_or, present), math.nan, values)

    def flagged(self, bits: int = 0) -> Array:
        return self.response.status & (VOID | bits) != 0

    def no_inference(self, bits: int = 0) -> tuple[Array, Array]:
        estimated = not self.known and self.solution.prior is None
        return self.flagged(FULL_LEVERAGE | bits if estimated else 0), self._df_inference <= 0

    def _per_term(self, values: Array, *gaps: Array) -> Array:
        present = [gap[..., None] for gap in gaps if self.backend.may_hold(gap)]
        return self.unless(values, self._aliased, *present)

    @property
    def _aliased(self) -> Array:
        constant = self.solution.constant
        return self.design.aliased if constant is None else constant.aliased

    @functools.cached_property
    def _params(self) -> Array:
        constant, own = self.solution.constant, self.coefficients
        return own if constant is None else own[..., 1:] + own[..., :1] * constant.weights

    # Counts

    @functools.cached_property
    def _rank(self) -> Array:
        aliased, absorbed = self.solution.design.aliased, self.solution.absorbed
        if self.backend.may_hold(aliased):
            rank = la.count(~aliased)
        else:
            shared = (1,) * (aliased.ndim - 1)
            rank = la.full(self.backend, shared, aliased.shape[-1], self.backend.default_int)
        return rank if absorbed is None else rank + absorbed.rank

    @functools.cached_property
    def df_model(self) -> Array:
        absorbed = self.solution.absorbed
        return self._rank - (self.first if absorbed is None else absorbed.rank - absorbed.slopes)

    @functools.cached_property
    def _spare_rows(self) -> Array:
        return self.solution.counts.nobs - self._rank

    @property
    def _df_resid(self) -> Array:
        return self._df_inference if self._discounted else self._spare_rows

    @functools.cached_property
    def _df_inference(self) -> Array:
        sandwich, effective = self.solution.sandwich, self.solution.effective
        if self.known:
            return self.xp.full_like(self._spare_rows, math.inf, dtype=self.dtype)
        if (prior := self.solution.prior) is not None:
            return self.xp.minimum(la.cast(self._spare_rows, self.dtype) + prior.df, prior.pooled)
        if effective is not None:
            df = effective.nobs - la.cast(self._rank, self.dtype)
            return self.xp.where(df >= 1, df, 0.0)
        if sandwich is None or sandwich.clusters is None:
            return self._df_resid
        return self.xp.where(self._df_resid > 0, sandwich.clusters - 1, 0)

    def positive(self, count: Array) -> Array:
        """A count as a float that can be divided by."""
        return la.cast(self.xp.maximum(count, 1), self.dtype)

    @property
    def _tail_df(self) -> Array:
        return tail_df(self.backend, self._df_inference, self.dtype)

    def _answered_count(self, count: Array) -> Array:
        return self.xp.where(self.flagged(), 0, count)

    def nobs(self) -> Array:
        return la.copy(self.solution.counts.nobs)

    def rank(self) -> Array:
        return self._answered_count(self._rank)

    def df_resid(self) -> Array:
        return self._answered_count(self._df_resid)

    def df_inference(self) -> Array:
        return self._answered_count(self._df_inference)

    def aliased(self) -> Array:
        return self._aliased & ~self.flagged()[..., None]

    # Sums of squares, in the square of the response's unit

    @functools.cached_property
    def unexplained(self) -> Array:
        saturated, values = self._spare_rows <= 0, self.response.unexplained
        return self.xp.where(saturated, 0.0, values) if self.backend.may_hold(saturated) else values

    @functools.cached_property
    def _explained(self) -> Array:
        effects, absorbed = self.response.effects[..., self.first :], self.solution.absorbed
        own = la.dot(effects, effects)
        return own if absorbed is None else own + (absorbed.explained / self.response.unit) ** 2

    @functools.cached_property
    def _residual_variance(self) -> Array:
        variance, effective = (
            self.response.unexplained / self.positive(self._df_resid),
            self.solution.effective,
        )
        return variance * (effective.nobs / effective.total) if self._discounted else variance  # type: ignore[union-attr]

    @functools.cached_property
    def variance(self) -> Array:
        """Of each of the effects, unless there is a sandwich."""
        if self.known:
            return self.sigma * self.sigma
        if (prior := self.solution.prior) is not None:
            df, finite = la.cast(self._spare_rows, self.dtype), self.xp.isfinite(prior.df)
            own = self.xp.where(finite, 1 / self.xp.maximum(df + la.finite(prior.df), 1e-9), 0.0)
            return (
                self.unexplained * own
                + (1 - df * own) * (prior.deviation / self.response.unit) ** 2
            )
        if self.solution.effective is None or self._discounted:
            return self._residual_variance
        return self.response.unexplained / self.positive(self._df_inference)

    @property
    def sigma(self) -> Array:
        return 1 / self.response.unit if self.known else la.sqrt(self.variance)

    def _in_units(self, squares: Array) -> Array:
        squares = squares * self.solution.effective.latest if self._discounted else squares  # type: ignore[union-attr]
        return self.unless(squares * self.response.unit * self.response.unit, self.flagged())

    def _share(self, part: Array, rest: Array) -> Array:
        total = part + rest
        return part / la.only(total > 0, total, 1)

    def rss(self) -> Array:
        return self._in_units(self.unexplained)

    @property
    def total(self) -> Array:
        return self.unexplained + self._explained

    def tss(self) -> Array:
        return self._in_units(self.total)

    def anova_ss(self) -> Array:
        effects = self.response.effects * self.response.unit[..., None]
        latest = self.solution.effective.latest[..., None] if self._discounted else 1  # type: ignore[union-attr,index]
        gaps = (self.design.aliased, self.flagged()[..., None])
        return self.unless(effects * effects * latest, *gaps)[..., self.first :]

    def rse(self) -> Array:
        values = la.sqrt(self._residual_variance) * self.response.unit
        return self.unless(values, self.flagged(), self._df_resid <= 0)

    def r2(self) -> Array:
        return self.unless(self._share(self._explained, self.unexplained), self.flagged(CONSTANT_Y))

    def r2_within(self) -> Array:
        own = la.dot(self.response.effects, self.response.effects)
        share = self._share(own, self.unexplained)
        return self.unless(share, self.flagged(CONSTANT_Y), own + self.unexplained == 0)

    def r2_adj(self) -> Array:
        ratio = self.positive(
            self._df_resid + la.cast(self.df_model, self._df_resid.dtype)
        ) / self.positive(self._df_resid)
        values = 1 - self._share(self.unexplained, self._explained) * ratio
        return self.unless(values, self.flagged(CONSTANT_Y), self._df_resid <= 0)

    def _correlation(self) -> tuple[Array, tuple[Array, ...]]:
        xp, effect = self.xp, self.response.effects[..., -1]
        total = effect * effect + self.unexplained
        r = effect / xp.sqrt(la.only(total > 0, total, 1))
        r = xp.where(r > 1, 1.0, xp.where(r < -1, -1.0, r))
        return r, (self.flagged(CONSTANT_Y), self.design.aliased[..., -1], total == 0)

    def r(self) -> Array:
        r, gaps = self._correlation()
        return self.unless(r, *gaps)

    def r_conf_int(self, tail: Array) -> Array:
        xp, (r, gaps) = self.xp, self._correlation()
        # Fisher's z, by the addition formula for tanh, which is finite at r = ±1.
        half = xp.tanh(
            normal_critical(self.backend, tail) / xp.sqrt(self.positive(self._df_resid - 1))
        )
        half = xp.where(self._df_resid > 1, half, 0.0)
        ends = [
            xp.where(self._df_resid > 1, (r + s * half) / (1 + s * half * r), s)
            for s in (-1.0, 1.0)
        ]
        return xp.stack([self.unless(end, *gaps, self._df_resid <= 0) for end in ends], axis=-1)

    @functools.cached_property
    def _deviance(self) -> Array:
        nobs, log_weights, *_ = self.solution.counts
        n = self.positive(nobs)
        log_variance = la.log(self.unexplained / n) + 2 * self.xp.log(self.response.unit)
        finite = self.xp.where(self.unexplained > 0, log_variance, 0.0)
        deviance = n * (finite + 1 + math.log(2 * math.pi))
        deviance = self.xp.where(self.unexplained > 0, deviance, -math.inf)
        if self.known:
            deviance = (
                n * math.log(2 * math.pi)
                + self.unexplained * self.response.unit * self.response.unit
            )
        if self._discounted:
            return self.xp.full_like(deviance, math.nan)
        return deviance if log_weights is None else deviance - log_weights

    @property
    def _estimated(self) -> Array:
        return la.cast(self._rank + int(not self.known), self.dtype)

    def loglik(self) -> Array:
        return self.unless(self._deviance / -2, self.flagged())

    def aic(self) -> Array:
        return self.unless(self._deviance + 2 * self._estimated, self.flagged())

    def bic(self) -> Array:
        cost = self.xp.log(self.positive(self.solution.counts.nobs)) * self._estimated
        return self.unless(self._deviance + cost, self.flagged())
