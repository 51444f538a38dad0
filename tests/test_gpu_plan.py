"""The GPU's plan, counted on array-api-strict, which runs the same code as CuPy."""

import collections
import sys

import pytest
from helpers import realistic, same_fit

import manyfit as mf
from manyfit._backends import Backend

# These make views, or touch no array, so CuPy launches nothing for them.
FREE = {
    "__getitem__", "mT", "shape", "ndim", "dtype", "device", "reshape", "permute_dims", "moveaxis",
    "broadcast_to", "diagonal", "finfo", "iinfo", "isdtype", "empty", "empty_like",
    "__array_namespace__", "__array_namespace_info__", "default_dtypes", "__eq__dtype",
    "__getattr__",
}  # fmt: skip
HOST_READS = {"__bool__", "__int__", "__float__", "__index__", "nonzero", "__array__", "__dlpack__"}
SLOW_ON_CUPY = {"clip", "sign", "vecdot", "qr", "svd", "cholesky", "solve", "pinv", "unstack"}


@pytest.fixture
def strict(xp):
    if xp.name != "strict":
        pytest.skip("calls are counted on array-api-strict")
    return xp


def calls_of(function):
    """The library's functions and methods that manyfit calls directly."""
    calls = collections.Counter()

    def record(frame, event, _):
        if event != "call" or not frame.f_globals["__name__"].startswith("array_api_strict"):
            return
        if frame.f_back.f_globals["__name__"].startswith("manyfit"):
            name = (
                frame.f_locals["func"].__name__
                if frame.f_code.co_name == "wrapper"
                else frame.f_code.co_name
            )
            if not frame.f_globals["__name__"].endswith(("_dtypes", "_devices")):
                calls[name] += 1

    sys.setprofile(record)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("p", [1, 4, 16, 64])
def test_a_clean_block_takes_few_calls_and_one_read(strict, rng, p):
    counts = []
    for fits, n in [(3, 200), (90, 900)]:
        X, y = realistic(rng, (fits,), n, p)
        X, y = (
            strict.array(X - X.mean(-1, keepdims=True) * (p > 1) / 2),
            strict.array(y + rng.normal(size=y.shape) * p),
        )
        calls = calls_of(lambda X=X, y=y: mf.ols(X, y))
        assert sum(calls[name] for name in HOST_READS) == 1
        counts.append(sum(count for name, count in calls.items() if name not in FREE))
    assert counts[0] == counts[1] <= 60 + 15 * (p + 1), calls


def test_statistics_never_wait_for_the_device(strict, rng):
    X, y = map(strict.array, realistic(rng, (5,), 30, 3))
    fit = mf.ols(X, y)
    calls = calls_of(
        lambda: (
            fit.pvalue,
            fit.f_pvalue,
            fit.conf_int(),
            fit.vif,
            fit.predict_interval(X),
            fit.status,
        )
    )
    assert not (HOST_READS | SLOW_ON_CUPY) & set(calls)
    assert not SLOW_ON_CUPY & set(calls_of(lambda: mf.diagnose(X * X, y, cov_type="HC3").dffits))


@pytest.mark.parametrize("shape", [(300, 20, 3), (2, 9000, 2)])
def test_data_beyond_one_block(strict, rng, monkeypatch, shape):
    X, y = realistic(rng, shape[:1], *shape[1:])
    X[1, :, 1] = X[1, :, 0]
    monkeypatch.setattr(Backend, "block_bytes", 10_000)
    same_fit(strict.ols(X, y, cov_type="HC3"), mf.ols(X, y, cov_type="HC3"))
