"""Ridge on one design, for a path of penalties or for many columns of float32.

The penalties share one eigendecomposition, and the work is in float64 where there is one, as the
features of a linear probe would fail the check in float32. If any fit fails this path's own check,
or has a derivative, the general solver takes over.
"""

import math
from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Data, Model, Origins, Sums, design_batch
from manyfit._layouts.dense import Dense, row_loads
from manyfit._layouts.rows import Rows
from manyfit._linalg import doubled
from manyfit._lstsq.solution import Design, unshift
from manyfit._lstsq.solve import solve_normal
from manyfit._models.projection import Projection
from manyfit._models.ridge import Errors, RidgeSolution, Ridging, error_sums, solve_ridge
from manyfit._status import CONSTANT_Y
from manyfit._tree import Array, joint_shape, tree_map

# An eigendecomposition costs about as much as this many Cholesky factorisations and their passes.
FEWEST_PENALTIES = 3
# With fewer columns, the general solver's second attempt costs little.
FEWEST_COLUMNS = 48


class Inverse(NamedTuple):
    """The inverse of the penalised cross-products, as basis diag(gains) basisᵀ."""

    basis: Array
    gains: Array
    #: The trace of the hat matrix.
    df: Array
    #: For each column, the sum of squares that its rounding errors are relative to.
    sizes: Array


def _is_path(alpha: Array) -> bool:
    return math.prod(alpha.shape) >= FEWEST_PENALTIES


def suits(backend: Backend, model: Model, data: Data, alpha: Array) -> bool:
    batch = joint_shape(data.batch, alpha.shape)
    if not all(isinstance(size, int) and size for size in (*batch, data.n, data.p)):
        return False
    wide = doubled.wide_dtype(backend, model.dtype) is not None and data.p >= FEWEST_COLUMNS
    return set(design_batch(model, data)) <= {1} and (wide or _is_path(alpha))


def _inverse(backend: Backend, gram: Array, sizes: Array, alpha: Array) -> Inverse:
    """Of the slopes alone."""
    xp = backend.xp
    if _is_path(alpha):
        # LAPACK raises on NaN. The sizes keep it, for the check.
        values, vectors = xp.linalg.eigh(xp.where(xp.isfinite(gram), gram, 0.0))
        values = xp.maximum(values, 0.0)
        gains = 1 / (values + alpha[..., None])
        largest = values[..., -1:] + la.sum(sizes - la.diagonal(gram))[..., None]
        return Inverse(vectors, gains, la.dot(gains, values), largest + 0 * sizes)
    gram = gram + alpha[..., None, None] * la.eye(backend, gram.shape[-1], gram.dtype)
    basis = solve_normal(backend, gram, gram[..., 0], gram[..., 0, 0], None).basis
    df = gram.shape[-1] - alpha * la.sum(la.dot(basis, basis))
    return Inverse(basis, xp.ones_like(gram[..., 0]), df, sizes + alpha[..., None])


def _centred_inverse(backend: Backend, xx: Array, alpha: Array, intercept: bool) -> Inverse:
    if not intercept:
        return _inverse(backend, xx, la.diagonal(xx), alpha)
    total, means = xx[..., :1, :1], xx[..., :1, 1:] / xx[..., :1, :1]
    own = xx[..., 1:, 1:]
    basis, gains, df, sizes = _inverse(
        backend, own - xx[..., 1:, :1] * means, la.diagonal(own), alpha
    )
    top = la.join([1 / backend.xp.sqrt(total), -la.matmul(means, basis)])
    basis = la.stack([top, la.pad(basis, 1, -1, before=True)])
    gains = la.join([backend.xp.ones_like(gains[..., :1]), gains])
    return Inverse(basis, gains, df + 1, la.pad(sizes, 1, -1, before=True))


def _left_out(
    rows: Rows, origins: Origins, basis: Array, gains: Array, effects: Array, least: Array
) -> Errors:
    z = rows.apply(basis, rows.x(origins.x))
    leverage = rows.own(rows.apply(gains[..., None], z * z))
    residuals = rows.y(origins.y) - rows.apply(effects[..., None], z)
    vague = ~(1 - leverage > rows.spread(least[..., None]))
    return error_sums(rows, Projection(z, residuals, leverage, 1 - leverage, vague))


