"""The eager back end: every way of running a kernel, in the array API standard alone.

Its plan is the GPU's: large blocks, and few array calls. Subclasses replace an operation only
where their library has a faster way to the same values.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from manyfit._backends.arrays import Index
from manyfit._backends.blocks import Load, assembled_shape, block_shape, cuts_of
from manyfit._backends.products import Products
from manyfit._tree import Array, DType, Shape, Tree, batch_shape, joint_shape, leaves, tree_map

Item = TypeVar("Item")
Combine: TypeAlias = Literal["sum", "max"]


class Backend(Products):
    """Runs kernels, which are functions `kernel(backend, options, *trees of arrays)`."""

    #: The size of one block's main working arrays. Temporaries come to a few times this.
    block_bytes: float = 2**28
    #: How many blocks of rows the k x k algebra takes at once, to make fewer calls.
    blocks_per_solve = 16
    #: Whether work is left in one block, whatever its size.
    is_unbounded = False

    # Some libraries compute with NumPy, which would warn of the trouble that `status` reports.
    @np.errstate(all="ignore")
    def run(self, kernel: Callable[..., Tree], options: Any, ndim: int | None, *trees: Any) -> Tree:
        """Run a kernel on arrays that start with `ndim` batch axes, as its results do.

        `ndim` is None for a kernel that only rearranges arrays and runs other kernels.
        """
        return kernel(self, options, *trees)

    def run_blocked(
        self,
        kernel: Callable[..., Tree],
        options: Any,
        ndim: int | None,
        *trees: Any,
        tangent: Callable[..., Tree] | None = None,
    ) -> Tree:
        """Within `run`, call a kernel that cuts its work into blocks or branches on values.

        `ndim` is None for a kernel that cannot take more batch axes. Its derivative is
        `tangent(backend, options, result, trees, their tangents)`, or else that of the kernel
        run as one block.
        """
        return kernel(self, options, *trees)

    def map_statistic(
        self, kernel: Callable[..., Tree], trees: Any, ndim: int, size: float
    ) -> Tree:
        """`map_blocks` for a chain of small operations on `size` elements per fit."""
        if not ndim:
            return kernel(*trees)
        return self.map_blocks(kernel, trees, [(batch_shape(trees, ndim), size)], None)

    def budget(self, dtype: DType) -> float:
        """The number of elements in a block."""
        return self.block_bytes / (4 if dtype == self.float32 else 8)

    def repair_budget(self, dtype: DType) -> float:
        """The same for the fits that fail the check, which need more temporaries."""
        return self.budget(dtype) / 2

    def fuses_gram(self, width: int, stored: DType, dtype: DType) -> bool:
        """Whether `gram` in `dtype` of so many `stored` columns makes no copy of them all."""
        return False

    def local(self) -> "Backend":
        """This back end, for work that has to move rows between devices anyway."""
        return self

    def map_blocks(
        self,
        kernel: Callable[..., Tree],
        trees: tuple[Any, ...],
        loads: Sequence[Load],
        dtype: DType,
    ) -> Tree:
        """`kernel(*trees)`, computed over blocks of the batch that `loads` span."""
        if not loads or not loads[0][0] or self.is_unbounded:
            return kernel(*trees)
        batch = joint_shape(*(shape for shape, _ in loads))
        block = block_shape(batch, loads, self.budget(dtype))
        if block == batch or 0 in batch:
            return kernel(*trees)
        return self._map_blocks(kernel, trees, batch, block)

    def _map_blocks(
        self, kernel: Callable[..., Tree], trees: tuple[Any, ...], batch: Shape, block: Shape
    ) -> Tree:
        results: dict[None, Tree] = {}

        def run_block(cuts: tuple[slice, ...]) -> None:
            def region(array: Array) -> tuple[Any, ...]:
                sizes = zip(cuts, array.shape, strict=False)
                return (*(cut if size > 1 else slice(None) for cut, size in sizes), ...)

            part = kernel(*tree_map(lambda array: array[region(array)], trees))
            if not results:
                cut = tuple(span.stop - span.start for span in cuts)
                shapes = [assembled_shape(array.shape, cut, batch) for array in leaves(part)]
                whole = iter(self._empty(leaves(part), shapes))
                results.setdefault(None, tree_map(lambda _: next(whole), part))
            for target, values in zip(leaves(results[None]), leaves(part), strict=True):
                target[region(target)] = values

        # Only from two fits on does a result of size 1 show that it is shared.
        self._each(run_block, cuts_of(batch, block, shortest=2))
        return results[None]

    def _empty(self, likes: list[Array], shapes: list[Shape]) -> list[Array]:
        pairs = zip(likes, shapes, strict=True)
        return [self.xp.empty(shape, dtype=like.dtype, device=self.device) for like, shape in pairs]

    def _each(self, function: Callable[[Any], Item], items: Sequence[Any]) -> list[Item]:
        return [function(item) for item in items]

    def merge(self, combine: Combine, first: Tree, second: Tree) -> Tree:
        return tree_map(self.xp.add if combine == "sum" else self.xp.maximum, first, second)

    def reduce(self, part: Callable[[Any], Tree], count: Any, combine: Combine) -> Tree:
        """The sum or maximum of `part(i)` for i below `count`, which is at least 1."""
        return self._pairwise(map(part, range(count)), combine)

    def _pairwise(self, parts: Iterable[Tree], combine: Combine) -> Tree:
        pending: list[Tree] = []
        for seen, part in enumerate(parts, 1):
            for _ in range((seen & -seen).bit_length() - 1):
                part = self.merge(combine, pending.pop(), part)
            pending.append(part)
        return functools.reduce(functools.partial(self.merge, combine), reversed(pending))

    def loop(self, count: Any, body: Callable[[Any, Tree], Tree], state: Tree) -> Tree:
        for step in range(count):
            state = body(step, state)
        return state

    def after(self, step: Any) -> slice:
        """A slice that covers at least the places after a loop's counter."""
        return slice(None)

    def subtract_from(self, target: Array, columns: slice, values: Array) -> Array:
        """`target` less `values` in some of its second axis. It may be overwritten."""
        part = target[:, columns, ...]
        part -= values
        return target

    def iterate(
        self, unfinished: Callable[[Tree], Array], body: Callable[[Tree], Tree], state: Tree
    ) -> Tree:
        """Apply `body` at least once, and then while any entry of `unfinished` is true."""
        state = body(state)
        while not self.is_none(unfinished(state)):
            state = body(state)
        return state

    def is_none(self, mask: Array) -> bool:
        """Whether `mask` is known to be false everywhere. This waits for the device."""
        return not self.xp.any(mask)

    def may_hold(self, mask: Array) -> bool:
        """False only if `mask` is false everywhere, and finding that out is cheap."""
        return True

    def widened(self, mask: Array, condition: Array, more: Callable[[], Array]) -> Array:
        """`mask | more()`, where `more` is costly, and false unless `condition` holds anywhere."""
        return mask | more() if self.may_hold(condition) else mask

    def holds_for_all(self, mask: Array) -> bool:
        """True only if `mask` is true everywhere, and finding that out is cheap."""
        return False

    def is_moderate(self, values: Array, least: float) -> bool:
        """The same for `values` lying from `least` to its reciprocal."""
        return False

    def collapse(self, counts: Array) -> Array:
        """`counts`, or one scalar if they are all equal and that is cheap to find."""
        return counts

    def select(self, mask: Array, size: int) -> tuple[Any, Callable[[Any], tuple[Array, Any]]]:
        """The true places of a 1-D mask in runs of `size`: how many runs, and a function for one.

        That gives the places and, where a run is padded with repeats, a mask of the real ones.
        """
        places = self.true_places(mask)
        total = places.shape[0]
        return -(-total // size), lambda i: (places[i * size : min((i + 1) * size, total)], None)

    def repair(self, mask: Array, redo: Callable[[Index], Tree], result: Tree, size: float) -> Tree:
        """Replace the fits of `result` under `mask` with `redo(index)`, `size` at a time."""
        count, run = self.select(self.xp.reshape(mask, (-1,)), int(size))
        current = [result]

        def redo_run(i: int) -> None:
            index = self.unravel(run(i)[0], mask.shape)
            values = redo(index)
            current[0] = tree_map(lambda a, b: self.scatter(a, index, b), current[0], values)

        self._each(redo_run, range(count))
        return current[0]

    def unravel(self, places: Array, shape: Shape) -> tuple[Array, ...]:
        return tuple(places // math.prod(shape[i + 1 :]) % n for i, n in enumerate(shape))
