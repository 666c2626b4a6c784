"""Writes some of a model's nodes as an ONNX model, in which the named sizes stay free."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradwire_engine.core.context import building
from gradwire_engine.core.errors import GraphError, LimitError, format_bytes, unknown_name_error
from gradwire_engine.core.leaves import Input
from gradwire_engine.core.memory import MemoryReservation
from gradwire_engine.core.scope import Scope, use_scope
from gradwire_engine.core.sizes import UNKNOWN, NamedSize, Size, evaluate_size, product, public_shape
from gradwire_engine.core.tensor import Node, toposort
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.binding import bind, find_dependencies
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.tracing import Trace
from gradwire_engine.onnx.lowering import Lowering
from gradwire_engine.onnx.sizes import SizeRules, clipped_size
from gradwire_engine.onnx.values import ELEMENT_TYPES, UnsupportedError
from gradwire_engine.ops.bodies import RecordedConstruct
from gradwire_engine.primitives.checks import require
from gradwire_engine.transforms.expansion import expand
from gradwire_engine.transforms.simplify import simplify
from gradwire_engine.version import VERSION

_OPSET, _IR_VERSION = 18, 8
_MAX_BYTES = (2 << 30) - (16 << 20)  # Protocol buffers stop at 2 GiB.
_SAMPLES = 5
_SAMPLE_RANGES = range(19, 62), range(19, 62), range(3, 16), range(131, 400)
"""The sizes are drawn from each in turn, until the graph accepts them and has one form at all of them."""


class _NoCounterpart(GraphError):
    """ONNX lacks a primitive, so no other sizes need be tried."""


def write_model(model: Model, outputs: Sequence[str] | None, fixed_sizes: Mapping[str, int] = {}) -> bytes:
    """The default outputs are the nodes that no other uses. The model is in evaluation mode."""
    with building():
        graph = _with_named_sizes(model.graph)
        export = _Export(graph, list(dict.fromkeys(outputs or _unused_nodes(graph))), fixed_sizes)
        weights = {name: model.tensors[name] for name in export.leaves if name not in export.inputs}
        if (size := sum(x.nbytes for x in weights.values())) > _MAX_BYTES:
            raise LimitError(f"the weights have {format_bytes(size)}, and an ONNX file holds under 2 GiB")
        with MemoryReservation(3 * size):
            written = helper.make_model(export.write(), opset_imports=[helper.make_opsetid("", _OPSET)])
            written.ir_version, written.producer_name, written.producer_version = _IR_VERSION, "gradwire", VERSION
            written.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
            return bytes(written.SerializeToString())


def _unused_nodes(graph: Graph) -> list[str]:
    used = {x for node in toposort(graph.tensors.values()) for x in node.inputs}
    if not (names := [name for name, x in graph.tensors.items() if x not in used and name not in graph.leaves]):
        raise GraphError("the graph computes nothing")
    return names


def _with_named_sizes(graph: Graph) -> Graph:
    """Call each input's size that has no name after its axis."""

    def name_sizes(node: Mapping[str, Any]) -> Mapping[str, Any]:
        if node.get("op") != "input":
            return node
        return {**node, "shape": [f"axis_{k}" if n == UNKNOWN else n for k, n in enumerate(graph[node["name"]].shape)]}

    is_named = all(UNKNOWN not in x.shape for x in graph.leaves.values())
    return graph if is_named else Graph(list(map(name_sizes, graph.nodes())), graph.dtype)


