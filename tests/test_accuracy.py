"""A fit marked ok is as accurate as its data allows. The oracle is rational arithmetic."""

import numpy as np
import pytest
from helpers import X5, Y5, agrees_with_exact, close, discounted, exact, host
from sweep import bound_ratio, conditioned, kahan
from sweep_large import generate, worst_ratio

import manyfit as mf
from manyfit import Status


@pytest.mark.core
@pytest.mark.parametrize("family", [conditioned, kahan])
def test_condition_numbers_from_one_to_the_limit(xp, dtype, rng, family):
    eps = np.finfo(dtype).eps
    conditions = np.geomspace(1, 1 / eps, 70)
    X = np.array([family(rng, 24, 5, condition) for condition in conditions]).astype(dtype)
    y = (X.sum(-1) + 10 ** rng.uniform(-7, 0, (70, 1)) * rng.normal(size=(70, 24))).astype(dtype)
    fit = xp.ols(X, y)
    ok, params, stderr = host(fit.ok), host(fit.params), host(fit.stderr)
    fitted = host(fit.predict(X))
    assert ok[conditions < 0.001 / eps].all()
    assert (host(fit.status)[~ok] == Status.RANK_DEFICIENT).all()
    for i in np.flatnonzero(ok):
        assert bound_ratio(X[i], y[i], params[i], stderr[i], fitted[i]) <= 1, conditions[i]


@pytest.mark.core
@pytest.mark.parametrize(
    ("fits", "n", "p", "intercept"), [(120, 700, 3, False), (1000, 60, 30, True)]
)
def test_batches_on_the_verge_of_aliasing(xp, rng, fits, n, p, intercept):
    conditions = np.geomspace(1e5, 1e7, fits)
    X = np.float32(
        [conditioned(rng, n, p, condition) + 0.05 * intercept for condition in conditions]
    )
    y = np.float32(X.sum(-1) + 10 ** rng.uniform(-8, -2, (fits, 1)) * rng.normal(size=(fits, n)))
    fit = xp.ols(X, y, intercept=intercept)
    assert host(fit.ok)[conditions < 3e5].all()
    assert worst_ratio(fit, X, y, intercept=intercept) <= 1


@pytest.mark.parametrize("seed", [425, 4207])
def test_wide_weighted_designs_near_aliasing(xp, seed):
    X, y, weights = generate(np.random.default_rng(seed), 20, 100, 30, False, True)
    assert worst_ratio(xp.ols(X, y, weights=weights), X, y, weights) <= 1


@pytest.mark.core
def test_rounded_dependence_is_found(xp, dtype, rng):
    celsius, start = (rng.normal(15, 8, (2, 200, 60)) * [[[1]], [[1e5]]]).astype(dtype)
    other = rng.normal(size=(200, 60)).astype(dtype)
    designs = [
        [celsius, other, celsius * dtype(1.8) + 32, start],
        [celsius + dtype(273.15), other, celsius, start],
        [start, start + celsius, celsius, other],
    ]
    fit = xp.ols(
        np.moveaxis(np.array(designs), 1, -1), celsius + other + rng.normal(size=60).astype(dtype)
    )
    assert (host(fit.aliased) == [False, False, False, True, False]).all()


@pytest.mark.core
def test_float32_data_as_gpu_users_have_it(xp, rng):
    years, noise = np.arange(1981, 2021), rng.normal(size=40)
    kelvin = np.float32(288 + 0.02 * (years - 2000) + 0.1 * noise)
    for X in (
        np.float32(years),
        np.float32([years, years**2]).T,
        np.int32(1_700_000_000 + 3 * years),
    ):
        fit = xp.ols(X, kelvin)
        assert host(fit.params).dtype == np.float32 and host(fit.ok)
        agrees_with_exact(fit, X, kelvin, 1e-4)
    # Each group spans a minute, and they are years apart.
    seconds = np.int32(1_600_000_000 + 10**8 * (years % 2) + years)
    fit = xp.grouped(seconds, kelvin, years % 2, 2)
    agrees_with_exact(fit[1], seconds[::2], kelvin[::2], 1e-4)
    agrees_with_exact(
        xp.ols(kelvin, seconds - 10**8 * np.int32(years % 2)), kelvin, 1_600_000_000 + years, 1e-4
    )


