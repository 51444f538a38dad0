"""Shared designs, gaps, all pairs, groups and windows."""

import functools

import numpy as np

import manyfit as mf
from benchmarks.data import SAMPLE, coefficients, read, realistic, sample_params, with_ones
from benchmarks.harness import Job, Peer, installed
from benchmarks.peers import intercept_first


def shared_design(library, run):
    import jax
    from nilearn.glm import OLSModel
    from sklearn.linear_model import LinearRegression

    X, y = realistic(run.scaled(50_000), 300, 9, shared=True)
    A, Y = with_ones(X), np.ascontiguousarray(y.T)

    def lstsq(outputs):
        solve = jax.jit(lambda A, Y: jax.numpy.linalg.lstsq(A, Y)[:outputs])
        arrays = map(jax.numpy.asarray, (A, Y))
        return Peer(functools.partial(solve, *arrays), tidy=lambda found: found[0].T)

    peers = {
        "np.linalg.lstsq": Peer(lambda: np.linalg.lstsq(A, Y)[0].T),
        "jnp.linalg.lstsq": lstsq(1),
        "nilearn": Peer(lambda: OLSModel(A).fit(Y).theta.T),
        "scikit-learn": Peer(lambda: LinearRegression(fit_intercept=False).fit(A, Y).coef_),
    }
    for axis, values in [(-1, y), (0, Y)]:
        pair = library.array(X), library.array(values)
        ours = functools.partial(lambda pair, axis: read(mf.ols(*pair, axis=axis)), pair, axis)
        name, expected = (
            f"One design 300 x 9, {len(y):,} responses, axis={axis}",
            sample_params(X, y),
        )
        yield Job(name, ours, expected, peers, 2)
        with_rss = {"jnp.linalg.lstsq with residuals": lstsq(2)}
        yield Job("The same", ours, expected, with_rss, library.target(6, 3))


def gaps(library, run):
    import xarray as xr

    rng, months = np.random.default_rng(0), np.arange(240.0)
    Y = 280 + rng.standard_normal((240, run.scaled(50_000))) + 0.01 * months[:, None]
    Y[rng.random(Y.shape) < 0.1] = np.nan
    cube, Y_ = xr.DataArray(Y, {"time": months}, ("time", "pixel")), library.array(Y)
    for p in (1, 5):
        X = months[:, None] ** np.arange(1, p + 1)
        # Powers of time are the only design that polyfit takes.
        polyfit = Peer(lambda p=p: cube.polyfit("time", p).polyfit_coefficients.values[::-1].T)
        ours = functools.partial(
            lambda X: read(mf.ols(X, Y_, axis=0, nan_policy="omit")), library.array(X)
        )
        scale = 240.0 ** np.arange(p + 1)
        expected = sample_params(X / scale[1:], Y.T) / scale
        yield Job(
            f"{Y.shape[1]:,} series of 240, 10% missing, degree {p}",
            ours,
            expected,
            {"xarray polyfit": polyfit},
            library.target(100, 30),
        )


def all_pairs(library, run):
    rng, n = np.random.default_rng(0), 500
    genotypes = rng.binomial(2, 0.3, (run.scaled(5000), 1, n)).astype(np.int8)
    C, y = rng.standard_normal((n, 10)), rng.standard_normal((2000, n)) + 8
    x_, y_, C_, floats = map(library.array, (genotypes, y, C, genotypes[:, 0].astype(float)))
    product = library.compile(lambda x, y: x @ y.T)

    def ours():
        fit = mf.line(x_, y_, C_)
        return fit.slope, fit.slope_tvalue

    designs = (with_ones(np.column_stack([C, x[0]])) for x in genotypes[:3])
    expected = np.array([np.linalg.lstsq(A, y.T)[0][-1] for A in designs]).ravel()
    peer = Peer(lambda: product(floats, y_), tidy=lambda _: expected.reshape(3, -1))
    yield Job(
        f"All pairs, {len(genotypes):,} x 2,000",
        ours,
        expected.reshape(3, -1),
        {"the bare product": peer},
        0.5,
    )


def grouped_data(rows, p, seed=0):
    """Groups of lognormal sizes, each large enough that no peer refuses it."""
    rng, count = np.random.default_rng(seed), rows // 100
    shares = rng.lognormal(size=count)
    groups = np.concatenate(
        [
            np.repeat(np.arange(count), 5),
            rng.choice(count, rows - 5 * count, p=shares / shares.sum()),
        ]
    )
    X, y = realistic(1, rows, p)
    return X[0], y[0], rng.permutation(groups)


def table(X, y, groups):
    import polars as pl

    names = [f"x{i}" for i in range(X.shape[1])]
    return pl.DataFrame({**dict(zip(names, X.T, strict=True)), "y": y, "g": groups}), names


