"""Results as text, for a terminal and a notebook."""

import html
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from manyfit._status import Status

EXPLANATIONS = {
    Status.NONFINITE: "an infinity, or a NaN that was not omitted",
    Status.INVALID: "a negative weight or alpha, a fractional frequency, or a code out of range",
    Status.RANK_DEFICIENT: "a column depends on earlier ones and was left out",
    Status.TOO_FEW_ROWS: "too few rows or clusters to estimate the error",
    Status.CONSTANT_Y: "y does not vary, so there is nothing to explain",
    Status.FULL_LEVERAGE: "a row has leverage 1, where HC2 and HC3 are undefined",
    Status.DEGENERATE_COV: "a robust variance is negative or 0, so that term has no inference",
    Status.NOT_CONVERGED: "absorbing the fixed effects did not converge",
}
QUANTILES = {"min": 0, "25%": 0.25, "median": 0.5, "75%": 0.75, "max": 1}


class Summary(str):
    """Text that shows as it prints."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self)}</pre>"


def printable(name: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)


def _number(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.6g}"


def _probability(value: float, log: float | None = None) -> str:
    if value < 1e-30 and log is not None and math.isfinite(log):
        exponent, fraction = divmod(log / math.log(10), 1)
        return f"{10**fraction:.2f}e{exponent:.0f}"
    return "NaN" if math.isnan(value) else f"{value:.3g}"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


def _host(result: Any, name: str) -> Any:
    return result._backend.to_host(getattr(result, name))


def _has_values(result: Any) -> bool:
    """Whether the result is neither traced nor a placeholder, and is not read under a trace."""
    anchor = result._anchor
    return is_array_api_obj(anchor) and result._backend.is_concrete(anchor + 0)


def describe(result: Any, about: str, *shown: str) -> str:
    """A `repr`: the values of one result, or the shape and the health of a batch."""
    kind = type(result).__name__
    if not _has_values(result):
        return f"<{kind} of shape {getattr(result._anchor, 'shape', '?')}, without values>"
    about = printable(about if len(about) <= 60 else about[:57] + "...")
    parts = [about] if about else []
    status = _host(result, "status") if hasattr(type(result), "status") else None
    if result.shape:
        parts.append(f"shape {result.shape}")
        if status is not None:
            parts.append(f"{np.count_nonzero(status == 0):,} of {status.size:,} ok")
    else:
        style: Any = {"float_kind": _number}
        values = (
            np.array2string(
                _host(result, name), 10**6, separator=", ", formatter=style, threshold=8
            )
            for name in shown
        )
        parts.append(", ".join(f"{name}={text}" for name, text in zip(shown, values, strict=True)))
        if status:
            parts.append(str(Status(int(status)).name))
    return f"<{kind}: {'; '.join(parts)}>"


def summary(fit: Any) -> Summary:
    if not _has_values(fit):
        raise TypeError("summary needs values: return the fit from the JAX transform first")
    solution, method = fit._tree, fit._labels.method
    title = (
        "Least squares"
        if not fit._weighted or method.endswith("cluster")
        else "Weighted least squares"
    )
    if method != "classic":
        title += f" with {method} standard errors"
    lines = _batch(fit, title) if fit.shape else _single(fit, title)
    if solution.has_covariates:
        lines.append("The slope is adjusted for covariates, which are not shown.")
    elif solution.absorbed is not None:
        lines.append("Fixed effects are absorbed. They count in R² and the degrees of freedom.")
    elif not solution.intercept:
        lines.append("There is no intercept, so TSS, R² and F are uncentred.")
    return Summary("\n".join(lines))


def coefficient_table(names: Sequence[str], logs: Any, terms: dict[str, Any]) -> list[str]:
    rows = [["", "Estimate", "Std. Error", "t value", "Pr(>|t|)", "", "2.5%", "97.5%"]]
    for name, log, *values in zip(names, logs, *terms.values(), strict=True):
        estimate, stderr, t, p, low, high = values
        stars = "*" * sum(p < bound for bound in (0.05, 0.01, 0.001)) or "." * int(p < 0.1)
        row = [_number(estimate), _number(stderr), f"{t:.4g}".replace("nan", "NaN")]
        rows.append(
            [
                printable(name),
                *row,
                _probability(p, log),
                stars.ljust(3),
                _number(low),
                _number(high),
            ]
        )
    return [*_table(rows), "Signif. codes: *** 0.001, ** 0.01, * 0.05, . 0.1"]


def _single(fit: Any, title: str) -> list[str]:
    def value(name: str) -> Any:
        return _host(fit, name).item()

    def degrees(name: str) -> str:
        return f"{round(value(name), 1):,} degrees of freedom"

    logs = _host(fit, "slope_log_pvalue" if fit._tree.has_covariates else "log_pvalue")
    lines = [
        f"{title}, {value('nobs'):,} observations",
        "",
        *coefficient_table(fit.names, np.atleast_1d(logs), fit._terms()),
        "",
        f"Residual standard error: {value('rse'):.4g} on {degrees('df_resid')}",
        f"R²: {value('r2'):.4g}, adjusted R²: {value('r2_adj'):.4g}",
    ]
    if fit._can_give("r2_within"):
        lines[-1] += f", within: {value('r2_within'):.4g}"
    if fit._tree.absorbed is None and (slopes := value("rank") - fit._tree.intercept) > 0:
        lines.append(
            f"F: {value('f'):.4g} on {slopes} and {degrees('df_inference')}, "
            f"p: {_probability(value('f_pvalue'))}"
        )
    return lines + [f"{flag.name}: {EXPLANATIONS[flag]}." for flag in Status(value("status"))]


def _batch(fit: Any, title: str) -> list[str]:
    status = _host(fit, "status")
    counts = [["ok", f"{np.count_nonzero(status == 0):,}"]]
    flags = [flag for flag in Status if np.any(status & flag.value)]
    counts += [[str(flag.name), f"{np.count_nonzero(status & flag.value):,}"] for flag in flags]
    reasons = ["", *(f"  {EXPLANATIONS[flag]}" for flag in flags)]

    def quantiles(label: str, values: Any) -> list[str]:
        values = values[~np.isnan(values)]
        if not values.size:
            return [label, *["NaN"] * len(QUANTILES)]
        return [
            label,
            *map(_number, np.quantile(values, list(QUANTILES.values()), method="nearest")),
        ]

    params = _host(fit, "slope")[..., None] if fit._tree.has_covariates else _host(fit, "params")
    rows = [["", *QUANTILES]]
    rows += [quantiles(printable(name), params[..., i]) for i, name in enumerate(fit.names)]
    rows.append([""] * len(rows[0]))
    rows += [
        quantiles(label, _host(fit, name))
        for label, name in (("RSE", "rse"), ("R²", "r2"), ("Observations", "nobs"))
    ]
    return [
        f"{title}, {status.size:,} fits of shape {fit.shape}",
        "",
        *map(str.__add__, _table(counts), reasons),
        "",
        *_table(rows),
    ]
