"""Restrictions, fits and columns by their names."""

import numpy as np
import pytest
from helpers import close, host, realistic, same_fit

import manyfit as mf

pd, smf = pytest.importorskip("pandas"), pytest.importorskip("statsmodels.formula.api")
stats = pytest.importorskip("scipy.stats")
pytest.importorskip("formulaic")


@pytest.mark.parametrize(
    "text", ["x", "x = z", "2 * x - z / 2 = 1", "x = 0, z = 1", "x:z + C(h)[T.7] = I(w ** 2)"]
)
def test_restrictions_as_text(panel, text):
    spec = "y ~ x * z + C(h) + I(w ** 2)"
    found, peer = mf.formula(spec, panel).test(text), smf.ols(spec, panel).fit()
    close(found.pvalue, np.squeeze((peer.f_test if "," in text else peer.t_test)(text).pvalue))


def test_other_forms_of_restrictions(panel):
    fit, peer = mf.formula("y ~ x + z", panel), smf.ols("y ~ x + z", panel).fit()
    expected = peer.t_test("x - z = 0.1")
    for found in (fit.test({"z": -1, "x": 1}, 0.1), fit.test("x - z", 0.1)):
        close(found.conf_int(0.9), expected.conf_int(0.1)[0])
    table = pd.DataFrame({"z": [1, 0], "x": [0, 1]})
    close(fit.test(table, 1).pvalue, peer.f_test("z = 1, x = 1").pvalue)
    close(fit.test(["z = 1", "x = 1"], joint=False).pvalue, peer.t_test("z = 1, x = 1").pvalue)
    for text in ("age", "x * z", "x ="):
        with pytest.raises(ValueError, match="linear restrictions"):
            fit.test(text)
    with pytest.raises(ValueError, match="alternative"):
        fit.test(table, alternative="less")


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
def test_alternatives(xp, rng, alternative):
    y = rng.normal(size=(4, 9)) + np.array([[-40], [-0.3], [0.3], [40]])
    found = xp.ols(np.empty((9, 0)), y).test(np.ones(1), alternative=alternative)
    expected = stats.ttest_1samp(y, 0, -1, alternative=alternative)
    close(found.pvalue, expected.pvalue)
    for level in (0.3, 0.9):
        close(found.conf_int(level), np.stack(expected.confidence_interval(level), -1))


def test_several_t_tests_at_once(xp, rng):
    X, y = realistic(rng, (4,), 20, 2)
    fit = xp.ols(X, y, cov_type="HC1")
    found = fit.test(np.eye(3)[[0, 1, 2, 1]], joint=False)
    close(found.pvalue, host(fit.pvalue)[:, [0, 1, 2, 1]])
    close(
        xp.line(X[..., 1], y, X[0, :, 0]).slope_conf_int(0.8)[0, ...],
        mf.ols(X[0], y[0]).conf_int(0.8)[2],
    )


def test_picking_fits_by_key(table, panel):
    fit = mf.formula("y ~ x", table(panel), by=["g", "h"])
    same_fit(
        fit.loc["b", 7], mf.line(*panel[(panel.g == "b") & (panel.h == 7)][["x", "y"]].T.to_numpy())
    )
    assert fit.loc["é"].shape == (2,) and fit.loc[:, -2].shape == (3,)
    assert fit[::-1].loc[["a"]].to_frame("model").shape[0] == 2
    with pytest.raises(KeyError):
        fit.loc["nobody"]
    with pytest.raises(AttributeError, match="no keys"):
        _ = mf.line([1, 2, 3], [1, 2, 4]).loc


def test_indexing_keeps_the_places_of_fits(rng):
    frame = mf.line(np.arange(5), rng.normal(size=(3, 4, 5)))[1:, ::2][:, 1].to_frame("model")
    assert frame[["fit_0", "fit_1"]].to_numpy().tolist() == [[1, 2], [2, 2]]


def test_levels_and_columns_as_keys(panel):
    indexed, options = panel.set_index(["g", "h", "w"]), {"by": "g", "weights": "w"}
    expected = mf.formula("y ~ x", panel, cov_type=mf.Cluster("z"), **options)
    same_fit(mf.formula("y ~ x", indexed, cov_type=mf.Cluster("z"), **options), expected)
    given = mf.formula(
        "y ~ x", panel, by=panel.g, weights=panel.w, cov_type=mf.Cluster(panel.z.astype(str))
    )
    same_fit(given, expected)
    # This column has the name of another.
    fit = mf.formula("y ~ x", panel, by=[panel.z > 4, "z"])
    assert fit.keys.columns.tolist() == ["z", "z_"] and len(fit) == 9
    with pytest.raises(ValueError, match="index of by"):
        mf.formula("y ~ x", panel, by=panel.g[::-1])


def test_an_array_as_the_key_of_any_table(table, panel):
    fit = mf.formula(
        "y ~ x", table(panel), by=panel.g.to_numpy(), cov_type=mf.Cluster(table(panel)["z"])
    )
    same_fit(fit, mf.formula("y ~ x", panel, by="g", cov_type=mf.Cluster("z")))


def test_a_lazy_frame_runs_once_for_the_columns_in_use(panel):
    pl = pytest.importorskip("polars")
    data, calls = pl.DataFrame(panel.to_dict("list")), []
    lazy = data.lazy().with_columns(
        pl.col("g").str.to_integer().alias("fails"),
        pl.col("x").map_batches(lambda column: calls.append(1) or column, pl.Float64),
    )
    fit = mf.formula("y ~ x + log(w)", lazy, by="g")
    same_fit(fit, mf.formula("y ~ x + log(w)", data, by="g"))
    assert calls == [1]
    close(fit.predict(lazy, groups="g"), data["y"] - mf.residuals("y ~ x + log(w)", lazy, by="g"))


@pytest.mark.parametrize("options", [{}, {"by": "h"}, {"by": "h", "window": 20}], ids=str)
def test_several_responses_in_a_formula(table, panel, options):
    panel.loc[:9, "w"] = np.nan
    data = table(panel)
    for fit in (
        mf.formula("y + w ~ x + g", data, **options),
        mf.formula("~ x + g", data, responses=["y", "w"], **options),
    ):
        for i, name in enumerate("yw"):
            same_fit(fit[..., i], mf.formula(f"{name} ~ x + g", data, **options))
        assert list(np.array(fit[..., 1].to_frame()["response"]))[:1] == ["w"]
    both, one = (mf.residuals(spec, data, **options) for spec in ("y + w ~ x", "w ~ x"))
    close(np.array(both["w"].to_numpy(), float), np.array(one.to_numpy(), float))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_table_of_responses_keeps_its_labels(rng, axis):
    genes = pd.DataFrame(
        rng.normal(size=(8, 3)), columns=pd.Index(["p53", "myc", "ras"], name="gene")
    )
    fit = mf.ols(np.arange(8), genes.T if axis else genes, axis=axis)
    same_fit(fit.loc["myc"], mf.line(np.arange(8), genes.myc))
    assert (
        fit[1:].keys.tolist() == ["myc", "ras"] and fit[[2]].to_frame().gene.tolist() == ["ras"] * 2
    )
    windows = mf.rolling(np.arange(8), genes.T if axis else genes, 4, axis=axis)
    same_fit(windows.loc["ras"], mf.rolling(np.arange(8), genes.ras, 4))
