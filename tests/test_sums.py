"""Sums of pieces of the rows give the fit of all of them."""

import functools
import itertools
import operator
import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from helpers import (
    agrees_with_exact,
    close,
    digits,
    exact,
    host,
    load,
    realistic,
    reference_files,
    same_fit,
    tolerance,
)
from sklearn.linear_model import Ridge

import manyfit as mf
from manyfit import Status

CUTS = [slice(*ends) for ends in itertools.pairwise([0, 0, 1, 2, 40, 40, 41, 79, 117])]


@pytest.mark.core
@pytest.mark.parametrize("intercept", [True, False])
def test_pieces_of_any_size_and_order(xp, rng, dtype, intercept):
    X, y = realistic(rng, (2,), 117, 2, dtype)
    X, weights = (
        X + 1000 * np.arange(117, dtype=dtype)[:, None],
        rng.integers(0, 3, 117).astype(dtype),
    )
    y[1, 2:40] = np.nan
    options = {"intercept": intercept, "nan_policy": "omit"}
    pieces = [xp.sums(X[:, at], y[:, at], weights=weights[at], **options) for at in CUTS]
    for total in (sum(pieces), sum(pieces[::-2]) + sum(pieces[::2])):
        fit, rtol = total.fit(), 3000 * np.finfo(dtype).eps
        agrees_with_exact(fit[0], X[0], y[0], rtol, weights=weights, intercept=intercept)
        kept = weights * ~np.isnan(y[1])
        agrees_with_exact(
            fit[1], X[1], np.nan_to_num(y[1]), rtol, weights=kept, intercept=intercept
        )
        assert host(total.nobs).tolist() == [np.count_nonzero(weights), np.count_nonzero(kept)]
    assert host(pieces[0].fit().status).tolist() == [Status.TOO_FEW_ROWS] * 2


@pytest.mark.core
def test_many_pieces_keep_a_dependence(xp, rng, dtype):
    X = rng.integers(-999, 999, (3, 2)).astype(dtype) / 8
    X = np.column_stack([X, 3 * X[:, 0] - X[:, 1] + 7])
    weights, y = rng.uniform(1, 2, (4, 3)).astype(dtype), rng.normal(size=3).astype(dtype)
    pieces = [
        xp.sums(X + np.array([i, -i * i, 3 * i + i * i], dtype), y, weights=w)
        for i, w in enumerate(weights)
    ]
    assert host(sum(pieces * 500).fit().aliased).tolist() == [False, False, False, True]


@pytest.mark.core
def test_groups(xp, rng, dtype):
    X, y = realistic(rng, (), 117, 2, dtype)
    groups = np.sort(rng.integers(-1, 4, 117))
    X[0] = np.nan
    fit = sum(xp.sums(X[at], y[at], groups[at], 5) for at in CUTS).fit()
    for g in range(4):
        agrees_with_exact(fit[g], X[groups == g], y[groups == g], tolerance(dtype))
    assert host(fit.status).tolist() == [0, 0, 0, 0, Status.TOO_FEW_ROWS]
    assert (
        host(sum(xp.sums(X[at], y[at], groups[at], 3) for at in CUTS).fit().status) & Status.INVALID
    ).all()
    if "jit" not in xp.name:
        same_fit(
            sum(xp.sums(X[at], y[at], groups[at]) for at in CUTS).fit(), fit[:4], tolerance(dtype)
        )


@pytest.mark.core
def test_ridge(xp, rng, dtype):
    X, y = realistic(rng, (), 117, 3, dtype)
    alphas = np.array([0, 1e-3, 5, 1e9], dtype)
    fit = (xp.sums(X[:50], y[:50]) + xp.sums(X[50:], y[50:])).ridge(alphas)
    X, y = X.astype(float), y.astype(float)
    squares = np.linalg.svd(X - X.mean(0), compute_uv=False) ** 2
    for own, alpha in zip(fit, alphas, strict=True):
        expected = Ridge(alpha, solver="svd").fit(X, y)
        close(own.params, [expected.intercept_, *expected.coef_], tolerance(dtype))
        close(own.rss, np.sum((y - expected.predict(X)) ** 2), tolerance(dtype))
        close(own.df_effective, 1 + np.sum(squares / (squares + alpha)), tolerance(dtype))
    with pytest.raises(AttributeError, match="loo_mse"):
        _ = fit.loo_mse


def test_ridge_where_the_penalty_is_most_of_the_loss(rng):
    X = rng.integers(-9, 9, (40, 2)).astype(float)
    y, alpha = X @ [2, 3], 2.0**-30
    b = exact(np.vstack([X, np.eye(2)]), [*y, 0, 0], [1] * 40 + [alpha] * 2, False).params
    expected = np.sum((X @ np.linalg.solve(X.T @ X, alpha * b)) ** 2)
    close(mf.sums(X, y, intercept=False).ridge(alpha).rss, expected, 1e-8)


