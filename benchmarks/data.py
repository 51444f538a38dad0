"""Realistic data, and slow but trustworthy answers."""

import numpy as np

DENSE_SHAPES = [
    (100_000, 100, 1),
    (100_000, 20, 3),
    (20_000, 100, 4),
    (2000, 500, 16),
    (100, 2000, 64),
]
SAMPLE = 20


def tolerance(dtype):
    return 1e-7 if np.dtype(dtype) == np.float64 else 2e-3


def label(shape, dtype=np.float64):
    return " x ".join(f"{size:,}" for size in shape) + (
        ", float32" if np.dtype(dtype) == np.float32 else ""
    )


def realistic(fits, n, p, dtype=np.float64, seed=0, shared=False):
    """Predictors with means of 50 to 150 deviations, correlated at 0.5. R² is 0.1 to 0.999."""
    rng, designs = np.random.default_rng(seed), () if shared else (fits,)
    X = rng.standard_normal((*designs, n, p), dtype)
    X += rng.standard_normal((*designs, n, 1), dtype)
    X *= 0.5**0.5
    slopes = rng.standard_normal((fits, p), dtype)
    y = slopes @ X.T if shared else (X @ slopes[..., None])[..., 0]
    r2 = rng.permutation(
        np.linspace(0.1, 0.999, fits + 2)[1:-1] if fits < 3 else np.linspace(0.1, 0.999, fits)
    )
    y += rng.standard_normal((fits, n), dtype) * (y.std(1) * np.sqrt(1 / r2 - 1))[:, None].astype(
        dtype
    )
    X += rng.uniform(50, 150, p).astype(dtype)
    y += 100
    return X, y


def with_ones(X, xp=np):
    return xp.concatenate([xp.ones_like(X[..., :1]), X], axis=-1)


def coefficients(X, y, weights=None):
    """One fit's parameters, by SVD of the centred rows without gaps."""
    X, y = np.asarray(X, float).reshape(len(y), -1), np.asarray(y, float)
    X, y, weights = (
        a[~np.isnan(y)] for a in (X, y, np.ones(len(y)) if weights is None else weights)
    )
    if len(y) <= X.shape[1] + 1:
        return np.full(X.shape[1] + 1, np.nan)
    x_mean, y_mean, root = np.average(X, 0, weights), np.average(y, 0, weights), np.sqrt(weights)
    slopes = np.linalg.lstsq((X - x_mean) * root[:, None], (y - y_mean) * root)[0]
    return np.array([y_mean - x_mean @ slopes, *slopes])


def sample_params(X, *per_row):
    """The first few fits' parameters, from X, y and perhaps the weights."""
    fits = range(min(SAMPLE, len(per_row[0])))
    return np.array(
        [coefficients(X if X.ndim == 2 else X[i], *(a[i] for a in per_row)) for i in fits]
    )


def read(fit):
    return fit.params, fit.stderr, fit.r2
