"""How much a stored solution amplifies rounding errors, for the checks of what is built on it."""

from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._kernels import per_fit
from manyfit._linalg.triangular import invert_triangle
from manyfit._lstsq.solution import Design, Solution, shifted_params
from manyfit._tree import Array


class Amplification(NamedTuple):
    #: The sum of the columns' losses, which is the square of the design's condition number.
    loss: Array
    #: How far Z is from orthonormal, in eps.
    drift: Array
    #: The sum of the squares of the terms that the residuals are left from, in the response's unit.
    terms: Array
    #: The same before the shift.
    uncentred: Array


def unit_triangles(backend: Backend, design: Design) -> tuple[Array, Array, Array]:
    """The basis with its rows divided by its diagonal, the inverse of that, and the diagonal.

    Column j of the inverse is column j of A in terms of Z, times the diagonal's entry j.
    """
    xp, basis = backend.xp, design.live_basis()
    scale = xp.where(la.diagonal(basis) != 0, la.diagonal(basis), 1.0)
    rows = xp.where(la.eye(backend, basis.shape[-1], xp.bool), 1.0, basis / scale[..., None])
    return rows, invert_triangle(backend, rows), scale


@per_fit
def amplification(backend: Backend, solution: Solution) -> Amplification:
    xp, (design, response) = backend.xp, backend.stop_gradient(solution)[:2]
    rows, inverse, scale = unit_triangles(backend, design)
    squares = la.dot(inverse.mT, inverse.mT)
    loss = la.dot(la.dot(rows, rows), squares)
    # Beyond the check's limit, the basis comes from doubled precision and is only rounded.
    drift = xp.minimum(loss, la.precision(xp, loss.dtype).column_loss) + xp.sqrt(loss)
    params = shifted_params(design, response) / scale / response.unit[..., None]
    terms = uncentred = 1 + la.dot(params * params, squares)
    if design.origin is not None:
        offsets = la.join([response.params[..., 1:] * design.origin, response.origin[..., None]])  # type: ignore[index]
        offsets = offsets / (response.unit * scale[..., 0])[..., None]
        uncentred = terms + la.dot(offsets, offsets)
    return Amplification(loss, drift, terms, uncentred)
