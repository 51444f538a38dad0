"""Fits with a covariance that is not the classic one, on each layout."""

from collections.abc import Callable
from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.base import at
from manyfit._data import Data, Index, Model, Origins
from manyfit._kernels import fused
from manyfit._layouts.dense import Dense, row_block_length, row_loads, two_levels
from manyfit._layouts.groups import Grouping, GroupRows, Groups
from manyfit._layouts.products import streams
from manyfit._layouts.rows import Rows
from manyfit._lstsq.fits import solve, solve_groups
from manyfit._lstsq.solution import Sandwich, Solution, combinations
from manyfit._models import codes as coding
from manyfit._models.given import with_constant
from manyfit._models.sandwich import Covariance
from manyfit._models.scores import Estimate, Visit, estimate
from manyfit._status import INVALID
from manyfit._tree import Array, tree_map

# The codes (..., n, 1) of each way of clustering.
Clusters = tuple[Array, ...] | None


def with_cluster_weights(
    backend: Backend, model: Model, covariance: Covariance | None, data: Data, clusters: Clusters
) -> tuple[Data, tuple[Array, ...]]:
    """The data without the rows that their codes remove, and codes (..., n) that are in range."""
    if covariance is None or not clusters:
        return data, ()
    codes = tuple(la.cast(own, backend.default_int)[..., 0] for own in clusters)
    if covariance.tidy:
        return data, codes
    return coding.as_weights(backend, model, data, codes, covariance[1 : 1 + len(codes)])  # type: ignore[arg-type]


def with_estimates(
    backend: Backend, solution: Solution, first: Estimate, *more: Estimate
) -> Solution:
    """Two-way clusters have `more`: those of the second way, and of both at once."""
    sandwich: Any = first.sandwich
    if more:
        second, overlap = (own.sandwich or sandwich for own in more)
        clusters = backend.xp.minimum(sandwich.clusters, second.clusters)
        root = la.stack([sandwich.root, second.root])
        sandwich = Sandwich(root, sandwich.noise + second.noise, clusters, overlap.root)
    response = solution.response._replace(params=first.params, status=first.status)
    return solution._replace(sandwich=sandwich, effective=first.effective, response=response)


def _with_estimate(
    backend: Backend,
    covariance: Covariance,
    solution: Solution,
    codes: tuple[Array, ...],
    find: Callable[[Covariance, Array], Estimate],
) -> Solution:
    ways = [(covariance, codes[0] if codes else None)]
    if len(codes) == 2:
        both, count = coding.crossed(backend, codes, (covariance.size, covariance.second))
        ways += [
            (Covariance("cluster", covariance.second), codes[1]),
            (Covariance("cluster", count), both),
        ]
    return with_estimates(backend, solution, *(find(*way) for way in ways))


def fit_dense(
    backend: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Clusters
) -> Solution:
    """`solve`, with that covariance if it is not None."""
    (model, covariance), (data, codes) = (
        options,
        with_cluster_weights(backend, *options, data, clusters),
    )
    solution = solve(backend, model, data)
    solution = with_constant(backend, solution) if model.given else solution

    def find(covariance: Covariance, codes: Array) -> Estimate:
        return backend.run_blocked(_dense, (model, covariance), data.ndim, data, solution, codes)

    return (
        solution
        if covariance is None
        else _with_estimate(backend, covariance, solution, codes, find)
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

    loads = [
        *row_loads(data, length),
        (batch, (length + covariance.size * (codes is not None)) * model.k),
    ]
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

        sums = None
        if backend.reads_in_place:
            origins = Origins(solution.design.origin, solution.response.origin)
            matrix = combinations(solution, solution.response.unit)
            sums = fused(
                "score_products", backend, model, fits.data, covariance, origins, matrix, codes
            )
        return estimate(covariance, fits, visit, whole, solution, sums=sums)

    return Dense(backend, model, data, length, clean=True).map_fits(
        of_block, (solution, codes), outer
    )


def fit_groups(
    backend: Backend,
    options: tuple[Grouping, Covariance | None],
    data: Data,
    clusters: Clusters,
    groups: Array,
) -> Solution:
    """The same for `solve_groups`."""
    grouping, covariance = options
    data, codes = with_cluster_weights(backend, grouping.model, covariance, data, clusters)
    solution = solve_groups(backend, grouping, data, groups)
    if covariance is None:
        return solution
    for own, count in zip(clusters or (), covariance[1:3], strict=False):
        solution = solution.flagged(backend.xp.any(own >= count), INVALID)

    def find(covariance: Covariance, codes: Array) -> Estimate:
        options = (grouping, covariance)
        return backend.local().run_blocked(_grouped, options, None, data, solution, groups, codes)

    return _with_estimate(backend, covariance, solution, codes, find)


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
        return estimate(covariance, fits, fits.reduce, lambda _: None, solution)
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
    return estimate(covariance, fits, visit, whole, solution, picks=backend.on_host)
