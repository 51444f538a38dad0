"""Arrays as they come, and messages for those that cannot be used."""

import importlib
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from helpers import ROOT, X5, Y5, close, host, realistic, same_fit

import manyfit as mf

FORMS = {
    "fortran": np.asfortranarray,
    "negative strides": lambda a: np.flip(np.flip(a).copy()),
    "strided": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "big-endian": lambda a: a.astype(">f8"),
    "big-endian integers": lambda a: a.astype(">i8"),
    "unsigned": lambda a: a.astype(np.uint8),
    "long double": lambda a: a.astype(np.longdouble),
    "nothing masked": lambda a: np.ma.array(a, mask=False),
    "lists": np.ndarray.tolist,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("shape", [(2, 9, 2), (700, 12, 2), (30, 60, 9)])
def test_forms_of_the_same_numbers(rng, form, shape):
    X, y = rng.integers(0, 256, shape).astype(float), rng.integers(1, 256, shape[:2]).astype(float)
    groups = np.arange(shape[1]) % 2
    for call in (
        lambda X, y: mf.ols(X, y),
        lambda X, y: mf.ols(X[0], y, weights=y, cov_type="HC3"),
        lambda X, y: mf.rolling(X[:2], y[:2], None),
        lambda X, y: mf.grouped(X[0], y[0], groups),
    ):
        same_fit(call(form(X), form(y)), call(X, y), 1e-8)


def test_types(xp):
    x, y = X5.astype(np.float32), Y5.astype(np.float32)
    for arrays, expected in [
        ((X5.astype(np.int64), y), np.float32),
        ((x, Y5), np.float64),
        ((X5 > 2, np.int8(Y5)), np.float64),
    ]:
        fit = xp.line(*arrays)
        assert host(fit.pvalue).dtype == host(fit.predict([1])).dtype == expected
    close(fit.slope, 17 / 3 - 2.5)
    half = mf.line(X5.astype(np.float16), xp.array(y))
    assert host(half.slope).dtype == np.float32
    close(half.slope, 1.3, 1e-6)


@pytest.mark.parametrize("shape", [(4000, 1000, 4), (1, 4_000_000, 4)])
def test_memory_mapped_data_is_read_in_blocks(tmp_path, rng, shape):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float64, shape)
    X.reshape(-1, 1000, 4)[:] = realistic(rng, (), 1000, 4)[0]
    # The tall fit takes doubled precision, and the others do not.
    y = X[..., 0] + (1e-5 if shape[0] == 1 else 1) * np.resize([-1.0, 1], shape[:2])
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    tracemalloc.start()
    with mf.thread_limit(1):
        fit = mf.ols(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2
    close(fit.params[0], mf.ols(X[0, :1000], y[0, :1000]).params, 1e-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: mf.ols(a(9, 2), a(9, 1)), r"\(9, 2\).*\(9, 1\).*ols\(X, y\[\.\.\., 0\]\)"),
        (lambda a: mf.ols(a(9, 2), a(9, 4)), r"\(9, 2\).*\(9, 4\).*ols\(X, y, axis=0\)"),
        (lambda a: mf.ols(a(4, 9), a(4, 9)), r"\(4, 9\).*line\(X, y\)"),
        (lambda a: mf.line(a(3, 9), a(4, 9)), "do not broadcast"),
        (lambda a: mf.line(a(9, 4), a(9, 4, 4), axis=0), "as many axes"),
        (lambda a: mf.ols(a(4, 9, 2), a(9, 4, 4), axis=0), "no batch axes"),
        (lambda a: mf.line(a(9), a(9), weights=a(1)), r"weights \(1,\)"),
        (lambda a: mf.line(a(9), a(9), axis=1), "out of range"),
        (lambda a: mf.line(a(9), 1.0), "scalar"),
        (lambda a: mf.line(a(2), [[1, 2], [3]]), "ragged"),
        (lambda a: mf.ols(a(9, 0), a(9), intercept=False), "nothing to fit"),
        (lambda a: mf.line(a(9), a(9), nan_policy="drop"), "nan_policy"),
        (lambda a: mf.line(a(9), a(9), cov_type="HC4"), "cov_type"),
        (lambda a: mf.line(a(9), a(9)).conf_int(95), "level"),
        (lambda a: mf.line(a(9), a(9)).test([1]), "one column for each"),
        (lambda a: mf.line(a(9), a(9)).test([[0, 1], [0, 2]]), "depend on each other"),
        (lambda a: mf.ols(a(9, 2), a(9)).predict(a(2)), r"X\[None\]"),
        (lambda a: mf.rolling(a(9), a(9), 0), "window"),
        (lambda a: mf.rolling(a(9), a(9), 3, 4), "min_obs"),
        (lambda a: mf.grouped(a(9), a(2, 9), [0] * 9), r"y \(N,\)"),
        (lambda a: mf.ridge(a(9), a(2, 9), [1, 2, 3]), "alpha"),
        (lambda a: mf.ols(a(9, 6000), a(9)), "limit is 5,000"),
        (lambda a: mf.HAC(-1), "lags"),
    ],
)
def test_value_errors_show_the_cure(call, message):
    with pytest.raises(ValueError, match=message):
        call(lambda *shape: np.ones(shape))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X5 + 0j, "complex"),
        (X5.astype(object), "object"),
        (X5.astype(str), "real numbers"),
        (np.arange(5).astype("datetime64[D]"), r"dates.*timedelta64"),
        (np.arange(5).astype("timedelta64[D]"), "durations"),
        (None, "real numbers"),
    ],
)
def test_type_errors(x, message):
    with pytest.raises(TypeError, match=message):
        mf.ols(x, Y5)


def test_sparse_arrays_and_float_codes_are_refused():
    with pytest.raises(TypeError, match="sparse"):
        mf.ols(pytest.importorskip("scipy.sparse").eye_array(5), Y5)
    with pytest.raises(TypeError, match="integer codes"):
        mf.grouped(X5, Y5, X5)


@pytest.mark.jax
def test_libraries_do_not_mix(jax):
    other = importlib.import_module(
        "cupy" if jax.default_backend() == "gpu" else "array_api_strict"
    )
    with pytest.raises(TypeError, match="mix"):
        mf.line(jax.numpy.asarray(X5), other.asarray(Y5))


def test_import_loads_nothing_optional_and_extras_are_named():
    script = f"""
import sys
sys.path.insert(0, {str(ROOT / "src")!r})
import manyfit as mf
assert not {{"jax", "cupy", "pandas", "scipy", "dask", "matplotlib", "narwhals"}} & set(sys.modules)
sys.modules.update(dict.fromkeys(["matplotlib", "xarray", "pandas"]))
uses = dict(plot=lambda: mf.plot, xarray=lambda: mf.xarray, tables=mf.line([1], [1]).to_frame)
for extra, use in uses.items():
    try:
        use()
    except ImportError as error:
        print(f".[{{extra}}]" in str(error))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True"] * 3
    )


def test_public_names():
    assert set(mf.__all__) == {name for name in vars(mf) if not name.startswith("_")} - {
        "plot",
        "xarray",
    }


def test_a_numpy_fit_predicts_on_another_back_end(xp):
    close(xp.call(mf.line(X5, Y5).predict, np.array([0.0, 10])), [0.5, 13.5])
