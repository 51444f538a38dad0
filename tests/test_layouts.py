"""Each group's or window's fit equals `ols` on its own rows."""

import numpy as np
import pytest
from helpers import agrees_with_exact, close, host, realistic, same_fit, tolerance

import manyfit as mf
from manyfit import Status


def ragged(rng, dtype=np.float64, p=2):
    sizes = [0, 1, 2, 3, 4, 30, 3000, 0, 12, 12, 12, 12]
    groups = rng.permutation(np.repeat(np.arange(-1, len(sizes)), [9, *sizes]))
    X, y = realistic(rng, (), len(groups), p, dtype)
    X[groups == 8, 0], y[groups == 9], y[groups == -1] = 2.5, 1.5, np.nan
    y[np.argmax(groups == 10)] = np.nan
    return X, y, groups


@pytest.mark.core
def test_groups(xp, dtype, rng):
    X, y, groups = ragged(rng, dtype)
    fit = xp.grouped(X, y, groups, 13)
    for g in range(13):
        same_fit(
            fit[g],
            mf.ols(X[groups == g].astype(float), y[groups == g].astype(float)),
            tolerance(dtype),
        )
    agrees_with_exact(fit[5], X[groups == 5], y[groups == 5], tolerance(dtype))


@pytest.mark.parametrize("kind", ["classic", "HC1", "HC3", "HAC", "cluster"])
def test_groups_with_weights_gaps_and_robust_errors(xp, rng, kind):
    X, y, groups = ragged(rng)
    weights, clusters = rng.integers(0, 6, len(y)) / 2, rng.integers(-1, 7, len(y))

    def options(rows):
        cov_type = {"HAC": mf.HAC(3), "cluster": mf.Cluster(clusters[rows], 7)}.get(kind, kind)
        return {"weights": weights[rows], "nan_policy": "omit", "cov_type": cov_type}

    fit = xp.grouped(X, y, groups, 12, **options(slice(None)))
    for g in range(12):
        rows = groups == g
        names = ("params", "stderr", "pvalue", "loglik", "df_inference", "status")
        same_fit(fit[g], mf.ols(X[rows], y[rows], **options(rows)), 1e-7, names)


def test_group_means_far_apart_lose_no_digits(xp, rng):
    groups = rng.integers(0, 5, 200)
    x = rng.normal(size=200) + 1e7 * groups
    y = 2 * x + rng.normal(size=200) - 3e7 * groups
    fit = xp.grouped(x, y, groups, 5)
    for g in range(1, 5):
        agrees_with_exact(fit[g], x[groups == g], y[groups == g], 1e-12)


def test_codes_out_of_range_and_no_rows(xp, rng):
    x = rng.normal(size=6)
    assert (
        host(xp.grouped(x, x * x, np.array([0, 0, 0, 1, 1, 2]), 2).status).tolist()
        == [Status.INVALID] * 2
    )
    assert (
        host(xp.grouped(x[:0], x[:0], np.zeros(0, int), 2).status).tolist()
        == [Status.TOO_FEW_ROWS] * 2
    )
    assert mf.grouped([], [], []).params.shape == (0, 2)
    with pytest.raises(ValueError, match="number the groups"):
        mf.grouped(x, x, [10**12] * 6)


def each_window(fit, X, y, window, ends, rtol, least, **options):
    for t in ends:
        rows = slice(0 if window is None else max(0, t - window + 1), t + 1)
        own = {key: v[..., rows] if key == "weights" else v for key, v in options.items()}
        expected = mf.ols(X[..., rows, :].astype(float), y[..., rows].astype(float), **own)
        enough = expected.nobs >= least
        close(fit[..., t].nobs, expected.nobs)
        assert (host(fit[..., t].status)[~enough] & Status.TOO_FEW_ROWS).all()
        assert np.isnan(host(fit[..., t].params)[~enough]).all()
        for name in ("params", "stderr", "r2", "status", *(["loglik"] if t > 9 else [])):
            close(
                host(getattr(fit, name))[..., t, *[slice(None)] * (name in ("params", "stderr"))][
                    enough
                ],
                getattr(expected, name)[enough],
                rtol,
                rtol,
                f"{name} at {t}",
            )


