"""Cheap ways to rank the pairs (B, A) of a block, each with the number that have a p-value.

Series with gaps come as they are. Others come as `scan.directions` gives them.
"""

import math
from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._backends.base import at
from manyfit._data import Data, Index, Model, Operand
from manyfit._lstsq.solution import Solution
from manyfit._models import scan
from manyfit._models.partial import fit_partial
from manyfit._stats.inference import Statistics
from manyfit._stats.student import t_critical
from manyfit._tree import Array, DType, tree_map

Directions = tuple[Array, Array]
Ranked = tuple[Array, Array]


def surprise(backend: Backend, model: Model, covariates: Operand, x: Operand, y: Operand) -> Ranked:
    """-log p. With gaps, the degrees of freedom differ, so t alone would not do."""
    predictors = tree_map(lambda a: a[None, ...], (covariates, x))
    data = Data(predictors, tree_map(lambda a: a[:, None, ...], y))
    fit = fit_partial(backend, (model, None), data, None)
    logs = Statistics(backend, fit, last=True).log_pvalue()[..., 0]
    unknown = backend.xp.isnan(logs)
    return backend.xp.where(unknown, -math.inf, -logs), la.sum(la.count(~unknown))


def surprising(backend: Backend, options: tuple[Model, float], *operands: Operand) -> Ranked:
    merit, count = surprise(backend, options[0], *operands)
    return merit >= options[1], count


def closeness(backend: Backend, model: Model, _: Operand, x: Directions, y: Directions) -> Ranked:
    """|r| - 1"""
    xp, r = backend.xp, la.cross(y[0], x[0])
    merit, sides = xp.abs(r) - 1, (x[0][None, ...], y[0][:, None, :], r)

    def from_distance(index: Index) -> Array:
        a, b, own = at(backend, index, sides)
        gap = b - xp.sign(own)[..., None] * a
        return la.dot(gap, gap) / -2

    # Near 1, r has no digits left to tell the pairs apart.
    near = merit > -(la.precision(xp, r.dtype).eps ** 0.5)
    size = min(backend.budget(r.dtype) / 4 / x[0].shape[-1], 1024)
    merit = backend.apply_where(near, from_distance, merit, size)
    if backend.may_hold(~xp.concat([x[1], y[1]])):
        merit = xp.where(x[1] & y[1][:, None], merit, -math.inf)
    return merit, la.count(x[1]) * la.count(y[1])


def correlated(
    backend: Backend, options: tuple[DType, float], _: Operand, x: Directions, y: Directions
) -> Ranked:
    """Whether |r|, in that precision, reaches that value."""
    r = la.cross(la.cast(y[0], options[0]), la.cast(x[0], options[0]))
    return (r >= options[1]) | (r <= -options[1]), la.count(x[1]) * la.count(y[1])


def critical(backend: Backend, options: tuple[Model, float], covariates: Operand) -> Array:
    """At most the least |r| that has that p-value."""
    xp, (model, pvalue) = backend.xp, options
    df = scan.covariate_basis(backend, model, covariates)[1]
    df = la.cast(xp.maximum(df, 1), backend.default_float)
    # Beyond this, the quantile would overflow.
    least = la.precision(xp, df.dtype).eps ** xp.minimum(df / 2, 4.0)
    t = t_critical(backend, xp.minimum(xp.maximum(least, pvalue), 0.999), df)
    return t / xp.sqrt(t * t + df) * float(pvalue < 0.999)


def best(backend: Backend, top: int, before: Any, merit: Array, start: Array) -> Ranked:
    """Each y's `top` merits and their places, from those before and a block at `start`."""
    xp = backend.xp
    places = scan.places_of_largest(backend, merit, min(top, merit.shape[-1]))
    both = (xp.take_along_axis(merit, places, axis=-1), la.cast(places, start.dtype) + start)
    if before is None:
        return both
    both = tree_map(lambda *two: xp.concat(two, axis=-1), before, both)
    places = scan.places_of_largest(backend, both[0], min(top, both[0].shape[-1]))
    return tree_map(lambda values: xp.take_along_axis(values, places, axis=-1), both)


def fitted(backend: Backend, model: Model, covariates: Operand, x: Operand, y: Operand) -> Solution:
    """Each x with its own y, with nothing shared."""
    solution = fit_partial(backend, (model, None), Data((covariates, x), y), None)
    return tree_map(lambda a: la.broadcast(a, (x.values.shape[0], *a.shape[1:])), solution)
