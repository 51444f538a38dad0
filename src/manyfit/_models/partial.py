"""One slope after adjusting for covariates.

Where x and y share their rows' weights, the covariates are projected out of each once. All pairs
are then one matrix product, whatever the number of covariates.
"""

import math

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.blocks import footprint
from manyfit._data import Data, Model, Operand, design_batch, has_gaps
from manyfit._layouts.dense import row_loads
from manyfit._layouts.rows import Rows
from manyfit._lstsq.check import rounding_noise
from manyfit._lstsq.fits import solve
from manyfit._lstsq.solution import (
    Absorbed,
    Design,
    Solution,
    level_of,
    scaled_residuals,
    shifted_params,
)
from manyfit._models.robust import Clusters, fit_dense
from manyfit._models.sandwich import Covariance
from manyfit._status import CONSTANT_Y, VOID
from manyfit._tree import Array, batch_shape, tree_map

# Remainders are kept for this many blocks of rows, so that few are computed more than once.
BLOCKS_PER_PROJECTION = 4


def _absorbed(backend: Backend, solution: Solution, k: int) -> Absorbed:
    """What the first `k` columns leave in the statistics."""
    first, live = int(solution.intercept), ~solution.design.aliased[..., :k]
    effects = solution.response.effects[..., first:k]
    explained = solution.response.unit * la.sqrt(la.dot(effects, effects))
    return Absorbed(
        la.count(live), la.count(live[..., first:]), ~la.all(live), explained, level_of(solution)
    )


def last_column_only(backend: Backend, solution: Solution) -> Solution:
    """Absorb all other columns. The basis is triangular, so the last one stands alone."""
    design, response, counts, sandwich, *_ = solution
    if sandwich is not None:
        root, minus = tree_map(
            lambda root: la.norm(root[..., -1])[..., None, None], (sandwich.root, sandwich.minus)
        )
        sandwich = sandwich._replace(root=root, minus=minus)
    params, effects = la.copy(response.params[..., -1:]), la.copy(response.effects[..., -1:])
    return Solution(
        Design(None, la.copy(design.basis[..., -1:, -1:]), design.aliased[..., -1:]),
        response._replace(origin=None, params=params, effects=effects),
        counts,
        sandwich,
        _absorbed(backend, solution, design.aliased.shape[-1] - 1),
        solution.effective,
    )


def fit_partial(
    backend: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Clusters
) -> Solution:
    """`fit_dense` for `data.x` = (covariates, x), with all columns but the last absorbed."""
    return backend.run_blocked(_fit, options, data.ndim, data, clusters)


def _fit(
    backend: Backend, options: tuple[Model, Covariance | None], data: Data, clusters: Clusters
) -> Solution:
    model, covariance = options
    if covariance is None and not has_gaps(model, data) and model.k > 1:
        loads = [(shape, size / BLOCKS_PER_PROJECTION) for shape, size in row_loads(data, data.n)]
        if footprint(loads) > backend.budget(model.dtype):
            # Each block's results are then held apart from the whole, so they count too.
            loads.append((data.batch, 3 / BLOCKS_PER_PROJECTION))
        return backend.map_blocks(
            lambda block: _projected(backend, model, block), (data,), loads, model.dtype
        )

    def of_block(data: Data, clusters: Clusters) -> Solution:
        return last_column_only(backend, fit_dense(backend, options, data, clusters))

    batch = batch_shape((data, clusters), data.ndim)
    loads = [(batch if covariance else design_batch(model, data), model.k**2), (batch, model.k / 2)]
    return backend.map_blocks(of_block, (data, clusters), loads, model.dtype)


def remainder(backend: Backend, model: Model, data: Data) -> tuple[Solution, Array]:
    """The fit of y on the covariates, and its residuals (..., n)."""

    def of_block(data: Data, solution: Solution) -> Array:
        design, response = solution[:2]
        rows = Rows(backend, model, data, clean=True)
        residuals = scaled_residuals(rows, solution, rows.x(design.origin))[..., 0, :]
        return residuals * backend.xp.where(response.answered, response.unit, 0.0)[..., None]

    solution = solve(backend, model, data)
    residuals = backend.map_blocks(of_block, (data, solution), row_loads(data, data.n), model.dtype)
    return solution, residuals


def is_aliased(
    backend: Backend, model: Model, data: Data, solution: Solution, exact: bool
) -> Array:
    """Whether y would be, as one more column. Columns are taken times their coefficients."""
    design, response = solution[:2]
    rows, unit = Rows(backend, model, data._replace(y=None)), response.unit[..., None]
    norms, origin = la.norm(rows.whitened(rows.x(design.origin))), None
    terms = la.join([shifted_params(design, response) * norms, unit]) / unit
    if design.origin is not None and response.origin is not None:
        origin = la.join([design.origin * response.params[..., 1:], response.origin[..., None]])
        origin = origin * norms[..., :1] / unit
    columns = model._replace(exact=(*model.exact, exact))
    noise = rounding_noise(backend, columns, terms * terms, origin, 1.0)
    return response.unexplained <= la.sum(noise)


def _projected(backend: Backend, model: Model, data: Data) -> Solution:
    xp, (covariates, x) = backend.xp, data.x
    adjusting = model._replace(exact=model.exact[:-1])
    x_data, y_data = Data((covariates,), x, data.weights), Data((covariates,), data.y, data.weights)
    (x_fit, x_rest), (y_fit, y_rest) = (remainder(backend, adjusting, d) for d in (x_data, y_data))
    x_void, y_void = (fit.response.status & VOID for fit in (x_fit, y_fit))
    aliased = is_aliased(backend, adjusting, x_data, x_fit, model.exact[-1]) & (x_void == 0)

    # A penalty on a column of zeros takes an aliased x out without failing each of its pairs.
    unused = aliased | (x_void != 0)
    pairs = Data(
        (Operand(xp.where(unused[..., None], 0.0, x_rest)[..., None]),),
        Operand(xp.where((y_void != 0)[..., None], math.nan, y_rest)[..., None]),
        data.weights,
    )
    slope = Model(False, False, model.dtype, (True,), weight_type=model.weight_type)
    solution = solve(backend, slope, pairs, la.cast(unused, model.dtype))

    # Flags that the pairs merely inherit are replaced by their causes.
    inherited = xp.where(y_void != 0, VOID | CONSTANT_Y, xp.full_like(y_void, CONSTANT_Y))
    status = solution.response.status & ~inherited | y_fit.response.status & (VOID | CONSTANT_Y)
    return solution._replace(
        design=solution.design._replace(aliased=aliased[..., None]),
        response=solution.response._replace(status=status | x_void),
        absorbed=_absorbed(backend, y_fit, adjusting.k),
    )
