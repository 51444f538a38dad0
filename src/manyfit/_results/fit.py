"""The result of least squares."""

from typing import Any, Literal, Self

from manyfit import _linalg as la
from manyfit._backends import backend_of
from manyfit._inputs.arguments import argument
from manyfit._inputs.arrays import Argument, on_backend
from manyfit._inputs.options import boolean, tail_of
from manyfit._inputs.shapes import Place, check_broadcast
from manyfit._lstsq.solution import Solution
from manyfit._results import frames, text
from manyfit._results.attributes import attribute, read_together, reading_of, with_statistics
from manyfit._results.base import Labels, Reading, Result, with_ndim
from manyfit._results.hypothesis import TestResult
from manyfit._results.newdata import new_design, new_series, on_new_rows, own_groups
from manyfit._results.restrictions import restrictions
from manyfit._stats import contrasts, prediction
from manyfit._stats.moderation import prior_of
from manyfit._tree import Array, DType


class Fit(Result):
    """A batch of least-squares fits, with k parameters each and the intercept first.

    A fit keeps a small summary and no reference to the data. Statistics are computed whenever they
    are read, on the back end and device of the input. Index a fit as you would an array of its
    `shape`. Shapes below follow the batch shape.
    """

    __slots__ = ()
    _tree: Solution

    params = attribute("params", "(k,) The coefficients.", whole=True)
    stderr = attribute("stderr", "(k,) Their standard errors.", whole=True)
    tvalue = attribute("tvalue", "(k,) `params / stderr`.", whole=True)
    pvalue = attribute("pvalue", "(k,) Two-sided p-values.", whole=True)
    log_pvalue = attribute(
        "log_pvalue", "(k,) Their natural logarithms, which do not underflow.", whole=True
    )
    aliased = attribute("aliased", "(k,) Whether a column depends on earlier ones.", whole=True)
    cov = attribute("cov", "(k, k) The covariance of `params`.", whole=True)
    vif = attribute("vif", "(p,) Variance inflation factors.", whole=True)
    anova_ss = attribute("anova_ss", "(p,) Sequential sums of squares.", whole=True)
    rss = attribute("rss", "The weighted sum of squared residuals.")
    tss = attribute("tss", "The total sum of squares, which is uncentred without an intercept.")
    rse = attribute("rse", "The residual standard error, `sqrt(rss / df_resid)`.")
    r2 = attribute("r2", "`1 - rss / tss`.")
    r2_adj = attribute("r2_adj", "R² adjusted for the degrees of freedom.")
    r2_within = attribute(
        "r2_within", "With `absorb`, R² of what the effects leave of y.", whole=True
    )
    chi2_pvalue = attribute(
        "chi2_pvalue", "With absolute weights, the p-value of `rss` as χ².", whole=True
    )
    f = attribute("f", "The F statistic for all slopes being 0.", whole=True)
    f_pvalue = attribute("f_pvalue", "The p-value of `f`.", whole=True)
    loglik = attribute("loglik", "The Gaussian log-likelihood.")
    aic = attribute("aic", "Akaike's criterion. As in R, the variance counts as a parameter.")
    bic = attribute("bic", "The Bayesian criterion, counted in the same way.")
    nobs = attribute("nobs", "The number of retained rows.")
    rank = attribute("rank", "The number of parameters that are not aliased.")
    df_resid = attribute("df_resid", "`nobs - rank`.")
    df_inference = attribute(
        "df_inference", "Those of the tests: `df_resid`, unless `cov_type` says otherwise."
    )
    status = attribute("status", "The bits of `Status` that apply.")
    ok = attribute("ok", "`status == 0`.")

    @property
    def _anchor(self) -> Array:
        return self._tree.response.status

    def _flatten(self) -> tuple[tuple[Any], Labels]:
        return (self._tree.uniform(),), super()._flatten()[1]

    @property
    def _weighted(self) -> bool:
        """False also if it cannot be known, as for a fit that was passed into a JAX transform."""
        flag, backend = self._tree.weighted, self._backend
        if flag is None:
            return self._tree.counts.log_weights is not None
        return backend.is_concrete(flag) and bool(backend.to_host(flag).any())

    @property
    def _dtype(self) -> DType:
        return self._tree.response.unit.dtype

    @property
    def _k(self) -> int:
        return self._tree.k

    def _why_not(self, name: str) -> str | None:
        """The reason why this fit does not have an attribute, if there is one."""
        solution = self._tree
        effects = solution.absorbed is not None and not solution.has_covariates
        if name == "r2_within":
            return None if effects else "absorbed effects: pass absorb="
        if name == "chi2_pvalue":
            return "weight_type='absolute'" if solution.counts.absolute is None else None
        if effects and name.startswith("predict"):
            return "the absorbed effects, which a fit does not keep: call residuals"
        if not solution.has_covariates or (name in ("f", "f_pvalue") and solution.sandwich is None):
            return None
        return (
            "the coefficients of the covariates, which line does not keep: read slope, "
            "slope_stderr, slope_pvalue or r, or call ols on the covariates and x"
        )

    def _can_give(self, name: str) -> bool:
        return self._why_not(name) is None

    def _require_all(self, name: str) -> None:
        if reason := self._why_not(name):
            raise AttributeError(f"{name} needs {reason}")

    def _require_classic(self, what: str) -> None:
        if self._tree.sandwich is not None or self._tree.effective is not None:
            raise ValueError(
                f"{what} needs cov_type='classic', but this fit has {self._labels.method}"
            )

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the parameters."""
        return self._labels.names

    def _interval(self, name: str, level: float) -> Array:
        tail = with_ndim(la.asarray(self._backend, tail_of(level), self._dtype), 0, len(self.shape))
        return self._read(reading_of(name, False, self._k), tail)

    def conf_int(self, level: float = 0.95) -> Array:
        """(k, 2) Confidence intervals for `params`."""
        self._require_all("conf_int")
        return self._interval("conf_int", level)

    def _new_rows(self, X: Any, axis: int) -> tuple[Argument, Place]:
        return new_design(
            self._labels, X, self._tree.response.params.shape[-1] - self._tree.intercept
        )

    def predict(self, X: Any, axis: int = -1, *, groups: Any = None) -> Array:
        """(m,) Fitted values for new rows `X` (..., m, p). `axis` is where the m rows go.

        A table's columns are matched by name. A row with a gap, or one that breaks the dependence
        of an aliased column, gives NaN.

        :param groups: Each new row's fit in a 1-D batch, which makes the result (m,): codes, or
            for a fit with `by` the names of the key columns in `X`. An unknown group gives NaN.
        """
        self._require_all("predict")
        reading = Reading(with_statistics, (prediction.predict,), 2)
        return on_new_rows(
            self,
            reading,
            self._dtype,
            axis,
            self._new_rows(X, axis),
            groups=own_groups(self, X, groups),
        )

    def predict_interval(
        self,
        X: Any,
        kind: Literal["confidence", "prediction"] = "confidence",
        level: float = 0.95,
        weights: Any = None,
        axis: int = -1,
        *,
        groups: Any = None,
    ) -> tuple[Array, Array]:
        """Lower and upper limits for the mean at new rows, or for new observations there.

        A prediction interval from a weighted fit needs the new rows' `weights`. A scalar will do.
        """
        self._require_all("predict_interval")
        if kind not in ("confidence", "prediction"):
            raise ValueError(f"kind must be 'confidence' or 'prediction', not {kind!r}")
        noise = None
        if kind == "prediction":
            self._require_classic("a prediction interval")
            if weights is None and self._weighted:
                raise ValueError(
                    "a prediction interval from a weighted fit needs weights for the new rows"
                )
            noise = argument("weights", 1.0 if weights is None else weights)
        function = prediction.predict_interval
        if weights is None and noise is not None:
            function = prediction.interval_without_weights
        reading = Reading(with_statistics, (function,), self._k + 2)
        return on_new_rows(
            self,
            reading,
            self._dtype,
            axis,
            self._new_rows(X, axis),
            tail_of(level),
            noise,
            own_groups(self, X, groups),
        )

    def test(
        self, L: Any, value: Any = 0, alternative: str = "two-sided", joint: bool = True
    ) -> TestResult:
        """Test `L @ params == value`: by t for `L` (k,), and by Wald's F for `L` (q, k).

        `L` may be text, such as `"exper = tenure"` or `"a = 0, b = 1"`. A dict, Series or table is
        matched to `names`, and is 0 for those that it lacks. `value` broadcasts with the batch for
        a t test, and otherwise with (..., q). Under aliasing, the result is NaN unless the
        contrasts are estimable.

        :param alternative: For a t test, `"less"` or `"greater"` is one-sided, as in SciPy.
        :param joint: False gives a t test for each row of `L`, shaped (..., q).

        >>> import manyfit as mf
        >>> mf.line([1, 2, 3, 4, 5], [2, 3, 5, 4, 8]).test([0, 1], 1).pvalue.round(3)
        np.float64(0.486)
        """
        self._require_all("test")
        matrix, target = restrictions(L, value, self._labels, boolean("joint", joint))
        several = len(matrix.shape) == 2
        if alternative not in ("two-sided", "less", "greater")[: 1 if several and joint else 3]:
            raise ValueError(
                f"alternative must be 'two-sided' or, for a t test, 'less' or 'greater', "
                f"not {alternative!r}"
            )
        full = (*self.shape, *matrix.shape[:-1])
        if len(target.shape) > len(full):
            raise ValueError(f"value {target.shape} has more axes than the tests {full}")
        check_broadcast([f"value {target.shape}", "the tests"], [target.shape, full])
        backend, fit = backend_of(self._anchor, matrix.values, target.values), self
        L, value = (
            la.asarray(backend, on_backend(backend, a.operand, self._dtype).values, self._dtype)
            for a in (matrix, target)
        )
        wald = several and joint
        if not wald:
            fit, L, value = self[..., None] if several else self, L[..., None, :], value[..., None]
        test = fit._read(
            Reading(
                with_statistics, (contrasts.f_test if wald else contrasts.t_test,), 2 * self._k**2
            ),
            with_ndim(L, L.ndim, len(fit.shape) + 2),
            with_ndim(value, value.ndim, len(fit.shape) + 1),
        )
        keys = self._labels.keys if test.statistic.shape == self.shape else None
        return TestResult(
            test, Labels(method="F" if wald else "t", keys=keys, alternative=alternative)
        )

    def moderated(self) -> Self:
        """The same fits with limma's `eBayes` variances, which are pooled over the whole batch.

        Standard errors, tests and intervals use them, with `df_inference` degrees of freedom.
        """
        self._require_classic("moderated")
        if self._tree.counts.absolute is not None:
            raise ValueError(
                "with absolute weights the variances are known: there is nothing to moderate"
            )
        prior = self._backend.run(prior_of, None, None, self._tree)
        return type(self)(
            self._tree._replace(prior=prior), self._labels._replace(method="moderated")
        )

    def _prior(self, name: str) -> Array:
        if self._tree.prior is None:
            raise AttributeError("df_prior and var_prior belong to the result of moderated()")
        return la.export(self._backend.xp.max(getattr(self._tree.prior, name)))

    @property
    def df_prior(self) -> Array:
        """After `moderated`, the degrees of freedom that the batch adds. They may be infinite."""
        return self._prior("df")

    @property
    def var_prior(self) -> Array:
        """After `moderated`, the variance that each fit's own is shrunk towards."""
        return self._prior("deviation") ** 2

    def _terms(self) -> dict[str, Array]:
        """The per-term statistics that tables show, each (..., k)."""
        lead = "slope_" if self._tree.has_covariates else ""
        names = {"params": "slope" if lead else "params"}
        names |= {name: lead + name for name in ("stderr", "tvalue", "pvalue")}
        found = read_together(self, list(names.values()))
        terms = {name: self._backend.to_host(found[source]) for name, source in names.items()}
        interval = self._backend.to_host(self._interval("conf_int", 0.95))
        terms |= {"conf_low": interval[..., 0], "conf_high": interval[..., 1]}
        return {name: values.reshape(*self.shape, self._k) for name, values in terms.items()}

    def summary(self) -> str:
        """R's table for one fit. For a batch, counts of each status and quantiles."""
        return text.summary(self)

    def to_frame(self, kind: Literal["terms", "model"] = "terms") -> Any:
        """A table with a row per fit and term or, for `"model"`, a row per fit.

        It is of the input's kind, or from pandas for arrays. Tables are the way to store results.
        """
        return frames.to_frame(self, kind)

    def __repr__(self) -> str:
        return text.describe(self, ", ".join(self.names), *self._shown)

    @property
    def _shown(self) -> tuple[str, ...]:
        return ("params", "stderr", "r2", "nobs")


