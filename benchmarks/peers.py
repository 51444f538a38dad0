"""Other ways to fit a dense batch. Libraries are timed for the coefficients alone, on data that
is already in their format, with the column of ones in place."""

import functools

import numpy as np

from benchmarks.data import with_ones
from benchmarks.harness import Peer, installed


def normal_equations(xp, X, y):
    """The usual fast version, with standard errors and R²."""
    A = with_ones(X, xp)
    inverse = xp.linalg.inv(A.mT @ A)
    params = inverse @ (A.mT @ y[..., None])
    rss = ((y - (A @ params)[..., 0]) ** 2).sum(-1)
    tss = ((y - y.mean(-1, keepdims=True)) ** 2).sum(-1)
    variance = (
        xp.diagonal(inverse, axis1=-2, axis2=-1) * (rss / (A.shape[-2] - A.shape[-1]))[..., None]
    )
    return params[..., 0], xp.sqrt(xp.abs(variance)), 1 - rss / tss


def by_hand(library, X, y):
    function = library.compile(functools.partial(normal_equations, library.xp))

    def run():
        try:
            return function(X, y)
        except np.linalg.LinAlgError:
            # One singular matrix fails NumPy's whole stack, after the work is done.
            return np.full((len(y), X.shape[-1] + 1), np.nan)

    return Peer(run, by_hand=True)


def loop(function, *arrays, seconds_per_element=2e-8, overhead=2e-4):
    """A Python loop over fits, timed on as many as take about 50 ms."""
    fits = len(arrays[0])
    count = int(min(fits, max(2, 0.05 / (overhead + arrays[0][0].size * seconds_per_element))))
    return Peer(
        lambda: [function(*(a[i] for a in arrays)) for i in range(count)],
        fits / count,
        tidy=lambda rows: np.array([row.get() if hasattr(row, "get") else row for row in rows]),
    )


def jax_solvers():
    """Functions from one design, with its ones, and one response to the coefficients."""
    import jax.numpy as jnp

    solvers = {"jnp.linalg.lstsq": lambda A, y: jnp.linalg.lstsq(A, y)[0]}
    if installed("lineax"):
        import lineax as lx

        solvers["Lineax QR"] = lambda A, y: (
            lx.linear_solve(lx.MatrixLinearOperator(A), y, lx.QR(), throw=False).value
        )
    return solvers


def jax_peers(A, y):
    import jax

    A, y = jax.numpy.asarray(A), jax.numpy.asarray(y)
    # The SVD is slow, and on a GPU takes n² memory per fit, so it gets a sample.
    count = min(len(A), max(4, 2_000_000 // A[0].size))
    peers = {}
    for name, solver in jax_solvers().items():
        used = count if "lstsq" in name else len(A)
        peers[name] = Peer(
            functools.partial(jax.jit(jax.vmap(solver)), A[:used], y[:used]), len(A) / used
        )
    return peers


def polars_ds_peer(X, y, codes):
    import polars as pl
    import polars_ds as pds

    names = [f"x{i}" for i in range(X.shape[-1])]
    columns = {name: X[..., i].ravel() for i, name in enumerate(names)}
    frame = pl.DataFrame({**columns, "y": y.ravel(), "g": codes})
    if frame["g"].is_sorted():
        frame = frame.set_sorted("g")

    def run():
        pds.config.LIN_REG_EXPR_F64 = X.dtype == np.float64
        return frame.group_by("g").agg(
            b=pds.lin_reg(*names, target="y", add_bias=True, singular_x_tol=0.0)
        )

    return Peer(run, tidy=intercept_first)


def intercept_first(frame):
    rows = frame.sort("g")["b"].head(50).to_list()
    width = max(len(row or []) for row in rows)
    return np.roll(np.array([row or [np.nan] * width for row in rows], float), 1, axis=-1)


def cpu_peers(X, y):
    A, peers = with_ones(X), {}
    if installed("statsmodels"):
        import scipy.linalg
        import scipy.stats
        import statsmodels.api as sm

        peers["statsmodels"] = loop(lambda A, y: sm.OLS(y, A).fit().params, A, y)
        part = slice(min(len(A), max(4, 1_000_000 // A[0].size)))
        peers["scipy.linalg.lstsq"] = Peer(
            lambda: scipy.linalg.lstsq(A[part], y[part, :, None], check_finite=False)[0],
            len(A) / part.stop,
        )
        if X.shape[-1] == 1:
            peers["scipy.stats.linregress"] = Peer(
                lambda: scipy.stats.linregress(X[..., 0], y, axis=-1),
                tidy=lambda fit: np.column_stack([fit.intercept, fit.slope]),
            )
    if installed("polars_ds"):
        peers["polars-ds"] = polars_ds_peer(X, y, np.repeat(np.arange(len(y)), y.shape[1]))
    return peers | (jax_peers(A, y) if installed("jax") else {})


def device_peers(X, y, gpu):
    """The peers that run on a GPU. Without one, their CPU twins rehearse the same code."""
    A = with_ones(X)
    peers = jax_peers(A, y) if installed("jax") else {}
    if installed("torch"):
        import torch

        if torch.cuda.is_available() or not gpu:
            pair = [torch.as_tensor(a, device="cuda" if gpu else "cpu") for a in (A, y[..., None])]
            peers["torch.linalg.lstsq"] = Peer(lambda: torch.linalg.lstsq(*pair).solution)
    if installed("cupy") or not gpu:
        xp = __import__("cupy") if gpu else np
        sample = [xp.asarray(a[:256]) for a in (A, y)]
        peer = loop(lambda A, y: xp.linalg.lstsq(A, y, rcond=None)[0], *sample)
        peer.scale *= len(A) / len(sample[0])
        peers[f"{xp.__name__}.linalg.lstsq"] = peer
    return peers
