"""Writes a graph of primitives as ONNX's nodes, for one set of sizes."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper

from gradwire_engine.core.context import safepoint
from gradwire_engine.core.dtypes import FLOATS, Array, DType
from gradwire_engine.core.sizes import concrete_shape
from gradwire_engine.core.tensor import Node, Tensor, TensorType, toposort
from gradwire_engine.onnx import elementwise
from gradwire_engine.onnx.values import ELEMENT_TYPES, UnsupportedError
from gradwire_engine.ops.logic import where
from gradwire_engine.ops.patches import patch_window
from gradwire_engine.primitives.base import Literal, Placeholder, Primitive, literal
from gradwire_engine.primitives.checks import Require, require
from gradwire_engine.primitives.elementwise import Cast, Composite, Elementwise, cast
from gradwire_engine.primitives.function import types_of
from gradwire_engine.primitives.indexing import CheckIndices, Gather, IndexTable, Iota, Scatter
from gradwire_engine.primitives.layout import Assemble, Broadcast, Permute, Reshape, Window, broadcast, full, reshape
from gradwire_engine.primitives.ordering import ArgSort, RunningSum
from gradwire_engine.primitives.random import RandomUniform
from gradwire_engine.primitives.reduction import Correlate, MatMul, Reduce
from gradwire_engine.transforms.calls import Call, When, any_true
from gradwire_engine.transforms.loops import Scan
from gradwire_engine.transforms.while_loops import ReverseLoop, While

_REDUCTIONS = {"add": "ReduceSum", "maximum": "ReduceMax", "minimum": "ReduceMin"}
_BEFORE_THE_START = -(2**62)


@dataclass(frozen=True)
class _Convolution(Primitive):
    """The product of some filters with an input's patches, which runtimes compute far quicker as one operator."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]


