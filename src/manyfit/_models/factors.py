"""Projecting out the dummies of one or more factors, without forming them.

The factor with most levels is taken out exactly, as group means. The others' effects solve the
normal equations that remain, by conjugate gradients, for all columns at once.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._tree import Array

# A chain of levels takes a step for each. Beyond this many, the fit is NOT_CONVERGED.
MOST_STEPS = 20_000


class Factors:
    def __init__(
        self,
        backend: Backend,
        codes: Sequence[Array],
        counts: Sequence[int],
        weights: Array,
        plain: bool,
    ) -> None:
        """For codes (n,) and weights (..., 1, n), which are all 1 if `plain`."""
        order = sorted(range(len(counts)), key=lambda i: -counts[i])
        self.codes, self.counts = [codes[i] for i in order], [counts[i] for i in order]
        self.backend, self._weights, self._plain = backend, weights, plain
        self._sizes = [
            backend.segment_reduce(weights, *pair)
            for pair in zip(self.codes, self.counts, strict=True)
        ]
        self._others = range(1, len(counts))

    def _sums(self, values: Array, i: int) -> Array:
        values = values if self._plain else values * self._weights
        return self.backend.segment_reduce(values, self.codes[i], self.counts[i])

    def _over_sizes(self, sums: Array, sizes: Array) -> Array:
        return sums / self.backend.xp.where(sizes > 0, sizes, 1.0)

    def _demeaned(self, values: Array) -> Array:
        means = self._over_sizes(self._sums(values, 0), self._sizes[0])
        return values - self.backend.take(means, self.codes[0], -1)

    def _on_rows(self, effects: Array) -> Array:
        """The sum of the other factors' effects, which lie end to end."""
        terms = [
            self.backend.take(effects[..., sum(self.counts[1:i]) :], self.codes[i], -1)
            for i in self._others
        ]
        return sum(terms[1:], terms[0])

    def _by_level(self, values: Array) -> Array:
        return la.join([self._sums(values, i) for i in self._others])

    def _cells(self) -> Array | None:
        """The weight of each pair of two factors' levels, if that is smaller than the rows."""
        backend, n = self.backend, self._weights.shape[-1]
        if len(self.counts) != 2 or math.prod(self.counts) > 4 * n:
            return None
        pairs = self.codes[0] * self.counts[1] + self.codes[1]
        cells = backend.segment_reduce(self._weights, pairs, math.prod(self.counts))
        return backend.xp.reshape(cells, (*cells.shape[:-2], *self.counts))

    @functools.cached_property
    def _system(self) -> tuple[Array, Array | None]:
        return la.join(self._sizes[1:]), self._cells()

    def _normal(self, effects: Array) -> Array:
        """Effects are known only up to a constant. A penalty the size of rounding settles it."""
        (sizes, cells), eps = self._system, la.precision(self.backend.xp, effects.dtype).eps
        if cells is None:
            return (
                self._by_level(self._demeaned(self._on_rows(effects))) + 16 * eps * sizes * effects
            )
        cells = cells[(None,) * (effects.ndim - cells.ndim) + (...,)]
        means = self._over_sizes(la.matmul(effects, cells.mT), self._sizes[0])
        return sizes * effects * (1 + 16 * eps) - la.matmul(means, cells)

    def _squares(self, sums: Array) -> Array:
        """Of the means by level, which the effects still have to take out."""
        return la.dot(sums, self._over_sizes(sums, self._system[0]))[..., None]

    def _solve(self, sums: Array) -> Array:
        xp, eps = self.backend.xp, la.precision(self.backend.xp, sums.dtype).eps
        scale = xp.max(xp.abs(sums), axis=-1, keepdims=True)
        sums = sums / xp.where(scale > 0, scale, 1.0)
        enough, most = self._squares(sums) * eps * eps, min(10 * sums.shape[-1] + 100, MOST_STEPS)

        def step(state: Any) -> tuple[Any, Array]:
            effects, rest, direction, squares = state
            moved, going = self._normal(direction), squares > enough
            curvature = la.dot(direction, moved)[..., None]
            going = going & (curvature > 0)
            length = xp.where(going, squares / xp.where(going, curvature, 1.0), 0.0)
            rest = rest - length * moved
            left = xp.where(going, self._squares(rest), 0.0)
            turned = self._over_sizes(rest, self._system[0]) + direction * (
                left / xp.where(going, squares, 1.0)
            )
            return (effects + length * direction, rest, turned, left), xp.any(left > enough)

        start = (sums * 0, sums, self._over_sizes(sums, self._system[0]), self._squares(sums))
        return self.backend.iterate(most, step, start)[0] * scale

    def within(self, values: Array) -> tuple[Array, Array]:
        """Columns (..., c, n) of length up to 1, less their effects, and which converged."""
        xp, values = self.backend.xp, self._demeaned(values)
        converged = xp.ones_like(values[..., 0], dtype=xp.bool)
        if self._others:
            sums, _ = self._by_level(values), self._system
            effects = self.backend.solve_linear(self._normal, self._solve, sums)
            missed = self._squares(self.backend.stop_gradient(sums - self._normal(effects)))
            converged = missed[..., 0] <= la.precision(xp, values.dtype).eps ** 1.4
            values = values - self._on_rows(effects)
        # A second time, this also takes out the rounding of large means.
        return self._demeaned(values), converged

    # Counting

    def _largest(self, numbers: Array, i: int) -> Array:
        """For each level, the largest of the numbers on its retained rows, or -1."""
        backend = self.backend
        numbers = numbers if self._plain else backend.xp.where(self._weights > 0, numbers, -1)
        return backend.xp.maximum(
            backend.segment_reduce(numbers, self.codes[i], self.counts[i], "max"), -1
        )

    def _levels(self, i: int) -> Array:
        return la.count(self._sizes[i] > 0)[..., 0]

    def _components(self, i: int, j: int) -> Array:
        """The number of sets of levels that rows connect. Each ends up named by its last of j's."""
        backend, xp, own = self.backend, self.backend.xp, la.arange(self.backend, self.counts[j])

        def step(names: Array) -> tuple[Array, Array]:
            across = self._largest(backend.take(names, self.codes[j], -1), i)
            new = xp.maximum(self._largest(backend.take(across, self.codes[i], -1), j), names)
            new = xp.take_along_axis(new, new, axis=-1)
            return new, xp.any(new != names)

        names = backend.iterate(self.counts[j], step, la.broadcast(own, self._sizes[j].shape))
        return la.count((names == own) & (self._sizes[j] > 0))[..., 0]

    def rank(self) -> Array:
        """Of the dummies. It is exact for two factors, and an upper bound beyond."""
        rank = self._levels(0)
        for j in self._others:
            shared = functools.reduce(
                self.backend.xp.maximum, (self._components(i, j) for i in range(j))
            )
            rank = rank + self._levels(j) - shared
        return rank

    def nested_levels(self, ways: Sequence[Array]) -> Array:
        """The levels beyond the first, of the factors whose every level lies in one cluster."""
        xp, total = self.backend.xp, 0
        for i, codes in enumerate(self.codes):
            nested = False
            for clusters in (way[..., None, :] for way in ways):
                same = self.backend.take(self._largest(clusters, i), codes, -1) == clusters
                nested = (
                    la.all(same if self._plain else same | (self._weights <= 0))[..., 0] | nested
                )
            total = total + xp.where(nested, self._levels(i) - 1, 0)
        return total