def test_trouble_stays_with_its_fit(xp, rng):
    X, y = realistic(rng, (5,), 30, 2)
    weights = np.ones((5, 30))
    X[0, 3, 0], weights[1, 20], y[2], X[3, :, 1] = np.inf, -1, 0.1, 1e9
    X[4, 15:], y[4, 15:] = 1e150 * X[4, 15:], 1e150 * y[4, 15:]
    fit = sum(xp.sums(X[:, at], y[:, at], weights=weights[:, at]) for at in np.s_[:15, 15:]).fit()
    assert host(fit.status).tolist() == [
        Status.NONFINITE,
        Status.INVALID,
        Status.CONSTANT_Y,
        Status.RANK_DEFICIENT,
        0,
    ]
    close(fit.params[4, 1:], exact(X[4], y[4]).params[1:])


@pytest.mark.parametrize("path", reference_files("nist"))
def test_nist_row_by_row(path):
    case = load(path)
    X, y, certified = np.array(case["x"]), np.array(case["y"]), case["certified"]
    X, lead = X ** np.arange(1, case["degree"] + 1) if case["degree"] else X, int(case["intercept"])
    fit = sum(mf.sums(X[[i]], y[[i]], intercept=case["intercept"]) for i in range(len(y))).fit()
    params = [certified["intercept"]] * lead + certified["coef"]
    stderr = [certified["intercept_stderr"]] * lead + certified["stderr"]
    assert digits(fit.params, params) >= min(12, case["float64_limit"] - 1)
    assert digits(fit.stderr, stderr) >= (7 if path.stem == "Filip" else 12)


def test_tables_and_pickling(panel):
    first, second = panel[:50], panel[50:].astype({"z": float})
    pieces = [
        pickle.loads(pickle.dumps(mf.sums(own[["x", "z"]], own[["y", "w"]], axis=0)))
        for own in (first, second)
    ]
    fit = functools.reduce(operator.add, pieces).fit()
    expected = sm.OLS(panel.y, sm.add_constant(panel[["x", "z"]])).fit()
    close(fit.loc["y"].stderr, expected.bse)
    close(fit.predict(panel[["z", "x"]])[0], expected.fittedvalues)
    assert len(pickle.dumps(mf.sums(np.ones(9999), np.ones(9999)))) < 3000
    with pytest.raises(ValueError, match="columns"):
        pieces[0] + mf.sums(second[["z", "x"]], second[["y", "w"]], axis=0)
    with pytest.raises(ValueError, match="labels"):
        pieces[0] + mf.sums(second[["x", "z"]], second[["w", "y"]], axis=0)


def test_unlike_pieces_raise(rng):
    X, y = realistic(rng, (), 9, 2)
    for other, message in [
        (mf.sums(X[:, :1], y), "columns"),
        (mf.sums(X, y, intercept=False), "columns"),
        (mf.sums(np.float32(X), np.float32(y)), "dtypes"),
        (mf.sums(X, y, weights=y), "weights"),
        (mf.sums(X, y, nan_policy="omit"), "nan_policy"),
        (mf.sums(X, y[None]), "shapes"),
    ]:
        with pytest.raises(ValueError, match=message):
            mf.sums(X, y) + other
    with pytest.raises(TypeError):
        mf.sums(X, y) + 1


@pytest.mark.jax
def test_a_scan_carry_and_its_gradient(jax, rng):
    from jax.test_util import check_grads

    X, y = realistic(rng, (4,), 6, 2)
    weights = rng.uniform(1, 2, (4, 6))

    def streamed(X, y, weights):
        def step(total, piece):
            return total + mf.sums(*piece[:2], weights=piece[2]), None

        none = mf.sums(X[0, :0], y[0, :0], weights=weights[0, :0])
        return jax.lax.scan(step, none, (X, y, weights))[0]

    total = jax.jit(streamed)(X, y, weights)
    agrees_with_exact(total.fit(), X.reshape(-1, 2), y.ravel(), 1e-10, weights=weights.ravel())

    @jax.jit
    def outputs(X, y, weights, alpha):
        fit, ridge = streamed(X, y, weights).fit(), streamed(X, y, weights).ridge(alpha)
        return (
            fit.params[1:],
            fit.stderr[1:],
            fit.loglik,
            ridge.params[1:],
            ridge.rss,
            ridge.df_effective,
        )

    check_grads(outputs, (X, y, weights, 2.0), 1, eps=1e-6, atol=1e-5, rtol=1e-5)
    # This is what `psum` would do.
    assert jax.tree.map(operator.add, total, total).fit().status == Status.INVALID
