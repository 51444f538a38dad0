"""limma's prior for a batch's residual variances (Smyth 2004), by the moments of their logs."""

import math
from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._lstsq.solution import Prior, Solution
from manyfit._stats.inference import Statistics
from manyfit._stats.special import log_minus_digamma, trigamma
from manyfit._tree import Array

# As in limma, a variance counts as at least this share of the median.
LEAST_SHARE = 1e-5


def _inverse_trigamma(backend: Backend, value: Array) -> Array:
    """By Newton's method on its reciprocal, which is nearly straight."""

    def newton(_: Any, a: Array) -> Array:
        own, slope = trigamma(backend, a)
        return a + own * (1 - own / value) / slope

    return backend.loop(24, newton, 0.5 + 1 / value)


def prior_of(backend: Backend, _: None, solution: Solution) -> Prior:
    xp, fit = backend.xp, Statistics(backend, solution._replace(prior=None))
    dtype, used = backend.default_float, fit.df_resid() > 0
    df, share, unit = (
        xp.reshape(la.cast(a, dtype), (-1,))
        for a in xp.broadcast_arrays(fit.df_resid(), fit.variance, fit.response.unit)
    )
    used = xp.reshape(xp.broadcast_to(used, fit.response.status.shape), (-1,))
    n, positive = la.cast(la.count(used), dtype), used & (share > 0)

    def mean(values: Array) -> Array:
        return la.sum(xp.where(used, values, 0.0)) / xp.maximum(n, 1.0)

    logs = xp.log(xp.where(positive, share, 1.0)) + 2 * xp.log(xp.where(positive, unit, 1.0))
    logs = xp.where(positive, logs, -math.inf)
    ascending = xp.sort(
        la.join([xp.where(used, logs, math.inf), la.full(backend, (1,), math.inf, dtype)])
    )
    count = la.count(used)
    middle = backend.stop_gradient(
        backend.take(ascending, xp.stack([xp.maximum(count - 1, 0) // 2, count // 2]), 0)
    )
    median = middle[1] + xp.log1p(xp.exp(middle[0] - middle[1])) - math.log(2)
    median = xp.where(xp.isfinite(median), median, 0.0)
    logs = xp.where(used, xp.maximum(logs - median, math.log(LEAST_SHARE)), 0.0)

    half = xp.maximum(df, 1.0) / 2
    centred = logs + log_minus_digamma(backend, half)
    level = mean(centred)
    excess = mean((centred - level) ** 2) * n / xp.maximum(n - 1, 1.0) - mean(
        trigamma(backend, half)[0]
    )
    finite = excess > 0
    prior = _inverse_trigamma(backend, xp.where(finite, excess, 1.0))
    pooled = xp.log(xp.where(n > 0, mean(xp.exp(xp.where(finite, 0.0, logs))), 1.0))
    scale = xp.where(finite, level - log_minus_digamma(backend, prior), pooled) + median
    # One variance says nothing of how they differ.
    found = (
        xp.where(n > 1, xp.where(finite, 2 * prior, math.inf), 0.0),
        xp.exp(scale / 2),
        mean(df) * n,
    )
    return Prior(*(xp.reshape(la.cast(value, fit.dtype), (1,) * solution.ndim) for value in found))
