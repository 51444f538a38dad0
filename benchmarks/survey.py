"""Every case on every kind of data, with the worst speed-up first."""

import numpy as np

from benchmarks.data import SAMPLE, label, tolerance
from benchmarks.harness import Peer, error, host, measure, milliseconds, times

KINDS = ("correlated", "dummies", "near-perfect", "Fortran order", "integers")


def _shapes(run, kinds):
    """The fits, rows and predictors are drawn anew for each column."""
    rng = np.random.default_rng(run.seed)
    for fits, *rest in kinds:
        fits, n, p = (round(size * 2 ** rng.uniform(-0.7, 0.7)) for size in (fits, 120, 4))
        yield run.scaled(fits) if fits > 100 else fits, n, p, *rest


def _speed_up(name, case, sample, dtype):
    def one(i, dtype, function=case.one):
        return function(sample.host._make(a[i].astype(dtype, copy=False) for a in sample.host))

    count = min(sample.count, SAMPLE // 2)
    with np.errstate(invalid="ignore"):
        expected = np.array([one(i, float, case.oracle or case.one) for i in range(count)])
    expected = expected.reshape(count, -1)
    ours, result = measure(lambda: case.ours(sample), 0.1)
    values = host(result[0]).reshape(sample.count, -1)
    # p-values magnify the errors of their statistics.
    if not (miss := error(values, expected)) <= 10 * tolerance(dtype):
        raise AssertionError(f"{name}: manyfit is off by {miss:.1e}")
    looped = Peer(lambda: [one(i, dtype) for i in range(count)], sample.count / count)
    peers = [looped, *case.batched(sample).values()]
    return min(measure(peer.run, 0.03)[0] * peer.scale for peer in peers) / ours, ours


def survey(library, run):
    """The speed-up over the fastest peer, and manyfit's milliseconds with the fit included."""
    kinds = [(0, np.float64, -1, None), (30, np.float32, 0, None)]
    kinds += [(8000, dtype, axis, None) for dtype in (np.float64, np.float32) for axis in (-1, 0)]
    return _table(library, run, kinds)


def unusual(library, run):
    """As above. "Correlated" is at 0.99999, and "near-perfect" has an R² of about 1 - 1e-8."""
    return _table(library, run, [(4000, np.float64, -1, kind) for kind in KINDS])


def _table(library, run, kinds):
    from benchmarks.cases import CASES, Sample
    from benchmarks.workflows import WORKFLOWS

    on_numpy = library.name == "numpy"
    cases = {
        name: case for name, case in (CASES | WORKFLOWS).items() if on_numpy or not case.numpy_only
    }
    titles, rows = [], {name: [] for name in cases}
    for fits, n, p, dtype, axis, kind in _shapes(run, kinds):
        titles.append(label((fits, n, p) if fits else (n, p), dtype) + ", axis=0" * (axis == 0))
        titles[-1] += f", {kind}" if kind else ""
        sample = Sample(library, fits, n, p, dtype, axis, kind)
        for name, case in cases.items():
            rows[name].append(_speed_up(f"{name}, {titles[-1]}", case, sample, dtype))
            library.forget()
    yield f"| | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}"
    for name, cells in sorted(rows.items(), key=lambda row: min(row[1])):
        shown = (f"{times(ratio)} ({milliseconds(seconds)})" for ratio, seconds in cells)
        yield f"| {name} | {' | '.join(shown)} |"
    yield ""
