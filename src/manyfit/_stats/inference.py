"""Every statistic of a fit, from its solution. docs/statistics.md has the formulas.

Values are kept finite throughout, and NaN goes in last, so that no derivative meets one.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._linalg.triangular import invert_triangle
from manyfit._stats.goodness import Goodness
from manyfit._stats.hypothesis import Test, log_pvalue, robust_wald
from manyfit._stats.student import t_critical, t_log_tail
from manyfit._status import (
    CONSTANT_Y,
    DEGENERATE_COV,
    NOT_CONVERGED,
    PUBLIC,
    RANK_DEFICIENT,
    TOO_FEW_ROWS,
    VOID,
)
from manyfit._tree import Array, tree_map

# A two-way variance below this many eps of its positive terms is rounding noise.
MOST_CANCELLED = 1024


class Statistics(Goodness):
    """With the statistics of the coefficients, and the tests."""

    def status(self) -> Array:
        stored, absorbed = self.response.status, self.solution.absorbed
        deficient = ~la.all(~(self.solution.constant or self.solution.design).aliased)
        if absorbed is not None:
            deficient = deficient | absorbed.deficient
        derived = la.flag(deficient, RANK_DEFICIENT) | la.flag(
            self._df_inference <= 0, TOO_FEW_ROWS
        )
        status = self.xp.where(self.flagged(), stored & VOID, stored & PUBLIC | derived)
        if self.root is not None:
            lost = self._degenerate[0] & ~self._aliased
            lost = ~la.all(~lost) & ~functools.reduce(self.xp.logical_or, self.no_inference())
            status = la.marked(status, lost, DEGENERATE_COV)
        if absorbed is not None and absorbed.failed is not None:
            status = self.xp.where(absorbed.failed, NOT_CONVERGED, status)
        return la.cast(status, self.xp.int32)

    def ok(self) -> Array:
        return self.status() == 0

    # Coefficients

    def params(self) -> Array:
        values = self._per_term(self._params, self.flagged())
        return la.copy(values) if values is self.coefficients else values

    def intercept(self) -> Array:
        if self.first:
            return self.unless(la.copy(self.coefficients[..., 0]), self.flagged())
        return self.unless(self.xp.zeros_like(self.response.unexplained), self.flagged())

    def _under_roots(self, square: Callable[[Array], Array], rows: Array) -> tuple[Array, Array]:
        """`square` of the rows times the sandwich's factors: in all, and before subtracting."""
        added = square(rows if self.root is None else la.matmul(rows, self.root.mT))
        return added if self.minus is None else added - square(
            la.matmul(rows, self.minus.mT)
        ), added

    def _squared_spread(self, rows: Array) -> Array:
        squares = self._under_roots(_squares, rows)[0]
        return squares if self.minus is None else self.xp.maximum(squares, 0.0)

    def is_degenerate(self, rows: Array) -> tuple[Array, ...]:
        """Whether the robust variance of each of `rows` @ effects is noise. No mask if classic."""
        if self.solution.sandwich is None:
            return ()
        noise, (squares, added) = (
            self.solution.sandwich.noise[..., None],
            self._under_roots(_squares, rows),
        )
        least = _squares(rows) * noise * noise
        if self.minus is not None:
            least = least + added * la.precision(self.xp, self.dtype).eps * MOST_CANCELLED
        return (squares < least,)

    @property
    def _sigma(self) -> Array:
        """What `_squared_spread` leaves out, so that fits with one design can share it."""
        return self.sigma[..., None] if self.root is None else 1.0

    def spread(self, rows: Array) -> Array:
        """The standard deviations, over the response's unit, of `rows` (..., m, k) @ effects."""
        return la.sqrt(self._squared_spread(rows)) * self._sigma

    def covariance(self, rows: Array) -> Array:
        products = self._under_roots(lambda rows: la.matmul(rows, rows.mT), rows)[0]
        return products * self.variance[..., None, None] if self.root is None else products

    def _scaled_rows(self, unit: Array = None) -> tuple[Array, Array | None, Array]:
        """Rows that give `params` from the effects, scaled so that they are safe to square.

        Returns the basis's rows, the row that replaces the first if there is an intercept, and
        what to multiply the results by.
        """
        backend, design = self.backend, self.design
        unit = self.response.unit[..., None] if unit is None else unit
        rows, origin = design.live_basis(), design.origin
        scale = backend.stop_gradient(la.diagonal(design.basis))
        if not la.is_moderate(scale, la.precision(self.xp, self.dtype).smallest ** 0.25):
            scale = la.only(scale != 0, scale, 1)
            rows, unit = rows * (1 / scale)[..., None], unit * scale
            origin = None if origin is None else origin * (scale[..., 1:] / scale[..., :1])
        if origin is None:
            return rows, None, unit
        return rows, rows[..., :1, :] - la.matvec(rows[..., 1:, :].mT, origin)[..., None, :], unit

    @functools.cached_property
    def _stderr(self) -> Array:
        rows, first, scale = self._scaled_rows()
        if self.solution.constant is not None:
            (rows, scale), first = self._term_rows(), None
        squares = self._squared_spread(rows)
        if first is not None:
            squares = la.with_first(squares, self._squared_spread(first)[..., 0])
        return la.sqrt(squares) * (scale * self._sigma)

    def _term_rows(self) -> tuple[Array, Array]:
        rows, first, scale = self._scaled_rows()
        if first is not None and (constant := self.solution.constant) is not None:
            # The response's unit stays out of the rows, which fits may share.
            sizes = self._scaled_rows(1.0)[2] + 0 * rows[..., 0]
            shares = constant.weights * (sizes[..., :1] / sizes[..., 1:])
            return rows[..., 1:, :] + shares[..., None] * first, sizes[
                ..., 1:
            ] * self.response.unit[..., None]
        return rows if first is None else self.xp.concat([first, rows[..., 1:, :]], axis=-2), scale

    @functools.cached_property
    def _degenerate(self) -> tuple[Array, ...]:
        return () if self.root is None else self.is_degenerate(self._term_rows()[0])

    def _inferred(self, values: Array, bits: int = 0) -> Array:
        values = self._per_term(values, *self.no_inference(bits))
        return values if self.root is None else self.unless(values, *self._degenerate)

    def stderr(self) -> Array:
        return self._inferred(self._stderr)

    def cov(self) -> Array:
        rows, scale = self._term_rows()
        aliased = functools.reduce(self.xp.logical_or, self._degenerate, self._aliased)
        values = self.covariance(rows)
        values = (values + values.mT) / 2 * (scale[..., None] * scale[..., None, :])
        gaps = (gap[..., None, None] for gap in self.no_inference())
        return self.unless(values, aliased[..., None], aliased[..., None, :], *gaps)

    def tvalue(self) -> Array:
        return self._inferred(la.divide(self._params, self._stderr), CONSTANT_Y)

    def log_pvalue(self) -> Array:
        return self._log_pvalue

    @functools.cached_property
    def _log_pvalue(self) -> Array:
        t, df = self.tvalue(), self._tail_df
        # Without needless axes, the many steps of a single tail are on scalars.
        if t.shape[-1] == 1:
            return t_log_tail(self.backend, t[..., 0], df)[..., None]
        return t_log_tail(self.backend, t, df[..., None] if df.ndim else df)

    def pvalue(self) -> Array:
        return exp_of(self.backend, self.log_pvalue())

    def critical(self, tail: Array) -> Array:
        return t_critical(self.backend, tail, self._tail_df)

    def conf_int(self, tail: Array) -> Array:
        half = self.critical(tail)[..., None] * self._stderr
        ends = (self._params - half, self._params + half)
        return self.xp.stack([self._inferred(end) for end in ends], axis=-1)

    def vif(self) -> Array:
        backend, xp, first = self.backend, self.xp, self.first
        rows = self._scaled_rows()[0][..., first:, first:]
        if not rows.shape[-1]:
            return self.coefficients[..., :0]
        rows = xp.where((rows == 0) & la.eye(backend, rows.shape[-1], xp.bool), 1.0, rows)
        columns = invert_triangle(backend, rows).mT
        values = la.dot(rows, rows) * la.dot(columns, columns)
        return self.unless(values, self.design.aliased[..., first:], self.flagged()[..., None])

    # Tests

    def test_result(self, statistic: Array, df_num: Array, *gaps: Array, **more: Any) -> Test:
        statistic = self.unless(statistic, *self.no_inference(CONSTANT_Y), *gaps)
        return Test(statistic, df_num, self.df_inference(), **more)

    def _overall(self) -> Test:
        backend, first, df = self.backend, self.first, self.df_model
        sandwich = self.solution.sandwich
        if sandwich is None or sandwich.root.shape[-1] == first:
            statistic = la.divide(self._explained / self.positive(df), self.variance)
            return self.test_result(statistic, df, df == 0)
        # All slopes are 0 just when all their effects are.
        effects, unused = self.response.effects[..., first:], self.design.aliased[..., first:]
        spreads = tree_map(lambda root: root[..., first:].mT, (sandwich.root, sandwich.minus))
        statistic, singular = robust_wald(backend, effects, *spreads, sandwich.noise, unused)
        df = df if self.solution.absorbed is None else la.count(~unused)
        return self.test_result(statistic / self.positive(df), df, df == 0, singular)

    def f(self) -> Array:
        return self._overall().statistic

    def f_pvalue(self) -> Array:
        one_slope = self.solution.absorbed is None and self.coefficients.shape[-1] == self.first + 1
        if one_slope and self.solution.constant is None:
            return Statistics(self.backend, self.solution, last=True).pvalue()[..., 0]
        return exp_of(self.backend, log_pvalue(self.backend, "F", self._overall()))

    def chi2_pvalue(self) -> Array:
        rss = self.unless(self.rss(), self._df_resid <= 0)
        return exp_of(
            self.backend, log_pvalue(self.backend, "chi-square", Test(rss, self._df_resid, None))
        )


def _squares(rows: Array) -> Array:
    return la.dot(rows, rows)


def exp_of(backend: Backend, logs: Array) -> Array:
    """`exp`, with derivative 0 at NaN."""
    gap = backend.xp.isnan(logs)
    if not backend.may_hold(gap):
        return backend.xp.exp(logs)
    return backend.xp.where(gap, math.nan, backend.xp.exp(backend.xp.where(gap, 0.0, logs)))
