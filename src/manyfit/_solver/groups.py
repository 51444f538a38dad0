"""One fit per group of rows. Rows stay where they are, and are summed by their codes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from manyfit._backends import Backend
from manyfit._backends.arrays import Index
from manyfit._backends.base import Combine
from manyfit._backends.products import Shifted
from manyfit._solver.data import Data, Model
from manyfit._solver.derivative import basis_moments, solution_tangent
from manyfit._solver.factor import pair_products, symmetric
from manyfit._solver.fast import fast_pass
from manyfit._solver.handover import finish, is_finished
from manyfit._solver.moments import moments_of
from manyfit._solver.piece import Origins, Parts, Piece
from manyfit._solver.rows import SHORTEST_PIECE, piece_length, reduce_windows
from manyfit._solver.solution import Solution
from manyfit._status import INVALID
from manyfit._tree import Array, Tree, tree_map


class Grouping(NamedTuple):
    model: Model
    groups: int
    #: Whether all codes are known to lie from 0 to groups - 1.
    tidy: bool


class GroupPiece(Piece):
    """Rows (c, n) of many groups, whose per-fit arrays are (count, c)."""

    def __init__(
        self, be: Backend, grouping: Grouping, data: Data, codes: Array, clean: bool = False
    ) -> None:
        xp, self._groups = be.xp, grouping.groups
        #: Rows outside all groups are summed into one more segment, which is dropped.
        self.codes = self._sources = be.cast(codes, be.default_int)
        inside = None
        if not grouping.tidy:
            inside = (self.codes >= 0) & (self.codes < self._groups)
            self.codes = xp.where(inside, self.codes, self._groups)
            self._sources = xp.minimum(self.codes, self._groups - 1)
        present = inside[None, :] if clean and inside is not None else None
        super().__init__(be, grouping.model, data, clean, present)

    def spread(self, values: Array) -> Array:
        return self.be.to_rows(values, self._sources)

    def _sums(self, values: Array) -> Array:
        return self.be.segment_sum(values, self.codes, self._groups + 1)[..., :-1]

    def sum(self, values: Array) -> Array:
        return self._sums(values).mT

    @functools.cached_property
    def _sizes(self) -> Array:
        return self.be.segment_count(self.codes, self._groups + 1)[:-1]

    def count(self, mask: Array | None) -> Array:
        if mask is None:
            return self._sizes
        return self._sums(self.be.cast(mask, self.be.default_int))[0, :]

    def extremes(self, values: Array) -> tuple[Array, Array]:
        def largest(values: Array) -> Array:
            retained = self.masked(values, -math.inf)
            return self.be.segment_max(retained, self.codes, self._groups + 1)[..., :-1].mT

        values = self.be.xp.where(self.be.xp.isnan(values), math.inf, values)
        return largest(values), largest(-values)

    def dot(self, a: Array, b: Array) -> Array:
        return self._sums(a * b)[0, :]

    def cross(self, a: Array, b: Array) -> Array:
        xp = self.be.xp
        if a.shape[0] > b.shape[0] > 0 or not a.shape[0]:
            return self.cross(b, a).mT
        return xp.moveaxis(xp.stack([self._sums(a[i, :] * b) for i in range(a.shape[0])]), -1, 0)

    def combine(self, matrix: Array, columns: Array) -> Array:
        terms = [self.spread(matrix[:, i, :]) * columns[i, :] for i in range(columns.shape[0])]
        return sum(terms[1:], terms[0]) if terms else 0.0

    def earlier(self, values: Array, most: int) -> Callable[[Any], Array]:
        """As for dense rows, if each group's rows lie together."""
        values_at, codes_at = super().earlier(values, most), super().earlier(self.codes, most)
        return lambda lag: self.be.xp.where(codes_at(lag) == self.codes, values_at(lag), 0.0)

    def cluster_totals(
        self, values: Array, codes: Array, count: int, combine: Combine = "sum"
    ) -> Array:
        """As for dense rows, if the rows are sorted by group and then by cluster."""
        be = self.be
        changes = (codes[1:] != codes[:-1]) | (self.codes[1:] != self.codes[:-1])
        runs = be.xp.cumulative_sum(be.pad(be.cast(changes, be.default_int), 1, -1, before=True))
        return super().cluster_totals(values, runs, self.n, combine)

    def _shifted(self, parts: Parts, origin: Array | None) -> Shifted:
        if parts[1] is None and origin is not None:
            return parts[0] - self.spread(origin), None
        return super()._shifted(parts, origin)

    def gram(self, blocks: list[Shifted]) -> Array:
        be, ones = self.be, self.model.intercept and self.keep is None
        columns = be.segment_columns(blocks, self.model.intercept and not ones, self._scaling())
        sums = [self._sums(products) for products in pair_products(columns)]
        if ones:
            sums = [be.cast(self._sizes, columns.dtype)[None, :], self._sums(columns), *sums]
        return symmetric(be, be.xp.concat(sums), columns.shape[0] + ones)


