"""One design for many responses, which may have their own weights and gaps.

If it is ill-conditioned, as polynomials are, every fit would fail the check. So its columns are
made orthonormal once, in doubled precision, and those that are aliased become 0. The fits are
solved on those, and mapped back.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Operand, Origins, Sums, batch_of
from manyfit._kernels import per_fit
from manyfit._layouts.dense import Dense
from manyfit._layouts.rows import Rows
from manyfit._linalg import doubled
from manyfit._lstsq.solution import Design, Solution, unshift
from manyfit._lstsq.solve import solve_doubled, solve_normal
from manyfit._status import NEEDS_DOUBLED
from manyfit._tree import Array, tree_map

# With fewer responses, the fits are redone as quickly as the new columns are made.
FEWEST_RESPONSES = 16


class Change(NamedTuple):
    """The new columns are Q = [1, X - origin] @ matrix, of which the first stays as it is."""

    origin: Array | None
    matrix: Array
    #: The columns that are aliased on every row, whatever a fit's gaps and weights.
    aliased: Array
    #: The squares of the inverse's entries.
    inverse_squares: Array
    #: The largest magnitude in each column of [1, X].
    sizes: Array


class SharedDesign(Dense):
    @staticmethod
    def suits(fits: Dense) -> bool:
        """One column has nothing to be orthogonal to, and the new ones are held whole."""
        data = fits.data
        if not (data.ndim and len(data.x) == 1 and data.p > 1):
            return False
        fits_count = math.prod(data.batch)
        many = not isinstance(fits_count, int) or fits_count >= FEWEST_RESPONSES
        return many and set(batch_of(data.x)) == {1} and data.n <= 16 * fits.length

    def map_sums(self, solve: Callable[..., Any], penalty: Any, given: Any = None) -> Any:
        backend, model, (operand,) = self.backend, self.model._replace(axis=-1), self.data.x
        # Rows with NaN or an infinity count as gaps here. Fits that retain one still meet it.
        values = la.cast(operand.values, model.dtype)
        unusable = ~backend.xp.all(backend.xp.isfinite(values), axis=-1, keepdims=True)
        if operand.missing is not None:
            unusable = unusable | backend.xp.any(operand.missing, axis=-1, keepdims=True)
        data = Data((operand,), Operand(backend.xp.zeros_like(values[..., :1]), None, unusable))
        alone = Dense(backend, model, data, self.length)
        sums = alone.sums()
        loss = solve_normal(backend, sums.xx, sums.xy, sums.yy, None).loss
        # Gaps and weights make some fits worse than the whole design.
        ill_conditioned = ~(loss <= la.precision(backend.xp, model.dtype).column_loss / 8)
        if not backend.may_hold(ill_conditioned):
            return super().map_sums(solve, None)

        columns, change = _orthonormal(alone, sums.origins.x, ill_conditioned)
        columns = backend.xp.where(unusable, values, columns)
        fits = self.with_data(self.data._replace(x=(Operand(columns, None, operand.missing),)))

        def on_new_columns(sums: Sums, _: None) -> Solution:
            if backend.may_hold(change.aliased):
                unused = change.aliased[..., None] & la.eye(backend, model.k, backend.xp.bool)
                sums = sums._replace(xx=backend.xp.where(unused, sums.xx[..., :1, :1], sums.xx))
            return _mapped_back(backend, solve(sums, None), sums, change)

        # Q is not shifted, or the check would not see what its rounding costs.
        return fits.map_sums(
            on_new_columns, None, Origins(tree_map(backend.xp.zeros_like, change.origin))
        )


def _orthonormal(alone: Dense, middle: Array | None, wanted: Array) -> tuple[Array, Change]:
    """Q without any ones (..., n, p). X is only shifted unless `wanted`, or if nearly aliased."""
    backend, xp, model = alone.backend, alone.backend.xp, alone.model
    rows = Rows(backend, model, alone.data)
    eye, limits = la.eye(backend, model.k, model.dtype), la.precision(xp, model.dtype)

    def mixed(_: Any) -> tuple[Array, ...]:
        sums = alone.doubled_sums(None)
        origin, basis, aliased = solve_doubled(backend, model, sums, None).design
        assert sums.scales is not None
        scale, x = la.cast(sums.scales.x, model.dtype)[..., None], rows.x(origin)
        matrix = basis / basis[..., :1, :1]
        a = rows.exactly(rows.x_parts, model.intercept, tree_map(_after_ones, origin))
        a = doubled.scaled(doubled.of_pair(a), 1 / scale)
        q = la.cast(doubled.rounded(rows.apply(doubled.widened(matrix * scale), a)), model.dtype)

        # Beyond this loss, a fit that is redone would get a basis that the others do not suit.
        squares = la.cast(la.diagonal(doubled.rounded(sums.xx)), model.dtype)
        sound = la.matvec(((basis * scale) ** 2).mT, squares) <= limits.column_loss / limits.eps
        holds = la.all(xp.abs(q) <= rows.apply(xp.abs(matrix), xp.abs(x)) * (2 * limits.eps))
        fit = xp.all(xp.where(aliased, holds, sound)) & ~xp.any(aliased[..., 0])
        q = xp.where(aliased[..., None], 0.0, q)
        inverse = la.cross(q, x) / xp.where(aliased, 1.0, la.dot(q, q))[..., None]
        matrix, inverse = (xp.where(fit, own, eye) for own in (matrix, inverse * inverse))
        return xp.where(fit, q, x), origin, matrix, aliased & fit, inverse

    eyes = la.broadcast(eye, (*[1] * alone.data.ndim, *eye.shape))
    shifted = (rows.x(middle), middle, eyes, eyes[..., 0] < 0, la.copy(eyes))
    q, *change = backend.apply_where(xp.any(wanted), mixed, shifted, 1)
    sizes = xp.max(xp.abs(rows.x(None)), axis=-1)
    return q[..., int(model.intercept) :, :].mT, Change(*change, sizes)  # type: ignore[call-arg]


def _after_ones(origin: Array) -> Array:
    return la.pad(origin, 1, -1, before=True)


@per_fit
def _mapped_back(backend: Backend, solution: Solution, sums: Sums, change: Change) -> Solution:
    """A solution on the new columns, in terms of the old ones."""
    xp, (design, response) = backend.xp, solution[:2]
    limits = la.precision(xp, change.matrix.dtype)
    basis, on_q = la.matmul(change.matrix, design.basis), response.params
    squares = la.matvec(change.inverse_squares.mT, la.diagonal(sums.xx))
    if change.origin is None:
        origin, sizes, room = None, xp.sqrt(squares * squares.shape[-1]), 1.0
    else:
        origin = la.broadcast(change.origin, design.origin.shape)  # type: ignore[union-attr]
        sizes, room = change.sizes, basis[..., :1, 0]
        on_q = la.with_first(on_q, on_q[..., 0] - response.origin)
    shifted = la.matvec(change.matrix, on_q)

    # The check saw the new columns, so it could not tell if the old ones are nearly aliased.
    clear = la.matvec(xp.abs(basis).mT, sizes) * (4 * limits.aliasing) <= room
    # Nor could it see what cancels in the coefficients of the old ones.
    terms = la.matvec(xp.abs(change.matrix), xp.abs(on_q))
    most = limits.column_loss * (sums.yy + la.dot(shifted * squares, shifted))
    sound = la.dot(terms * squares, terms) <= xp.minimum(most, 1 / limits.smallest)
    status = response.status | la.flag(~(la.all(clear | change.aliased) & sound), NEEDS_DOUBLED)
    params = unshift(change.origin, shifted, response.origin)
    return solution._replace(
        design=Design(origin, basis, design.aliased | change.aliased),
        response=response._replace(params=params, status=status),
    )
