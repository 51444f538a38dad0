"""What all results share: a batch shape, indexing, pickling and being a pytree."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend, backend_of, pytrees
from manyfit._inputs.arguments import argument
from manyfit._inputs.arrays import Argument
from manyfit._inputs.labels import same_labels
from manyfit._kernels import per_fit
from manyfit._results.keys import Keys, Loc
from manyfit._tree import Array, Shape, Tree, batch_shape, leaves, tree_map


class Labels(NamedTuple):
    """All that a result knows besides its arrays."""

    names: tuple[str, ...] = ()
    #: The predictors' names in the user's table, for `predict` to match.
    columns: tuple[Any, ...] | None = None
    #: The covariance or, for a test, the distribution.
    method: str = "classic"
    library: str | None = None
    keys: Keys | None = None
    #: Turns a table into a design, for a fit from a formula.
    encoder: Any = None
    #: Where per-row results have their rows, from the end.
    axis: int = -1
    #: Of a t test.
    alternative: str = "two-sided"


def labels_along(given: Argument) -> Any:
    """Those of the last axis. Numbers from 0 are what pandas puts in place of none."""
    labels = given.axes[-1].labels if given.axes else None
    return None if labels is None or same_labels(labels, range(len(labels))) else labels


def check_keys(given: Argument, fit: Labels) -> None:
    """For an argument that has one value for each fit."""
    labels = labels_along(given)
    keys = (
        None
        if fit.keys is None or not fit.keys.labelled or labels is None
        else fit.keys.frame.rows()
    )
    if keys and not same_labels(labels, [key[0] if len(key) == 1 else key for key in keys]):
        raise ValueError(
            f"the index of {given.name} differs from the fit's keys: reindex it by them"
        )


class Result:
    """A batch of immutable results."""

    __slots__ = ("_labels", "_tree")
    _tree: Any
    _labels: Labels
    #: Whether it holds values for each row. A kernel would then be compiled for each length.
    _has_rows = False

    def __init__(self, tree: Any, labels: Labels) -> None:
        pytrees.register()
        object.__setattr__(self, "_tree", tree)
        object.__setattr__(self, "_labels", labels)

    def __init_subclass__(cls) -> None:
        pytrees.declare(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tree, self._labels)

    def _flatten(self) -> tuple[tuple[Any], Labels]:
        # Mere places would have JAX compile anew for each result.
        keys = self._labels.keys
        labels = self._labels if keys is None or keys.labelled else self._labels._replace(keys=None)
        return (self._tree,), labels

    @classmethod
    def _unflatten(cls, labels: Labels, children: tuple[Any]) -> Self:
        return cls(children[0], labels)

    @property
    def _anchor(self) -> Array:
        """An array with one entry per fit."""
        raise NotImplementedError

    @property
    def _backend(self) -> Backend:
        return backend_of(self._anchor)

    @property
    def shape(self) -> Shape:
        """The batch shape."""
        return tuple(self._anchor.shape)

    def _read(self, reading: "Reading", *arguments: Any) -> Any:
        """Compute something from this result and arrays that have the same batch axes."""
        anchor = self._anchor
        backend = backend_of(anchor, *leaves(arguments)) if arguments else backend_of(anchor)
        ndim, function = anchor.ndim, read if self._has_rows else _read_per_fit
        values = backend.run(function, (reading, ndim), ndim, self._tree, *arguments)
        return tree_map(la.export, values)

    def broadcast(self) -> Self:
        """The same results with nothing shared, so that `vmap` can map over any batch axis."""
        return type(self)(self._backend.run(_unshared, self.shape, None, self._tree), self._labels)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"a single {type(self).__name__} has no len()")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        backend, shape = self._backend, self.shape
        if getattr(index, "dtype", None) == "bool" and hasattr(index, "iloc"):
            check_keys(argument("the mask", index), self._labels)
        parts = _normalised(backend, index, shape)
        # Slices are compiled in, and positions are arguments.
        cuts = tuple(
            (p.start, p.stop, p.step) if isinstance(p, slice) else p is not None for p in parts
        )
        places = tuple(p for p, cut in zip(parts, cuts, strict=True) if cut is True)
        tree = backend.run(_indexed, (cuts, shape), None, self._tree, places)
        keys = self._labels.keys or Keys.numbered(shape)
        concrete = all(backend.is_concrete(part) for part in places)
        # A copy, as the caller may go on to change the index.
        parts = [la.copy(part) if hasattr(part, "dtype") else part for part in parts]
        return type(self)(
            tree, self._labels._replace(axis=-1, keys=keys.indexed(parts) if concrete else None)
        )

    @property
    def keys(self) -> Any:
        """Each fit's key, from `by` or a table of responses: a column, or a table of several."""
        keys = self._labels.keys
        if keys is None or not keys.labelled:
            return None
        return (
            keys.frame.get_column(keys.frame.columns[0]) if keys.single else keys.frame
        ).to_native()

    @property
    def loc(self) -> Loc:
        """`loc[key]` picks fits by their `keys`, as it picks rows in pandas."""
        if self._labels.keys is None or not self._labels.keys.labelled:
            raise AttributeError("these results have no keys: index them by position")
        return Loc(self, self._labels.keys)


