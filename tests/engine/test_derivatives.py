"""Higher derivatives, Jacobians, batches, and the checks that find a faulty gradient."""

from functools import partial

import mpmath
import numpy as np
import pytest

from gradwire_engine.core.errors import GraphError, NonFiniteError
from gradwire_engine.model.derivatives import JacobianQuery, jacobian, jacobian_blocks
from gradwire_engine.model.execution import explain, get_program
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.finite_differences import check_gradients
from gradwire_engine.model.queries import ForwardQuery, backward, forward
from gradwire_engine.model.settings import CallSettings
from gradwire_engine.model.steps import step
from gradwire_engine.nn.optimizers import SGD
from support.graphs import assert_close, build_model, formulas, node, value


@pytest.mark.parametrize(
    ("expr", "x", "expected"),
    [
        ("grad(jvp(grad(grad(x^6, x), x), x, 1), x)", 2, 360 * 4),
        ("hessian(x^2 + softplus(x) + sigmoid(x), x)", 0, 2.25),
        ("hessian(where(x > 0, x^1.5, x^2), x)", -1, 2),
        ("hessian(prod(x), x)", [0, 0, 3], [[0, 3, 0], [3, 0, 0], [0, 0, 0]]),
        ("hessian(logaddexp(x, 0) + binary_cross_entropy_with_logits(x, 1), x)", 0, 0.5),
        ("hessian(det(x), x)[0, 0]", [[0, 0], [0, 0]], [[0, 0], [0, 1]]),
        ("grad(digamma(x), x)", 1, np.pi**2 / 6),
        ("jacobian(x[:0], x)", [1, 2], np.zeros((0, 2))),
        ("jacobian(2, x)", [1, 2], [0, 0]),
    ],
)
def test_higher_orders(expr, x, expected):
    assert_close(value(expr, x=x), expected)


def test_a_derivative_by_a_part_needs_a_node_for_it():
    with pytest.raises(GraphError, match="y is not computed from x"):
        value("grad(sum(x^2), x[0])", x=[1, 2])


@pytest.mark.parametrize(("rows", "columns"), [(3, 5), (5, 3), (5000, 3), (3000, 2500), (2500, 3001)])
def test_a_jacobian_by_either_mode_in_any_number_of_blocks(rows, columns, rng):
    a, x = rng.standard_normal((rows, columns)), rng.standard_normal(columns) / 30
    model = build_model("sin(a @ concat(x, [last]))", {"a": a, "x": x[:-1], "last": x[-1]})
    assert_close(jacobian(model, "y", ["x", "last"], Feed()).matrix, np.cos(a @ x)[:, None] * a)


def test_a_jacobian_s_memory_is_bounded():
    model = build_model("sum(sin(x[:, None] * x), axis=0)", {"x": np.ones(1000)})
    assert get_program(model, JacobianQuery("y", ("x",), ()), Feed()).arena_size < 200e6  # all at once: 8 GB


def test_a_large_batch_runs_in_blocks(rng):
    model, points = build_model("sum(sin(k * x))", {"k": 1, "x": np.linspace(0, 1, 100_000)}), rng.random(101)
    values = forward(model, ["y", "k"], model.feed(CallSettings(inputs={"k": points}, seed=0, batch=["k"])))
    assert_close(values["y"], np.sin(points[:, None] * np.linspace(0, 1, 100_000)).sum(1), 1e-10)
    assert (values["k"] == points).all()


def test_per_example_gradients_of_a_sparse_table_share_their_rows():
    nodes = [node("table", "parameter", value=[1, 2, 3, 4], sparse=True), node("i", "input", dtype="int64")]
    model = build_model("table[i]^2", {}, nodes=nodes)
    gradient = backward(
        model, "y", None, model.feed(CallSettings(inputs={"i": [3, 1, 3]}, seed=0, batch=["i"]))
    ).gradients["table"]
    assert (gradient.rows.tolist(), gradient.values.tolist()) == ([1, 3], [[0, 8], [4, 0], [0, 8]])
    assert np.asarray(gradient).tolist() == [[0, 0, 0, 8], [0, 4, 0, 0], [0, 0, 0, 8]]


@pytest.mark.parametrize(
    ("inputs", "words"),
    [({"a": [1, 2]}, "must bring an input or a tangent"), ({"a": [1, 2], "b": [1]}, "same number of points")],
)
def test_a_wrong_batch_is_explained(inputs, words):
    model = build_model("a * b", {"a": 1, "b": 1})
    with pytest.raises(GraphError, match=words):
        forward(model, ["y"], model.feed(CallSettings(inputs=inputs, seed=0, batch=["a", "b"])))


