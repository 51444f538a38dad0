"""CuPy on a stand-in H100: every kernel compiles, and launches and bytes stay within bounds.

These are counts, not timings. `pytest -s` prints them.
"""

# isort: off
import stand_in

# isort: on
import operator
import re
from fractions import Fraction

import cupy
import numpy as np
import pytest
from cupy.cuda import compiler

import manyfit as mf
from manyfit._backends import Backend
from manyfit._kernels import per_fit
from manyfit._linalg.doubled import Doubled


def counted(label, function, *inputs):
    with stand_in.recording() as record:
        function()
    share = record.bytes / sum(array.nbytes for array in inputs)
    print(f"\n{label}: {len(record.launches)} launches, {len(record.reads)} waits, {share:.2f}x")
    return len(record.launches), len(record.reads), share


def usual(fit):
    return fit.params, fit.stderr, fit.r2


def dense(fits, n, p, dtype="float32"):
    return cupy.empty((fits, n, p), dtype), cupy.empty((fits, n), dtype)


@pytest.mark.parametrize("shape", [(10**6, 100, 4), (20_000, 500, 16)], ids=str)
def test_dense_fits_and_their_tails(shape):
    X, y = dense(*shape)
    launches, waits, share = counted(shape, lambda: usual(mf.ols(X, y)), X, y)
    assert launches <= 10 and waits == 1 and share <= 1.6
    fit = mf.ols(X, y)
    assert counted("pvalue", lambda: fit.pvalue, X, y)[:2] == (1, 0)
    assert counted("conf_int", fit.conf_int, X, y)[:2] == (2, 0)


X, y = dense(10**6, 100, 4)
codes = cupy.empty(y.size, "int32")
JOBS = {
    "weights": (lambda: mf.ols(X, y, weights=y), (X, y, y), 10, 1.7),
    "gaps": (lambda: mf.ols(X, y, nan_policy="omit"), (X, y), 10, 1.7),
    "HC3": (lambda: mf.ols(X, y, cov_type="HC3"), (X, y), 45, 3.6),
    "one design": (lambda: mf.line(X[0, :, 0], y), (y,), 15, 1.8),
    "one design with gaps": (lambda: mf.line(X[0, :, 0], y, nan_policy="omit"), (y,), 10, 2.2),
    "groups": (
        lambda: mf.grouped(X.reshape(-1, 4), y.ravel(), codes, 10**5),
        (X, y, codes),
        30,
        3.2,
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_other_jobs(job):
    function, inputs, most_launches, most_bytes = JOBS[job]
    launches, _, share = counted(job, lambda: usual(function()), *inputs)
    assert launches <= most_launches and share <= most_bytes


def test_one_fit_of_more_elements_than_an_int32_counts():
    X, y = (array[0] for array in dense(1, 2**32 + 5, 1))
    before = len(stand_in.sources)
    launches, _, share = counted("2^32 rows", lambda: usual(mf.ols(X, y)), X, y)
    assert launches <= 40 and share <= 1.05
    (source,) = [s for s in list(stand_in.sources.values())[before:] if "long long steps" in s]
    # The last parameter of an array's type says whether its offsets have 32 bits.
    assert re.findall(r"CArray<float, 2, \w+, (\w+)> a[01]\b", source) == ["false", "false"]


def test_the_caller_s_stream_and_the_data_s_device():
    with cupy.cuda.Device(1):
        X, y = dense(1000, 100, 4)
        stream = cupy.cuda.Stream().use()
    with stand_in.recording() as record:
        fit = mf.ols(X, y)
        results = fit.conf_int(), fit[:5].pvalue, fit[fit.ok].params
    assert {(launch.stream, launch.device) for launch in record.launches} == {(stream.ptr, 1)}
    assert {result.device.id for result in results} == {1} != {cupy.cuda.Device().id}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_fallback_and_every_statistic_compile(monkeypatch, dtype):
    # A stand-in's masks are all false.
    monkeypatch.setattr(Backend, "may_hold", lambda *_, **__: True)
    monkeypatch.setattr(Backend, "true_places", lambda _, mask: cupy.arange(2))
    (X, y), before = dense(50, 30, 2, dtype), len(stand_in.sources)
    fit = mf.ols(X.astype("int64"), y, weights=y.astype("float16"), nan_policy="omit")
    names = [name for name, value in vars(mf.Fit).items() if hasattr(value, "statistic")]
    names = [name for name in names if name not in ("r2_within", "chi2_pvalue")]
    values = [getattr(fit, name) for name in names] + [fit.test(np.eye(3)).pvalue]
    values += [mf.compare(fit, fit).pvalue, mf.ridge(X, y, 1.0).loo_mse, mf.ols(X[0], y).r2]
    values.append(mf.grouped(X[0], y[0], cupy.arange(30), 50, cov_type="HC2").f_pvalue)
    assert all(value.shape[0] == 50 for value in values)
    generated = [s for s in list(stand_in.sources.values())[before:] if "this_thread" in s]
    assert len(generated) > len(names)


def run_ptx(text, inputs):
    """The stored values, for a kernel without branches on doubles. Each step rounds once."""
    steps = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
    steps |= {"fma": lambda a, b, c: a * b + c, "div": operator.truediv, "mov": lambda a: a}
    registers, loads, stored = {}, iter(inputs), []
    for name, operands in re.findall(r"^\s+(\w+)[\w.]*\.f64\s+(.*);", text, re.M):
        target, *rest = operands.split(", ")
        if name == "ld":
            registers[target] = next(loads)
            continue
        constants = {v: np.frombuffer(bytes.fromhex(v[2:]), ">f8")[0] for v in rest if v[0] == "0"}
        values = [Fraction((registers | constants)[value]) for value in rest]
        if name == "st":
            stored += values
        else:
            registers[target] = float(steps[name](*values))
    return stored


def test_doubled_precision_survives_the_compiler(monkeypatch):
    """NVRTC fuses products with sums, and could cancel the error-free steps."""
    arch, listings, compile_source = "-arch=compute_90", [], compiler._NVRTCProgram.compile

    def listed(program, *arguments, **options):
        listings.append(compile_source(program, *arguments, **options))
        return listings[-1]

    @per_fit
    def arithmetic(backend, a):
        square = Doubled(a, a * 0) * a
        return (square * square + a) / square

    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    monkeypatch.setattr(compiler, "_get_arch_for_options_for_nvrtc", lambda _: (arch, "ptx"))
    monkeypatch.setattr(compiler._NVRTCProgram, "compile", listed)
    arithmetic(mf._backends.backend_of(a := cupy.empty(9)), a)
    for value in np.random.default_rng(0).uniform(1, 9, 20).tolist():
        exact = Fraction(value) ** 2 + 1 / Fraction(value)
        assert abs(sum(run_ptx(listings[-1][0].decode(), [value])) / exact - 1) < 2**-102
