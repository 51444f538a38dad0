"""What must hold for any data."""

import numpy as np
import pytest
import sweep_large
from helpers import close, same_fit
from sweep import conditioned, sweep

import manyfit as mf

hypothesis = pytest.importorskip("hypothesis")
mpmath = pytest.importorskip("mpmath")
st = hypothesis.strategies
seeded = hypothesis.settings(derandomize=True, deadline=None, max_examples=60, database=None)
generators = st.integers(0, 2**32).map(np.random.default_rng)


def test_generated_fits_keep_the_bound():
    worst, checked = sweep(2000)
    assert worst <= 1 and checked > 1000
    worst, checked = sweep_large.sweep(np, 6)
    assert worst <= 1 and checked > 1000


@seeded
@hypothesis.given(generators, st.floats(0, 12), st.floats(-10, 0))
def test_no_jump_in_error_where_doubled_precision_takes_over(rng, digits_lost, noise):
    X = conditioned(rng, 15, 3, 10**digits_lost)
    y = X.sum(1) + 10**noise * rng.normal(size=15)
    with mpmath.workdps(80):
        A = mpmath.matrix(np.column_stack([np.ones(15), X]).tolist())
        params = np.array(
            mpmath.lu_solve(A.T * A, A.T * mpmath.matrix(y.tolist())).tolist(), float
        )[:, 0]
    error = np.linalg.norm(mf.ols(X, y).params - params) / np.linalg.norm(params)
    assert error <= max(1e-12, 1e-22 * 100**digits_lost)


@seeded
@hypothesis.given(generators, st.integers(-400, 400), st.integers(0, 30))
def test_shifting_scaling_and_permuting(rng, exponent, shift):
    # Values on a grid make the shift exact.
    X, y = rng.integers(-1000, 1000, (12, 3)) / 1024, rng.normal(size=12)
    scale, rows = 2.0 ** (exponent * np.array([1, 0, -1])), rng.permutation(12)
    plain, moved = mf.ols(X, y), mf.ols(((X + 2**shift) * scale)[rows], y[rows])
    close(moved.params[1:] * scale, plain.params[1:], 1e-11, 1e-13)
    close(moved.stderr[1:] * scale, plain.stderr[1:], 1e-11)
    same_fit(moved, plain, 1e-11, ("rss", "r2", "vif", "f_pvalue", "status"))


def messy(rng, n, p):
    """Few distinct values, so that ties, constants and perfect fits all occur."""
    X, y = (
        rng.integers(0, 3, (n, p)) + 1e6 * rng.integers(0, 2),
        rng.integers(0, 4, n).astype(float),
    )
    y[rng.random(n) < 0.1], X[rng.random((n, p)) < 0.01] = np.nan, np.inf
    options = {
        "nan_policy": rng.choice(["omit", "propagate"], p=[0.8, 0.2]),
        "intercept": rng.random() < 0.7,
    }
    return X, y, rng.integers(0, 4, n).astype(float), options


def same_up_to_rounding(actual, expected):
    assert (actual.status, actual.nobs) == (expected.status, expected.nobs)
    close(actual.params, expected.params, 1e-6, 1e-6)
    close(actual.rss, expected.rss, 1e-8, 1e-8)


@seeded
@hypothesis.given(generators, st.integers(1, 60), st.integers(1, 3))
def test_each_group_is_ols_on_its_rows(rng, n, p):
    (X, y, weights, options), groups = messy(rng, n, p), rng.integers(-1, 5, n)
    for g, fit in enumerate(mf.grouped(X, y, groups, 5, weights=weights, **options)):
        rows = groups == g
        same_up_to_rounding(fit, mf.ols(X[rows], y[rows], weights=weights[rows], **options))


@seeded
@hypothesis.given(generators, st.sampled_from([1, 2, 5, 17, 257, 400]), st.integers(1, 3))
def test_each_window_is_ols_on_its_rows(rng, window, p):
    n = int(window * rng.uniform(0.5, 3)) + 1
    X, y, weights, options = messy(rng, n, p)
    X[np.isinf(X) & (rng.random((n, p)) > 5 / n)] = 1
    fits = mf.rolling(X, y, window, 1, weights=weights, **options)
    for t in rng.integers(0, n, 8):
        rows = slice(max(0, t - window + 1), t + 1)
        same_up_to_rounding(fits[t], mf.ols(X[rows], y[rows], weights=weights[rows], **options))


@seeded
@hypothesis.given(generators, st.integers(1, 12), st.integers(1, 3))
def test_each_response_is_ols_on_its_rows(rng, n, p):
    X, _, _, options = messy(rng, n, p)
    y, weights = np.array([messy(rng, n, p)[1:3] for _ in range(4)]).transpose(1, 0, 2)
    for fit, own, w in zip(
        mf.ols(X, y.T, weights=weights.T, axis=0, **options), y, weights, strict=True
    ):
        same_up_to_rounding(fit, mf.ols(X[w > 0], own[w > 0], weights=w[w > 0], **options))
