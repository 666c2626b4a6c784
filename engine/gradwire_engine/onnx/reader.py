"""Reads an ONNX model, which may come from anyone, into tensors of a caller's graph."""

import itertools
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto

from gradwire_engine.core import leaves
from gradwire_engine.core.arrays import NUMBER_WORDS
from gradwire_engine.core.context import building, current_context, safepoint
from gradwire_engine.core.dtypes import FLOATS, Array, FloatType
from gradwire_engine.core.errors import GradwireError, GraphError, LimitError, quote
from gradwire_engine.core.memory import MemoryReservation
from gradwire_engine.core.scope import MAX_BODY_DEPTH, Scope, use_scope
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.declarations import MAX_NAME_LENGTH, legal_name
from gradwire_engine.graph.graph import match_names
from gradwire_engine.onnx.folding import FOLDS, MAX_ELEMENTS, NotFolded
from gradwire_engine.onnx.operators import OPERATORS
from gradwire_engine.onnx.values import (
    ELEMENT_TYPES,
    UnsupportedError,
    Value,
    as_tensor,
    dtype_of,
    from_sizes,
    read_type,
)
from gradwire_engine.ops.arithmetic import identity

_STANDARD = ("", "ai.onnx")
_EXPORTERS_NAME = re.compile(r"(val|scalar_tensor(_default)?|const(ant)?)(_\d+)?|onnx::.*|/.*", re.IGNORECASE)
"""Exporters give such names to the numbers in a model's code, as opposed to its weights."""
_MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_MAX_LISTED = 50


class ImportedModel(NamedTuple):
    tensors: list[Tensor]
    """The inputs and the outputs."""
    dtype: FloatType


def read_model(content: bytes | memoryview, trainable: Sequence[str] | None = None) -> ImportedModel:
    """`trainable` has names or patterns, and the other parameters are frozen."""
    with MemoryReservation(3 * len(content)), building():
        try:
            model = onnx.ModelProto.FromString(bytes(content))
        except DecodeError:
            model = onnx.ModelProto()
        if not model.graph.output:
            raise GraphError("the body is not an ONNX model, or the model has no outputs", code="bad_model")
        try:
            return _Reader(model).read(trainable)
        except GradwireError:
            raise
        except _MALFORMED as error:
            raise GraphError(f"the ONNX model is malformed: {quote(str(error))}", code="bad_model") from None


@dataclass(frozen=True)
class _Frame:
    """What the nodes of one graph or function see."""

    values: MutableMapping[str, Value | None]
    """None stands for the result of a node that was refused."""
    opset: int
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    depth: int = 0


class _Skipped(Exception):
    """A node needs the result of one that was refused."""


