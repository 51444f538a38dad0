"""A fit inside JAX's transforms."""

import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from derivatives import OUTPUTS, directional, point
from helpers import ROOT, X5, Y5, agrees_with_exact, close, discounted, realistic, same_fit

import manyfit as mf

pytestmark = pytest.mark.jax


@pytest.mark.parametrize("name", OUTPUTS)
def test_first_derivatives(jax, rng, name):
    function, (arrays, directions) = OUTPUTS[name], point(rng)
    expected = directional(function, arrays, directions, 1e-4)
    mix = rng.normal(size=expected.shape)

    @jax.jit
    def both_modes(arrays):
        _, linear = jax.linearize(function, *arrays)
        return linear(*directions), jax.linear_transpose(linear, *arrays)(mix)

    forward, backward = both_modes(arrays)
    close(forward, expected, 1e-6, 1e-8)
    close(
        sum((b * d).sum() for b, d in zip(backward, directions, strict=True)), expected @ mix, 1e-6
    )


@pytest.mark.parametrize(("window", "end"), [(160, 790), (128, 660)])
def test_derivative_of_a_window_with_wild_rows(jax, rng, window, end):
    x, y, weights = discounted(rng, np.float32)
    start, root = end + 1 - window, np.sqrt(weights.astype(float))
    # The slope is linear in y.
    expected = np.zeros(1024)
    rows = slice(start, end + 1)
    expected[rows] = np.linalg.pinv(np.column_stack([root, root * x])[rows])[1] * root[rows]
    gradient = jax.grad(lambda y: mf.rolling(x, y, window, weights=weights).params[end, 1])(y)
    close(gradient, expected, 0, 1e-6)


@pytest.mark.parametrize("layout", ["ols", "rolling"])
def test_second_derivatives(jax, rng, layout):
    arrays, directions = point(rng)

    def loss(X, y, w):
        fit = (
            mf.ols(X, y, weights=w, cov_type="HC1")
            if layout == "ols"
            else mf.rolling(X, y, 9, weights=w)[:, -1]
        )
        return fit.params.sum() + fit.stderr.sum() + fit.r2.sum()

    def slope(*arrays):
        return sum(
            (g * d).sum()
            for g, d in zip(jax.grad(loss, (0, 1, 2))(*arrays), directions, strict=True)
        )

    expected = directional(
        lambda *a: directional(loss, a, directions, 1e-3), arrays, directions, 1e-3
    )
    forward, backward = jax.jit(
        lambda *a: (jax.jvp(slope, a, directions)[1], jax.grad(slope, (0, 1, 2))(*a))
    )(*arrays)
    close(forward, expected, 1e-6)
    close(sum((b * d).sum() for b, d in zip(backward, directions, strict=True)), expected, 1e-6)


def test_tied_singular_values(jax):
    X, y = np.array([[1.0, 1], [-1, 1], [1, -1], [-1, -1]]), np.array([3.0, 1, 4, 8])
    gradient = jax.jit(jax.grad(lambda X: mf.ols(X, y, intercept=False).params[0]))(X)
    close(gradient, [[1.5, 0.5], [0.5, -0.5], [0.75, 0.5], [1.25, -0.5]])


def test_flagged_fits_and_removed_rows_do_not_spoil_gradients(jax, rng):
    X, y = rng.normal(size=(9, 8, 2)), rng.normal(size=(9, 8))
    weights = np.ones((9, 8))
    X[0, 0], y[0, 0], weights[0, 0] = np.nan, np.nan, 0
    y[1], X[2, :, 1], y[3], X[4, 1, 1], y[5, 2] = X[1, :, 0], X[2, :, 0], 2.0, np.nan, np.inf
    weights[6, 0], weights[7], weights[8, 3:] = -1, 0, 0

    def loss(shift, X, y, weights):
        fit = mf.ols(X + shift, y + shift, weights=weights)
        values = (
            fit.params.sum(-1)
            + fit.stderr.sum(-1)
            + fit.pvalue[:, 1]
            + fit.r2_adj
            + fit.predict(X[1]).sum(-1)
        )
        return jax.numpy.where(fit.ok, values, 0).sum() + fit.params[2, 1], fit.ok

    gradients, ok = jax.jit(jax.grad(loss, (0, 1, 2, 3), has_aux=True))(0.0, X, y, weights)
    assert ok.tolist() == [True, True] + [False] * 7
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert not any(gradient[0, 0].any() or gradient[3:].any() for gradient in gradients[1:])
    close(gradients[2][2], np.linalg.pinv(np.column_stack([np.ones(8), X[2, :, 0]]))[1])


