"""The compiler's stages, in order.

| Stage | Module | Result |
|---|---|---|
| Simplify | `transforms/simplify.py` | A graph of primitives in which nothing is computed twice |
| Lower | `lowering.py` | Statements that read and write views of buffers |
| Fuse | `fusion.py` | Groups of statements, each of which becomes one kernel |
| Select instructions | `kernel_layout.py`, `unrolled_layout.py` | Calls to generated and fixed kernels |
| Cut into chunks | `row_blocks.py` | Instructions, some of which take a block of rows through several kernels |
| Assemble | `assembler.py` | A `Program`: bytecode, machine code, and the size of an arena |
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from gradwire_engine.codegen.machine import VectorUnit, host_vectors
from gradwire_engine.compiler import control_flow, fixed_kernels, matmul  # noqa: F401 - They register lowering rules.
from gradwire_engine.compiler.assembler import assemble
from gradwire_engine.compiler.fusion import Group, buffers_to_store, fuse, is_unrolled
from gradwire_engine.compiler.kernel_layout import lay_out_kernel
from gradwire_engine.compiler.lowering import Lowering
from gradwire_engine.compiler.plan import Guard, Plan, ResultKey
from gradwire_engine.compiler.program import ExternalArray, Program
from gradwire_engine.compiler.row_blocks import Step, join_pipelines
from gradwire_engine.compiler.statements import (
    ArrayAssignment,
    Barrier,
    ControlStatement,
    Instruction,
    Label,
    Routine,
    Statement,
)
from gradwire_engine.compiler.unrolled_layout import lay_out_unrolled, with_iterations
from gradwire_engine.compiler.views import View
from gradwire_engine.core.sizes import concrete_shape
from gradwire_engine.core.tensor import Tensor, toposort
from gradwire_engine.primitives.base import Placeholder
from gradwire_engine.runtime.kernels import basic, control
from gradwire_engine.transforms.simplify import simplify
from gradwire_engine.transforms.sparse import SparseRows

_MAX_ELEMENTS_PER_BLOCK = 1 << 16
"""A run can pause or be cancelled only between kernels, so this keeps each to some tens of microseconds."""


def compile_plan(plan: Plan, vectors: VectorUnit | None = None) -> Program:
    return _compile_simplified(plan.transform(simplify), vectors or host_vectors())


def _compile_simplified(plan: Plan, vectors: VectorUnit) -> Program:
    lowered = lower_plan(plan, vectors)
    routines = select_routines(lowered, fuse(lowered.statements), vectors)
    return assemble(routines, lowered.inputs, lowered.results, lowered.base_count)


class LoweredPlan(NamedTuple):
    statements: list[Statement]
    subroutines: list[ControlStatement]
    inputs: dict[Any, ExternalArray]
    """The inputs, by the slots of their placeholders."""
    results: dict[ResultKey, ExternalArray]
    base_count: int


class FusedList(NamedTuple):
    groups: list[Group]
    live_out: list[View]


def lower_plan(plan: Plan, vectors: VectorUnit) -> LoweredPlan:
    """Lower a plan in two phases. The first computes and checks, and only the second writes state."""
    lowering = Lowering(vectors, _compile_simplified)
    lowering.unrolls = plan.varying is not None

    def declare_external(x: Tensor, written: bool) -> ExternalArray:
        return ExternalArray(lowering.new_base(), concrete_shape(x.shape), x.dtype, written)

    inputs = {}
    for node in toposort(plan.tensors()):
        if isinstance(node.op, Placeholder):
            (x,) = node.outputs
            inputs[node.op.slot] = array = declare_external(x, written=x in plan.updates)
            lowering.places[x] = View.fresh(array.shape, array.dtype, array.base)

    results = {key: declare_external(y, written=True) for key, y in plan.results.items()}
    targets = [View.fresh(array.shape, array.dtype, array.base) for array in results.values()]
    if plan.varying is None:
        lowering.compute([*plan.results.values(), *(guard.value for guard in plan.guards)])
        for y, target in zip(plan.results.values(), targets, strict=True):
            lowering.store_result(y, target)
        for guard in plan.guards:
            _lower_guard(lowering, guard)
        lowering.compute(plan.tensors())
        _lower_updates(lowering, plan.updates)
    else:
        varying = [x for x in lowering.places if x.node.op_as(Placeholder).slot == plan.varying]
        control_flow.lower_repeated(lowering, varying, list(plan.results.values()), targets)
    subroutines = [subroutine.code for subroutine in lowering.subroutines.values()]
    return LoweredPlan(lowering.statements, subroutines, inputs, results, base_count=lowering.new_base())


def _lower_guard(lowering: Lowering, guard: Guard) -> None:
    make_error = guard.make_error  # A closure over the guard itself would keep the whole graph alive.
    arguments = basic.RequireFiniteArgs(lowering.view(guard.value))
    lowering.emit(Instruction(basic.require_finite, arguments, make_error=lambda _: make_error()))


def _lower_updates(lowering: Lowering, updates: Mapping[Tensor, Tensor | SparseRows]) -> None:
    """Write the new state in place, but not until every check and every loop has passed."""
    targets = [
        lowering.pick_rows(old, new.rows) if isinstance(new, SparseRows) else lowering.view(old)
        for old, new in updates.items()
    ]
    values = [lowering.places[new.values if isinstance(new, SparseRows) else new] for new in updates.values()]
    # Fusion moves only assignments, and never above a statement that reads their target. So a barrier that reads the
    # state, after the last statement of any other kind, holds the updates back.
    unmovable = [k for k, statement in enumerate(lowering.statements) if not isinstance(statement, ArrayAssignment)]
    lowering.statements.insert(max(unmovable, default=-1) + 1, Barrier(reads=targets))
    lowering.overwrite(targets, values)


def select_routines(lowered: LoweredPlan, groups: Sequence[Group], vectors: VectorUnit) -> list[Routine]:
    """Return the subroutines, and then the main program, whose statements are fused into `groups`.

    The subroutines come first, because the runner never interrupts what follows the first write to the state.
    """
    main = _select_instructions(groups, vectors)
    if not lowered.subroutines:
        return [main]
    start = Label()
    subroutines = [_select_instructions([[code]], vectors) for code in lowered.subroutines]
    return [[Instruction(control.jump, control.JumpArgs(), target=start)], *subroutines, [start, *main]]


def fuse_parts(statement: ControlStatement) -> list[Instruction | Label | FusedList]:
    """Fuse each list of statements. It must leave in memory what the whole writes, and what the later parts read."""
    parts: list[Instruction | Label | FusedList] = []
    live_out = list(statement.writes)
    for part in reversed(statement.parts):
        parts.append(FusedList(fuse(part, live_out), live_out) if isinstance(part, list) else part)
        live_out = [*live_out, *(view for x in (part if isinstance(part, list) else [part]) for view in x.reads)]
    return parts[::-1]


def _loop_inside_kernel(
    parts: list[Instruction | Label | FusedList], vectors: VectorUnit
) -> list[Instruction | Label | FusedList]:
    """If a counted loop's body is one unrolled kernel, let that kernel run a block of iterations at a time."""
    match parts:
        case [
            Instruction(arguments=control.BeginLoopArgs(counter, length, cursors)) as begin,
            Label() as start,
            FusedList([group], live_out),
            Instruction() as end,
        ] if is_unrolled(group[0]):
            body, strides = cast(list[ArrayAssignment], group), {cursor.base: cursor.stride for cursor in cursors.items}
            kernel = lay_out_unrolled(body, buffers_to_store([group], live_out), vectors, strides)
            block = min(length, _MAX_ELEMENTS_PER_BLOCK // sum(x.target.elements for x in body))
            blocks, left_over = divmod(length, block)
            by_blocks = cursors._replace(items=[x._replace(stride=x.stride * block) for x in cursors.items])
            return [
                replace(begin, arguments=control.BeginLoopArgs(counter, blocks, by_blocks)),
                start,
                with_iterations(kernel, block),
                replace(end, arguments=control.EndIterationArgs(0, counter, by_blocks)),
                *[with_iterations(kernel, left_over)] * bool(left_over),
            ]
    return parts


def _select_instructions(groups: Sequence[Group], vectors: VectorUnit, live_out: Sequence[View] = ()) -> Routine:
    """Turn fused groups into a flat list of kernel calls. `live_out` holds the views that are read after them."""
    stored = buffers_to_store(groups, live_out)
    steps: list[Step] = []
    for group in groups:
        match group[0]:
            case ArrayAssignment(is_unrolled=True):
                steps.append(lay_out_unrolled(cast(list[ArrayAssignment], group), stored, vectors))
            case ArrayAssignment():
                steps += lay_out_kernel(cast(list[ArrayAssignment], group), stored, vectors)
            case Barrier(reads=[]):
                pass  # It has served to order the assignments, and the steps' own reads and writes order them.
            case step:
                steps.append(step)
    instructions: list[Instruction | Label] = []
    for found in join_pipelines(steps, live_out):
        instructions += [found] if isinstance(found, Instruction) else _select_for_control(found, vectors)
    return instructions


def _select_for_control(statement: ControlStatement, vectors: VectorUnit) -> Routine:
    # Any part may run after any other, so what the whole reads or writes keeps its memory throughout.
    instructions: list[Instruction | Label] = [Label(writes=statement.writes)]
    for part in _loop_inside_kernel(fuse_parts(statement), vectors):
        instructions += (
            _select_instructions(part.groups, vectors, part.live_out) if isinstance(part, FusedList) else [part]
        )
    return [*instructions, Label(statement.reads, statement.writes)]
