"""A piece of the rows, seen from the fit of all of them.

Each function here gives values for the piece's rows, or sums that add up over the pieces.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Model, Number, Operand
from manyfit._layouts.dense import row_loads
from manyfit._layouts.products import FEWEST_ROWS
from manyfit._layouts.rows import Rows
from manyfit._linalg import doubled
from manyfit._lstsq.pieces import Summing, combined, piece_sums
from manyfit._models import projection, residuals, scores
from manyfit._models.projection import Projection, project, project_exactly
from manyfit._models.sandwich import Covariance, Meat, careful_root, scores_of
from manyfit._models.summed import Fitted
from manyfit._tree import Array, Tree, batch_shape, tree_map


class Piece(NamedTuple):
    data: Data
    #: Codes (..., n, 1) for each way of clustering, and (n, 1) for the groups.
    clusters: tuple[Array, ...] | None = None
    groups: Array | None = None

    @property
    def codes(self) -> Array | None:
        return None if self.groups is None else self.groups[:, 0]

    def cut(self, backend: Backend, start: int, stop: int) -> "Piece":
        return tree_map(lambda array: backend.slice(array, start, stop - start, -2), self)


class Visit(NamedTuple):
    """A piece, of whose rows the first `lead` belong to the piece before."""

    backend: Backend
    summing: Summing
    piece: Piece
    fitted: Fitted
    lead: int = 0

    def rows(self, clean: bool = True) -> Rows:
        return self.summing.rows(self.backend, self.piece.data, self.piece.codes, clean)

    def by_fits(self, function: Callable[["Visit"], Tree]) -> Tree:
        """`function` over blocks of the batch."""
        (backend, summing, piece, fitted, lead), data = self, self.piece.data
        if summing.groups is not None:
            return function(self)
        batch = batch_shape((piece, fitted), data.ndim)
        loads = [
            *row_loads(data, data.n),
            (batch, 2 * (data.n + summing.model.k) * summing.model.k),
        ]
        return backend.map_blocks(
            lambda piece, fitted: function(Visit(backend, summing, piece, fitted, lead)),
            (piece, fitted),
            loads,
            summing.model.dtype,
        )

    def by_rows(self, function: Callable[["Visit"], Tree]) -> Tree:
        """`function`, which gives arrays (..., n), over blocks of the rows."""
        backend, model, n = self.backend, self.summing.model, self.piece.data.n
        length = max(
            int(backend.budget(model.dtype) / 8 / model.k), FEWEST_ROWS, self.summing.groups or 0
        )
        cuts = (self.piece.cut(backend, at, min(at + length, n)) for at in range(0, n, length))
        parts = [function(self._replace(piece=cut)) for cut in cuts]
        return tree_map(lambda *arrays: backend.xp.concat(arrays, axis=-1), *parts)

    def projected(self, leverage: bool = False, others: bool = False) -> Projection:
        """In doubled precision if plain precision loses too much on any fit."""
        backend, xp, rows = self.backend, self.backend.xp, self.rows()
        solution, growth, fix, _ = self.fitted
        found, rss = project(rows, solution, True), solution.response.unexplained
        nobs = la.cast(xp.maximum(solution.counts.nobs, 1), rss.dtype)
        most, noise = projection.limit(backend, rss), growth.terms * growth.loss
        squares = rows.own(found.residuals) * found.residuals
        # Some residuals are tiny by chance. They matter if they hold half of some direction.
        tiny = squares < rows.spread((noise / nobs / most**2)[..., None])
        mass = rows.sum(xp.where(tiny, rows.repeated(found.leverage), 0.0))[..., 0]
        failed = (2 * mass * nobs > la.cast(rows.counts().nobs, rss.dtype)) & (rss > 0)
        if leverage:
            loss = projection.leverage_loss(rows, found, growth)
            imprecise = loss > most
            if others:
                total = rows.spread(rss[..., None])
                found = found._replace(others=total - squares / found.rest)
                loss = loss + rows.spread(xp.sqrt(noise / rss)[..., None])
                imprecise = imprecise | (loss * total > most * found.others)
            failed = failed | (rows.count(imprecise) > 0)
        if not bool(xp.any(failed & solution.response.answered)):
            return found
        return project_exactly(rows, solution, fix, leverage, others)

    def whole(self, values: Tree) -> Tree:
        """Per-row arrays (..., c, n) that no fits share, so that blocks of them can be joined."""
        batch = () if self.summing.groups else self.fitted.solution.response.status.shape
        return tree_map(lambda a: la.broadcast(a, (*batch, *a.shape[-2:])), values)


def total(first: Any, second: Any) -> Any:
    """Of two trees of sums, some of which may be in doubled precision."""
    if isinstance(first, tuple) and not isinstance(first, doubled.Doubled):
        return tuple.__new__(type(first), map(total, first, second))
    return None if first is None else first + second


def residuals_of(visit: Visit) -> Array:
    """(..., n)"""
    backend, xp = visit.backend, visit.backend.xp

    def of_rows(own: Visit) -> Array:
        (solution, growth, fix, _), rows = own.fitted, own.rows(clean=False)
        found = residuals.plain(rows, solution)
        if backend.may_hold(residuals.cancels(backend, solution, growth), wait=True):
            found = residuals.mended(own.rows(), solution, growth, fix, found)
        codes = own.piece.codes
        return found if codes is None else xp.where(codes < 0, float("nan"), found)

    return visit.by_fits(lambda some: some.by_rows(of_rows))


def _gram(backend: Backend, summing: Summing, columns: Array, codes: Array | None) -> Number:
    """Of columns (..., k, n), in doubled precision."""
    model = Model(False, False, columns.dtype, (False,) * columns.shape[-2])
    data = Data((Operand(columns.mT),), Operand(backend.xp.zeros_like(columns[..., :1, :].mT)))
    sums = piece_sums(backend, Summing(model, summing.groups, True), data, codes)
    return sums.about(None, 1.0)[..., :-1, :-1]


def _scores(visit: Visit, covariance: Covariance) -> tuple[Array, Array | None]:
    """(..., k, n), and the rows of leverage 1."""

    def of_rows(own: Visit) -> tuple[Array, Array | None]:
        found = own.projected(covariance.needs_leverage)
        full = found.full if covariance.needs_leverage else None
        return own.whole((scores_of(own.rows(), covariance, found), full))

    return visit.by_rows(of_rows)


def _moving_sums(values: Array, count: int) -> Array:
    """Over each row and the `count` - 1 before it, in steps that double the reach."""

    def earlier(sums: Array, lag: int) -> Array:
        return la.pad(sums, lag, -1, before=True)[..., :-lag]

    sums, reach = values, 1
    for bit in f"{count:b}"[1:]:
        sums, reach = sums + earlier(sums, reach), 2 * reach
        if bit == "1":
            sums, reach = values + earlier(sums, 1), reach + 1
    return sums


def meat_of(visit: Visit, covariance: Covariance, last: bool) -> Meat:
    """For HC and HAC. Bartlett's weights are those of the products of moving sums."""

    def of_fits(own: Visit) -> Meat:
        (values, full), lags = _scores(own, covariance), covariance.size
        if covariance.kind != "HAC":
            count = None if full is None else own.rows().count(full)
            return Meat(_gram(own.backend, own.summing, values, own.piece.codes), None, count)
        sums = _moving_sums(la.pad(values, lags * last, -1), lags + 1)[..., own.lead :]
        squares = la.dot(*[values[..., own.lead :]] * 2)
        return Meat(_gram(own.backend, own.summing, sums / (lags + 1) ** 0.5, None), squares, None)

    return visit.by_fits(of_fits)


