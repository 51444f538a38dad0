"""Each kernel covers what it should, and gives what its primitive's reference does."""

import importlib
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, close, host, realistic

import manyfit as mf
from manyfit import _kernels
from manyfit._backends import NUMPY, backend_of
from manyfit._backends.on_numpy import NumpyBackend
from manyfit._data import Data, Model, Operand, Origins, Sums
from manyfit._layouts import columns, products, windows
from manyfit._layouts.dense import Dense
from manyfit._layouts.discounted import recurrence
from manyfit._layouts.groups import Grouping, GroupRows, Groups
from manyfit._layouts.rows import Rows
from manyfit._linalg import cholesky, doubled
from manyfit._models.projection import exact_combinations
from manyfit._models.robust import fit_dense
from manyfit._models.sandwich import Covariance
from manyfit._models.scan import places_of_largest
from manyfit._results.base import Labels
from manyfit._tree import leaves, tree_map

REFERENCE, NUMBA = NumpyBackend(()), NumpyBackend(("on_numba",))


@pytest.fixture
def taken(monkeypatch):
    """The names of Numba's kernels that have covered a call."""
    names, module = set(), importlib.import_module("manyfit._kernels.on_numba")

    def recording(name, kernel):
        def call(*arguments):
            result = kernel(*arguments)
            names.update([] if result is None else [name])
            return result

        return call

    for name in module.__all__:
        monkeypatch.setattr(module, name, recording(name, getattr(module, name)))
    _kernels._kernels.cache_clear()
    with np.errstate(all="ignore"):
        yield names
    _kernels._kernels.cache_clear()


def same(actual, expected, rtol):
    """Each array is compared relative to its largest entry."""
    for a, b in zip(leaves(actual), leaves(expected), strict=True):
        a, b = np.broadcast_arrays(a, b)
        assert a.dtype == b.dtype
        close(a, b, 0, rtol * np.abs(b[np.isfinite(b)] * 1.0).max(initial=0))


def same_pairs(actual, expected, rtol):
    if not isinstance(expected, doubled.Doubled):
        return same(actual, expected, rtol)
    return close(doubled.rounded(actual - expected), 0, 0, rtol * np.abs(expected.high).max())


FORMS = {
    "plain": lambda a: a,
    "fortran": np.asfortranarray,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "strided": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "int16": lambda a: a.astype(np.int16),
    "int64": lambda a: a.astype(np.int64),
}


def sample(rng, shape, dtype, trouble, form="plain"):
    X, y = (FORMS[form](np.round(8 * a)) for a in realistic(rng, shape[:-2], *shape[-2:], dtype))
    x, y, weights = Operand(X), Operand(y[..., None]), None
    if trouble == "weights":
        weights = Operand((rng.integers(0, 4, y.values.shape) / 3).astype(dtype))
    elif trouble == "gaps":
        x = x._replace(missing=rng.random(X.shape) < 0.1 / shape[-1])
        y = Operand(np.where(rng.random(y.values.shape) < 0.1, np.nan, y.values).astype(dtype))
    data = Data((x,), y, weights)
    exact = (x.is_exact(np, np.dtype(dtype)),) * shape[-1]
    return Model(trouble != "no intercept", trouble == "gaps", np.dtype(dtype), exact), data


def agree(backend, layout, dtype, index):
    """Every primitive of a layout, which is given as a function of the back end."""
    eps, ours, theirs = np.finfo(dtype).eps, layout(backend), layout(REFERENCE)
    sums = ours.map_sums(lambda sums, _: sums, None) if index is None else None
    ours, theirs = ours.at(index), theirs.at(index)
    origins = (sums or theirs.doubled_sums(index)).origins
    origins = tree_map(lambda a: a.astype(dtype), origins)
    expected = theirs.reduce(products.cross_products, origins)
    same(sums or ours.reduce(products.cross_products, origins), expected, 64 * eps)

    b, unit = np.full_like(expected.xy, 0.5), np.full_like(expected.yy, 3)
    both = [fits.reduce(products.residual_squares, origins, b, unit) for fits in (ours, theirs)]
    same(*both, 64 * eps)

    actual, expected = ours.doubled_sums(index), theirs.doubled_sums(index)
    same((actual.origins, actual.scales), (expected.origins, expected.scales), 0)
    for name in ("xx", "xy", "yy"):
        same_pairs(getattr(actual, name), getattr(expected, name), 8 * eps**2)


TROUBLES = ["none", "weights", "gaps", "no intercept"]


@pytest.mark.numba
@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(37, 5, 1), (3, 7, 70, 4), (19, 33, 21)])
def test_dense(taken, rng, dtype, shape, form, trouble):
    model, data = sample(rng, shape, dtype, trouble, form)
    for index in (None, np.unravel_index([1, 4, 18], shape[:-2])):
        agree(NUMBA, lambda backend: Dense.of(backend, model, data), dtype, index)
    pairs = {"doubled_products"} if dtype == np.float64 else set()
    assert taken == {"cross_products", "residual_squares", "ranges", *pairs}


