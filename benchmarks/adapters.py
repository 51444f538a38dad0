"""Tables and chunked cubes."""

import numpy as np

import manyfit as mf
from benchmarks.data import SAMPLE, coefficients, sample_params
from benchmarks.harness import Job, Peer
from benchmarks.layouts import grouped_data, table


def tables(library, run):
    """The column "By hand" compares with a pandas groupby of statsmodels."""
    import polars_ds as pds
    import statsmodels.formula.api as smf

    X, y, codes = grouped_data(run.scaled(2_000_000), 3)
    frame, names = table(X, y, codes)
    spec, expected = (
        "y ~ " + " + ".join(names),
        np.array([coefficients(X[codes == g], y[codes == g]) for g in range(SAMPLE)]),
    )
    pandas_frame = frame.to_pandas()
    sample = pandas_frame[codes < 100]
    report = pds.lin_reg_report(*names, target="y", add_bias=True)
    peers = {
        "polars-ds": Peer(
            lambda: frame.group_by("g").agg(b=report).explode("b").unnest("b"),
            tidy=lambda f: np.roll(
                f.sort("g", maintain_order=True)["beta"].to_numpy().reshape(-1, 4), 1, 1
            ),
        ),
        "statsmodels": Peer(
            lambda: (
                sample.groupby("g").apply(lambda rows: smf.ols(spec, rows).fit().params).to_numpy()
            ),
            (codes.max() + 1) / 100,
            by_hand=True,
        ),
    }
    for name, data in [("Polars", frame), ("pandas", pandas_frame)]:

        def ours(data=data):
            return np.asarray(mf.formula(spec, data, by="g").to_frame()["params"]).reshape(-1, 4)

        yield Job(f"formula(by=) on {len(y):,} rows of {name}", ours, expected, peers, 5)


def cubes(library, run):
    import xarray as xr

    rng, months = np.random.default_rng(0), np.arange(480.0)
    values = 280 + rng.standard_normal((480, run.scaled(180), 360)) + 0.01 * months[:, None, None]
    whole = xr.DataArray(values, {"time": months}, ("time", "lat", "lon"))
    for name, chunks in [("space", {"lat": 45}), ("time", {"time": 120})]:
        cube = whole.chunk(chunks)

        def ours(cube=cube):
            result = mf.xarray.line("time", cube, "time", nan_policy="omit")
            return result[["params", "slope_stderr"]].compute().params.values.reshape(-1, 2)

        polyfit = Peer(
            lambda cube=cube: (
                cube.polyfit("time", 1).polyfit_coefficients.values.reshape(2, -1)[::-1].T
            )
        )
        expected = sample_params(months[:, None], values[:, 0].T)
        yield Job(
            f"Trends of a cube {whole.shape}, chunked in {name}",
            ours,
            expected,
            {"xarray polyfit": polyfit},
            5,
        )
