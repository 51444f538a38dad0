"""Generated fits against the bound in docs/accuracy.md.

The tests use a few. `python tests/sweep.py 1000000 [seed]` checks that many, in about eight
minutes on one core.
"""

import sys

import numpy as np
from helpers import exact

import manyfit as mf

# The bound, in units of eps: on the fitted values relative to the terms, and on standard errors.
PARAMS_BOUND = {np.dtype(np.float64): 2.0**11, np.dtype(np.float32): 2.0**8}
STDERR_BOUND = {np.dtype(np.float64): 2.0**14, np.dtype(np.float32): 2.0**11}


def orthonormal(rng, n, p):
    return np.linalg.qr(rng.normal(size=(n, p)))[0]


def conditioned(rng, n, p, condition):
    return orthonormal(rng, n, p) * np.geomspace(1, 1 / condition, p) @ orthonormal(rng, p, p)


def kahan(rng, n, p, condition):
    """Ill-conditioning that no pivot shows."""
    sine = min(condition ** (-1 / max(p - 1, 1)) * 2, 1)
    triangle = np.eye(p) - np.sqrt(1 - sine**2) * np.triu(np.ones((p, p)), 1)
    return orthonormal(rng, n, p) @ (sine ** np.arange(p)[:, None] * triangle)


def polynomial(rng, n, p, condition):
    return (rng.uniform(-1, 1, (n, 1)) + condition ** (1 / p) - 1) ** np.arange(1, p + 1)


def heavy_tailed(rng, n, p, condition):
    return rng.standard_cauchy((n, p)) * (rng.random((n, p)) < 0.7) + np.log(condition)


def bound_ratio(X, y, params, stderr, weights=None):
    """The worst error of one fit over its bound."""
    truth, eps = exact(X, y, weights), float(np.finfo(X.dtype).eps)
    root = np.sqrt(np.ones(len(y)) if weights is None else weights.astype(float))[:, None]
    norms = np.linalg.norm(np.column_stack([np.ones(len(y)), X, y]) * root, axis=0)
    terms = np.linalg.norm(norms * [*truth.params, 1])
    if truth.rse == 0:
        return float(
            np.linalg.norm((params - truth.params) * norms[:-1])
            / (PARAMS_BOUND[X.dtype] * eps * terms)
        )
    unscaled = truth.stderr / truth.rse
    condition = np.linalg.norm(unscaled * norms[:-1])
    # What rounding the data once more could do.
    params_limit = eps * unscaled * (PARAMS_BOUND[X.dtype] * terms + condition * truth.rss**0.5)
    stderr_limit = eps * truth.stderr * (STDERR_BOUND[X.dtype] + condition + terms / truth.rss**0.5)
    return max(
        np.max(np.abs(params - truth.params) / params_limit),
        np.max(np.abs(stderr - truth.stderr) / stderr_limit),
    )


def generate(rng, fits):
    dtype, p = rng.choice([np.float64, np.float32]), int(rng.integers(1, 5))
    n, eps = int(rng.integers(p + 2, 14)), np.finfo(dtype).eps
    family, conditions = (
        rng.choice([conditioned, kahan, polynomial, heavy_tailed]),
        (1 / eps) ** rng.random(fits) ** 2,
    )
    X = np.array([family(rng, n, p, condition) for condition in conditions])
    X = (X + rng.choice([0, 0, 1, 100], (fits, 1, p))) * 10.0 ** rng.integers(-3, 4, (fits, 1, p))
    signal = (X / np.abs(X).max(1, keepdims=True).clip(1e-30) * rng.normal(size=(fits, 1, p))).sum(
        -1
    )
    y = (
        signal
        + eps ** rng.random((fits, 1)) * rng.normal(size=(fits, n))
        + rng.choice([0, 50], (fits, 1))
    )
    weights = (10 ** rng.uniform(-2, 2, (fits, n))).astype(dtype) if rng.random() < 0.3 else None
    return X.astype(dtype), y.astype(dtype), weights


def sweep(total, seed=0):
    """The worst ratio of error to bound, and the number of fits that were ok."""
    rng, worst, checked = np.random.default_rng(seed), 0.0, 0
    for _ in range(total // 50):
        X, y, weights = generate(rng, 50)
        fit = mf.ols(X, y, weights=weights)
        params, stderr = fit.params, fit.stderr
        for i in np.flatnonzero(fit.ok):
            ratio = bound_ratio(
                X[i], y[i], params[i], stderr[i], None if weights is None else weights[i]
            )
            worst, checked = np.maximum(worst, ratio), checked + 1
    return worst, checked


if __name__ == "__main__":
    worst, checked = sweep(*map(int, sys.argv[1:]))
    print(f"{checked:,} fits were ok. The worst error was {worst:.2g} of its bound.")
    sys.exit(not worst <= 1)
