"""The ways to run array code, as an eager library with NumPy's indexing does it.

This is the GPU's plan: large blocks, and few array calls. Each library's class derives from this
one directly, and replaces a method only where it has to or has a faster way to the same values.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from manyfit._backends.blocks import Load, assembled_shape, block_shape, cuts_of, shared_key
from manyfit._data import Index
from manyfit._tree import Array, DType, Namespace, Shape, Tree, joint_shape, leaves, tree_map

Item = TypeVar("Item")
Reduction: TypeAlias = Literal["sum", "max"]
_SIGN = np.uint64(1 << 63)


class Backend:
    """Runs functions of the form `function(backend, options, *trees of arrays)`."""

    #: The modules of `_kernels` that stand in for the primitives, the preferred one first.
    kernels: tuple[str, ...] = ()
    #: Whether derivatives may be taken, so that every stored value has to be finite.
    differentiable = False
    #: Whether its arrays are NumPy's, which need no moving and cost no wait to read.
    on_host = False
    #: Whether functions are traced and compiled, which fuses their elementwise work.
    compiles = False
    #: Whether array code for one fit, or for one row, is unrolled into kernels.
    unrolls = False
    #: Whether other devices work on other fits, and may each keep a copy of a shared design.
    is_shard = False
    #: False while a derivative is traced, which cannot go through loops over blocks.
    blocked = True
    #: The size of one block's main working arrays. Temporaries come to a few times this.
    block_bytes: float = 2**28
    #: The share of that which a block of fits that failed the check may take.
    fallback_share = 0.5

    float32: DType = np.dtype(np.float32)
    #: float64, or float32 where there is none.
    default_float: DType = np.dtype(np.float64)
    default_int: DType = np.dtype(np.intp)

    def __init__(self, xp: Namespace, device: Any = None) -> None:
        self.xp, self.device = xp, device

    @property
    def reads_in_place(self) -> bool:
        """Whether its kernels read rows as they are stored, on one thread for each call."""
        return "on_numba" in self.kernels

    @property
    def float_for_integers(self) -> DType:
        """The working precision if no argument holds floats."""
        return self.default_float

    def budget(self, dtype: DType) -> float:
        """The number of elements in a block."""
        return self.block_bytes / (4 if dtype == self.float32 else 8)

    # Calling

    # Some libraries compute with NumPy, which would warn of the trouble that `status` reports.
    @np.errstate(all="ignore")
    def run(
        self, function: Callable[..., Tree], options: Any, ndim: int | None, *trees: Any
    ) -> Tree:
        """Call a function, compiled if possible, on arrays that start with `ndim` batch axes.

        `ndim` is None for a function that only rearranges arrays and runs others.
        """
        return function(self, options, *trees)

    def run_blocked(
        self,
        function: Callable[..., Tree],
        options: Any,
        ndim: int | None,
        *trees: Any,
        tangent: Callable[..., Tree] | None = None,
    ) -> Tree:
        """Within `run`, call a function that cuts its work into blocks or branches on values.

        `ndim` is None for one that cannot take more batch axes. Its derivative is
        `tangent(backend, options, result, trees, their tangents)`, or else that of the function
        run as one block.
        """
        return function(self, options, *trees)

    def local(self) -> "Backend":
        """This back end, for work that has to move rows between devices anyway."""
        return self

    # Looping

    def map_blocks(
        self, function: Callable[..., Tree], trees: Any, loads: Sequence[Load], dtype: DType
    ) -> Tree:
        """`function(*trees)`, computed over blocks of the batch that `loads` span."""
        if not loads or not loads[0][0] or self.block_bytes == math.inf:
            return function(*trees)
        batch = joint_shape(*(shape for shape, _ in loads))
        block = block_shape(batch, loads, self.budget(dtype))
        if block == batch or 0 in batch:
            return function(*trees)
        return self._map_blocks(function, trees, batch, block)

    def _map_blocks(
        self, function: Callable[..., Tree], trees: Any, batch: Shape, block: Shape
    ) -> Tree:
        results: dict[None, Tree] = {}

        def run_block(cuts: tuple[slice, ...]) -> None:
            def region(array: Array) -> tuple[Any, ...]:
                sizes = zip(cuts, array.shape, strict=False)
                return (*(cut if size > 1 else slice(None) for cut, size in sizes), ...)

            part = function(*tree_map(lambda array: array[region(array)], trees))
            if not results:
                cut = tuple(span.stop - span.start for span in cuts)
                shapes = [assembled_shape(array.shape, cut, batch) for array in leaves(part)]
                whole = iter(self._empty(leaves(part), shapes))
                results.setdefault(None, tree_map(lambda _: next(whole), part))
            for target, values in zip(leaves(results[None]), leaves(part), strict=True):
                target[region(target)] = values

        # Only from two fits on does a result of size 1 show that it is shared.
        self.each(run_block, cuts_of(batch, block, shortest=2))
        return results[None]

    def _empty(self, likes: list[Array], shapes: list[Shape]) -> list[Array]:
        pairs = zip(likes, shapes, strict=True)
        return [self.xp.empty(shape, dtype=like.dtype, device=self.device) for like, shape in pairs]

    def each(self, function: Callable[[Any], Item], items: Sequence[Any]) -> list[Item]:
        """`function` of each item, in any order."""
        return [function(item) for item in items]

    def fold(
        self,
        part: Callable[[Any], Tree],
        count: Any,
        merge: Callable[[Tree, Tree], Tree],
        reduction: Reduction = "sum",
    ) -> Tree:
        """Merge `part(i)` for i below `count`, which is at least 1.

        Parts merge in pairs, so that rounding errors do not grow with their number.
        """

        def between(start: int, stop: int) -> Tree:
            middle = (start + stop) // 2
            if middle == start:
                return part(start)
            return merge(between(start, middle), between(middle, stop))

        return between(0, count)

    def loop(self, count: Any, body: Callable[[Any, Tree], Tree], state: Tree) -> Tree:
        return functools.reduce(lambda state, step: body(step, state), range(count), state)

    def iterate(self, most: int, step: Callable[[Tree], tuple[Tree, Array]], state: Tree) -> Tree:
        """Repeat `step`, which gives the next state and whether to go on, at most `most` times."""
        for _ in range(most):
            state, going = step(state)
            if not self.may_hold(going, wait=True):
                break
        return state

    def solve_linear(
        self, product: Callable[[Array], Array], solve: Callable[[Array], Array], values: Array
    ) -> Array:
        """`solve(values)`, which undoes a symmetric `product`, and has that derivative."""
        return solve(values)

    def scan(self, body: Callable[[Any, Any], Any], state: Any, steps: Any) -> Any:
        """What `body(state, step)` gives beside the next state, along the first axis of `steps`."""
        outputs = []
        for i in range(leaves(steps)[0].shape[0]):
            state, output = body(state, tree_map(lambda array, i=i: array[i, ...], steps))
            outputs.append(output)
        return tree_map(lambda *arrays: self.xp.stack(arrays), *outputs)

    # Branching

    def may_hold(self, mask: Array, wait: bool = False) -> bool:
        """False only if `mask` is false everywhere. A device is asked only with `wait`."""
        return not wait or bool(self.xp.any(mask))

    def select(self, mask: Array, size: int) -> tuple[Any, Callable[[Any], tuple[Array, Any]]]:
        """The true places of a 1-D mask in runs of `size`: how many runs, and a function for one.

        That gives the places and, where a run is padded with repeats, a mask of the real ones.
        """
        places = self.true_places(mask)
        total = places.shape[0]
        return -(-total // size), lambda i: (places[i * size : min((i + 1) * size, total)], None)

    def true_places(self, mask: Array) -> Array:
        return mask.nonzero()[0]

    def apply_where(
        self, mask: Array, function: Callable[[Index], Tree], result: Tree, size: float
    ) -> Tree:
        """`result`, with `function(index)` for the fits under `mask`, `size` at a time.

        `result` is used up.
        """
        if not mask.ndim:
            return function(None) if self.may_hold(mask, wait=True) else result
        count, run = self.select(self.xp.reshape(mask, (-1,)), max(int(size), 1))
        current = [result]

        def apply(i: int) -> None:
            index = unravel(run(i)[0], mask.shape)
            values = function(index)
            current[0] = tree_map(lambda a, b: self.scatter(a, index, b), current[0], values)

        self.each(apply, range(count))
        return current[0]

    def chosen(self, mask: Array, new: Tree, old: Tree) -> Tree:
        """`apply_where` without an index: `new` under `mask`, and for what those fits share."""

        def choose(new: Array, old: Array) -> Array:
            shared = tuple(axis for axis in range(mask.ndim) if old.shape[axis] == 1)
            where = self.xp.any(mask, axis=shared, keepdims=True)
            return self.xp.where(where[(..., *[None] * (old.ndim - mask.ndim))], new, old)

        return tree_map(choose, new, old)

    # Instructions to a compiler

    def stop_gradient(self, values: Tree) -> Tree:
        return values

    def is_differentiated(self, *results: Array) -> bool:
        """Within a `tangent`, False if the derivatives of these results will not be used."""
        return True

    def barrier(self, values: Tree) -> Tree:
        """`values`, which a compiler has to compute once and keep."""
        return values

    def as_stored(self, values: Array, axis: int) -> Array:
        """An operand whose rows were moved from `axis`, in a form that is cut up without a copy.

        It has a shape and a type, and `map_blocks` and `slice` take it. `gather` makes an array
        of it again.
        """
        return values

    # Indexing

    def slice(self, values: Array, start: Any, size: int, axis: int) -> Array:
        """`size` entries from `start`, which may be a loop's counter."""
        return values[(*[slice(None)] * (axis % values.ndim), slice(start, start + size), ...)]

    def take(self, values: Array, places: Array, axis: int) -> Array:
        return self.xp.take(values, places, axis=axis)

    def index(self, values: Array, key: tuple[Any, ...]) -> Array:
        """`values[key]` on the leading axes."""
        return values[(*key, ...)]

    def gather(self, values: Array, index: Index) -> Array:
        """`values` at `index` on its leading axes. What all fits share keeps size 1."""
        if index is None:
            return values
        key = shared_key(values.shape, index)
        return values.reshape(1, *values.shape[len(index) :]) if key is None else values[key]

    def scatter(self, target: Array, index: tuple[Array, ...], values: Array) -> Array:
        """The reverse of `gather`. `target` is used up."""
        key = shared_key(target.shape, index)
        target[... if key is None else key] = values[0] if key is None else values
        return target

    # Reducing

    def segment_reduce(
        self, values: Array, codes: Array, count: int, reduction: Reduction = "sum"
    ) -> Array:
        """Sums or maxima (..., count) of `values` (..., n) by `codes` (n,) below `count`.

        An empty segment's maximum is -inf, or -1 for integers.
        """
        xp, series = self.xp, math.prod(values.shape[:-1])
        places = (codes + count * xp.arange(series)[:, None]).ravel()
        # float64 keeps sums that are added one by one accurate, and CuPy's `at` has no int64.
        terms = values.astype(xp.float64, copy=False).ravel()
        result = xp.full(series * count, neutral_of(xp, reduction, values.dtype), dtype=xp.float64)
        if reduction == "sum":
            xp.add.at(result, places, terms)
        else:
            # CuPy's atomic maximum rounds float64 to float32. That of integers is exact.
            keys = _ordered(xp, result.view(xp.uint64))
            xp.maximum.at(keys, places, _ordered(xp, terms.view(xp.uint64)))
            result = xp.where(keys >= _SIGN, keys ^ _SIGN, ~keys).view(xp.float64)
        return result.astype(values.dtype, copy=False).reshape(*values.shape[:-1], count)

    def matmul(self, a: Array, b: Array) -> Array:
        """`a @ b` at the full precision of their type."""
        return a @ b

    def sum(self, values: Array) -> Array:
        """The sum over the last axis."""
        return self.xp.sum(values, axis=-1)

    def vecdot(self, a: Array, b: Array) -> Array:
        # CuPy has no vecdot, and its stand-in expands both operands.
        return self.sum(a * b)

    # Meeting the host

    def to_host(self, values: Array) -> Any:
        """`values` as a NumPy array, for display and tables."""
        return np.asarray(values)

    def is_concrete(self, values: Array) -> bool:
        """Whether the host could read `values` now."""
        return True

    def on_device(self) -> contextlib.AbstractContextManager[Any]:
        """A context for array code outside `run`."""
        return contextlib.nullcontext() if self.compiles else self.immediately()

    def immediately(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which concrete arrays give concrete results, on their own device."""
        return contextlib.nullcontext()


def at(backend: Backend, index: Index, tree: Tree) -> Tree:
    """The fits at `index`, of each array."""
    return tree_map(lambda array: backend.gather(array, index), tree)


def _ordered(xp: Namespace, bits: Array) -> Array:
    """Floats' bits as integers that are in the floats' order."""
    return xp.where(bits >= _SIGN, ~bits, bits | _SIGN)


def unravel(places: Array, shape: Shape) -> tuple[Array, ...]:
    if len(shape) == 1:
        return (places,)
    return tuple(places // math.prod(shape[i + 1 :]) % n for i, n in enumerate(shape))


def neutral_of(xp: Namespace, reduction: Reduction, dtype: DType) -> float:
    if reduction == "sum":
        return 0
    return -math.inf if xp.isdtype(dtype, "real floating") else -1
