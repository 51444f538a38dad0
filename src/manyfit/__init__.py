"""Linear regression with complete statistics, in batch, on NumPy, JAX, CuPy and PyTorch."""

import importlib as _importlib
from typing import Any as _Any

from manyfit._backends.threads import thread_limit
from manyfit._dask.lazy import LazyResult
from manyfit._entry.comparisons import compare, fama_macbeth, fdr
from manyfit._entry.dense import line, ols, pearson
from manyfit._entry.layouts import grouped, rolling
from manyfit._entry.pairs import top_pairs
from manyfit._entry.permutations import permutation_test
from manyfit._entry.ridge import ridge
from manyfit._entry.sums import sums
from manyfit._formula.entry import diagnose, formula, residuals
from manyfit._inputs.options import AR1, HAC, Cluster, TwoWayCluster
from manyfit._results.diagnostics import Diagnostics
from manyfit._results.fit import Correlation, Fit, LineFit
from manyfit._results.hypothesis import TestResult
from manyfit._results.premia import FamaMacBeth
from manyfit._results.ridge_fit import RidgeFit
from manyfit._results.scans import PermutationResult, TopPairs
from manyfit._results.sums import Sums
from manyfit._status import Status

__version__ = "0.2.0"

__all__ = [
    "AR1",
    "HAC",
    "Cluster",
    "Correlation",
    "Diagnostics",
    "FamaMacBeth",
    "Fit",
    "LazyResult",
    "LineFit",
    "PermutationResult",
    "RidgeFit",
    "Status",
    "Sums",
    "TestResult",
    "TopPairs",
    "TwoWayCluster",
    "compare",
    "diagnose",
    "fama_macbeth",
    "fdr",
    "formula",
    "grouped",
    "line",
    "ols",
    "pearson",
    "permutation_test",
    "residuals",
    "ridge",
    "rolling",
    "sums",
    "thread_limit",
    "top_pairs",
]


def __getattr__(name: str) -> _Any:
    if name in ("plot", "xarray"):
        return _importlib.import_module(f"manyfit.{name}")
    raise AttributeError(f"module 'manyfit' has no attribute {name!r}")
