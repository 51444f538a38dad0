"""The factor of a robust covariance, from the rows' scores.

The scores are taken in the orthonormal basis, where the bread is the identity. Their sums of
products are factorised and checked, as a fit's are. Those that fail are made nearly orthogonal
first, so that squaring them costs nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._kernels import fused
from manyfit._layouts.rows import Rows
from manyfit._linalg import doubled
from manyfit._linalg.cholesky import inverse_factor
from manyfit._models.projection import Projection
from manyfit._tree import Array

# Each round gains nearly half the digits of the working precision.
ROUNDS = 2


class Covariance(NamedTuple):
    #: "HC0" to "HC3", "HAC", "AR1" or "cluster".
    kind: str
    #: The number of lags or of clusters.
    size: int = 0
    #: The number of clusters of a second way.
    second: int = 0
    #: Whether all cluster codes are known to be in range.
    tidy: bool = False

    @property
    def couples_rows(self) -> bool:
        return self.kind in ("HAC", "AR1", "cluster")

    @property
    def needs_leverage(self) -> bool:
        return self.kind in ("HC2", "HC3")


class Meat(NamedTuple):
    matrix: Array
    #: (..., k): a bound on its diagonal had the scores not cancelled, if they can.
    squares: Array | None
    #: The number of clusters, or of rows with leverage 1.
    tally: Array | None

    def scale(self, backend: Backend) -> Array:
        """The size of the terms whose rounding is left in the matrix."""
        scale = la.largest(la.diagonal(self.matrix))
        if self.squares is not None:
            scale = backend.xp.maximum(scale, la.largest(self.squares))
        return backend.stop_gradient(scale)


def _bartlett(rows: Rows, scores: Array, lags: int) -> Array:
    """Each row's scores plus twice the weighted earlier ones, in steps that double the reach."""
    # Over the last `reach` rows: the plain sum, and that with weights reach, ..., 2, 1.
    flat, sloped, reach = scores, scores, 1
    for bit in f"{min(lags + 1, rows.n):b}"[1:]:
        sloped = sloped + reach * flat + rows.earlier(sloped, reach)
        flat, reach = flat + rows.earlier(flat, reach), 2 * reach
        if bit == "1":
            flat, reach = scores + rows.earlier(flat, 1), reach + 1
            sloped = sloped + flat
        # A compiler would compute each step again for both of its uses.
        flat, sloped = rows.backend.barrier((flat, sloped))
    sloped = sloped if reach > lags else sloped + float(lags + 1 - reach) * flat
    return sloped * (2 / (lags + 1)) - scores


def scores_of(rows: Rows, covariance: Covariance, found: Projection, mixing: Array = None) -> Array:
    """With `mixing` (..., k, k), those combinations of them."""
    # Copies of a row add their scores within a cluster, and otherwise the squares.
    apart = rows.copies is not None and covariance.kind != "cluster"
    residuals = (rows.whitened if apart else rows.weighted)(found.residuals)
    if covariance.needs_leverage:
        root = covariance.kind == "HC2"
        residuals = residuals / (rows.backend.xp.sqrt(found.rest) if root else found.rest)
    return (found.z if mixing is None else rows.apply(mixing, found.z)) * residuals


def meat_of(
    rows: Rows, covariance: Covariance, found: Projection, codes: Array, mixing: Array = None
) -> Meat:
    """With `mixing`, the clusters' totals are exact."""
    (kind, size, *_), scores = covariance, scores_of(rows, covariance, found, mixing)
    count = rows.count(found.full) if covariance.needs_leverage else None
    if kind == "HAC":
        matrix = rows.cross(scores, _bartlett(rows, scores, size))
        return Meat((matrix + matrix.mT) / 2, rows.sum(scores * scores), None)
    if kind != "cluster":
        return Meat(rows.cross(scores, scores), None, count)
    clusters, add, spread = rows.clusters(codes, size)
    totals = add(scores) if mixing is None else doubled.careful_sums(scores, add, spread)
    sizes = add(la.cast(rows.row_weights() > 0, scores.dtype))
    squares = clusters.sum(add(rows.backend.stop_gradient(scores) ** 2) * sizes)
    return Meat(clusters.cross(totals, totals), squares, clusters.count(sizes > 0))