class Lowering:
    """Its own values' names begin with a slash, which no node's name can."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, Array] = {}
        """The small arrays that the nodes use, in whichever graph. Some depend on the sizes."""
        self.names: dict[Tensor, str] = {}
        self._serials = itertools.count()
        self._depth = 0

    def add(self, operator: str, /, *inputs: Tensor | str | Sequence[int], **attributes: Any) -> str:
        return self.add_node(operator, inputs, 1, **attributes)[0]

    def add_node(self, operator: str, inputs: Sequence[Any], output_count: int, **attributes: Any) -> list[str]:
        """An input is a tensor, the name of a value, or a list of integers."""
        names = [
            x if isinstance(x, str) else self.name(x) if isinstance(x, Tensor) else self.constant(x) for x in inputs
        ]
        outputs = [self._new_name() for _ in range(output_count)]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def constant(self, value: Any, dtype: str = "int64") -> str:
        name = self._new_name()
        self.constants[name] = np.array(value, dtype)
        return name

    def name(self, tensor: Tensor) -> str:
        """Return the name of a tensor's value, after writing the nodes that it needs."""
        nodes = toposort([tensor], stop=lambda node: node.outputs[0] in self.names)
        needed = {tensor.node}
        for node in reversed(nodes):
            if node in needed:
                needed.update(x.node for x in _shortened(node)[1])
        for node in nodes:
            if node in needed and node.outputs[0] not in self.names:
                safepoint()
                results = self._lower(*_shortened(node), node.outputs)
                for y, result in zip(node.outputs, results if isinstance(results, list) else [results], strict=True):
                    self.names[y] = result if isinstance(result, str) else self.name(result)
        return self.names[tensor]

    def tensor(self, name: str, kind: TensorType) -> Tensor:
        """Return a tensor that stands for a value, to use in further primitives."""
        x = Placeholder(name, *kind)()
        self.names[x] = name
        return x

    def _new_name(self) -> str:
        return f"/{next(self._serials)}"

    def _lower(self, op: Primitive, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
        """Return a name or a tensor for the result, or a list of those for the results."""
        y, shape = outputs[0], list(concrete_shape(outputs[0].shape))
        match op, inputs:
            case Literal(), _:
                return self.constant(op.value, op.dtype)
            case Elementwise(), _:
                return self._elementwise(op, inputs, y)
            case elementwise.Operator(), _:
                return self.add(op.name, *inputs, **dict(op.attributes))
            case Cast(), [x]:
                return self._cast(x, y.dtype)
            case Reshape(), [x]:
                return self.add("Reshape", x, shape, allowzero=1)
            case Permute(), [x]:
                return self.add("Transpose", x, perm=op.axes)
            case Broadcast(), [x]:
                return self.add("Expand", x, shape)
            case Window(), [x]:
                return self._window(op, x)
            case Assemble(), _:
                return self._assemble(op, inputs)
            case Reduce() | ArgSort(), [x] if x.dtype in ("bool", "uint8"):
                return cast(op(cast(x, "int64")), y.dtype)
            case Reduce(), [x]:
                found = self.tensor(self.add(_REDUCTIONS[op.combiner], x, op.axes), (y.shape, y.dtype))
                may_hide_nan = op.combiner != "add" and x.dtype in FLOATS
                return found + Reduce("add", op.axes)(where(x == x, 0, x)) if may_hide_nan else found
            case MatMul(), _:
                return self.add("MatMul", *inputs)
            case _Convolution(), [x, filters]:
                groups, count, _ = concrete_shape(filters.shape)
                weight = reshape(filters, (groups * count, int(x.shape[1]) // groups, *op.kernel))
                result = self.add("Conv", x, weight, group=groups, strides=op.strides, dilations=op.dilations)
                return self.add("Reshape", result, shape)
            case Correlate(), [signal, kernel]:
                steps = np.eye(signal.ndim, dtype=int).tolist()
                patches = Window((*shape, kernel.shape[-1]), (0,) * y.ndim, tuple(map(tuple, [*steps, steps[-1]])))
                return (patches(signal) @ kernel[..., None])[..., 0]
            case Iota(), _:
                return self.add("Range", *map(self.constant, (0, op.length, 1)))
            case IndexTable(), _:
                return self.constant(op.values)
            case CheckIndices(), [x]:
                x = where(x < 0, x + int(op.size), x) if op.wraps else x
                return require((x >= 0) & (x < int(op.size)), x, f"{op.noun} out of range", "", op.node_name)
            case Require(), [condition, x]:
                return self._require(op, condition, x)
            case Gather(), [table, indices] if table.shape[0] == 1:
                return self.add("Gather", table, reshape(indices, indices.shape[1:]), axis=1)
            case Gather(), [table, indices]:
                return self.add("GatherND", table, reshape(indices, (*indices.shape, 1)), batch_dims=1)
            case Scatter(), [values, indices]:
                return self._scatter(y, broadcast(reshape(indices, (*indices.shape, 1)), values.shape), values, 1)
            case ArgSort(), [x]:
                return self.add_node("TopK", [x, shape[-1:]], 2, largest=int(op.descending))[1]
            case RunningSum(), [x]:
                return self.add("CumSum", x, self.constant(-1))
            case RandomUniform(), _ if not self._depth:
                return self.add("RandomUniformLike", full(y.shape, 0, y.dtype))
            case When(), [*arguments, condition]:
                zeros = self._subgraph([], lambda: [full(x.shape, 0, x.dtype) for x in outputs])
                taken = self._subgraph([], lambda: op.function(*arguments))
                return self.add_node("If", [condition], len(outputs), then_branch=taken, else_branch=zeros)
            case Call(), _:
                return op.function(*inputs)
            case Scan(), _:
                return self._scan(op, inputs)
            case While(), _:
                return self._while(op, inputs)
            case ReverseLoop(), _:
                return self._reverse_loop(op, inputs)
        is_random = isinstance(op, RandomUniform | Placeholder)  # The only placeholder without a name is the key.
        raise UnsupportedError("random numbers in a loop or a function" if is_random else type(op).__name__)

    def _elementwise(self, op: Elementwise, inputs: Sequence[Tensor], y: Tensor) -> Tensor | str:
        dtype = inputs[-1].dtype
        if isinstance(op, Composite):
            return broadcast(op.formula(*inputs[: op.reads]), y.shape)
        if dtype == "bool" and op.name in elementwise.FOR_BOOLEANS:
            return self.add(elementwise.FOR_BOOLEANS[op.name], *inputs)
        if op.name in ("identity", "stop_gradient"):
            return inputs[0]
        if dtype in ("bool", "uint8") and op.name != "equal":  # Many operators lack these types.
            condition = inputs[: op.name == "where"]
            return cast(op(*condition, *(cast(x, "int32") for x in inputs[len(condition) :])), y.dtype)
        operators = elementwise.OPERATORS | (elementwise.FOR_FLOAT32 if dtype == "float32" else {})
        if op.name in operators:
            return self.add(operators[op.name], *inputs)
        if op.name not in elementwise.FORMULAS:
            raise UnsupportedError(op.name)
        return elementwise.FORMULAS[op.name](*inputs)

    def _cast(self, x: Tensor, dtype: DType) -> Tensor:
        def convert(x: Tensor) -> Tensor:
            return self.tensor(self.add("Cast", x, to=ELEMENT_TYPES[dtype]), (x.shape, dtype))

        is_rounded = x.dtype in FLOATS and dtype not in ("bool", *FLOATS)
        return elementwise.to_integers(x, dtype, convert) if is_rounded else convert(x)

    def _require(self, op: Require, condition: Tensor, x: Tensor) -> str:
        """ONNX has no assertion, so a failure is an index out of range, in a node whose name tells the cause."""
        name = self.add("Gather", self.add("Unsqueeze", x, [0]), cast(any_true(~condition), "int64"))
        self.nodes[-1].name = f"{op.make_error().detail} ({name})"
        return name

    # Windows

    def _window(self, window: Window, x: Tensor) -> Tensor:
        """A window that keeps the axes apart and in order is a slice. Any other is looked up by its positions."""
        moved = [[axis for axis, step in enumerate(steps) if step] for steps in window.steps]
        axes = list(itertools.chain(*moved))
        if max(map(len, moved), default=0) > 1 or axes != sorted(set(axes)):
            kept, positions = _positions(window, concrete_shape(x.shape))
            flat = reshape(x, (*x.shape[:kept], math.prod(concrete_shape(x.shape[kept:]))))
            return self.tensor(self.add("Gather", flat, positions, axis=kept), (window.shape, x.dtype))
        lengths, steps = [1] * x.ndim, [1] * x.ndim
        for k, (axis,) in ((k, own) for k, own in enumerate(moved) if own):
            lengths[axis], steps[axis] = int(window.shape[k]), window.steps[k][axis]
        if x.ndim:
            ends = [start + length * step for start, length, step in zip(window.start, lengths, steps, strict=True)]
            ends = [_BEFORE_THE_START if end < 0 else end for end in ends]
            x = self.tensor(self.add("Slice", x, window.start, ends, range(x.ndim), steps), (tuple(lengths), x.dtype))
        shape = tuple(size if own else 1 for size, own in zip(window.shape, moved, strict=True))
        return broadcast(reshape(x, shape), window.shape)

    def _assemble(self, op: Assemble, parts: Sequence[Tensor]) -> Tensor | str:
        shape, dtype = concrete_shape(op.shape), parts[0].dtype
        if dtype == "bool":
            return cast(op(*(cast(x, "int32") for x in parts)), dtype)
        is_box = [len(w.steps) == len(shape) and np.array_equal(w.steps, np.eye(len(shape))) for w in op.windows]
        for axis in range(len(shape)) if all(is_box) else ():
            *starts, end = itertools.accumulate((int(x.shape[axis]) for x in parts), initial=0)
            fills = all(x.shape[:axis] + x.shape[axis + 1 :] == shape[:axis] + shape[axis + 1 :] for x in parts)
            if fills and end == shape[axis] and starts == [window.start[axis] for window in op.windows]:
                return self.add("Concat", *parts, axis=axis)
        terms = []
        for window, x, is_padded in zip(op.windows, parts, is_box, strict=True):
            if is_padded:
                after = [size - start - int(own) for size, start, own in zip(shape, window.start, x.shape, strict=True)]
                terms.append(self.tensor(self.add("Pad", x, [*window.start, *after]), (shape, dtype)))
                continue
            kept, positions = _positions(window, shape)
            values = reshape(x, (*shape[:kept], math.prod(concrete_shape(positions.shape))))
            flat = full((*shape[:kept], math.prod(shape[kept:])), 0, dtype)
            name = self._scatter(flat, broadcast(reshape(positions, values.shape[-1:]), values.shape), values, kept)
            terms.append(reshape(self.tensor(name, (flat.shape, dtype)), shape))
        return sum(terms[1:], terms[0])

    def _scatter(self, like: Tensor, indices: Tensor, values: Tensor, axis: int) -> str:
        return self.add("ScatterElements", full(like.shape, 0, like.dtype), indices, values, axis=axis, reduction="add")

    # Loops

    def _subgraph(self, types: Sequence[TensorType], build: Callable[..., Sequence[Tensor]]) -> GraphProto:
        outer, known = self.nodes, self.names
        self.nodes, self.names, self._depth = [], dict(known), self._depth + 1
        variables = [self.tensor(self._new_name(), kind) for kind in types]
        results = [_describe(self.add("Identity", y), y) for y in build(*variables)]
        graph = helper.make_graph(
            self.nodes, self._new_name(), [_describe(self.names[x], x) for x in variables], results
        )
        self.nodes, self.names, self._depth = outer, known, self._depth - 1
        return graph

    def _loop(
        self, limit: Tensor | str, goes_on: Tensor, initial: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
    ) -> list[str]:
        """`step(iteration, *carried)` returns whether to go on, the next carried values, and those to collect."""
        types: list[TensorType] = [((), "int64"), ((), "bool"), *types_of(initial)]
        body = self._subgraph(types, lambda iteration, _, *carried: step(iteration, *carried))
        return self.add_node("Loop", [limit, goes_on, *initial], len(body.output) - 1, body=body)

    def _row(self, x: Tensor | str, index: Tensor, kind: TensorType) -> Tensor:
        return self.tensor(self.add("Gather", x, index), kind)

    def _scan(self, op: Scan, inputs: Sequence[Tensor]) -> list[str]:
        initial, sequences, invariants = op.split(inputs)
        length = literal(int(op.length), "int64")

        def step(iteration: Tensor, *carried: Tensor) -> list[Tensor]:
            index = length - 1 - iteration if op.reverse else iteration
            slices = [self._row(x, index, (x.shape[1:], x.dtype)) for x in sequences]
            return [_true(), *op.body(*carried, *slices, *invariants)]

        results = self._loop(length, _true(), initial, step)
        for k in range(op.carry_count, len(results)) if op.reverse else ():
            results[k] = self.add("Slice", results[k], [-1], [_BEFORE_THE_START], [0], [-1])
        return results

    def _while(self, op: While, inputs: Sequence[Tensor]) -> list[str]:
        """ONNX tests a condition after each iteration, and `While` before."""
        initial, invariants = inputs[: op.carry_count], inputs[op.carry_count :]

        def step(_: Tensor, *carried: Tensor) -> list[Tensor]:
            next_values = op.body(*carried, *invariants)[:-1]
            return [op.body(*next_values, *invariants)[-1], *next_values]

        return self._loop("", op.body(*inputs)[-1], initial, step)

    def _reverse_loop(self, op: ReverseLoop, inputs: Sequence[Tensor]) -> list[str]:
        """An ONNX loop can collect any number of values, so the carries of every iteration are kept."""
        count, end, iterations = op.carry_count, len(op.body.results), inputs[-1]
        initial, adjoints, invariants = inputs[:count], inputs[count:end], inputs[end:-1]

        def forward(_: Tensor, *carried: Tensor) -> list[Tensor]:
            return [_true(), *op.body(*carried, *adjoints, *invariants)[:count], *carried]

        def backward(iteration: Tensor, *carried: Tensor) -> list[Tensor]:
            states = [self._row(x, iterations - 1 - iteration, kind) for x, kind in zip(saved, types, strict=True)]
            return [_true(), *op.body(*states, *carried, *invariants)[count:]]

        saved, types = self._loop(iterations, _true(), initial, forward)[count:], types_of(initial)
        return self._loop(iterations, _true(), adjoints, backward)


def _true() -> Tensor:
    return literal(True, "bool")


def _describe(name: str, x: Tensor) -> Any:
    return helper.make_tensor_value_info(name, ELEMENT_TYPES[x.dtype], [None] * x.ndim)


def _shortened(node: Node) -> tuple[Primitive, Sequence[Tensor]]:
    """Return the primitive to write for a node, and the inputs that it needs."""
    op = node.op_as(Primitive)
    if isinstance(op, Elementwise) and isinstance(source := node.inputs[0].node.op, Elementwise):  # noqa: SIM102
        if shortcut := elementwise.SHORTCUTS.get((op.name, source.name)):
            return shortcut, node.inputs[0].node.inputs
    if isinstance(op, MatMul) and (convolution := _as_convolution(*node.inputs)):
        return convolution
    return op, node.inputs[: 0 if isinstance(op, RandomUniform) else 2 if isinstance(op, Require) else None]


def _as_convolution(filters: Tensor, columns: Tensor) -> tuple[Primitive, Sequence[Tensor]] | None:
    """Recognise what `ops.convolution` writes for a batch in float32, the only type that every runtime convolves."""
    if not (isinstance(columns.node.op, Reshape) and (filters.ndim, columns.ndim, filters.dtype) == (3, 4, "float32")):
        return None
    patches = columns.node.inputs[0].node
    if not isinstance(window := patches.op, Window) or (rank := patches.inputs[0].ndim - 2) < 1:
        return None
    x, kernel = patches.inputs[0], concrete_shape(window.shape[2 : 2 + rank])
    if len(window.shape) != 2 + 2 * rank or columns.shape[:2] != (x.shape[0], filters.shape[0]):
        return None
    dilations, strides = ([window.steps[first + k][2 + k] for k in range(rank)] for first in (2, 2 + rank))
    is_whole = min(*strides, *dilations) > 0 and columns.shape[3] == math.prod(concrete_shape(window.shape[-rank:]))
    if is_whole and window == patch_window(x.shape, range(2, x.ndim), kernel, strides, dilations):
        return _Convolution(kernel, strides, dilations), [x, filters]
    return None


def _positions(window: Window, whole: Sequence[int]) -> tuple[int, Tensor]:
    """Return how many leading axes a window leaves alone, and where its other elements lie in the rest, flattened."""
    steps, kept = np.array(window.steps, int).reshape(len(window.shape), len(whole)), 0
    while (
        kept < min(steps.shape)
        and window.shape[kept] == whole[kept]
        and steps[kept, kept] == 1 == abs(steps[kept]).sum() == abs(steps[:, kept]).sum()
    ):
        kept += 1
    strides = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    positions = literal(int(np.dot(window.start, strides)), "int64")
    for size, step in zip(window.shape[kept:], steps[kept:], strict=True):
        positions = reshape(positions, (*positions.shape, 1)) + Iota(size)() * int(step @ strides)
    return kept, positions
