"""Robust covariances.

The meat is summed in the orthonormal basis, where the bread is the identity. Nothing is lost to
multiplying ill-conditioned matrices together.
"""

from typing import Any, NamedTuple

from manyfit._backends import Backend
from manyfit._solver.data import Data, Model, Operand
from manyfit._solver.dense import solve
from manyfit._solver.groups import Grouping, GroupPiece, GroupRows, solve_groups
from manyfit._solver.piece import Piece
from manyfit._solver.precision import precision
from manyfit._solver.rows import DenseRows, Rows, dense_piece_length, row_loads
from manyfit._solver.solution import Sandwich, Solution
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


def basis_and_residuals(piece: Piece, solution: Solution) -> tuple[Array, Array]:
    """Z (..., k, n), and the residuals (..., 1, n) in the response's unit."""
    design, response = solution[:2]
    x = piece.x(design.origin)
    return piece.combine(design.live_basis(piece.be), x), piece.residuals(design, response, x)


def leverage(piece: Piece, z: Array) -> tuple[Array, Array]:
    """Each row's leverage (..., 1, n), and whether it is 1 up to rounding."""
    be = piece.be
    values = be.dot(piece.weighted(z).mT, z.mT)[..., None, :]
    return values, values > 1 - precision(be.xp, z.dtype).eps ** 0.5


def _sums(
    piece: Piece, covariance: Covariance, solution: Solution, codes: Array | None
) -> tuple[Array, Array | None]:
    """The meat, and the number of clusters or of rows with leverage 1."""
    be, xp, kind = piece.be, piece.be.xp, covariance.kind
    z, residuals = basis_and_residuals(piece, solution)
    residuals, count = piece.weighted(residuals), None
    if kind in ("HC2", "HC3"):
        values, full = leverage(piece, z)
        rest = xp.where(full, 1.0, 1 - values)
        residuals, count = residuals / (xp.sqrt(rest) if kind == "HC2" else rest), piece.count(full)
    scores = partners = z * residuals

    if kind == "HAC":
        lags = min(covariance.size, piece.n - 1)
        earlier = piece.earlier(scores, lags)

        def add_lag(i: Any, total: Array) -> Array:
            return total + earlier(i + 1) * be.scalar(2 - 2 * (i + 1) / (covariance.size + 1), z)

        partners = be.loop(lags, add_lag, scores)
    elif kind == "cluster":
        partners = piece.cluster_totals(scores, codes, covariance.size)
        assert piece.keep is not None
        count = piece.count_clusters(codes, covariance.size)
    meat = piece.cross(scores, partners)
    return (meat + meat.mT) / 2 if covariance.couples_rows else meat, count


def _sandwich(
    be: Backend, covariance: Covariance, rows: Rows, solution: Solution, codes: Array | None
) -> tuple[Sandwich, Array]:
    """The sandwich, with R's small-sample factors, and the status."""
    xp, kind, status = be.xp, covariance.kind, solution.response.status
    meat, count = rows.reduce(lambda piece: _sums(piece, covariance, solution, codes))

    def ratio(above: Array, below: Array) -> Array:
        above, below = be.cast(above, meat.dtype), be.cast(xp.maximum(below, 1), meat.dtype)
        return (above / below)[..., None, None]

    nobs = solution.tally.nobs
    df_resid = nobs - be.count(~solution.design.aliased)
    if kind == "HC1":
        meat = meat * ratio(nobs, df_resid)
    elif kind == "cluster":
        assert count is not None
        meat = meat * ratio(nobs - 1, df_resid) * ratio(count, count - 1)
    elif count is not None:
        status = status | be.flag((count > 0) & solution.response.answered, FULL_LEVERAGE)
    meat = be.only(solution.response.answered[..., None, None], meat)
    return Sandwich(meat, count if kind == "cluster" else None), status


def _attach(solution: Solution, sandwich: Sandwich, status: Array) -> Solution:
    return solution._replace(sandwich=sandwich, response=solution.response._replace(status=status))


def with_cluster_weights(
    be: Backend, model: Model, covariance: Covariance | None, data: Data, codes: Array | None
) -> tuple[Data, Array | None]:
    """A negative code acts as weight 0, and one out of range as a negative weight."""
    if covariance is None or codes is None:
        return data, None
    xp, codes = be.xp, be.cast(codes, be.default_int)
    given = data.weights or Operand(be.full((1,) * codes.ndim, 1, model.dtype))
    weights = xp.where(codes >= covariance.size, -1.0, be.cast(given.values, model.dtype))
    weights = Operand(xp.where(codes < 0, 0.0, weights), None, given.missing)
    inside = (codes >= 0) & (codes < covariance.size)
    return data._replace(weights=weights), xp.where(inside, codes, 0)[..., 0]


def fit_dense(
    be: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Array | None
) -> Solution:
    """`solve`, with the sandwich if the covariance is not None. `clusters` are (..., n, 1)."""
    data, codes = with_cluster_weights(be, *options, data, clusters)
    solution = solve(be, options[0], data)
    if options[1] is None:
        return solution
    return _attach(solution, *be.run_blocked(_dense, options, data.ndim, data, solution, codes))


def _dense(
    be: Backend, options: tuple[Model, Covariance], data: Data, solution: Solution, codes: Array
) -> tuple[Sandwich, Array]:
    (model, covariance), batch = options, solution.response.status.shape
    length = data.n if covariance.couples_rows else dense_piece_length(be, model, data, batch)

    def of_block(data: Data, solution: Solution, codes: Array) -> tuple[Sandwich, Array]:
        rows = DenseRows(be, model, data, length, clean=True)
        return _sandwich(be, covariance, rows, solution, codes)

    loads = [*row_loads(data, length), (batch, (length + covariance.size) * model.k)]
    return be.map_blocks(of_block, (data, solution, codes), loads, model.dtype)


def fit_groups(
    be: Backend,
    options: tuple[Grouping, Covariance | None],
    data: Data,
    clusters: Array | None,
    groups: Array,
) -> Solution:
    """The same for `solve_groups`."""
    grouping, covariance = options
    data, codes = with_cluster_weights(be, grouping.model, covariance, data, clusters)
    solution = solve_groups(be, grouping, data, groups)
    if covariance is None:
        return solution
    if clusters is not None:
        status = solution.response.status | be.flag(be.xp.any(clusters >= covariance.size), INVALID)
        solution = solution._replace(response=solution.response._replace(status=status))
    arguments = ((grouping, covariance), None, data, solution, groups, codes)
    return _attach(solution, *be.local().run_blocked(_grouped, *arguments))


def _grouped(
    be: Backend,
    options: tuple[Grouping, Covariance],
    data: Data,
    solution: Solution,
    groups: Array,
    codes: Array,
) -> tuple[Sandwich, Array]:
    grouping, covariance = options
    if not covariance.couples_rows:
        rows = GroupRows(be, grouping, data, groups, clean=True)
        return _sandwich(be, covariance, rows, solution, None)
    for by_cluster in (True, False) if codes is not None else (False,):
        order = be.xp.argsort(codes if by_cluster else groups, stable=True)
        data, groups, codes = tree_map(
            lambda array, order=order: be.take(array, order, 0), (data, groups, codes)
        )
    return _sandwich(be, covariance, GroupPiece(be, grouping, data, groups, True), solution, codes)