class _Reader:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph, self._opset = model.graph, _opset_of(model.opset_import, 0)
        if self._opset > (latest := onnx.defs.onnx_opset_version()):
            raise UnsupportedError(f"the model has opset {self._opset}, and this server knows those up to {latest}")
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        in_functions = [node for function in model.functions for node in function.node]
        self._graphs = list(_nested_graphs([model.graph], in_functions))
        self._nodes = [*(node for graph in self._graphs for node in graph.node), *in_functions]
        self._outermost = {x.name for x in self._graph.input} | {y for node in self._graph.node for y in node.output}
        self._refusals: dict[str, None] = {}
        self._names: dict[str, str] = {}
        self._taken = set(NUMBER_WORDS)
        self._initializers: dict[str, dict[bytes, Value]] = {}
        self._trainable: set[str] = set()
        self._nodes_left = current_context().limits.nodes

    def read(self, trainable: Sequence[str] | None) -> ImportedModel:
        graph = self._graph
        for name in [x.name for x in (*graph.input, *graph.output)] + [x.name for x in graph.initializer]:
            self._name(name)
        for node in self._nodes:
            if not self._is_known(node):
                self._refusals[_title(node)] = None
        self._choose_trainable(trainable)
        types = {x.data_type for x in graph.initializer} | {x.type.tensor_type.elem_type for x in graph.input}
        dtype: FloatType = "float64" if TensorProto.DOUBLE in types and TensorProto.FLOAT not in types else "float32"
        with use_scope(Scope(float_type=dtype)), np.errstate(all="ignore"):
            frame, defaults = _Frame({}, self._opset), {x.name for x in graph.initializer}
            inputs = {x.name: self._read_input(x) for x in graph.input if x.name not in defaults}
            frame.values.update(inputs)
            with suppress(_Skipped):
                results = self._run_graph(graph, frame)
            if self._refusals:
                listed = "; ".join(itertools.islice(self._refusals, _MAX_LISTED))
                raise UnsupportedError(f"the model uses what gradwire cannot bring in: {listed}")
            outputs = {self._name(x.name): as_tensor(y) for x, y in zip(graph.output, results, strict=True)}
            named = [y if y.name == name else identity(y).named(name) for name, y in outputs.items()]
        return ImportedModel([*(x for x in inputs.values() if x is not None), *named], dtype)

    # Leaves

    def _name(self, original: str) -> str:
        """Return the node's name for a value. Two that would be equal are told apart by a number."""
        if original not in self._names:
            stem = legal_name(original)
            name = f"{stem}_{len(self._taken)}" if stem in self._taken else stem
            self._names[original] = name
            self._taken.add(name)
        return self._names[original]

    def _choose_trainable(self, patterns: Sequence[str] | None) -> None:
        floats = [x for graph in self._graphs for x in graph.initializer if _is_parameter(x)]
        statistics = {name for node in self._nodes if node.op_type == "BatchNormalization" for name in node.input[3:]}
        names = [self._name(x.name) for x in floats if x.name not in statistics]
        self._trainable = set(names if patterns is None else match_names(patterns, names, "parameter", exact=True))

    def _read_input(self, declared: onnx.ValueInfoProto) -> Tensor | None:
        name, kind = self._name(declared.name), declared.type.tensor_type
        try:
            if not kind.HasField("shape"):
                raise UnsupportedError("something other than a tensor of a known rank")
            shape = [
                size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else _size_name(size, name, axis)
                for axis, size in enumerate(kind.shape.dim)
            ]
            return leaves.input(name, shape, dtype=read_type(kind.elem_type))
        except UnsupportedError as error:
            self._refusals[f"the input {quote(declared.name)} with {error.detail}"] = None
            return None

    def _read_initializer(self, initializer: TensorProto, is_nested: bool) -> Value:
        """A loop's body is recorded several times, and a branch's initializer may have a name that is used outside."""
        known = self._initializers.setdefault(initializer.name, {})
        if (key := initializer.SerializeToString() if is_nested else b"") not in known:
            array = known[key] = _read_array(initializer)
            if _is_parameter(initializer):
                is_trainable = self._name(initializer.name) in self._trainable and bool(np.isfinite(array).all())
                number = len(known) + (is_nested and initializer.name in self._outermost)
                name = self._name(initializer.name + f"\0{number}" * (number > 1))
                known[key] = leaves.parameter(name, array, dtype=dtype_of(array), requires_grad=is_trainable)
        return known[key]

    # Nodes

    def _run_graph(self, graph: GraphProto, frame: _Frame) -> list[Value]:
        if graph.sparse_initializer:
            raise UnsupportedError("the model has sparse initializers, which gradwire cannot bring in")
        for initializer in graph.initializer:
            frame.values[initializer.name] = None
            try:
                frame.values[initializer.name] = self._read_initializer(initializer, frame.depth > 0)
            except UnsupportedError as error:
                self._refusals[f"an initializer with {error.detail}"] = None
        return self._run(graph.node, [x.name for x in graph.output], frame)

    def _run(self, nodes: Iterable[NodeProto], outputs: Sequence[str], frame: _Frame) -> list[Value]:
        if frame.depth > MAX_BODY_DEPTH // 2:
            raise GraphError(f"its graphs and functions nest more than {MAX_BODY_DEPTH // 2} deep", code="too_deep")
        for node in nodes:
            safepoint()
            self._nodes_left -= 1
            if self._nodes_left < 0:
                limit = current_context().limits.nodes
                raise LimitError(f"the model has more than {limit:,} nodes, which is the limit", code="too_many_nodes")
            results: Sequence[Value | None] = [None] * len(node.output)
            try:
                results = self._run_node(node, frame)
            except _Skipped:
                pass
            except (GraphError, onnx.checker.ValidationError, *_MALFORMED) as error:
                if frame.depth or getattr(error, "code", "") in ("too_deep", "bad_model"):
                    raise
                detail = error.detail if isinstance(error, GraphError) else quote(str(error))
                is_form = isinstance(error, UnsupportedError)
                where = "with" if is_form else f"at {quote(node.name or node.output[0])}:"
                self._refusals[f"{_title(node)} {where} {detail}"] = None
            for name, result in zip(node.output, results, strict=False):
                frame.values[name] = result
                if name and not frame.depth and isinstance(result, Tensor) and result.name is None:
                    result.named(self._name(name))
        return [_look_up(frame, name) for name in outputs]

    def _run_node(self, node: NodeProto, frame: _Frame) -> Sequence[Value]:
        if not self._is_known(node):
            self._refusals[_title(node)] = None  # It may be within the function that defines another operator.
            raise _Skipped
        inputs = [_look_up(frame, name) if name else None for name in node.input]
        attributes = {}
        for attribute in node.attribute:
            if found := frame.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                attributes[attribute.name] = found
        results: Sequence[Value]
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            results = self._call(function, inputs, defaults | attributes, frame)
        elif node.op_type in OPERATORS:
            results = self._apply(
                node, inputs, {k: self._read_attribute(x, frame) for k, x in attributes.items()}, frame
            )
        else:
            function, defaults = _definition(node, inputs, attributes, frame.opset)
            results = self._call(function, inputs, defaults | attributes, frame)
        if any(node.output[len(results) :]):
            raise UnsupportedError(f"more than {len(results)} output{'s' * (len(results) > 1)}")
        return results

    def _apply(
        self, node: NodeProto, inputs: Sequence[Value | None], attributes: Mapping[str, Any], frame: _Frame
    ) -> Sequence[Value]:
        is_small = all(x is None or (isinstance(x, np.ndarray) and x.size <= MAX_ELEMENTS) for x in inputs)
        if is_small and node.op_type in FOLDS:
            with suppress(NotFolded):
                folded = FOLDS[node.op_type](*inputs, **attributes)
                has_sizes = isinstance(folded, int | str) or folded.dtype == object
                return [from_sizes(folded) if has_sizes else np.asarray(folded)]
        return OPERATORS[node.op_type](inputs, attributes, opset=frame.opset, output_count=len(node.output))

    def _call(
        self, function: FunctionProto, inputs: Sequence[Value | None], arguments: Mapping[str, Any], frame: _Frame
    ) -> list[Value]:
        given = {name: x for name, x in zip(function.input, inputs, strict=False) if x is not None}
        absent = set(function.input) - given.keys()
        nodes = [_without_inputs(node, absent) for node in function.node]
        inner = _Frame(dict(given), _opset_of(function.opset_import, frame.opset), arguments, frame.depth + 1)
        defined = {*given, *(name for node in nodes for name in node.output)}
        wanted = [name for name in function.output if name in defined]
        results = dict(zip(wanted, self._run(nodes, wanted, inner), strict=True))
        return [results.get(name, np.zeros(0)) for name in function.output]

    def _read_attribute(self, attribute: AttributeProto, frame: _Frame) -> object:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, GraphProto):

            def body(*inputs: Value) -> list[Value]:
                given: dict[str, Value | None] = dict(zip((x.name for x in value.input), inputs, strict=True))
                return self._run_graph(
                    value, replace(frame, values=ChainMap(given, frame.values), depth=frame.depth + 1)
                )

            return body
        if isinstance(value, TensorProto):
            return _read_array(value)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode() for text in value]
        return value.decode() if isinstance(value, bytes) else value

    def _is_known(self, node: NodeProto) -> bool:
        if (node.domain, node.op_type, node.overload) in self._functions:
            return True
        if node.domain not in _STANDARD or not onnx.defs.has(node.op_type):
            return False
        schema: Any = onnx.defs.get_schema(node.op_type)
        return bool(node.op_type in OPERATORS or schema.has_function or schema.has_context_dependent_function)


