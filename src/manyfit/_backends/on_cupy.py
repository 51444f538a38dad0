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

    def run(self, kernel: Callable[..., Tree], options: Any, ndim: int | None, *trees: Any) -> Tree:
        with self.device:
            return kernel(self, options, *trees)

    def matmul(self, a: Array, b: Array) -> Array:
        # With CUPY_TF32 set, a 2-D product would keep 10 bits. Stacks never use TF32.
        return super().matmul(a[None], b[None])[0]

    def running_sum(self, values: Array, reverse: bool = False) -> Array:
        return cupy.cumsum(values[..., ::-1], -1)[..., ::-1] if reverse else cupy.cumsum(values, -1)
