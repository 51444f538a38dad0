"""Frequency and absolute weights, and `min_obs`."""

import numpy as np
import pytest
from helpers import close, host, realistic, same_fit, tolerance

import manyfit as mf
from manyfit import Status

sm, stats = pytest.importorskip("statsmodels.api"), pytest.importorskip("scipy.stats")


@pytest.fixture
def counted(rng):
    counts = rng.integers(0, 4, 24)
    return *realistic(rng, (), 24, 2), counts, np.arange(24).repeat(counts)


@pytest.mark.parametrize("kind", ["classic", "HC1", "HC3", "cluster"])
def test_frequencies_are_rows_repeated(xp, counted, kind):
    X, y, counts, rows = counted
    codes = np.arange(24) % 6
    cov_type = mf.Cluster(codes) if kind == "cluster" else kind
    fit = xp.ols(X, y, weights=counts, weight_type="frequency", cov_type=cov_type)
    options = {"cov_kwds": {"groups": codes[rows]}} if kind == "cluster" else {}
    expected = sm.OLS(y[rows], sm.add_constant(X[rows])).fit(
        cov_type=kind.replace("classic", "nonrobust"), use_t=True, **options
    )
    for ours, theirs in {
        "stderr": "bse",
        "pvalue": "pvalues",
        "loglik": "llf",
        "nobs": "nobs",
    }.items():
        close(getattr(fit, ours), getattr(expected, theirs), 1e-8, label=ours)


@pytest.mark.parametrize("outlier", [0, 1e7])
def test_frequencies_in_diagnostics(xp, counted, outlier):
    X, y, counts, rows = counted
    y[np.argmax(counts == 1)] += outlier
    ours, theirs = (
        xp.diagnose(X, y, weights=counts, weight_type="frequency"),
        mf.diagnose(X[rows], y[rows]),
    )
    for name in ("leverage", "rstandard", "rstudent", "cooks", "dffits"):
        close(host(getattr(ours, name))[rows], getattr(theirs, name), 1e-8, label=name)
    for name in ("breusch_pagan", "jarque_bera"):
        close(getattr(ours, name).statistic, getattr(theirs, name).statistic, 1e-8)
    assert np.isnan(host(ours.durbin_watson))


def test_frequencies_in_other_layouts(xp, counted, rng):
    X, y, counts, rows = counted
    options, groups = {"weights": counts, "weight_type": "frequency"}, np.arange(24) % 2
    same_fit(xp.grouped(X, y, groups, 2, **options), mf.grouped(X[rows], y[rows], groups[rows]))
    same_fit(xp.rolling(X, y, None, **options)[-1], mf.ols(X[rows], y[rows]))
    close(
        xp.pearson(X[:, 0], y, X[:, 1], **options).pvalue,
        mf.pearson(X[rows, 0], y[rows], X[rows, 1]).pvalue,
    )
    for design, alpha in ((X, 1.0), (X, np.arange(1.0, 4)), (rng.normal(size=(24, 50)), 1.0)):
        names = ("params", "rss", "df_effective", "loo_mse")
        same_fit(
            xp.ridge(design, y, alpha, **options),
            mf.ridge(design[rows], y[rows], alpha),
            names=names,
        )


def test_a_fractional_frequency_is_invalid(xp, counted):
    X, y, counts, _ = counted
    weights = counts + np.array([[0], [0.5], [-9], [np.inf]]) * (np.arange(24) == 3).astype(
        float
    ).clip(1e-300)
    weights = np.where(np.arange(24) == 3, weights, counts)
    fit = xp.ols(X, y, weights=weights, weight_type="frequency")
    assert host(fit.status).tolist() == [0, Status.INVALID, Status.INVALID, Status.NONFINITE]


@pytest.mark.core
def test_absolute_weights(xp, dtype, rng):
    (X, y), weights = realistic(rng, (), 12, 2, dtype), rng.uniform(0.5, 2, 12).astype(dtype)
    options, rtol = {"weights": weights, "weight_type": "absolute"}, tolerance(dtype)
    fit, small = xp.ols(X, y, **options), xp.ols(X[:, :1], y, **options)
    model = sm.WLS(y.astype(float), sm.add_constant(X.astype(float)), weights.astype(float))
    expected = model.fit(cov_type="fixed scale", use_t=False)
    close(fit.cov, expected.cov_params(), rtol)
    close(fit.pvalue, expected.pvalues, 20 * rtol)
    close(fit.conf_int(), expected.conf_int(), rtol)
    close(fit.chi2_pvalue, stats.chi2.sf(expected.ssr, 9), rtol)
    loglik = stats.norm.logpdf(expected.resid, 0, weights.astype(float) ** -0.5).sum()
    close([host(fit.loglik), host(fit.aic)], [loglik, 6 - 2 * loglik], rtol)
    close(mf.compare(small, fit).pvalue, expected.pvalues[2], 20 * rtol)
    close(fit.f_pvalue, stats.chi2.sf(2 * host(fit.f), 2), rtol, 1e-30)
    lower, upper = fit.predict_interval(xp.array(X[:2]), "prediction", weights=4.0)
    variance = expected.get_prediction(model.exog[:2]).var_pred_mean + 1 / 4
    close(host(upper) - host(lower), 2 * stats.norm.ppf(0.975) * np.sqrt(variance), rtol)
    assert host(fit.df_inference) == np.inf


def test_absolute_weights_need_no_spare_rows(xp):
    fit = xp.line(
        np.array([0.0, 1]),
        np.array([[1.0, 4], [2, 2]]),
        weights=np.array([4.0, 4]),
        weight_type="absolute",
    )
    close(fit.slope_stderr, [0.5**0.5] * 2)
    close(fit.slope_pvalue, [2 * stats.norm.sf(3 / 0.5**0.5), 1])
    assert host(fit.status).tolist() == [0, Status.CONSTANT_Y]


def test_min_obs(xp, rng):
    X, y = realistic(rng, (2,), 10, 2)
    y[1, :3] = np.nan
    options = {"nan_policy": "omit", "min_obs": 8}
    fits = [
        xp.ols(X, y, **options),
        xp.line(X[..., 0], y, X[0, :, 1], **options),
        xp.pearson(X[..., 0], y, **options),
    ]
    fits.append(xp.grouped(X.reshape(20, 2), y.ravel(), np.arange(20) // 10, 2, **options))
    assert [host(fit.status).tolist() for fit in fits] == [[0, Status.TOO_FEW_ROWS]] * 4
    assert np.isnan(host(fits[0].params)).all(-1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_type": "analytic"}, "'relative', 'frequency' or 'absolute'"),
        ({"weight_type": "absolute", "weights": None}, "needs weights"),
        ({"weight_type": "absolute", "cov_type": "HC1"}, "drop cov_type"),
        ({"weight_type": "frequency", "cov_type": mf.AR1()}, "repeat them"),
        ({"weight_type": "frequency", "cov_type": mf.HAC(1)}, "repeat them"),
        ({"min_obs": -1}, "min_obs"),
    ],
)
def test_options_that_make_no_sense(options, message):
    with pytest.raises(ValueError, match=message):
        mf.line([1, 2, 3], [1, 2, 4], **{"weights": [1, 2, 3]} | options)
