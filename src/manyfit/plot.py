"""Plots of fits, with Matplotlib."""

from statistics import NormalDist
from typing import Any

import numpy as np

from manyfit._backends import backend_of
from manyfit._entry import dense
from manyfit._extras import require
from manyfit._inputs.arguments import argument
from manyfit._results.diagnostics import Diagnostics
from manyfit._results.fit import Fit
from manyfit._results.keys import Keys

__all__ = ["coefficients", "diagnostics", "line"]

plt, dates = require("matplotlib.pyplot", "plot"), require("matplotlib.dates", "plot")

# Users' names are text, even with dollar signs in them.
_PLAIN = {"parse_math": False, "usetex": False}
_MOST_PANELS, _MOST_SERIES, _MOST_INTERVALS = 24, 8, 30


def _host(values: Any) -> Any:
    return backend_of(values).to_host(values)


def _series(name: str, value: Any) -> tuple[Any, str]:
    """Values as floats on the host with NaN for gaps, and their label."""
    given = argument(name, value)
    values = _host(given.values).astype(float)
    if given.operand.missing is not None:
        values[given.operand.missing] = np.nan
    return values, str(given.columns[0]) if given.columns else name


def line(x: Any, y: Any, *, weights: Any = None, level: float = 0.95, ax: Any = None) -> Any:
    """Data with their fitted line, the deviations whose squares it minimises, and its bands.

    Rows with gaps are left out. A weighted fit has no prediction band. Returns the axes.
    """
    fit = dense.line(x, y, weights=weights, nan_policy="omit")
    if fit.shape:
        raise ValueError(f"plot.line shows one fit, but x and y make a batch of shape {fit.shape}")
    (x, x_label), (y, y_label) = _series("x", x), _series("y", y)
    kept = np.isfinite(x) & np.isfinite(y)
    if weights is not None:
        kept &= _series("weights", weights)[0] > 0
    x, y = x[kept], y[kept]
    grid = np.linspace(x.min(), x.max(), 200) if x.size else x

    ax = ax or plt.subplots(layout="constrained")[1]
    size = np.clip(1500 / max(x.size, 1), 3, 24)
    ax.scatter(x, y, size, "C0", zorder=3, label="data")
    ax.plot(grid, _host(fit.predict(grid)), "C3", zorder=4, label="least squares")
    ax.vlines(x, _host(fit.predict(x)), y, "0.55", linewidth=0.7, zorder=2, label="deviations")
    bands: Any = [("confidence", 0.25), ("prediction", 0.08)][: 2 if weights is None else 1]
    for kind, alpha in bands:
        ends = map(_host, fit.predict_interval(grid, kind, level))
        label = f"{100 * level:g}% {kind}"
        ax.fill_between(grid, *ends, color="C3", alpha=alpha, linewidth=0, label=label)
    intercept, slope, rse, r2 = (float(v) for v in (fit.intercept, fit.slope, fit.rse, fit.r2))
    equation = f"{y_label} = {intercept:.4g} {'−' if slope < 0 else '+'} {abs(slope):.4g} {x_label}"
    ax.set_title(f"{equation}\nRSE {rse:.3g}, R² {r2:.3f}", **_PLAIN)
    ax.set_xlabel(x_label, **_PLAIN)
    ax.set_ylabel(y_label, **_PLAIN)
    ax.legend(loc="upper right" if slope < 0 else "upper left", frameon=False)
    return ax


