"""XLA's program for an H100 stays within bounds. These are counts, which `pytest -s` prints."""

import jax
import pytest
from xla_counts import count

import manyfit as mf

# The plug-in registers its compiler even so. A host's spare devices must not change the plan.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)


def usual(X, y):
    fit = mf.ols(X, y)
    return fit.params, fit.stderr, fit.r2


@pytest.mark.parametrize(
    ("shape", "most_moved", "most_temporaries"),
    [
        ((10**6, 100, 4), 2.5, 0.3),
        ((20_000, 500, 16), 4, 1.2),
        ((10**7, 100, 4), 2.5, 0.3),
        ((10**6, 500, 16), 4.2, 0.3),
    ],
    ids=str,
)
def test_dense_fits(monkeypatch, shape, most_moved, most_temporaries):
    # Under a trace, the default back end chooses the plan.
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    counts = count(usual, shape, shape[:-1])
    print(f"\n{shape}: {counts}")
    assert 1 < counts.moved <= most_moved and counts.temporaries <= most_temporaries
