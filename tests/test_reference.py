"""Every value that R and NIST certify."""

import numpy as np
import pytest
from helpers import REFERENCE, ROOT, close, digits, host, load, reference_files

import manyfit as mf


def numbers(values):
    return None if values is None else np.array(values, float)


@pytest.mark.parametrize("path", reference_files("r"))
def test_every_key_agrees_with_r(xp, path):
    case = load(path)
    X, y, weights = (numbers(case[key]) for key in ("X", "y", "weights"))
    options = {"weights": weights, "intercept": case["intercept"], "nan_policy": "omit"}
    diagnostics = xp.diagnose(X, y, **options)
    fit = diagnostics.fit
    kept = ~np.isnan(X).any(1) & ~np.isnan(y) & (True if weights is None else weights > 0)
    compact = (X[kept], y[kept]), {**options, "weights": None if weights is None else weights[kept]}

    for key, expected in case["expected"].items():
        if key == "predict":
            new = xp.array(numbers(expected["X"]))
            close(fit.predict(new), expected["fit"])
            for kind in ("confidence", "prediction"):
                ends = fit.predict_interval(new, kind, weights=1.0)
                close(np.stack([host(end) for end in ends], -1), expected[kind], label=kind)
            continue
        if key == "breusch_pagan":
            close(diagnostics.breusch_pagan.statistic, expected["statistic"], atol=1e-12)
            close(diagnostics.breusch_pagan.pvalue, expected["pvalue"], 1e-8)
            continue
        if key == "conf_int":
            actual = fit.conf_int()
        elif key == "r":
            actual = xp.line(X[:, 0], y).r
            close(xp.pearson(X[:, 0], y).r, expected)
        elif key == "stderr_HAC4":
            actual = xp.ols(*compact[0], **compact[1], cov_type=mf.HAC(4)).stderr
        elif key == "stderr_cluster":
            actual = xp.ols(X, y, **options, cov_type=mf.Cluster(np.array(case["groups"]))).stderr
        elif key.startswith("stderr_"):
            actual = xp.ols(X, y, **options, cov_type=key.removeprefix("stderr_")).stderr
        elif key == "durbin_watson" and not kept.all():
            actual = xp.diagnose(*compact[0], **compact[1]).durbin_watson
        else:
            actual = getattr(diagnostics if hasattr(diagnostics, key) else fit, key)
        per_row = np.shape(expected) == y.shape
        if per_row and key == "fitted":
            # R has no fitted value where only y is missing.
            actual = np.where(np.isnan(y), np.nan, host(actual))
        close(actual, numbers(expected), atol=1e-12 if per_row else 0, label=key)


@pytest.mark.skipif(not REFERENCE.exists(), reason="../shared/reference is absent")
def test_advertising_gives_the_textbook_numbers(xp):
    table = np.loadtxt(REFERENCE / "advertising.csv", delimiter=",", skiprows=1)
    tv, media = xp.line(table[:, 0], table[:, 3]), xp.ols(table[:, :3], table[:, 3])
    assert host(tv.params).round(4).tolist() == [7.0326, 0.0475]
    assert (host(tv.rse).round(2), host(tv.r2).round(3)) == (3.26, 0.612)
    assert (host(media.r2).round(3), host(media.f).round()) == (0.897, 570)


@pytest.mark.everywhere
@pytest.mark.parametrize("path", reference_files("nist"))
def test_nist_in_any_row_order(xp, path, rng):
    case = load(path)
    X, y, certified = np.array(case["x"]), np.array(case["y"]), case["certified"]
    if case["degree"]:
        X = X ** np.arange(1, case["degree"] + 1)
    orders = np.array([np.arange(len(y)), *(rng.permutation(len(y)) for _ in range(100))])
    fit = xp.ols(X[orders], y[orders], intercept=case["intercept"])
    lead = int(case["intercept"])
    params = [certified["intercept"]] * lead + certified["coef"]
    stderr = [certified["intercept_stderr"]] * lead + certified["stderr"]
    assert host(fit.ok).all()
    assert digits(fit.params, params) >= min(12, case["float64_limit"] - 1)
    assert digits(fit.stderr, stderr) >= (7 if path.stem == "Filip" else 12)


@pytest.mark.parametrize("kind", ["plain", "weighted", "origin"])
def test_generated_data_agrees_with_r(xp, kind):
    found = load(ROOT / "tests" / "r" / "lm.json")
    (a, b, w, g, y), expected = map(np.array, found["data"].values()), found[kind]
    X = np.column_stack([a, b])
    options = {"weights": w if kind == "weighted" else None, "intercept": kind != "origin"}
    diagnostics = xp.diagnose(X, y, **options)
    for result, part in ((diagnostics.fit, "fit"), (diagnostics, "rows")):
        for name, values in expected[part].items():
            close(getattr(result, name), values, label=name)
    close(diagnostics.fit.conf_int(), expected["conf_int"])
    band = diagnostics.fit.predict_interval(X[:3], "prediction", weights=2)
    close(np.column_stack([host(end) for end in band]), expected["prediction"])
    for name, values in expected["robust"].items():
        cov_type = {"HAC": mf.HAC(2), "cluster": mf.Cluster(g)}.get(name, name)
        close(xp.ols(X, y, cov_type=cov_type, **options).stderr, values, label=name)
