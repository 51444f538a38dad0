"""Fits with exponentially decaying weights, and the covariance that those call for."""

from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.base import at
from manyfit._data import Counts, Data, Index, Model, Origins, Scales, Sums
from manyfit._layouts.discounted import centres, decay, discounted_gram, recurrence
from manyfit._layouts.rows import Rows
from manyfit._linalg import doubled
from manyfit._lstsq.derivative import Tangents, solution_tangent
from manyfit._lstsq.solution import Effective, Sandwich, Solution, combinations
from manyfit._lstsq.solve import solve_doubled, solve_plain
from manyfit._models.sandwich import Meat, plain_root
from manyfit._status import NEEDS_RESIDUALS, NONFINITE, VOID
from manyfit._tree import Array, batch_shape, tree_map


class Series(NamedTuple):
    """What the sums are made from. The arrays besides `data` are (..., c, n)."""

    data: Data
    factors: Array
    origins: Array | None


def _rows(backend: Backend, model: Model, data: Data) -> Rows:
    dtype = doubled.wide_dtype(backend, model.dtype) or model.dtype
    return Rows(backend, model._replace(dtype=dtype), data, clean=True)


def _grams(rows: Rows, columns: Any, origins: Any, factors: Array) -> tuple[Any, Any]:
    """Under the discounts, and without y under their squares."""
    design = tree_map(lambda part: part[..., :-1, :], (columns, origins))
    return discounted_gram(rows, columns, origins, factors), discounted_gram(
        rows, *design, factors * factors
    )


def _origins(origins: Array | None) -> Origins:
    return Origins() if origins is None else Origins(origins[..., :-1, :].mT, origins[..., -1, :])


def _columns(rows: Rows) -> Array:
    return rows.xy(Origins())[..., int(rows.model.intercept) :, :]


def _in_doubled_precision(backend: Backend, model: Model, series: Series, counts: Counts) -> Any:
    xp, (data, factors, origins) = backend.xp, series
    rows, columns = _rows(backend, model, data), _columns(_rows(backend, model, data))
    scale = doubled.power_of_two(xp.max(xp.abs(columns), axis=-1, keepdims=True))
    scaled = None if origins is None else origins / scale
    if rows.model.dtype == model.dtype:
        columns = rows.exactly([*rows.x_parts, rows.y_parts], False, None)  # type: ignore[list-item]
        scaled = tree_map(doubled.widened, scaled)
    gram, second = _grams(rows, doubled.scaled(columns, 1 / scale), scaled, factors)
    scale = la.join([xp.ones_like(scale.mT[..., : int(model.intercept)]), scale.mT])
    scale = la.broadcast(scale, gram.shape[:-1])
    sums = Sums.of(_origins(origins), gram, counts, Scales(scale[..., :-1], scale[..., -1]))
    solution = solve_doubled(backend, model, sums, None)
    basis = solution.design.live_basis().mT * scale[..., None, :-1]
    half = doubled.total(second[..., None, :, :] * basis[..., None, :])
    meat = doubled.total(half[..., None, :, :] * basis[..., None, :])
    return *solution[:2], la.cast(doubled.rounded(meat), model.dtype)


def _solved(
    backend: Backend, model: Model, gram: Array, second: Array, counts: Counts, series: Series
) -> tuple[Solution, Array]:
    """With the sums of products of Z under the squared discounts."""
    xp, origins = backend.xp, tree_map(lambda a: la.cast(a, model.dtype), _origins(series.origins))
    solution = solve_plain(backend, model, Sums.of(origins, gram, counts), None)
    basis, status = solution.design.basis, solution.response.status
    meat = la.finite(la.matmul(la.matmul(basis.mT, second), basis))
    failed, plain = (status >= NEEDS_RESIDUALS) & (status & VOID == 0), (*solution[:2], meat)
    # Mostly it is the first few fits that fail, and the host can stop after them.
    n = int(failed.nonzero()[-1].max(initial=0)) + 1 if backend.on_host else series.data.n
    ndim = series.data.ndim

    def first(tree: Any, axis: int) -> Any:
        return tree_map(lambda array: backend.slice(array, 0, n, axis), tree)

    def redo(index: Index) -> Any:
        own = Series(first(series.data, -2), *first(series[1:], -1))
        found = _in_doubled_precision(backend, model, *at(backend, index, (own, first(counts, -1))))
        old, mask = at(backend, index, (plain, failed))
        axis = ndim if index is None else 1
        new = backend.chosen(first(mask, axis), found, first(old, axis))
        rest = tree_map(lambda array: backend.slice(array, n, series.data.n - n, axis), old)
        return tree_map(lambda *both: xp.concat(both, axis=axis), new, rest)

    size = backend.budget(model.dtype) * backend.fallback_share / (4 * n * (model.k + 1) ** 3)
    design, response, meat = backend.apply_where(xp.any(failed, axis=-1), redo, plain, size)
    return Solution(design, response, solution.counts), meat


