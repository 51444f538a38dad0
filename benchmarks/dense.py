"""Stacks of fits with their own designs."""

import functools

import numpy as np

import manyfit as mf
from benchmarks import peers
from benchmarks.data import (
    DENSE_SHAPES,
    SAMPLE,
    label,
    read,
    realistic,
    sample_params,
    tolerance,
    with_ones,
)
from benchmarks.harness import Job, Peer, installed


def job(library, shape, dtype, others, target=2, name=None, data=None):
    X, y = data or realistic(*shape, dtype)
    X_, y_ = library.array(X), library.array(y)
    largest = library.compile(lambda X, y: (X.max(), y.max()))
    return Job(
        name or label(shape, dtype),
        lambda: read(mf.ols(X_, y_)),
        sample_params(X, y),
        others(X, y) | {"normal equations": peers.by_hand(library, X_, y_)},
        target,
        lambda: largest(X_, y_),
        tolerance(dtype),
    )


def against_peers(library, shape, dtype):
    target = library.target(7, 3) if shape[-1] <= 8 else library.target(3, 2)
    return job(library, shape, dtype, peers.cpu_peers, target)


def stacks(library, run):
    for dtype in (np.float64, np.float32):
        for fits, n, p in DENSE_SHAPES:
            yield against_peers(library, (run.scaled(fits), n, p), dtype)


def variants(library, run):
    """Against manyfit on the same shape without them, so 0.67x is 1.5 times as long."""
    rng = np.random.default_rng(0)
    for fits, n, p in DENSE_SHAPES:
        shape = (run.scaled(fits), n, p)
        X, y = realistic(*shape)
        weights, gaps = rng.uniform(0.5, 2, y.shape), np.where(rng.random(y.shape) < 0.1, np.nan, y)
        signal = (X - X.mean(1, keepdims=True)).sum(-1)
        close = 100 + signal + rng.normal(0, 5e-5**0.5, y.shape) * signal.std(1, keepdims=True)
        X_, y_ = library.array(X), library.array(y)
        for name, response, options, expected in [
            ("weights", y, {"weights": library.array(weights)}, sample_params(X, y, weights)),
            ("10% gaps", gaps, {"nan_policy": "omit"}, sample_params(X, gaps)),
            ("R² of 0.99995", close, {}, sample_params(X, close)),
        ]:
            ours = functools.partial(fit_and_read, X_, library.array(response), **options)
            plain = Peer(functools.partial(fit_and_read, X_, y_), tidy=lambda _, e=expected: e)
            target = library.target(1 / 1.5, 1 / 2)
            yield Job(f"{label(shape)}, {name}", ours, expected, {"without": plain}, target)


def fit_and_read(X, y, **options):
    return read(mf.ols(X, y, **options))


def odd_sizes(library, run):
    rng = np.random.default_rng(run.seed)
    for i, (fits, n, p) in enumerate(DENSE_SHAPES):
        fits, n, p = (max(1, round(size * 2 ** rng.uniform(-0.7, 0.7))) for size in (fits, n, p))
        yield against_peers(library, (run.scaled(fits), n, p), (np.float64, np.float32)[i % 2])


def on_device(library, run):
    """Ten times the batch, with the peers that a GPU has and a copy as the floor."""
    shapes = [(shape, dtype) for shape in DENSE_SHAPES for dtype in (np.float32, np.float64)]
    for (fits, n, p), dtype in [*shapes, ((100_000, 100, 4), np.float32)]:
        fits = run.scaled(10 * fits)
        # Drawing gigabytes of random numbers would take longer than all the fits.
        data = tuple(
            np.resize(a, (fits, *a.shape[1:]))
            for a in realistic(max(fits // 50, SAMPLE), n, p, dtype)
        )
        result = job(
            library, (fits, n, p), dtype, lambda X, y: peers.device_peers(X, y, run.gpu), data=data
        )
        arrays = [library.array(a) for a in data]
        result.floor = lambda arrays=arrays: [a.copy() for a in arrays]
        yield result


def ill_conditioned(library, run):
    shape = (run.scaled(20_000), 100, 4)
    X, y = realistic(*shape)
    clean = library.array(X.copy()), library.array(y)
    for name, rows, target in [
        ("1%", slice(0, None, 100), 0.5),
        ("All", slice(None), library.target(1, 1 / 3)),
    ]:
        X[rows, :, 1] = X[rows, :, 0] + 1e-4 * X[rows, :, 1]
        result = job(
            library,
            shape,
            np.float64,
            lambda X, y: {},
            target,
            f"{name} of {label(shape)} ill-conditioned",
            (X, y),
        )
        if name == "1%":
            result.peers = {
                "manyfit on a clean batch": Peer(
                    lambda: read(mf.ols(*clean)), tidy=lambda _, r=result: r.expected
                )
            }
        elif installed("lineax"):
            result.peers = {"Lineax QR": peers.jax_peers(with_ones(X), y)["Lineax QR"]}
        yield result
        X = np.array(clean[0].get() if library.name == "cupy" else clean[0])


def extremes(library, run):
    """One small fit, one tall fit, and wide fits."""
    import scipy.stats
    import statsmodels.api as sm

    X, y = (a[0] for a in realistic(1, 200, 3))
    A, x, X_, y_ = with_ones(X), X[:, 0].copy(), library.array(X), library.array(y)
    x_, target = library.array(x), library.target(1.5, None)

    def with_errors(fit, *names):
        return tuple(getattr(fit, name) for name in names)

    yield Job(
        "One fit, 200 x 3",
        lambda: with_errors(mf.ols(X_, y_), "params", "stderr"),
        sample_params(X, y[None])[0],
        {"statsmodels": Peer(lambda: with_errors(sm.OLS(y, A).fit(), "params", "bse"))},
        target,
    )
    yield Job(
        "One line, 200",
        lambda: with_errors(mf.line(x_, y_), "params", "slope_stderr"),
        sample_params(X[:, :1], y[None])[0],
        {
            "scipy.stats.linregress": Peer(
                lambda: scipy.stats.linregress(x, y),
                tidy=lambda f: np.array([f.intercept, f.slope]),
            )
        },
        target and 2,
    )

    def lstsq(X, y):
        A = with_ones(X[0])
        return {"np.linalg.lstsq": Peer(lambda: np.linalg.lstsq(A, y[0])[0][None])}

    yield job(library, (1, run.scaled(2_000_000), 15), np.float64, lstsq, 4)
    yield job(library, (run.scaled(20), 5000, 500), np.float64, peers.cpu_peers)


def growth(library, run):
    """Against ten times the time of a tenth of the job, so 0.83x is twelve times as long."""
    for name, small, large in [
        ("fits", (20_000, 100, 4), (200_000, 100, 4)),
        ("rows", (200, 10_000, 4), (200, 100_000, 4)),
    ]:
        small, large = ((run.scaled(fits), n, p) for fits, n, p in (small, large))
        tenth = job(library, small, np.float64, lambda X, y: {})
        result = job(
            library,
            large,
            np.float64,
            lambda X, y: {},
            10 / 12,
            f"Ten times the {name}, {label(large)}",
        )
        result.peers = {
            "ten times a tenth": Peer(tenth.run, 10, tidy=lambda _, r=result: r.expected)
        }
        yield result
