"""The lowering rules of the primitives with a body. Each body is in the bytecode once, between jumps."""

import struct
from collections.abc import Mapping, Sequence

from gradwire_engine.compiler.loop_fission import split_loop
from gradwire_engine.compiler.lowering import Lowering, Subroutine, constant, lower, new_result
from gradwire_engine.compiler.matmul import pack_for_loop
from gradwire_engine.compiler.parallel_map import is_parallel, lower_in_parallel
from gradwire_engine.compiler.statements import ControlStatement, Instruction, Label, Part, Statement
from gradwire_engine.compiler.views import Buffer, Source, View
from gradwire_engine.core.errors import GradwireError
from gradwire_engine.core.sizes import concrete_shape
from gradwire_engine.core.tensor import Node, Tensor
from gradwire_engine.primitives.base import Placeholder
from gradwire_engine.primitives.checks import Require
from gradwire_engine.primitives.function import Function, close
from gradwire_engine.primitives.reduction import MatMul
from gradwire_engine.runtime.kernels import basic, control
from gradwire_engine.transforms.calls import Call, When
from gradwire_engine.transforms.loops import Loop, Scan
from gradwire_engine.transforms.while_loops import ReverseLoop, While

# With 1,024 checkpoints, a million iterations are reversed in under three forward passes; with 12, in about ten.
_CHECKPOINT_BYTES = 8 << 20
_MIN_CHECKPOINTS, _MAX_CHECKPOINTS = 12, 2048
_MIN_ITERATIONS_TO_UNROLL = 16
_MAX_NARROW_COLUMNS = 24
_MAX_TINY_WEIGHT = 64


@lower.register
def _lower_require(op: Require, lowering: Lowering, node: Node) -> Source:
    conditions = lowering.contiguous(node.inputs[0])
    has_number = len(node.inputs) > 2

    def make_error(word: int) -> GradwireError:
        return op.make_error(*struct.unpack("d", struct.pack("q", word))) if has_number else op.make_error()

    detail = lowering.view(node.inputs[2]) if has_number else conditions
    arguments = basic.RequireTrueArgs(conditions, conditions.elements, detail)
    lowering.emit(Instruction(basic.require_true, arguments, make_error=make_error))
    return lowering.places[node.inputs[1]]


@lower.register
def _lower_scan(op: Scan, lowering: Lowering, node: Node) -> list[Source]:
    if is_parallel(op):
        return lower_in_parallel(op, lowering, node)
    if split := split_loop(op, node.inputs):
        return list(map(lowering.lower_instead, split))
    length = int(op.length)
    initial, sequences, invariants = op.split(node.inputs)
    state = _copy_state(lowering, initial)
    collected = [new_result(node, k) for k in range(len(state), len(node.outputs))]
    cursors: list[control.Cursor] = []

    def current_slice(sequence: View) -> View:
        if op.reverse:
            offset = sequence.offset + sequence.strides[0] * (length - 1)
            sequence = sequence._replace(offset=offset, strides=(-sequence.strides[0], *sequence.strides[1:]))
        return _add_cursor(lowering, cursors, sequence)

    slices = [current_slice(lowering.view(x)) for x in sequences]
    packed = _pack_weights(lowering, op, node, len(state) + len(slices))
    arguments = [*state, *slices, *(lowering.places[x] for x in invariants)]
    body, results = _start_body(lowering, op.body, arguments, packed, repeats=length >= _MIN_ITERATIONS_TO_UNROLL)
    body.compute(results)
    pinned = {view.buffer for view in _views(arguments)}
    for x, sequence in zip(results[len(state) :], collected, strict=True):
        body.store_result(x, current_slice(sequence), pinned)
    body.overwrite(state, [body.places[x] for x in results[: len(state)]])

    counter, moving, start = lowering.new_base(), control.Cursors(len(cursors), cursors), Label()
    parts: list[Part] = [
        Instruction(control.begin_loop, control.BeginLoopArgs(counter, length, moving)),
        start,
        body.statements,
        Instruction(
            control.end_iteration, control.EndIterationArgs(0, counter, moving), [*state, *collected], target=start
        ),
    ]
    lowering.emit(ControlStatement("loop", parts, [*_views(arguments), *packed.values()], [*state, *collected]))
    return [*state, *collected]


@lower.register
def _lower_while(op: While, lowering: Lowering, node: Node) -> list[Source]:
    state = _copy_state(lowering, node.inputs[: op.carry_count])
    packed = _pack_weights(lowering, op, node, len(state))
    arguments = [*state, *(lowering.places[x] for x in node.inputs[len(state) : len(op.body.parameters)])]
    body, (*next_values, condition) = _start_body(lowering, op.body, arguments, packed, repeats=True)
    start, end = Label(), Label()
    body.compute([condition])
    leave = _jump_unless(body.view(condition), end)
    test = body.take_statements()
    body.compute(next_values)
    body.overwrite(state, [body.places[x] for x in next_values])
    parts: list[Part] = [start, test, leave, body.statements, _jump(start), end]
    lowering.emit(ControlStatement("while", parts, [*_views(arguments), *packed.values()], state))
    return list(state)


