"""The shape rules: where each argument's rows are, and what was meant if they do not match."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from manyfit._backends import Backend
from manyfit._tree import Array, Shape


class Named(NamedTuple):
    name: str
    shape: Shape


class Place(NamedTuple):
    """Where an array's observation axis is, from the end, and whether columns follow it."""

    axis: int = -1
    has_columns: bool = False

    def rows(self, shape: Shape) -> int:
        return shape[-2] if self.has_columns else shape[self.axis]

    def batch(self, shape: Shape) -> Shape:
        if self.has_columns:
            return shape[:-2]
        return shape[: self.axis] + shape[len(shape) + self.axis + 1 :]

    def arrange(self, backend: Backend, array: Array, ndim: int) -> Array:
        """`array` as (..., n, c), with `ndim` batch axes."""
        if self.has_columns:
            absent = ndim + 2 - array.ndim
            return array[(None,) * absent + (...,)] if absent else array
        array = array[(None,) * (ndim + 1 - array.ndim) + (..., None)]
        return array if self.axis == -1 else backend.xp.moveaxis(array, self.axis - 1, -2)


def as_axis(axis: int) -> int:
    try:
        return operator.index(axis)
    except TypeError:
        raise TypeError(f"axis must be an integer, not {axis!r}") from None


def from_end(axis: int, ndim: int, name: str) -> int:
    axis = as_axis(axis)
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis={axis} is out of range for {name}, which has {ndim} axes")
    return axis % ndim - ndim


def design_place(design: Named) -> Place:
    if not design.shape:
        raise ValueError(f"{design.name} is a scalar, but must be (n,), (n, p) or (..., n, p)")
    return Place(-1, len(design.shape) > 1)


class Located(NamedTuple):
    places: tuple[Place, ...]
    #: The number of batch axes, of rows, and of columns in each predictor argument.
    ndim: int
    n: int
    widths: tuple[int, ...]
    #: From the end.
    axis: int


@functools.lru_cache(maxsize=256)
def locate(
    shapes: tuple[tuple[str, Shape], ...], leading: int, response: int, axis: int, call: str
) -> Located:
    """Where the rows of named arguments are. The `leading` ones are designs (..., n, p).

    The predictors end before y, which is number `response`. Advice fills the two blanks of `call`.
    """
    arguments = [Named(*pair) for pair in shapes]
    y, designs = arguments[response], arguments[:leading]
    series = [y, *arguments[leading:response], *arguments[response + 1 :]]
    for item in series:
        if not item.shape:
            raise ValueError(f"{item.name} is a scalar, but must have one value per observation")
    # A 1-D y lies along the axis too, so then the other arguments say which one that is.
    widest = y if len(y.shape) > 1 else max(series, key=lambda item: len(item.shape))
    rank = len(widest.shape)
    axis = from_end(axis, rank, widest.name)
    if axis != -1:
        for item in series:
            if len(item.shape) not in (1, rank):
                raise ValueError(
                    f"{item.name} {item.shape} must be 1-D or have as many axes as {widest.name} "
                    f"{widest.shape} when axis is not the last: add axes of size 1"
                )
        for item in designs:
            if len(item.shape) > 2 and len(item.shape) != rank + 1:
                raise ValueError(
                    f"{item.name} {item.shape} must have no batch axes or as many as {widest.name} "
                    f"{widest.shape} when axis is not the last: add axes of size 1"
                )
    places = [design_place(item) for item in designs]
    places += [Place(axis if len(item.shape) > 1 else -1) for item in arguments[leading:]]

    n = places[response].rows(y.shape)
    batches = []
    for item, place in zip(arguments, places, strict=True):
        if place.rows(item.shape) != n:
            raise ValueError(
                f"{item.name} {item.shape} has {place.rows(item.shape)} observations and y "
                f"{y.shape} has {n}{_suggestion(item, place, y, n, call)}"
            )
        batches.append(place.batch(item.shape))
    if any(batches):
        check_broadcast([f"{a.name} {a.shape}" for a in arguments], batches)
    pairs = zip(arguments[:response], places, strict=False)
    widths = tuple(item.shape[-1] if place.has_columns else 1 for item, place in pairs)
    return Located(tuple(places), max(map(len, batches)), n, widths, axis)


def check_broadcast(names: Sequence[str], batches: Sequence[Shape]) -> None:
    for sizes in zip(
        *(((1,) * max(map(len, batches)) + b)[len(b) :] for b in batches), strict=True
    ):
        if len({size for size in sizes if size != 1}) > 1:
            raise ValueError(
                f"the batch axes {', '.join(map(str, batches))} of {', '.join(names)} do not "
                "broadcast. For all pairs, give each its own axis, as in x[:, None]"
            )


def _suggestion(item: Named, place: Place, y: Named, n: int, call: str) -> str:
    rows, name = place.rows(item.shape), item.name
    first = "x" if call.startswith(("line", "pearson")) else "X"
    if len(y.shape) > 1 and y.shape[-1] == 1 and y.shape[-2] == rows:
        return f". For one response, drop the column axis: {call.format(f'{first}, y[..., 0]', '')}"
    if name == "X" and place.has_columns and item.shape[-1] == n:
        return (
            f". For one predictor per fit, use line(X, y) or {call.format('X[..., None], y', '')}. "
            f"If the predictors are in the rows of X, use {call.format('X.mT, y', '')}"
        )
    if name == "X" and len(y.shape) > 2 and item.shape[:-1] == y.shape[:-1]:
        meant = call.format("X[..., None, :, :], y", ", axis=-2")
        return f". For several responses to each design, use {meant}"
    if name == "X" and item.shape == y.shape:
        return ". For one predictor per fit, use line(X, y, axis=0)"
    if len(y.shape) > 1 and rows in y.shape:
        meant = call.format(f"{first}, y", f", axis={y.shape.index(rows)}")
        return f". If that is the observation axis of y, name it: {meant}"
    if not place.has_columns and item.shape[-2:] == (n, 1):
        return f". {name} takes no column axis here: pass {name}[..., 0], or call ols(X, y)"
    if not place.has_columns and n in item.shape:
        return f". If that is the observation axis of {name}, pass axis={item.shape.index(n)}"
    return ": each observation needs a value in both"
