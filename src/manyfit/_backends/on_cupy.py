"""CuPy: generated kernels, and otherwise the eager plan, on the device that holds the data."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import array_api_compat.cupy
import cupy

from manyfit._backends.base import Backend
from manyfit._backends.cupy_jit import launcher
from manyfit._tree import Array, Tree


class CupyBackend(Backend):
    kernels, unrolls = ("on_cuda",), True

    def __init__(self, device: Any) -> None:
        super().__init__(array_api_compat.cupy, device)
        self._stream: Any = contextlib.nullcontext()

    @classmethod
    def on_stream(cls, number: int, stream: Any) -> "CupyBackend":
        """For another library's memory and stream, which `immediately` makes current."""
        backend = cls(cupy.cuda.Device(number))
        backend._stream = cupy.cuda.Stream.from_external(stream)
        return backend

    def run(
        self, function: Callable[..., Tree], options: Any, ndim: int | None, *trees: Any
    ) -> Tree:
        with self.device:
            return super().run(function, options, ndim, *trees)

    def launch(self, source: str, helpers: Any, threads: int, *arguments: Any) -> None:
        """Run the function `kernel` of some Python source, which may call the `helpers`."""
        launcher(source, helpers)(threads, *arguments)

    def to_host(self, values: Array) -> Any:
        return cupy.asnumpy(values)

    @contextlib.contextmanager
    def immediately(self) -> Iterator[None]:
        with self.device, self._stream:
            yield
