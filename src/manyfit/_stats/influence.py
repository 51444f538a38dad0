"""Residuals, influence measures and tests of the residuals. No n x n matrix is formed."""

from typing import NamedTuple

from manyfit._backends import Backend
from manyfit._solver.data import Data, Model, Operand
from manyfit._solver.dense import solve
from manyfit._solver.piece import Piece
from manyfit._solver.precision import precision
from manyfit._solver.robust import (
    Covariance,
    basis_and_residuals,
    fit_dense,
    leverage,
    with_cluster_weights,
)
from manyfit._solver.rows import row_loads
from manyfit._solver.solution import Solution, shifted_params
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
    be: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Array | None
) -> Diagnosis:
    solution = fit_dense(be, options, data, clusters)
    data, _ = with_cluster_weights(be, *options, data, clusters)
    plain = solution._replace(sandwich=None)
    return Diagnosis(solution, be.run_blocked(_influence, options[0], data.ndim, data, plain))


def diagnose_no_rows(
    be: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Array | None
) -> Diagnosis:
    """The solver is given one removed row in place of none, which users must not see."""
    solution, influence = diagnose(be, options, data, clusters)
    per_row = (values[..., :0] for values in influence[:4])
    return Diagnosis(solution, Influence._make((*per_row, *influence[4:])))


def _influence(be: Backend, model: Model, data: Data, solution: Solution) -> Influence:
    loads = [*row_loads(data, data.n), (solution.response.status.shape, data.n * 2)]
    loads.append((solution.design.aliased.shape[:-1], data.n * model.k))
    return be.map_blocks(
        lambda *block: _of_block(be, model, *block), (data, solution), loads, model.dtype
    )


def _of_block(be: Backend, model: Model, data: Data, solution: Solution) -> Influence:
    xp, fit, (design, response) = be.xp, Statistics(be, solution), solution[:2]
    piece, void = Piece(be, model, data, clean=True), fit.flagged()[..., None]
    assert data.y is not None

    columns, unknown = new_rows(be, design, data.x, response.unit)
    shifted_fit = plane(be, None, shifted_params(be, design, response), columns)
    fitted = shifted_fit if response.origin is None else shifted_fit + response.origin[..., None]
    unobserved = ~xp.isfinite(data.y.parts(be, model.dtype)[0][..., 0])
    if data.y.missing is not None:
        unobserved = unobserved | data.y.missing[..., 0]
    residuals = piece.all_y(response.origin)[..., 0, :] - shifted_fit

    z, scaled = basis_and_residuals(piece, solution)
    hat, full = (values[..., 0, :] for values in leverage(piece, z))
    keep = piece.row_weights()[..., 0, :] > 0
    errors = piece.whitened(scaled)[..., 0, :]
    # Residuals that are all rounding say nothing about the model.
    exact = fit.unexplained <= precision(xp, model.dtype).eps ** 2
    untestable = fit.flagged(CONSTANT_Y) | exact
    standard = errors / xp.sqrt(xp.where(exact, 1.0, fit.variance))[..., None]
    rstandard = standard / xp.sqrt(xp.where(full, 1.0, 1 - hat))
    return Influence(
        fit.unless(fitted, unknown, void),
        fit.unless(residuals, unknown, unobserved, void),
        be.broadcast(fit.unless(xp.where(full, 1.0, hat), ~keep, void), residuals.shape),
        fit.unless(rstandard, ~keep, full, untestable[..., None]),
        fit.unless(_durbin_watson(be, standard, keep), untestable),
        _breusch_pagan(fit, model, data, piece, standard, untestable),
        _jarque_bera(fit, standard, keep, untestable),
    )


def _durbin_watson(be: Backend, errors: Array, keep: Array) -> Array:
    steps = be.xp.where(keep[..., 1:] & keep[..., :-1], errors[..., 1:] - errors[..., :-1], 0.0)
    return be.divide(be.dot(steps, steps), be.dot(errors, errors))


def _breusch_pagan(
    fit: Statistics, model: Model, data: Data, piece: Piece, errors: Array, untestable: Array
) -> Test:
    """n R² of the squared residuals on X and a constant."""
    be = fit.be
    keep = None if piece.keep is None else Operand(piece.keep.mT)
    squares = Data(data.x, Operand((errors * errors)[..., None]), keep)
    auxiliary = Statistics(
        be, solve(be, model._replace(intercept=True, omit=False, axis=-1), squares)
    )
    r2, df = auxiliary.r2(), auxiliary.df_model
    statistic = be.finite(r2) * fit.positive(fit.solution.tally.nobs)
    return Test(fit.unless(statistic, untestable, be.xp.isnan(r2), df <= 0), df, None)


def _jarque_bera(fit: Statistics, errors: Array, keep: Array, untestable: Array) -> Test:
    be, xp, n = fit.be, fit.xp, fit.positive(fit.solution.tally.nobs)
    centred = xp.where(keep, errors - (be.sum(errors) / n)[..., None], 0.0)
    squares = centred * centred
    variance = be.sum(squares) / n
    flat = variance == 0
    variance = xp.where(flat, 1.0, variance)
    skew_squared = (be.dot(squares, centred) / n) ** 2 / variance**3
    excess = be.dot(squares, squares) / n / variance**2 - 3
    statistic = fit.unless(n / 6 * (skew_squared + excess * excess / 4), untestable, flat)
    return Test(statistic, xp.full_like(fit.solution.tally.nobs, 2), None)


def deletion_measure(be: Backend, name: str, diagnosis: Diagnosis) -> Array:
    """`rstudent`, `cooks` or `dffits`, which follow from the leverage and `rstandard`."""
    xp, fit = be.xp, Statistics(be, diagnosis.solution)
    gap = xp.isnan(diagnosis.influence.rstandard)
    standard = xp.where(gap, 0.0, diagnosis.influence.rstandard)
    hat = xp.where(gap, 0.0, diagnosis.influence.leverage)
    odds = hat / (1 - hat)
    if name == "cooks":
        return fit.unless(standard * standard * odds / fit.positive(fit.rank())[..., None], gap)
    df = fit.positive(fit.df_resid())[..., None]
    remaining = be.sqrt(xp.maximum(df - standard * standard, 0.0) / xp.maximum(df - 1, 1.0))
    numerator = standard if name == "rstudent" else standard * be.sqrt(odds)
    return fit.unless(be.divide(numerator, remaining), gap, df <= 1)
