"""Fits with a robust covariance: a second pass over the rows, with its own check."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.base import at
from manyfit._data import Data, Index, Model, Operand
from manyfit._kernels import per_fit
from manyfit._layouts.dense import Dense, row_block_length, row_loads, two_levels
from manyfit._layouts.groups import Grouping, GroupRows, Groups
from manyfit._layouts.products import Visitable, in_pairs, streams
from manyfit._layouts.rows import Rows
from manyfit._lstsq.amplification import Amplification, amplification
from manyfit._lstsq.fits import solve, solve_groups
from manyfit._lstsq.solution import Sandwich, Solution
from manyfit._models import projection
from manyfit._models.projection import Correction, limit, project, project_exactly
from manyfit._models.sandwich import Covariance, Meat, careful_root, meat_of, plain_root
from manyfit._status import FULL_LEVERAGE, INVALID
from manyfit._tree import Array, tree_map

# Sums a function of rows, arguments for each fit and the clusters, over all rows.
Visit = Callable[..., Any]
# All rows of the fits at an index, and their clusters, or None if the rows come in blocks.
Whole = Callable[[Index], tuple[Rows, Array] | None]


class _Found(NamedTuple):
    root: Array
    scale: Array
    tally: Array | None
    params: Array


@functools.lru_cache(maxsize=64)
def _plain_meat(covariance: Covariance) -> Callable[..., tuple[Meat, Array | None]]:
    """A primitive for the meat, and the number of rows whose 1 - h is imprecise."""

    def sums(rows: Rows, solution: Solution, growth: Amplification, codes: Array = None) -> Any:
        found, pivotal = project(rows, solution, covariance.needs_leverage), None
        if covariance.needs_leverage:
            most = limit(rows.backend, found.rest)
            pivotal = rows.count(projection.leverage_loss(rows, found, growth) > most)
        return meat_of(rows, covariance, found, codes), pivotal

    return sums


@per_fit
def _checked(
    backend: Backend,
    covariance: Covariance,
    solution: Solution,
    growth: Amplification,
    meat: Meat,
    pivotal: Array | None,
) -> tuple[_Found, Array]:
    """What plain precision finds, and the fits for which that is not enough."""
    design, response, counts, *_ = solution
    most = limit(backend, response.unit)
    meat = meat._replace(matrix=la.only(response.answered[..., None, None], meat.matrix))
    (root, rank, inverse), scale = plain_root(backend, meat, design.aliased), meat.scale(backend)
    # Rounding errors are squared in the meat, and come in through each residual.
    squared, parts = scale, la.cast(counts.nobs, scale.dtype)
    if covariance.kind == "cluster":
        squared, parts = la.largest(la.diagonal(meat.matrix)), la.cast(meat.tally, scale.dtype)
    elif covariance.kind == "HAC":
        parts = backend.xp.maximum(parts / (covariance.size + 1), 1.0)
    noise, inverse = scale + growth.terms * growth.loss / parts, inverse / root.shape[-1]
    passes = (squared * inverse <= most / 4) & (noise * inverse <= most**2)
    regular = rank == la.count(~design.aliased)
    if covariance.kind == "cluster" and scale.dtype != backend.float32:
        # Few clusters make the meat singular. Its rank is known, but more of it counts as noise.
        scale = backend.xp.where(regular, scale, scale * most**2)
        regular = regular | (rank + 1 == meat.tally)
    failed = ~(passes & regular) & (response.unexplained > 0)
    failed = failed if pivotal is None else failed | (pivotal > 0)
    count = None if meat.tally is None else la.broadcast(meat.tally, failed.shape)
    return _Found(root, scale, count, la.copy(response.params)), failed & response.answered


def _careful(
    covariance: Covariance,
    fits: Visitable,
    whole: tuple[Rows, Array] | None,
    solution: Solution,
    growth: Amplification,
) -> _Found:
    backend, k, leverage = fits.backend, fits.model.k, covariance.needs_leverage
    fix = projection.correction(fits, solution, growth)
    found = None if whole is None else project_exactly(whole[0], solution, fix, leverage)

    @in_pairs
    def sums(rows: Rows, solution: Solution, fix: Correction, mixing: Array) -> Meat:
        return meat_of(
            rows, covariance, project_exactly(rows, solution, fix, leverage), None, mixing
        )

    def meat_under(mixing: Array) -> Meat:
        if whole is None or found is None:
            return fits.reduce(sums, solution, fix, mixing)
        return meat_of(whole[0], covariance, found, whole[1], mixing)

    eye = la.broadcast(la.eye(backend, k, fits.model.dtype), (*fix.step.shape, k))
    root, meat = careful_root(backend, meat_under, eye)
    count = None if meat.tally is None else la.broadcast(meat.tally, root.shape[:-2])
    return _Found(root, meat.scale(backend), count, projection.exact_params(backend, solution, fix))


def _with_sandwich(
    covariance: Covariance,
    fits: Visitable,
    visit: Visit,
    whole: Whole,
    solution: Solution,
    picks: bool = True,
) -> tuple[Sandwich, Array, Array]:
    """The sandwich, and the response's `params` and `status`.

    Unless it `picks` the fits that fail, one failure has all of them redone.
    """
    backend, kind, response = fits.backend, covariance.kind, solution.response
    xp, growth = backend.xp, amplification(backend, solution)
    meat = visit(_plain_meat(covariance), solution, growth)
    found, failed = _checked(backend, covariance, solution, growth, *meat)

    def redo(index: Index) -> _Found:
        return _careful(
            covariance, fits.at(index), whole(index), *at(backend, index, (solution, growth))
        )

    root, scale, count, params = backend.apply_where(
        failed if picks else xp.any(failed), redo, found, fits.fallback_size(copies=16)
    )

    def ratio(above: Array, below: Array) -> Array:
        return la.cast(xp.maximum(above, 1), root.dtype) / la.cast(xp.maximum(below, 1), root.dtype)

    # R's small-sample factors.
    nobs, status = solution.counts.nobs, response.status
    df_resid, factor = nobs - la.count(~solution.design.aliased), xp.ones_like(scale)
    if kind == "HC1":
        factor = xp.sqrt(ratio(nobs, df_resid))
    elif kind == "cluster":
        factor = xp.sqrt(ratio(nobs - 1, df_resid) * ratio(count, count - 1))  # type: ignore[operator]
    elif count is not None:
        status = status | la.flag((count > 0) & response.answered, FULL_LEVERAGE)
    eps, varies = la.precision(xp, root.dtype).eps, response.answered & (response.unexplained > 0)
    root = xp.where(varies[..., None, None], root * factor[..., None, None], 0.0)
    # If the residuals are all rounding, so is every variance, and none is singled out.
    imperfect = varies & (response.unexplained > (4 * eps) ** 2 * growth.uncentred)
    noise = xp.where(imperfect, 32 * eps * xp.sqrt(scale) * factor, 0.0)
    return Sandwich(root, noise, count if kind == "cluster" else None), params, status


def _attach(solution: Solution, sandwich: Sandwich, params: Array, status: Array) -> Solution:
    response = solution.response._replace(params=params, status=status)
    return solution._replace(sandwich=sandwich, response=response)


def with_cluster_weights(
    backend: Backend, model: Model, covariance: Covariance | None, data: Data, codes: Array | None
) -> tuple[Data, Array | None]:
    """A negative code acts as weight 0, and one out of range as a negative weight."""
    if covariance is None or codes is None:
        return data, None
    xp, codes = backend.xp, la.cast(codes, backend.default_int)
    given = data.weights or Operand(la.full(backend, (1,) * codes.ndim, 1, model.dtype))
    weights = xp.where(codes >= covariance.size, -1.0, la.cast(given.values, model.dtype))
    weights = Operand(xp.where(codes < 0, 0.0, weights), None, given.missing)
    inside = (codes >= 0) & (codes < covariance.size)
    return data._replace(weights=weights), xp.where(inside, codes, 0)[..., 0]


def fit_dense(
    backend: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Array | None
) -> Solution:
    """`solve`, with the sandwich if the covariance is not None. `clusters` are (..., n, 1)."""
    data, codes = with_cluster_weights(backend, *options, data, clusters)
    solution = solve(backend, options[0], data)
    if options[1] is None:
        return solution
    return _attach(
        solution, *backend.run_blocked(_dense, options, data.ndim, data, solution, codes)
    )


def _dense(
    backend: Backend,
    options: tuple[Model, Covariance],
    data: Data,
    solution: Solution,
    codes: Array,
) -> Any:
    (model, covariance), batch = options, solution.response.status.shape
    length = data.n if covariance.couples_rows else row_block_length(backend, model, data, batch)

    loads = [*row_loads(data, length), (batch, (length + covariance.size) * model.k)]
    streamed = streams(backend, model) and not covariance.couples_rows
    outer, inner = two_levels(backend, loads, (batch, 2 * model.k**2), streamed)

    def of_block(fits: Dense, solution: Solution, codes: Array) -> Any:
        def visit(function: Visit, *arguments: Any) -> Any:
            def of_rows(some: Dense, *rest: Any) -> Any:
                if covariance.couples_rows:
                    return function(some.rows(), *rest)
                return some.reduce(function, *rest)

            return fits.map_fits(of_rows, (*arguments, codes), inner)

        def whole(index: Index) -> tuple[Rows, Array] | None:
            return (fits.at(index).rows(), at(backend, index, codes)) if length >= data.n else None

        return _with_sandwich(covariance, fits, visit, whole, solution)

    return Dense(backend, model, data, length, clean=True).map_fits(
        of_block, (solution, codes), outer
    )


def fit_groups(
    backend: Backend,
    options: tuple[Grouping, Covariance | None],
    data: Data,
    clusters: Array | None,
    groups: Array,
) -> Solution:
    """The same for `solve_groups`."""
    grouping, covariance = options
    data, codes = with_cluster_weights(backend, grouping.model, covariance, data, clusters)
    solution = solve_groups(backend, grouping, data, groups)
    if covariance is None:
        return solution
    if clusters is not None:
        solution = solution.flagged(backend.xp.any(clusters >= covariance.size), INVALID)
    arguments = ((grouping, covariance), None, data, solution, groups, codes)
    return _attach(solution, *backend.local().run_blocked(_grouped, *arguments))


def _grouped(
    backend: Backend,
    options: tuple[Grouping, Covariance],
    data: Data,
    solution: Solution,
    groups: Array,
    codes: Array,
) -> Any:
    grouping, covariance = options
    if not covariance.couples_rows:
        fits = Groups(backend, grouping, data, groups, clean=True)
        return _with_sandwich(covariance, fits, fits.reduce, lambda _: None, solution)
    for by_cluster in (True, False) if codes is not None else (False,):
        order = backend.xp.argsort(codes if by_cluster else groups, stable=True)
        data, groups, codes = tree_map(
            lambda array, order=order: backend.take(array, order, 0), (data, groups, codes)
        )
    fits = Groups(backend, grouping, data, groups, clean=True)

    def whole(index: Index) -> tuple[Rows, Array]:
        if index is None:
            return GroupRows(backend, grouping, data, groups, True), codes
        rows, places = fits.at(index).rows()
        return rows, None if codes is None else codes[places]

    def visit(function: Visit, *arguments: Any) -> Any:
        return function(whole(None)[0], *arguments, codes)

    # Only the host can pick out a number of rows that depends on the data.
    return _with_sandwich(covariance, fits, visit, whole, solution, picks=backend.on_host)
