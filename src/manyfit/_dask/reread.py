"""A second copy of a graph, which starts only when a first pass has ended.

Were both passes to use the same tasks, the workers would keep every chunk in between. Dask's own
`bind` loses dependencies in some graphs, such as those of xarray's `open_dataset`.
"""

import dataclasses
from typing import Any

import dask
import dask.array as da
from dask.base import tokenize
from dask.core import get_dependencies, istask, toposort
from dask.graph_manipulation import checkpoint
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, Task, TaskRef

from manyfit._dask.grid import Grid


@dataclasses.dataclass(frozen=True, eq=False)
class _Rerun:
    """A task that takes the values of its dependencies as arguments."""

    key: Any
    task: Any
    dependencies: list[Any]

    def __call__(self, _: None, *values: Any) -> Any:
        given = {key: DataNode(key, v) for key, v in zip(self.dependencies, values, strict=True)}
        return dask.core.get(given | {self.key: self.task}, [self.key])[0]


def reread(grid: Grid, after: Grid) -> Grid:
    given = dict(grid.dask)
    (grid,), ended = dask.optimize(grid), checkpoint(after)
    token = tokenize(grid.name, ended.key)
    graph, copies = dict(grid.dask), dict[Any, Any]()
    # Optimising drops a cluster's persisted chunks from the graph, though tasks still name them.
    known = given | graph
    needs = {key: list(get_dependencies(known, key) - {key}) for key in graph}
    inner = {key: {other for other in own if other in graph} for key, own in needs.items()}

    def renamed(key: Any) -> Any:
        return (f"{key[0]}-{token}", *key[1:]) if isinstance(key, tuple) else f"{key}-{token}"

    # The scheduler has a part in a shuffle's tasks, so those and what follows cannot be copied.
    fixed: set[Any] = set()
    for key in toposort(graph, inner):
        task, own = graph[key], needs[key]
        follows = any(other in copies for other in own)
        if (isinstance(task, Task) and type(task) is not Task) or fixed.intersection(own):
            fixed.add(key)
        elif follows or (istask(task) and not isinstance(task, Alias)):
            refs = [TaskRef(renamed(other) if other in copies else other) for other in own]
            start = None if follows else TaskRef(ended.key)
            copies[key] = Task(renamed(key), _Rerun(key, task, own), start, *refs)
    name = renamed(grid.name)
    layer = {task.key: task for task in copies.values()}
    for key in dask.core.flatten(grid.__dask_keys__()):
        layer.setdefault(renamed(key), Alias(renamed(key), key))
    whole = HighLevelGraph.from_collections(name, layer, [grid, ended])
    return da.Array(whole, name, grid.chunks, meta=grid._meta)
