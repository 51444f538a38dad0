"""What comes after the fit squares again or subtracts. Each case here makes that costly."""

import numpy as np
import oracle
import pytest
import sweep_statistics
from helpers import X5, Y5, close, host, realistic, same_fit

import manyfit as mf
from manyfit import Status

pytestmark = pytest.mark.core


def harsh(dtype, ratio):
    """A ratio that is as hard on `dtype` as the given one is on float32."""
    return ratio if dtype == np.float32 else ratio**2


def precise(dtype):
    return 1e-3 if dtype == np.float32 else 1e-7


def noisy_groups(rng, dtype, noise, levels=0):
    groups = np.repeat(np.arange(len(noise)), 20)
    y = (np.asarray(levels) + rng.normal(size=(20, len(noise))) * noise).T.ravel()
    return np.eye(len(noise), dtype=dtype)[groups, 1:], y.astype(dtype)


@pytest.mark.parametrize("kind", ["HC0", "HC3", "HAC", "cluster"])
def test_a_quiet_group_beside_a_noisy_one(xp, dtype, rng, kind):
    X, y = noisy_groups(rng, dtype, [1, 1, harsh(dtype, 1e4)])
    codes = np.arange(60) // 4
    cov_type = {"HAC": mf.HAC(2), "cluster": mf.Cluster(codes)}.get(kind, kind)
    truth = oracle.inference(X, y, cov_type=kind, lags=2, codes=codes)
    calm = rng.normal(size=60).astype(dtype)
    fit = xp.ols(X, np.stack([calm, y]), cov_type=cov_type)[1]
    assert fit.ok
    close(fit.stderr, truth["stderr"], precise(dtype) / 10)
    close(fit.f, truth["f"], 3 * harsh(dtype, 1e4) * np.finfo(dtype).eps)


@pytest.mark.parametrize("kind", ["HC3", "cluster"])
def test_the_same_in_groups(xp, dtype, rng, kind):
    X, y = noisy_groups(rng, dtype, [1, 1, harsh(dtype, 1e4)])
    codes, calm = np.arange(60) // 4, rng.normal(size=60).astype(dtype)
    cov_type = mf.Cluster(np.tile(codes, 2)) if kind == "cluster" else kind
    arrays = np.vstack([X, X]), np.r_[calm, y], np.arange(120) // 60
    fit = xp.grouped(*arrays, 2, cov_type=cov_type)
    for i, values in enumerate((calm, y)):
        truth = oracle.inference(X, values, cov_type=kind, codes=codes)
        close(fit[i].stderr, truth["stderr"], precise(dtype))


def test_a_wald_test_on_levels_far_apart(xp, dtype, rng):
    levels = np.geomspace(1, harsh(dtype, 1e4), 8)
    X, y = noisy_groups(rng, dtype, levels / 10, levels)
    test = xp.ols(X, y, cov_type="HC3").test(np.eye(8))
    close(test.statistic, oracle.inference(X, y, cov_type="HC3")["wald"], precise(dtype))


@pytest.mark.parametrize("cov_type", ["classic", "HC1"])
def test_a_wald_test_on_columns_of_any_scale(xp, dtype, rng, cov_type):
    X, y = rng.normal(size=(40, 2)), rng.normal(size=40).astype(dtype)
    X = (X * np.array([[1, 1e6], [1, 1e7], [1e-9, 1e14]])[:, None]).astype(dtype)
    L = np.array([[0, 1, 0], [0, 1, 1]])
    truth = [oracle.inference(x, y, cov_type=cov_type, L=L)["wald"] for x in X]
    close(xp.ols(X, y, cov_type=cov_type).test(L).statistic, truth, precise(dtype) / 10)


