"""Panels and time series."""

import functools

import numpy as np

import manyfit as mf
from benchmarks.data import SAMPLE, coefficients, label, read, realistic, sample_params
from benchmarks.harness import Job, Peer


def _absorbed(run):
    import pandas as pd
    import pyfixest as pf

    rng, n = np.random.default_rng(0), max(run.scaled(1_000_000), 2000)
    firm, year = rng.integers(0, n // 20, n), rng.integers(0, 20, n)
    X = rng.normal(size=(2, n)) + np.sin(firm) + year / 10
    Y = X.sum(0) + np.cos(firm) + rng.normal(size=(50, n))
    data = pd.DataFrame(
        {"a": X[0], "b": X[1], "firm": firm, "year": year} | {f"y{i}": y for i, y in enumerate(Y)}
    )

    def spec(count):
        return " + ".join(f"y{i}" for i in range(count)) + " ~ a + b | firm + year"

    def theirs(count):
        found = pf.feols(
            spec(count),
            data,
            {"CRV1": "firm"},
            fixef_rm="none",
            lean=True,
            copy_data=False,
            store_data=False,
        )
        return np.array([fit.se() for fit in ([found] if count == 1 else found.to_list())])

    for count, sampled, target in [(1, 1, 2), (50, 10, 10)]:
        yield Job(
            f"two absorbed factors, clustered, {n:,} rows" + ", 50 responses" * (count > 1),
            lambda count=count: mf.formula(
                spec(count), data, cov_type=mf.Cluster("firm")
            ).stderr.reshape(-1, 2),
            theirs(min(count, 2)),
            {"pyfixest": Peer(functools.partial(theirs, sampled), count / sampled)},
            target,
            tolerance=1e-5,
        )


def _by_date(run):
    import polars as pl
    import polars_ols  # noqa: F401

    days, stocks = run.scaled(2500), 500
    X, y = realistic(days, stocks, 3)
    columns = {f"x{i}": X[..., i].ravel() for i in range(3)} | {"y": y.ravel()}
    dates = np.busday_offset("2000-01-03", np.arange(days)).repeat(stocks)
    frame = pl.DataFrame(columns | {"date": dates, "stock": np.tile(np.arange(stocks), days)})
    params = coefficients(X[0], y[0])
    theirs = (
        pl.col("y")
        .least_squares.ols("x0", "x1", "x2", mode="residuals", add_intercept=True)
        .over("date")
    )
    yield Job(
        f"residuals by date, {len(frame):,} rows of Polars",
        lambda: mf.residuals("y ~ x0 + x1 + x2", frame, by="date"),
        y[0] - params[0] - X[0] @ params[1:],
        {"polars-ols": Peer(lambda: frame.select(theirs)["y"])},
        2,
    )

    def last_windows(**options):
        return mf.formula("y ~ x0", frame, by="stock", **options).params[-stocks:]

    rows = np.count_nonzero(dates[::stocks] > dates[-1] - 91)
    yield Job(
        f"windows of 91 days, {len(frame):,} rows",
        functools.partial(last_windows, on="date", window="91D"),
        np.array([coefficients(X[-rows:, i, 0], y[-rows:, i]) for i in range(SAMPLE)]),
        {"windows of 65 rows": Peer(functools.partial(last_windows, order="date", window=65))},
        1 / 1.5,
    )


def panels(library, run):
    import pandas as pd

    yield from _absorbed(run)
    yield from _by_date(run)
    X, y = realistic(run.scaled(500), 2500, 1, shared=True)
    market, stocks = pd.Series(X[:, 0]), pd.DataFrame(y.T)

    def by_pandas():
        return (
            stocks.ewm(halflife=60)
            .cov(market)
            .div(market.ewm(halflife=60).var(), axis=0)
            .to_numpy()[50:]
        )

    yield Job(
        f"exponentially weighted betas, {label(y.shape)}",
        lambda: mf.rolling(X, y, halflife=60).params[:, 50:, 1].T,
        by_pandas(),
        {"pandas ewm": Peer(by_pandas)},
        2,
    )


def covariances(library, run):
    """Against manyfit's classic fit, or last against 10 lags. 0.25x is four times as long."""

    def job(name, X, y, cov_type, other, target):
        X_, y_ = library.array(X), library.array(y)
        ours, theirs = (
            lambda kind=kind: read(mf.ols(X_, y_, cov_type=kind)) for kind in (cov_type, other)
        )
        return Job(
            f"{name}, {label(X.shape)}",
            ours,
            sample_params(X, y),
            {"without": Peer(theirs)},
            target,
        )

    kinds = {
        "HC3": "HC3",
        "HAC(4)": mf.HAC(4),
        "AR1": mf.AR1(),
        "Cluster": mf.Cluster(np.arange(100) // 5),
    }
    for name, cov_type in kinds.items():
        yield job(name, *realistic(run.scaled(20_000), 100, 4), cov_type, "classic", 1 / 4)
    yield job("HAC(3000)", *realistic(run.scaled(50), 20_000, 2), mf.HAC(3000), mf.HAC(10), 1 / 3)
