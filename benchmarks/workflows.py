"""The survey's cases for panels, time series, mass testing and chunks."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse
import scipy.stats
import statsmodels.api as sm
from statsmodels.regression.rolling import RollingOLS

import manyfit as mf
from benchmarks.cases import WINDOW, Case, clusters, ols, one_solve, ridge, with_errors
from benchmarks.data import coefficients, read, with_ones
from benchmarks.harness import Peer


def _shared(h):
    return sm.OLS(h.response, h.common).fit()


def _copies(n):
    return np.arange(n) % 3 + 1


def _two_ways(n):
    return np.column_stack([clusters(n), np.arange(n) % 7])


def _their_ar1(h):
    fit, n = ols(h), len(h.y)
    rho = max(fit.resid[1:] @ fit.resid[:-1] / fit.ssr, 0)
    return fit.bse * np.sqrt(fit.df_resid / (n * (1 - rho) / (1 + rho) - h.A.shape[1]))


def _their_absorbed(h):
    dummies = np.eye(len(h.y))[clusters(len(h.y)), : clusters(len(h.y)).max() + 1]
    return sm.OLS(h.y, np.column_stack([h.A[:, 1:], dummies])).fit().bse[: h.A.shape[1] - 1]


def _discounted(s):
    slopes = s.fit(
        mf.rolling, s.x[..., None] if s.axis == -1 else s.fewer, s.y, halflife=20
    ).params[..., 1]
    return s.rows_last(slopes)[..., -1], slopes


def _their_discounted(h):
    x, y = pd.Series(h.A[:, 1]).ewm(halflife=20), pd.Series(h.y)
    return (x.cov(y) / x.var()).iloc[-1]


def _series(n):
    return np.random.default_rng(1).standard_normal((50, n))


def _responses(s):
    return s.rows_last(s.response).reshape(s.count, s.n)


def _their_best(h):
    found = scipy.stats.linregress(_series(len(h.y)), h.response, axis=-1)
    return found.slope[found.pvalue.argmin()]


def _permuted(s):
    found = mf.permutation_test(s.time, _responses(s), n_resamples=199, rng=0)
    return found.tvalue, found.fwer_pvalue


def _their_permuted(A, Y):
    from nilearn.mass_univariate import permuted_ols

    return permuted_ols(A[:, 1:2], Y.T, n_perm=199, random_state=0, verbose=0)["t"][0]


def _in_two(s):
    half = s.n // 2
    rows = (np.s_[:half], np.s_[half:])
    ys = (s.y[at] if s.axis == 0 else s.y[..., at] for at in rows)
    return read(
        sum(s.fit(mf.sums, s.X[..., at, :], y) for at, y in zip(rows, ys, strict=True)).fit()
    )


def _lazy(s, **options):
    chunks = [max(size // 2, 1) for size in s.y.shape]
    fit = s.fit(mf.ols, s.X, da.from_array(s.y, chunks, name=False), **options).compute()
    return fit.stderr, fit.params


def _by(s):
    return "g" if s.count > 1 else None


def _two(h):
    return sm.OLS(h.y, h.A[:, :3]).fit()


def _first_rows(s, column):
    """Each group's first entry."""
    return np.asarray(column)[:: 1 if s.axis == 0 else s.n][: s.count]


def _windows(s):
    params = mf.formula("y ~ a + b", s.table, by=_by(s), window=WINDOW).params
    return _first_rows(s, params[::-1])[::-1], params


