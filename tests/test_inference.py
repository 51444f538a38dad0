"""Inference against statsmodels, SciPy and simulation."""

import numpy as np
import pytest
from helpers import X5, Y5, close, exact, host, realistic, same_fit, tolerance

import manyfit as mf
from manyfit import Status


@pytest.fixture
def sm():
    return pytest.importorskip("statsmodels.api")


@pytest.mark.core
@pytest.mark.parametrize("kind", ["classic", "HC3"])
def test_tests_and_intervals(xp, dtype, rng, sm, kind):
    X, y = realistic(rng, (2,), 40, 3, dtype)
    weights, rtol = rng.uniform(0.5, 2, 40).astype(dtype), tolerance(dtype)
    fit = xp.ols(X, y, weights=weights, cov_type=kind)
    model = sm.WLS(y[1].astype(float), sm.add_constant(X[1].astype(float)), weights.astype(float))
    peer = model.fit(cov_type=kind.replace("classic", "nonrobust"), use_t=True)
    close(host(fit.cov)[1], peer.cov_params(), rtol, rtol / 100)
    close(host(fit.conf_int(0.9))[1], peer.conf_int(0.1), rtol)
    close([host(fit.f)[1], host(fit.f_pvalue)[1]], [peer.fvalue, peer.f_pvalue], 30 * rtol)

    L, value = np.array([[0, 1, -1, 0], [1, 20, 20, 20.0]]), np.array([0.1, 140])
    joint, expected = fit.test(L, value)[1], peer.f_test((L, value))
    close(
        [host(joint.statistic), host(joint.pvalue)], [expected.fvalue, expected.pvalue], 10 * rtol
    )
    assert (host(joint.df_num), host(joint.df_den), joint.estimate) == (2, 36, None)
    single, expected = fit.test(L[0], 0.1)[1], peer.t_test((L[:1], 0.1))
    actual = [host(getattr(single, name)) for name in ("estimate", "stderr", "statistic", "pvalue")]
    close(
        actual,
        np.ravel(
            [np.ravel(v) for v in (expected.effect, expected.sd, expected.tvalue, expected.pvalue)]
        ),
        10 * rtol,
    )
    band = peer.get_prediction(model.exog[:3], weights=1.0).conf_int()
    close(
        np.stack([host(end)[1] for end in fit.predict_interval(xp.array(X[1, :3]))], -1), band, rtol
    )