class Reading(NamedTuple):
    """`function(backend, tree, *arguments, *options)`, which needs `size` elements per fit."""

    function: Callable[..., Any]
    options: tuple[Any, ...] = ()
    size: float = 8


def read(backend: Backend, plan: tuple[Reading, int], *trees: Any) -> Any:
    (function, options, size), ndim = plan
    if not ndim:
        return function(backend, *trees, *options)

    def of_block(*trees: Any) -> Any:
        batch = batch_shape(trees, ndim)
        values = function(backend, *trees, *options)
        return tree_map(lambda array: la.broadcast(array, (*batch, *array.shape[ndim:])), values)

    return la.map_statistic(backend, of_block, trees, ndim, size)


_read_per_fit = per_fit(read)


def with_ndim(tree: Tree, have: int, want: int) -> Tree:
    """Add leading batch axes."""
    return tree if have == want else tree_map(lambda a: a[(*[None] * (want - have), ...)], tree)


def _unshared(backend: Backend, shape: Shape, tree: Tree) -> Tree:
    return tree_map(lambda array: la.broadcast(array, (*shape, *array.shape[len(shape) :])), tree)


def _indexed(
    backend: Backend, plan: tuple[tuple[Any, ...], Shape], tree: Tree, places: Any
) -> Tree:
    (cuts, shape), given = plan, iter(places)
    parts = [next(given) if cut is True else slice(*cut) if cut else None for cut in cuts]

    def on_shared(part: Any) -> Any:
        return slice(None) if isinstance(part, slice) else part * 0

    def pick(array: Array) -> Array:
        sizes = iter(zip(array.shape, shape, strict=False))
        key = [p if p is None or operator.eq(*next(sizes)) else on_shared(p) for p in parts]
        return backend.index(array, tuple(key))

    return tree_map(pick, tree)


def _on_host(backend: Backend, part: Any) -> Any:
    return part if part is None or isinstance(part, int | slice) else backend.to_host(part)


def _normalised(backend: Backend, index: Any, shape: Shape) -> list[Any]:
    """`index` as None, slices, integers and integer arrays, with one of the latter per axis."""
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        if part is None or part is ... or isinstance(part, slice):
            parts.append(part)
        elif isinstance(part, int | np.integer) and not isinstance(part, bool):
            parts.append(int(part))
        elif isinstance(part, str):
            raise TypeError(f"results are indexed by position: for the key {part!r}, use loc")
        else:
            parts.append(la.asarray(backend, part if np.shape(part) != (0,) else np.zeros(0, int)))

    def is_mask(part: Any) -> bool:
        return hasattr(part, "dtype") and part.dtype == backend.xp.bool

    used = sum(
        part.ndim if is_mask(part) else part is not None and part is not ... for part in parts
    )
    if used > len(shape):
        raise IndexError(f"too many indices for a batch of shape {shape}")
    at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    parts[at : at + 1] = [slice(None)] * (len(shape) - used)

    result, axis = [], 0
    for part in parts:
        if is_mask(part):
            if tuple(part.shape) != shape[axis : axis + part.ndim] or not part.ndim:
                raise IndexError(f"a mask of shape {part.shape} does not match the batch {shape}")
            with backend.immediately():
                result += backend.xp.nonzero(part)
            axis += part.ndim
            continue
        # JAX would clamp an index that is out of range, and CuPy would wrap it.
        if part is not None and not isinstance(part, slice) and backend.is_concrete(part):
            places = np.asarray(_on_host(backend, part))
            if places.size and not -shape[axis] <= places.min() <= places.max() < shape[axis]:
                raise IndexError(f"index {part} is out of range for a batch of shape {shape}")
        result.append(part)
        axis += part is not None
    return result
