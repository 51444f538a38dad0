"""Fixed effects, which are projected out of X and y before the fit (Frisch-Waugh-Lovell)."""

import math
from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend, backend_of
from manyfit._data import Data, Model, Operand, batch_of, design_batch, has_gaps
from manyfit._layouts.products import heaviest_row
from manyfit._layouts.rows import Rows
from manyfit._linalg import cholesky, doubled
from manyfit._lstsq.check import rounding_noise
from manyfit._lstsq.solution import Absorbed, Solution
from manyfit._models import codes as coding
from manyfit._models.factors import Factors
from manyfit._models.residuals import dense_residuals
from manyfit._models.robust import fit_dense, with_cluster_weights
from manyfit._models.sandwich import Covariance
from manyfit._status import CONSTANT_Y, TOO_FEW_ROWS, VOID
from manyfit._tree import Array, tree_map


class Absorbing(NamedTuple):
    model: Model
    covariance: Covariance | None
    #: The number of levels of each factor. 0 stands for codes that were traced.
    counts: tuple[int, ...]
    #: Whether no code is negative.
    tidy: bool


class _Within(NamedTuple):
    data: Data
    absorbed: Absorbed
    constant: Array


def _scaled(rows: Rows, columns: Array) -> tuple[Array, Array]:
    """Columns over a power of two beyond their weighted length, and that."""
    length = la.norm(rows.backend.stop_gradient(rows.whitened(columns)))
    scale = 2 * doubled.power_of_two(length)
    return columns / scale[..., None], scale


def _independent(rows: Rows, columns: Array, floor: Array) -> Array:
    """Which columns are clear of the noise that the original ones had, and of each other."""
    backend, columns = rows.backend, rows.backend.stop_gradient(rows.whitened(columns))
    gram, eps = la.cross(columns, columns), la.precision(backend.xp, columns.dtype).eps
    live = cholesky.inverse_factor(backend, gram, floor + 1024 * eps * la.diagonal(gram))[1]

    def in_doubled_precision(_: Any) -> Array:
        pairs = doubled.widened(columns)
        return cholesky.inverse_factor(backend, doubled.cross(pairs, pairs), floor)[1]

    return backend.apply_where(~backend.xp.all(live), in_doubled_precision, live, 1)


def _within_x(model: Model, raw: Rows, rows: Rows, factors: Factors) -> tuple[Array, Array]:
    backend, xp = rows.backend, rows.backend.xp
    origin = backend.stop_gradient(heaviest_row(rows).x)
    columns, scale = _scaled(rows, la.stack(rows.predictors(origin)))
    columns, converged = factors.within(columns)
    weight, ones = la.sum(backend.stop_gradient(rows.row_weights())), xp.ones_like(scale)
    floor = rounding_noise(backend, model, la.pad(ones, 1, -1, True), origin / scale, weight)[
        ..., 1:
    ]
    if len(factors.counts) > 1:
        floor = floor + la.precision(xp, scale.dtype).eps ** 1.2
    columns = columns * xp.where(_independent(rows, columns, floor), scale, 0.0)[..., None]
    return _with_trouble(columns, la.stack([parts[0] for parts in raw.x_parts]), model), la.all(
        converged
    )


def _with_trouble(columns: Array, raw: Array, model: Model) -> Array:
    """(..., n, c), with the NaN and infinities that the data had, for the solver to report."""
    backend = backend_of(columns)
    if backend.may_hold(trouble := ~backend.xp.isfinite(raw)):
        columns = backend.xp.where(trouble, backend.stop_gradient(raw), columns)
    return la.cast(columns, model.dtype).mT


def _within(
    backend: Backend, options: Absorbing, data: Data, codes: Any
) -> tuple[_Within, Factors]:
    xp, model = backend.xp, options.model._replace(intercept=True, axis=-1)
    precise = model._replace(dtype=doubled.wide_dtype(backend, model.dtype) or model.dtype)

    def rows_of(data: Data) -> tuple[Rows, Rows]:
        return Rows(backend, precise, data), Rows(backend, precise, data, clean=True)

    raw, rows = rows_of(data if has_gaps(model, data) else data._replace(y=None))
    counts = [count or data.n for count in options.counts]
    factors = Factors(backend, codes, counts, rows.row_weights(), rows.keep is None)
    x, converged = _within_x(model, raw, rows, factors) if data.p else (data.x[0].values, True)

    def of_responses(data: Data) -> tuple[Array, ...]:
        raw, rows = rows_of(data)
        origin, weights = backend.stop_gradient(heaviest_row(rows).y), rows.row_weights()
        y, scale = _scaled(rows, rows.y(origin))
        (rest, converged), total = factors.within(y), la.sum(weights)
        mean = la.dot(y, weights) / xp.where(total > 0, total, 1.0)
        between = y - mean[..., None] - rest
        explained = la.sqrt(la.dot(rows.weighted(between), between)) * scale
        level = (mean * scale + origin[..., None]) * la.sqrt(total)  # type: ignore[index]
        summary = (la.cast(values[..., 0], model.dtype) for values in (explained, level))
        y_within = _with_trouble(rest * scale[..., None], raw.y_parts[0], model)  # type: ignore[index]
        return y_within, *summary, converged[..., 0], la.all(y == 0)[..., 0]

    # Responses come in blocks only if they share the factors' weights.
    loads = [(batch_of([data.y]), 4 * data.n)] if set(rows.row_weights().shape[:-1]) == {1} else []
    responses = (
        data if has_gaps(model, data) else data._replace(x=(Operand(data.x[0].values[..., :0]),))
    )
    y, explained, level, settled, constant = backend.map_blocks(
        of_responses, (responses,), loads, precise.dtype
    )
    rank = factors.rank()
    absorbed = Absorbed(
        rank, xp.maximum(rank - 1, 0), rank < 0, explained, level, ~(settled & converged)
    )
    gaps = [operand.missing for operand in (data.x[0], data.y) if operand is not None]
    within = Data((Operand(x, None, gaps[0]),), Operand(y, None, gaps[1]), data.weights)
    return _Within(within, absorbed, constant), factors