class GroupRows:
    """The rows of all groups, or of those at a sorted `index` whose repeats get no rows."""

    def __init__(
        self,
        be: Backend,
        grouping: Grouping,
        data: Data,
        codes: Array,
        index: Index = None,
        clean: bool = False,
    ) -> None:
        self._be, self._grouping, self._data, self._codes = be, grouping, data, codes
        self._clean, self._selection = clean, None
        model, count = grouping[:2]
        self.two_part = data.has_low_parts(be, model.dtype)
        # Each piece costs as much as its sums, so it has more rows than there are groups.
        if index is None:
            most = max(SHORTEST_PIECE, be.budget(model.dtype) / (model.k + 1), count)
            self.length = piece_length(data.n, most)
            return
        # Work that does not depend on the index would be hoisted out of a loop that never runs.
        slots, codes = index[0].shape[0], be.pin((codes, index))[0]
        self.length = int(max(SHORTEST_PIECE, be.repair_budget(model.dtype) / 4 / model.k, slots))
        chosen = be.scatter(be.full((count,), False, be.xp.bool), index, index[0] >= 0)
        self._slots = be.xp.cumulative_sum(be.cast(chosen, be.default_int)) - 1
        self._grouping = Grouping(model, slots, False)
        if grouping.tidy:
            rows = be.take(chosen, codes, 0)
        else:
            inside = (codes >= 0) & (codes < count)
            rows = inside & be.take(chosen, be.xp.where(inside, codes, 0), 0)
        self._selection = be.select(rows, self.length)

    def _window(self, start: Any, size: int) -> GroupPiece:
        be = self._be
        data = tree_map(lambda array: be.window(array, start, size, -2), self._data)
        codes = be.window(self._codes, start, size, -1)
        return GroupPiece(be, self._grouping, data, codes, self._clean)

    def _selected(self, places: Array, real: Array | None) -> GroupPiece:
        be = self._be
        codes = be.take(self._slots, be.take(self._codes, places, 0), 0)
        codes = codes if real is None else be.xp.where(real, codes, -1)
        data = tree_map(lambda array: be.take(array, places, 0), self._data)
        return GroupPiece(be, self._grouping, data, codes)

    def reduce(self, function: Callable[[Piece], Tree], combine: Combine = "sum") -> Tree:
        be, n = self._be, self._data.n
        if self._selection is None:
            return reduce_windows(
                be, lambda *cut: function(self._window(*cut)), n, self.length, combine
            )
        count, run = self._selection
        return be.reduce(lambda i: function(self._selected(*run(i))), count, combine)

    def origins(self) -> Origins:
        """One retained row of each group."""
        be, xp, (model, count, _) = self._be, self._be.xp, self._grouping
        if not model.intercept:
            return Origins()

        def members(start: Any, size: int) -> Array:
            piece = self._window(start, size)
            codes = (
                piece.codes
                if piece.keep is None
                else xp.where(piece.keep[0, :], piece.codes, count)
            )
            member = be.segment_member(codes, count + 1)[:-1]
            return xp.where(member < 0, member, member + start)

        rows = xp.maximum(reduce_windows(be, members, self._data.n, self.length, "max"), 0)
        assert self._data.y is not None
        x, y = (
            [be.cast(be.take(op.values, rows, 0), model.dtype) for op in group]
            for group in (self._data.x, [self._data.y])
        )
        return Origins(be.join(x), y[0][:, 0])


def solve_groups(be: Backend, grouping: Grouping, data: Data, codes: Array) -> Solution:
    """`data` has no batch axes. The solution has one, for the groups."""
    return be.local().run_blocked(_solve, grouping, None, data, codes, tangent=_tangent)


def _solve(be: Backend, grouping: Grouping, data: Data, codes: Array) -> Solution:
    xp, (model, count, tidy) = be.xp, grouping
    rows = GroupRows(be, grouping, data, codes)
    origins = rows.origins()
    moments, counts = rows.reduce(lambda piece: (moments_of(piece, origins), piece.counts()))

    solution = be.map_blocks(
        functools.partial(fast_pass, be, model),
        (moments, origins, counts),
        [((count,), 2 * (model.k + 1) ** 2)],
        model.dtype,
    )
    if not tidy:
        status = solution.response.status | be.flag(xp.any(codes >= count), INVALID)
        solution = solution._replace(response=solution.response._replace(status=status))
    if is_finished(be, solution):
        return solution
    # Each run of groups looks through all the codes, so there are few runs.
    size = max(be.repair_budget(model.dtype) / (4 * model.k**2), count / 16, 1)
    return finish(be, model, solution, lambda at: GroupRows(be, grouping, data, codes, at), size)


def _tangent(
    be: Backend,
    grouping: Grouping,
    solution: Solution,
    arguments: tuple[Data, Array],
    changes: tuple[Data, None],
) -> Solution:
    piece = GroupPiece(be, grouping, *arguments, clean=True)
    return solution_tangent(be, solution, basis_moments(piece, arguments[0], changes[0], solution))
