"""What all hypothesis tests share."""

import math
from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._linalg.cholesky import inverse_factor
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


def wald(backend: Backend, estimates: Array, covariance: Array) -> tuple[Array, Array]:
    """estimatesᵀ covariance⁻¹ estimates, and whether the covariance is singular."""
    xp, diagonal = backend.xp, backend.stop_gradient(la.diagonal(covariance))
    floor = diagonal * la.precision(xp, diagonal.dtype).eps ** 0.75
    # A perfect fit leaves no variance at all, and rejects whatever is not exactly true.
    perfect = la.all(diagonal == 0)
    covariance = xp.where(
        perfect[..., None, None], la.eye(backend, diagonal.shape[-1], floor.dtype), covariance
    )
    basis, live = inverse_factor(backend, covariance, floor)
    standard = la.matvec(basis.mT, estimates)
    statistic = la.dot(standard, standard)
    singular = ~la.all(live) | (perfect & (statistic == 0))
    return xp.where(perfect, math.inf, statistic), singular
