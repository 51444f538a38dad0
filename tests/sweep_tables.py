"""Generated tables and formulas, against formulaic and statsmodels on each group's own rows.

`python tests/sweep_tables.py 5000 [seed]` checks that many.
"""

import decimal
import re
import sys
import warnings

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute
import statsmodels.api as sm

import manyfit as mf

# The types that each kind of column is stored in.
PANDAS = {
    "float": [float, "Float64", "float64[pyarrow]", object, "decimal", pd.SparseDtype(float)],
    "int": ["Int8", "UInt16", "Int64", "int8[pyarrow]", object, float],
    "bool": ["boolean", "bool[pyarrow]", object],
    "text": [object, "string[python]", "string[pyarrow]", "category", "dictionary", "view"],
}
POLARS = {
    "float": [pl.Float64, pl.Decimal(20, 6)],
    "int": [pl.Int8, pl.UInt8, pl.Int64, pl.UInt64, pl.Int128],
    "bool": [pl.Boolean],
    "text": [pl.String, pl.Categorical, pl.Enum(list("abcd"))],
}
ARROW = {
    "float": [pa.float64(), pa.decimal128(20, 6), "runs"],
    "int": [pa.int8(), pa.uint32(), pa.int64(), "runs"],
    "bool": [pa.bool_()],
    "text": [pa.string(), pa.large_string(), pa.string_view(), "dictionary"],
}
KINDS = {"y": "float", "x": "float", "w": "float", "n": "int", "b": "bool", "g": "text"}
KINDS |= {"key": "text", "t": "int"}
# Terms, and what they are for formulaic once rows with gaps in their columns are gone.
OWN_ROW = ["x", "n", "b", "g", "C(b)", "C(n > 60)", "I(n**2)", "I(n * n * x)", "np.log(x)", "x:g"]
OWN_ROW += ["poly(n, 2)", "center(x)", "scale(n)", "bs(x, df=4)", "b:n", "C(g, contr.sum)"]
OWN_ROW += ["I(g == 'a')", "np.where(x > 3, x, 0)", "np.sqrt(x - 2)", "np.exp(b)"]
OTHER_ROWS = {"lag(x)": "x.shift()", "n.diff()": "n.diff()", "x.cumsum()": "x.cumsum()"}
OTHER_ROWS |= {"lag(y, 2)": "y.shift(2)", "I(n / n.mean())": "n / n.mean()"}


def generate(rng):
    """Floats, objects and NaN, with each key's rows in order."""
    size = int(rng.integers(100, 160))
    columns = {name: rng.integers(64, 400, size) / 64 for name in "yxw"}
    columns |= {"n": rng.integers(1, 127, size) * 1.0, "b": rng.integers(0, 2, size) * 1.0}
    table = pd.DataFrame(columns | {name: rng.choice(list("abc"), size) for name in ("g", "key")})
    table["t"] = table.groupby("key").cumcount()
    for name in ("y", "x", "w", "n", "b", "g"):
        table[name] = table[name].mask(rng.random(size) < rng.choice([0, 0.04]))
    return table


def _column(library, kind, values, form):
    convert = {"float": float, "int": int, "bool": bool, "text": str}[kind]
    if "decimal" in str(form).lower():
        convert = decimal.Decimal
    values = [None if pd.isna(value) else convert(value) for value in values]
    if library is pl:
        return pl.Series(values, dtype=form)
    if not isinstance(form, str) or form not in ("runs", "dictionary", "view"):
        if library is pa:
            return pa.chunked_array([values[:7], values[7:]], form)
        return pd.Series(values, dtype=object if form == "decimal" else form)
    array = pa.array(values, pa.string_view() if form == "view" else None)
    encode = {"runs": pa.compute.run_end_encode, "dictionary": pa.compute.dictionary_encode}
    array = encode[form](array) if form in encode else array
    return array if library is pa else pd.Series(pd.arrays.ArrowExtensionArray(array))


def stored(rng, table):
    library, forms = [(pd, PANDAS), (pl, POLARS), (pa, ARROW)][rng.integers(3)]
    chosen = {name: forms[kind][rng.integers(len(forms[kind]))] for name, kind in KINDS.items()}
    columns = {name: _column(library, KINDS[name], table[name], chosen[name]) for name in KINDS}
    return (pa.table if library is pa else library.DataFrame)(columns), chosen


def expected(table, terms, by, weighted):
    """For each group: its rows, the fitted values, the rank and the RSE."""
    plain, used = [], {"y", "w"} if weighted else {"y"}
    for term in terms:
        if term in OTHER_ROWS:
            name = f"made{len(plain)}"
            parts = [eval(OTHER_ROWS[term], dict(rows.items())) for _, rows in table.groupby("key")]
            table, term = table.assign(**{name: pd.concat(parts)}), name
        plain.append(term)
        used |= {name for name in table if name in re.findall(r"(?<![.'\w])\w+", term)}
    rows = table.dropna(subset=list(used))
    rows = rows[rows.x >= 2] if "np.sqrt(x - 2)" in terms else rows
    design = np.asarray(formulaic.model_matrix(" + ".join(plain), rows, context={}), float)
    design = design / np.abs(design).max(0)
    for key in "abc" if by else [None]:
        own = (rows.key == key).to_numpy() | (key is None)
        fit = sm.WLS(rows.y[own], design[own], rows.w[own] if weighted else 1.0).fit()
        yield rows.index[own], fit.fittedvalues, fit.df_model + 1, np.sqrt(fit.scale)


def check(rng):
    table, by, weighted = generate(rng), rng.random() < 0.5, rng.random() < 0.5
    terms = rng.choice([*OWN_ROW, *OTHER_ROWS], rng.integers(1, 4), replace=False).tolist()
    mixed = table.iloc[rng.permutation(len(table))]
    data, forms = stored(rng, mixed)
    options = {"by" if by else "panel": "key", "order": "t", "weights": "w" if weighted else None}
    try:
        fits = mf.formula("y ~ " + " + ".join(terms), data, **options)
        with warnings.catch_warnings(action="ignore"):
            peers = list(expected(table, terms, by, weighted))
        for fit, (rows, fitted, rank, rse) in zip(fits if by else [fits], peers, strict=True):
            assert (fit.nobs, fit.rank) == (len(rows), rank)
            np.testing.assert_allclose(fit.rse, rse, 1e-7)
            # A summary of a group is not kept, and a spline refuses rows beyond its own.
            if not {"I(n / n.mean())", "bs(x, df=4)"} & set(terms):
                found = pd.Series(fit.predict(data), mixed.index)[rows]
                np.testing.assert_allclose(found, fitted, 1e-7)
    except Exception as error:
        error.add_note(f"{terms}, {options}, {type(data)}, {forms}")
        raise


def sweep(total, seed=0):
    for turn in range(total):
        check(np.random.default_rng([seed, turn]))
    return total


if __name__ == "__main__":
    print(f"{sweep(*map(int, sys.argv[1:])):,} formulas agreed.")
