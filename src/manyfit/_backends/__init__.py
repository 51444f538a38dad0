"""How a kernel is run. Only this package knows one array library from another."""

from typing import Any

import array_api_compat as compat
import numpy as np

from manyfit._backends.base import Backend
from manyfit._backends.on_numpy import NumpyBackend

__all__ = ["NUMPY", "Backend", "backend_of", "is_foreign"]

NUMPY = NumpyBackend()
_HOST_TYPES = (np.ndarray, np.generic, type(None))


def is_foreign(value: Any) -> bool:
    """Whether `value` is an array of some library other than NumPy."""
    return not isinstance(value, _HOST_TYPES) and compat.is_array_api_obj(value)


def _library(array: Any) -> str:
    return "jax" if compat.is_jax_array(array) else type(array).__module__.partition(".")[0]


def backend_of(*values: Any) -> Backend:
    """The back end of the arrays among `values`. NumPy arrays and lists join any other."""
    arrays = [v for v in values if not isinstance(v, _HOST_TYPES) and is_foreign(v)]
    if not arrays:
        return NUMPY
    libraries = sorted({_library(array) for array in arrays})
    if len(libraries) > 1:
        raise TypeError(f"the arguments mix {' and '.join(libraries)} arrays: convert them to one")
    if libraries == ["jax"]:
        from manyfit._backends.on_jax import JaxBackend

        return JaxBackend.for_arrays(arrays)
    device = compat.device(arrays[0])
    if any(compat.device(array) != device for array in arrays):
        raise ValueError("the arguments are on different devices: move them to one")
    if libraries == ["cupy"]:
        from manyfit._backends.on_cupy import CupyBackend

        return CupyBackend(device)
    if libraries == ["array_api_strict"]:
        return Backend(compat.array_namespace(*arrays), device)
    raise TypeError(
        f"{libraries[0]} arrays are not supported here: pass NumPy, JAX or CuPy arrays, "
        "for example through numpy.from_dlpack"
    )
