"""Kernels in Numba. They read data as it is stored, and hold no lock, so threads can share them."""

from manyfit._kernels.on_numba.cholesky import solve_normal
from manyfit._kernels.on_numba.combinations import exact_combinations
from manyfit._kernels.on_numba.dense import (
    cross_products,
    doubled_products,
    ranges,
    residual_squares,
    response_products,
)
from manyfit._kernels.on_numba.groups import (
    group_cross_products,
    group_doubled_products,
    group_ranges,
    group_residual_squares,
)
from manyfit._kernels.on_numba.recurrence import recurrence
from manyfit._kernels.on_numba.scores import score_products
from manyfit._kernels.on_numba.windows import window_products

__all__ = [
    "cross_products",
    "doubled_products",
    "exact_combinations",
    "group_cross_products",
    "group_doubled_products",
    "group_ranges",
    "group_residual_squares",
    "ranges",
    "recurrence",
    "residual_squares",
    "response_products",
    "score_products",
    "solve_normal",
    "window_products",
]  # fmt: skip
