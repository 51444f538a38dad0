"""From a formula and a table to a design, and from new tables to new rows.

formulaic parses the formula and turns its factors into columns. `terms.py` evaluates the factors.
"""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from manyfit._data import Operand
from manyfit._extras import require
from manyfit._formula import syntax
from manyfit._formula.columns import (
    as_floats,
    as_operand,
    check_meaning,
    from_table,
    gaps_of,
    infinities_of,
    is_numeric,
    pd,
    tidy,
)
from manyfit._formula.grammar import Parsed
from manyfit._formula.keys import group_codes, key_table
from manyfit._formula.terms import Terms, as_categories
from manyfit._formula.timeline import Timeline
from manyfit._inputs.arrays import Argument, Axis
from manyfit._inputs.tables import Table, is_number, numbers, side_by_side, typed
from manyfit._tree import Array, tree_map

formulaic = require("formulaic", "tables")
_ENCODERS = ("C", "hashed")


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder:
    """Applies a fit's transforms and levels to a new table."""

    #: The predictors' factors, by their text.
    factors: dict[str, ast.expr]
    #: The columns that tell units apart, and the one that orders their rows.
    keys: Sequence[Any]
    time: Any
    state: dict[str, Any]
    levels: dict[str, Any]
    #: formulaic's ModelSpec, or None if each factor is one column of the design.
    spec: Any

    def _table(self, new: Any, used: list[Any]) -> Table:
        if isinstance(new, dict):
            new = pd.DataFrame({k: v if np.ndim(v) else [v] for k, v in new.items()})
        table = Table(new, "X of a fit from a formula", lazy=True)
        table.collect([*used, *self.keys, self.time])
        return table

    def groups(self, new: Any, names: list[Any], keys: Any) -> Array:
        """For each new row, the row of `keys` that its columns of those names match, or -1."""
        if len(names) != len(keys.columns):
            raise ValueError(
                f"groups must name a column for each of the keys {keys.columns}, not {names}"
            )
        table = self._table(new, names)
        codes, count = group_codes(table, names)
        ours, theirs = (
            pd.MultiIndex.from_arrays(
                [from_table(frame.get_column(name)) for name in frame.columns]
            )
            for frame in (keys, key_table(table, names, codes, count))
        )
        return np.append(ours.get_indexer(theirs), -1)[codes]

    def __call__(self, new: Any) -> Argument:
        table = self._table(
            new, [n for node in self.factors.values() for n in syntax.columns_of(node)]
        )
        terms = Terms(Timeline(table, self.keys, self.time), self.state, training=False)
        if self.spec is None:
            X = _plain(table, terms, self.factors, {})
        else:
            values = {text: _evaluate(terms, text, node) for text, node in self.factors.items()}
            for text, column in values.items():
                if text in self.levels:
                    name = ", ".join(syntax.columns_of(self.factors[text]))
                    values[text] = as_categories(name, column, self.levels[text])
                elif not _is_encoded(self.factors[text]):
                    _require_numbers(text, column)
            X = _matrix(terms, self.spec, self.factors, values, len(table))[0]
        return Argument("X", X, axes=(table.rows, Axis()))


class Design(NamedTuple):
    X: Argument
    y: Argument
    intercept: bool
    encoder: Encoder


def _is_encoded(node: ast.expr) -> bool:
    return syntax.callee(node)[0] in _ENCODERS


def _evaluate(terms: Terms, text: str, node: Any) -> Any:
    """A factor's values. Those of `C(...)` are its argument's."""
    if (name := syntax.column_of(node)) is not None:
        return terms.column(name)
    try:
        # A transform may give NaN, as log does. That row is then a gap.
        with np.errstate(all="ignore"):
            return terms.value(node.args[0] if _is_encoded(node) else node)
    except MemoryError:
        raise
    except Exception as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"the term {text} cannot be evaluated: {error}") from error


