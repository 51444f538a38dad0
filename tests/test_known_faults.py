"""Ordinary inputs that break regression libraries. Expected values are exact, or from R."""

import numpy as np
import pytest
from helpers import X5, Y5, close, host

import manyfit as mf
from manyfit import Status

NAN = np.nan


@pytest.fixture(params=["ols", "grouped", "rolling"])
def fit_one(request, xp):
    """One fit through each layout."""

    def fit(X, y, **options):
        X, y = np.asarray(X), np.asarray(y)
        options = {k: np.asarray(v) if isinstance(v, list) else v for k, v in options.items()}
        if request.param == "grouped":
            return xp.grouped(X, y, np.ones(len(y), int), 2, **options)[1]
        if request.param == "rolling":
            return xp.rolling(X, y, None, 1, **options)[-1]
        return xp.ols(X, y, **options)

    return fit


def is_base(fit, x_unit=1.0, y_unit=1.0, rtol=1e-7):
    assert host(fit.ok).all()
    close(host(fit.params)[..., 1] * x_unit / y_unit, 1.3, rtol)
    close(host(fit.stderr)[..., 1] * x_unit / y_unit, 0.37859389, rtol)
    close(host(fit.rse) / y_unit, 1.197219, rtol)
    close(fit.r2, 0.79716981, rtol)
    close(host(fit.pvalue)[..., 1], 0.04142418, 3 * rtol)


def test_base_timestamps_and_extreme_scales(fit_one):
    fit = fit_one(X5, Y5)
    is_base(fit)
    close(fit.stderr, [1.25565388, 0.37859389], 1e-8)
    close(fit.rss, 4.3)
    is_base(fit_one(1.7e12 + 1000 * (X5 - 1), Y5), 1000)
    for x_unit, y_unit in [(1e200, 1e200), (1e-200, 1e-200), (1e-160, 1), (1, 1e160), (1, 1e-200)]:
        fit = fit_one(x_unit * X5, y_unit * Y5)
        is_base(fit, x_unit, y_unit)
        close(host(fit.stderr)[0] / y_unit, 1.25565388, 1e-8)


def test_weights(fit_one):
    fit = fit_one([1, NAN, 3, 4, 5], Y5, weights=[1.0, 0, 1, 1, 1])
    close(fit.params, [4 / 7, 9 / 7])
    assert (host(fit.df_resid), host(fit.ok)) == (2, True)
    fit = fit_one(X5, Y5, weights=[1.0, 2, 0, 1, 3])
    close(fit.params, [0, 1.5], atol=1e-12)
    close(
        [host(fit.df_resid), host(fit.stderr)[1], host(fit.pvalue)[1]],
        [2, 0.37567144, 0.05737864],
        1e-7,
    )
    for scale in (1, 1e-250, 1e250):
        fit = fit_one(X5, Y5, weights=scale * np.array([1, 2, 1, 1, 3]))
        close([*host(fit.params), host(fit.stderr)[1]], [0.0979021, 1.48951049, 0.3119017], 1e-7)
    for junk in (np.inf, 1e308):
        close(
            fit_one([1, junk, 3, 4, 5], [2, -junk, 5, 4, 8], weights=[1.0, 0, 1, 1, 1]).params,
            [4 / 7, 9 / 7],
        )
    for weight, status in [
        (-1, Status.INVALID),
        (NAN, Status.NONFINITE),
        (np.inf, Status.NONFINITE),
    ]:
        fit = fit_one(X5, Y5, weights=[1.0, weight, 1, 1, 1])
        assert host(fit.status) == status
        close(fit.params, [NAN, NAN])


