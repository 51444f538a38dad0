"""Ridge's dual problem: m = (X Xᵀ + alpha I)⁻¹ y and the slopes Xᵀ m, with their derivative.

X Xᵀ fails the check if rows are nearly dependent, or one column dwarfs the others. The rows are
then rotated, by a QR factorisation with pivoting. That leaves them graded but far from dependent,
which a Cholesky factorisation does not mind, and leaves alpha I as it is.
"""

from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._linalg import doubled
from manyfit._lstsq.solve import solve_normal
from manyfit._models.projection import limit
from manyfit._tree import Array, tree_map


class Dual(NamedTuple):
    #: (..., n, n): root rootᵀ is the inverse of X Xᵀ + alpha I.
    root: Array
    multipliers: Array
    slopes: Array
    #: Whether precision was enough.
    resolved: Array


def _reflected(backend: Backend, columns: Array, turn: Array) -> tuple[Array, Array]:
    """Householder's reflections, of the columns (..., p, n) and of `turn` (..., n, n)."""
    xp, (p, n) = backend.xp, columns.shape[-2:]
    rows, noise = la.arange(backend, n), la.precision(xp, columns.dtype).aliasing * la.norm(columns)

    def reflect(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, turn = state
        lengths = la.norm(xp.where(rows >= j, columns, 0.0))
        # What rounding left of a large column could outweigh the small ones.
        spent = lengths <= noise
        columns = xp.where(spent[..., None] & (rows >= j), 0.0, columns)
        place = xp.argmax(xp.where(spent, 0.0, lengths), axis=-1, keepdims=True)
        pivot = xp.where(rows >= j, xp.take_along_axis(columns, place[..., None], axis=-2), 0.0)
        length = la.norm(pivot)[..., None]
        pivot = pivot / xp.where(length > 0, length, 1.0)
        first = backend.slice(pivot, j, 1, -1)
        mirror = pivot + xp.where(rows == j, xp.copysign(xp.ones_like(first), first), 0.0)
        scaled = xp.where(length > 0, mirror / (1 + xp.abs(first)), 0.0)
        columns, turn = (v - la.dot(v, mirror)[..., None] * scaled for v in (columns, turn))
        done = (la.arange(backend, p) == place)[..., None] & (rows > j)
        return xp.where(done, 0.0, columns), turn

    return backend.loop(n, reflect, (columns, turn))


def _root(backend: Backend, columns: Array, penalties: Array) -> tuple[Array, Array]:
    """With a penalty (..., n or 1) for each row, and whether it passes the check."""
    xp, rows = backend.xp, columns.mT
    gram = la.cross(rows, rows) + penalties[..., None] * la.eye(backend, rows.shape[-2], rows.dtype)
    factor = solve_normal(backend, gram, gram[..., 0], gram[..., 0, 0], None)
    squares, smallest = la.diagonal(gram), la.precision(xp, gram.dtype).smallest
    in_range = la.all((squares >= smallest) & (squares <= 1 / smallest))
    return factor.basis, (factor.loss <= limit(backend, gram)) & in_range


def _fitted(columns: Array, slopes: Array) -> Array:
    return la.cross(columns.mT, slopes[..., None, :])[..., 0]


def _inverse(backend: Backend, root: Array, values: Array) -> Array:
    # Rounding errors cancel between the entries only if all of them see the same ones. A compiler
    # would compute the inner product afresh for each, and round differently.
    return backend.barrier(la.matvec(root, backend.barrier(la.matvec(root.mT, values))))


def _refined(backend: Backend, columns: Array, y: Array, alpha: Array, root: Array) -> Any:
    """One step of refinement leaves the square of the error that the check allows."""
    multipliers = _inverse(backend, root, y)
    slopes = backend.barrier(la.matvec(columns, multipliers))
    step = _inverse(backend, root, y - alpha[..., None] * multipliers - _fitted(columns, slopes))
    return multipliers + step, slopes + la.matvec(columns, step)


def _rotated(backend: Backend, columns: Array, y: Array, alpha: Array) -> Dual:
    xp, n = backend.xp, columns.shape[-1]
    eye = la.broadcast(la.eye(backend, n, columns.dtype), (*columns.shape[:-2], n, n))
    columns, turn = _reflected(backend, columns, eye)
    # No square overflows in rows that are scaled, and the check does not see the scale.
    sizes = doubled.power_of_two(xp.maximum(la.norm(columns.mT), xp.sqrt(alpha)[..., None]))
    root, passes = _root(backend, columns / sizes[..., None, :], alpha[..., None] / sizes / sizes)
    root, y = root / sizes[..., None], la.matvec(turn.mT, y)
    multipliers, slopes = _refined(backend, columns, y, alpha, root)
    # Multipliers may still underflow, which the fitted values show.
    miss = y - alpha[..., None] * multipliers - _fitted(columns, slopes)
    terms, limits = slopes * la.norm(columns), la.precision(xp, y.dtype)
    most = (limits.column_loss * limits.eps) ** 2 * (1 + la.dot(terms, terms))
    resolved = passes & (la.dot(miss, miss) <= most)
    return Dual(la.matmul(turn, root), la.matvec(turn, multipliers), slopes, resolved)


def _dual(backend: Backend, _: None, columns: Array, y: Array, alpha: Array) -> Dual:
    xp, (root, passes) = backend.xp, _root(backend, columns, alpha[..., None])
    multipliers, slopes = _refined(backend, columns, y, alpha, root)
    plain = Dual(root, multipliers, slopes, la.broadcast(passes, slopes.shape[:-1]))

    def redo(_: Any) -> Dual:
        *values, resolved = backend.chosen(
            ~plain.resolved, _rotated(backend, columns, y, alpha), plain
        )
        return Dual(*tree_map(lambda v: xp.where(xp.isfinite(v), v, 0.0), tuple(values)), resolved)  # type: ignore[call-arg]

    return backend.apply_where(~xp.all(passes), redo, plain, 1)


def _tangent(backend: Backend, _: None, dual: Dual, arguments: Any, tangents: Any) -> Dual:
    (root, multipliers, slopes, _), columns = dual, arguments[0]
    columns_change, push, alpha_change = tangents
    push, direct, half = 0 * multipliers if push is None else push, 0.0, None
    if columns_change is not None:
        direct = la.matvec(columns_change, multipliers)
        push = push - _fitted(columns_change, slopes) - _fitted(columns, direct)
        if backend.is_differentiated(root):
            half = la.cross(la.matmul(columns, root).mT, la.matmul(columns_change, root).mT)
    if alpha_change is not None:
        push = push - alpha_change[..., None] * multipliers
        own = la.matmul(root.mT, root) * (alpha_change / 2)[..., None, None]
        half = own if half is None else half + own
    change = la.matvec(root, la.matvec(root.mT, push))
    root_change = None if half is None else la.matmul(root, half + half.mT) / -2
    return Dual(root_change, change, direct + la.matvec(columns, change), None)


def solve_dual(backend: Backend, columns: Array, y: Array, alpha: Array) -> Dual:
    """For finite columns (..., p, n), a y (..., n) of length 1, and a positive `alpha`."""
    return backend.run_blocked(_dual, None, alpha.ndim, columns, y, alpha, tangent=_tangent)