def _require_numbers(text: str, column: Any) -> None:
    check_meaning(text, column)
    if not is_numeric(column):
        raise TypeError(f"{text!r} holds text or categories, but must hold numbers here")


def _plain(table: Table, terms: Terms, factors: dict[str, Any], values: dict[str, Any]) -> Operand:
    """Factors side by side. Those that are columns of the table keep their type."""
    operands = []
    for text, node in factors.items():
        if (name := syntax.column_of(node)) is not None:
            operands.append(numbers(table[name]))
            continue
        column = values[text] if text in values else _evaluate(terms, text, node)
        _require_numbers(text, column)
        if column.ndim == 2 and column.shape[1] != 1:
            raise ValueError(f"{text} has {column.shape[1]} columns, but must have one")
        operands.append(as_operand(column if column.ndim == 1 else column.iloc[:, 0]))
    return side_by_side(operands, len(table))


def _lookups(terms: Any) -> Any:
    """A spec of the same terms, whose factors formulaic looks up and does not evaluate."""
    types = formulaic.parser.types

    def looked_up(factor: Any) -> Any:
        literal = factor.eval_method.value == "literal"
        return factor if literal else types.Factor(factor.expr, eval_method="lookup")

    terms = [types.Term(map(looked_up, term.factors)) for term in terms]
    formula = formulaic.SimpleFormula(terms, _ordering="none")
    return formulaic.ModelSpec(formula=formula, na_action="ignore", output="numpy")


def _row_states(values: dict[str, Any], n: int) -> tuple[Array, Array]:
    """Whether all factors are present on each row, and whether all are finite too."""
    present, finite = np.ones(n, bool), np.ones(n, bool)
    for column in values.values():
        present &= ~gaps_of(column)
        finite &= ~infinities_of(column)
    return present, present & finite


def _matrix(
    terms: Terms, spec: Any, factors: dict[str, Any], values: dict[str, Any], n: int
) -> tuple[Operand, Any]:
    """The design without its intercept, with NaN on rows that have no finite one, and its spec."""
    rows, context = _row_states(values, n)[1], {}
    for text, column in values.items():
        part = column[rows].reset_index(drop=True)
        if _is_encoded(factors[text]):
            function = syntax.NAMESPACE[syntax.callee(factors[text])[0]]
            part = terms.labelled(factors[text].args[0], tidy(part))
            context[text] = terms.call(factors[text], function, part)
        elif column.ndim == 2:
            metadata = column.attrs.get("metadata")
            options = {} if metadata is None else {"metadata": metadata}
            context[text] = formulaic.FactorValues(dict(part.items()), **options)
        else:
            context[text] = as_floats(part)
    count = np.count_nonzero(rows)
    try:
        matrix = spec.get_model_matrix(pd.DataFrame(index=range(count)), context=context)
    except formulaic.errors.FormulaicError as error:
        raise ValueError(f"the formula cannot be evaluated: {error}") from error
    names = matrix.model_spec.column_names
    first = int(any(str(term) == "1" for term in spec.formula))
    whole = np.full((len(names) - first, n), np.nan).T
    whole[rows] = np.asarray(matrix, float).reshape(count, len(names))[:, first:]
    low = None
    for i, name in enumerate(names[first:]):
        wide = name in values and values[name].ndim == 1 and values[name].dtype.kind == "i"
        if wide and (rest := as_operand(values[name]).low) is not None:
            low = np.zeros_like(whole) if low is None else low
            low[:, i] = rest
    return Operand(whole, low), matrix.model_spec


def _levels(terms: Terms, node: ast.expr, column: Any, rows: Array, declared: bool) -> Any:
    """A categorical factor's type: the levels that it is given, or else those on `rows`."""
    if _is_encoded(node):
        given = terms.call(node, lambda *_, levels=None, **__: levels, None)
        if given is not None:
            dtype = pd.CategoricalDtype(list(given))
            as_categories(", ".join(syntax.columns_of(node)), column[rows], dtype)
            return dtype
    used = tidy(column[rows]).astype("category")
    return pd.CategoricalDtype(
        (used if declared else used.cat.remove_unused_categories()).cat.categories
    )


