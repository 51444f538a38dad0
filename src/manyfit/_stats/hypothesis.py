"""What all hypothesis tests share."""

import math
from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._linalg.triangular import invert_triangle, triangularise
from manyfit._stats.fisher import chi2_log_tail, f_log_tail
from manyfit._stats.student import t_log_tail
from manyfit._tree import Array

# The working arrays of the F tail, in elements per value.
F_TAIL_SIZE = 128


class Test(NamedTuple):
    statistic: Array
    df_num: Array
    #: None for a chi-square test.
    df_den: Array | None
    estimate: Array | None = None
    stderr: Array | None = None


def log_pvalue(backend: Backend, distribution: str, test: Test) -> Array:
    def tail(statistic: Array, *counts: Array | None) -> Array:
        dfs = [
            la.cast(backend.xp.maximum(la.collapse(n), 1), statistic.dtype)
            for n in counts
            if n is not None
        ]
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
    backend: Backend, estimates: Array, spread: Array, noise: Array, unused: Array
) -> tuple[Array, Array]:
    """estimatesᵀ (spread spreadᵀ)⁻¹ estimates, and whether that is singular up to `noise`."""
    xp, (mixing, lengths) = backend.xp, standardiser(backend, spread, unused)
    standard = la.matvec(mixing, estimates)
    singular = ~la.all((lengths > 0) & (la.norm(mixing) * noise[..., None] < 1))
    # A perfect fit leaves no variance at all, and rejects whatever is not exactly true.
    perfect = la.all(la.all(spread == 0)) & (noise == 0) & ~la.all((estimates == 0) | unused)
    return xp.where(perfect, math.inf, la.dot(standard, standard)), singular & ~perfect
