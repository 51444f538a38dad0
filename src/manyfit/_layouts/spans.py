"""One fit per row of a table, on the rows since a given earlier one. This is for NumPy only.

The rows lie in chunks, as time does when it is cut into lengths of the window. A window is then a
suffix of one chunk and a prefix of the next, so its sums only ever add, however uneven the times.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Counts, Data, Index, Model, Origins, Sums
from manyfit._layouts.discounted import recurrence
from manyfit._layouts.groups import Grouping, GroupRows, Groups
from manyfit._tree import Array, Tree, tree_map


class Spans:
    def __init__(
        self, backend: Backend, model: Model, data: Data, starts: Array, chunks: Array
    ) -> None:
        """For each row, the first of its window, and the number of its chunk, counting from 0."""
        self.backend, self.model, self.data, self._starts, self._chunks = (
            backend,
            model,
            data,
            starts,
            chunks,
        )
        self.size = 8 * (model.k + 1) ** 2

    def _sums(self, start: int, stop: int) -> Sums:
        """Of the windows that end at those rows. Both parts are about the origin of the prefix."""
        backend, model, first = self.backend, self.model, self._starts[start]
        data = tree_map(lambda array: array[first:stop], self.data)
        chunks = self._chunks[first:stop] - self._chunks[first]
        rows = GroupRows(backend, Grouping(model, chunks[-1] + 2, True), data, chunks)
        following = GroupRows(backend, Grouping(model, chunks[-1] + 2, True), data, chunks + 1)

        origins = Origins()
        if model.intercept:
            retained = np.arange(rows.n) if rows.keep is None else np.flatnonzero(rows.keep)
            places = np.searchsorted(chunks[retained], np.arange(chunks[-1] + 2))
            places = retained[places.clip(max=len(retained) - 1)] if len(retained) else places * 0
            values = np.concat(
                [parts[0][:, places] for parts in (*rows.x_parts, rows.y_parts) if parts]
            )
            values = np.where(np.isfinite(values), values, 0).T
            origins = Origins(values[:, :-1], values[:, -1])

        counted, logs, invalid, _ = rows.counted()

        def terms(rows: GroupRows) -> Array:
            products = la.pair_products(rows.whitened(rows.xy(origins)))
            return la.stack([*products] if logs is None else [*products, logs])

        continues = np.concat(
            [[0], chunks[1:] == chunks[:-1], [0]], dtype=model.dtype, casting="unsafe"
        )[None]
        sums = recurrence(backend, terms(rows), continues[:, :-1])[:, start - first :]
        suffixes = recurrence(backend, terms(following)[:, ::-1], continues[:, :0:-1])
        starts, own = self._starts[start:stop] - first, chunks[start - first :]
        earlier = suffixes.take(rows.n - 1 - starts, -1)
        earlier[:, chunks[starts] == own] = 0
        sums = np.add(sums, earlier, out=earlier)

        def between(counts: Array | None) -> Array:
            so_far = (
                np.arange(rows.n + 1)
                if counts is None
                else np.cumulative_sum(counts[0], include_initial=True)
            )
            return so_far[start - first + 1 :] - so_far[starts]

        counts = Counts(between(counted), *(() if logs is None else (sums[-1], between(invalid))))
        return Sums.of(
            tree_map(lambda a: backend.take(a, own, 0), origins),
            la.symmetric(sums, model.k + 1),
            counts,
        )

    def map_sums(self, solve: Callable[..., Tree], penalty: None) -> Tree:
        """`solve(sums, None)` over blocks of the windows. No block is shorter than a window."""
        backend, ends = self.backend, np.arange(self.data.n)
        size = min(
            self.size / 2, backend.budget(self.model.dtype) / 4 / (ends + 1 - self._starts).max()
        )
        return backend.map_blocks(
            lambda ends: solve(self._sums(ends[0], ends[-1] + 1), None),
            (ends,),
            [(ends.shape, size)],
            self.model.dtype,
        )

    def doubled_sums(self, index: Index) -> Sums:
        """Each window's rows are a group."""
        assert index is not None
        backend, (ends,) = self.backend, index
        lengths = ends + 1 - self._starts[ends]

        def of(some: Any) -> Sums:
            codes = np.arange(len(ends[some])).repeat(lengths[some])
            places = np.arange(len(codes)) + (ends[some] + 1 - lengths[some].cumsum())[codes]
            data = tree_map(lambda array: backend.take(array, places, 0), self.data)
            return Groups(
                backend, Grouping(self.model, codes[-1] + 1, True), data, codes
            ).doubled_sums(None)

        blocks = (lengths.cumsum() * (self.model.k + 1) // backend.budget(self.model.dtype)).astype(
            int
        )
        return tree_map(
            lambda *parts: np.concat(parts), *(of(blocks == i) for i in np.unique(blocks))
        )
