"""Each public function and costly attribute, beside the libraries that compute the same."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
import xarray as xr
from sklearn.linear_model import Ridge, RidgeCV
from statsmodels.regression.rolling import RollingOLS
from statsmodels.stats.outliers_influence import variance_inflation_factor

import manyfit as mf
from benchmarks.data import coefficients, read, realistic, with_ones
from benchmarks.harness import Peer
from benchmarks.peers import jax_peers, polars_ds_peer

WINDOW = 30


class Host(NamedTuple):
    """Data as the peers want it: rows last in y, and the ones in place. One fit's, or a batch's."""

    A: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    gappy: np.ndarray
    #: For the design that all fits share.
    common: np.ndarray
    response: np.ndarray


def _as_kind(kind, X, y):
    """Data that users bring, and the generator does not."""
    signal = np.broadcast_to(X.sum(-1), y.shape)
    if kind == "correlated":
        return X[..., :1] + X / 300, y
    if kind == "dummies":
        return np.concat(
            [X[..., :1], X[..., 1:] > np.quantile(X[..., 1:], 0.8, -2, keepdims=True)], -1
        ), y
    if kind == "near-perfect":
        return X, signal + y / 1e4
    return (np.round(100 * a).astype(np.int64) for a in (X, y)) if kind == "integers" else (X, y)


class Sample:
    """Data as manyfit gets it. With no `fits` there is no batch axis."""

    def __init__(self, library, fits, n, p, dtype, axis, kind=None):
        rng, count = np.random.default_rng(0), fits or 1
        X, y = _as_kind(kind, *realistic(count, n, p, dtype))
        common, response = _as_kind(kind, *realistic(count, n, p, dtype, shared=True))
        weights = rng.uniform(0.5, 2, y.shape).astype(dtype)
        gappy = np.where(rng.random(y.shape) < 0.1, np.nan, y)
        stacked = np.broadcast_to(with_ones(common), (count, n, p + 1))
        self.host = Host(with_ones(X), y, weights, gappy, stacked, response)
        self.library, self.axis, self.count, self.n = library, axis, count, n

        self._cache, order = {}, "F" if kind == "Fortran order" else "C"

        def laid_out(values):
            return library.array(np.asarray(values.T if axis == 0 else values, order=order))

        pick = slice(None) if fits else 0
        self.X, self.fewer = (
            library.array(np.asarray(X[pick], order=order)),
            library.array(X[pick, :, :1].copy()),
        )
        self.x, self.y, self.weights, self.gappy, self.response = (
            laid_out(values[pick]) for values in (X[..., 0], y, weights, gappy, response)
        )
        self.common, self.time = library.array(common), library.array(common[:, 0].copy())
        self.covariates = library.array(common[:, 1:].copy())

    def fit(self, function=mf.ols, *arguments, **options):
        return function(*(arguments or (self.X, self.y)), axis=self.axis, **options)

    def cached(self, name, make):
        """Another form of the data, which is made outside the timing."""
        if name not in self._cache:
            self._cache[name] = make()
        return self._cache[name]

    def rows_last(self, values):
        return values.swapaxes(0, 1) if self.axis == 0 else values

    @functools.cached_property
    def long(self):
        """All fits' rows end to end, or interleaved as in a panel that is sorted by time."""
        A, y = self.host[:2]
        codes = np.broadcast_to(np.arange(self.count)[:, None], y.shape)
        parts = (self.rows_last(a) for a in (A[..., 1:], y, codes))
        return [np.ascontiguousarray(a.reshape(y.size, *a.shape[2:])) for a in parts]

    @functools.cached_property
    def groups(self):
        return [self.library.array(a) for a in self.long]

    @functools.cached_property
    def table(self):
        X, y, codes = self.long
        return pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y, "g": codes})

    @functools.cached_property
    def cube(self):
        dims = ("time", "pixel")[:: 1 if self.axis == 0 else -1][-self.response.ndim :]
        dims = dims if self.response.ndim == 2 else "time"
        return xr.DataArray(self.response, {"time": self.host.common[0, :, 1]}, dims)


class Case(NamedTuple):
    #: From a sample to a tuple, whose first entry is checked.
    ours: Callable
    #: The same values from one fit's `Host`. It is the oracle, and in a loop a peer.
    one: Callable
    #: From a sample to the peers that take a whole batch.
    batched: Callable = lambda sample: {}
    numpy_only: bool = False
    #: In place of `one`, where that is not accurate enough to be the oracle.
    oracle: Callable | None = None


def ols(h, **options):
    return sm.OLS(h.y, h.A).fit(**options)


def with_errors(fit):
    return (fit.params, fit.bse, fit.rsquared)[0]


