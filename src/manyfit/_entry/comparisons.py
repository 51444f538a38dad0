"""Tests across models and across fits."""

from typing import Any

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend, backend_of
from manyfit._data import Operand
from manyfit._entry.dense import ols
from manyfit._inputs.arguments import argument
from manyfit._inputs.arrays import is_lazy, working_dtype
from manyfit._inputs.options import HAC, whole_number
from manyfit._inputs.shapes import check_broadcast, from_end
from manyfit._lstsq.solution import Solution
from manyfit._results.base import Labels, Reading, with_ndim
from manyfit._results.fit import Fit
from manyfit._results.hypothesis import TestResult
from manyfit._results.keys import Keys
from manyfit._results.premia import FamaMacBeth, Means
from manyfit._stats.hypothesis import Test
from manyfit._stats.inference import Statistics
from manyfit._stats.multiple import benjamini_hochberg
from manyfit._stats.nested import nested_test
from manyfit._stats.prediction import nan_where
from manyfit._tree import Array, DType


def compare(small: Fit, big: Fit) -> TestResult:
    """The F test of a model against a larger one that contains it, on the same rows.

    Where the columns of `small` are among those of `big`, it is the Wald test in `big`. It is NaN
    where the responses or `nobs` differ, the rank does not grow, or RSS does. For models that are
    nested in another way, it is also NaN if rounding could move F by 1% of max(1, F).

    >>> import manyfit as mf
    >>> x, y = [1, 2, 3, 4, 5], [2, 3, 5, 4, 8]
    >>> mf.compare(mf.ols(x, y), mf.ols([[v, v * v] for v in x], y)).pvalue.round(3)
    np.float64(0.613)
    """
    for name, fit in (("small", small), ("big", big)):
        if not isinstance(fit, Fit):
            raise TypeError(f"{name} must be a Fit that is in memory, not {type(fit).__name__}")
        fit._require_classic("compare")
        if fit._tree.prior is not None:
            raise ValueError("compare takes fits that are not moderated: call big.test instead")
    check_broadcast(["small", "big"], [small.shape, big.shape])
    absolute = [fit._tree.counts.absolute is not None for fit in (small, big)]
    if absolute[0] != absolute[1]:
        raise ValueError(
            "only one of small and big has absolute weights: give both one weight_type"
        )
    keys = [fit._labels.keys for fit in (small, big)]
    if (
        keys[0]
        and keys[1]
        and keys[0].labelled
        and keys[1].labelled
        and keys[0].frame.rows() != keys[1].frame.rows()
    ):
        raise ValueError("small and big have different keys, so their fits do not pair up")
    ndim = max(len(small.shape), len(big.shape))
    first, second = (with_ndim(fit._tree, len(fit.shape), ndim) for fit in (big, small))
    return TestResult(
        Fit(first, big._labels)._read(Reading(_nested, (), 4 * big._k**2), second),
        Labels(method="chi-square" if absolute[0] else "F"),
    )


def _nested(backend: Backend, big: Solution, small: Solution) -> Test:
    return nested_test(Statistics(backend, big), Statistics(backend, small))


def fama_macbeth(fit: Fit, lags: int = 0) -> FamaMacBeth:
    """The mean of each coefficient over the first batch axis, with its standard error.

    Fits without an answer are left out, and so is a term in the fits that alias it. With `lags`,
    the errors are those of `HAC(lags)`, for which the fits must be in the order of time.

    >>> import manyfit as mf
    >>> mf.fama_macbeth(mf.line([0, 1, 2], [[1, 2, 3], [0, 2, 4], [2, 5, 8]])).params.round(3)
    array([1., 2.])
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must be a Fit that is in memory, not {type(fit).__name__}")
    if not fit.shape:
        raise ValueError("fama_macbeth needs a batch of fits, one for each period")
    backend, lags = fit._backend, whole_number("lags", lags, 0)
    params = fit.slope[..., None] if fit._tree.has_covariates else fit.params  # type: ignore[attr-defined]
    means = ols(
        np.empty((len(fit), 0), np.int8),
        params,
        axis=0,
        nan_policy="omit",
        cov_type=HAC(lags) if lags else "classic",
    )
    nobs = la.count(backend.xp.moveaxis(~la.all(backend.xp.isnan(params)), 0, -1))
    keys = fit[0]._labels.keys if len(fit) and len(fit.shape) > 1 else None
    if keys is not None:
        keys = None if keys.steps[:-1] else Keys(keys.shape[1:], keys.frames[1:], True)
    labels = Labels(fit.names, None, means._labels.method, fit._labels.library, keys)
    return FamaMacBeth(Means(means._tree, nobs), labels)


def fdr(pvalues: Any, axis: int | None = None) -> Any:
    """Benjamini-Hochberg adjusted p-values, pooled over all entries or along `axis`.

    NaN is not counted and stays NaN. So does a value outside [0, 1]. A series or an
    `xarray.DataArray` keeps its labels, and for the latter `axis` may be a dimension's name.

    >>> import manyfit as mf
    >>> mf.fdr([0.01, 0.04, float("nan"), 0.03])
    array([0.03, 0.04,  nan, 0.04])
    """
    if hasattr(pvalues, "dims"):
        axis = pvalues.get_axis_num(axis) if isinstance(axis, str) else axis
        return pvalues.copy(deep=False, data=fdr(pvalues.data, axis))
    given = argument("pvalues", pvalues)
    axis = None if axis is None else from_end(axis, len(given.shape), "pvalues")
    if is_lazy(pvalues):
        whole = pvalues.rechunk(-1 if axis is None else {axis: -1})
        return whole.map_blocks(fdr, axis, dtype=working_dtype(backend_of(), [pvalues.dtype]))
    backend = backend_of(given.values)
    adjusted = backend.run(
        _adjusted, (axis, working_dtype(backend, [given.values.dtype])), None, given.operand
    )
    if given.library == "pandas" and adjusted.ndim == 2:
        return type(pvalues)(adjusted, index=pvalues.index, columns=pvalues.columns)
    if given.library == "pandas":
        return type(pvalues)(adjusted, index=pvalues.index, name=pvalues.name)
    if given.library == "polars":
        labels = (
            {"schema": given.columns, "orient": "row"}
            if adjusted.ndim == 2
            else {"name": pvalues.name}
        )
        return type(pvalues)(**labels, **{"data" if adjusted.ndim == 2 else "values": adjusted})
    return la.export(adjusted)


def _adjusted(backend: Backend, options: tuple[int | None, DType], pvalues: Operand) -> Array:
    xp, (axis, dtype) = backend.xp, options
    values = la.cast(pvalues.values, dtype)
    if pvalues.missing is not None:
        values = nan_where(backend, pvalues.missing, values)
    if axis is None:
        return xp.reshape(benjamini_hochberg(backend, xp.reshape(values, (-1,))), values.shape)
    return xp.moveaxis(benjamini_hochberg(backend, xp.moveaxis(values, axis, -1)), -1, axis)
