"""Kernels for a GPU, in Python for `cupyx.jit`.

None is written by hand. The array code that a kernel stands in for is unrolled for one fit, or for
one row, and put into a loop over threads.
"""

from manyfit._kernels.on_cuda.fits import over_fits
from manyfit._kernels.on_cuda.groups import last_rows, over_groups
from manyfit._kernels.on_cuda.rows import over_rows

__all__ = ["last_rows", "over_fits", "over_groups", "over_rows"]
