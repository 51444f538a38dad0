"""The test of one model against a larger one, from their summaries alone.

The difference of two rounded RSS has few digits. So the smaller model's columns are looked for
among the larger one's, by their lengths and their products with y and with the ones. If all are
found, the test is that the other coefficients are 0.
"""

from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._lstsq.amplification import Amplification, amplification, unit_triangles
from manyfit._lstsq.solution import level_of
from manyfit._stats.contrasts import wald
from manyfit._stats.hypothesis import Test
from manyfit._stats.inference import Statistics
from manyfit._status import CONSTANT_Y
from manyfit._tree import Array


class _Marks(NamedTuple):
    """Of each column (..., k): its length, its coordinate along the ones, and y's along it."""

    length: Array
    level: Array
    response: Array


def _marks(fit: Statistics, centred: bool) -> _Marks:
    backend, xp = fit.backend, fit.xp
    design, response = backend.stop_gradient(fit.solution)[:2]
    _, inverse, scale = unit_triangles(backend, design)
    columns, y = inverse.mT / scale[..., None], response.effects * response.unit[..., None]
    level = xp.zeros_like(scale)
    if design.origin is not None:
        level = columns[..., 0] + la.pad(design.origin, 1, -1, before=True) / scale[..., :1]
        # Both models' intercepts are their first columns, which stay as they are.
        first = xp.where(la.arange(backend, scale.shape[-1]) > 0, 0.0, level) if centred else level
        columns = xp.concat([first[..., None], columns[..., 1:]], axis=-1)
        y = la.with_first(y, backend.stop_gradient(level_of(fit.solution)) * int(not centred))
    length = la.norm(columns)
    return _Marks(length, level * int(centred), la.matvec(columns / length[..., None], y))


def _found(big: Statistics, small: Statistics, tolerance: Array, y_length: Array) -> Array:
    """Which columns of `big` are columns of `small`."""
    xp, centred = big.xp, bool(big.first and small.first)
    a = _Marks(*(values[..., None] for values in _marks(small, centred)))
    b = _Marks(*(values[..., None, :] for values in _marks(big, centred)))
    distance = (
        xp.abs(a.length - b.length) / a.length
        + xp.abs(a.level - b.level) / (a.length + xp.abs(a.level))
        + xp.abs(a.response - b.response) / y_length[..., None, None]
    )
    live = ~small.design.aliased[..., None] & ~big.design.aliased[..., None, :]
    distance = xp.where(live & (distance <= tolerance[..., None, None]), distance, xp.inf)
    nearest = xp.argmin(distance, axis=-1, keepdims=True)
    chosen = (la.arange(big.backend, distance.shape[-1]) == nearest) & xp.isfinite(distance)
    return xp.any(chosen, axis=-2)


def _lengths(fit: Statistics) -> tuple[Array, Array]:
    """Of y about its mean, if there is an intercept, and of y itself."""
    centred = fit.xp.sqrt(fit.total) * fit.response.unit
    return fit.backend.stop_gradient((centred, fit.xp.hypot(centred, level_of(fit.solution))))


def _rss_error(fit: Statistics, growth: Amplification) -> Array:
    """How far rounding may have moved `unexplained`."""
    xp, rss = fit.xp, fit.backend.stop_gradient(fit.unexplained)
    limits = la.precision(xp, fit.dtype)
    subtracted = growth.terms < 2 * limits.rss_loss * rss
    return 4 * limits.eps * xp.where(subtracted, growth.terms, rss + xp.sqrt(rss * growth.terms))


def nested_test(big: Statistics, small: Statistics) -> Test:
    backend, xp, gained = big.backend, big.xp, big.rank() - small.rank()
    limits = max((la.precision(xp, fit.dtype) for fit in (big, small)), key=lambda p: p.eps)
    growths = [amplification(backend, fit.solution) for fit in (big, small)]
    ratio = (small.response.unit / big.response.unit) ** 2
    drop = small.unexplained * ratio - big.unexplained
    error = _rss_error(big, growths[0]) + _rss_error(small, growths[1]) * ratio
    statistic = la.divide(xp.maximum(drop, 0.0), big.variance)
    vague = (error > 0.01 * xp.maximum(big.variance * big.positive(gained), drop)) | (
        drop < -8 * error
    )

    (centred, whole), (its_centred, its_whole) = _lengths(big), _lengths(small)
    tolerance = limits.eps * (256 + 16 * (growths[0].drift + growths[1].drift))
    different = xp.abs(whole - its_whole) > tolerance * whole
    if big.first and small.first:
        different = different | (
            xp.abs(centred - its_centred) > tolerance * centred + 4 * limits.eps * whole
        )
    if big.solution.absorbed is None and small.solution.absorbed is None:
        found = _found(big, small, tolerance, centred if big.first and small.first else whole)
        unused = found | big.design.aliased
        matrix = xp.where(unused[..., None], 0.0, la.eye(backend, unused.shape[-1], big.dtype))
        tested, singular = wald(big, matrix, matrix[..., 0] * 0, unused)
        # Columns that merely look alike would show here.
        agrees = xp.abs(la.finite(tested) * big.variance - drop) <= 8 * error + tolerance * drop
        nested = (la.count(found) == small.rank()) & ~singular & agrees
        statistic, vague = xp.where(nested, tested, statistic), vague & ~nested
    different = different | (small.solution.counts.nobs != big.solution.counts.nobs)
    gaps = (gained <= 0, different, vague, small.flagged(CONSTANT_Y))
    if big.known:
        return big.test_result(statistic, gained, *gaps[:3], small.flagged())._replace(df_den=None)
    return big.test_result(statistic / big.positive(gained), gained, *gaps)
