"""Nested tuples of arrays, with None for a part that is absent."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

Array: TypeAlias = Any
DType: TypeAlias = Any
Namespace: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Tree = TypeVar("Tree")


def tree_map(function: Callable[..., Array], tree: Tree, *others: Any) -> Tree:
    """Apply `function` to each array of `tree` and its counterparts in `others`."""
    if tree is None:
        return tree
    if not isinstance(tree, tuple):
        return function(tree, *others)
    if others:
        parts = [tree_map(function, *group) for group in zip(tree, *others, strict=True)]
    else:
        parts = [None if part is None else tree_map(function, part) for part in tree]
    return tuple.__new__(type(tree), parts)


def leaves(tree: Any) -> list[Array]:
    """The arrays of `tree`, in order."""
    found = []
    for part in tree if isinstance(tree, tuple) else (tree,):
        if isinstance(part, tuple):
            found += leaves(part)
        elif part is not None:
            found.append(part)
    return found


@functools.lru_cache(maxsize=1024)
def joint_shape(*shapes: Shape) -> Shape:
    """Broadcast shapes of equal length that are known to be compatible."""
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True))


def batch_shape(tree: Any, ndim: int) -> Shape:
    """The broadcast shape of the first `ndim` axes of all arrays."""
    return joint_shape(*[leaf.shape[:ndim] for leaf in leaves(tree)]) if ndim else ()