@pytest.mark.parametrize("repeats", [1, 30_000])
def test_a_variance_that_is_exactly_zero(xp, dtype, repeats):
    x, y = (
        np.repeat([0, 0, 0, 1, 1, 1], repeats),
        np.repeat([0.1, 0.7, 0.3, 0.9, 0.2, 0.6], repeats),
    )
    fit = xp.ols(x.astype(dtype), y.astype(dtype), cov_type=mf.Cluster(x))
    assert host(fit.status) == Status.DEGENERATE_COV
    close(fit.params, [1.1 / 3, 0.2], 1e-5)
    for values in (fit.stderr, fit.pvalue, fit.f, fit.cov, fit.conf_int(), fit.test([1, 1]).pvalue):
        assert np.isnan(host(values)).all()


def test_only_the_degenerate_term_loses_its_inference(xp, dtype, rng):
    # The baseline has one row, so HC0 finds no variance in the intercept.
    X, y = noisy_groups(rng, dtype, [1, 1, 1])
    fit = xp.ols(X[19:], y[19:], cov_type="HC0")
    errors = [y[20:40].std(dtype=float) / 20**0.5, y[40:].std(dtype=float) / 20**0.5]
    assert host(fit.status) == Status.DEGENERATE_COV
    close(fit.stderr, [np.nan, *errors], precise(dtype))
    assert np.isfinite(host(fit.f)) and np.isnan(host(fit.test(np.eye(3)).statistic))
    assert xp.ols(X5.astype(dtype), (0.1 + 0.3 * X5).astype(dtype), cov_type="HC0").ok


def test_compare_on_a_million_rows(xp, rng):
    X = rng.normal(size=(1_000_000, 3)).astype(np.float32)
    y = (5 * X[:, 0] + X[:, 2] + rng.normal(size=len(X))).astype(np.float32)
    A = np.column_stack([np.ones(len(X)), X])
    rss = [np.linalg.lstsq(A[:, used], y.astype(float))[1][0] for used in ([0, 1, 3], slice(None))]
    big = xp.ols(X, y)
    statistic = mf.compare(xp.ols(X[:, [2, 0]], y), big).statistic
    close(statistic, (rss[0] - rss[1]) / rss[1] * (len(X) - 4), 0.02, 0.002)
    close(statistic, host(big.tvalue)[2] ** 2, 1e-4)
    # These columns span the same, but are not those of `big`.
    assert np.isnan(host(mf.compare(xp.ols(X[:, [0, 2]] + X[:, :1], y), big).statistic))


def test_compare_needs_one_response(xp, dtype, rng):
    X, y = realistic(rng, (), 50, 2, dtype)
    big = xp.ols(X, y)
    for other in (np.log(y), y + 1, y * 1.01):
        assert np.isnan(host(mf.compare(xp.ols(X[:, :1], other), big).statistic))
    # A restriction that is no column of `big`.
    tied = mf.compare(xp.ols(X[:, 0] + X[:, 1], y), big)
    close(tied.statistic, oracle.inference(X, y, L=np.array([[0, 1, -1]]))["wald"], 0.01)


@pytest.mark.parametrize("outlier", ["y", "x"])
def test_influence_of_an_outlier(xp, dtype, rng, outlier):
    x = rng.normal(size=30)
    y = 2 * x + 0.3 * rng.normal(size=30)
    calm = x.astype(dtype), y.astype(dtype)
    (y if outlier == "y" else x)[7] = -harsh(dtype, 9999 if outlier == "y" else 3000)
    x, y = x.astype(dtype), y.astype(dtype)
    found = xp.diagnose(np.stack([calm[0], x])[..., None], np.stack([calm[1], y]))[1]
    truth = oracle.influence(x, y)
    for name in ("rstandard", "rstudent", "cooks", "dffits", "leverage", "residuals"):
        close(getattr(found, name), truth[name], precise(dtype), label=name)
    stderr = oracle.inference(x, y, cov_type="HC3")["stderr"]
    close(xp.ols(x, y, cov_type="HC3").stderr, stderr, precise(dtype))