def groups(library, run):
    import duckdb
    import polars as pl
    import polars_ds as pds
    import polars_ols  # noqa: F401  (it adds `least_squares` to expressions)

    pds.config.LIN_REG_EXPR_F64 = True
    for p in (3, 1):
        X, y, codes = grouped_data(run.scaled(2_000_000), p)
        frame, names = table(X, y, codes)
        if p == 1:
            database = duckdb.from_arrow(frame.to_arrow())
            connection = duckdb.connect()
            connection.register("arrow", database.to_arrow_table())
            connection.execute("create table t as from arrow")
            query = (
                "select regr_intercept(y, x0) a, regr_slope(y, x0) b from t group by g order by g"
            )
            peers = {
                "DuckDB": Peer(
                    lambda c=connection: c.execute(
                        "select g, regr_slope(y, x0) from t group by g"
                    ).fetchnumpy(),
                    tidy=lambda _, c=connection, query=query: np.array(c.execute(query).fetchall()),
                )
            }
        else:
            theirs = {
                "polars-ds": pds.lin_reg(*names, target="y", add_bias=True, singular_x_tol=0.0),
                "polars-ols": pl.col("y").least_squares.ols(
                    *names, add_intercept=True, mode="coefficients"
                ),
            }
            peers = {
                name: Peer(
                    lambda e=expression, f=frame: f.group_by("g").agg(b=e), tidy=_coefficient_lists
                )
                for name, expression in theirs.items()
            }
        arrays, count = [library.array(a) for a in (X, y, codes)], len(y) // 100
        yield Job(
            f"{len(y):,} rows in {count:,} groups, p = {p}",
            lambda arrays=arrays, count=count: read(mf.grouped(*arrays, count)),
            np.array([coefficients(X[codes == g], y[codes == g]) for g in range(SAMPLE)]),
            peers,
            library.target(10, 5) if p == 3 else library.target(3, 1),
        )


def _coefficient_lists(frame):
    import polars as pl

    if frame["b"].dtype == pl.Struct:
        frame = frame.with_columns(b=pl.concat_list(pl.col("b").struct.unnest()))
    return intercept_first(frame)


def windows(library, run):
    import polars as pl
    import polars_ds as pds
    import polars_ols  # noqa: F401
    from statsmodels.regression.rolling import RollingOLS

    series, n, window = run.scaled(200), 2500, 252
    for shared in (False, True):
        X, y = realistic(series, n, 3, shared=shared)
        stacked = np.broadcast_to(X, (series, n, 3))
        frame, names = table(stacked.reshape(-1, 3), y.ravel(), np.repeat(np.arange(series), n))
        expected = np.full((1, n, 4), np.nan)
        for t in range(window, n, 100):
            expected[0, t] = coefficients(
                stacked[0, t - window + 1 : t + 1], y[0, t - window + 1 : t + 1]
            )

        def first_series(lists):
            return np.roll([row or [np.nan] * 4 for row in lists.head(n).to_list()], 1, -1).astype(
                float
            )

        rolled = pds.rolling_lin_reg(*names, target="y", window_size=window, add_bias=True)
        theirs = pl.col("y").least_squares.rolling_ols(
            *names, window_size=window, add_intercept=True, mode="coefficients"
        )
        peers = {
            "polars-ds": Peer(
                lambda f=frame, e=rolled: f.select(b=e.over("g")),
                tidy=lambda f: first_series(f["b"].struct.field("coeffs")),
            ),
            "polars-ols": Peer(
                lambda f=frame, e=theirs: f.select(b=e.over("g")),
                tidy=lambda f: first_series(
                    f.select(pl.concat_list(pl.col("b").struct.unnest())).to_series()
                ),
            ),
        }

        def loop(A=with_ones(stacked[0]), y=y[0]):  # noqa: B008
            fit = RollingOLS(y, A, window).fit()
            return fit.params, fit.bse

        def ours(X=library.array(X), y=library.array(y)):  # noqa: B008
            fit = mf.rolling(X, y, window)
            params, stderr = fit.params, fit.stderr
            return params[0], params, stderr

        peers["RollingOLS"] = Peer(loop, series, by_hand=True)
        yield Job(
            f"{series} series of 2,500, window 252" + ", shared X" * shared,
            ours,
            expected[0],
            peers,
            library.target(6, 2),
        )


def betas(library, run):
    import polars as pl

    series, n, window = run.scaled(200), 2500, 252
    X, y = realistic(series, n, 1)
    frame, _ = table(X.reshape(-1, 1), y.ravel(), np.repeat(np.arange(series), n))
    beta = pl.rolling_cov("x0", "y", window_size=window) / pl.col("x0").rolling_var(window)
    expected = np.full(n, np.nan)
    for t in range(window, n, 100):
        expected[t] = coefficients(X[0, t - window + 1 : t + 1], y[0, t - window + 1 : t + 1])[1]

    def ours(X=library.array(X), y=library.array(y)):  # noqa: B008
        found = read(mf.rolling(X, y, window))
        return found[0][0, :, 1], *found

    theirs = Peer(lambda: frame.select(b=beta.over("g")), tidy=lambda f: f["b"].to_numpy())
    yield Job(
        f"{series} series of 2,500, window 252, p = 1",
        ours,
        expected,
        {"Polars' rolling covariance over variance": theirs},
        library.target(1, None),
    )


def layouts(library, run):
    """For windows, the column "By hand" compares with statsmodels' RollingOLS."""
    for jobs in (shared_design, gaps, all_pairs, groups, windows, betas):
        if installed("polars_ds") or jobs is all_pairs:
            yield from jobs(library, run)