def test_gradient_of_a_p_value_at_t_zero(jax):
    gradient = jax.jit(jax.grad(lambda y: mf.line(X5, y).slope_pvalue))(np.array([1.0, 2, 0, 2, 1]))
    assert np.isfinite(gradient).all()


def test_debug_nans_is_quiet(jax, rng):
    X, y = map(jax.numpy.asarray, realistic(rng, (3,), 10, 2))
    with jax.debug_nans(True):
        assert np.isfinite(jax.grad(lambda y: mf.ols(X, y).pvalue.sum())(y)).all()


def test_vmap_scan_checkpoint_and_pytrees(jax, rng):
    X, y = realistic(rng, (3, 1), 10, 2)[0], rng.normal(size=(4, 10))
    X[0, 0, :, 1] = X[0, 0, :, 0]
    expected = mf.ols(X, y)
    mapped = jax.jit(jax.vmap(jax.vmap(mf.ols, (None, 1)), (0, None)))(X[:, 0], y.T)
    assert isinstance(mapped, mf.Fit) and mapped.shape == (3, 4) and "shape (3, 4)" in repr(mapped)
    same_fit(pickle.loads(pickle.dumps(mapped)), expected)
    close(jax.vmap(lambda fit: fit.stderr, 1, 1)(expected.broadcast()), expected.stderr)
    step = jax.checkpoint(lambda total, y: (total + mf.ols(X[1, 0], y).rss, mf.ols(X[1, 0], y)))
    total, stacked = jax.lax.scan(step, 0.0, y)
    close(total, expected.rss[1].sum())
    close(stacked.params, expected.params[1])
    assert "without values" in repr(jax.eval_shape(mf.ols, X, y))


def test_an_unmapped_design_is_factorised_once(jax):
    text = str(
        jax.make_jaxpr(jax.vmap(lambda y: mf.ols(np.ones((50, 6)), y).params))(np.ones((977, 50)))
    )
    assert "977,7]" in text and not re.search(r"977,7,7|7,7,977|977,50,6", text)


def test_vmap_over_groups_and_windows(jax, rng):
    (X, y), groups = realistic(rng, (2,), 30, 1), rng.integers(0, 3, (2, 30))
    fits = jax.jit(jax.vmap(lambda X, y, g: (mf.grouped(X, y, g, 3), mf.rolling(X, y, 8))))(
        X, y, groups
    )
    same_fit(fits[0][1], mf.grouped(X[1], y[1], groups[1], 3))
    same_fit(fits[1], mf.rolling(X, y, 8))
    with pytest.raises(ValueError, match="num_groups"):
        jax.jit(mf.grouped)(X[0], y[0], groups[0])


def test_a_second_call_does_not_compile(jax, caplog):
    def call(shift):
        fit = mf.line(jax.numpy.asarray(X5 + shift), Y5)
        return fit.stderr, fit.conf_int(0.9 + shift / 100), fit.predict([shift])

    call(0.0)
    with jax.log_compiles(True):
        call(1.0)
    assert not caplog.records


def test_export_with_a_symbolic_batch(jax, rng):
    X, y = realistic(rng, (5,), 10, 2)
    X[0, :, 1] = 1
    (b,) = jax.export.symbolic_shape("b")
    specs = jax.ShapeDtypeStruct((b, 10, 2), float), jax.ShapeDtypeStruct((b, 10), float)
    exported = jax.export.export(jax.jit(lambda X, y: mf.ols(X, y).stderr))(*specs)
    close(exported.call(X, y), mf.ols(X, y).stderr)


def test_export_with_symbolic_clusters_in_float32(jax, rng):
    def stderr(X, y, codes):
        return mf.ols(X, y, cov_type=mf.Cluster(codes, 4)).stderr

    arrays = *realistic(rng, (3,), 40, 1, np.float32), rng.integers(0, 4, (3, 40), np.int32)
    with jax.enable_x64(False):
        specs = jax.export.symbolic_args_specs(arrays, "b, ...")
        close(jax.export.export(jax.jit(stderr))(*specs).call(*arrays), stderr(*arrays), 1e-3)


