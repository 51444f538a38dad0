"""Autocorrelated errors, half-lives and Fama-MacBeth."""

import numpy as np
import pytest
from helpers import close, exact, host, realistic, tolerance

import manyfit as mf
from manyfit import Status

sm, stats = pytest.importorskip("statsmodels.api"), pytest.importorskip("scipy.stats")


def red_noise(rng, shape, rho):
    from scipy.signal import lfilter

    return lfilter([1], [1, -rho], rng.normal(size=(*shape[:-1], shape[-1] + 200)))[..., 200:]


def by_santer(x, y, weights):
    keep = ~np.isnan(y)
    fit = sm.WLS(y[keep], sm.add_constant(x[keep]), weights[keep]).fit()
    errors, n = np.zeros(len(y)), keep.sum()
    errors[keep] = fit.wresid
    rho = np.clip(errors[1:] @ errors[:-1] / fit.ssr * (n - 1) / (keep[1:] & keep[:-1]).sum(), 0, 1)
    df = n * (1 - rho) / (1 + rho) - 2
    stderr = fit.bse * np.sqrt((n - 2) / df)
    return stderr, 2 * stats.t.sf(abs(fit.params / stderr), df), df


@pytest.mark.core
def test_ar1(xp, dtype, rng):
    x, weights = np.arange(80, dtype=dtype), rng.uniform(1, 2, 80).astype(dtype)
    y = np.stack([red_noise(rng, (80,), rho) for rho in (0.7, -0.5)]).astype(dtype)
    y[0, [3, 4, 50]] = np.nan
    options = {"nan_policy": "omit", "cov_type": mf.AR1()}
    dense = xp.line(x, y, weights=weights, **options)
    grouped = xp.grouped(
        x.repeat(2), y.T.ravel(), np.arange(160) % 2, 2, weights=weights.repeat(2), **options
    )
    expected = [by_santer(*(a.astype(float) for a in (x, series, weights))) for series in y]
    for fit in (dense, grouped):
        for name, values in zip(
            ("stderr", "pvalue", "df_inference"), zip(*expected, strict=True), strict=True
        ):
            close(getattr(fit, name), np.array(values), tolerance(dtype), label=name)
        close(fit.f, host(fit.tvalue)[:, 1] ** 2, tolerance(dtype))


def test_ar1_of_residuals_that_cancel_or_never_turn(xp, rng):
    x, noise = np.arange(64.0), np.round(red_noise(rng, (64,), 0.5) * 64) / 2**36
    fit = xp.line(x, np.stack([x + noise, np.sin(x / 9), x]), cov_type=mf.AR1())
    close(host(fit.stderr)[0], by_santer(x, noise, np.ones(64))[0], 1e-11)
    assert host(fit.status).tolist() == [0, Status.TOO_FEW_ROWS, 0]
    with pytest.raises(ValueError, match="classic"):
        mf.compare(fit, fit)


@pytest.mark.parametrize("rho", [0, 0.5, 0.8, 0.9])
def test_the_level_of_ar1_on_red_noise(rng, rho):
    fit = mf.line(np.arange(360), red_noise(rng, (20_000, 360), rho), cov_type=mf.AR1())
    assert 0.04 < np.mean(fit.slope_pvalue < 0.05) <= 0.08


@pytest.mark.parametrize("lags", [1, 6, 37, 3000])
def test_hac_at_any_number_of_lags(xp, rng, lags):
    X, y = realistic(rng, (), 50, 2)
    A, places = sm.add_constant(X - X.mean(0)), np.arange(50)
    pulls = np.linalg.pinv(A) * sm.OLS(y, A).fit().resid
    cov = pulls @ np.maximum(1 - abs(places - places[:, None]) / (lags + 1), 0) @ pulls.T
    close(host(xp.ols(X, y, cov_type=mf.HAC(lags)).cov)[1:, 1:], cov[1:, 1:], 1e-8)


def discounted(X, y, weights, halflife, intercept):
    """The last fit's params, stderr, rse, rss and df_resid, by their definitions."""
    decay, keep = 2.0 ** (np.arange(1 - len(y), 1) / halflife), ~np.isnan(y)
    X, y, weights, decay = (a[keep].astype(float) for a in (X, y, weights, decay))
    A, root = sm.add_constant(X, has_constant="add") if intercept else X, np.sqrt(decay * weights)
    fit, n = exact(X, y, decay * weights, intercept), decay.sum() ** 2 / (decay @ decay)
    df = n - A.shape[1]
    rse = np.sqrt(float(fit.rss) / decay.sum() * n / df)
    spread = np.linalg.pinv(A * root[:, None], 1e-15) * np.sqrt(decay)
    return fit.params, rse * np.linalg.norm(spread, axis=1), rse, float(fit.rss), df


