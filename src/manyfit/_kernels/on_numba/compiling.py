"""Compiling kernels on first use, and keeping them on disk."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.extending import typeof_impl

from manyfit._kernels.on_numba.lanes import Lanes

# Numba notices a change only in the file of the kernel itself.
_SOURCES = zlib.crc32(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
)


class _Named:
    """A type in a kernel's closure.

    Numba's cache looks a closure up by its pickle, and that of a type differs between processes.
    """

    def __init__(self, kind: Any) -> None:
        self.kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (repr(self.kind).encode(),)


typeof_impl.register(_Named)(lambda named, _: numba.typeof(named.kind))


def planes(kind: Lanes, readonly: bool = False) -> Any:
    return types.Array(kind.scalar, 4, "A", readonly=readonly)


def kernel(make: Callable[..., tuple[Callable[..., None], tuple[Any, ...]]]) -> Callable[..., Any]:
    """From constants to a compiled function, given `make`, which returns it and its types.

    A function of integers alone gets an `address`, by which other kernels can call it.
    """

    def build(constants: tuple[Any, ...]) -> Any:
        function, arguments = make(*constants)
        for cell in function.__closure__ or ():
            if isinstance(cell.cell_contents, types.Type):
                cell.cell_contents = _Named(cell.cell_contents)
        # Variants that shared a name would share a symbol, and an index that processes race for.
        function.__name__ = function.__qualname__ = (
            f"{make.__name__}_{zlib.crc32(repr(constants).encode(), _SOURCES):x}"
        )
        options: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
        if set(arguments) == {types.int64}:
            compile_: Any = functools.partial(numba.cfunc, **options)
        else:
            compile_ = functools.partial(numba.njit, nogil=True, no_cfunc_wrapper=True, **options)
        try:
            return compile_(types.void(*arguments), cache=True)(function)
        except (RuntimeError, OSError):
            # Neither the package's folder nor the user's cache can be written to.
            return compile_(types.void(*arguments))(function)

    built: dict[tuple[Any, ...], Any] = {}

    def compiled(*constants: Any) -> Any:
        if constants not in built:
            # Threads that race both compile, and then both use the one that is kept.
            built.setdefault(constants, build(constants))
        return built[constants]

    return compiled
