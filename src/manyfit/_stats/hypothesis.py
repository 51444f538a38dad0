"""What all hypothesis tests share."""

import math
from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._linalg.cholesky import inverse_factor
from manyfit._linalg.triangular import invert_triangle, triangularise
from manyfit._stats.fisher import chi2_log_tail, endless, f_log_tail
from manyfit._stats.student import t_log_tail
from manyfit._tree import Array, DType

# The working arrays of the F tail, in elements per value.
F_TAIL_SIZE = 128


class Test(NamedTuple):
    statistic: Array
    df_num: Array
    #: None for a chi-square test.
    df_den: Array | None
    estimate: Array | None = None
    stderr: Array | None = None


def tail_df(backend: Backend, df: Array, dtype: DType) -> Array:
    """Degrees of freedom as the tails take them: floats, from 1 up to what stands for infinity."""
    values = la.cast(backend.xp.maximum(la.collapse(df), 1), dtype)
    return backend.xp.minimum(values, endless(backend, values)) if df.dtype == dtype else values


def log_pvalue(backend: Backend, distribution: str, test: Test) -> Array:
    def tail(statistic: Array, *counts: Array | None) -> Array:
        dfs = [tail_df(backend, n, statistic.dtype) for n in counts if n is not None]
        if distribution == "t":
            return t_log_tail(backend, statistic, dfs[1])
        return (f_log_tail if distribution == "F" else chi2_log_tail)(backend, statistic, *dfs)

    size = 8 if distribution == "t" else F_TAIL_SIZE
    return la.map_statistic(backend, tail, test[:3], test.statistic.ndim, size)


def standardiser(backend: Backend, rows: Array, unused: Array) -> tuple[Array, Array]:
    """A matrix that makes `rows` (..., q, k) orthonormal, and the length of each one's remainder.

    Unused rows are left out, and their length is 1.
    """
    xp, eye = backend.xp, la.eye(backend, rows.shape[-2], backend.xp.bool)
    triangle = triangularise(backend, xp.where(unused[..., None], 0.0, rows))
    lengths = xp.where(unused, 1.0, la.diagonal(triangle))
    # The remainder of a dependent row may be anything down to 0.
    tiny = lengths <= la.precision(xp, rows.dtype).eps * la.largest(xp.abs(triangle).mT)
    triangle = xp.where(eye & (unused | tiny)[..., None], 1.0, triangle)
    mixing = xp.where(unused[..., None, :], 0.0, invert_triangle(backend, triangle).mT)
    return mixing, xp.where(tiny, 0.0, lengths)


def robust_wald(
    backend: Backend,
    estimates: Array,
    spread: Array,
    minus: Array | None,
    noise: Array,
    unused: Array,
) -> tuple[Array, Array]:
    """estimatesᵀ (spread spreadᵀ - minus minusᵀ)⁻¹ estimates, and whether that is singular."""
    xp, (mixing, lengths) = backend.xp, standardiser(backend, spread, unused)
    standard = la.matvec(mixing, estimates)
    if minus is not None:
        taken, eps = la.matmul(mixing, minus), la.precision(xp, noise.dtype).eps
        left = la.eye(backend, taken.shape[-2], taken.dtype) - la.matmul(taken, taken.mT)
        basis, live = inverse_factor(backend, la.finite(left), xp.full_like(lengths, 64 * eps))
        standard, mixing = la.matvec(basis.mT, standard), la.matmul(basis.mT, mixing)
        lengths = xp.where(live, lengths, 0.0)
    singular = ~la.all((lengths > 0) & (la.norm(mixing) * noise[..., None] < 1))
    # A perfect fit leaves no variance at all, and rejects whatever is not exactly true.
    perfect = la.all(la.all(spread == 0)) & (noise == 0) & ~la.all((estimates == 0) | unused)
    return xp.where(perfect, math.inf, la.dot(standard, standard)), singular & ~perfect
