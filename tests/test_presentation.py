"""Text and pictures."""

import numpy as np
import pytest
from helpers import X5, Y5, close, realistic

import manyfit as mf


def test_summary_of_one_fit(xp):
    lines = xp.line(X5, Y5).summary().splitlines()
    assert lines[4].split() == [
        "x",
        "1.3",
        "0.378594",
        "3.434",
        "0.0414",
        "*",
        "0.0951453",
        "2.50485",
    ]
    assert "Residual standard error: 1.197 on 3 degrees of freedom" in lines
    assert "F: 11.79 on 1 and 3 degrees of freedom, p: 0.0414" in lines
    assert "slope=1.3" in repr(xp.line(X5, Y5))


def test_flags_and_conventions_are_explained():
    assert "uncentred" in mf.ols(X5, Y5, intercept=False).summary()
    assert "depends on earlier ones" in mf.line([1] * 5, Y5).summary()
    assert "HAC(2)" in mf.line(X5, Y5, X5**2, cov_type=mf.HAC(2)).summary()
    assert (
        "6.03e-470"
        in mf.line(np.arange(200), np.arange(200) + (-1.0) ** np.arange(200) / 4).summary()
    )
    assert "0 fits" in mf.line(X5, np.empty((0, 5))).summary()


def test_summary_of_a_million_fits_is_short():
    y = np.tile(Y5, (1000, 1000, 1))
    y[0, :7, 0] = np.nan
    fit = mf.line(X5, y)
    text = fit.summary()
    assert len(text.splitlines()) < 16 and "999,993" in text and "an infinity" in text
    assert repr(fit) == "<LineFit: Intercept, x; shape (1000, 1000); 999,993 of 1,000,000 ok>"


def test_names_stay_text(plt):
    pd = pytest.importorskip("pandas")
    name = "<script>$\\nope$\x1b"
    x = pd.Series(X5, name=name[:-1])
    summary = mf.line(x.rename(name), Y5).summary()
    assert "<script>" not in summary._repr_html_() and "&lt;script&gt;" in summary._repr_html_()
    assert "\x1b" not in summary
    for drawn in (
        mf.plot.line(x, Y5),
        mf.plot.coefficients(mf.line(x, Y5)),
        mf.plot.coefficients(mf.line(x, [Y5] * 2)),
    ):
        drawn.figure.canvas.draw()


@pytest.fixture
def plt():
    pytest.importorskip("matplotlib").use("agg")
    import matplotlib.pyplot as plt

    yield plt
    plt.close("all")


def test_line_plot(plt):
    ax = mf.plot.line([*X5, 6], [*Y5, np.nan])
    points, deviations, *bands = ax.collections
    close(points.get_offsets(), np.column_stack([X5, Y5]))
    close(np.array(deviations.get_segments())[..., 1], np.column_stack([0.5 + 1.3 * X5, Y5]))
    close(ax.lines[0].get_ydata(), 0.5 + 1.3 * ax.lines[0].get_xdata())
    assert [band.get_label() for band in bands] == ["95% confidence", "95% prediction"]


def test_diagnostic_and_coefficient_plots(plt, rng):
    X, y = realistic(rng, (50,), 30, 2)
    diagnostics = mf.diagnose(X, y)
    figure = mf.plot.diagnostics(diagnostics[0])
    close(
        figure.axes[3].collections[0].get_offsets(),
        np.column_stack([diagnostics.leverage[0], diagnostics.rstandard[0]]),
    )
    ax = mf.plot.coefficients(diagnostics.fit[0])
    close(np.array(ax.collections[0].get_segments())[..., 0], diagnostics.fit[0].conf_int())
    assert [ax.get_title() for ax in mf.plot.coefficients(diagnostics.fit).axes] == [
        "Intercept",
        "x1",
        "x2",
    ]
    with pytest.raises(ValueError, match="index one fit"):
        mf.plot.diagnostics(diagnostics)


def test_pictures_of_windows_and_of_a_few_groups(panel):
    plt = pytest.importorskip("matplotlib.pyplot")
    panel = panel.assign(t=np.arange(120).astype("M8[D]"), g=panel.g.replace("a", "$a^$"))
    windows = mf.formula("y ~ x", panel[::-1], on="t", window="30D")
    (line,) = mf.plot.coefficients(windows).axes[1].lines
    close(line.get_ydata(), windows.params[::-1, 1])
    series = mf.rolling(panel.x.to_numpy(), np.stack([panel.y, panel.w]), 30)[1, 50:]
    figure = mf.plot.coefficients(series)
    assert figure.axes[1].lines[0].get_xdata()[0] == 50 and figure.axes[1].collections
    for fit in (mf.formula("y ~ x", panel, by="g", window=9), mf.formula("y ~ x", panel, by="g")):
        figure = mf.plot.coefficients(fit)
        figure.canvas.draw()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["$a^$", "b", "é"]
    close(
        [segment[:, 0] for segment in figure.axes[1].collections[0].get_segments()],
        fit.conf_int()[:, 1],
    )
    plt.close("all")
