"""A session's model from an ONNX file, and the other way. Importing this module loads the `onnx` package."""

from gradwire_engine.core.context import building
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.model import Model
from gradwire_engine.onnx.reader import read_model
from gradwire_engine.onnx.writer import write_model
from gradwire_server.protocol.codecs import Bytes
from gradwire_server.protocol.params import ExportParams, NewSessionParams, split_list
from gradwire_server.protocol.serialization import NameTable, PendingNodes


def decode_onnx(content: Bytes, options: NewSessionParams) -> Model:
    """The tensors become JSON nodes as a Python caller's do, so the graph is stored and shown like any other."""
    tensors, dtype = read_model(content, split_list(options.trainable))
    with building():
        nodes = PendingNodes(NameTable(), tensors).json
    return Model(Graph(nodes, dtype))


def encode_onnx(model: Model, options: ExportParams) -> bytes:
    pairs = (entry.split(":") for entry in split_list(options.sizes) or ())
    return write_model(model, split_list(options.outputs), {name: int(size) for name, size in pairs})