def _tidied(
    backend: Backend, options: Absorbing, data: Data, codes: Any
) -> tuple[Data, list[Array]]:
    """The factors' codes are the last of `codes`."""
    xp, own = (
        backend.xp,
        [la.cast(c, backend.default_int)[..., 0] for c in codes[-len(options.counts) :]],
    )
    if not options.tidy:
        signs = [xp.minimum(values, 0) for values in own]
        data = coding.as_weights(backend, options.model, data, signs, [1] * len(own))[0]
        own = [xp.maximum(values, 0) for values in own]
    own = [xp.reshape(values, (-1,)) for values in own]
    return data, [
        v if n else coding.ranked(backend, v) for v, n in zip(own, options.counts, strict=True)
    ]


def _without_intercept(model: Model) -> Model:
    return model._replace(intercept=False, axis=-1)


def _fit(backend: Backend, options: Absorbing, data: Data, codes: Any) -> Solution:
    xp, (model, covariance, counts, _) = backend.xp, options
    clusters = codes[: -len(counts)]
    data, ways = with_cluster_weights(backend, model, covariance, data, clusters)
    (data, absorbed, constant), factors = _within(
        backend, options, *_tidied(backend, options, data, codes)
    )
    covariance = covariance and covariance._replace(tidy=True)
    solution = fit_dense(
        backend, (_without_intercept(model), covariance), data, tuple(w[..., None] for w in ways)
    )

    sandwich, status = solution.sandwich, solution.response.status
    if sandwich is not None and covariance and covariance.kind in ("HC1", "cluster"):
        counted = absorbed.rank - (factors.nested_levels(ways) if ways else 0)
        df = solution.counts.nobs - la.count(~solution.design.aliased)
        above, below = (
            la.cast(xp.maximum(n, 1), model.dtype) for n in (df, df - xp.maximum(counted, 1))
        )
        factor = xp.sqrt(above / below)
        root, minus = tree_map(
            lambda root: root * factor[..., None, None], (sandwich.root, sandwich.minus)
        )
        sandwich = sandwich._replace(root=root, minus=minus, noise=sandwich.noise * factor)
    # The effects may explain all of a y that is not constant.
    status = xp.where(constant, status, status & (255 - CONSTANT_Y))
    absorbed = absorbed._replace(failed=absorbed.failed & (status & VOID == 0))
    response = solution.response._replace(status=status)
    solution = solution._replace(response=response, sandwich=sandwich, absorbed=absorbed)
    return solution.flagged(absorbed.failed, TOO_FEW_ROWS)


def _residuals(backend: Backend, options: Absorbing, data: Data, codes: Any) -> Array:
    xp, model = backend.xp, options.model
    (data, absorbed, _), _ = _within(backend, options, *_tidied(backend, options, data, codes))
    assert data.y is not None
    if not data.p:
        # A column of zeros is aliased, which leaves y as it is, and gives the fit its status.
        zeros = Operand(la.full(backend, (*[1] * data.ndim, data.n, 1), 0, model.dtype))
        data, model = data._replace(x=(zeros,)), model._replace(exact=(False,))
    found = dense_residuals(backend, _without_intercept(model), data)
    keep, gaps = Rows(backend, model, data).keep, absorbed.failed[..., None]  # type: ignore[index]
    return xp.where(gaps if keep is None else gaps | ~keep[..., 0, :], math.nan, found)


def _in_blocks(backend: Backend, plan: tuple[Any, Absorbing], data: Data, codes: Any) -> Any:
    function, options = plan
    loads = [(design_batch(options.model, data), 2 * data.n * (data.p + 1))]
    return backend.map_blocks(
        lambda *both: function(backend, options, *both), (data, codes), loads, options.model.dtype
    )


def fit_absorbed(backend: Backend, options: Absorbing, data: Data, codes: Any) -> Solution:
    """`fit_dense` with the dummies of some factors, whose codes follow those of the clusters."""
    return backend.local().run_blocked(_in_blocks, (_fit, options), None, data, codes)


def absorbed_residuals(backend: Backend, options: Absorbing, data: Data, codes: Any) -> Array:
    """A removed row has none, as its own effects may be unknown."""
    return backend.local().run_blocked(_in_blocks, (_residuals, options), None, data, codes)
