"""Sums by segment where there is no float64.

A scatter adds its terms one by one. So a long segment is dealt out to several short ones, whose
sums are then added in the same way.
"""

from collections.abc import Callable

from manyfit._backends.base import Backend
from manyfit._tree import Array

SHORT_SEGMENT = 256
# Multiplying by this, modulo 2³², spreads any regular pattern of rows evenly.
GOLDEN = 0x9E3779B1 - 2**32


def sum_in_lanes(
    backend: Backend, add: Callable[..., Array], rows: Array, codes: Array, count: int
) -> Array:
    """Sums (count, ...) of `rows` (n, ...) by their `codes`, as `add` would give them."""
    xp = backend.xp
    # A symbolic size may be large.
    longest = codes.shape[0] if isinstance(codes.shape[0], int) else 2**24
    while longest > 2 * SHORT_SEGMENT:
        n = codes.shape[0]
        lanes = add(xp.ones_like(codes), codes, count) // SHORT_SEGMENT + 1
        ends = xp.cumulative_sum(lanes)
        end, own = xp.stack([ends, lanes], axis=-1)[codes].T
        # From 0 to just below 1.
        numbers = xp.arange(n, dtype=codes.dtype, device=backend.device)
        share = xp.astype((numbers * GOLDEN >> 12) % 2**20, xp.float32) / 2**20
        slots = count + n // SHORT_SEGMENT
        rows = add(rows, end - 1 - xp.astype(share * own, end.dtype), slots)
        # The slots that no segment has hold zeros.
        starts = add(xp.ones_like(ends[:-1]), ends[:-1], slots)
        codes, longest = xp.cumulative_sum(starts), longest // SHORT_SEGMENT + 1
    return add(rows, codes, count)
