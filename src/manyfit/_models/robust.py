"""Robust covariances.

The meat is summed in the orthonormal basis, where the bread is the identity. Nothing is lost to
multiplying ill-conditioned matrices together.
"""

from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Model, Operand
from manyfit._layouts.dense import Dense, row_block_length, row_loads
from manyfit._layouts.groups import Grouping, GroupRows, Groups
from manyfit._layouts.products import Visitable
from manyfit._layouts.rows import Rows
from manyfit._lstsq.fits import solve, solve_groups
from manyfit._lstsq.solution import Sandwich, Solution, scaled_residuals
from manyfit._status import FULL_LEVERAGE, INVALID
from manyfit._tree import Array, tree_map


class Covariance(NamedTuple):
    #: "HC0" to "HC3", "HAC" or "cluster".
    kind: str
    #: The number of lags or of clusters.
    size: int = 0

    @property
    def couples_rows(self) -> bool:
        return self.kind in ("HAC", "cluster")


def basis_and_residuals(rows: Rows, solution: Solution) -> tuple[Array, Array]:
    """Z (..., k, n), and the residuals (..., 1, n) in the response's unit."""
    design = solution.design
    x = rows.x(design.origin)
    return rows.apply(design.live_basis(), x), scaled_residuals(rows, solution, x)


def leverage(rows: Rows, z: Array) -> tuple[Array, Array]:
    """Each row's leverage (..., 1, n), and whether it is 1 up to rounding."""
    values = la.dot(rows.weighted(z).mT, z.mT)[..., None, :]
    return values, values > 1 - la.precision(rows.backend.xp, z.dtype).eps ** 0.5


def _count_clusters(rows: Rows, codes: Array, count: int) -> Array:
    """The number of codes with retained rows."""
    assert rows.keep is not None
    # With retained rows numbered in order, one row of a cluster has its largest number.
    numbers = rows.backend.xp.where(rows.keep, la.arange(rows.backend, rows.n), -1)
    return rows.count(rows.keep & (numbers == rows.cluster_totals(numbers, codes, count, "max")))


def _sums(
    rows: Rows, covariance: Covariance, solution: Solution, codes: Array | None
) -> tuple[Array, Array | None]:
    """The meat, and the number of clusters or of rows with leverage 1."""
    backend, xp, kind = rows.backend, rows.backend.xp, covariance.kind
    z, residuals = basis_and_residuals(rows, solution)
    residuals, count = rows.weighted(residuals), None
    if kind in ("HC2", "HC3"):
        values, full = leverage(rows, z)
        rest = xp.where(full, 1.0, 1 - values)
        residuals, count = residuals / (xp.sqrt(rest) if kind == "HC2" else rest), rows.count(full)
    scores = partners = z * residuals

    if kind == "HAC":
        lags = min(covariance.size, rows.n - 1)
        earlier = rows.earlier(scores, lags)

        def add_lag(i: Any, total: Array) -> Array:
            return total + earlier(i + 1) * la.asarray(
                backend, 2 - 2 * (i + 1) / (covariance.size + 1), z.dtype
            )

        partners = backend.loop(lags, add_lag, scores)
    elif kind == "cluster":
        partners = rows.cluster_totals(scores, codes, covariance.size)
        count = _count_clusters(rows, codes, covariance.size)
    meat = rows.cross(scores, partners)
    return (meat + meat.mT) / 2 if covariance.couples_rows else meat, count


def _sandwich(
    backend: Backend,
    covariance: Covariance,
    fits: Visitable | Rows,
    solution: Solution,
    codes: Array | None,
) -> tuple[Sandwich, Array]:
    """The sandwich, with R's small-sample factors, and the status."""
    xp, kind, status = backend.xp, covariance.kind, solution.response.status
    arguments = (covariance, solution, codes)
    meat, count = (
        _sums(fits, *arguments) if isinstance(fits, Rows) else fits.reduce(_sums, *arguments)
    )

    def ratio(above: Array, below: Array) -> Array:
        above, below = la.cast(above, meat.dtype), la.cast(xp.maximum(below, 1), meat.dtype)
        return (above / below)[..., None, None]

    nobs = solution.counts.nobs
    df_resid = nobs - la.count(~solution.design.aliased)
    if kind == "HC1":
        meat = meat * ratio(nobs, df_resid)
    elif kind == "cluster":
        assert count is not None
        meat = meat * ratio(nobs - 1, df_resid) * ratio(count, count - 1)
    elif count is not None:
        status = status | la.flag((count > 0) & solution.response.answered, FULL_LEVERAGE)
    meat = la.only(solution.response.answered[..., None, None], meat)
    return Sandwich(meat, count if kind == "cluster" else None), status


def _attach(solution: Solution, sandwich: Sandwich, status: Array) -> Solution:
    return solution._replace(sandwich=sandwich, response=solution.response._replace(status=status))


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
) -> tuple[Sandwich, Array]:
    (model, covariance), batch = options, solution.response.status.shape
    length = data.n if covariance.couples_rows else row_block_length(backend, model, data, batch)

    def of_block(data: Data, solution: Solution, codes: Array) -> tuple[Sandwich, Array]:
        fits = Dense(backend, model, data, length, clean=True)
        return _sandwich(backend, covariance, fits, solution, codes)

    loads = [*row_loads(data, length), (batch, (length + covariance.size) * model.k)]
    return backend.map_blocks(of_block, (data, solution, codes), loads, model.dtype)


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
) -> tuple[Sandwich, Array]:
    grouping, covariance = options
    if not covariance.couples_rows:
        fits = Groups(backend, grouping, data, groups, clean=True)
        return _sandwich(backend, covariance, fits, solution, None)
    for by_cluster in (True, False) if codes is not None else (False,):
        order = backend.xp.argsort(codes if by_cluster else groups, stable=True)
        data, groups, codes = tree_map(
            lambda array, order=order: backend.take(array, order, 0), (data, groups, codes)
        )
    return _sandwich(
        backend, covariance, GroupRows(backend, grouping, data, groups, True), solution, codes
    )
