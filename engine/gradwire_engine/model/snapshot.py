"""Converts a model to plain data and named arrays, and back. Stored sessions and checkpoints both hold this form.

A snapshot is a header, the graph's parts, and the arrays. A resident tensor's array has its node's name. The other
arrays' names begin with `gradwire/`, which no node's name can.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeAlias

from pydantic import Field

from gradwire_engine.core.arrays import SparseGradient, read_array
from gradwire_engine.core.dtypes import Array, FloatType
from gradwire_engine.core.errors import GraphError, quote
from gradwire_engine.core.leaves import ConstantLeaf, Parameter
from gradwire_engine.core.memory import check_model_bytes
from gradwire_engine.core.sizes import shapes_differ
from gradwire_engine.core.validation import StrictSchema
from gradwire_engine.graph.declarations import Declaration, replace_values
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.feed import SCHEDULE_FACTOR, Slot
from gradwire_engine.model.gradients import read_gradient
from gradwire_engine.model.model import Backend, Model
from gradwire_engine.model.optimizer_state import DEFAULT
from gradwire_engine.model.settings import OptimizerName, Seed
from gradwire_engine.nn.optimizers import AnyOptimizer

Counter: TypeAlias = Annotated[int, Field(ge=0, lt=2**53)]

DECLARED = "gradwire/declared/"
"""The prefix for the value that a leaf was declared with, where that may differ from its present value."""
_ACCUMULATED = "gradwire/accumulated/"
_OPTIMIZER, _NAMED_OPTIMIZER = "gradwire/optimizer/", "gradwire/optimizers/"


class _NamedOptimizer(StrictSchema):
    settings: AnyOptimizer
    position: Counter


class Header(StrictSchema):
    dtype: FloatType
    seed: Seed
    steps: Counter
    accumulations: Counter
    schedule_start: Counter
    optimizer: AnyOptimizer | None = None
    optimizers: dict[OptimizerName, _NamedOptimizer] = Field(default_factory=dict)


def header_fields(model: Model) -> dict[str, object]:
    optimizer_state = model.optimizer_state
    positions, named = optimizer_state.positions, optimizer_state.named_optimizers.items()
    further = {name: {"settings": settings, "position": positions[name]} for name, settings in named}
    return {
        "dtype": model.graph.dtype,
        "seed": model.seed,
        "steps": optimizer_state.steps,
        "accumulations": optimizer_state.accumulations,
        "schedule_start": optimizer_state.steps - positions.get(DEFAULT, 0),
        "optimizer": optimizer_state.optimizer,
        **({"optimizers": further} if further else {}),
    }


def part_nodes(part: Sequence[Declaration]) -> list[Any]:
    """Return one part of a graph as JSON nodes. Each value is replaced by `true`, since it is among the arrays."""
    return replace_values([declaration.fields for declaration in part], lambda _: True)


def array_name(slot: Slot) -> str:
    """Return the name of a resident tensor's array, or of one of the optimizer's."""
    prefix = f"{_NAMED_OPTIMIZER}{slot.optimizer}/" if slot.optimizer else _OPTIMIZER
    return f"{prefix}{slot.name}/{slot.part}" if slot.source == "state" else slot.name


def _state_slot(key: str) -> Slot:
    """Undo `array_name` for an optimizer's array."""
    owner, _, rest = key.removeprefix(_NAMED_OPTIMIZER).partition("/")
    if key.startswith(_OPTIMIZER):
        owner, rest = DEFAULT, key.removeprefix(_OPTIMIZER)
    name, _, part = rest.partition("/")
    return Slot("state", name, part, owner)


def named_arrays(model: Model) -> dict[str, Array]:
    """Return the model's own arrays, not copies, so later steps write those that are not frozen."""
    arrays = model.tensors | _declared_arrays(model, model.graph.values.after(0))
    for slot, array in model.optimizer_state.arrays.items():
        arrays[array_name(slot)] = array
    for name, gradient in model.optimizer_state.accumulated.items():
        if isinstance(gradient, SparseGradient):
            arrays[f"{_ACCUMULATED}{name}/rows"], gradient = gradient.rows, gradient.values
        arrays[_ACCUMULATED + name] = gradient
    return arrays


