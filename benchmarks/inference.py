"""Statistics beyond the fit, and other public functions."""

import numpy as np

import manyfit as mf
from benchmarks.data import SAMPLE, label, realistic, tolerance, with_ones
from benchmarks.harness import Job, Peer, host
from benchmarks.peers import loop


def statistics(library, run):
    import statsmodels.api as sm

    shape = (run.scaled(20_000), 100, 4)
    X, y = realistic(*shape)
    A, X_, y_, codes = with_ones(X), library.array(X), library.array(y), np.arange(100) // 5
    L = np.eye(5)[1:3]

    def summary(fit):
        return fit.pvalue, fit.conf_int(), fit.params, fit.stderr, fit.r2_adj, fit.f_pvalue

    def their_summary(fit):
        return (fit.pvalues, fit.conf_int(), fit.params, fit.bse, fit.rsquared_adj, fit.f_pvalue)[0]

    def diagnostics(d):
        per_row = d.cooks, d.residuals, d.leverage, d.rstandard, d.rstudent, d.dffits
        return *per_row, d.durbin_watson, d.breusch_pagan.pvalue, d.jarque_bera.pvalue

    def their_diagnostics(fit):
        # statsmodels' externally studentised residuals refit n times, so they are left out.
        influence = fit.get_influence()
        sm.stats.durbin_watson(fit.resid), sm.stats.jarque_bera(fit.resid)
        sm.stats.het_breuschpagan(fit.resid, fit.model.exog), influence.dffits_internal
        return influence.cooks_distance[0]

    def theirs(function, **options):
        return lambda A, y: function(sm.OLS(y, A).fit(**options))

    def stderr(cov_type):
        return lambda: (mf.ols(X_, y_, cov_type=cov_type).stderr,)

    jobs = {
        "p-values and intervals": (lambda: summary(mf.ols(X_, y_)), theirs(their_summary), 50),
        "HC3": (stderr("HC3"), theirs(lambda fit: fit.bse, cov_type="HC3"), 50),
        "HAC(4)": (
            stderr(mf.HAC(4)),
            theirs(lambda fit: fit.bse, cov_type="HAC", cov_kwds={"maxlags": 4}),
            50,
        ),
        "diagnose": (lambda: diagnostics(mf.diagnose(X_, y_)), theirs(their_diagnostics), 50),
        "Cluster": (
            stderr(mf.Cluster(codes)),
            theirs(lambda fit: fit.bse, cov_type="cluster", cov_kwds={"groups": codes}),
            None,
        ),
        "Wald test": (
            lambda: (mf.ols(X_, y_).test(L).pvalue,),
            theirs(lambda fit: fit.f_test(L).pvalue),
            None,
        ),
        "prediction intervals": (
            lambda: mf.ols(X_, y_).predict_interval(X_[0, :10]),
            theirs(lambda fit: fit.get_prediction(A[0, :10]).conf_int()[:, 0]),
            None,
        ),
    }
    for name, (ours, peer, target) in jobs.items():
        expected = np.array([peer(A[i], y[i]) for i in range(SAMPLE)])
        yield Job(
            f"{name}, {label(shape)}",
            ours,
            expected,
            {"statsmodels": loop(peer, A, y)},
            target,
            tolerance=1e-6,
        )


def tails(library, run):
    import scipy.special
    import scipy.stats

    rng, count = np.random.default_rng(0), run.scaled(1_000_000)
    y, copies = rng.standard_normal((count, 3)), rng.integers(1, 170, (count, 3))
    fit = mf.ols(
        np.empty((3, 0)),
        library.array(y / 9),
        weights=library.array(copies),
        weight_type="frequency",
    )
    t, df = host(fit.tvalue)[:, 0], host(fit.df_resid)

    def peer():
        return 2 * scipy.special.stdtr(df, -np.abs(t))

    yield Job(
        f"`pvalue` of {count:,} fits, each with its own df",
        lambda: fit.pvalue,
        peer()[:1000],
        {"scipy.special.stdtr": Peer(peer)},
        2 if library.name == "numpy" else None,
    )
    p, p_ = peer(), library.array(peer())
    adjusted = Peer(lambda: scipy.stats.false_discovery_control(p))
    yield Job(f"fdr, {count:,}", lambda: (mf.fdr(p_),), adjusted.run(), {"SciPy": adjusted})

    for dtype, axis in [(np.float64, 1), (np.float64, 0), (np.float32, 1)]:
        shape = (run.scaled(100_000), 100)
        X, y = realistic(*shape, 1, dtype)
        pair = [np.ascontiguousarray(a if axis else a.T) for a in (X[..., 0], y)]
        pair_ = [library.array(a) for a in pair]

        def ours(pair=pair_, axis=axis):
            result = mf.pearson(*pair, axis=axis)
            return result.r, result.pvalue

        yield Job(
            f"pearson with p-values, {label(shape, dtype)}" + ", axis=0" * (axis == 0),
            ours,
            np.array([np.corrcoef(X[i, :, 0], y[i])[0, 1] for i in range(SAMPLE)]),
            {
                "scipy.stats.pearsonr": Peer(
                    lambda pair=pair, axis=axis: scipy.stats.pearsonr(*pair, axis=axis)
                )
            },
            5,
            tolerance=tolerance(dtype),
        )
