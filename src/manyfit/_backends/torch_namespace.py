"""array-api-compat's namespace for PyTorch, with the few functions in which it falls short."""

from collections.abc import Callable
from typing import Any

import array_api_compat.torch as compat
import numpy as np
import torch

from manyfit._tree import Array, DType


def __getattr__(name: str) -> Any:
    return globals().setdefault(name, getattr(compat, name))


def asarray(values: Any, dtype: DType = None, device: Any = None, copy: bool = False) -> Array:
    """Gradients pass through, and NumPy's memory, which may be read-only, is never shared."""
    if isinstance(values, torch.Tensor):
        return values.to(device, dtype, copy=copy)
    return torch.as_tensor(np.array(values, order="C"), dtype=dtype).to(device)


def _with_scalars(function: Callable[..., Array], bound: Callable[..., Array]) -> Any:
    return lambda a, b: (function if isinstance(b, torch.Tensor) else bound)(a, b)


maximum = _with_scalars(compat.maximum, torch.clamp_min)
minimum = _with_scalars(compat.minimum, torch.clamp_max)
