"""One design for many responses, which may have their own weights and gaps.

If it is ill-conditioned, as polynomials are, every fit would fail the check. So its columns are
made orthonormal once, in doubled precision. The fits are solved on those, and mapped back.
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
from manyfit._lstsq.solution import Solution, unshift
from manyfit._lstsq.solve import solve_doubled, solve_normal
from manyfit._status import NEEDS_DOUBLED
from manyfit._tree import Array

# With fewer responses, the fits are redone as quickly as the new columns are made.
FEWEST_RESPONSES = 16


class Change(NamedTuple):
    """The new columns are Q = [1, X - origin] @ matrix, of which the first stays 1."""

    origin: Array
    matrix: Array
    #: The squares of the inverse's entries.
    inverse_squares: Array
    #: The largest magnitude in each column of [1, X].
    sizes: Array


class SharedDesign(Dense):
    @staticmethod
    def suits(fits: Dense) -> bool:
        """One column has nothing to be orthogonal to, and the new ones are held whole."""
        data = fits.data
        if not (data.ndim and fits.model.intercept and len(data.x) == 1 and data.p > 1):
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
            return _mapped_back(backend, solve(sums, None), sums, change)

        # Q is not shifted, or the check would not see what its rounding costs.
        return fits.map_sums(on_new_columns, None, Origins(backend.xp.zeros_like(change.origin)))


def _orthonormal(alone: Dense, middle: Array, wanted: Array) -> tuple[Array, Change]:
    """Q without its ones (..., n, p). X is only shifted unless `wanted`, or if nearly aliased."""
    backend, xp, model = alone.backend, alone.backend.xp, alone.model
    rows = Rows(backend, model, alone.data)
    eye = la.eye(backend, model.k, model.dtype)

    def mixed(_: Any) -> tuple[Array, Array, Array, Array]:
        sums = alone.doubled_sums(None)
        origin, basis, aliased = solve_doubled(backend, model, sums, None).design
        assert sums.scales is not None
        scale = la.cast(sums.scales.x, model.dtype)[..., None]
        # Beyond this loss, a fit that is redone would get a basis that the others do not suit.
        limits, squares = la.precision(xp, model.dtype), la.diagonal(doubled.rounded(sums.xx))
        losses = la.matvec(((basis * scale) ** 2).mT, la.cast(squares, model.dtype))
        unfit = xp.any(aliased | ~(losses <= limits.column_loss / limits.eps))
        matrix = xp.where(unfit, eye, basis / basis[..., :1, :1])
        a = rows.exactly(rows.x_parts, True, la.pad(origin, 1, -1, before=True))
        a = doubled.scaled(doubled.of_pair(a), 1 / scale)
        q = la.cast(doubled.rounded(rows.apply(doubled.widened(matrix * scale), a)), model.dtype)
        inverse = la.cross(q, rows.x(origin)) / la.dot(q, q)[..., None]
        return q, origin, matrix, xp.where(unfit, eye, inverse * inverse)

    eyes = la.broadcast(eye, (*middle.shape[:-1], *eye.shape))
    shifted = (rows.x(middle), middle, eyes, eyes)
    q, origin, *matrices = backend.apply_where(xp.any(wanted), mixed, shifted, 1)
    sizes = xp.max(xp.abs(rows.x(None)), axis=-1)
    return q[..., 1:, :].mT, Change(origin, *matrices, sizes)  # type: ignore[call-arg]


@per_fit
def _mapped_back(backend: Backend, solution: Solution, sums: Sums, change: Change) -> Solution:
    """A solution on the new columns, in terms of the old ones."""
    xp, (design, response) = backend.xp, solution[:2]
    limits = la.precision(xp, change.matrix.dtype)
    basis = la.matmul(change.matrix, design.basis)
    on_q = la.with_first(response.params, response.params[..., 0] - response.origin)
    shifted = la.matvec(change.matrix, on_q)

    # The check saw the new columns, so it could not tell if the old ones are nearly aliased.
    clear = la.matvec(xp.abs(basis).mT, change.sizes) * (4 * limits.aliasing) <= basis[..., :1, 0]
    # Nor could it see what cancels in the coefficients of the old ones.
    squares = la.matvec(change.inverse_squares.mT, la.diagonal(sums.xx))
    terms = la.matvec(xp.abs(change.matrix), xp.abs(on_q))
    most = limits.column_loss * (sums.yy + la.dot(shifted * squares, shifted))
    passes = la.all(clear) & (
        la.dot(terms * squares, terms) <= xp.minimum(most, 1 / limits.smallest)
    )

    origin = la.broadcast(change.origin, design.origin.shape)  # type: ignore[union-attr]
    params = unshift(change.origin, shifted, response.origin)
    status = response.status | la.flag(~passes, NEEDS_DOUBLED)
    return solution._replace(
        design=design._replace(origin=origin, basis=basis),
        response=response._replace(params=params, status=status),
    )
