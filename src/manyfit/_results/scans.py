"""The results of `top_pairs` and `permutation_test`."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from manyfit import _linalg as la
from manyfit._extras import require
from manyfit._inputs.labels import same_labels
from manyfit._lstsq.solution import Solution
from manyfit._results import frames
from manyfit._results.base import Result
from manyfit._results.fit import LineFit
from manyfit._results.text import describe
from manyfit._tree import Array

_SLOPE = ("slope", "slope_stderr", "slope_tvalue", "slope_pvalue", "slope_log_pvalue")


class Hits(NamedTuple):
    solution: Solution
    x_index: Array
    y_index: Array
    #: One number, which all pairs share.
    tests: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Named:
    """The labels of the series in x and in y, where they have any."""

    x: Any
    y: Any


def _stored(name: str, doc: str) -> Any:
    return property(lambda self: la.export(la.copy(getattr(self._tree, name))), doc=doc)


def _of_slope(name: str) -> Any:
    def get(self: Any) -> Array:
        return getattr(LineFit(self._tree.solution, self._labels), name)

    return property(get, doc=f"As `{name}` of a `LineFit`.")


class TopPairs(Result):
    """The pairs that `top_pairs` kept. All attributes but `num_tests` have one entry for each."""

    __slots__ = ()
    _tree: Hits

    x_index = _stored("x_index", "The place of each pair's x.")
    y_index = _stored("y_index", "The place of its y.")
    slope, slope_stderr, slope_tvalue, slope_pvalue, slope_log_pvalue = map(_of_slope, _SLOPE)

    @property
    def _anchor(self) -> Array:
        return self._tree.x_index

    @property
    def num_tests(self) -> Array:
        """The number of pairs that have a p-value, kept or not."""
        return la.export(self._backend.xp.max(self._tree.tests))

    def __getitem__(self, index: Any) -> Any:
        picked = Result.__getitem__(TopPairs(self._tree._replace(tests=None), self._labels), index)
        tests = self._backend.xp.reshape(self._tree.tests, (1,) * len(picked.shape))
        return TopPairs(picked._tree._replace(tests=tests), self._labels)

    def to_frame(self) -> Any:
        """A table with a row per pair. It has the labels `x` and `y` of series that had some."""
        import narwhals as nw

        host = self._backend.to_host
        columns = {
            name: np.ravel(host(getattr(self, name))) for name in ("x_index", "y_index", *_SLOPE)
        }
        for side in "yx":
            labels = getattr(self._labels.encoder, side)
            if labels is not None and not same_labels(labels, range(len(labels))):
                columns = {side: np.asarray(labels)[columns[f"{side}_index"]]} | columns
        return nw.from_dict(
            columns, backend=require(self._labels.library or "pandas", "tables")
        ).to_native()

    def __repr__(self) -> str:
        return describe(self, "", "x_index", "y_index", "slope", "slope_pvalue")


class Permuted(NamedTuple):
    tvalue: Array
    pvalue: Array
    fwer_pvalue: Array


class PermutationResult(Result):
    """A permutation test for each response. All attributes have the batch shape."""

    __slots__ = ()
    _tree: Permuted

    tvalue = _stored("tvalue", "The observed t of the slope.")
    pvalue = _stored("pvalue", "The share of resamples that reach it, on its own response.")
    fwer_pvalue = _stored("fwer_pvalue", "The share that reach it on any response.")

    @property
    def _anchor(self) -> Array:
        return self._tree.tvalue

    def to_frame(self) -> Any:
        """A table with a row per response."""
        columns = {
            name: np.ravel(self._backend.to_host(values))
            for name, values in self._tree._asdict().items()
        }
        return frames.with_keys(self, np.arange(math.prod(self.shape)), columns)

    def __repr__(self) -> str:
        return describe(self, "", *Permuted._fields)
