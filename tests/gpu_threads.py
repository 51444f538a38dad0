"""The GPU kernels' own Python source, run on the CPU.

Threads run in step, as a warp's do: a variable is a NumPy array with an entry for each thread, and
a branch runs on some of them. Around the kernels runs CuPy's plan, on NumPy.
"""

import ast
import functools
import math
from types import SimpleNamespace

import array_api_compat.numpy
import numpy as np

from manyfit._backends import Backend
from manyfit._backends.unrolled import UFUNCS

WARP = 32


def atomic_add(array, index, value):
    """Threads that meet at a place take turns, and each gets what was there before it."""
    places, terms = np.broadcast_arrays(np.ravel_multi_index(index, array.shape), value)
    order, flat, before = np.argsort(places), array.reshape(-1), np.empty(len(places))
    turns = np.arange(len(places)) - np.searchsorted(places[order], places[order])
    for now in np.split(order[np.argsort(turns)], np.cumsum(np.bincount(turns))):
        before[now] = flat[places[now]]
        flat[places[now]] += terms[now]
    return before


def shfl_xor_sync(mask, value, distance, width):
    assert len(value) % WARP == 0 < distance < width
    return value[np.arange(len(value)) ^ distance]


class Branch(dict):
    """The variables of the threads under a mask."""

    def __init__(self, outer, mask):
        self.outer, self.mask = outer, mask

    def __missing__(self, name):
        value = self.outer[name]
        return self.setdefault(name, value[self.mask] if np.ndim(value) else value)

    def __setitem__(self, name, value):
        if value.dtype == np.float32:
            # CuPy compiles every kernel to flush subnormal numbers.
            value = np.where(abs(value) < np.finfo(np.float32).smallest_normal, 0 * value, value)
        if name in self.outer:
            self.outer[name] = whole = self.outer[name].copy()
            assert whole.dtype == value.dtype
            whole[self.mask] = value
        super().__setitem__(name, value)


def steps(statements):
    """Each statement as its kind, its code, and for a loop or a branch the same of its body."""

    def step(node):
        if isinstance(node, ast.If | ast.For):
            head = ast.Expression(node.test if isinstance(node, ast.If) else node.iter)
            return node, compile(head, "<kernel>", "eval"), steps(node.body)
        return node, compile(ast.Module([node], []), "<kernel>", "exec"), None

    return list(map(step, statements))


def run(block, shared, own):
    for node, code, body in block:
        value = eval(code, shared, own)
        if isinstance(node, ast.If) and value.any():
            run(body, shared, Branch(own, value))
        elif isinstance(node, ast.For):
            for shared[node.target.id] in value:
                run(body, shared, own)


@functools.lru_cache(maxsize=256)
def parsed(source):
    (function,) = ast.parse(source).body
    return [parameter.arg for parameter in function.args.args], steps(function.body)


class OnThreads(Backend):
    kernels, unrolls = ("on_cuda",), True

    def __init__(self):
        super().__init__(array_api_compat.numpy)
        self.launched = []

    def launch(self, source, helpers, threads, *arguments):
        jit = SimpleNamespace(
            atomic_add=atomic_add, atomic_max=np.maximum.at, shfl_xor_sync=shfl_xor_sync
        )
        names = {"jit": jit, "np": np, "where": np.where, "nan": math.nan, "inf": math.inf}
        names |= {name: getattr(np, name) for name in UFUNCS} | {f.__name__: f for f in helpers}
        names["this_thread"] = lambda: np.arange(threads + -threads % WARP)
        parameters, block = parsed(source)
        self.launched.append(source)
        with np.errstate(all="ignore"):
            run(block, names | dict(zip(parameters, arguments, strict=True)), {})