def _with_bodies(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from _with_bodies(node.op.body.nodes) if isinstance(node.op, RecordedConstruct) else ()


def _clipped_sizes(size: Size) -> Iterator[Size]:
    """Yield each `p` for which a size has the factor `max(p, 0)`, at any depth."""
    for factor in (f for factors in size.terms for f in factors) if isinstance(size, NamedSize) else ():
        if (inner := clipped_size(factor)) is not None:
            yield from (inner, *_clipped_sizes(inner))
        elif factor.startswith("("):
            yield from _clipped_sizes(evaluate_size(factor[1:-1].rpartition("//")[0]))


class _Export:
    def __init__(self, graph: Graph, outputs: Sequence[str], fixed: Mapping[str, int]) -> None:
        self._graph, self._outputs, self._fixed = graph, outputs, fixed
        self._dependencies = find_dependencies(graph, outputs, ())
        self.leaves = list(self._dependencies.leaves)
        all_inputs = [name for name, x in graph.leaves.items() if isinstance(x.node.op, Input)]
        self.inputs = [name for name in all_inputs if name in self.leaves]
        for size in self._dependencies.sizes:  # An input may be needed for one of its sizes alone.
            if size not in fixed and not any(size in graph[name].shape for name in self.inputs):
                self.inputs += [name for name in all_inputs if size in graph[name].shape][:1]
        names = {size: None for name in all_inputs for size in graph[name].shape if isinstance(size, str)}
        if unknown := fixed.keys() - names.keys():
            raise unknown_name_error("size", min(unknown), names)
        self._free = [n for n in names if n not in fixed and any(n in graph[name].shape for name in self.inputs)]
        shapes = {x.shape for node in _with_bodies(toposort([graph[name] for name in outputs])) for x in node.outputs}
        self._sizes = {size for shape in shapes for size in shape} | set(self._free)
        self._counts = {product(shape) for shape in shapes} - {UNKNOWN}

    def write(self) -> onnx.GraphProto:
        errors: list[GraphError] = []
        try:
            if not self._free:
                return self._write_for([dict(self._fixed)])
            if UNKNOWN in self._sizes:
                errors.append(GraphError("a tensor's size does not follow from the inputs' named sizes"))
            for samples in () if errors else self._draw_samples():
                try:
                    return self._write_for(samples)
                except _NoCounterpart:
                    raise
                except GraphError as error:
                    errors.append(error)
        except _NoCounterpart as error:
            raise UnsupportedError(f"ONNX has no counterpart of {error.detail}, which these outputs need") from None
        example = ",".join(f"{name}:N" for name in self._free)
        advice = f"fix some at the numbers that the model is meant for, with sizes={example}"
        raise UnsupportedError(
            f"the sizes cannot all stay free, as trying several showed: {errors[0].detail}; {advice}"
        )

    def _draw_samples(self) -> Iterator[list[dict[str, int]]]:
        """Each size takes two neighbouring values, which differ in every remainder, and none that another size has."""
        rng = random.Random(0)
        for numbers in _SAMPLE_RANGES:
            pool, columns = [n for n in numbers if n not in self._sizes], []
            for _ in self._free:
                pairs = [(n, n + 1) for n in pool if n + 1 in pool]
                if not pairs or len(pool) < _SAMPLES:
                    break
                pair = rng.choice(pairs)
                column = [*pair, *rng.sample([n for n in pool if n not in pair], _SAMPLES - 2)]
                columns.append(rng.sample(column, _SAMPLES))
                pool = [n for n in pool if n not in column]
            else:
                yield [{**self._fixed, **dict(zip(self._free, row, strict=True))} for row in zip(*columns, strict=True)]

    def _lower(self, sizes: Mapping[str, int]) -> tuple[Lowering, list[str]]:
        graph, lowering = self._graph, Lowering()
        shapes = {name: [sizes.get(str(n), n) for n in graph[name].shape] for name in (*self.leaves, *self.inputs)}
        model = Model(
            graph, tensors={name: np.broadcast_to(0, list(map(int, shape))) for name, shape in shapes.items()}
        )
        trace = Trace(
            graph, self._dependencies, bind(model, self._dependencies, Feed())._replace(sizes=(*sizes.items(),))
        )
        with use_scope(trace.scope):
            lowering.names |= {trace[name]: name for name in self.leaves}
            results = simplify(expand([graph[name] for name in self._outputs]))
            try:
                return lowering, list(map(lowering.name, results))
            except UnsupportedError as error:
                raise _NoCounterpart(error.detail) from None

    def _write_for(self, samples: Sequence[Mapping[str, int]]) -> onnx.GraphProto:
        (lowering, results), *others = map(self._lower, samples)
        if any(other.nodes != lowering.nodes for other, _ in others):
            raise GraphError("an op has another form at each size")
        varying = {}
        for name, first in list(lowering.constants.items()):
            arrays = [first, *(other.constants[name] for other, _ in others)]
            if any(x.shape != first.shape for x in arrays):
                raise GraphError("an op has another form at each size")
            if any(x.tobytes() != first.tobytes() for x in arrays):
                varying[name] = arrays
                del lowering.constants[name]

        computation, lowering.nodes = lowering.nodes, []
        conditions = self._write_sizes(lowering, samples, varying)
        lowering.nodes += computation
        with use_scope(Scope("expanding")):
            for name, result in zip(self._outputs, results, strict=True):
                y = lowering.tensor(result, ((), self._graph[name].dtype))
                for condition, detail in conditions:
                    y = require(lowering.tensor(condition, ((1,), "bool")), y, detail, "", None)
                if name not in self.leaves:
                    lowering.add("Identity", y)
                    lowering.nodes[-1].output[0] = name
        constants = [numpy_helper.from_array(x, name) for name, x in lowering.constants.items()]
        inputs, outputs = (list(map(self._describe, names)) for names in (self.inputs, self._outputs))
        return helper.make_graph(lowering.nodes, "gradwire", inputs, outputs, constants)

    def _write_sizes(
        self, lowering: Lowering, samples: Sequence[Mapping[str, int]], varying: Mapping[str, Sequence[Any]]
    ) -> list[tuple[str, str]]:
        """Write the constants that depend on the sizes. Return each condition on the sizes, with its error message.

        The nodes hold only on the samples' side of a slice's clipped bound, and for sizes of one name that agree.
        """
        values, conditions = {name: lowering.constant([size]) for name, size in self._fixed.items()}, []
        for name in self.inputs:
            for axis, size in enumerate(self._graph[name].shape):
                if isinstance(size, str) and size in self._free:
                    own = lowering.add("Shape", name, start=axis, end=axis + 1)
                    if values.setdefault(size, own) != own:
                        conditions.append((lowering.add("Equal", own, values[size]), f"the inputs disagree on {size}"))
        if not self._free:
            return []
        rules = SizeRules(samples, self._sizes | self._counts, lowering, values)
        rules.write(varying)
        for size in sorted(set(itertools.chain(*map(_clipped_sizes, self._sizes))), key=str):
            found = rules.at_samples(size)
            if min(found) < 0 < max(found):
                raise GraphError("a slice's bound lies among the sizes that were tried")
            operator, side = ("GreaterOrEqual", "least") if min(found) >= 0 else ("LessOrEqual", "most")
            conditions.append((lowering.add(operator, rules.value_of(size), [0]), f"{size} must be at {side} 0"))
        return conditions

    def _describe(self, name: str) -> onnx.ValueInfoProto:
        x = self._graph[name]
        shape = [self._fixed.get(str(size), size) for size in public_shape(x.shape)]
        return helper.make_tensor_value_info(name, ELEMENT_TYPES[x.dtype], shape)