def _definition(
    node: NodeProto, inputs: Sequence[Value | None], attributes: Mapping[str, AttributeProto], opset: int
) -> tuple[FunctionProto, dict[str, AttributeProto]]:
    """Return the function by which ONNX defines an operator, and the defaults of its attributes."""
    call = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    for name, attribute in attributes.items():
        call.attribute.add().CopyFrom(attribute)
        call.attribute[-1].name = name
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    onnx.checker.check_node(call, context)  # The C++ that writes the function trusts the node.
    # An old version of an operator may have no function, where a later one that only has more types does.
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    if not (schema.has_function or schema.has_context_dependent_function):
        schema = onnx.defs.get_schema(node.op_type)
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        types = [onnx.TypeProto() if x is None else _type_of(x) for x in inputs]
        encoded = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), [x.SerializeToString() for x in types]
        )
    else:
        encoded = schema.get_function_with_opset_version(version)
    if not encoded:
        raise UnsupportedError("these types or attributes")
    defaults = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
    return FunctionProto.FromString(encoded), defaults


def _type_of(x: Value) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(ELEMENT_TYPES[dtype_of(x)], x.shape)


def _without_inputs(node: NodeProto, absent: set[str]) -> NodeProto:
    if absent.isdisjoint(node.input):
        return node
    copy = NodeProto.FromString(node.SerializeToString())
    copy.input[:] = ["" if name in absent else name for name in node.input]
    return copy


