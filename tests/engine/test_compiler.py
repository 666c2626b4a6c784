"""What the compiler promises about a program: its results, its kernels, its memory and its threads."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire_engine.codegen.kernel_cache import GeneratedKernel
from gradwire_engine.codegen.machine import VectorUnit
from gradwire_engine.compiler.plan import Plan
from gradwire_engine.compiler.program import Execution, Timing, run_once
from gradwire_engine.compiler.stages import compile_plan
from gradwire_engine.compiler.views import View
from gradwire_engine.core.cancellation import CancelToken
from gradwire_engine.core.context import DEFAULT_CONTEXT
from gradwire_engine.core.errors import LimitError
from gradwire_engine.core.memory import copy_array
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.execution import get_program
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Backend, Model
from gradwire_engine.model.queries import BackwardQuery, ForwardQuery, backward, forward
from gradwire_engine.model.settings import CallSettings
from gradwire_engine.model.steps import LossStep, step
from gradwire_engine.nn.optimizers import SGD
from gradwire_engine.primitives.base import Placeholder
from gradwire_engine.runtime.thread_pool import ThreadPool
from gradwire_engine.solvers.training.history import TrainingHistory
from support.graphs import assert_close, build_model, formulas, leaves, node, value

EXTENTS = st.sampled_from([2, 5, 6, 7, 16, 17, 63, 65, 200, 257, 520])


@settings(max_examples=120)
@given(
    st.tuples(EXTENTS, EXTENTS, EXTENTS),
    st.tuples(*[st.sampled_from(["{}", "{}.T", "{}[::-1, ::2]"])] * 2),
    st.sampled_from(["float32", "float64"]),
    st.sampled_from([VectorUnit(16, 16), VectorUnit(32, 16), VectorUnit(64, 32)]),
)
def test_matrix_products_in_every_layout(sizes, layouts, dtype, vectors):
    def make_operand(layout, rows, columns):
        shape = {"{}": (rows, columns), "{}.T": (columns, rows)}.get(layout, (rows, 2 * columns))
        return np.random.default_rng(rows).integers(-9, 9, shape).astype(dtype)  # Small integers sum exactly.

    values = {"a": make_operand(layouts[0], *sizes[:2]), "b": make_operand(layouts[1], *sizes[1:])}
    expr = f"{layouts[0].format('a')} @ {layouts[1].format('b')}"
    result = forward(build_model(expr, values, vectors=vectors), ["y"], Feed())["y"]
    assert (result == eval(expr, values)).all()


@settings(max_examples=40)
@given(
    st.tuples(*[st.sampled_from([1, 2, 3, 4, 7, 8, 21, 300])] * 2),
    st.sampled_from(["a @ v", "u @ a", "sum(stack([a, a + 1]) * v, axis=2)", "sum(stack([a, a + 1]) * a, axis=1)"]),
    st.sampled_from(["float32", "float64"]),
)
def test_products_with_a_vector_for_any_number_of_rows(shape, expr, dtype):
    rng = np.random.default_rng(0)
    values = {"a": rng.integers(-9, 9, shape), "u": rng.integers(-9, 9, shape[0]), "v": rng.integers(-9, 9, shape[1])}
    values = {name: x.astype(dtype) for name, x in values.items()}
    assert_close(value(expr, **values), eval(expr, vars(np) | values), 0)


@settings(max_examples=80)
@given(
    st.tuples(st.sampled_from([1, 3, 40]), st.sampled_from([2, 7, 300]), st.integers(1, 2), st.integers(1, 2)),
    st.tuples(st.integers(5, 12), st.sampled_from([5, 7, 9, 18, 45])),
    st.tuples(*[st.integers(1, 3)] * 2),
    st.tuples(st.integers(1, 2), st.integers(1, 2)),
    st.sampled_from(["x", "x[:, :, ::-1, ::-1]", "x.mT", "relu(x)"]),
    st.sampled_from([("float32", 16, 16), ("float32", 32, 16), ("float64", 32, 16), ("float32", 64, 32)]),
)
def test_convolutions_gather_their_patches_from_any_layout(counts, space, kernel, steps, source, machine):
    (channels, filters, groups, batch), (stride, dilation), (dtype, *vectors) = counts, steps, machine
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (batch, groups * channels, *space)).astype(dtype)
    w = rng.integers(-9, 9, (groups * filters, channels, *kernel)).astype(dtype)
    expr = f"conv2d({source}, w, stride={stride}, dilation={dilation}, groups={groups})"
    result = forward(build_model(expr, {"x": x, "w": w}, vectors=VectorUnit(*vectors)), ["y"], Feed())["y"]

    image = eval(source.replace(".mT", ".swapaxes(2, 3)"), {"x": x, "relu": lambda x: x.clip(0)})
    spans = [(size - 1) * dilation + 1 for size in kernel]
    patches = np.lib.stride_tricks.sliding_window_view(image, spans, (2, 3))
    patches = patches[:, :, ::stride, ::stride, ::dilation, ::dilation]
    pairs = zip(np.split(patches, groups, 1), np.split(w, groups), strict=True)
    assert_close(result, np.concatenate([np.einsum("bcyxij,fcij->bfyx", *pair, optimize=True) for pair in pairs], 1), 0)


@pytest.mark.parametrize("shape", [(6, 20), (24, 5), (8, 15), (2, 3, 20), (4, 6, 5), (3, 8, 5), (2, 12, 5)], ids=str)
def test_a_product_with_any_reshaped_slice(shape, rng):
    x, a = rng.standard_normal((4, 7, 9)), rng.standard_normal((3, shape[-2]))
    assert_close(value(f"a @ reshape(x[:, 1:, 2:7], shape={list(shape)})", a=a, x=x), a @ x[:, 1:, 2:7].reshape(shape))


def test_a_convolution_keeps_no_copy_of_its_patches():
    x = np.ones((1, 16, 64, 64))
    model = build_model("conv2d(x, w)", {"x": x, "w": np.ones((16, 16, 3, 3))})
    assert get_program(model, ForwardQuery(("y",)), Feed()).arena_size < x.nbytes


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_a_reshaped_view_has_the_same_elements(shape, data):
    def elements(view):
        return [view.offset + np.dot(index, view.strides) for index in np.ndindex(view.shape)]

    view = View.fresh(tuple(shape), "int64").permute(data.draw(st.permutations(range(len(shape)))))
    sizes = [*data.draw(st.permutations(shape)), 1]
    reshaped = view.reshape((sizes[0] * sizes[-1 if len(sizes) < 2 else 1], *sizes[2:]))
    assert elements(reshaped) == elements(view) if reshaped else not view.is_contiguous


def test_the_number_of_threads_changes_no_bit_of_a_result(rng):
    values = {"x": rng.standard_normal((3001, 70), "float32"), "w": rng.standard_normal((70, 90), "float32")}
    graph = Graph([*leaves(values), *formulas(y="sum(softmax(dropout(x) @ w)^2) + sum(max(x, axis=0))")])
    alone, *shared = (
        backward(Model(graph, backend=Backend(ThreadPool(size))), "y", None, Feed(training=True))
        for size in (1, 2, 2, 5)
    )
    for result in shared:
        assert result.values["y"] == alone.values["y"]
        assert all((result.gradients[name] == alone.gradients[name]).all() for name in values)


@pytest.mark.parametrize(
    "expr", ["sum(x, axis=0)", "max(x, axis=0)", "min(x)", "sum(x, axis=(0, 2))", "sum(x > 0)", "x[1:] - x[:-1]"]
)
def test_work_that_is_cut_into_chunks(expr, rng):
    x = rng.standard_normal((1003, 37, 11))
    assert_close(value(expr, x=x), eval(expr, vars(np) | {"x": x}), 1e-9)


def test_a_chain_fuses_and_needs_no_memory():
    model = build_model("tanh(2 * x + 1) * x - exp(x)", {"x": np.ones(1000)})
    program = get_program(model, BackwardQuery("y", ("x",), (), (1000,)), Feed())
    assert (len(program.kernels), program.arena_size) == (1, 0)


def test_what_a_call_does_not_need_is_not_computed():
    values = {"x": np.ones(3), "far": np.array([99])}
    model = build_model("2 * x", values, nodes=[node("absent", "input"), *formulas(other="x[far] * absent")])
    assert len(get_program(model, ForwardQuery(("y",)), Feed()).kernels) == 1


def test_equal_products_are_computed_once():
    model = build_model("sin(x @ x) + cos(x @ x)", {"x": np.ones((9, 9))})
    assert len(get_program(model, ForwardQuery(("y",)), Feed()).kernels) == 2


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2), (0, 1, 2)], ids=str)
def test_a_sum_of_equal_terms(axis):
    x = np.array([[0.1], [np.inf], [np.nan], [-0.0]])
    result = value(f"sum(broadcast_to(x, shape=[5, 4, 7]), axis={axis})", x=x)
    assert_close(result, np.broadcast_to(x, (5, 4, 7)).sum(axis))
    assert not np.signbit(result[result == 0]).any()


def test_a_long_chain_of_products_needs_no_recursion():
    model = build_model(
        "sum(h600.T)", {"h0": np.eye(2)}, nodes=formulas(**{f"h{k + 1}": f"h{k} @ h0" for k in range(600)})
    )
    assert backward(model, "y", None, Feed()).gradients["h0"].tolist() == [[601, 601], [601, 601]]


@pytest.mark.parametrize(("elements", "is_shared"), [(1000, False), (10**6, True)])
def test_only_large_work_is_shared_between_threads(elements, is_shared):
    model = build_model("2 * x + 1", {"x": np.ones(elements)})
    assert get_program(model, ForwardQuery(("y",)), Feed()).is_parallel == is_shared


def test_the_arena_is_reused():
    chain = {f"h{k + 1}": f"h{k} @ h0" for k in range(30)}
    model = build_model("sum(h30)", {"h0": np.eye(64)}, nodes=formulas(**chain))
    assert get_program(model, ForwardQuery(("y",)), Feed()).arena_size <= 3 * 64 * 64 * 8


def test_a_new_batch_size_generates_no_code(rng):
    nodes = [node("x", "input", shape=["batch", 20]), node("t", "input", shape=["batch"], dtype="int64")]
    nodes += [node("h", "Linear", "x", out_features=30), node("z", "Linear", "r", out_features=10)]
    model = Model(Graph(nodes + formulas(r="relu(h)", y="cross_entropy(z, t)")))
    generated = []
    for rows in (7, 2, 33, 64, 5000):
        feed = model.feed(CallSettings(inputs={"x": rng.standard_normal((rows, 20)), "t": np.zeros(rows)}, seed=0))
        backward(model, "y", None, feed)
        program = get_program(model, BackwardQuery("y", model.graph.trainable, (), None), feed)
        generated.append({kernel for kernel in program.kernels if isinstance(kernel, GeneratedKernel)})
    assert all(kernels <= generated[0] for kernels in generated)


def test_graphs_that_differ_only_in_their_numbers_share_a_program():
    first, second = (build_model("x * x", {"x": [number, 1]}) for number in (2, 3))
    assert get_program(first, ForwardQuery(("y",)), Feed()) is get_program(second, ForwardQuery(("y",)), Feed())
    assert forward(second, ["y"], Feed())["y"].tolist() == [9, 1]


def test_updates_all_read_the_old_state():
    a, b = (Placeholder(name, (40,), "float64")() for name in "ab")
    arrays = {"a": copy_array(np.zeros(40)), "b": copy_array(np.ones(40))}
    run_once(compile_plan(Plan(updates={a: b, b: a})), arrays)
    assert (arrays["a"].tolist(), arrays["b"].tolist()) == ([1] * 40, [0] * 40)


@pytest.mark.parametrize("side", [10**6, 2**32])
def test_too_much_memory_is_refused_from_the_plan(side):
    with pytest.raises(LimitError):
        value(f"exp(broadcast_to(x, shape=[{side}, {side}]))", x=1)


def test_a_result_takes_the_place_of_an_operand_that_dies(rng):
    x = rng.standard_normal((64, 64))
    model = build_model("cumsum(tanh(cumsum(x, axis=1)), axis=1)", {"x": x})
    assert get_program(model, ForwardQuery(("y",)), Feed()).arena_size == x.nbytes
    assert_close(forward(model, ["y"], Feed())["y"], np.tanh(x.cumsum(1)).cumsum(1))


def test_an_operand_that_is_also_read_transposed_is_not_overwritten(rng):
    x = rng.standard_normal((64, 64))
    nodes = formulas(h="x @ x")
    result = forward(build_model("(h + h.T) @ x", {"x": x}, nodes=nodes), ["y"], Feed())["y"]
    assert_close(result, (x @ x + (x @ x).T) @ x)


def test_a_cheap_value_is_computed_again_and_not_kept(rng):
    x = rng.standard_normal((128, 128)) / 10
    nodes = formulas(h="x @ x", g="h * 3", m="tanh(g) @ x")
    model = build_model("sum(m * g * h)", {"x": x}, nodes=nodes)
    assert get_program(model, ForwardQuery(("y",)), Feed()).arena_size <= 3 * x.nbytes
    assert_close(forward(model, ["y"], Feed())["y"], np.sum(np.tanh(x @ x * 3) @ x * (x @ x) ** 2 * 3))


@pytest.mark.parametrize(("size", "length"), [(30, 700), (20, 400_000)], ids=["in the bytecode", "inside a kernel"])
def test_a_run_that_pauses_at_every_chance_gives_the_same_steps_even_on_copied_arrays(size, length):
    loop = node("loop", "scan", carry={"h": "w"}, length=length, body=formulas(g="sin(h) + w"), next={"h": "g"})
    paused, plain = (build_model("sum(loop.h^2)", {"w": np.linspace(0.1, 0.2, size)}, nodes=[loop]) for _ in range(2))
    for model in (paused, plain):
        model.set_optimizer(SGD(lr=0.01))
    after = [plain.read()["w"].tolist()]
    for _ in range(3):
        step(plain, "y", Feed())
        after.append(plain.read()["w"].tolist())
    program = get_program(paused, LossStep((), paused.optimizer_state.rule(), "y"), Feed())
    run = Execution(program, 3)
    token = CancelToken()
    pauses = 0
    with DEFAULT_CONTEXT.derive(token=token):
        token.request_pause(True)
        while run.completed < 3:
            arrays = paused.program_inputs(
                program, Feed(), paused.optimizer_state.step_inputs(paused.optimizer_state.rule())
            )
            assert run.advance(arrays, None, pausing=True) is None
            assert paused.read()["w"].tolist() == after[run.completed]
            pauses += 1
    assert pauses > 9


@pytest.mark.parametrize(("serial", "parallel", "share"), [(40e-6, 70e-6, 0), (70e-6, 40e-6, 1), (1e-3, 2e-3, 1)])
def test_the_pool_is_used_where_it_pays_and_for_every_long_pass(serial, parallel, share):
    timing, choices = Timing(), []
    for _ in range(640):
        choices.append(timing.choose_parallel())
        timing.record(parallel if choices[-1] else serial, choices[-1])
    assert np.mean(choices) == pytest.approx(share, abs=0.03)


def test_a_repeated_call_follows_new_resident_shapes():
    model = Model(Graph([node("x", "input", shape=["n"], value=[1, 2]), *formulas(y="sum(x)")]))
    assert forward(model, ["y"], Feed())["y"] == 3
    model.assign({"x": [1, 2, 3]})
    assert forward(model, ["y"], Feed())["y"] == 6


def test_a_history_does_not_depend_on_how_its_steps_were_sliced(rng):
    curve, whole, sliced = rng.random(9000), TrainingHistory(()), TrainingHistory(())
    whole.add([curve])
    for part in np.split(curve, np.sort(rng.integers(1, 9000, 40))):
        sliced.add([part])
    assert sliced.points() == whole.points()
    assert whole.points()[0] == {"step": 16, "loss": pytest.approx(curve[:16].mean()), "metrics": None}
