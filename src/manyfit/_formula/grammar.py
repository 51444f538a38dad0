"""A formula's parts: responses ~ design | absorbed effects."""

import ast
import re
from typing import Any, NamedTuple

from manyfit._extras import require
from manyfit._formula import syntax

formulaic = require("formulaic", "tables")


class Parsed(NamedTuple):
    #: formulaic's terms of the design.
    terms: Any
    #: The factors of the design and of the responses, by their text.
    right: dict[str, ast.expr]
    left: dict[str, ast.expr]
    #: Their names, if the responses have an axis of their own.
    responses: list[str]
    #: For each absorbed effect, the columns whose combinations are its levels.
    effects: list[list[str]]

    @property
    def columns(self) -> list[str]:
        nodes = (*self.right.values(), *self.left.values())
        return [name for names in (*map(syntax.columns_of, nodes), *self.effects) for name in names]


def _factors(terms: Any, columns: list[Any]) -> dict[str, ast.expr]:
    found = {}
    for factor in (factor for term in terms for factor in term.factors):
        if factor.eval_method.value == "lookup":
            found[factor.expr] = syntax.column_node(factor.expr)
        elif factor.eval_method.value == "python":
            found[factor.expr] = syntax.parse(factor.expr, columns)
    return found


def _effects(terms: Any, columns: list[Any]) -> list[list[str]]:
    effects = []
    for term in (term for term in terms if str(term) != "1"):
        nodes = _factors([term], columns).values()
        bare = (
            syntax.callee(node)[1][0] if syntax.callee(node)[0] == "C" else node for node in nodes
        )
        effects.append([syntax.column_of(node) or "" for node in bare])
    if not effects or not all(map(all, effects)):
        raise ValueError("after | come columns whose effects are absorbed, as in firm + year:state")
    return effects


def _structure(spec: str, columns: list[Any]) -> Any:
    try:
        tokens = formulaic.parser.DefaultFormulaParser().get_tokens(spec)
        operators = [token for token in tokens if token.kind.value == "operator"]
        tildes = [token for token in operators if "~" in token.token]
        if len(tildes) > 1 or sum("|" in token.token for token in operators) > 1:
            raise ValueError(
                f"{spec!r} asks for instrumental variables, which manyfit does not fit"
            )
        parsed = formulaic.Formula.from_spec(
            spec, context={"__formulaic_variables_available__": columns}
        )
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        reason = re.sub(r"\x1b\[[\d;]*m", "", str(error))
        raise ValueError(
            f"{spec!r} is not a formula. Names with spaces go in `backticks`, and chained "
            f"calls in I().\n{reason}"
        ) from None
    if tildes and any(token.token != "+" for token in operators[: operators.index(tildes[0])]):
        raise ValueError(
            f"operators on the left of ~ do no arithmetic, and + lists responses: write "
            f"I({spec[: tildes[0].source_start].strip()})"
        )
    return parsed


def parse(spec: str, columns: list[Any], responses: list[Any]) -> Parsed:
    if not isinstance(spec, str):
        raise TypeError(f"spec must be a formula such as 'y ~ x', not {type(spec).__name__}")
    if not all(isinstance(name, str) for name in responses) or len(set(responses)) < len(responses):
        raise ValueError("responses must be the names of different columns")
    parsed = _structure(
        spec, [name for name in columns if name not in set(responses)] if "." in spec else columns
    )
    left = _factors(getattr(parsed, "lhs", ()), columns)
    if bool(left) == bool(responses):
        raise ValueError(
            f"{spec!r} must have one response or more on the left of ~, or else be given responses="
        )
    right = (
        parsed
        if isinstance(parsed, formulaic.SimpleFormula)
        else getattr(parsed, "rhs" if left else "root")
    )
    terms, *effects = right if isinstance(right, tuple) else (right,)
    left = left or {name: syntax.column_node(name) for name in responses}
    several = list(left) if responses or len(left) > 1 else []
    return Parsed(
        terms,
        _factors(terms, columns),
        left,
        several,
        _effects(effects[0], columns) if effects else [],
    )