def _solvers(weights):
    """Solvers get rows that are already weighted, or zeroed where there is a gap."""

    def peers(s):
        root = np.sqrt(weights(s.host))
        return jax_peers(s.host.A * root[..., None], s.host.y * root) if s.count > 1 else {}

    return peers


def one_solve(columns):
    def peers(s):
        A, Y = s.host.common[0, :, columns].copy(), s.host.response.T.copy()
        return {"np.linalg.lstsq": Peer(lambda: np.linalg.lstsq(A, Y)[0].T)} if s.count > 1 else {}

    return peers


def _scipy(function, name):
    def peers(s):
        x, y = s.host.A[..., 1].copy(), s.host.y
        return {function.__name__: Peer(lambda: getattr(function(x, y, axis=-1), name))}

    return peers


def _attribute(name, theirs):
    return Case(lambda s: (getattr(s.fit(), name),), lambda h: theirs(ols(h)))


def _robust(ours, name, **theirs):
    def options(n):
        return {key: value(n) if callable(value) else value for key, value in theirs.items()}

    return Case(
        lambda s: (s.fit(cov_type=ours(s.n)).stderr,),
        lambda h: ols(h, cov_type=name, cov_kwds=options(len(h.y))).bse,
    )


def clusters(n):
    return np.arange(n) // 5


def _slope(fit):
    return fit.slope, fit.slope_stderr, fit.slope_pvalue


def _correlation(result):
    return result.r, result.pvalue


def _rolled(s, window):
    fit = s.fit(mf.rolling, s.X, s.y, window)
    params, stderr = fit.params, fit.stderr
    return params[-1] if s.axis == 0 else params[..., -1, :], params, stderr


def _their_rolled(h, **options):
    fit = RollingOLS(h.y, h.A, **options).fit()
    return (fit.params[-1], fit.bse)[0]


def ridge(h):
    fit = Ridge(1.0).fit(h.A[:, 1:], h.y)
    return np.append(fit.intercept_, fit.coef_)


def _sequential_sums(fit):
    A, y = fit.model.exog, fit.model.endog
    return (y @ np.linalg.qr(A)[0])[1:] ** 2


def _diagnostics(s):
    d = s.fit(mf.diagnose)
    return s.rows_last(d.cooks), d.rstandard, d.durbin_watson, d.breusch_pagan.pvalue


def _their_diagnostics(h):
    fit = ols(h)
    sm.stats.durbin_watson(fit.resid), sm.stats.het_breuschpagan(fit.resid, h.A)
    return fit.get_influence().cooks_distance[0]


def _their_formula(h):
    table = pd.DataFrame({"a": h.A[:, 1], "b": h.A[:, 2], "y": h.y})
    return smf.ols("y ~ a + b", table).fit().params.to_numpy()


def _shown(method, theirs):
    def ours(s):
        fit = s.fit()
        return fit.params, getattr(fit, method)()

    return Case(ours, lambda h: (lambda fit: (fit.params, theirs(fit))[0])(ols(h)))


def _restrictions(k):
    return np.eye(k)[1:3]