@pytest.mark.numba
@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_few_long_fits(taken, rng, dtype, trouble):
    model, data = sample(rng, (3, 2001, 2), dtype, trouble)
    agree(NUMBA, lambda backend: Dense.of(backend, model, data), dtype, (np.array([0, 2]),))
    assert {"cross_products", "residual_squares", "ranges"} <= taken


@pytest.mark.numba
@pytest.mark.parametrize("trouble", ["none", "gaps", "no intercept"])
@pytest.mark.parametrize("form", ["plain", "fortran"])
@pytest.mark.parametrize("p", [1, 5])
def test_one_design(taken, rng, dtype, p, form, trouble):
    model, data = sample(rng, (50, 70, p), dtype, trouble, form)
    y = data.y._replace(values=FORMS[form](data.y.values))
    data = Data((Operand(data.x[0].values[:1]),), y)
    actual = Dense.of(NUMBA, model, data).sums()
    expected = Dense.of(REFERENCE, model, data).reduce(products.cross_products, actual.origins)
    same(actual, expected, 64 * np.finfo(dtype).eps)
    assert ("cross_products" if trouble == "gaps" else "response_products") in taken


@pytest.mark.numba
@pytest.mark.parametrize(
    ("trouble", "form"), [("none", "plain"), ("weights", "fortran"), ("gaps", "int16")]
)
def test_groups(taken, rng, dtype, trouble, form):
    model, data = sample(rng, (3000, 2), dtype, trouble, form)
    codes, grouping = rng.integers(-1, 11, 3000) ** 2 // 10, Grouping(model, 9, False)
    # Only groups with rows have a sum to compare.
    codes[:90] = np.arange(90) // 10
    for index in (None, (np.array([0, 3, 4]),), (np.array([2, 3]),)):
        agree(NUMBA, lambda backend: Groups(backend, grouping, data, codes), dtype, index)
    assert {"group_cross_products", "group_residual_squares", "group_ranges"} <= taken
    assert ("group_doubled_products" in taken) == (dtype == np.float64)


@pytest.mark.numba
@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("window", [1, 20, 300])
def test_windows(taken, rng, dtype, window, trouble):
    model, data = sample(rng, (2, 700, 2), dtype, trouble, "fortran")
    chunks = windows.Chunks.of(window)
    arguments = (model, data, chunks, np.arange(0, 700, chunks.size))
    both = [windows.window_products(backend, *arguments) for backend in (NUMBA, REFERENCE)]
    # A chunk without rows may have any origin.
    same(both[0][1:], both[1][1:], 64 * np.finfo(dtype).eps)
    assert taken == {"window_products"}


@pytest.mark.numba
@pytest.mark.parametrize("trouble", ["none", "gaps", "no intercept"])
@pytest.mark.parametrize(("batch", "fits"), [((), ()), ((3, 1), (3, 5)), ((4,), (1,)), ((), (9,))])
def test_exact_combinations(taken, rng, batch, fits, trouble):
    model, data = sample(rng, (*batch, 37, 2), np.float64, trouble)
    grouping = (Grouping(model, 9, False), data, rng.integers(-1, 10, 37), True)
    high = rng.normal(size=(*batch, 37, 4)).mT + 1000
    pairs, matrix = doubled.Doubled(high, high * 1e-17), rng.normal(size=(*fits, 4, 3))
    origin = rng.normal(size=(*fits, 4)) + 1000 if model.intercept else None

    def on(backend):
        rows = GroupRows(backend, *grouping) if fits == (9,) else Rows(backend, model, data)
        return exact_combinations(backend, rows, matrix, pairs, origin)

    same_pairs(on(NUMBA), on(REFERENCE), 8 * np.finfo(float).eps ** 2)
    assert taken == {"exact_combinations"}


@pytest.mark.numba
def test_recurrence(taken, rng, dtype):
    values, factors = (
        rng.normal(size=(3, 2, 900)).astype(dtype),
        rng.choice([0, 0.9, 1, 1], (1, 1, 900)).astype(dtype),
    )
    values[0, 0, 5] = np.nan
    same(
        *(recurrence(backend, values, factors) for backend in (NUMBA, REFERENCE)),
        8 * np.finfo(dtype).eps,
    )
    assert taken == {"recurrence"}


@pytest.mark.numba
@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize(
    "covariance",
    [("HC1",), ("HC2",), ("HC3",), ("HAC", 3), ("HAC", 90), ("AR1",), ("cluster", 30)],
    ids=str,
)
def test_score_products(taken, rng, dtype, covariance, trouble):
    model, data = sample(rng, (37, 71, 2), dtype, trouble)
    codes = (rng.integers(0, 29, (1, 71, 1)),) if covariance[0] == "cluster" else None
    options = (model, Covariance(*covariance, tidy=True))
    both = (
        mf.Fit(fit_dense(backend, options, data, codes), Labels()) for backend in (NUMBA, REFERENCE)
    )
    same(*((fit.cov, fit.df_inference) for fit in both), 8000 * np.finfo(dtype).eps)
    assert "score_products" in taken