@pytest.mark.parametrize(("p", "plan"), [(3, "gpu"), (40, "gpu"), (40, "cpu")])
def test_lowering_for_cuda(jax, monkeypatch, p, plan):
    monkeypatch.setattr(jax, "default_backend", lambda: plan)

    def loss(X, y):
        return mf.ols(X, y, cov_type="HC3").pvalue.sum() + mf.ridge(X, y, 1.0).loo_mse.sum()

    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(1000, 100, p), (1000, 100)]]
    with jax.default_matmul_precision("bfloat16"):
        traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(*specs)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    dots = [line for line in text.splitlines() if "dot_general" in line]
    assert dots and all("precision = [HIGHEST, HIGHEST]" in line for line in dots)
    # QR, SVD and host callbacks would be custom calls. Cholesky is batched on a GPU.
    assert set(re.findall(r"custom_call @(\w+)", text)) <= {"AllocateBuffer", "cusolver_potrf_ffi"}


def test_the_plan_for_a_gpu(jax, monkeypatch, rng):
    """Its running sums and its way of finding the fits that failed also run on a CPU."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    X, y = realistic(rng, (), 200, 2)
    X[100:, 1] = X[100:, 0] + 1e-6 * X[100:, 1]
    fit = jax.jit(lambda X, y: mf.rolling(X, y, 30))(X, y)
    for end in (60, 170):
        agrees_with_exact(fit[end - 1], X[end - 30 : end], y[end - 30 : end], 1e-8)


def test_numpy_timestamps_beside_float32_arrays(jax):
    with jax.enable_x64(False):
        y = jax.numpy.asarray(Y5)
        for x, step in [(1.7e9 + X5, 1), (np.int64(1.7e12 + 1000 * X5), 1000)]:
            fit = mf.line(x, y)
            close([fit.slope * step, fit.slope_stderr * step], [1.3, 0.37859389], 1e-5)
            close(fit.predict(x[:1] + 9 * step), [13.5], 1e-5)
            assert fit.slope.dtype == np.float32


def run_script(name, **environment):
    paths = os.pathsep.join(
        [str(ROOT / "src"), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    )
    environment = os.environ | environment | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": paths}
    result = subprocess.run(
        [sys.executable, *name], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_results_are_pytrees_whichever_is_imported_first(jax):
    for imports in ("jax, manyfit", "manyfit, jax"):
        fit = "manyfit.line([1, 2, 3], [2, 4, 7])"
        run_script(["-c", f"import {imports}; assert jax.jit(lambda fit: fit.slope)({fit}) == 2.5"])


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_sharded_batches_stay_sharded(jax, mode):
    run_script(
        [str(ROOT / "tests" / "sharding.py"), mode],
        XLA_FLAGS="--xla_force_host_platform_device_count=4",
    )


@pytest.mark.parametrize("job", ["line", "pearson", "gaps"])
def test_gradients_do_not_expand_shared_operands(jax, job):
    def loss(x, y):
        if job == "gaps":
            return mf.ols(x[:12].T, y, nan_policy="omit").stderr.sum()
        return getattr(mf, job)(x[:, None], y).r.sum()

    x = y = jax.ShapeDtypeStruct((301, 997), float)
    sizes = re.findall(r"f64\[([\d,]+)\]", str(jax.make_jaxpr(jax.grad(loss, (0, 1)))(x, y)))
    assert max(np.prod(list(map(int, size.split(",")))) for size in sizes) < 4 * x.size


@pytest.mark.parametrize("start", [np.asarray, "jax"])
def test_irls_starts_from_an_unweighted_fit(jax, rng, start):
    X, y = realistic(rng, (3,), 40, 2)
    y[:, 0] += 50

    def step(fit, _):
        weights = 1 / (1 + (y - fit.predict(X)) ** 2)
        return mf.ols(X, y, weights=weights), None

    first = expected = mf.ols(X, y)
    first = mf.ols(jax.numpy.asarray(X), y) if start == "jax" else first
    fit, _ = jax.lax.scan(step, first, length=4)
    for _ in range(4):
        expected = step(expected, None)[0]
    same_fit(fit, expected, names=("params", "stderr", "loglik", "nobs"))
    assert "Weighted" in fit.summary() and "Weighted" not in jax.device_put(first).summary()
    with pytest.raises(ValueError, match="needs weights"):
        fit.predict_interval(X, "prediction")
    lower = jax.jit(lambda fit: fit.predict_interval(X, "prediction")[0])
    assert np.isnan(lower(fit)).all() and np.isfinite(lower(first)).all()
