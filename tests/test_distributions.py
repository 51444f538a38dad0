"""Tails and quantiles against mpmath."""

import functools

import numpy as np
import pytest
from helpers import close, host

from manyfit._backends import backend_of
from manyfit._stats.fisher import chi2_log_tail, f_log_tail
from manyfit._stats.student import normal_critical, t_critical, t_log_tail

mp = pytest.importorskip("mpmath").mp.clone()
mp.dps = 40


def log_beta(a, b, x):
    """log I_x(a, b) by its continued fraction: mpmath's own series is too slow for large a."""
    front = a * mp.log(x) + b * mp.log1p(-x) - mp.log(a) - mp.log(mp.beta(a, b))
    c, d = mp.one, 1 / (1 - (a + b) * x / (a + 1))
    fraction, m = d, 0
    while m == 0 or abs(c * d - 1) > 1e-25:
        m += 1
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        for term in (even, -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))):
            d, c = 1 / (1 + term * d), 1 + term / c
            fraction *= c * d
    return front + mp.log(fraction)


@functools.cache
def log_f_tail(f, df_num, df_den, power=1):
    f, a, b = mp.mpf(f) ** power, mp.mpf(df_den) / 2, mp.mpf(df_num) / 2
    if a / (a + b * f) < (a + 1) / (a + b + 2):
        return float(log_beta(a, b, a / (a + b * f)))
    return float(mp.log1p(-mp.exp(log_beta(b, a, b * f / (a + b * f)))))


def test_the_oracle_is_mpmaths_beta_function():
    close(
        log_f_tail(2.5, 3, 7),
        float(mp.log(mp.betainc(3.5, 1.5, 0, 7 / 14.5, regularized=True))),
        1e-14,
    )


def evaluate(xp, function, *arrays):
    def kernel(*arrays):
        return backend_of(*arrays).run(lambda be, _, *a: function(be, *a), None, None, *arrays)

    return host(xp.call(kernel, *arrays))


def check(actual, expected, dtype):
    bound = 1e-12 if dtype == np.float64 else 1e-5
    assert actual.dtype == dtype
    close(actual, expected, bound, bound)


def degrees(rng, size, dtype):
    return np.round(10 ** (9 * rng.random(size) ** 3)).astype(dtype)


@pytest.mark.core
def test_t_tail(xp, dtype, rng):
    t = np.concatenate([10 ** rng.uniform(-1, 1.6, 500), 10 ** rng.uniform(-10, 30, 200)]).astype(
        dtype
    )
    df = degrees(rng, 700, dtype)
    expected = [log_f_tail(a, 1, b, 2) for a, b in zip(t.tolist(), df.tolist(), strict=True)]
    t[:3], expected[:3] = [0, np.inf, np.nan], [0, -np.inf, np.nan]
    check(evaluate(xp, t_log_tail, -t, df), expected, dtype)


@pytest.mark.core
def test_f_and_chi_square_tails(xp, dtype, rng):
    top, bottom = degrees(rng, 400, dtype), degrees(rng, 400, dtype)
    spread = np.where(rng.random(400) < 0.8, 2 * np.sqrt(2 / top + 2 / bottom), 10)
    f = np.exp(rng.normal(size=400) * spread).astype(dtype)
    expected = [
        log_f_tail(*row) for row in zip(f.tolist(), top.tolist(), bottom.tolist(), strict=True)
    ]
    f[:3], expected[:3] = [0, np.inf, np.nan], [0, -np.inf, np.nan]
    check(evaluate(xp, f_log_tail, f, top, bottom), expected, dtype)

    df = rng.integers(1, 300, 100).astype(dtype)
    x = (df * 10 ** rng.uniform(-2, 3, 100)).astype(dtype)
    expected = [
        mp.log(mp.gammainc(b / 2, a / 2, regularized=True))
        for a, b in zip(x.tolist(), df.tolist(), strict=True)
    ]
    check(evaluate(xp, chi2_log_tail, x, df), [float(value) for value in expected], dtype)


@pytest.mark.core
def test_quantiles(xp, dtype, rng):
    tail, df = (10 ** rng.uniform(-9, -0.1, 200)).astype(dtype), degrees(rng, 200, dtype)
    t = evaluate(xp, t_critical, tail, df)
    reached = [log_f_tail(a, 1, b, 2) for a, b in zip(t.tolist(), df.tolist(), strict=True)]
    check(np.log(tail), reached, dtype)
    z = evaluate(xp, normal_critical, tail)
    check(np.log(tail), [float(mp.log(mp.erfc(value / mp.sqrt(2)))) for value in z.tolist()], dtype)