@pytest.mark.parametrize(
    ("w", "at_fault", "words"), [("NaN", "w", "value"), (-1, "root", "value"), (0, "root", "by 'twice'")]
)
@pytest.mark.parametrize("call", ["backward", "step", "batch"])
def test_check_finite_names_the_first_node_at_fault(w, at_fault, words, call):
    model = build_model(
        "root + other", {"w": 1}, nodes=formulas(twice="2 * w", other="twice + 1", root="sqrt(twice) + 1")
    )
    model.set_optimizer(SGD())
    settings = {"inputs": {"w": [1, w]}, "batch": ["w"]} if call == "batch" else {"inputs": {"w": w}}
    feed = model.feed(CallSettings(check_finite=True, **settings))
    run = partial(step, model, "y") if call == "step" else partial(backward, model, "y", None)
    with pytest.raises(NonFiniteError, match=words) as raised:
        run(feed)
    assert raised.value.node == at_fault


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("x", [[0, 1e-9, 0.3], np.linspace(0.1, 2, 300).tolist()], ids=["few", "many"])
@pytest.mark.parametrize(
    ("expr", "ok"), [("sum(exp(x))", True), ("softmax(x)", True), ("x^2 + 0.2 * stop_gradient(x)", False)]
)
def test_check_against_finite_differences(expr, ok, x, dtype):
    assert check_gradients(build_model(expr, {"x": x}, dtype), "y", None, Feed())[0] == ok


@pytest.mark.parametrize(
    ("expr", "ok"), [("sum((x - 1)^3)", True), ("(x[1] - x[0]^2)^2", True), ("stop_gradient(x)", False)]
)
def test_check_where_the_gradient_is_zero(expr, ok):
    assert check_gradients(build_model(expr, {"x": [1, 1]}), "y", None, Feed())[0] == ok


def oscillator(steps):
    body = formulas(pull="-k^2 * x")
    ode = node(
        "ode",
        "odeint",
        state={"x": 0, "v": "k", "s": 0},
        rates={"x": "v", "v": "pull", "s": "t"},
        times="times",
        body=body,
        steps=steps,
    )
    return build_model("ode.x", {"k": 2, "times": [0, 0.4, 1.5, 1]}, nodes=[ode])


def test_odeint_is_of_fourth_order_and_has_derivatives():
    times = np.array([0, 0.4, 1.5, 1])
    coarse, fine = (abs(forward(oscillator(steps), ["y"], Feed())["y"] - np.sin(2 * times)).max() for steps in (20, 40))
    assert coarse / fine == pytest.approx(16, rel=0.1)
    answer = jacobian_blocks(oscillator(200), "y", ["k"], Feed(), outputs=["ode.s"])
    assert_close(answer.blocks["k"], times * np.cos(2 * times), 1e-8)
    assert_close(answer.values["ode.s"], times**2 / 2)


@pytest.mark.parametrize(
    "formula", ["exp(-x^2/2) * sin(3*x) / (1 + x^2)", "log(1 + x) * tanh(x) + sqrt(x)", "x^x / atan(2*x)"]
)
def test_derivatives_of_high_order_are_right_and_stay_small(formula):
    orders = {f"d{k + 1}": f"grad(sum(d{k}), x)" for k in range(8)}
    model = build_model("d8", {"x": np.array([0.3, 0.5])}, nodes=formulas(d0=formula, **orders))
    function = eval(f"lambda x: {formula.replace('^', '**')}", dict(vars(mpmath)))
    with mpmath.workdps(40):
        exact = [mpmath.diff(function, x, 8) for x in (0.3, 0.5)]
    assert_close(forward(model, ["y"], Feed())["y"], exact, 1e-9)
    assert explain(model, ForwardQuery(("y",)), Feed()).primitives.count("\n") < 5000


def test_a_second_derivative_does_not_come_to_depend_on_an_equal_node():
    """`c` equals the slope of `s`, but only the product `c * s` uses it."""
    nodes = formulas(c="cos(x)", s="sin(x)", first="grad(c * s, x)", second="grad(first, x)")
    assert_close(forward(build_model("grad(second, c)", {"x": 0.4}, nodes=nodes), ["y"], Feed())["y"], -np.sin(0.4))
