"""Rows in chunks give the results in memory, which other tests compare with outside values."""

import os
import signal
import threading

import numpy as np
import pytest
import statsmodels.api as sm
from helpers import close, host, realistic, same_fit, tolerance

import manyfit as mf

dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
CHUNKS = (1, 0, 40, 1, 1, 30, 17)

# The scheduler serves HTTP even without a dashboard, by default on one fixed, public port.
LOCAL = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Chunks this thin would otherwise be joined."""
    monkeypatch.setattr("manyfit._dask.pieces.AMPLE_ROWS", 0)
    with dask.config.set(scheduler="synchronous"):
        yield


def chunked(array, axis=0):
    chunks = [2] * array.ndim
    chunks[axis] = CHUNKS
    return da.from_array(array, tuple(chunks), asarray=False)


def troubled(rng, dtype):
    """An ordinary fit, one with gaps, an aliased one, a void one and a nearly perfect one."""
    X, y = realistic(rng, (5,), 90, 3, dtype)
    y[1, [0, 40, 41, 60]], X[2, :, 2], X[3, 7, 0] = np.nan, X[2, :, 0], np.inf
    y[4] = X[4].sum(1) + np.finfo(dtype).eps ** -0.3 * np.finfo(dtype).eps * y[4] * rng.normal(
        size=90
    )
    weights = rng.integers(0, 4, 90).astype(dtype)
    weights[7] = 1
    return X, y, {"weights": weights, "nan_policy": "omit"}


CODES = np.arange(90) * 7 % 11 - 1
COVARIANCES = {
    "HC1": "HC1",
    "HC3": "HC3",
    "HAC": mf.HAC(3),
    "long HAC": mf.HAC(41),
    "AR1": mf.AR1(),
    "cluster": mf.Cluster(CODES),
    "two-way": mf.TwoWayCluster(CODES, np.arange(90) // 8),
}


@pytest.mark.parametrize("kind", COVARIANCES)
def test_robust_covariances(rng, dtype, kind):
    X, y, options = troubled(rng, dtype)
    options["cov_type"] = COVARIANCES[kind]
    fit, expected = mf.ols(chunked(X, 1), chunked(y, 1), **options), mf.ols(X, y, **options)
    same_fit(
        fit.compute(),
        expected,
        tolerance(dtype),
        ("params", "stderr", "df_inference", "status", "nobs"),
    )
    slope = mf.line(X[0, :, 0], chunked(y[:2].T), X[0, :, 1:], axis=0, **options)
    close(
        slope.slope_stderr,
        mf.line(X[0, :, 0], y[:2], X[0, :, 1:], **options).slope_stderr,
        tolerance(dtype),
    )


def test_hard_covariances(rng):
    dummy = np.arange(90) % 2.0
    X, y = np.column_stack([dummy, 1 - dummy]), 5 + rng.normal(size=90) * 1e-7**dummy
    fit = mf.ols(X, chunked(y), intercept=False, cov_type="HC0")
    close(fit.stderr, [np.std(y[i::2] - 5) / 45**0.5 for i in (1, 0)], 1e-8)
    alone = mf.ols(np.column_stack([dummy, np.arange(90) == 20]), chunked(y), cov_type="HC2")
    assert alone.status.compute() == mf.Status.FULL_LEVERAGE
    codes = chunked(CODES + 1)
    fit = mf.ols(dummy, chunked(y), cov_type=mf.Cluster(codes, 11))
    close(
        fit.stderr,
        sm.OLS(y, sm.add_constant(dummy))
        .fit(cov_type="cluster", cov_kwds={"groups": CODES + 1})
        .bse,
    )
    assert mf.ols(dummy, y, cov_type=mf.Cluster(codes, 10)).status.compute() == mf.Status.INVALID


@pytest.mark.parametrize("kind", ["classic", "HC3", "cluster", "two-way", "HAC"])
def test_groups(rng, dtype, kind):
    X, y, options = troubled(rng, dtype)
    X, y, groups = (
        X[1],
        y[1],
        np.where(np.arange(90) < 45, np.arange(90) % 3, 3) - (np.arange(90) == 9),
    )
    options["cov_type"] = COVARIANCES.get(kind, kind)
    expected, fit = (
        mf.grouped(X, y, groups, 5, **options),
        mf.grouped(chunked(X), y, chunked(groups), 5, **options),
    )
    same_fit(fit.compute(), expected, 5 * tolerance(dtype))
    close(fit.params, expected.params, tolerance(dtype))
    del options["cov_type"]
    close(
        mf.residuals(X, chunked(y), groups, **options),
        mf.residuals(X, y, groups, **options),
        0,
        tolerance(dtype),
    )
    same_fit(
        mf.sums(X, chunked(y), groups, **options).fit().compute(),
        mf.grouped(X, y, groups, **options),
        tolerance(dtype),
    )


@pytest.mark.parametrize("weight_type", ["relative", "frequency"])
def test_values_for_each_row(rng, dtype, weight_type):
    X, y, options = troubled(rng, dtype)
    y[0, 50], X[1, :, 1] = 1e6, np.arange(90) == 7
    options |= {"weight_type": weight_type, "axis": 0}
    lazy, expected = (
        mf.diagnose(chunked(X, 1), chunked(y.T), **options),
        mf.diagnose(X, y.T, **options),
    )
    whole, rtol = lazy.compute(), tolerance(dtype)
    assert lazy.cooks.numblocks == (6, 3)
    for name in ("fitted", "leverage", "rstandard", "rstudent", "cooks", "durbin_watson"):
        close(getattr(whole, name), getattr(expected, name), rtol, rtol, name)
    close(lazy.persist().dffits, expected.dffits, rtol, rtol)
    for name in ("breusch_pagan", "jarque_bera"):
        close(getattr(lazy, name).statistic, getattr(expected, name).statistic, rtol)
    residuals = mf.residuals(X, chunked(y.T), **options)
    close(residuals, expected.residuals, rtol, 1e3 * np.finfo(dtype).eps * np.nanmax(y[0]))
    kept, rse = options["weights"] > 0, expected.fit.rse
    close(residuals[kept] / rse, expected.residuals[kept] / rse, rtol, rtol)
    same_fit(
        mf.diagnose(X, chunked(y.T), cov_type="HC1", **options).fit,
        mf.ols(X, y.T, cov_type="HC1", **options),
        rtol,
    )


def test_ridge(rng, dtype):
    X, y, options = troubled(rng, dtype)
    names = ("params", "rss", "df_effective", "loo_mse", "status")
    for alpha in (np.array([[0], [3], [1e5]]), np.arange(5) + 0.5):
        fit = mf.ridge(chunked(X, 1), y, alpha, **options)
        same_fit(fit.compute(), mf.ridge(X, y, alpha, **options), tolerance(dtype), names)
        close(fit.r2, mf.ridge(X, y, alpha, **options).r2, tolerance(dtype), tolerance(dtype))


@pytest.mark.parametrize(
    "window",
    [{"window": 1}, {"window": 12}, {"window": 44, "min_obs": 5}, {}, {"halflife": 9}],
    ids=str,
)
def test_windows(rng, window):
    X, y, options = troubled(rng, np.float64)
    options |= window | {"axis": 0}
    fit, expected = (
        mf.rolling(X[:4], chunked(y[:4].T), **options),
        mf.rolling(X[:4], y[:4].T, **options),
    )
    same_fit(fit.compute(), expected, 1e-7, ("params", "nobs", "status"))
    close(fit.stderr, expected.stderr, 1e-7)


def test_long_expanding_chunks(rng):
    X, y = realistic(rng, (), 1500, 2)
    y[700:900], X[:, 1] = np.nan, X[:, 0] + 1e-5 * X[:, 1]
    same_fit(*(mf.rolling(X, own, nan_policy="omit") for own in (da.from_array(y, 700), y)), 1e-7)


def test_top_pairs(rng, capsys):
    x, y, covariates = rng.normal(size=(90, 30)), rng.normal(size=(5, 30)), rng.normal(size=(30, 2))
    x[3, 4] = np.nan
    for options in ({"top": 2, "progress": True}, {"max_pvalue": 0.1, "nan_policy": "omit"}):
        expected = mf.top_pairs(x, y, covariates, **options)
        for series in (y, da.from_array(y, 2)):
            hits = mf.top_pairs(
                da.from_array(x, (CHUNKS, 30)), series, da.from_array(covariates), **options
            )
            same_fit(hits, expected, names=("x_index", "y_index", "slope_pvalue", "num_tests"))
    assert "100%" in capsys.readouterr().err


@pytest.mark.jax
def test_chunks_of_another_library(jax, rng):
    X, y = realistic(rng, (), 60, 2)
    lazy = da.from_array(y, 30).map_blocks(jax.numpy.asarray, meta=jax.numpy.empty(0))
    for cov_type in ("classic", mf.HAC(2), mf.Cluster(np.arange(60) % 7)):
        fit = mf.ols(X, lazy, cov_type=cov_type).compute()
        assert isinstance(fit.stderr, jax.Array)
        close(host(fit.stderr), mf.ols(X, y, cov_type=cov_type).stderr)


@pytest.fixture
def partitioned(panel):
    panel = (
        panel.sort_values("g")
        .assign(firm=np.arange(120) % 9)
        .astype(dict.fromkeys(["g", "h", "firm"], "category"))
    )
    panel.loc[panel.index[[3, 50]], "y"], panel.loc[panel.index[70], "g"] = np.nan, None
    frame = pytest.importorskip("dask.dataframe").from_pandas(
        panel.reset_index(drop=True).assign(row=range(120)), npartitions=6
    )
    return frame[(frame.row < 80) | (frame.row >= 100)]


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("y ~ x + np.log(w)", {"by": "g"}),
        ("y ~ x", {"by": ["h", "g"], "weights": "w", "cov_type": "HC1"}),
        ("y + w ~ x * C(g) + I(z > 3)", {"cov_type": mf.Cluster("firm")}),
    ],
)
def test_formulas(partitioned, spec, options):
    table = partitioned.compute()
    lazy, expected = mf.formula(spec, partitioned, **options), mf.formula(spec, table, **options)
    close(lazy.stderr, expected.stderr, 1e-8)
    assert (
        lazy.to_frame().iloc[:, :2].to_numpy().tolist()
        == expected.to_frame().iloc[:, :2].to_numpy().tolist()
    )
    close(lazy.compute().predict(table[:5]), expected.predict(table[:5]))


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("y ~ x", {"by": "z"}, "known categories"),
        ("y ~ C(z)", {}, "known categories"),
        ("y ~ center(x)", {}, "other partitions"),
        ("y ~ I(x - x.mean())", {}, "other partitions"),
        ("y ~ x", {"window": 5}, "in memory"),
        ("y ~ x | g", {}, "in memory"),
        ("y ~ q", {}, "no column"),
    ],
)
def test_what_partitions_cannot_do(partitioned, spec, options, message):
    with pytest.raises(ValueError, match=message):
        mf.formula(spec, partitioned, **options)


def test_only_formula_takes_partitions(partitioned):
    with pytest.raises(TypeError, match="call formula"):
        mf.ols(partitioned[["x"]], partitioned.y)
    with pytest.raises(TypeError, match="only formula"):
        mf.residuals("y ~ x", partitioned)


def test_no_rows_and_no_groups():
    none, some = da.zeros(0), da.ones(4, chunks=2)
    assert mf.ols(none, none, cov_type="HC1").status.compute() == mf.Status.TOO_FEW_ROWS
    assert mf.residuals(none, none).compute().shape == (0,)
    assert mf.grouped(some, some, np.full(4, -1)).params.shape == (0, 2)


def test_a_second_pass_reads_a_file_again(rng, tmp_path):
    xr, _ = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")
    cube = xr.DataArray(rng.normal(size=(90, 4)), {"time": np.arange(90)}, ("time", "lat"), "t2m")
    cube.to_netcdf(tmp_path / "cube.nc")
    with xr.open_dataarray(tmp_path / "cube.nc", chunks={"time": 20}) as stored:
        xr.testing.assert_allclose(
            *(mf.xarray.residuals("time", own, "time") for own in (stored, cube))
        )


def test_a_cluster_too_small_for_the_rows_that_loses_a_worker():
    distributed = pytest.importorskip("distributed")
    n, rng = 24_000_000, da.random.default_rng(0)
    # 1 GB of rows, for two workers of 600 MB that may not spill.
    X = rng.random((n, 4), chunks=(250_000, 4)) + 1000
    y = X[:, 0] - 2 * X[:, 3] + rng.random(n, chunks=250_000) - 0.5
    settings = {"distributed.worker.memory.target": False, "distributed.worker.memory.spill": False}
    with (
        dask.config.set(settings),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit="600MB",
            **LOCAL,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        lazy = mf.ols(X, y, cov_type="HC1")
        fit, victims = lazy.compute(), client.run(os.getpid)
        assert fit.nobs == n and fit.ok
        close((fit.params - [0, 1, 0, 0, -2]) / fit.stderr, 0, atol=4.5)
        close(fit.stderr[1:], n**-0.5, 1e-3)

        started = distributed.Event("started")
        marked = y.map_blocks(
            lambda chunk, block_id: started.set() or chunk if block_id == (40,) else chunk,
            meta=y._meta,
        )
        killer = threading.Thread(
            target=lambda: started.wait(300) and os.kill(min(victims.values()), signal.SIGKILL)
        )
        killer.start()
        again = mf.ols(X, marked, cov_type="HC1").compute()
        killer.join()
        assert min(victims.values()) not in client.run(os.getpid).values()
    same_fit(again, fit, 0)


def test_a_second_pass_over_chunks_that_a_cluster_holds(rng):
    distributed, sm = pytest.importorskip("distributed"), pytest.importorskip("statsmodels.api")
    dd, pd = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")
    X, y = rng.normal(size=(400, 2)), rng.normal(size=400)
    expected = sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC3").bse
    frame = dd.from_pandas(pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y}), 4)
    with distributed.Client(n_workers=1, **LOCAL) as client:
        pieces = [da.from_delayed(f, (100, 2), float) for f in client.scatter(np.split(X, 4))]
        fits = [
            mf.ols(da.from_array(X, (100, 2)).persist(), y, cov_type="HC3"),
            mf.ols(da.concatenate(pieces), y, cov_type="HC3"),
            mf.formula("y ~ a + b", frame.persist(), cov_type="HC3"),
        ]
        for fit in fits:
            close(fit.compute().stderr, expected)