class Totals(NamedTuple):
    """For only those clusters that some pieces hold."""

    #: (m,), ascending. In groups, each pair of a group and a cluster has its own.
    keys: Array
    #: (..., 2 k + 1, m): of the scores, of their squares, and of the retained rows.
    sums: Array


def ways_of(covariance: Covariance) -> list[int]:
    """A bound on the codes of each way of clustering, and then of both at once."""
    first, second = covariance.size, covariance.second
    return [first, second, first * second] if second else [first]


def totals_of(visit: Visit, covariance: Covariance) -> tuple[Totals, ...]:
    backend, xp, (_, clusters, groups) = visit.backend, visit.backend.xp, visit.piece
    ways = list(clusters or ())
    ways += [ways[0] * covariance.second + ways[1]] if covariance.second else []
    if groups is not None:
        ways = [
            own + size * xp.maximum(groups, 0)
            for own, size in zip(ways, ways_of(covariance), strict=True)
        ]
    keys, places = zip(*map(xp.unique_inverse, ways), strict=True)

    def of_fits(own: Visit) -> tuple[Array, ...]:
        rows, values = Rows(backend, own.summing.model, own.piece.data), _scores(own, covariance)[0]
        more = la.stack([values * values, la.cast(own.rows().row_weights() > 0, values.dtype)])
        each = (
            rows.clusters(codes[..., 0], len(own_keys))
            for codes, own_keys in zip(own.piece.clusters or (), keys, strict=True)
        )
        return tuple(
            la.stack([doubled.careful_sums(values, add, spread), add(more)])
            for _, add, spread in each
        )

    sums = visit._replace(piece=visit.piece._replace(clusters=places)).by_fits(of_fits)
    return tuple(map(Totals, keys, sums))


