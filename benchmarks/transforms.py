"""A fit inside a model: transforms, gradients and ridge."""

import functools
import time

import numpy as np

import manyfit as mf
from benchmarks.data import DENSE_SHAPES, SAMPLE, label, read, realistic, sample_params, with_ones
from benchmarks.harness import Job, Peer, measure, milliseconds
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


def tensors(library, run):
    """The gradient is that of the sum of the squared slopes, in X and y."""
    import torch

    def differentiated(solver, X, y):
        X, y = X.detach().requires_grad_(), y.detach().requires_grad_()
        return torch.autograd.grad(solver(X, y)[:, 1:].square().sum(), (y, X))

    def theirs(A, y):
        return torch.linalg.lstsq(A, y[..., None]).solution[..., 0]

    for shape, X, y, X_, y_ in _shapes(library, run):
        params, A = sample_params(X, y), library.array(with_ones(X))
        peers = {"torch.linalg.lstsq": Peer(functools.partial(theirs, A, y_))}
        yield Job(label(shape), lambda X=X_, y=y_: read(mf.ols(X, y)), params, peers, 3)
        inverse = np.linalg.pinv(X[:SAMPLE] - X[:SAMPLE].mean(1, keepdims=True))
        yield Job(
            f"{label(shape)}, gradient",
            functools.partial(differentiated, lambda X, y: mf.ols(X, y).params, X_, y_),
            2 * (params[:, None, 1:] @ inverse)[:, 0],
            {"torch.linalg.lstsq": Peer(functools.partial(differentiated, theirs, A, y_))},
            3,
        )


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


def probe_data(n, p, outputs, seed=0):
    """float32 features that are correlated as a network's are, and outputs that they explain."""
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(p, p)) / np.arange(1, p + 1)[:, None] ** 0.75
    X = np.maximum(rng.normal(size=(n, p)) @ mixing + 0.5, 0)
    Y = X @ rng.normal(size=(p, outputs)) / p**0.5 + rng.normal(size=(n, outputs))
    return X.astype(np.float32), Y.astype(np.float32)


def probes(library, run):
    """Correlated float32 features. The peer of the last job is the same path without its 0."""
    from sklearn.linear_model import Ridge, RidgeCV

    X, Y = probe_data(max(run.scaled(4000), 600), 512, 10)
    X_, Y_, alphas = library.array(X), library.array(Y), np.logspace(-1, 3.5, 10)
    size, exact = f"{len(X):,} x 512, 10 outputs", (X.astype(float), Y.astype(float))
    yield Job(
        f"{size}, loo=False",
        lambda: (mf.ridge(X_, Y_, 1.0, axis=0, loo=False).params[:, 1:].T,),
        Ridge(1.0).fit(*exact).coef_.T,
        {"Ridge": Peer(lambda: Ridge(1.0).fit(X, Y).coef_.T)},
        0.5,
        tolerance=2e-3,
    )

    def errors(X, Y):
        return RidgeCV(alphas, store_cv_results=True).fit(X, Y).cv_results_.mean(0).T

    yield Job(
        f"{size}, 10 penalties, loo_mse",
        lambda: (mf.ridge(X_, Y_, alphas[:, None], axis=0).loo_mse,),
        errors(*exact),
        {"RidgeCV": Peer(lambda: errors(X, Y))},
        2,
        tolerance=2e-3,
    )
    rows, y = (a[..., -2000:].squeeze() for a in probe_data(30, 2000, 1))
    rows_, y_ = library.array(rows), library.array(y)

    def path(least):
        return mf.ridge(rows_, y_, np.append(alphas, least)).params[:10, 1:].T

    yield Job(
        "30 x 2,000, a 0 among 11 penalties",
        lambda: (path(0),),
        np.array([Ridge(a).fit(rows.astype(float), y.astype(float)).coef_ for a in alphas]).T,
        {"without": Peer(lambda: path(0.01))},
        1 / 3,
        tolerance=2e-3,
    )


def head_losses(xp):
    """The error of a ridge head on 5 outputs, by manyfit and by hand."""

    def ours(X, Y, new, alpha):
        fit = mf.ridge(X[:, None], Y.mT, alpha, loo=False)
        return (fit.predict(new[:, None]) ** 2).mean()

    def by_hand(X, Y, new, alpha):
        x_mean, y_mean = X.mean(1, keepdims=True), Y.mean(1, keepdims=True)
        X, eye = X - x_mean, xp.eye(X.shape[1], dtype=X.dtype)
        slopes = X.mT @ xp.linalg.solve(X @ X.mT + alpha * eye, Y - y_mean)
        return (((new - x_mean) @ slopes + y_mean) ** 2).mean()

    return ours, by_hand


def ridge_heads(run):
    import jax

    yield "### A ridge head, JAX\n\n16 x 25 x 256, 5 outputs, float32, `jit(grad)` in the features."
    yield "The targets are 4 and 1.3 times a hand-written solve's time.\n"
    yield "| `alpha` | First call, s | By hand | Step, ms | By hand |\n|---|--:|--:|--:|--:|"
    X, Y = (a.reshape(16, 50, -1) for a in probe_data(800, 256, 5))
    arrays = [jax.numpy.asarray(a) for a in (X[:, :25], Y[:, :25], X[:, 25:], np.float32(1))]
    measure(lambda: jax.jit(jax.grad(head_losses(jax.numpy)[1]))(*(a[:1] for a in arrays[:3]), 1.0))
    for kind in ("a number", "traced"):
        firsts, steps, gradients = [], [], []
        for loss in head_losses(jax.numpy):
            jax.clear_caches()
            fixed = functools.partial(loss, alpha=1.0) if kind == "a number" else loss
            step = functools.partial(
                jax.jit(jax.grad(fixed, (0, 2))), *arrays[: 3 + (fixed is loss)]
            )
            start = time.perf_counter()
            gradients.append(np.asarray(step()[0]))
            firsts.append(f"{time.perf_counter() - start:.2f}")
            steps.append(milliseconds(measure(step)[0]))
        assert abs(gradients[0] - gradients[1]).max() < 2e-3 * abs(gradients[1]).max()
        yield f"| {' | '.join([kind, *firsts, *steps])} |"
    yield ""
