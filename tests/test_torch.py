"""A fit inside PyTorch: autograd, torch.func, compiling and reduced precision."""

import pickle

import numpy as np
import pytest
from derivatives import OUTPUTS, directional, point
from helpers import X5, Y5, close, exact, realistic, same_fit

import manyfit as mf

pytestmark = [
    pytest.mark.torch,
    # PyTorch's own forward mode and compiler still use TorchScript.
    pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning"),
]


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.mark.parametrize("name", OUTPUTS)
def test_derivatives_of_two_orders_in_both_modes(torch, rng, name):
    function, (arrays, directions) = OUTPUTS[name], point(rng)
    tensors = tuple(torch.tensor(array, requires_grad=True) for array in arrays)
    _, forward = torch.func.jvp(function, tensors, tuple(map(torch.tensor, directions)))
    close(forward, directional(function, arrays, directions, 1e-4), 1e-6, 1e-8)
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True, atol=1e-4)


def test_every_entry_of_the_jacobian_and_the_hessian(torch, rng):
    def function(X, y, weights):
        fit = mf.ols(X, y, weights=weights)
        return fit.params, fit.stderr, fit.r2

    tensors = [torch.tensor(array[0, :6], requires_grad=True) for array in point(rng)[0]]
    assert torch.autograd.gradcheck(
        function, tensors, check_forward_ad=True, check_batched_grad=False
    )
    assert torch.autograd.gradgradcheck(function, tensors)


@pytest.mark.parametrize("name", ["dense", "robust", "grouped", "rolling", "wide-ridge"])
def test_vmap_and_grad_compose(torch, rng, name):
    def loss(X, y, weights):
        return OUTPUTS[name](X, y, weights).nan_to_num().sum()

    (X, y, weights), (other, *_) = (map(torch.tensor, part) for part in point(rng))
    # The second is nearly aliased, and takes the fallback.
    designs = torch.stack([X, X[..., :1] + 1e-3 * other])
    mapped = torch.func.vmap(torch.func.grad_and_value(loss), (0, None, None))(designs, y, weights)
    for i, design in enumerate(designs):
        value = loss(design.requires_grad_(), y, weights)
        close(mapped[1][i], value, 1e-8)
        close(mapped[0][i], *torch.autograd.grad(value, design), 1e-6)


def test_a_backward_pass_in_blocks(torch, rng, monkeypatch):
    X, y, weights = (
        torch.tensor(a, requires_grad=True) for a in (*realistic(rng, (7,), 9, 2), rng.random(9))
    )

    def gradients():
        loss = mf.ols(X, y, weights=weights).stderr.sum() + mf.ols(X[0], y).params.sum()
        return torch.autograd.grad(loss, (X, y, weights))

    expected = gradients()
    monkeypatch.setattr("manyfit._backends.torch_autograd.BLOCK_BYTES", 1)
    for pair in zip(gradients(), expected, strict=True):
        close(*pair)


def test_flagged_fits_and_removed_rows_do_not_spoil_gradients(torch, rng):
    X, y, weights = rng.normal(size=(6, 8, 2)), rng.normal(size=(6, 8)), np.ones((6, 8))
    X[0, 0], weights[0, 0], X[2, :, 1], y[3], X[4, 1], weights[5] = (
        np.nan,
        0,
        X[2, :, 0],
        2,
        np.inf,
        0,
    )
    tensors = [torch.tensor(array, requires_grad=True) for array in (X, y, weights, X[1])]
    for X, y, weights in (tensors[:3], [tensor.detach() for tensor in tensors[:3]]):
        fit = mf.ols(X, y, weights=weights)
        values = fit.stderr.sum(-1) + fit.pvalue[:, 1] + fit.predict(tensors[3]).sum(-1)
        torch.where(fit.ok, values, 0).sum().backward()
        assert fit.ok.tolist() == [True, True] + [False] * 4
        assert all(tensor.grad.isfinite().all() for tensor in tensors)
    assert not tensors[0].grad[0, 0].any() and not tensors[0].grad[2:].any()


@pytest.mark.parametrize("lowered", ["autocast", "setting"])
def test_reduced_precision_does_not_reach_a_fit(torch, rng, lowered):
    X, y = (torch.tensor(np.float32(rng.normal(size=n))) for n in [(3, 200, 40), (3, 200)])

    def step():
        fit = mf.ols(features := X.clone().requires_grad_(), y, cov_type="HC1")
        values = torch.cat([fit.stderr, fit.predict(features)], -1)
        return values, *torch.autograd.grad(values.square().sum(), features)

    expected = step()
    torch.set_float32_matmul_precision("medium" if lowered == "setting" else "highest")
    try:
        with torch.autocast("cpu", enabled=lowered == "autocast"):
            actual = step()
    finally:
        torch.set_float32_matmul_precision("highest")
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == torch.float32
        close(ours, theirs, 1e-4, 1e-4 * float(theirs.detach().abs().max()))


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_a_compiled_model_gives_the_same_values(torch, rng):
    def model(X, y, scale):
        fit = mf.ridge(torch.tanh(X * scale), y, 0.5)
        return fit.predict(X[:, :2]).sum() + mf.ols(X * scale, y).pvalue.sum()

    X, y = (torch.tensor(array) for array in point(rng)[0][:2])
    scale, compiled = (
        torch.tensor(0.3, dtype=X.dtype, requires_grad=True),
        torch.compile(model, backend="aot_eager"),
    )
    for rows in (12, 9):
        values = [function(X[:, :rows], y[:, :rows], scale) for function in (compiled, model)]
        close(*values, 1e-12)
        close(*(torch.autograd.grad(value, scale)[0] for value in values), 1e-10)


def test_cpu_tensors_reach_numba_s_kernels_without_a_copy(torch, rng, monkeypatch):
    from manyfit._kernels.on_numba import dense

    def recording(model, data, *rest, real=dense._sums):
        addresses.append(data.x[0].values.ctypes.data)
        return real(model, data, *rest)

    monkeypatch.setattr("manyfit._backends.FEWEST_FOR_NUMBA", 0)
    monkeypatch.setattr(dense, "_sums", recording)
    X, y = realistic(rng, (20,), 30, 2)
    for tensor in (torch.tensor(X), torch.tensor(X, requires_grad=True)):
        addresses = []
        same_fit(mf.ols(tensor, y)[3], exact(X[3], y[3]), names=("params", "stderr"))
        assert addresses[0] == tensor.data_ptr()


@pytest.mark.parametrize("wanted", [False, True])
def test_types_and_parameters(torch, wanted):
    y = torch.nn.Parameter(torch.tensor(Y5, dtype=torch.float32), requires_grad=wanted)
    for dtype in (torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.float64):
        fit = pickle.loads(pickle.dumps(mf.line(torch.tensor(X5).to(dtype), y)))
        assert fit.slope.dtype == (dtype if dtype == torch.float64 else torch.float32)
        assert fit.slope.requires_grad == wanted and "1.3" in fit.summary() and "1.3" in repr(fit)
    assert mf.line(torch.arange(3), [1, 2, 4]).slope.dtype == torch.get_default_dtype()
    with torch.inference_mode():
        close(mf.line(X5, y).predict([1]), [1.8], 1e-6)
    with pytest.raises(TypeError, match="to_dense"):
        mf.ols(torch.eye(5).to_sparse(), y)
