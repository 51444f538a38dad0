"""Residuals, influence measures and tests of the residuals. No n x n matrix is formed."""

from typing import Any, NamedTuple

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


class Moments(NamedTuple):
    """Of the errors. The last three are sums of powers about the mean."""

    count: Array
    mean: Array
    squares: Array
    cubes: Array
    fourths: Array


def unadjusted(solution: Solution) -> Solution:
    """Diagnostics take the variance from RSS, whatever the covariance."""
    counts = solution.counts._replace(absolute=None)
    return solution._replace(sandwich=None, effective=None, counts=counts)


def diagnose(
    backend: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Clusters
) -> Diagnosis:
    solution = fit_dense(backend, options, data, clusters)
    data, _ = with_cluster_weights(backend, *options, data, clusters)
    plain = unadjusted(solution)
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
    fit, rows = Statistics(backend, solution), Rows(backend, model, data, clean=True)
    values, errors = per_row(fit, model, data, rows, _projected(fit, model, data, rows))
    auxiliary = solve(backend, *auxiliary_problem(model, data, rows, errors))
    sums = squared_steps(rows, errors), moments_of(rows, errors)
    return with_tests(fit, model, values, *sums, auxiliary)


def _is_exact(fit: Statistics) -> Array:
    """Residuals that are all rounding say nothing about the model."""
    return fit.unexplained <= la.precision(fit.xp, fit.dtype).eps ** 2


def per_row(
    fit: Statistics, model: Model, data: Data, rows: Rows, found: Projection
) -> tuple[PerRow, Array]:
    """With the errors: the weighted residuals over their deviation."""
    backend, xp, (design, response) = fit.backend, fit.xp, fit.solution[:2]
    void, keep = fit.flagged()[..., None], rows.row_weights()[..., 0, :] > 0
    assert data.y is not None

    columns, unknown = new_rows(backend, design, data.x, response.unit)
    shifted_fit = plane(backend, None, shifted_params(design, response), columns)
    fitted = shifted_fit if response.origin is None else shifted_fit + response.origin[..., None]
    unobserved = ~xp.isfinite(data.y.parts(xp, model.dtype)[0][..., 0])
    if data.y.missing is not None:
        unobserved = unobserved | data.y.missing[..., 0]
    residuals = rows.all_y(response.origin)[..., 0, :] - shifted_fit

    residuals = xp.where(keep, found.residuals * response.unit[..., None], residuals)
    exact = _is_exact(fit)
    untestable = fit.flagged(CONSTANT_Y) | exact
    errors = la.only(
        ~untestable[..., None], rows.own(found.residuals[..., None, :], root=True)[..., 0, :]
    )
    standard = errors / xp.sqrt(xp.where(exact, 1.0, fit.variance))[..., None]
    df, root = fit.positive(fit.df_resid() - 1)[..., None], xp.sqrt(found.rest)
    rstudent = la.divide(errors / root, la.sqrt(xp.maximum(found.others, 0.0) / df))
    gaps = (~keep, found.full, untestable[..., None])
    values = PerRow(
        fit.unless(fitted, unknown, void),
        fit.unless(residuals, unknown, unobserved, void),
        fit.unless(xp.where(found.full, 1.0, found.leverage), ~keep, void),
        found.leverage / found.rest,
        fit.unless(standard / root, *gaps),
        fit.unless(rstudent, *gaps, fit.df_resid()[..., None] <= 1),
    )
    return values, standard


def squared_steps(rows: Rows, errors: Array) -> Array:
    keep = rows.row_weights()[..., 0, :] > 0
    pairs = keep[..., 1:] & keep[..., :-1]
    steps = rows.backend.xp.where(pairs, errors[..., 1:] - errors[..., :-1], 0.0)
    return la.dot(steps, steps)


def moments_of(rows: Rows, errors: Array) -> Moments:
    xp, weights = rows.backend.xp, rows.row_weights()[..., 0, :]
    copies = la.cast(weights > 0, errors.dtype) if rows.copies is None else weights
    count = la.sum(copies)
    mean = la.dot(errors, copies) / xp.maximum(count, 1.0)
    centred = errors - mean[..., None]
    squares = centred * centred * copies
    higher = la.dot(squares, centred), la.dot(squares, centred * centred)
    return Moments(count + 0 * mean, mean, la.sum(squares), *higher)


def auxiliary_model(model: Model) -> Model:
    return model._replace(intercept=True, omit=False, axis=-1)


def auxiliary_problem(model: Model, data: Data, rows: Rows, errors: Array) -> tuple[Model, Data]:
    """The squared errors on X and a constant. Breusch and Pagan's statistic is its n R²."""
    counted = rows.row_weights() > 0 if rows.copies is None else rows.copies
    squares = Operand((errors * errors)[..., None])
    return auxiliary_model(model), Data(data.x, squares, Operand(counted.mT))


def with_tests(
    fit: Statistics, model: Model, rows: Any, steps: Array, moments: Moments, auxiliary: Solution
) -> Influence:
    xp, n = fit.xp, fit.positive(fit.solution.counts.nobs)
    untestable = fit.flagged(CONSTANT_Y) | _is_exact(fit)
    ratio = la.divide(steps, moments.squares + n * moments.mean**2)
    durbin_watson = fit.unless(ratio, untestable | (model.weight_type == "frequency"))

    spread = Statistics(fit.backend, auxiliary)
    r2, df = spread.r2(), spread.df_model
    breusch_pagan = fit.unless(la.finite(r2) * n, untestable, xp.isnan(r2), df <= 0)

    flat = moments.squares == 0
    variance = xp.where(flat, 1.0, moments.squares / n)
    skew_squared = (moments.cubes / n) ** 2 / variance**3
    excess = moments.fourths / n / variance**2 - 3
    jarque_bera = fit.unless(n / 6 * (skew_squared + excess * excess / 4), untestable, flat)
    two = xp.full_like(fit.solution.counts.nobs, 2)
    return Influence(
        rows, durbin_watson, Test(breusch_pagan, df, None), Test(jarque_bera, two, None)
    )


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
