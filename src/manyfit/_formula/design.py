"""From a formula and a table to a design, and from new tables to new rows."""

import builtins
import dataclasses
import re
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from manyfit._data import Operand
from manyfit._extras import require
from manyfit._inputs.arrays import Argument, table_library
from manyfit._inputs.tables import as_frame, column, is_number, numbers, side_by_side


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder:
    """Applies a fit's transforms and levels to a new table."""

    #: The columns that the predictors are, if they are plain numbers.
    plain: tuple[str, ...] | None
    #: Otherwise formulaic's ModelSpec, with the columns that it needs and takes as categories.
    spec: Any = None
    needed: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    levels: dict[str, frozenset[Any]] = dataclasses.field(default_factory=dict)

    def __call__(self, table: Any) -> Argument:
        if isinstance(table, dict):
            table = require("pandas", "tables").DataFrame(
                {k: np.atleast_1d(v) for k, v in table.items()}
            )
        frame = as_frame(table, "X of a fit from a formula")
        if self.plain is not None:
            return Argument("X", _plain_columns(frame, self.plain))
        complete, rows = _complete_rows(frame, self.needed, self.categories)
        for name, known in self.levels.items():
            if unseen := set(complete[name].unique()) - known:
                raise ValueError(
                    f"column {name!r} has levels that the fit has not seen: "
                    f"{sorted(map(str, unseen))}"
                )
        for name in set(self.needed) - set(self.categories):
            numbers(column(frame, name))
        return Argument("X", _spread(_materialise(self.spec, complete), rows))


class Design(NamedTuple):
    X: Argument
    y: Argument
    intercept: bool
    encoder: Encoder


def _plain_columns(frame: Any, names: Iterable[str]) -> Operand:
    return side_by_side([numbers(column(frame, name)) for name in names], len(frame))


def _looks_numeric(series: Any) -> bool:
    """Whether text is mostly numbers, as after reading a file with a stray marker in it."""
    sample = require("pandas", "tables").Series(
        series.drop_nulls().head(1000).to_list(), dtype=object
    )
    digits = sample.astype(str).str.fullmatch(r"\s*[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?\s*")
    return bool(len(sample)) and digits.mean() > 0.5


def _complete_rows(frame: Any, names: Iterable[str], categories: Iterable[str]) -> tuple[Any, Any]:
    """The rows without gaps in these columns as a pandas table for formulaic, and their mask."""
    import narwhals as nw

    pd, columns, rows = require("pandas", "tables"), {}, np.ones(len(frame), bool)
    for name in names:
        series = column(frame, name)
        if is_number(series):
            values, _, missing = numbers(series)
            rows &= values == values if missing is None else (values == values) & ~missing
            # Powers of integers would wrap around.
            columns[name] = values if name in categories else values.astype(float)
            continue
        rows &= ~series.is_null().to_numpy()
        native = series.to_native()
        if isinstance(native, pd.Series):
            columns[name] = (
                native.array
                if series.dtype == nw.Categorical or series.dtype == nw.Enum
                else native.to_numpy(object)
            )
        else:
            levels = series.dtype.categories if series.dtype == nw.Enum else None
            columns[name] = pd.Categorical(series.to_list(), levels)
    complete = pd.DataFrame(columns, index=range(len(frame)))[rows]
    for name in complete.select_dtypes("category"):
        complete[name] = complete[name].cat.remove_unused_categories()
    return complete, rows


def _materialise(spec: Any, complete: Any) -> Any:
    formulaic = require("formulaic", "tables")
    # A transform may give NaN, as log does. That row is then a gap.
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("error", formulaic.errors.DataMismatchWarning)
        try:
            return spec.get_model_matrix(complete, na_action="ignore", output="numpy")
        except formulaic.errors.DataMismatchWarning as error:
            raise ValueError(
                f"a term on {list(complete)} has levels that the fit has not seen: {error}"
            ) from None
        except formulaic.errors.FormulaicError as error:
            raise ValueError(f"the formula cannot be evaluated: {error}") from error


def _spread(matrix: Any, rows: Any) -> Operand:
    """A model matrix without its intercept, with NaN on the rows that were left out."""
    names = matrix.model_spec.column_names
    has_intercept = any(str(term) == "1" for term in matrix.model_spec.formula)
    values = np.asarray(matrix, float).reshape(np.count_nonzero(rows), len(names))[
        :, int(has_intercept) :
    ]
    if rows.all():
        return Operand(values)
    whole = np.full((len(rows), values.shape[1]), np.nan)
    whole[rows] = values
    return Operand(whole)


