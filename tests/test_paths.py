"""Each fit takes the path that it should. Results alone would not show that a fast one is off."""

import collections

import numpy as np
import pytest
from helpers import agrees_with_exact, realistic

import manyfit as mf
from manyfit._lstsq import driver


@pytest.fixture
def redone(monkeypatch):
    """How many fits had RSS summed from their residuals, or were solved in doubled precision."""
    counts = collections.Counter()
    residuals, doubled = driver._rss_from_residuals, driver.solve_doubled

    def from_residuals(*arguments):
        rss, status = residuals(*arguments)
        counts["residuals"] += status.size
        return rss, status

    def in_doubled_precision(*arguments):
        solution = doubled(*arguments)
        counts["doubled"] += solution.response.status.size
        return solution

    monkeypatch.setattr(driver, "_rss_from_residuals", from_residuals)
    monkeypatch.setattr(driver, "solve_doubled", in_doubled_precision)
    return counts


def as_groups(X, y, **options):
    return mf.grouped(X.reshape(y.size, -1), y.ravel(), np.arange(y.size) // y.shape[1], **options)


def as_windows(X, y, **options):
    return mf.rolling(X, y, y.shape[1], **options)[:, -1]


@pytest.mark.parametrize("fit", [mf.ols, as_groups, as_windows])
def test_the_shift_keeps_large_means_in_plain_precision(redone, rng, dtype, fit):
    X, y = realistic(rng, (100,), 60, 2, dtype)
    y[:, 1::7] = np.nan
    fit(X + 1000, y, **({} if fit is as_windows else {"nan_policy": "omit"}))
    assert not redone


@pytest.mark.parametrize("fit", [mf.ols, as_groups, as_windows])
def test_only_ill_conditioned_fits_are_redone(redone, rng, fit):
    X, y = realistic(rng, (100,), 30, 2)
    X[::10, :, 1] = X[::10, :, 0] + 1e-7 * X[::10, :, 1]
    agrees_with_exact(fit(X, y)[10], X[10], y[10], 1e-8)
    assert redone == {"doubled": 10}


@pytest.mark.parametrize("fit", [mf.ols, as_groups])
def test_good_and_constant_fits_need_only_their_residuals(redone, rng, fit):
    X, y = rng.normal(size=(100, 200, 2)), rng.normal(size=(100, 200))
    y[:10], y[10:15] = X[:10, :, 0] + 0.01 * y[:10], 7.0
    agrees_with_exact(fit(X, y)[0], X[0], y[0], 1e-13, ("rse",))
    assert redone == {"residuals": 15}


@pytest.mark.parametrize("gaps", [False, True])
def test_an_ill_conditioned_design_is_dealt_with_once(redone, rng, gaps):
    X, y = np.arange(100.0)[:, None] ** np.arange(1, 7), rng.normal(size=(200, 100))
    y[rng.random(y.shape) < 0.1 * gaps] = np.nan
    fit = mf.ols(X, y, nan_policy="omit" if gaps else "propagate")
    agrees_with_exact(fit[0], X[y[0] == y[0]], y[0, y[0] == y[0]], 1e-9)
    assert not redone
