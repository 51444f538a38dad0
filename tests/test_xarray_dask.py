"""Labelled and chunked arrays."""

import numpy as np
import pytest
from helpers import Y5, agrees_with_exact, close, discounted, realistic, same_fit

import manyfit as mf
from manyfit import Status

xr, da = pytest.importorskip("xarray"), pytest.importorskip("dask.array")


@pytest.fixture
def cube(rng):
    values = rng.normal(size=(4, 36, 5)) + np.arange(36)[:, None]
    values[0, :, 0], values[1, :3] = np.nan, np.nan
    coords = {
        "time": xr.date_range("2000-01-01", periods=36, freq="MS"),
        "lat": [1, 2, 3, 4],
        "height": 2,
    }
    return xr.DataArray(values, coords, ("lat", "time", "lon"))


@pytest.mark.parametrize("chunks", [None, {"lat": 2}, {"time": 7, "lon": 2}])
def test_trends_agree_with_polyfit(cube, chunks):
    trend = mf.xarray.line(
        "time", cube.chunk(chunks) if chunks else cube, "time", "decade", nan_policy="omit"
    )
    assert bool(trend.slope.chunks) == bool(chunks)
    days = cube.assign_coords(time=(cube.time - cube.time[0]) / np.timedelta64(1, "D"))
    expected = days.polyfit("time", 1).polyfit_coefficients
    trend = trend.compute()
    close(trend.slope, expected.sel(degree=1) * 3652.5)
    close(trend.params.sel(term="Intercept"), expected.sel(degree=0), 1e-8)
    assert trend.slope.dims == ("lat", "lon") and trend.lat.equals(cube.lat) and trend.height == 2
    assert trend.status[0, 0] == Status.TOO_FEW_ROWS and trend.nobs[1, 1] == 33
    assert trend.time_unit == "decade" and trend.time_origin.startswith("2000-01-01")
    adjusted = mf.fdr(trend.slope_pvalue.chunk(2), "lon")
    assert adjusted.lat.equals(cube.lat)
    close(adjusted, mf.fdr(trend.slope_pvalue.values, 1))


@pytest.mark.parametrize(
    ("calendar", "year"), [("standard", 365.25), ("360_day", 360), ("noleap", 365)]
)
def test_dates(calendar, year):
    pytest.importorskip("cftime")
    y = xr.DataArray(Y5, {"time": xr.date_range("2021-03-01", periods=5, calendar=calendar)})
    close(mf.xarray.line("time", y, "time", time_unit="day").slope, 1.3)
    close(mf.xarray.line(y.time, y, "time", time_unit="year").slope, 1.3 * year)
    close(mf.xarray.pearson("time", y, "time").r ** 2, 0.79716981, 1e-8)
    with pytest.raises(TypeError, match="time_unit"):
        mf.xarray.line("time", y, "time")


def test_ols_and_pearson_match_dimensions_by_name(cube, rng):
    indices = xr.Dataset(
        {name: ("time", rng.normal(size=36)) for name in ("enso", "nao")}, {"time": cube.time}
    )
    expected = mf.ols(indices.to_dataarray().values.T, cube.values, axis=1, cov_type=mf.HAC(2))
    for X in (indices, indices.to_dataarray("index")):
        fit = mf.xarray.ols(X, cube, "time", cov_type=mf.HAC(2))
        assert fit.term.values.tolist() == ["Intercept", "enso", "nao"]
        same_fit(fit, expected)
    both = indices.to_dataarray("index")
    r = mf.xarray.pearson(both, cube, "time", nan_policy="omit").r
    close(r, xr.corr(cube, both, "time").transpose(*r.dims))
    adjusted = mf.xarray.line(
        indices.nao, cube, "time", covariates=indices.enso, cov_type=mf.HAC(2)
    )
    close(adjusted.slope_stderr, expected.stderr[..., 2])
    with pytest.raises(ValueError, match="coordinates"):
        mf.xarray.line(indices.nao[::-1], cube, "time")


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("chunks", [(3, 50), (5, 2), (8, 17)])
def test_any_chunking_gives_the_answer_in_memory(rng, chunks, intercept, dtype):
    X, y = realistic(rng, (8,), 50, 3, dtype)
    weights = (rng.integers(0, 4, (8, 50)) / 2).astype(dtype)
    X[0, :, 2], y[1], y[2, :30], X[3, 7, 0], weights[4], weights[5, 0] = (
        X[0, :, 0] * 1.8,
        0,
        np.nan,
        np.inf,
        0,
        -1,
    )
    X[6, :, 1], weights[3, 7] = np.arange(50) >= 40, 1
    options = {"weights": weights, "nan_policy": "omit", "intercept": intercept}
    lazy = mf.ols(da.from_array(X, (*chunks, 2)), da.from_array(y, chunks), **options)
    expected, rtol = mf.ols(X, y, **options), 1e-9 if dtype == np.float64 else 5e-3
    assert isinstance(lazy.stderr, da.Array) and lazy.stderr.dtype == dtype and lazy.shape == (8,)
    same_fit(
        lazy.compute(), expected, rtol, ("params", "stderr", "status", "nobs", "aic", "aliased")
    )
    close(lazy.predict(X[7, :2], axis=0), expected.predict(X[7, :2], axis=0), rtol)


