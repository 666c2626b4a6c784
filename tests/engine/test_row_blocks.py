"""Pipelines, which take a block of rows through several kernels, beside the same kernels run one after another."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire_engine.compiler import row_blocks
from gradwire_engine.compiler.program import run_once
from gradwire_engine.compiler.stages import compile_plan
from gradwire_engine.core.scope import use_scope
from gradwire_engine.model.execution import get_binding, get_dependencies, get_program
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.queries import BackwardQuery, ForwardQuery, forward
from gradwire_engine.model.tracing import Trace
from gradwire_engine.runtime.kernels.row_blocks import run_block
from support.graphs import POOL, assert_close, build_model, formulas

STEPS = [
    "softmax({h})",
    "softmax({h}, axis=1) * 9",
    "({h} - mean({h}, axis=-1, keepdims=True)) / sqrt(1 + var({h}, axis=-1, keepdims=True))",
    "tanh({h} @ w)",
    "{h} @ w.T + x",
    "softmax({h} @ {h}.mT / 9) @ x",
    "{h} - mean({h}, axis=0)",
    "{h} * sin({h}[::-1])",
    "{h} + roll({h}, shift=1, axis=1)",
    "concat({h}[..., 1:], exp(-{h}[..., :1]^2), axis=-1)",
    "reshape({h}.mT, shape=[{b}, {t}, {d}]) + cos({h})",
    "{h} / (1 + max(abs({h})))",
]


def compile_and_run(model, query):
    trace = Trace(model.graph, get_dependencies(model.graph, query, Feed()), get_binding(model, query, Feed()))
    with use_scope(trace.scope):
        program = compile_plan(trace.plan(query))
    return run_once(program, model.program_inputs(program, Feed(), {}), POOL)


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(STEPS), min_size=2, max_size=4),
    st.sampled_from([(8, 64, 48), (3, 101, 50), (1, 300, 33), (37, 13, 64)]),
)
def test_pipelines_change_no_value_and_no_gradient(steps, shape):
    rng, (b, t, d) = np.random.default_rng(0), shape
    values = {"x": rng.standard_normal(shape), "w": rng.standard_normal((d, d)) / d}
    chain = {f"h{k + 1}": step.format(h=f"h{k}", b=b, t=t, d=d) for k, step in enumerate(steps)}
    model = build_model(f"sum(sin(h{len(steps)}))", values, nodes=formulas(h0="x", **chain))
    query = BackwardQuery(of="y", wrt=("x", "w"), outputs=("h1",))
    joined = compile_and_run(model, query)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_blocks, "_MIN_WORK", np.inf)
        separate = compile_and_run(model, query)
    for key, expected in separate.items():
        assert_close(joined[key], expected, 1e-10)


def test_attention_never_holds_all_its_scores(rng):
    q, k, v = rng.standard_normal((3, 8, 256, 32))
    model = build_model("softmax(q @ k.mT) @ v", {"q": q, "k": k, "v": v})
    program = get_program(model, ForwardQuery(("y",)), Feed())
    weights = np.exp(q @ k.mT)
    assert run_block in program.kernels
    assert program.arena_size < weights.nbytes / 2
    assert_close(forward(model, ["y"], Feed())["y"], weights / weights.sum(-1, keepdims=True) @ v, 1e-10)
