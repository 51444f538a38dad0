"""Each test of the array core is written once, against the `xp` fixture.

`--backend` chooses what that runs on. A back end that is asked for and not installed is an
error. One that needs a GPU is skipped without it.
"""

import contextlib
import functools
import importlib
import math
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from gpu_threads import OnThreads

import manyfit as mf

BACKENDS = (
    "numpy",
    "numba",
    "strict",
    "cuda-source",
    "jax",
    "jax-jit",
    "jax32",
    "jax32-jit",
    "torch",
    "torch-grad",
    "torch32",
    "cupy",
    "torch-gpu",
    "jax-gpu",
    "jax32-gpu",
)


def pytest_addoption(parser):
    parser.addoption("--backend", default="numpy", help=f"a comma-separated list from {BACKENDS}")
    parser.addoption(
        "--thorough", action="store_true", help="run every test on every back end given"
    )
    parser.addoption("--share", default="0/1", help="i/n runs every n-th test, from the i-th")


def pytest_configure(config):
    config.addinivalue_line("markers", "jax: needs JAX itself, and runs with a JAX back end")
    config.addinivalue_line("markers", "torch: needs PyTorch itself")
    config.addinivalue_line("markers", "numba: needs Numba itself")
    config.addinivalue_line("markers", "core: also runs on JAX without x64")
    config.addinivalue_line("markers", "everywhere: runs on every variant of JAX")
    # CuPy shares the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def chosen(config):
    names = config.getoption("backend").split(",")
    if unknown := set(names) - set(BACKENDS):
        raise pytest.UsageError(f"unknown back ends: {sorted(unknown)}")
    return names


def pytest_generate_tests(metafunc):
    if "xp" in metafunc.fixturenames:
        metafunc.parametrize("xp", chosen(metafunc.config), indirect=True)


def runs_on(item, name):
    """Compiling takes nearly all of JAX's time, so its variants share the tests between them."""
    dtype, core = item.callspec.params.get("dtype"), item.get_closest_marker("core")
    everywhere = item.get_closest_marker("everywhere")
    if "32" in name and (dtype is np.float64 or not (core or (everywhere and dtype))):
        return False
    if not name.startswith("jax") or everywhere or item.config.getoption("thorough"):
        return True
    if core and dtype is not np.float64:
        return name in ("jax32-jit", "jax32-gpu")
    return name in ("jax", "jax-gpu")


def pytest_collection_modifyitems(config, items):
    names = chosen(config)

    def wanted(item):
        if "xp" in item.fixturenames:
            return runs_on(item, item.callspec.params["xp"])
        if item.get_closest_marker("numba"):
            return "numba" in names
        if item.get_closest_marker("torch"):
            return "torch" in names
        if item.get_closest_marker("jax"):
            return "jax" in names or "jax-gpu" in names
        return "numpy" in names or "numba" in names

    first, step = map(int, config.getoption("share").split("/"))
    kept = list(filter(wanted, items))[first::step]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


class Arrays:
    """manyfit's functions, which here move their NumPy arguments to one back end first."""

    def __init__(self, name, convert, jit=None):
        self.name, self.array, self._jit = name, convert, jit

    def call(self, function, *args, **options):
        def is_data(value):
            return type(value) is np.ndarray

        arrays = {
            key: self.array(v)
            for key, v in {**dict(enumerate(args)), **options}.items()
            if is_data(v)
        }

        def run(values):
            given = dict(zip(arrays, values, strict=True))
            return function(
                *(given.get(i, value) for i, value in enumerate(args)),
                **{key: given.get(key, value) for key, value in options.items()},
            )

        return (self._jit(run) if self._jit else run)(list(arrays.values()))

    def __getattr__(self, name):
        return functools.partial(self.call, getattr(mf, name))


@pytest.fixture(autouse=True)
def kernels(request, monkeypatch):
    """With `--backend=numba`, calls of every size take Numba's kernels. Otherwise none does."""
    given = getattr(request.node, "callspec", None) and request.node.callspec.params.get("xp")
    fused = given == "numba" if given else "numba" in chosen(request.config)
    if fused:
        importlib.import_module("numba")
    monkeypatch.setattr("manyfit._backends.FEWEST_FOR_NUMBA", 0 if fused else math.inf)


