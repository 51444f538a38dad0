"""JAX: how a function meets `jit`, `vmap`, derivatives and meshes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from manyfit._tree import Array, leaves, tree_map

Function = Callable[..., Any]


def varying_axes(array: Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def _trace(backend: Any, function: Function, options: Any, ndim: int | None, *trees: Any) -> Any:
    """Trace a function with the plan that its arguments allow."""
    arrays = list(leaves(trees))
    symbolic = any(not isinstance(size, int) for array in arrays for size in array.shape)
    backend = dataclasses.replace(
        backend,
        distributed=backend.distributed or symbolic,
        varying=frozenset().union(*map(varying_axes, arrays)),
    )

    def call(*trees: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(backend, options, *trees)

    explicit = [array for array in arrays if any(jax.typeof(array).sharding.spec)]
    if explicit and ndim is not None:
        return _with_automatic_axes(call, explicit, ndim, trees)
    return call(*trees)


def _with_automatic_axes(call: Function, explicit: list[Array], ndim: int, trees: Any) -> Any:
    """Let the compiler place a function's intermediates, and shard its results as the batch is."""
    shardings = [jax.typeof(array).sharding for array in explicit]
    mesh = shardings[0].mesh
    batch = [next((s.spec[axis] for s in shardings if s.spec[axis]), None) for axis in range(ndim)]

    def place(like: Any) -> NamedSharding:
        axes = (None if size == 1 else name for name, size in zip(batch, like.shape, strict=False))
        return NamedSharding(mesh, PartitionSpec(*axes))

    with jax.sharding.use_abstract_mesh(mesh):
        replicated = NamedSharding(mesh, PartitionSpec())
        shapes = jax.eval_shape(jax.sharding.auto_axes(call, out_sharding=replicated), *trees)
        return jax.sharding.auto_axes(call, out_sharding=tree_map(place, shapes))(*trees)


@functools.lru_cache(maxsize=1024)
def compiled(backend: Any, function: Function, options: Any, ndim: int | None) -> Function:
    return jax.jit(functools.partial(_trace, backend, function, options, ndim))


def _foldable(backend: Any, function: Function, options: Any, ndim: int) -> Function:
    """The function, for which `vmap` adds a batch axis instead of running every branch."""
    folded = custom_vmap(functools.partial(_trace, backend, function, options, ndim))

    @folded.def_vmap
    def rule(size: int, mapped: Any, *trees: Any) -> Any:
        # An unmapped operand gets an axis of size 1, so it stays shared.
        trees = tree_map(lambda array, has: array if has else array[None], trees, tuple(mapped))
        result = _foldable(backend, function, options, ndim + 1)(*trees)
        has_axis = tree_map(lambda array: array.shape[0] == size, result)
        return tree_map(lambda array, has: array if has else array[0], result, has_axis), has_axis

    return folded


def _zero_tangent(array: Array) -> Array:
    return SymbolicZero(jax.typeof(array).to_tangent_aval())


@functools.lru_cache(maxsize=1024)
def transformable(
    backend: Any, function: Function, options: Any, ndim: int | None, tangent: Function | None
) -> Function:
    """The compiled function with rules for `vmap` and for derivatives of any order."""
    unblocked = dataclasses.replace(backend, blocked=False)

    @jax.custom_jvp
    def transformed(*trees: Any) -> Any:
        if ndim is None:
            return _trace(backend, function, options, 0, *trees)
        return _foldable(backend, function, options, ndim)(*trees)

    @functools.partial(transformed.defjvp, symbolic_zeros=True)
    def rule(trees: Any, tangents: Any) -> Any:
        tangents = tree_map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents)
        if tangent is None:
            return _jvp(
                functools.partial(_trace, unblocked, function, options, ndim or 0), trees, tangents
            )
        result = transformed(*trees)
        change = _trace(unblocked, tangent, options, ndim or 0, result, trees, tangents)
        return result, _with_zeros(result, change)

    return jax.jit(transformed)


def _with_zeros(result: Any, change: Any) -> Any:
    """`change`, with zeros where it is None."""
    if change is None:
        return tree_map(_zero_tangent, result)
    if not isinstance(result, tuple):
        return jnp.zeros_like(result) + change
    parts = [_with_zeros(*pair) for pair in zip(result, change, strict=True)]
    return getattr(result, "_make", tuple)(parts)


def _jvp(function: Function, trees: Any, tangents: Any) -> Any:
    """`jax.jvp` along those tangents that are not None."""

    def moved(changing: Any) -> Any:
        return function(*tree_map(lambda old, new: old if new is None else new, trees, changing))

    return jax.jvp(moved, (tree_map(lambda _, array: array, tangents, trees),), (tangents,))
