"""`formula`, and `diagnose` for arrays or a formula."""

from typing import Any

import numpy as np

from manyfit._entry import dense
from manyfit._entry.layouts import grouped
from manyfit._formula.keys import group_codes, key_table
from manyfit._formula.panel import gathered, roll, spaced
from manyfit._formula.timeline import Timeline, whole_periods
from manyfit._inputs.arguments import argument
from manyfit._inputs.arrays import Argument
from manyfit._inputs.labels import check_pairs
from manyfit._inputs.options import HAC, Cluster, CovType, codes_argument, whole_number
from manyfit._inputs.shapes import Place
from manyfit._inputs.tables import Table, numbers, typed
from manyfit._results.base import Keys
from manyfit._results.diagnostics import Diagnostics
from manyfit._results.fit import Fit
from manyfit._tree import Array


def _per_row(given: Argument, table: Table) -> Argument:
    if given.shape != (len(table),):
        raise ValueError(
            f"{given.name} {given.shape} must be a column's name or have {len(table)} values"
        )
    check_pairs([(given._replace(name="data", axes=(table.rows,)), Place()), (given, Place())])
    return given._replace(axes=None)


def _names(option: str, value: Any) -> list[Any]:
    names = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    if not all(map(np.isscalar, names)) or len(set(names)) < len(names) or value in ([], ()):
        raise ValueError(f"{option} must name one or more different columns, not {value!r}")
    return names


class _Call:
    """A formula's arrays for the array functions."""

    def __init__(self, spec: str, timeline: Timeline, weights: Any, cov_type: CovType) -> None:
        # This imports pandas and formulaic.
        from manyfit._formula.design import build

        table, self._timeline, self._cov_type = timeline.table, timeline, cov_type
        self.arguments: dict[str, Argument] = {}
        if isinstance(weights, str):
            self.arguments["weights"] = Argument("weights", numbers(table[weights]))
        elif weights is not None:
            self.arguments["weights"] = _per_row(argument("weights", weights), table)
        if isinstance(cov_type, Cluster) and isinstance(cov_type.codes, str):
            codes, count = group_codes(table, [cov_type.codes])
            self._cov_type = Cluster(codes, max(count, 1))
        elif isinstance(cov_type, Cluster):
            given = _per_row(codes_argument("Cluster codes", cov_type.codes), table)
            self._cov_type = Cluster(given.values, cov_type.num_groups)
        X, y, self.intercept, self.encoder = build(spec, timeline, self._usable)
        if (timeline.keys or timeline.time is not None) and (keyless := timeline.units < 0).any():
            missing = keyless if y.operand.missing is None else keyless | y.operand.missing
            y = y._replace(operand=y.operand._replace(missing=missing))
        self.arguments |= {"X": X, "y": y}

    def _usable(self) -> Array:
        rows = self._timeline.units >= 0
        if "weights" in self.arguments:
            values, _, missing = self.arguments["weights"].operand
            rows &= (values != 0) & ~np.isnan(values) & (True if missing is None else ~missing)
        return rows & (self._cov_type.codes >= 0) if isinstance(self._cov_type, Cluster) else rows

    def options(self, sources: Array | None = None) -> dict[str, Any]:
        """The arguments of `ols`, on the rows at `sources` if those are given."""
        arguments, cov_type = self.arguments, self._cov_type
        # Looking for gaps once is cheaper than masking every row. A minimum is NaN if any value is.
        gaps = any(np.isnan(given.values.min(initial=0)) for given in arguments.values())
        if sources is not None and isinstance(cov_type, Cluster):
            cov_type = Cluster(cov_type.codes[sources], cov_type.num_groups)
        return (arguments if sources is None else gathered(arguments, sources)) | {
            "intercept": self.intercept,
            "cov_type": cov_type,
            "nan_policy": "omit" if gaps else "propagate",
        }


