"""Batches of every shape give what each fit gives alone, in exact arithmetic."""

import pickle

import numpy as np
import pytest
from helpers import X5, Y5, agrees_with_exact, close, exact, host, realistic, same_fit, tolerance

import manyfit as mf
from manyfit import Status


@pytest.mark.everywhere
@pytest.mark.parametrize(("batch", "n", "p"), [((3000,), 11, 1), ((2, 300), 40, 3), ((40,), 50, 9)])
def test_agrees_with_exact_arithmetic_and_with_numpy(xp, dtype, rng, batch, n, p):
    X, y = realistic(rng, batch, n, p, dtype)
    fit = xp.ols(X, y)
    assert fit.shape == batch and host(fit.params).dtype == dtype
    assert type(fit.stderr) is type(xp.array(y))
    assert getattr(fit.stderr, "device", None) == xp.array(y).device
    for index in [(0,) * len(batch), (-1,) * len(batch)]:
        agrees_with_exact(fit[index], X[index], y[index], tolerance(dtype))
    on_numpy = mf.ols(X.astype(float), y.astype(float))
    close((host(fit.params) - on_numpy.params) / on_numpy.stderr, 0, atol=tolerance(dtype))
    same_fit(fit, on_numpy, tolerance(dtype), ("stderr", "rss", "tss", "rank", "vif", "aic"))


@pytest.mark.parametrize("p", [0, 21, 70, 180])
def test_any_number_of_columns(xp, rng, p):
    X, y = realistic(rng, (3,), 250, p)
    if p:
        X[1, :, -2] = X[1, :, 0] - X[1, :, 3]
        X[2, :, 5] = X[2, :, 4] + 1e-6 * X[2, :, 5]
    fit = xp.ols(X, y)
    for i in range(3):
        live = ~host(fit.aliased)[i]
        assert (~live).nonzero()[0].tolist() == ([p - 1] if p and i == 1 else [])
        q, r = np.linalg.qr(np.column_stack([np.ones(250), X[i]])[:, live])
        rse = np.linalg.norm(y[i] - q @ (q.T @ y[i])) / np.sqrt(250 - live.sum())
        close(host(fit.params)[i, live], np.linalg.solve(r, q.T @ y[i]), 1e-5)
        close(host(fit.stderr)[i, live], rse * np.linalg.norm(np.linalg.inv(r), axis=1), 1e-7)


@pytest.mark.parametrize(
    ("x_batch", "y_batch", "w_batch"),
    [
        ((), (4,), None),
        ((4,), (), None),
        ((3, 1), (4,), ()),
        ((), (4,), (4,)),
        ((3, 1), (1,), (1, 4)),
    ],
)
def test_batch_axes_broadcast(xp, rng, x_batch, y_batch, w_batch):
    X, y = realistic(rng, x_batch, 12, 2)[0], rng.normal(size=(*y_batch, 12))
    weights = None if w_batch is None else rng.integers(0, 5, (*w_batch, 12)) / 2
    # The first design and the first response need doubled precision.
    X.reshape(-1, 12, 2)[0, :, 1] = X.reshape(-1, 12, 2)[0, :, 0] + 1e-5 * rng.normal(size=12)
    y.reshape(-1, 12)[0] = X.reshape(-1, 12, 2)[-1, :, 0] + 1e-6 * rng.normal(size=12)
    fit = xp.ols(X, y, weights=weights)
    assert fit.shape == np.broadcast_shapes(x_batch, y_batch, w_batch or ())

    def at(values, index, core):
        return np.broadcast_to(values, (*fit.shape, *core))[index]

    for index in np.ndindex(fit.shape):
        own = None if weights is None else at(weights, index, (12,))
        agrees_with_exact(fit[index], at(X, index, (12, 2)), at(y, index, (12,)), 1e-8, weights=own)


@pytest.mark.parametrize("axis", [0, 1])
def test_axis(xp, rng, axis):
    X, y = realistic(rng, (3, 4), 10, 2)
    weights, moved = rng.uniform(1, 2, y.shape), lambda values: np.moveaxis(values, -1, axis)
    same_fit(xp.ols(X, moved(y), weights=moved(weights), axis=axis), mf.ols(X, y, weights=weights))
    fit = xp.line(moved(X[..., 0]), moved(y), axis=axis)
    same_fit(fit, mf.ols(X[..., :1], y))
    expected = host(fit.intercept)[..., None] + host(fit.slope)[..., None] * X[..., 1]
    close(fit.predict(xp.array(moved(X[..., 1])), axis=axis), moved(expected))
    close(mf.pearson(moved(y), X[0, 0, :, 0], axis=axis).r, mf.pearson(X[0, 0, :, 0], y).r)


