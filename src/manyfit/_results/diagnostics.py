"""The result of `diagnose`."""

from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._results.base import Labels, Reading, Result
from manyfit._results.fit import Fit
from manyfit._results.hypothesis import TestResult
from manyfit._results.text import describe
from manyfit._stats.influence import Diagnosis, deletion_measure
from manyfit._tree import Array, tree_map

PER_ROW = ("fitted", "residuals", "leverage", "rstandard", "rstudent", "cooks", "dffits")


def _measure(backend: Backend, diagnosis: Diagnosis, name: str) -> Array:
    for stored in (diagnosis.influence, diagnosis.influence.rows):
        if name in stored._fields:
            return la.copy(getattr(stored, name))
    return deletion_measure(backend, name, diagnosis)


def _per_row(name: str, doc: str) -> Any:
    def get(self: "Diagnostics") -> Array:
        n = self._tree.influence.rows.fitted.shape[-1]
        values = self._read(Reading(_measure, (name,), 3 * n))
        axis = self._labels.axis
        return values if axis == -1 else self._backend.xp.moveaxis(values, -1, axis)

    return property(get, doc=doc)


class Diagnostics(Result):
    """Residuals and influence for each row, in the layout of y, and tests for each fit.

    A removed row has NaN influence measures, and a fitted value and residual where its data allow.
    After indexing, the rows are on the last axis.
    """

    __slots__ = ()
    _tree: Diagnosis
    _has_rows = True

    fitted = _per_row("fitted", "The fitted values.")
    residuals = _per_row("residuals", "`y - fitted`, unweighted.")
    leverage = _per_row("leverage", "The diagonal of the hat matrix.")
    rstandard = _per_row("rstandard", "Residuals over their standard errors.")
    rstudent = _per_row("rstudent", "The same, with the variance estimated without the row.")
    cooks = _per_row("cooks", "Cook's distances.")
    dffits = _per_row(
        "dffits", "The change in a row's fitted value without it, in standard errors."
    )

    @property
    def _anchor(self) -> Array:
        return self._tree.solution.response.status

    def _at_rows(self, places: Array) -> "Diagnostics":
        backend, (solution, influence) = self._backend, self._tree
        at = la.asarray(backend, places)
        rows = tree_map(lambda values: backend.take(values, at, -1), influence.rows)
        return Diagnostics(Diagnosis(solution, influence._replace(rows=rows)), self._labels)

    @property
    def fit(self) -> Fit:
        """The fit itself."""
        return Fit(self._tree.solution, self._labels._replace(axis=-1))

    @property
    def durbin_watson(self) -> Array:
        """The Durbin-Watson statistic, which is near 2 without autocorrelation."""
        return self._read(Reading(_measure, ("durbin_watson",)))

    @property
    def breusch_pagan(self) -> TestResult:
        """The studentised Breusch-Pagan test for a variance that depends on X."""
        return TestResult(self._tree.influence.breusch_pagan, Labels(method="chi-square"))

    @property
    def jarque_bera(self) -> TestResult:
        """The Jarque-Bera test for normal residuals."""
        return TestResult(self._tree.influence.jarque_bera, Labels(method="chi-square"))

    def __repr__(self) -> str:
        return describe(self, ", ".join(self._labels.names), "durbin_watson")
