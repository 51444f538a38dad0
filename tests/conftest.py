"""Each test of the array core is written once, against the `xp` fixture.

`--backend` chooses what that runs on. A back end that is asked for and not installed is an
error. One that needs a GPU is skipped without it.
"""

import functools
import importlib
import os

import numpy as np
import pytest

import manyfit as mf

BACKENDS = (
    "numpy",
    "strict",
    "jax",
    "jax-jit",
    "jax32",
    "jax32-jit",
    "cupy",
    "jax-gpu",
    "jax32-gpu",
)


def pytest_addoption(parser):
    parser.addoption("--backend", default="numpy", help=f"a comma-separated list from {BACKENDS}")
    parser.addoption(
        "--thorough", action="store_true", help="also run the `slow` tests on JAX's CPU"
    )
    parser.addoption("--share", default="0/1", help="i/n runs every n-th test, from the i-th")


def pytest_configure(config):
    config.addinivalue_line("markers", "jax: needs JAX itself, and runs with a JAX back end")
    config.addinivalue_line("markers", "core: also runs on the variants that repeat a back end")
    config.addinivalue_line("markers", "slow: compiles many shapes, so JAX's CPU needs --thorough")
    # CuPy shares the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def chosen(config):
    names = config.getoption("backend").split(",")
    if unknown := set(names) - set(BACKENDS):
        raise pytest.UsageError(f"unknown back ends: {sorted(unknown)}")
    return names


def pytest_generate_tests(metafunc):
    if "xp" in metafunc.fixturenames:
        names = chosen(metafunc.config)
        if not metafunc.definition.get_closest_marker("core"):
            # Compiling every test four times would add nothing but time.
            names = [name for name in names if "32" not in name and not name.endswith("-jit")]
        metafunc.parametrize("xp", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    names = chosen(config)

    def wanted(item):
        if "xp" in item.fixturenames:
            name = item.callspec.params["xp"]
            return isinstance(name, str) and (
                not (name.startswith("jax") and item.get_closest_marker("slow"))
                or config.getoption("thorough")
            )
        if item.get_closest_marker("jax"):
            return "jax" in names or "jax-gpu" in names
        return "numpy" in names

    first, step = map(int, config.getoption("share").split("/"))
    kept = list(filter(wanted, items))[first::step]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


class Arrays:
    """manyfit's functions, which here move their NumPy arguments to one back end first."""

    def __init__(self, name, convert, jit=None):
        self.name, self.array, self._jit = name, convert, jit
        self.has_float64 = "32" not in name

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


@pytest.fixture
def xp(request):
    name = request.param
    if name == "numpy":

        def read_only(values):
            view = np.asarray(values).view()
            view.flags.writeable = False
            return view

        yield Arrays(name, read_only)
    elif name == "strict":
        strict = importlib.import_module("array_api_strict")
        yield Arrays(name, functools.partial(strict.asarray, device=strict.Device("device1")))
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
def dtype(request, xp):
    if request.param is np.float64 and not xp.has_float64:
        pytest.skip("no float64 without x64")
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
