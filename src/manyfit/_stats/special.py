"""Special functions that the array API standard lacks. None branches on values."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._tree import Array

# erfcx(z) (1 + 2z) is close to a polynomial in (z - POLE) / (z + POLE) for all z >= 0.
POLE = 3.75
# Stirling's series: B(2j) / (2j (2j - 1)).
STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
STIRLING_FROM = 12


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Σ coefficients[i] xⁱ."""
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    return total + coefficients[0]


def is_single(backend: Backend, values: Array) -> bool:
    return values.dtype == backend.xp.float32


@functools.cache
def _erfcx_coefficients(degree: int) -> list[float]:
    def scaled(q: float) -> float:
        z = POLE * (1 + q) / (1 - q)
        if z < 2:
            return math.exp(z * z) * math.erfc(z) * (1 + 2 * z)
        fraction = z
        for level in range(200, 0, -1):
            fraction = z + level / 2 / fraction
        return (1 + 2 * z) / fraction / math.sqrt(math.pi)

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(scaled), degree)
    return np.polynomial.chebyshev.cheb2poly(series).tolist()


def erfcx(backend: Backend, z: Array) -> Array:
    """exp(z²) erfc(z) for z >= 0."""
    coefficients = _erfcx_coefficients(10 if is_single(backend, z) else 20)
    return polynomial(coefficients, (z - POLE) / (z + POLE)) / (1 + 2 * z)


def exp_remainder(backend: Backend, u: Array) -> Array:
    """exp(u) - 1 - u, to full relative precision."""
    xp = backend.xp
    small = xp.abs(u) < (math.factorial(8) / 2 * la.precision(xp, u.dtype).eps) ** (1 / 6)
    near = xp.where(small, u, 0.0)
    series = near * near * polynomial([1 / math.factorial(i) for i in range(2, 8)], near)
    return xp.where(small, series, xp.expm1(u) - u)


def stirling_error(backend: Backend, a: Array) -> Array:
    """log Γ(a) - (a - ½) log a + a - ½ log 2π, for a >= ½."""
    xp, steps = backend.xp, la.cast(la.arange(backend, STIRLING_FROM), a.dtype)
    low = a < STIRLING_FROM
    # Each step from a to a + 1 lowers the error by a known amount.
    rungs = xp.where(low, a, 1.0)[..., None] + steps
    climb = la.sum((rungs + 0.5) * xp.log1p(1 / rungs) - 1)
    inverse = 1 / xp.where(low, a + STIRLING_FROM, a)
    return inverse * polynomial(STIRLING, inverse * inverse) + xp.where(low, climb, 0.0)


def _shifted_up(backend: Backend, a: Array) -> tuple[Array, Array]:
    """The reciprocals of a, a + 1, ..., and of where Stirling's series then holds."""
    steps = la.cast(la.arange(backend, STIRLING_FROM), a.dtype)
    return 1 / (a[..., None] + steps), 1 / (a + STIRLING_FROM)


def log_minus_digamma(backend: Backend, a: Array) -> Array:
    rungs, u = _shifted_up(backend, a)
    series = polynomial([c * (2 * j + 1) for j, c in enumerate(STIRLING)], u * u)
    return la.sum(rungs) - backend.xp.log1p(STIRLING_FROM / a) + u / 2 + u * u * series


def trigamma(backend: Backend, a: Array) -> tuple[Array, Array]:
    """With its derivative."""
    (rungs, u), bernoulli = (
        _shifted_up(backend, a),
        [c * (2 * j + 1) * (2 * j + 2) for j, c in enumerate(STIRLING)],
    )
    value = la.dot(rungs, rungs) + u + u * u / 2 + u**3 * polynomial(bernoulli, u * u)
    series = polynomial([c * (2 * j + 3) for j, c in enumerate(bernoulli)], u * u)
    return value, -(2 * la.dot(rungs * rungs, rungs) + u * u + u**3 + u**4 * series)