CASES = {
    "`ols`": Case(
        lambda s: read(s.fit()),
        lambda h: with_errors(ols(h)),
        _solvers(lambda h: np.ones_like(h.y)),
    ),
    "`ols`, weights": Case(
        lambda s: read(s.fit(weights=s.weights)),
        lambda h: with_errors(sm.WLS(h.y, h.A, h.weights).fit()),
        _solvers(lambda h: h.weights),
    ),
    "`ols`, gaps": Case(
        lambda s: read(s.fit(mf.ols, s.X, s.gappy, nan_policy="omit")),
        lambda h: with_errors(sm.OLS(h.gappy, h.A, missing="drop").fit()),
        _solvers(lambda h: np.isfinite(h.gappy).astype(h.y.dtype)),
    ),
    "`ols`, one design": Case(
        lambda s: read(s.fit(mf.ols, s.common, s.response)),
        lambda h: with_errors(sm.OLS(h.response, h.common).fit()),
        one_solve(slice(None)),
    ),
    "`line`": Case(
        lambda s: _slope(s.fit(mf.line, s.x, s.y)),
        lambda h: scipy.stats.linregress(h.A[:, 1], h.y).slope,
        _scipy(scipy.stats.linregress, "slope"),
    ),
    "`line`, one x": Case(
        lambda s: read(s.fit(mf.line, s.time, s.response)),
        lambda h: with_errors(sm.OLS(h.response, h.common[:, :2]).fit()),
        one_solve(slice(2)),
    ),
    "`line`, covariates": Case(
        lambda s: _slope(s.fit(mf.line, s.x, s.y, s.covariates)),
        lambda h: (lambda fit: (fit.params[-1], fit.pvalues)[0])(
            sm.OLS(h.y, np.column_stack([np.delete(h.common, 1, 1), h.A[:, 1]])).fit()
        ),
    ),
    "`pearson`": Case(
        lambda s: _correlation(s.fit(mf.pearson, s.x, s.y)),
        lambda h: scipy.stats.pearsonr(h.A[:, 1], h.y).statistic,
        _scipy(scipy.stats.pearsonr, "statistic"),
    ),
    "`ridge`": Case(lambda s: (s.fit(mf.ridge, s.X, s.y, 1.0).params,), ridge),
    "`ridge`, `loo_mse`": Case(
        lambda s: (s.fit(mf.ridge, s.X, s.y, 1.0).loo_mse,),
        lambda h: -RidgeCV([1.0], gcv_mode="svd").fit(h.A[:, 1:], h.y).best_score_,
    ),
    "`grouped`": Case(
        lambda s: read(mf.grouped(*s.groups, s.count)),
        lambda h: with_errors(ols(h)),
        lambda s: {"polars-ds": polars_ds_peer(*s.long)},
    ),
    "`rolling`": Case(
        lambda s: _rolled(s, WINDOW),
        lambda h: _their_rolled(h, window=WINDOW),
        oracle=lambda h: coefficients(h.A[-WINDOW:, 1:], h.y[-WINDOW:]),
    ),
    "`rolling`, expanding": Case(
        lambda s: _rolled(s, None),
        lambda h: _their_rolled(h, expanding=True, min_nobs=WINDOW),
        oracle=lambda h: ols(h).params,
    ),
    "`diagnose`": Case(_diagnostics, _their_diagnostics),
    "`compare`": Case(
        lambda s: (mf.compare(s.fit(mf.ols, s.fewer, s.y), s.fit()).pvalue,),
        lambda h: ols(h).compare_f_test(sm.OLS(h.y, h.A[:, :2]).fit())[1],
    ),
    "`fdr`": Case(
        lambda s: (mf.fdr(s.fit().pvalue, -1),),
        lambda h: scipy.stats.false_discovery_control(ols(h).pvalues),
    ),
    "`formula`": Case(
        lambda s: (mf.formula("y ~ a + b", s.table, by="g" if s.count > 1 else None).params,),
        _their_formula,
        numpy_only=True,
    ),
    "`xarray.line`": Case(
        lambda s: (mf.xarray.line("time", s.cube, "time").slope.values,),
        lambda h: scipy.stats.linregress(h.common[:, 1], h.response).slope,
        lambda s: {"polyfit": Peer(lambda: s.cube.polyfit("time", 1).polyfit_coefficients[0])},
        numpy_only=True,
    ),
    "HC3": _robust(lambda n: "HC3", "HC3"),
    "HAC": _robust(lambda n: mf.HAC(4), "HAC", maxlags=4),
    "`Cluster`": _robust(lambda n: mf.Cluster(clusters(n)), "cluster", groups=clusters),
    "`pvalue`": _attribute("pvalue", lambda fit: fit.pvalues),
    "`f_pvalue`": _attribute("f_pvalue", lambda fit: fit.f_pvalue),
    "`cov`": _attribute("cov", lambda fit: fit.cov_params()),
    "`aic`": _attribute("aic", lambda fit: fit.aic + 2),
    "`anova_ss`": _attribute("anova_ss", _sequential_sums),
    "`vif`": Case(
        lambda s: (s.fit().vif,),
        lambda h: [variance_inflation_factor(h.A, i) for i in range(1, h.A.shape[1])],
    ),
    "`conf_int`": Case(lambda s: (s.fit().conf_int(),), lambda h: ols(h).conf_int()),
    "`predict`": Case(lambda s: (s.fit().predict(s.X),), lambda h: ols(h).predict(h.A)),
    "`predict_interval`": Case(
        lambda s: s.fit().predict_interval(s.X),
        lambda h: ols(h).get_prediction(h.A).conf_int()[:, 0],
    ),
    "`test`": Case(
        lambda s: (s.fit().test(_restrictions(s.X.shape[-1] + 1)).pvalue,),
        lambda h: ols(h).f_test(_restrictions(h.A.shape[1])).pvalue,
    ),
    "`summary`": _shown("summary", lambda fit: str(fit.summary())),
    "`to_frame`": _shown(
        "to_frame",
        lambda fit: pd.DataFrame(
            np.column_stack([fit.params, fit.bse, fit.tvalues, fit.pvalues, fit.conf_int()])
        ),
    ),
}
