"""The result of `fama_macbeth`."""

from typing import Any, NamedTuple

import numpy as np

from manyfit import _linalg as la
from manyfit._lstsq.solution import Solution
from manyfit._results import frames, text
from manyfit._results.base import Result
from manyfit._results.fit import Fit
from manyfit._tree import Array


class Means(NamedTuple):
    #: A fit without predictors for each term, along the last batch axis.
    solution: Solution
    nobs: Array


def _attribute(name: str, doc: str) -> Any:
    return property(lambda self: getattr(self._means, name)[..., 0], doc=doc)


class FamaMacBeth(Result):
    """The mean of each coefficient over a series of fits. Shapes below follow the batch shape."""

    __slots__ = ()
    _tree: Means

    params = _attribute("params", "(k,) The means.")
    stderr = _attribute("stderr", "(k,) Their standard errors.")
    tvalue = _attribute("tvalue", "(k,) `params / stderr`.")
    pvalue = _attribute("pvalue", "(k,) Two-sided p-values.")

    @property
    def _anchor(self) -> Array:
        return self._tree.nobs

    @property
    def _means(self) -> Fit:
        return Fit(self._tree.solution, self._labels._replace(names=("mean",), keys=None))

    @property
    def nobs(self) -> Array:
        """The number of fits that have `params`."""
        return la.export(la.copy(self._tree.nobs))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the parameters."""
        return self._labels.names

    def conf_int(self, level: float = 0.95) -> Array:
        """(k, 2) Confidence intervals for `params`."""
        return self._means.conf_int(level)[..., 0, :]

    def _terms(self) -> dict[str, Array]:
        return {name: values[..., 0] for name, values in self._means._terms().items()}

    def to_frame(self) -> Any:
        """A table with a row per term, and the number of fits that have it."""
        counts = self._backend.to_host(self._means.nobs)
        return frames.term_table(self, self._terms() | {"nobs": counts})

    def summary(self) -> str:
        """A table of the means."""
        method, nobs, terms = self._labels.method, self._backend.to_host(self.nobs), self._terms()
        logs, lines = self._backend.to_host(self._means.log_pvalue)[..., 0], []
        for at in np.ndindex(self.shape):
            title = f"Fama-MacBeth, {nobs[at]:,} fits" + f" with {method} standard errors" * (
                method != "classic"
            )
            table = text.coefficient_table(
                self.names, logs[at], {n: v[at] for n, v in terms.items()}
            )
            lines += [title + f", at {at}" * bool(at), "", *table, ""]
        return text.Summary("\n".join(lines[:-1]))

    def __repr__(self) -> str:
        return text.describe(self, ", ".join(self.names), "params", "stderr", "nobs")
