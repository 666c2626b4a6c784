"""Unrolled kernels, which small tensors get inside loops, beside the same formulas outside any loop."""

import numpy as np
import pytest

from gradwire_engine.codegen.machine import VectorUnit
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.queries import backward, forward
from support.graphs import assert_close, build_model, formulas, node, value

LENGTH = 17
STEPS = [
    "tanh(h @ w + v)",
    "softmax(h + w, axis=0) * v",
    "logaddexp(h.T, w[::-1]) / 3 - mean(h, axis=0)",
    "concat(h[1:] * v, sin(h[:1]) + sum(w * eye(n=3)))",
    "solve(w + 4 * eye(n=3), h) + cholesky(h @ h.T + eye(n=3)) / 4",
    "where(h > v, atan(h), w[argmax(h[0])]) + max(h, axis=1) / 9",
    "pad(h[::2, 1:], widths=[[1, 0], [0, 1]]) * 0.9 + cumsum(w, axis=1) * v",
]


@pytest.mark.parametrize(("dtype", "vectors"), [("float64", VectorUnit(32, 16)), ("float32", VectorUnit(16, 16))])
@pytest.mark.parametrize("step", STEPS)
def test_a_loop_equals_its_iterations_written_out(step, dtype, vectors, rng):
    values = {"h0": rng.normal(size=(3, 3)), "w": rng.normal(size=(3, 3)) / 2, "vs": rng.normal(size=LENGTH)}
    values = {name: x.astype(dtype) for name, x in values.items()}
    loop = node("L", "scan", carry={"h": "h0"}, each={"v": "vs"}, body=formulas(g=step), next={"h": "g"}, collect=["g"])
    written_out = [node("f", "function", args=["h", "v"], expr=step)]
    written_out += formulas(**{f"h{k + 1}": f"f(h{k}, vs[{k}])" for k in range(LENGTH)})
    looped, plain = (
        backward(build_model(total, values, dtype, nodes, vectors), "y", None, Feed())
        for total, nodes in (("sum(L.h^2) + sum(L.g[3])", [loop]), (f"sum(h{LENGTH}^2) + sum(h4)", written_out))
    )
    for name, expected in {**plain.values, **plain.gradients}.items():
        assert_close({**looped.values, **looped.gradients}[name], expected, 1e-10 if dtype == "float64" else 2e-3)


@pytest.mark.parametrize("size", [1, 2, 7, 16, 40])
def test_small_and_large_systems_agree_with_lapack(size, rng):
    a, b = rng.normal(size=(size, size)), rng.normal(size=(size, 2))
    a[0, 0] = size == 1  # This forces a swap of rows.
    assert_close(value("solve(a, b)", a=a, b=b), np.linalg.solve(a, b), 1e-9)
    positive = a @ a.T + np.eye(size)
    assert_close(value("cholesky(a)", a=positive), np.linalg.cholesky(positive))
    assert_close(value("solve_triangular(a, b, lower=True)", a=positive, b=b), np.linalg.solve(np.tril(positive), b))
    assert np.isnan(value("solve(0 * a, b)", a=a, b=b)).all()
    assert np.isnan(value("cholesky(-a)", a=positive)).all()


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("step", ["solve(a, b)", "cholesky(a)", "solve_triangular(a, b, lower=False)"])
def test_tiny_systems_in_a_loop_fail_and_succeed_as_outside_one(step, size, rng):
    a, b = rng.normal(size=(LENGTH, size, size)), rng.normal(size=(LENGTH, size, 2))
    a[:8] = a[:8] @ a[:8].mT
    a[8], a[9, 0, 0], a[10, -1, -1] = 0, 0, np.nan
    loop = node("L", "scan", carry={"h": "z"}, each={"a": "A", "b": "B"}, body=formulas(g=step), next={"h": "h"})
    model = build_model("L.g", {"A": a, "B": b, "z": 0}, nodes=[loop | {"collect": ["g"]}])
    assert_close(forward(model, ["y"], Feed())["y"], value(step, a=a, b=b), 1e-8)


def test_slow_scalar_functions_that_leave_a_loop_keep_their_values(rng):
    """`exp` can be taken before the loop, and `log` and the quotient after it, but `sqrt` must stay."""
    values = {"a": np.array(0.3), "h0": np.array(1.0), "vs": rng.normal(size=100)}
    body = formulas(g="a * sqrt(h) + exp(a * v)", cost="log(g) + v^2 / h")
    loop = node("L", "scan", carry={"h": "h0"}, each={"v": "vs"}, body=body, next={"h": "g"}, collect=["cost"])

    def total(a):
        h, costs = 1.0, 0
        for v in values["vs"]:
            g = a * np.sqrt(h) + np.exp(a * v)
            h, costs = g, costs + (np.log(g) + v**2 / h) * v
        return costs + h

    model = build_model("sum(L.cost * vs) + L.h", values, nodes=[loop])
    result = backward(model, "y", ["a"], Feed())
    assert_close(result.values["y"], total(0.3))
    assert_close(result.gradients["a"], total(0.3 + 1e-30j).imag / 1e-30, 1e-11)
