"""What rounding may have done to a fit: the check in plain precision, and the rule for aliasing.

A remainder is what is left of a column, or of y, after projecting out earlier columns. Its sum of
squares is a difference of larger terms, and their size relative to it is the factor by which
rounding errors grow. The check bounds that loss.
"""

from manyfit import _linalg as la
from manyfit._backends import Backend, backend_of
from manyfit._data import Model, Sums
from manyfit._linalg.cholesky import Factor
from manyfit._status import NEEDS_DOUBLED, NEEDS_RESIDUALS
from manyfit._tree import Array


def check(backend: Backend, model: Model, sums: Sums, factor: Factor) -> tuple[Array, Array]:
    """Whether the design passes, and the status that says what else each fit needs."""
    xp, limits = backend.xp, la.precision(backend.xp, model.dtype)
    squares, design = la.diagonal(sums.xx), factor.loss <= limits.column_loss
    if not la.is_moderate(squares, limits.smallest):
        design = design & la.all((squares >= limits.smallest) & (squares <= 1 / limits.smallest))
    if sums.origins.x is not None:
        # A column that may be constant up to rounding is for doubled precision to judge.
        share = squares[..., :1] * (4 * limits.aliasing**2 * limits.column_loss)
        design = design & la.all(_offset_squares(model, sums.origins.x, share) <= squares[..., 1:])

    # The share of its terms that RSS is, after anything that underflow may have touched.
    left = (factor.rss - limits.smallest) / factor.terms
    passes = design & (left > 1 / limits.rss_loss)
    if backend.on_host and not backend.may_hold(~passes):
        return design, la.full(backend, passes.shape, 0, xp.uint8)
    sound = left > 1 / limits.residual_loss
    if sums.origins.y is not None:
        # An origin far from all of y costs the coefficients digits too, and not only RSS.
        sound = sound & (factor.effects[..., 0] ** 2 <= sums.yy * (1 - 1 / limits.rss_loss))
    only_rss = design & (sound | (sums.yy == 0))
    status = NEEDS_DOUBLED - la.flag(only_rss, NEEDS_DOUBLED - NEEDS_RESIDUALS)
    return design, xp.where(passes, 0, status)


def _offset_squares(model: Model, origin: Array, weight: Array) -> Array:
    """What the shift took out of the predictors' sums of squares, as far as it is rounded."""
    if any(model.exact):
        # An exact column is held in two floats. The margin leaves an ok fit 2 or 3 digits.
        backend = backend_of(origin)
        share = 4 * la.precision(backend.xp, model.dtype).eps
        shares = [share if exact else 1 for exact in model.exact]
        origin = origin * la.asarray(backend, shares, origin.dtype)
    return origin * weight * origin


def rounding_noise(
    backend: Backend,
    model: Model,
    squares: Array,
    origin: Array | None = None,
    weight: Array = None,
) -> Array:
    """For each column, the sum of squares that the rounding of its values may amount to.

    A remainder is aliased if it is within the noise of the columns that it combines. `squares`
    are about the `origin`, and `weight` is the sum of the weights.
    """
    limits = la.precision(backend.xp, model.dtype)
    if origin is not None:
        squares = squares + la.pad(_offset_squares(model, origin, weight), 1, -1, before=True)
    return backend.xp.maximum(squares * limits.aliasing**2, limits.smallest)


def least_penalty(noise: Array) -> Array:
    """Ridge aliases nothing, so a penalty that rounding would swallow is raised above it."""
    return 4 * noise
