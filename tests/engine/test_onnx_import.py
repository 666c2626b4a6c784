"""Reading ONNX models: sizes, control flow, names, and files that are not what they should be."""

import numpy as np
import onnx
import pytest

from gradwire_engine.core.context import DEFAULT_CONTEXT
from gradwire_engine.core.errors import GradwireError, GraphError, LimitError
from gradwire_engine.core.limits import Limits
from support.graphs import assert_close
from support.onnx_models import compute, load, parse, runtime

F = np.float32
SHAPES = """g (float[n, t, 6] x) => (float[n, 2, ?] y)
    <int64 zero = {0}, int64[1] first = {0}, int64[2] rest = {2, -1}> {
    shape = Shape(x)
    n = Gather(shape, zero)
    lead = Unsqueeze(n, first)
    time = Shape<start = 1, end = 2>(x)
    positions = Slice(table, first, time)
    placed = Add(x, positions)
    target = Concat<axis = 0>(lead, rest)
    heads = Reshape(placed, target)
    count = Cast<to = 1>(n)
    y = Div(heads, count)
}"""
LOOPS = """g (float[n, t, 6] x) => (float[n, t, 6] y) <bool yes = {1}, float half = {0.5}, int64 limit = {50}> {
    z = Loop<body = b (int64 i, bool c, float[n, t, 6] h) => (bool more, float[n, t, 6] g) {
        g = own.Scale<by = 0.5>(h)
        top = ReduceMax<keepdims = 0>(g)
        more = Greater(top, half)
    }>(limit, yes, x)
    total = ReduceSum<keepdims = 0>(table)
    is_positive = Greater(total, half)
    y = If<then_branch = a () => (float[n, t, 6] p) { p = Mish(z) },
           else_branch = e () => (float[n, t, 6] q) { q = Neg(z) }>(is_positive)
}
<domain: "own", opset_import: ["": 20]>
Scale <by> (a) => (b) { k = Constant<value_float: float = @by>()
    b = Mul(a, k) }"""
TABLE = np.linspace(0, 1, 60, dtype=F).reshape(10, 6)


@pytest.mark.parametrize("text", [SHAPES, LOOPS])
def test_no_size_gets_fixed(text, rng):
    content = parse(text, table=TABLE)
    model, run = load(content), runtime(content)
    for shape in ((1, 1, 6), (3, 7, 6)):
        x = rng.normal(0, 5, shape).astype(F)
        assert_close(compute(model, ["y"], x=x), run(x=x), 1e-5)


def test_branches_keep_their_own_initializers_and_the_last_update_wins():
    branch = "b () => (float[2] k) <float[2] k = {%s}> {}"
    text = f"""g (bool c) => (float[2] y) <int64[2] twice = {{0, 0}}> {{
        k = If<then_branch = {branch % "1, 2"}, else_branch = {branch % "3, 4"}>(c)
        y = ScatterElements(k, twice, k)
    }}"""
    model = load(parse(text))
    assert [compute(model, ["y"], c=c)[0].tolist() for c in (True, False)] == [[2, 2], [4, 4]]


def test_names_and_what_is_trainable():
    text = """g (float[n, 2] "a/x") => (float[n, 2] "y:0") {
        h = BatchNormalization("a/x", "head.scale", bias, mean, variance)
        k = Mul(h, val_1)
        "y:0" = Add(k, a_x)
    }"""
    ones = np.ones(2, F)
    content = parse(text, **{"head.scale": ones}, bias=ones, mean=ones, variance=ones, val_1=F(2), a_x=F(3))
    graph = load(content).graph
    assert (graph["a_x"].shape, graph["y_0"].dtype, graph["h"].shape) == (("n", 2), "float32", ("n", 2))
    assert [name[:4] for name in graph.trainable] == ["head", "bias", "a_x_"]
    assert load(content, trainable="head.*").graph.trainable == ("head.scale",)
    assert load(content, trainable="").graph.trainable == ()
    with pytest.raises(GraphError, match="did you mean 'bias'"):
        load(content, trainable="bais")


def test_every_refusal_is_listed_at_once():
    text = """g (float[n, 2] x, float16[2] half) => (float[?] y) {
        a = own.Frobnicate(x)
        b = NonZero(a)
        c = Relu<sharpness = 2>(x)
        y = Reshape(x, x)
    }"""
    with pytest.raises(GraphError) as error:
        load(parse(text))
    assert error.value.code == "unsupported"
    for words in ("own.Frobnicate", "NonZero", "float16", "Relu with the attribute sharpness", "Reshape with a shape"):
        assert words in error.value.detail


def test_a_model_cannot_read_a_file(tmp_path):
    (tmp_path / "secret").write_bytes(TABLE.tobytes())
    model = onnx.load_from_string(parse(SHAPES, table=TABLE))
    onnx.external_data_helper.set_external_data(model.graph.initializer[-1], str(tmp_path / "secret"))
    with pytest.raises(GraphError, match="another file"):
        load(model.SerializeToString())


def test_functions_cannot_multiply_without_limit():
    def calling(*callees):
        head = '<domain: "own", opset_import: ["": 20, "own": 1]>'
        bodies = (f"{head} F{k} (a) => (c) {{ b = {callee}(a)\n c = {callee}(b) }}" for k, callee in enumerate(callees))
        return parse("g (float[2] x) => (float[2] y) { y = own.F0(x) }" + "\n".join(bodies))

    with pytest.raises(GraphError, match="nest"):
        load(calling("own.F0"))
    with DEFAULT_CONTEXT.derive(limits=Limits(nodes=500)), pytest.raises(LimitError, match="500 nodes"):
        load(calling(*(f"own.F{k + 1}" for k in range(18)), "Identity"))


@pytest.mark.parametrize("text", [SHAPES, LOOPS])
def test_a_damaged_model_is_read_or_refused(text, rng):
    content, refusals = np.frombuffer(parse(text, table=TABLE[:2]), np.uint8), 0
    for _ in range(600):
        damaged = content.copy()
        damaged[rng.integers(len(content))] = rng.choice([0, 1, 2, 7, 127, 255, rng.integers(256)])
        try:
            load(damaged.tobytes())
        except GradwireError:
            refusals += 1
    assert 100 < refusals < 600
