"""Evaluating terms on all rows of a table.

A part that reads only its own row runs on the rows where its operands are present, so a gap stays
a gap. A part that reads other rows sees those of its own unit, in order.
"""

import ast
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit._formula import syntax
from manyfit._formula.columns import (
    as_floats,
    check_meaning,
    from_table,
    gaps_of,
    holds_days,
    infinities_of,
    pd,
    sources_of,
    taken,
    tidy,
)
from manyfit._formula.syntax import callee, columns_of, keywords, run
from manyfit._formula.timeline import Timeline

_DIFFERENCE = ast.parse("_0 - _1", mode="eval").body


class Terms:
    """`state` is filled while training, and says what the training rows gave afterwards."""

    def __init__(self, timeline: Timeline, state: dict[str, Any], training: bool) -> None:
        self._timeline, self._state, self._training = timeline, state, training
        self._n = len(timeline.table)
        self._columns: dict[str, Any] = {}
        #: The rows that transforms take their state from.
        self.remaining = np.ones(self._n, bool)

    def column(self, name: str) -> Any:
        if name not in self._columns:
            series, key = self._timeline.table[name], syntax.MARK + name
            column = from_table(series)
            if self._training and holds_days(series):
                self._state.setdefault("days", set()).add(name)
            if self._training and column.dtype == "category":
                self._state[key] = column.dtype
            elif key in self._state:
                column = as_categories(name, column, self._state[key])
            self._columns[name] = column
        return self._columns[name]

    def labelled(self, node: ast.expr, categories: Any) -> Any:
        """pandas gives every date a time of day, which does not belong in a level's name."""
        if (
            syntax.column_of(node) not in self._state.get("days", ())
            or categories.dtype != "category"
        ):
            return categories
        return categories.cat.rename_categories(pd.Timestamp.date)

    def value(self, node: ast.expr) -> Any:
        if (column := syntax.column_of(node)) is not None:
            return self.column(column)
        (name, arguments), key = callee(node), ast.unparse(node)
        options = [*arguments[1:], *keywords(node)]
        if name == "C" and not options:
            return self.value(arguments[0]).astype("category")
        if syntax.is_rowwise(node) and columns_of(node):
            parts = syntax.operands(node)
            return _rowwise(node, syntax.replaced(node, parts), parts, list(map(self.value, parts)))
        if name in syntax.STATEFUL:
            return self._transformed(node, key)
        if not self._training and key in self._state:
            return self._summary(key)
        if name == "lag" or (name in (".shift", ".diff") and _counts_only(options)):
            return self._shifted(node, name, arguments[0], options)
        if name in syntax.RUNNING | syntax.SUMMARIES and not options:
            return self._grouped(key, name, self.value(arguments[0]))
        return self._unit_by_unit(node, key)

    def call(self, node: Any, function: Callable[..., Any], first: Any, **more: Any) -> Any:
        """`function` on `first` and the node's other arguments."""
        rest = ast.Call(ast.Name("_0", ast.Load()), node.args[1:], node.keywords)
        names = columns_of(rest) if self._training else []
        values = {syntax.MARK + name: self.column(name) for name in names}
        key = ast.unparse(rest)
        if self._training:
            self._state[key] = run(rest, values | {"_0": lambda *a, **k: (a, k)})
        arguments, named = self._state[key]
        return function(first, *arguments, **named, **more)

    def _transformed(self, node: ast.expr, key: str) -> Any:
        name, (first, *_) = callee(node)
        column = self.value(first)
        check_meaning(_shown(first), column)
        infinite = infinities_of(column)
        rows, values = ~gaps_of(column) & ~infinite, as_floats(column).to_numpy()
        if self._training:
            self._state[key], sample = {}, values[rows & self.remaining]
            if not len(sample) and values.ndim == 1:
                # No fit has an answer then, but the term still has its columns.
                sample = np.arange(100.0)
            self.call(node, syntax.NAMESPACE[name], sample, _state=self._state[key])
            if name in syntax.SPLINES:
                # A spline may refuse a removed row that lies beyond the others.
                rows &= (values >= sample.min()) & (values <= sample.max())
        found = self.call(node, syntax.NAMESPACE[name], values[rows], _state=self._state[key])
        result = taken(tidy(found), sources_of(rows))
        result[infinite] = np.inf
        result.attrs["metadata"] = getattr(found, "__formulaic_metadata__", None)
        return result

    def _shifted(self, node: ast.expr, name: str, first: ast.expr, options: list[Any]) -> Any:
        counts = [run(o.value if isinstance(o, ast.keyword) else o, {}) for o in options] or [1]
        if len(counts) > 1 or not isinstance(counts[0], int):
            raise TypeError(f"{name} takes one whole number of periods")
        column = self.value(first)
        earlier = taken(column, self._timeline.earlier(counts[0], name == "lag"))
        if name != ".diff":
            return earlier
        return _rowwise(_DIFFERENCE, _DIFFERENCE, [first, node], [column, earlier])

    def _unsorted(self, column: Any) -> Any:
        sources = np.full(self._n, -1)
        sources[self._timeline.order] = np.arange(len(column))
        return taken(column, sources)

    def _grouped(self, key: str, name: str, column: Any) -> Any:
        timeline = self._timeline
        if name not in (".min", ".max", ".cummin", ".cummax", ".ffill", ".bfill"):
            column = as_floats(column)
        if name in syntax.RUNNING:
            timeline.steps(1)
        groups = column.iloc[timeline.order].groupby(timeline.starts.cumsum())
        if name in syntax.RUNNING:
            return self._unsorted(tidy(getattr(groups, name[1:])()))
        return self._remembered(key, tidy(groups.transform(name[1:])))

    def _remembered(self, key: str, summaries: Any) -> Any:
        """A summary of the training rows, such as their mean, holds for new rows too."""
        self._state[key] = None if self._timeline.keys else summaries[:1].copy()
        return self._unsorted(summaries)

    def _summary(self, key: str) -> Any:
        if self._state[key] is None:
            raise ValueError(
                "it summarises each group's training rows, which the fit does not keep. Make it a "
                "column of both tables"
            )
        return taken(self._state[key], np.zeros(self._n, int))

    def _unit_by_unit(self, node: ast.expr, key: str) -> Any:
        """Any other code is run on each unit's rows in turn."""
        parts = [p for p in ast.walk(node) if callee(p)[0] in ("lag", *syntax.STATEFUL)]
        code, timeline = syntax.replaced(node, parts), self._timeline  # type: ignore[arg-type]
        named = {syntax.MARK + name: self.column(name) for name in columns_of(code)}
        columns = named | {f"_{i}": self.value(p) for i, p in enumerate(parts)}  # type: ignore[arg-type]
        columns = {name: _for_any_code(v.iloc[timeline.order]) for name, v in columns.items()}
        edges = [0, *np.flatnonzero(timeline.starts)[1:], len(timeline.order)]
        pieces, summary = [], True
        for start, stop in itertools.pairwise(edges):
            found = run(code, {name: _rows(v, slice(start, stop)) for name, v in columns.items()})
            if isinstance(found, dict) or np.ndim(found):
                summary = False
            else:
                found = [found] * (stop - start)
            pieces.append(tidy(found))
            if len(pieces[-1]) != stop - start:
                raise ValueError(f"it gives {len(pieces[-1])} values for {stop - start} rows")
        result = tidy(pd.concat(pieces))
        if summary:
            return self._remembered(key, result)
        result = self._unsorted(result)
        if result.ndim == 2 or result.dtype.kind == "f":
            return result
        # Only floats pass a gap on by themselves.
        gaps = np.any([np.zeros(self._n, bool), *map(gaps_of, named.values())], axis=0)
        return taken(result, sources_of(~gaps, in_place=True))


