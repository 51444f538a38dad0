"""A formula on a Dask DataFrame. Each partition becomes a piece of the rows."""

import ast
import math
from typing import Any, NamedTuple

import dask
import dask.array as da
import narwhals as nw
import numpy as np
from dask.dataframe.dispatch import make_meta, meta_nonempty

from manyfit._backends import NUMPY
from manyfit._dask import graph, grid, plans
from manyfit._entry.execute import labels_of
from manyfit._formula import grammar, syntax
from manyfit._formula.call import Call, listed
from manyfit._formula.columns import pd
from manyfit._inputs.options import Cluster, CovType, lags_of, ways_of, with_ways
from manyfit._inputs.problem import Problem, prepare
from manyfit._layouts.groups import Grouping
from manyfit._models.robust import fit_dense, fit_groups
from manyfit._models.second_pass import Piece
from manyfit._results.fit import Fit
from manyfit._results.keys import Keys
from manyfit._tree import Array

# Every combination of the keys' categories gets a fit.
MOST_GROUPS = 10_000_000


class _Reader(NamedTuple):
    spec: str
    responses: Any
    by: list[str]
    weights: str | None
    weight_type: str
    cov_type: CovType
    categories: dict[str, Any]

    def _codes(self, table: Any, names: list[str]) -> Array:
        each = [self.categories[name].get_indexer(table[name]) for name in names]
        codes = np.ravel_multi_index(each, [max(len(self.categories[n]), 1) for n in names], "clip")
        return np.where(np.min(each, 0) < 0, -1, codes)

    def read(self, table: Any) -> tuple[Call, Problem, Piece]:
        table = table.assign(
            **{n: table[n].cat.set_categories(c) for n, c in self.categories.items()}
        )
        call = Call(
            self.spec, table, self.weights, "classic", responses=self.responses, declared=True
        )
        names = [way.codes for way in ways_of(self.cov_type)]
        ways = [Cluster(self._codes(table, [n]), max(len(self.categories[n]), 1)) for n in names]
        options: Any = dict(call.arguments)
        problem = prepare(
            [options.pop("X")], None, **options, intercept=call.intercept, nan_policy="omit",
            weight_type=self.weight_type, cov_type=with_ways(self.cov_type, ways),
        )  # fmt: skip
        arranged = problem.layout.arrange(NUMPY, problem.data, problem.clusters)
        return (
            call,
            problem,
            Piece(*arranged, self._codes(table, self.by)[:, None] if self.by else None),
        )

    def piece(self, table: Any) -> Array:
        with np.errstate(all="ignore"):
            piece = self.read(table)[2]
        return grid.boxed(piece, piece.data.ndim + 1)


def _is_rowwise(node: ast.expr) -> bool:
    if syntax.column_of(node) or not syntax.columns_of(node):
        return True
    return syntax.is_rowwise(node) and all(map(_is_rowwise, syntax.operands(node)))


def _unknown(name: Any) -> ValueError:
    return ValueError(
        f"in a Dask DataFrame, {name!r} must be a column with known categories: call "
        "data.categorize(columns), or astype(pandas.CategoricalDtype(categories))"
    )


def _reader(
    spec: str, data: Any, by: Any, weights: Any, cov_type: CovType, responses: Any, weight_type: str
) -> tuple[_Reader, Any]:
    """With the columns that it reads."""
    parsed = grammar.parse(spec, list(data.columns), listed(responses))
    if parsed.effects or lags_of(cov_type) is not None or (by is not None and parsed.responses):
        raise ValueError(
            "absorbed effects, HAC, AR1 and several responses by group need the table in memory"
        )
    for text, node in (parsed.right | parsed.left).items():
        if not _is_rowwise(node):
            raise ValueError(f"{text} depends on rows of other partitions: make it a column first")
    keys = [*listed(by), *(way.codes for way in ways_of(cov_type))]
    for name in [*keys, *listed(weights)]:
        if not isinstance(name, str) or name not in data.columns:
            raise ValueError(
                f"by, weights and clusters must name columns of a Dask DataFrame, not {name!r}"
            )
    data = data[[name for name in data.columns if name in {*parsed.columns, *keys, weights}]]
    labelled = [name for name in data.columns if data[name].dtype == "category"]
    categories = {name: data[name].cat.categories for name in labelled if data[name].cat.known}
    for name in (name for name in [*keys, *labelled] if name not in categories):
        raise _unknown(name)
    return _Reader(spec, responses, listed(by), weights, weight_type, cov_type, categories), data


def fit_partitions(spec: str, data: Any, by: Any, *options: Any) -> Any:
    reader, data = _reader(spec, data, by, *options)
    call, problem, piece = reader.read(meta_nonempty(make_meta(data)))
    for text in call.encoder.levels:
        node = call.encoder.factors[text]
        bare = syntax.callee(node)[1][0] if syntax.callee(node)[0] == "C" else node
        if syntax.column_of(bare) not in reader.categories and "levels=" not in text:
            raise _unknown(text)

    covariance = problem.covariance and problem.covariance._replace(tidy=False)
    function, options, count, keys = fit_dense, (problem.model, covariance), None, call.keys()
    if reader.by:
        count = math.prod(len(reader.categories[name]) for name in reader.by)
        if not 0 < count <= MOST_GROUPS:
            raise ValueError(
                f"the categories of by make {count:,} groups, and the limit is {MOST_GROUPS:,}"
            )
        function, options = fit_groups, (Grouping(problem.model, count, False), covariance)  # type: ignore[assignment]
        levels = [pd.Categorical(reader.categories[n], dtype=data[n].dtype) for n in reader.by]
        frame = pd.MultiIndex.from_product(levels, names=reader.by).to_frame(index=False)
        keys = Keys((count,), (nw.from_native(frame),), not isinstance(by, list | tuple))
    labels = labels_of(problem)._replace(keys=keys, encoder=call.encoder)
    task, ndim = graph.Call(function, options, Fit, labels), piece.data.ndim + 1

    read = dask.delayed(reader.piece, name="manyfit-piece", pure=False)
    boxes = [
        da.from_delayed(read(part), (1,) * ndim, meta=grid.meta(ndim)) for part in data.to_delayed()
    ]
    job = plans.Job(da.concatenate(boxes, axis=-1), problem.model, covariance, count)
    chunks = [*((size,) for size in piece.data.batch), (1,) * len(boxes)]
    return graph.result_of(
        task, job, plans.fit(covariance), chunks, grid.on_worker(task.in_memory, piece)
    )
