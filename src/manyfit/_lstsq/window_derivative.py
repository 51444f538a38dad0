"""The derivative's sums for windows, at a cost that does not depend on their length.

Time is cut into chunks of a window's length. A window is then a run forwards from the start of its
chunk, and a run backwards from there. Each run is summed about its own first row.
"""

from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Model, Operand, Origins
from manyfit._layouts.merge import joint_origin
from manyfit._layouts.rows import Rows
from manyfit._layouts.windows import Chunks, rows_at, running_sum
from manyfit._lstsq.derivative import Tangents, row_changes
from manyfit._lstsq.solution import Solution, combinations, unshift
from manyfit._tree import Array, tree_map


def _rotations(backend: Backend, triangle: Array, row: Array) -> tuple[Array, Array]:
    """R' and Q (..., m, m + 1) with [R; row] = Qᵀ R', by Givens rotations."""
    xp, m = backend.xp, row.shape[-1]
    eye, places = la.eye(backend, m + 1, row.dtype), la.arange(backend, 2 * m + 1)
    both = xp.concat([triangle, row[..., None, :]], axis=-2)
    both = xp.concat([both, xp.broadcast_to(eye, (*row.shape[:-1], m + 1, m + 1))], axis=-1)

    def rotate(bottom: Array, step: tuple[Any, Array]) -> tuple[Array, Array]:
        j, top = step
        a, b = (backend.slice(values, j, 1, -1) for values in (top, bottom))
        length = xp.where(b == 0, 1.0, xp.hypot(a, b))
        cosine, sine = xp.where(b == 0, 1.0, a / length), b / length
        return xp.where(
            places == j, 0.0, cosine * bottom - sine * top
        ), cosine * top + sine * bottom

    tops = xp.moveaxis(both[..., :m, :], -2, 0)
    tops = xp.moveaxis(backend.scan(rotate, both[..., m, :], (places[:m], tops)), 0, -2)
    return tops[..., :m], tops[..., m:]


def _reweighted(backend: Backend, columns: Array, shares: Array) -> tuple[Array, Array]:
    """R and T (..., n, m, m) for each prefix, where Rᵀ T R is the sum of share · row rowᵀ.

    That sum would square the condition number. T holds it in the prefix's orthonormal basis.
    """
    xp = backend.xp

    def add(state: tuple[Array, Array], step: tuple[Array, Array]) -> Any:
        (triangle, total), (row, share) = state, step
        triangle, turn = _rotations(backend, triangle, row)
        old, new = turn[..., :-1], turn[..., -1:]
        total = la.matmul(la.matmul(old, total), old.mT) + new * new.mT * share[..., None]
        return ((triangle, total),) * 2

    rows, shares = (xp.moveaxis(values, -1, 0) for values in (columns, shares))
    zeros = xp.zeros_like(rows[0, ..., None] * rows[0, ..., None, :])
    start = (zeros, xp.zeros_like(zeros * shares[0, ..., None]))
    return tree_map(lambda a: xp.moveaxis(a, 0, -3), backend.scan(add, start, (rows, shares)))


def window_tangents(
    backend: Backend, model: Model, length: int, data: Data, tangents: Data, solution: Solution
) -> Tangents:
    xp, (design, response), ndim = backend.xp, solution[:2], data.ndim
    count, steps = -(-data.n // length), la.arange(backend, length)
    starts = length * la.arange(backend, count)[:, None]
    runs = [starts + steps, xp.where(steps > 0, starts - steps, -1)][: min(count, 2)]
    places = xp.concat(runs)
    rows = Rows(backend, model, rows_at(backend, data, places), clean=True)
    origins = Chunks(length, 0, 0).origins(rows)
    columns = rows.xy(origins)

    def along_time(values: Array) -> Array:
        """From (..., runs, length or 1, *core) to (..., n, 1 or 2, *core)."""
        lead, core = values.shape[:ndim], values.shape[ndim + 2 :]
        values = xp.broadcast_to(values, (*lead, len(runs) * count, length, *core))
        parts = xp.unstack(xp.reshape(values, (*lead, len(runs), count, length, *core)), axis=ndim)
        values = xp.stack(
            [parts[0], *(xp.flip(p, axis=ndim + 1) for p in parts[1:])], axis=ndim + 2
        )
        values = xp.reshape(values, (*lead, count * length, len(runs), *core))
        return backend.slice(values, 0, data.n, ndim)

    def window_sums(values: Array) -> Array:
        return along_time(xp.moveaxis(running_sum(backend, values, False), -1, ndim + 1))

    operands = [
        Operand(xp.zeros_like(own.values, dtype=model.dtype) if new.values is None else new.values)
        for own, new in zip(data.operands, tangents.operands, strict=True)
    ]
    filled = Data(tuple(operands[: len(data.x)]), *operands[len(data.x) :])
    change = row_changes(rows, data, rows_at(backend, filled, places))
    reweights = tangents.weights is not None and tangents.weights.values is not None
    half = la.pad(la.stack([change.x, change.y]), int(model.intercept), -2, before=True)
    half = rows.weighted(half)
    if reweights:
        # This is 0. It gives second derivatives what the constant rotations below leave out.
        half = half + (columns - backend.stop_gradient(columns)) * change.weights

    # The combinations of [A, y] that give Z and the residuals, about the runs' origins.
    both = combinations(solution, response.unit)[..., None, :, :]
    if model.intercept:
        own = joint_origin(Origins(design.origin, response.origin))[..., None, :]  # type: ignore[index]
        offset = own - along_time(joint_origin(origins)[..., None, :])  # type: ignore[index]
        both = unshift(offset[..., None, 1:], both)
    gram = window_sums(columns[..., None, :] * half[..., None, :, :])
    moved = la.matmul(la.matmul(both, gram), both.mT)
    moved, logs = moved + moved.mT, None
    if reweights:
        weights, white = backend.stop_gradient((rows.row_weights(), rows.whitened(columns)))
        shares = change.weights / xp.where(weights > 0, weights, 1.0)
        triangle, total = tree_map(along_time, _reweighted(backend, white, shares))
        part = la.matmul(triangle, both.mT)
        moved = moved + la.matmul(part.mT, la.matmul(total, part))
        logs = la.sum(window_sums(change.log_weights)[..., 0])
    moved = xp.sum(moved, axis=-3)
    return Tangents(moved[..., :-1, :-1], moved[..., :-1, -1], moved[..., -1, -1], logs)
