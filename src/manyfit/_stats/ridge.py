"""The statistics of a ridge fit."""

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Operand
from manyfit._models.ridge import RidgeSolution
from manyfit._stats.prediction import nan_where, new_rows, plane
from manyfit._status import CONSTANT_Y, VOID
from manyfit._tree import Array


def _void(backend: Backend, fit: RidgeSolution) -> Array:
    return (fit.status & VOID != 0) | la.all(fit.design.aliased)


def status(backend: Backend, fit: RidgeSolution) -> Array:
    void = fit.status & VOID
    return la.cast(backend.xp.where(void != 0, void, fit.status), backend.xp.int32)


def ok(backend: Backend, fit: RidgeSolution) -> Array:
    return fit.status == 0


def params(backend: Backend, fit: RidgeSolution) -> Array:
    return nan_where(backend, _void(backend, fit)[..., None] | fit.design.aliased, fit.params)


def rss(backend: Backend, fit: RidgeSolution) -> Array:
    return nan_where(backend, _void(backend, fit), fit.errors.rss * fit.unit * fit.unit)


def r2(backend: Backend, fit: RidgeSolution) -> Array:
    share = fit.errors.rss / backend.xp.where(fit.tss > 0, fit.tss, 1.0)
    return nan_where(backend, _void(backend, fit) | (fit.status & CONSTANT_Y != 0), 1 - share)


def df_effective(backend: Backend, fit: RidgeSolution) -> Array:
    return nan_where(backend, _void(backend, fit), fit.errors.df)


def loo_mse(backend: Backend, fit: RidgeSolution) -> Array:
    if fit.errors.leave_one_out is None or fit.errors.pivotal is None:
        raise AttributeError("loo_mse needs a pass over the rows: call ridge with loo=True")
    mean = fit.errors.leave_one_out / la.cast(backend.xp.maximum(fit.nobs, 1), fit.unit.dtype)
    return nan_where(
        backend, _void(backend, fit) | (fit.errors.pivotal > 0), mean * fit.unit * fit.unit
    )


def predict(backend: Backend, fit: RidgeSolution, x: tuple[Operand, ...]) -> Array:
    columns, unknown = new_rows(backend, fit.design, x, fit.unit)
    values = plane(backend, fit.y_origin, fit.shifted, columns)
    if fit.dependence is not None:
        xp, limits = backend.xp, la.precision(backend.xp, values.dtype)
        terms = plane(backend, None, xp.abs(fit.dependence), xp.abs(columns))
        departure = xp.abs(plane(backend, None, fit.dependence, columns))
        unknown = unknown | (departure > terms * (limits.column_loss * limits.eps))
    return nan_where(backend, unknown | _void(backend, fit)[..., None], values)
