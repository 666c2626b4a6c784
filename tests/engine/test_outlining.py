"""Repeated layers are compiled once, and layers that only look alike keep their own meaning."""

import numpy as np
import pytest

from gradwire_engine.core.errors import GradwireError
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.execution import explain
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import ForwardQuery, backward, forward
from support.graphs import assert_close, formulas, leaves, node

LAYER = {
    "n{k}": "(h{k} - mean(h{k}, axis=-1, keepdims=True)) / sqrt(mean(h{k}^two, axis=-1, keepdims=True) + 0.1)",
    "a{k}": "softmax(n{k} @ n{k}.T + bias) @ n{k}",
    "h{next}": "h{k} + tanh(a{k} @ w{k})",
}
DEPTH = 6


def network(rng, **changes):
    layers = {name.format(k=k, next=k + 1): expr.format(k=k) for k in range(DEPTH) for name, expr in LAYER.items()}
    weights = leaves({f"w{k}": rng.standard_normal((5, 5)) for k in range(DEPTH)})
    shared = [node("two", "astype", 2, dtype="float64"), *formulas(bias="sum(h0, axis=1) / 9")]
    inputs = [node("h0", "input", shape=["rows", 5]), node("i", "input", value=np.array([0]), dtype="int64")]
    return Model(Graph([*inputs, *weights, *shared, *formulas(**layers | changes)]))


def assert_right(model, outputs, rng):
    """A program with `check_finite` expands each node by itself."""
    inputs = {"h0": rng.standard_normal((7, 5))}
    found, expected = (forward(model, outputs, Feed(inputs, check_finite=flag)) for flag in (False, True))
    for name in outputs:
        assert_close(found[name], expected[name])
    return explain(model, ForwardQuery(tuple(outputs)), Feed(inputs)).primitives


def test_equal_layers_are_compiled_once(rng):
    primitives = assert_right(network(rng), ["h6"], rng)
    assert (primitives.count("Call("), primitives.count("MatMul"), primitives.count("pow")) == (DEPTH, 3, 0)


def test_values_within_the_layers_can_be_asked_for(rng):
    assert assert_right(network(rng), ["h6", "a2", "n4", "h1", "two"], rng).count("Call(") == DEPTH


@pytest.mark.parametrize(
    "change",
    [
        {"h4": "h3 + tanh(a2 @ w3)"},
        {"h4": "a3 + tanh(a3 @ w3)"},
        {"h4": "h3 + sin(a3 @ w3)"},
        {"a5": "softmax(n5 @ n5.T + bias, axis=0) @ n5"},
        {"n3": LAYER["n{k}"].format(k=3).replace("0.1", "0.2")},
        {"three": "astype(3, dtype='float64')", "n0": LAYER["n{k}"].format(k=0).replace("h0^two", "abs(h0)^three")},
        {"y": "h6 + grad(sum(h6), n3)"},
    ],
)
def test_a_layer_that_differs_keeps_its_own_meaning(change, rng):
    assert_right(network(rng, **change), ["y" if "y" in change else "h6"], rng)


def test_each_layer_draws_its_own_random_numbers(rng):
    noisy = {f"h{k + 1}": f"h{k} + tanh(a{k} @ w{k}) * random_uniform(shape=[5])" for k in range(DEPTH)}
    assert "Call(" not in assert_right(network(rng, **noisy), ["h6"], rng)


def test_a_failure_names_its_own_layer(rng):
    picking = {f"h{k + 1}": f"h{k} + tanh(a{k} @ w{k})[{'j' if k == 4 else 'i'}]" for k in range(DEPTH)}
    with pytest.raises(GradwireError, match="h5"):
        forward(network(rng, j="i + 99", **picking), ["h6"], Feed({"h0": np.ones((3, 5))}))


def test_gradients_are_taken_through_the_layers_themselves(rng):
    model, feed = network(rng, y="sum(h6)"), Feed({"h0": rng.standard_normal((7, 5))})
    assert_close(backward(model, "y", ["n3"], feed).values["y"], forward(model, ["y"], feed)["y"])


def test_equal_calls_may_have_different_numbers_of_results(rng):
    tall = [f"t{k}" for k in range(DEPTH)]
    layers = {f"h{k + 1}": f"h{k} + tanh(a{k} @ chunks(t{k}, shape=[5, 5])[0])" for k in range(DEPTH)}
    model = network(rng, **layers, **dict.fromkeys(tall, "w0"))
    tables = leaves({name: rng.standard_normal((15 if name == "t3" else 10, 5)) for name in tall})
    assert_right(model.with_graph(model.graph.with_changed_nodes(tables)), ["h6"], rng)
