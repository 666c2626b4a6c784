"""What someone who adds a primitive relies on: a missing piece is a clear error, and each stage can be printed."""

import gc
from dataclasses import dataclass
from textwrap import dedent

import numpy as np
import pytest

from gradwire_engine.codegen.elementwise import CODE_GENERATORS, _c_function
from gradwire_engine.codegen.machine import VectorUnit
from gradwire_engine.compiler.plan import Plan, ResultKey
from gradwire_engine.compiler.program import run_once
from gradwire_engine.compiler.stages import compile_plan, lower_plan
from gradwire_engine.compiler.statements import Instruction
from gradwire_engine.compiler.views import View
from gradwire_engine.model.execution import explain
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.queries import ForwardQuery
from gradwire_engine.model.steps import LossStep
from gradwire_engine.nn.optimizers import SGD
from gradwire_engine.primitives.base import Placeholder, Primitive
from gradwire_engine.primitives.elementwise import Composite, Elementwise
from gradwire_engine.runtime.kernels import basic
from support.graphs import build_model, formulas, node

VECTORS = VectorUnit(32, 16)
Y = ResultKey("y")
# The collector also finds primitives that no variable names. It is asked before any test has made one of its own.
ELEMENTWISE = {x.name for x in gc.get_objects() if issubclass(type(x), Elementwise) and type(x) is not Composite}
REMOVED_BY_SIMPLIFY = {"identity", "stop_gradient"}


def plan_for(primitive):
    return Plan({Y: primitive(Placeholder("x", (3,), "float64")())})


def test_every_elementwise_primitive_has_a_code_generator_and_none_is_unused():
    assert CODE_GENERATORS.keys() == ELEMENTWISE - REMOVED_BY_SIMPLIFY | {"shift_right"}  # Lowering chooses that one.


def test_an_elementwise_primitive_with_no_code_generator_fails_in_lowering():
    with pytest.raises(NotImplementedError, match=r"'exp2' has no code generator.*CODE_GENERATORS"):
        lower_plan(plan_for(Elementwise("exp2")), VECTORS)


def test_one_line_gives_an_elementwise_primitive_its_code(monkeypatch):
    monkeypatch.setitem(CODE_GENERATORS, "exp2", _c_function("exp2"))
    results = run_once(compile_plan(plan_for(Elementwise("exp2"))), {"x": np.array([0.0, 1, -8])})
    assert results[Y] == pytest.approx([1, 2, 1 / 256])


def test_a_misspelt_c_function_fails_before_it_is_called(monkeypatch):
    monkeypatch.setitem(CODE_GENERATORS, "misspelt", _c_function("exp_two"))
    with pytest.raises(NotImplementedError, match="'exp_two', but the C library has no such function"):
        compile_plan(plan_for(Elementwise("misspelt")))


def test_a_primitive_with_no_lowering_rule_is_named():
    @dataclass(frozen=True)
    class Novel(Primitive):
        def infer_type(self, x):
            return x.shape, x.dtype

    with pytest.raises(NotImplementedError, match=r"Novel\(\) has no lowering rule"):
        compile_plan(plan_for(Novel()))


def test_a_kernel_takes_only_its_own_arguments():
    with pytest.raises(TypeError, match="takes FillArgs, got IotaArgs"):
        Instruction(basic.fill, basic.IotaArgs(View.fresh((3,), "int64"), 3))


def test_the_stages_of_a_small_graph():
    stages = explain(build_model("sum(3 * x)", {"x": [1, 2, 3]}, vectors=VECTORS), ForwardQuery(("y",)), Feed())
    assert stages.primitives == dedent("""\
        v0: float64[3] = input resident:x
        v1: float64[3] = multiply 3.0 v0
        v2: float64[1] = Reduce(combiner='add', axes=(0,)) v1
        v3: float64[] = Reshape(shape=()) v2
        return value:y = v3""")
    assert stages.groups == dedent("""\
        fused over [3]:
          t0 = multiply(3.0, resident:x)
          value:y = reduce_add(t0)""")
    assert stages.bytecode == (
        "   0  fused chunk_length=64 shape=[3] operands=[\n"
        "        start=resident:x+0 chunk_stride=512 strides=[8]\n"
        "        start=value:y+0 chunk_stride=0 strides=[0]\n"
        "      ] numbers=[0x4008000000000000]"
    )


def test_the_stages_of_a_step_with_a_loop_and_a_sparse_table():
    table = node("table", "parameter", value=np.ones((9, 4)), sparse=True)
    loop = node("loop", "scan", carry={"h": "rows"}, length=5, body=formulas(g="sin(h @ w)"), next={"h": "g"})
    values = {"w": np.eye(4), "i": np.array([1, 7])}
    model = build_model("sum(loop.h)", values, nodes=[table, *formulas(rows="table[i]"), loop])
    model.set_optimizer(SGD(lr=0.1))
    stages = explain(model, LossStep((), model.optimizer_state.rule(), "y"), Feed())
    for text in ("length=5, reverse=True)", "  yield v", "require_finite v", "update v"):
        assert text in stages.primitives
    for text in ("loop:\n", "  matmul(", "resident:table[t"):
        assert text in stages.groups
    for text in ("begin_loop counter=", "end_iteration jump=", "tiles=<address>", "update:\n"):
        assert text in stages.bytecode
