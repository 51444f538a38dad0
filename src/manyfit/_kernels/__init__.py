"""Faster stand-ins for primitives. A kernel holds no statistic, threshold or status.

A kernel has the name and the arguments of its primitive, and returns None for a call that it does
not cover. Each module lists its kernels in `__all__`, and is imported on first use.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

from manyfit._backends import NUMPY, Backend, with_kernels

Function = TypeVar("Function", bound=Callable[..., Any])


@functools.cache
def _kernels(modules: tuple[str, ...], name: str) -> list[Callable[..., Any]]:
    loaded = (importlib.import_module(f"{__name__}.{module}") for module in modules)
    return [getattr(module, name) for module in loaded if name in module.__all__]


def fused(name: str, backend: Backend, *arguments: Any) -> Any:
    """The result of the back end's first kernel of that name to cover the call, or None."""
    for kernel in _kernels(backend.kernels, name):
        if (result := kernel(backend, *arguments)) is not None:
            return result
    return None


def primitive(reference: Function) -> Function:
    """`reference(backend, ...)`, for which the back end's kernels stand in."""
    name = reference.__name__

    @functools.wraps(reference)
    def call(backend: Backend, *arguments: Any) -> Any:
        result = fused(name, backend, *arguments)
        return reference(backend, *arguments) if result is None else result

    return cast(Function, call)


def per_fit(function: Function) -> Function:
    """`function(backend, ...)`, which treats each fit on its own and so can be one GPU kernel.

    One of its arrays has batch axes only. Its other arguments are hashable.
    """

    @functools.wraps(function)
    def call(backend: Backend, *trees: Any) -> Any:
        result = fused("over_fits", backend, function, 0, trees) if backend.unrolls else None
        return function(backend, *trees) if result is None else result

    return cast(Function, call)


def for_size(backend: Backend, elements: int) -> Backend:
    """The back end for a call of that size. Earlier calls never matter, so results repeat."""
    return with_kernels(elements) if backend is NUMPY else backend
