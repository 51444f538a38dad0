"""What least squares returns. Every array has all batch axes, of size 1 where fits share it.

With A = [1, X - origin], the columns of Z = A @ basis are orthonormal under the weights. Nothing
here is a square in the data's units, so nothing overflows before a statistic does. The response's
arrays do not depend on the design's origin, so a shared design can be replaced by a better one.
"""

from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import backend_of
from manyfit._data import Counts, Number
from manyfit._layouts.rows import Rows
from manyfit._linalg import doubled
from manyfit._status import VOID
from manyfit._tree import Array, tree_map


class Design(NamedTuple):
    #: (..., p); None without an intercept.
    origin: Array | None
    #: (..., k, k), upper triangular. An aliased column holds its dependence on earlier ones,
    #: scaled so that rounding noise in the training rows has a norm of at most 1.
    basis: Array
    #: (..., k)
    aliased: Array

    def live_basis(self) -> Array:
        backend = backend_of(self.basis)
        if not backend.may_hold(self.aliased):
            return self.basis
        return backend.xp.where(self.aliased[..., None, :], 0.0, self.basis)


class Response(NamedTuple):
    #: What was subtracted from y; None without an intercept.
    origin: Array | None
    #: The norm of y - origin, or 1 if that is 0. It is a constant to derivatives.
    unit: Array
    #: (..., k), 0 where aliased.
    params: Array
    #: (..., k), the coordinates of (y - origin) / unit in Z.
    effects: Array
    #: RSS / unit²
    unexplained: Array
    status: Array

    @property
    def answered(self) -> Array:
        return self.status & VOID == 0


class Sandwich(NamedTuple):
    #: (..., k, k): rootᵀ root is the robust covariance of `effects`.
    root: Array
    #: A standard deviation of `effects` up to this, in any direction, is rounding noise.
    noise: Array
    #: The number of clusters with rows; None for other covariances.
    clusters: Array | None
    #: Two-way clusters subtract minusᵀ minus.
    minus: Array | None = None


class Effective(NamedTuple):
    """For rows that count as fewer, because they are autocorrelated or discounted."""

    nobs: Array
    #: The sum of the discounts, taken as 1 on the last retained row. None for autocorrelation.
    total: Array | None = None
    #: What that row's discount really is.
    latest: Array | None = None


class Prior(NamedTuple):
    """What a batch says of each residual variance. All fits share these."""

    df: Array
    deviation: Array
    #: The residual degrees of freedom of the whole batch.
    pooled: Array


class Constant(NamedTuple):
    """For a design that spans a constant, each (..., p)."""

    #: X @ weights is 1.
    weights: Array
    #: In X alone.
    aliased: Array


class Absorbed(NamedTuple):
    """What remains of covariates, or fixed effects, whose coefficients are not reported."""

    #: The rank of the intercept and the covariates, and of the covariates beyond the intercept.
    rank: Array
    slopes: Array
    deficient: Array
    #: The square root of the sum of squares that the covariates explain.
    explained: Array
    #: The same for the intercept, with its sign.
    level: Array
    #: For fixed effects, beside which all of X is reported: whether the iteration failed.
    failed: Array | None = None


class Solution(NamedTuple):
    design: Design
    response: Response
    counts: Counts
    sandwich: Sandwich | None = None
    absorbed: Absorbed | None = None
    effective: Effective | None = None
    prior: Prior | None = None
    constant: Constant | None = None
    #: Whether there were weights, once `uniform` has filled in their logarithms.
    weighted: Array | None = None

    @property
    def intercept(self) -> bool:
        return self.design.origin is not None

    @property
    def k(self) -> int:
        """The number of parameters that users see."""
        return self.response.params.shape[-1] - (self.constant is not None)

    @property
    def has_covariates(self) -> bool:
        return self.absorbed is not None and self.absorbed.failed is None

    @property
    def ndim(self) -> int:
        return self.response.status.ndim

    def uniform(self) -> "Solution":
        """With the same arrays whether or not there were weights, as a loop's state needs."""
        if self.weighted is not None:
            return self
        (nobs, logs, _, absolute), aliased = self.counts, self.design.aliased
        xp = backend_of(aliased).xp
        zeros = xp.zeros_like(aliased[..., 0], dtype=self.response.unit.dtype)
        logs = zeros if logs is None else logs + zeros
        counts = Counts(nobs + la.cast(zeros, nobs.dtype), logs, None, absolute)
        weighted = xp.full_like(zeros, self.counts.log_weights is not None, dtype=xp.bool)
        return self._replace(counts=counts, weighted=weighted)

    def flagged(self, mask: Array, bit: int) -> "Solution":
        """The same, with a bit of the status set under `mask`."""
        status = la.marked(self.response.status, mask, bit)
        return self._replace(response=self.response._replace(status=status))


def unshift(origin: Array | None, shifted: Number, level: Array | None = None) -> Number:
    """Coefficients (..., k) of [1, X], from those of [1, X - origin] for y - level."""
    if origin is None:
        return shifted
    if isinstance(shifted, doubled.Doubled):
        intercept = -doubled.total(shifted[..., 1:] * origin) + level + shifted[..., 0]
        return tree_map(la.with_first, shifted, intercept)
    intercept = (0 if level is None else level) - la.dot(shifted[..., 1:], origin)
    return la.with_first(shifted, intercept + shifted[..., 0])


def shifted_params(design: Design, response: Response) -> Array:
    """The coefficients of [1, X - origin] for y - origin."""
    if design.origin is None:
        return response.params
    # The level at the origin follows from the effects, whose terms cancel if the design is
    # ill-conditioned, or from the intercept, whose terms cancel if the origin is far from 0.
    xp, intercept = backend_of(design.basis).xp, response.params[..., 0]
    effects = design.basis[..., 0, :] * response.effects * response.unit[..., None]
    slopes = design.origin * response.params[..., 1:]
    by_effects = la.sum(xp.abs(effects)) <= la.sum(xp.abs(slopes)) + xp.abs(intercept)
    level = xp.where(by_effects, la.sum(effects), (intercept - response.origin) + la.sum(slopes))
    return la.with_first(response.params, level)


def combinations(solution: Solution, unit: Array) -> Array:
    """Rows (..., k + 1, k + 1) that give Z, and then the residuals over `unit`, from [A, y]."""
    xp, (design, response) = backend_of(unit).xp, solution[:2]
    params = shifted_params(design, response)
    residual = xp.concat([-params, xp.ones_like(params[..., :1])], axis=-1)
    residual = la.only(response.answered[..., None], residual / unit[..., None])
    return la.stack([la.pad(design.live_basis(), 1, -2).mT, residual[..., None, :]])


def level_of(solution: Solution) -> Array:
    """The coordinate of y, as it was before the shift, along the intercept's column."""
    design, response = solution[:2]
    if solution.absorbed is not None:
        return solution.absorbed.level
    if response.origin is None:
        return response.unit * 0
    ones = design.basis[..., 0, 0]
    return response.effects[..., 0] * response.unit + response.origin / la.only(ones != 0, ones, 1)


def scaled_residuals(rows: Rows, solution: Solution, *x: Array) -> Array:
    """The residuals in the response's unit, given `rows.x` or `rows.predictors`."""
    design, response = solution[:2]
    residuals = rows.residuals(response.origin, shifted_params(design, response), *x)
    residuals = residuals / rows.spread(response.unit[..., None])
    return la.only(rows.spread(response.answered[..., None]), residuals)