def test_degenerate_data(fit_one):
    for constant in ([0.1] * 5, [0.0] * 5, [0.3, 0.1 + 0.2, 0.3, 0.3, 0.1 + 0.2], [1e200] * 5):
        fit = fit_one(constant, Y5)
        close(fit.params, [4.4, NAN])
        assert host(fit.status) == Status.RANK_DEFICIENT
    for level in (0.7, 0.0):
        fit = fit_one(X5, [level] * 5)
        close(
            [*host(fit.params), host(fit.rse), host(fit.r2), host(fit.f)],
            [level, 0, 0, NAN, NAN],
            0,
        )
        close(fit.pvalue, [NAN, NAN])
        assert host(fit.status) == Status.CONSTANT_Y
    for unit in (1, 2.0**-700):
        fit = fit_one(X5, unit * (7 - 3 * X5))
        assert host(fit.ok) and host(fit.r2) == 1 and host(fit.pvalue)[1] < 1e-40
    close(host(fit_one(X5, 2 * X5 + 1e-9 * Y5).stderr)[1], 3.7859e-10, 1e-4)
    for bad in (NAN, np.inf, -np.inf):
        for fit in (fit_one([1, 2, 3, bad, 5], Y5), fit_one(X5, [bad, 3, 5, 4, 8])):
            assert host(fit.status) == Status.NONFINITE
            close([*host(fit.params), host(fit.rss), host(fit.aic)], [NAN] * 4)


def test_too_few_rows(fit_one):
    fit = fit_one([[1.0, 2], [3, 7]], [5.0, 9])
    close(fit.params, [3, 2, NAN])
    close(fit.stderr, [NAN] * 3)
    assert (host(fit.rank), host(fit.status)) == (2, Status.TOO_FEW_ROWS | Status.RANK_DEFICIENT)


def test_float32_mixed_scales(fit_one):
    X = np.float32([0.001 * np.arange(1, 7), 1e4 * np.array([3, 1, 4, 1, 5, 9])]).T
    fit = fit_one(X, np.float32([6, 4, 10, 7, 13, 20]))
    close(fit.params, [0.69126, 1160.35, 1.36892e-4], 3e-5)
    assert host(fit.params).dtype == np.float32


def test_no_intercept_and_small_integers(fit_one):
    close(fit_one(np.int16(100 * X5), np.int16(100 * Y5), intercept=False).r2, 0.96163328, 1e-8)
    fit = fit_one(np.int16(X5), np.int16([21, 19, 22, 20, 23]), intercept=False)
    close(
        [*host(fit.params), *host(fit.stderr), host(fit.r2)],
        [64 / 11, 1.26703272, 0.84054997],
        1e-8,
    )


def test_all_dummies_and_an_intercept(fit_one, xp):
    X = np.repeat(np.eye(3), 2, axis=0)
    fit = fit_one(X, [1.0, 3, 4, 8, 9, 11])
    close([*host(fit.params), host(fit.rse), host(fit.r2)], [10, -8, -4, NAN, 2, 16 / 19])
    close(fit.predict(xp.array(np.vstack([X, [1, 1, 0]]))), [2, 2, 6, 6, 10, 10, NAN])
    assert host(fit.aliased).tolist() == [False, False, False, True]
    close(fit.test([0, 0, 1, 1]).statistic, NAN)


def test_gaps_differ_by_response(xp):
    Y = np.array([[2, NAN, 5, 4, 8], [9, 7, 8, 3, NAN], [NAN] * 5])
    masked = np.ma.array(np.nan_to_num(Y, nan=1e300), mask=np.isnan(Y))
    for fit in (
        xp.line(X5, Y, nan_policy="omit"),
        xp.line(X5, masked),
        xp.line(X5, masked.T, axis=0),
    ):
        close(fit.params, [[4 / 7, 9 / 7], [11, -1.7], [NAN, NAN]])
        assert host(fit.nobs).tolist() == [4, 4, 0]
        assert host(fit.status).tolist() == [0, 0, Status.TOO_FEW_ROWS]
        close(fit.predict([0.0]), [[4 / 7], [11], [NAN]])