def formula(
    spec: str,
    data: Any,
    by: Any = None,
    window: int | None = None,
    on: Any = None,
    min_obs: int | None = None,
    weights: Any = None,
    cov_type: CovType = "classic",
    *,
    order: Any = None,
    panel: Any = None,
) -> Fit:
    """Least squares on a pandas, Polars or Arrow table. Rows with a null or a NaN are removed.

    A formula is Python code and is run as such. Never take one from a source you do not trust.

    :param spec: A formula in formulaic's grammar, such as `"y ~ x + C(g) + I(x**2)"`.
    :param by: A column or a list of columns, for one fit per group, in the order of the keys.
    :param window: Gives one fit per row, in the table's order, on the group's last `window` rows.
    :param on: A column of integer periods, which makes `window` a span of periods.
    :param min_obs: As in `rolling`. With `min_obs` or `on` but no `window`, windows expand.
    :param weights: A column's name, or one value per row.
    :param cov_type: As in `ols`. `Cluster` takes a column's name.
    :param order: The time column, which lags, `HAC` and windows follow. It defaults to `on`.
    :param panel: The column or columns that tell units apart. Rows pair up only within a unit and
        a group of `by`.
    """
    table, names = Table(data, "data"), _names("by", by)
    codes, count = group_codes(table, names)
    units = list(dict.fromkeys(names + _names("panel", panel)))
    timeline = Timeline(table, units, on if order is None else order, None if panel else codes)
    call, keys = _Call(spec, timeline, weights, cov_type), None

    if window is not None or on is not None or min_obs is not None:
        if not isinstance(cov_type, str) or cov_type != "classic":
            raise ValueError("windows have classic standard errors only: drop cov_type")
        window = None if window is None else whole_number("window", window, 1)
        if on is not None and whole_periods(typed(table[on])) is None:
            raise TypeError(
                f"on={on!r} must be a column of integer periods, not {table[on].dtype}: number "
                "them, as with 12 * year + month, or pass order= for windows of rows"
            )
        timeline = timeline if on in (None, timeline.time) else Timeline(table, units, on)
        options: dict[str, Any] = {"min_obs": min_obs, "intercept": call.intercept}
        fit = roll(call.arguments, timeline, on is not None, window, **options)
        if shown := list(dict.fromkeys(units + _names("order", timeline.time))):
            keys = key_table(table, shown, np.arange(len(table)), len(table))
    else:
        reordered = isinstance(cov_type, HAC) and (order is not None or panel is not None)
        sources = spaced(timeline, cov_type.lags) if reordered else None  # type: ignore[union-attr]
        if names:
            # A gap belongs to the group of the row before it, which keeps that group's distances.
            groups = codes if sources is None else codes[_last_rows(sources)]
            fit = grouped(groups=groups, num_groups=count, **call.options(sources))
            keys = key_table(table, names, codes, count)
        else:
            fit = dense.ols(**call.options(sources))
    single = keys is not None and len(keys.columns) == 1 and not isinstance(by, list | tuple)
    labelled = None if keys is None else Keys(keys, single)
    return Fit(fit._tree, fit._labels._replace(keys=labelled, encoder=call.encoder))


def _last_rows(sources: Array) -> Array:
    return sources[np.maximum.accumulate(np.where(sources < 0, 0, np.arange(len(sources))))]


def diagnose(
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    intercept: bool = True,
    nan_policy: str = "propagate",
    cov_type: CovType = "classic",
    axis: int = -1,
    order: Any = None,
    panel: Any = None,
) -> Diagnostics:
    """The fit of `ols`, with residuals, influence measures and tests of the residuals.

    Call it with the arguments of `ols`, or as `diagnose(spec, data)` with those of `formula`.
    Durbin-Watson then follows `order` and `panel`.

    >>> import manyfit as mf
    >>> mf.diagnose([1, 2, 3, 4, 5], [2, 3, 5, 4, 8]).leverage
    array([0.6, 0.3, 0.2, 0.3, 0.6])
    """
    if not isinstance(X, str):
        if order is not None or panel is not None:
            raise TypeError("order and panel name columns, so they need diagnose(spec, data)")
        return dense.diagnose(
            X,
            y,
            weights=weights,
            intercept=intercept,
            nan_policy=nan_policy,
            cov_type=cov_type,
            axis=axis,
        )
    if intercept is not True or axis != -1:
        raise ValueError(
            "a formula takes neither intercept nor axis: write '0 + x' for no intercept"
        )
    timeline = Timeline(Table(y, "data"), _names("panel", panel), order)
    call = _Call(X, timeline, weights, cov_type)
    if order is None and panel is None:
        result = dense.diagnose(**call.options())
    else:
        sources = spaced(timeline, max(getattr(cov_type, "lags", 1), 1))
        places = np.argsort(sources)[np.count_nonzero(sources < 0) :]
        result = dense.diagnose(**call.options(sources))._at_rows(places)
    return Diagnostics(result._tree, result._labels._replace(encoder=call.encoder))
