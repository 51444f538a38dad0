"""Time manyfit beside its peers, check every answer, and print Markdown tables."""

import argparse
import dataclasses
import importlib.metadata
import inspect
import os
import platform
import sys
from pathlib import Path

from benchmarks import (
    adapters,
    chunks,
    dense,
    footprint,
    inference,
    layouts,
    panels,
    scans,
    transforms,
)
from benchmarks.harness import Library, gpu_libraries, installed, report
from benchmarks.survey import survey, unusual

BOTH = ("numpy", "jax")
# Each suite's title, its jobs, and the back ends that it runs on.
SUITES = {
    "dense": ("Dense batches", dense.stacks, BOTH),
    "odd": ("Dense batches of random sizes", dense.odd_sizes, BOTH),
    "variants": ("Weights, gaps and close fits", dense.variants, BOTH),
    "extremes": ("Small, tall and wide", dense.extremes, BOTH),
    "ill": ("Ill-conditioned batches", dense.ill_conditioned, BOTH),
    "growth": ("Growth", dense.growth, BOTH),
    "statistics": ("Inference and diagnostics", inference.statistics, BOTH),
    "tails": ("Tails and correlations", inference.tails, BOTH),
    "layouts": ("Layouts", layouts.layouts, BOTH),
    "vmap": ("jit(vmap(ols))", transforms.mapped, ("jax",)),
    "grad": ("Value and gradient", transforms.gradients, ("jax",)),
    "ridge": ("Ridge", transforms.ridge, ("jax", "numpy")),
    "torch": ("Dense batches, alone and with the gradient", transforms.tensors, ("torch",)),
    "probes": ("Ridge at the size of a linear probe", transforms.probes, BOTH),
    "tables": ("Tables", adapters.tables, ("numpy",)),
    "panels": ("Panels and time series", panels.panels, ("numpy",)),
    "covariances": ("Robust covariances", panels.covariances, BOTH),
    "scans": ("Mass testing", scans.scans, BOTH),
    "lags": ("Terms that read other rows", adapters.lags, ("numpy",)),
    "cubes": ("Dask", chunks.cubes, ("numpy",)),
    "streams": ("Sums of pieces", chunks.streams, BOTH),
    "survey": ("Every interface", survey, (*BOTH, "cupy", "torch")),
    "unusual": ("Every interface, on other kinds of data", unusual, (*BOTH, "cupy", "torch")),
}
OTHERS = {
    "compile": lambda run: transforms.compile_times(),
    "cluster": chunks.cluster,
    "heads": transforms.ridge_heads,
    "first": footprint.first_calls,
    "memory": footprint.memory,
    "import": footprint.import_time,
}
NAMES = {"numpy": "NumPy", "jax": "JAX", "cupy": "CuPy", "torch": "PyTorch"}


@dataclasses.dataclass
class Run:
    scale: float
    seed: int
    gpu: bool

    def scaled(self, size):
        return max(2, round(size * self.scale))


def header(run):
    versions = [
        f"{name} {importlib.metadata.version(name)}"
        for name in ("numpy", "numba", "jax", "torch")
        if installed(name)
    ]
    hardware = f"{os.cpu_count()} {platform.machine()} cores"
    if run.gpu and installed("jax"):
        hardware += " and " + __import__("jax").devices()[0].device_kind
    software = ", ".join([f"Python {platform.python_version()}", *versions])
    yield f"Run on {hardware}, with {software} and seed {run.seed}.\n"


def lines(options):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if installed("jax"):
        import jax

        jax.config.update("jax_enable_x64", True)
        # Peers get full precision too.
        jax.config.update("jax_default_matmul_precision", "highest")
    found = gpu_libraries()
    run = Run(options.scale, options.seed, bool(found))
    suites = SUITES | {
        "device": (
            "Dense batches on a GPU" if found else "Rehearsal on the CPU",
            dense.on_device,
            found or BOTH,
        )
    }
    if "device" in options.suites and not found:
        run.scale /= 100
    yield from header(run)
    for name in options.suites or [*SUITES, *OTHERS]:
        if name in OTHERS:
            yield from OTHERS[name](run)
            continue
        title, jobs, libraries = suites[name]
        for library in libraries:
            usable = library in found if library == "cupy" else installed(library)
            if options.backend in (None, library) and usable:
                yield f"### {title}, {NAMES[library]}\n"
                if jobs.__doc__:
                    yield inspect.getdoc(jobs) + "\n"
                made = jobs(Library(library), run)
                yield from made if jobs in (survey, unusual) else report(made, options.all_peers)
                Library(library).forget()


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choices = [*SUITES, *OTHERS, "device"]
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="suite",
        help=f"any of {', '.join(choices)}; by default all but device",
    )
    parser.add_argument("--backend", choices=NAMES)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the batch sizes")
    parser.add_argument("--seed", type=int, default=2027, help="draws the random sizes")
    parser.add_argument(
        "--all-peers", action="store_true", help="show every peer, not only the fastest"
    )
    parser.add_argument("--output", type=Path, help="also write the tables here")
    parser.add_argument("--without-numba", action="store_true", help="as if it were not installed")
    options = parser.parse_args(arguments)
    if options.without_numba:
        sys.modules["numba"] = None
    if unknown := set(options.suites) - set(choices):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    printed = []
    for line in lines(options):
        print(line, flush=True)
        printed.append(line)
        if options.output:
            options.output.write_text("\n".join(printed), encoding="utf-8")


if __name__ == "__main__":
    main()
