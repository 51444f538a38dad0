"""The eager back end: every way of running a kernel, in the array API standard alone.

Its plan is the GPU's: large blocks, and few array calls. Subclasses replace an operation only
where their library has a faster way to the same values.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from manyfit._backends.blocks import Load, assembled_shape, block_shape
from manyfit._tree import Array, DType, Shape, Tree, batch_shape, joint_shape, leaves, tree_map

Item = TypeVar("Item")
Combine: TypeAlias = Literal["sum", "max"]
# One integer array per batch axis, which together name some fits. None names all of them.
Index: TypeAlias = tuple[Array, ...] | None
# Columns (..., c, n), and what to subtract from each (..., c).
Shifted: TypeAlias = tuple[Array, Array | None]

# A library's product may add its terms one by one, which float32 cannot afford for long.
LONGEST_SUM = 4096


class Backend:
    """Runs kernels, which are functions `kernel(backend, options, *trees of arrays)`."""

    #: The size of one block's main working arrays. Temporaries come to a few times this.
    block_bytes: float = 2**28
    #: How many blocks of rows the k x k algebra takes at once, to make fewer calls.
    blocks_per_solve = 16
    #: Whether `segment_sum` adds float32 values in float64.
    widens_segment_sums = False
    #: Whether a sum along a strided axis adds its terms one by one.
    sums_in_sequence = False
    #: Whether derivatives may be taken, so that every stored value has to be finite.
    differentiable = False
    #: Whether work is left in one block, whatever its size.
    is_unbounded = False

    def __init__(self, xp: Any, device: Any = None) -> None:
        self.xp = xp
        self.device = device

    # Arrays

    @functools.cached_property
    def _defaults(self) -> dict[str, DType]:
        return self.xp.__array_namespace_info__().default_dtypes(device=self.device)

    @property
    def default_float(self) -> DType:
        return self._defaults["real floating"]

    @property
    def float32(self) -> DType:
        return self.xp.float32

    @property
    def default_int(self) -> DType:
        return self._defaults["indexing"]

    def asarray(self, values: Any, dtype: DType = None) -> Array:
        return self.xp.asarray(values, dtype=dtype, device=self.device)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def arange(self, stop: int) -> Array:
        return self.xp.arange(stop, device=self.device)

    def eye(self, size: int, dtype: DType) -> Array:
        return self.xp.eye(size, dtype=dtype, device=self.device)

    def cast(self, values: Array, dtype: DType) -> Array:
        return values if values.dtype == dtype else self.xp.astype(values, dtype)

    def broadcast(self, values: Array, shape: Shape) -> Array:
        """`values` at `shape`, with memory of its own if it had to grow."""
        if values.shape == shape:
            return values
        return self.copy(self.xp.broadcast_to(values, shape))

    def copy(self, values: Array) -> Array:
        return self.xp.asarray(values, copy=True)

    def copy_like(self, values: Array, like: Array) -> Array:
        """`values`, laid out in memory as `like` is if that makes a difference."""
        return values

    def scratch_like(self, values: Array) -> Array:
        """An array to be filled in."""
        return self.xp.empty_like(values)

    def hold(self, values: Array, axis: int) -> Array:
        """An operand whose rows were moved from `axis`, in a form that is cheap to cut up.

        The result has a shape and a type, and can be cut by `map_blocks` and `window`. `gather`
        makes an array of it again.
        """
        return values

    def pin(self, values: Tree) -> Tree:
        """`values`, which a compiler should compute once and keep."""
        return values

    def across_batch(self, matrices: Array) -> Array:
        """Small matrices, laid out for loops that run across the batch."""
        return matrices

    def join(self, parts: Sequence[Array]) -> Array:
        """A new array of per-fit vectors end to end, whose batch axes broadcast."""
        if len(parts) == 1:
            return self.copy(parts[0])
        batch = joint_shape(*(part.shape[:-1] for part in parts))
        whole = [self.xp.broadcast_to(part, (*batch, part.shape[-1])) for part in parts]
        return self.xp.concat(whole, axis=-1)

    def pad(self, values: Array, count: int, axis: int, before: bool = False) -> Array:
        """`values` with `count` zeros after, or before, its entries along `axis`."""
        if not count:
            return values
        shape = list(values.shape)
        shape[axis] = count
        zeros = self.full(tuple(shape), 0, values.dtype)
        return self.xp.concat([zeros, values] if before else [values, zeros], axis=axis)

    def with_first(self, vectors: Array, first: Array) -> Array:
        """`vectors` with a new first entry."""
        return self.join([first[..., None], vectors[..., 1:]])

    def add_after_first(self, vectors: Array, rest: Array) -> Array:
        """`vectors`, which may be overwritten, plus `rest` from their second entry on."""
        later = vectors[..., 1:]
        later += rest
        return vectors

    def mark_unless(self, mask: Array, status: Array, bit: int) -> Array:
        """`status`, with `bit` set where `mask` is false."""
        return self.xp.where(mask, status, status | bit)

    def triangles(self, size: int, ndim: int, dtype: DType) -> tuple[Array, Array]:
        """The identity matrix and the ones above its diagonal, with `ndim` more axes."""
        eye, shape = self.eye(size, dtype), (size, size, *[1] * ndim)
        above = self.xp.triu(self.xp.ones_like(eye), k=1)
        return self.xp.reshape(eye, shape), self.xp.reshape(above, shape)

    def lowest(self, dtype: DType) -> float:
        """Less than any float, or than any position."""
        return -math.inf if self.xp.isdtype(dtype, "real floating") else -1

    def scalar(self, value: Any, like: Array) -> Any:
        """A number computed from a loop's counter, such that it takes the type of `like`."""
        return value

    def sortable(self, values: Array) -> Array:
        """`values` in a type that `argmax` takes."""
        return self.xp.astype(values, self.xp.int8) if values.dtype == self.xp.bool else values

    def is_concrete(self, values: Array) -> bool:
        """Whether the host could read `values` now."""
        return True

    def has_values(self, values: Array) -> bool:
        """Whether `values` and what is computed from them can be shown now."""
        return True

    def immediately(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which operations on concrete arrays give concrete results."""
        return contextlib.nullcontext()

    def to_host(self, values: Array) -> Any:
        """`values` as a NumPy array, for display and tables."""
        return np.from_dlpack(self.xp.asarray(values, device=self.xp.Device("CPU_DEVICE")))

    def export(self, values: Array) -> Array:
        """`values` as users receive it."""
        return values

    # Kernels

    def run(self, kernel: Callable[..., Tree], options: Any, ndim: int | None, *trees: Any) -> Tree:
        """Run a kernel on arrays that start with `ndim` batch axes, as its results do.

        `ndim` is None for a kernel that only rearranges arrays and runs other kernels.
        """
        # Some libraries compute with NumPy, which would warn of the trouble that `status` reports.
        with np.errstate(all="ignore"):
            return kernel(self, options, *trees)

    def run_blocked(
        self,
        kernel: Callable[..., Tree],
        options: Any,
        ndim: int | None,
        *trees: Any,
        tangent: Callable[..., Tree] | None = None,
    ) -> Tree:
        """`run` for a kernel that cuts its work into blocks or branches on values.

        `ndim` is None for a kernel that cannot take more batch axes. Its derivative is
        `tangent(backend, options, result, trees, their tangents)`, or else that of the kernel
        run as one block.
        """
        return self.run(kernel, options, ndim, *trees)

    def map_statistic(
        self, kernel: Callable[..., Tree], trees: Any, ndim: int, size: float
    ) -> Tree:
        """`map_blocks` for a chain of small operations on `size` elements per fit."""
        if not ndim:
            return kernel(*trees)
        return self.map_blocks(kernel, trees, [(batch_shape(trees, ndim), size)], None)

    def budget(self, dtype: DType) -> float:
        """The number of elements in a block."""
        return self.block_bytes / (4 if dtype == self.xp.float32 else 8)

    def repair_budget(self, dtype: DType) -> float:
        """The same for the fits that fail the check, which need more temporaries."""
        return self.budget(dtype) / 2

    def fuses_gram(self, width: int) -> bool:
        """Whether `gram` of so many columns needs no memory beyond its result."""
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

        def run_block(corner: Shape) -> None:
            spans = zip(corner, block, batch, strict=True)
            # The last block overlaps the one before if it would hold a single fit.
            cuts = [slice(min(at, n - min(size, 2)), min(at + size, n)) for at, size, n in spans]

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

        starts = (range(0, whole, size) for whole, size in zip(batch, block, strict=True))
        self._each(run_block, list(itertools.product(*starts)))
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

    def loop(self, count: int, body: Callable[[Any, Tree], Tree], state: Tree) -> Tree:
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

    def collapse(self, counts: Array) -> Array:
        """`counts`, with size 1 on all axes if they are all equal and that is cheap to find."""
        return counts

    def select(self, mask: Array, size: int) -> tuple[Any, Callable[[Any], tuple[Array, Any]]]:
        """The true places of a 1-D mask in runs of `size`: how many runs, and a function for one.

        That gives the places and, where a run is padded with repeats, a mask of the real ones.
        """
        (places,) = self.xp.nonzero(mask)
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

    # Indexing

    def window(self, values: Array, start: Any, size: int, axis: int) -> Array:
        """`size` entries from `start` along a negative `axis`; `start` may be a loop's counter."""
        return values[(..., slice(start, start + size), *[slice(None)] * (-1 - axis))]

    def assign(self, target: Array, start: Any, values: Array, axis: int) -> Array:
        """`target` with `values` written to that window. `target` may be overwritten."""
        cut = slice(start, start + values.shape[axis])
        target[(..., cut, *[slice(None)] * (-1 - axis))] = values
        return target

    def put(self, target: Array, place: Any, values: Array) -> Array:
        """`target` with `values` at one `place` of its first axis. It may be overwritten."""
        target[place, ...] = values
        return target

    def take(self, values: Array, places: Array, axis: int) -> Array:
        return self.xp.take(values, places, axis=axis)

    def index(self, values: Array, key: tuple[Any, ...]) -> Array:
        """`values[key]` on the leading axes."""
        while key and isinstance(key[-1], slice) and key[-1] == slice(None):
            key = key[:-1]
        if not key or not all(hasattr(part, "ndim") for part in key):
            return values[(*key, ...)]
        return self.gather(values, tuple(at % n for at, n in zip(key, values.shape, strict=False)))

    def argsort(self, values: Array) -> Array:
        """An order along the last axis, in which ties may fall either way."""
        return self.xp.argsort(values, axis=-1)

    def unsort(self, values: Array, order: Array) -> Array:
        """Undo `take_along_axis` with a permutation."""
        return self.xp.take_along_axis(values, self.argsort(order), axis=-1)

    def _flat_places(self, shape: Shape, index: tuple[Array, ...]) -> Array:
        places = self.full((1,), 0, self.default_int)
        for size, at in zip(shape, index, strict=False):
            places = places if size == 1 else places * size + at
        return places

    def gather(self, values: Array, index: Index) -> Array:
        """`values` at `index` on its leading axes. What all fits share keeps size 1."""
        if index is None:
            return values
        xp, lead, core = self.xp, values.shape[: len(index)], values.shape[len(index) :]
        places = self._flat_places(lead, index)
        flat = xp.reshape(values, (math.prod(lead), *core))
        return xp.reshape(xp.take(flat, xp.reshape(places, (-1,)), axis=0), (*places.shape, *core))

    def scatter(self, target: Array, index: tuple[Array, ...], values: Array) -> Array:
        """The reverse of `gather`. `target` may be overwritten."""
        xp, lead, core = self.xp, target.shape[: len(index)], target.shape[len(index) :]
        places = self._flat_places(lead, index)
        source, found = self._locate(places, math.prod(lead))
        source = xp.minimum(source, values.shape[0] - 1)
        moved = xp.reshape(xp.take(values, source, axis=0), target.shape)
        return xp.where(xp.reshape(found, (*lead, *[1] * len(core))), moved, target)

    def _locate(self, places: Array, size: int) -> tuple[Array, Array]:
        """For each number below `size`, its last position in `places`, and whether it has one."""
        xp, wanted = self.xp, self.arange(size)
        order = xp.argsort(places, stable=True)
        last = xp.searchsorted(xp.take(places, order), wanted, side="right") - 1
        source = xp.take(order, xp.maximum(last, 0))
        return source, xp.take(places, source) == wanted

    # Sums and products

    def sum(self, values: Array) -> Array:
        """The sum over the last axis."""
        return self.xp.sum(values, axis=-1)

    def all(self, mask: Array) -> Array:
        """Whether `mask` holds all along the last axis."""
        return self.xp.all(mask, axis=-1)

    def count(self, mask: Array) -> Array:
        """The number of true entries along the last axis."""
        return self.xp.sum(self.xp.astype(mask, self.xp.int8), axis=-1, dtype=self.default_int)

    def dot(self, a: Array, b: Array) -> Array:
        """The sum of `a * b` over the last axis."""
        # CuPy has no vecdot, and its stand-in expands both operands.
        return self.sum(a * b)

    def running_sum(self, values: Array, reverse: bool = False) -> Array:
        """Cumulative sums along the last axis, from its end if `reverse`."""
        if reverse:
            return self.xp.flip(self.running_sum(self.xp.flip(values, axis=-1)), axis=-1)
        return self.xp.cumulative_sum(values, axis=-1)

    def minimum_from_end(self, values: Array) -> Array:
        """The least of each entry and all that follow it along the last axis."""
        for step in (2**i for i in range(max(values.shape[-1] - 1, 0).bit_length())):
            ahead = self.xp.minimum(values[..., :-step], values[..., step:])
            values = self.xp.concat([ahead, values[..., -step:]], axis=-1)
        return values

    def diagonal(self, matrix: Array) -> Array:
        return self.xp.linalg.diagonal(matrix)

    def matvec(self, matrix: Array, vector: Array) -> Array:
        if matrix.shape[:-2] == vector.shape[:-1] or vector.shape[-1] == 1:
            return self.dot(matrix, vector[..., None, :])
        return self.matmul(vector[..., None, :], matrix.mT)[..., 0, :]

    def combine(self, matrix: Array, columns: Array) -> Array:
        """The combinations (..., j, n) of columns (..., k, n) that `matrix` (..., k, j) gives."""
        return self.matmul(matrix.mT, columns)

    def norm(self, values: Array) -> Array:
        """The length of vectors along the last axis, whose squares may overflow."""
        largest = self.constant(self.xp.max(self.xp.abs(values), axis=-1))
        scale = self.xp.where(largest > 0, largest, 1.0)
        values = values / scale[..., None]
        return scale * self.sqrt(self.dot(values, values))

    def matmul(self, a: Array, b: Array) -> Array:
        """`a @ b`, as one large product along the batch axes that either operand shares."""
        if a.shape[:-2] == b.shape[:-2]:
            return a @ b
        xp, ndim = self.xp, a.ndim - 2
        left = [i for i in range(ndim) if b.shape[i] == 1 != a.shape[i]]
        right = [i for i in range(ndim) if a.shape[i] == 1 != b.shape[i]]
        both = [i for i in range(ndim) if a.shape[i] == b.shape[i]]
        stack = tuple(a.shape[i] for i in both)
        rows = (*(a.shape[i] for i in left), a.shape[-2])
        columns = (*(b.shape[i] for i in right), b.shape[-1])
        lead = stack if math.prod(stack) != 1 else ()
        order = (*both, *left, *right, ndim, ndim + 1)
        a = xp.reshape(xp.permute_dims(a, order), (*lead, math.prod(rows), a.shape[-1]))
        b = xp.reshape(xp.permute_dims(b.mT, order), (*lead, math.prod(columns), b.shape[-2]))
        product = xp.reshape(a @ b.mT, (*stack, *rows, *columns))
        axes = [*both, *left, ndim, *right, ndim + 1]
        return xp.permute_dims(product, tuple(axes.index(i) for i in range(ndim + 2)))

    def cross(self, a: Array, b: Array) -> Array:
        """Sums over rows of the products of columns (..., i, n) and (..., j, n)."""
        n = a.shape[-1]
        if n <= LONGEST_SUM:
            # The many fits that share the other operand make the product's rows.
            swap = a.shape[:-2] != b.shape[:-2] and b.shape[-2] == 1
            return self.matmul(b, a.mT).mT if swap else self.matmul(a, b.mT)
        xp, tiles = self.xp, n // LONGEST_SUM
        whole = tiles * LONGEST_SUM

        def tiled(values: Array) -> Array:
            cut = xp.reshape(values[..., :whole], (*values.shape[:-1], tiles, LONGEST_SUM))
            return xp.moveaxis(cut, -2, -3)

        total = xp.sum(self.matmul(tiled(a), tiled(b).mT), axis=-3)
        return total if whole == n else total + self.matmul(a[..., whole:], b[..., whole:].mT)

    def stack(self, blocks: Sequence[Shifted], ones: bool) -> Array:
        """Shifted columns side by side as (..., m, n), after a column of ones if `ones`."""
        xp = self.xp
        parts = [values if shift is None else values - shift[..., None] for values, shift in blocks]
        batch, n = joint_shape(*(part.shape[:-2] for part in parts)), parts[0].shape[-1]
        if ones:
            parts.insert(0, self.full((1, n), 1, parts[0].dtype))
        if len(parts) == 1:
            return parts[0]
        return xp.concat([xp.broadcast_to(p, (*batch, p.shape[-2], n)) for p in parts], axis=-2)

    def gram(self, blocks: Sequence[Shifted], ones: bool) -> Array:
        """`cross` of `stack(blocks, ones)` with itself."""
        columns = self.stack(blocks, ones)
        return self.cross(columns, columns)

    def segment_sum(self, values: Array, codes: Array, count: int) -> Array:
        """Sums (..., count) of `values` (..., n) by `codes` (n,), which are below `count`."""
        return self._segments(values, codes, count, self.xp.add, 0)

    def segment_count(self, codes: Array, count: int) -> Array:
        return self.segment_sum(self.xp.ones_like(codes), codes, count)

    def segment_max(self, values: Array, codes: Array, count: int) -> Array:
        """As `segment_sum`, for values without NaN. An empty segment gives `lowest`."""
        return self._segments(values, codes, count, self.xp.maximum, self.lowest(values.dtype))

    def segment_member(self, codes: Array, count: int) -> Array:
        """The position of any one row of each segment, or -1 if it has none."""
        member, found = self._locate(codes, count)
        return self.xp.where(found, member, -1)

    def _segments(
        self, values: Array, codes: Array, count: int, combine: Callable[..., Array], empty: float
    ) -> Array:
        xp, n = self.xp, codes.shape[0]
        order = xp.argsort(codes, stable=True)
        codes, values = xp.take(codes, order), xp.take(values, order, axis=-1)
        for step in (2**i for i in range((n - 1).bit_length())):
            earlier = xp.where(codes[step:] == codes[:-step], values[..., :-step], empty)
            values = xp.concat([values[..., :step], combine(values[..., step:], earlier)], axis=-1)
        last, found = self._locate(codes, count)
        return xp.where(found, xp.take(values, last, axis=-1), empty)

    # Operations that a back end with derivatives has to guard

    def divide(self, a: Array, b: Array) -> Array:
        """`a / b`, with derivative 0 where `b` is 0."""
        return a / b

    def sqrt(self, values: Array) -> Array:
        """The square root, with derivative 0 at 0."""
        return self.xp.sqrt(values)

    def log(self, values: Array) -> Array:
        """The logarithm, with derivative 0 at 0."""
        return self.xp.log(values)

    def constant(self, values: Tree) -> Tree:
        """`values` with derivative 0."""
        return values

    def finite(self, values: Tree) -> Tree:
        """`values`, without the NaN and infinities that would spoil other fits' derivatives."""
        return values

    def only(self, mask: Array, values: Array, filler: float = 0) -> Array:
        """`values`, of which only those under `mask` matter. The rest may become `filler`."""
        return values
