import re

import numpy as np
import pytest

import gradwire as gw
from gradwire_engine.core.operation import OPERATIONS
from gradwire_engine.model.model import Context
from support.graphs import assert_close, model_of, slope_along
from support.op_table import TABLE, operands


def test_the_table_and_the_client_have_every_op():
    assert OPERATIONS.keys() <= set(re.findall(r"(\w+)\(", " ".join(TABLE)))
    assert OPERATIONS.keys() <= set(gw.__all__)


@pytest.mark.parametrize("expr", TABLE)
def test_values_follow_numpy_and_gradients_finite_differences(expr, rng):
    values = operands(expr)
    expected = np.asarray(TABLE[expr](**values))
    wrt = [name for name, x in values.items() if x.dtype.kind == "f" and expected.dtype.kind == "f"]
    cotangent = rng.standard_normal(expected.shape)
    directions = {name: rng.standard_normal(values[name].shape) for name in wrt}
    slopes = {
        name: slope_along(
            lambda x, name=name: np.sum(cotangent * TABLE[expr](**values | {name: x})), values[name], along
        )
        for name, along in directions.items()
    }
    for dtype, for_values, for_slopes in (("float64", 1e-12, 1e-6), ("float32", 3e-5, 1e-3)):
        model = model_of(expr, operands(expr, dtype), dtype)
        answer = model.backward("y", wrt, cotangent, (), Context()) if wrt else model.forward(["y"], Context())
        assert answer["values"]["y"].dtype == (dtype if expected.dtype.kind == "f" else expected.dtype)
        assert model.graph["y"].shape == expected.shape
        assert_close(answer["values"]["y"], expected, for_values)
        for name in wrt:
            assert answer["gradients"][name].dtype == dtype
            assert_close(np.sum(answer["gradients"][name] * directions[name]), slopes[name], for_slopes)
