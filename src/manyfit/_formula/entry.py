"""`formula`, and the functions that take either arrays or a formula."""

from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit._entry import dense
from manyfit._entry import residuals as on_arrays
from manyfit._entry.layouts import grouped
from manyfit._formula.call import Call
from manyfit._formula.panel import size_classes
from manyfit._formula.windows import roll
from manyfit._inputs.arrays import is_partitioned
from manyfit._inputs.options import CovType
from manyfit._results.diagnostics import Diagnostics, GroupDiagnostics
from manyfit._results.fit import Fit
from manyfit._tree import Array, tree_map


def _each_response(call: Call, arguments: Any, fit_one: Callable[[Any], Fit]) -> Fit:
    """For layouts that take one response. Theirs becomes the last batch axis."""
    if not call.responses:
        return fit_one(arguments)
    y = arguments["y"]
    each = (tree_map(lambda part, i=i: part[i], y.operand) for i in range(len(call.responses)))
    fits = [fit_one(arguments | {"y": y._replace(operand=operand)}) for operand in each]
    trees = (fit.broadcast()._tree for fit in fits)
    return Fit(tree_map(lambda *arrays: np.stack(arrays, 1), *trees), fits[0]._labels)


def _last_rows(sources: Array) -> Array:
    return sources[np.maximum.accumulate(np.where(sources < 0, 0, np.arange(len(sources))))]


def _fit(call: Call, window: Any, halflife: Any, **options: Any) -> Fit:
    windows = any(value is not None for value in (window, halflife, call.on, options["min_obs"]))
    if call.effects and (windows or call.by):
        raise ValueError("absorbed effects go with neither by nor windows: write them as C(column)")
    if windows:
        if not isinstance(call.cov_type, str) or call.cov_type != "classic":
            raise ValueError("windows have classic standard errors only: drop cov_type")
        fit = _each_response(
            call, call.arguments, lambda own: roll(call, own, window, halflife, **options)
        )
    elif call.by:
        # A gap belongs to the group of the row before it, which keeps that group's distances.
        sources = call.sources()
        options |= {"groups": call.groups if sources is None else call.groups[_last_rows(sources)]}
        fit = _each_response(
            call,
            call.options(sources),
            lambda own: grouped(num_groups=call.count, **own, **options),
        )
    else:
        fit = dense.ols(**call.options(call.sources()), **options)
    return Fit(fit._tree, fit._labels._replace(keys=call.keys(windows), encoder=call.encoder))


def formula(
    spec: str,
    data: Any,
    by: Any = None,
    window: Any = None,
    on: Any = None,
    min_obs: int | None = None,
    weights: Any = None,
    cov_type: CovType = "classic",
    *,
    order: Any = None,
    panel: Any = None,
    halflife: Any = None,
    weight_type: str = "relative",
    responses: Any = None,
) -> Fit:
    """Least squares on a pandas, Polars or Arrow table. Rows with a null or a NaN are removed.

    A formula is Python code and is run as such. Never take one from a source you do not trust.
    Wherever an option names a column, it may name a level of a pandas index, or be a column itself.

    :param spec: A formula in formulaic's grammar, such as `"y ~ x + C(g) + I(x**2)"`. The effects
        in `"y ~ x | firm + year"` are absorbed. `"y1 + y2 ~ x"` has a last batch axis of
        responses.
    :param data: The table. Of a Polars lazy frame, only the columns that are used are read. A
        Dask DataFrame gives a `LazyResult`, and its keys and categories have to be known.
    :param by: A column or a list of columns, for one fit per group, in the order of the keys.
    :param window: Gives one fit per row, in the table's order, on the group's last `window` rows.
    :param on: A column of integer periods or of dates, which makes `window` and `halflife` spans
        of those. With dates they are a `timedelta`, or text such as `"90D"`.
    :param min_obs: As in `rolling`. With `min_obs` or `on` but no `window`, windows expand.
    :param weights: A column's name, or one value per row.
    :param cov_type: As in `ols`. Clusters are columns of any type.
    :param order: The time column, which lags, `HAC`, `AR1` and windows follow. It defaults to `on`.
    :param panel: The column or columns that tell units apart. Rows pair up only within a unit and
        a group of `by`.
    :param halflife: As in `rolling`.
    :param weight_type: As in `ols`.
    :param responses: The names of the responses, for a `spec` such as `"~ x"`.
    """
    if is_partitioned(data):
        from manyfit._formula.partitions import fit_partitions

        if any(value is not None for value in (window, on, min_obs, order, panel, halflife)):
            raise ValueError(
                "windows, order and panel need the table in memory: compute() it first"
            )
        return fit_partitions(spec, data, by, weights, cov_type, responses, weight_type)
    call = Call(
        spec, data, weights, cov_type, by=by, on=on, order=order, panel=panel, responses=responses
    )
    return _fit(call, window, halflife, min_obs=min_obs, weight_type=weight_type)


def _check_form(spec: Any, for_arrays: dict[str, bool], for_tables: dict[str, Any]) -> None:
    """Each form refuses the other's options. `for_arrays` says which of those were given."""
    if isinstance(spec, str) and (given := [name for name, used in for_arrays.items() if used]):
        raise ValueError(
            f"a formula takes no {' or '.join(given)}: write '0 + x' for no intercept, 'x | firm' "
            "to absorb, and by= for groups"
        )
    if not isinstance(spec, str) and (given := [n for n, v in for_tables.items() if v is not None]):
        raise TypeError(f"{' and '.join(given)} can be given only with a formula and a table")