@pytest.fixture(autouse=True)
def room_to_compile():
    """XLA maps memory for each kernel, and Linux ends a process at 65,530 maps."""
    maps = Path("/proc/self/maps")
    if "jax" in sys.modules and maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        sys.modules["jax"].clear_caches()


def on_torch(name, monkeypatch):
    """NumPy works on plain tensors. With gradients, or without float64, PyTorch itself does."""
    torch, device = importlib.import_module("torch"), "cuda" if name == "torch-gpu" else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU for PyTorch")

    class WithoutFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    def convert(values):
        values = np.array(values, order="C", dtype=values.dtype.newbyteorder("="))
        values = np.float32(values) if name == "torch32" and values.dtype == float else values
        tensor = torch.as_tensor(values, device=device)
        return tensor.requires_grad_(name == "torch-grad" and tensor.is_floating_point())

    # The tests expect integers to be fitted in the widest float.
    widest = property(lambda backend: backend.default_float)
    monkeypatch.setattr("manyfit._backends.on_torch.TorchBackend.float_for_integers", widest)
    if name == "torch32":
        monkeypatch.setattr("manyfit._backends.on_torch.has_float64", lambda device: False)
        monkeypatch.setattr("manyfit._backends.on_torch.TorchBackend._borrower", lambda *_: None)
    mf._backends._torch.cache_clear()
    with WithoutFloat64() if name == "torch32" else contextlib.nullcontext():
        yield Arrays(name, convert)
    mf._backends._torch.cache_clear()


@pytest.fixture
def xp(request, monkeypatch):
    name = request.param
    if name == "cuda-source":
        monkeypatch.setattr("manyfit._backends.NUMPY", OnThreads())
    if name in ("numpy", "numba", "cuda-source"):

        def read_only(values):
            view = np.asarray(values).view()
            view.flags.writeable = False
            return view

        yield Arrays(name, read_only)
    elif name == "strict":
        strict = importlib.import_module("array_api_strict")
        yield Arrays(name, functools.partial(strict.asarray, device=strict.Device("device1")))
    elif name.startswith("torch"):
        yield from on_torch(name, monkeypatch)
    elif name == "cupy":
        cupy = importlib.import_module("cupy")
        if not cupy.is_available():
            pytest.skip("no GPU for CuPy")
        yield Arrays(name, cupy.asarray)
    else:
        jax = importlib.import_module("jax")
        if name.endswith("gpu") and jax.default_backend() != "gpu":
            pytest.skip("no GPU for JAX")
        with jax.enable_x64("32" not in name):
            yield Arrays(name, jax.numpy.asarray, jax.jit if name.endswith("jit") else None)


@pytest.fixture(params=[np.float64, np.float32], ids=["f64", "f32"])
def dtype(request):
    return request.param


@pytest.fixture
def jax(request):
    module = importlib.import_module("jax")
    if "jax" not in chosen(request.config) and module.default_backend() != "gpu":
        pytest.skip("no GPU for JAX")
    with module.enable_x64(True):
        yield module


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)


@pytest.fixture(params=["pandas", "nullable", "polars", "pyarrow"])
def table(request):
    pd = pytest.importorskip("pandas")

    def make(columns):
        lists = {
            name: np.asarray(values, object).tolist() for name, values in dict(columns).items()
        }
        if request.param in ("polars", "pyarrow"):
            library = pytest.importorskip(request.param)
            return getattr(library, "table", getattr(library, "DataFrame", None))(lists)
        frame = pd.DataFrame(lists)
        frame.index = frame.index[::-1] * 3
        return frame.convert_dtypes() if request.param == "nullable" else frame

    return make


@pytest.fixture
def panel(rng):
    columns = {
        "x": rng.normal(size=120) + 5,
        "z": rng.integers(0, 9, 120),
        "w": rng.uniform(1, 2, 120),
    }
    columns |= {"g": rng.choice(["b", "é", "a"], 120), "h": rng.choice([7, -2], 120)}
    return (
        pytest.importorskip("pandas")
        .DataFrame(columns)
        .assign(y=lambda d: d.x + d.z + rng.normal(size=120))
    )
