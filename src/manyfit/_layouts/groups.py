"""One fit per group of rows. Rows stay where they are, and are summed by their codes."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.base import Reduction
from manyfit._backends.threads import thread_count
from manyfit._data import Data, Index, Model, Number, Origins, Shifted, Sums
from manyfit._kernels import fused, primitive
from manyfit._layouts import columns, products
from manyfit._layouts.products import FEWEST_ROWS, Visitable
from manyfit._layouts.rows import Clusters, Parts, Rows
from manyfit._linalg import doubled
from manyfit._tree import Array, DType, Tree, tree_map

# Each block of groups looks through all the codes, so there are at most this many blocks.
MOST_BLOCKS = 16
# Pairs of columns are multiplied this many at a time, and pairs of float32 on this many rows.
MOST_PAIRS, MOST_ROWS = 256, 2**14


class Grouping(NamedTuple):
    model: Model
    groups: int
    #: Whether all codes are known to lie from 0 to groups - 1.
    tidy: bool


@primitive
def segment_columns(
    backend: Backend, blocks: list[Shifted], ones: bool, keep: Array | None, root: Array | None
) -> Array:
    """The columns that `columns.gram` multiplies, laid out for `segment_reduce`."""
    values = columns.shifted(backend, blocks, ones)
    values = values if keep is None else columns.masked(backend, keep, values)
    return values if root is None else values * root


class GroupRows(Rows):
    """Rows (c, n) of many groups, whose per-fit arrays are (groups, c)."""

    def __init__(
        self, backend: Backend, grouping: Grouping, data: Data, codes: Array, clean: bool = False
    ) -> None:
        xp, self._groups = backend.xp, grouping.groups
        #: Rows outside all groups are summed into one more segment, which is dropped.
        self.codes = self.owners = la.cast(codes, backend.default_int)
        inside = None
        if not grouping.tidy:
            inside = (self.codes >= 0) & (self.codes < self._groups)
            self.codes = xp.where(inside, self.codes, self._groups)
            self.owners = xp.minimum(self.codes, self._groups - 1)
        present = inside[None, :] if clean and inside is not None else None
        super().__init__(backend, grouping.model, data, clean, present)

    def spread(self, values: Array) -> Array:
        if self.backend.compiles:
            # XLA gathers whole rows at the cost of single values.
            return self.backend.take(values, self.owners, 0).mT
        return self.backend.take(values.mT, self.owners, -1)

    def _sums(self, values: Array, reduction: Reduction = "sum") -> Array:
        return self.backend.segment_reduce(values, self.codes, self._groups + 1, reduction)[
            ..., :-1
        ]

    def sum(self, values: Array) -> Array:
        return self._sums(values).mT

    def largest(self, values: Array) -> Array:
        return self._sums(self.masked(values, -math.inf), "max").mT

    @functools.cached_property
    def _sizes(self) -> Array:
        return self._sums(self.backend.xp.ones_like(self.codes)[None, :])[0, :]

    def count(self, mask: Array | None) -> Array:
        return self._sizes if mask is None else self._sums(la.cast(mask, self.codes.dtype))[0, :]

    def dot(self, a: Array, b: Array) -> Array:
        return self._sums(a * b)[0, :]

    def cross(self, a: Number, b: Number) -> Number:
        if isinstance(a, doubled.Doubled):
            return self._doubled_gram(a)
        if a.shape[0] > b.shape[0] > 0 or not a.shape[0]:
            return self.cross(b, a).mT
        xp = self.backend.xp
        return xp.moveaxis(xp.stack([self._sums(a[i, :] * b) for i in range(a.shape[0])]), -1, 0)

    def _doubled_gram(self, z: doubled.Doubled) -> doubled.Doubled:
        """Each product is exact on its own, so no group's size affects another's sums."""
        backend, sums = self.backend, []
        pairs = la.asarray(backend, np.array(np.triu_indices(z.shape[0])), backend.default_int)
        for start in range(0, pairs.shape[1], MOST_PAIRS):
            some = backend.slice(pairs, start, min(MOST_PAIRS, pairs.shape[1] - start), 1)
            a, b = (tree_map(lambda v, at=some[i, :]: backend.take(v, at, 0), z) for i in (0, 1))
            sums.append(doubled.total(a * b, self._sums, lambda v: self.spread(v.mT)))
        return tree_map(lambda *v: la.symmetric(backend.xp.concat(v), z.shape[0]), *sums)

    def gram(self, blocks: list[Shifted]) -> Array:
        backend, counted = self.backend, self.model.intercept and self.keep is None
        z = segment_columns(
            backend, blocks, self.model.intercept and not counted, self.keep, self.root
        )
        sums = [self._sums(terms) for terms in la.pair_products(z)]
        if counted:
            sums = [la.cast(self._sizes, z.dtype)[None, :], self._sums(z), *sums]
        return la.symmetric(backend.xp.concat(sums), z.shape[0] + counted)

    def apply(self, matrix: Number, values: Number) -> Number:
        if not isinstance(values, doubled.Doubled):
            terms = [self.spread(matrix[:, i, :]) * values[i, :] for i in range(values.shape[0])]
            return sum(terms[1:], terms[0]) if terms else 0.0

        def term(i: Any) -> doubled.Doubled:
            factors = tree_map(lambda part: self.backend.slice(part, i, 1, 1)[:, 0, :], matrix)
            column = tree_map(lambda part: self.backend.slice(part, i, 1, 0), values)
            return column * tree_map(self.spread, factors)

        return self.backend.loop(values.shape[0] - 1, lambda i, total: total + term(i + 1), term(0))

    def earlier(self, values: Array, lag: int) -> Array:
        """As for dense rows, if each group's rows lie together."""
        same = super().earlier(self.codes, lag) == self.codes
        return self.backend.xp.where(same, super().earlier(values, lag), 0.0)

    def clusters(self, codes: Array, count: int) -> Clusters:
        """As for dense rows, if the rows are sorted by group and then by cluster."""
        backend, clusters = self.backend, copy.copy(self)
        changes = (codes[1:] != codes[:-1]) | (self.codes[1:] != self.codes[:-1])
        steps = la.pad(la.cast(changes, self.codes.dtype), 1, -1, before=True)
        numbers = backend.xp.cumulative_sum(steps)
        count = int(numbers[-1]) + 1 if backend.on_host else self.n
        # A number that no cluster has goes to the first group, and adds zeros to it.
        owners = backend.segment_reduce(self.codes[None, :], numbers, count, "max")[0, :]
        clusters.codes = backend.xp.maximum(owners, 0)
        add = functools.partial(backend.segment_reduce, codes=numbers, count=count)
        return Clusters(clusters, add, lambda sums: backend.take(sums, numbers, -1))

    def _shifted(self, parts: Parts, origin: Array | None) -> Shifted:
        if parts[1] is None and origin is not None:
            return parts[0] - self.spread(origin), None
        return super()._shifted(parts, origin)


