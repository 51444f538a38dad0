"""New rows for `predict`."""

import math
from typing import Any

from manyfit import _linalg as la
from manyfit._backends import Backend, backend_of
from manyfit._backends.base import at
from manyfit._data import Data, Operand
from manyfit._inputs.arguments import argument
from manyfit._inputs.arrays import Argument, is_lazy, on_backend, table_library, working_dtype
from manyfit._inputs.labels import check_pairs
from manyfit._inputs.options import codes_argument
from manyfit._inputs.problem import codes_on
from manyfit._inputs.shapes import Named, Place, check_broadcast, design_place, from_end
from manyfit._layouts.dense import row_loads
from manyfit._results.base import Labels, Reading, Result, read, with_ndim
from manyfit._tree import Array, DType, batch_shape, tree_map


def new_design(labels: Labels, X: Any, p: int) -> tuple[Argument, Place]:
    if labels.encoder is not None:
        X = labels.encoder(X)
    design = argument("X", X, labels.columns)
    place = design_place(Named(design.name, design.shape))
    columns = design.shape[-1] if place.has_columns else 1
    if columns != p:
        cure = ". For one new row, pass X[None]" if design.shape == (p,) else ""
        if labels.columns is not None and cure and design.library == "pandas":
            cure = ". For one new row, pass X.to_frame().T"
        raise ValueError(
            f"X {design.shape} has {columns} columns, but the fit has {p} predictors{cure}"
        )
    return design, place


def new_series(labels: Labels, x: Any, ndim: int, axis: int) -> tuple[Argument, Place]:
    """`x` for a line with `ndim` batch axes."""
    if table_library(x) and len(getattr(x, "shape", ())) == 2 and labels.columns is not None:
        return argument("x", x, labels.columns), Place(-1, True)
    series = argument("x", x)
    return series, series_place(series, ndim, axis)


def series_place(series: Argument, ndim: int, axis: int) -> Place:
    rank = len(series.shape)
    if rank <= 1:
        return Place()
    axis = from_end(axis, max(rank, ndim + 1), "the result")
    if axis != -1 and rank <= ndim:
        raise ValueError(
            f"{series.name} {series.shape} must be 1-D or have {ndim + 1} axes "
            f"when axis is not the last"
        )
    return Place(axis)


def own_groups(result: Result, X: Any, groups: Any) -> Argument | None:
    """Codes from whatever `predict` was given as `groups`."""
    if groups is None:
        return None
    labels, names = result._labels, list(groups) if isinstance(groups, list | tuple) else [groups]
    if len(result.shape) != 1:
        raise ValueError(f"groups needs a batch with one axis, not {result.shape}")
    if not names or not all(isinstance(name, str) for name in names):
        return codes_argument("groups", groups)
    if labels.encoder is None or labels.keys is None or not labels.keys.labelled:
        raise TypeError("groups may name columns only for a fit from formula with by: pass codes")
    return Argument("groups", Operand(labels.encoder.groups(X, names, labels.keys.frame)))


