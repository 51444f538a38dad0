"""Tests of linear hypotheses."""

from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._lstsq.dependence import NewRows, breaks_dependence
from manyfit._stats.hypothesis import Test, robust_wald, standardiser
from manyfit._stats.inference import Statistics
from manyfit._tree import Array, joint_shape, tree_map


def _shifted(fit: Statistics, matrix: Array) -> Array:
    """The same contrasts, of the coefficients of [1, X - origin]."""
    if fit.design.origin is None:
        return matrix
    return matrix - matrix[..., :1] * la.pad(fit.design.origin, 1, -1, before=True)[..., None, :]


def _with_intercept(fit: Statistics, matrix: Array) -> Array:
    """For a design that spans a constant, the same contrasts of the fit as it is stored."""
    constant = fit.solution.constant
    return (
        matrix
        if constant is None
        else la.join([la.matvec(matrix, constant.weights)[..., None], matrix])
    )


def _inestimable(fit: Statistics, matrix: Array) -> tuple[Array, ...]:
    """Whether L breaks an aliased column's dependence, as a new row might."""
    if not fit.backend.may_hold(fit.design.aliased):
        return ()
    design, columns = fit.backend.stop_gradient((fit.design, _shifted(fit, matrix).mT))
    return (fit.xp.any(breaks_dependence(NewRows(fit.backend), design, columns), axis=-1),)


def _directions(fit: Statistics, shifted: Array) -> tuple[Array, Array]:
    """Contrasts in the orthonormal basis, as unit rows and their lengths."""
    rows = la.matmul(shifted, fit.design.live_basis())
    length = fit.backend.stop_gradient(la.norm(rows))
    length = fit.xp.where(length > 0, length, 1.0)
    return rows / length[..., None], length


def t_test(fit: Statistics, matrix: Array, value: Array) -> Test:
    """`matrix` is (..., 1, k) and `value` (..., 1)."""
    matrix = _with_intercept(fit, matrix)
    estimate, gaps = la.matvec(matrix, fit.coefficients), _inestimable(fit, matrix)
    rows, length = _directions(fit, _shifted(fit, matrix))
    stderr = (fit.spread(rows) * length)[..., 0] * fit.response.unit
    noise = [mask[..., 0] for mask in fit.is_degenerate(rows)]
    return fit.test_result(
        la.divide((estimate - value)[..., 0], stderr),
        fit.xp.ones_like(fit.df_model),
        *gaps,
        *noise,
        estimate=fit.unless(estimate[..., 0], fit.flagged(), *gaps),
        stderr=fit.unless(stderr, *fit.no_inference(), *gaps, *noise),
    )


def _reduced(backend: Backend, matrix: Array, value: Array, sizes: Array) -> tuple[Array, Array]:
    """Equivalent restrictions, in which no two rows share their largest term.

    A coefficient whose standard error, in `sizes`, dwarfs the others' would otherwise make all
    rows that hold it parallel. This is Gauss-Jordan elimination, and leaves exact zeros.
    """
    xp, (q, k) = backend.xp, matrix.shape[-2:]
    batch = joint_shape(matrix.shape[:-2], value.shape[:-1], sizes.shape[:-1])
    value = xp.broadcast_to(value, (*batch, q))
    if q == 1 or not backend.may_hold(la.count((matrix != 0).mT) > 1):
        return matrix, value
    noise, numbers = la.precision(xp, matrix.dtype).aliasing, la.arange(backend, q)

    def eliminate(i: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, terms, value = state
        row = backend.slice(rows, i, 1, -2)
        merit = xp.abs(row) * sizes[..., None, :]
        chosen = la.arange(backend, k) == xp.argmax(merit, axis=-1, keepdims=True)
        column = la.sum(xp.where(chosen, rows, 0.0))
        pivot = backend.slice(column, i, 1, -1)
        used = (numbers != i) & (la.largest(merit) > 0)
        ratios = xp.where(used, column / xp.where(pivot == 0, 1.0, pivot), 0.0)
        rows = xp.where(chosen & used[..., None], 0.0, rows - ratios[..., None] * row)
        terms = terms + xp.abs(ratios[..., None] * row)
        return rows, terms, value - ratios * backend.slice(value, i, 1, -1)

    rows = xp.broadcast_to(matrix, (*joint_shape(matrix.shape[:-2], sizes.shape[:-1]), q, k))
    rows, terms, value = backend.loop(q, eliminate, (rows, xp.zeros_like(rows), value))
    # A row of which only rounding is left depended on the others.
    left = la.largest(xp.abs(rows) * sizes[..., None, :]) > 0
    left = left & ~la.all((xp.abs(rows) <= noise * terms) | (sizes[..., None, :] == 0))
    return xp.where(left[..., None], rows, 0.0), value


def wald(fit: Statistics, matrix: Array, value: Array, unused: Array) -> tuple[Array, Array]:
    """The sum of the squared standard departures from `value`, and whether there is none."""
    backend, sandwich = fit.backend, fit.solution.sandwich
    design, xp = backend.stop_gradient(fit.design), fit.xp
    sizes = shifted_sizes = la.norm(design.live_basis())
    if design.origin is not None:
        offset = la.dot(xp.abs(design.origin), sizes[..., 1:]) if sizes.shape[-1] > 1 else 0
        sizes = la.with_first(sizes, sizes[..., 0] + offset)
    matrix, value = _reduced(backend, matrix, value, sizes)
    departure = (la.matvec(matrix, fit.coefficients) - value) / fit.response.unit[..., None]
    if design.origin is not None and backend.may_hold(matrix[..., 0] != 0):
        matrix, departure = _reduced(backend, _shifted(fit, matrix), departure, shifted_sizes)

    # Equivalent restrictions with orthonormal rows have the covariance of the effects.
    rows, length = _directions(fit, matrix)
    mixing, lengths = standardiser(backend, rows, unused)
    dependent = ~la.all(lengths > la.precision(xp, fit.dtype).aliasing)
    departure = la.matvec(mixing, departure / length)
    if sandwich is None:
        return la.divide(la.dot(departure, departure), fit.variance), dependent
    rows = la.matmul(mixing, rows)
    spreads = tree_map(lambda root: la.matmul(rows, root.mT), (sandwich.root, sandwich.minus))
    statistic, singular = robust_wald(backend, departure, *spreads, sandwich.noise, unused)
    return statistic, dependent | singular


def f_test(fit: Statistics, matrix: Array, value: Array) -> Test:
    """`matrix` is (..., q, k) and `value` (..., q)."""
    xp, q, matrix = fit.xp, matrix.shape[-2], _with_intercept(fit, matrix)
    statistic, singular = wald(fit, matrix, value, xp.zeros_like(matrix[..., 0], dtype=xp.bool))
    gaps = _inestimable(fit, matrix)
    return fit.test_result(statistic / q, xp.full_like(fit.df_model, q), singular, *gaps)
