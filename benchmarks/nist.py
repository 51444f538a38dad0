"""Correct digits on NIST's linear least-squares sets, as a Markdown table.

FOLDER has a JSON file per set, with `x`, `y`, `degree`, `intercept`, `float64_limit`, and
`certified` values `intercept`, `coef`, `intercept_stderr` and `stderr`.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
import statsmodels.api as sm
from sklearn.linear_model import LinearRegression

import manyfit as mf
from benchmarks.data import with_ones


def digits(actual, certified):
    error = np.abs(np.asarray(actual) - certified) / np.where(
        np.equal(certified, 0), 1, np.abs(certified)
    )
    return f"{max(0, -np.log10(max(error.max(), 1e-15))):.1f}"


def row(path):
    case = json.loads(path.read_text())
    X, y, intercept, certified = (
        np.array(case["x"]),
        np.array(case["y"]),
        case["intercept"],
        case["certified"],
    )
    X = X ** np.arange(1, case["degree"] + 1) if case["degree"] else X
    A = with_ones(X) if intercept else X
    params = [certified["intercept"]] * intercept + certified["coef"]
    stderr = [certified["intercept_stderr"]] * intercept + certified["stderr"]
    ours = [
        mf.ols(X, y, intercept=intercept),
        jax.jit(lambda X, y: mf.ols(X, y, intercept=intercept))(X, y),
    ]
    theirs, model = sm.OLS(y, A).fit(), LinearRegression(fit_intercept=intercept).fit(X, y)
    both = [*((fit.params, fit.stderr) for fit in ours), (theirs.params, theirs.bse)]
    alone = [
        np.linalg.lstsq(A, y)[0],
        jax.numpy.linalg.lstsq(A, y)[0],
        [*[model.intercept_] * intercept, *model.coef_],
    ]
    cells = [f"{digits(b, params)} ({digits(s, stderr)})" for b, s in both] + [
        digits(b, params) for b in alone
    ]
    return f"| {path.stem} | {case['float64_limit']:.1f} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    jax.config.update("jax_enable_x64", True)
    print(
        "| Set | Limit | manyfit, NumPy | manyfit, JAX | statsmodels | NumPy | JAX | scikit-learn |"
    )
    print("|---" + "|--:" * 7 + "|")
    print(*map(row, sorted(parser.parse_args().folder.glob("*.json"))), sep="\n")