def _look_up(frame: _Frame, name: str) -> Value:
    if name not in frame.values:
        raise GraphError(f"the ONNX model uses {quote(name)} before anything defines it", code="bad_model")
    if (value := frame.values[name]) is None:
        raise _Skipped
    return value


def _read_array(tensor: TensorProto) -> Array:
    if tensor.data_location == TensorProto.EXTERNAL or tensor.external_data:
        detail = "keeps its data in another file; pack it into the model, as the Python client does"
        raise GraphError(f"the ONNX tensor {quote(tensor.name)} {detail}", code="bad_model")
    read_type(tensor.data_type)
    return onnx.numpy_helper.to_array(tensor)


def _is_parameter(tensor: TensorProto) -> bool:
    is_float = tensor.data_type in {ELEMENT_TYPES[dtype] for dtype in FLOATS}
    return is_float and bool(tensor.dims or not _EXPORTERS_NAME.fullmatch(tensor.name))


def _size_name(size: onnx.TensorShapeProto.Dimension, owner: str, axis: int) -> str:
    """Leading axes without a name are taken to be the batch."""
    name = legal_name(size.dim_param or (f"{owner}_{axis}" if axis else "batch")).replace(".", "_")
    return name if name.isidentifier() else f"_{name}"


def _title(node: NodeProto) -> str:
    return (str(node.op_type) if node.domain in _STANDARD else f"{node.domain}.{node.op_type}")[:MAX_NAME_LENGTH]


def _opset_of(imports: Iterable[onnx.OperatorSetIdProto], default: int) -> int:
    return next((entry.version for entry in imports if entry.domain in _STANDARD), default)


def _nested_graphs(graphs: Sequence[GraphProto], nodes: Sequence[NodeProto] = ()) -> Iterator[GraphProto]:
    yield from graphs
    for node in itertools.chain(nodes, *(graph.node for graph in graphs)):
        if inner := [attribute.g for attribute in node.attribute if attribute.HasField("g")]:
            yield from _nested_graphs(inner)
