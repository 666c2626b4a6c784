"""Shorthand for declaring nodes and evaluating them with the engine alone, and some shared graphs."""

from contextlib import nullcontext

import numpy as np

from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Backend, Model
from gradwire_engine.model.queries import backward, forward
from gradwire_engine.runtime.thread_pool import ThreadPool
from gradwire_engine.solvers.kinds import create_solver

POOL = ThreadPool(3)


def node(name, op, *inputs, **attributes):
    return {"name": name, "op": op, **({"inputs": list(inputs)} if inputs else {}), **attributes}


def formulas(**exprs):
    return [{"name": name, "expr": expr} for name, expr in exprs.items()]


def leaves(values):
    """Declare each value as a parameter, or as an input if it is a NumPy array of integers or booleans."""
    return [
        node(
            name,
            "input" if isinstance(value, np.ndarray) and value.dtype.kind != "f" else "parameter",
            value=value,
            **({"dtype": value.dtype.name} if isinstance(value, np.ndarray) else {}),
        )
        for name, value in values.items()
    ]


def build_model(expr, values, dtype="float64", nodes=(), vectors=None):
    """Return a model in which the node `y` is this formula."""
    return Model(Graph([*leaves(values), *nodes, *formulas(y=expr)], dtype), backend=Backend(POOL, vectors=vectors))


def value(expr, dtype="float64", **values):
    return forward(build_model(expr, values, dtype), ["y"], Feed())["y"]


def gradient(expr, x, dtype="float64"):
    return backward(build_model(expr, {"x": x}, dtype), "y", ["x"], Feed(), cotangent=1).gradients["x"]


def run_job(request, start, data=None, nodes=(), **exprs):
    """Run a job on these parameters, inputs and formulas, and return its outcome."""
    declared = [node(name, "parameter", value=x) for name, x in start.items()]
    declared += [node(name, "input", value=x, dtype=x.dtype.name) for name, x in (data or {}).items()]
    model = Model(Graph([*declared, *nodes, *formulas(**exprs)]), backend=Backend(POOL))
    return create_solver(model, request).run(nullcontext, lambda: None)


def assert_close(actual, expected, tolerance=1e-12):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol=tolerance, atol=tolerance)


def central_difference(function, x, direction, step=1e-6):
    """Estimate the derivative of `function` at `x` along `direction`."""
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


REGRESSION = [
    node("x", "input", shape=["batch", 2]),
    node("t", "input", shape=["batch"]),
    node("w", "parameter", value=[2, -1]),
    node("p", "matmul", "x", "w"),
    node("loss", "mse_loss", "p", "t"),
]
# The residuals are 1 and -2, so the loss is 2.5 and its gradient by w is x.T @ [1, -2].
ROWS = {"x": [[1, 0], [1, 3]], "t": [1, 1]}
GRADIENT = [-1, -6]

# A step of CLIMB adds 1 to w.
COUNTER, CLIMB = [node("w", "parameter", value=0), *formulas(loss="-w")], {"kind": "sgd", "lr": 1}
# Asking for `endless.h` takes hours.
ENDLESS = [node("endless", "scan", carry={"h": "w"}, length=10**12, body=formulas(g="sin(h)"), next={"h": "g"})]