def test_leaving_one_out_of_a_square_ridge_fit(xp, dtype, rng):
    X, y = rng.normal(size=(20, 20)).astype(dtype), rng.normal(size=20).astype(dtype)
    alphas = np.array([10, harsh(dtype, 1e-3), harsh(dtype, 1e-6)], dtype)
    truth = [oracle.ridge(X, y, alpha=alpha) for alpha in alphas.tolist()]
    fit = xp.ridge(X, y, alphas)
    for name in ("loo_mse", "rss"):
        close(getattr(fit, name), [values[name] for values in truth], precise(dtype), label=name)


def test_wide_ridge_with_one_large_column(xp, dtype, rng):
    X, y = rng.normal(size=(20, 50)), rng.normal(size=20).astype(dtype)
    X[:, 3] *= harsh(dtype, 1e5)
    X = X.astype(dtype)
    fit, truth = xp.ridge(X, y, 1.0), oracle.ridge(X, y, alpha=1)
    assert fit.ok
    sizes = np.r_[1, X.std(0)]
    close(host(fit.params) * sizes, truth["params"] * sizes, 0, precise(dtype) / 10)
    close(fit.loo_mse, truth["loo_mse"], precise(dtype))


def test_ridge_without_a_penalty_takes_the_first_independent_columns(xp, dtype, rng):
    X, y = (np.round(rng.normal(size=size) * 8).astype(dtype) for size in ((4, 11), 4))
    X[:, 1], X[:, 3:7] = 2 * X[:, 0], X[:, 2:3] - X[:, :1]
    used, expected = [0, 1, 3, 8], np.full(12, np.nan)
    expected[used] = np.linalg.solve(np.column_stack([np.ones(4), X])[:, used], y)
    fits = xp.ridge(X, y, np.array([0, 2], dtype))
    close(fits[1].params, oracle.ridge(X, y, alpha=2)["params"], precise(dtype))
    for fit in (fits[0], xp.ridge(X, y, 0.0)):
        assert host(fit.status) == Status.RANK_DEFICIENT
        close(fit.params, expected, precise(dtype))
        new = np.vstack([X[:2], X[0] + np.eye(11, dtype=dtype)[9]])
        close(fit.predict(xp.array(new)), [*y[:2], np.nan], precise(dtype), precise(dtype))


def test_estimable_contrasts_under_aliasing(xp, dtype):
    X, y = np.eye(3, dtype=dtype)[[0, 0, 1, 1, 2, 2]], np.array([1, 3, 4, 8, 9, 11], dtype)
    fit = xp.ols(X, y)
    test = fit.test([0, -1, 0, 1])
    close(np.array([host(test.estimate), host(test.stderr)]), [8, 2], 1e-5)
    close(fit.test([[0, -1, 0, 1], [0, -1, 1, 0]]).statistic, 8, 1e-5)
    close(fit.test([1, 0, 0, 1]).estimate, 10, 1e-5)
    # The first level's own coefficient depends on which column is dropped.
    for L in ([0, 1, 0, 0], [1, 0, 0, 0], [[0, -1, 0, 1], [0, 0, 0, 1]]):
        assert np.isnan(host(fit.test(L).statistic))


def test_a_perfect_fit_rejects_what_is_false(xp):
    fit = xp.ols(np.column_stack([X5, Y5]).astype(np.float32), np.float32(X5 + Y5), cov_type="HC0")
    assert fit.ok and host(fit.f) > 1e10
    same_fit(fit, xp.ols(np.float32([X5, Y5]).T, np.float32(X5 + Y5)), 1e-3, ("params", "stderr"))


