"""Ridge against scikit-learn and against refitting."""

import numpy as np
import pytest
from helpers import close, host, realistic, same_fit, tolerance

import manyfit as mf
from manyfit import Status

linear_model = pytest.importorskip("sklearn.linear_model")


@pytest.mark.core
@pytest.mark.parametrize(("n", "p"), [(30, 4), (12, 40)])
def test_several_outputs_and_penalties(xp, dtype, rng, n, p):
    X, y = realistic(rng, (), n, p, dtype)
    Y, alphas = (y + rng.normal(size=(2, n))).astype(dtype), np.array([0.01, 1, 300], dtype)
    fit, rtol = xp.ridge(X, Y, alphas[:, None]), 10 * tolerance(dtype)
    X, Y = X.astype(float), Y.astype(float)
    errors = linear_model.RidgeCV(alphas.astype(float), store_cv_results=True, gcv_mode="svd").fit(
        X, Y.T
    )
    close(fit.loo_mse, errors.cv_results_.mean(0).T, rtol)
    singular = np.linalg.svd(X - X.mean(0), compute_uv=False) ** 2
    for i, alpha in enumerate(alphas.tolist()):
        peer = linear_model.Ridge(alpha, solver="svd").fit(X, Y.T)
        close(fit[i].params, np.column_stack([peer.intercept_, peer.coef_]), rtol, rtol)
        close(fit[i].predict(xp.array(X[:4].astype(dtype) + 1)), peer.predict(X[:4] + 1).T, rtol)
        close(fit[i].rss, ((peer.predict(X).T - Y) ** 2).sum(1), 10 * rtol)
        close(host(fit[i].r2).mean(), peer.score(X, Y.T), rtol)
        close(fit[i].df_effective, 1 + (singular / (singular + alpha)).sum(), rtol)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("p", [3, 25])
def test_weights_gaps_and_leaving_one_out(xp, rng, p, intercept):
    X, y = realistic(rng, (), 14, p)
    weights = rng.uniform(0.5, 2, 14)
    weights[0], X[0], y[1] = 0, np.inf, np.nan
    fit = xp.ridge(X, y, 0.7, weights=weights, nan_policy="omit", intercept=intercept)

    def refit(rows):
        return linear_model.Ridge(0.7, fit_intercept=intercept, solver="svd").fit(
            X[rows], y[rows], weights[rows]
        )

    rows = np.arange(2, 14)
    close(host(fit.params)[intercept:], refit(rows).coef_, 1e-8)
    errors = [y[i] - refit(rows[rows != i]).predict(X[i : i + 1])[0] for i in rows]
    close(fit.loo_mse, np.mean(weights[rows] * np.square(errors)), 1e-8)


def test_a_tiny_penalty_aliases_nothing(xp, rng):
    X, y = realistic(rng, (), 20, 1)
    slope = np.polyfit(X[:, 0], y, 1)[0]
    fit = xp.ridge(np.hstack([X, X]), y, np.array([1e-9, 1e-18, 1e-300, 0]))
    close(host(fit.params)[[0, 3], 1:], [[slope / 2] * 2, [slope, np.nan]])
    # Under a penalty near rounding, the data determine only the sum of the two.
    close(host(fit.params)[1:3, 1:].sum(1), slope, 1e-12)
    assert host(fit.status).tolist() == [0, 0, 0, Status.RANK_DEFICIENT]


def test_no_penalty_is_ols(rng):
    for n in (20, 4):
        X, y = realistic(rng, (), n, 6)
        same_fit(mf.ridge(X, y, 0), mf.ols(X, y), names=("params", "r2"))


def test_wide_fits_with_one_large_column(xp, dtype, rng):
    eps, X, y = np.finfo(dtype).eps, rng.normal(size=(8, 20, 60)), rng.normal(size=20).astype(dtype)
    X[..., 0] *= np.geomspace(1, 10 / eps, 8)[:, None]
    X = X.astype(dtype)
    fit = xp.ridge(X, y, 1.0)
    assert host(fit.ok).all()
    for i in range(8):
        # The penalty is 60 more rows.
        centred = X[i] - X[i].mean(0, dtype=float)
        q, r = np.linalg.qr(np.vstack([centred, np.eye(60)]))
        slopes, sizes = np.linalg.solve(r, q[:20].T @ y), centred.std(0)
        close(host(fit.params)[i, 1:] * sizes, slopes * sizes, 0, 300 * eps)
        close(host(fit.df_effective)[i], 1 + (q[:20] ** 2).sum(), 300 * eps)


@pytest.mark.core
def test_float32_sums_over_a_million_columns(xp, rng):
    X, y = np.float32(rng.choice([0, 1.1, 2.2], (3, 1_000_000))), np.float32([1, 2, 4])
    rows = X.astype(float)
    slopes = np.linalg.solve(rows @ rows.T + np.eye(3), y) @ rows
    close(xp.ridge(X, y, 1.0, intercept=False).params, slopes, 0, 3e-5 * slopes.max())


