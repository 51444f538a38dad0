"""A batch of fits that have n rows each, which they may share by broadcasting."""

import math
from collections.abc import Callable
from typing import Any

from manyfit._backends import Backend
from manyfit._backends.base import at
from manyfit._backends.blocks import Load, footprint
from manyfit._backends.threads import thread_count
from manyfit._data import Data, Index, Model, Origins, Sums, batch_of, design_batch, has_gaps
from manyfit._kernels import fused
from manyfit._layouts import products
from manyfit._layouts.products import FEWEST_ROWS, WIDEST_PRODUCT_TABLE, Visitable
from manyfit._layouts.rows import Rows
from manyfit._linalg.products import LONGEST_SUM
from manyfit._tree import Array, DType, Shape, Tree, batch_shape, joint_shape, tree_map

# The temporaries of the k x k algebra, in matrices per fit.
SOLVE_SIZE = 3.0
# Those of arithmetic on pairs, in copies of the rows.
PAIR_SIZE = 4
# A GPU looks at this many rows for a retained one to shift by.
PROBES = 12


def row_loads(data: Data, rows: float) -> list[Load]:
    """What `rows` rows of each operand take."""
    return [(op.values.shape[:-2], rows * op.values.shape[-1]) for op in data.operands]


def two_levels(
    backend: Backend, rows: list[Load], algebra: Load, streamed: bool
) -> tuple[list[Load], list[Load]]:
    """Loads for blocks of small algebra, and for blocks of rows within those.

    The algebra takes several blocks of rows at once, to make fewer calls. A compiler would copy a
    block within a block. Rows that are `streamed` through a kernel take no memory.
    """
    if streamed:
        return [(algebra[0], algebra[1] / 4)], []
    if backend.compiles:
        return [*rows, algebra], []
    return [*((shape, size / 8) for shape, size in rows), algebra], rows


def row_block_length(backend: Backend, model: Model, data: Data, batch: Shape) -> int:
    if data.n <= 2 * FEWEST_ROWS or backend.block_bytes == math.inf:
        return data.n
    budget, fits = backend.budget(model.dtype), math.prod(batch)
    # Many fits at a time keep loops long whichever axis is contiguous.
    most = max(FEWEST_ROWS, budget / ((model.k + 1) * min(max(fits, 1), 64)))
    if backend.on_host and (fits > 1 or model.dtype == backend.float32):
        # NumPy adds across a batch term by term, and along a single fit in a few lanes.
        most = min(most, LONGEST_SUM * (0.5 if fits > 1 else 4))
    return products.block_length(data.n, most)


