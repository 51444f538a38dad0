"""Residuals, influence measures and tests of the residuals. No n x n matrix is formed."""

from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.base import at
from manyfit._data import Data, Index, Model, Operand
from manyfit._layouts.dense import Dense, row_block_length, row_loads
from manyfit._layouts.rows import Rows
from manyfit._lstsq.amplification import Amplification, amplification
from manyfit._lstsq.fits import solve
from manyfit._lstsq.solution import Solution, shifted_params
from manyfit._models import projection
from manyfit._models.projection import Projection, project, project_exactly
from manyfit._models.robust import Clusters, fit_dense, with_cluster_weights
from manyfit._models.sandwich import Covariance
from manyfit._stats.hypothesis import Test
from manyfit._stats.inference import Statistics
from manyfit._stats.prediction import nan_where, new_rows, plane
from manyfit._status import CONSTANT_Y
from manyfit._tree import Array, tree_map


class PerRow(NamedTuple):
    """Arrays (..., n)."""

    fitted: Array
    residuals: Array
    leverage: Array
    #: h / (1 - h)
    odds: Array
    rstandard: Array
    rstudent: Array


class Influence(NamedTuple):
    rows: PerRow
    durbin_watson: Array
    breusch_pagan: Test
    jarque_bera: Test


class Diagnosis(NamedTuple):
    solution: Solution
    influence: Influence


def diagnose(
    backend: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Clusters
) -> Diagnosis:
    solution = fit_dense(backend, options, data, clusters)
    data, _ = with_cluster_weights(backend, *options, data, clusters)
    counts = solution.counts._replace(absolute=None)
    plain = solution._replace(sandwich=None, effective=None, counts=counts)
    return Diagnosis(solution, backend.run_blocked(_influence, options[0], data.ndim, data, plain))


def diagnose_no_rows(
    backend: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Clusters
) -> Diagnosis:
    """The solver is given one removed row in place of none, which users must not see."""
    solution, influence = diagnose(backend, options, data, clusters)
    rows = tree_map(lambda values: values[..., :0], influence.rows)
    return Diagnosis(solution, influence._replace(rows=rows))


def _influence(backend: Backend, model: Model, data: Data, solution: Solution) -> Influence:
    loads = [*row_loads(data, data.n), (solution.response.status.shape, data.n * 2)]
    loads.append((solution.design.aliased.shape[:-1], data.n * model.k))
    return backend.map_blocks(
        lambda *block: _of_block(backend, model, *block), (data, solution), loads, model.dtype
    )


def _fails(fit: Statistics, rows: Rows, found: Projection, growth: Amplification) -> Array:
    """Whether rounding errors in the residuals, in 1 - h or in RSS less a row grow too much."""
    xp, rss = fit.xp, fit.unexplained[..., None, None]
    most, leverage = (
        projection.limit(fit.backend, rss),
        projection.leverage_loss(rows, found, growth),
    )
    noise = xp.sqrt(growth.terms * growth.loss / fit.unexplained)[..., None, None]
    # With one degree of freedom, nothing is left without a row.
    others = xp.where(fit.df_resid()[..., None, None] > 1, found.others, rss)
    imprecise = la.count(((noise + leverage) * rss > most * others)[..., 0, :]) > 0
    return fit.response.answered & (imprecise | ~la.all(leverage[..., 0, :] <= most))


