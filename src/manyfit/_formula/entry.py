"""`formula`, and `diagnose` for arrays or a formula."""

from typing import Any

import numpy as np

from manyfit._entry import dense
from manyfit._entry.layouts import grouped
from manyfit._formula.design import Design, build
from manyfit._formula.keys import group_codes, key_table
from manyfit._formula.panel import periods_of, roll
from manyfit._inputs.arrays import Argument, table_library
from manyfit._inputs.options import Cluster, CovType, whole_number
from manyfit._inputs.tables import argument, as_frame, check_indexes, column, numbers
from manyfit._results.base import Keys
from manyfit._results.diagnostics import Diagnostics
from manyfit._results.fit import Fit


def _per_row(name: str, value: Any, data: Any) -> Argument:
    """A column's name, or values for the table's rows."""
    frame = as_frame(data, "data")
    if isinstance(value, str):
        return Argument(name, numbers(column(frame, value)))
    given = argument(name, value)
    if given.shape != (len(frame),):
        raise ValueError(
            f"{name} {given.shape} must be a column's name or have {len(frame)} values"
        )
    index = data.index if table_library(data) == "pandas" else None
    check_indexes([given._replace(name="data", row_labels=index), given])
    return given


def _arguments(design: Design, data: Any, weights: Any) -> dict[str, Any]:
    arguments = {"X": design.X, "y": design.y}
    return (
        arguments
        if weights is None
        else arguments | {"weights": _per_row("weights", weights, data)}
    )


def _options(
    design: Design, arguments: dict[str, Any], data: Any, cov_type: CovType
) -> dict[str, Any]:
    if isinstance(cov_type, Cluster) and isinstance(cov_type.codes, str):
        codes, count = group_codes(as_frame(data, "data"), [cov_type.codes])
        cov_type = Cluster(codes, max(count, 1))
    elif isinstance(cov_type, Cluster):
        cov_type = Cluster(_per_row("Cluster codes", cov_type.codes, data), cov_type.num_groups)
    # Looking for gaps once is cheaper than masking every row. A minimum is NaN if any value is.
    gaps = any(np.isnan(given.values.min(initial=0)) for given in arguments.values())
    return {
        "intercept": design.intercept,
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
    """
    design, frame = build(spec, data), as_frame(data, "data")
    arguments, keys = _arguments(design, data, weights), None
    names = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
    if len(set(names)) < len(names) or (by is not None and not names):
        raise ValueError(f"by must name one or more different columns, not {by!r}")
    codes, count = group_codes(frame, names) if names else (np.zeros(len(frame), np.intp), 1)

    if window is not None or on is not None or min_obs is not None:
        if not isinstance(cov_type, str) or cov_type != "classic":
            raise ValueError("windows have classic standard errors only: drop cov_type")
        window = None if window is None else whole_number("window", window, 1)
        periods, unknown = (None, None) if on is None else periods_of(frame, on)
        codes = codes if unknown is None else np.where(unknown, -1, codes)
        fit = roll(
            arguments, codes, periods, on, window, min_obs=min_obs, intercept=design.intercept
        )
        if shown := list(dict.fromkeys(names if on is None else [*names, on])):
            keys = key_table(frame, shown, np.arange(len(frame)), len(frame))
    elif names:
        fit = grouped(
            groups=codes,
            num_groups=count,
            **arguments,
            **_options(design, arguments, data, cov_type),
        )
        keys = key_table(frame, names, codes, count)
    else:
        fit = dense.ols(**arguments, **_options(design, arguments, data, cov_type))
    labelled = (
        None
        if keys is None
        else Keys(keys, len(keys.columns) == 1 and not isinstance(by, list | tuple))
    )
    return Fit(fit._tree, fit._labels._replace(keys=labelled, encoder=design.encoder))


def diagnose(
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    intercept: bool = True,
    nan_policy: str = "propagate",
    cov_type: CovType = "classic",
    axis: int = -1,
) -> Diagnostics:
    """The fit of `ols`, with residuals, influence measures and tests of the residuals.

    Call it with the arguments of `ols`, or as `diagnose(spec, data)` with those of `formula`.

    >>> import manyfit as mf
    >>> mf.diagnose([1, 2, 3, 4, 5], [2, 3, 5, 4, 8]).leverage
    array([0.6, 0.3, 0.2, 0.3, 0.6])
    """
    if not isinstance(X, str):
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
    design = build(X, y)
    arguments = _arguments(design, y, weights)
    result = dense.diagnose(**arguments, **_options(design, arguments, y, cov_type))
    return Diagnostics(result._tree, result._labels._replace(encoder=design.encoder))
