"""An argument's masks, labels, categories and units take part in the fit, or the call raises."""

import numpy as np
import pytest
from helpers import X5, Y5, close, realistic, same_fit

import manyfit as mf

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_whatever_reads_as_a_masked_array(tmp_path):
    netCDF4 = pytest.importorskip("netCDF4")
    masked = np.ma.masked_equal([0, 1, -999.0, 3, 4], -999)
    with netCDF4.Dataset(tmp_path / "line.nc", "w") as file:
        file.createDimension("t", 5)
        variable = file.createVariable("y", "f8", "t", fill_value=-999)
        variable.units, variable[:] = "K", masked
        for y in (variable, [X5, variable], [[X5, masked]], [0, 1, np.ma.masked, 3, 4]):
            fit = mf.line(X5, y)
            close(fit.slope, 1)
            assert np.ravel(fit.nobs)[-1] == 4
        cube = xr.DataArray(X5, dims="t")
        assert mf.xarray.line(variable, cube, "t").nobs == 4
        assert mf.xarray.line(X5, cube, "t", weights=masked + 1).nobs == 4
        close(mf.line(X5, X5).predict(variable), [0, 1, np.nan, 3, 4])
        close(mf.fdr(masked / 4), [0, 0.5, np.nan, 1, 1])
    with pytest.raises(TypeError, match=r"L must .* without gaps"):
        mf.line(X5, Y5).test(masked[1:3])


@pytest.mark.parametrize(("library", "cure"), [("astropy.units", "to_value"), ("pint", "m_as")])
def test_units_are_refused(library, cure):
    metres = pytest.importorskip(library).Quantity(X5, "m")
    fit, cube = mf.line(X5, Y5), xr.DataArray(Y5, dims="t")
    for call in (
        lambda: mf.line(metres, Y5),
        lambda: mf.ols(X5, [metres, metres]),
        lambda: mf.ridge(X5, Y5, metres),
        lambda: mf.xarray.line(metres, cube, "t"),
        lambda: mf.xarray.line(X5, cube.copy(data=metres), "t"),
        lambda: mf.formula("y ~ 1", pd.DataFrame({"y": Y5}), weights=metres),
        lambda: fit.predict(metres),
        lambda: fit.test([0, 1], metres[0]),
    ):
        with pytest.raises(TypeError, match=cure):
            call()
    close(mf.line(getattr(metres, cure)("m"), Y5).slope, 1.3)


def test_labels_pair_up_or_raise(rng):
    x = xr.DataArray(X5, {"t": X5})
    grid = xr.DataArray(rng.normal(size=(3, 3, 5)), {"a": [1, 2, 3], "t": X5}, ("a", "b", "t"))
    series, wide = pd.Series(X5), pd.DataFrame(rng.normal(size=(5, 5)), columns=list("abcde"))
    close(mf.line(x, 2 * x).slope, 2)
    close(mf.line(series, wide, axis=0).slope, mf.line(X5, wide.to_numpy(), axis=0).slope)
    fit = mf.line(series, series**2, weights=series)
    for call in (
        lambda: mf.line(x, (2 * x)[::-1]),
        lambda: mf.line(grid, grid.transpose("b", "a", "t")),
        lambda: mf.pearson(grid, grid[::-1]),
        lambda: mf.rolling(x, x, 3, weights=x[::-1]),
        lambda: mf.ols(series, x),
        lambda: mf.line(series, wide),
        lambda: mf.line(wide, wide[list("edcba")], axis=0),
        lambda: mf.line(X5, [series, series[::-1]]),
        lambda: mf.ridge(series, wide, pd.Series(X5, list("edcba")), axis=0),
        lambda: mf.grouped(X5, Y5, series[::-1].astype(int), weights=series),
        lambda: fit.predict_interval(series, "prediction", weights=series[::-1]),
        lambda: mf.xarray.line(pd.Series(X5, X5[::-1]), x, "t"),
    ):
        with pytest.raises(ValueError, match=r"pair up|coordinates"):
            call()


def test_columns_and_contrasts_are_matched_by_name(rng):
    X, y = realistic(rng, (), 20, 2)
    labelled = xr.DataArray(X, {"term": ["a", "b"]}, ("t", "term"))
    for fit in (mf.ols(pd.DataFrame(X, columns=["a", "b"]), y), mf.ols(labelled, y)):
        assert fit.names == ("Intercept", "a", "b")
        close(fit.predict(labelled[:, ::-1]), fit.predict(X))
        for L in (pd.Series({"b": 1, "a": 0, "Intercept": 0}), pd.Series({"b": 1})):
            close(fit.test(L).statistic, fit.tvalue[2])
        both = pd.DataFrame({"b": [1, 0], "a": [0, 1]}, ["first", "second"])
        close(fit.test(both, [2, 1]).statistic, fit.test([[0, 0, 1], [0, 1, 0]], [2, 1]).statistic)
        with pytest.raises(ValueError, match="pair up"):
            fit.test(both, pd.Series({"second": 1, "first": 2}))
        with pytest.raises(ValueError, match=r"\['c'\]"):
            fit.test(pd.Series({"c": 1}))


