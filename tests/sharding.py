"""Run by test_jax.py in a process of its own, as devices are fixed when JAX starts."""

import sys

import jax
import numpy as np
from helpers import close, realistic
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