@pytest.mark.core
def test_float32_sums_over_ten_million_rows(xp, rng):
    x = rng.random(10_000_000, np.float32) + 280
    y = 0.5 * x + rng.random(x.size, np.float32)
    slope, intercept = np.polyfit(x.astype(float) - 280, y.astype(float), 1)
    rse = np.std(y - slope * (x.astype(float) - 280) - intercept)
    fits = [xp.line(x, y)]
    if xp.name != "strict":
        fits += [
            xp.grouped(x, y, np.zeros(x.size, np.int32), 1)[0],
            xp.ols(x, np.column_stack([y, y]), axis=0)[1],
        ]
    for fit in fits:
        close([host(fit.params)[1], host(fit.rse), host(fit.nobs)], [slope, rse, 1e7], 2e-5)


@pytest.mark.core
@pytest.mark.parametrize("cov_type", ["classic", "HC0", "cluster"])
def test_float32_sums_of_a_large_group_among_small_ones(xp, rng, cov_type):
    # Terms of a few values make rounding errors that all go one way.
    n = 20_000 if xp.name == "strict" else 400_000
    x, clusters = np.float32(1.1) * (rng.random(n) < 0.3), rng.integers(0, 40, n)
    y = np.float32(2 + x + rng.choice([-0.7, 0.7], n) + clusters / 40)
    groups = np.where(np.arange(n) % 8 == 0, 1 + np.arange(n) // 200, 0)
    cov_type = mf.Cluster(clusters, 40) if cov_type == "cluster" else cov_type
    fit = xp.grouped(x, y, groups, 2 + n // 200, cov_type=cov_type)[0]

    A, own = np.column_stack([np.ones(n), x])[groups == 0], y[groups == 0]
    params, (rss,), *_ = np.linalg.lstsq(A, own.astype(float))
    bread, scores = np.linalg.inv(A.T @ A), A * (own - A @ params)[:, None]
    if isinstance(cov_type, mf.Cluster):
        scores = np.eye(40)[clusters[groups == 0]].T @ scores
        scores *= np.sqrt(40 / 39 * (len(A) - 1) / (len(A) - 2))
    cov = bread * rss / (len(A) - 2) if cov_type == "classic" else bread @ scores.T @ scores @ bread
    close(fit.params, params, 2e-5)
    close(fit.stderr, np.sqrt(np.diag(cov)), 2e-5)


def test_nanosecond_timestamps(xp):
    for kind in (np.int64, np.uint64):
        x = kind(17 * 10**17) + X5.astype(kind)
        fit = xp.line(x, Y5)
        close(
            [host(fit.slope), host(fit.r2), host(fit.predict(x[:1]))[0]],
            [1.3, 0.79716981, 1.8],
            1e-8,
        )


@pytest.mark.core
def test_nanoseconds_in_float32_are_right_or_flagged(xp, rng):
    spans = 10 ** np.arange(3, 12)[:, None]
    steps = rng.integers(0, spans, (9, 200))
    times, y = 1_700_000_000_123_456_789 + steps, np.float32(3 * steps / spans)
    fit = mf.line(times, xp.array(y))
    ok = host(fit.ok)
    assert ok[spans[:, 0] >= 10**7].all()
    close(host(fit.predict(times))[ok], y[ok], atol=2e-3)


@pytest.mark.core
def test_residuals_of_an_ill_conditioned_design(xp, dtype, rng):
    x, eps = rng.random(50), np.finfo(dtype).eps
    X = np.column_stack([x, x + 10 + 1000 * eps * rng.normal(size=50)]).astype(dtype)
    y = (2 * x + 1000 * eps * rng.normal(size=50)).astype(dtype)
    params = exact(X, y).params
    close(xp.diagnose(X, y).residuals, y - params[0] - X @ params[1:], 0, 16 * eps)


def test_fitted_values_where_later_columns_undo_an_ill_conditioned_pair(xp, rng):
    a, b, y = rng.normal(size=(3, 20))
    X = np.column_stack([a, a + 1 + 1e-9 * b, b + 1e-3 * y])
    params = exact(X, a + X[:, 2]).params
    close(xp.ols(X, a + X[:, 2]).predict(X), params[0] + X @ params[1:], 0, 1e-12)


def test_fitted_values_of_one_design_near_aliasing(xp, rng):
    # The last response is redone in doubled precision, and with it the design that all share.
    X = conditioned(rng, 7, 4, 1e12) + np.eye(4)[0]
    y = np.vstack([rng.normal(size=(30, 7)), X[:, 0]])
    fit = xp.ols(X, y)
    results = [host(values) for values in (fit.params, fit.stderr, fit.predict(X))]
    assert max(bound_ratio(X, y[i], *(values[i] for values in results)) for i in range(30)) <= 1


def test_extreme_weights(xp, rng):
    X, y = rng.normal(size=(20, 2)), rng.normal(size=20)
    weights = 10 ** rng.uniform(-8, 8, 20)
    agrees_with_exact(xp.ols(X, y, weights=weights), X, y, 1e-9, weights=weights)


@pytest.mark.parametrize("window", [160, 600, None])
def test_windows_with_wild_rows_of_little_weight(xp, dtype, rng, window):
    x, y, weights = discounted(rng, dtype)
    rows, rtol = slice(801 - (window or 801), 801), 2000 * np.finfo(dtype).eps
    fit = xp.rolling(x, y, window, weights=weights)[800]
    agrees_with_exact(fit, x[rows], y[rows], rtol, weights=weights[rows])


def test_a_level_that_follows_a_gap_leaves_earlier_windows_alone(xp, rng):
    x, y = rng.normal(size=(2, 50, 24)).astype(np.float32)
    y[:, 12:20], y[:, 20:] = np.nan, 200
    fit = xp.rolling(x[..., None], y, 12, 3, nan_policy="omit")[:, 12]
    for i, params in enumerate(host(fit.params)):
        close(params, exact(x[i, 1:12], y[i, 1:12]).params, 0, 3e-6)


def test_neighbours_blocks_and_threads_do_not_matter(rng, monkeypatch):
    X, y = rng.normal(size=(3000, 30, 3)) + 100, rng.normal(size=(3000, 30))
    X[::7, :, 2] = X[::7, :, 1] + 1e-7 * X[::7, :, 2]
    whole = mf.ols(X, y)
    monkeypatch.setattr("manyfit._backends.on_numpy.NumpyBackend.block_bytes", 20_000)
    for threads in (1, 3):
        with mf.thread_limit(threads):
            close((mf.ols(X, y).params - whole.params) / whole.stderr, 0, atol=1e-12)
    for i in (0, 1):
        close(mf.ols(X[i], y[i]).stderr[1:], whole.stderr[i, 1:], 1e-12)
        close(whole.stderr[i, 1:], exact(X[i], y[i]).stderr[1:], 1e-12)


@pytest.mark.core
def test_a_nearly_perfect_fit_with_one_huge_row(xp, rng):
    X = np.float32(1 + 0.1 * rng.normal(size=(200, 250, 2)))
    X[:, 0] *= 3000
    y = np.float32(X.astype(float) @ [20, 30] + 1e-3 * rng.normal(size=(200, 250)))
    assert worst_ratio(xp.ols(X, y, intercept=False), X, y, intercept=False) <= 1
