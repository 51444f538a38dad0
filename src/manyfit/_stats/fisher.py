"""The upper tails of the F and chi-square distributions, in log space.

The density of s = log F is log-concave with its mode at 0, whatever the degrees of freedom. The
tail on the far side of s is integrated with a fixed Gauss-Legendre rule, relative to the density
at s. That takes the same few array calls for 1 degree of freedom as for 1e9.
"""

import functools
import math

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._kernels import per_fit
from manyfit._stats.special import exp_remainder, is_single, stirling_error
from manyfit._tree import Array


@functools.cache
def _rule(nodes: int) -> tuple[list[float], list[float]]:
    places, weights = np.polynomial.legendre.leggauss(nodes)
    return ((places + 1) / 2).tolist(), (weights / 2).tolist()


def _curve(backend: Backend, share: Array, rest: Array, step: Array) -> Array:
    """log(rest + share exp(step)) - share step, for share + rest = 1, without cancellation."""
    xp = backend.xp
    most = -0.8 * math.log(la.precision(xp, step.dtype).smallest)
    down, up = -share * step, rest * step
    # Past `most`, one exponential is all that counts, and its logarithm grows as its argument.
    beyond = xp.maximum(xp.maximum(down, up) - most, 0.0)
    down, up = xp.minimum(down, most), xp.minimum(up, most)
    return (
        xp.log1p(rest * exp_remainder(backend, down) + share * exp_remainder(backend, up)) + beyond
    )


@per_fit
def f_log_tail(backend: Backend, statistic: Array, df_num: Array, df_den: Array) -> Array:
    """log P(F > statistic). NaN stays NaN."""
    xp, single = backend.xp, is_single(backend, statistic)
    regular = (statistic > 0) & (statistic < math.inf)
    f = xp.where(regular, statistic, 1.0)
    b, a = df_num / 2, df_den / 2
    total, s = a + b, xp.log(f)
    share, rest = b / total, a / total
    # How far the log density has fallen from its mode, and its value there.
    fall = total * _curve(backend, share, rest, s)
    errors = stirling_error(backend, xp.stack(xp.broadcast_arrays(total, a, b)))
    peak = xp.log(b * rest / (2 * math.pi)) / 2 + errors[0, ...] - errors[1, ...] - errors[2, ...]

    # The same shares at s, named so that the integral always runs upwards.
    upper, mixture = f >= 1, rest + share * f
    slope = b * rest * (xp.where(upper, f - 1, 1 - f) / mixture)
    rising, falling = share * f / mixture, rest / mixture
    rising, falling = xp.where(upper, rising, falling), xp.where(upper, falling, rising)

    def further_fall(step: Array) -> Array:
        curve = _curve(backend, rising[..., None], falling[..., None], step)
        return slope[..., None] * step + total[..., None] * curve

    # Stop at the first of a few lengths where the integrand has vanished.
    cutoff = 15.0 if single else 32.0
    width = backend.stop_gradient(1 / (slope + xp.sqrt(total * rising * falling)))[..., None]
    lengths = la.asarray(backend, [3.0, 4.0, 5.5, 7.5, 10.0, 14.0, 20.0, 28.0, 40.0, 80.0], f.dtype)
    vanished = backend.stop_gradient(further_fall(width * lengths)) >= cutoff
    span = xp.log1p(xp.min(xp.where(vanished, lengths, 80.0), axis=-1, keepdims=True) / 2)
    places, weights = (
        la.asarray(backend, values, f.dtype) for values in _rule(14 if single else 32)
    )
    stretch = span * places
    integrand = xp.exp(stretch - further_fall(2 * width * xp.expm1(stretch)))
    log_far = peak - fall + xp.log(la.dot(integrand, weights) * (2 * width * span)[..., 0])

    log_near = xp.log1p(-xp.exp(xp.where(upper, -1.0, log_far)))
    limit = xp.where(statistic < 0, 0.0, 0 - backend.stop_gradient(statistic))
    return xp.where(regular, xp.where(upper, log_far, log_near), limit)


def endless(backend: Backend, like: Array) -> float:
    """So many degrees of freedom that more make no difference."""
    return 1e24 if is_single(backend, like) else 1e100


def chi2_log_tail(backend: Backend, statistic: Array, df: Array) -> Array:
    """log P(χ² > statistic), as the limit of F."""
    return f_log_tail(backend, statistic / df, df, backend.xp.full_like(df, endless(backend, df)))