def arrays_added_since(model: Model, earlier: Graph) -> dict[str, Array]:
    """Return the part of `named_arrays` that belongs to the nodes added since the earlier graph."""
    graph = model.graph
    tensors = {name: model.tensors[name] for name in graph.leaves.after(len(earlier.leaves)) if name in model.tensors}
    return tensors | _declared_arrays(model, graph.values.after(len(earlier.values)))


def _declared_arrays(model: Model, values: Mapping[str, Array]) -> dict[str, Array]:
    # A parameter's declared value is listed even while they are equal, so that a table's first step need not save it.
    return {
        DECLARED + name: value
        for name, value in values.items()
        if isinstance(leaf := model.graph[name].node.op, Parameter)
        or (value is not model.tensors[name] and not isinstance(leaf, ConstantLeaf))
    }


def is_written_by_steps(model: Model, name: str) -> bool:
    leaf = model.graph.leaves.get(name)
    return isinstance(leaf.node.op, Parameter) if leaf is not None else not name.startswith(DECLARED)


def restore(header: Header, parts: Sequence[Any], arrays: Mapping[str, Array], backend: Backend) -> Model:
    """Build a model from a snapshot, validating all of it, since it may be a caller's file.

    The model shares the arrays that are frozen, and copies the others.
    """
    graph = _restore_graph(header.dtype, parts, arrays)
    tensors = {}
    for name, leaf in graph.leaves.items():
        if name in graph.values and (DECLARED + name not in arrays or isinstance(leaf.node.op, ConstantLeaf)):
            tensors[name] = graph.values[name]
        elif name in arrays or name in graph.values or isinstance(leaf.node.op, Parameter):
            tensors[name] = _checked_array(arrays, name, leaf.shape, leaf.dtype)
    model = Model(graph, header.seed, backend, tensors=tensors)
    if header.optimizer:
        model.set_optimizer(header.optimizer)
    optimizer_state = model.optimizer_state
    optimizer_state.steps, optimizer_state.accumulations = header.steps, header.accumulations
    optimizer_state.positions[DEFAULT] = max(header.steps - header.schedule_start, 0)
    for name, further in header.optimizers.items():
        model.set_optimizer(further.settings, name)
        optimizer_state.positions[name] = further.position
    for key in arrays:
        if key.startswith((_OPTIMIZER, _NAMED_OPTIMIZER)):
            slot = _state_slot(key)
            name, part = slot.name, slot.part
            is_count = Slot("state", name, part) == SCHEDULE_FACTOR or (name in graph.leaves and part == "step")
            shape, dtype = ((), "float64") if is_count else (graph[name].shape, graph[name].dtype)
            optimizer_state.arrays[slot] = array = _checked_array(arrays, key, shape, dtype)
            if part == "step" and not 0 <= array < 2**53:
                raise GraphError(f"the tensor {quote(key)} counts steps, and is {array}")
    for name in graph.trainable:
        if (values := arrays.get(_ACCUMULATED + name)) is not None:
            rows = arrays.get(f"{_ACCUMULATED}{name}/rows")
            given = values if rows is None else {"shape": graph[name].shape, "rows": rows, "values": values}
            optimizer_state.accumulated[name] = read_gradient(graph, name, given)
    check_model_bytes(model.nbytes)
    return model


def _restore_graph(dtype: FloatType, parts: Sequence[Any], arrays: Mapping[str, Array]) -> Graph:
    try:
        first, *later = (replace_values(part, lambda name: arrays.get(DECLARED + name, arrays[name])) for part in parts)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise GraphError("the graph's nodes, or the values of its leaves, are not all there") from None
    return Graph(first, dtype, later=later)


def _checked_array(arrays: Mapping[str, Array], name: str, shape: Any, dtype: Any) -> Array:
    if name not in arrays or arrays[name].dtype != dtype or shapes_differ(shape, arrays[name].shape):
        raise GraphError(f"the tensor {quote(name)} is missing, or is not {dtype} of shape {list(shape)}")
    return read_array(arrays[name], dtype)
