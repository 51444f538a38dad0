"""Oracles and data that owe nothing to manyfit."""

import json
import math
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT.parent / "shared" / "reference"
X5, Y5 = np.array([1.0, 2, 3, 4, 5]), np.array([2.0, 3, 5, 4, 8])


def reference_files(folder):
    files = sorted((REFERENCE / folder).glob("*.json"))
    absent = pytest.mark.skip(
        reason=f"the certified values in ../shared/reference/{folder} are absent"
    )
    return [pytest.param(path, id=path.stem) for path in files] or [
        pytest.param(None, marks=absent)
    ]


def load(path):
    return json.loads(path.read_text())


def host(values):
    library = type(values).__module__
    if library.startswith("array_api_strict"):
        return np.asarray(values.to_device(values.__array_namespace__().Device("CPU_DEVICE")))
    if library.startswith("torch"):
        return values.numpy(force=True)
    return values.get() if library.startswith("cupy") else np.asarray(values)


def close(actual, expected, rtol=1e-9, atol=0.0, label=""):
    """Also requires equal shapes, and NaN in the same places."""
    actual, expected = host(actual), np.asarray(host(expected), float)
    assert expected.ndim == 0 or actual.shape == expected.shape, label
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, err_msg=label)


def same_fit(
    actual, expected, rtol=1e-9, names=("params", "stderr", "rse", "r2", "nobs", "status")
):
    for name in names:
        close(getattr(actual, name), getattr(expected, name), rtol, rtol / 1000, name)


def tolerance(dtype):
    return 1e-9 if dtype == np.float64 else 2e-3


def realistic(rng, batch, n, p, dtype=np.float64):
    """Correlated predictors with large means."""
    X = rng.normal(size=(*batch, n, p)) + rng.normal(size=(*batch, n, 1)) + 20
    y = X @ np.linspace(1, 2, p) + 50 + rng.normal(size=(*batch, n))
    return X.astype(dtype), y.astype(dtype)


def as_integers(rows):
    """Numbers over their common denominator, and that."""
    ratios = [[value.as_integer_ratio() for value in row] for row in rows]
    common = max(below for row in ratios for _, below in row)
    return np.array([[a * (common // b) for a, b in row] for row in ratios], object), common


def exact(X, y, weights=None, intercept=True):
    """Least squares in exact arithmetic, on the values as they are stored."""
    pairs = zip(np.asarray(X).reshape(len(y), -1).tolist(), np.asarray(y).tolist(), strict=True)
    rows, unit = as_integers([[*[1] * intercept, *row, value] for row, value in pairs])
    w, w_unit = as_integers([[1] * len(y) if weights is None else np.asarray(weights).tolist()])
    gram, k = (rows.T * w) @ rows, rows.shape[1] - 1
    tss = gram[k, k] - (Fraction(gram[0, k] ** 2, gram[0, 0]) if intercept else 0)
    # Bareiss's elimination, whose divisions leave no remainder.
    work, determinant = np.hstack([gram, np.eye(k + 1, dtype=int).astype(object)]), 1
    for j in range(k):
        row = work[j].copy()
        work = (work * row[j] - work[:, j, None] * row) // determinant
        work[j], determinant = row, row[j]
    rss, df = work[k, k], int(np.count_nonzero(w)) - k
    return SimpleNamespace(
        params=(work[:k, k] / determinant).astype(float),
        stderr=np.sqrt([work[j, k + 1 + j] * rss / (determinant**2 * df) for j in range(k)]),
        rss=rss / (determinant * unit**2 * w_unit),
        rse=math.sqrt(rss / (determinant * unit**2 * w_unit * df)),
        r2=float(1 - Fraction(rss, determinant) / tss),
    )


def discounted(rng, dtype):
    """A line of 1,024 rows. Rows 640 to 767 are wild, and have next to no weight."""
    x, weights, wild = rng.normal(size=1024), np.ones(1024), 0.1 / np.finfo(dtype).eps
    y = 1 + x + 0.01 * rng.normal(size=1024)
    x[640:768], y[640:768] = wild * rng.uniform(1, 2, (2, 128))
    weights[640:768] = 1e-8 / wild**2
    return x.astype(dtype), y.astype(dtype), weights.astype(dtype)


def agrees_with_exact(fit, X, y, rtol, names=("params", "stderr", "rse", "r2"), **options):
    same_fit(fit, exact(X, y, **options), rtol, names)


def digits(actual, certified):
    certified = np.asarray(certified, float)
    error = np.abs(host(actual) - certified) / np.where(certified == 0, 1, np.abs(certified))
    return -math.log10(max(error.max(), 1e-15))