def test_wide_fits_get_their_status(xp, rng):
    X, y = realistic(rng, (5,), 6, 10)
    weights = np.ones((5, 6))
    X[0, 0, 0], y[1], weights[2, 0], weights[3] = np.nan, 2.0, -1, 0
    fit = xp.ridge(X, y, 1.0, weights=weights)
    expected = [Status.NONFINITE, Status.CONSTANT_Y, Status.INVALID, Status.TOO_FEW_ROWS, 0]
    assert host(fit.status).tolist() == expected
    assert np.isnan(host(fit.params)).all(-1).tolist() == [True, False, True, True, False]


@pytest.mark.core
@pytest.mark.parametrize(
    ("n", "p", "alpha"), [(40, 3, 2.0), (40, 3, 1e-4), (40, 3, 1e7), (9, 20, 2.0)]
)
def test_without_the_leave_one_out_pass(xp, dtype, rng, n, p, alpha):
    X, y = realistic(rng, (3,), n, p, dtype)
    y[1], X[2, :, 1] = X[1].sum(-1), X[2, :, 0]
    fit = xp.ridge(X, y, alpha, intercept=False, loo=False)
    u, singular, _ = np.linalg.svd(X.astype(float), full_matrices=False)
    shares = singular**2 / (singular**2 + alpha)
    residuals = y - np.matvec(u, shares * np.vecmat(y, u))
    close(fit.rss, (residuals**2).sum(-1), tolerance(dtype), 1e-7 if dtype == np.float32 else 1e-18)
    close(fit.df_effective, shares.sum(-1), tolerance(dtype))
    with pytest.raises(AttributeError, match="loo=True"):
        _ = fit.loo_mse
    assert "loo_mse" not in repr(fit[0])


@pytest.mark.parametrize("alphas", [[0.5], [0.01, 1, 300], [0, 1, 300]], ids=str)
def test_a_linear_probe(xp, rng, alphas):
    X, y = realistic(rng, (), 300, 60, np.float32)
    X, weights = X + 30 * X[:, :1], np.float32(rng.integers(0, 3, 300))
    Y = np.float32([y, rng.normal(size=300), np.full(300, 2)])
    fit = xp.ridge(X, Y, np.float32(alphas)[:, None], weights=weights)
    assert host(fit.status).tolist() == [[0, 0, Status.CONSTANT_Y]] * len(alphas)
    A, root = np.column_stack([np.ones(300), X]), np.sqrt(weights.astype(float))
    for i, alpha in enumerate(alphas):
        q, r = np.linalg.qr(np.vstack([A * root[:, None], alpha**0.5 * np.eye(61)[1:]]))
        params = np.linalg.solve(r, q[:300].T @ (Y * root).T).T
        errors = root * (Y - params @ A.T) / (1 - (q[:300] ** 2).sum(1))
        close(fit[i].params, params, 1e-4, 1e-6)
        close(fit[i].loo_mse, (errors**2).sum(1) / np.count_nonzero(weights), 1e-4, 1e-9)


def test_a_path_shares_one_decomposition(rng, monkeypatch):
    X, y = realistic(rng, (), 50, 4)
    expected = [linear_model.Ridge(alpha).fit(X, y).coef_ for alpha in (1, 2, 3)]
    monkeypatch.delattr("manyfit._models.ridge_path.solve_ridge")
    close(mf.ridge(X, y, [1, 2, 3]).params[:, 1:], expected)


def test_trouble_on_a_path_touches_only_its_own_fits(xp, dtype, rng):
    X, y = realistic(rng, (), 30, 2, dtype)
    Y = np.stack([y, np.where(np.arange(30) == 3, np.inf, y)])
    fit = xp.ridge(X, Y, np.array([1, -1, np.nan], dtype)[:, None])
    assert host(fit.ok).tolist() == [[True, False], [False, False], [False, False]]
    close(host(fit.params)[0, 0, 1:], linear_model.Ridge().fit(X, y).coef_, tolerance(dtype))
    assert not host(xp.ridge(X * np.nan, y, np.array([1, 2, 3], dtype)).ok).any()


def test_wide_fits_with_repeated_rows_and_a_negligible_penalty(xp, dtype, rng):
    X, y = rng.normal(size=(6, 15)).astype(dtype), rng.normal(size=6).astype(dtype)
    X[1] = X[0]
    fit = xp.ridge(X, y, 1e-20, intercept=False)
    assert host(fit.ok)
    close(fit.params, np.linalg.pinv(X.astype(float), 1e-10) @ y, tolerance(dtype))
    close(fit.rss, (y[0] - y[1]) ** 2 / 2, tolerance(dtype))
