"""Results as tables."""

import math
from typing import Any

import numpy as np

from manyfit._extras import require
from manyfit._results.attributes import read_together

MODEL_COLUMNS = (
    "nobs", "rank", "df_resid", "df_inference", "rss", "tss", "rse", "r2", "r2_adj",
    "f", "f_pvalue", "loglik", "aic", "bic", "status", "ok",
)  # fmt: skip


def to_frame(fit: Any, kind: str) -> Any:
    import narwhals as nw

    if kind not in ("terms", "model"):
        raise ValueError(f"kind must be 'terms' or 'model', not {kind!r}")
    backend, count = require(fit._labels.library or "pandas", "tables"), math.prod(fit.shape)
    fits, columns = np.arange(count), {}
    if kind == "model":
        for name, values in read_together(fit, MODEL_COLUMNS).items():
            columns[name] = fit._backend.to_host(values).ravel()
    else:
        k = len(fit.names)
        fits = np.repeat(fits, k)
        names = nw.new_series("term", list(fit.names), nw.String, backend=backend)
        columns["term"] = names[np.tile(np.arange(k), count)]
        columns |= {name: values.ravel() for name, values in fit._terms().items()}
        columns["status"] = fit._backend.to_host(fit.status).ravel()[fits]

    leading: dict[Any, Any] = {}
    if fit._labels.keys is not None:
        keys = fit._labels.keys.frame[fits]
        for name in keys.columns:
            # A key may be called "term" or "status".
            leading[f"{name}_key" if name in columns else name] = keys.get_column(name)
    elif fit.shape:
        places = np.unravel_index(fits, fit.shape) if count else [fits] * len(fit.shape)
        leading = {"fit" if len(places) == 1 else f"fit_{i}": at for i, at in enumerate(places)}
    # Without this, pandas would align the columns by their indexes.
    columns = {
        name: nw.maybe_reset_index(values) if isinstance(values, nw.Series) else values
        for name, values in (leading | columns).items()
    }
    return nw.from_dict(columns, backend=backend).to_native()