def _tangent(backend: Backend, model: Model, result: Any, arguments: Any, tangents: Any) -> Any:
    (solution, _), second, (gram_change, second_change, counts, _) = result, arguments[1], tangents
    if gram_change is None:
        return None
    both, basis = combinations(solution, solution.response.unit), solution.design.live_basis()
    moved = la.matmul(la.matmul(both, gram_change), both.mT)
    change = solution_tangent(backend, solution, Tangents.of(moved, counts.log_weights))
    half = la.matmul(second, change.design.basis)
    half = half if second_change is None else half + la.matmul(second_change, basis) / 2
    half = la.matmul(basis.mT, half)
    return change, half + half.mT


def _of_series(backend: Backend, model: Model, data: Data, steps: Array) -> Solution:
    xp, rows, raw = backend.xp, _rows(backend, model, data), Rows(backend, model, data)
    batch = (*batch_shape((data, steps), data.ndim), data.n)

    def so_far(values: Array) -> Array:
        return la.broadcast(
            xp.cumulative_sum(la.cast(values, backend.default_int), axis=-1)[..., 0, :], batch
        )

    factors, latest = decay(rows, la.cast(steps, rows.model.dtype))
    origins = None
    if model.intercept:
        origins = la.cast(la.cast(centres(rows, factors), model.dtype), rows.model.dtype)
    grams = _grams(rows, _columns(rows), origins, factors)
    grams = tree_map(
        lambda gram: la.broadcast(la.cast(gram, model.dtype), (*batch, *gram.shape[-2:])), grams
    )
    counted, logs, invalid, _ = raw.counted()
    counted = xp.ones_like(factors, dtype=xp.bool) if counted is None else counted
    counts = Counts(so_far(counted), None, None if logs is None else so_far(invalid))
    origins = tree_map(lambda a: la.broadcast(a, (*batch[:-1], *a.shape[-2:])), origins)
    arguments = (*grams, counts, backend.stop_gradient(Series(data, factors, origins)))
    solution, meat = backend.run_blocked(_solved, model, data.ndim, *arguments, tangent=_tangent)
    usable = la.all(xp.isfinite(raw.whitened(raw.xy(Origins()))).mT)[..., None, :]
    solution = solution.flagged(so_far(~usable) > 0, NONFINITE)

    counted = la.cast(counted, factors.dtype)
    total, squares = (
        xp.maximum(recurrence(backend, counted, f), 1.0) for f in (factors, factors * factors)
    )
    effective = Effective(total * total / squares, total, latest)
    effective = tree_map(
        lambda a: la.broadcast(la.cast(a[..., 0, :], model.dtype), batch), effective
    )
    df = xp.maximum(effective.nobs - la.cast(la.count(~solution.design.aliased), model.dtype), 1.0)
    sigma = la.sqrt(solution.response.unexplained / effective.total * effective.nobs / df)
    root = plain_root(backend, Meat(meat, None, None), solution.design.aliased)[0]
    sandwich = Sandwich(root * sigma[..., None, None], xp.zeros_like(sigma), None)
    return solution._replace(sandwich=sandwich, effective=effective)


def _discounted(backend: Backend, model: Model, data: Data, steps: Array) -> Solution:
    loads = [(batch_shape((data, steps), data.ndim), 4 * data.n * (model.k + 1) ** 2)]
    return backend.map_blocks(
        lambda *both: _of_series(backend, model, *both), (data, steps), loads, model.dtype
    )


def solve_discounted(backend: Backend, model: Model, data: Data, steps: Array) -> Solution:
    """As `solve_windows`. `steps` (..., 1, n) are the half-lives since the row before."""
    return backend.local().run_blocked(_discounted, model._replace(axis=-1), data.ndim, data, steps)
