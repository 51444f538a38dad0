"""The factor of a robust covariance, from the rows' scores.

The scores are taken in the orthonormal basis, where the bread is the identity. Their sums of
products are factorised and checked, as a fit's are. Those that fail are made nearly orthogonal
first, so that squaring them costs nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._layouts.rows import Rows
from manyfit._linalg import doubled
from manyfit._linalg.cholesky import inverse_factor
from manyfit._models.projection import Projection
from manyfit._tree import Array

# Each round gains nearly half the digits of the working precision.
ROUNDS = 2


class Covariance(NamedTuple):
    #: "HC0" to "HC3", "HAC" or "cluster".
    kind: str
    #: The number of lags or of clusters.
    size: int = 0

    @property
    def couples_rows(self) -> bool:
        return self.kind in ("HAC", "cluster")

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


def _last_of_clusters(rows: Rows, codes: Array, count: int) -> Array:
    """One retained row of each cluster that has any."""
    assert rows.keep is not None
    numbers = rows.backend.xp.where(rows.keep, la.arange(rows.backend, rows.n), -1)
    return rows.keep & (numbers == rows.cluster_totals(numbers, codes, count, "max"))


def meat_of(
    rows: Rows, covariance: Covariance, found: Projection, codes: Array, mixing: Array = None
) -> Meat:
    """With `mixing` (..., k, k), of those combinations of the scores, and with exact totals."""
    backend, xp, (kind, size) = rows.backend, rows.backend.xp, covariance
    residuals, count = rows.weighted(found.residuals), None
    if covariance.needs_leverage:
        residuals = residuals / (xp.sqrt(found.rest) if kind == "HC2" else found.rest)
        count = rows.count(found.full)
    scores = partners = (found.z if mixing is None else rows.apply(mixing, found.z)) * residuals
    squares = rows.sum(scores * scores) if kind == "HAC" else None

    if kind == "HAC":
        lags = min(size, rows.n - 1)
        earlier = rows.earlier(scores, lags)

        def add_lag(i: Any, total: Array) -> Array:
            weight = la.asarray(backend, 2 - 2 * (i + 1) / (size + 1), total.dtype)
            return total + earlier(i + 1) * weight

        partners = backend.loop(lags, add_lag, scores)
    elif kind == "cluster":

        def add(values: Array) -> Array:
            return rows.cluster_totals(values, codes, size)

        partners = add(scores) if mixing is None else doubled.careful_sums(scores, add)
        squares = rows.sum(scores * scores * add(la.cast(rows.keep, scores.dtype)))
        last = _last_of_clusters(rows, codes, size)
        scores, count = xp.where(last, partners, 0.0), rows.count(last)
    matrix = rows.cross(scores, partners)
    return Meat((matrix + matrix.mT) / 2 if kind == "HAC" else matrix, squares, count)


def _factorised(backend: Backend, matrix: Array, unused: Array, noise: Array) -> tuple[Array, ...]:
    """The inverse factor, which columns are clear of the `noise`, and the factor."""
    xp, k = backend.xp, matrix.shape[-1]
    matrix = xp.where(unused[..., None] & la.eye(backend, k, xp.bool), 1.0, matrix)
    floor = backend.stop_gradient(_rounding(backend, matrix) + noise)
    basis, live = inverse_factor(backend, matrix, floor)
    return basis, live, la.matmul(xp.where((live & ~unused)[..., None], basis.mT, 0.0), matrix)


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
