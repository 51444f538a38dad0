"""JAX: sums by segment where there is no float64.

A scatter adds its terms one by one. So a long segment is dealt out to several short ones, whose
sums are then added in the same way.
"""

import functools

import jax
import jax.numpy as jnp

from manyfit._tree import Array

SHORT_SEGMENT = 256
# Multiplying by this spreads any regular pattern of rows evenly.
GOLDEN = 0x9E3779B1


@functools.partial(jax.jit, static_argnums=2)
def sum_in_lanes(rows: Array, codes: Array, count: int) -> Array:
    """Sums (count, ...) of `rows` (n, ...) by their `codes`."""
    # A symbolic size may be large.
    longest = codes.size if isinstance(codes.size, int) else 2**24
    while longest > 2 * SHORT_SEGMENT:
        n = codes.size
        lanes = jax.ops.segment_sum(jnp.ones_like(codes), codes, count) // SHORT_SEGMENT + 1
        end, own = jnp.stack([jnp.cumsum(lanes), lanes], axis=-1)[codes].T
        # From 0 to just below 1.
        share = (jnp.arange(n, dtype=jnp.uint32) * jnp.uint32(GOLDEN) >> 12) / 2**20
        slots = count + n // SHORT_SEGMENT
        rows = jax.ops.segment_sum(rows, end - 1 - (share * own).astype(end.dtype), slots)
        # The slots that no segment has hold zeros.
        codes = jnp.repeat(jnp.arange(count), lanes, total_repeat_length=slots)
        longest = longest // SHORT_SEGMENT + 1
    return jax.ops.segment_sum(rows, codes, count)