def residuals(
    X: Any,
    y: Any,
    groups: Any = None,
    num_groups: int | None = None,
    *,
    weights: Any = None,
    intercept: bool | str = True,
    nan_policy: str = "propagate",
    axis: int = -1,
    weight_type: str = "relative",
    min_obs: int | None = None,
    absorb: Any = None,
    by: Any = None,
    window: Any = None,
    on: Any = None,
    halflife: Any = None,
    order: Any = None,
    panel: Any = None,
) -> Any:
    """`y` less its fit, in the layout of `y`: to detrend, neutralise or regress out.

    Call it with the arguments of `ols`, or with `groups` as for `grouped`. A removed row gets a
    residual where its data allow, unless effects are absorbed. A fit without an answer gives NaN.

    `residuals(spec, data)` takes the options of `formula`, and gives a column of the table's kind,
    in its order. With a window, each row's residual is from its own window's fit.

    >>> import manyfit as mf
    >>> mf.residuals([1, 2, 3, 4, 5], [2, 3, 5, 4, 8]).round(1)
    array([ 0.2, -0.1,  0.6, -1.7,  1. ])
    """
    keys = {"by": by, "on": on, "order": order, "panel": panel}
    unused = {
        "intercept": intercept is not True,
        "axis": axis != -1,
        "groups": groups is not None,
        "absorb": absorb is not None,
    }
    _check_form(X, unused, keys | {"window": window, "halflife": halflife})
    options: dict[str, Any] = {"weight_type": weight_type, "min_obs": min_obs}
    if not isinstance(X, str):
        options |= {"weights": weights, "intercept": intercept, "nan_policy": nan_policy}
        return on_arrays.residuals(X, y, groups, num_groups, axis, absorb, **options)

    call = Call(X, y, weights, "classic", **keys)
    if any(value is not None for value in (window, halflife, on, min_obs)):
        fit, (design, response) = (
            _fit(call, window, halflife, **options),
            (call.arguments[n] for n in "Xy"),
        )
        fit, own = (
            Fit(fit._tree, fit._labels._replace(encoder=None)),
            (slice(None), *[None] * (len(fit.shape))),
        )
        fitted = fit.predict(design._replace(operand=tree_map(lambda a: a[own], design.operand)))
        found = response.values - fitted[..., 0].T
        found = (
            found
            if response.operand.missing is None
            else np.where(response.operand.missing, np.nan, found)
        )
    elif call.by:
        arguments = call.options()
        response, effects = arguments.pop("y"), arguments.pop("absorb", None)
        each = [
            tree_map(lambda a, i=i: a[i], response.operand) for i in np.ndindex(response.shape[:-1])
        ]
        common = {"groups": call.groups, "num_groups": call.count, "axis": -1, "absorb": effects}
        found = [
            on_arrays.residuals(y=response._replace(operand=own), **common, **arguments, **options)
            for own in each
        ]
        found = np.stack(found) if call.responses else found[0]
    else:
        found = on_arrays.residuals(
            groups=None, num_groups=None, axis=-1, **{"absorb": None} | call.options(), **options
        )
    return call.table.like(call.responses or call.arguments["y"].columns[0], found)  # type: ignore[index]


def _diagnose_groups(call: Call, weight_type: str) -> Diagnostics:
    """Groups of similar sizes are diagnosed side by side."""
    fit = _fit(call, None, None, weight_type=weight_type, min_obs=None)
    sources = call.sources(1)
    sources = np.argsort(call.groups, kind="stable") if sources is None else sources
    owners = call.groups[_last_rows(sources)]
    sources, owners = sources[owners >= 0], owners[owners >= 0]
    order = np.argsort(owners, kind="stable")
    sources, owners = sources[order], owners[order]
    positions, parts = np.arange(len(owners)) - np.searchsorted(owners, owners), []
    for groups, padded, _ in size_classes(owners, positions, sources):
        options: Any = call.options(padded) | {"cov_type": "classic", "weight_type": weight_type}
        parts.append((groups, padded, dense.diagnose(**options)))
    return GroupDiagnostics.of(fit, call.groups, parts)


def diagnose(
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    intercept: bool | str = True,
    nan_policy: str = "propagate",
    cov_type: CovType = "classic",
    axis: int = -1,
    weight_type: str = "relative",
    by: Any = None,
    order: Any = None,
    panel: Any = None,
) -> Diagnostics:
    """The fit of `ols`, with residuals, influence measures and tests of the residuals.

    Call it with the arguments of `ols`, or as `diagnose(spec, data)` with those of `formula`.
    Durbin-Watson then follows `order` and `panel`. With `by`, the fit and the tests are for each
    group, and the values for each row are in the table's order.

    >>> import manyfit as mf
    >>> mf.diagnose([1, 2, 3, 4, 5], [2, 3, 5, 4, 8]).leverage
    array([0.6, 0.3, 0.2, 0.3, 0.6])
    """
    keys = {"by": by, "order": order, "panel": panel}
    _check_form(X, {"intercept": intercept is not True, "axis": axis != -1}, keys)
    if not isinstance(X, str):
        return dense.diagnose(
            X, y, weights=weights, intercept=intercept, nan_policy=nan_policy, cov_type=cov_type,
            axis=axis, weight_type=weight_type,
        )  # fmt: skip
    call = Call(X, y, weights, cov_type, **keys)
    if call.effects or (call.by and call.responses):
        raise ValueError("diagnose takes no absorbed effects, and with by only one response")
    if call.by:
        return _diagnose_groups(call, weight_type)
    sources = call.sources(1)
    result = dense.diagnose(**call.options(sources), weight_type=weight_type)
    if sources is not None:
        result = result._at_rows(np.argsort(sources)[np.count_nonzero(sources < 0) :])
    return Diagnostics(
        result._tree, result._labels._replace(encoder=call.encoder, keys=call.keys())
    )
