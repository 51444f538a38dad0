"""JAX: a batch that lies on a mesh of devices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from manyfit._tree import Array, Shape, leaves, tree_map

# For each batch axis, the names of the mesh's axes that split it.
Spec = list[tuple[Any, ...]]


def mesh_of(arrays: Sequence[Array]) -> Any:
    """The mesh that traced arrays may be spread over, or None if they are on one device."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return None if mesh is None or mesh.size == 1 or mesh.are_all_axes_manual else mesh


def is_explicit(arrays: Sequence[Array]) -> bool:
    return any(any(jax.typeof(array).sharding.spec) for array in arrays)


def known_spec(arrays: Sequence[Array], ndim: int) -> Spec:
    """Only a mesh's explicit axes show in the arrays' types."""
    specs = [jax.typeof(array).sharding.spec for array in arrays]
    found = [next((spec[axis] for spec in specs if spec[axis]), ()) for axis in range(ndim)]
    return [names if isinstance(names, tuple) else (names,) for names in found]


def full_spec(mesh: Any, batch: Shape, known: Spec) -> Spec | None:
    """The mesh's other axes go to the first batch axis that they divide. None if none is split."""
    spec = list(known)
    for name in mesh.axis_names:
        for axis, size in enumerate(batch):
            shards = math.prod(mesh.shape[other] for other in (*spec[axis], name))
            if not any(name in names for names in spec) and size % shards == 0:
                spec[axis] += (name,)
    return spec if any(spec) else None


def _own(spec: Spec, like: Any) -> PartitionSpec:
    return PartitionSpec(*(names if n > 1 else () for names, n in zip(spec, like.shape)))  # noqa: B905


def by_device(function: Callable[..., Any], mesh: Any, spec: Spec, *trees: Any) -> Any:
    """`function(*trees)`, which each device runs on its own fits."""
    likes = tree_map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), trees)
    specs = jax.tree.map(lambda a: _own(spec, a), (trees, jax.eval_shape(function, *likes)))
    return jax.shard_map(
        function,
        mesh=mesh_of(leaves(trees)) or mesh,
        in_specs=specs[0],
        out_specs=specs[1],
        check_vma=False,
    )(*trees)


def with_automatic_axes(call: Callable[..., Any], spec: Spec, trees: Any) -> Any:
    """Let the compiler place a function's intermediates, and shard its results by `spec`."""
    mesh = next(jax.typeof(a).sharding.mesh for a in leaves(trees) if is_explicit([a]))
    with jax.sharding.use_abstract_mesh(mesh):
        replicated = NamedSharding(mesh, PartitionSpec())
        shapes = jax.eval_shape(jax.sharding.auto_axes(call, out_sharding=replicated), *trees)
        places = tree_map(lambda like: NamedSharding(mesh, _own(spec, like)), shapes)
        return jax.sharding.auto_axes(call, out_sharding=places)(*trees)
