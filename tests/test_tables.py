"""Formulas and labels, on each kind of table."""

import pickle

import numpy as np
import pytest
from helpers import X5, Y5, close, exact, same_fit

import manyfit as mf
from manyfit import Status

pd, nw = pytest.importorskip("pandas"), pytest.importorskip("narwhals")
smf = pytest.importorskip("statsmodels.formula.api")
pytest.importorskip("formulaic")


def values(frame, name):
    return nw.from_native(frame)[name].to_list()


@pytest.mark.parametrize(
    "spec", ["y ~ x + z", "y ~ 0 + x", "y ~ x * g + I(z**2)", "np.log(y) ~ C(h) + x:z", "y ~ 1"]
)
def test_agrees_with_statsmodels(table, panel, spec):
    gappy = panel.astype(object)
    gappy.loc[3, "x"], gappy.loc[5] = None, None
    fit = mf.formula(spec, table(gappy), weights="w")
    rows = panel.drop([3, 5] if "x" in spec else [5])
    peer = smf.wls(spec, rows, weights=rows.w).fit()
    order = [
        [n.replace(" ", "") for n in peer.params.index].index(n.replace(" ", "").replace(".0", ""))
        for n in fit.names
    ]
    close(fit.params, peer.params.to_numpy()[order])
    close(fit.stderr, peer.bse.to_numpy()[order])
    expected = peer.predict(panel[:9]).to_numpy(copy=True)
    expected[[3, 5]] = np.nan if "x" in spec else expected[0]
    close(pickle.loads(pickle.dumps(fit)).predict(table(gappy[:9][gappy.columns[::-1]])), expected)
    close(
        np.delete(
            mf.diagnose(spec, table(gappy), weights="w").residuals,
            panel.index.difference(rows.index),
        ),
        peer.resid,
    )


def test_transforms_keep_their_training_state(table, panel):
    fit = mf.formula("y ~ poly(x, 2) + scale(z)", table(panel))
    close(
        fit.predict(table(panel[:3])),
        smf.ols("y ~ x + I(x**2) + z", panel).fit().predict(panel[:3]),
    )


@pytest.mark.parametrize("by", ["g", "h", ["g", "h"]])
def test_groups(table, panel, by):
    gappy = panel.astype(object)
    gappy.loc[:4, ["g", "h"]] = None
    data = table(gappy)
    fit = mf.formula("y ~ x", data, by=by, cov_type=mf.Cluster("z"))
    groups = list(panel[5:].groupby(by))
    keys = nw.from_native(fit.keys, allow_series=True)
    assert (keys.rows() if isinstance(by, list) else keys.to_list()) == [key for key, _ in groups]
    peers = [
        smf.ols("y ~ x", rows).fit(cov_type="cluster", cov_kwds={"groups": rows.z})
        for _, rows in groups
    ]
    terms, models = fit.to_frame(), fit[::-1].to_frame("model")
    assert type(terms) is type(data)
    assert values(terms, "term") == ["Intercept", "x"] * len(groups)
    close(values(terms, "stderr"), np.ravel([peer.bse for peer in peers]))
    close(values(models, "r2"), [peer.rsquared for peer in peers[::-1]])
    assert (
        values(models, by[0])[::-1]
        == values(terms, by[0])[::2]
        == [rows[by[0]].iloc[0] for _, rows in groups]
    )


@pytest.mark.parametrize(("window", "on"), [(6, None), (9, "t"), (None, "t")])
def test_windows(table, panel, rng, window, on):
    panel["g"] = rng.choice(["a", "b", "c"], 120, p=[0.7, 0.25, 0.05])
    panel["t"] = (
        panel.groupby("g")
        .x.transform(lambda x: rng.permutation(int(1.4 * len(x)))[: len(x)])
        .astype(int)
    )
    panel.loc[panel.t > 100, "t"] += 10**12
    fit = mf.formula("y ~ x", table(panel), by="g", window=window, on=on, min_obs=4)
    position = panel.t if on else panel.groupby("g").cumcount()
    for i, row in panel.iterrows():
        age = position[i] - position
        rows = panel[(panel.g == row.g) & (age >= 0) & (age < (window or np.inf))]
        close(fit[i].params, exact(rows.x, rows.y).params if len(rows) >= 4 else [np.nan] * 2, 1e-8)
    assert values(fit.to_frame("model"), "g") == panel.g.tolist()


