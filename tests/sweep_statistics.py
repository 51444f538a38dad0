"""Every statistic and its derivative against `oracle.py`, on data that is hard after the fit.

`python tests/sweep_statistics.py numpy 600 [seed]` checks that many fits in each precision. With
`jax.numpy`, float32 runs without x64, and derivatives are checked too.
"""

import collections
import contextlib
import functools
import sys

import numpy as np
import oracle
from sweep import PARAMS_BOUND, STDERR_BOUND, library

import manyfit as mf

N, P = 24, 3
CODES, ALPHA = np.arange(N) // 3, 1e-3
L = np.array([[0, 1, 0, 0], [0, 1, 1, 0], [1, 1, 1, 1]])
COVARIANCES = {"HAC": mf.HAC(2), "cluster": mf.Cluster(CODES, N // 3)}
MODELS = ("classic", "HC0", "HC1", "HC2", "HC3", "HAC", "cluster")
MODELS += ("diagnose", "ridge", "wide", "grouped", "rolling")
WITH_LEVERAGE = ("HC2", "HC3", "diagnose", "ridge", "grouped")
OF_A_FIT = ("params", "stderr", "tvalue", "cov", "rss", "tss", "rse", "r2", "r2_adj", "loglik")
OF_A_FIT += ("vif", "anova_ss", "f")
PER_ROW = ("residuals", "fitted", "leverage", "rstandard", "rstudent", "cooks", "dffits")
# These inherit the error of the coefficients.
LINEAR = ("params", "tvalue", "anova_ss", "f", "wald", "fitted")
# These come from a factor that is stored in the working precision.
ROBUST = ("stderr", "tvalue", "cov", "f", "wald")
# These may pass through 0, so that their errors count against 1.
STANDARD = ("tvalue", "r2", "r2_adj", "loglik", "f", "wald", "rstandard", "rstudent", "dffits")
STANDARD += ("cooks", "leverage", "breusch_pagan", "jarque_bera", "durbin_watson")


def generate(rng, dtype, p=P):
    """Heteroscedastic noise, outliers, dummies, collinearity and mixed scales, each at random."""

    def extreme(chance=0.3):
        return float(np.finfo(dtype).eps) ** (-0.6 * rng.random()) if rng.random() < chance else 1.0

    X, noise = rng.normal(size=(N, p)), rng.normal(size=N) / extreme()
    X[:, 1] = X[:, 0] + X[:, 1] / extreme() ** 0.8
    if rng.random() < 0.4:
        X[:, 2] = np.arange(N) >= 15
    noise[15:] *= extreme()
    X[rng.integers(N), rng.integers(2)] *= extreme()
    y = X @ rng.normal(size=p) + noise + rng.choice([0, 10])
    y[rng.integers(N)] += extreme()
    X = (X + rng.choice([0, 0, 20], p)) * [extreme(0.2) ** rng.choice([-1, 1]) for _ in range(p)]
    return tuple(a.astype(dtype) for a in (X, y, 10 ** rng.uniform(-1, 1, N)))


def ours(model, X, y, weights):
    if model == "diagnose":
        found = mf.diagnose(X, y, weights=weights)
        tests = {name: getattr(found, name).statistic for name in ("breusch_pagan", "jarque_bera")}
        return tests | {name: getattr(found, name) for name in (*PER_ROW, "durbin_watson")}
    if model in ("ridge", "wide"):
        fit = mf.ridge(X, y, ALPHA, weights=weights)
        return {
            name: getattr(fit, name) for name in ("params", "rss", "r2", "df_effective", "loo_mse")
        }
    if model == "rolling":
        # The window straddles two chunks.
        longer = [a[np.r_[:7, :N]] for a in (X, y, weights)]
        fit = mf.rolling(*longer[:2], N, weights=longer[2])[-1]
    elif model == "grouped":
        fit = mf.grouped(X, y, np.ones(N, int), 2, weights=weights, cov_type="HC3")[1]
    else:
        fit = mf.ols(X, y, weights=weights, cov_type=COVARIANCES.get(model, model))
    return {name: getattr(fit, name) for name in OF_A_FIT} | {"wald": fit.test(L).statistic}


def exact(model, *data, along=None):
    if model == "diagnose":
        return oracle.influence(*data, along)
    if model in ("ridge", "wide"):
        return oracle.ridge(*data, along, alpha=float(data[0].dtype.type(ALPHA)))
    kind = {"rolling": "classic", "grouped": "HC3"}.get(model, model)
    return oracle.inference(*data, along, cov_type=kind, lags=2, codes=CODES, L=L)


def size_of(name, truth):
    if name == "cov":
        return np.outer(truth["stderr"], truth["stderr"])
    if name == "residuals":
        return np.abs(truth[name]).max()
    if name == "anova_ss":
        return truth[name] + truth["rse"] ** 2
    return np.abs(truth[name]) + (name in STANDARD)


@functools.cache
def _compiled(model, jax):
    values = functools.partial(ours, model)
    return jax.jit(values), jax.jit(jax.jacrev(values, (0, 1, 2)))


def ratios(rng, model, data, xp):
    """Each statistic's error over what a few roundings of the data would do, plus the bound."""
    dtype, truth = data[0].dtype, exact(model, *data)
    eps, nudges = float(np.finfo(dtype).eps), []
    # Rotating the rows of a wide design rounds each value as it does its column's largest.
    sizes = (np.abs(data[0]).max(0), *data[1:]) if model == "wide" else data
    for _ in range(3):
        along = [size * rng.normal(size=a.shape) for size, a in zip(sizes, data, strict=True)]
        nudges.append(exact(model, *data, along=along))
    if xp is np:
        found, jacobians = ours(model, *data), None
    else:
        found, jacobians = (f(*data) for f in _compiled(model, sys.modules["jax"]))
        along = [np.median(np.abs(a - a.mean(0)), 0) * rng.normal(size=a.shape) for a in data[:2]]
        along.append(data[2] * rng.normal(size=N))
    result, loss = {}, 0
    for name, values in found.items():
        rounding = np.max([np.abs(nudge[name]) for nudge in nudges], axis=0)
        size = size_of(name, truth)
        if name in ("rstandard", "cooks", "rstudent", "dffits"):
            # 1 - h, and RSS less a row, are resolved to eps² times the condition number.
            A = np.column_stack([np.ones(N), data[0]])
            condition = np.linalg.cond(A / np.linalg.norm(A, axis=0))
            rest = truth["odds"] + truth["rstudent"] ** 2 * (name in ("rstudent", "dffits"))
            size = size * (1 + eps * condition * rest / STDERR_BOUND[dtype])
        loss = max(loss, np.max(rounding / size))
        factor = 4 * PARAMS_BOUND[dtype] if name in LINEAR else 16
        spread = truth.get("spread", 0) * (name in ROBUST)
        limit = eps * ((4 * STDERR_BOUND[dtype] + spread) * size + factor * rounding)
        result[name] = np.max(np.abs(np.asarray(values) - truth[name]) / limit)
    # docs/accuracy.md names these losses of derivatives.
    loss = max(loss, truth.get("spread", 0), truth["odds"] * (model in WITH_LEVERAGE))
    loss = max(loss, np.abs(truth.get("rstudent", 0)).max())
    loss = max(loss, np.ptp(data[0], axis=0).max() * (model == "wide"))
    for i in range(3 if jacobians else 0):
        changes = exact(model, *data, along=[d * (i == j) for j, d in enumerate(along)])
        for name in found:
            terms = (np.asarray(jacobians[name][i]) * along[i]).reshape(*truth[name].shape, -1)
            size = np.linalg.norm(terms, axis=-1) + size_of(name, truth) / N
            limit = 16 * eps * (STDERR_BOUND[dtype] + 16 * loss) * size
            result[f"d {name} / d {'Xyw'[i]}"] = np.max(
                np.abs(terms.sum(-1) - changes[name]) / limit
            )
    return result


def sweep(xp, total, seed=0, models=MODELS, dtypes=(np.float64, np.float32)):
    """The worst ratio of error to limit for each model and statistic, and the NaN among them."""
    worst, absent = collections.defaultdict(float), collections.Counter()
    precision = contextlib.nullcontext if xp is np else sys.modules["jax"].enable_x64
    for dtype in dtypes:
        for turn in range(total):
            model, rng = models[turn % len(models)], np.random.default_rng([seed, turn])
            with precision(dtype == np.float64):
                found = ratios(rng, model, generate(rng, dtype, 30 if model == "wide" else P), xp)
            for name, ratio in found.items():
                absent[model, name] += bool(np.isnan(ratio))
                worst[model, name] = np.fmax(worst[model, name], ratio)
            if misses := {name: f"{r:.2g}" for name, r in found.items() if not r <= 1}:
                print(np.dtype(dtype), model, turn, misses, flush=True)
    return worst, +absent


if __name__ == "__main__":
    worst, absent = sweep(library(sys.argv[1]), *map(int, sys.argv[2:]))
    print(f"The worst error was {max(worst.values()):.2g} of its limit. NaN: {dict(absent)}")
    sys.exit(not max(worst.values()) <= 1)
