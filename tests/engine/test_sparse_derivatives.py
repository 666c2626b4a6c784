"""Sparse Jacobians and Hessians, compared with the dense ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse import csgraph

from gradwire_engine.core.context import DEFAULT_CONTEXT
from gradwire_engine.core.errors import GraphError, LimitError
from gradwire_engine.core.limits import Limits
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.derivatives import SparseJacobianQuery, hessian, jacobian, sparse_derivative
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.settings import CallSettings
from gradwire_engine.model.sparse_derivatives import SparseMatrix
from gradwire_engine.sparsity.colouring import colour
from gradwire_engine.sparsity.reachability import reachable_sources
from support.graphs import assert_close, formulas, node

N = 24


def build(expr, nodes=(), n=N):
    rng = np.random.default_rng(0)
    data = [
        node("x", "parameter", value=rng.uniform(0.5, 1.5, n)),
        node("s", "parameter", value=0.7),
        *(node(name, "input", value=rng.integers(-n, n, n), dtype="int64") for name in "ij"),
        node("t", "input", value=np.linspace(0, 1, n)),
        node("A", "input", value=np.eye(N) + np.eye(N, k=3)),
    ]
    return Model(Graph([*data, *nodes, *formulas(y=expr, f="sum(sin(y))")]))


def scan(carry, following, collect=(), each=None, **body):
    sequences = {"each": each} if each else {"length": N - 1}
    return [node("L", "scan", carry=carry, next=following, collect=list(collect), body=formulas(**body), **sequences)]


HALVE = node(
    "W",
    "while_loop",
    carry={"r": "x"},
    next={"r": "on"},
    condition="far",
    body=formulas(on="(r + x / r) / 2", far="max(abs(r^2 - x)) > 1e-9"),
)
ROWS = node(
    "L",
    "scan",
    each={"row": "X"},
    collect=["inner.total"],
    body=[
        node(
            "inner",
            "scan",
            carry={"total": 0},
            each={"v": "row"},
            next={"total": "u"},
            body=formulas(u="sin(total) + v"),
        )
    ],
)
COUNTER = [node("zero", "constant", value=0, dtype="int64")]
EXACT = {
    "band": ("x[1:-1]^2 - x[:-2] * x[2:]", ()),
    "shared column": ("s * sin(x)", ()),
    "dense row and column": ("concatenate(s * x^2, [std(x)])", ()),
    "gathers": ("sin(x[i]) * x[j]", ()),
    "strides": ("x[::-2] * roll(x, shift=5)[::2]", ()),
    "empty": ("x[:0] + sum(x[:0])", ()),
    "softmax": ("softmax(reshape(x, shape=[6, 4]))", ()),
    "running sum": ("cumsum(x^2)", ()),
    "matrix of data": ("A @ x^2", ()),
    "matrices": ("reshape(x, shape=[4, 6])^2 @ A[:6, :6]", ()),
    "mask": ("where(t < 0.5, x^2, s^2)", ()),
    "interpolation": ("interp(t^2 * 0.9 + 0.001, t, x)", ()),
    "convolution": ("convolve(x, [s, 1, s^2], mode='valid')", ()),
    "stop_gradient": ("x^2 + stop_gradient(sum(x))", ()),
    "small systems": ("solve(reshape(x, shape=[6, 2, 2]) + 3 * eye(n=2), ones_like(x[:2, None]))", ()),
    "function": ("g(x[1:], x[:-1])", [node("g", "function", args=["a", "b"], expr="a * exp(b)")]),
    "custom rule": ("g(x)", [node("g", "function", args=["a"], expr="a * mean(a)", jvp="a * d.a")]),
    "branch on data": ("cond(t[1] > 0, x^2, x[i + 1000] * sum(x))", ()),
    "delay": ("L.r", scan({"last": "s"}, {"last": "u"}, ["r"], {"v": "x"}, r="v * last", u="v^2")),
    "recurrence": ("L.u * x", scan({"h": 1}, {"h": "u"}, ["u"], {"v": "t"}, u="s * h + v")),
    "accumulator": ("L.h", scan({"h": 0}, {"h": "u"}, (), {"v": "x"}, u="h + v^3")),
    "sliced index": ("L.r", scan({}, {}, ["r"], {"k": "i"}, r="x[k]^2")),
    "counted index": ("L.r", COUNTER + scan({"k": "zero"}, {"k": "m"}, ["r"], m="k + 1", r="x[k] * x[m]")),
    "nested loops": ("L.inner.total", [*formulas(X="reshape(x, shape=[6, 4])"), ROWS]),
    "while_loop": ("W.r", [HALVE]),
}
COVERING = {
    "sorting": ("sort(x)^2", ()),
    "maximum": ("max(reshape(x, shape=[6, 4]), axis=1)", ()),
    "branch on a parameter": ("cond(s > 0, x^2, x[::-1]^3)", ()),
    "cholesky": ("cholesky(A @ transpose(A) + eye(n=24) * x)", ()),
    "root": ("R.z", [node("R", "root", unknowns={"z": "x"}, residuals={"z": "e"}, body=formulas(e="z^3 + z - x"))]),
    "odeint": (
        "O.z",
        [
            *formulas(z0="x[:2]", at="t[:3]"),
            node("O", "odeint", times="at", state={"z": "z0"}, rates={"z": "d"}, body=formulas(d="-s * z")),
        ],
    ),
}


@pytest.mark.parametrize("is_hessian", [False, True])
@pytest.mark.parametrize("name", EXACT | COVERING)
def test_the_entries_are_those_of_the_dense_matrix(name, is_hessian):
    model, of = build(*(EXACT | COVERING)[name]), "f" if is_hessian else "y"
    dense = (hessian if is_hessian else jacobian)(model, of, None, Feed()).matrix
    found = sparse_derivative(model, of, None, Feed(), is_hessian=is_hessian).matrix
    assert_close(np.asarray(found), dense, 1e-7 if name == "odeint" else 1e-10)
    assert (np.diff(found.row.astype(int) * found.shape[1] + found.col) > 0).all()
    if name in EXACT and (name, is_hessian) != (
        "mask",
        True,
    ):  # The zeros that a mask leaves in a gradient are not seen.
        assert len(found.values) == np.count_nonzero(dense)


def test_the_pattern_follows_the_data_and_not_the_parameters():
    model = build("relu(x[i]) * s * t")

    def found(**inputs):
        return sparse_derivative(model, "y", None, model.feed(CallSettings(inputs=inputs)), is_hessian=False).matrix

    np.testing.assert_array_equal(found(x=-np.ones(N), s=0, t=np.zeros(N)).col, found().col)
    np.testing.assert_array_equal(found(i=np.arange(N)).col[::2], np.arange(N))
    with pytest.raises(GraphError, match="out of range"):
        found(i=np.full(N, N))


def test_a_batch_shares_one_pattern():
    model = build("x[i] * s")
    inputs = {"s": [1, 2], "i": [np.arange(N), np.zeros(N, int)]}
    for batch in (["s"], ["s", "i"]):
        feed = model.feed(CallSettings(inputs={name: inputs[name] for name in batch}, batch=batch))
        found = sparse_derivative(model, "y", None, feed, is_hessian=False).matrix
        assert_close(np.asarray(found), jacobian(model, "y", None, feed).matrix)


@pytest.mark.parametrize(
    ("name", "passes"), [("band", 3), ("dense row and column", 3), ("delay", 2), ("recurrence", 2), ("accumulator", 1)]
)
def test_a_large_matrix_takes_few_passes_and_little_memory(name, passes):
    model = build(*EXACT[name], n=100_000)
    with DEFAULT_CONTEXT.derive(limits=Limits(tensor_bytes=256 << 20)):
        assert SparseMatrix(model, SparseJacobianQuery("y", ("x", "s"), ()), Feed()).passes == passes


def test_a_dense_matrix_is_refused():
    model = build("x - mean(x)", n=100_000)
    with DEFAULT_CONTEXT.derive(limits=Limits(tensor_bytes=64 << 20)), pytest.raises(LimitError, match="not sparse"):
        sparse_derivative(model, "y", None, Feed(), is_hessian=False)


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.integers(1, 150), st.integers(1, 150), st.floats(0, 0.6), st.integers(0, 3))
def test_every_entry_can_be_read_from_the_coloured_sums(seed, height, width, density, dense_lines):
    rng = np.random.default_rng(seed)
    mask = rng.random((height, width)) < density**3
    mask[:dense_lines], mask[:, width - rng.integers(3) :] = True, True
    matrix = rng.uniform(1, 2, mask.shape) * mask
    colouring = colour(sparse.csr_array(mask))
    forward, reverse = (
        np.arange(count)[:, None] == colours for count, colours in zip(colouring.passes, colouring, strict=False)
    )
    sums = np.concatenate([(forward @ matrix.T).ravel(), (reverse @ matrix).ravel()])
    assert_close(sums[colouring.positions], matrix[mask])


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.integers(1, 60), st.integers(0, 600), st.booleans())
def test_reachability_agrees_with_a_search(seed, sources, edges, has_cycles):
    rng, vertices = np.random.default_rng(seed), sources + 80
    tails = rng.integers(sources, vertices, edges)
    heads = rng.integers(0, np.full(edges, vertices) if has_cycles else tails)
    targets = rng.integers(0, vertices, 20)
    found = reachable_sources(tails, heads, vertices, sources, targets, has_cycles=has_cycles, max_entries=10**6)
    graph = sparse.csr_array((np.ones(edges), (tails, heads)), shape=(vertices, vertices))
    np.testing.assert_array_equal(found.toarray(), csgraph.shortest_path(graph, indices=targets)[:, :sources] < np.inf)