@pytest.mark.core
@pytest.mark.parametrize("intercept", [True, False])
def test_halflife(xp, dtype, rng, intercept):
    (X, y), weights = realistic(rng, (2,), 70, 2, dtype), rng.uniform(1, 2, 70).astype(dtype)
    # The second series is ill-conditioned.
    X[1, :, 1] = X[1, :, 0] + 300 * np.finfo(dtype).eps ** 0.75 * X[1, :, 1]
    y[0, [0, 30, 68, 69]] = np.nan
    fit = xp.rolling(X, y, halflife=7.5, weights=weights, nan_policy="omit", intercept=intercept)
    for series, end in [(0, 8), (0, 45), (0, 70), (1, 70)]:
        expected = discounted(X[series, :end], y[series, :end], weights[:end], 7.5, intercept)
        for name, values in zip(
            ("params", "stderr", "rse", "rss", "df_resid"), expected, strict=True
        ):
            close(
                host(getattr(fit, name))[series, end - 1],
                values,
                tolerance(dtype) * (1 + 999 * series * (dtype == np.float64)),
                label=name,
            )
    assert np.isnan(host(fit.aic)).all() and host(fit.status)[0, 2] == Status.TOO_FEW_ROWS


def test_halflife_agrees_with_pandas(rng):
    pd = pytest.importorskip("pandas")
    x, y = rng.normal(size=(2, 400)).cumsum(1) + 1e4
    ewm = pd.Series(x).ewm(halflife=20)
    close(
        mf.rolling(x, y, halflife=20).params[2:, 1], (ewm.cov(pd.Series(y)) / ewm.var())[2:], 1e-8
    )


def test_halflife_on_a_long_series_with_a_long_gap(xp, rng):
    x = np.arange(9000.0)
    y = 3 * x + rng.normal(size=9000)
    y[4000:8000] = np.nan
    fit = xp.rolling(x, np.stack([y, np.full(9000, 0.1)]), halflife=2.0, nan_policy="omit")
    for end, rows in [
        (4000, slice(3800, 4000)),
        (8000, slice(3800, 4000)),
        (9000, slice(8800, 9000)),
    ]:
        expected = discounted(x[rows, None], y[rows], np.ones(200), 2.0, True)
        close(host(fit.params)[0, end - 1, 1], expected[0][1], 1e-11)
        close(host(fit.rse)[0, end - 1], expected[2], 1e-9)
    assert (host(fit.status)[1, 10:] == Status.CONSTANT_Y).all()


def test_a_bad_row_spoils_only_later_fits_with_a_halflife(xp, rng):
    x, y = rng.normal(size=(2, 30))
    y[20] = np.inf
    assert (
        host(xp.rolling(x, y, halflife=9).status)[5:].tolist() == [0] * 15 + [Status.NONFINITE] * 10
    )
    for options in ({"halflife": 0}, {"halflife": "3D"}, {"halflife": 3, "window": 5}):
        with pytest.raises(ValueError, match="halflife"):
            mf.rolling(x, y, **options)


def test_fama_macbeth(xp, rng):
    X, y = realistic(rng, (30,), 12, 2)
    y[4] = np.nan
    fit, slopes = xp.ols(X, y), np.delete(mf.ols(X, y).params, 4, 0)
    means, test = mf.fama_macbeth(fit), stats.ttest_1samp(slopes, 0)
    close(means.params, slopes.mean(0))
    close(means.pvalue, test.pvalue)
    close(means.conf_int(0.9), np.stack(test.confidence_interval(0.9), -1))
    assert host(means.nobs) == 29 and means.shape == () and "29 fits" in means.summary()
    expected = [
        sm.OLS(b[4:], np.ones(25)).fit(cov_type="HAC", cov_kwds={"maxlags": 3}).bse[0]
        for b in slopes.T
    ]
    close(mf.fama_macbeth(fit[5:], 3).stderr, expected)


def test_fama_macbeth_agrees_with_linearmodels(panel):
    peer = pytest.importorskip("linearmodels")
    panel = panel.assign(firm=np.arange(120) // 10, month=np.arange(120) % 10).set_index(
        ["firm", "month"]
    )
    expected = peer.FamaMacBeth.from_formula("y ~ 1 + x + w", panel).fit()
    frame = mf.fama_macbeth(mf.formula("y ~ x + w", panel, by="month")).to_frame().set_index("term")
    close(frame.params, expected.params[frame.index])
    close(frame.stderr, expected.std_errors[frame.index])
