"""The result of `diagnose`."""

from typing import Any

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._results.base import Labels, Reading, Result
from manyfit._results.fit import Fit
from manyfit._results.hypothesis import TestResult
from manyfit._results.text import describe
from manyfit._stats.inference import Statistics
from manyfit._stats.influence import Diagnosis, PerRow, deletion_measure
from manyfit._tree import Array, tree_map

PER_ROW = ("fitted", "residuals", "leverage", "rstandard", "rstudent", "cooks", "dffits")


def _measure(backend: Backend, diagnosis: Diagnosis, name: str) -> Array:
    for stored in (diagnosis.influence, diagnosis.influence.rows):
        if name in stored._fields:
            return la.copy(getattr(stored, name))
    rank = Statistics(backend, diagnosis.solution).rank()
    return deletion_measure(backend, name, diagnosis.influence.rows, rank[..., None])


def _per_row(name: str, doc: str) -> Any:
    def get(self: "Diagnostics") -> Array:
        return self._on_rows(name)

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

    def _on_rows(self, name: str) -> Array:
        n, axis = self._tree.influence.rows.fitted.shape[-1], self._labels.axis
        values = self._read(Reading(_measure, (name,), 3 * n))
        return values if axis == -1 else self._backend.xp.moveaxis(values, -1, axis)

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


class GroupDiagnostics(Diagnostics):
    """The values for each row are in the table's order, and all else is for each group."""

    __slots__ = ("_rows",)
    #: Each row's group, and its values.
    _rows: tuple[Array, PerRow]

    def __init__(self, tree: Any, labels: Labels, rows: Any = None) -> None:
        super().__init__(tree, labels)
        object.__setattr__(self, "_rows", rows)

    @classmethod
    def of(
        cls, fit: Fit, groups: Array, parts: list[tuple[Array, Array, Diagnostics]]
    ) -> Diagnostics:
        """From the diagnostics of some groups at a time, with their numbers and their rows."""
        if not parts:
            raise ValueError("no row has a key of by, so there is nothing to diagnose")
        rows = PerRow(*np.full((len(PerRow._fields), len(groups) + 1), np.nan, fit._dtype))
        for _, sources, part in parts:
            for whole, values in zip(rows, part._tree.influence.rows, strict=True):
                whole[sources] = values
        order = np.argsort(np.concat([numbers for numbers, _, _ in parts]))
        tests = (part.broadcast()._tree.influence._replace(rows=None) for _, _, part in parts)  # type: ignore[arg-type]
        influence = tree_map(lambda *arrays: np.concat(arrays)[order], *tests)
        return cls(
            Diagnosis(fit._tree, influence), fit._labels, (groups, tree_map(lambda a: a[:-1], rows))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tree, self._labels, self._rows)

    def _flatten(self) -> Any:
        return (self._tree, self._rows), self._labels

    @classmethod
    def _unflatten(cls, labels: Labels, children: Any) -> Any:
        return cls(children[0], labels, children[1])

    def broadcast(self) -> Any:
        return GroupDiagnostics(super().broadcast()._tree, self._labels, self._rows)

    def _on_rows(self, name: str) -> Array:
        groups, rows = self._rows
        if name in rows._fields:
            return getattr(rows, name).copy()
        return self._backend.run(
            lambda backend, _: deletion_measure(backend, name, rows, self.fit.rank[groups]),
            None,
            None,
        )

    def __getitem__(self, index: Any) -> Any:
        """The same for the rows of those groups."""
        picked, (groups, rows) = super().__getitem__(index), self._rows
        numbers, chosen = np.full(len(self) + 1, -1), np.arange(len(self))[index]
        if chosen.ndim > 1 or len(np.unique(chosen)) < chosen.size:
            raise IndexError("the diagnostics of groups take an index that names each group once")
        numbers[chosen.ravel()] = np.arange(chosen.size)
        (solution, influence), own = picked._tree, numbers[groups] >= 0
        rows = tree_map(lambda values: values[own], rows)
        if not picked.shape:
            return Diagnostics(Diagnosis(solution, influence._replace(rows=rows)), picked._labels)
        return GroupDiagnostics(picked._tree, picked._labels, (numbers[groups[own]], rows))
