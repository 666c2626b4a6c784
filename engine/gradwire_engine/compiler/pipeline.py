"""The compiler's stages, in order."""

from collections.abc import Sequence
from typing import cast

from gradwire_engine.codegen.machine import Vectors, host_vectors
from gradwire_engine.compiler import fixed_kernels, matmul  # noqa: F401 - they register their lowerings
from gradwire_engine.compiler.fusion import fuse
from gradwire_engine.compiler.loops import instructions_for
from gradwire_engine.compiler.lowering import Lowering
from gradwire_engine.compiler.plan import Guard, Plan
from gradwire_engine.compiler.program import Port, Program
from gradwire_engine.compiler.statements import Assignment, Buffer, Instruction, Statement, View
from gradwire_engine.core.sizes import whole
from gradwire_engine.core.tensor import Tensor, ancestry
from gradwire_engine.primitives.base import Placeholder
from gradwire_engine.runtime.kernels import basic
from gradwire_engine.transforms.simplify import simplify


def compile_plan(plan: Plan, vectors: Vectors | None = None) -> Program:
    tensors = [*plan.results.values(), *(guard.value for guard in plan.guards), *plan.updates, *plan.updates.values()]
    simplified = dict(zip(tensors, simplify(tensors), strict=True))
    program = Lowering(vectors or host_vectors())

    inputs = {}
    for node in ancestry(simplified.values()):
        if isinstance(node.op, Placeholder):
            port = Port(program.new_base(), whole(node.op.shape), node.op.dtype, node.outputs[0] in plan.updates)
            inputs[node.op.slot] = port
            program.places[node.outputs[0]] = View.fresh(port.shape, port.dtype, port.base)

    program.compute([simplified[x] for x in (*plan.results.values(), *(guard.value for guard in plan.guards))])
    results = {key: _export(program, simplified[result]) for key, result in plan.results.items()}
    state = [program.view(placeholder) for placeholder in plan.updates]
    for guard in plan.guards:
        _require_finite(program, simplified[guard.value], guard)
    _update(program, state, [simplified[value] for value in plan.updates.values()])
    return Program(_instructions(fuse(program.statements), program.vectors), inputs, results, program.bases)


def _export(program: Lowering, result: Tensor) -> Port:
    """Have a result written straight into the array that the caller gets."""
    view, shape = program.places[result], whole(result.shape)
    if not (isinstance(view, View) and view.buffer.base is None and view.is_whole_buffer):
        view = program.copy(view, shape)
    view.buffer.base = program.new_base()
    return Port(view.buffer.base, shape, result.dtype, written=True)


def _require_finite(program: Lowering, value: Tensor, guard: Guard) -> None:
    program.emit(Instruction(basic.require_finite, [program.view(value)], failure=lambda _: guard.failure()))


def _update(program: Lowering, state: Sequence[View], values: Sequence[Tensor]) -> None:
    """The second phase of a step. No state is written until every instruction that can fail has passed."""
    program.compute(values)
    # Through a copy, which fusion removes unless an update reads state that another one writes.
    news = [program.copy(program.places[value], old.shape) for old, value in zip(state, values, strict=True)]
    # Instructions never move, and an assignment never rises above an instruction that reads its target.
    last_check = max(
        (k for k, s in enumerate(program.statements) if isinstance(s, Instruction) and s.failure), default=-1
    )
    program.statements.insert(last_check + 1, Instruction(None, state))
    for old, new in zip(state, news, strict=True):
        program.assign("cast", old, new)


def _instructions(groups: Sequence[Sequence[Statement]], vectors: Vectors) -> list[Instruction]:
    needed: set[Buffer] = set()
    for group in groups:
        written: set[View] = set()
        for statement in group:
            needed.update(view.buffer for view in statement.reads if view not in written)
            written.update(statement.writes)
    instructions = []
    for group in groups:
        if isinstance(group[0], Assignment):
            instructions += instructions_for(cast(list[Assignment], group), needed, vectors)
        elif group[0].kernel:
            instructions.append(group[0])
    return instructions
