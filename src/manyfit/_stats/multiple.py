"""Adjustment for many tests."""

import math

from manyfit._backends import Backend
from manyfit._tree import Array


def benjamini_hochberg(be: Backend, pvalues: Array) -> Array:
    """Adjusted values along the last axis. NaN, or a value outside [0, 1], gives NaN."""
    xp, counted = be.xp, (pvalues >= 0) & (pvalues <= 1)
    pvalues = xp.where(counted, pvalues, 2.0)
    order = be.argsort(be.constant(pvalues))
    ranks = be.cast(be.arange(pvalues.shape[-1]) + 1, pvalues.dtype)
    count = be.cast(be.count(counted), pvalues.dtype)[..., None]
    ascending = xp.take_along_axis(pvalues, order, axis=-1)
    scaled = xp.where(ascending <= 1, xp.minimum(ascending * (count / ranks), 1.0), 1.0)
    return xp.where(counted, be.unsort(be.minimum_from_end(scaled), order), math.nan)
