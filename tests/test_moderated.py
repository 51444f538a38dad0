"""Designs that span a constant, and limma's moderated variances."""

import numpy as np
import pytest
import statsmodels.api as sm
from helpers import ROOT, close, host, load, realistic, tolerance

import manyfit as mf

LIMMA = load(ROOT / "tests" / "r" / "limma.json")


def from_r(values):
    return np.array(np.char.replace(np.array(values, str), "NA", "nan"), float)


@pytest.mark.core
@pytest.mark.parametrize("case", ["varied", "gaps", "constant", "alike"])
def test_agrees_with_limma(xp, dtype, case):
    design, found = from_r(LIMMA["design"]), {k: from_r(v) for k, v in LIMMA[case].items()}
    y = found["y"].astype(dtype)

    def moderated(X, y):
        fit = mf.ols(X, y, intercept="given", nan_policy="omit").moderated()
        return fit.tvalue, fit.pvalue, fit.df_inference, fit.df_prior, fit.var_prior

    t, p, df, df_prior, var_prior = map(host, xp.call(moderated, design.astype(dtype), y))
    rtol, kept = tolerance(dtype), ~np.isnan(y).all(1)
    close(df_prior, found["df_prior"], rtol)
    close(var_prior, found["var_prior"], rtol)
    close(df[kept], found["df"][kept], rtol)
    close(t, found["t"], rtol, rtol)
    close(p, found["p"], 10 * rtol, np.finfo(dtype).tiny)


def test_a_moderated_fit_tests_and_indexes_as_a_whole():
    design, y = from_r(LIMMA["design"]), from_r(LIMMA["varied"]["y"])
    fit = mf.line(design[:, 1], y, design[:, 2]).moderated()
    close(fit.slope_tvalue, from_r(LIMMA["varied"]["t"])[:, 1])
    fit = mf.ols(design[:, 1:], y).moderated()
    close(fit.test([0, 1, 0]).pvalue, from_r(LIMMA["varied"]["p"])[:, 1])
    close(fit[5:9].pvalue, from_r(LIMMA["varied"]["p"])[5:9])
    close(fit.test(np.eye(3)[1:2]).statistic, fit.tvalue[:, 1] ** 2)
    close(fit.moderated().tvalue, fit.tvalue)
    assert "moderated" in fit[0].summary()
    with pytest.raises(ValueError, match="classic"):
        mf.ols(design[:, 1:], y, cov_type="HC1").moderated()
    with pytest.raises(AttributeError, match="moderated"):
        _ = mf.ols(design[:, 1:], y).df_prior


def spanning(rng, kind, n=60):
    X, groups = realistic(rng, (), n, 2)[0], np.eye(3)[np.arange(n) % 3]
    parts = {
        "first": [np.ones(n), X],
        "last": [X, np.full(n, 0.25)],
        "dummies": [groups[:, :2], X, groups[:, 2]],
    }
    return np.column_stack(parts[kind])


@pytest.mark.core
@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize(
    ("kind", "cov_type"), [("first", "classic"), ("last", "HC3"), ("dummies", "classic")]
)
def test_a_given_intercept_agrees_with_statsmodels(xp, rng, dtype, kind, cov_type, count):
    X = spanning(rng, kind).astype(dtype)
    y, weights = (
        (X.sum(1) + rng.normal(size=(count, 60))).astype(dtype),
        rng.uniform(1, 2, 60).astype(dtype),
    )
    fit = xp.ols(X, y, weights=weights, intercept="given", cov_type=cov_type)[1]
    expected = sm.WLS(y[1].astype(float), X.astype(float), weights.astype(float), hasconst=True)
    expected = expected.fit(cov_type=cov_type.replace("classic", "nonrobust"), use_t=True)
    pairs = {
        "params": "params",
        "stderr": "bse",
        "pvalue": "pvalues",
        "r2": "rsquared",
        "r2_adj": "rsquared_adj",
    }
    pairs |= {"tss": "centered_tss", "df_resid": "df_resid", "loglik": "llf"}
    for ours, theirs in pairs.items():
        close(getattr(fit, ours), getattr(expected, theirs), tolerance(dtype), 1e-12, ours)
    close(fit.cov, expected.cov_params(), tolerance(dtype))
    assert host(fit.status) == 0 and len(fit.names) == X.shape[1]
    # These new rows do not keep the constant.
    new, contrast = (X[:4] + 1).astype(dtype), np.arange(X.shape[1], dtype=dtype)
    close(fit.predict(xp.array(new)), expected.predict(new), tolerance(dtype))
    close(
        fit.predict_interval(xp.array(new))[0],
        expected.get_prediction(new).conf_int()[:, 0],
        tolerance(dtype),
    )
    close(fit.test(contrast).statistic, expected.t_test(contrast).tvalue.item(), tolerance(dtype))
    if cov_type == "classic":
        close(fit.f, expected.fvalue, tolerance(dtype))


@pytest.mark.parametrize("count", [1, 40])
def test_a_given_intercept_with_trouble(xp, rng, count):
    X, y = spanning(rng, "dummies"), rng.normal(size=(count, 60))
    assert np.all(host(xp.ols(X[:, 1:], y, intercept="given").status) == mf.Status.INVALID)
    assert np.isnan(host(xp.residuals(X[:, 1:], y, intercept="given"))).all()
    fit = xp.ols(np.column_stack([X, X[:, 2] - X[:, 0], np.ones(60)]), y, intercept="given")[0]
    expected = sm.OLS(y[0], X).fit()
    close(fit.params, [*expected.params, np.nan, np.nan])
    close(fit.stderr, [*expected.bse, np.nan, np.nan])
    assert host(fit.status) == mf.Status.RANK_DEFICIENT
    close(xp.residuals(X, y, intercept="given")[0, ...], expected.resid)
    close(
        xp.diagnose(X, y, intercept="given").cooks[0, ...],
        expected.get_influence().cooks_distance[0],
    )
    with pytest.raises(ValueError, match="is for ols"):
        xp.line(X[:, 0], y, intercept="given")
