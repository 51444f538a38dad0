"""The diagnostics of rows that come in pieces. The tests are made of sums that merge."""

import math
from typing import NamedTuple

from manyfit._backends import Backend
from manyfit._data import Model
from manyfit._layouts.merge import Partial
from manyfit._lstsq.pieces import Summing, added, piece_sums, solve_sums
from manyfit._lstsq.solution import Solution
from manyfit._models.second_pass import Visit
from manyfit._stats import influence
from manyfit._stats.inference import Statistics
from manyfit._stats.influence import Influence, Moments, PerRow
from manyfit._tree import Array, tree_map


class Evidence(NamedTuple):
    #: The sum of the squared differences of neighbouring errors.
    steps: Array
    moments: Moments
    #: Of the squared errors on X.
    auxiliary: Partial


def _statistics(backend: Backend, solution: Solution) -> Statistics:
    return Statistics(backend, influence.unadjusted(solution))


def of_piece(visit: Visit) -> tuple[PerRow, Evidence]:
    backend, model = visit.backend, visit.summing.model

    def of_rows(own: Visit) -> tuple[PerRow, Array]:
        found = own.whole(own.projected(leverage=True, others=True)._replace(z=None))
        fit, found = (
            _statistics(backend, own.fitted.solution),
            tree_map(lambda a: a[..., 0, :], found),
        )
        return influence.per_row(fit, model, own.piece.data, own.rows(), found)

    def of_fits(own: Visit) -> tuple[PerRow, Evidence]:
        found = own.by_rows(of_rows)
        steps = influence.squared_steps(own.rows(), found[1])
        per_row, errors = tree_map(lambda values: values[..., own.lead :], found)
        own = own._replace(piece=own.piece.cut(backend, own.lead, own.piece.data.n))
        auxiliary, squares = influence.auxiliary_problem(model, own.piece.data, own.rows(), errors)
        sums = piece_sums(backend, Summing(auxiliary), squares)
        return per_row, Evidence(steps, influence.moments_of(own.rows(), errors), sums)

    return visit.by_fits(of_fits)


def joined(backend: Backend, first: Evidence, second: Evidence) -> Evidence:
    a, b = first.moments, second.moments
    mean = (a.count * a.mean + b.count * b.mean) / backend.xp.maximum(a.count + b.count, 1.0)

    def about_the_mean(own: Moments, power: int) -> Array:
        central, shift = (own.count, 0, *own[2:]), own.mean - mean
        return sum(
            math.comb(power, j) * central[j] * shift ** (power - j) for j in range(power + 1)
        )

    moments = (about_the_mean(a, power) + about_the_mean(b, power) for power in (2, 3, 4))
    auxiliary = added(backend, first.auxiliary, second.auxiliary)
    return Evidence(
        first.steps + second.steps, Moments(a.count + b.count, mean, *moments), auxiliary
    )


def tests_of(backend: Backend, model: Model, solution: Solution, evidence: Evidence) -> Influence:
    auxiliary = solve_sums(backend, influence.auxiliary_model(model), evidence.auxiliary)
    return influence.with_tests(
        _statistics(backend, solution), model, None, *evidence[:2], auxiliary
    )