@pytest.mark.parametrize("shared", [False, True])
def test_bad_fits_leave_the_others_alone(xp, rng, shared):
    X, y = realistic(rng, (1 if shared else 500,), 20, 2)
    y = y + rng.normal(size=(500, 20))
    clean = mf.ols(X, y)
    y[3, 4], y[7], y[9, 0], y[11] = np.nan, 5.0, np.inf, y[11] * 1e300
    expected = {3: Status.NONFINITE, 7: Status.CONSTANT_Y, 9: Status.NONFINITE}
    if not shared:
        X[20, :, 1], X[499, 2, 0] = 1.5, np.nan
        expected |= {20: Status.RANK_DEFICIENT, 499: Status.NONFINITE}
    fit = xp.ols(X, y)
    assert {i: s for i, s in enumerate(host(fit.status)) if s} == expected
    others = np.setdiff1d(np.arange(500), [11, *expected])
    same_fit(fit[others], clean[others], 1e-10)


def test_one_polynomial_design_under_many_gaps(xp, rng):
    t = np.arange(60.0)
    X, y = t[:, None] ** np.arange(1, 5), rng.normal(size=(3, 60)) + t
    y[rng.random(y.shape) < 0.2] = np.nan
    # This column is 0 on the rows that the first fit retains, and orthogonal to all the others.
    X = np.column_stack([X, np.pad([1, -5, 10, -10, 5, -1], (0, 54))])
    y[0, :6] = np.nan
    fit = xp.ols(X, y, nan_policy="omit")
    assert host(fit.aliased).nonzero() == (0, 5)
    agrees_with_exact(fit[1], X[y[1] == y[1]], y[1, y[1] == y[1]], 1e-10)


@pytest.mark.parametrize("rows", [[3], [15], [0, 1, 2, 28, 29]])
def test_sentinels_in_removed_rows_of_one_design_cost_no_digits(xp, rng, rows):
    X, y = rng.normal(size=(30, 2)), rng.normal(size=(2, 30))
    weights = rng.uniform(1, 2, (2, 30))
    X[rows], weights[:, rows] = 1e11 * X[rows], 0
    fit = xp.ols(X, y, weights=weights)
    agrees_with_exact(fit[0], X, y[0], 1e-11, weights=weights[0])


def test_one_design_with_gaps_in_it(xp, rng):
    X, y = realistic(rng, (), 30, 2)
    y = y + rng.normal(size=(3, 30))
    X[15, 0], X[4, 1], y[0, 4], y[1, 9] = np.nan, np.inf, np.nan, np.nan
    y[1, 4] = np.nan
    fit = xp.ols(X, y, nan_policy="omit")
    assert host(fit.status).tolist() == [0, 0, Status.NONFINITE]
    rows = np.setdiff1d(np.arange(30), [4, 9, 15])
    agrees_with_exact(fit[1], X[rows], y[1, rows], 1e-10)


@pytest.mark.parametrize(
    "options", [{}, {"nan_policy": "omit"}, {"cov_type": "HC3"}, {"intercept": False}]
)
def test_covariates_give_the_last_coefficient_of_ols(xp, rng, options):
    C, x = realistic(rng, (), 30, 3)[0], rng.integers(0, 3, (4, 1, 30)).astype(np.int8)
    y, weights = rng.normal(size=(4, 30)) + C[:, 0] + x[0], rng.integers(0, 4, 30) / 2
    x[1], C[:, 2], y[2], y[3, 5], weights[5] = 1, 2.0 * x[2, 0] - C[:, 0], 3.0, np.nan, 1
    fit = xp.line(x, y, C, weights=weights, **options)
    full = mf.ols(
        np.concatenate([np.broadcast_to(C, (4, 1, 30, 3)), x[..., None]], -1),
        y,
        weights=weights,
        **options,
    )
    if not options.get("intercept", True):
        fit, full = fit[[0, 2, 3]], full[[0, 2, 3]]
    for name, source in [
        ("slope", "params"),
        ("slope_stderr", "stderr"),
        ("slope_pvalue", "pvalue"),
    ]:
        close(getattr(fit, name), getattr(full, source)[..., -1], atol=1e-13, label=name)
    same_fit(fit, full, names=("rss", "tss", "r2_adj", "rank", "df_resid", "status", "aic"))
    if "cov_type" not in options:
        t = full.tvalue[..., -1]
        close(fit.r, t / np.sqrt(t * t + full.df_resid))
        close(fit.f, full.f)
    with pytest.raises(AttributeError, match="covariates"):
        _ = fit.params


def test_all_pairs_of_correlations(xp, rng):
    x, y = rng.normal(size=(30, 25)) + 100, rng.normal(size=(20, 25))
    close(xp.pearson(x[:, None], y).r, np.corrcoef(x, y)[:30, 30:], atol=1e-13)


