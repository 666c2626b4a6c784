"""PyTorch's modules come in, train as they do there, and go out again."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradwire as gw
from gradwire.adapters.torch import load
from support.graphs import assert_close, gradient, value
from support.onnx_models import runtime

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning", "ignore::DeprecationWarning")

MODULES = {
    "images": lambda: (
        nn.Sequential(
            *(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Hardswish(), nn.MaxPool2d(3, 2, ceil_mode=True)),
            *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.AvgPool2d(3, 2, 1), nn.Flatten(), nn.Linear(64, 2)),
        ),
        (3, 16, 16),
    ),
    "sequences": lambda: (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, activation="gelu"), (7, 8)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_takes_pytorch_s_steps_and_runs_in_onnx_runtime(name, tmp_path):
    torch.manual_seed(0)
    module, shape = MODULES[name]()
    next(module.parameters()).requires_grad_(False)
    x = torch.randn(5, *shape)
    with gw.connect() as client:
        session = load(client, module, x[:2])
        assert module.training
        (argument,) = (key for key, info in session.describe().nodes.items() if info.op == "input")
        groups = [{"parameters": ["*bias"], "lr": 0.03, "momentum": 0.5}]
        session.set_optimizer(gw.optim.SGD(lr=0.01, groups=groups))
        biases, weights = ([p for k, p in module.named_parameters() if k.endswith("bias") == flag] for flag in (1, 0))
        peer = torch.optim.SGD([{"params": biases, "lr": 0.03, "momentum": 0.5}, {"params": weights}], 0.01)
        for _ in range(3):
            session.step(gw.mean(gw.sin(session["output"])), inputs={argument: x.numpy()})
            peer.zero_grad()
            module.eval()(x).sin().mean().backward()
            peer.step()
        session.export(tmp_path / "model.onnx", "output")
    assert_close(runtime((tmp_path / "model.onnx").read_bytes())(**{argument: x.numpy()})[0], module(x).detach(), 1e-5)


def test_an_embedding_keeps_its_padding():
    with gw.connect() as client:
        session = load(client, nn.Sequential(nn.Embedding(3, 1, padding_idx=0)), torch.tensor([0, 1]))
        gradients = session.backward("output", cotangent=1, inputs={"input": [0, 1, 1]}).gradients
    assert gradients["0.weight"].tolist() == [[0], [2], [0]]


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("is_soft", [False, True])
def test_class_weights_and_a_class_axis(smoothing, reduction, is_soft, rng):
    x, weight = rng.normal(size=(3, 4, 5)), rng.uniform(0.5, 2, 4)
    labels = rng.random((3, 4, 5)) if is_soft else rng.choice([-100, 0, 1, 2, 3], (3, 5))
    expected = F.cross_entropy(*map(torch.tensor, (x, labels, weight)), label_smoothing=smoothing, reduction=reduction)
    expr = f"cross_entropy(x, labels, weight, axis=1, label_smoothing={smoothing}, reduction='{reduction}')"
    assert_close(value(expr, x=x, labels=labels, weight=weight), expected)


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("settings", [(2, 2, 0), (3, 2, 1), (2, 2, 1), (2, 3, 0), (4, 3, 2)])
def test_ceil_mode(kind, settings, rng):
    x = torch.tensor(rng.normal(size=(1, 2, 7, 8)), requires_grad=True)
    expected = getattr(F, f"{kind}_pool2d")(x, *settings, ceil_mode=True)
    expr = "{}_pool2d(x, kernel_size={}, stride={}, padding={}, ceil_mode=true)".format(kind, *settings)
    assert_close(value(expr, x=x.detach().numpy()), expected.detach())
    assert_close(gradient(expr, x.detach().numpy()), torch.autograd.grad(expected.sum(), x)[0])
