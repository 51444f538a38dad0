"""The result of `ridge`."""

from typing import Any

from manyfit._models.ridge import RidgeSolution
from manyfit._results.base import Reading, Result
from manyfit._results.newdata import new_design, on_new_rows
from manyfit._results.text import describe
from manyfit._stats import ridge
from manyfit._tree import Array


def _attribute(name: str, doc: str) -> Any:
    def get(self: "RidgeFit") -> Array:
        return self._read(Reading(getattr(ridge, name), (), self._tree.params.shape[-1]))

    return property(get, doc=doc)


class RidgeFit(Result):
    """A batch of ridge fits. Shapes below follow the batch shape."""

    __slots__ = ()
    _tree: RidgeSolution

    params = _attribute("params", "(k,) The coefficients, with the intercept first.")
    rss = _attribute("rss", "The weighted sum of squared residuals, without the penalty.")
    r2 = _attribute("r2", "`1 - rss / tss`.")
    df_effective = _attribute(
        "df_effective", "The trace of the hat matrix. The intercept counts 1."
    )
    loo_mse = _attribute(
        "loo_mse", "The mean over rows of the weighted squared leave-one-out error."
    )
    status = _attribute("status", "The bits of `Status` that apply.")
    ok = _attribute("ok", "`status == 0`.")

    @property
    def _anchor(self) -> Array:
        return self._tree.status

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the parameters."""
        return self._labels.names

    def predict(self, X: Any, axis: int = -1) -> Array:
        """(m,) Fitted values for new rows `X` (..., m, p). `axis` is where the m rows go."""
        p = self._tree.params.shape[-1] - (self._tree.y_origin is not None)
        rows = new_design(self._labels, X, p)
        return on_new_rows(self, Reading(ridge.predict, (), 2), self._tree.unit.dtype, axis, rows)

    def __repr__(self) -> str:
        shown = ["params", "r2", "df_effective", "loo_mse"][
            : 3 + (self._tree.errors.pivotal is not None)
        ]
        return describe(self, ", ".join(self.names), *shown)
