"""Run by test_jax.py in a process of its own, as devices are fixed when JAX starts."""

import sys

import jax
import numpy as np
from helpers import close, exact, realistic
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import manyfit as mf

jax.config.update("jax_enable_x64", True)
mode = sys.argv[1]
mesh = jax.make_mesh((4,), ("fits",), (AxisType.Explicit if mode == "explicit" else AxisType.Auto,))
X, y = realistic(np.random.default_rng(0), (4000,), 100, 3)
X[5, :, 1] = X[5, :, 0] + 1e-5 * X[5, :, 1]


def statistics(X, y):
    fit = mf.ols(X, y)
    return fit.params, fit.stderr, fit.pvalue, fit.predict(X[:, :2])


def with_gradient(X, y):
    values, pull_back = jax.vjp(lambda y: statistics(X, y), y)
    return *values, pull_back((values[0] * 0 + 1, *(0 * value for value in values[1:])))[0]


def check(function, count):
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=P("fits"), out_specs=P("fits"))
    arrays = jax.device_put((X, y), NamedSharding(mesh, P("fits")))
    compiled = jax.jit(function).lower(*arrays).compile()
    assert "all-gather" not in compiled.as_text()
    results = compiled(*arrays)
    assert len(results) == count and all(result.sharding.spec[0] == "fits" for result in results)
    for result, expected in zip(results, statistics(X, y), strict=False):
        close(result, expected, 1e-7, 1e-12)
    return results


with jax.set_mesh(mesh):
    gradient = np.asarray(check(with_gradient, 5)[-1])
    close(gradient[0], np.linalg.pinv(np.column_stack([np.ones(100), X[0]])).sum(0), 1e-8)
    check(jax.vmap(lambda X, y: (mf.ols(X, y).params,)), 1)


def redone(X, y):
    """Which fits went through the fallback, which alone shifts positive columns by their least."""
    return np.all(np.asarray(fit_of(X, y)._tree.design.origin) == np.asarray(X).min(1), axis=-1)


def placed(array, *axes):
    return jax.device_put(array, NamedSharding(mesh, P(*axes)))


if mode == "shard_map":

    def of_all_rows(X, y):
        return sum(jax.lax.all_gather(mf.sums(X, y), "fits")).fit().params[None]

    spread = jax.shard_map(of_all_rows, mesh=mesh, in_specs=P("fits"), out_specs=P("fits"))
    close(np.asarray(jax.jit(spread)(X[5], y[5]))[0], exact(X[5], y[5]).params, 1e-9)
else:
    fit_of, positive = jax.jit(mf.ols), X - X.min() + 1
    marks = redone(placed(positive, "fits"), placed(y, "fits"))
    assert marks[5] and marks.mean() < 0.01
    close(
        fit_of(placed(X, None, "fits"), placed(y, None, "fits")).params, mf.ols(X, y).params, 1e-7
    )
    close(
        fit_of(placed(X[0], "fits"), placed(y[0], "fits")).params, mf.ols(X[0], y[0]).params, 1e-7
    )

    # One ill-conditioned design, and a first device with nothing but NaN.
    gaps = np.where(np.arange(4000)[:, None] < 1000, np.nan, y)
    fit = jax.jit(lambda X, y: mf.ols(X, y, intercept=False))(X[5], placed(gaps, "fits"))
    close(jax.device_get(fit).stderr, mf.ols(X[5], gaps, intercept=False).stderr, 1e-9)

    codes = np.arange(100) % 3
    with jax.set_mesh(mesh):
        slopes = jax.jit(jax.vmap(lambda X, y: mf.grouped(X, y, codes, 3).params))(
            placed(X[8:16], "fits"), placed(y[8:16], "fits")
        )
    close(np.asarray(slopes)[1], mf.grouped(X[9], y[9], codes).params, 1e-9)
    windows = jax.jit(lambda X, y: mf.rolling(X, y, 30).r2)(
        placed(X[8:16, :, :1], "fits"), placed(y[8:16], "fits")
    )
    close(windows, mf.rolling(X[8:16, :, :1], y[8:16], 30).r2, 1e-9)
