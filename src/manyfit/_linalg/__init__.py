"""Batched linear algebra in the array API standard, in plain and in doubled precision.

Other modules import this one as `la`. A function finds its back end from its first array, unless
it loops or makes an array from nothing.
"""

from manyfit._linalg.arrays import (
    all,
    arange,
    asarray,
    broadcast,
    cast,
    collapse,
    contiguous,
    copy,
    count,
    diagonal,
    export,
    eye,
    flag,
    full,
    is_moderate,
    join,
    largest,
    map_statistic,
    marked,
    pad,
    stack,
    with_first,
)
from manyfit._linalg.guards import divide, finite, log, only, sqrt
from manyfit._linalg.precision import precision
from manyfit._linalg.products import cross, dot, matmul, matvec, norm, pair_products, sum, symmetric

__all__ = [
    "all", "arange", "asarray", "broadcast", "cast", "collapse", "contiguous", "copy", "count",
    "cross", "diagonal", "divide", "dot", "export", "eye", "finite", "flag", "full", "is_moderate",
    "join", "largest", "log", "map_statistic", "marked", "matmul", "matvec", "norm", "only",
    "pad", "pair_products", "precision", "sqrt", "stack", "sum", "symmetric", "with_first",
]  # fmt: skip