@pytest.mark.parametrize(
    ("x_shape", "y_shape"), [((0, 5, 2), (0, 5)), ((5, 2), (0, 5)), ((3, 0, 2), (3, 0))]
)
def test_no_fits_or_no_rows(xp, x_shape, y_shape):
    fit = xp.ols(np.ones(x_shape), np.ones(y_shape))
    close(fit.pvalue, np.full((y_shape[0], 3), np.nan))
    assert host(fit.status).tolist() == [Status.TOO_FEW_ROWS] * y_shape[0]
    assert not host(fit.nobs).any()
    assert mf.diagnose(np.ones(x_shape), np.ones(y_shape)).cooks.shape == y_shape


def test_one_tall_fit(xp, rng):
    X, y = realistic(rng, (), 20_011, 11)
    close(xp.ols(X, y).params, np.linalg.lstsq(np.column_stack([np.ones(len(y)), X]), y)[0], 1e-9)


def test_more_columns_than_rows(xp, rng):
    X, y = realistic(rng, (), 6, 30)
    fit = xp.ols(X, y)
    assert host(fit.aliased).tolist() == [False] * 6 + [True] * 25
    close(host(fit.params)[:6], np.linalg.solve(np.column_stack([np.ones(6), X[:, :5]]), y))


def test_indexing_is_that_of_an_array(xp, rng):
    fit = xp.line(rng.normal(size=(3, 1, 8)), rng.normal(size=(4, 8)))
    slopes = host(fit.slope_stderr)
    indexes = [
        1,
        (-1, 2),
        (..., 0),
        slice(1, None),
        (slice(None), None),
        ([0, 2], [1, 3]),
        slopes > 0.3,
    ]
    for index in indexes + (
        [] if xp.name == "strict" else [[2, 0], (slice(None), [1, 1]), slice(0)]
    ):
        close(fit[index].slope_stderr, slopes[index], 1e-13)
    assert len(fit) == 3 and [row.shape for row in fit] == [(4,)] * 3
    for index in (3, (0, 0, 0), [0, 7]):
        with pytest.raises(IndexError):
            fit[index]
    same_fit(fit.broadcast(), fit, 1e-13)


def test_a_fit_is_immutable_picklable_and_free_of_the_data():
    x, y = np.tile(X5, (2, 1)), np.tile(Y5, (2, 1))
    fit = mf.line(x, y)
    x[:], y[:] = 0, 0
    fit.params[:], fit.nobs[:], fit.slope[:] = 0, 0, 0
    with pytest.raises(AttributeError):
        fit.params = 0
    copy = pickle.loads(pickle.dumps(fit))
    assert type(copy) is mf.LineFit
    same_fit(copy[1], exact(X5, Y5), names=("params", "stderr"))
    close(copy.predict(10), [13.5, 13.5])


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("trouble", ["none", "weights", "gaps"])
@pytest.mark.parametrize("shape", [(9000, 12, 9), (6000, 50, 2), (1500, 60, 11), (40, 700, 40)])
def test_batches_of_several_tiles(rng, shape, trouble, axis):
    """NumPy sums large batches in a way of its own for each of these shapes and layouts."""
    X, y = realistic(rng, shape[:1], *shape[1:])
    weights = None if trouble == "none" else rng.uniform(1, 2, y.shape)
    given_X, given_y = X.copy(), y.copy()
    if trouble == "gaps":
        given_X[::2, 0, -1], given_y[1::2, 1] = np.nan, np.nan
    laid_out = [a if a is None or axis else a.T.copy() for a in (given_y, weights)]
    policy = "omit" if trouble == "gaps" else "propagate"
    fit = mf.ols(given_X, laid_out[0], weights=laid_out[1], axis=axis, nan_policy=policy)
    for i in (0, len(y) // 2 + 1, -1):
        kept = np.isfinite(given_y[i] + given_X[i, :, -1])
        root = np.sqrt(kept * (1.0 if weights is None else weights[i]))
        A = np.column_stack([np.ones(len(root)), X[i]]) * root[:, None]
        close(fit.params[i], np.linalg.lstsq(A, y[i] * root)[0], 1e-7, 1e-8)


@pytest.mark.parametrize(("n", "p"), [(9001, 12), (500, 200)])
def test_long_and_wide_fits_with_weights(xp, rng, n, p):
    X, y = rng.normal(size=(2, n, p)) + 5, rng.normal(size=(2, n))
    weights = rng.integers(0, 4, (2, n)).astype(float)
    root = np.sqrt(weights[1])
    A = np.column_stack([np.ones(n), X[1]]) * root[:, None]
    close(xp.ols(X, y, weights=weights).params[1, :], np.linalg.lstsq(A, y[1] * root)[0], 0, 1e-9)