def joined_totals(backend: Backend, *both: tuple[Totals, ...]) -> tuple[Totals, ...]:
    def of_way(*two: Totals) -> Totals:
        keys, sums = tree_map(lambda *arrays: backend.xp.concat(arrays, axis=-1), *two)
        keys, places = backend.xp.unique_inverse(keys)
        return Totals(keys, backend.segment_reduce(sums, places, keys.shape[0]))

    return tuple(map(of_way, *both))


def cluster_meat(backend: Backend, summing: Summing, totals: Totals, size: int) -> Meat:
    k, sums = summing.model.k, totals.sums
    codes = None if summing.groups is None else totals.keys // size
    rows = summing.rows(backend, Data((Operand(sums[..., :0, :].mT),), None), codes)
    squares, present = rows.sum(sums[..., k:-1, :] * sums[..., -1:, :]), sums[..., -1:, :] > 0
    return Meat(_gram(backend, summing, sums[..., :k, :], codes), squares, rows.count(present))


def sandwich_of(
    backend: Backend, covariance: Covariance, fitted: Fitted, meat: Meat
) -> scores.Estimate:
    solution, growth, *_ = fitted

    def of_block(meat: Meat) -> tuple[Array, Array]:
        def under(mixing: Array) -> Meat:
            matrix = doubled.rounded(combined(meat.matrix, mixing.mT))
            return meat._replace(matrix=la.cast(matrix, mixing.dtype))

        eye = la.eye(backend, meat.matrix.shape[-1], growth.loss.dtype)
        root, unmixed = careful_root(backend, under, la.broadcast(eye, meat.matrix.shape))
        return root, unmixed.scale(backend)

    loads = [(meat.matrix.shape[:-2], 32 * meat.matrix.shape[-1] ** 2)]
    root, scale = backend.map_blocks(of_block, (meat,), loads, growth.loss.dtype)
    found = scores.Found(root, scale, meat.tally, solution.response.params)
    return scores.finished(backend, covariance, solution, growth, found)


def neighbours_of(visit: Visit) -> tuple[Array, ...]:
    """The sums that the autocorrelation of the residuals is made of."""

    def of_rows(own: Visit) -> tuple[Array, Array]:
        rows = own.rows()
        errors = rows.whitened(own.projected().residuals)
        return own.whole((errors, la.cast(rows.row_weights() > 0, errors.dtype)))

    def of_fits(own: Visit) -> tuple[Array, ...]:
        errors, keep = (values[..., 0, :] for values in own.by_rows(of_rows))
        lagged, pairs = (la.dot(values[..., 1:], values[..., :-1]) for values in (errors, keep))
        errors, keep = errors[..., own.lead :], keep[..., own.lead :]
        return la.sum(keep), la.dot(errors, errors), lagged, pairs

    return visit.by_fits(of_fits)


def left_out_of(visit: Visit) -> tuple[Array, Array]:
    """Ridge's sum of squared leave-one-out errors, and the rows that cannot be left out."""

    def of_rows(own: Visit) -> tuple[Array, Array]:
        found = own.projected(leverage=True)
        return own.whole((own.rows().whitened(found.residuals / found.rest), found.full))

    def of_fits(own: Visit) -> tuple[Array, Array]:
        errors, full = (values[..., 0, :] for values in own.by_rows(of_rows))
        return la.dot(errors, errors), la.count(full)

    return visit.by_fits(of_fits)
