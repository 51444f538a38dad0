"""Result classes as JAX pytrees, without importing JAX."""

import sys
import threading
from typing import Any

_waiting: list[Any] = []
_lock = threading.Lock()


def declare(cls: type) -> None:
    """Register `cls`, which has `_flatten` and `_unflatten`, as soon as JAX is seen."""
    _waiting.append(cls)
    register()


def register() -> None:
    """Register the declared classes if JAX has been imported."""
    if _waiting and sys.modules.get("jax") is not None:
        import jax

        with _lock:
            while _waiting:
                cls = _waiting[-1]
                jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)
                _waiting.pop()
