"""Absorbed effects and two-way clusters."""

import numpy as np
import pytest
from helpers import ROOT, close, host, load, realistic, same_fit, tolerance

import manyfit as mf
from manyfit import Status

sm = pytest.importorskip("statsmodels.api")


def with_dummies(X, y, factors, weights=None):
    keep = ~np.isnan(y) & (np.min(factors, 0) >= 0)
    dummies = np.hstack([codes[keep, None] == np.unique(codes[keep]) for codes in factors])
    u, singular, _ = np.linalg.svd(dummies * 1.0, full_matrices=False)
    A = np.hstack([X[keep], u[:, singular > 1e-9]]).astype(float)
    return sm.WLS(
        y[keep].astype(float),
        A,
        1 if weights is None else weights[keep].astype(float),
        hasconst=True,
    ).fit()


def factors_of(rng, kind):
    firm = rng.integers(0, 30, 200)
    return {
        "one": (firm,),
        "crossed": (rng.integers(0, 5, 200), firm),
        # Three sets of firms that share no worker.
        "sparse": (firm, firm % 3 + 3 * rng.integers(0, 15, 200)),
        "three": (firm, rng.integers(0, 5, 200), firm // 4),
    }[kind]


@pytest.mark.core
@pytest.mark.parametrize("kind", ["one", "crossed", "sparse", "three"])
def test_absorbing_is_fitting_the_dummies(xp, dtype, rng, kind):
    (X, y), factors = realistic(rng, (), 200, 2, dtype), factors_of(rng, kind)
    Y = np.stack([y, y + 10 * np.sin(factors[-1])]).astype(dtype)
    fit, rtol = (
        xp.call(lambda X, Y, *codes: mf.ols(X, Y, absorb=codes), X, Y, *factors),
        tolerance(dtype),
    )
    expected, alone = with_dummies(X, Y[1], factors), with_dummies(X[:, :0], Y[1], factors)
    for ours, theirs in {"params": "params", "stderr": "bse", "pvalue": "pvalues"}.items():
        close(
            host(getattr(fit, ours))[1],
            getattr(expected, theirs)[:2],
            rtol * 50 ** (ours == "pvalue"),
            1e-30,
            label=ours,
        )
    for ours, theirs in {
        "df_resid": "df_resid",
        "r2": "rsquared",
        "r2_adj": "rsquared_adj",
        "loglik": "llf",
    }.items():
        close(host(getattr(fit, ours))[1], getattr(expected, theirs), rtol, label=ours)
    close(host(fit.r2_within)[1], 1 - expected.ssr / alone.ssr, rtol)
    assert fit.names == ("x1", "x2") and host(fit.ok).all()


@pytest.mark.parametrize("kind", ["one", "crossed", "sparse"])
def test_absorbing_with_weights_gaps_and_residuals(xp, rng, kind):
    (X, y), factors, weights = (
        realistic(rng, (2,), 200, 1),
        factors_of(rng, kind),
        rng.uniform(1, 9, 200),
    )
    y[1, factors[-1] == 2], X[1, 7], factors[0][0] = np.nan, np.nan, -1
    options = {"absorb": factors, "weights": weights, "nan_policy": "omit"}
    fit, residuals = xp.ols(X, y, cov_type="HC1", **options), host(xp.residuals(X, y, **options))
    y[1, 7] = np.nan
    for i in range(2):
        expected = with_dummies(X[i], y[i], factors, weights)
        close(host(fit.stderr)[i], expected.HC1_se[:1], 1e-8)
        close(residuals[i, ~np.isnan(residuals[i])], expected.resid, 1e-8, 1e-9)
    demeaned = host(xp.residuals(X[0, :, :0], y[0], **options))
    close(demeaned[1:], with_dummies(X[0, :, :0], y[0], factors, weights).resid, 1e-8, 1e-9)


@pytest.mark.parametrize("kind", ["one", "sparse"])
def test_what_the_effects_explain(xp, rng, kind):
    (X, y), factors = realistic(rng, (), 200, 4), factors_of(rng, kind)
    effect = sum(np.sin(codes) for codes in factors)
    X[:, 0], X[:, 2] = 1e3 + effect, X[:, 1] + 1e6 * effect
    Y = np.stack([y, np.full(200, 0.1), np.where(np.arange(200) == 5, np.nan, y)])
    fit = xp.ols(X, Y, absorb=factors)
    assert host(fit.aliased)[0].tolist() == [True, False, True, False]
    close(host(fit.params)[0, 1::2], with_dummies(X[:, 1::2], y, factors).params[:2], 1e-8)
    deficient = Status.RANK_DEFICIENT
    assert host(fit.status).tolist() == [deficient, deficient | Status.CONSTANT_Y, Status.NONFINITE]


def test_a_long_chain_converges_or_says_that_it_did_not(rng, monkeypatch):
    worker = np.arange(1200) // 4
    firm, (X, y) = worker + np.arange(1200) % 2, realistic(rng, (), 1200, 1)
    fit, expected = mf.ols(X, y, absorb=(worker, firm)), with_dummies(X, y, (worker, firm))
    close([*fit.params, *fit.stderr], [expected.params[0], expected.bse[0]], 1e-9)
    monkeypatch.setattr("manyfit._models.factors.MOST_STEPS", 20)
    fit = mf.ols(X, y, absorb=(worker, firm))
    assert fit.status == Status.NOT_CONVERGED and np.isnan(fit.params).all()
    assert (
        "NOT_CONVERGED" in fit.summary()
        and np.isnan(mf.residuals(X, y, absorb=(worker, firm))).all()
    )


@pytest.mark.parametrize("effects", ["firm", "firm + year", "year + g"])
@pytest.mark.parametrize("clusters", [None, "firm", "h", "firm + year"])
@pytest.mark.filterwarnings("ignore:::pyfixest")
def test_against_pyfixest(panel, rng, effects, clusters):
    pf = pytest.importorskip("pyfixest")
    panel = panel.assign(
        firm=rng.integers(0, 25, 120), year=rng.integers(0, 12, 120), h=rng.integers(0, 9, 120)
    )
    spec, ways = f"y ~ x + z | {effects}", (clusters or "").split(" + ")
    expected = pf.feols(
        spec, panel, {"CRV1": clusters} if clusters else "iid", weights="w", fixef_rm="none",
        ssc=pf.ssc(G_df="conventional"),
    )  # fmt: skip
    cov_type = "classic" if not clusters else (mf.Cluster, mf.TwoWayCluster)[len(ways) - 1](*ways)
    fit = mf.formula(spec, panel, weights="w", cov_type=cov_type)
    close(fit.params, expected.coef(), 1e-5)
    close(fit.conf_int(), expected.confint(), 1e-5)
    assert "absorbed" in fit.summary() and "r2_within" in fit.to_frame("model")


@pytest.mark.core
@pytest.mark.parametrize("kind", ["plain", "weighted"])
def test_two_way_clusters_agree_with_r(xp, dtype, kind):
    found = load(ROOT / "tests" / "r" / "clusters.json")
    x, z, w, a, b, y = map(np.array, found["data"].values())
    X, y, weights = (
        np.column_stack([x, z]).astype(dtype),
        y.astype(dtype),
        w if kind == "weighted" else None,
    )
    fit, cov = (
        xp.ols(X, y, weights=weights, cov_type=mf.TwoWayCluster(a, mf.Cluster(b, 900))),
        np.array(found[kind]),
    )
    close(fit.cov, cov, tolerance(dtype))
    slopes = host(fit.params)[1:]
    # The weighted covariance is positive definite, and the other is not.
    wald = slopes @ np.linalg.solve(cov[1:, 1:], slopes) / 2 if kind == "weighted" else np.nan
    close(
        [host(fit.f), host(fit.test(np.eye(3, dtype=dtype)[1:]).statistic)],
        [wald] * 2,
        tolerance(dtype),
    )
    assert host(fit.df_inference) == 6


def test_two_way_clusters_in_groups_and_with_covariates(xp, rng):
    (X, y), (a, b, groups) = realistic(rng, (), 300, 2), rng.integers(0, [[12], [9], [2]], (3, 300))
    y += np.sin(a) * X[:, 0] + np.cos(b) * X[:, 1]
    rows, cov_type = groups == 1, mf.TwoWayCluster(a, b)
    expected = mf.ols(X[rows], y[rows], cov_type=mf.TwoWayCluster(a[rows], b[rows]))
    same_fit(xp.grouped(X, y, groups, 2, cov_type=cov_type)[1], expected)
    close(
        xp.line(X[:, 1], y, X[:, 0], cov_type=cov_type).slope_stderr,
        mf.ols(X, y, cov_type=cov_type).stderr[2],
    )


def test_a_negative_two_way_variance_is_degenerate(xp):
    a, b = np.divmod(np.arange(16), 4)
    fit = xp.ols(np.empty((16, 0)), (-1.0) ** (a + b), cov_type=mf.TwoWayCluster(a, b))
    assert host(fit.status) == Status.DEGENERATE_COV and np.isnan(host(fit.stderr)).all()


def test_what_absorbing_refuses(panel):
    for call, error, message in [
        (lambda: mf.formula("y ~ x | g", panel, cov_type="HC3"), ValueError, "HC1"),
        (lambda: mf.formula("y ~ x | g", panel).predict(panel), AttributeError, "residuals"),
        (lambda: mf.formula("y ~ x | g", panel, by="h"), ValueError, "neither by"),
        (lambda: mf.formula("y ~ x | log(z)", panel), ValueError, "columns whose effects"),
        (lambda: mf.formula("y ~ 1 | g", panel), ValueError, "residuals"),
        (lambda: mf.formula("y ~ w | g | x ~ z", panel), ValueError, "instrumental"),
        (lambda: mf.formula("y ~ w + [x ~ z]", panel), ValueError, "instrumental"),
        (lambda: mf.ols(panel.x, panel.y, absorb=panel.w), TypeError, "integer codes"),
    ]:
        with pytest.raises(error, match=message):
            call()
