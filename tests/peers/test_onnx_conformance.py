"""ONNX's own cases come in, and every op of the table goes out, rightly or not at all."""

import re
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from gradwire_engine.core.dtypes import DTYPES
from gradwire_engine.core.errors import GradwireError
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.model import Model
from gradwire_engine.onnx.reader import legal_name
from gradwire_engine.onnx.writer import write_model
from support.graphs import assert_close, formulas, node
from support.onnx_models import compute, load, runtime
from support.op_table import TABLE, operands
from support.pages import ROOT


def test_onnx_s_node_cases():
    """A case's later inputs become initializers, as shapes, axes and weights are in real models."""
    with warnings.catch_warnings(action="ignore"):
        cases = [
            case for case in collect_testcases(None) if not re.search("bernoulli|training_dropout|random", case.name)
        ]
    right, total = 0, 0
    for case in cases:
        inputs, outputs = case.data_sets[0]
        if not all(isinstance(x, np.ndarray | np.generic) and x.dtype.name in DTYPES for x in (*inputs, *outputs)):
            continue
        total, graph, fed = total + 1, case.model.graph, {}
        for k, (declared, x) in enumerate(zip(graph.input, inputs, strict=False)):
            if k == 0 and x.ndim and x.dtype.kind == "f":
                fed[legal_name(declared.name)] = x
            else:
                graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x), declared.name))
        try:
            model = load(case.model.SerializeToString())
        except GradwireError as error:
            assert error.code == "unsupported", case.name  # noqa: PT017 - a refusal is one of two good outcomes
            continue
        found = compute(model, [legal_name(x.name) for x in graph.output], **fed)
        for actual, expected in zip(found, outputs, strict=True):
            np.testing.assert_allclose(actual, expected, 1e-3, 1e-5, err_msg=case.name, strict=True)
        right += 1
    print(f"\n{right} of {total} cases are right, and the others refused")
    assert right >= 0.8 * total


LACKING = re.compile(
    r"solve|inv\(|det\(|cholesky|eig|svd|qr\(|lstsq|expm\(|gamma|beta|_logp|erfcx|erfinv|ndtr|[jyik][01]e?\(|voigt|lambertw|exp1"
)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 2e-4)])
@pytest.mark.parametrize("expr", TABLE)
def test_each_op_goes_out_with_its_gradient(expr, dtype, tolerance):
    values = operands(expr, dtype)
    nodes = [*(node(name, "input", shape=x.shape, dtype=x.dtype.name) for name, x in values.items()), *formulas(y=expr)]
    graph = Graph(nodes, dtype)
    floats = [name for name, x in values.items() if x.dtype.kind == "f" and graph["y"].dtype == dtype]
    slopes = {f"by_{name}": f"grad(sum(sin(y)), {name})" for name in floats}
    model = Model(graph.with_nodes(formulas(**slopes)))
    try:
        content = write_model(model, ["y", *slopes])
    except GradwireError as error:
        assert LACKING.search(expr), error  # noqa: PT017 - a refusal is one of two good outcomes
        return
    for actual, expected in zip(runtime(content)(**values), compute(model, ["y", *slopes], **values), strict=True):
        assert_close(actual, expected, tolerance * (1 + abs(expected.astype(float)).max(initial=0)))


def test_the_example_fine_tunes_the_published_encoder(tmp_path):
    script = ROOT / "examples" / "low_rank_adapters.py"
    printed = subprocess.check_output([sys.executable, script], text=True, cwd=tmp_path)
    before, after, difference = map(float, re.findall(r"-?\d\.\d+(?:e-\d+)?", printed))
    assert before < 0 < after
    assert difference < 1e-5
