"""Long and wide float32 fits against the bound in docs/accuracy.md. The oracle is float64 QR.

`python tests/sweep_large.py LIBRARY SHAPES [seed]` tries that many on numpy, numba or jax.numpy.
"""

import sys

import numpy as np
from helpers import host
from sweep import conditioned, heavy_tailed, kahan, library, limits, polynomial

import manyfit as mf

EPS = float(np.finfo(np.float32).eps)
# The rounding of long sums multiplies the bound's constants by this.
GROWTH = 4
SIZES = [(30, 1), (40, 3), (250, 2), (700, 3), (3000, 2), (20_000, 1)]
SIZES += [(100, 8), (200, 14), (9000, 11), (200, 30), (400, 70)]


def worst_ratio(fit, X, y, weights=None, intercept=True):
    """The largest error of a batch's ok fits over its bound."""
    root = np.sqrt(np.ones(y.shape) if weights is None else weights.astype(float))
    A = np.concatenate([np.ones((*X.shape[:2], int(intercept))), X], -1) * root[..., None]
    ok, k = host(fit.ok), A.shape[-1]
    rows = np.concatenate([A, (y * root)[..., None]], -1)[ok]
    r = np.linalg.qr(rows, "r")
    inverse, residual = np.linalg.inv(r[:, :k, :k]), np.abs(r[:, k, k:])
    params = (inverse @ r[:, :k, k:])[..., 0]
    unscaled, norms = np.linalg.norm(inverse, axis=-1), np.linalg.norm(rows, axis=1)
    stderr = unscaled * residual / np.sqrt(np.count_nonzero(root[ok], axis=1) - k)[:, None]
    fitted_limit, stderr_limit = limits(X.dtype, params, unscaled, norms, residual, GROWTH)
    errors = [
        np.abs(host(fit.params)[ok] - params) / (unscaled * fitted_limit),
        np.abs(host(fit.stderr)[ok] - stderr) / (stderr * stderr_limit),
    ]
    return np.max(errors, initial=0)


def generate(rng, fits, n, p, shared, weighted):
    designs = 1 if shared else fits
    family = rng.choice([conditioned, kahan, heavy_tailed, polynomial][: 3 + (p < 6)])
    conditions = EPS ** -(rng.random(designs) ** rng.choice([0.3, 3]))
    X = np.array([family(rng, n, p, condition) for condition in conditions])
    X += rng.choice([0, 0, 1, 100], (designs, 1, p)) * (1 if p < 6 else 0.05)
    X *= 10.0 ** rng.integers(-3, 4, (designs, 1, p))
    y = (X / np.abs(X).max(1, keepdims=True) * rng.normal(size=(fits, 1, p))).sum(-1)
    y += EPS ** rng.random((fits, 1)) ** 2 * rng.normal(size=y.shape)
    y += rng.choice([0, 50], (fits, 1))
    if rng.random() < 0.3:
        # An outlier in a row that may become an origin.
        row, size = rng.choice([0, n // 2, n - 1]), 10 ** rng.uniform(0, 5)
        X[:, row], y[:, row] = X[:, row] * rng.choice([1, size]), y[:, row] * size
    if not weighted:
        return np.float32(X), np.float32(y), None
    # A stretch of rows is as far off as its weights say, or is removed.
    wild = np.abs(np.arange(n) - rng.integers(n)) < 0.3 * n * rng.random()
    reach = EPS ** -(wild * rng.random((designs, 1)))
    weights = 10 ** rng.uniform(-2, 2, y.shape) * np.where(wild, rng.integers(2) / reach**2, 1)
    return np.float32(X * reach[..., None]), np.float32(y * reach), np.float32(weights)


def stacked(X, y, weights, intercept):
    return mf.ols(X, y, weights=weights, intercept=intercept)


def rows_first(X, y, weights, intercept):
    y, weights = (a if a is None else a.T.copy() for a in (y, weights))
    return mf.ols(X, y, weights=weights, intercept=intercept, axis=0)


def as_groups(X, y, weights, intercept):
    X = X.repeat(len(y) // len(X), 0).reshape(y.size, -1)
    codes, weights = np.arange(y.size) // y.shape[1], None if weights is None else weights.ravel()
    return mf.grouped(X, y.ravel(), codes, len(y), weights=weights, intercept=intercept)


def expanding(X, y, weights, intercept):
    return mf.rolling(X, y, None, weights=weights, intercept=intercept)[:, -1]


def sweep(xp, shapes, seed=0):
    """The worst ratio of error to bound, and the number of fits that were ok."""
    rng, worst, checked = np.random.default_rng(seed), 0.0, 0
    for _ in range(shapes):
        n, p = SIZES[rng.integers(len(SIZES))]
        layout = rng.choice([stacked, rows_first, as_groups, expanding][: 3 + (p < 9)])
        fits = int(np.clip(200_000 // (n * p), 2, 8 if layout is expanding else 120))
        shared, weighted, intercept = (rng.random(3) < [0.35, 0.5, 0.8]).tolist()
        # Each shape is compiled once and used many times.
        for _ in range(30):
            data = generate(rng, fits, n, p, shared, weighted)
            fit = layout(*(a if a is None else xp.asarray(a) for a in data), intercept)
            ratio = worst_ratio(fit, *data, intercept)
            worst, checked = np.maximum(worst, ratio), checked + host(fit.ok).sum()
            if not ratio <= 1:
                print(f"{layout.__name__}: {ratio:.2g}", n, p, shared, weighted, intercept)
    return worst, checked


if __name__ == "__main__":
    worst, checked = sweep(library(sys.argv[1]), *map(int, sys.argv[2:]))
    print(f"{checked:,} fits were ok. The worst error was {worst:.2g} of its bound.")
    sys.exit(not worst <= 1)
