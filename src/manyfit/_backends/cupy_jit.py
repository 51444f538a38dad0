"""CuPy: from a kernel's Python source to a function that launches it."""

import functools
import hashlib
import linecache
import math
import warnings
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from cupyx import jit

from manyfit._backends.unrolled import UFUNCS

BLOCK = 128


def compiled(function: Any, device: bool = True) -> Any:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return jit.rawkernel(mode="numpy", device=device)(function)


def this_thread() -> Any:
    return np.int64(jit.blockIdx.x) * BLOCK + np.int64(jit.threadIdx.x)


def where(condition: bool, yes: float, no: float) -> float:
    return yes if condition else no


@functools.lru_cache(maxsize=1024)
def launcher(source: str, helpers: tuple[Callable[..., Any], ...]) -> Callable[..., None]:
    """A function of the number of threads and the arguments, which uses the current stream."""
    names = {helper.__name__: compiled(helper) for helper in (this_thread, where, *helpers)}
    names |= {name: getattr(cupy, name) for name in UFUNCS}
    names |= {"jit": jit, "np": np, "nan": math.nan, "inf": math.inf}
    # cupyx.jit reads a function's source as a traceback would.
    path = f"<manyfit kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), names)
    kernel = compiled(names["kernel"], device=False)
    return lambda threads, *arguments: kernel((-(-threads // BLOCK),), (BLOCK,), arguments)