def _solved(
    fits: Dense, sums: Sums, alpha: Array, loo: bool, most: float
) -> tuple[RidgeSolution, Array]:
    """In the precision of the sums, and whether it amplifies rounding errors by at most `most`."""
    backend, xp, first = fits.backend, fits.backend.xp, int(fits.model.intercept)
    basis, gains, df, sizes = _centred_inverse(backend, sums.xx, alpha, bool(first))
    loss = la.largest(la.matvec(basis * basis, gains) * sizes)
    if _is_path(alpha):
        loss = la.largest(gains[..., first:]) * sizes[..., -1]
    effects = la.matvec(basis.mT, sums.xy)
    shifted = la.matvec(basis, gains * effects)
    tss = sums.yy - la.dot(effects[..., :first], effects[..., :first])
    penalty = alpha * la.dot(shifted[..., first:], shifted[..., first:])
    errors = Errors(sums.yy - la.dot(gains * effects, effects) - penalty, None, df, None)
    terms, passes = sums.yy + la.dot(shifted * sizes, shifted), (loss <= most) & (alpha > 0)
    if loo:
        loads = [*row_loads(fits.data, fits.length), (errors.rss.shape, 3 * fits.length)]
        trees = (sums.origins, basis, gains, gains * effects, loss / most / 32)
        errors = fits.map_fits(lambda some, *rest: some.reduce(_left_out, *rest), trees, loads)
        errors, passes = errors._replace(df=df), passes & (errors.pivotal == 0)
    else:
        passes = passes & (fits.data.p <= df * most)
    passes = passes & (terms <= errors.rss * 8 * most ** (1 + loo)) & (sums.yy <= tss * most)

    unit = xp.sqrt(xp.where(tss > 0, tss, 1.0))
    rss, left_out = tree_map(lambda squares: squares / unit / unit, errors[:2])
    fit = RidgeSolution(
        Design(sums.origins.x, basis, xp.zeros_like(gains, dtype=xp.bool)),
        sums.origins.y, unshift(sums.origins.x, shifted, sums.origins.y), shifted, unit,
        tss / unit / unit, errors._replace(rss=rss, leave_one_out=left_out), sums.counts.nobs,
        la.flag(sums.yy == 0, CONSTANT_Y),
    )  # fmt: skip
    return fit, passes


def solve_path(backend: Backend, options: Ridging, data: Data, alpha: Array) -> RidgeSolution:
    return backend.run_blocked(_path, options, data.ndim, data, alpha)


def _path(backend: Backend, options: Ridging, data: Data, alpha: Array) -> RidgeSolution:
    xp, model = backend.xp, options.model
    if not backend.blocked or not suits(backend, model, data, alpha):
        return solve_ridge(backend, options, data, alpha)
    dtype = doubled.wide_dtype(backend, model.dtype) or model.dtype
    limits, precise = la.precision(xp, model.dtype), la.precision(xp, dtype)
    origins = tree_map(lambda a: la.cast(a, dtype), Dense.of(backend, model, data).origins())
    fits = Dense.of(backend, model._replace(dtype=dtype), data)
    sums, most = fits.sums(origins), max(limits.column_loss, limits.eps / precise.eps)
    fit, passes = _solved(fits, sums, la.cast(alpha, dtype), options.loo, most)

    # Squares of float32 cannot underflow in float64, so only there does 0 show a constant y.
    smallest = 0 if dtype != model.dtype else precise.smallest
    passes = (
        passes & (sums.yy >= smallest) & la.all(la.diagonal(sums.xx) + alpha[..., None] >= smallest)
    )
    if sums.counts.negative_weights is not None:
        passes = passes & (sums.counts.negative_weights == 0)

    # The shapes are those of the general solver. Only aliased columns need a basis.
    batch, designs, k = passes.shape, alpha.shape, model.k
    fit = tree_map(
        lambda a: la.cast(a, model.dtype) if a.dtype == dtype else a,
        fit._replace(design=fit.design._replace(basis=None)),
    )
    passes = passes & la.all(xp.isfinite(fit.params)) & xp.isfinite(fit.unit) & (fit.unit > 0)
    origin = tree_map(lambda values: la.broadcast(values, (*designs, data.p)), fit.design.origin)
    basis = xp.broadcast_to(la.full(backend, (1, 1), 0, model.dtype), (*designs, k, k))
    names = ("y_origin", "unit", "tss", "errors", "status")
    whole = {n: tree_map(lambda a: la.broadcast(a, batch), getattr(fit, n)) for n in names}
    fit = fit._replace(design=Design(origin, basis, fit.design.aliased), **whole)
    return backend.apply_where(
        ~xp.all(passes), lambda _: solve_ridge(backend, options, data, alpha), fit, 1
    )
