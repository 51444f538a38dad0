"""CuPy: the eager plan, on the device that holds the data."""

from collections.abc import Callable
from typing import Any

import array_api_compat.cupy
import cupy

from manyfit._backends.base import Backend
from manyfit._tree import Array, Tree


class CupyBackend(Backend):
    def __init__(self, device: Any) -> None:
        super().__init__(array_api_compat.cupy, device)

    def run(
        self, function: Callable[..., Tree], options: Any, ndim: int | None, *trees: Any
    ) -> Tree:
        with self.device:
            return super().run(function, options, ndim, *trees)

    def to_host(self, values: Array) -> Any:
        return cupy.asnumpy(values)

    def immediately(self) -> Any:
        return self.device
