import jax
import numpy as np
import pytest
import torch
from jax.test_util import check_grads

from gradwire.adapters.jax import function as jax_function
from gradwire.adapters.torch import function as torch_function
from gradwire_server.sessions.tapes import MAX_TAPES
from support.graphs import formulas, node
from support.pages import ROOT, check_python

NODES = [
    node("x", "input", shape=["n", 3]),
    node("rows", "input", shape=["k"], dtype="int64"),
    node("w", "parameter", value=np.ones((3, 2)), sparse=True),
    *formulas(y="tanh(x @ w)[rows]", noisy="dropout(x^2, p=0.5)"),
]


@pytest.fixture
def session(client):
    with client.session(NODES) as opened:
        yield opened


def test_pytorch_s_checker_passes(session, rng):
    f = torch_function(session, "y", ["x", "rows", "w"])
    x, w = (torch.tensor(rng.random(shape), requires_grad=True) for shape in ((4, 3), (3, 2)))
    assert torch.autograd.gradcheck(f, (x, torch.tensor([3, 0, 3]), w))


def test_a_float32_model_gets_its_own_gradients_through_it(session):
    f, layer, x = torch_function(session, "y", ["x", "rows"]), torch.nn.Linear(5, 3), torch.randn(4, 5)
    found = torch.autograd.grad(f(layer(x), [1, 2]).sum(), layer.weight)
    torch.testing.assert_close(
        found, torch.autograd.grad(torch.tanh(layer(x) @ torch.ones(3, 2))[1:3].sum(), layer.weight)
    )


def test_backward_is_that_of_the_forward_pass_whatever_has_changed_since(session):
    x = torch.full((1, 3), 0.1, dtype=torch.float64, requires_grad=True)
    y = torch_function(session, "y", ["x", "rows"])(x, [0])
    session.assign({"w": np.zeros((3, 2))})
    y.sum().backward()
    np.testing.assert_allclose(x.grad, 2 / np.cosh(0.3) ** 2)


def test_more_calls_than_there_are_tapes_keep_their_draws(session):
    f, x = torch_function(session, "noisy", "x", training=True), torch.ones(5, 3, requires_grad=True)
    total = sum(f(x) for _ in range(MAX_TAPES + 5))
    total.sum().backward()
    torch.testing.assert_close(x.grad, 2 * total)
    with pytest.raises(RuntimeError, match="differentiable once"):
        torch.autograd.grad(f(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("is_wide", [False, True])
def test_jax_s_checker_passes_under_jit_and_vmap(session, rng, is_wide):
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", is_wide)  # its callbacks run on other threads, which see only this setting
    try:
        f, rows = jax_function(session, "y", ["x", "rows", "w"]), np.array([3, 0, 3])
        x, w = jax.numpy.asarray(rng.random((4, 3))), jax.numpy.asarray(rng.random((3, 2)))
        check_grads(jax.jit(lambda x, w: f(x, rows, w)), (x, w), order=1, modes=["rev"])
        ours, theirs = (
            jax.jit(jax.vmap(jax.grad(lambda w, g=g: g(x, rows, w).sum())))(jax.numpy.stack([w, -w / 2]))
            for g in (f, lambda x, rows, w: jax.numpy.tanh(x @ w)[rows])
        )
        np.testing.assert_allclose(ours, theirs, 1e-12 if is_wide else 1e-5)
    finally:
        jax.config.update("jax_enable_x64", before)


@pytest.mark.parametrize("page", ["adapters.md", "onnx.md"])
def test_the_manual_s_examples_run(page, url, tmp_path):
    check_python(ROOT / "docs" / page, "python3", url, tmp_path)