@products.by_maximum
def _members(rows: GroupRows, positions: Array, count: int) -> Array:
    """One of the `positions` of each group's retained rows, or 0."""
    backend, codes = rows.backend, rows.codes
    codes = codes if rows.keep is None else backend.xp.where(rows.keep[0, :], codes, count)
    return backend.scatter(la.full(backend, (count + 1,), 0, codes.dtype), (codes,), positions)[:-1]


def _is_retained(rows: Rows) -> Array:
    return rows.count(rows.keep) > 0


class Groups(Visitable):
    """All groups, or those at a sorted `index` whose repeats get no rows."""

    def __init__(
        self,
        backend: Backend,
        grouping: Grouping,
        data: Data,
        codes: Array,
        index: Index = None,
        clean: bool = False,
    ) -> None:
        self.backend, self.model, self.data = backend, grouping.model, data
        self._grouping, self._codes, self._index, self._clean = grouping, codes, index, clean
        self._count = grouping.groups if index is None else index[0].shape[0]

    def at(self, index: Index) -> "Groups":
        return Groups(self.backend, self._grouping, self.data, self._codes, index, self._clean)

    @property
    def size(self) -> float:
        """The elements that one fit's algebra takes, or fewer if that made too many blocks."""
        budget = self.backend.budget(self.model.dtype) * self.backend.fallback_share
        return min(4 * self.model.k**2, budget * MOST_BLOCKS / self._count)

    def rows(self) -> tuple[GroupRows, Array]:
        """On the host, all rows of the groups at the index, and where they are."""
        slots = self._slots(self._codes)
        (places,) = (slots >= 0).nonzero()
        data = tree_map(lambda array: self.backend.take(array, places, 0), self.data)
        grouping = Grouping(self.model, self._count, True)
        return GroupRows(self.backend, grouping, data, slots[places]), places

    def fallback_size(self, copies: float = 1) -> float:
        # Rows are visited in blocks anyway, and each block of groups looks through all the codes.
        return super().fallback_size()

    def _slots(self, codes: Array) -> Array:
        """For each code, its group's place in the index, or -1."""
        assert self._index is not None
        backend, xp, groups = self.backend, self.backend.xp, self._grouping.groups
        if not self._grouping.tidy:
            codes = xp.where((codes >= 0) & (codes < groups), codes, groups)
        return backend.take(self._table, codes, 0)

    @functools.cached_property
    def _table(self) -> Array:
        assert self._index is not None
        backend, shape = self.backend, (self._grouping.groups + 1,)
        none = la.full(backend, shape, False, backend.xp.bool)
        chosen = backend.scatter(none, self._index, self._index[0] >= 0)
        ranks = backend.xp.cumulative_sum(la.cast(chosen, backend.default_int))
        return backend.xp.where(chosen, ranks - 1, -1)

    def _fold(self, key: Any, function: Callable[..., Tree], model: Model) -> Tree:
        """Merge `function(rows, positions)` over blocks of rows, as for the primitive `key`."""
        backend, n, count = self.backend, self.data.n, self._count
        # Each block costs as much as its sums, so it has more rows than there are groups.
        most = max(FEWEST_ROWS, backend.budget(model.dtype) / (model.k + 1), count)
        if key.__code__ in products.IN_PAIRS or not (self._index is None or backend.on_host):
            most = max(FEWEST_ROWS, most * backend.fallback_share / 4, count)
            most = min(most, MOST_ROWS) if model.dtype == backend.float32 else most

        def of_all(start: Any, size: int) -> Tree:
            data = tree_map(lambda array: backend.slice(array, start, size, -2), self.data)
            grouping = self._grouping._replace(model=model)
            codes = backend.slice(self._codes, start, size, 0)
            rows = GroupRows(backend, grouping, data, codes, self._clean)
            return function(rows, lambda: start + la.arange(backend, size))

        def of_some(places: Array, slots: Array) -> Tree:
            data = tree_map(lambda array: backend.take(array, places, 0), self.data)
            grouping = Grouping(model, count, not backend.compiles)
            return function(GroupRows(backend, grouping, data, slots, self._clean), lambda: places)

        def among(start: int, size: int) -> Tree:
            slots = self._slots(self._codes[start : start + size])
            (places,) = (slots >= 0).nonzero()
            return of_some(start + places, slots[places])

        def selected(number: Any) -> Tree:
            places, real = run(number)
            slots = self._slots(backend.take(self._codes, places, 0))
            return of_some(places, slots if real is None else backend.xp.where(real, slots, -1))

        if self._index is None:
            return products.fold_rows(backend, key, of_all, n, products.block_length(n, most))
        if backend.on_host:
            sparsity = min(self._grouping.groups / count, MOST_BLOCKS / 4)
            return products.fold_rows(backend, key, among, n, int(most * sparsity))
        # Work that does not depend on the index would be hoisted out of a loop that never runs.
        codes = backend.barrier((self._codes, self._index))[0]
        blocks, run = backend.select(self._slots(codes) >= 0, int(most))
        return products.fold_blocks(backend, key, selected, blocks)

    def reduce(self, primitive: Callable[..., Tree], *arguments: Any, dtype: DType = None) -> Tree:
        model = self.model if dtype is None else self.model._replace(dtype=dtype)
        rows = (model, self.data, self._codes, self._grouping.groups, self._index)
        result = fused(f"group_{primitive.__name__}", self.backend, *rows, *arguments)
        if result is not None:
            return result
        if primitive is products.cross_products and model.intercept and arguments[0].x is None:
            arguments = (self._origins(),)
        if products.reduction_of(primitive) == "sum":
            result = self._streamed("over_groups", primitive, model, *arguments)
            if result is not None:
                return result
        return self._fold(primitive, lambda rows, _: primitive(rows, *arguments), model)

    def _streamed(self, kernel: str, primitive: Any, model: Model, *arguments: Any) -> Any:
        if not products.streams(self.backend, model, primitive):
            return None
        codes = self._codes if self._index is None else self._slots(self._codes)
        rows = (products.on_rows, self.data, codes, self._count)
        return fused(kernel, self.backend, *rows, (primitive, model, self._clean, *arguments))

    def _origins(self) -> Origins:
        """Any retained row of each group."""
        assert self.data.y is not None
        backend, model = self.backend, self.model
        members = self._streamed("last_rows", _is_retained, model)
        if members is None:
            members = self._fold(_members, lambda r, at: _members(r, at(), self._count), model)
        x, (y,) = (
            [la.cast(backend.take(operand.values, members, 0), model.dtype) for operand in operands]
            for operands in (self.data.x, [self.data.y])
        )
        return Origins(la.join(x), y[:, 0])

    def map_sums(self, solve: Callable[..., Tree], penalty: None) -> Tree:
        """`solve(sums, None)` over blocks of the groups."""
        backend, dtype, count = self.backend, self.model.dtype, self._count
        size = 2 * (self.model.k + 1) ** 2

        def of_groups(numbers: Array) -> Tree:
            groups = self if numbers.shape == (count,) else self.at((numbers,))
            sums: Sums = groups.reduce(products.cross_products, Origins())
            loads = [] if products.streams(backend, self.model) else [(numbers.shape, size)]
            return backend.map_blocks(solve, (sums, None), loads, dtype)

        if not backend.on_host:
            return of_groups(la.arange(backend, count))
        blocks = min(count * size / backend.budget(dtype), MOST_BLOCKS)
        # A kernel gives each thread groups of its own, where the reference shares out the rows.
        blocks = max(blocks, thread_count()) if backend.reads_in_place else blocks
        loads = [((count,), backend.budget(dtype) * blocks / (count + 1))]
        return backend.map_blocks(of_groups, (la.arange(backend, count),), loads, dtype)
