"""CuPy's kernels, and XLA's plan for a GPU, run on the CPU and give what the references do."""

import numpy as np
import pytest
from gpu_threads import OnThreads
from helpers import close, realistic, same_fit
from test_kernels import FORMS, REFERENCE, TROUBLES, agree, same, sample

import manyfit as mf
from manyfit._data import Data, Operand, Origins
from manyfit._layouts import products
from manyfit._layouts.dense import Dense
from manyfit._layouts.groups import Grouping, Groups


@pytest.fixture
def threads():
    with np.errstate(all="ignore"):
        yield OnThreads()


def ran(backend, word):
    return sum(word in source for source in backend.launched)


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("form", ["plain", "fortran", "reversed", "int64"])
@pytest.mark.parametrize("shape", [(37, 5, 1), (3, 7, 300, 4)])
def test_dense(threads, rng, dtype, shape, form, trouble):
    model, data = sample(rng, shape, dtype, trouble, form)
    for index in (None, np.unravel_index([1, 4, 18], shape[:-2])):
        agree(threads, lambda backend: Dense.of(backend, model, data), dtype, index)
    # Only products of pairs are left to the reference.
    assert ran(threads, "steps") == (8 if dtype == np.float32 else 6)


def test_sums_beyond_the_registers_take_more_passes(threads, rng):
    model, data = sample(rng, (5, 40, 16), np.float64, "none")
    sums = Dense.of(threads, model, data).sums()
    same(sums, Dense.of(REFERENCE, model, data).sums(sums.origins), 1e-14)
    assert ran(threads, "steps") == 2


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("form", ["plain", "fortran"])
def test_one_design(threads, rng, dtype, form, trouble):
    model, data = sample(rng, (50, 70, 3), dtype, trouble, form)
    y = data.y._replace(values=FORMS[form](data.y.values))
    data = Data((Operand(data.x[0].values[:1]),), y, data.weights)
    actual = Dense.of(threads, model, data).sums()
    expected = Dense.of(REFERENCE, model, data).reduce(products.cross_products, actual.origins)
    same(actual, expected, 64 * np.finfo(dtype).eps)
    assert len(actual.xx) == (50 if trouble in ("weights", "gaps") else 1) and ran(threads, "steps")


@pytest.mark.parametrize("trouble", TROUBLES)
def test_groups(threads, rng, dtype, trouble):
    model, data = sample(rng, (3000, 2), dtype, trouble)
    codes, grouping = rng.integers(-1, 11, 3000) ** 2 // 10 - 1, Grouping(model, 9, False)
    codes[:90] = np.arange(90) // 10
    for index in (None, (np.array([0, 3, 4]),)):
        agree(threads, lambda backend: Groups(backend, grouping, data, codes), dtype, index)
    assert ran(threads, "atomic_add") and ran(threads, "atomic_max") == model.intercept


def test_a_long_group_keeps_its_digits(threads, rng, monkeypatch):
    monkeypatch.setattr("manyfit._kernels.on_cuda.groups.MOST_COPIES", 1)
    model, data = sample(rng, (20_000, 1), np.float64, "no intercept")
    data = data._replace(y=Operand(np.full((20_000, 1), 0.1)))
    groups = Groups(threads, Grouping(model, 1, False), data, np.zeros(20_000, int))
    close(groups.reduce(products.cross_products, Origins()).yy, 20_000 * 0.1**2, 3e-16)


def test_a_fit_and_each_statistic_are_a_few_kernels(threads, rng, monkeypatch):
    X, y = realistic(rng, (9,), 40, 3)
    expected = mf.ols(X, y)
    names = [name for name, value in vars(mf.Fit).items() if hasattr(value, "statistic")]
    names = [name for name in names if name not in ("r2_within", "chi2_pvalue")]
    expected = [getattr(expected, name) for name in names]
    monkeypatch.setattr("manyfit._backends.NUMPY", threads)
    fit = mf.ols(X, y)
    for name, values in zip(names, expected, strict=True):
        close(getattr(fit, name), values, 1e-9)
    assert len(threads.launched) == 3 + len(names)


@pytest.mark.jax
@pytest.mark.parametrize(("p", "weighted"), [(2, False), (2, True), (7, False), (12, True)])
def test_xla_s_plan_for_a_gpu(jax, rng, monkeypatch, p, weighted):
    X, y = realistic(rng, (50,), 60, p)
    X[3, :, 1], weights = X[3, :, 0], rng.random(y.shape) if weighted else None
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("manyfit._backends.on_jax.JaxBackend.block_bytes", 50_000)
    fit = jax.jit(lambda X, y, weights: mf.ols(X, y, weights=weights))(X, y, weights)
    same_fit(jax.device_get(fit), mf.ols(X, y, weights=weights))