def normal_equations(rng, fits, k, dtype):
    rows = rng.normal(size=(fits, k + 1, 5 * k + 5))
    return Sums.of(Origins(), (rows @ rows.mT).astype(dtype), None)[1:4]


@pytest.mark.numba
@pytest.mark.parametrize("k", [1, 4, 45])
def test_solve_normal(taken, rng, dtype, k):
    sums = normal_equations(rng, 21, k, dtype)
    actual = _kernels.fused("solve_normal", NUMBA, *sums, None)
    same(actual, cholesky.solve_normal(REFERENCE, *sums), 256 * np.finfo(dtype).eps)

    sums, floor = tree_map(doubled.widened, sums), np.full((21, k), 1e-20)
    floor[::2, k // 2] = 1e6
    actual = _kernels.fused("solve_normal", NUMBA, *sums, floor)
    expected = cholesky.solve_normal(REFERENCE, *sums, floor)
    assert actual.live.tolist() == (floor < 1).tolist()
    same_pairs(actual.coefficients, expected.coefficients, 256 * np.finfo(dtype).eps ** 2)
    same(*(factor._replace(coefficients=None) for factor in (actual, expected)), 1e-13)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 9, 2), (3000, 12, 3), (400, 300, 2), (3, 5000, 12), (2, 300, 200)]
)
def test_each_library_s_gram_and_solve(xp, rng, shape, scaled):
    if xp.name not in ("numpy", "jax", "jax-gpu"):
        pytest.skip("it has no kernels of its own")
    X, y = realistic(rng, shape[:1], *shape[1:])
    keep, root = rng.random(y[:, None].shape) < 0.9, rng.random(y[:, None].shape)
    blocks = ((X.mT, X[:, 0]), (y[:, None], y[:, :1]))
    arguments = (blocks, True, *((keep, root) if scaled else (None, None)))
    ours = tree_map(lambda a: a if a is True else xp.array(a), arguments)
    backend, expected = backend_of(ours[0][0][0]), columns.gram(REFERENCE, *arguments)
    same(columns.gram(backend, *ours), expected, 1e-13)

    sums = normal_equations(rng, shape[0], shape[2] + 1, np.float64)
    factor = _kernels.fused("solve_normal", backend, *tree_map(xp.array, sums), None)
    assert factor is not None or (backend is not NUMPY and (shape[2] < 20 or xp.name != "jax"))
    if factor is not None:
        same(factor, cholesky.solve_normal(REFERENCE, *sums), 1e-12)


@pytest.mark.numba
def test_public_calls_reach_every_kernel(taken, rng):
    X, y = realistic(rng, (40,), 30, 2)
    X[0, :, 1], y[1] = X[0, :, 0] + 1e-6 * X[0, :, 1], 3.0
    mf.ols(X, y), mf.ols(X[1], y), mf.rolling(X, y, 9), mf.rolling(X, y, halflife=9)
    mf.ols(X, y, cov_type="HC1")
    mf.grouped(X.reshape(-1, 2), y.ravel(), np.arange(y.size) // 30)
    assert taken == set(sys.modules["manyfit._kernels.on_numba"].__all__)


SCRIPT = """
import sys
import numpy as np
import manyfit as mf

x = np.tile([1.0, 2, 3, 4, 5], (1000, 1))
assert np.allclose(mf.line(x, x * x).slope, 6) and "numba" not in sys.modules
x = np.tile(x, (100, 1))
assert np.allclose(mf.line(x, x * x).slope, 6)
from manyfit._kernels.on_numba import memory, tile_sums
print(len(tile_sums.products(memory.lanes_of(x.dtype)).stats.cache_hits))
"""


@pytest.mark.numba
def test_a_new_process_on_a_read_only_install(tmp_path):
    package = tmp_path / "site" / "manyfit"
    shutil.copytree(ROOT / "src" / "manyfit", package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions would not stop root, but a file in a folder's place does.
    (package / "_kernels" / "on_numba" / "__pycache__").touch()
    (tmp_path / "nowhere").touch()

    def hits(home):
        environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
        environment |= dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / home))
        environment["PYTHONPATH"] = str(package.parent)
        command = [sys.executable, "-W", "error", "-c", SCRIPT]
        return int(subprocess.check_output(command, env=environment, cwd=tmp_path))

    assert [hits("home"), hits("home"), hits("nowhere")] == [0, 1, 0]


@pytest.mark.parametrize("count", [1, 5, 20])
def test_places_of_largest(xp, rng, dtype, count):
    values = rng.normal(size=(3, 30)).astype(dtype)
    values[0, 2:], values[1] = -np.inf, values[1].round()
    places = host(xp.call(lambda a: places_of_largest(backend_of(a), a, count), values))
    assert all(len(set(own)) == count for own in places.tolist())
    close(np.sort(np.take_along_axis(values, places, -1)), np.sort(values)[:, -count:], 0)
