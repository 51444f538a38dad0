"""How a formula is evaluated: gaps, types, and terms that read other rows."""

import datetime
import decimal
import importlib
import pickle

import numpy as np
import pytest
from helpers import X5, Y5, close, exact, same_fit

import manyfit as mf
from manyfit import Status

pd, smf = pytest.importorskip("pandas"), pytest.importorskip("statsmodels.formula.api")
pytest.importorskip("formulaic")
Y6 = [1, 3, 9, 11, 4, 6]


@pytest.fixture
def stocks(rng):
    """Three series in no order, with some days absent."""
    rows = pd.DataFrame([(g, t) for g in "abc" for t in range(40)], columns=["g", "t"])
    rows = rows.assign(x=rng.normal(size=120) + 4, y=rng.normal(size=120))
    rows["date"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(7 * rows.t, "D")
    return rows.drop([5, 50, 51, 99]).sample(frac=1, random_state=0).reset_index(drop=True)


def test_terms_see_the_rows_that_are_then_removed(table):
    data = table({"x": [1, 4, 2, 8, 5, 7, 3, 6], "y": [0, 3, 9, None, 17, 11, 15, 7]})
    for term in ("lag(x)", "x.shift()", "lag(x, k=1)", "I(x - x.diff())"):
        fit = mf.formula(f"y ~ {term}", data)
        close(fit.params, [1, 2])
        assert fit.nobs == 6


@pytest.mark.parametrize(
    "term",
    [
        *("x.shift(2)", "x.shift(-1)", "x.diff()", "x.cumsum()", "x.pct_change()", "x.rank()"),
        *(
            "I(x / x.mean())",
            "I(x.rolling(3).mean())",
            "np.gradient(x)",
            "I(np.log(x).diff().abs())",
        ),
        *("I(x > x.quantile(0.3))", "I(x.shift().ewm(2).mean())", "x.cummax()"),
    ],
)
def test_terms_read_their_own_unit_in_order(table, stocks, term):
    groups = [rows.sort_values("t") for _, rows in stocks.groupby("g")]
    own = [
        rows.assign(v=eval(term, {"x": rows.x, "np": np, "I": pd.Series}) * 1.0) for rows in groups
    ]
    expected = [smf.ols("y ~ v", rows).fit().params for rows in own]
    close(mf.formula(f"y ~ {term}", table(stocks), by="g", order="t").params, expected)
    by_date = table(stocks.sort_values("t"))
    close(mf.formula(f"y ~ {term}", by_date, by="g").params, expected)
    pooled = mf.formula(f"y ~ {term}", table(stocks), panel="g", order="date")
    close(pooled.params, smf.ols("y ~ v", pd.concat(own, ignore_index=True)).fit().params)


@pytest.mark.parametrize("order", ["t", "date"])
@pytest.mark.parametrize("k", [1, 3, -2])
def test_lag_counts_periods(table, stocks, order, k):
    earlier = stocks[["g", "t", "x"]].assign(t=stocks.t + k).rename(columns={"x": "v"})
    joined = stocks.merge(earlier, "left", ["g", "t"])
    peer = smf.ols("y ~ v", joined).fit()
    fit = mf.formula(f"y ~ lag(x, {k})", table(stocks), panel="g", order=order)
    close(fit.params, peer.params)
    close(pickle.loads(pickle.dumps(fit)).predict(table(stocks)), peer.predict(joined))
    with pytest.raises(ValueError, match=r"twice.*panel="):
        mf.formula("y ~ lag(x)", table(stocks), order=order)


def test_neighbours_pair_up_within_a_unit(table, stocks):
    peer = smf.ols("y ~ x", stocks).fit()
    A, e = peer.model.exog, peer.resid.to_numpy()
    same = np.equal.outer(stocks.g.to_numpy(), stocks.g.to_numpy())
    steps = np.subtract.outer(stocks.t.to_numpy(), stocks.t.to_numpy())
    scores = A * e[:, None] @ np.linalg.inv(A.T @ A)
    stderr = np.diag(scores.T @ (same * np.maximum(1 - np.abs(steps) / 4, 0)) @ scores) ** 0.5
    options = {"order": "t", "cov_type": mf.HAC(3)}
    close(mf.formula("y ~ x", table(stocks), panel="g", **options).stderr, stderr)
    found = mf.diagnose("y ~ x", table(stocks), panel="g", **options)
    close(found.fit.stderr, stderr)
    close(found.residuals, e)
    close(found.durbin_watson, (np.subtract.outer(e, e)[same & (steps == 1)] ** 2).sum() / (e @ e))
    each = mf.formula("y ~ x", table(stocks), by="g", **options)
    same_fit(each[1], mf.formula("y ~ x", table(stocks[stocks.g == "b"]), **options))
    rolled = mf.formula("y ~ x", table(stocks), window=5, panel="g", order="date")
    last = stocks[stocks.g == "b"].sort_values("t")[8:13]
    close(rolled[int(last.index[-1])].params, exact(last.x, last.y).params)


def test_a_term_makes_a_gap(table):
    data = table({"g": list("aabbcc"), "y": [1, 3, 4, 6, 90, 110], "x": [1, 2, 8, 9, None, None]})
    for term in ('C(g.map({"a": "A", "b": "B"}))', "C(x > 5)", "np.where(x > 5, 1, 0)"):
        fit = mf.formula(f"y ~ {term}", data)
        close(fit.params, [2, 3])
        assert fit.nobs == 4
    close(mf.formula("y ~ x.isna()", data).params, [3.5, 96.5])
    assert mf.formula("y ~ np.where(x > 5, np.log(x - 5), 0) + x.fillna(0)", data).nobs == 4


def test_state_and_levels_come_from_the_finite_rows_that_remain(table, panel):
    panel.loc[0, "x"], panel.loc[1, ["x", "y", "g"]] = 0, (1e6, np.nan, "a")
    fit = mf.formula("y ~ poly(np.log(x), 2)", table(panel), by="h")
    spoilt = [h == panel.h[0] for h in (-2, 7)]
    assert fit.status.tolist() == [Status.NONFINITE * bad for bad in spoilt]
    clean = mf.formula("y ~ poly(np.log(x), 2)", table(panel[2:]), by="h")
    same_fit(fit[spoilt.index(False)], clean[spoilt.index(False)])
    panel.loc[0, ["w", "g"]] = 0, "weightless"
    for spec in ("y ~ center(x) + g", "y ~ bs(x, df=4)", "y ~ scale(x):g"):
        same_fit(*(mf.formula(spec, table(rows), weights="w") for rows in (panel, panel[2:])))
    for spec in ("y ~ center(x) + poly(z, 2)", "y ~ bs(x, df=4)"):
        assert mf.formula(spec, table(panel.assign(y=np.nan))).status == Status.TOO_FEW_ROWS
    assert mf.formula("y ~ I(x * 0):g", table(panel.assign(x=np.inf))).status == Status.NONFINITE


def test_integers_do_not_wrap_and_booleans_stay(table):
    y, age = [2, 1, 3, 8, 7, 9, 5, 12], np.arange(20, 100, 10, dtype=np.int8)
    fit = mf.formula("y ~ C(age > 45) + I(age**2)", pd.DataFrame({"age": age, "y": y}))
    close(fit.params, [1.5229642, 4.1602606, 0.00049348534], 1e-7)
    data = table({"n": age.astype(int) * 10**16 + 1, "y": y})
    close(mf.formula("y ~ I(n * n)", data).r2, exact(age**2.0, y).r2)
    assert mf.formula("y ~ I(n % 2 + n // 10**17)", data).r2 == pytest.approx(exact(age, y).r2)
    close(mf.formula("y ~ 1", table({"y": [100000001, 100000002, 100000006]})).params, [100000003])
    data = table({"b": [v == "T" for v in "TFFTTF"], "y": y[:6]})
    close(mf.formula("y ~ I(~b)", data).params, [17 / 3, -4 / 3])
    close(mf.formula("y ~ I(b + b)", data).params, [13 / 3, 2 / 3])


def test_a_category_stays_a_category():
    pa, pl = pytest.importorskip("pyarrow"), pytest.importorskip("polars")
    fit = mf.formula("y ~ k", pd.DataFrame({"k": pd.Categorical([1, 1, 2, 2, 3, 3]), "y": Y6}))
    for new in ({"k": [1, 2, 3]}, pl.DataFrame({"k": [1.0, 2, 3]})):
        close(fit.predict(new), [2, 10, 5])
    for labels in (["1", "1", "2", "2", "10", "10"], [1, 1, 2, 2, 10, 10]):
        arrow = pa.table({"k": pa.array(labels).dictionary_encode(), "y": Y6})
        for data in (arrow, arrow.to_pandas(types_mapper=pd.ArrowDtype)):
            fit = mf.formula("y ~ k", data)
            close(fit.predict({"k": labels}), [2, 2, 10, 10, 5, 5])
            with pytest.raises(TypeError, match="categories"):
                mf.ols(data["k"], data["y"])


@pytest.mark.parametrize(
    "form",
    ["{}.23%", "${},260.00", "({}.13)", "-€{}", "2021-03-0{}", "{}/3/21", "{} Mar 2021", None],
)
def test_numbers_and_dates_do_not_become_categories(table, form):
    values = [form.format(i) if form else datetime.date(2021, 3, i) for i in (1, 1, 2, 2, 3, 3)]
    data = table({"odd": values, "y": Y6})
    for term in ("odd", "lag(odd)", "center(odd)"):
        with pytest.raises(TypeError, match=r"odd.* holds"):
            mf.formula(f"y ~ {term}", data)
    fit = mf.formula("y ~ C(odd)", data)
    close(fit.predict(data), [2, 2, 10, 10, 5, 5])
    assert fit.names[1] == f"C(odd)[T.{values[2]}]"


def test_ordinary_tables_are_taken():
    pa = pytest.importorskip("pyarrow")
    boxed = pd.DataFrame({"x": map(decimal.Decimal, X5), "y": Y5.astype(object), "a": 0, "b": 1})
    boxed.columns = ["x", "y", "twice", "twice"]
    views = pa.table(
        {"x": X5, "y": Y5, "g": pa.array("aaaaa", pa.string_view()), "none": pa.nulls(5)}
    )
    for fit in (
        mf.formula("y ~ x", boxed),
        mf.formula("y ~ I(x)", boxed),
        mf.line(boxed.x, boxed.y),
        mf.formula("y ~ x", views, by="g")[0],
    ):
        close(fit.params, [0.5, 1.3])
    assert len(mf.formula("y ~ x", views, by="none")) == 0
    with pytest.raises(ValueError, match="several columns named 'twice'"):
        mf.formula("y ~ twice", boxed)


@pytest.mark.parametrize("left", ["y - z", "(y - z)", "y**2", "-y", "y / w"])
def test_no_term_vanishes_from_the_response(panel, left):
    with pytest.raises(ValueError, match="write I") as error:
        mf.formula(f"{left} ~ x", panel)
    advised = mf.formula(str(error.value).rpartition("write ")[2] + " ~ x", panel)
    close(advised.params, exact(panel.x, panel.eval(left)).params)


def test_a_summary_of_the_training_rows_holds_for_new_ones(panel):
    fit = mf.formula("y ~ I(x - x.mean()) + I(z / np.std(z))", panel)
    close(fit.predict(panel[:2]), smf.ols("y ~ x + z", panel).fit().predict(panel[:2]))
    with pytest.raises(ValueError, match="column of both tables"):
        mf.formula("y ~ I(x - x.mean())", panel, panel="g").predict(panel[:2])


def test_generated_tables_and_formulas():
    pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    assert importlib.import_module("sweep_tables").sweep(120) == 120
