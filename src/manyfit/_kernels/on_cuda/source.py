"""Unrolling array code, and writing it out as the lines of a kernel."""

import copy
import dataclasses
import functools
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from manyfit._backends import UNROLLED, Backend, scalars
from manyfit._backends.scalars import NotScalar, Scalar, Value
from manyfit._backends.unrolled import OPERATORS, UFUNCS, Unrolled
from manyfit._tree import Array, DType, Shape, leaves, tree_map

# The most values that a thread loads: two matrices for 20 parameters, and some vectors.
MOST_INPUTS = 1000
Term = tuple[Scalar, DType]
_SYMBOLS = {name: symbol for _, name, symbol in OPERATORS}


@dataclasses.dataclass(frozen=True, slots=True)
class Input:
    """All that a kernel's source depends on of an array."""

    dtype: DType
    #: 2 stands for any number of fits, and 1 for an axis that they share.
    batch: Shape
    core: Shape
    #: The subscripts that lead to a thread's own part of it.
    lead: tuple[str, ...]


def is_array(backend: Backend, leaf: Any) -> bool:
    return isinstance(leaf, backend.xp.ndarray | np.generic)


def arrays_in(backend: Backend, trees: Any) -> list[Array]:
    return [leaf for leaf in leaves(trees) if is_array(backend, leaf)]


def subscripts(sizes: Shape, name: str = "i") -> tuple[str, ...]:
    return tuple("0" if size == 1 else f"{name}{axis}" for axis, size in enumerate(sizes))


def described(backend: Backend, trees: Any, ndim: int) -> Any:
    """`trees` with an `Input` for each array. Other leaves are options."""

    def describe(leaf: Any) -> Any:
        if not is_array(backend, leaf):
            return leaf
        batch = tuple(min(size, 2) for size in leaf.shape[:ndim])
        return Input(leaf.dtype, batch, leaf.shape[ndim:], subscripts(batch))

    return tree_map(describe, trees)


class Program:
    """`function(backend, *trees)` for one fit. Its arrays are a0, a1, ... and r0, r1, ..."""

    def __init__(
        self, function: Callable[..., Any], trees: Any, ndim: int, differentiable: bool = False
    ) -> None:
        backend = copy.copy(UNROLLED)
        backend.differentiable = differentiable
        self.ndim, self._given = ndim, list[Unrolled]()
        inputs = [leaf for leaf in leaves(trees) if isinstance(leaf, Input)]
        plain = all(leaf.dtype.kind in "fiub" for leaf in inputs)
        if not plain or sum(math.prod(leaf.core) for leaf in inputs) > MOST_INPUTS:
            raise NotScalar
        with scalars.recording(), np.errstate(all="ignore"):
            self._result = function(backend, *tree_map(self._load, trees))
        known = {id(array): i for i, array in enumerate(self._given)}
        self._passed = [known.get(id(array)) for array in leaves(self._result)]
        #: The results that are not one of the inputs.
        self.outputs = [array for array in leaves(self._result) if id(array) not in known]

    def _load(self, leaf: Any) -> Any:
        if not isinstance(leaf, Input):
            return leaf
        entries, number = np.empty(leaf.core, object), len(self._given)
        for place in np.ndindex(leaf.core):
            # A block of one row has no subscript for it besides the thread's own.
            index = (*leaf.lead, *place[1:]) if "row" in leaf.lead else (*leaf.lead, *place)
            entries[place] = scalars.record("load", (f"a{number}", as_index(index)), (), leaf.dtype)
        self._given.append(Unrolled(np.broadcast_to(entries, leaf.batch + leaf.core), leaf.dtype))
        return self._given[-1]

    @property
    def parameters(self) -> list[str]:
        return [f"a{i}" for i in range(len(self._given))]

    @property
    def terms(self) -> list[Term]:
        """The distinct entries of the outputs."""
        every = ((v, output.dtype) for output in self.outputs for _, v in self.entries(output))
        return list(dict.fromkeys(every))

    def entries(self, output: Any) -> Iterator[tuple[Shape, Scalar]]:
        """Those of one fit, with their places."""
        return np.ndenumerate(output.entries[(*[0] * self.ndim, ...)])

    def empty(self, backend: Backend, batch: Shape, *more: int) -> list[Array]:
        """Arrays for the outputs, in which neighbouring threads write to neighbouring places."""
        arrays, ndim = [], self.ndim
        for output in self.outputs:
            fits = (whole if size > 1 else 1 for size, whole in zip(output.shape, batch))  # noqa: B905
            core = output.ndim - ndim
            stored = backend.xp.empty((*output.shape[ndim:], *fits, *more), dtype=output.dtype)
            order = (*range(core, core + ndim), *range(core), *range(output.ndim, stored.ndim))
            arrays.append(stored.transpose(order))
        return arrays

    def stores(
        self, batch: Shape, name: Callable[[Scalar, DType], str | None], *more: str
    ) -> list[str]:
        """Lines that write the entries that have a `name`. The first fit writes what all share."""
        lines = []
        for number, output in enumerate(self.outputs):
            lead = subscripts(output.shape[: self.ndim])
            named = ((place, name(value, output.dtype)) for place, value in self.entries(output))
            own = [f"r{number}[{as_index((*lead, *at, *more))}] = {v}" for at, v in named if v]
            first = [f"(i{i} == 0)" for i, size in enumerate(batch) if size > output.shape[i]]
            if own and first:
                own = [f"if {' & '.join(first)}:", *(f"    {line}" for line in own)]
            lines += own
        return lines

    def result(self, inputs: Sequence[Array], outputs: Iterable[Array]) -> Any:
        new, passed = iter(outputs), iter(self._passed)
        return tree_map(
            lambda _: next(new) if (i := next(passed)) is None else inputs[i], self._result
        )