def _projected(fit: Statistics, model: Model, data: Data, rows: Rows) -> Projection:
    """Without Z, and with arrays (..., n) that no fits share."""
    backend, solution = fit.backend, fit.solution
    growth, found = amplification(backend, solution), project(rows, solution, True, True)
    length = row_block_length(backend, model, data, fit.response.status.shape)
    fits = Dense(backend, model, data, length, clean=True)

    def tidy(found: Projection) -> Projection:
        shape = found.others[..., 0, :].shape
        return tree_map(lambda v: la.broadcast(v[..., 0, :], shape), found._replace(z=None))

    def redo(index: Index) -> Projection:
        some, own = fits.at(index), at(backend, index, solution)
        fix = projection.correction(some, own, at(backend, index, growth))
        return tidy(project_exactly(some.rows(), own, fix, True, True))

    size = fits.fallback_size(copies=16) * length / data.n
    return backend.apply_where(_fails(fit, rows, found, growth), redo, tidy(found), size)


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

    found, keep = _projected(fit, model, data, rows), rows.row_weights()[..., 0, :] > 0
    residuals = xp.where(keep, found.residuals * response.unit[..., None], residuals)
    # Residuals that are all rounding say nothing about the model.
    exact = fit.unexplained <= la.precision(xp, model.dtype).eps ** 2
    untestable = fit.flagged(CONSTANT_Y) | exact
    errors = la.only(
        ~untestable[..., None], rows.own(found.residuals[..., None, :], root=True)[..., 0, :]
    )
    standard = errors / xp.sqrt(xp.where(exact, 1.0, fit.variance))[..., None]
    df, root = fit.positive(fit.df_resid() - 1)[..., None], xp.sqrt(found.rest)
    rstudent = la.divide(errors / root, la.sqrt(xp.maximum(found.others, 0.0) / df))
    gaps = (~keep, found.full, untestable[..., None])
    per_row = PerRow(
        fit.unless(fitted, unknown, void),
        fit.unless(residuals, unknown, unobserved, void),
        fit.unless(xp.where(found.full, 1.0, found.leverage), ~keep, void),
        found.leverage / found.rest,
        fit.unless(standard / root, *gaps),
        fit.unless(rstudent, *gaps, fit.df_resid()[..., None] <= 1),
    )
    return Influence(
        per_row,
        fit.unless(_durbin_watson(backend, standard, keep), untestable | (rows.copies is not None)),
        _breusch_pagan(fit, model, data, rows, standard, untestable),
        _jarque_bera(fit, rows, standard, keep, untestable),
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
    counted = rows.keep if rows.copies is None else rows.copies
    keep = None if counted is None else Operand(counted.mT)
    squares = Data(data.x, Operand((errors * errors)[..., None]), keep)
    auxiliary = Statistics(
        backend, solve(backend, model._replace(intercept=True, omit=False, axis=-1), squares)
    )
    r2, df = auxiliary.r2(), auxiliary.df_model
    statistic = la.finite(r2) * fit.positive(fit.solution.counts.nobs)
    return Test(fit.unless(statistic, untestable, backend.xp.isnan(r2), df <= 0), df, None)


def _jarque_bera(
    fit: Statistics, rows: Rows, errors: Array, keep: Array, untestable: Array
) -> Test:
    xp, n = fit.xp, fit.positive(fit.solution.counts.nobs)
    copies = 1 if rows.copies is None else rows.copies[..., 0, :]
    centred = xp.where(keep, errors - (la.sum(errors * copies) / n)[..., None], 0.0)
    squares = centred * centred * copies
    variance = la.sum(squares) / n
    flat = variance == 0
    variance = xp.where(flat, 1.0, variance)
    skew_squared = (la.dot(squares, centred) / n) ** 2 / variance**3
    excess = la.dot(squares, centred * centred) / n / variance**2 - 3
    statistic = fit.unless(n / 6 * (skew_squared + excess * excess / 4), untestable, flat)
    return Test(statistic, xp.full_like(fit.solution.counts.nobs, 2), None)


def deletion_measure(backend: Backend, name: str, rows: PerRow, rank: Array) -> Array:
    """`cooks` or `dffits`, which follow from the other measures."""
    xp, values = backend.xp, rows.rstandard if name == "cooks" else rows.rstudent
    gap = xp.isnan(values)
    values, odds = xp.where(gap, 0.0, values), xp.where(gap, 0.0, rows.odds)
    if name == "cooks":
        return nan_where(
            backend, gap, values * values * odds / la.cast(xp.maximum(rank, 1), odds.dtype)
        )
    return nan_where(
        backend, gap, xp.where(xp.isinf(values), values, la.finite(values) * la.sqrt(odds))
    )