def test_ill_conditioned_chunks_are_not_squared(rng):
    x = 1.7e9 + np.sort(rng.uniform(0, 3e7, 3000))
    X, y = np.column_stack([x, x**2, x**3]), np.sin(x / 1e7) + 1e-3 * rng.normal(size=3000)
    same_fit(mf.ols(da.from_array(X, (100, 3)), y).compute(), mf.ols(X, y), 1e-7)


def test_a_chunk_of_wild_rows_with_little_weight(dtype, rng):
    x, y, weights = (values[:768] for values in discounted(rng, dtype))
    fit = mf.ols(x, da.from_array(y, 128), weights=weights).compute()
    agrees_with_exact(fit, x, y, 2000 * np.finfo(dtype).eps, weights=weights)


def test_other_functions_and_methods(rng):
    X, y = realistic(rng, (), 30, 2)
    Y = np.ma.masked_less(y[:, None] + rng.normal(size=(30, 4)), y.min())
    lazy = da.from_array(Y, (11, 3), asarray=False)
    for call, read in [
        (lambda y: mf.ols(X, y, axis=0), lambda fit: fit.test([0, 1, -1]).pvalue),
        (lambda y: mf.ols(X, y, axis=0, cov_type="HC3"), lambda fit: fit.conf_int(0.9)),
        (
            lambda y: mf.line(X[:, 0], y, axis=0),
            lambda fit: fit.predict_interval([1, 2], "prediction")[1],
        ),
        (lambda y: mf.pearson(X[:, 0], y, X[:, 1], axis=0), lambda fit: fit.pvalue),
        (lambda y: mf.ridge(X, y, [[1], [2]], axis=0), lambda fit: fit.loo_mse),
        (lambda y: mf.rolling(X, y, 9, 5, axis=0), lambda fit: fit.stderr),
        (lambda y: mf.diagnose(X, y, axis=0), lambda fit: fit.cooks),
    ]:
        close(read(call(lazy)), read(call(Y)))
        close(read(call(lazy).compute()), read(call(Y)))


def test_several_dimensions_dates_among_predictors_and_residuals(rng):
    times = np.arange("2000-01", "2002-07", dtype="M8[M]").astype("M8[ns]")
    y = xr.DataArray(
        rng.normal(size=(30, 3, 4)),
        {"time": times, "lat": [0, 30, 60]},
        ("time", "lat", "lon"),
        "t2m",
    )
    years, weights = (times - times[0]) / np.timedelta64(1, "D") / 365.25, np.cos(np.deg2rad(y.lat))
    pooled = mf.xarray.line("time", y, ["time", "lat"], "year", weights=weights, min_obs=5)
    expected = np.polyfit(
        years.repeat(3), y.values.reshape(90, 4), 1, w=np.tile(weights, 30) ** 0.5
    )
    close(pooled.slope, expected[0])

    enso = y.isel(lat=0, lon=0, drop=True) ** 2
    X = xr.Dataset({"trend": y.time, "enso": enso})
    fit = mf.xarray.ols(X, y, "time", "year", cov_type=mf.AR1())
    params = np.linalg.lstsq(
        A := np.column_stack([np.ones(30), years, enso]), y.values.reshape(30, 12)
    )[0]
    close(fit.params.sel(term="trend"), params[1].reshape(3, 4))
    assert fit.time_unit == "year"
    for cube in (y, y.chunk(lat=1, time=10)):
        found = mf.xarray.residuals(X, cube, "time")
        xr.testing.assert_allclose(found, y - (A @ params).reshape(y.shape))
        assert found.name == "t2m" and (found.chunks is None) == (cube is y)
    xr.testing.assert_allclose(
        mf.xarray.residuals("time", y, ["lon", "time"]).mean(["time", "lon"]), 0 * weights
    )
