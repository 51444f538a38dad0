"""Ways to run array code. Only this package and `_kernels` know one library from another."""

import functools
import importlib
import math
from typing import Any

import array_api_compat as compat
import numpy as np

from manyfit._backends import unrolled
from manyfit._backends.base import Backend
from manyfit._backends.on_numpy import NumpyBackend

__all__ = ["NUMPY", "UNROLLED", "Backend", "backend_of", "is_foreign", "with_kernels"]

NUMPY = NumpyBackend()
UNROLLED = Backend(unrolled)
UNROLLED.block_bytes = math.inf
# Importing Numba takes as long as NumPy needs for some hundred calls of this many elements.
FEWEST_FOR_NUMBA = 2**19
# As in the `fast` extra. Another package may have brought an older one.
OLDEST_NUMBA = (0, 63)
_HOST_TYPES = (np.ndarray, np.generic, type(None))


def is_foreign(value: Any) -> bool:
    """Whether `value` is an array of some library other than NumPy."""
    return not isinstance(value, _HOST_TYPES) and compat.is_array_api_obj(value)


def _library(array: Any) -> str:
    if compat.is_torch_array(array):
        return "torch"
    return "jax" if compat.is_jax_array(array) else type(array).__module__.partition(".")[0]


def backend_of(first: Any = None, *others: Any) -> Backend:
    """The back end of the arrays among the values. NumPy arrays and lists join any other."""
    if not others and isinstance(first, _HOST_TYPES):
        return NUMPY
    if type(first) is unrolled.Unrolled:
        return UNROLLED
    arrays = [v for v in (first, *others) if not isinstance(v, _HOST_TYPES) and is_foreign(v)]
    if not arrays:
        return NUMPY
    libraries = sorted({_library(array) for array in arrays})
    if len(libraries) > 1:
        raise TypeError(f"the arguments mix {' and '.join(libraries)} arrays: convert them to one")
    if libraries == ["jax"]:
        from manyfit._backends.on_jax import JaxBackend

        return JaxBackend.for_arrays(arrays)
    device = compat.device(arrays[0])
    if any(compat.device(array) != device for array in arrays[1:]):
        raise ValueError("the arguments are on different devices: move them to one")
    if libraries == ["cupy"]:
        from manyfit._backends.on_cupy import CupyBackend

        return CupyBackend(device)
    if libraries == ["torch"]:
        return _torch(device)
    if libraries == ["array_api_strict"]:
        return _strict(device)
    raise TypeError(
        f"{libraries[0]} arrays are not supported here: pass NumPy, JAX, CuPy or PyTorch "
        "arrays, for example through numpy.from_dlpack"
    )


@functools.cache
def _strict(device: Any) -> Backend:
    from manyfit._backends.on_strict import StrictBackend

    return StrictBackend(device)


@functools.cache
def _torch(device: Any) -> Backend:
    from manyfit._backends.on_torch import TorchBackend

    return TorchBackend(device)


@functools.cache
def _with_numba() -> Backend:
    try:
        version = importlib.import_module("numba").version_info.short
    except ImportError:
        return NUMPY
    return NumpyBackend(("on_numba", "on_numpy")) if version >= OLDEST_NUMBA else NUMPY


def with_kernels(elements: int) -> Backend:
    """NumPy, with Numba's kernels if it is installed and the call is large enough."""
    return _with_numba() if elements >= FEWEST_FOR_NUMBA else NUMPY
