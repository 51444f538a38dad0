"""Timing, checking and reporting."""

import dataclasses
import importlib
import importlib.util
import math
import time
import warnings
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass
class Peer:
    #: Returns values to compare with the job's, for all of its fits or for the first few.
    run: Callable
    #: What to multiply the time by, for a peer that is timed on a sample.
    scale: float = 1
    #: Whether it is written by hand, as opposed to a library.
    by_hand: bool = False
    #: Puts what `run` returned in the job's layout. It is not timed.
    tidy: Callable = lambda result: result


@dataclasses.dataclass
class Job:
    name: str
    #: Returns a tuple, whose first entry is compared with `expected`.
    run: Callable
    #: An outside oracle's values for the first few fits.
    expected: np.ndarray
    peers: dict[str, Peer]
    #: The least speed-up over the fastest library that is wanted.
    target: float | None = None
    floor: Callable | None = None
    tolerance: float = 1e-7


@dataclasses.dataclass
class Library:
    """An array library, on the device that the run is for."""

    name: str

    def __post_init__(self):
        self.xp = importlib.import_module(
            {"jax": "jax.numpy", "torch": "array_api_compat.torch"}.get(self.name, self.name)
        )

    def array(self, values):
        return wait(self.xp.asarray(values))

    def target(self, numpy, jax):
        return {"numpy": numpy, "jax": jax}.get(self.name, 2)

    def compile(self, function):
        return importlib.import_module("jax").jit(function) if self.name == "jax" else function

    def forget(self):
        """XLA maps memory for each kernel, and Linux ends a process at 65,530 maps."""
        if self.name == "jax":
            importlib.import_module("jax").clear_caches()


def installed(module):
    return importlib.util.find_spec(module) is not None


def gpu_libraries():
    found = []
    if installed("cupy") and importlib.import_module("cupy").is_available():
        found.append("cupy")
    if installed("jax") and importlib.import_module("jax").default_backend() == "gpu":
        found.append("jax")
    return found


def wait(result):
    for part in result if isinstance(result, tuple | list) else [result]:
        root = type(part).__module__.partition(".")[0]
        if isinstance(part, tuple | list):
            wait(part)
        elif hasattr(part, "block_until_ready"):
            part.block_until_ready()
        elif root == "cupy":
            part.device.synchronize()
        elif root == "torch" and part.is_cuda:
            importlib.import_module("torch").cuda.synchronize()
    return result


def host(values):
    root = type(values).__module__.partition(".")[0]
    return (
        values.get()
        if root == "cupy"
        else values.numpy(force=True)
        if root == "torch"
        else np.asarray(values)
    )


def measure(function, seconds=0.5):
    """The best time of several runs after a first one, and the result."""
    # BLAS threads spin for a while after a call, and would slow whatever is timed next.
    time.sleep(0.12)
    # Peers warn about float32 data. Their answers are checked instead.
    with warnings.catch_warnings(record=True):
        result, times = wait(function()), []
        while sum(times) < seconds or (len(times) < 3 and sum(times) < 3 * seconds):
            start = time.perf_counter()
            wait(function())
            times.append(time.perf_counter() - start)
    return min(times), result


def error(result, expected):
    """The largest error, relative to the largest expected value of its column."""
    values = host(result[0] if isinstance(result, tuple) else result)
    count = min(len(values), len(expected))
    values, expected = values[:count].reshape(expected[:count].shape), expected[:count]
    known = ~np.isnan(expected)
    scale = np.nanmax(np.abs(expected), axis=0)
    if count < 10:
        # Among so few fits, a coefficient may be near 0 in all.
        scale = np.maximum(scale, np.median(scale))
    # Tails may underflow to 0 in all fits.
    gaps = np.where(known, np.abs(values - expected), 0) / np.maximum(scale, np.finfo(float).tiny)
    return float(np.max(np.where(np.isnan(gaps), np.inf, gaps)))


def milliseconds(seconds):
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.01 else f"{seconds * 1e3:.2g}"


def times(ratio):
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.2g}x" if ratio < 1 else f"{ratio:.1f}x"


def report(jobs, verbose=False):
    """Run jobs, and yield the lines of a Markdown table. A wrong answer from manyfit raises."""
    yield "| Job | manyfit, ms | Fastest library, ms | Speed-up | Target | By hand | Floor, ms |"
    yield "|---|--:|---|--:|--:|--:|--:|"
    ratios = {False: [], True: []}
    for job in jobs:
        ours, result = measure(job.run)
        if not (miss := error(result, job.expected)) <= job.tolerance:
            raise AssertionError(f"{job.name}: manyfit is off by {miss:.1e}")
        del result
        timed = {False: [], True: []}
        for name, peer in job.peers.items():
            seconds, result = measure(peer.run, 0.25)
            wrong = not error(peer.tidy(result), job.expected) <= job.tolerance
            timed[peer.by_hand].append((seconds * peer.scale, name + " †" * wrong))
        cells = {False: ["", ""], True: ["", ""]}
        for by_hand, entries in timed.items():
            if entries:
                shown = sorted(entries)[: None if verbose else 1]
                ratios[by_hand].append(shown[0][0] / ours)
                names = "; ".join(f"{milliseconds(seconds)} {name}" for seconds, name in shown)
                cells[by_hand] = [
                    names,
                    times(ratios[by_hand][-1]) + " †" * (by_hand and "†" in names),
                ]
        target = "" if job.target is None else times(job.target)
        floor = "" if job.floor is None else milliseconds(measure(job.floor, 0.1)[0])
        yield (
            "| "
            + " | ".join(
                [job.name, milliseconds(ours), *cells[False], target, cells[True][1], floor]
            )
            + " |"
        )
    means = [times(math.exp(np.mean(np.log(found)))) if found else "" for found in ratios.values()]
    yield f"| Geometric mean | | | {means[0]} | | {means[1]} | |\n"
