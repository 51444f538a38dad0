"""A term's Python code, and which of its parts read only their own row."""

import ast
import builtins
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from manyfit._extras import require

NAMESPACE = vars(builtins) | require("formulaic.transforms", "tables").TRANSFORMS
# Columns are renamed with this in front, so that none hides a function.
MARK = "`"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Functions, and methods with a dot in front, that treat each row on its own.
ARITHMETIC = _names(
    "abs pow round exp10 np.round np.around np.clip np.sinc .abs .round .clip .add .sub .mul .div"
    " .truediv .floordiv .mod .pow"
)
CONDITIONAL = _names("np.where .where .mask")
READ_GAPS = _names(
    "np.isnan np.isfinite np.nan_to_num np.fmax np.fmin .fillna .isna .isnull .notna .notnull"
    " .combine_first"
)
OTHER_ROWWISE = _names("I np.select .between .eq .ne .lt .le .gt .ge .astype .to_numpy .values")
# These do so only in their first argument.
LOOKUPS = _names("C np.digitize np.interp np.isin .map .apply .replace .isin")
SPLINES = _names("bs cc cr cs")
STATEFUL = SPLINES | _names("center scale standardize poly")
# Methods that pandas runs on all units at once.
RUNNING = _names(".cumsum .cumprod .cummin .cummax .ffill .bfill .rank .pct_change")
SUMMARIES = _names(".mean .median .std .var .sum .prod .min .max")


class _Columns(ast.NodeTransformer):
    def __init__(self, columns: Collection[Any], bound: frozenset[str] = frozenset()) -> None:
        self._columns, self._bound = columns, bound

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_column = node.id in self._columns or node.id not in NAMESPACE
        return (
            ast.Name(MARK + node.id, node.ctx) if is_column and node.id not in self._bound else node
        )

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        module = isinstance(node.value, ast.Name) and node.value.id in ("np", "contr")
        return node if module else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function, name = node.func, getattr(node.func, "id", None)
        if name == "Q" and len(node.args) == 1 and isinstance(node.args[0], ast.Constant):
            return ast.Name(f"{MARK}{node.args[0].value!s}", ast.Load())
        self.generic_visit(node)
        node.func = node.func if name is None else function
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        bound = self._bound | {argument.arg for argument in node.args.args}
        return _Columns(self._columns, bound).generic_visit(node)

    def _visit_comprehension(self, node: Any) -> ast.AST:
        targets = (part for loop in node.generators for part in ast.walk(loop.target))
        bound = self._bound | {part.id for part in targets if isinstance(part, ast.Name)}
        node.generators[0].iter = self.visit(node.generators[0].iter)
        marked = {MARK + name for name in columns_of(node)}
        return _Columns(self._columns, bound | marked).generic_visit(node)

    visit_ListComp = visit_GeneratorExp = visit_DictComp = visit_SetComp = _visit_comprehension


def parse(code: str, columns: Collection[Any]) -> ast.expr:
    strings = r"""("(?:\\.|[^"])*"|'(?:\\.|[^'])*')"""
    code = re.sub(strings + "|`([^`]*)`", lambda found: found[1] or f"Q({found[2]!r})", code)
    return _Columns(columns).visit(ast.parse(code.strip(), mode="eval").body)


def column_node(name: str) -> ast.expr:
    return ast.Name(MARK + name, ast.Load())


def column_of(node: ast.AST) -> str | None:
    """The column that a node is, if it is just that."""
    return node.id[1:] if isinstance(node, ast.Name) and node.id.startswith(MARK) else None


def columns_of(node: ast.AST) -> list[str]:
    return list(dict.fromkeys(name for part in ast.walk(node) if (name := column_of(part))))


def run(node: ast.expr, values: dict[str, Any]) -> Any:
    """A formula is Python code, and this runs it."""
    code = compile(ast.fix_missing_locations(ast.Expression(node)), "<formula>", "eval")
    return eval(code, NAMESPACE | values)


def callee(node: ast.AST) -> tuple[str, list[ast.expr]]:
    """What a node calls, as named above, and its positional arguments. Otherwise no name."""
    function = node.func if isinstance(node, ast.Call) else node
    arguments = node.args if isinstance(node, ast.Call) else []
    if isinstance(node, ast.Call) and not columns_of(function):
        return ast.unparse(function), arguments
    if isinstance(function, ast.Attribute | ast.Subscript):
        owner = function.value
        if isinstance(owner, ast.Attribute) and owner.attr in ("str", "dt", "cat"):
            # These accessors look at one value at a time, as `map` does.
            return ".map" if _is_series(owner.value) else "", [owner.value, *arguments]
        if isinstance(function, ast.Attribute) and _is_series(owner):
            return f".{function.attr}", [owner, *arguments]
    return "", []


def _is_series(node: ast.AST) -> bool:
    """As opposed to something that only leads to one, such as `x.rolling(3)`."""
    name = callee(node)[0]
    methods = (*RUNNING, ".shift", ".diff")
    return bool(column_of(node)) or is_rowwise(node) or name in methods or name[:1].isalpha()


def keywords(node: ast.AST) -> list[ast.keyword]:
    return node.keywords if isinstance(node, ast.Call) else []


def _ufunc(name: str) -> np.ufunc | None:
    found = getattr(np, name[3:], None) if name.startswith("np.") else NAMESPACE.get(name)
    return found if isinstance(found, np.ufunc) and found.signature is None else None


def is_arithmetic(node: ast.AST) -> bool:
    """Whether booleans count as numbers in it, and integers could wrap around."""
    if isinstance(node, ast.BinOp | ast.UnaryOp):
        return not isinstance(node.op, ast.BitAnd | ast.BitOr | ast.BitXor | ast.Invert | ast.Not)
    name = callee(node)[0]
    ufunc = _ufunc(name)
    return name in ARITHMETIC or (ufunc is not None and any("d" in kinds for kinds in ufunc.types))


def is_rowwise(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare):
        return not isinstance(getattr(node, "op", None), ast.MatMult)
    name, arguments = callee(node)
    if name in LOOKUPS:
        return not any(map(columns_of, [*arguments[1:], *keywords(node)]))
    return name in ARITHMETIC | CONDITIONAL | READ_GAPS | OTHER_ROWWISE or _ufunc(name) is not None


def operands(node: ast.AST) -> list[ast.expr]:
    """The parts of a rowwise node that depend on columns."""
    parts: list[Any] = [*callee(node)[1], *(keyword.value for keyword in keywords(node))]
    parts = parts or list(ast.iter_child_nodes(node))
    items = (item for part in parts for item in getattr(part, "elts", [part]))
    return [item for item in items if columns_of(item)]


def replaced(node: ast.expr, parts: list[ast.expr]) -> ast.expr:
    """A copy of `node` in which part i is the variable `_i`."""

    def copy(value: Any) -> Any:
        if isinstance(value, list):
            return [copy(item) for item in value]
        if value in parts:
            return ast.Name(f"_{parts.index(value)}", ast.Load())
        if not isinstance(value, ast.AST):
            return value
        return type(value)(**{name: copy(field) for name, field in ast.iter_fields(value)})

    return copy(node)


def has_state(node: ast.AST) -> bool:
    return any(callee(part)[0] in STATEFUL for part in ast.walk(node))
