"""A permutation test for each of many responses, and for the largest of their statistics."""

import contextlib
import functools
import math
from typing import Any

import numpy as np

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Model, Operand
from manyfit._entry.dense import line
from manyfit._entry.scans import adjusting, as_columns, scan_problem, with_bar
from manyfit._inputs.arguments import argument, in_memory
from manyfit._inputs.options import whole_number
from manyfit._models import scan
from manyfit._results.scans import PermutationResult, Permuted
from manyfit._tree import Array, tree_map

# The number of permuted columns in one product.
COLUMNS = 256


def _observed(
    backend: Backend, model: Model, covariates: Operand, y: Operand, x: Array
) -> tuple[Array, Array]:
    """The responses' directions, and the |r| that counts as reaching theirs, or NaN for no t."""
    y, usable = scan.directions(backend, (model, False), covariates, y)
    least = backend.xp.abs(la.cross(x, y))[0, :] - scan.slack(backend, y)
    return y, backend.xp.where(usable, least, math.nan)


def _pvalues(
    backend: Backend, _: None, counts: Array, largest: Array, least: Array, t: Array
) -> tuple[Array, Array]:
    xp, total = backend.xp, largest.shape[0]
    beyond = total - xp.searchsorted(xp.sort(largest), xp.where(xp.isnan(least), 0.0, least))
    shares = (xp.reshape(la.cast(n + 1, t.dtype), t.shape) / (total + 1) for n in (counts, beyond))
    return tuple(
        xp.where(xp.isnan(t + xp.reshape(least, t.shape)), math.nan, share) for share in shares
    )  # type: ignore[return-value]


def permutation_test(
    x: Any,
    y: Any,
    covariates: Any = None,
    n_resamples: int = 9999,
    rng: Any = None,
    progress: bool = False,
) -> PermutationResult:
    """Two-sided permutation p-values for the slope of each `y` (..., n) on one `x` (n,).

    What the covariates leave of `y` is permuted (Freedman and Lane), in the same way for all
    responses. Each p-value is (count + 1) / (`n_resamples` + 1), counting the resamples that reach
    the observed |t| up to rounding. A response without a t gets NaN, and stays out of the maximum.

    :param rng: A seed or a `numpy.random.Generator`. One seed gives the same permutations on every
        back end.
    :param progress: Show a bar, with the `progress` extra.

    >>> import manyfit as mf
    >>> mf.permutation_test([0, 0, 0, 1, 1, 1], [1, 2, 3, 7, 8, 9], rng=0).pvalue.round(1)
    np.float64(0.1)
    """
    x, y, total = (
        argument("x", x),
        argument("y", y, sparse=True),
        whole_number("n_resamples", n_resamples, 1),
    )
    problem, generator = (
        scan_problem("permutation_test", x, y, covariates, "propagate"),
        np.random.default_rng(rng),
    )
    if len(x.shape) != 1 or not problem.n or problem.lazy:
        raise ValueError(
            f"permutation_test takes one x (n,) and y (..., n) in memory, not {x.shape}, {y.shape}"
        )
    masks = [operand.missing for operand in problem.data.operands if operand.missing is not None]
    if any(problem.backend.to_host(mask).any() for mask in masks):
        raise ValueError(
            "rows cannot be permuted alike where some have gaps: drop those rows first"
        )
    fit, backend, n = line(x, y, covariates), problem.backend, problem.n
    xp, model, count = backend.xp, adjusting(problem.model), math.prod(fit.shape)
    (design, own), responses = problem.data.x, problem.data.y
    design, own = backend.stop_gradient(
        (as_columns(design._replace(missing=None)), as_columns(own._replace(missing=None)))
    )
    responses = tree_map(
        lambda a: a if a.ndim == 2 else xp.reshape(a, (count, n)), responses._replace(missing=None)
    )  # type: ignore[union-attr]

    with contextlib.nullcontext() if backend.compiles else backend.immediately():
        direction = backend.run(scan.directions, (model, True), None, design, own)[0]
        columns = xp.concat([direction, backend.run(scan.covariate_basis, model, None, design)[0]])
        rounds = max(COLUMNS // columns.shape[0], 8)
        size = max(int(min(backend.budget(model.dtype) / 2 / max(COLUMNS, n), count)), 1)

        def observed(start: int) -> tuple[Array, Array]:
            block = in_memory(tree_map(lambda a: a[start : min(start + size, count), :], responses))
            block = backend.stop_gradient(tree_map(lambda a: a[..., None], block))
            return backend.run(_observed, model, None, design, block, direction)

        blocks = backend.each(observed, range(0, count, size))
        counts, maxima = [0] * len(blocks), []
        for first in with_bar(range(0, total, rounds), progress, "block"):
            orders = generator.permuted(
                np.tile(np.arange(n), (min(rounds, total - first), 1)), axis=1
            )
            # The residuals' order is drawn. The columns take its inverse.
            inverse = la.asarray(backend, orders.argsort(1), backend.default_int)
            found = backend.each(
                lambda block, at=inverse: backend.run(
                    scan.permuted_counts, None, None, at, columns, *block
                ),
                blocks,
            )  # type: ignore[misc]
            counts = [before + more for before, (more, _) in zip(counts, found, strict=True)]
            maxima.append(
                functools.reduce(
                    xp.maximum,
                    (most for _, most in found),
                    la.full(backend, orders.shape[:1], 0, model.dtype),
                )
            )
        t = xp.asarray(fit.slope_tvalue)
        least = xp.concat([la.full(backend, (0,), 0, model.dtype), *(own for _, own in blocks)])
        pvalues = backend.run(
            _pvalues,
            None,
            None,
            xp.concat([la.arange(backend, 0), *counts]),
            xp.concat(maxima),
            least,
            backend.stop_gradient(t),
        )
    return PermutationResult(Permuted(t, *pvalues), fit._labels)
