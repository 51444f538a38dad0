"""The statistics of a ridge fit."""

from manyfit._backends import Backend
from manyfit._solver.data import Operand
from manyfit._solver.ridge import RidgeSolution
from manyfit._stats.prediction import nan_where, new_rows, plane
from manyfit._status import CONSTANT_Y, VOID
from manyfit._tree import Array


def _void(be: Backend, fit: RidgeSolution) -> Array:
    return (fit.status & VOID != 0) | be.all(fit.design.aliased)


def status(be: Backend, fit: RidgeSolution) -> Array:
    void = fit.status & VOID
    return be.cast(be.xp.where(void != 0, void, fit.status), be.xp.int32)


def ok(be: Backend, fit: RidgeSolution) -> Array:
    return fit.status == 0


def params(be: Backend, fit: RidgeSolution) -> Array:
    return nan_where(be, _void(be, fit)[..., None] | fit.design.aliased, fit.params)


def rss(be: Backend, fit: RidgeSolution) -> Array:
    return nan_where(be, _void(be, fit), fit.errors.rss * fit.unit * fit.unit)


def r2(be: Backend, fit: RidgeSolution) -> Array:
    share = fit.errors.rss / be.xp.where(fit.tss > 0, fit.tss, 1.0)
    return nan_where(be, _void(be, fit) | (fit.status & CONSTANT_Y != 0), 1 - share)


def df_effective(be: Backend, fit: RidgeSolution) -> Array:
    return nan_where(be, _void(be, fit), fit.errors.df)


def loo_mse(be: Backend, fit: RidgeSolution) -> Array:
    mean = fit.errors.leave_one_out / be.cast(be.xp.maximum(fit.nobs, 1), fit.unit.dtype)
    return nan_where(be, _void(be, fit) | (fit.errors.pivotal > 0), mean * fit.unit * fit.unit)


def predict(be: Backend, fit: RidgeSolution, x: tuple[Operand, ...]) -> Array:
    columns, unknown = new_rows(be, fit.design, x, fit.unit)
    values = plane(be, fit.y_origin, fit.shifted, columns)
    return nan_where(be, unknown | _void(be, fit)[..., None], values)