def test_odd_names_large_integers_and_empty_tables(table):
    data = table(
        {"prix €": Y5, "âge total": X5, "ns": [17 * 10**17 + i for i in range(5)], "term": [1] * 5}
    )
    fit = mf.formula("`prix €` ~ `âge total`", data, by="term")
    assert fit.names == ("Intercept", "âge total") and values(fit.to_frame(), "term_key") == [1, 1]
    close(mf.formula("`prix €` ~ I(2 * `âge total`)", data).params, [0.5, 0.65])
    close(mf.formula("`prix €` ~ Q('âge total')", data).params, [0.5, 1.3])
    close(mf.formula("`prix €` ~ ns", data).params[1], 1.3)
    empty = nw.from_native(data).head(0).to_native()
    assert mf.formula("`prix €` ~ ns", empty).status == Status.TOO_FEW_ROWS
    for options in ({"by": "term"}, {"window": 3}):
        assert len(mf.formula("`prix €` ~ ns", empty, **options).to_frame()) == 0


def test_messages_name_the_column_and_the_cause(table, panel):
    data = table(
        panel.assign(text=panel.x.astype(str), day=pd.Timestamp("2021-03-01").to_pydatetime())
    )
    for spec, options, error, message in [
        ("y ~ xx", {}, ValueError, "no column 'xx'"),
        ("y ~ np.log(xx)", {}, ValueError, "no column 'xx'"),
        ("y ~ x", {"by": "gg"}, ValueError, "no column 'gg'"),
        ("y ~ text", {}, TypeError, "'text' holds numbers as text"),
        ("g ~ x", {}, TypeError, "'g' holds"),
        ("y ~ day", {}, TypeError, "'day' holds dates"),
        ("y ~ x", {"window": 3, "on": "x"}, TypeError, "integer periods"),
        ("y ~ x", {"window": 3, "on": "z"}, ValueError, "'z' has the period 0 twice"),
        ("x + z", {}, ValueError, "one response"),
        ("y ~ x z", {}, ValueError, "backticks"),
    ]:
        with pytest.raises(error, match=message):
            mf.formula(spec, data, **options)
    for spec in ("y ~ g", "y ~ C(g, contr.sum)"):
        with pytest.raises(ValueError, match=r"'g'.* not seen.*new"):
            mf.formula(spec, data).predict(table({"g": ["a", "new"]}))


def test_categories_keep_their_order_and_drop_unused_levels(panel):
    panel["g"] = pd.Categorical(panel.g, ["é", "unused", "a", "b"])
    fit = mf.formula("y ~ g", panel)
    assert fit.names == ("Intercept", "g[T.a]", "g[T.b]") and fit.ok
    assert mf.formula("y ~ x", panel, by="g").keys.tolist() == ["é", "a", "b"]


def test_tables_in_ols_and_line(table):
    data = table({"a": [1, 2, 3, 4, None], "b": [1.0, 0, 2, 5, 1], "y": [6, 5, 13, 24, 0]})
    fit = mf.ols(nw.from_native(data).select("a", "b").to_native(), data["y"])
    assert fit.names == ("Intercept", "a", "b") and fit.nobs == 4
    close(fit.predict(table({"b": [1], "other": ["text"], "a": [10]})), [24])
    with pytest.raises(ValueError, match="no column 'b'"):
        fit.predict(table({"a": [1]}))
    same_fit(mf.line(data["a"], data["y"]), mf.line([1, 2, 3, 4], [6, 5, 13, 24]))


def test_pandas_indexes():
    x, y = pd.Series(X5, name="dose"), pd.Series(Y5)
    assert mf.line(x, y).names == ("Intercept", "dose")
    for call in (
        mf.line,
        mf.ols,
        mf.pearson,
        lambda x, y: mf.formula("dose ~ 1", x.to_frame(), weights=y),
    ):
        with pytest.raises(ValueError, match="index"):
            call(x, y[::-1])
    pd.testing.assert_series_equal(
        mf.fdr(pd.Series([0.04, 0.01], ["a", "b"])), pd.Series([0.04, 0.02], ["a", "b"])
    )


def test_frames_from_arrays():
    frame = mf.line(X5, np.tile(Y5, (2, 3, 1))).to_frame()
    assert frame.columns[:4].tolist() == ["fit_0", "fit_1", "term", "params"]
    close(frame.query("fit_0 == 1 and fit_1 == 2").params, [0.5, 1.3])
    assert mf.line(X5, Y5, X5**2).to_frame().term.tolist() == ["x"]
