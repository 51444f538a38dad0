"""Fits whose rows come in pieces: each piece's sums, their total, and its solution."""

from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Counts, Data, Model, Number, Sums
from manyfit._layouts.dense import Dense
from manyfit._layouts.groups import Grouping, GroupRows, Groups
from manyfit._layouts.merge import Partial, merge
from manyfit._layouts.rows import Rows
from manyfit._linalg import doubled
from manyfit._lstsq.derivative import Tangents, row_changes, solution_tangent
from manyfit._lstsq.solution import Solution, combinations
from manyfit._lstsq.solve import solve_doubled, solve_plain
from manyfit._status import VOID
from manyfit._tree import Array, batch_shape, leaves, tree_map


class Summing(NamedTuple):
    model: Model
    #: The number of groups, if the rows have codes.
    groups: int | None = None
    #: Whether sums that pass the check are taken in doubled precision too.
    exact: bool = False

    def rows(self, backend: Backend, data: Data, codes: Array, clean: bool = True) -> Rows:
        if self.groups is None:
            return Rows(backend, self.model, data, clean)
        return GroupRows(backend, Grouping(self.model, self.groups, False), data, codes, clean)


def piece_sums(backend: Backend, summing: Summing, data: Data, codes: Array = None) -> Partial:
    local, ndim = (backend, data.ndim) if codes is None else (backend.local(), None)
    return local.run_blocked(_sums, summing, ndim, data, codes, tangent=_sums_tangent)


def _sums(backend: Backend, summing: Summing, data: Data, codes: Array) -> Partial:
    """The errors of a piece that passes the check are as small a part of any total."""
    model, groups = summing.model._replace(min_obs=1), summing.groups
    fits: Any = Dense.of(backend, model, data)
    fits = fits if groups is None else Groups(backend, Grouping(model, groups, False), data, codes)

    def checked(sums: Sums, _: None) -> tuple[Partial, Array]:
        status = solve_plain(backend, model, sums, None).response.status
        return Partial.of(sums), (status & VOID == 0) & (summing.exact | (status != 0))

    plain, failed = fits.map_sums(checked, None)
    sums: Partial = backend.apply_where(
        failed, lambda at: Partial.of(fits.doubled_sums(at)), plain, fits.fallback_size()
    )
    if groups is None:
        return sums
    nobs, logs, invalid, _ = sums.counts
    beyond = la.cast(backend.xp.any(codes >= groups), nobs.dtype)
    return sums._replace(
        counts=Counts(nobs, logs, beyond + (0 * nobs if invalid is None else invalid))
    )


def _sums_tangent(
    backend: Backend, summing: Summing, sums: Partial, trees: Any, tangents: Any
) -> Any:
    rows, first = summing.rows(backend, *trees), int(summing.model.intercept)
    change, dtype = row_changes(rows, trees[0], tangents[0]), summing.model.dtype
    if not leaves(change):
        return None
    origins, scale = tree_map(lambda a: la.cast(a, dtype), (sums.sums().origins, sums.scale))
    z = rows.xy(origins)
    x = 0 * z[..., first:-1, :] if change.x is None else change.x
    y = 0 * z[..., -1:, :] if change.y is None else change.y
    half = rows.weighted(la.pad(la.stack([x, y]), first, -2, before=True))
    half = half if change.weights is None else half + z * change.weights / 2
    # A column of zeros has a scale whose reciprocal would overflow.
    factor = rows.spread(
        1 / backend.xp.maximum(scale, la.precision(backend.xp, dtype).smallest ** 0.5)
    )
    half = rows.cross(z * factor, half * factor)
    gram = la.cast(half + half.mT, sums.scale.dtype)
    logs = None if change.log_weights is None else rows.sum(change.log_weights)[..., 0]
    paired = isinstance(sums.gram, doubled.Doubled)
    return Partial(None, None, doubled.Doubled(gram, None) if paired else gram, Counts(None, logs))


def _in_blocks(backend: Backend, function: Any, sums: Partial, *trees: Any) -> Any:
    batch = batch_shape((sums, trees), sums.counts.nobs.ndim)
    loads = [(batch, 12 * sums.scale.shape[-1] ** 2)]
    return backend.map_blocks(function, (sums, *trees), loads, sums.scale.dtype)


def added(backend: Backend, first: Partial, second: Partial) -> Partial:
    return _in_blocks(backend, lambda *both: merge(backend, *both), first, second)


def solve_sums(backend: Backend, model: Model, sums: Partial, penalty: Array = None) -> Solution:
    ndim = sums.counts.nobs.ndim
    return backend.run_blocked(_solve, model, ndim, sums, penalty, tangent=_solution_tangent)


def _solve(backend: Backend, model: Model, sums: Partial, penalty: Array | None) -> Solution:
    def of_block(sums: Partial, penalty: Array | None) -> Solution:
        batch = batch_shape((sums, penalty), sums.counts.nobs.ndim)
        sums = tree_map(lambda a: la.broadcast(a, (*batch, *a.shape[len(batch) :])), sums)
        return solve_doubled(backend, model, sums.sums(), penalty)

    return _in_blocks(backend, of_block, sums, penalty)


def _solution_tangent(
    backend: Backend, model: Model, solution: Solution, trees: Any, tangents: Any
) -> Any:
    change, parts = tangents[0], leaves(tangents[0].gram)
    moved = Tangents(None, None, None, None)
    if parts:
        rows = combinations(solution, solution.response.unit)
        rows = la.cast(rows, parts[0].dtype) * backend.stop_gradient(trees[0].scale)[..., None, :]
        gram = la.cast(la.matmul(la.matmul(rows, sum(parts)), rows.mT), model.dtype)
        moved = Tangents.of(gram, change.counts.log_weights)
    return solution_tangent(backend, solution, moved, tangents[1])


def combined(gram: Number, rows: Array) -> Number:
    """The sums of products of combinations (..., j, m) of the columns, in doubled precision."""
    # A product of pairs is accurate relative to its largest terms, so those are balanced.
    size = doubled.power_of_two(la.sqrt(abs(la.diagonal(doubled.rounded(gram)))))
    gram = doubled.scaled(doubled.scaled(gram, 1 / size[..., None]), 1 / size[..., None, :])
    rows = la.cast(rows, size.dtype) * size[..., None, :]
    rows = doubled.widened(rows) if isinstance(gram, doubled.Doubled) else rows
    return doubled.cross(doubled.cross(rows, gram), rows)
