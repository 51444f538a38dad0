"""Functions of X, y and weights to differentiate, and differences to compare with."""

import functools

import numpy as np
from array_api_compat import array_namespace

import manyfit as mf


def directional(function, arrays, directions, step):
    """A fourth-order central difference, on NumPy."""

    def at(t):
        return function(
            *(array + t * step * d for array, d in zip(arrays, directions, strict=True))
        )

    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * step)


def flat(values):
    xp = array_namespace(values[0])
    return xp.concat([xp.reshape(value, (-1,)) for value in values])


def dense_outputs(X, y, w):
    fit = mf.ols(X, y, weights=w)
    names = [
        "params",
        "stderr",
        "pvalue",
        "cov",
        "rss",
        "tss",
        "rse",
        "r2",
        "r2_adj",
        "f",
        "f_pvalue",
        "aic",
        "vif",
        "anova_ss",
    ]
    interval = fit.predict_interval(X[0, :2], "prediction", weights=2.0)
    return flat(
        [
            *(getattr(fit, n) for n in names),
            fit.conf_int(),
            *interval,
            fit.test(np.eye(3)[1:], 1).pvalue,
        ]
    )


def robust_outputs(X, y, w):
    fit = mf.ols(X[0], y, weights=w[0], cov_type="HC3")
    return flat([fit.stderr, fit.f, mf.ols(X[0], y, weights=w[0], cov_type=mf.HAC(2)).stderr])


def partial_outputs(X, y, w):
    result = mf.pearson(X[..., 0], y, X[0, :, 1], weights=w[0])
    return flat([result.r, result.pvalue, result.conf_int()])


def diagnostic_outputs(X, y, w):
    d = mf.diagnose(X, y, weights=w)
    return flat([d.residuals, d.cooks, d.dffits, d.durbin_watson, d.breusch_pagan.statistic])


def grouped_outputs(X, y, w):
    cov_type = mf.Cluster(np.arange(24) // 5)
    fit = mf.grouped(
        X.reshape(24, 2), y.reshape(24), np.arange(24) % 2, weights=w.reshape(24), cov_type=cov_type
    )
    return flat([fit.params, fit.stderr, fit.r2])


def rolling_outputs(X, y, w):
    fit = mf.rolling(X[0], y, 7, weights=w)[:, 6:]
    return flat([fit.params, fit.stderr, fit.r2, fit.loglik])


def ridge_outputs(X, y, w, rows=12):
    xp = array_namespace(X)
    X = xp.concat([X, xp.sin(X), xp.cos(X)], axis=-1)[:, :rows]
    fit = mf.ridge(X, y[:, :rows], w[:, -1], weights=w[:, :rows])
    return flat([fit.params, fit.rss, fit.r2, fit.df_effective, fit.loo_mse, fit.predict(X[0])])


def path_outputs(X, y, w):
    fit = mf.ridge(X[0], y, w[0, :3, None], loo=False)
    return flat([fit.params, fit.rss, fit.df_effective])


def many(values):
    """Twelve series from two."""
    xp = array_namespace(values)
    return xp.concat([xp.sin(values * i) + i for i in range(1, 7)], axis=0)


def pair_outputs(X, y, w):
    fit = mf.line(many(X[..., 0])[:, None], many(y), weights=np.arange(12.0))
    return flat([fit.params, fit.stderr, fit.r])


def shared_outputs(X, y, w):
    gaps = np.where(np.eye(12) > 0, np.nan, 0)
    gaps = y.new_tensor(gaps) if hasattr(y, "new_tensor") else gaps
    fit = mf.ols(
        many(X.mT)[:5, 0].mT, many(many(y))[:60].reshape(5, 12, 12) + gaps, nan_policy="omit"
    )
    return flat([fit.params, fit.stderr, fit.r2])


def panel_outputs(X, y, w):
    X, y, w = X.reshape(24, 2), y.reshape(24), w.reshape(24)
    factors, ways = (
        (np.arange(24) // 4, np.arange(24) % 3),
        (np.arange(24) // 6, np.arange(24) // 3),
    )
    fit = mf.ols(X, y, weights=w, absorb=factors, cov_type=mf.TwoWayCluster(*ways))
    return flat([fit.params, fit.stderr, fit.r2, mf.residuals(X, y, weights=w, absorb=factors)])


def time_outputs(X, y, w):
    fit = mf.rolling(X[..., :1], y, halflife=5, weights=w)[:, 5:]
    trend = mf.ols(
        X, array_namespace(y).cumulative_sum(y, axis=-1) / 3 + y, weights=w, cov_type=mf.AR1()
    )
    return flat([fit.params, fit.stderr, fit.rss, trend.pvalue, mf.fama_macbeth(fit[0], 2).stderr])


def row_outputs(X, y, w):
    X, y, w, groups = X.reshape(24, 2), y.reshape(24), w.reshape(24), np.arange(24) % 2
    fit = mf.grouped(X, y, groups, weights=w, weight_type="absolute")
    found = fit.test(np.eye(3)[1], alternative="less")
    return flat(
        [
            mf.residuals(X, y, groups, weights=w),
            fit.predict(X, groups=groups),
            found.pvalue,
            fit.chi2_pvalue,
        ]
    )


OUTPUTS = {
    "panel": panel_outputs,
    "time": time_outputs,
    "rows": row_outputs,
    "path": path_outputs,
    "pairs": pair_outputs,
    "shared": shared_outputs,
    "dense": dense_outputs,
    "robust": robust_outputs,
    "partial": partial_outputs,
    "diagnose": diagnostic_outputs,
    "grouped": grouped_outputs,
    "rolling": rolling_outputs,
    "ridge": ridge_outputs,
    "wide-ridge": functools.partial(ridge_outputs, rows=4),
}


def point(rng):
    arrays = (rng.normal(size=(2, 12, 2)) + 3, rng.normal(size=(2, 12)), rng.uniform(1, 2, (2, 12)))
    return arrays, tuple(rng.normal(size=array.shape) for array in arrays)
