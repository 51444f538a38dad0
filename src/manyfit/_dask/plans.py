"""How each kind of result is made from pieces of rows, without ever joining them.

A plan gives a grid of trees. The first pass adds up the pieces' sums, and a second one visits the
pieces again with the fit of all rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._dask import grid
from manyfit._dask.grid import Grid
from manyfit._dask.pieces import overlapping
from manyfit._data import Model
from manyfit._inputs.problem import with_a_row
from manyfit._layouts.merge import Partial
from manyfit._layouts.windows import Windows
from manyfit._lstsq.driver import least_squares
from manyfit._lstsq.fits import Windowing, solve_windows
from manyfit._lstsq.pieces import Summing, added, piece_sums, solve_sums
from manyfit._lstsq.solution import Solution
from manyfit._models import scores, second_pass, summed
from manyfit._models.partial import last_column_only
from manyfit._models.ridge import Errors, RidgeSolution
from manyfit._models.robust import with_cluster_weights, with_estimates
from manyfit._models.sandwich import Covariance
from manyfit._models.second_pass import Piece, Visit
from manyfit._models.summed import Fitted
from manyfit._results.sums import Summed
from manyfit._stats import influence_in_pieces
from manyfit._stats.influence import Diagnosis, Influence
from manyfit._tree import Array, tree_map

bound = functools.partial


class Job(NamedTuple):
    pieces: Grid
    model: Model
    covariance: Covariance | None = None
    groups: int | None = None
    #: Ridge's penalties, in the chunks of the batch.
    per_fit: Grid = None

    @property
    def summing(self) -> Summing:
        return Summing(self.model._replace(axis=-1), self.groups)


class Plan(NamedTuple):
    #: A tree for each fit or, for windows and residuals, each piece. Diagnostics have both.
    build: Callable[[Job], Any]
    #: The number of rows that a piece needs of the one before.
    overlap: float = 0


def _retained(
    summing: Summing, covariance: Covariance | None, backend: Backend, piece: Piece
) -> Piece:
    """With a row, and with the clusters' codes in range."""
    data, (given, groups) = with_a_row(backend, piece.data, piece[1:])
    data, clusters = with_cluster_weights(backend, summing.model, covariance, data, given)
    if groups is not None and covariance is not None:
        # Either kind of code, if it is too large, makes all groups invalid.
        for own, count in zip(given or (), (covariance.size, covariance.second), strict=False):
            groups = backend.xp.where(own >= count, summing.groups, groups)
    return Piece(data, tuple(own[..., None] for own in clusters) or None, groups)


def _sums(summing: Summing, backend: Backend, piece: Piece) -> Partial:
    return piece_sums(backend, summing, piece.data, piece.codes)


def _pieces(job: Job) -> Grid:
    return grid.each(bound(_retained, job.summing, job.covariance), job.pieces)


def _total(job: Job, exact: bool = False) -> Grid:
    summing = job.summing._replace(exact=exact)
    return grid.merged(added, grid.each(bound(_sums, summing), _pieces(job)))


def _fitted(model: Model, backend: Backend, sums: Partial) -> Fitted:
    return summed.fitted(backend, sums, summed.classic(backend, model, sums))


def _visited(
    function: Any, summing: Summing, backend: Backend, led: Any, fitted: Fitted, *more: Any
) -> Any:
    return function(Visit(backend, summing, led[0], fitted, led[1]), *more)


def _second_pass(job: Job, function: Any, fitted: Grid, overlap: int = 0, *more: Grid) -> Grid:
    from manyfit._dask.reread import reread

    pieces = overlapping(reread(_pieces(job), fitted), overlap)
    return grid.each(bound(_visited, function, job.summing), pieces, fitted, *more)


def _plus(backend: Backend, first: Any, second: Any) -> Any:
    return second_pass.total(first, second)


def _as_sums(backend: Backend, sums: Partial) -> Summed:
    return Summed.of(sums)


sums = Plan(lambda job: grid.each(_as_sums, _total(job)))


# Fits


def _meat(covariance: Covariance, visit: Visit, last: bool) -> Any:
    return second_pass.meat_of(visit, covariance, last)


def _robust(
    summing: Summing, covariance: Covariance, backend: Backend, fitted: Fitted, found: Any
) -> Solution:
    if covariance.kind == "AR1":
        rho = scores.autocorrelation(backend, *found)
        return with_estimates(
            backend, fitted.solution, scores.effective(backend, fitted.solution, rho)
        )
    meats = [found]
    if covariance.kind == "cluster":
        ways = zip(found, second_pass.ways_of(covariance), strict=True)
        meats = [second_pass.cluster_meat(backend, summing, *way) for way in ways]
    estimates = (second_pass.sandwich_of(backend, covariance, fitted, meat) for meat in meats)
    return with_estimates(backend, fitted.solution, *estimates)


def _with_covariance(job: Job, covariance: Covariance, fitted: Grid) -> Grid:
    if covariance.kind == "AR1":
        found = grid.merged(_plus, _second_pass(job, second_pass.neighbours_of, fitted, 1))
    elif covariance.kind == "cluster":
        totals = _second_pass(job, bound(second_pass.totals_of, covariance=covariance), fitted)
        found = grid.merged(second_pass.joined_totals, totals)
    else:
        count = job.pieces.shape[-1]
        last = grid.listed([i == count - 1 for i in range(count)], fitted.ndim)
        found = grid.merged(
            _plus, _second_pass(job, bound(_meat, covariance), fitted, covariance.size, last)
        )
    return grid.each(bound(_robust, job.summing, covariance), fitted, found)