WORKFLOWS = {
    "`residuals`": Case(lambda s: (s.rows_last(s.fit(mf.residuals)),), lambda h: ols(h).resid),
    "`residuals`, one design": Case(
        lambda s: (s.rows_last(s.fit(mf.residuals, s.common, s.response)),),
        lambda h: _shared(h).resid,
    ),
    "frequency weights": Case(
        lambda s: (s.fit(weights=_copies(s.n), weight_type="frequency").stderr,),
        lambda h: sm.OLS(*(a.repeat(_copies(len(h.y)), 0) for a in (h.y, h.A))).fit().bse,
    ),
    "absolute weights": Case(
        lambda s: (s.fit(weights=s.weights, weight_type="absolute").stderr,),
        lambda h: sm.WLS(h.y, h.A, h.weights).fit(cov_type="fixed scale").bse,
    ),
    '`intercept="given"`': Case(
        lambda s: read(
            s.fit(mf.ols, with_ones(s.common, s.library.xp), s.response, intercept="given")
        ),
        lambda h: with_errors(_shared(h)),
        one_solve(slice(None)),
    ),
    "`AR1`": Case(lambda s: (s.fit(cov_type=mf.AR1()).stderr,), _their_ar1),
    "`TwoWayCluster`": Case(
        lambda s: (s.fit(cov_type=mf.TwoWayCluster(*_two_ways(s.n).T)).params,),
        lambda h: with_errors(ols(h, cov_type="cluster", cov_kwds={"groups": _two_ways(len(h.y))})),
    ),
    "`absorb`": Case(lambda s: (s.fit(absorb=clusters(s.n)).stderr,), _their_absorbed),
    "`halflife`": Case(_discounted, _their_discounted),
    "`ridge`, `loo=False`": Case(
        lambda s: (s.fit(mf.ridge, s.X, s.y, 1.0, loo=False).params,), ridge
    ),
    "`test`, by name": Case(
        lambda s: (s.fit().test("x1 = x2, x2 = 0", joint=False).statistic,),
        lambda h: ols(h).t_test("x1 = x2, x2 = 0").tvalue,
    ),
    "`moderated`": Case(
        lambda s: (lambda fit: (fit.params, fit.pvalue))(
            s.fit(mf.ols, s.common, s.response).moderated()
        ),
        lambda h: (lambda fit: (fit.params, fit.pvalues)[0])(_shared(h)),
    ),
    "`fama_macbeth`": Case(
        lambda s: (
            lambda fit: (fit.params, mf.fama_macbeth(fit if fit.shape else fit[None], 3).stderr)
        )(s.fit()),
        lambda h: ols(h).params,
    ),
    "`top_pairs`": Case(
        lambda s: (mf.top_pairs(_series(s.n), _responses(s), top=1).slope,), _their_best
    ),
    "`permutation_test`": Case(
        _permuted,
        lambda h: _their_permuted(h.common, h.response[None]),
        lambda s: {"nilearn": Peer(lambda: _their_permuted(s.host.common[0], s.host.response))},
    ),
    "`sums`, in two pieces": Case(_in_two, lambda h: with_errors(ols(h))),
    "sparse responses": Case(
        lambda s: read(
            mf.ols(
                s.common,
                s.cached(
                    "sparse",
                    lambda: scipy.sparse.csr_array(_responses(s) * (np.arange(s.n) % 9 == 0)),
                ),
            )
        ),
        lambda h: with_errors(sm.OLS(h.response * (np.arange(len(h.y)) % 9 == 0), h.common).fit()),
        numpy_only=True,
    ),
    "Dask": Case(_lazy, lambda h: ols(h).bse, numpy_only=True),
    "Dask, HC1": Case(
        lambda s: _lazy(s, cov_type="HC1"), lambda h: ols(h, cov_type="HC1").bse, numpy_only=True
    ),
    "`formula`, Polars": Case(
        lambda s: read(
            mf.formula("y ~ a + b", s.cached("polars", lambda: pl.from_pandas(s.table)), by=_by(s))
        ),
        lambda h: with_errors(_two(h)),
        numpy_only=True,
    ),
    "`formula`, windows": Case(
        _windows,
        lambda h: RollingOLS(h.y, h.A[:, :3], WINDOW).fit().params[-1],
        numpy_only=True,
        oracle=lambda h: coefficients(h.A[-WINDOW:, 1:3], h.y[-WINDOW:]),
    ),
    "`residuals`, table": Case(
        lambda s: (_first_rows(s, mf.residuals("y ~ a + b", s.table, by=_by(s))),),
        lambda h: _two(h).resid[0],
        numpy_only=True,
    ),
    "`diagnose`, table": Case(
        lambda s: (_first_rows(s, mf.diagnose("y ~ a + b", s.table, by=_by(s)).cooks),),
        lambda h: _two(h).get_influence().cooks_distance[0][0],
        numpy_only=True,
    ),
    "`xarray.residuals`": Case(
        lambda s: (s.rows_last(mf.xarray.residuals("time", s.cube, "time").values),),
        lambda h: sm.OLS(h.response, h.common[:, :2]).fit().resid,
        numpy_only=True,
    ),
}
