"""Student's t distribution: the two-sided tail in log space, and its inverse.

With a = df / 2 and x = df / (df + t²), the tail is the incomplete beta function I_x(a, ½). A few
steps of its recurrence raise a until an expansion in incomplete gamma functions is accurate
(DiDonato and Morris's BGRAT). Where that expansion is poor, far out in the tail, the steps have
made its share negligible. So one formula serves all t and df, without branches.
"""

import functools
import math
from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._kernels import per_fit
from manyfit._stats.special import erfcx, is_single, polynomial
from manyfit._tree import Array

# Beyond this value of -log x, the expansion's terms are held, as its share is below rounding.
FARTHEST = 4.0


@functools.cache
def _expansion(terms: int) -> tuple[list[float], list[float]]:
    """Coefficients in s² of (sinh(s/2) / (s/2))^-½, and the same times Γ(2j + ½) / Γ(½)."""
    sinh = [1 / (4**j * math.factorial(2 * j + 1)) for j in range(terms)]
    root = [1.0]
    for j in range(1, terms):
        root.append(sum((i / 2 - j) * sinh[i] * root[j - i] for i in range(1, j + 1)) / j)
    moments = [math.gamma(2 * j + 0.5) / math.sqrt(math.pi) for j in range(terms)]
    return root, [c * m for c, m in zip(root, moments, strict=True)]


def _log_tail_and_slope(backend: Backend, size: Array, df: Array) -> tuple[Array, Array]:
    """log P(|T| > size) for a finite size >= 0, and minus its derivative."""
    xp, eps = backend.xp, la.precision(backend.xp, size.dtype).eps
    steps, terms = (4, 4) if is_single(backend, size) else (11, 7)
    coefficients, at_zero = _expansion(terms)

    # xi = -log x, without squaring a large or a tiny number.
    root_df = xp.sqrt(df)
    ratio = size / root_df
    held = xp.minimum(ratio, 1 / eps)
    square = xp.maximum(held * held, eps * eps)
    near = xp.log1p(square)
    root_xi, x = held * xp.sqrt(near / square), 1 / (1 + square)
    beyond = xp.maximum(ratio * eps, 1.0)
    xi = root_xi * root_xi + 2 * xp.log(beyond)

    # The terms that the recurrence takes out, over the first one.
    a = df / 2
    series, gain = 1.0, 1.0
    for step in range(steps - 1, -1, -1):
        factor = 1 - 0.5 / (a + (step + 1))
        gain = gain * factor
        if step < steps - 1:
            series = 1 + series * x * factor

    # The expansion at a + steps. Its moments follow a recurrence too.
    rate = a + (steps - 0.25)
    inverse, root_rate = 1 / rate, xp.sqrt(rate)
    z = root_rate * root_xi
    moment, edge = erfcx(backend, z), z * inverse * (1 / math.sqrt(math.pi))
    expansion, bounded = moment, xp.minimum(xi, FARTHEST)
    for order in range(1, 2 * terms - 1):
        moment = moment * inverse
        moment *= order - 0.5
        moment += edge
        edge = edge * bounded
        if order % 2 == 0:
            expansion = expansion + coefficients[order // 2] * moment

    # The tail is 1 at t = 0, which gives Γ(a + ½) / Γ(a) without another series.
    norm = polynomial(at_zero, inverse * inverse)
    first = root_rate / (math.sqrt(math.pi) * gain * (a + steps))
    root_x = xp.sqrt(x)
    scaled = first * held * root_x * series + xp.exp((0.25 - steps) * xi) * expansion
    log_tail = xp.log(scaled / norm) - a * xi
    return xp.where(log_tail > 0, 0.0, log_tail), first * root_df * root_x / (scaled * beyond)


@per_fit
def t_log_tail(backend: Backend, t: Array, df: Array) -> Array:
    """log P(|T| > |t|). NaN stays NaN."""
    xp, size = backend.xp, backend.xp.abs(t)
    regular = (size > 0) & (size < math.inf)
    log_tail = _log_tail_and_slope(backend, xp.where(regular, size, 1.0), df)[0]
    # 0 for t = 0, -inf for an infinite t, and NaN for NaN.
    return xp.where(regular, log_tail, 0 - backend.stop_gradient(size))


@per_fit
def t_critical(backend: Backend, tail: Array, df: Array) -> Array:
    """The t with P(|T| > t) = tail."""
    xp = backend.xp
    target = xp.log(tail)

    # The tail is nearly erfc(z), so its logarithm is nearly a parabola in z.
    rate = df / 2 - 0.25

    def size_at(z: Array) -> Array:
        return xp.sqrt(df * xp.expm1(z * z / rate))

    def newton(_: Any, z: Array) -> Array:
        size = size_at(z)
        log_tail, slope = _log_tail_and_slope(backend, size, df)
        return z + (log_tail - target) / (slope * (df / size + size) * z / rate)

    # Winitzki's approximation to the inverse of erf, corrected for few degrees of freedom.
    spread = xp.where(tail > 0.5, xp.log1p(-((1 - tail) ** 2)), xp.log(tail * (2 - tail)))
    half = 2 / (math.pi * 0.147) + spread / 2
    squared = -spread / 0.147 / (xp.sqrt(half * half - spread / 0.147) + half)
    start = xp.sqrt(squared * (1 - 0.25 / (df * df)))
    return size_at(backend.loop(3 if is_single(backend, df) else 4, newton, start))


def normal_critical(backend: Backend, tail: Array) -> Array:
    """The z with P(|Z| > z) = tail."""
    return t_critical(
        backend, tail, backend.xp.full_like(tail, 1000 / la.precision(backend.xp, tail.dtype).eps)
    )
