"""From many responses to a list of findings: all pairs, permutations and sparse responses."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from helpers import close, exact, host, realistic, same_fit, tolerance

import manyfit as mf


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("manyfit._entry.pairs.X_BLOCK", 8)
    monkeypatch.setattr("manyfit._entry.pairs.Y_BLOCK", 4)


def study(rng, dtype=np.float64, gaps=False):
    """Genotypes, expression and covariates. One of each of the first two is constant."""
    covariates, x = rng.normal(size=(40, 2)) + 9, rng.integers(0, 3, (16, 40)).astype(float)
    y = rng.normal(size=(8, 40)) + x[:8] * np.linspace(0, 2, 8)[:, None] + covariates[:, 0]
    x[11], y[2] = 1, 4
    if gaps:
        x[rng.random(x.shape) < 0.03], y[5, 7] = np.nan, np.nan
    return x.astype(dtype), y.astype(dtype), covariates.astype(dtype)


def every_pair(x, y, covariates):
    """Slopes, their standard errors and p-values, each (B, A)."""
    found = np.full((3, len(y), len(x)), np.nan)
    for (b, response), (a, series) in itertools.product(enumerate(y), enumerate(x)):
        if np.nanstd(response) and np.nanstd(series):
            design = np.column_stack([np.ones(len(series)), covariates, series])
            fit = sm.OLS(response.astype(float), design, missing="drop").fit()
            found[:, b, a] = fit.params[-1], fit.bse[-1], fit.pvalues[-1]
    return found


@pytest.mark.core
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize(
    "limits", [{"top": 3}, {"max_pvalue": 0.1}, {"max_pvalue": 0.1, "top": 1}], ids=str
)
def test_top_pairs_agree_with_statsmodels(xp, rng, dtype, limits, gaps):
    x, y, covariates = study(rng, dtype, gaps)
    options = limits | {"nan_policy": "omit" if gaps else "propagate"}
    if xp.name.endswith("jit") and "max_pvalue" in limits:
        with pytest.raises(ValueError, match="only top"):
            xp.top_pairs(x, y, covariates, **options)
        return
    hits, expected = xp.top_pairs(x, y, covariates, **options), every_pair(x, y, covariates)
    assert host(hits.num_tests) == 15 * 7
    if xp.name.endswith("jit"):
        assert len(hits) == 8 * 3
        hits = hits[hits.x_index >= 0]
    ranked = np.argsort(expected[2], axis=1)[:, : limits.get("top")]
    b, a = np.array(
        [
            (b, a)
            for b in range(8)
            for a in ranked[b]
            if expected[2, b, a] <= limits.get("max_pvalue", 1)
        ]
    ).T
    close(hits.x_index, a)
    close(hits.y_index, b)
    for values, wanted in zip(
        (hits.slope, hits.slope_stderr, hits.slope_pvalue), expected, strict=True
    ):
        close(values, wanted[b, a], tolerance(dtype))


@pytest.mark.parametrize("pvalue", [1e-300, 1e-20, 1e-3, 0.5, 1])
def test_pairs_at_the_threshold_are_kept(rng, dtype, pvalue):
    x = rng.normal(size=(60, 300)).astype(dtype)
    y = (x + np.geomspace(1e-4, 9, 60)[:, None] * rng.normal(size=x.shape) + 100).astype(dtype)
    logs = mf.line(x[:, None], y).slope_log_pvalue.astype(float)
    nearest = logs.flat[np.abs(logs - np.log(pvalue)).argmin()]
    limit = min(np.exp(nearest * (1 - 300 * np.finfo(dtype).eps) + 1e-5), 1)
    assert len(mf.top_pairs(x, y, max_pvalue=limit)) == np.count_nonzero(logs <= np.log(limit))


def test_the_best_of_pairs_that_are_all_but_perfect(rng, dtype):
    y = rng.normal(size=(1, 50)).astype(dtype)
    sizes = np.finfo(dtype).eps ** 0.5 * np.array([0.3, 0.1, 0.01, 0.03, 1, 0.2, 0.05, 0.07])
    x = (y + sizes[:, None] * rng.normal(size=50)).astype(dtype)
    assert mf.top_pairs(x, y, top=2).x_index.tolist() == [2, 3]


def test_top_pairs_with_nothing_to_find(xp, rng):
    x, y, covariates = study(rng)
    x[0, 3], x[1] = np.nan, covariates[:, 1]
    assert len(xp.top_pairs(x, y, covariates, max_pvalue=1e-200)) == 0
    assert len(xp.top_pairs(x[:0], y, top=2)) == len(xp.top_pairs(x, y[:0], top=2)) == 0
    assert len(xp.top_pairs(x[:, :2], y[:, :2], max_pvalue=1)) == 0
    hits = xp.top_pairs(x, y, covariates, top=99)
    assert len(hits) == host(hits.num_tests) == 13 * 7


def test_top_pairs_keep_labels(rng, capsys):
    pd = pytest.importorskip("pandas")
    x, y, _ = study(rng)
    snps, genes = (
        pd.DataFrame(x.astype(np.int8)).rename("rs{}".format),
        pd.DataFrame(y).rename("g{}".format),
    )
    hits = pickle.loads(pickle.dumps(mf.top_pairs(snps, genes, max_pvalue=1e-6, progress=True)))
    assert "100%" in capsys.readouterr().err and "TopPairs" in repr(hits)
    frame = hits[-2:].to_frame()
    assert frame[["x", "y"]].to_numpy().tolist() == [["rs6", "g6"], ["rs7", "g7"]]
    close(frame["slope"], [exact(x[i], y[i]).params[1] for i in (6, 7)])
    with pytest.raises(ValueError, match="pair up"):
        mf.top_pairs(snps, genes.iloc[:, ::-1], top=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs max_pvalue or top"),
        ({"top": 0}, "top"),
        ({"max_pvalue": 5}, "max_pvalue"),
        ({"top": 1, "covariates": np.ones((3, 2))}, "observations"),
    ],
)
def test_top_pairs_refusals(rng, options, message):
    with pytest.raises(ValueError, match=message):
        mf.top_pairs(*study(rng)[:2], **options)


@pytest.mark.parametrize("covariates", [0, 2])
@pytest.mark.parametrize("both", [False, True])
def test_all_pairs_with_gaps(xp, rng, dtype, covariates, both):
    x, y = (
        rng.integers(0, 3, (20, 30)).astype(dtype),
        (rng.normal(size=(18, 30)) + 70).astype(dtype),
    )
    z = rng.normal(size=(30, covariates)).astype(dtype)
    x[rng.random(x.shape) < 0.05], x[3, 15], y[4, 15] = np.nan, np.nan, 1e9
    y[6, 15], y[7, 0] = np.inf, np.nan if both else 0
    fit = xp.line(x[:, None], y, z if covariates else None, nan_policy="omit")
    expected = every_pair(x, np.nan_to_num(y, nan=np.nan, posinf=0), z)
    expected[:, 6, ~np.isnan(x[:, 15])] = np.nan
    rtol = tolerance(dtype)
    close(fit.slope_stderr, expected[1].T, rtol)
    close(host(fit.slope) / expected[1].T, (expected[0] / expected[1]).T, rtol, rtol)


def freedman_lane(x, y, covariates, count, seed):
    """|t| (1 + count, B), by refitting."""
    reduced = np.column_stack([np.ones(len(x)), covariates])
    design, n = np.column_stack([reduced, x]), len(x)
    residuals = y.T - reduced @ np.linalg.lstsq(reduced, y.T)[0]
    orders = np.random.default_rng(seed).permuted(np.tile(np.arange(n), (count, 1)), axis=1)
    fits = [np.linalg.lstsq(design, residuals[order]) for order in [np.arange(n), *orders]]
    factor = np.linalg.inv(design.T @ design)[-1, -1] / (n - design.shape[1])
    return np.abs([b[-1] / np.sqrt(rss * factor) for b, rss, *_ in fits])


@pytest.mark.core
@pytest.mark.parametrize("width", [0, 2])
def test_permutations_agree_with_refitting(xp, rng, dtype, width):
    x, y, covariates = study(rng, dtype)
    x, covariates, y[5, 3] = x[3], covariates[:, :width], np.nan
    found = xp.permutation_test(x, y.reshape(2, 4, 40), covariates, n_resamples=299, rng=5)
    usable = [0, 1, 3, 4, 6, 7]
    t, expected = (
        freedman_lane(*(a.astype(float) for a in (x, y[usable], covariates)), 299, 5),
        np.full((3, 8), np.nan),
    )
    expected[:, usable] = t[0], (t >= t[0]).mean(0), (t.max(1)[:, None] >= t[0]).mean(0)
    close(np.abs(host(found.tvalue)), expected[0].reshape(2, 4), tolerance(dtype))
    close(found.pvalue, expected[1].reshape(2, 4), 1e-6)
    close(found.fwer_pvalue, expected[2].reshape(2, 4), 1e-6)


def test_permutations_agree_with_nilearn(rng):
    nilearn = pytest.importorskip("nilearn.mass_univariate")
    x, y, covariates = study(rng)
    y = np.delete(y, 2, 0)
    expected = nilearn.permuted_ols(
        x[3][:, None], y.T, covariates, n_perm=4999, random_state=0, verbose=0
    )
    found = mf.permutation_test(x[3], y, covariates, 4999, rng=0)
    close(found.tvalue, expected["t"][0])
    close(found.fwer_pvalue, 10 ** -expected["logp_max_t"][0], 0, 0.04)


def test_the_family_wise_error_rate(rng):
    def rejects():
        covariate = rng.normal(size=20)
        y = rng.standard_t(3, (30, 20)) + rng.normal(size=20) + 3 * covariate
        found = mf.permutation_test(covariate + rng.normal(size=20), y, covariate, 99, rng)
        return found.fwer_pvalue.min() <= 0.1

    # Three standard deviations.
    assert abs(np.mean([rejects() for _ in range(600)]) - 0.1) < 0.037


@pytest.mark.core
def test_ties_of_three_samples_against_three(xp, rng, dtype):
    x = np.repeat([0, 1], 3).astype(dtype)
    y = (rng.normal(size=(200, 6)) + np.geomspace(8, 1e4, 200)[:, None] * x + 1000).astype(dtype)
    found = xp.permutation_test(x, y, n_resamples=1999, rng=1)
    orders = np.random.default_rng(1).permuted(np.tile(np.arange(6), (1999, 1)), axis=1)
    least = (np.isin(x[orders[:, :3]].sum(1), [0, 3]).sum() + 1) / 2000
    assert abs(least - 0.1) < 0.02
    close(found.pvalue, least, 1e-6)
    close(found.fwer_pvalue, least, 1e-6)


def test_permutations_of_a_table(rng, capsys):
    pd = pytest.importorskip("pandas")
    x, y, _ = study(rng)
    found = mf.permutation_test(
        x[7], pd.DataFrame(y).rename("g{}".format), n_resamples=99, rng=0, progress=True
    )
    assert found.loc["g7"].fwer_pvalue == 0.01 and found.to_frame()["response"][7] == "g7"
    assert "100%" in capsys.readouterr().err
    assert np.isnan(mf.permutation_test(np.ones(40), y, n_resamples=9).fwer_pvalue).all()
    assert mf.permutation_test(x[0], y[:0], n_resamples=9).shape == (0,)
    with pytest.raises(ValueError, match="gaps"):
        mf.permutation_test(x[0], np.ma.masked_greater(y, 12))
    with pytest.raises(ValueError, match="one x"):
        mf.permutation_test(x[:8], y)


def counts(rng, dtype=np.int32):
    X = realistic(rng, (), 200, 3)[0]
    y = rng.poisson(0.1, (30, 200)).astype(dtype)
    y[0], y[1], y[2], y[3] = 0, 7, 1_000_000 + y[2], 5 * np.round(X[:, 0])
    X[:, 0] = np.round(X[:, 0])
    return X, y


@pytest.mark.parametrize("form", ["csr_array", "csc_matrix", "coo_array"])
@pytest.mark.parametrize(
    "options",
    [{}, {"intercept": False}, {"weights": np.arange(200) % 3}, {"cov_type": "HC1"}],
    ids=lambda options: str(*options),
)
def test_sparse_responses(rng, dtype, form, options):
    X, y = counts(rng, dtype)
    X, y[4, 4], sparse = X.astype(dtype), np.nan, getattr(scipy.sparse, form)
    for fit in (mf.ols(X, sparse(y), **options), mf.ols(X, sparse(y.T), axis=0, **options)):
        assert fit.params.dtype == dtype
        others = np.arange(30) != 3
        same_fit(fit[others], mf.ols(X, y, **options)[others], tolerance(dtype))
        close(fit.params[3, -3:], [5, 0, 0], tolerance(dtype), 1e-9)
        expected = exact(X, y[2], options.get("weights"), options.get("intercept", True))
        close(fit.params[2], expected.params, tolerance(dtype))


def test_sparse_responses_in_other_calls(rng):
    X, y = counts(rng)
    y, X = np.delete(y, 3, 0), np.column_stack([X, X[:, 0]])
    sparse = scipy.sparse.csr_array(y)
    same_fit(mf.ols(X, sparse), mf.ols(X, y))
    given = np.column_stack([X, np.ones(200)])
    same_fit(mf.ols(given, sparse, intercept="given"), mf.ols(given, y, intercept="given"))
    close(
        mf.line(X[:, 1], sparse, X[:, 2:]).slope_pvalue, mf.line(X[:, 1], y, X[:, 2:]).slope_pvalue
    )
    close(mf.pearson(X[:, 1], sparse).r, mf.pearson(X[:, 1], y).r)
    close(mf.top_pairs(X.T, sparse, top=1).slope, mf.top_pairs(X.T, y, top=1).slope)
    close(*(mf.permutation_test(X[:, 1], own, None, 99, 0).fwer_pvalue for own in (sparse, y)))
    with pytest.raises(ValueError, match="one design"):
        mf.ols(np.stack([X] * 29), sparse)
    with pytest.raises(TypeError, match="toarray"):
        mf.rolling(X, sparse, 20)


def test_sparse_responses_are_never_dense_as_a_whole(rng):
    y = scipy.sparse.random_array((4000, 20_000), density=0.001, format="csr", rng=rng)
    X = rng.normal(size=(20_000, 2))
    mf.ols(X, y[:50])
    tracemalloc.start()
    fit = mf.ols(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 20_000
    close(fit.params[7], np.linalg.lstsq(sm.add_constant(X), y[[7]].toarray()[0])[0])
