"""A design that spans a constant by itself.

It is fitted with an intercept, which aliases one of its columns. That column's dependence says how
X makes the constant, and so turns the parameters into those of X alone when they are read.
"""

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._lstsq.solution import Constant, Solution, unshift
from manyfit._status import INVALID


def with_constant(backend: Backend, solution: Solution) -> Solution:
    xp, design = backend.xp, backend.stop_gradient(solution.design)
    assert design.origin is not None
    dependences, origin = design.basis.mT, design.origin[..., None, :]
    # Each dependence's constant term, against what rounding would leave of one that has none.
    level = unshift(origin, dependences)[..., 0]
    terms = unshift(-xp.abs(origin), xp.abs(dependences))[..., 0]
    noise = (
        la.norm(xp.where(design.aliased, 0.0, level))[..., None]
        + la.precision(xp, level.dtype).aliasing * terms
    )
    spans = design.aliased & (xp.abs(level) > 2 * noise)
    first = spans & (xp.cumulative_sum(la.cast(spans, backend.default_int), axis=-1) == 1)
    weights = xp.where(first, -1 / xp.where(first, level, 1.0), 0.0)
    constant = Constant(
        la.matvec(design.basis, weights)[..., 1:], (design.aliased & ~first)[..., 1:]
    )
    return solution._replace(constant=constant).flagged(
        la.all(~spans) & solution.response.answered, INVALID
    )