class LineFit(Fit):
    """A `Fit` of one predictor. With covariates, attributes that need their coefficients raise."""

    __slots__ = ()

    slope = attribute("params", "The coefficient of x.", last=True)
    slope_stderr = attribute("stderr", "Its standard error.", last=True)
    slope_tvalue = attribute("tvalue", "`slope / slope_stderr`.", last=True)
    slope_pvalue = attribute("pvalue", "Its two-sided p-value.", last=True)
    slope_log_pvalue = attribute("log_pvalue", "The natural logarithm of that.", last=True)
    r = attribute("r", "The correlation of x and y, which is partial with covariates.")
    intercept = attribute("intercept", "The intercept, or 0 if none was fitted.", whole=True)

    def slope_conf_int(self, level: float = 0.95) -> Array:
        """(2,) A confidence interval for `slope`."""
        return self._interval("conf_int", level)[..., -1, :]

    def predict(self, X: Any, axis: int = -1, *, groups: Any = None) -> Array:
        """(m,) Fitted values at new `X` (..., m), which has no column axis.

        `axis` is where the m values are, in `X` and in the result. A gap gives NaN.
        """
        return super().predict(X, axis, groups=groups)

    def _new_rows(self, X: Any, axis: int) -> tuple[Argument, Place]:
        return new_series(self._labels, X, len(self.shape), axis)

    @property
    def _shown(self) -> tuple[str, ...]:
        return ("slope", "slope_stderr", "r", "nobs")


class Correlation(Result):
    """A batch of Pearson correlations. All attributes have the batch shape."""

    __slots__ = ()
    _tree: Solution

    r = attribute("r", "The correlation, which is partial with covariates.")
    pvalue = attribute(
        "pvalue", "The two-sided p-value of the t test for no correlation.", last=True
    )
    log_pvalue = attribute(
        "log_pvalue", "Its natural logarithm, which does not underflow.", last=True
    )
    nobs = Fit.nobs
    status = Fit.status
    ok = Fit.ok

    @property
    def _anchor(self) -> Array:
        return self._tree.response.status

    def conf_int(self, level: float = 0.95) -> Array:
        """(2,) A confidence interval for `r`, by Fisher's z."""
        return Fit(self._tree, self._labels)._interval("r_conf_int", level)

    def __repr__(self) -> str:
        return text.describe(self, "", "r", "pvalue", "nobs")
