"""A wide ridge fit without a penalty, which is least squares on the first independent columns."""

from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Model, Operand
from manyfit._layouts.rows import Rows
from manyfit._lstsq.fits import solve
from manyfit._lstsq.solution import Design, shifted_params
from manyfit._models.ridge import RidgeSolution, Ridging, solve_ridge
from manyfit._status import RANK_DEFICIENT
from manyfit._tree import Array, tree_map


def _columns(backend: Backend, x: Operand, places: Array) -> tuple[Operand]:
    """The columns at `places` (..., c). Beyond the last, they are 0."""
    xp, p = backend.xp, x.values.shape[-1]

    def take(values: Array) -> Array:
        found = xp.take_along_axis(values, xp.minimum(places, p - 1)[..., None, :], axis=-1)
        return xp.where(places[..., None, :] < p, found, xp.zeros_like(found))

    return (tree_map(take, x._replace(missing=None)),)


def _independent(backend: Backend, model: Model, data: Data, nobs: Array) -> Array:
    """The places (..., n) of the columns that are not aliased, and then places beyond the last.

    At most n are, so n more at a time are put to the solver, until the rank is full.
    """
    xp, n, p, first = backend.xp, data.n, data.p, int(model.intercept)
    twice = model._replace(exact=model.exact * 2)

    def extended(number: Any, places: Array) -> Array:
        places = la.join([places, xp.zeros_like(places) + number * n + la.arange(backend, n)])
        design = solve(backend, twice, data._replace(x=_columns(backend, data.x[0], places))).design
        return xp.sort(xp.where(design.aliased[..., first:], p, places), axis=-1)[..., :n]

    def step(number: Any, places: Array) -> Array:
        short = xp.any(la.count(places < p) + first < nobs)
        return backend.apply_where(short, lambda _: extended(number, places), places, 1)

    return backend.loop(
        -(-p // n), step, la.full(backend, (*data.batch, n), p, backend.default_int)
    )


def solve_unpenalised(backend: Backend, options: Ridging, data: Data) -> RidgeSolution:
    model = options.model
    xp, (x,), first = backend.xp, data.x, int(model.intercept)
    rows, p = Rows(backend, model, data, clean=True), data.p
    data = data._replace(weights=Operand(rows.row_weights().mT))
    model = model._replace(omit=False, axis=-1, exact=(all(model.exact),) * data.n)
    places = _independent(backend, model, backend.stop_gradient(data), rows.counts().nobs)
    chosen = data._replace(x=_columns(backend, x, places))
    zero = la.full(backend, (1,) * data.ndim, 0, model.dtype)
    fit = solve_ridge(backend, options._replace(model=model), chosen, zero)
    selection = la.cast(places[..., None, :] == la.arange(backend, p)[:, None], model.dtype)

    def spread(values: Array) -> Array:
        return la.join([values[..., :first], la.matvec(selection, values[..., first:])])

    # One arbitrary combination of the aliased columns stands for all their dependences.
    columns = backend.stop_gradient(rows.x(None))[..., first:, :]
    aliased, sizes = la.sum(selection) == 0, la.norm(columns)
    mix = xp.cos(la.cast(la.arange(backend, p), model.dtype) ** 2) / xp.where(sizes > 0, sizes, 1.0)
    mix = xp.where(aliased, mix, 0.0)
    combined = Operand(la.matvec(columns.mT, mix)[..., None])
    design, response = solve(backend, model, backend.stop_gradient(chosen)._replace(y=combined))[:2]
    dependence = la.pad(mix, first, -1, before=True) - spread(shifted_params(design, response))
    origin = None
    if first:
        # In terms of the fit's own origin, at which the dependence holds too.
        step = la.dot(response.params[..., 1:], fit.design.origin - design.origin)  # type: ignore[operator]
        dependence = la.with_first(dependence, dependence[..., 0] - response.origin - step)
        origin = la.matvec(selection, fit.design.origin)
    return fit._replace(
        design=Design(origin, None, la.pad(aliased, first, -1, before=True)),
        params=spread(fit.params),
        shifted=spread(fit.shifted),
        status=fit.status | RANK_DEFICIENT,
        dependence=dependence,
    )