def as_categories(name: str, column: Any, dtype: Any) -> Any:
    codes = dtype.categories.get_indexer(column)
    if (unseen := (codes < 0) & ~gaps_of(column)).any():
        raise ValueError(
            f"column {name!r} has levels that the fit has not seen: "
            f"{sorted(map(str, set(column[unseen])))[:20]}"
        )
    return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))


def _shown(node: ast.expr) -> str:
    return ast.unparse(node).replace(syntax.MARK, "")


def _counts_only(options: list[Any]) -> bool:
    names = [option.arg if isinstance(option, ast.keyword) else "periods" for option in options]
    return names in ([], ["periods"]) and not any(map(columns_of, options))


def _for_any_code(column: Any) -> Any:
    """Integers could wrap around in it."""
    return column if column.ndim == 2 or column.dtype == bool else as_floats(column)


def _rows(column: Any, rows: Any) -> Any:
    """Several columns are an array, which does not align itself with a series."""
    return column.to_numpy()[rows] if column.ndim == 2 else column.iloc[rows].reset_index(drop=True)


def _rowwise(node: ast.expr, code: ast.expr, parts: list[ast.expr], columns: list[Any]) -> Any:
    name, arguments = callee(node)
    required = columns
    if name in syntax.READ_GAPS | syntax.CONDITIONAL:
        condition = arguments[name != "np.where" :][:1] if name in syntax.CONDITIONAL else []
        required = [v for part, v in zip(parts, columns, strict=True) if part in condition]
    rows = ~np.any([np.zeros(len(columns[0]), bool), *map(gaps_of, required)], axis=0)
    # In these, floats pass their own gaps on.
    simple = isinstance(getattr(node, "op", None), ast.Add | ast.Sub | ast.Mult | ast.Div)
    everywhere = rows.all() or (simple and all(v.ndim == 1 and v.dtype == float for v in columns))
    given = columns if everywhere else [tidy(column[rows]) for column in columns]
    given = [as_floats(v) if v.ndim == 1 and v.dtype == "Int64" else v for v in given]

    def on(columns: Any) -> Any:
        return tidy(run(code, {f"_{i}": _rows(v, slice(None)) for i, v in enumerate(columns)}))

    if not syntax.is_arithmetic(node):
        result = on(given)
    else:
        for part, column in zip(parts, given, strict=True):
            if column.ndim == 1 and column.dtype.kind not in "mM":
                check_meaning(_shown(part), column)
        result = on(map(as_floats, given))
        if result.ndim == 1 and result.dtype.kind == "f":
            whole = all(v.ndim == 1 and v.dtype in (bool, np.int64) for v in given)
            if whole and ((result.abs() < 2.0**62) & (result == result.round())).all():
                result = on(column.astype(np.int64) for column in given)
            elif result.hasnans:
                # An infinity is not a gap, whatever is done to it.
                infinite = np.any(list(map(infinities_of, given)), axis=0)
                result = result.mask(
                    infinite & gaps_of(result) & (rows if everywhere else True), np.inf
                )
    return result if everywhere else taken(result, sources_of(rows))