def on_new_rows(
    result: Result,
    reading: Reading,
    dtype: DType,
    axis: int,
    rows: tuple[Argument, Place],
    tail: Any = None,
    weights: Argument | None = None,
    groups: Argument | None = None,
) -> Any:
    """Run `reading` with `(x,)` and, for an interval, the tail and the weights."""
    (x, place), shape = rows, result.shape
    items = [rows]
    if weights is not None:
        items.append((weights, series_place(weights, len(shape), axis)))
    if any(is_lazy(item.values) for item, _ in items):
        raise TypeError("new rows cannot be a Dask array: compute them first")
    m = place.rows(x.shape) if x.shape else 1
    if weights is not None and weights.shape and items[1][1].rows(weights.shape) != m:
        raise ValueError(
            f"weights {weights.shape} must be a scalar or match the {m} rows of {x.name} {x.shape}"
        )
    check_pairs(items if groups is None else [*items, (groups, Place())])
    if groups is not None and (
        groups.shape != (m,) or any(where.batch(item.shape) for item, where in items)
    ):
        raise ValueError(
            f"groups {groups.shape} needs a code for each row of one {x.name} {x.shape}"
        )
    batches = [shape, *(where.batch(item.shape) for item, where in items)]
    check_broadcast(
        [f"the fit {shape}", *(f"{item.name} {item.shape}" for item, _ in items)], batches
    )
    ndim = max(map(len, batches))

    backend = backend_of(
        result._anchor, tail, groups and groups.values, *(item.values for item, _ in items)
    )
    tree = result._tree
    if backend is not result._backend and result._backend is backend_of():
        tree = tree_map(lambda array: la.asarray(backend, array), tree)
    dtype = working_dtype(backend, [dtype])
    operands = tuple(on_backend(backend, item.operand, dtype) for item, _ in items)
    tail = None if tail is None else la.asarray(backend, tail, dtype)
    if groups is not None:
        plan: Any = (reading, tuple(where for _, where in items))
        return backend.run(
            _by_group, plan, None, tree, operands, tail, codes_on(backend, groups.values, shape[0])
        )
    plan = (
        reading,
        tuple(where for _, where in items),
        (len(shape), ndim),
        from_end(axis, ndim + 1, "the result") if x.shape else None,
    )
    return tree_map(la.export, backend.run(_arranged, plan, None, tree, operands, tail))


def _in_blocks(backend: Backend, reading: Reading, tree: Any, x: tuple[Operand], *more: Any) -> Any:
    """Unlike other statistics, these are large enough to need blocks on every back end."""
    trees, ndim = (tree, x, *more), x[0].values.ndim - 2
    plan, m = (reading._replace(size=0), ndim), x[0].values.shape[-2]
    loads = [(batch_shape(trees, ndim), reading.size * m), *row_loads(Data(x, None), m)]
    return backend.map_blocks(
        lambda *block: read(backend, plan, *block), trees, loads, backend.default_float
    )


def _arranged(backend: Backend, plan: Any, tree: Any, operands: Any, tail: Array | None) -> Any:
    reading, places, (have, ndim), axis = plan
    x, *weights = (
        tree_map(lambda array, place=place: place.arrange(backend, array, ndim), operand)
        for operand, place in zip(operands, places, strict=True)
    )
    more = () if tail is None else (with_ndim(tail, 0, ndim), weights[0] if weights else None)
    arguments = (with_ndim(tree, have, ndim), (x,), *more)
    values: Any = backend.run_blocked(_in_blocks, reading, ndim, *arguments)
    return tree_map(
        lambda a: a[..., 0] if axis is None else backend.xp.moveaxis(a, -1, axis), values
    )


def _own_fits(
    backend: Backend, reading: Reading, tree: Any, codes: Array, x: tuple[Operand], *more: Any
) -> Any:
    """New rows as a batch of one row each, beside a copy of each one's fit."""
    xp, count, k = backend.xp, tree.response.status.shape[0], tree.response.params.shape[-1]
    tree = (
        tree if count else tree_map(lambda array: la.pad(array, int(not array.shape[0]), 0), tree)
    )

    def of_block(codes: Array, *rest: Any) -> Any:
        known = (codes >= 0) & (codes < count)
        values = read(
            backend,
            (reading._replace(size=0), 1),
            at(backend, (xp.where(known, codes, 0),), tree),
            *rest,
        )
        return tree_map(lambda array: xp.where(known, array[..., 0], math.nan), values)

    return backend.map_blocks(
        of_block, (codes, x, *more), [(codes.shape, 2 * k * k + 8)], backend.default_float
    )


def _by_group(
    backend: Backend, plan: Any, tree: Any, operands: Any, tail: Array | None, codes: Array
) -> Any:
    x, *weights = (
        tree_map(lambda array, place=place: place.arrange(backend, array, 0)[:, None, :], operand)
        for operand, place in zip(operands, plan[1], strict=True)
    )
    more = () if tail is None else (tail[None], weights[0] if weights else None)
    return backend.local().run_blocked(
        _own_fits, plan[0], None, tree, la.cast(codes, backend.default_int), (x,), *more
    )