def _factorised(backend: Backend, matrix: Array, unused: Array, noise: Array) -> tuple[Array, ...]:
    """The inverse factor, which columns are clear of the `noise`, and the factor."""
    xp, k = backend.xp, matrix.shape[-1]
    matrix = xp.where(unused[..., None] & la.eye(backend, k, xp.bool), 1.0, matrix)
    floor = backend.stop_gradient(_rounding(backend, matrix) + noise)
    # A kernel that solves for a response of zeros gives the same, and sooner.
    solved = (
        fused("solve_normal", backend, matrix, 0 * floor, 0 * floor[..., 0], floor)
        if backend.reads_in_place
        else None
    )
    basis, live = inverse_factor(backend, matrix, floor) if solved is None else solved[:2]
    used = (live & ~unused)[..., None]
    rows = xp.where(used, basis.mT, 0.0) if backend.may_hold(~used) else basis.mT
    return basis, live, la.matmul(rows, matrix)


def _rounding(backend: Backend, matrix: Array) -> Array:
    return backend.xp.abs(la.diagonal(matrix)) * (16 * la.precision(backend.xp, matrix.dtype).eps)


def plain_root(backend: Backend, meat: Meat, aliased: Array) -> tuple[Array, Array, Array]:
    """The factor, its rank, and the trace of the inverse of the meat's independent columns."""
    basis, live, root = _factorised(backend, meat.matrix, aliased, 0.0)
    basis, live = backend.stop_gradient(basis).mT, live & ~aliased
    return root, la.count(live), la.sum(backend.xp.where(live, la.dot(basis, basis), 0.0))


def _deflated(
    backend: Backend, matrix: Array, mixing: Array, inverse: Array
) -> tuple[Array, Array]:
    """A mixing that leaves the scores more nearly orthogonal, longest first, and its inverse.

    Elimination takes the largest pivot each time, which keeps the mixing well conditioned.
    """
    xp, k = backend.xp, matrix.shape[-1]
    places, floor = la.arange(backend, k), _rounding(backend, matrix)

    def eliminate(step: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        matrix, mixing, inverse, ranks = state
        merit = xp.where(la.diagonal(matrix) > floor, la.diagonal(matrix), 0.0)
        chosen = places == xp.argmax(xp.where(ranks < k, -1.0, merit), axis=-1, keepdims=True)
        pivot, pick = la.sum(xp.where(chosen, merit, 0.0))[..., None], la.cast(chosen, floor.dtype)
        ranks, row = xp.where(chosen, step, ranks), la.matvec(matrix, pick)
        ratios = xp.where((ranks == k) & (pivot > 0), row / xp.where(pivot > 0, pivot, 1.0), 0.0)
        return (
            matrix - row[..., None] * ratios[..., None, :],
            mixing - la.matvec(mixing, pick)[..., None] * ratios[..., None, :],
            inverse + pick[..., None] * la.matvec(inverse.mT, ratios)[..., None, :],
            ranks,
        )

    unranked = xp.full_like(floor, k, dtype=backend.default_int)
    _, mixing, inverse, ranks = backend.loop(k, eliminate, (matrix, mixing, inverse, unranked))
    order = la.cast(ranks[..., None] == places, floor.dtype)
    return la.matmul(mixing, order), la.matmul(order.mT, inverse)


def careful_root(
    backend: Backend, meat_under: Callable[[Array], Meat], eye: Array
) -> tuple[Array, Meat]:
    """The factor, and the meat as it is without mixing."""
    first = meat = meat_under(eye)
    mixing = inverse = eye
    for _ in range(ROUNDS):
        matrix = la.finite(backend.stop_gradient(meat.matrix))
        mixing, inverse = _deflated(backend, matrix, mixing, inverse)
        meat = meat_under(mixing)
    noise = (4 * la.precision(backend.xp, eye.dtype).eps) ** 2 * first.scale(backend)[..., None]
    root = _factorised(backend, meat.matrix, la.diagonal(meat.matrix) <= noise, noise)[2]
    return la.matmul(root, inverse), first
