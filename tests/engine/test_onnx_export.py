"""Graphs as ONNX models, which ONNX Runtime runs at sizes other than those at which they were written."""

import numpy as np
import pytest

from gradwire_engine.core.errors import GraphError
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.model import Model
from gradwire_engine.onnx.writer import write_model
from support.graphs import assert_close, formulas, node
from support.onnx_models import compute, load, runtime

X = node("x", "input", shape=["n", 4])
W = node("w", "parameter", shape=[4, 4], init={"kind": "normal"})
IMAGES = node("x", "input", shape=["n", 2, "height", "width"])
SEQUENCES = node("x", "input", shape=["n", "time", 4])
ROWS = [(1, 4), (6, 4), (75, 4)]
HALVE = {"carry": {"h": "x"}, "next": {"h": "g"}, "condition": "more"}


def with_gradient(nodes, dtype="float64"):
    return Model(Graph([*nodes, *formulas(slope="grad(sum(sin(y)), x)")], dtype))


@pytest.mark.parametrize(
    ("nodes", "shapes"),
    [
        ([X, W, *formulas(y="gelu(x @ w) - mean(x, axis=0) / size(x) + var(concat(x, x^2), correction=1)")], ROWS),
        (
            [X, *formulas(y="cumsum(flip(x, axis=0)) * x[-1] + eye(n=n) @ sort(x, axis=0) + arange(stop=n)[:, None]")],
            ROWS,
        ),
        ([X, *formulas(y="concat(diff(x, axis=0), x[::2], pad(x, widths=[[1, 2], [0, 0]], mode='edge'))")], ROWS[1:]),
        ([X, *formulas(y="x / (sum(ones_like(x)) + 0.1)")], ROWS),
        ([X, *formulas(y="cond(sum(x) > 0, exp(x), atan(x))")], ROWS),
        (
            [
                X,
                node("r", "while_loop", **HALVE, body=formulas(g="sin(h) / 2", more="max(abs(h)) > 0.1")),
                *formulas(y="r.h"),
            ],
            ROWS,
        ),
        ([node("x", "input", shape=[None, 4]), *formulas(y="softmax(x, axis=0)")], ROWS),
        ([SEQUENCES, node("y", "LSTM", "x", hidden_size=3, bidirectional=True)], [(1, 1, 4), (3, 70, 4)]),
        ([SEQUENCES, node("y", "TransformerEncoderLayer", "x", nhead=2, is_causal=True)], [(1, 1, 4), (2, 7, 4)]),
        (
            [
                IMAGES,
                node("c", "Conv2d", "x", out_channels=3, kernel_size=3, stride=2, padding=1),
                *formulas(y="mean(max_pool2d(relu(c), kernel_size=2), axis=[2, 3])"),
            ],
            [(1, 2, 8, 5), (2, 2, 13, 70)],
        ),
    ],
)
def test_a_value_and_its_gradient_at_any_size(nodes, shapes, rng):
    model = with_gradient(nodes)
    run = runtime(write_model(model, ["y", "slope"]))
    for shape in shapes:
        x = rng.standard_normal(shape)
        for actual, expected in zip(run(x=x), compute(model, ["y", "slope"], x=x), strict=True):
            assert_close(actual, expected, 1e-10)


def test_a_convolution_is_one_operator(rng):
    layer = node("y", "Conv2d", "x", out_channels=4, kernel_size=[3, 2], stride=[2, 1], dilation=[1, 2], groups=2)
    model, x = Model(Graph([IMAGES, layer], "float32")), rng.standard_normal((3, 2, 8, 7), np.float32)
    content = write_model(model, ["y"])
    assert b"Conv" in content
    assert_close(runtime(content)(x=x), compute(model, ["y"], x=x), 1e-5)


def test_a_tail_and_a_nan_survive():
    model = Model(Graph([X, *formulas(y="log(sigmoid(x[0]))", top="max(x, axis=1)")], "float32"))
    tail, top = runtime(write_model(model, ["y", "top"]))(x=np.float32([[-16, -20, -60, 30], [1, np.nan, 2, 0]]))
    assert_close(tail, [-16, -20, -60, 0], 1e-6)
    np.testing.assert_array_equal(top, [30, np.nan])


def test_what_went_out_comes_in_again(rng):
    model, x = with_gradient([X, W, *formulas(y="tanh(x @ w) - mean(x, axis=0)")]), rng.standard_normal((3, 4))
    again = load(write_model(model, ["y", "slope"]))
    assert again.graph.trainable == ("w",)
    assert_close(compute(again, ["y", "slope"], x=x), compute(model, ["y", "slope"], x=x))


@pytest.mark.parametrize(
    ("expr", "shape", "words"),
    [("x[:100]", (101, 4), "must be at most"), ("x[astype(9 + x[0, 0], dtype='int64')]", (3, 4), "out of range")],
)
def test_an_exported_model_fails_where_it_would_be_wrong(expr, shape, words):
    run = runtime(write_model(Model(Graph([X, *formulas(y=expr)])), None))
    with pytest.raises(Exception, match=words):
        run(x=np.ones(shape))


def test_a_size_that_decides_the_form_must_be_fixed():
    model = Model(Graph([X, *formulas(y="prod(x, axis=0)")]))
    with pytest.raises(GraphError, match="sizes=n:"):
        write_model(model, ["y"])
    assert_close(runtime(write_model(model, ["y"], {"n": 3}))(x=np.full((3, 4), 2.0))[0], np.full(4, 8))


@pytest.mark.parametrize(("expr", "word"), [("cholesky(w)", "Cholesky"), ("lgamma(x)", "lgamma")])
def test_what_onnx_lacks_is_refused_by_name(expr, word):
    with pytest.raises(GraphError, match=word) as error:
        write_model(Model(Graph([X, W, *formulas(y=expr)])), ["y"])
    assert error.value.code == "unsupported"
