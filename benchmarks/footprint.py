"""Working memory, and the time that a new process takes."""

import compileall
import os
import subprocess
import sys
import tempfile
import tracemalloc

import numpy as np

import manyfit as mf
from benchmarks.data import DENSE_SHAPES, SAMPLE, label, read, realistic
from benchmarks.layouts import grouped_data
from benchmarks.scans import eqtl


def _tiled(fits, n, p, **options):
    X, y = realistic(max(fits // 100, 1), n, p, **options)
    return X if X.ndim == 2 else np.resize(X, (fits, n, p)), np.resize(y, (fits, n))


def _cases(run):
    """Ten times the sizes that are timed."""
    for fits, n, p in DENSE_SHAPES:
        shape = (run.scaled(10 * fits), n, p)
        yield label(shape), mf.ols, _tiled(*shape)
    X, y = _tiled(run.scaled(500_000), 300, 9, shared=True)
    Y = np.ascontiguousarray(y.T)
    yield "One design, axis=0", lambda X, y: mf.ols(X, y, axis=0), (X, Y)
    Y[::10, ::3] = np.nan
    yield (
        "The same with gaps, p = 5",
        lambda X, y: mf.ols(X, y, axis=0, nan_policy="omit"),
        (X[:, :5], Y),
    )
    rng = np.random.default_rng(0)
    genotypes = rng.integers(0, 3, (run.scaled(50_000), 1, 500), np.int8)
    yield (
        "All pairs",
        mf.line,
        (genotypes, rng.standard_normal((2000, 500)), rng.standard_normal((500, 10))),
    )
    rows = run.scaled(20_000_000)
    yield "Groups", lambda *arrays: mf.grouped(*arrays, rows // 100), grouped_data(rows, 3)
    yield "Windows", lambda X, y: mf.rolling(X, y, 252), _tiled(run.scaled(2000), 2500, 3)


def memory(run):
    import jax

    yield "### Working memory\n"
    yield "MB beyond inputs and results, at ten times the timed sizes. NumPy's is the"
    yield "peak from `tracemalloc`, and JAX's is the compiler's figure for temporaries.\n"
    yield "| Job | NumPy | JAX | The results |\n|---|--:|--:|--:|"
    for name, function, arrays in _cases(run):
        # Compiling is not working memory.
        function(*arrays)
        tracemalloc.start()
        fit = function(*arrays)
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        results = (fit.slope, fit.slope_tvalue) if function is mf.line else read(fit)
        with_statistics, later_peak = tracemalloc.get_traced_memory()
        working = max(peak - kept, later_peak - with_statistics)
        tracemalloc.stop()
        del fit, results
        shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays]
        compiled = jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
        yield f"| {name} | {working / 1e6:.0f} | {compiled / 1e6:.0f} | {kept / 1e6:.0f} |"
    # The number of hits depends on the data, so this cannot be compiled as a whole.
    arrays = eqtl(max(run.scaled(1_000_000), SAMPLE), 2000, 200)
    for limit in ({"max_pvalue": 1e-6}, {"top": 3}):
        tracemalloc.start()
        hits = mf.top_pairs(*arrays, **limit)
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        name = f"`top_pairs`, {len(hits):,} hits by `{next(iter(limit))}`"
        yield f"| {name} | {(peak - kept) / 1e6:.0f} | | {kept / 1e6:.0f} |"
    yield ""


def import_time(run):
    script = (
        "import numpy, array_api_compat, time; start = time.perf_counter(); "
        "import manyfit; print(time.perf_counter() - start)"
    )
    # An installed package has its bytecode ready.
    compileall.compile_dir(mf.__path__[0], quiet=1)
    best = min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(7))
    yield f"### Import\n\n`import manyfit` takes {best * 1e3:.0f} ms after NumPy and"
    yield "array-api-compat. The target is 50.\n"


FIRST_CALL = """
import sys, time, numba, numpy as np, manyfit as mf
rng = np.random.default_rng(0)
X, y = rng.normal(size=(10_000, 100, 3)), rng.normal(size=(10_000, 100))
start = time.perf_counter()
eval(sys.argv[1]).stderr
print(time.perf_counter() - start)
"""


def first_calls(run):
    yield "### Compiling, Numba\n"
    yield "Seconds for the first call in a process, after the imports. The target is 2.\n"
    yield "| Call | Nothing cached | Cached on disk |\n|---|--:|--:|"
    for name, call in {
        "`ols`": "mf.ols(X, y)",
        "`ols`, ill-conditioned": "mf.ols(X + 1e4 * X[..., :1], y)",
        "`grouped`": "mf.grouped(X.reshape(-1, 3), y.ravel(), np.arange(y.size) % 1000)",
        "`rolling`": "mf.rolling(X, y, 50)",
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            command, env = [sys.executable, "-c", FIRST_CALL, call], {"NUMBA_CACHE_DIR": folder}
            seconds = [float(subprocess.check_output(command, env=os.environ | env)) for _ in "12"]
        yield f"| {name} | {seconds[0]:.1f} | {seconds[1]:.2f} |"
    yield ""