def _smooth(ax: Any, x: Any, y: Any) -> None:
    """A local linear trend, which is one batch of weighted fits."""
    if x.size < 8 or not np.ptp(x):
        return
    step = max(1, x.size // 5000)
    x, y = x[::step], y[::step]
    grid = np.linspace(x.min(), x.max(), 50)
    offsets = x - grid[:, None]
    reach = np.quantile(np.abs(offsets), 0.75, axis=1, keepdims=True) + 1e-9 * np.ptp(x)
    weights = np.maximum(1 - np.abs(offsets / reach) ** 3, 0) ** 3
    ax.plot(grid, dense.line(offsets, y, weights=weights).intercept, "C3", linewidth=1.2)


def diagnostics(diagnostics: Diagnostics) -> Any:
    """R's four panels for one fit, with the most notable rows numbered from 0, as a figure."""
    if not isinstance(diagnostics, Diagnostics):
        raise TypeError(f"pass the result of diagnose, not {type(diagnostics).__name__}")
    if diagnostics.shape:
        raise ValueError(
            f"these diagnostics are a batch of shape {diagnostics.shape}: index one fit"
        )
    names = ("fitted", "residuals", "rstandard", "leverage", "cooks")
    columns = [_host(getattr(diagnostics, name)) for name in names]
    (rows,) = np.isfinite(columns[2]).nonzero()
    fitted, residuals, standard, leverage, cooks = (values[rows] for values in columns)
    positions = (standard.argsort().argsort() + 0.5) / max(rows.size, 1)
    quantiles = np.array([NormalDist().inv_cdf(position) for position in positions])

    figure, axes = plt.subplots(2, 2, figsize=(9, 7), layout="constrained")
    panels = [
        ("Residuals vs fitted", "Fitted values", fitted, "Residuals", residuals),
        ("Normal Q-Q", "Theoretical quantiles", quantiles, "Standardised residuals", standard),
        (
            "Scale-location",
            "Fitted values",
            fitted,
            "√|Standardised residuals|",
            abs(standard) ** 0.5,
        ),
        ("Residuals vs leverage", "Leverage", leverage, "Standardised residuals", standard),
    ]
    for ax, (title, x_label, x, y_label, y) in zip(axes.flat, panels, strict=True):
        ax.scatter(x, y, 14, facecolors="none", edgecolors="C0", linewidths=0.8)
        ax.margins(0.08)
        ax.set(title=title, xlabel=x_label, ylabel=y_label)
        for i in np.argsort(cooks if x is leverage else abs(standard))[-3:]:
            ax.annotate(rows[i], (x[i], y[i]), (3, 3), textcoords="offset points", fontsize=8)
        if x is not quantiles:
            _smooth(ax, x, y)
    guide = {"color": "0.5", "linestyle": ":", "linewidth": 1}
    axes[0, 0].axhline(0, **guide)
    axes[0, 1].axline((0, 0), slope=1, **guide)
    last = axes[1, 1]
    last.axhline(0, **guide)
    last.set(xlim=(0, last.get_xlim()[1]), ylim=last.get_ylim())
    hat = np.linspace(0, min(last.get_xlim()[1], 1), 200)[1:]
    for distance, style in [(0.5, "--"), (1, "-.")]:
        limit = np.sqrt(distance * int(diagnostics.fit.rank) * (1 - hat) / hat)
        if limit[-1] < max(map(abs, last.get_ylim())):
            last.plot(
                hat, limit, style, color="0.5", linewidth=1, label=f"Cook's distance {distance}"
            )
            last.plot(hat, -limit, style, color="0.5", linewidth=1)
            last.legend(frameon=False, fontsize=8)
    return figure


def coefficients(fit: Fit, *, level: float = 0.95, ax: Any = None) -> Any:
    """One fit's coefficients with their intervals, as axes.

    For a batch, returns a figure with a panel for each coefficient, for up to 24 of them. It shows
    rolling fits against time with their bands, up to 30 other fits as named intervals, and more
    than that as a histogram.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"pass a Fit that is in memory, not {type(fit).__name__}")
    k = len(fit.names)
    params = _host(fit.params if hasattr(fit, "params") else fit.slope).reshape(-1, k)  # type: ignore[attr-defined]
    if fit.shape:
        return _batch(fit, params, level)
    ax = ax or plt.subplots(figsize=(6, 1.2 + 0.4 * k), layout="constrained")[1]
    ax.axvline(0, color="0.5", linestyle=":", linewidth=1)
    ax.hlines(range(k), *_host(fit._interval("conf_int", level)).T, "C0")
    ax.plot(params[0], range(k), "oC0")
    ax.set_yticks(range(k), fit.names, **_PLAIN)
    ax.set(ylim=(k - 0.5, -0.5), xlabel=f"Estimate with {100 * level:g}% confidence interval")
    return ax


def _batch(fit: Fit, params: Any, level: float) -> Any:
    keys, names = fit._labels.keys or Keys.numbered(fit.shape), fit.names[:_MOST_PANELS]
    places = [at.ravel() for at in keys.places]
    columns = {
        name: c if isinstance(c, np.ndarray) else c.to_numpy()
        for name, c in keys.columns(places).items()
    }
    time, times = keys.time, None
    if isinstance(time, int):
        # Without a time column, windows are numbered within their series.
        times, time = (places[time], "position")
        columns.pop("fit" if len(places) == 1 else f"fit_{keys.time}", None)
    elif time is not None:
        times = columns.pop(time)
    labels = np.array(
        [", ".join(map(str, key)) for key in zip(*columns.values(), strict=True)]
        or [""] * len(params)
    )
    in_time = times is not None and len(np.unique(times)) > 1 and len(set(labels)) <= _MOST_SERIES
    named = not in_time and len(params) <= _MOST_INTERVALS

    across = 1 if in_time else min(len(names), 3 if len(names) != 4 else 2)
    height = 1.0 + 0.28 * len(params) if named else 2.5
    down = -(-len(names) // across)
    figure = plt.figure(
        figsize=(8 if in_time else 3.2 * across, height * down), layout="constrained"
    )
    ends = (
        _host(fit._interval("conf_int", level)).reshape(*params.shape, 2)
        if in_time or named
        else None
    )
    for i, name in enumerate(names):
        ax = figure.add_subplot(
            down, across, i + 1, sharex=figure.axes[0] if in_time and i else None
        )
        ax.set_title(name, **_PLAIN)
        if in_time:
            _against_time(ax, times, labels, params[:, i], ends[:, i], legend=not i)  # type: ignore[index]
            ax.set_xlabel(str(time) if i == len(names) - 1 else "", **_PLAIN)
        elif named:
            ax.axvline(0, color="0.5", linestyle=":", linewidth=1)
            ax.hlines(range(len(params)), *ends[:, i].T, "C0")  # type: ignore[index]
            ax.plot(params[:, i], range(len(params)), "oC0", markersize=4)
            ax.set_yticks(
                range(len(params)), labels if i % across == 0 else [""] * len(params), **_PLAIN
            )
            ax.set(ylim=(len(params) - 0.5, -0.5), xlabel=f"{100 * level:g}% interval")
        else:
            _histogram(ax, params[np.isfinite(params[:, i]), i])
            ax.set_ylabel("fits" if i % across == 0 else "")
    return figure


def _against_time(ax: Any, times: Any, labels: Any, values: Any, ends: Any, legend: bool) -> None:
    lines, series = [], list(dict.fromkeys(labels))
    for label in series:
        own = np.flatnonzero((labels == label) & (times == times))
        own = own[np.argsort(times[own], kind="stable")]
        lines += ax.plot(times[own], values[own], linewidth=1.2)
        ax.fill_between(
            times[own], *ends[own].T, color=lines[-1].get_color(), alpha=0.2, linewidth=0
        )
    if isinstance(locator := ax.xaxis.get_major_locator(), dates.DateLocator):
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    if np.isfinite(ends).any():
        # The first few windows have bands that would flatten all the rest.
        low, high = np.nanquantile(ends[:, 0], 0.02), np.nanquantile(ends[:, 1], 0.98)
        if high > low:
            ax.set_ylim(low - 0.25 * (high - low), high + 0.25 * (high - low))
    if legend and len(series) > 1:
        for entry in ax.legend(lines, series, frameon=False, ncols=min(len(series), 4)).get_texts():
            entry.set(**_PLAIN)


def _histogram(ax: Any, values: Any) -> None:
    if values.size:
        # A few wild fits would squeeze all the others into one bar.
        low, middle, high = np.quantile(values, [0.002, 0.5, 0.998], method="nearest")
        margin = 0.05 * (high - low) + 1e-5 * abs(middle)
        ax.hist(values, int(np.clip(values.size**0.5, 5, 60)), range=(low - margin, high + margin))
        ax.axvline(middle, color="C3", linewidth=1.2)
        ax.set_xlabel(f"median {middle:.4g}")
    ax.locator_params("x", nbins=4)
