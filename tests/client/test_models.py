"""A model's life from Python: loading, changing, promoting and exporting it."""

import numpy as np
import onnx
import pytest

import gradwire as gw
from support.graphs import assert_close
from support.onnx_models import parse, runtime

LINEAR = "g (float[n, 2] x) => (float[n, 2] y) { h = MatMul(x, w)\n y = Clip(h, low) }"
X = np.array([[1, 2], [3, 4]], np.float32)


def test_a_model_with_outside_weights_is_adapted_saved_and_exported(client, tmp_path):
    model = onnx.load_from_string(parse(LINEAR, w=np.eye(2, dtype=np.float32), low=np.float32(-np.inf)))
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True, size_threshold=8)
    with client.load(tmp_path / "in.onnx", trainable=[]) as session:
        change = gw.parameter("change", np.zeros((2, 2)))
        session.replace((session["x"] @ (session["w"] + change)).named("h"))
        session.assign({"x": X[:1]})
        session.append({"x": X[1:]})
        session.set_optimizer(gw.optim.SGD(lr=0.1), name="adapters")
        session.train(gw.mean((session["y"] - 2 * session["x"]) ** 2), "adapters", steps=3000)
        assert list(session.backward("y", cotangent=1).gradients) == ["change"]
        assert {"h", "y"} <= session.profile("y", change).keys()
        session.save(tmp_path / "checkpoint")
    with client.load(tmp_path / "checkpoint") as session:
        session.export(tmp_path / "out.onnx", "y")
    assert_close(runtime((tmp_path / "out.onnx").read_bytes())(x=X)[0], 2 * X, 1e-4)


def test_promoting_and_rolling_back(client, tmp_path):
    w, average = gw.parameter("w", [1, 2]), gw.parameter("average", [0, 0], requires_grad=False)
    with client.session(w, average) as live, live.fork() as trial:
        live.save(tmp_path / "before")
        blend = (average + w) / 2
        trial.store({average: blend})
        trial.assign_rows(w, [1], 7)
        live.restore(trial)
        assert (live.rows(w, [1]).tolist(), live.forward(blend)[blend].tolist()) == ([7], [0.75, 4])
        live.restore(tmp_path / "before")
        assert live.forward(blend)[blend].tolist() == [0.5, 1]
        live.remove(blend)
        with pytest.raises(gw.GraphError, match="used by"):
            live.remove(w)
