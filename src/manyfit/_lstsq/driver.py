"""The method: cross-products, Cholesky, check, and the same again in doubled precision.

docs/accuracy.md explains it.
"""

import functools

from manyfit import _linalg as la
from manyfit._backends.base import at
from manyfit._data import Index, Origins
from manyfit._layouts.products import Layout, Visitable, residual_squares
from manyfit._lstsq.solution import Design, Response, Solution, shifted_params
from manyfit._lstsq.solve import solve_doubled, solve_plain
from manyfit._status import CONSTANT_Y, NEEDS_DOUBLED, NEEDS_RESIDUALS, VOID
from manyfit._tree import Array


def least_squares(layout: Layout, penalty: Array | None = None) -> Solution:
    """Minimise RSS, plus `penalty` times the sum of the squared slopes."""
    backend, model = layout.backend, layout.model
    solution = layout.map_sums(functools.partial(solve_plain, backend, model), penalty)
    design, response = solution[:2]
    # This is the only wait for a device, if all fits pass the check.
    if not backend.may_hold(response.status >= NEEDS_RESIDUALS, wait=True):
        return solution
    size = backend.budget(model.dtype) * backend.fallback_share / layout.size

    def from_residuals(index: Index) -> tuple[Array, Array]:
        assert isinstance(layout, Visitable)
        # Only the first row of the basis is needed.
        fits = at(
            backend, index, (design._replace(basis=design.basis[..., :1, :]), response, penalty)
        )
        return _rss_from_residuals(layout.at(index), *fits)

    def in_doubled_precision(index: Index) -> tuple[Design, Response]:
        return solve_doubled(
            backend, model, layout.doubled_sums(index), at(backend, index, penalty)
        )[:2]

    if isinstance(layout, Visitable):
        stored = (response.unexplained, response.status)
        rss, status = backend.apply_where(
            stored[1] == NEEDS_RESIDUALS, from_residuals, stored, size
        )
        response = response._replace(unexplained=rss, status=status)
    failed = (response.status >= NEEDS_RESIDUALS) & (response.status & VOID == 0)
    if backend.is_shard:
        # A shared design has to be right on every device, even one whose own fits are all void.
        shapes = zip(design.aliased.shape, failed.shape, strict=False)
        shared = tuple(axis for axis, (own, all_) in enumerate(shapes) if own < all_)
        void = backend.xp.all(response.status & VOID != 0, axis=shared, keepdims=True)
        failed = failed | (void & (response.status >= NEEDS_DOUBLED) if shared else False)
    design, response = backend.apply_where(failed, in_doubled_precision, (design, response), size)
    return Solution(design, response, solution.counts)


def _rss_from_residuals(
    fits: Visitable, design: Design, response: Response, penalty: Array | None
) -> tuple[Array, Array]:
    """`unexplained` and the status, for fits whose coefficients passed the check."""
    xp = fits.backend.xp
    # If y has no squares, it is constant or they underflowed. Magnifying it tells which.
    blank = response.unexplained <= 0
    unit = xp.where(blank, la.precision(xp, fits.model.dtype).smallest, response.unit)
    coefficients = xp.where(blank[..., None], 0.0, shifted_params(design, response))
    rss = fits.reduce(residual_squares, Origins(design.origin, response.origin), coefficients, unit)
    status = la.flag(blank & (rss == 0), CONSTANT_Y) | la.flag(blank & (rss != 0), NEEDS_DOUBLED)
    if penalty is not None:
        slopes = coefficients[..., int(fits.model.intercept) :] / unit[..., None]
        rss = rss + penalty * la.dot(slopes, slopes)
    return rss, status