def _classic(model: Model, backend: Backend, sums: Partial) -> Solution:
    return summed.classic(backend, model, sums)


def _fit(job: Job, last_only: bool) -> Grid:
    model = job.summing.model
    if job.covariance is None:
        found = grid.each(bound(_classic, model), _total(job))
    else:
        fitted = grid.each(bound(_fitted, model), _total(job, exact=True))
        found = _with_covariance(job, job.covariance, fitted)
    return grid.each(last_column_only, found) if last_only else found


def _overlap(covariance: Covariance | None, grouped: bool) -> float:
    """A group's earlier rows may be anywhere, so lags within groups need all of them."""
    if covariance is None or covariance.kind not in ("HAC", "AR1"):
        return 0
    return math.inf if grouped else covariance.size


def fit(covariance: Covariance | None, last_only: bool = False, grouped: bool = False) -> Plan:
    return Plan(bound(_fit, last_only=last_only), _overlap(covariance, grouped))


# Values for each row


def _residuals(job: Job) -> Grid:
    fitted = grid.each(bound(_fitted, job.summing.model), _total(job))
    return _second_pass(job, second_pass.residuals_of, fitted)


residuals = Plan(_residuals)


def _evidence(backend: Backend, found: Any) -> Any:
    return found[1]


def _solution(backend: Backend, fitted: Fitted) -> Solution:
    return fitted.solution


def _with_tests(model: Model, backend: Backend, solution: Solution, evidence: Any) -> Diagnosis:
    return Diagnosis(solution, influence_in_pieces.tests_of(backend, model, solution, evidence))


def _with_rows(backend: Backend, found: Any, fitted: Fitted) -> Diagnosis:
    return Diagnosis(fitted.solution, Influence(found[0], None, None, None))  # type: ignore[arg-type]


def _diagnose(job: Job) -> tuple[Grid, Grid]:
    model, covariance = job.summing.model, job.covariance
    fitted = grid.each(bound(_fitted, model), _total(job, exact=True))
    found = _second_pass(job, influence_in_pieces.of_piece, fitted, 1)
    evidence = grid.merged(influence_in_pieces.joined, grid.each(_evidence, found))
    solution = (
        grid.each(_solution, fitted)
        if covariance is None
        else _with_covariance(job, covariance, fitted)
    )
    return grid.each(bound(_with_tests, model), solution, evidence), grid.each(
        _with_rows, found, fitted
    )


def diagnose(covariance: Covariance | None) -> Plan:
    return Plan(_diagnose, _overlap(covariance, False))


# Ridge


def _penalised(model: Model, backend: Backend, sums: Partial, alpha: Array) -> RidgeSolution:
    return summed.ridge_of(backend, model, sums, la.asarray(backend, alpha, model.dtype))


def _penalised_fit(model: Model, backend: Backend, sums: Partial, alpha: Array) -> Fitted:
    alpha = la.asarray(backend, alpha, model.dtype)
    return summed.fitted(backend, sums, solve_sums(backend, model, sums, alpha), alpha)


def _with_left_out(backend: Backend, fit: RidgeSolution, found: Any) -> RidgeSolution:
    return fit._replace(errors=Errors(fit.errors.rss, found[0], fit.errors.df, found[1]))


def _ridge(job: Job, loo: bool) -> Grid:
    model, total = job.summing.model, _total(job, exact=loo)
    fits = grid.each(bound(_penalised, model), total, job.per_fit)
    if not loo:
        return fits
    fitted = grid.each(bound(_penalised_fit, model), total, job.per_fit)
    return grid.each(
        _with_left_out, fits, grid.merged(_plus, _second_pass(job, second_pass.left_out_of, fitted))
    )


def ridge(loo: bool) -> Plan:
    return Plan(bound(_ridge, loo=loo))


# Windows


def _in_place(axis: int, lead: int, backend: Backend, solution: Solution) -> Solution:
    last = solution.ndim - 1

    def moved(array: Array) -> Array:
        own = (
            backend.slice(array, lead, array.shape[last] - lead, last)
            if array.shape[last] > 1
            else array
        )
        return backend.xp.moveaxis(own, last, last + 1 + axis)

    return tree_map(moved, solution)


def _windows(windowing: Windowing, backend: Backend, led: tuple[Piece, int]) -> Solution:
    (piece, lead), (model, length, first) = led, windowing
    own = Windowing(model, min(length, piece.data.n), 0 if lead else first)
    return _in_place(model.axis, lead, backend, solve_windows(backend, own, piece.data))


def _expanding(model: Model, backend: Backend, piece: Piece, before: Partial | None) -> Solution:
    windows = Windows(backend, model, piece.data, piece.data.n, before)
    return _in_place(model.axis, 0, backend, least_squares(windows))


def _rolling(job: Job, windowing: Windowing, expanding: bool) -> Grid:
    if not expanding:
        return grid.each(bound(_windows, windowing), overlapping(job.pieces, windowing.length - 1))
    each = grid.each(bound(_sums, job.summing._replace(exact=True)), job.pieces)
    return grid.each(bound(_expanding, windowing.model), job.pieces, grid.before(each, added))


def rolling(windowing: Windowing, expanding: bool) -> Plan:
    return Plan(
        bound(_rolling, windowing=windowing, expanding=expanding),
        0 if expanding else windowing.length - 1,
    )