def build(parsed: Parsed, timeline: Timeline, usable: Any, declared: bool) -> Design:
    """`usable()` gives the rows that their weights, clusters and keys do not remove."""
    table, state = timeline.table, dict[str, Any]()
    terms, n, right, left = (
        Terms(timeline, state, training=True),
        len(table),
        parsed.right,
        parsed.left,
    )
    slopes = [term for term in parsed.terms if str(term) != "1"]
    factors, values, levels, model = right | left, dict[str, Any](), {}, None
    for used in factors.values():
        table.require(syntax.columns_of(used))

    # 1. Terms see all rows. Numeric columns that are terms need no evaluating yet.
    stateful = [t for t, node in factors.items() if syntax.has_state(node)]
    for text, node in factors.items():
        name = syntax.column_of(node)
        if name is None or not is_number(typed(table[name])):
            # A transform has the gaps of its argument.
            outermost = syntax.callee(node)[0] in syntax.STATEFUL
            values[text] = _evaluate(terms, text, syntax.callee(node)[1][0] if outermost else node)
            if not _is_encoded(node):
                check_meaning(text, values[text])

    def states() -> tuple[Array, Array]:
        """Each response has its own gaps, so a row counts if any response does."""
        own = zip(*(_row_states({text: values[text]}, n) for text in left), strict=True)
        common = _row_states({text: values[text] for text in right}, n)
        return tuple(rows & np.any(each, 0) for rows, each in zip(common, own, strict=True))

    def is_plain(text: str) -> bool:
        single = text not in values or (values[text].ndim == 1 and is_numeric(values[text]))
        return single and not _is_encoded(factors[text])

    plain = all(len(term.factors) == 1 for term in slopes) and all(map(is_plain, right))
    if stateful or not plain:
        # 2. Rows with a gap are removed. 3. State and levels come from the finite ones that remain.
        values |= {t: _evaluate(terms, t, node) for t, node in factors.items() if t not in values}
        terms.remaining = usable() & states()[1]
        values |= {text: _evaluate(terms, text, factors[text]) for text in stateful}
        plain = plain and all(map(is_plain, right))
    if plain:
        X, names = _plain(table, terms, right, values), list(right)
    else:
        (present, finite), predictors = states(), {t: values[t] for t in right}
        for text, node in right.items():
            kind = syntax.callee(node)[0]
            if kind == "C" or (kind != "hashed" and not is_numeric(values[text])):
                levels[text] = _levels(
                    terms, node, values[text], finite & terms.remaining, declared
                )
                codes = levels[text].categories.get_indexer(values[text])
                predictors[text] = pd.Series(pd.Categorical.from_codes(codes, dtype=levels[text]))
        X, model = _matrix(terms, _lookups(parsed.terms), right, predictors, n)
        if parsed.responses:
            present, finite = _row_states({text: values[text] for text in right}, n)
        X.values[present & ~finite] = np.inf
        spoilt = present & ~finite & (not X.values.size)
        names = list(model.column_names[len(parsed.terms) - len(slopes) :])
    if any(map(_is_encoded, left.values())):
        raise TypeError("a response must hold numbers, not categories")
    y = tree_map(
        lambda part: part.T if parsed.responses else part[:, 0], _plain(table, terms, left, values)
    )
    if not plain and spoilt.any():
        # X has no column to hold the infinity.
        y = y._replace(values=np.where(spoilt, np.inf, y.values))
    return Design(
        Argument("X", X, tuple(names), table.library),
        Argument("y", y, tuple(left)),
        len(slopes) < len(parsed.terms),
        Encoder(right, timeline.keys, timeline.time, state, levels, model),
    )
