"""Results as tables."""

import math
from typing import Any

import numpy as np

from manyfit._extras import require
from manyfit._inputs.arrays import table_library
from manyfit._results.attributes import read_together
from manyfit._results.keys import Keys
from manyfit._tree import Array

MODEL_COLUMNS = (
    "nobs", "rank", "df_resid", "df_inference", "rss", "tss", "rse", "r2", "r2_adj",
    "f", "f_pvalue", "loglik", "aic", "bic", "status", "ok",
)  # fmt: skip


def with_keys(result: Any, fits: Array, columns: dict[str, Any]) -> Any:
    """`columns`, after the keys of those fits."""
    import narwhals as nw

    keys = result._labels.keys or Keys.numbered(result.shape)
    leading = keys.columns([at.ravel()[fits] for at in keys.places])
    # A key may be called "term" or "status".
    leading = {f"{name}_key" if name in columns else name: key for name, key in leading.items()}
    # Without this, pandas would align the columns by their indexes.
    columns = {
        name: nw.maybe_reset_index(values) if isinstance(values, nw.Series) else values
        for name, values in (leading | columns).items()
    }
    return nw.from_dict(columns, backend=_library(result)).to_native()


def _library(result: Any) -> Any:
    frames = () if result._labels.keys is None else result._labels.keys.frames
    keyed = next((table_library(frame.to_native()) for frame in frames if frame is not None), None)
    return require(keyed or result._labels.library or "pandas", "tables")


def term_table(result: Any, terms: dict[str, Array]) -> Any:
    """From arrays (..., k) on the host."""
    import narwhals as nw

    k, count = len(result.names), math.prod(result.shape)
    names = nw.new_series("term", list(result.names), nw.String, backend=_library(result))
    columns = {
        name: np.broadcast_to(values, (*result.shape, k)).flatten()
        for name, values in terms.items()
    }
    return with_keys(
        result, np.arange(count).repeat(k), {"term": names[np.tile(np.arange(k), count)]} | columns
    )


def to_frame(fit: Any, kind: str) -> Any:
    if kind not in ("terms", "model"):
        raise ValueError(f"kind must be 'terms' or 'model', not {kind!r}")
    if kind == "terms":
        return term_table(
            fit, fit._terms() | {"status": fit._backend.to_host(fit.status)[..., None]}
        )
    found = read_together(fit, (*MODEL_COLUMNS, "r2_within", "chi2_pvalue"))
    columns = {name: fit._backend.to_host(values).ravel() for name, values in found.items()}
    return with_keys(fit, np.arange(math.prod(fit.shape)), columns)
