"""What the sums alone give: the classic fit, ridge, and all that a second pass has to know."""

from typing import NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend
from manyfit._data import Model, Origins, Sums
from manyfit._layouts.merge import Partial
from manyfit._linalg import doubled
from manyfit._lstsq.amplification import Amplification, amplification
from manyfit._lstsq.pieces import combined, solve_sums
from manyfit._lstsq.solution import Solution, combinations
from manyfit._models import projection
from manyfit._models.given import with_constant
from manyfit._models.projection import Correction
from manyfit._models.ridge import Errors, RidgeSolution, differences, ridge_solution
from manyfit._tree import Array, batch_shape, tree_map


class Fitted(NamedTuple):
    solution: Solution
    growth: Amplification
    fix: Correction
    #: The trace of the hat matrix.
    df: Array


def classic(backend: Backend, model: Model, sums: Partial) -> Solution:
    solution = solve_sums(backend, model, sums)
    return with_constant(backend, solution) if model.given else solution


def fitted(backend: Backend, sums: Partial, solution: Solution, penalty: Array = None) -> Fitted:
    """`projection.correction` without a pass over the rows."""

    def of_block(sums: Partial, solution: Solution, penalty: Array) -> Fitted:
        growth, dtype = amplification(backend, solution), solution.response.unit.dtype
        rows = combinations(solution, projection.unit_of(solution.response))
        gram = combined(sums.gram, la.cast(rows, sums.scale.dtype) * sums.scale[..., None, :])
        products = Sums.of(Origins(), gram, sums.counts)
        fix = projection.correction_from(backend, products, solution, growth, penalty)
        zz, zr = (la.cast(doubled.rounded(part), dtype) for part in products[1:3])
        rss = products.yy - la.dot(fix.step, 2 * zr - la.matvec(zz, fix.step))
        df = la.sum(la.diagonal(zz) + la.dot(zz, fix.excess))
        return Fitted(None, growth, fix._replace(rss=rss), df)  # type: ignore[arg-type]

    trees = backend.stop_gradient((sums, solution, penalty))
    loads = [(batch_shape(trees, solution.ndim), 32 * sums.scale.shape[-1] ** 2)]
    found = backend.map_blocks(of_block, trees, loads, sums.scale.dtype)
    return found._replace(solution=solution)


def ridge_of(backend: Backend, model: Model, sums: Partial, alpha: Array) -> RidgeSolution:
    solution = solve_sums(backend, model, sums, alpha)
    rss, df = backend.run_blocked(_rss_and_df, None, solution.ndim, sums, solution, alpha)
    return ridge_solution(solution, Errors(rss, None, df, None))


def _rss_and_df(
    backend: Backend, _: None, sums: Partial, solution: Solution, alpha: Array
) -> tuple[Array, Array]:
    found, response = fitted(backend, sums, solution, alpha), solution.response
    ratio = projection.unit_of(response) / backend.stop_gradient(response.unit)
    rss = la.cast(doubled.rounded(found.fix.rss), ratio.dtype) * ratio * ratio
    exact = tree_map(lambda a: backend.xp.maximum(a, 0.0), (rss, found.df))
    return projection.with_derivative(
        backend, exact, lambda: differences(backend, solution, alpha)[:2]
    )