def test_values_for_each_fit_are_labelled_by_its_keys(panel):
    fit, sizes = mf.formula("y ~ x", panel, by="g"), panel.groupby("g").size()
    assert len(fit[sizes > 0]) == len(fit.test([0, 1], sizes)) == 3
    for call in (lambda: fit[sizes[::-1] > 40], lambda: fit.test([0, 1], sizes[::-1])):
        with pytest.raises(ValueError, match="keys"):
            call()


def test_the_order_of_rows_follows_their_times(rng):
    dates, mixed = pd.date_range("2020-01-01", periods=40, tz="UTC"), rng.permutation(40)
    x, y = (pd.Series(rng.normal(size=40).cumsum(), dates) for _ in range(2))
    codes, hac = np.arange(40) % 2, {"cov_type": mf.HAC(3)}
    shuffled, arrays = (x.iloc[mixed], y.iloc[mixed]), (x.to_numpy(), y.to_numpy())
    same_fit(mf.line(*shuffled, **hac), mf.line(*arrays, **hac))
    same_fit(mf.grouped(*shuffled, codes[mixed], **hac), mf.grouped(*arrays, codes, **hac))
    same_fit(mf.rolling(*shuffled, 9), mf.rolling(*arrays, 9)[mixed])
    found, expected = mf.diagnose(*shuffled), mf.diagnose(*arrays)
    close(found.durbin_watson, expected.durbin_watson)
    close(found.cooks, expected.cooks[mixed])
    cube = xr.DataArray(arrays[1], {"time": dates})
    trends = [mf.xarray.line("time", c, "time", "day", **hac) for c in (cube[mixed], cube)]
    same_fit(*trends)
    with pytest.raises(ValueError, match="panel="):
        mf.line(*(pd.concat([values, values]) for values in (x, y)), **hac)


def test_durations_count_from_zero():
    days = np.arange(5, 10)
    y = xr.DataArray(3.0 * days, {"lead": days.astype("timedelta64[D]")})
    close(mf.xarray.line("lead", y, "lead", "day").params, [0, 3], atol=1e-12)


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_dates_of_any_resolution_and_zone(unit, zone):
    dates = pd.DatetimeIndex([f"{year}-01-01" for year in range(1750, 2101)]).as_unit(unit)
    dates = dates if zone is None else dates.tz_localize("UTC").tz_convert(zone)
    y = xr.DataArray(0.01 * np.arange(351), {"time": dates})
    close(mf.xarray.line("time", y, "time", "year").slope, 0.01, 1e-4)
    close(mf.xarray.pearson("time", y, "time").r, 1, 1e-6)


def test_a_cube_against_one_of_its_own_series(rng):
    cube = xr.DataArray(rng.normal(size=(3, 20)), {"lat": [0, 1, 2]}, ("lat", "time"))
    for pair in ((cube, cube.sel(lat=0)), (cube.sel(lat=0), cube)):
        r = mf.xarray.pearson(*pair, "time").r
        close(r, np.corrcoef(cube)[0])
        assert r.lat.equals(cube.lat)


def test_dask_chunks_that_are_empty_or_unknown():
    da = pytest.importorskip("dask.array")
    x, y = np.r_[X5, 6], np.r_[Y5, 7]
    for chunks in ((0, 3, 3), (3, 0, 0, 3), (6, 0)):
        lazy = da.from_array(y, (chunks,))
        same_fit(mf.line(x, lazy).compute(), mf.line(x, y))
        same_fit(mf.line(da.from_array(x, 4), lazy).compute(), mf.line(x, y))
    unknown = lazy[lazy > 2]
    with pytest.raises(ValueError, match=r"y\.compute_chunk_sizes\(\)"):
        mf.line(x[1:], unknown)
    same_fit(mf.line(x[1:], unknown.compute_chunk_sizes()).compute(), mf.line(x[1:], y[1:]))


def test_advice_works_when_followed(rng):
    table = pd.DataFrame({"a": X5, "b": X5**2, "y": Y5})
    with pytest.raises(TypeError, match=r"formula\(spec, data\)"):
        mf.ols("y ~ a", table)
    with pytest.raises(TypeError, match="one column"):
        mf.formula("y ~ a", table, cov_type=mf.Cluster(["a", "b"]))
    with pytest.raises(ValueError, match="backticks") as error:
        mf.formula("y ~ a b", table)
    assert "\x1b" not in str(error.value)

    X, y = rng.normal(size=(4, 9, 2)), rng.normal(size=(4, 9, 3))
    with pytest.raises(ValueError, match="several responses") as error:
        mf.ridge(X, y, 1.0)
    advised = eval(
        "mf." + str(error.value).rpartition("use ")[2], globals(), locals() | {"alpha": 1}
    )
    close(advised.params[2, 1], mf.ridge(X[2], y[2, :, 1], 1.0).params)
