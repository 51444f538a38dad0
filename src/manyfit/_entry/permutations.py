"""A permutation test for each of many responses, and for the largest of their statistics."""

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
    )


def _blocks(
    backend: Backend, model: Model, design: Operand, y: Operand, x: Array
) -> list[tuple[Array, Array]]:
    """`_observed` for some responses at a time."""
    count, n = y.values.shape
    size = max(int(min(backend.budget(model.dtype) / 2 / max(COLUMNS, n), count)), 1)

    def of_block(start: int) -> tuple[Array, Array]:
        block = in_memory(tree_map(lambda a: a[start : min(start + size, count), :], y))
        block = backend.stop_gradient(tree_map(lambda a: a[..., None], block))
        return backend.run(_observed, model, None, design, block, x)

    return backend.each(of_block, range(0, count, size))


def _resampled(
    backend: Backend, blocks: list[Any], columns: Array, generator: Any, total: int, progress: bool
) -> tuple[Array, Array]:
    """How many resamples reach each response's |r|, and each resample's largest."""
    xp, rounds, n = backend.xp, max(COLUMNS // columns.shape[0], 8), columns.shape[1]
    counts, maxima = [0] * len(blocks), []

    def of_block(orders: Array, block: Any) -> tuple[Array, Array]:
        return backend.run(scan.permuted_counts, None, None, orders, columns, *block)

    for first in with_bar(range(0, total, rounds), progress, "block"):
        orders = generator.permuted(np.tile(np.arange(n), (min(rounds, total - first), 1)), axis=1)
        # The residuals' order is drawn. The columns take its inverse.
        inverse = la.asarray(backend, orders.argsort(1), backend.default_int)
        found = backend.each(functools.partial(of_block, inverse), blocks)
        counts = [before + more for before, (more, _) in zip(counts, found, strict=True)]
        none = la.full(backend, orders.shape[:1], 0, columns.dtype)
        maxima.append(functools.reduce(xp.maximum, (most for _, most in found), none))
    return xp.concat([la.arange(backend, 0), *counts]), xp.concat(maxima)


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
    the observed `|t|` up to rounding. A response without a t gets NaN, and is not in the maximum.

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
    fit, backend, model = line(x, y, covariates), problem.backend, adjusting(problem.model)
    xp, (design, own, responses) = (
        backend.xp,
        (op._replace(missing=None) for op in problem.data.operands),
    )
    design, own = backend.stop_gradient((as_columns(design), as_columns(own)))
    if responses.values.ndim != 2:
        responses = tree_map(lambda a: xp.reshape(a, (math.prod(fit.shape), problem.n)), responses)

    with backend.on_device():
        direction = backend.run(scan.directions, (model, True), None, design, own)[0]
        columns = xp.concat([direction, backend.run(scan.covariate_basis, model, None, design)[0]])
        blocks = _blocks(backend, model, design, responses, direction)
        counts, maxima = _resampled(backend, blocks, columns, generator, total, progress)
        t, least = (
            xp.asarray(fit.slope_tvalue),
            xp.concat([maxima[:0], *(own for _, own in blocks)]),
        )
        pvalues = backend.run(_pvalues, None, None, counts, maxima, least, backend.stop_gradient(t))
    return PermutationResult(Permuted(t, *pvalues), fit._labels)
