"""Residuals, influence measures and tests of the residuals. No n x n matrix is formed."""

from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Model, Operand
from manyfit._layouts.dense import row_loads
from manyfit._layouts.rows import Rows
from manyfit._lstsq.fits import solve
from manyfit._lstsq.solution import Solution, shifted_params
from manyfit._models.robust import (
    Covariance,
    basis_and_residuals,
    fit_dense,
    leverage,
    with_cluster_weights,
)
from manyfit._stats.hypothesis import Test
from manyfit._stats.inference import Statistics
from manyfit._stats.prediction import new_rows, plane
from manyfit._status import CONSTANT_Y
from manyfit._tree import Array


class Influence(NamedTuple):
    """Per-row arrays are (..., n)."""

    fitted: Array
    residuals: Array
    leverage: Array
    rstandard: Array
    durbin_watson: Array
    breusch_pagan: Test
    jarque_bera: Test


class Diagnosis(NamedTuple):
    solution: Solution
    influence: Influence


def diagnose(
    backend: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Array | None
) -> Diagnosis:
    solution = fit_dense(backend, options, data, clusters)
    data, _ = with_cluster_weights(backend, *options, data, clusters)
    plain = solution._replace(sandwich=None)
    return Diagnosis(solution, backend.run_blocked(_influence, options[0], data.ndim, data, plain))


def diagnose_no_rows(
    backend: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Array | None
) -> Diagnosis:
    """The solver is given one removed row in place of none, which users must not see."""
    solution, influence = diagnose(backend, options, data, clusters)
    per_row = (values[..., :0] for values in influence[:4])
    return Diagnosis(solution, Influence._make((*per_row, *influence[4:])))


def _influence(backend: Backend, model: Model, data: Data, solution: Solution) -> Influence:
    loads = [*row_loads(data, data.n), (solution.response.status.shape, data.n * 2)]
    loads.append((solution.design.aliased.shape[:-1], data.n * model.k))
    return backend.map_blocks(
        lambda *block: _of_block(backend, model, *block), (data, solution), loads, model.dtype
    )


def _of_block(backend: Backend, model: Model, data: Data, solution: Solution) -> Influence:
    xp, fit, (design, response) = backend.xp, Statistics(backend, solution), solution[:2]
    rows, void = Rows(backend, model, data, clean=True), fit.flagged()[..., None]
    assert data.y is not None

    columns, unknown = new_rows(backend, design, data.x, response.unit)
    shifted_fit = plane(backend, None, shifted_params(design, response), columns)
    fitted = shifted_fit if response.origin is None else shifted_fit + response.origin[..., None]
    unobserved = ~xp.isfinite(data.y.parts(xp, model.dtype)[0][..., 0])
    if data.y.missing is not None:
        unobserved = unobserved | data.y.missing[..., 0]
    residuals = rows.all_y(response.origin)[..., 0, :] - shifted_fit

    z, scaled = basis_and_residuals(rows, solution)
    hat, full = (values[..., 0, :] for values in leverage(rows, z))
    keep = rows.row_weights()[..., 0, :] > 0
    errors = rows.whitened(scaled)[..., 0, :]
    # Residuals that are all rounding say nothing about the model.
    exact = fit.unexplained <= la.precision(xp, model.dtype).eps ** 2
    untestable = fit.flagged(CONSTANT_Y) | exact
    standard = errors / xp.sqrt(xp.where(exact, 1.0, fit.variance))[..., None]
    rstandard = standard / xp.sqrt(xp.where(full, 1.0, 1 - hat))
    return Influence(
        fit.unless(fitted, unknown, void),
        fit.unless(residuals, unknown, unobserved, void),
        la.broadcast(fit.unless(xp.where(full, 1.0, hat), ~keep, void), residuals.shape),
        fit.unless(rstandard, ~keep, full, untestable[..., None]),
        fit.unless(_durbin_watson(backend, standard, keep), untestable),
        _breusch_pagan(fit, model, data, rows, standard, untestable),
        _jarque_bera(fit, standard, keep, untestable),
    )


def _durbin_watson(backend: Backend, errors: Array, keep: Array) -> Array:
    steps = backend.xp.where(
        keep[..., 1:] & keep[..., :-1], errors[..., 1:] - errors[..., :-1], 0.0
    )
    return la.divide(la.dot(steps, steps), la.dot(errors, errors))


def _breusch_pagan(
    fit: Statistics, model: Model, data: Data, rows: Rows, errors: Array, untestable: Array
) -> Test:
    """n R² of the squared residuals on X and a constant."""
    backend = fit.backend
    keep = None if rows.keep is None else Operand(rows.keep.mT)
    squares = Data(data.x, Operand((errors * errors)[..., None]), keep)
    auxiliary = Statistics(
        backend, solve(backend, model._replace(intercept=True, omit=False, axis=-1), squares)
    )
    r2, df = auxiliary.r2(), auxiliary.df_model
    statistic = la.finite(r2) * fit.positive(fit.solution.counts.nobs)
    return Test(fit.unless(statistic, untestable, backend.xp.isnan(r2), df <= 0), df, None)


def _jarque_bera(fit: Statistics, errors: Array, keep: Array, untestable: Array) -> Test:
    xp, n = fit.xp, fit.positive(fit.solution.counts.nobs)
    centred = xp.where(keep, errors - (la.sum(errors) / n)[..., None], 0.0)
    squares = centred * centred
    variance = la.sum(squares) / n
    flat = variance == 0
    variance = xp.where(flat, 1.0, variance)
    skew_squared = (la.dot(squares, centred) / n) ** 2 / variance**3
    excess = la.dot(squares, squares) / n / variance**2 - 3
    statistic = fit.unless(n / 6 * (skew_squared + excess * excess / 4), untestable, flat)
    return Test(statistic, xp.full_like(fit.solution.counts.nobs, 2), None)


def deletion_measure(backend: Backend, name: str, diagnosis: Diagnosis) -> Array:
    """`rstudent`, `cooks` or `dffits`, which follow from the leverage and `rstandard`."""
    xp, fit = backend.xp, Statistics(backend, diagnosis.solution)
    gap = xp.isnan(diagnosis.influence.rstandard)
    standard = xp.where(gap, 0.0, diagnosis.influence.rstandard)
    hat = xp.where(gap, 0.0, diagnosis.influence.leverage)
    odds = hat / (1 - hat)
    if name == "cooks":
        return fit.unless(standard * standard * odds / fit.positive(fit.rank())[..., None], gap)
    df = fit.positive(fit.df_resid())[..., None]
    remaining = la.sqrt(xp.maximum(df - standard * standard, 0.0) / xp.maximum(df - 1, 1.0))
    numerator = standard if name == "rstudent" else standard * la.sqrt(odds)
    return fit.unless(la.divide(numerator, remaining), gap, df <= 1)