@lower.register
def _lower_reverse_loop(op: ReverseLoop, lowering: Lowering, node: Node) -> list[Source]:
    count = op.carry_count
    variables = _copy_state(lowering, node.inputs[: count + len(node.outputs)])
    state, adjoints = variables[:count], variables[count:]
    packed = _pack_weights(lowering, op, node, len(variables))
    arguments = [*variables, *(lowering.places[x] for x in node.inputs[len(variables) : len(op.body.parameters)])]

    def update(targets: Sequence[View], results: slice) -> list[Statement]:
        body, values = _start_body(lowering, op.body, arguments, packed, repeats=True)
        body.compute(values[results])
        body.overwrite(targets, [body.places[x] for x in values[results]])
        return body.statements

    def copy(targets: Sequence[View], sources: Sequence[View]) -> list[Statement]:
        body = lowering.start_body(repeats=True)
        for target, source in zip(targets, sources, strict=True):
            body.assign("cast", target, source)
        return body.statements

    state_bytes = sum(x.elements * x.itemsize for x in state)
    capacity = max(_MIN_CHECKPOINTS, min(_CHECKPOINT_BYTES // state_bytes, _MAX_CHECKPOINTS))
    stacks = [View.fresh((capacity, *x.shape), x.dtype) for x in state]
    cursors: list[control.Cursor] = []
    checkpoint = [_add_cursor(lowering, cursors, stack) for stack in stacks]
    remaining = lowering.copy(lowering.places[node.inputs[-1]], ())
    iterations = lowering.zeros((capacity + 1,), "int64")
    has_iterations = lowering.copy(remaining, (), "bool")
    counter, top = lowering.new_base(), control.Cursors(len(cursors), cursors)
    schedule = control.CheckpointArgs(0, remaining, iterations, capacity, counter, top)

    restore, advance, retreat, end = Label(), Label(), Label(), Label()
    parts: list[Part] = [
        _jump_unless(has_iterations, end),
        Instruction(control.begin_loop, control.BeginLoopArgs(counter, 0, top)),
        copy(checkpoint, state),
        restore,
        copy(state, checkpoint),
        Instruction(control.push_checkpoint, schedule, target=retreat),
        advance,
        update(state, slice(count)),
        Instruction(
            control.end_iteration, control.EndIterationArgs(0, counter, control.Cursors(0, [])), target=advance
        ),
        copy(checkpoint, state),
        Instruction(control.push_checkpoint, schedule, target=retreat),
        _jump(advance),
        retreat,
        update(adjoints, slice(count, None)),
        Instruction(control.pop_checkpoint, schedule, target=restore),
        end,
    ]
    written = [*variables, *stacks, remaining, iterations]
    lowering.emit(ControlStatement("reversed while", parts, [*_views(arguments), *packed.values()], written))
    return list(adjoints)


@lower.register
def _lower_when(op: When, lowering: Lowering, node: Node) -> list[Source]:
    arguments = [lowering.places[x] for x in node.inputs[:-1]]
    targets = list(map(lowering.new_state, node.outputs))
    body, results = _start_body(lowering, op.function, arguments)
    body.compute(results)
    skipped = lowering.start_body()
    for target, y in zip(targets, results, strict=True):
        body.assign("cast", target, body.places[y])
        skipped.assign("cast", target, constant(0, y.dtype))
    otherwise, end = Label(), Label()
    skip = _jump_unless(lowering.view(node.inputs[-1]), otherwise)
    parts: list[Part] = [skip, body.statements, _jump(end), otherwise, skipped.statements, end]
    lowering.emit(ControlStatement("when", parts, _views(arguments), targets))
    return list(targets)


@lower.register
def _lower_call(op: Call, lowering: Lowering, node: Node) -> list[Source]:
    if op.function not in lowering.subroutines:
        lowering.subroutines[op.function] = _lower_subroutine(op.function, lowering)
    subroutine = lowering.subroutines[op.function]
    results = [new_result(node, k) for k in range(len(node.outputs))]
    pairs = zip([*map(lowering.contiguous, node.inputs), *results], subroutine.bases, strict=True)
    arrays = [control.Cursor(view, base, stride=0) for view, base in pairs]
    arguments = control.CallArgs(0, subroutine.link, control.Cursors(len(arrays), arrays))
    lowering.emit(Instruction(control.call, arguments, results, target=subroutine.start))
    return list(results)


def lower_repeated(
    lowering: Lowering, varying: Sequence[Tensor], results: Sequence[Tensor], targets: Sequence[View]
) -> None:
    """Lower a whole program so that it can be run again from a label, with new values of the varying tensors."""
    function, captured = close(varying, results, since=0)
    lowering.compute(captured)
    for x in captured:
        if isinstance(place := lowering.places[x], View) and _is_tall(place.squeeze()):
            # Stored by columns, a matrix such as a regression's lets kernels vectorise along its long axis.
            rows = max(place.shape)
            strides = tuple(1 if size == rows else rows for size in place.shape)
            lowering.places[x] = lowering.assign(
                "cast", View.fresh(place.shape, x.dtype)._replace(strides=strides), place
            )
    arguments = [lowering.places[x] for x in (*varying, *captured)]
    body, values = _start_body(lowering, function, arguments)
    body.compute(values)
    for y, target in zip(values, targets, strict=True):
        body.store_result(y, target, pinned={view.buffer for view in _views(arguments)})
    lowering.emit(
        ControlStatement("repeated", [Label(is_repeat_start=True), body.statements], _views(arguments), targets)
    )


def _is_tall(view: View) -> bool:
    return (
        len(view.shape) == 2
        and min(view.shape) <= _MAX_NARROW_COLUMNS < max(view.shape)
        and view.strides[view.shape.index(max(view.shape))] > 1
        and all(view.strides)
    )


def _lower_subroutine(function: Function, lowering: Lowering) -> Subroutine:
    """Lower a function on row-major arrays, whose addresses each call puts into the base table."""
    types = [*function.parameters, *function.result_types]
    bases = [lowering.new_base() for _ in types]
    views = [View.fresh(concrete_shape(shape), dtype, base) for (shape, dtype), base in zip(types, bases, strict=True)]
    body, results = _start_body(lowering, function, views[: len(function.parameters)])
    body.compute(results)
    for y, target in zip(results, views[len(function.parameters) :], strict=True):
        body.store_result(y, target)
    start, link = Label(), lowering.new_base()
    parts: list[Part] = [
        start,
        body.statements,
        Instruction(control.return_to_caller, control.ReturnArgs(0, link), target=start),
    ]
    return Subroutine(ControlStatement("subroutine", parts, (), ()), start, link, bases)


def _start_body(
    lowering: Lowering,
    function: Function,
    arguments: Sequence[Source],
    packed: Mapping[View, View] = {},
    *,
    repeats: bool = False,
) -> tuple[Lowering, list[Tensor]]:
    """Return a lowering for a function whose arguments are in these places, and its results, not yet computed."""
    body = lowering.start_body(repeats=repeats)
    body.packed = packed
    variables = [Placeholder("", *parameter)() for parameter in function.parameters]
    body.places |= dict(zip(variables, arguments, strict=True))
    return body, function(*variables)


def _copy_state(lowering: Lowering, initial: Sequence[Tensor]) -> list[View]:
    return [lowering.assign("cast", lowering.new_state(x), lowering.places[x]) for x in initial]


def _pack_weights(lowering: Lowering, op: Loop, node: Node, first: int) -> dict[View, View]:
    """Pack each of the body's parameters from `first` on that is a product's second operand, unless it is tiny."""
    positions = dict.fromkeys(inputs[1] for primitive, inputs, _ in op.body.equations if isinstance(primitive, MatMul))
    weights = [node.inputs[k] for k in positions if first <= k < len(op.body.parameters)]
    large = [x for x in weights if isinstance(place := lowering.places[x], View) and place.elements > _MAX_TINY_WEIGHT]
    packed = [pack_for_loop(lowering, x) for x in large]
    return dict(zip(map(lowering.view, large), packed, strict=True))


def _add_cursor(lowering: Lowering, cursors: list[control.Cursor], sequence: View) -> View:
    """Return a view of one slice of a sequence, whose base is an address that the new cursor moves."""
    base = lowering.new_base()
    cursors.append(control.Cursor(sequence, base, stride=sequence.strides[0] * sequence.itemsize))
    buffer = Buffer(sequence.buffer.size // sequence.shape[0], base)
    return View(buffer, sequence.dtype, sequence.shape[1:], sequence.strides[1:])


def _views(places: Sequence[Source]) -> list[View]:
    return [place for place in places if isinstance(place, View)]


def _jump(target: Label) -> Instruction:
    return Instruction(control.jump, control.JumpArgs(), target=target)


def _jump_unless(condition: View, target: Label) -> Instruction:
    return Instruction(control.jump_unless, control.JumpUnlessArgs(0, condition), target=target)
