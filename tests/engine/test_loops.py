"""The loop nodes, `scan` and `odeint`: their values, derivatives, carried types and errors."""

import re

import numpy as np
import pytest

from gradwire_engine.core.errors import GraphError
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.derivatives import hessian
from gradwire_engine.model.execution import get_program
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import BackwardQuery, backward, forward
from gradwire_engine.model.settings import CallSettings
from gradwire_engine.model.steps import step
from gradwire_engine.nn.optimizers import SGD
from support.graphs import assert_close, build_model, central_difference, formulas, node

BODIES = [
    ("tanh(h @ w + x)", "h"),
    ("h * sin(w[0]) + x * c", "c + h"),
    ("c", "h + x @ w.T"),
    ("x", "w[1] * w[2]"),
    ("h + w[[0, 2, 0]] @ c", "c * sum(x)"),
    ("(h[:, None] * x[None] @ w @ w)[0]", "stop_gradient(h) + c / 2"),
]


@pytest.mark.parametrize("length", [1, 2, 7])
@pytest.mark.parametrize(("next_h", "next_c"), BODIES)
def test_a_loop_equals_its_unrolled_self(next_h, next_c, length, rng):
    values = {
        name: rng.standard_normal(shape) for name, shape in {"h0": 3, "c0": 3, "w": (3, 3), "xs": (length, 3)}.items()
    }
    body = formulas(h2=next_h, c2=next_c)
    loop = node(
        "loop",
        "scan",
        carry={"h": "h0", "c": "c0"},
        each={"x": "xs"},
        body=body,
        next={"h": "h2", "c": "c2"},
        collect=["h2", "x"],
    )
    looped = build_model("sum(sin(loop.h2 * loop.x)) + loop.h @ loop.c", values, nodes=[loop])

    def at(step, expr):
        return re.sub(r"\b([hc])\b", rf"\g<1>{step}", re.sub(r"\bx\b", f"xs[{step}]", expr))

    iterations = {f"{name}{k + 1}": at(k, expr) for k in range(length) for name, expr in (("h", next_h), ("c", next_c))}
    stacked = ", ".join(f"h{k + 1}" for k in range(length))
    unrolled = build_model(f"sum(sin([{stacked}] * xs)) + h{length} @ c{length}", values, nodes=formulas(**iterations))
    actual, expected = (backward(model, "y", None, Feed()) for model in (looped, unrolled))
    assert_close(actual.values["y"], expected.values["y"], 1e-10)
    second = (hessian(model, "y", None, Feed()).matrix for model in (looped, unrolled))
    assert_close(*second, 1e-9)
    for name in values:
        assert_close(actual.gradients[name], expected.gradients[name], 1e-10)


def powers(length):
    loop = node("loop", "scan", carry={"p": 1}, length=length, body=formulas(q="p * x"), next={"p": "q"})
    return build_model("sum(loop.p)", {"x": [2, 3]}, nodes=[loop, node("t", "input", shape=["n"])])


@pytest.mark.parametrize("length", [0, 1, 5])
def test_the_length_may_be_a_named_size_and_a_first_value_a_number(length):
    model = powers("n")
    result = backward(model, "y", None, model.feed(CallSettings(inputs={"t": np.zeros(length)}, seed=0)))
    assert result.values["y"] == 2**length + 3**length
    assert_close(result.gradients["x"], length * np.array([2.0, 3.0]) ** (length - 1))


def test_the_program_does_not_grow_with_the_length():
    short, long = (
        get_program(powers(length), BackwardQuery("y", ("x",), (), None), Feed()) for length in (100_003, 500_009)
    )
    assert len(short.kernels) == len(long.kernels)


def test_loops_nest():
    inner = node(
        "inner", "scan", carry={"s": "total"}, each={"v": "row"}, body=formulas(s2="s * k + v"), next={"s": "s2"}
    )
    outer = node("outer", "scan", carry={"total": 0}, each={"row": "m"}, body=[inner], next={"total": "inner.s"})
    result = backward(build_model("outer.total", {"m": [[1, 2], [3, 4]], "k": 10}, nodes=[outer]), "y", None, Feed())
    assert (result.values["y"], result.gradients["k"]) == (1234, 343)
    assert result.gradients["m"].tolist() == [[1000, 100], [10, 1]]


def test_a_body_declares_parameters_for_the_whole_graph_and_draws_in_each_iteration():
    body = [node("fc", "Linear", "h", out_features=2), node("noise", "random_normal")]
    loop = node("loop", "scan", carry={"h": "x"}, length=50, body=body, next={"h": "fc"}, collect=["noise"])
    model = Model(Graph([node("again", "Linear", "x", share="fc"), loop, node("x", "input", value=[1, 2])]))
    assert model.graph.trainable == ("fc.weight", "fc.bias")
    assert len(set(forward(model, ["loop.noise"], Feed())["loop.noise"])) == 50


