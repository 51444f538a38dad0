"""Mass testing: many responses on one design, and all pairs."""

import functools

import numpy as np

import manyfit as mf
from benchmarks.data import SAMPLE, read, realistic, sample_params, with_ones
from benchmarks.harness import Job, Peer


def eqtl(snps, genes, n):
    """Genotypes, expression and ten covariates. Each of the first genes has a variant."""
    rng = np.random.default_rng(0)
    x, C = rng.binomial(2, 0.3, (snps, n)).astype(np.int8), rng.standard_normal((n, 10))
    y = rng.standard_normal((genes, n)) + C[:, 0] + 8
    y[:SAMPLE] += 2 * x[:SAMPLE]
    return x, y, C


def slopes(x, y, C):
    """(A, B), on the rows where each x has a value."""
    designs = ((with_ones(np.column_stack([C, own])), ~np.isnan(own)) for own in x)
    return np.array([np.linalg.lstsq(A[kept], y.T[kept])[0][-1] for A, kept in designs])


def _top_pairs(library, run):
    from scipy import stats

    x, y, C = eqtl(max(run.scaled(100_000), SAMPLE), 2000, 200)
    arrays, df = [library.array(a) for a in (x, y, C)], 200 - 12

    def by_hand():
        Q, t, found = np.linalg.qr(with_ones(C))[0], stats.t.isf(1e-6 / 2, df), []

        def unit(rows):
            rows = rows - (rows @ Q) @ Q.T
            return rows / np.linalg.norm(rows, axis=1, keepdims=True)

        genes = unit(y)
        for start in range(0, len(x), 2000):
            r = unit(x[start : start + 2000].astype(float)) @ genes.T
            found.append(np.nonzero(np.abs(r) > t / np.sqrt(t * t + df)))
        return found

    def ours(**limit):
        hits = mf.top_pairs(*arrays, **limit)
        return hits.slope[hits.x_index == hits.y_index], hits.slope_pvalue

    expected = slopes(x[:SAMPLE], y[:SAMPLE], C).diagonal()
    peers = {"a sliced product and threshold": Peer(by_hand, tidy=lambda _: expected)}
    name = f"top_pairs, {len(x):,} x 2,000, 200 samples, 10 covariates"
    yield Job(name, functools.partial(ours, max_pvalue=1e-6), expected, peers, 1)
    yield Job("The same, top=3", functools.partial(ours, top=3), expected, peers)


def _all_pairs(library, run):
    x, y, C = eqtl(max(run.scaled(5000), SAMPLE), 2000, 500)
    x, y_ = x.astype(float), library.array(y)
    gaps = np.where(np.random.default_rng(1).random(x.shape) < 0.01, np.nan, x)
    x_, gaps_, product = *map(library.array, (x, gaps)), library.compile(lambda x, y: x @ y.T)

    def ours(x, C, **options):
        fit = mf.line(x[:, None], y_, library.array(C) if C.size else None, **options)
        return fit.slope, fit.slope_tvalue

    for own in (C[:, :0], C):
        plain, expected = functools.partial(ours, x_, own), slopes(x[:3], y, own)
        bare = {"one matrix product": Peer(lambda: product(x_, y_), tidy=lambda _, e=expected: e)}
        name = f"line on all pairs, {len(x):,} x 2,000, {own.shape[1]} covariates"
        yield Job(name, plain, expected, bare, 1 / 2.5)
        omitting = functools.partial(plain, nan_policy="omit")
        yield Job(
            "The same, omitting, no gap", omitting, expected, {"the default": Peer(plain)}, 1 / 1.5
        )
        omitting, expected = (
            functools.partial(ours, gaps_, own, nan_policy="omit"),
            slopes(gaps[:3], y, own),
        )
        peers = {"none missing": Peer(plain, tidy=lambda _, e=expected: e)}
        yield Job("The same, 1% of x missing", omitting, expected, peers, 1 / 6)


def _permutations(library, run):
    from nilearn.mass_univariate import permuted_ols

    x, y, C = eqtl(SAMPLE, max(run.scaled(50_000), SAMPLE), 100)
    for own in (None, C[:, :3]):
        arrays = [a if a is None else library.array(a) for a in (x[0], y, own)]

        def theirs(own=own):
            found = permuted_ols(x[:1].T * 1.0, y.T, own, n_perm=1000, random_state=0, verbose=0)
            return found["t"][0]

        def ours(arrays=arrays):
            found = mf.permutation_test(*arrays, n_resamples=1000, rng=0)
            return found.tvalue, found.fwer_pvalue

        name = f"1,000 permutations of {len(y):,} x 100, {0 if own is None else 3} covariates"
        yield Job(name, ours, theirs(), {"nilearn": Peer(theirs)}, 5)


def _designs(library, run):
    def fit(X, y, **options):
        return functools.partial(
            lambda *arrays: read(mf.ols(*arrays, **options)), *map(library.array, (X, y))
        )

    X, y = realistic(run.scaled(50_000), 300, 9, shared=True)
    expected, without = sample_params(X, y), {"without": Peer(fit(X, y))}
    name = f"one design 300 x 9 with its own constant, {len(y):,} responses"
    yield Job(name, fit(with_ones(X), y, intercept="given"), expected, without, 1 / 1.5)
    yield Job(
        "The same, intercept=False",
        fit(with_ones(X), y, intercept=False),
        expected,
        without,
        1 / 1.5,
    )
    aliased = fit(with_ones(X), y)
    yield Job(
        "The same, and an intercept",
        lambda: aliased()[0][:, np.arange(11) != 1],
        expected,
        without,
        1 / 1.5,
    )
    X, y = X.astype(np.float32), y.astype(np.float32)
    ill = X + 300 * (X[:, :1] - X[:, :1].mean()) * (np.arange(9) > 0).astype(X.dtype)
    expected = sample_params(ill, y)
    without = {"well-conditioned": Peer(fit(X, y), tidy=lambda _: expected)}
    yield Job("ill-conditioned, float32", fit(ill, y), expected, without, 1 / 1.5, tolerance=2e-3)


def _sparse(run):
    import scipy.sparse

    rng, genes = np.random.default_rng(0), max(run.scaled(20_000), 10 * SAMPLE)
    X = realistic(1, 100_000, 5, np.float32)[0][0]
    some = scipy.sparse.random_array((genes // 10, 100_000), density=0.05, format="csr", rng=rng)
    some.data = np.ceil(3 * some.data, dtype=np.float32)
    y, dense = scipy.sparse.vstack([some] * 10), some.toarray()
    peers = {"the dense fit": Peer(lambda: read(mf.ols(X, dense)), 10)}
    name = f"{y.shape[0]:,} x 100,000 sparse responses, 5% filled, float32"
    yield Job(name, lambda: read(mf.ols(X, y)), sample_params(X, dense), peers, 1, tolerance=2e-3)


def scans(library, run):
    """A ratio below 1 against one of manyfit's own calls is the cost of an option."""
    for jobs in (_top_pairs, _all_pairs, _permutations, _designs):
        yield from jobs(library, run)
    if library.name == "numpy":
        yield from _sparse(run)