@pytest.mark.jax
@pytest.mark.parametrize("trouble", ["collinear", "jump"])
def test_derivatives_of_windows(jax, dtype, rng, trouble):
    X, y, weights = rng.normal(size=(90, 2)), rng.normal(size=90), rng.uniform(1, 2, 90)
    if trouble == "collinear":
        X[:, 1] = X[:, 0] + X[:, 1] / harsh(dtype, 1e3)
    else:
        weights[57:66], y[66:], X[66:] = 0, y[66:] + harsh(dtype, 1e4), X[66:] + harsh(dtype, 1e4)
    data, rows = [a.astype(dtype) for a in (X, y, weights)], np.flatnonzero(weights[34:64]) + 34

    def statistics(X, y, weights):
        fit = mf.rolling(X, y, 30, 5, weights=weights)[63]
        return {"params": fit.params[1], "stderr": fit.stderr[1]}

    with jax.enable_x64(dtype == np.float64):
        found = jax.jit(jax.jacrev(statistics, (0, 1, 2)))(*data)
    for i in range(3):
        along = [rng.normal(size=a.shape) * (i == j) for j, a in enumerate(data)]
        truth = oracle.inference(*(a[rows] for a in data), along=[d[rows] for d in along])
        for name, gradients in found.items():
            terms = host(gradients[i]) * along[i]
            close(terms.sum(), truth[name][1], 0, precise(dtype) * np.linalg.norm(terms), name)


@pytest.mark.jax
def test_a_perfect_fit_does_not_spoil_a_gradient(jax, rng):
    X, y = realistic(rng, (2,), 12, 1, np.float32)
    X[0], y[0] = np.arange(12)[:, None], 0.1 * np.arange(12)

    def loss(X, y):
        found, robust = mf.diagnose(X, y), mf.ols(X, y, cov_type="HC3")
        tests = (found.jarque_bera.statistic, found.breusch_pagan.pvalue, found.durbin_watson)
        values = (*tests, found.dffits[:, 0], found.cooks[:, 0], robust.f, robust.stderr[:, 0])
        return sum(v[1] for v in values)

    with jax.enable_x64(False):
        gradients = jax.jit(jax.grad(loss, (0, 1)))(X, y)
    for gradient in map(host, gradients):
        assert np.isfinite(gradient).all() and gradient[1].any() and not gradient[0].any()


def test_generated_statistics():
    worst, absent = sweep_statistics.sweep(np, 72)
    assert max(worst.values()) <= 1 and not absent


@pytest.mark.jax
@pytest.mark.parametrize("model", ["HC3", "cluster", "diagnose", "ridge", "rolling"])
def test_generated_derivatives(jax, model):
    worst, absent = sweep_statistics.sweep(jax.numpy, 6, models=[model], dtypes=[np.float32])
    assert max(worst.values()) <= 1 and not absent


@pytest.mark.parametrize("clusters", [2, 3, 5])
def test_fewer_clusters_than_parameters(xp, dtype, rng, clusters):
    (X, y), codes = realistic(rng, (), 30, 4, dtype), np.arange(30) % clusters
    fit = xp.ols(X, y, cov_type=mf.Cluster(codes))
    A = np.column_stack([np.ones(30), X]).astype(float)
    scores = np.linalg.pinv(A) * (y - A @ np.linalg.lstsq(A, y)[0])
    totals = scores @ np.eye(clusters)[codes]
    close(
        fit.stderr,
        np.sqrt((totals**2).sum(1) * clusters / (clusters - 1) * 29 / 25),
        precise(dtype),
    )
    assert fit.ok and np.isnan(host(fit.test(np.eye(5)).statistic))
    assert np.isnan(host(fit.f)) == (clusters < 5)


def test_an_outlier_in_an_ill_conditioned_fit(xp, dtype, rng):
    X, y = rng.normal(size=(24, 2)), rng.normal(size=24)
    X[:, 1], y[5] = X[:, 0] + X[:, 1] / harsh(dtype, 1e3), harsh(dtype, 3e4)
    X, y = X.astype(dtype), y.astype(dtype)
    close(xp.diagnose(X, y).rstudent, oracle.influence(X, y)["rstudent"], 0.01)
