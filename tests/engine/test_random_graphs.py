"""Whole graphs against NumPy: fusion, views, the arena and the loops' edges all have to agree."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire_engine.codegen.machine import Vectors
from gradwire_engine.model.context import Context
from support.graphs import assert_close, formulas, model_of, slope_along

NUMPY = vars(np) | {
    "reshape": lambda x, shape: np.reshape(x, shape),
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "stack": lambda *parts, axis: np.stack(parts, axis),
}
SIZES = st.sampled_from([0, 1, 1, 2, 2, 3, 3, 5, 7, 8, 9, 17, 33])


def computed(exprs, values):
    known = dict(values)
    for name, expr in exprs.items():
        known[name] = np.asarray(eval(expr, NUMPY, known))
    return known


def candidates(draw, a, b, c, shape):
    axis = draw(st.integers(0, max(len(shape) - 1, 0)))
    bound = st.sampled_from(["", "", "1", "2", "-1", "-3"])
    span = f"{draw(bound)}:{draw(bound)}:{draw(st.sampled_from([1, 1, 2, -1]))}"
    reduction = draw(st.sampled_from(["sum", "sum", "max", "min"]))
    return [
        f"{a} + {b}",
        f"{a} * sin({b}) - {c}",
        f"{a} / (2 + tanh({b}))",
        f"where({a} > 0.123, {b}, 0.5 * {c})",
        f"exp(-{a} * {a})",
        f"{reduction}({a}, axis={axis}, keepdims={draw(st.booleans())})",
        f"{a} - sum({b})",
        f"{a}[{':, ' * axis}{span}]",
        f"{a}[..., None]",
        f"{a}[{':, ' * axis}[0, -1, 0]]",
        f"permute_dims({a}, axes={draw(st.permutations(range(len(shape))))})",
        f"reshape({a}, shape={draw(st.permutations(shape))})",
        f"concat({a}, {b}, axis={axis})",
        f"stack({a}, -{a}, axis={axis})",
        f"tanh({a} @ {b})",
        f"tanh({a}.mT @ {a})",
    ]


@st.composite
def graphs(draw):
    rng, shape = np.random.default_rng(draw(st.integers(0, 99))), draw(st.lists(SIZES, max_size=3))
    shapes = [shape] + [[draw(st.sampled_from([n, n, 1])) for n in shape[draw(st.integers(0, 1)) :]] for _ in range(2)]
    values = {f"x{k}": np.asarray(rng.standard_normal(sizes)) for k, sizes in enumerate(shapes)}
    exprs, known = {}, dict(values)
    for k in range(draw(st.integers(1, 12))):
        a, b, c = (draw(st.sampled_from(list(known)[::-1])) for _ in range(3))
        expr = draw(st.sampled_from(candidates(draw, a, b, c, known[a].shape)))
        try:
            result = computed({"y": expr}, known)["y"]
        except (ValueError, IndexError):
            continue
        if result.size < 50_000 and result.ndim < 6 and (known[a].ndim or "axis" not in expr):
            exprs[f"n{k}"], known[f"n{k}"] = expr, result
    return values, exprs | {"loss": " + ".join(f"sum(sin({name}))" for name in list(known)[-3:])}


@settings(max_examples=150)
@given(graphs(), st.sampled_from([Vectors(16, 16), Vectors(32, 16), Vectors(64, 32)]))
def test_a_graph_follows_numpy_at_any_vector_width(graph, vectors):
    values, exprs = graph
    outputs, expected = list(exprs)[::2], computed(exprs, values)
    model = model_of("loss", values, nodes=formulas(**exprs), vectors=vectors)
    answer = model.backward("y", None, None, outputs, Context())
    for name in outputs:
        assert_close(answer["values"][name], expected[name], 1e-9)
    for name, x in values.items():
        along = np.random.default_rng(0).standard_normal(x.shape)
        slope = slope_along(lambda moved, name=name: computed(exprs, values | {name: moved})["loss"], x, along, 1e-7)
        assert_close(np.sum(answer["gradients"][name] * along), slope, 1e-3)
