"""JAX: how a function meets `jit`, `vmap`, derivatives and meshes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from manyfit._backends import jax_shards as shards
from manyfit._tree import Array, batch_shape, leaves, tree_map

Function = Callable[..., Any]


def varying_axes(array: Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def _trace(
    backend: Any,
    function: Function,
    options: Any,
    ndim: int | None,
    *trees: Any,
    split: bool = False,
) -> Any:
    """Trace a function with the plan that its arguments allow. With `split`, device by device."""
    arrays = list(leaves(trees))
    symbolic = any(not isinstance(size, int) for array in arrays for size in array.shape)
    varying = frozenset().union(*map(varying_axes, arrays))
    known, spec = shards.known_spec(arrays, ndim or 0), None
    if split and ndim and not (symbolic or varying) and (mesh := shards.mesh_of(arrays)):
        # Otherwise fits can only be spread by their rows, whose sums the compiler adds up itself.
        spec = shards.full_spec(mesh, batch_shape(trees, ndim), known)
    backend = dataclasses.replace(
        backend,
        distributed=(backend.distributed and spec is None) or symbolic,
        is_shard=backend.is_shard or spec is not None,
        varying=varying,
    )

    def whole(*trees: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(backend, options, *trees)

    call = whole if spec is None else functools.partial(shards.by_device, whole, mesh, spec)
    if ndim is not None and shards.is_explicit(arrays):
        return shards.with_automatic_axes(call, known, trees)
    return call(*trees)


@functools.lru_cache(maxsize=1024)
def compiled(backend: Any, function: Function, options: Any, ndim: int | None) -> Function:
    return jax.jit(functools.partial(_trace, backend, function, options, ndim))


def _foldable(backend: Any, function: Function, options: Any, ndim: int) -> Function:
    """The function, for which `vmap` adds a batch axis instead of running every branch."""
    folded = custom_vmap(functools.partial(_trace, backend, function, options, ndim, split=True))

    @folded.def_vmap
    def rule(size: int, mapped: Any, *trees: Any) -> Any:
        # An unmapped operand gets an axis of size 1, so it stays shared.
        trees = tree_map(lambda array, has: array if has else array[None], trees, tuple(mapped))
        result = _foldable(backend, function, options, ndim + 1)(*trees)
        has_axis = tree_map(lambda array: array.shape[0] == size, result)
        return tree_map(lambda array, has: array if has else array[0], result, has_axis), has_axis

    return folded


def _mappable(function: Function) -> Function:
    """The function, whose loops and scatters `vmap` could not type over a mesh's explicit axis."""
    mappable = custom_vmap(function)

    @mappable.def_vmap
    def rule(size: int, mapped: Any, *trees: Any) -> Any:
        call = jax.vmap(function, tree_map(lambda has: 0 if has else None, tuple(mapped)))
        own = [
            array for array, has in zip(leaves(trees), leaves(tuple(mapped)), strict=True) if has
        ]
        if shards.is_explicit(own):
            result = shards.with_automatic_axes(call, shards.known_spec(own, 1), trees)
        else:
            result = call(*trees)
        return result, tree_map(lambda _: True, result)

    return mappable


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
            return _mappable(functools.partial(_trace, backend, function, options, 0))(*trees)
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
