"""A formula and a table as the arguments of the array functions."""

from typing import Any

import numpy as np

from manyfit._formula.keys import group_codes, key_table
from manyfit._formula.panel import gathered, spaced
from manyfit._formula.timeline import Timeline
from manyfit._inputs.arguments import argument
from manyfit._inputs.arrays import Argument, is_integer
from manyfit._inputs.labels import check_pairs
from manyfit._inputs.options import Cluster, CovType, codes_argument, lags_of, ways_of, with_ways
from manyfit._inputs.shapes import Place
from manyfit._inputs.tables import Table, numbers
from manyfit._results.keys import Keys
from manyfit._tree import Array


def _per_row(given: Argument, table: Table) -> Argument:
    if given.shape != (len(table),):
        raise ValueError(
            f"{given.name} {given.shape} must be a column's name or have {len(table)} values"
        )
    check_pairs([(given._replace(name="data", axes=(table.rows,)), Place()), (given, Place())])
    return given._replace(axes=None)


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _names(table: Table, option: str, value: Any) -> list[Any]:
    """A column that is given in place of its name joins the table."""
    names = [key if np.isscalar(key) else table.joined(option, key) for key in listed(value)]
    if len(set(names)) < len(names) or (value is not None and not names):
        raise ValueError(f"{option} must name one or more different columns, not {value!r}")
    return names


def _cluster(table: Table, way: Cluster) -> Cluster:
    """Integers are codes, as for arrays. Any other column holds labels."""
    listed = isinstance(way.codes, list | tuple)
    if listed or (not np.isscalar(way.codes) and is_integer(np.asarray(way.codes[:1]).dtype)):
        given = _per_row(codes_argument("Cluster codes", way.codes), table)
        return Cluster(given.values, way.num_groups)
    codes, count = group_codes(table, _names(table, "Cluster codes", [way.codes]))
    return Cluster(codes, max(count, 1))


class Call:
    def __init__(
        self,
        spec: str,
        data: Any,
        weights: Any,
        cov_type: CovType,
        *,
        by: Any = None,
        on: Any = None,
        order: Any = None,
        panel: Any = None,
        responses: Any = None,
        declared: bool = False,
    ) -> None:
        """With `declared`, a categorical column has all its levels, whether or not they occur."""
        # This imports pandas and formulaic.
        from manyfit._formula import design, grammar

        self.table = table = Table(data, "data", lazy=True)
        parsed = grammar.parse(spec, table.columns, listed(responses))
        named = [
            *listed(by),
            on,
            order,
            *listed(panel),
            weights,
            *(w.codes for w in ways_of(cov_type)),
        ]
        table.collect([*parsed.columns, *filter(np.isscalar, named)])

        self.by, self._single = _names(table, "by", by), not isinstance(by, list | tuple)
        self.on, order = (
            next(iter(_names(table, *pair)), None) for pair in (("on", on), ("order", order))
        )
        self.groups, self.count = group_codes(table, self.by)
        units = list(dict.fromkeys(self.by + _names(table, "panel", panel)))
        self.ordered = order is not None or panel is not None
        self.timeline = timeline = Timeline(
            table,
            units,
            self.on if order is None else order,
            self.groups if panel is None else None,
        )
        self.arguments: dict[str, Argument] = {}
        if isinstance(weights, str):
            self.arguments["weights"] = Argument("weights", numbers(table[weights]))
        elif weights is not None:
            self.arguments["weights"] = _per_row(argument("weights", weights), table)
        self.cov_type = with_ways(cov_type, [_cluster(table, way) for way in ways_of(cov_type)])
        self.effects = tuple(group_codes(table, names)[0] for names in parsed.effects)

        X, y, self.intercept, self.encoder = design.build(parsed, timeline, self._usable, declared)
        if (timeline.keys or timeline.time is not None) and (keyless := timeline.units < 0).any():
            missing = keyless if y.operand.missing is None else keyless | y.operand.missing
            y = y._replace(operand=y.operand._replace(missing=np.broadcast_to(missing, y.shape)))
        self.arguments |= {"X": X, "y": y}
        self.responses = parsed.responses

    def _usable(self) -> Array:
        rows = self.timeline.units >= 0
        if "weights" in self.arguments:
            values, _, missing = self.arguments["weights"].operand
            rows &= (values != 0) & ~np.isnan(values) & (True if missing is None else ~missing)
        for codes in (*(way.codes for way in ways_of(self.cov_type)), *self.effects):
            rows &= codes >= 0
        return rows

    def sources(self, least: int | None = None) -> Array | None:
        """The rows in the order that lags of the covariance need, or those of `least` lags."""
        lags = max((n for n in (lags_of(self.cov_type), least) if n is not None), default=None)
        return spaced(self.timeline, lags) if self.ordered and lags is not None else None

    def options(self, sources: Array | None = None) -> dict[str, Any]:
        """The arguments of `ols`, on the rows at `sources` if those are given."""
        arguments, cov_type, effects = self.arguments, self.cov_type, self.effects
        # Looking for gaps once is cheaper than masking every row. A minimum is NaN if any value is.
        gaps = any(np.isnan(given.values.min(initial=0)) for given in arguments.values())
        if sources is not None:
            ways = [Cluster(way.codes[sources], way.num_groups) for way in ways_of(cov_type)]
            arguments, cov_type = gathered(arguments, sources), with_ways(cov_type, ways)
            effects = tuple(codes[sources] for codes in effects)
        options = {
            "intercept": self.intercept,
            "cov_type": cov_type,
            "nan_policy": "omit" if gaps else "propagate",
        }
        return arguments | options | ({"absorb": effects} if effects else {})

    def keys(self, windows: bool = False) -> Keys | None:
        """Of the groups, or with `windows` of the rows, and then of the responses."""
        import narwhals as nw

        table, time = self.table, self.timeline.time
        names = list(dict.fromkeys([*self.timeline.keys, *listed(time)])) if windows else self.by
        codes, count = (np.arange(len(table)), len(table)) if windows else (self.groups, self.count)
        axes = [(count, key_table(table, names, codes, count) if names else None)] * bool(
            names or windows
        )
        if self.responses:
            axes.append(
                (
                    len(self.responses),
                    nw.from_dict({"response": self.responses}, backend=table.library),
                )
            )
        if not axes:
            return None
        shape, frames = zip(*axes, strict=True)
        along = None if not windows else 0 if time is None else frames[0].columns[names.index(time)]
        return Keys(shape, frames, self._single and len(names) + bool(self.responses) == 1, along)