def planner(function: Callable[..., Any]) -> Callable[..., Any]:
    """Remember what `function` makes of a call's description: a plan, or None if it has none."""

    @functools.lru_cache(maxsize=1024)
    def plan(*description: Any) -> Any:
        try:
            return function(*description)
        except NotScalar:
            return None

    return plan


def as_index(parts: Iterable[Any]) -> str:
    return f"({', '.join(map(str, parts)) or 0},)"


def text(value: Scalar, dtype: DType) -> str:
    return f"v{value.number}" if isinstance(value, Value) else f"np.{np.dtype(dtype)}({value!r})"


def _expression(value: Value) -> str:
    if value.name == "load":
        return "{}[{}]".format(*value.operands)
    operands = list(map(text, value.operands, value.types))
    if symbol := _SYMBOLS.get(value.name):
        return f" {symbol} ".join(operands) if len(operands) == 2 else symbol + operands[0]
    module = "" if value.name in (*UFUNCS, "where") else "np."
    return f"{module}{value.name}({', '.join(operands)})"


def statements(results: Iterable[Scalar]) -> list[str]:
    return [f"v{value.number} = {_expression(value)}" for value in scalars.needed_for(results)]


def unravelled(ndim: int) -> list[str]:
    """Lines that find a fit's subscripts in a batch of size0 x size1 x ..."""
    lines = []
    for axis in range(ndim - 1, 0, -1):
        lines += [f"i{axis} = fit % size{axis}", f"fit = fit // size{axis}"]
    return [*lines, "i0 = fit"]


def numbered(name: str, count: int) -> list[str]:
    return [f"{name}{i}" for i in range(count)]


def filled(template: str, parameters: Iterable[str], **blocks: Iterable[str]) -> str:
    """`template`, with each of its lines `{name}` replaced by that block of lines."""
    lines = []
    for line in textwrap.dedent(template).strip().splitlines():
        indent, _, name = line.partition("{")
        inserted = indent.isspace() and name[:-1] in blocks
        lines += [indent + entry for entry in blocks[name[:-1]]] if inserted else [line]
    return "\n".join(lines).replace("{parameters}", ", ".join(parameters)) + "\n"


def with_an_axis(arrays: Iterable[Array]) -> list[Array]:
    return [array if array.ndim else array[None] for array in arrays]
