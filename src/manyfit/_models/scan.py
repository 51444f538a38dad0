"""What scans over many responses share: series with the covariates taken out, at length 1.

The product of two of those is their partial correlation, which rises with their |t|.
"""

import math

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Model, Operand
from manyfit._kernels import primitive
from manyfit._layouts.rows import Rows
from manyfit._lstsq.fits import solve
from manyfit._models.partial import is_aliased, remainder
from manyfit._status import CONSTANT_Y, VOID
from manyfit._tree import Array


def directions(
    backend: Backend, options: tuple[Model, bool], covariates: Operand, series: Operand
) -> tuple[Array, Array]:
    """For series (m, n, 1): their residuals (m, n) at length 1, or 0, and which have a t.

    The second option says that they are predictors, which the covariates may alias.
    """
    return backend.run_blocked(_directions, options, 1, covariates, series)


def _directions(
    backend: Backend, options: tuple[Model, bool], covariates: Operand, series: Operand
) -> tuple[Array, Array]:
    xp, (model, predictors), data = backend.xp, options, Data((covariates,), series)
    fit, residuals = remainder(backend, model, data)
    usable = fit.response.status & (VOID | CONSTANT_Y) == 0
    if predictors:
        usable = usable & ~is_aliased(backend, model, data, fit, series.is_exact(xp, model.dtype))
    length = fit.response.unit * xp.sqrt(fit.response.unexplained)
    usable = usable & (length > 0)
    return xp.where(
        usable[..., None], residuals / xp.where(usable, length, 1.0)[..., None], 0.0
    ), usable


def covariate_basis(backend: Backend, model: Model, covariates: Operand) -> tuple[Array, Array]:
    """Orthonormal columns (c, n) for what they add to the intercept, and a slope's df."""
    n = covariates.values.shape[-2]
    data = Data((covariates,), Operand(la.full(backend, (1, n, 1), 0, model.dtype)))
    design, rows = solve(backend, model, data).design, Rows(backend, model, data)
    basis = rows.apply(design.live_basis(), rows.x(design.origin))[0, 1:, :]
    return basis, n - 1 - la.count(~design.aliased)[0]


def slack(backend: Backend, like: Array) -> float:
    """How far rounding may move the product of two directions (..., n)."""
    return (16 + 2 * math.sqrt(like.shape[-1])) * la.precision(backend.xp, like.dtype).eps


@primitive
def places_of_largest(backend: Backend, values: Array, count: int) -> Array:
    """Along the last axis, in any order."""
    return backend.xp.argsort(-values, axis=-1)[..., :count]


def permuted_counts(
    backend: Backend, _: None, orders: Array, columns: Array, y: Array, observed: Array
) -> tuple[Array, Array]:
    """How many of the orders (r, n) reach each response's |r|, and each order's largest |r|.

    `columns` (1 + c, n) are the direction of x and the covariates' basis. Moving those instead
    of y makes all the refits one product.
    """
    xp, (count, n), width = backend.xp, orders.shape, columns.shape[0]
    moved = xp.reshape(backend.take(columns, xp.reshape(orders, (-1,)), 1), (width * count, n))
    products = xp.reshape(la.cross(moved, y), (width, count, -1))
    found = xp.abs(products[0, ...])
    if width > 1:
        left = 1 - la.dot(*[xp.moveaxis(products[1:, ...], 0, -1)] * 2)
        # The covariates may explain all of a permuted response, which then has no t.
        found = xp.minimum(found / xp.sqrt(xp.maximum(left, slack(backend, y) ** 0.5)), 1.0)
    return la.count((found >= observed).mT), la.largest(found)