def test_an_index_that_fails_in_a_late_iteration_changes_nothing():
    loop = node("loop", "scan", carry={"s": 0}, each={"i": "ids"}, body=formulas(t="s + w[i]"), next={"s": "t"})
    model = build_model("loop.s", {"w": [1, 2], "ids": np.array([0, 1, 2])}, nodes=[loop])
    model.set_optimizer(SGD(lr=1))
    with pytest.raises(GraphError, match="index 2 is out of range"):
        step(model, "y", Feed())
    assert model.read()["w"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"next": {}}, "next needs a node for the carry 'h'"),
        ({"next": {"h": "nwe"}}, "did you mean 'new'"),
        ({"length": None}, "a sequence in each, or a length"),
        ({"each": {"v": "x"}}, "must agree, got [3, 2]"),
        ({"body": formulas(new="concat(h, h)")}, "goes from [2] to [4]"),
        ({"colect": []}, "did you mean 'collect'"),
    ],
)
def test_a_wrong_loop_is_explained(changes, words):
    loop = node("loop", "scan", carry={"h": "x"}, length=3, body=formulas(new="2 * h"), next={"h": "new"})
    with pytest.raises(GraphError, match=re.escape(words)):
        Graph([node("x", "input", shape=[2]), loop | changes])


def test_a_counter_can_index():
    loop = node(
        "loop",
        "scan",
        carry={"k": 0, "s": 0},
        length=3,
        body=formulas(k2="k + 1", s2="10 * s + w[k]"),
        next={"k": "k2", "s": "s2"},
    )
    assert forward(build_model("loop.s", {"w": [1, 2, 3]}, nodes=[loop]), ["y"], Feed())["y"] == 123


@pytest.mark.parametrize("order", [list, reversed])
def test_only_the_carries_that_an_index_needs_are_integers(order):
    carry = dict(order([("i", 0), ("stride", 1), ("factorial", 1), ("total", 0)]))
    body = formulas(i2="i + stride", factorial2="factorial * i2", total2="total + c[i] * x^i / factorial")
    following = {name: name if name == "stride" else f"{name}2" for name in carry}
    loop = node("loop", "scan", carry=carry, length=40, body=body, next=following)
    model = build_model("loop.total", {"x": 10, "c": np.ones(40)}, nodes=[loop])
    assert forward(model, ["y"], Feed())["y"] == pytest.approx(np.exp(10))
    assert {name for name in carry if model.graph[f"loop.{name}"].dtype == "int64"} == {"i", "stride"}


def test_backward_through_the_jacobian_of_a_loop_with_several_states():
    rates = {"rates": {"u": "du", "v": "dv"}, "body": formulas(du="-k * u", dv="k * u - m * v")}
    path = node("path", "odeint", times="t", state={"u": 1, "v": 0}, steps=2, **rates)
    model = build_model(
        "sum(jacobian(path.v, m)^2)", {"k": 0.5, "m": 0.2}, nodes=[node("t", "constant", value=[0, 1, 2]), path]
    )
    slope = central_difference(
        lambda k: forward(model, ["y"], model.feed(CallSettings(inputs={"k": k}, seed=0)))["y"], 0.5, 1
    )
    assert_close(backward(model, "y", None, Feed()).gradients["k"], slope, 1e-8)


def test_widening_passes_along_many_carries():
    loop = node(
        "loop",
        "scan",
        carry=dict.fromkeys("abcde", 0),
        length=6,
        body=formulas(n="a + w"),
        next=dict(zip("abcde", "nabcd", strict=True)),
    )
    assert forward(build_model("loop.e", {"w": [1, 2]}, nodes=[loop]), ["y"], Feed())["y"].tolist() == [2, 4]


def test_nested_loops_in_a_batch_and_to_second_order():
    body = formulas(da="-a", db="a - w * b")
    ode = node("ode", "odeint", state={"a": 1, "b": 0}, rates={"a": "da", "b": "db"}, times="ts", body=body, steps=100)
    exact = formulas(exact="(exp(-1) - exp(-w)) / (w - 1)")
    model = build_model("ode.b[1] + 0 * ode.a[1]", {"w": 2, "ts": [0, 1]}, nodes=[ode, *exact])
    points = model.feed(CallSettings(inputs={"w": [2, 3]}, seed=0, batch=["w"]))
    actual, expected = (hessian(model, name, ["w"], points) for name in ("y", "exact"))
    assert_close(actual.matrix, expected.matrix, 1e-7)
    assert_close(actual.values["y"], expected.values["exact"], 1e-7)


def test_a_derivative_by_another_result_of_the_loop_is_rejected():
    loop = node("loop", "scan", carry={"h": "w"}, length=2, body=formulas(n="h * w"), next={"h": "n"}, collect=["n"])
    with pytest.raises(GraphError, match="not computed from"):
        build_model("grad(loop.h, loop.n)", {"w": 2}, nodes=[loop])
