"""More rows than memory: Dask, and sums of pieces."""

import functools
import pickle
import time

import numpy as np

import manyfit as mf
from benchmarks.data import read, realistic, sample_params
from benchmarks.harness import Job, Peer, measure


def cubes(library, run):
    import xarray as xr

    rng, months = np.random.default_rng(0), np.arange(480.0)
    values = 280 + rng.standard_normal((480, run.scaled(180), 360)) + 0.01 * months[:, None, None]
    whole = xr.DataArray(values, {"time": months}, ("time", "lat", "lon"))

    def ours(cube):
        result = mf.xarray.line("time", cube, "time", nan_policy="omit")
        return result[["params", "slope_stderr"]].compute().params.values.reshape(-1, 2)

    def polyfit(cube):
        return cube.polyfit("time", 1).polyfit_coefficients.values.reshape(2, -1)[::-1].T

    for chunks, target in [({"lat": 45}, 8), ({"time": 120}, None), ({"time": 1}, 2)]:
        cube = whole.chunk(chunks)
        yield Job(
            f"Trends of a cube {whole.shape}, in chunks of {chunks}",
            functools.partial(ours, cube),
            sample_params(months[:, None], values[:, 0].T),
            {"xarray polyfit": Peer(functools.partial(polyfit, cube))},
            target,
        )


def streams(library, run):
    """Against one fit of all rows in memory, so 0.5x is twice as long."""
    add = library.compile(lambda total, X, y: total + mf.sums(X, y))

    def streamed(pieces):
        total = mf.sums(*pieces[0])
        for piece in pieces[1:]:
            total = add(total, *piece)
        return total.fit().params[None]

    for n, p, size in [(4_000_000, 8, 10_000), (1_000_000, 50, 10_000), (4_000_000, 8, 500_000)]:
        X, y = realistic(1, max(run.scaled(n), size), p)
        whole = [library.array(a[0]) for a in (X, y)]
        pieces = [
            [library.array(a[0, i : i + size]) for a in (X, y)] for i in range(0, y.size, size)
        ]
        peers = {
            "in memory": Peer(
                lambda whole=whole: read(mf.ols(*whole)), tidy=lambda found: found[0][None]
            )
        }
        name = f"{y.size:,} x {p}, in pieces of {size:,} rows"
        yield Job(name, functools.partial(streamed, pieces), sample_params(X, y), peers, 0.5)


def _tall(chunks, rows):
    import dask.array as da

    rng = da.random.default_rng(0)
    X = rng.random((chunks * rows, 8), chunks=(rows, 8)) + 100
    return X, X[:, 0] + rng.random(chunks * rows, chunks=rows)


def cluster(run):
    import dask
    import distributed

    yield "### Dask, one tall fit\n"
    yield "Two workers with one thread and 1 GB each, which may not spill. Times include drawing"
    yield "the data once for each pass, and building the graph.\n"
    yield "| Rows x 8 | Chunks | Covariance | Seconds | Peak memory of a worker so far, MB |"
    yield "|--:|--:|---|--:|--:|"
    settings = {f"distributed.worker.memory.{name}": False for name in ("target", "spill")}
    options = {"memory_limit": "1GB", "host": "127.0.0.1", "dashboard_address": None}
    # The scheduler serves HTTP even without a dashboard, by default on one fixed, public port.
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}

    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1e3

    with (
        dask.config.set(settings),
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as workers,
        distributed.Client(workers) as client,
    ):
        mf.ols(*_tall(4, 500_000), cov_type="HC1").compute()
        sizes = [(100, 20_000), (1000, 20_000), (400, 500_000)]
        for chunks, rows in ((run.scaled(chunks), rows) for chunks, rows in sizes):
            for cov_type in ("classic", "HC1"):
                start = time.perf_counter()
                fit = mf.ols(*_tall(chunks, rows), cov_type=cov_type).compute()
                seconds, most = time.perf_counter() - start, max(client.run(peak).values())
                assert abs(fit.params[1] - 1) < 6 * fit.stderr[1]
                size = f"{chunks * rows:,} | {chunks:,}"
                yield f"| {size} | {cov_type} | {seconds:.1f} | {most:.0f} |"
    X, y = (a[0] for a in realistic(1, 1_000_000, 8))
    with mf.thread_limit(1):
        (summing, sums) = measure(lambda: mf.sums(X, y))
    yield f"\nOn one thread, the sums of 1,000,000 x 8 take {summing * 1e3:.0f} ms. A merge takes"
    merging = measure(lambda: sums + sums)[0]
    yield f"{merging * 1e3:.2f} ms and moves {len(pickle.dumps(sums)):,} bytes.\n"
