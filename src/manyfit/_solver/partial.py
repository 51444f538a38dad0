"""One slope after adjusting for covariates.

Where x and y share their rows' weights, the covariates are projected out of each once. All pairs
are then one matrix product, whatever the number of covariates.
"""

import math

from manyfit._backends import Backend
from manyfit._backends.blocks import footprint
from manyfit._solver.data import Data, Model, Operand, has_gaps
from manyfit._solver.dense import solve
from manyfit._solver.fast import origin_squares
from manyfit._solver.piece import Piece
from manyfit._solver.precision import precision
from manyfit._solver.robust import Covariance, fit_dense
from manyfit._solver.rows import row_loads
from manyfit._solver.solution import Absorbed, Design, Sandwich, Solution, shifted_params
from manyfit._status import CONSTANT_Y, VOID
from manyfit._tree import Array, batch_shape

# Remainders are kept for this many blocks of rows, so that few are computed more than once.
BLOCKS_PER_PROJECTION = 4


def _absorbed(be: Backend, solution: Solution, k: int) -> Absorbed:
    """What the first `k` columns leave in the statistics."""
    first, live = int(solution.intercept), ~solution.design.aliased[..., :k]
    effects = solution.response.effects[..., first:k]
    explained = solution.response.unit * be.sqrt(be.dot(effects, effects))
    return Absorbed(be.count(live), be.count(live[..., first:]), ~be.all(live), explained)


def last_column_only(be: Backend, solution: Solution) -> Solution:
    """Absorb all other columns. The basis is triangular, so the last one stands alone."""
    design, response, tally, sandwich, _ = solution
    if sandwich is not None:
        sandwich = Sandwich(be.copy(sandwich.meat[..., -1:, -1:]), sandwich.clusters)
    params, effects = be.copy(response.params[..., -1:]), be.copy(response.effects[..., -1:])
    return Solution(
        Design(None, be.copy(design.basis[..., -1:, -1:]), design.aliased[..., -1:]),
        response._replace(origin=None, params=params, effects=effects),
        tally,
        sandwich,
        _absorbed(be, solution, design.aliased.shape[-1] - 1),
    )


def fit_partial(
    be: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Array | None
) -> Solution:
    """`fit_dense` for `data.x` = (covariates, x), with all columns but the last absorbed."""
    return be.run_blocked(_fit, options, data.ndim, data, clusters)


def _fit(
    be: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Array | None
) -> Solution:
    model, covariance = options
    if covariance is None and not has_gaps(model, data) and model.k > 1:
        loads = [(shape, size / BLOCKS_PER_PROJECTION) for shape, size in row_loads(data, data.n)]
        if not be.is_unbounded and footprint(loads) > be.budget(model.dtype):
            # Each block's results are then held apart from the whole, so they count too.
            loads.append((data.batch, 3 / BLOCKS_PER_PROJECTION))
        return be.map_blocks(
            lambda block: _projected(be, model, block), (data,), loads, model.dtype
        )

    def of_block(data: Data, clusters: Array | None) -> Solution:
        return last_column_only(be, fit_dense(be, options, data, clusters))

    loads = [(batch_shape((data, clusters), data.ndim), model.k**2)]
    return be.map_blocks(of_block, (data, clusters), loads, model.dtype)


def _remainder(be: Backend, model: Model, data: Data) -> tuple[Solution, Array]:
    """The fit of y on the covariates, and its residuals (..., n)."""

    def of_block(data: Data, solution: Solution) -> Array:
        design, response = solution[:2]
        piece = Piece(be, model, data, clean=True)
        residuals = piece.residuals(design, response, piece.x(design.origin))[..., 0, :]
        return residuals * be.xp.where(response.answered, response.unit, 0.0)[..., None]

    solution = solve(be, model, data)
    residuals = be.map_blocks(of_block, (data, solution), row_loads(data, data.n), model.dtype)
    return solution, residuals


def _is_noise(be: Backend, model: Model, data: Data, solution: Solution, exact: bool) -> Array:
    """The careful pass's rule for aliasing, applied to y as one more column."""
    design, response = solution[:2]
    piece = Piece(be, model, data._replace(y=None))
    norms, unit = be.norm(piece.whitened(piece.x(design.origin))), response.unit[..., None]
    terms = shifted_params(be, design, response) * norms / unit
    noise = 1 + be.dot(terms, terms)
    if design.origin is not None and response.origin is not None:
        origins = be.join([design.origin * response.params[..., 1:], response.origin[..., None]])
        columns = model._replace(exact=(*model.exact, exact))
        noise = noise + be.sum(origin_squares(be, columns, origins / unit, norms[..., 0] ** 2))
    return response.unexplained <= precision(be.xp, model.dtype).aliasing ** 2 * noise


def _projected(be: Backend, model: Model, data: Data) -> Solution:
    xp, (covariates, x) = be.xp, data.x
    adjusting = model._replace(exact=model.exact[:-1])
    x_data, y_data = Data((covariates,), x, data.weights), Data((covariates,), data.y, data.weights)
    (x_fit, x_rest), (y_fit, y_rest) = (_remainder(be, adjusting, d) for d in (x_data, y_data))
    x_void, y_void = (fit.response.status & VOID for fit in (x_fit, y_fit))
    aliased = _is_noise(be, adjusting, x_data, x_fit, model.exact[-1]) & (x_void == 0)

    # A penalty on a column of zeros takes an aliased x out without failing each of its pairs.
    unused = aliased | (x_void != 0)
    pairs = Data(
        (Operand(xp.where(unused[..., None], 0.0, x_rest)[..., None]),),
        Operand(xp.where((y_void != 0)[..., None], math.nan, y_rest)[..., None]),
        data.weights,
    )
    slope = Model(False, False, model.dtype, (True,))
    solution = solve(be, slope, pairs, be.cast(unused, model.dtype))

    # Flags that the pairs merely inherit are replaced by their causes.
    inherited = xp.where(y_void != 0, VOID | CONSTANT_Y, xp.full_like(y_void, CONSTANT_Y))
    status = solution.response.status & ~inherited | y_fit.response.status & (VOID | CONSTANT_Y)
    return solution._replace(
        design=solution.design._replace(aliased=aliased[..., None]),
        response=solution.response._replace(status=status | x_void),
        absorbed=_absorbed(be, y_fit, adjusting.k),
    )
