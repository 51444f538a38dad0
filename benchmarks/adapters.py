"""Tables and chunked cubes."""

import numpy as np

import manyfit as mf
from benchmarks.data import SAMPLE, coefficients, read, realistic, sample_params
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


def lags(library, run):
    """Against the same term as a ready-made column, in 5,000 groups of rows sorted by date."""
    import pandas as pd

    groups, days = run.scaled(5000), 200
    X, y = realistic(groups, days, 1)
    columns = {"x": X[..., 0].T.ravel(), "y": y.T.ravel(), "g": np.tile(np.arange(groups), days)}
    frame = pd.DataFrame(columns | {"day": np.repeat(np.arange(days), groups)})
    for term, order in [("lag(x)", None), ("x.diff()", None), ("lag(x)", "day")]:
        made = X[:, :-1] if "lag" in term else np.diff(X, axis=1)
        ready = frame.assign(x=np.r_[[np.nan] * groups, made[..., 0].T.ravel()])
        yield Job(
            f"y ~ {term}" + ", with order=" * (order is not None),
            lambda term=term, order=order: read(mf.formula(f"y ~ {term}", frame, "g", order=order)),
            sample_params(made, y[:, 1:]),
            {"a plain column": Peer(lambda ready=ready: read(mf.formula("y ~ x", ready, "g")))},
        )