def _lookup(term: Any) -> str | None:
    """The column that a term is, if it is just that."""
    (factor, *more) = term.factors
    return None if more or factor.eval_method.value != "lookup" else factor.expr


def _parse(spec: str, frame: Any) -> Any:
    formulaic = require("formulaic", "tables")
    if not isinstance(spec, str):
        raise TypeError(f"spec must be a formula such as 'y ~ x', not {type(spec).__name__}")
    try:
        parsed = formulaic.Formula.from_spec(
            spec, context={"__formulaic_variables_available__": frame.columns}
        )
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"{spec!r} is not a formula. Names with spaces go in `backticks`.\n{error}"
        ) from error
    sides = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if any(side is None or isinstance(side, tuple) for side in sides) or len(sides[0]) != 1:  # type: ignore[arg-type]
        raise ValueError(
            f"{spec!r} must have one response on the left of ~ and one design on its right"
        )
    return parsed


def _variables(terms: Any, frame: Any) -> tuple[list[str], list[str]]:
    """The columns that terms need, and those of them that are inside C()."""
    from formulaic.utils.code import sanitize_variable_names
    from formulaic.utils.variables import get_expression_variables

    needed: dict[str, None] = {}
    categories: dict[str, None] = {}
    known = {"np", *require("formulaic.transforms", "tables").TRANSFORMS, *dir(builtins)}
    for factor in (factor for term in terms for factor in term.factors):
        if factor.eval_method.value == "lookup":
            needed[factor.expr] = None
        elif factor.eval_method.value == "python":
            needed |= dict.fromkeys(re.findall(r"\bQ\(['\"](.*?)['\"]\)", factor.expr))
            aliases: dict[str, str] = {}
            code = sanitize_variable_names(factor.expr, {}, aliases)
            for variable in get_expression_variables(code, {}, aliases):
                name = (
                    str(variable) if variable in frame.columns else str(variable).partition(".")[0]
                )
                is_function = (
                    "callable" in {role.value for role in variable.roles} and name == variable
                )
                if not is_function and (name in frame.columns or name not in known):
                    needed[name] = None
                    if factor.expr.startswith("C("):
                        categories[name] = None
    return list(needed), list(categories)


def build(spec: str, data: Any) -> Design:
    import narwhals as nw

    frame, library = as_frame(data, "data"), table_library(data)
    parsed = _parse(spec, frame)
    intercept = any(str(term) == "1" for term in parsed.rhs)
    terms = [term for term in parsed.rhs if str(term) != "1"]
    needed, categories = _variables([*terms, *parsed.lhs], frame)
    for name in needed:
        series = column(frame, name)
        if name in categories or is_number(series):
            continue
        if series.dtype.is_temporal() or name == _lookup(parsed.lhs[0]):
            numbers(series)
        if series.dtype not in (nw.Categorical, nw.Enum) and _looks_numeric(series):
            raise TypeError(
                f"column {name!r} holds numbers as text: cast it to a numeric type, or write "
                f"C({name}) if they are categories"
            )
        categories.append(name)

    lookups = [_lookup(term) for term in (*terms, *parsed.lhs)]
    if all(name is not None and name not in categories for name in lookups):
        # Plain columns need none of formulaic's copies.
        *names, response = map(str, lookups)
        X, y = _plain_columns(frame, names), numbers(column(frame, response))
        encoder = Encoder(tuple(names))
    else:
        complete, rows = _complete_rows(frame, needed, categories)
        left, right = (_materialise(side, complete) for side in (parsed.lhs, parsed.rhs))
        X, y = _spread(right, rows), _spread(left, rows)
        if y.values.shape[1] != 1:
            raise ValueError(
                f"the response of {spec!r} has {y.values.shape[1]} columns, but must have one"
            )
        y, names = Operand(y.values[:, 0]), list(right.model_spec.column_names[int(intercept) :])
        used = _variables(terms, frame)[0]
        direct = {str(factor.expr) for term in terms for factor in term.factors}
        levels = {n: frozenset(complete[n].unique()) for n in categories if {n, f"C({n})"} & direct}
        encoder = Encoder(None, right.model_spec, tuple(used), tuple(categories), levels)
    return Design(Argument("X", X, tuple(names), library), Argument("y", y), intercept, encoder)