def test_hac_and_clusters(xp, rng, sm):
    X, y = realistic(rng, (2,), 60, 2)
    codes = rng.integers(0, 8, (2, 60)) * 1000
    model = sm.OLS(y[1], sm.add_constant(X[1]))
    peer = model.fit(cov_type="cluster", cov_kwds={"groups": codes[1]}, use_t=True)
    for given in (codes, codes[1]):
        fit = xp.ols(X, y, cov_type=mf.Cluster(given))[1]
        close(fit.cov, peer.cov_params(), 1e-8)
        close(fit.pvalue, peer.pvalues, 1e-8)
        assert host(fit.df_inference) == 7
    assert (
        host(mf.ols(X, y, cov_type=mf.Cluster(codes // 1000, 7)).status).tolist()
        == [Status.INVALID] * 2
    )
    assert mf.ols(X[0], y[0], cov_type=mf.Cluster([0] * 60)).status == Status.TOO_FEW_ROWS
    assert np.isnan(mf.ols(X[0], y[0], cov_type=mf.Cluster([0, 1] * 30)).f)

    # A removed row keeps its place, as does a row of zeros.
    weights = np.float64(rng.random(60) > 0.2)
    peer = sm.OLS(y[1] * weights, model.exog * weights[:, None]).fit(
        cov_type="HAC", cov_kwds={"maxlags": 5}
    )
    close(xp.ols(X, y, weights=weights, cov_type=mf.HAC(5))[1].cov, peer.cov_params(), 1e-8)


@pytest.mark.parametrize(
    "cov_type", ["HC3", mf.HAC(3), mf.Cluster(np.arange(40) // 4)], ids=["HC3", "HAC", "cluster"]
)
def test_robust_errors_on_a_quadratic_in_years(xp, rng, cov_type):
    years, y = np.arange(1981.0, 2021), rng.normal(size=40)
    raw = xp.ols(np.column_stack([years, years**2]), y, cov_type=cov_type)
    # The curvature and the joint test do not depend on where the years start.
    centred = mf.ols(np.column_stack([years - 2000, (years - 2000) ** 2]), y, cov_type=cov_type)
    close(host(raw.stderr)[2], centred.stderr[2], 1e-11)
    close(raw.f, centred.f, 1e-11)
    close(raw.test(np.eye(3)[1:]).statistic, centred.f, 1e-10)


def test_compare(xp, rng, sm):
    X, y = realistic(rng, (2,), 30, 3)
    small, big = xp.ols(X[..., :1], y), xp.ols(X, y)
    peers = [sm.OLS(y[0], sm.add_constant(design)).fit() for design in (X[0], X[0, :, :1])]
    test = mf.compare(small, big)[0]
    close(
        [host(test.statistic), host(test.pvalue), host(test.df_num)],
        peers[0].compare_f_test(peers[1]),
    )
    close(mf.compare(big, small).pvalue, [np.nan] * 2)
    close(mf.compare(mf.ols(X[:, 1:, :1], y[:, 1:]), mf.ols(X, y)).statistic, [np.nan] * 2)
    with pytest.raises(ValueError, match="classic"):
        mf.compare(mf.ols(X5, Y5, cov_type="HC0"), mf.ols(X5, Y5))


def test_pearson(xp, rng):
    stats = pytest.importorskip("scipy.stats")
    x, y = rng.normal(size=(2, 6, 15))
    actual, expected = xp.pearson(x, x + y), stats.pearsonr(x, x + y, axis=-1)
    close(actual.r, expected.statistic)
    close(actual.pvalue, expected.pvalue)
    close(actual.conf_int(0.9), np.transpose(expected.confidence_interval(0.9)))
    close(mf.pearson([1, 2, 3], [1, 3, 2]).conf_int(), [-1, 1])


def test_fdr(xp, rng):
    stats = pytest.importorskip("scipy.stats")
    p = rng.random((4, 50)).round(2) ** 3
    close(xp.fdr(p, axis=0), stats.false_discovery_control(p, axis=0))
    p[p > 0.8] = np.nan
    expected = np.full(p.shape, np.nan)
    expected[p == p] = stats.false_discovery_control(p[p == p])
    close(xp.fdr(p), expected)
    close(mf.fdr([]), [])


@pytest.mark.core
def test_diagnostics(xp, dtype, rng, sm):
    X, y = realistic(rng, (), 50, 2, dtype)
    Y, rtol = np.column_stack([y, y + rng.normal(size=50).astype(dtype)]), tolerance(dtype)
    # Padding at the end changes nothing.
    actual = xp.diagnose(
        np.vstack([X, X[:3]]),
        np.vstack([Y, np.full((3, 2), np.nan, dtype)]),
        axis=0,
        nan_policy="omit",
    )
    peer = sm.OLS(Y[:, 1].astype(float), sm.add_constant(X.astype(float))).fit()
    influence = peer.get_influence()
    for name, expected in {
        "residuals": peer.resid,
        "leverage": influence.hat_matrix_diag,
        "rstandard": influence.resid_studentized_internal,
        "rstudent": influence.resid_studentized_external,
        "cooks": influence.cooks_distance[0],
        "dffits": influence.dffits[0],
    }.items():
        close(host(getattr(actual, name))[:, 1], [*expected, *[np.nan] * 3], rtol, rtol / 10, name)
    close(actual[1].fitted, [*peer.fittedvalues, *peer.fittedvalues[:3]], rtol)
    close(actual[1].durbin_watson, sm.stats.durbin_watson(peer.resid), rtol)
    for test, expected in [
        (actual.jarque_bera, sm.stats.jarque_bera(peer.resid)),
        (actual.breusch_pagan, sm.stats.het_breuschpagan(peer.resid, peer.model.exog)),
    ]:
        close([host(test.statistic)[1], host(test.pvalue)[1]], expected[:2], rtol)


def test_prediction_intervals_need_weights_and_classic_errors():
    weighted = mf.line(X5, Y5, weights=X5)
    with pytest.raises(ValueError, match="needs weights"):
        weighted.predict_interval([1.0], "prediction")
    with pytest.raises(ValueError, match="classic"):
        mf.line(X5, Y5, cov_type="HC1").predict_interval([1.0], "prediction")
    mean, new = (
        weighted.predict_interval([1, 2]),
        weighted.predict_interval([1, 2], "prediction", weights=[1, 4]),
    )
    # qt(0.975, 3)
    extra = (2 * 3.182446305283708 * exact(X5, Y5, X5).rse) ** 2 / np.array([1, 4])
    close(np.subtract(*new) ** 2 - np.subtract(*mean) ** 2, extra)


def test_intervals_cover_and_null_pvalues_are_uniform(xp, rng):
    fits, X = 40_000, realistic(rng, (), 12, 2)[0]
    y = 3 + rng.normal(size=(fits, 13))
    fit = xp.ols(X, y[:, :12])
    ends, (lower, upper) = (
        host(fit.conf_int()),
        map(host, fit.predict_interval(xp.array(X[:1]), "prediction")),
    )
    close(((ends[..., 0] < [3, 0, 0]) & (ends[..., 1] > [3, 0, 0])).mean(0), 0.95, atol=0.004)
    close(((lower < y[:, 12:]) & (y[:, 12:] < upper)).mean(), 0.95, atol=0.004)
    for pvalues in (host(fit.pvalue)[:, 1], host(fit.f_pvalue)):
        # Kolmogorov's bound at the 0.1% level
        close(np.sort(pvalues), np.linspace(0, 1, fits), 0, 1.95 / fits**0.5)


def test_statistics_without_an_aliased_column_are_as_if_it_were_absent(xp, rng):
    X, y = realistic(rng, (), 30, 3)
    fit = xp.ols(np.insert(X, 2, X[:, 0] - X[:, 1], axis=1), y, cov_type="HC2")
    plain = mf.ols(X, y, cov_type="HC2")
    same_fit(fit, plain, names=("f", "f_pvalue", "r2_adj", "bic", "rank"))
    close(fit.vif, np.insert(plain.vif, 2, np.nan))
    close(fit.anova_ss, np.insert(plain.anova_ss, 2, np.nan))
    close(fit.cov, np.insert(np.insert(plain.cov, 3, np.nan, 0), 3, np.nan, 1))
