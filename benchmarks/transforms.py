"""A fit inside JAX's transforms."""

import functools
import time

import numpy as np

import manyfit as mf
from benchmarks.data import DENSE_SHAPES, SAMPLE, label, realistic, sample_params, with_ones
from benchmarks.harness import Job, Peer, measure
from benchmarks.peers import jax_solvers


def _shapes(library, run):
    for fits, n, p in DENSE_SHAPES:
        shape = (run.scaled(fits), n, p)
        X, y = realistic(*shape)
        yield shape, X, y, library.array(X), library.array(y)


def mapped(library, run):
    """The column "By hand" compares with the batched call."""
    import jax

    def params(X, y):
        return mf.ols(X, y).params

    for shape, X, y, X_, y_ in _shapes(library, run):
        A = with_ones(X_, library.xp)
        peers = {
            name: Peer(functools.partial(jax.jit(jax.vmap(f)), A, y_))
            for name, f in jax_solvers().items()
        }
        peers["batched"] = Peer(functools.partial(jax.jit(params), X_, y_), by_hand=True)
        yield Job(
            label(shape),
            functools.partial(jax.jit(jax.vmap(params)), X_, y_),
            sample_params(X, y),
            peers,
            2,
        )


def gradients(library, run):
    """The value of the sum of the squared slopes, and its gradient in X and y."""
    import jax

    def differentiated(solver):
        step = jax.value_and_grad(lambda X, y: (jax.vmap(solver)(X, y)[:, 1:] ** 2).sum(), (0, 1))

        def run(X, y):
            value, (for_X, for_y) = step(X, y)
            return for_y, for_X, value

        return jax.jit(run)

    for shape, X, y, X_, y_ in _shapes(library, run):
        slopes, centred = (
            sample_params(X, y)[:, None, 1:],
            X[:SAMPLE] - X[:SAMPLE].mean(1, keepdims=True),
        )
        peers = {
            name: Peer(
                functools.partial(
                    differentiated(lambda X, y, f=f: f(with_ones(X, library.xp), y)), X_, y_
                )
            )
            for name, f in jax_solvers().items()
        }
        ours = functools.partial(differentiated(lambda X, y: mf.ols(X, y).params), X_, y_)
        yield Job(label(shape), ours, 2 * (slopes @ np.linalg.pinv(centred))[:, 0], peers, 2)


def usual_ridge(xp, X, y):
    x_mean, y_mean = X.mean(1, keepdims=True), y.mean(1, keepdims=True)
    X, y = X - x_mean, y - y_mean
    slopes = xp.linalg.solve(X.mT @ X + xp.eye(X.shape[-1]), X.mT @ y[..., None])
    return xp.concatenate([y_mean - (x_mean @ slopes)[..., 0], slopes[..., 0]], axis=1)


def ridge(library, run):
    for shape, X, y, X_, y_ in _shapes(library, run):
        usual = library.compile(functools.partial(usual_ridge, library.xp))
        yield Job(
            label(shape),
            functools.partial(library.compile(lambda X, y: mf.ridge(X, y, 1.0).params), X_, y_),
            usual_ridge(np, X[:SAMPLE], y[:SAMPLE]),
            {"solve(XᵀX + αI, Xᵀy)": Peer(functools.partial(usual, X_, y_))},
            2,
        )


def compile_times():
    import jax

    yield "### Compiling, JAX\n\nSeconds to trace, lower and compile. The targets are 1 and 2.\n"
    yield "| Shape | `params` and `stderr` | Their gradient |\n|---|--:|--:|"
    measure(lambda: mf.ols(jax.numpy.arange(4.0), jax.numpy.arange(4.0)).stderr, 0.01)
    for shape in [(1, 100, 4), (20_000, 100, 4), (2000, 500, 16), (100, 2000, 64), (20, 1000, 256)]:
        X, y = jax.ShapeDtypeStruct(shape, np.float64), jax.ShapeDtypeStruct(shape[:2], np.float64)

        def loss(X, y):
            fit = mf.ols(X, y)
            return fit.params.sum() + fit.stderr.sum()

        cells = []
        for function in (loss, jax.grad(loss, (0, 1))):
            jax.clear_caches()
            start = time.perf_counter()
            jax.jit(function).lower(X, y).compile()
            cells.append(f"{time.perf_counter() - start:.1f}")
        yield f"| {label(shape)} | {' | '.join(cells)} |"
    yield ""
