"""Small triangular algebra that runs across the batch and cannot raise."""

from collections.abc import Iterator
from typing import Any

from manyfit._backends import Backend
from manyfit._tree import Array

# Wider matrices are worked on in panels, so that most of the work is in matrix products.
WIDEST_PANEL = 20
# Each panel costs a pass over the matrix, so very wide ones have panels within panels.
MOST_PANELS = 8


def factorise(be: Backend, gram: Array, floor: Array | None = None) -> tuple[Array, Array | None]:
    """An upper triangular T with Tᵀ gram T = I, and which columns are live.

    Column j of T is a combination u of columns up to j. With a `floor`, it is live only if its
    pivot exceeds Σ u² floor. Otherwise it is scaled by that sum instead, and later columns do not
    use it. Without a floor, a singular matrix gives garbage, which the caller must detect.
    """
    if floor is None and (basis := be.inverse_root(gram)) is not None:
        return basis, None
    if gram.shape[-1] <= WIDEST_PANEL:
        return _by_columns(be, gram, floor)
    return _by_panels(be, gram, floor)


def _by_columns(be: Backend, gram: Array, floor: Array | None) -> tuple[Array, Array | None]:
    """Gaussian elimination in place: rows of T replace the rows that are finished with."""
    xp, k, ndim = be.xp, gram.shape[-1], gram.ndim - 2
    # The batch goes last, where loops over it are long.
    work = be.copy(xp.permute_dims(gram, (ndim, ndim + 1, *range(ndim))))
    eye, later = be.triangles(k, ndim, gram.dtype)
    if floor is not None:
        floor = xp.moveaxis(floor, -1, 0)

    def pivot_of(j: Any, work: Array) -> tuple[Array, Array]:
        pivot = work[j, j, ...]
        if floor is None:
            return pivot, None
        combination = work[:, j, ...] * later[:, j, ...] + eye[j, ...]
        least = xp.sum(combination * combination * floor, axis=0)
        # The sign records whether the column is live.
        return xp.where(pivot > least, pivot, -least), pivot > least

    def eliminate(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        work, pivots = state
        pivot, live = pivot_of(j, work)
        ratio = work[j, ...] / pivot * later[j, ...]
        if live is not None:
            ratio = xp.where(live, ratio, 0.0)
        pivots = be.put(pivots, j, pivot)
        rest = be.after(j)
        work = be.subtract_from(work, rest, work[:, j, None, ...] * ratio[rest, ...])
        return be.put(work, j, eye[j, ...] - ratio), pivots

    work, pivots = be.loop(k - 1, eliminate, (work, be.scratch_like(work[0, ...])))
    pivots = be.put(pivots, k - 1, pivot_of(k - 1, work)[0])
    work = be.put(work, k - 1, eye[k - 1, ...])
    order = (*range(2, ndim + 2), 0, 1)
    if floor is None:
        work *= 1 / xp.sqrt(pivots)
        return xp.permute_dims(work, order), None
    scale = xp.where(pivots == 0, 1.0, 1 / xp.sqrt(xp.abs(pivots)))
    return xp.permute_dims(work * scale, order), xp.moveaxis(pivots > 0, 0, -1)


def _by_panels(be: Backend, gram: Array, floor: Array | None) -> tuple[Array, Array | None]:
    """The same elimination, with a panel of columns for each pivot."""
    xp, k, batch = be.xp, gram.shape[-1], gram.shape[:-2]
    panels = min(-(-k // WIDEST_PANEL), MOST_PANELS)
    width = -(-k // panels)
    size, dtype = panels * width, gram.dtype
    eye, places = be.eye(size, dtype), be.arange(size)
    work = be.pad(be.pad(gram, size - k, -1), size - k, -2) + xp.where(places >= k, eye, 0.0)
    if floor is not None:
        floor = be.pad(floor, size - k, -1)

    def eliminate(panel: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        work, live = state
        start = panel * width
        done, later = (places < start)[:, None], places >= start + width
        rows = be.window(work, start, width, -2)
        columns = xp.where(
            done | later[:, None],
            be.window(work, start, width, -1),
            be.window(eye, start, width, -1),
        )
        least = None
        if floor is not None:
            least = be.matvec(xp.where(later[:, None], 0.0, columns * columns).mT, floor)
        inner, inner_live = factorise(be, be.window(rows, start, width, -1), least)
        inner = be.copy(inner)
        columns, ratio = be.matmul(columns, inner), xp.where(later, be.matmul(inner.mT, rows), 0.0)
        if inner_live is not None:
            ratio = xp.where(inner_live[..., None], ratio, 0.0)
            live = be.assign(live, start, inner_live, -1)
        work = be.assign(work, start, xp.zeros_like(rows), -2)
        work -= be.matmul(columns, ratio)
        return be.assign(work, start, xp.where(later[:, None], 0.0, columns), -1), live

    work, live = be.loop(panels, eliminate, (work, be.full((*batch, size), True, xp.bool)))
    return work[..., :k, :k], None if floor is None else live[..., :k]


def solve_normal(be: Backend, basis: Array, products: Array) -> tuple[Array, Array]:
    """The solution of the normal equations, in the basis and in the columns."""
    # Its rounding errors cancel between the columns only if all of them see the same ones. A
    # compiler would compute it afresh for each, and round differently.
    coordinates = be.pin(be.matvec(basis.mT, products))
    return coordinates, be.matvec(basis, coordinates)


def invert_triangle(be: Backend, upper: Array) -> Array:
    """The inverse of an upper triangular matrix with no zero on its diagonal."""
    xp, k = be.xp, upper.shape[-1]
    eye, diagonal = be.eye(k, upper.dtype), be.diagonal(upper)

    def substitute(j: Any, inverse: Array) -> Array:
        column = (eye[j, ...] - be.matvec(inverse, upper[..., j])) / diagonal[..., j, None]
        return be.assign(inverse, j, column[..., None], -1)

    return be.loop(k, substitute, xp.zeros_like(upper))


def triangularise(be: Backend, columns: Array) -> Array:
    """The R (..., m, m) of a QR factorisation of columns (..., m, n), by modified Gram-Schmidt."""
    xp, m, columns = be.xp, columns.shape[-2], be.across_batch(columns)
    largest = be.constant(xp.max(xp.abs(columns), axis=-1))
    scale = xp.where(largest > 0, largest, 1.0)
    places = be.arange(m)

    def project(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        work, triangle = state
        column = work[..., j, :]
        norm = be.sqrt(be.dot(column, column))[..., None]
        direction = column / xp.where(norm == 0, 1.0, norm)
        row = xp.zeros_like(scale)
        # Projecting twice leaves of a dependent column no more than its own rounding.
        for _ in range(2):
            part = xp.where(places >= j, be.matvec(work, direction), 0.0)
            work, row = work - part[..., None] * direction[..., None, :], row + part
        return work, be.assign(triangle, j, row[..., None, :], -2)

    start = (
        columns / scale[..., None],
        be.across_batch(be.full((*columns.shape[:-1], m), 0, columns.dtype)),
    )
    return be.loop(m, project, start)[1] * scale[..., None, :]


def pair_products(columns: Array) -> Iterator[Array]:
    """For each of the columns (..., m, n), its products with itself and the later ones."""
    return (columns[..., i : i + 1, :] * columns[..., i:, :] for i in range(columns.shape[-2]))


def symmetric(be: Backend, packed: Array, m: int) -> Array:
    """Matrices (..., m, m) from entries (pairs, ...) in the order of `pair_products`."""
    xp, places = be.xp, be.arange(m)
    low, high = xp.minimum(places, places[:, None]), xp.maximum(places, places[:, None])
    entries = be.take(packed, xp.reshape(low * (2 * m - low - 1) // 2 + high, (-1,)), 0)
    return xp.moveaxis(xp.reshape(entries, (m, m, *packed.shape[1:])), (0, 1), (-2, -1))
