"""Tests of linear hypotheses, and of one model against a larger one."""

import math

from manyfit import _linalg as la
from manyfit._linalg.triangular import invert_triangle, triangularise
from manyfit._stats.hypothesis import Test, wald
from manyfit._stats.inference import Statistics
from manyfit._status import CONSTANT_Y
from manyfit._tree import Array


def _contrast(fit: Statistics, matrix: Array) -> tuple[Array, Array, Array, Array]:
    """L @ params; L in the orthonormal basis, as unit rows and their lengths; L's aliasing."""
    backend, xp, design = fit.backend, fit.xp, fit.design
    shifted = matrix
    if design.origin is not None:
        shifted = matrix - matrix[..., :1] * la.pad(design.origin, 1, -1, before=True)[..., None, :]
    rows = la.matmul(shifted, design.live_basis())
    length = backend.stop_gradient(la.norm(rows))
    length = xp.where(length > 0, length, 1.0)
    touched = xp.any((matrix != 0) & design.aliased[..., None, :], axis=(-2, -1))
    return la.matvec(matrix, fit.coefficients), rows / length[..., None], length, touched


def t_test(fit: Statistics, matrix: Array, value: Array) -> Test:
    """`matrix` is (..., 1, k) and `value` (..., 1)."""
    estimate, rows, length, touched = _contrast(fit, matrix)
    stderr = (fit.spread(rows) * length)[..., 0] * fit.response.unit
    return fit.test_result(
        la.divide((estimate - value)[..., 0], stderr),
        fit.xp.ones_like(fit.df_model),
        touched,
        estimate=fit.unless(estimate[..., 0], fit.flagged(), touched),
        stderr=fit.unless(stderr, *fit.no_inference(), touched),
    )


def f_test(fit: Statistics, matrix: Array, value: Array) -> Test:
    """`matrix` is (..., q, k) and `value` (..., q)."""
    backend, xp, q = fit.backend, fit.xp, matrix.shape[-2]
    estimate, rows, length, touched = _contrast(fit, matrix)
    # Equivalent restrictions with orthonormal rows keep the covariance well conditioned.
    triangle = triangularise(backend, backend.stop_gradient(rows))
    dependent = ~la.all(la.diagonal(triangle) > la.precision(xp, fit.dtype).aliasing)
    triangle = xp.where(dependent[..., None, None], la.eye(backend, q, fit.dtype), triangle)
    mixing = invert_triangle(backend, triangle).mT
    departure = la.matvec(mixing, (estimate - value) / length / fit.response.unit[..., None])
    statistic, singular = wald(backend, departure, fit.covariance(la.matmul(mixing, rows)))
    return fit.test_result(
        statistic / q, xp.full_like(fit.df_model, q), touched, dependent, singular
    )


def nested_test(big: Statistics, small: Statistics) -> Test:
    xp, gained = big.xp, big.rank() - small.rank()
    drop = small.unexplained * (small.response.unit / big.response.unit) ** 2 - big.unexplained
    # A clear rise in RSS means that the models are not nested.
    rounding = math.sqrt(la.precision(xp, big.dtype).eps) * (
        big.unexplained + la.precision(xp, big.dtype).eps
    )
    statistic = la.divide(xp.maximum(drop, 0.0) / big.positive(gained), big.variance)
    unrelated = (small.solution.counts.nobs != big.solution.counts.nobs) | (drop < -rounding)
    return big.test_result(statistic, gained, gained <= 0, unrelated, small.flagged(CONSTANT_Y))
