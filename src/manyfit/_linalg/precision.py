"""The thresholds of the check and of aliasing. docs/accuracy.md explains them."""

import functools
from typing import NamedTuple

from manyfit._tree import DType, Namespace


class Precision(NamedTuple):
    eps: float
    bits: int
    #: Sums of squares between this and its reciprocal neither underflow nor overflow.
    smallest: float
    #: A remainder below this share of the terms it is left from is rounding noise.
    aliasing: float
    #: The most that plain precision may amplify rounding errors, in a column and in RSS.
    column_loss: float
    rss_loss: float
    #: Beyond this loss in RSS, summing it from the residuals is not enough.
    residual_loss: float = 2.0**17


@functools.cache
def precision(xp: Namespace, dtype: DType) -> Precision:
    info = xp.finfo(dtype)
    eps, smallest = float(info.eps), float(info.smallest_normal) / float(info.eps)
    if info.bits == 32:
        return Precision(eps, 24, smallest, eps**0.9, 2.0**7, 2.0**9)
    return Precision(eps, 53, smallest, eps**0.9, 2.0**10, 2.0**13)