@pytest.mark.core
@pytest.mark.parametrize("window", [20, 300])
def test_windows(xp, dtype, rng, window):
    X, y = realistic(rng, (3,), 700, 2, dtype)
    X[0, 100, 0], y[1, 50], X[2, :400, 1] = 1e9, np.inf, 3.0
    fit = xp.rolling(X, y, window)
    ends = [0, window - 2, window - 1, *range(49, 700, 25), 50 + window, 100 + window]
    each_window(fit, X, y, window, ends, 5 * tolerance(dtype), window)


@pytest.mark.parametrize(
    ("window", "intercept"), [(7, True), (None, True), (390, False), (2000, True)]
)
def test_windows_with_weights_gaps_and_one_design(xp, rng, window, intercept):
    X, y = realistic(rng, (), 900, 2)
    y, weights = y + rng.normal(size=(2, 900)), rng.integers(0, 5, (2, 900)) / 2
    y[rng.random(y.shape) < 0.2], y[0, 200:420], weights[1, 880] = np.nan, np.nan, -1
    y[1, :600] = X[:600, 0] + 1e-6 * rng.normal(size=600)
    options = {"weights": weights, "nan_policy": "omit", "intercept": intercept}
    fit = xp.rolling(X, y, window, 4, **options)
    each_window(
        fit, X, y, window, [0, 3, 6, *range(10, 900, 37), 255, 256, 899], 1e-7, 4, **options
    )


def test_default_min_obs_and_axis(xp, rng):
    X, y = realistic(rng, (2,), 12, 1)
    y[:, 7] = np.nan
    first = host(xp.rolling(X, y.T, 5, nan_policy="omit", axis=0).ok)
    assert first.T.tolist() == [[False] * 4 + [True] * 8] * 2
    assert mf.rolling(X, y, None).ok[0].tolist() == [False] * 2 + [True] * 5 + [False] * 5
    assert mf.rolling(X, y, 20).status[0, 0] == Status.TOO_FEW_ROWS
    assert mf.rolling([], [], 3).params.shape == (0, 2)


@pytest.mark.parametrize("window", [252, 50_000, None])
def test_timestamps_and_price_levels_over_a_million_rows(rng, window):
    n = 1_000_000
    X = np.column_stack([1.7e9 + np.arange(n), 5000 + rng.normal(size=n).cumsum()])
    y = 0.5 * X[:, 1] + 20 * rng.normal(size=n)
    fit = mf.rolling(X, y, window)
    for t in (60_000, 777_777, n - 1):
        rows = slice(0 if window is None else t - window + 1, t + 1)
        centred = X[rows] - X[rows].mean(0)
        scale = centred.std(0)
        slopes = np.linalg.lstsq(centred / scale, y[rows] - y[rows].mean())[0] / scale
        close((fit[t].params[1:] - slopes) / fit[t].stderr[1:], 0, atol=1e-8)


def test_groups_whose_rows_lie_in_runs(rng, dtype):
    X, y = realistic(rng, (), 30_000, 2, dtype)
    codes = np.arange(30_000) // 70 % 100
    fit = mf.grouped(X, y, codes)
    for group in (0, 28, 99):
        rows = codes == group
        agrees_with_exact(fit[group], X[rows], y[rows], tolerance(dtype))


def test_a_perfect_group_far_from_zero(xp):
    # This needs each group's extremes in all of float64's digits, which atomics may not keep.
    x, groups = np.arange(12.0) - 3, np.arange(12) % 2
    fit = xp.grouped(x, np.where(groups, 1e9, -1e9) + 2 * x, groups, 2)
    close(fit.params, [[-1e9, 2], [1e9, 2]], 1e-15)
    assert host(fit.ok).all()