def test_line_and_pearson(xp):
    x = np.array([X5, 1e200 * X5, 1e-200 * X5, 1.7e12 + X5, X5, [0.1] * 5, X5])
    y = np.array([Y5, 1e200 * Y5, 1e-200 * Y5, Y5, 7 - 3 * X5, Y5, [0.7] * 5])
    r = [0.79716981**0.5] * 4 + [-1, NAN, NAN]
    for result in (xp.line(x, y), xp.pearson(x, y), xp.pearson(x, y, np.empty((5, 0)))):
        close(result.r, r, 1e-8)
        assert host(result.r)[4] >= -1
        assert host(result.status).tolist() == [0] * 5 + [Status.RANK_DEFICIENT, Status.CONSTANT_Y]
    close(xp.pearson(x, y).pvalue, [0.04142418] * 4 + [0, NAN, NAN], 1e-6, 1e-40)
    fit = xp.line(np.array([1.0, 3]), np.array([5.0, 9]))
    close(
        [host(fit.intercept), host(fit.slope), host(fit.slope_stderr), host(fit.rse)],
        [3, 2, NAN, NAN],
    )
    assert host(fit.status) == Status.TOO_FEW_ROWS


def test_ridge(xp):
    x = np.array([X5, 1e200 * X5, 1.7e12 + X5, [0.1] * 5, X5, X5, [1, 2, NAN, 4, 5]])[..., None]
    y = np.array([Y5, 1e200 * Y5, Y5, Y5, [0.7] * 5, Y5, Y5])
    fit = xp.ridge(x, y, np.array([3.0, 3, 3, 3, 3, -1, 3]))
    close(host(fit.params)[:, 1], [1, 1.3, 1, 0, 0, NAN, NAN])
    assert host(fit.status).tolist() == [
        0,
        0,
        0,
        0,
        Status.CONSTANT_Y,
        Status.INVALID,
        Status.NONFINITE,
    ]


def test_a_spike_leaves_the_window(xp):
    fit = xp.rolling(np.array([1, 1e9, 4, 5, 7, 8]), np.array([2.0, 1, 3, 6, 7, 11]), 3)
    close(fit[-2:].params, [[-8 / 7, 17 / 14], [-2, 1.5]], 1e-13)


def test_p_underflows(xp):
    x = np.arange(200.0)
    fit = xp.line(x, x + (-1) ** x / 4)
    close(
        [host(fit.slope_tvalue), -host(fit.slope_log_pvalue) / np.log(10)],
        [3249.5747, 469.21954],
        1e-7,
    )
    assert host(fit.slope_pvalue) == 0


def test_leverage_one(xp):
    X = np.column_stack([X5, [0, 0, 0, 0, 1]])
    for fit in (
        xp.ols(X, Y5, cov_type="HC3"),
        xp.grouped(X, Y5, np.zeros(5, int), 1, cov_type="HC2")[0],
    ):
        close(fit.params, [1.5, 0.8, 2.5])
        close(fit.stderr, [NAN] * 3)
        assert host(fit.status) == Status.FULL_LEVERAGE


@pytest.mark.core
def test_batches_past_gpu_limits(xp, dtype):
    x, y = X5.astype(dtype), Y5.astype(dtype)
    is_base(xp.line(np.tile(x, (70_000, 1)), np.tile(y, (70_000, 1))), rtol=1e-5)
    is_base(xp.line(x, np.tile(y, (600_000, 1))), rtol=1e-5)


@pytest.mark.core
def test_products_keep_all_of_float32(xp):
    fit = xp.line(np.float32(X5), np.tile(np.float32(1000 * X5 + Y5 / 8), (4000, 1)))
    close(fit.slope, 1000.1625, 2e-7)
    close(fit.rse, 0.14965, 1e-4)


def test_column_against_vector():
    with pytest.raises(ValueError, match=r"\(5, 1\).*\(5,\).*x\[\.\.\., 0\]"):
        mf.line(X5[:, None], Y5)
