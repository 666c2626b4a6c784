"""Builds small ONNX models, and runs exported ones in ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from gradwire_engine.model.queries import forward
from gradwire_engine.model.settings import CallSettings
from gradwire_server.protocol.params import NewSessionParams
from gradwire_server.sessions.onnx import decode_onnx


def parse(text, opset=20, **initializers):
    """Return the bytes of a model in ONNX's own text form."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), k) for k, x in initializers.items())
    return model.SerializeToString()


def load(content, **options):
    return decode_onnx(content, NewSessionParams(**options))


def compute(model, outputs, **inputs):
    return list(forward(model, outputs, model.feed(CallSettings(inputs=inputs))).values())


def runtime(content):
    """Check a model, and return a function that runs it in ONNX Runtime."""
    onnx.checker.check_model(content, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(content, options)
    return lambda **inputs: session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})
