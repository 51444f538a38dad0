"""Back to the rows: residuals, each row's own group, and windows of dates."""

import datetime
import pickle

import numpy as np
import pytest
from helpers import close, exact, host, realistic, same_fit, tolerance

import manyfit as mf

sm, pd = pytest.importorskip("statsmodels.api"), pytest.importorskip("pandas")


def left_over(X, y, keep=slice(None)):
    A, y = sm.add_constant(X.astype(float), has_constant="add"), y.astype(float)
    return y - A @ sm.OLS(y[keep], A[keep]).fit().params


@pytest.mark.core
def test_residuals_of_arrays_and_groups(xp, dtype, rng):
    (X, y), weights = realistic(rng, (3,), 20, 2, dtype), (np.arange(20) > 1).astype(dtype)
    y[0, 5], y[2, 9] = np.nan, np.inf
    expected = np.stack(
        [left_over(X[i], y[i], (weights > 0) & ~np.isnan(y[i])) for i in (0, 1)]
        + [np.full(20, np.nan)]
    )
    options = {"nan_policy": "omit"}
    close(xp.residuals(X, y.T, weights=weights, axis=0, **options), expected.T, 0, tolerance(dtype))
    groups = np.where(np.arange(60) == 20, -1, np.arange(60) // 20)
    expected[1, 0] = np.nan
    found = xp.residuals(
        X.reshape(60, 2), y.ravel(), groups, 3, weights=np.tile(weights, 3), **options
    )
    close(found, expected.ravel(), 0, tolerance(dtype))


def test_residuals_that_cancel(xp, rng):
    x, noise = np.arange(32.0), rng.integers(-99, 99, 32) / 2**36
    y, expected = 3 * x + noise, left_over(x, noise)
    close(xp.residuals(x, y), expected, 1e-11)
    both = xp.residuals(np.tile(x, 2), np.concat([noise, y]), np.arange(64) // 32, 2)
    close(both, np.tile(expected, 2), 1e-11)


def test_a_removed_row_that_breaks_a_dependence_has_no_residual(xp, rng):
    X, y = realistic(rng, (), 12, 2)
    X[1:, 1], weights = X[1:, 0], (np.arange(12) > 1) * 1.0
    for found in (
        xp.residuals(X, y, weights=weights),
        xp.residuals(X, y, np.zeros(12, int), 1, weights=weights),
    ):
        assert np.isnan(host(found)).tolist() == [True] + [False] * 11


def test_predicting_from_each_row_s_group(xp, rng):
    (X, y), groups = realistic(rng, (), 60, 2), np.arange(60) % 3
    fit, new, codes = xp.grouped(X, y, groups, 3), X[:5] + 1, np.array([2, 0, -1, 3, 2])
    expected = np.full((3, 5), np.nan)
    for row in (0, 1, 4):
        own = groups == codes[row]
        found = sm.OLS(y[own], sm.add_constant(X[own])).fit().get_prediction([1, *new[row]])
        expected[:, row] = *found.predicted_mean, *found.conf_int(obs=True)[0]
    close(xp.call(lambda X, codes: fit.predict(X, groups=codes), new, codes), expected[0])
    close(
        np.stack(list(map(host, fit.predict_interval(xp.array(new), "prediction", groups=codes)))),
        expected[1:],
    )


def test_tables_get_their_rows_back(table, panel):
    panel.loc[3, "x"] = np.nan
    data = table(panel)
    found, fit = mf.residuals("y ~ x", data, by="g"), mf.formula("y ~ x", data, by=["g", "h"])
    assert type(found) is type(data["y"]) and getattr(found, "name", "y") == "y"
    parts = [
        left_over(d.x.to_numpy(), d.y.to_numpy(), d.x.notna()) * (d.y * 0 + 1)
        for _, d in panel.groupby("g")
    ]
    close(np.array(found.to_numpy(), float), pd.concat(parts).sort_index())
    new = table({"x": [1.0, 2, 3], "g": ["é", "new", "a"], "h": [-2, 7, 7]})
    expected = [fit.loc["é", -2].predict({"x": 1})[0], np.nan, fit.loc["a", 7].predict({"x": 3})[0]]
    close(fit.predict(new, groups=["g", "h"]), expected)
    close(
        np.array(mf.residuals("y ~ 1 | g", data).to_numpy(), float),
        panel.y - panel.groupby("g").y.transform("mean"),
    )


def test_residuals_from_each_row_s_own_window(panel):
    found = mf.residuals("y ~ x", panel, by="h", window=10)
    own = panel[panel.h == 7]
    close(found[own.index[25]], left_over(own.x.to_numpy()[16:26], own.y.to_numpy()[16:26])[-1])
    assert found[own.index[:9]].isna().all()


@pytest.mark.parametrize("ordered", [False, True])
def test_diagnosing_groups(table, panel, rng, ordered):
    panel = panel.assign(
        t=rng.permutation(120) + 0.5, g=np.where(np.arange(120) < 7, "few", panel.g)
    )
    panel["t"] = panel.groupby("g").t.rank().astype(int)
    found = mf.diagnose(
        "y ~ x + z", table(panel), by="g", cov_type="HC1", order="t" if ordered else None
    )
    found = pickle.loads(pickle.dumps(found))
    for i, (key, rows) in enumerate(panel.groupby("g")):
        fit = sm.OLS(rows.y, sm.add_constant(rows[["x", "z"]])).fit()
        close(found.cooks[rows.index], fit.get_influence().cooks_distance[0])
        close(found.loc[key].rstudent, fit.get_influence().resid_studentized_external)
        close(found.fit.stderr[i], fit.HC1_se)
        errors = fit.resid[rows.t.sort_values().index] if ordered else fit.resid
        close(found.durbin_watson[i], sm.stats.durbin_watson(errors))
    assert len(found[:2].residuals) == panel.g.isin(["a", "b"]).sum()


@pytest.fixture
def dated(panel, rng):
    """Uneven times in no order, with a gap of centuries."""
    hours = rng.permutation(2000)[:120] + 2_000_000 * (np.arange(120) % 5 == 0)
    panel.loc[5, "x"], panel.loc[9, "y"] = np.nan, np.inf
    return panel.assign(t=pd.Timestamp("1800-01-01") + pd.to_timedelta(hours * 3600, "s"))


@pytest.mark.parametrize("window", ["10D", datetime.timedelta(hours=701), "1000000h"], ids=str)
def test_windows_of_dates(table, dated, window):
    data = table(dated.assign(t=dated.t.dt.to_pydatetime().tolist()).astype({"t": object}))
    fit = mf.formula("y ~ x", data, by="h", on="t", window=window, weights="w")
    for i, row in dated.iterrows():
        own = dated[
            (dated.h == row.h) & (dated.t <= row.t) & (dated.t > row.t - pd.Timedelta(window))
        ].dropna()
        if len(own) > 2 and np.isfinite(own.y).all():
            same_fit(fit[i], exact(own.x, own.y, own.w), names=("params", "stderr", "r2"))
        else:
            assert np.isnan(fit.params[i]).all() and fit.nobs[i] == len(own)


def test_windows_and_half_lives_of_dates_agree_with_pandas(rng):
    times = pd.Timestamp("2020", tz="Europe/Paris") + pd.to_timedelta(
        rng.integers(1, 9, 300).cumsum(), "D"
    )
    data = pd.DataFrame({"x": rng.normal(size=300), "y": rng.normal(size=300)}, times.rename("t"))
    windows = data.rolling("90D", min_periods=3)
    close(
        mf.formula("y ~ x", data, on="t", window="90D").params[:, 1],
        windows.x.cov(data.y) / windows.x.var(),
    )
    means = data.y.ewm(halflife="30D", times=times.tz_convert(None)).mean()
    close(mf.formula("y ~ 1", data[::-1], on="t", halflife="30D", min_obs=1).params[::-1, 0], means)
    close(
        mf.formula("y ~ 1", data, halflife=4, min_obs=1).params[:, 0], data.y.ewm(halflife=4).mean()
    )


def test_windows_of_dates_that_fail_the_check(rng):
    x = rng.normal(size=200)
    data = pd.DataFrame({"x": x, "z": x + 1e-7 * rng.normal(size=200), "y": rng.normal(size=200)})
    fit = mf.formula("y ~ x + z", data, on=pd.date_range("2020", periods=200), window="30D")
    same_fit(
        fit[150], exact(data[["x", "z"]][121:151], data.y[121:151]), 1e-7, ("params", "stderr")
    )


def test_what_windows_of_dates_refuse(dated):
    for options, error, message in [
        ({"on": "t", "window": 90}, TypeError, "90D"),
        ({"on": "t", "window": "3 months"}, ValueError, "fixed length"),
        ({"on": "t", "halflife": "-3D"}, ValueError, "positive"),
        ({"window": "90D"}, TypeError, "column of dates"),
        ({"on": dated.t.dt.floor("D"), "window": "9D"}, ValueError, "twice"),
    ]:
        with pytest.raises(error, match=message):
            mf.formula("y ~ x", dated, **options)