class Dense(Visitable):
    """The fits of a dense batch, or those at `index`. Rows are visited `length` at a time."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        data: Data,
        length: int,
        index: Index = None,
        clean: bool = False,
    ) -> None:
        self.backend, self.model, self.data, self.length = backend, model, data, length
        self._index, self._clean = index, clean

    @classmethod
    def of(cls, backend: Backend, model: Model, data: Data) -> "Dense":
        length = row_block_length(backend, model, data, data.batch if data.ndim else ())
        if model.axis != -1:
            data = tree_map(lambda array: backend.as_stored(array, model.axis), data)
        return cls(backend, model, data, length)

    def with_data(self, data: Data) -> "Dense":
        return Dense(self.backend, self.model, data, self.length)

    def at(self, index: Index) -> "Dense":
        return Dense(self.backend, self.model, self.data, self.length, index, self._clean)

    @property
    def size(self) -> float:
        """The elements that one fit's rows and algebra take."""
        # On the host, rows are copied a few fits at a time, and count only for their time.
        rows = self.length / 16 if self.backend.on_host else self.length
        return (self.model.k + 1) * (rows + 2 * self.model.k)

    def _block(self, start: Any, size: int) -> Data:
        if size == self.data.n:
            return self.data
        return tree_map(lambda array: self.backend.slice(array, start, size, -2), self.data)

    def _rows(self, model: Model, data: Data, index: Index) -> Rows:
        if index is not None or model.axis != -1:
            data = at(self.backend, index, data)
        return Rows(self.backend, model, data, self._clean)

    def rows(self) -> Rows:
        """All rows at once."""
        return self._rows(self.model, self.data, self._index)

    def reduce(self, primitive: Callable[..., Tree], *arguments: Any, dtype: DType = None) -> Tree:
        backend, model = self.backend, self.model
        model = model if dtype is None else model._replace(dtype=dtype)
        if products.streams(backend, model, primitive):
            rows = (products.on_rows, products.reduction_of(primitive), self.data, self._index)
            result = fused("over_rows", backend, *rows, (primitive, model, self._clean, *arguments))
            if result is not None:
                return result

        def part(start: Any, size: int) -> Tree:
            data = self._block(start, size)
            result = fused(primitive.__name__, backend, model, data, self._index, *arguments)
            if result is not None:
                return result

            def of_fits(index: Index, *arguments: Any) -> Tree:
                return primitive(self._rows(model, data, index), *arguments)

            if not (backend.on_host and self._index):
                return of_fits(self._index, *arguments)
            loads = [(self._index[0].shape, (PAIR_SIZE if paired else 2) * size * (model.k + 1))]
            return backend.map_blocks(of_fits, (self._index, *arguments), loads, model.dtype)

        length, paired = self.length, primitive.__code__ in products.IN_PAIRS
        if paired and length < self.data.n:
            length = products.block_length(self.data.n, max(FEWEST_ROWS, length / 8))
        return products.fold_rows(backend, primitive, part, self.data.n, length)

    def map_fits(self, function: Callable[..., Tree], trees: Any, loads: list[Load]) -> Tree:
        """`function(fits, *trees)` over blocks of the fits. `loads` may be of a larger batch."""
        batch = batch_shape((self.data, trees), self.data.ndim)
        loads = [(tuple(map(min, shape, batch)), size) for shape, size in loads]

        def of_block(data: Data, *trees: Any) -> Tree:
            fits = Dense(self.backend, self.model, data, self.length, clean=self._clean)
            return function(fits, *trees)

        return self.backend.map_blocks(of_block, (self.data, *trees), loads, self.model.dtype)

    def origins(self) -> Origins:
        if products.streams(self.backend, self.model):
            # A few rows will do. An odd step keeps them from falling into one season.
            n, chosen = self.data.n, has_gaps(self.model, self.data) or self.data.weights
            rows = slice(None, None, -(-n // PROBES) | 1) if chosen else slice(n // 2, n // 2 + 1)
            few = tree_map(lambda array: array[..., rows, :], self.data)
            trees = (few, products.heaviest_row, self.model, False)
            found = fused("over_fits", self.backend, products.on_rows, 2, trees)
            return products.on_rows(self.backend, *trees) if found is None else found
        middle = self._block((self.data.n - self.length) // 2, self.length)
        return products.heaviest_row(self._rows(self.model, middle, self._index))

    def _loads(self) -> list[Load]:
        """The working arrays of summing the products."""
        model, data, length = self.model, self.data, self.length
        x_batch, designs = batch_of(data.x), design_batch(model, data)
        if products.streams(self.backend, model):
            return []
        if designs != data.batch:
            loads = [*row_loads(data, length), (designs, length * model.k), (data.batch, model.k)]
            # Of all pairs, a block needs many series on both sides for its products to be fast.
            share = 1 if data.y is None or batch_of([data.y]) == data.batch else 0.25
            return [(shape, size * share) for shape, size in loads]
        if x_batch != designs and model.k <= WIDEST_PRODUCT_TABLE:
            return [(x_batch, length * model.k**2), (designs, 2 * length)]
        plain = data.weights is None and not has_gaps(model, data) and len(data.x) == 1
        if fused("fuses_columns", self.backend, model, data):
            return [] if plain else [(designs, length * (2 + model.k / 4))]
        return [(designs, length * model.k)]

    def _in_blocks(self, primitive: Callable[..., Sums], given: Origins) -> Sums:
        def of_block(data: Data, origins: Origins) -> Sums:
            block = self.with_data(data)
            apart = self.length < data.n or products.streams(self.backend, self.model)
            if apart and origins.y is None:
                own = block.origins()
                origins = own if origins.x is None else own._replace(x=origins.x)
            return block.reduce(primitive, origins)

        if not self.data.ndim or self.backend.reads_in_place:
            return of_block(self.data, given)
        return self.backend.map_blocks(
            of_block, (self.data, given), self._loads(), self.model.dtype
        )

    def sums(self, given: Origins = Origins()) -> Sums:
        """The cross-products in plain precision. What fits share is summed once."""
        data = self.data
        if data.ndim and design_batch(self.model, data) != data.batch:
            design = self.with_data(data._replace(y=None))
            sums = design._in_blocks(products.cross_products, Origins(given.x))
            response = self._in_blocks(products.response_products, given._replace(x=sums.origins.x))
            return response._replace(xx=sums.xx, counts=sums.counts)
        shared = data.ndim and given.x is None and batch_of(data.x) != data.batch
        if shared and not products.streams(self.backend, self.model):
            given = given._replace(x=self.with_data(Data(data.x, None)).origins().x)
        return self._in_blocks(products.cross_products, given)

    def map_sums(
        self, solve: Callable[..., Tree], penalty: Array | None, given: Origins = Origins()
    ) -> Tree:
        """`solve(sums, penalty)` over blocks of the fits."""
        backend, model, data = self.backend, self.model, self.data
        if not data.ndim:
            return solve(self.sums(), penalty)
        penalties = () if penalty is None else (penalty.shape,)
        batch, designs = (
            joint_shape(b, *penalties) for b in (data.batch, design_batch(model, data))
        )
        # The algebra takes several blocks of rows at once, to make fewer calls. A compiler would
        # copy a block within a block.
        loads, span, algebra = self._loads(), 1.0 if backend.compiles else 16.0, SOLVE_SIZE
        if backend.reads_in_place:
            # Its kernels copy no rows, so blocks need only be enough for the threads.
            loads, algebra = row_loads(data, min(data.n, 2 * self.length)), algebra / 2
            span = min(
                max(footprint(loads) / thread_count() / backend.budget(model.dtype), 0.125), 8
            )
            span *= 1.25
        elif products.streams(backend, model):
            # Nothing is stored but the sums, and joining blocks would copy every result.
            algebra /= 16
        loads = [(shape, size / span) for shape, size in loads]
        loads += [(designs, algebra * model.k**2), (batch, algebra * (2 * model.k + 1))]
        if designs != batch and batch_of([data.y]) != data.batch:
            loads = [*self._loads(), *((shape, size / 3) for shape, size in loads[-2:])]
        elif designs != batch:
            # Each block factorises its designs, so it takes enough responses to outweigh that.
            loads.append((designs, 8 * data.n * model.k / span))
        if given.x is None and fused("origins_first", backend, model, data):
            given = backend.barrier(self.origins())
        return backend.map_blocks(
            lambda data, penalty, given: solve(self.with_data(data).sums(given), penalty),
            (data, penalty, given),
            loads,
            model.dtype,
        )
