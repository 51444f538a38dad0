"""Generated fits against the bound in docs/accuracy.md.

The tests use a few. `python tests/sweep.py numpy 1000000 [seed]` checks that many, in about a
quarter of an hour on one core. With `numba` for `numpy`, all fits take Numba's kernels.
"""

import importlib
import math
import sys

import numpy as np
from helpers import exact

import manyfit as mf
from manyfit import _backends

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


def limits(dtype, params, unscaled, norms, residual, growth=1):
    """The bound (..., 1) on the fitted values, and the relative one on standard errors.

    `norms` are those of the columns and then y, and `residual` is the root of RSS.
    """
    eps, columns = float(np.finfo(dtype).eps), norms[..., :-1]
    terms = np.hypot(np.linalg.norm(params * columns, axis=-1, keepdims=True), norms[..., -1:])
    condition = np.linalg.norm(unscaled * columns, axis=-1, keepdims=True)
    with np.errstate(divide="ignore"):
        # Doubled precision resolves the residuals of a perfect fit only to twice their rounding.
        rounding = np.where(residual <= 4 * eps * terms, 2, 1) * terms / residual
        relative = eps * (growth * STDERR_BOUND[dtype] + condition + rounding)
    return eps * (growth * PARAMS_BOUND[dtype] * terms + condition * residual), relative


def bound_ratio(X, y, params, stderr, fitted, weights=None):
    """The worst error of one fit over its bound."""
    truth = exact(X, y, weights)
    root = np.sqrt(np.ones(len(y)) if weights is None else weights.astype(float))[:, None]
    norms = np.linalg.norm(np.column_stack([np.ones(len(y)), X, y]) * root, axis=0)
    if truth.rse == 0:
        fitted_limit = limits(X.dtype, truth.params, 0, norms, 0)[0]
        return float(np.linalg.norm((params - truth.params) * norms[:-1]) / fitted_limit[0])
    unscaled = truth.stderr / truth.rse
    fitted_limit, stderr_limit = limits(X.dtype, truth.params, unscaled, norms, truth.rss**0.5)
    fitted_error = np.linalg.norm((fitted - truth.params[0] - X @ truth.params[1:]) * root[:, 0])
    return max(
        fitted_error / fitted_limit[0],
        np.max(np.abs(params - truth.params) / (unscaled * fitted_limit)),
        np.max(np.abs(stderr - truth.stderr) / (truth.stderr * stderr_limit)),
    )


def generate(rng, fits, shared):
    dtype, p = rng.choice([np.float64, np.float32]), int(rng.integers(1, 5))
    n, eps = int(rng.integers(p + 2, 14)), np.finfo(dtype).eps
    family, conditions = (
        rng.choice([conditioned, kahan, polynomial, heavy_tailed]),
        (1 / eps) ** rng.random(fits) ** 2,
    )
    X = np.array([family(rng, n, p, condition) for condition in conditions])
    X = (X + rng.choice([0, 0, 1, 100], (fits, 1, p))) * 10.0 ** rng.integers(-3, 4, (fits, 1, p))
    X = X[:1] if shared else X
    signal = (X / np.abs(X).max(1, keepdims=True).clip(1e-30) * rng.normal(size=(fits, 1, p))).sum(
        -1
    )
    y = (
        signal
        + eps ** rng.random((fits, 1)) * rng.normal(size=(fits, n))
        + rng.choice([0, 50], (fits, 1))
    )
    if rng.random() < 0.6:
        return X.astype(dtype), y.astype(dtype), None
    weights = 10 ** rng.uniform(-2, 2, (fits, n))
    if rng.random() < 0.4:
        # Some rows are as far off as their weights say.
        wildness = (rng.random((len(X), n)) < 0.3) * rng.random((len(X), 1))
        reach = (1 / eps) ** wildness
        X, y, weights = X * reach[..., None], y * reach, weights / reach**2
    return X.astype(dtype), y.astype(dtype), weights.astype(dtype)


def spaced(rng, length, X, y, weights):
    """The same fits on `length` rows, of which the new ones hold large values and are removed."""
    places = np.sort(rng.choice(length, y.shape[1], replace=False))
    wide = [
        rng.normal(size=(len(a), length, *a.shape[2:])) * 10 ** rng.uniform(0, 9) for a in (X, y)
    ]
    wide.append(np.zeros((len(y), length)))
    for target, values in zip(wide, (X, y, 1 if weights is None else weights), strict=True):
        target[:, places] = values
    return [array.astype(X.dtype) for array in wide]


def stacked(rng, X, y, weights):
    return mf.ols(X, y, weights=weights)


def among_many(rng, X, y, weights):
    """Large batches are summed and factorised by other code than small ones."""
    many = [a if a is None else np.concatenate([a] * 100) for a in (X, y, weights)]
    return stacked(rng, *many)[: len(y)]


def one_by_one(rng, X, y, weights):
    return [
        mf.ols(X[i], y[i], weights=None if weights is None else weights[i]) for i in range(len(y))
    ]


def with_gaps(rng, X, y, weights):
    return stacked(rng, *spaced(rng, 40, X, y, weights))


def as_groups(rng, X, y, weights):
    order = rng.permutation(y.size)
    codes = np.arange(y.size) // y.shape[1]
    weights = None if weights is None else weights.ravel()[order]
    return mf.grouped(X.reshape(y.size, -1)[order], y.ravel()[order], codes[order], weights=weights)


def as_windows(rng, X, y, weights):
    """The fits end to end, after rows that keep them from lining up with the solver's chunks."""
    length, lead = rng.choice([y.shape[1], 40, 300, 700], p=[0.5, 0.3, 0.1, 0.1]), rng.integers(9)
    if length > y.shape[1]:
        X, y, weights = spaced(rng, length, X, y, weights)
    X, y, weights = (
        a if a is None else np.concatenate([a[0, :1]] * lead + list(a)) for a in (X, y, weights)
    )
    return mf.rolling(X, y, length, 1, weights=weights)[lead + length - 1 :: length]


# Each layout, and whether its fits share one design.
LAYOUTS = [(stacked, False), (among_many, False), (one_by_one, False), (with_gaps, False)]
LAYOUTS += [(stacked, True), (with_gaps, True), (as_groups, False), (as_windows, False)]


def sweep(total, seed=0):
    """The worst ratio of error to bound, and the number of fits that were ok."""
    rng, worst, checked = np.random.default_rng(seed), 0.0, 0
    for turn in range(total // 50):
        layout, shared = LAYOUTS[turn % len(LAYOUTS)]
        X, y, weights = generate(rng, 50, shared)
        for i, fit in enumerate(layout(rng, X, y, weights)):
            if fit.ok:
                design, w = X[i % len(X)], None if weights is None else weights[i]
                ratio = bound_ratio(design, y[i], fit.params, fit.stderr, fit.predict(design), w)
                worst, checked = np.maximum(worst, ratio), checked + 1
                if not ratio <= 1:
                    print(f"{layout.__name__}: {ratio:.2g}", design.tolist(), y[i].tolist(), w)
    return worst, checked


def library(name):
    """The array namespace of that name, or NumPy's with Numba's kernels for calls of any size."""
    _backends.FEWEST_FOR_NUMBA = 0 if name == "numba" else math.inf
    module = importlib.import_module(name)
    return np if name == "numba" else module


if __name__ == "__main__":
    library(sys.argv[1])
    worst, checked = sweep(*map(int, sys.argv[2:]))
    print(f"{checked:,} fits were ok. The worst error was {worst:.2g} of its bound.")
    sys.exit(not worst <= 1)
