"""CuPy: the standard back end's plan, on the device that holds the data."""

from collections.abc import Callable
from typing import Any

import array_api_compat.cupy
import cupy

from manyfit._backends.indexed import IndexedBackend
from manyfit._tree import Array, Tree


class CupyBackend(IndexedBackend):
    default_float = cupy.dtype(cupy.float64)
    float32 = cupy.dtype(cupy.float32)
    default_int = cupy.dtype(cupy.int64)

    def __init__(self, device: Any) -> None:
        super().__init__(array_api_compat.cupy, device)

    def to_host(self, values: Array) -> Any:
        return cupy.asnumpy(values)

    def immediately(self) -> Any:
        return self.device

    def run(self, kernel: Callable[..., Tree], options: Any, ndim: int | None, *trees: Any) -> Tree:
        with self.device:
            return super().run(kernel, options, ndim, *trees)
